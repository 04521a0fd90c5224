"""Each scene format returns the scenes that were written in it, or an error with the cause and location."""

import gzip
import json
import pickle
import shutil

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scene_formats import FORMATS, write_json, write_lines

from comodal import ComodalError, read_scenes
from comodal.concepts.counting.accumulator import update_counts
from comodal.concepts.counting.counts import CountingOptions, Counts
from comodal.data.scenes import MAX_LABELS, MAX_TEXT_BYTES, SCENE_SCHEMA
from comodal.io import spill
from comodal.io.inputs import to_scenes
from comodal.io.options import SceneReadOptions
from comodal.io.scenes import jsonl, registry
from comodal.io.scenes.base import SceneDirectory, SceneInput, build_batch

SCENES = [
    {"id": "7", "labels": ["dog", "Bat, fruit"], "texts": ['A "dog", a café;\nand a bat', "=1+1"]},
    {"id": "12", "labels": [], "texts": ["[laughter] it's empty"]},
    {"id": "3", "labels": ["猫"], "texts": []},
    {"id": "40", "labels": [], "texts": []},
]
BOX = " 0.5 0.5 0.1 0.1"


def read_rows(*paths, **options):
    return read_scenes(*paths, **options).collect().rows()


def count_scenes(scenes):
    return update_counts(Counts.empty(CountingOptions()), scenes)


@pytest.mark.parametrize("write", FORMATS)
def test_every_format_gives_the_same_scenes_even_after_pickling(tmp_path, monkeypatch, write):
    paths, options = write(SCENES, tmp_path)
    monkeypatch.chdir(tmp_path)
    scenes = read_scenes(*(path.name for path in paths), **options)
    monkeypatch.chdir(tmp_path.parent)
    for frame in (scenes.collect(), scenes.collect(), pickle.loads(pickle.dumps(scenes)).collect()):
        assert ("file" in frame) == (len(scenes.shards) > 1)
        assert frame.drop("file", strict=False).schema == SCENE_SCHEMA
        assert frame.drop("file", strict=False).to_dicts() == SCENES


@pytest.fixture(scope="module")
def coco_val(data):
    scenes = read_scenes(data / "scenes/coco-val.jsonl.gz")
    return scenes.collect().to_dicts(), count_scenes(scenes)


@pytest.mark.parametrize("write", FORMATS)
def test_real_scenes_in_every_format_give_identical_counts(tmp_path, coco_val, write):
    scenes, expected = coco_val
    paths, options = write(scenes, tmp_path)
    assert (
        Counts(CountingOptions(), count_scenes(read_scenes(*paths, **options)).tables, expected.sources)
        == expected
    )


def test_published_samples(data):
    directory = data / "formats"
    for name in ("coco/instances_val2017.mini.json", "lvis/lvis_val_100.json", "coco/panoptic_examples.json"):
        content = json.loads((directory / name).read_bytes())
        names = {category["id"]: category["name"] for category in content["categories"]}
        expected = {str(image["id"]): set() for image in content["images"]}
        for annotation in content["annotations"]:
            expected[str(annotation["image_id"])] |= {
                names[part["category_id"]] for part in annotation.get("segments_info", [annotation])
            }
        assert {key: set(labels) for key, labels, _ in read_rows(directory / name)} == expected
    assert read_rows(directory / "yolo/labels", names=directory / "yolo/obj.names")[1] == (
        "2007_000032",
        ["person", "aeroplane"],
        [],
    )
    for names in ("oidv6-class-descriptions.csv", "oidv7-class-descriptions.csv"):
        actual = read_rows(directory / "openimages/train-*.head.csv", names=directory / "openimages" / names)
        assert actual == [("000002b66c9c498e", ["Human eye"], [])]
    assert len(read_rows(directory / "hf_imagefolder/metadata.jsonl")) == 9


