from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from synthetic_spaces import (
    DIM,
    build_identity_space,
    build_random_space,
    compute_reference_scores,
    sample_normal,
    select_reference_top_k,
)
from threadpoolctl import threadpool_info, threadpool_limits

from comodal.data.view import View
from comodal.errors import ComodalError
from comodal.spaces import search
from comodal.spaces.projection import Projection, ProjectionPart, Scaler
from comodal.spaces.roles import VectorFormat, build_transform_metadata, resolve_format
from comodal.spaces.space import Space


@pytest.fixture(scope="module", autouse=True)
def use_small_tiles():
    with pytest.MonkeyPatch.context() as patch:
        for name, size in {
            "QUERY_TILE_SIZE": 3,
            "GALLERY_TILE_SIZE": 32,
            "_MAX_BATCH_VALUES": 7 * DIM,
        }.items():
            patch.setattr(search, name, size)
        yield


def assert_results_equal(table, expected):
    assert table.columns == ["query", "rank", "item", "score"]
    assert table["item"].to_list() == [name for top in expected for name, _ in top]
    assert table["rank"].to_list() == [rank + 1 for top in expected for rank in range(len(top))]
    np.testing.assert_allclose(table["score"], [score for top in expected for _, score in top], atol=1e-5)


@given(st.integers(0, 999), st.integers(2, 150), st.integers(1, 12), st.integers(1, 200), st.booleans())
def test_search_equals_reference(seed, size, k, distinct_ids, has_duplicates):
    rng, space = np.random.default_rng(seed), build_random_space()
    queries, gallery = sample_normal(9, 9, seed=seed), sample_normal(size, 12, seed=seed)
    if has_duplicates:
        gallery = gallery[rng.integers(0, min(size, 5), size)]
    gallery[1:][rng.random(size - 1) < 0.1] = np.nan
    ids = [f"item {index}" for index in rng.integers(0, distinct_ids, size)]
    table = space.search({"a": queries}, {"b": View(gallery, ids)}, k=k)
    assert_results_equal(
        table, select_reference_top_k(compute_reference_scores(space, "a", queries, "b", gallery), ids, k)
    )
    assert table["query"].unique(maintain_order=True).to_list() == list("012345678")


@pytest.mark.parametrize("device", ["cpu", "torch"])
@pytest.mark.parametrize("hub_correction", [True, False])
def test_search_gallery_sorted_by_ascending_score(device, hub_correction):
    space, queries, gallery = build_random_space(), sample_normal(4, 9), sample_normal(200, 12)
    gallery = gallery[compute_reference_scores(space, "a", queries, "b", gallery)[0].argsort()]
    gallery[50] = np.nan
    table = space.search({"a": queries}, {"b": gallery}, k=2, hub_correction=hub_correction, device=device)
    scores = compute_reference_scores(space, "a", queries, "b", gallery, hub_correction)
    assert_results_equal(table, select_reference_top_k(scores, list(map(str, range(200))), 2))


@pytest.mark.parametrize("k", [1, 40])
def test_search_large_tiles_with_many_duplicates(monkeypatch, k):
    monkeypatch.setattr(search, "GALLERY_TILE_SIZE", 900)
    space, queries, gallery = build_random_space(), sample_normal(3, 9), sample_normal(2000, 12)
    gallery[::3] = gallery[compute_reference_scores(space, "a", queries, "b", gallery)[0].argmax()]
    expected = select_reference_top_k(
        compute_reference_scores(space, "a", queries, "b", gallery), list(map(str, range(2000))), k
    )
    assert_results_equal(space.search({"a": queries}, {"b": gallery}, k=k), expected)


def test_search_restores_blas_thread_limit():
    with threadpool_limits(2, "blas"):
        before = threadpool_info()
        build_random_space().search({"a": sample_normal(3, 9)}, {"b": sample_normal(400, 12)})
        assert threadpool_info() == before


def test_an_item_finds_itself_within_one_view():
    rows = sample_normal(40, 9)
    table = build_random_space().search({"a": rows}, {"a": rows}, k=1)
    assert table["query"].equals(table["item"])
    np.testing.assert_allclose(table["score"], 1, atol=1e-6)


def test_a_zero_query_ties_with_everything():
    gallery = View(sample_normal(70, DIM), [f"{index:02}" for index in range(70)][::-1])
    table = build_identity_space().search({"a": np.zeros(DIM)}, {"b": gallery}, k=3)
    assert table["item"].to_list() == ["00", "01", "02"]


def test_missing_rows_are_skipped_with_a_warning(caplog):
    queries, gallery = sample_normal(3, 9), sample_normal(4, 12)
    queries[1] = gallery[2] = np.nan
    table = build_random_space().search({"a": queries}, {"b": gallery})
    assert (set(table["query"]), set(table["item"])) == ({"0", "2"}, {"0", "1", "3"})
    assert caplog.text.count("skipped 1 missing") == 2


@pytest.mark.parametrize("source", ["a", "b", "c"])
def test_faiss_ranks_prepared_vectors_as_search_does(source):
    import faiss

    space, gallery = build_random_space("abc"), sample_normal(300, 12)
    queries = sample_normal(8, space.projections[source].width, seed=1)
    index = faiss.IndexFlatIP(DIM + 1)
    index.add(space.transform("b", gallery, role="gallery", for_view=source))
    scores, items = index.search(space.transform(source, queries, role="query"), 5)
    table = space.search({source: queries}, {"b": gallery}, k=5)
    assert table["item"].cast(int).to_list() == items.ravel().tolist()
    np.testing.assert_allclose(table["score"], scores.ravel(), atol=1e-5)


