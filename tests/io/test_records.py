"""Scenes from Python objects: a frame reads as its file does, and a dict is one scene."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scene_formats import write_rows

from comodal import read_scenes
from comodal.data.scenes import MAX_LABELS, MAX_TEXT_BYTES, MAX_TEXTS, SCENE_SCHEMA
from comodal.errors import ComodalError
from comodal.io.inputs import to_scenes

FRAME_TYPES = [pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table]

# By name: (columns, read options, expected scenes).
TABLE_CASES = {
    "label_name": (
        {"ImageID": ["a", "b"], "LabelName": ["dog", "cat"]},
        {},
        [("a", ["dog"], []), ("b", ["cat"], [])],
    ),
    "repeated_ids": (
        {"ID": [1, 2, 1], "Tags": ["bag | red", "['hat', 'a|b']", "sale"], "Text": ["A tote", None, "Cheap"]},
        {},
        [("1", ["bag", "red", "sale"], ["A tote", "Cheap"]), ("2", ["hat", "a|b"], [])],
    ),
    "list_columns": (
        {"image_id": [7, 8, 7], "labels": [["a|b", None, ""], None, ["c"]], "texts": [[" x "], [], ["y"]]},
        {},
        [("7", ["a|b", "c"], ["x", "y"]), ("8", [], [])],
    ),
    "repeated_labels": (
        {"id": [1, 2], "label": ["a|b|a", "c"]},
        {},
        [("1", ["a", "b"], []), ("2", ["c"], [])],
    ),
    "confidence": (
        {"id": [1, 1, 1, 1], "label": list("abcd"), "Confidence": [0.0, 0.9, 0.2, None]},
        {},
        [("1", ["b", "d"], [])],
    ),
    "confidence_as_text": (
        {"id": [1, 1, 1], "label": list("abc"), "confidence": ["0", "0.3", "0.1"]},
        {"min_confidence": 0.2},
        [("1", ["b"], [])],
    ),
    "image_id_before_id": (
        {"id": [0, 1], "image_id": [5, 5], "caption": ["x", "y"]},
        {},
        [("5", [], ["x", "y"])],
    ),
    "no_ids": (
        {"label": ["hot dog", None], "text": ["A meal.", None], "other": [1, 2]},
        {},
        [("0", ["hot dog"], ["A meal."]), ("1", [], [])],
    ),
    "numbers": ({"id": [7, 8], "label": [3, None]}, {}, [("7", ["3"], []), ("8", [], [])]),
    "options": (
        {"key": ["007"], "things": ["a,b"], "title": ["x"], "body": ["y"], "text": ["z"]},
        {
            "id_column": "key",
            "label_column": "things",
            "text_column": ["title", "body"],
            "label_separator": ",",
        },
        [("007", ["a", "b"], ["x", "y"])],
    ),
}


def read_rows(data, **options):
    frame = to_scenes(data, **options).collect()
    assert frame.schema == SCENE_SCHEMA
    return frame.rows()


@pytest.mark.parametrize("frame_type", FRAME_TYPES)
@pytest.mark.parametrize("case", TABLE_CASES)
def test_every_frame_type_gives_the_expected_scenes(case, frame_type):
    columns, options, expected = TABLE_CASES[case]
    assert read_rows(frame_type(columns), **options) == expected
    assert read_scenes(frame_type(columns), **options).collect().rows() == expected


@pytest.mark.parametrize("file_format", ["csv", "parquet", "ndjson"])
@pytest.mark.parametrize("case", TABLE_CASES)
def test_every_file_type_gives_the_expected_scenes(tmp_path, case, file_format):
    columns, options, expected = TABLE_CASES[case]
    path = tmp_path / f"scenes.{file_format}"
    if file_format == "csv":
        rows = [
            [json.dumps(cell) if isinstance(cell, list) else cell for cell in row]
            for row in zip(*columns.values(), strict=True)
        ]
        write_rows(path, [list(columns), *rows])
    else:
        getattr(pl.DataFrame(columns), f"write_{file_format}")(path)
    assert read_rows(path, **options) == expected


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.Table.from_pandas])
@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (pd.Index([5, 9, 2]), [("5", ["a"]), ("9", ["b"]), ("2", ["c"])]),
        (pd.Index([5, 9, 5]), [("0", ["a"]), ("1", ["b"]), ("2", ["c"])]),
        (pd.Index([5, 9, 5], name="photo"), [("5", ["a", "c"]), ("9", ["b"])]),
        (pd.Index(list("pqp"), name="id"), [("p", ["a", "c"]), ("q", ["b"])]),
    ],
)
def test_a_pandas_index_gives_the_ids_if_it_is_named_or_distinct(convert, index, expected):
    frame = convert(pd.DataFrame({"label": list("abc")}, index=index))
    assert [row[:2] for row in read_rows(frame)] == expected


def test_pandas_na_is_a_missing_value():
    frame = pd.DataFrame({"id": ["p"], "labels": pd.array([pd.NA], "string")})
    assert read_rows(frame) == read_rows({"id": "p", "labels": pd.NA}) == [("p", [], [])]


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pl.DataFrame({"title": ["x"]}), "the frame has no column of labels or of text, only 'title';"),
        (pd.DataFrame({"title": ["x"]}), "the frame has no column of labels or of text, only 'title';"),
        (pd.DataFrame([["x", "y"]], columns=["text", "text"]), "two columns named 'text'"),
        (pd.DataFrame({"tags": ["a", "['b'"]}), "row 1, column 'tags'.* is not a list"),
        (pl.DataFrame({"id": ["a", None], "text": ["x", "y"]}), "row 1 has no id"),
    ],
)
def test_an_invalid_frame_is_rejected(frame, message):
    with pytest.raises(ComodalError, match=message):
        read_rows(frame)


@pytest.mark.parametrize("container", [list, iter])
@pytest.mark.parametrize(
    ("records", "expected"),
    [
        (
            [{"id": "001", "labels": ["a", None, ""], "texts": ["x", "y"]}, {"id": None, "labels": None}],
            [("001", ["a"], ["x", "y"]), ("1", [], [])],
        ),
        ([{"label": "a|b", "text": "A meal.", "other": 1}], [("0", ["a|b"], ["A meal."])]),
        ([{"id": 7, "labels": 3}, {"id": 7, "labels": np.nan}], [("7", ["3"], []), ("7", [], [])]),
        ([{"labels": [1.0, 2.5]}], [("0", ["1", "2.5"], [])]),
        ([{"texts": "x"}], [("0", [], ["x"])]),
        ([{"File Name": "a.jpg", "Tags": ["dog"], "caption": "x"}], [("a.jpg", ["dog"], ["x"])]),
        ([{"ImageID": "a", "LabelName": "dog"}], [("a", ["dog"], [])]),
    ],
)
def test_each_dict_is_one_scene(container, records, expected):
    assert read_rows(container(records)) == expected


def test_one_dict_with_sets_and_arrays():
    record = {"labels": np.array([4, 5]), "texts": {np.str_('"x"\n')}}
    assert read_rows(record) == [("0", ["4", "5"], ['"x"\n'])]


def test_the_column_options_name_the_keys_of_dicts():
    records = [{"key": 1, "id": 0, "things": ["a"], "title": "x", "body": "y"}, {"key": 2, "body": "z"}]
    options = {"id_column": "key", "label_column": "things", "text_column": ["title", "body"]}
    assert read_rows(records, **options) == [("1", ["a"], ["x", "y"]), ("2", [], ["z"])]
    with pytest.raises(ComodalError, match="unknown key 'thing'"):
        read_rows(records, **options | {"label_column": "thing"})
    with pytest.raises(ComodalError, match="do not apply to dicts"):
        read_rows(records, **options, label_separator=",")


def test_a_generator_can_be_read_twice():
    scenes = to_scenes({"labels": label} for label in range(3))
    assert scenes.collect().height == scenes.collect().height == 3


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "got NoneType"),
        ([{"labels": []}, "dog"], "scene 1 is a str"),
        ({"kind": ["dog"]}, "neither 'labels' nor 'texts', only .'kind'."),
        ({"labels": ["dog"], "txets": "x"}, "scene 0 has no 'texts', but has 'txets'"),
        ({"labels": [["dog"]]}, "scene 0: .* got list"),
        ({"labels": {"dog": 0.1}}, "got dict"),
        ({"labels": [True]}, "got bool"),
        ({"texts": b"x"}, "got bytes"),
        ({"texts": "\ud800"}, "surrogate"),
        ([{"labels": []}, {"labels": range(MAX_LABELS + 1)}], "scene 1: 2,001 labels"),
        ({"texts": ["x"] * (MAX_TEXTS + 1)}, "10,001 texts"),
        ({"texts": ["é" * (MAX_TEXT_BYTES // 2), "a"]}, "1,000,001 bytes of text"),
    ],
)
def test_an_invalid_dict_is_rejected(data, message):
    with pytest.raises(ComodalError, match=message):
        to_scenes(data)


def test_repeats_do_not_count_towards_the_limit_on_labels():
    assert len(read_rows({"labels": ["dog"] * (MAX_LABELS + 1)})) == 1