strings = st.lists(
    st.sampled_from(["a", " ", ", ", "]", "}", "{", "é", '"', '"texts": [', "\\", "labels"]), max_size=3
).map("".join)
scene_lines = st.fixed_dictionaries(
    {},
    optional={
        "id": strings | st.integers(),
        "labels": st.lists(strings, max_size=3),
        "texts": st.lists(strings, max_size=3),
    },
)


@pytest.mark.parametrize("separators", [(", ", ": "), (",", ":"), (" , ", " : ")])
@given(scenes=st.lists(scene_lines, min_size=1, max_size=30))
def test_native_lines_match_the_json_module(tmp_path_factory, separators, scenes):
    path = write_lines(
        tmp_path_factory.mktemp("native") / "a.jsonl", scenes, separators=separators, ensure_ascii=False
    )
    expected = [
        (
            str(scene["id"]) if "id" in scene else None,
            [label.strip() for label in scene.get("labels", []) if label.strip()],
            scene.get("texts", []),
        )
        for scene in scenes
    ]
    assert pl.concat(jsonl.NativeFile(path, SceneReadOptions()).read_batches()).rows() == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"id": "9", "labels": ["dog"], "texts": ["cut', ""),
        ('{"labels": [], "texts": []}{"labels": [], "texts": []}', "trailing"),
        ('{"labels": "dog", "texts": []}', "labels"),
        ('{"labels": [true], "texts": []}', "labels"),
        ('{"labels": [], "texts": [null]}', "texts"),
        ('{"labels": [], "texts": ["\\ud800"]}', ""),
        ('{"id": [1], "labels": [], "texts": []}', "id"),
        ('{"lables": ["dog"], "texts": ["a"]}', "did you mean 'labels'"),
        ('{"labels": ["dog"], "caption": "a"}', "did you mean 'texts'"),
        ('{"id": "9", "things": ["dog"]}', "neither"),
        ('["dog"]', "object"),
        ('{"labels": [1.5], "texts": []}', "labels"),
        ('{"labels": [],\n"texts": []}', ""),
        (json.dumps({"labels": list(map(str, range(MAX_LABELS + 1)))}), "labels, and a scene may have"),
        (json.dumps({"texts": ["a" * (MAX_TEXT_BYTES + 1)]}), "bytes of text"),
    ],
    ids=range(15),
)
def test_an_invalid_native_line_is_reported_by_number(tmp_path, monkeypatch, line, message):
    monkeypatch.setattr(jsonl, "_BLOCK_BYTES", 1000)
    valid_line = '{"id": "1", "labels": ["a"], "texts": ["b"]}\n'
    (tmp_path / "a.jsonl").write_text(valid_line * 200 + "\n" + line + "\n" + valid_line)
    with pytest.raises(ComodalError, match=rf"a\.jsonl, line 202.*{message}"):
        read_rows(tmp_path / "a.jsonl")


def test_native_lines_are_never_joined_and_may_have_extra_keys(tmp_path):
    lines = [{"id": 1, "labels": ["a"], "url": "x"}] * 10_000 + [{"texts": ["b"]}]
    actual = read_rows(write_lines(tmp_path / "a.jsonl", lines))
    assert actual == [("1", ["a"], [])] * 10_000 + [("10000", [], ["b"])]
    assert len(read_rows(write_lines(tmp_path / "b.jsonl", lines[:2]))) == 2


@pytest.mark.parametrize("content", ['{"labels": ["a"], "texts": ["b"]}\n', "id,label,text\n1,a,b\n"])
def test_a_gzipped_copy_is_not_counted_twice(tmp_path, content):
    (tmp_path / "uncompressed").write_text(content)
    (tmp_path / "compressed").write_bytes(gzip.compress(content.encode()))
    assert count_scenes(read_scenes(tmp_path / "uncompressed", tmp_path / "compressed")).texts == 1
    assert (
        update_counts(
            count_scenes(read_scenes(tmp_path / "uncompressed")), read_scenes(tmp_path / "compressed")
        ).texts
        == 1
    )


