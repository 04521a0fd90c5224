"""Annotation tools' exports: VOC, COCO results, YOLO's layouts, Label Studio, Flickr and hashed names."""

import json
import math
import pickle

import pytest

from comodal import ComodalError, read_scenes

BOX = "0.5 0.5 0.2 0.2"
HASH = "22511156cd65157bfa0db0ff8b93cdd2"


@pytest.fixture
def write(tmp_path):
    def write_file(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
        return path

    return write_file


def read_rows(*paths, **options):
    return read_scenes(*paths, **options).collect().rows()


def read_contents(*paths, **options):
    return [row[1:] for row in read_rows(*paths, **options)]


def build_voc(file_name, *labels):
    objects = "".join(
        f"<object><part><name>hand</name></part><name>{label}</name></object>" for label in labels
    )
    return f"<annotation><filename>{file_name}</filename>{objects}</annotation>"


def build_coco(file_names, label="dog"):
    return {
        "images": [{"id": index, "file_name": name} for index, name in enumerate(file_names)],
        "annotations": [{"image_id": index, "category_id": 1} for index in range(len(file_names))],
        "categories": [{"id": 1, "name": label}],
    }


def test_voc_from_a_root_a_directory_a_glob_and_files(tmp_path, write):
    files = [
        write("Annotations/a.xml", build_voc("a.jpg", "dog", "cat")),
        write("Annotations/b.xml", build_voc("")),
    ]
    write("ImageSets/Main/val.txt", "")
    write("classes.txt", "dog\ncat\n")
    for sources in ([tmp_path], [tmp_path / "Annotations"], [tmp_path / "*/*.xml"], files):
        assert read_rows(*sources) == [("a", ["dog", "cat"], []), ("b", [], [])]


def test_voc_uses_the_declared_file_name_unless_it_is_stale(tmp_path, write):
    write("voc/1.xml", build_voc("x.jpg", "dog"))
    write("voc/2.xml", build_voc("y.jpg", "cat"))
    write("voc/2.jpg", "")
    captions = write("captions.csv", "file_name,caption\nx.jpg,puppy\n2.jpg,kitten\n")
    assert read_contents(tmp_path / "voc", captions) == [(["dog"], ["puppy"]), (["cat"], ["kitten"])]


def test_voc_encodings_and_errors(write):
    path = write("a.xml", "")
    path.write_bytes(('<?xml version="1.0" encoding="GBK"?>' + build_voc("a.jpg", "狗")).encode("gbk"))
    assert read_contents(path) == [(["狗"], [])]
    with pytest.raises(ComodalError, match="declares an XML entity"):
        read_rows(write("b.xml", '<!DOCTYPE annotation [<!ENTITY e "dog">]>' + build_voc("b.jpg", "&e;")))
    with pytest.raises(ComodalError, match=r"c\.xml is not valid XML"):
        read_rows(write("c.xml", build_voc("c.jpg", "dog")[:-5]))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("names.csv", "2,cat\n1,dog\n"),
        ("names.csv", "name,category_id\ncat,2\ndog,1\n"),
        ("names.txt", "dog\ncat\n"),
        ("names.txt", "__background__\ndog\ncat\ncar\n"),
        ("names.txt", "2: cat\n1: dog\n"),
        ("names.json", {"categories": [{"id": 1, "name": "dog"}, {"id": 2, "name": "cat"}]}),
    ],
)
def test_coco_results_with_each_kind_of_names_file(write, name, content):
    detections = [(7, 1, 0.9), (7, 2, 0.1), (8, 2, 0.8)]
    results = [{"image_id": a, "category_id": b, "score": c, "bbox": [math.nan]} for a, b, c in detections]
    captions = write("captions.json", [{"image_id": 8, "caption": "kitten"}])
    actual = read_rows(write("results.json", results), captions, names=write(name, content))
    assert actual == [("7", ["dog"], []), ("8", ["cat"], ["kitten"])]


def test_coco_results_need_names_with_a_known_numbering(write):
    results = write("results.json", [{"image_id": 0, "category_id": 1, "score": 0.9}])
    with pytest.raises(ComodalError, match="--names FILE"):
        read_rows(results)
    with pytest.raises(ComodalError, match="how they are numbered"):
        read_rows(results, names=write("names.txt", "dog\ncat\n"))
    captions = write("captions.csv", "file_name,caption\na.jpg,puppy\n")
    assert read_contents(results, captions, names=write("gt.json", build_coco(["a.jpg"]))) == [
        (["dog"], ["puppy"])
    ]


