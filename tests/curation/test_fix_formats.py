"""`fix` writes each format so that it reads back as the fixed scenes, and leaves the rest verbatim."""

import json
import random
from zipfile import ZipFile

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from scene_formats import FORMATS, write_json, write_lines, write_rows

import comodal
from comodal.errors import ComodalError

LABELS = ["cat", "dog", "hot dog", "café", "猫", "o'clock", "tv"]


def write_long_form(scenes, directory):
    rows = [
        (scene["id"], label, text)
        for scene in scenes
        for label in scene["labels"] or [""]
        for text in scene["texts"]
    ]
    return [write_rows(directory / "long.tsv", [("id", "label", "text"), *rows], delimiter="\t")], {}


def write_long_workbook(scenes, directory):
    (path,), _ = write_long_form(scenes, directory)
    pl.read_csv(path, separator="\t").write_excel(directory / "long.xlsx", position="B3")
    return [directory / "long.xlsx"], {}


def write_long_class_numbers(scenes, directory):
    (path,), _ = write_long_form(scenes, directory)
    codes = pl.col("label").replace_strict(LABELS, range(len(LABELS)), default=None, return_dtype=pl.Int16)
    pl.read_csv(path, separator="\t").with_columns(codes).write_ipc(directory / "long.arrow")
    names = write_rows(directory / "names.csv", [("id", "name"), *enumerate(LABELS)])
    return [directory / "long.arrow"], {"names": names}


def write_one_hot(scenes, directory):
    rows = [(json.dumps(scene["texts"]), *(label in scene["labels"] for label in LABELS)) for scene in scenes]
    return [write_rows(directory / "flags.csv", [("text", *LABELS), *rows])], {}


def write_multi_hot(scenes, directory):
    records = [scene | {"labels": [int(label in scene["labels"]) for label in LABELS]} for scene in scenes]
    (directory / "names.txt").write_text("\n".join(LABELS), "utf-8")
    return [write_lines(directory / "flags.jsonl", records)], {"names": directory / "names.txt"}


def write_label_columns(scenes, directory):
    rows = [(scene["id"], *[*scene["labels"], "", "", ""][:3], repr(scene["texts"])) for scene in scenes]
    return [write_rows(directory / "wide.csv", [("id", "tag1", "tag2", "tag3", "text"), *rows])], {}


def write_json_records(scenes, directory):
    records = [{"tags": scene["labels"] or None, "captions": scene["texts"]} for scene in scenes]
    return [write_json(directory / "records.json", records, indent=2)], {}


def write_confidence_lists(scenes, directory):
    records = []
    for scene in scenes:
        doubtful = [label for label in LABELS[:2] if label not in scene["labels"]]
        confidences = [0.1] * len(doubtful) + [0.9] * len(scene["labels"])
        records.append(scene | {"labels": doubtful + scene["labels"], "confidences": confidences})
    return [write_lines(directory / "detected.jsonl", records)], {}


def write_voc(scenes, directory):
    (directory / "xml").mkdir()
    for scene in scenes:
        objects = [
            f"\n <object><part><name>cat</name></part><name>{name}</name></object>"
            for name in scene["labels"]
        ]
        (directory / "xml" / f"{scene['id']}.xml").write_text(
            f"<annotation>{''.join(objects)}</annotation>", "utf-8"
        )
    texts = write_lines(
        directory / "texts.jsonl", ({"id": scene["id"], "texts": scene["texts"]} for scene in scenes)
    )
    return [directory / "xml", texts], {}


def write_label_studio(scenes, directory):
    tasks = []
    for scene in scenes:
        regions = [
            {"from_name": "box", "value": {"x": 1, "rectanglelabels": [name]}} for name in scene["labels"][1:]
        ]
        results = [
            {"from_name": "topic", "value": {"choices": scene["labels"][:1]}},
            {"from_name": "caption", "value": {"text": scene["texts"]}},
        ]
        annotations = [{"was_cancelled": False, "result": regions + results}]
        tasks.append({"id": int(scene["id"]), "data": {}, "annotations": annotations})
    return [write_json(directory / "export.json", tasks)], {}


OTHER_FORMATS = [
    write_label_studio,
    write_long_form,
    write_long_workbook,
    write_long_class_numbers,
    write_one_hot,
    write_multi_hot,
    write_label_columns,
    write_json_records,
    write_confidence_lists,
    write_voc,
]
FORMATS_WITH_BOXES = {"write_coco", "write_panoptic", "write_lvis", "write_yolo", "write_voc"}


def read_by_id(paths, options):
    scenes = comodal.read_scenes(*paths, **options).collect()
    return {scene_id: (set(labels), sorted(texts)) for scene_id, labels, texts, *_ in scenes.rows()}


