"""Several tables of pairs in one fit, evaluation or report."""

import numpy as np
import polars as pl
import pytest

import comodal
from comodal.data.pairs import pair_views

NAMES = ("image", "text", "audio")


def build_table(names, indices):
    return pl.DataFrame({name: [f"{name}{index}" for index in indices] for name in names})


def list_links(pairing, left, right):
    return list(zip(*pairing.find_links(left, right), strict=True))


@pytest.fixture(scope="module")
def views():
    rng = np.random.default_rng(0)
    latents = rng.normal(size=(300, 6))
    ids = build_table(NAMES, range(300))
    return {
        name: comodal.View(latents @ rng.normal(size=(6, 12)) + 0.1 * rng.normal(size=(300, 12)), ids[name])
        for name in NAMES
    }


def test_tables_join_on_their_common_view(views):
    tables = [build_table(["image", "text"], [0, 1, 2]), build_table(["audio", "text"], [2, 3])]
    tables[1] = tables[1].with_columns(weight=0.5)
    for ordered_tables in (tables, tables[::-1]):
        pairing = pair_views(views, ordered_tables)
        assert pairing.ids.to_list() == ["text0", "text1", "text2", "text3"]
        assert list_links(pairing, "image", "text") == [(0, 0), (1, 1), (2, 2)]
        assert list_links(pairing, "audio", "text") == [(2, 2), (3, 3)]
        assert list_links(pairing, "image", "audio") == [(2, 2)]
        assert pairing.members["audio"].weights.tolist() == [0.5, 0.5]


def test_equal_ids_in_different_views_are_different_items():
    views = {name: comodal.View(np.eye(3)) for name in "abcd"}
    pairing = pair_views(views, [pl.DataFrame({"a": [0], "b": [1]}), pl.DataFrame({"c": [0], "d": [2]})])
    assert list_links(pairing, "c", "d") == [(0, 2)]
    assert list_links(pairing, "a", "d") == []


def test_an_error_names_the_table(views):
    tables = [build_table(["image", "text"], range(20)), build_table(["text", "sound"], range(20))]
    with pytest.raises(comodal.ComodalError, match=r"table 2 .* name the id columns after the views"):
        comodal.fit(views, pairs=tables)


def test_views_that_no_table_pairs_directly_can_be_searched(cli, views, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, view in views.items():
        view.save(f"{name}.npz")
    for path, names, indices in [
        ("first.csv", NAMES[:2], range(100)),
        ("second.csv", NAMES[1:], range(100, 200)),
        ("first-test.csv", NAMES[:2], range(200, 300)),
        ("second-test.csv", NAMES[1:], range(200, 300)),
    ]:
        build_table(names, indices).write_csv(path)
    specs = [f"{name}={name}.npz" for name in NAMES]
    cli("fit", *specs, "--pairs", "first.csv", "--pairs", "second.csv", "--method", "linear", "-o", "space")
    assert {"first.csv", "second.csv"} <= set(comodal.load("space").info()["sources"])
    test_pairs = ["--pairs", "first-test.csv", "--pairs", "second-test.csv"]
    cli("evaluate", "space", *specs, *test_pairs, "-o", "recall.csv")
    recall = pl.read_csv("recall.csv")
    assert recall.height == 7
    assert recall["R@10"].min() > 90
    cli("report", "space", *specs, *test_pairs, "-o", "report.html")
    cli("audit", *specs, *test_pairs, "-o", "audit.csv")
    assert pl.read_csv("audit.csv")["view"].value_counts()["count"].to_list() == [100] * 3
