"""Ids join inputs that bring different things, and never fuse the rows of inputs that bring the same."""

import logging

import pandas as pd
import polars as pl
import pytest
from scene_formats import write_json, write_lines, write_rows

from comodal import ComodalError, read_scenes
from comodal.io.scenes.reader import describe_scene_inputs

HEADER = ("id", "label", "text")
TRAIN = [(index, f"train{index % 3}", f"a {index}") for index in range(6)]
TEST = [(index, f"test{index % 2}", f"b {index}") for index in range(6)]
EXPECTED = [([label], [text]) for _, label, text in TRAIN + TEST]


def read_content(*sources, **options):
    return read_scenes(*sources, **options).collect().select("labels", "texts").rows()


def build_frames():
    return [pd.DataFrame(rows, columns=HEADER) for rows in (TRAIN, TEST)]


def write_job(directory, rows, prefix=""):
    """Write COCO labels and a caption table, with the file names that every job uses."""
    directory.mkdir(exist_ok=True)
    content = {
        "images": [{"id": index, "file_name": f"{index}.png"} for index, _, _ in rows],
        "annotations": [{"image_id": index, "category_id": label} for index, label, _ in rows],
        "categories": [{"id": label, "name": label} for label in {row[1] for row in rows}],
    }
    captions = [("file_name", "caption"), *((f"{index}.png", text) for index, _, text in rows)]
    return [
        write_json(directory / f"{prefix}labels.json", content),
        write_rows(directory / f"{prefix}captions.csv", captions),
    ]


@pytest.mark.parametrize("file_format", ["csv", "parquet", "ndjson"])
def test_files_whose_ids_restart_are_appended(tmp_path, file_format):
    paths = [tmp_path / split / f"data.{file_format}" for split in ("train", "test")]
    for path, rows in zip(paths, (TRAIN, TEST), strict=True):
        path.parent.mkdir()
        getattr(pl.DataFrame(rows, HEADER, orient="row"), f"write_{file_format}")(path)
    scenes = read_scenes(*paths)
    assert read_content(*paths) == EXPECTED
    assert (
        scenes.collect()["file"].to_list()
        == [f"train/data.{file_format}"] * 6 + [f"test/data.{file_format}"] * 6
    )
    assert scenes.paths == tuple(paths)


def test_concatenated_frames_are_appended_also_after_saving(tmp_path):
    frame = pd.concat(build_frames())
    frame.to_csv(tmp_path / "a.csv")
    assert read_content(frame) == read_content(tmp_path / "a.csv") == EXPECTED
    assert read_content(frame.drop(columns="id")) == EXPECTED


def test_ids_that_restart_without_a_boundary_are_refused_unless_melted():
    frame = pd.concat(build_frames(), ignore_index=True)
    with pytest.raises(ComodalError, match=r"restart.*--id-column id"):
        read_content(frame)
    assert len(read_content(frame, id_column="id")) == 6
    assert len(read_content(frame.assign(label=frame["id"]))) == 6


