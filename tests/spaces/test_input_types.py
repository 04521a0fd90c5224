"""Every method of `Space` gives the same result for the same content, whatever type holds it."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from synthetic_spaces import DIM, build_identity_space, sample_normal

from comodal import ComodalError, View, read_view

IDS = [f"item{index:02}" for index in range(30)]
VIEWS = {name: View(sample_normal(30, DIM) + sample_normal(30, DIM, seed=ord(name)), IDS) for name in "ab"}
LABELS = dict(zip(IDS, "xyz" * 10, strict=True))
READ_OPTIONS = {"id_column": "serial", "vector_column": {"a": "a_values", "b": "b_values"}}
CONVERTERS = {
    "polars": lambda frame: frame,
    "lazy": pl.DataFrame.lazy,
    "pandas": pl.DataFrame.to_pandas,
    "arrow": pl.DataFrame.to_arrow,
}


@pytest.fixture
def space():
    return build_identity_space(hub_correction=True)


@pytest.fixture(params=["path", *CONVERTERS])
def convert(request, tmp_path):
    def write_parquet(frame):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.parquet"
        frame.write_parquet(path)
        return path

    return CONVERTERS.get(request.param, write_parquet)


@pytest.fixture
def views(convert):
    table = convert(
        pl.DataFrame({"serial": IDS, "a_values": VIEWS["a"].vectors, "b_values": VIEWS["b"].vectors})
    )
    return {"a": table, "b": table}


def test_views_of_any_type(space, views):
    np.testing.assert_array_equal(
        space.transform("a", views["a"], **READ_OPTIONS), space.transform("a", VIEWS["a"])
    )
    expected = space.search({"a": VIEWS["a"]}, {"b": VIEWS["b"]})
    assert_frame_equal(space.search({"a": views["a"]}, {"b": views["b"]}, **READ_OPTIONS), expected)
    for method in (space.match, space.evaluate, space.evaluate_geometry):
        assert_frame_equal(method(views, **READ_OPTIONS), method(VIEWS))


def test_pairs_of_any_type(space, convert):
    pairs = list(zip(IDS[:10], IDS[:10], strict=True))
    table = convert(pl.DataFrame(pairs, ["a", "b"], orient="row"))
    assert_frame_equal(space.evaluate(VIEWS, pairs=table), space.evaluate(VIEWS, pairs=pairs))
    queries, gallery = {"a": VIEWS["a"]}, {"b": VIEWS["b"]}
    expected = space.evaluate_relevance(queries, gallery, relevance=pairs)
    assert_frame_equal(space.evaluate_relevance(queries, gallery, relevance=table), expected)


def test_labels_of_any_type(space, views, convert):
    table = convert(pl.DataFrame({"serial": IDS, "kind": list(LABELS.values()), "colour": "red"}).reverse())
    options = {"label_column": "kind", **READ_OPTIONS}
    expected = space.summarize_relevance(VIEWS, classes=LABELS)
    assert_frame_equal(space.summarize_relevance(views, classes=table, **options), expected)
    predictions = space.classify(views, labels=table, **options).predictions
    assert_frame_equal(predictions, space.classify(VIEWS, labels=LABELS).predictions)


def test_ids_apply_to_the_gallery_within_one_view(space):
    rows = VIEWS["a"].vectors
    results = space.search({"a": rows[:2]}, {"a": rows}, k=1, ids={"a": IDS})
    assert results.select("query", "item").rows() == [("0", IDS[0]), ("1", IDS[1])]


def test_unknown_read_options_raise(space):
    with pytest.raises(TypeError, match="'top_k'"):
        space.match(VIEWS, top_k=3)
    with pytest.raises(ComodalError, match="'c'"):
        space.match(VIEWS, ids={"c": IDS})


def test_transform_to_file_writes_a_prepared_gallery(space, tmp_path):
    path = tmp_path / "index.npz"
    space.transform_to_file("b", VIEWS["b"], path, role="gallery")
    assert read_view(path).role["for"] == "a"
    queries = {"a": VIEWS["a"]}
    assert_frame_equal(space.search(queries, {"b": path}), space.search(queries, {"b": VIEWS["b"]}))


def test_summarize_relevance_averages_each_direction(space):
    table = space.summarize_relevance(VIEWS, classes=LABELS, k=5)
    assert table.select("from", "to").rows() == [("a", "b"), ("b", "a")]
    for source, target, precision in table.select("from", "to", "precision").rows():
        per_query = space.evaluate_relevance(
            {source: VIEWS[source]}, {target: VIEWS[target]}, classes=LABELS, k=5
        )
        assert precision == pytest.approx(per_query["precision"].mean())
