"""Tables with unconventional column names, through the commands and the library."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.datasets import load_breast_cancer

import comodal
from comodal.experiments.household import simulate


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def scenes():
    return simulate(400).filter(pl.col("texts").list.len() > 0).with_columns(pl.col("texts").list.head(1))


@pytest.fixture(scope="module")
def custom_table(scenes):
    return scenes.select(Ref="id", Things=pl.col("labels").list.join(";"), Blurb=pl.col("texts").list.first())


READ_FLAGS = ["--label-column", "Things", "--label-separator", ";", "--text-column", "Blurb"]


def test_a_frame_is_read_with_a_files_options(scenes, custom_table):
    options = {"label_column": "Things", "label_separator": ";", "text_column": "Blurb"}
    table = pd.DataFrame(custom_table.to_dict(as_series=False))
    list_table = table.assign(Things=table["Things"].str.split(";").map(tuple)).set_index("Ref")
    for frame, ids in [(custom_table, "Ref"), (table, "Ref"), (list_table, None), (list_table, "Ref")]:
        assert comodal.read_scenes(frame, id_column=ids, **options).collect().equals(scenes)


def test_an_update_that_omits_a_reading_option_is_refused(cli, custom_table):
    custom_table[:200].write_csv("first.csv")
    custom_table[200:].write_csv("second.csv")
    cli("learn", "first.csv", *READ_FLAGS, "-o", "graph")
    for file, options in [("second.csv", READ_FLAGS[4:]), ("first.csv", READ_FLAGS[:2] + READ_FLAGS[4:])]:
        assert "the same options" in cli("learn", file, *options, "-o", "graph", "--update", fails=True).err
    cli("learn", "second.csv", *READ_FLAGS, "-o", "graph", "--update")
    assert comodal.load("graph").counts.scenes == custom_table.height


def test_bare_texts_are_tagged_and_words_searched(cli, scenes):
    (graph := comodal.ConceptGraph().update(scenes)).save("graph")
    texts = ["a hound", "a mug"]
    expected = graph.tag([{"text": text} for text in texts], k=2)
    for data in (texts, pl.Series(texts), pd.Series(texts), np.array(texts)):
        assert graph.tag(data, k=2).equals(expected)
    assert graph.tag(texts[0], k=2).equals(expected[:2])
    assert graph.tag("a mug " * 1000, k=1).height == 1
    scenes.write_ndjson("scenes.jsonl")
    for paths in ("scenes.jsonl", ["scenes.jsonl"]):
        assert graph.tag(paths).equals(graph.tag(scenes))
    assert "cup" in cli("tag", "graph", "--text", "a mug", "-k", 1).out
    cli("embed", "graph", "-o", "space")
    assert "cup" in cli("search", "space", "--text", "Mug", "--gallery", "label", "-k", 1).out
    assert "cup" in cli("search", "space", "--text", "mu\u00adg", "--gallery", "label", "-k", 1).out


def test_one_table_gives_two_views(cli):
    data_set = load_breast_cancer()
    table = pl.DataFrame(data_set.data, list(data_set.feature_names))
    table.write_csv("data_set.csv")
    fit = ["fit", "mean=data_set.csv", "worst=data_set.csv", "--method", "linear", "-o", "space", "--force"]
    assert "the same vectors" in cli(*fit, "--vector-column", "mean*").err
    assert "names the view 'best'" in cli(*fit, "--vector-column", "best=worst*", fails=True).err
    cli(*fit, "--vector-column", "mean=mean*", "--vector-column", "worst=worst*")
    space = comodal.load("space")
    assert space.record["held_out"]["mean_recall"] > 88  # 85 if the shrinkage search stops at a local optimum
    np.testing.assert_allclose(
        space.transform("worst", table), space.transform("worst", data_set.data[:, 20:]), atol=1e-5
    )