def fix_rows(path, *rows, output_name=None, **options):
    """Apply rows of (id, action, label, new_label), and return the output's path."""
    fixes = pl.DataFrame(rows, ["id", "action", "label", "new_label"], orient="row").with_columns(accept=True)
    output = path.with_name(output_name or f"fixed-{path.name}")
    comodal.fix(path, fixes, output, **options)
    return output


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("write", FORMATS + OTHER_FORMATS)
def test_the_output_reads_back_as_the_fixed_scenes(write, seed, tmp_path):
    rng = random.Random(seed)
    scenes = [
        {
            "id": str(3 * index + 1),
            "labels": rng.sample(LABELS, rng.randint(index < 5, 3)),
            "texts": [f'Text {index},\n"{number}"' for number in range(rng.randint(1, 3))],
        }
        for index in range(40)
    ]
    paths, options = write(scenes, tmp_path)
    expected, rows = read_by_id(paths, options), []
    for scene_id, (labels, texts) in expected.items():
        old_labels = rng.sample(sorted(labels), rng.randint(0, len(labels)))
        other_labels = [label for label in LABELS if label not in old_labels]
        new_labels = [rng.choice([None, rng.choice(other_labels)]) for _ in old_labels]
        additions = rng.sample([label for label in LABELS if label not in labels], rng.randint(0, 2))
        changes = [*zip(old_labels, new_labels, strict=True), *((label, None) for label in additions)]
        for label, new_label in changes:
            action = "add" if label in additions else "replace" if new_label else "remove"
            rows.append((scene_id, action, label, new_label, " | ".join(texts), "x"))
        labels -= set(old_labels)
        labels |= {*filter(None, new_labels), *(() if write.__name__ in FORMATS_WITH_BOXES else additions)}
        if seed and "tv" in labels:
            labels.symmetric_difference_update({"tv", "cat"} - (labels - {"tv"}))
    fixes = pl.DataFrame(rows, ["id", "action", "label", "new_label", "text", "accept"], orient="row")
    label_path = paths[-1] if write.__name__ == "write_yolo" else paths[0]
    is_glob = "*" in label_path.name
    output = tmp_path / ("fixed" if is_glob else f"fixed-{label_path.name}")
    rename = {"tv": "cat"} if seed else None
    changes = comodal.fix(
        paths, fixes.sample(fraction=1, shuffle=True, seed=0), output, rename=rename, **options
    )
    fixed_paths = [output if path == label_path else path for path in paths]
    assert read_by_id(fixed_paths, options) == expected
    assert bool(changes["skipped"].count()) == (write.__name__ in FORMATS_WITH_BOXES)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16-be"])
def test_a_csv_file_changes_only_in_the_fixed_cells(encoding, tmp_path):
    template = (
        "Our données, déjà étiquetées\r\n\r\nid;text;labels;price\r\n"
        '007; "a ""b""\r\nc";{};1,50\r\n\r\n'
        "008;'=crème brûlée; {};01\r\n009;5\" nail;x | y;\r\n010;d;{};1E3"
    )
    path = tmp_path / "scenes.csv"
    path.write_bytes(template.format('"x"', "y", "").encode(encoding))
    output = fix_rows(path, ("007", "add", "y", None), ("8", "replace", "y", "a;b"), ("10", "add", "x", None))
    assert output.read_bytes() == template.format('"x | y"', '"a;b"', "x").encode(encoding)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("['a', 'b']", "['c', 'b', 'd']"),
        ('["a","b"]', '["c","b","d"]'),
        ("['a' 'b']", "['c' 'b' 'd']"),
        ("{a,b}", "{c,b,d}"),
        ('c("a", "b")', 'c("c", "b", "d")'),
        ('{"choices": ["a", "b"]}', '{"choices": ["c", "b", "d"]}'),
    ],
)
def test_a_list_keeps_its_notation(old, new, tmp_path):
    path = write_rows(tmp_path / "scenes.csv", [("labels", "text"), (old, "t"), (old, "u")])
    output = fix_rows(path, ("1", "replace", "a", "c"), ("1", "add", "d", None))
    assert pl.read_csv(output)["labels"].to_list() == [old, new]


def test_json_lines_keep_their_spacing_digits_and_escapes(tmp_path):
    template = (
        '{{"texts":["\\u00e9"], "n" : 1.50e0 ,"labels":{}}}\n\n{{"texts":["b"]{}}}\n{{"labels":["a","b"]}}'
    )
    path = tmp_path / "scenes.jsonl"
    path.write_text(template.format('["a"]', ""))
    output = fix_rows(path, ("0", "add", "b", None), ("1", "add", "a", None))
    assert output.read_text() == template.format('["a","b"]', ', "labels": ["a"]')