def test_sheets_and_repeated_headers_are_appended(tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx", engine="xlsxwriter") as writer:
        for name, frame in zip("ab", build_frames(), strict=True):
            frame.to_excel(writer, sheet_name=name, index=False)
    joined = write_rows(tmp_path / "a.csv", [HEADER, *TRAIN, HEADER, *TEST])
    assert read_content(joined) == read_content(tmp_path / "a.xlsx") == EXPECTED


def test_an_unlabelled_split_is_appended(tmp_path):
    train = write_rows(tmp_path / "train.csv", [HEADER, *TRAIN])
    test = write_rows(tmp_path / "test.csv", [("id", "text"), *(row[::2] for row in TEST)])
    assert read_content(train, test) == EXPECTED[:6] + [([], texts) for _, texts in EXPECTED[6:]]


def test_two_jobs_stay_apart_in_two_directories_and_are_refused_in_one(tmp_path):
    paths = [*write_job(tmp_path / "a", TRAIN), *write_job(tmp_path / "b", TEST)]
    assert read_content(*paths) == EXPECTED
    assert read_content(*paths[::2]) == [(labels, []) for labels, _ in EXPECTED]
    with pytest.raises(ComodalError, match="share the id '0'"):
        read_content(*write_job(tmp_path, TRAIN, "a-"), *write_job(tmp_path, TEST, "b-"))


def test_several_label_or_text_files_join_one_of_the_other_kind(tmp_path):
    def write(name, column, *values):
        return write_rows(tmp_path / f"{name}.csv", [("id", column), *zip("pq", values, strict=False)])

    human, machine = write("human", "label", "a", "b"), write("machine", "label", "c")
    old, cumulative, other = (
        write("old", "text", "x"),
        write("all", "text", "x", "y"),
        write("other", "text", "z"),
    )
    assert read_content(human, machine, cumulative) == [(["a", "c"], ["x"]), (["b"], ["y"])]
    assert read_content(human, old, cumulative, other) == [(["a"], ["x", "z"]), (["b"], ["y"])]


def test_a_provenance_column_is_no_id(tmp_path):
    rows = [("file", "label", "text"), *((f"{row[1][:-1]}.csv", *row[1:]) for row in TRAIN + TEST)]
    assert read_content(write_rows(tmp_path / "a.csv", rows)) == EXPECTED


@pytest.mark.parametrize(
    ("column", "ids", "message"),
    [
        ("id", ["x"] * 10, "10 rows would become one scene, by the column 'id'"),
        ("file", ["train", "test"] * 10, "20 rows would become 2 scenes, by the column 'file'"),
        ("id", ["a", "NA", "b", "NA"], "line 5, column 'id': 'NA' marks a missing id"),
    ],
)
def test_ids_that_would_fuse_unrelated_rows_are_refused(tmp_path, column, ids, message):
    rows = [(column, "label", "text"), *((key, "dog", f"text {index}") for index, key in enumerate(ids))]
    with pytest.raises(ComodalError, match=message):
        read_content(write_rows(tmp_path / "a.csv", rows))


def test_an_unnamed_first_column_is_an_id_unless_it_counts_the_rows(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    labels = write_rows(tmp_path / "a.csv", [("", "label"), ("p", "a"), ("q", "b"), ("p", "c")])
    texts = write_rows(tmp_path / "b.csv", [("", "text"), ("q", "y"), ("p", "x")])
    assert read_content(labels, texts) == [(["a", "c"], ["x"]), (["b"], ["y"])]
    assert "a.csv: 3 rows became 2 scenes" in caplog.text
    assert read_content(write_rows(tmp_path / "c.csv", [("", *HEADER[1:]), *TRAIN, *TEST])) == EXPECTED


def test_a_directory_skips_earlier_outputs_except_detections(tmp_path):
    write_rows(tmp_path / "captions.csv", [("id", "text"), ("a.jpg", "A dog")])
    detection = {"id": "a.jpg", "labels": ["dog", "cat"], "scores": [0.9, 0.3], "labelled_by": "model"}
    write_lines(tmp_path / "detected.jsonl", [detection])
    write_lines(tmp_path / "audit.jsonl", [{"id": "a.jpg", "suspicion": 1, "flagged": True, "labels": ["x"]}])
    for name, header in [
        ("tags", "id label score"),
        ("words", "label rank word probability"),
        ("edges", "source target weight kind type"),
    ]:
        write_rows(tmp_path / f"{name}.csv", [header.split(), ["a.jpg"] * len(header.split())])
    assert read_content(tmp_path) == [(["dog", "cat"], ["A dog"])]
    assert read_content(tmp_path, min_confidence=0.8) == [(["dog"], ["A dog"])]


def test_describing_a_table(tmp_path):
    (description,) = describe_scene_inputs(
        write_rows(tmp_path / "a.csv", [(*HEADER, "url"), (1, "a", "b", "c")])
    )
    assert description["format"] == "table (CSV)"
    assert (description["id_column"], description["text_columns"], description["unread_columns"]) == (
        "id",
        ["text"],
        ["url"],
    )


@pytest.mark.parametrize(
    ("column", "values"), [("folder", ["cats", "dogs"]), ("image_path", ["cats/1.jpg", "dogs/1.jpg"])]
)
def test_one_file_name_in_two_directories_is_two_scenes(column, values):
    frame = pl.DataFrame({"file_name": ["1.jpg"] * 2, column: values, "label": ["a", "b"]})
    assert read_scenes(frame).collect().rows() == [("cats/1.jpg", ["a"], []), ("dogs/1.jpg", ["b"], [])]


@pytest.mark.parametrize("texts", ["a", "ab", "aab", "abb"])
def test_overlapping_windows_in_one_table_count_once(texts):
    rows = [(index, "dog", f"{text} {index}") for index in range(30) for text in texts]
    frame = pd.DataFrame(rows, columns=HEADER)
    expected = [(["dog"], [f"{text} {index}" for text in texts]) for index in range(30)]
    assert read_content(frame) == expected
    assert read_content(pd.concat([frame[: 20 * len(texts)], frame[10 * len(texts) :]])) == expected


def test_equal_captions_of_two_annotators_both_count():
    rows = [(index, "dog", f"a {index}") for index in range(30)]
    rows += [(index, "dog", f"{'a' if index % 3 else 'b'} {index}") for index in range(30)]
    assert [len(texts) for _, texts in read_content(pd.DataFrame(rows, columns=HEADER))] == [2] * 30


@pytest.mark.parametrize("column", ["path", "filename", "file_name"])
def test_source_documents_are_refused_as_ids_of_unrelated_rows(column):
    rows = [(f"batch{index // 10}.txt", f"label{index % 3}", f"text {index}") for index in range(30)]
    frame = pd.DataFrame(rows, columns=[column, "label", "text"])
    with pytest.raises(ComodalError, match=f"--id-column {column}"):
        read_content(frame)
    assert len(read_content(frame, id_column=column)) == len(read_content(frame.assign(label="dog"))) == 3


def test_texts_that_join_complete_scenes_are_reported(tmp_path, caplog):
    train = write_rows(tmp_path / "train.csv", [HEADER, *TRAIN])
    extra = write_rows(tmp_path / "extra.csv", [("id", "caption"), (0, "x"), (1, "y"), (9, "z")])
    with caplog.at_level(logging.INFO, "comodal"):
        assert len(read_content(train, extra)) == 7
    assert "2 of the 3 ids in extra.csv add text to scenes of train.csv" in caplog.text
