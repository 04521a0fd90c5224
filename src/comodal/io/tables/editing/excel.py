"""Editing the cells of an .xlsx workbook in its XML, so that other sheets, styles and formulas stay.

Rows never move, because formulas and ranges refer to them: a deleted row is emptied, and a new row goes
below the last.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from xml.etree import ElementTree
from xml.sax.saxutils import escape
from zipfile import ZipFile, is_zipfile

from xlsxwriter.utility import xl_cell_to_rowcol, xl_rowcol_to_cell

from comodal.errors import ComodalError
from comodal.io.tables.editing.text import RowChanges
from comodal.io.tables.excel import ExcelTable
from comodal.io.tables.table import Table

_WORKBOOK_PATH = "xl/workbook.xml"
_ROW = re.compile(r'(?P<tag><row\b[^>]*?\br="(?P<number>\d+)"[^>]*?)(?:/>|>(?P<cells>.*?)</row>)', re.DOTALL)
_CELL = re.compile(r'<c\b[^>]*?\br="(?P<name>[A-Z]+\d+)"[^>]*?(?:/>|>.*?</c>)', re.DOTALL)
_FORMULA = re.compile(r"<f\b[^>]*?(?:/>|>.*?</f>)", re.DOTALL)
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d*[1-9])?")

# By a sheet's row number, the copies of that row, each with its new cells by column index.
type _SheetChanges = dict[int, Sequence[Mapping[int, str | None]]]


def edit_workbook(table: Table, changes: RowChanges, target: Path) -> None:
    assert isinstance(table, ExcelTable)
    changes_by_sheet: dict[str, _SheetChanges] = defaultdict(dict)
    for row_number, copies in changes.items():
        sheet_name, sheet_row, column_indices = table.locate_row(row_number)
        changes_by_sheet[sheet_name][sheet_row] = [
            {column_indices[column]: cell for column, cell in cells.items()} for cells in copies
        ]
    error = ComodalError(f"{table.path}: only .xlsx workbooks can be fixed; save it as .xlsx first")
    if not is_zipfile(table.path):
        raise error
    with ZipFile(table.path) as source, ZipFile(target, "w") as sink:
        if _WORKBOOK_PATH not in source.namelist():
            raise error
        sheet_names = _find_sheet_names(source)
        for member in source.infolist():
            content = source.read(member)
            if sheet_changes := changes_by_sheet.get(sheet_names.get(member.filename, "")):
                content = _edit_sheet(content.decode(), sheet_changes, table).encode()
            sink.writestr(member, content)


def _find_sheet_names(workbook: ZipFile) -> dict[str, str]:
    """Return the name of each sheet, by the path of its XML in the archive."""
    relationships = ElementTree.fromstring(workbook.read("xl/_rels/workbook.xml.rels"))
    targets = {element.attrib["Id"]: element.attrib["Target"] for element in relationships}
    names = {}
    for sheet in ElementTree.fromstring(workbook.read(_WORKBOOK_PATH)).iterfind(".//{*}sheet"):
        target = next(targets[value] for key, value in sheet.attrib.items() if key.endswith("}id"))
        names[target[1:] if target.startswith("/") else f"xl/{target}"] = sheet.attrib["name"]
    return names


def _edit_sheet(xml: str, changes: _SheetChanges, table: Table) -> str:
    last_number = max((int(row["number"]) for row in _ROW.finditer(xml)), default=0)
    new_rows: list[str] = []

    def edit_row(row: re.Match[str]) -> str:
        number = int(row["number"])
        if number not in changes:
            return row[0]
        cells = {xl_cell_to_rowcol(cell["name"])[1]: cell[0] for cell in _CELL.finditer(row["cells"] or "")}
        first_changes, *copies = changes[number] or [dict.fromkeys(cells)]
        if any(_FORMULA.search(cells.get(index, "")) for index in first_changes):
            raise ComodalError(
                f"{table.path}, row {number}: a fix would overwrite a formula; paste it as a value first"
            )
        for copy_changes in copies:
            new_number = last_number + len(new_rows) + 1
            values = {
                index: re.sub(r'( r="[A-Z]+)\d+', rf"\g<1>{new_number}", _FORMULA.sub("", cell), count=1)
                for index, cell in cells.items()
            }
            new_rows.append(f'<row r="{new_number}">{_edit_cells(values, copy_changes, new_number)}</row>')
        tag = re.sub(r' spans="[^"]*"', "", row["tag"])
        return f"{tag}>{_edit_cells(cells, first_changes, number)}</row>"

    xml = _ROW.sub(edit_row, xml).replace("</sheetData>", "".join([*new_rows, "</sheetData>"]))
    new_last_number = last_number + len(new_rows)
    return re.sub(r'(<dimension ref="\w+:[A-Z]+)\d+', rf"\g<1>{new_last_number}", xml) if new_rows else xml


def _edit_cells(cells: dict[int, str], changes: Mapping[int, str | None], row_number: int) -> str:
    """Return the XML of a row's `cells` with `changes`. A cell keeps its style, and its type if it can."""
    cells = dict(cells)
    for index, text in changes.items():
        old_tag = cells.get(index, "").partition(">")[0]
        tag = f'<c r="{xl_rowcol_to_cell(row_number - 1, index)}"' + "".join(re.findall(r' s="\d+"', old_tag))
        if not text:
            cells[index] = f"{tag}/>"
        elif ' t="b"' in old_tag and text in ("true", "false"):
            cells[index] = f'{tag} t="b"><v>{int(text == "true")}</v></c>'
        elif _NUMBER.fullmatch(text) and not re.search(r' t="(?!n")', old_tag):
            cells[index] = f"{tag}><v>{text}</v></c>"
        else:
            cells[index] = f'{tag} t="inlineStr"><is><t>{escape(text)}</t></is></c>'
    return "".join(cells[index] for index in sorted(cells))