def test_parquet_keeps_its_types_metadata_and_class_numbers(tmp_path):
    features = {"label": {"_type": "ClassLabel", "names": ["bad", "good"]}}
    table = pa.table(
        {
            "text": ["a", "b"],
            "label": pa.array([0, 1], pa.int8()),
            "at": pa.array([1, 2], pa.timestamp("ms", "+05:30")),
        },
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )
    pq.write_table(table, tmp_path / "scenes.parquet")
    fixed = pq.read_table(fix_rows(tmp_path / "scenes.parquet", ("0", "replace", "bad", "good")))
    assert fixed.equals(table.set_column(1, "label", pa.array([1, 1], pa.int8())), check_metadata=True)
    for row, message in [
        (("0", "add", "good", None), "cannot hold"),
        (("0", "replace", "bad", "odd"), "none is named"),
    ]:
        with pytest.raises(ComodalError, match=message):
            fix_rows(tmp_path / "scenes.parquet", row, output_name="refused.parquet")


def test_a_workbook_keeps_its_other_sheets_and_formulas(tmp_path):
    path = tmp_path / "scenes.xlsx"
    with xlsxwriter.Workbook(path) as workbook:
        workbook.add_worksheet("Notes").write("A1", "kept")
        sheet = workbook.add_worksheet()
        for index, row in enumerate([("text", "label", "n"), ("a", "x", "=1+1"), ("b", "y", 3)]):
            sheet.write_row(index, 0, row, workbook.add_format({"bold": True}))
    output = fix_rows(path, ("0", "replace", "x", "<z>"))
    with ZipFile(path) as old, ZipFile(output) as new:
        (changed,) = [name for name in old.namelist() if old.read(name) != new.read(name)]
        assert (
            b'<c r="B2" s="1" t="inlineStr"><is><t>&lt;z&gt;</t></is></c><c r="C2" s="1"><f>1+1'
            in new.read(changed)
        )


def test_coco_keeps_its_boxes_and_renames_a_category_in_place(tmp_path):
    def build_document(names, category_ids):
        annotations = [
            {"id": index, "image_id": 1 + index // 2, "category_id": code, "bbox": [index, 0.5, 1, 1]}
            for index, code in enumerate(category_ids)
            if code
        ]
        categories = [{"id": code, "name": name} for code, name in enumerate(names, 1)]
        return {"images": [{"id": 1}, {"id": 2}], "annotations": annotations, "categories": categories}

    path = write_json(tmp_path / "coco.json", build_document(["a", "b"], [1, 2, 1, 2]))
    output = fix_rows(path, ("1", "remove", "a", None), ("2", "replace", "a", "new"), rename={"b": "c"})
    assert output.read_text() == json.dumps(build_document(["a", "c", "new"], [None, 2, 3, 2]))


def test_coco_without_boxes_takes_a_new_label(tmp_path):
    document = {
        "images": [{"id": 1}, {"id": 2}],
        "annotations": [{"id": 5, "image_id": 1, "category_id": 1}],
        "categories": [{"id": 1, "name": "a"}],
    }
    output = fix_rows(write_json(tmp_path / "coco.json", document), ("2", "add", "a", None))
    assert json.loads(output.read_text())["annotations"][1] == {"id": 6, "image_id": 2, "category_id": 1}


def test_a_table_of_boxes_loses_the_rows_of_a_removed_label_and_gains_none(tmp_path):
    path = tmp_path / "boxes.csv"
    path.write_text("image,label,xmin,ymin\na,cat,1,0\na,cat,2,0\na,dog,3,0\nb,cat,4,0\nb,dog,5,0\n")
    output = fix_rows(
        path, ("a", "remove", "cat", None), ("b", "replace", "cat", "dog"), ("b", "add", "tv", None)
    )
    assert output.read_text() == "image,label,xmin,ymin\na,dog,3,0\nb,dog,4,0\nb,dog,5,0\n"


def test_yolo_gets_its_class_names(tmp_path):
    (tmp_path / "labels").mkdir()
    (tmp_path / "data.yaml").write_text("names: [a, b]")
    (tmp_path / "labels" / "1.txt").write_bytes(b"0 0.5 0.5 0.1 0.1\r\n")
    output = fix_rows(tmp_path / "labels", ("1", "replace", "a", "b"))
    assert (output / "1.txt").read_bytes() == b"1 0.5 0.5 0.1 0.1\r\n"
    assert read_by_id([output], {}) == {"1": ({"b"}, [])}


def test_a_copy_that_would_read_differently_is_refused(tmp_path):
    path = write_rows(tmp_path / "scenes.csv", [("label", "text"), ("a", "t"), ("b", "u")])
    with pytest.raises(ComodalError, match="cannot express the fixed scene '0'"):
        fix_rows(path, ("0", "replace", "a", "NA"))
    assert list(tmp_path.iterdir()) == [path]