@pytest.mark.parametrize(
    ("cell", "labels"),
    [
        ("a | b||", ["a", "b"]),
        ("a, b", ["a, b"]),
        ('["a|b", "\\ud83d\\ude00", 7, null]', ["a|b", "😀", "7"]),
        ("['a', \"b's\"]", ["a", "b's"]),
        ("['a' 'b']", ["a", "b"]),
        ("[unknown]", ["[unknown]"]),
        ("[]", []),
    ],
)
def test_label_cells(tmp_path, cell, labels):
    pl.DataFrame({"labels": [cell, "z"]}).write_csv(tmp_path / "a.csv")
    assert read_rows(tmp_path / "a.csv") == [("0", labels, []), ("1", ["z"], [])]


def test_an_empty_list_is_no_text_and_a_separator_is_configurable(tmp_path):
    (tmp_path / "a.csv").write_text('id,tags,text\n1,"a, b",[]\n1,c,[1] a|b\n')
    assert read_rows(tmp_path / "a.csv", label_separator=",") == [("1", ["a", "b", "c"], ["[1] a|b"])]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("id,label\n1,a\n,b\n", {}, "line 3 has no id"),
        ('id,label\n1,"[""a"", ""b"\n', {}, "line 2, column 'label'"),
        ('{"id": 1, "label": {"a": 1}}', {}, "line 1, column 'label'"),
        ("id,colour\n1,red\n", {}, "no column of labels or of text"),
        ("id,label,captoin\n1,a,b\n", {}, "but has 'captoin'"),
        ("id,label\n1,a\n", {"text_column": "said"}, "unknown column 'said'"),
        ("id,label\n1,a\n", {"min_confidence": float("nan")}, "from 0 to 1"),
        ("ImageID,LabelName,Confidence\n1,a,high\n", {}, "line 2, column 'Confidence'"),
        ("id,text\n1,a\n2," + "a" * (MAX_TEXT_BYTES + 1), {}, "line 3: .* bytes of text"),
        (
            "id,label\n" + "".join(f"1,{n}\n" for n in range(MAX_LABELS + 1)),
            {"id_column": "id"},
            "id '1': .* labels",
        ),
        ("\n", {}, "is empty"),
    ],
    ids=range(11),
)
def test_an_invalid_table_is_rejected(tmp_path, content, options, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(ComodalError, match=message):
        read_rows(tmp_path / "a.csv", **options)


@pytest.mark.parametrize("write", [write for write in FORMATS if "shards" not in write.__name__])
def test_no_format_counts_its_old_scenes_again(tmp_path, write):
    scenes = [{"id": str(n), "labels": [f"l{n % 3}"], "texts": [f"text {n}"]} for n in range(1, 9)]
    paths, options = write(scenes[2:], tmp_path)
    counts = count_scenes(read_scenes(*paths, **options))
    shutil.rmtree(tmp_path)
    tmp_path.mkdir()
    paths, options = write(scenes, tmp_path)
    grown = read_scenes(*paths, **options)
    try:
        assert update_counts(counts, grown) == count_scenes(grown)
    except ComodalError as error:  # rows without ids, or ids that number the rows
        assert "has changed since" in str(error)


def test_two_text_columns_and_a_warning_for_comma_separated_labels(tmp_path, caplog):
    path = tmp_path / "shop.csv"
    path.write_text('Title,Body,Tags\nTote,Roomy,"bag, red"\nCap,,"hat, red"\n,Warm,"hat, bag"\n')
    assert [row[2] for row in read_rows(path, text_column=["title", "body"])] == [
        ["Tote", "Roomy"],
        ["Cap"],
        ["Warm"],
    ]
    assert "'bag, red' is read as one label; if it is several, pass --label-separator ','" in caplog.text


@pytest.mark.parametrize("budget", [0, 1 << 20])
def test_texts_repeated_for_each_label_count_once(tmp_path, monkeypatch, budget):
    monkeypatch.setattr(spill, "MEMORY_BUDGET_BYTES", budget + 200)
    path = tmp_path / "long.csv"
    path.write_text("id,label,text\n1,a,x\n2,a,x\n2,a,x\n1,a,y\n3,a,x\n3,b,x\n3,b,y\n1,b,y\n1,b,x\n")
    expected = [("1", ["a", "b"], ["x", "y"]), ("2", ["a"], ["x", "x"]), ("3", ["a", "b"], ["x", "x", "y"])]
    assert read_rows(path) == to_scenes(pl.read_csv(path)).collect().rows() == expected


def test_open_images_absences_thresholds_and_repeated_names(tmp_path, caplog):
    labels, names = tmp_path / "labels.csv", tmp_path / "names.csv"
    labels.write_text(
        "ImageID;LabelName;Confidence\n1;/m/a;1\n1;/m/b;0,7\n1;/m/c;0,0\n1;/m/d;0,2\n2;/m/e;1\n3;/m/a;0\n"
    )
    names.write_text('LabelName,DisplayName\n/m/a,Mouse\n/m/b,Mouse\n/m/c,Cat\n/m/d,"Bat, fruit"\n')
    mice = ["Mouse (/m/a)", "Mouse (/m/b)"]
    assert read_rows(labels, names=names) == [("1", mice, []), ("2", ["/m/e"], []), ("3", [], [])]
    assert "such as /m/e" in caplog.text
    assert read_rows(labels, names=names, min_confidence=0)[0][1] == [*mice, "Bat, fruit"]
    names.write_text("Mouse,/m/a\nCat,/m/c\n")
    assert read_rows(labels, names=names)[0][1] == ["Mouse", "/m/b"]
    names.write_text("0,Mouse\n1,Cat\n")
    with pytest.raises(ComodalError, match="names no label"):
        read_rows(labels, names=names)


def test_coco_ids_written_as_floats_and_a_detectors_scores(tmp_path):
    annotations = [
        {"image_id": 7.0, "category_id": code, "score": score} for code, score in ((1.0, 0.9), (2, 0.1))
    ]
    categories = [{"id": 1, "name": "dog"}, {"id": 2, "name": "cat"}]
    content = {"images": [{"id": 7}], "annotations": annotations, "categories": categories}
    assert read_rows(write_json(tmp_path / "a.json", content)) == [("7", ["dog"], [])]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"annotations": [{"image_id": 1, "category_id": 9}]}, r"annotations\[0\] has category 9"),
        ({"annotations": [{"image_id": 1, "captoin": "a"}]}, r"annotations\[0\] has no category_id"),
        ({"annotations": [{"category_id": 1}]}, r"image_id.*annotations\[0\]"),
        ({"images": [{"id": 1, "file_name": "a"}, {"id": 1, "file_name": "b"}]}, "two images have the id 1"),
        ({"categories": [{"id": 1, "name": "a"}, {"id": 1, "name": "b"}]}, "both 'a' and 'b'"),
    ],
)
def test_an_invalid_coco_file_is_rejected(tmp_path, change, message):
    content = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "a"}]} | change
    with pytest.raises(ComodalError, match=message):
        read_rows(write_json(tmp_path / "a.json", content))


