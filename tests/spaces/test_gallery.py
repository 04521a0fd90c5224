"""An open gallery, the filter by id, and the row that matched."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from synthetic_spaces import WIDTHS, build_random_space, compute_reference_scores, sample_normal

from comodal import ComodalError, View


def build_view(row_count, rows_per_item=1):
    vectors = sample_normal(row_count, WIDTHS["b"])
    vectors[3] = np.nan
    item_indices = np.random.default_rng(0).permutation(row_count) // rows_per_item
    return View(vectors, [f"item{index}" for index in item_indices])


@pytest.mark.parametrize(("views", "has_hubs"), [("ab", True), ("abc", True), ("ab", False)])
@pytest.mark.parametrize("hub_correction", [True, False])
@pytest.mark.parametrize("is_prepared", [False, True])
def test_an_open_gallery_gives_the_results_of_its_file(
    views, has_hubs, hub_correction, is_prepared, tmp_path
):
    space, data = build_random_space(views, hub_correction=has_hubs), build_view(500, 2)
    space.transform_to_file("b", data, tmp_path / "index.npz", role="gallery", for_view=views[-1])
    gallery = space.open_gallery({"b": tmp_path / "index.npz" if is_prepared else data})
    assert len(gallery) == 499
    for name in views:
        queries = {name: sample_normal(20, WIDTHS[name], seed=1)}
        options = {"k": 7, "hub_correction": hub_correction, "with_rows": True}
        expected = space.search(queries, {"b": data}, **options)
        assert_frame_equal(space.search(queries, gallery, **options), expected, abs_tol=1e-5)


@pytest.mark.parametrize("rows_per_item", [1, 5, 40])
@pytest.mark.parametrize("is_open", [False, True])
def test_the_row_is_the_items_best(rows_per_item, is_open):
    space, data, queries = (
        build_random_space(),
        build_view(6000, rows_per_item),
        sample_normal(9, WIDTHS["a"]),
    )
    scores = np.nan_to_num(compute_reference_scores(space, "a", queries, "b", data), nan=-np.inf)
    gallery = space.open_gallery({"b": data}) if is_open else {"b": data}
    for query, _, item, _, row in space.search({"a": queries}, gallery, with_rows=True).rows():
        assert row == np.where((data.ids == item).to_numpy(), scores[int(query)], -np.inf).argmax()


@pytest.mark.parametrize("is_open", [False, True])
def test_a_filter_ranks_as_the_whole_gallery_does(is_open, caplog):
    space, data, query = build_random_space(), build_view(300, 3), {"a": sample_normal(WIDTHS["a"])}
    gallery = space.open_gallery({"b": data}) if is_open else {"b": data}
    among = {f"item{index}" for index in range(0, 200, 7)}
    expected = (
        space.search(query, gallery, k=100, with_rows=True).filter(pl.col("item").is_in(among)).head(10)
    )
    actual = space.search(query, gallery, among=among, with_rows=True)
    assert_frame_equal(actual.drop("rank"), expected.drop("rank"), abs_tol=1e-5)
    assert space.search(query, gallery, among="item5")["item"].to_list() == ["item5"]
    for ids in ([], ["unknown"]):
        assert_frame_equal(space.search(query, gallery, among=ids, with_rows=True), actual.clear())
    assert "no item" in caplog.text


def test_a_gallerys_own_item_finds_itself_from_any_thread():
    space = build_random_space()
    gallery = space.open_gallery({"b": build_view(200)})
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda item: space.search(gallery, gallery, items=item, k=1), gallery.ids))
    assert pl.concat(results)["item"].to_list() == gallery.ids.to_list()
    np.testing.assert_allclose(pl.concat(results)["score"], 1, atol=1e-5)
    with pytest.raises(ComodalError, match="another space"):
        pickle.loads(pickle.dumps(space)).search(gallery, gallery)


def test_the_matching_text_is_named_and_other_texts_are_refused(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    space, vectors = build_random_space(), sample_normal(4, WIDTHS["b"])
    space.save("space")
    View(vectors, ["1.jpg", "2.jpg", "1.jpg", "2.jpg"]).save("captions.npz")
    np.save("query.npy", vectors[2:3])
    texts = pl.DataFrame({"image": [2, 1, 1, 2], "caption": ["a cat", "a dog", "a puppy", "a kitten"]})
    texts.write_csv("captions.csv")
    search = ["search", "space", "--queries", "b=query.npy", "--gallery", "b=captions.npz"]
    cli(*search, "--texts", "captions.csv", "-k", 1, "-o", "top.csv")
    assert pl.read_csv("top.csv").select("item", "row", "text").rows() == [("1.jpg", 2, "a puppy")]
    (tmp_path / "ids.txt").write_text("2.jpg\n")
    assert "1.jpg" not in cli(*search, "--among", "ids.txt").out
    with pytest.raises(ComodalError, match=r"2 rows in .* but 1 texts"):
        space.open_gallery({"b": "captions.npz"}, texts=texts.head(3))
    with pytest.raises(ComodalError, match="none is shared"):
        space.open_gallery({"b": "captions.npz"}, texts=texts.with_columns(pl.col("image") + 5))
