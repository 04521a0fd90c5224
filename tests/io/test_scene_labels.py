"""The ways in which tables spell their labels."""

import json

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scene_formats import write_lines, write_rows

from comodal import ComodalError, read_scenes
from comodal.io.inputs import to_scenes


def read_labels(source, **options):
    return to_scenes(source, **options).collect()["labels"].to_list()


@pytest.fixture
def write_cells(tmp_path):
    return lambda *cells: write_rows(
        tmp_path / "a.csv", [("label", "text"), *((cell, "x") for cell in cells)]
    )


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("[ 3 12]", ["3", "12"]),
        ("[3. 4.]", ["3", "4"]),
        ("[3.0, nan]", ["3"]),
        ("3.0", ["3"]),
        ("('a',)", ["a"]),
        ("{'a', 'b'}", ["a", "b"]),
        ("[np.str_('a'), np.int64(7)]", ["a", "7"]),
        ("array(['a', 'b'], dtype='<U1')", ["a", "b"]),
        ('c("a", "b")', ["a", "b"]),
        ("[hot dog, b]", ["hot dog", "b"]),
        ('{a,"hot dog"}', ["a", "hot dog"]),
        ("set()", []),
        ("character(0)", []),
        ("(no genres listed)", ["(no genres listed)"]),
        ("N/A", []),
        ('{"choices": ["a", "b"]}', ["a", "b"]),
        ('[{"x": 1, "polygonlabels": ["a"]}, {"start": 0, "labels": ["b"]}]', ["a", "b"]),
        ('[{"taxonomy": [["animal", "a"]]}]', ["a"]),
    ],
)
def test_printed_collections(write_cells, cell, expected):
    assert read_labels(write_cells(cell, "z")) == [expected, ["z"]]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["0", "2", "-1"], [["0"], ["2"], []]),
        (["1", "-1"], [["1"], ["-1"]]),
        (["a", "b", "c", "a;b", "c; a"], [["a"], ["b"], ["c"], ["a", "b"], ["c", "a"]]),
        (["C", "F", "C#", "F#"], [["C"], ["F"], ["C#"], ["F#"]]),
        (["[1 0 1]", "[0 0 0]", "[0. 1. 0.]"], [["0", "2"], [], ["1"]]),
        (["[0, 1]", "[1]", "[0]"], [["0", "1"], ["1"], ["0"]]),
    ],
)
def test_the_other_cells_of_a_column_settle_its_reading(write_cells, cells, expected):
    assert read_labels(write_cells(*cells)) == expected


def test_labels_that_differ_in_case_are_reported(write_cells, caplog):
    assert read_labels(write_cells("cat", "CAT")) == [["cat"], ["CAT"]]
    assert "'CAT' and 'cat'" in caplog.text


def test_native_files_and_dicts_are_stripped_and_expanded(tmp_path):
    records = [{"labels": labels, "texts": []} for labels in ([1, 0, 1], [0, 1.0, 0], [0, 0, 0])]
    path = write_lines(tmp_path / "a.jsonl", records)
    assert read_labels(path) == read_labels(records) == [["0", "2"], ["1"], []]
    (tmp_path / "names.txt").write_text("a\nb\nc\n")
    assert read_labels(path, names=tmp_path / "names.txt") == [["a", "c"], ["b"], []]
    records = [{"labels": [" a ", " ", "null"], "texts": []}]
    assert read_labels(write_lines(path, records)) == read_labels(records) == [["a", "null"]]


def test_one_hot_columns_are_labels_unless_another_file_has_them(tmp_path):
    path = write_rows(tmp_path / "a.csv", [("id", "text", "a", "b"), ("p", "x", 1, 1), ("q", "y", 0, "True")])
    assert read_labels(path) == [["a", "b"], ["b"]]
    labels = write_rows(tmp_path / "b.csv", [("id", "c", "d"), ("p", 1, 0), ("q", 0, 0)])
    assert read_labels([path, labels]) == [["c"], []]


def test_numbered_columns():
    frame = pl.DataFrame(
        [["a", "b", "x", "y", "z"]], ["tag1", "tag2", "caption_1", "Caption 2", "description"], orient="row"
    )
    assert read_scenes(frame).collect().rows() == [("0", ["a", "b"], ["x", "y"])]


CLASS_LABEL = {"_type": "ClassLabel", "names": ["a", "b"]}