def test_coco_with_non_finite_numbers_keeps_its_strings(write):
    caption = 'a "NaN", NaN, Infinity \\'
    annotation = {"image_id": 1, "area": math.nan, "caption": caption, "bbox": [math.inf, -math.inf]}
    assert read_rows(write("a.json", {"annotations": [annotation]})) == [("1", [], [caption])]


SHAPES = {
    "box": BOX,
    "triangle": "0.1 0.1 0.5 0.1 0.8 0.3",
    "oriented box": "0.1 0.1 0.5 0.1 0.5 0.3 0.1 0.3",
    "hexagon": "0.1 0.1 0.3 0.1 0.5 0.2 0.5 0.4 0.3 0.4 0.1 0.3",
    "labelled pose": BOX + " 0.5 0.5 2 0.45 0.5 1 0 0 0",
    "predicted pose": BOX + " 0.45 0.55 0.2" * 5,
    "COCO pose": BOX + " 0.45 0.55 0.2" * 17,
    "pose without visibility": "0.3 0.7 0.2 0.2" + " 0.25 0.75" * 4,
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("has_confidence", [False, True])
@pytest.mark.parametrize("has_track_id", [False, True])
def test_yolo_layouts(write, shape, has_confidence, has_track_id):
    lines = [
        f"{code} {SHAPES[shape]}" + f" {confidence}" * has_confidence + f" {code + 1}" * has_track_id
        for code, confidence in enumerate([0.9, 0.1])
    ]
    actual = read_contents(write("a.txt", "\n".join(lines)), names=write("obj.names", "dog\ncat\n"))
    assert actual == [(["dog"] if has_confidence else ["dog", "cat"], [])]


def test_an_ambiguous_yolo_layout_is_rejected(write):
    path, names = write("a.txt", f"0 {BOX}" + " 0.45" * 9), write("obj.names", "dog\n")
    with pytest.raises(ComodalError, match="--min-confidence 0"):
        read_rows(path, names=names)
    assert read_contents(path, names=names, min_confidence=0) == [(["dog"], [])]


def test_a_yolo_export_with_image_lists_and_its_own_names(tmp_path, write):
    write("obj_train_data/a.txt", f"1 {BOX}\n")
    write("obj.names", "dog\ncat\n")
    write("Subset 1.txt", "data/obj_train_data/a.jpg\n")
    write("test.txt", "")
    write("README.roboflow.txt", "An export\n")
    for source in (tmp_path, tmp_path / "obj_train_data", tmp_path / "**/*.txt"):
        assert read_rows(source) == [("a", ["cat"], [])]
    write("data.yaml", "names: [cat, dog]\n")
    with pytest.raises(ComodalError, match="name different classes"):
        read_rows(tmp_path)


def test_yolo_directories_keep_their_own_names_and_photos(tmp_path, write):
    for job, label in (("x", "dog"), ("y", "cat")):
        write(f"set/{job}/labels/1.txt", f"0 {BOX}\n")
        write(f"set/{job}/classes.txt", label)
    captions = write("captions.csv", "file_name,caption\ny/images/1.jpg,kitten\nx/images/1.jpg,puppy\n")
    assert read_contents(tmp_path / "set", captions) == [(["dog"], ["puppy"]), (["cat"], ["kitten"])]


def test_label_studio_json(write):
    def annotate(was_cancelled=False, **values):
        results = [{"from_name": name, "value": value} for name, value in values.items()]
        return {"result": results, "was_cancelled": was_cancelled}

    annotations = [
        annotate(box={"x": 1, "rectanglelabels": ["dog"]}, note={"text": ["A puppy"]}),
        annotate(kind={"taxonomy": [["animal", "cat"]]}, weather={"choices": ["sun"]}),
        annotate(was_cancelled=True, box={"rectanglelabels": ["car"]}),
    ]
    predictions = [annotate(box={"rectanglelabels": ["bus"]})]
    data = {"image": "/data/upload/3/1a2b3c4d-my_photo.jpg"}
    path = write(
        "export.json", [{"id": 5, "annotations": annotations, "predictions": predictions, "data": data}]
    )
    assert read_rows(path) == [("5", ["dog", "cat", "sun"], ["A puppy"])]
    assert read_contents(path, label_column="weather") == [(["sun"], ["A puppy"])]
    captions = write("captions.csv", "file_name,caption\nmy photo.jpg,Outside\n")
    assert read_contents(path, captions) == [(["dog", "cat", "sun"], ["A puppy", "Outside"])]
    assert pickle.loads(pickle.dumps(read_scenes(path))).collect().height == 1


def test_label_studio_json_min(write):
    values = [(1, "dog"), (1, {"choices": ["dog", "cat"]}), (2, "car")]
    records = [
        {"id": task_id, "text": f"text {task_id}", "topic": value, "annotator": 1, "annotation_id": index}
        for index, (task_id, value) in enumerate(values)
    ]
    assert read_rows(write("min.json", records)) == [
        ("1", ["dog", "cat"], ["text 1"]),
        ("2", ["car"], ["text 2"]),
    ]


def test_flickr_and_karpathy_captions(write):
    labels = write("labels.csv", "image,labels\na.jpg,dog\n")
    tokens = write("a.token", 'a.jpg#0\t"A puppy, #1\n\na.jpg#1\tA dog\n')
    sentences = [{"raw": '"A puppy, #1', "tokens": []}, {"tokens": ["A", "dog"]}]
    karpathy = write("a.json", {"images": [{"filename": "a.jpg", "imgid": 0, "sentences": sentences}]})
    for captions in (tokens, karpathy):
        assert read_rows(labels, captions) == [("a.jpg", ["dog"], ['"A puppy, #1', "A dog"])]
    with pytest.raises(ComodalError, match="line 2: expected NAME#0"):
        read_rows(write("b.token", "a.jpg#0\tA dog\nA cat\n"))


@pytest.mark.parametrize(
    ("exported", "original", "is_match"),
    [
        (f"a_jpg.rf.{HASH}.jpg", "photos/a.jpg", True),
        (f"train/a-1-_png.rf.{HASH}.jpg", "a (1).png", True),
        (f"a_png.rf.{HASH}.jpg", "a.jpg", False),
        ("images/1a2b3c4d-a.jpg", "a.jpg", True),
        ("1a2b3c4d-a.jpg", "ffff0000-a.jpg", False),
        ("20240101-a.jpg", "a.jpg", False),
    ],
)
def test_hashed_names_match_their_originals(write, exported, original, is_match):
    labels = write("a.json", build_coco(["both.jpg", exported]))
    captions = write("b.csv", f"file_name,caption\nboth.jpg,x\n{original},y\n")
    for paths in ((labels, captions), (captions, labels)):
        assert ((["dog"], ["y"]) in read_contents(*paths)) == is_match


def test_several_hashed_copies_of_a_name_are_rejected(write):
    labels = write("a.json", build_coco([f"a_jpg.rf.{HASH}.jpg", f"a_jpg.rf.{HASH[::-1]}.jpg"]))
    with pytest.raises(ComodalError, match=r"a_jpg\.rf\..*several files"):
        read_rows(labels, write("b.csv", "file_name,caption\na.jpg,x\n"))


def test_equal_row_numbers_do_not_fuse_photos_from_two_directories(write):
    labels = write("a.csv", "id,image,label\n0,cats/1.jpg,cat\n1,dogs/1.jpg,dog\n")
    texts = write("b.csv", "id,image,text\n0,dogs/1.jpg,puppy\n1,cats/1.jpg,kitten\n")
    assert read_contents(labels, texts) == [(["cat"], ["kitten"]), (["dog"], ["puppy"])]


def test_split_directories_with_the_same_file_names_stay_apart(write):
    splits = (("train", "dog"), ("val", "cat"))
    directories = [write(f"{split}/1.xml", build_voc("1.jpg", label)).parent for split, label in splits]
    captions = write("captions.csv", "file_name,caption\nval/1.jpg,kitten\ntrain/1.jpg,puppy\n")
    assert read_contents(*directories, captions) == [(["dog"], ["puppy"]), (["cat"], ["kitten"])]


def test_a_bare_name_does_not_fuse_photos_from_two_directories(write):
    labels = [write(f"{label}.json", build_coco([f"{label}/1.jpg"], label)) for label in ("dog", "cat")]
    with pytest.raises(ComodalError, match="add the directory"):
        read_rows(write("captions.csv", "file_name,caption\n1.jpg,x\n"), *labels)
