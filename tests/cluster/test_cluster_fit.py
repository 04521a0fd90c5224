import numpy as np
from planted import compute_cosines, make_views

import comodal
from comodal.fitting import preparation, training_set


def test_workers_fit_the_same_space(client, tmp_path, monkeypatch):
    train, test = make_views(3000, noise=2)
    for view, rows in train.items():
        np.save(tmp_path / f"{view}.npy", rows)
    paths = {view: tmp_path / f"{view}.npy" for view in train}
    monkeypatch.setattr(preparation, "_MAX_IN_MEMORY_VALUES", 1000)
    monkeypatch.setattr(training_set, "_TASK_ROWS", 500)
    client.get_task_stream()
    space = comodal.fit(paths, method="linear", scheduler=client)
    assert len(client.get_task_stream()) >= 11
    np.testing.assert_allclose(
        compute_cosines(space, test), compute_cosines(comodal.fit(paths, method="linear"), test), atol=1e-5
    )
