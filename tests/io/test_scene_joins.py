"""Joining files by id."""

import logging
import random
import tempfile

import pytest
from scene_formats import write_json, write_lines, write_rows

from comodal import ComodalError, read_scenes
from comodal.io import spill


@pytest.fixture
def write_partial_tables(tmp_path):
    """Write a label table and a text table, in which each label and text equals its row's id."""

    def write(label_ids, text_ids):
        return [
            write_rows(tmp_path / f"{kind}.csv", [("id", kind), *zip(ids, ids, strict=True)])
            for kind, ids in (("label", label_ids), ("text", text_ids))
        ]

    return write


def write_coco_file(path, files, **fields):
    images = [{"id": index, "file_name": file} for index, file in enumerate(files)]
    annotations = [{"image_id": index, **fields} for index in range(len(files))]
    return write_json(
        path, {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "dog"}]}
    )


def test_unmatched_scenes_are_kept_and_reported_once(write_partial_tables, caplog):
    caplog.set_level(logging.INFO)
    scenes = read_scenes(*write_partial_tables(["007", "7", "8"], ["7", "9", "7"]))
    expected = [("007", ["007"], []), ("7", ["7"], ["7", "7"]), ("8", ["8"], []), ("9", [], ["9"])]
    assert scenes.collect().rows() == scenes.collect().rows() == expected
    assert caplog.messages == [
        "text.csv: 3 rows became 2 scenes, by 'id'",
        "joined by id: 1 matched, 2 only in the labels, 1 only in the text",
    ]


def test_no_match_shows_an_id_from_each_input(write_partial_tables):
    with pytest.raises(ComodalError, match=r"label\.csv has ids like '007'.*text\.csv has ids like '7'"):
        read_scenes(*write_partial_tables(["007"], ["7"])).collect()


@pytest.mark.parametrize(
    ("label_ids", "text_ids", "expected"),
    [
        (["images/a.jpg"], ["a.jpg"], ["images/a.jpg", "a.jpg"]),
        (["a"], ["C:\\photos\\a.JPG"], ["a", "C:\\photos\\a.JPG"]),
        (["x/cats/1.jpg", "x/dogs/1.jpg"], ["dogs/1.jpg"], ["x/dogs/1.jpg", "dogs/1.jpg"]),
        (["cats/1.jpg"], ["dogs/1.jpg"], []),
        (["1.jpg"], ["1.png"], []),
        (["cats/1.jpg", "dogs/1.jpg"], ["1.jpg"], []),
        (["1"], ["1.jpg", "1.png"], []),
        (["1.jpg"], ["1.jpg", "dogs/1.jpg"], ["1.jpg", "1.jpg"]),
    ],
)
def test_only_names_of_the_same_file_match(write_partial_tables, label_ids, text_ids, expected):
    scenes = read_scenes(*write_partial_tables(["both", *label_ids], ["both", *text_ids])).collect()[1:]
    assert [
        name for _, labels, texts in scenes.rows() if labels and texts for name in labels + texts
    ] == expected


def test_coco_files_that_each_count_from_zero_stay_apart(tmp_path):
    train = write_coco_file(tmp_path / "train.json", ["a.jpg", "b.jpg"], category_id=1)
    val = write_coco_file(tmp_path / "val.json", ["c.jpg"], category_id=1)
    captions = write_coco_file(tmp_path / "captions.json", ["b.jpg", "d.jpg"], caption="hi")
    actual = read_scenes(train, val, captions).collect().drop("id").rows()
    assert actual == [(["dog"], []), (["dog"], ["hi"]), (["dog"], []), ([], ["hi"])]
    with pytest.raises(ComodalError, match="no id has both"):
        read_scenes(val, captions).collect()


def test_row_numbers_do_not_join_different_images(tmp_path):
    labels = write_rows(tmp_path / "a.csv", [("id", "image", "label"), (0, "a.jpg", "A"), (1, "b.jpg", "B")])
    texts = write_rows(tmp_path / "b.csv", [("id", "image", "text"), (0, "b.jpg", "b"), (1, "a.jpg", "a")])
    assert read_scenes(labels, texts).collect().drop("id").rows() == [(["A"], ["a"]), (["B"], ["b"])]


def test_a_detectors_table_joins_captions(tmp_path):
    detected = write_lines(
        tmp_path / "a.jsonl", [{"id": "images/a.jpg", "labels": ["dog"], "labelled_by": "model"}]
    )
    captions = write_rows(tmp_path / "b.csv", [("image", "caption"), ("a.jpg", "A dog")])
    assert read_scenes(detected, captions).collect().rows() == [("images/a.jpg", ["dog"], ["A dog"])]


def test_a_partial_table_without_ids_is_rejected(tmp_path, write_partial_tables):
    labels, _ = write_partial_tables(["1"], [])
    with pytest.raises(ComodalError, match=r"b\.csv has no id column"):
        read_scenes(labels, write_rows(tmp_path / "b.csv", [("key", "text"), (1, "a")]))


def test_spilling_keeps_the_result_and_removes_its_files(tmp_path, write_partial_tables, monkeypatch):
    rng = random.Random(0)
    paths = write_partial_tables(*([str(rng.randrange(300)) for _ in range(500)] for _ in range(2)))
    expected = read_scenes(*paths).collect()
    (tmp_path / "spill").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "spill"))
    monkeypatch.setattr(spill, "MEMORY_BUDGET_BYTES", 10_000)
    batches = []
    for batch in read_scenes(*paths):
        assert list((tmp_path / "spill").glob("*/*.arrow"))
        batches.append(batch)
    assert len(batches) > 1
    assert [row for batch in batches for row in batch.rows()] == expected.rows()
    assert not list((tmp_path / "spill").iterdir())


@pytest.mark.parametrize(("second_id", "shard_count", "scene_count"), [("2", 2, 2), ("1", 1, 1)])
def test_complete_tables_are_separate_shards_unless_one_continues_a_scene(
    tmp_path, second_id, shard_count, scene_count
):
    for name, key in (("a", "1"), ("b", second_id)):
        write_rows(tmp_path / f"{name}.csv", [("id", "label", "text"), (key, "dog", name)])
    actual = read_scenes(tmp_path / "*.csv")
    assert (len(actual.shards), actual.collect().height) == (shard_count, scene_count)