@pytest.mark.parametrize(
    ("column", "values", "feature"),
    [
        ("label", [1, -1], CLASS_LABEL),
        ("intent", [1, None], CLASS_LABEL),
        ("labels", [[1], []], {"_type": "Sequence", "feature": CLASS_LABEL}),
        (
            "objects",
            [{"category": [1]}, {"category": []}],
            {"category": {"_type": "List", "feature": CLASS_LABEL}},
        ),
        ("objects", [[{"category": 1}], []], [{"category": CLASS_LABEL}]),
    ],
)
def test_hugging_face_class_names(tmp_path, column, values, feature):
    metadata = {"huggingface": json.dumps({"info": {"features": {column: feature}}})}
    table = pa.table({"text": ["x", "y"], column: values}, metadata=metadata)
    pq.write_table(table, tmp_path / "a.parquet")
    with pa.ipc.new_stream(tmp_path / "a.arrow", table.schema) as stream:
        stream.write_table(table)
    for source in (tmp_path / "a.parquet", tmp_path / "a.arrow", table):
        assert read_labels(source) == [["b"], []]


def test_recurring_parts_suggest_a_separator(write_cells, caplog):
    read_labels(write_cells("dog, cat", "dog, fish", "bird, fish"))
    assert "--label-separator ','" in caplog.text


def test_an_unnamed_first_column_gives_the_ids_in_every_form(tmp_path):
    frame = pl.DataFrame({"": ["a", "b"], "label": ["x", "y"], "text": ["t", "u"]})
    arrow_table = pa.table(frame.to_dict(as_series=False))
    frame.write_csv(tmp_path / "a.csv")
    frame.write_parquet(tmp_path / "a.parquet")
    frame.write_ipc(tmp_path / "a.arrow")
    for source in (frame, frame.lazy(), arrow_table, *tmp_path.iterdir()):
        assert read_scenes(source).collect()["id"].to_list() == ["a", "b"]


@pytest.mark.parametrize("objects", [{"name": ["a", "b"]}, [{"name": "a"}, {"name": "b"}]])
def test_dotted_names(tmp_path, objects):
    records = [{"text": "x", "objects": objects}]
    for source in (write_lines(tmp_path / "a.jsonl", records), pl.DataFrame(records), pd.DataFrame(records)):
        assert read_labels(source, label_column="objects.name") == [["a", "b"]]
        with pytest.raises(ComodalError, match="field 'nmae'"):
            read_labels(source, label_column="objects.nmae")


def test_a_table_without_a_header_and_with_class_names(tmp_path):
    path = write_rows(tmp_path / "a.tsv", [("x", "0,2"), ("y", "1")], delimiter="\t")
    (tmp_path / "names.txt").write_text("a\nb\nc\n")
    options = {"no_header": True, "text_column": "1", "label_column": "2", "label_separator": ","}
    assert read_labels(path, names=tmp_path / "names.txt", **options) == [["a", "c"], ["b"]]


def test_rejected_labels_are_left_out_and_their_text_counts_once(tmp_path):
    rows = [("x", "a", "accept"), ("x", "b", "reject"), ("x", "c", "accept"), ("y", "a", "ignore")]
    records = [dict(zip(("text", "label", "answer"), row, strict=True)) for row in rows]
    actual = read_scenes(write_lines(tmp_path / "a.jsonl", records)).collect().drop("id").rows()
    assert actual == [(["a", "c"], ["x"]), ([], ["y"])]
    assert read_labels(pl.DataFrame({"label": ["a", "b"], "answer": ["yes", "no"]})) == [["a"], ["b"]]


@pytest.mark.parametrize("confidences", [[2, 97], ["2%", "97 %"], [0.02, 0.97], [[0.02], [0.97]]])
def test_confidences_as_fractions_or_percentages(confidences):
    assert read_labels(pl.DataFrame({"label": ["a", "b"], "confidence": confidences})) == [[], ["b"]]


def test_a_rating_is_no_confidence():
    with pytest.raises(ComodalError, match="'5' is not a confidence"):
        read_labels(pl.DataFrame({"label": ["a", "b"], "confidence": [1, 5]}))


def test_a_native_line_may_have_a_confidence_for_each_label_or_none(tmp_path):
    records = [{"labels": ["a", "b"], "texts": [], "confidence": [0.1, 0.9]}, {"labels": ["a", "c"]}]
    assert read_labels(write_lines(tmp_path / "a.jsonl", records)) == [["b"], ["a", "c"]]
