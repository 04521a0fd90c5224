"""One writer for each scene format. It takes (scenes, directory), and returns (paths, read options)."""

import csv
import gzip
import json

import polars as pl


def write_lines(path, records, **options):
    path.write_text("".join(json.dumps(record, **options) + "\n" for record in records), "utf-8")
    return path


def write_json(path, content, **options):
    path.write_text(json.dumps(content, **options), "utf-8")
    return path


def write_rows(path, rows, encoding="utf-8", **options):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **options).writerows(rows)
    return path


def _index_labels(scenes):
    labels = sorted({label for scene in scenes for label in scene["labels"]})
    return {label: index for index, label in enumerate(labels)}


def _format_stem(scene):
    return f"{int(scene['id']):012}"


def _build_images(scenes):
    return [{"id": int(scene["id"]), "file_name": f"{_format_stem(scene)}.jpg"} for scene in scenes]


def _write_coco_captions(scenes, directory):
    captions = [
        {"image_id": int(scene["id"]), "caption": text} for scene in scenes for text in scene["texts"]
    ]
    return write_json(directory / "captions.json", {"images": _build_images(scenes), "annotations": captions})


def _write_coco_labels(scenes, directory, images, annotate, **options):
    codes = {name: 3 * index + 1 for name, index in _index_labels(scenes).items()}
    annotations = [
        {"image_id": int(scene["id"]), **fields}
        for scene in scenes
        for fields in annotate(
            [{"category_id": codes[name], "bbox": [0, 0, 1.5, 1]} for name in scene["labels"]]
        )
    ]
    categories = [{"id": code, "name": name} for name, code in codes.items()]
    content = {"images": images, "annotations": annotations, "categories": categories}
    return write_json(directory / "labels.json", content, **options)


def _write_narratives(scenes, directory):
    lines = (
        {
            "dataset_id": "x",
            "image_id": scene["id"],
            "annotator_id": 1,
            "caption": text,
            "traces": [[{"t": 0.5}]],
        }
        for scene in scenes
        for text in scene["texts"]
    )
    return write_lines(directory / "narratives.jsonl", lines)


def write_native(scenes, directory):
    return [write_lines(directory / "scenes.jsonl", scenes, separators=(",", ":"))], {}


def write_partial_native(scenes, directory):
    partial_scenes = {
        key: [{"id": scene["id"], key: scene[key]} for scene in scenes] for key in ("labels", "texts")
    }
    return [write_lines(directory / f"{key}.jsonl", records) for key, records in partial_scenes.items()], {}


def write_coco(scenes, directory):
    labels = _write_coco_labels(scenes, directory, _build_images(scenes), lambda objects: objects * 2)
    return [labels, _write_coco_captions(scenes, directory)], {}


def write_panoptic(scenes, directory):
    labels = _write_coco_labels(
        scenes, directory, _build_images(scenes), lambda objects: [{"segments_info": objects}], indent=1
    )
    return [labels, _write_narratives(scenes, directory)], {}


def write_lvis(scenes, directory):
    images = [
        {"id": image["id"], "coco_url": f"val2017/{image['file_name']}", "neg_category_ids": [1, 4]}
        for image in _build_images(scenes)
    ]
    rows = [(f"images/{_format_stem(scene)}.jpg", text) for scene in scenes for text in scene["texts"]]
    captions = write_rows(directory / "captions.tsv", [("Image", "Caption"), *rows], delimiter="\t")
    return [_write_coco_labels(scenes, directory, images, lambda objects: objects), captions], {}


def write_open_images(scenes, directory):
    codes = {name: f"/m/0{index}" for name, index in _index_labels(scenes).items()}
    rows = [("ImageID", "Source", "LabelName", "Confidence")]
    for scene in scenes:
        rows += [(scene["id"], "verification", codes[name], 1) for name in scene["labels"]]
        rows += [(scene["id"], "verification", "/m/00", "0.0"), (scene["id"], "machine", "/m/01", 0.3)]
    names = write_rows(directory / "classes.csv", [(code, name) for name, code in codes.items()])
    return [write_rows(directory / "labels.csv", rows), _write_narratives(scenes, directory)], {
        "names": names
    }


def write_yolo(scenes, directory):
    class_indices = _index_labels(scenes)
    (directory / "labels").mkdir()
    for scene in scenes:
        lines = [f"{class_indices[name]} 0.5 0.5 0.25 1e-2\n" for name in scene["labels"]]
        (directory / "labels" / f"{_format_stem(scene)}.txt").write_text("".join(lines))
    (directory / "obj.names").write_text("\n".join(class_indices), "utf-8")
    return [_write_coco_captions(scenes, directory), directory / "labels"], {"names": directory / "obj.names"}


def _build_long_rows(scenes):
    return [
        (scene["id"], "|".join(scene["labels"]), text) for scene in scenes for text in scene["texts"] or [""]
    ]


def write_windows_csv(scenes, directory):
    rows = [("Our photos",), (), ("ID ", "Tags", "Description"), *_build_long_rows(scenes)]
    return [write_rows(directory / "scenes.csv", rows, "utf-16", delimiter=";")], {}


def write_pandas_csv(scenes, directory):
    rows = [
        (index, scene["id"], repr(scene["labels"]), repr(scene["texts"]))
        for index, scene in enumerate(scenes)
    ]
    uncompressed = write_rows(directory / "scenes.csv", [("", "id", "labels", "texts"), *rows])
    (directory / "scenes.csv.gz").write_bytes(gzip.compress(uncompressed.read_bytes(), 1))
    return [directory / "scenes.csv.gz"], {}


def write_json_table(scenes, directory):
    lines = (
        {"key": int(scene["id"]), "things": scene["labels"], "said": text}
        for scene in scenes
        for text in scene["texts"] or [None]
    )
    options = {"id_column": "key", "label_column": "things", "text_column": "said"}
    return [write_lines(directory / "scenes.jsonl", lines)], options


def write_parquet_shards(scenes, directory):
    frame = (
        pl.DataFrame(scenes)
        .explode("texts", empty_as_null=True)
        .rename({"id": "image_id", "texts": "caption"})
    )
    for index, shard in enumerate(frame.cast({"image_id": pl.Int64}).iter_slices(frame.height // 11 + 1)):
        shard.write_parquet(directory / f"part-{index}.parquet")
    return [directory / "part-*.parquet"], {}


def write_workbook(scenes, directory):
    rows = [(int(scene["id"]), json.dumps(scene["labels"]), json.dumps(scene["texts"])) for scene in scenes]
    pl.DataFrame(rows, ["file_name", "label", "text"], orient="row").write_excel(directory / "scenes.xlsx")
    return [directory / "scenes.xlsx"], {}


FORMATS = [
    write_native,
    write_partial_native,
    write_coco,
    write_panoptic,
    write_lvis,
    write_open_images,
    write_yolo,
    write_windows_csv,
    write_pandas_csv,
    write_json_table,
    write_parquet_shards,
    write_workbook,
]
