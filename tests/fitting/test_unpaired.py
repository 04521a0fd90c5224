"""`fit --unpaired`, on two encodings of disjoint samples from one distribution."""

import numpy as np
import pytest
from scipy.sparse import csr_array, hstack
from sklearn.base import clone

import comodal

ROW_COUNT = 400


def draw_clustered_rows(rng, row_count, cluster_count=12, width=12):
    centres = rng.normal(size=(cluster_count, width))
    rows = centres[rng.integers(cluster_count, size=row_count)] + 0.4 * rng.normal(size=(row_count, width))
    return rows * np.arange(1, width + 1) ** -0.3


def encode_views(widths):
    """Return training views that share no item, and test views that share all of theirs."""
    rng = np.random.default_rng(0)
    latents = draw_clustered_rows(rng, (len(widths) + 1) * ROW_COUNT)
    train, test = {}, {}
    for index, (name, width) in enumerate(widths.items(), 1):
        axes = np.linalg.qr(rng.normal(size=(width, latents.shape[1])))[0].T
        rows = index * (latents @ axes + 0.02 * rng.normal(size=(len(latents), width)) + 0.1)
        train[name], test[name] = rows[index * ROW_COUNT :][:ROW_COUNT], rows[:200]
    return train, test


@pytest.fixture(scope="module")
def views():
    return encode_views({"a": 20, "b": 24})


@pytest.fixture(scope="module")
def space(views):
    return comodal.fit(views[0], unpaired=True)


def compute_cosines(space, test, names=("a", "b")):
    left, right = (space.transform(name, rows) for name, rows in zip(names, test.values(), strict=True))
    return left @ right.T


def test_test_rows_find_their_partners(space, views):
    cosines = compute_cosines(space, views[1])
    assert np.mean(cosines.argmax(axis=1) == np.arange(200)) > 0.8
    assert space.info()["aligned"] is True


def test_names_ids_repeats_and_the_order_of_views_rows_and_columns_do_not_matter(space, views):
    train, test = views
    rng = np.random.default_rng(1)
    rows = np.vstack([rng.permutation(train["a"]), train["a"][:50], np.full((3, 20), np.nan)])
    renamed = {"y": comodal.View(train["b"][:, ::-1], [f"id{i}" for i in range(ROW_COUNT)]), "z": rows}
    aligner = clone(comodal.Aligner(unpaired=True)).fit(renamed)
    actual = compute_cosines(aligner.space_, {"a": test["a"], "b": test["b"][:, ::-1]}, ("z", "y"))
    np.testing.assert_allclose(actual, compute_cosines(space, test), atol=0.02)


def test_three_views_and_a_fixed_dimension():
    train, test = encode_views({"a": 20, "b": 24, "c": 16})
    space = comodal.fit(train, unpaired=True, dim=10)
    assert space.dim == 10
    assert space.evaluate(test)["R@10"].min() > 90


def test_a_wide_sparse_view(views):
    train, test = (
        {"a": hstack([csr_array(split["a"]), csr_array((len(split["a"]), 5000))], "csr"), "b": split["b"]}
        for split in views
    )
    assert comodal.fit(train, unpaired=True, scaling="raw").evaluate(test)["R@10"].min() > 90


@pytest.mark.parametrize("target, source", ["ab", "ba"])
def test_into_predicts_the_target_views_own_vectors(views, target, source):
    train, test = views
    space = comodal.fit(train, unpaired=True, into=target)
    np.testing.assert_allclose(space.transform(target, test[target]), test[target], atol=1e-5)
    errors = space.transform(source, test[source]) - test[target]
    assert np.sum(errors**2) < 0.15 * np.sum((test[target] - test[target].mean(axis=0)) ** 2)


@pytest.mark.parametrize(
    "draw_rows",
    [
        lambda rng: rng.normal(size=(ROW_COUNT, 32)),
        lambda rng: rng.normal(size=(ROW_COUNT, 10)) * np.arange(1, 11) ** -1.5,
        lambda rng: draw_clustered_rows(rng, ROW_COUNT),
        lambda rng: draw_clustered_rows(rng, ROW_COUNT, cluster_count=3, width=32),
    ],
    ids=["noise", "steep spectrum", "many clusters", "few clusters"],
)
def test_unrelated_views_are_reported(draw_rows, caplog, tmp_path):
    rng = np.random.default_rng(2)
    space = comodal.fit({"a": draw_rows(rng), "b": draw_rows(rng)}, unpaired=True)
    assert space.info()["aligned"] is False
    assert "did not align" in caplog.text
    comodal.write_report(space, tmp_path / "report.html")
    assert "did not align" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    "options, message",
    [
        ({"pairs": [(0, 0)]}, "--pairs"),
        ({"validation": 0.2}, "--validation"),
        ({"method": "kernel"}, "--method"),
        ({"updatable": True}, "--updatable"),
        ({"shrinkage": 0}, "--shrinkage"),
        ({"into": "a", "dim": 4}, "--dim"),
        ({"into": "c"}, "'c'"),
    ],
)
def test_options_that_cannot_apply_are_refused(views, options, message):
    with pytest.raises(comodal.ComodalError, match=message):
        comodal.fit(views[0], unpaired=True, **options)


@pytest.mark.parametrize("key, message", [(np.s_[:50], "50 distinct rows"), (np.s_[:, :3], "3 dimensions")])
def test_small_views_are_refused(views, key, message):
    with pytest.raises(comodal.ComodalError, match=message):
        comodal.fit({**views[0], "a": views[0]["a"][key]}, unpaired=True)


def test_commands_take_the_space(cli, space, views, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train, test = views
    for name in train:
        np.savez(f"{name}.npz", vectors=train[name], ids=[f"{name}{i}" for i in range(ROW_COUNT)])
        np.save(f"test-{name}.npy", test[name])
    fit = ["fit", "a=a.npz", "b=b.npz", "-o", "space.comodal"]
    assert "--unpaired" in cli(*fit, fails=True).err
    assert "The views aligned" in cli(*fit, "--unpaired").out
    loaded = comodal.load("space.comodal")
    np.testing.assert_allclose(compute_cosines(loaded, test), compute_cosines(space, test), atol=1e-5)
    assert "agreement" in cli("info", "space.comodal").out
    assert "mean_recall" in cli("evaluate", "space.comodal", "a=test-a.npy", "b=test-b.npy").out
    assert "give test views" in cli("evaluate", "space.comodal", fails=True).err
    assert "score" in cli("search", "space.comodal", "--queries", "a=test-a.npy", "--gallery", "b=b.npz").out
    cli("report", "space.comodal", "a=test-a.npy", "b=test-b.npy", "-o", "report.html")
    cli("export", "space.comodal", "-o", "onnx")
    assert len(list((tmp_path / "onnx").glob("*.onnx"))) == 2
