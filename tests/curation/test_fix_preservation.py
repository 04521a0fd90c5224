"""`fix` changes only the labels that it is given, and neither loses nor invents other cells."""

import polars as pl
import pytest
from python_calamine import CalamineWorkbook
from scene_formats import write_rows

import comodal
from comodal.errors import ComodalError


def build_fixes(action, label, **cells):
    return pl.DataFrame([{"id": "a", "action": action, "label": label, "accept": "yes", **cells}])


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("annotator", ["ann", "bob", "cy"]),
        ("confidence", ["0.9", "0.8", "0.7"]),
        ("verdict", ["accept", "reject", "accept"]),
    ],
)
def test_rename_keeps_rows_that_have_other_columns(tmp_path, column, cells):
    rows = [("a", "a pet", label, cell) for label, cell in zip(["puppy", "dog", "puppy"], cells, strict=True)]
    path = write_rows(tmp_path / "scenes.csv", [("id", "text", "label", column), *rows])
    comodal.fix(path, None, tmp_path / "fixed.csv", rename={"puppy": "dog"})
    assert (tmp_path / "fixed.csv").read_text() == path.read_text().replace("puppy", "dog")


@pytest.mark.parametrize("format_name", ["csv", "parquet", "ndjson", "excel"])
def test_added_row_inherits_only_columns_that_are_constant_within_scenes(tmp_path, format_name):
    rows = [("a", "pets", "cat", 1, "ann", "web"), ("a", "pets", "dog", 2, "ann", "web")]
    rows += [("b", "a tv", "tv", 3, "ann", "book"), ("b", "a tv", "cat", 4, "bob", "book")]
    table = pl.DataFrame(rows, ["id", "text", "label", "annotation_id", "annotator", "origin"], orient="row")
    suffix = {"ndjson": "jsonl", "excel": "xlsx"}.get(format_name, format_name)
    path, output = tmp_path / f"scenes.{suffix}", tmp_path / f"fixed.{suffix}"
    getattr(table, f"write_{format_name}")(path)
    comodal.fix(path, build_fixes("add", "tv"), output)
    if format_name == "excel":
        with CalamineWorkbook.from_path(output) as workbook:
            _, *written_rows = workbook.get_sheet_by_index(0).to_python()
    else:
        written_rows = getattr(pl, f"read_{format_name}")(output).rows()
    actual = [tuple(cell or None for cell in row) for row in written_rows]
    assert set(actual) == {*rows, ("a", "pets", "tv", None, None, "web")}


@pytest.mark.parametrize(("columns", "is_skipped"), [(("x1", "x2"), False), (("x1", "y1"), True)])
def test_boxes_need_both_x_and_y_columns(tmp_path, columns, is_skipped):
    rows = [("id", "labels", *columns), ("a", "cat", 1, 2), ("b", "cat|dog", 3, 4)]
    path = write_rows(tmp_path / "scenes.csv", rows)
    changes = comodal.fix(path, build_fixes("add", "dog"), tmp_path / "fixed.csv")
    assert changes["skipped"].is_not_null().to_list() == [is_skipped]


def test_rename_arguments_are_matched_exactly(tmp_path):
    rows = [("id", "labels"), ("a", "company|old"), ("b", "apple|1.1")]
    path, output = write_rows(tmp_path / "scenes.csv", rows), tmp_path / "fixed.csv"
    with pytest.raises(ComodalError, match=r"'1\.10'"):
        comodal.fix(path, None, output, rename={"1.10": "y"})
    comodal.fix(path, None, output, rename={"company": "Apple", "old": "1.10"})
    assert pl.read_csv(output)["labels"].to_list() == ["Apple|1.10", "apple|1.1"]


def test_respelled_label_in_fixes_table_is_reported(cli, tmp_path):
    path = write_rows(tmp_path / "scenes.csv", [("id", "labels"), ("a", "cat"), ("b", "apple|cat")])
    build_fixes("add", "Apple").write_csv(tmp_path / "fixes.csv")
    result = cli("fix", path, "--fixes", tmp_path / "fixes.csv", "-o", tmp_path / "fixed.csv")
    assert "'Apple', so it is read as 'apple'" in result.err


def test_text_truncated_at_a_space_is_not_stale(tmp_path):
    text = "red " * 4100
    path = write_rows(tmp_path / "scenes.csv", [("id", "labels", "text"), ("a", "cat|dog", text)])
    with pytest.raises(ComodalError, match="has another text"):
        comodal.fix(path, build_fixes("remove", "dog", text=text[:8000]), tmp_path / "fixed.csv")
    comodal.fix(path, build_fixes("remove", "dog", text=text[:16_000]), tmp_path / "fixed.csv")
    assert pl.read_csv(tmp_path / "fixed.csv")["labels"].to_list() == ["cat"]
