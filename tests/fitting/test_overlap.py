"""Items are recognised after rounding, encoding again, a change of id form or a transform."""

import numpy as np
import pytest
from planted import make_views
from polars.testing import assert_frame_equal

import comodal
from comodal import Aligner, ComodalError, View
from comodal.fitting import incremental
from comodal.fitting.overlap import output_sketches

ROWS, TEST = make_views(400, noise=1)
NOISE = np.random.default_rng(1).standard_normal(ROWS["b"].shape)
CHANGES = {
    "rounded": ({view: rows.round(3) for view, rows in ROWS.items()}, "i{}"),
    "no ids": (ROWS, None),
    "rounded without ids": ({view: rows.round(3) for view, rows in ROWS.items()}, None),
    "file names": (ROWS, "images/i{}.jpg"),
    "encoded again": ({**ROWS, "b": ROWS["b"] + 0.1 * NOISE}, "i{}"),
}


def build_batch(views, id_format, stop=400):
    ids = id_format and [id_format.format(index) for index in range(stop)]
    return {view: View(rows[:stop], ids) for view, rows in views.items()}


def update_space(space, batch, **options):
    return Aligner.from_space(space).partial_fit(batch, **options).space_


@pytest.fixture(scope="module")
def space():
    return comodal.fit(build_batch(ROWS, "i{}", 300), updatable=True)


@pytest.mark.parametrize("change", CHANGES)
def test_changed_items_count_once(space, change):
    batch = build_batch(*CHANGES[change])
    assert update_space(space, batch).record["items"] == 400
    with pytest.raises(ComodalError, match="would count twice"):
        comodal.merge([space, comodal.fit(batch, updatable=True)])


def test_overlap_beyond_the_sample_is_refused(monkeypatch):
    monkeypatch.setattr(incremental, "MAX_SAMPLE_ITEMS", 100)
    space = comodal.fit(build_batch(ROWS, "i{}", 300), updatable=True)
    batch = build_batch(*CHANGES["rounded"])
    with pytest.raises(ComodalError, match=r"at least 100 items.*--no-check-inputs"):
        update_space(space, batch)
    assert update_space(space, batch, check_inputs=False).record["items"] == 600


@pytest.mark.parametrize("id_format", ["i{}", None])
@pytest.mark.parametrize(("width", "is_binary"), [(1, False), (2, False), (4, False), (8, True), (30, True)])
def test_unrelated_rows_are_not_repeats(width, is_binary, id_format):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((2, 1, 400, width)) + 0.3 * rng.standard_normal((2, 2, 400, width))
    values = (values > 0).astype(float) if is_binary else values
    first, second = (build_batch({"a": a, "b": b}, id_format) for a, b in values)
    space = comodal.fit(first, updatable=True)
    assert update_space(space, second).record["items"] >= (400 if width == 8 else 800)
    if not is_binary:
        assert space.evaluate(second)["queries"][0] == 400
        assert comodal.merge([space, comodal.fit(second, updatable=True)]).record["items"] == 800


@pytest.mark.parametrize("decimals", [6, 4, 2])
def test_rounded_training_rows_are_left_out(space, decimals):
    rounded = {view: rows.round(decimals) for view, rows in ROWS.items()}
    expected = space.evaluate({view: rows[300:] for view, rows in rounded.items()})
    assert_frame_equal(space.evaluate(rounded), expected)


@pytest.mark.parametrize("freeze", [None, "a"])
def test_transformed_training_rows_are_left_out(space, freeze, tmp_path):
    updated = update_space(space, build_batch(ROWS, "i{}", 350), freeze=freeze)
    paths = {view: tmp_path / f"{view}.npz" for view in ROWS}
    for model, query_count in [(space, 100), (updated, 50)]:
        for (view, rows), role in zip(ROWS.items(), [None, "gallery"], strict=True):
            paths[view].unlink(missing_ok=True)
            model.transform_to_file(view, rows, paths[view], role=role)
        assert model.evaluate(paths)["queries"][0] == query_count


def test_transformed_rows_beyond_the_sample_are_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(output_sketches, "_MAX_ROWS", 100)
    space = comodal.fit(ROWS, method="linear")
    for view, rows in ROWS.items():
        space.transform_to_file(view, rows, tmp_path / f"{view}.npz")
    with pytest.raises(ComodalError, match="about 100% of the items"):
        space.evaluate({view: tmp_path / f"{view}.npz" for view in ROWS})


def test_classify_counts_training_items(space):
    prompts = {"b": View(ROWS["b"][:2], ["x", "y"])}
    metrics = space.classify({"a": ROWS["a"]}, prompts=prompts, labels=["x", "y"] * 200).metrics
    assert metrics["training_items"][0] == 300
    metrics = space.classify({"a": ROWS["a"][300:]}, prompts=prompts, labels=["x", "y"] * 50).metrics
    assert "training_items" not in metrics.columns


@pytest.mark.parametrize("factor", [100, 0.01])
def test_rescaled_rows_are_refused_unless_the_view_normalises(space, factor):
    for rows in (TEST["a"], TEST["a"][0]):
        with pytest.raises(ComodalError, match=r"rescaled.*--no-check-inputs"):
            space.transform("a", factor * rows)
    unit_space = comodal.fit(ROWS, method="linear", scaling="unit")
    expected = unit_space.transform("a", TEST["a"])
    np.testing.assert_allclose(unit_space.transform("a", factor * TEST["a"]), expected, atol=1e-5)


def test_jitter_in_a_nearly_constant_column_hides_no_repeat():
    rows = ROWS["b"] * np.r_[1e-9, np.ones(ROWS["b"].shape[1] - 1)]
    space = comodal.fit(build_batch({**ROWS, "b": rows}, "i{}", 300), updatable=True, scaling="unit")
    batch = build_batch({**ROWS, "b": rows + 0.01 * NOISE}, "i{}")
    assert update_space(space, batch).record["items"] == 400