def test_a_yolo_data_set_with_poses_confidences_and_yaml(tmp_path):
    content = {"train/a": f"0{BOX} 0.1 0.2 2\n1{BOX} 0.3\n", "val/a": f"1{BOX} 0.9\r\n", "val/b": ""}
    for name, text in content.items():
        (tmp_path / "labels" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "labels" / f"{name}.txt").write_text(text)
    (tmp_path / "README.txt").write_text("Our photos")
    (tmp_path / "data.yaml").write_text("names:\n  0: no\n  1: dog\n")
    expected = [("train/a", ["no"], []), ("val/a", ["dog"], []), ("val/b", [], [])]
    assert read_rows(tmp_path, names=tmp_path / "data.yaml") == expected
    assert read_rows(tmp_path / "labels/*/*.txt", names=tmp_path / "data.yaml") == expected


def test_invalid_yolo_labels_are_rejected(tmp_path):
    (tmp_path / "a.txt").write_text(f"0{BOX}\n2{BOX}\n")
    with pytest.raises(ComodalError, match="--names"):
        read_rows(tmp_path)
    (tmp_path / "classes.txt").write_text("cat\ndog\n")
    with pytest.raises(ComodalError, match=r"a\.txt, line 2: class 2 is not among the 2 names"):
        read_rows(tmp_path)
    (tmp_path / "a.txt").write_text(f"0{BOX}\n1 0.5\n")
    with pytest.raises(ComodalError, match=r"a\.txt, line 2: expected a class number"):
        read_rows(tmp_path)