@pytest.mark.parametrize(
    ("role", "for_view"), [(None, None), ("query", None), *(("gallery", v) for v in "abc")]
)
@pytest.mark.parametrize("has_metadata", [True, False])
@pytest.mark.parametrize("hub_correction", [True, False])
def test_prepared_gallery_results_equal_raw_gallery_results(role, for_view, has_metadata, hub_correction):
    space, queries, gallery = build_random_space("abc"), sample_normal(2, 9), sample_normal(50, 12)
    vectors = space.transform("b", gallery, role=role, for_view=for_view)
    view = View(
        vectors,
        role=build_transform_metadata(space, "b", resolve_format(space, "b", role, for_view))
        if has_metadata
        else None,
    )
    prepared = role is None and not has_metadata
    table = space.search({"a": queries}, {"b": view}, hub_correction=hub_correction, prepared=prepared)
    scores = compute_reference_scores(space, "a", queries, "b", gallery, hub_correction)
    assert_results_equal(table, select_reference_top_k(scores, list(map(str, range(50))), 10))


def test_vectors_from_another_space_or_view_are_refused():
    space, other, queries = build_random_space(), build_random_space(seed=1), {"a": sample_normal(2, 9)}
    vectors = other.transform("b", sample_normal(50, 12), role="gallery")
    with_metadata = View(vectors, role=build_transform_metadata(other, "b", VectorFormat("gallery", "a")))
    for gallery, prepared in ((with_metadata, False), (vectors, False), (vectors, True)):
        with pytest.raises(ComodalError, match=r"another space|not prepared by this space"):
            space.search(queries, {"b": gallery}, prepared=prepared)
    with pytest.raises(ComodalError, match="holds the view 'b', not 'a'"):
        other.search(queries, {"a": with_metadata})
    with pytest.raises(ComodalError, match="already transformed"):
        other.transform("b", with_metadata)
    with pytest.raises(ComodalError, match="--prepared"):
        space.search(queries, {"b": space.transform("b", sample_normal(5, 12))})


def test_space_without_centroids_searches_by_cosine_and_adds_no_column():
    old = Projection(Scaler.identity(DIM), (ProjectionPart(length=None),))
    new = Projection(Scaler.identity(9), (ProjectionPart(sample_normal(9, DIM), length=None),))
    space, queries, gallery = (
        Space({"old": old, "new": new}, {"method": "ridge"}),
        sample_normal(3, 9),
        sample_normal(40, DIM),
    )
    np.testing.assert_array_equal(space.transform("old", gallery), gallery)
    assert space.transform("new", queries, role="query").shape == (3, DIM)
    expected = select_reference_top_k(
        compute_reference_scores(space, "new", queries, "old", gallery), list(map(str, range(40))), 10
    )
    assert_results_equal(space.search({"new": queries}, {"old": gallery}), expected)


def test_carried_items_need_no_data():
    space = build_identity_space(3)
    space.items = {
        "a": View(np.eye(3), ["cat", "dog", "cup"]),
        "b": View(np.eye(3)[::-1], ["mug", "pup", "kit"]),
    }
    table = space.search("a", "b", items=["dog", "cat"], k=1)
    assert table.select("query", "item").rows() == [("dog", "pup"), ("cat", "kit")]
    with pytest.raises(ComodalError, match="unknown a item 'dgo'"):
        space.search("a", "b", items="dgo")


@pytest.mark.parametrize(
    ("queries", "gallery", "k", "message"),
    [
        ({"a": np.ones(9)}, {"b": np.eye(12)}, 0, "at least 1"),
        ({"a": np.ones(9)}, {"b": np.eye(12)}, 2.5, "must be an integer"),
        (np.ones(9), {"b": np.eye(12)}, 1, "with their view's name"),
        ({"a": np.ones(9)}, {"b": np.empty((0, 12))}, 1, "no rows"),
        ({"a": np.ones(9)}, {"b": np.full((2, 12), np.nan)}, 1, "only missing"),
        ({"a": np.full(9, np.nan)}, {"b": np.eye(12)}, 1, "all missing"),
    ],
)
def test_invalid_search_arguments_raise(queries, gallery, k, message):
    with pytest.raises(ComodalError, match=message):
        build_random_space().search(queries, gallery, k=k)


@pytest.mark.parametrize("hub_correction", [True, False])
def test_match_equals_brute_force_assignment_in_either_view_order(hub_correction):
    space, left, right = build_random_space(), View(sample_normal(4, 9), list("zyxw")), sample_normal(6, 12)
    scores = compute_reference_scores(space, "a", left, "b", right, hub_correction)
    best = max(permutations(range(6), 4), key=lambda columns: scores[range(4), columns].sum())
    table = space.match({"a": left, "b": right}, hub_correction=hub_correction)
    assert table.select("a", "b").rows() == list(zip("zyxw", map(str, best), strict=True))
    np.testing.assert_allclose(
        table["score"],
        compute_reference_scores(space, "a", left, "b", right, False)[range(4), best],
        atol=1e-6,
    )
    swapped = space.match({"b": right, "a": left}, hub_correction=hub_correction)
    assert set(swapped.select("a", "b").rows()) == set(table.select("a", "b").rows())


def test_match_pools_repeated_ids_skips_missing_rows_and_has_a_limit():
    space = build_identity_space(2)
    left = View(np.array([[1, 0.2], [0, 1], [1, -0.2], [np.nan] * 2]), ["p", "q", "p", "r"])
    table = space.match({"a": left, "b": View(np.eye(2), ["east", "north"])})
    assert table.rows() == [("p", "east", pytest.approx(1)), ("q", "north", pytest.approx(1))]
    with pytest.raises(ComodalError, match="limit"):
        space.match({"a": np.ones((30_000, 2)), "b": np.ones((30_000, 2))})
    with pytest.raises(ComodalError, match="two views"):
        space.match({"a": left})
