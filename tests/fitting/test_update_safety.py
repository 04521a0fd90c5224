"""An update keeps old vectors usable, keeps training rows private, and survives a crash at any step."""

import os
import shutil

import numpy as np
import pytest
from planted import compute_cosines, make_views

import comodal
from comodal import Aligner, ComodalError, storage

TRAIN, TEST = make_views(300, noise=1)
FIXED = {"dim": 5, "shrinkage": 0.1, "power": 1, "validation": 0.2}


def slice_views(start, stop):
    return {view: rows[start:stop] for view, rows in TRAIN.items()}


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*")}


def test_an_update_is_rotated_onto_the_old_space(tmp_path):
    old = comodal.fit(slice_views(0, 250), tmp_path / "space", updatable=True)
    aligner = Aligner.from_space(old).partial_fit(slice_views(250, 270)).partial_fit(slice_views(270, 300))
    for new in (aligner.space_, comodal.fit(TRAIN, tmp_path / "space", update=True)):
        assert new.dim == old.dim
        assert np.vecdot(new.transform("b", TEST["b"]), old.transform("b", TEST["b"])).mean() > 0.9


def test_a_frozen_view_keeps_its_vectors_and_later_updates_lose_nothing(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    old = comodal.fit(slice_views(0, 40), "space", updatable=True, dim=5)
    for item_count in (200, 280):
        for view, rows in slice_views(0, item_count).items():
            np.save(f"{view}.npy", rows)
        cli("fit", "a=a.npy", "b=b.npy", "-o", "space", "--update", "--freeze", "b")
    resumed = Aligner.from_space(comodal.load("space")).partial_fit(slice_views(280, 290), freeze="b").space_
    for new in (comodal.load("space"), resumed):
        for role in (None, "query", "gallery"):
            expected = old.transform("b", TEST["b"], role=role)
            np.testing.assert_array_equal(new.transform("b", TEST["b"], role=role), expected)
        assert np.diag(compute_cosines(new, TEST)).mean() > np.diag(compute_cosines(old, TEST)).mean()
    expected = compute_cosines(comodal.fit(TRAIN, method="linear", dim=5), TEST)
    np.testing.assert_allclose(
        compute_cosines(comodal.fit(TRAIN, "space", update=True), TEST), expected, atol=1e-4
    )
    for settings, message in [({"freeze": "c"}, "unknown view"), ({"freeze": "b", "dim": 9}, "omit --dim")]:
        with pytest.raises(ComodalError, match=message):
            comodal.fit(TRAIN, "space", update=True, **settings)
    with pytest.raises(ComodalError, match="existing space"):
        comodal.fit(TRAIN, "absent", update=True, freeze="b")


def test_a_gallery_of_the_frozen_view_stays_accepted(tmp_path):
    old = comodal.fit(slice_views(0, 200), tmp_path / "space", updatable=True, dim=5)
    old.transform_to_file("b", TEST["b"], tmp_path / "gallery.npz", role="gallery")
    for item_count in (250, 300):
        new = comodal.fit(slice_views(0, item_count), tmp_path / "space", update=True, freeze="b")
    expected = new.search({"a": TEST["a"]}, {"b": TEST["b"]})["score"]
    scores = new.search({"a": TEST["a"]}, {"b": tmp_path / "gallery.npz"})["score"]
    np.testing.assert_allclose(scores, expected, atol=1e-5)


def test_an_update_checks_new_vectors_against_the_training_rows(tmp_path):
    old = comodal.fit(
        {view: rows + 20 for view, rows in slice_views(0, 200).items()}, tmp_path / "space", updatable=True
    )
    batch = {"a": TRAIN["a"][200:] + 20, "b": np.random.default_rng(0).standard_normal((100, 14))}
    with pytest.raises(ComodalError, match="--no-check-inputs"):
        comodal.fit(batch, tmp_path / "space", update=True)
    with pytest.raises(ComodalError, match="--no-check-inputs"):
        Aligner.from_space(old).partial_fit(batch)
    assert comodal.fit(batch, tmp_path / "space", update=True, check_inputs=False).record["items"] == 300


def test_without_the_state_file_nothing_changes(tmp_path):
    comodal.fit(slice_views(0, 100), tmp_path / "space", updatable=True)
    other = comodal.fit(slice_views(100, 200), updatable=True)
    (tmp_path / "space.state").unlink()
    contents = read_files(tmp_path)
    with pytest.raises(ComodalError, match=r"space\.state is missing"):
        comodal.fit(TRAIN, tmp_path / "space", update=True)
    with pytest.raises(ComodalError, match=r"space\.state is missing"):
        comodal.merge([other, tmp_path / "space"], tmp_path / "merged")
    assert read_files(tmp_path) == contents


@pytest.mark.parametrize("batch_size", [1, 30])
def test_the_public_file_holds_no_training_row(batch_size, tmp_path):
    aligner = Aligner()
    for start in range(0, 30, batch_size):
        aligner.partial_fit(slice_views(start, start + batch_size))
    space = aligner.space_
    space.save(tmp_path / "space")
    assert set(space.profiles) == {"a", "b"} and len(space.profiles["a"].hashes) == 30
    for view, rows in slice_views(0, 30).items():
        forms = (
            rows,
            rows / np.linalg.norm(rows, axis=1)[:, None],
            space.projections[view].scaler(rows),
            space.transform(view, rows),
        )
        for name, array in storage.ModelFile(tmp_path / "space").items():
            for form in (form for form in forms if array.shape[-1:] == form.shape[1:]):
                assert np.linalg.norm(array.reshape(-1, 1, form.shape[1]) - form, axis=2).min() > 0.01, name


class Killed(BaseException):
    pass


def test_an_update_killed_at_any_step_is_completed_by_the_same_command(tmp_path, monkeypatch):
    comodal.fit(slice_views(0, 200), tmp_path / "start" / "space", updatable=True, **FIXED)
    expected = compute_cosines(comodal.fit(TRAIN, method="linear", **FIXED), TEST)
    remaining_steps = 0

    def wrap_step(function):
        def run_step(*args, **keywords):
            nonlocal remaining_steps
            if remaining_steps == 0:  # cleanup fails too, as it would in a killed process
                raise Killed
            remaining_steps -= 1
            return function(*args, **keywords)

        return run_step

    for step_count in range(100):
        path = shutil.copytree(tmp_path / "start", tmp_path / str(step_count)) / "space"
        remaining_steps, is_killed = step_count, False
        with monkeypatch.context() as patch:
            for module, name in [(storage, "save_file"), (os, "fsync"), (os, "replace"), (os, "unlink")]:
                patch.setattr(module, name, wrap_step(getattr(module, name)))
            try:
                comodal.fit(slice_views(200, 300), path, update=True, **FIXED)
            except Killed:
                is_killed = True
        assert comodal.load(path).record["items"] in (200, 300)
        comodal.fit(slice_views(200, 300), path, update=True, **FIXED)
        space = comodal.load(path)
        assert space.record["items"] == len(space.state["content_hashes"]) == 300
        np.testing.assert_allclose(compute_cosines(space, TEST), expected, atol=1e-4)
        if not is_killed:
            break
    assert 7 <= step_count < 99