def test_native_edge_values_do_not_depend_on_the_other_lines_of_a_block(tmp_path):
    lines = [
        '{"id": -7, "labels": null, "texts": ["a\\u0000b"]}',
        '{"id": 9223372036854775806, "labels": ["b"], "texts": []}',
        '{"id": "a", "l\\u0061bels": ["\\ud83d\\ude00"]}',
    ]
    expected = [("-7", [], ["a\0b"]), ("9223372036854775806", ["b"], []), ("a", ["😀"], [])]
    path = tmp_path / "a.jsonl"
    path.write_text("\n".join(lines))
    assert read_rows(path) == expected
    path.write_text("\n".join([*lines, '{"id": 1, "labels": ["a"], "labels": ["b"], "texts": []}']))
    assert read_rows(path) == [*expected, ("1", ["b"], [])]
    path.write_text("\n".join([*lines, " ", f'{{"id": {2**70}, "labels": [1, "x"], "url": ""}}']))
    assert read_rows(path) == [*expected, (str(2**70), ["1", "x"], [])]


class ArrowLinesFile(SceneInput):
    """A toy file format: lines of "id => text"."""

    format_name = "arrow-lines"

    @classmethod
    def detect(cls, path, head):
        return b" => " in head

    def read_batches(self):
        pairs = [line.split(" => ") for line in self.path.read_text().splitlines()]
        yield build_batch(
            id=pl.Series([pair[0] for pair in pairs]), texts=pl.Series([pair[1:] for pair in pairs])
        )


class TagDirectory(SceneDirectory):
    """A toy directory format: a file of labels for each image."""

    format_name = "tags"
    file_pattern = "**/*.tags"

    @classmethod
    def detect(cls, path, head):
        return path.suffix == ".tags"

    def read_batches(self):
        ids = pl.Series([self.get_relative_name(file) for file in self.files])
        yield build_batch(id=ids, labels=pl.Series([file.read_text().split() for file in self.files]))


@pytest.mark.parametrize("label_pattern", ["labels", "labels/*.tags"])
def test_a_new_format_needs_only_a_class_and_a_registry_line(tmp_path, monkeypatch, label_pattern):
    new_formats = [f"{__name__}:ArrowLinesFile", f"{__name__}:TagDirectory"]
    monkeypatch.setattr(registry, "SCENE_FORMATS", new_formats + registry.SCENE_FORMATS)
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/1.tags").write_text("dog ball")
    (tmp_path / "labels/2.tags").write_text("cat")
    (tmp_path / "captions").write_text("2.jpg => A cat\n1.jpg => A dog\n")
    paths = [tmp_path / "captions", tmp_path / label_pattern]
    assert read_rows(*paths) == [("2.jpg", ["cat"], ["A cat"]), ("1.jpg", ["dog", "ball"], ["A dog"])]
    inputs = registry.open_inputs(paths, SceneReadOptions())
    assert [scene_input.format_name for scene_input in inputs] == ["arrow-lines", "tags"]
    assert update_counts(count_scenes(read_scenes(*paths)), read_scenes(*paths)).texts == 2
