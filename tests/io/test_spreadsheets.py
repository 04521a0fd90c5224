"""Workbooks, concatenated files, headers, quotes and number formats; and writing workbooks."""

import zipfile

import numpy as np
import polars as pl
import pytest
import xlsxwriter

from comodal.errors import ComodalError
from comodal.io import excel_writer
from comodal.io.options import TableReadOptions
from comodal.io.table_writer import write_table
from comodal.io.tables.cells import infer_column_types, parse_numbers, parse_string_lists
from comodal.io.tables.reader import open_table, read_table
from comodal.io.tables.table import ROW_NUMBER

HEADER = ("id", "label", "text")
JANUARY = [("1", "dog", "a puppy"), ("2", "cat", "a kitten")]
FEBRUARY = [("1", "car", "a sedan")]


@pytest.fixture
def write_text(tmp_path):
    def write(text):
        (tmp_path / "table.csv").write_text(text, encoding="utf-8")
        return tmp_path / "table.csv"

    return write


@pytest.fixture
def write_workbook(tmp_path):
    def write(hidden=(), **sheets):
        with xlsxwriter.Workbook(tmp_path / "book.xlsx") as workbook:
            for name, rows in sheets.items():
                sheet = workbook.add_worksheet(name)
                sheet.hide() if name in hidden else sheet.activate()
                for index, row in enumerate(rows):
                    sheet.write_row(index, 0, row)
        return tmp_path / "book.xlsx"

    return write


def format_rows(rows, delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


def test_a_hidden_sheet_is_read_only_on_request(write_workbook):
    path = write_workbook(["Old"], Old=[HEADER, *FEBRUARY], New=[HEADER, *JANUARY])
    assert read_table(path, expected=HEADER).rows() == JANUARY
    assert read_table(path, options=TableReadOptions(sheet="old")).rows() == FEBRUARY
    with pytest.raises(ComodalError, match=r"'Older'.*'Old', 'New'"):
        read_table(path, options=TableReadOptions(sheet="Older"))


@pytest.mark.parametrize("expected", [HEADER, ()])
def test_sheets_with_the_same_columns_are_sections(write_workbook, expected):
    february = [["February"], ("Text", "Label", "ID"), FEBRUARY[0][::-1]]
    path = write_workbook(About=[["Photos"]], Jan=[HEADER, *JANUARY, ["Total", 2]], Feb=february)
    table = open_table(path, expected=expected)
    rows = table.read()
    assert rows.drop(ROW_NUMBER).rows() == JANUARY + FEBRUARY
    assert table.get_section_indices(rows).to_list() == [0, 0, 1]
    assert table.format_location(rows[ROW_NUMBER][-1]).endswith("sheet 'Feb', row 3")
    assert table.format_name == "Excel"


def test_of_different_sheets_only_a_certain_one_is_read(write_workbook):
    counts = [("label", "count"), ("dog", 1)]
    assert (
        read_table(write_workbook(Counts=counts, Jan=[HEADER, *JANUARY]), expected=HEADER).rows() == JANUARY
    )
    path = write_workbook(Jan=[HEADER, *JANUARY], Feb=[HEADER[1:], FEBRUARY[0][1:]])
    with pytest.raises(ComodalError, match=r"'Jan', 'Feb'.*--sheet"):
        open_table(path, expected=HEADER)


def test_a_merged_cell_fills_its_rows(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "book.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.merge_range("B2:C2", "Our photos")
        sheet.write_row("B3", ["label", "text"])
        sheet.merge_range("B4:B5", "dog")
        sheet.write_column("C4", ["a puppy", "a hound", "a wall"])
    rows = read_table(tmp_path / "book.xlsx", expected=HEADER).rows()
    assert rows == [("dog", "a puppy"), ("dog", "a hound"), (None, "a wall")]


@pytest.mark.parametrize(
    "header", ["id,label,text", "\ufeffid,label,text", '\ufeff"id","label","text"', "ID,Label,Text"]
)
def test_a_repeated_header_starts_a_section(write_text, header):
    text = format_rows([HEADER, *JANUARY, ("Total", 2, ""), [header], *FEBRUARY])
    table = open_table(write_text(text), expected=HEADER)
    rows = table.read()
    assert rows.drop(ROW_NUMBER).rows() == JANUARY + FEBRUARY
    assert table.get_section_indices(rows).to_list() == [0, 0, 1]


@pytest.mark.parametrize("header", [("text", "label", "id"), ("id", "label", "caption")])
def test_a_second_header_that_differs_is_an_error(write_text, header):
    with pytest.raises(ComodalError, match="line 4 is a second header"):
        read_table(write_text(format_rows([HEADER, *JANUARY, header, *FEBRUARY])), expected=HEADER)


@pytest.mark.parametrize(
    ("text", "row_count"),
    [
        ("word\ndog\nword\n", 2),
        ("label,text\ntext,a sign\n", 1),
        ("0,1,2\n2,1,0\n0,1,2\n", 2),
        (",0,1\n0,0.5,1.5\n,0,1\n0,2.5,3.5\n", 2),
    ],
)
def test_only_a_real_header_is_dropped(write_text, text, row_count):
    assert read_table(write_text(text)).height == row_count


def test_a_table_above_the_header_is_not_skipped_as_a_title(write_text):
    with pytest.raises(ComodalError, match="above the header in row 4"):
        read_table(write_text(format_rows([*JANUARY, *FEBRUARY, HEADER, *JANUARY])), expected=HEADER)


def test_no_header_numbers_the_columns(write_text, write_workbook):
    rows = [HEADER, *JANUARY]
    for path in (write_text(format_rows(rows)), write_workbook(Data=rows)):
        table = read_table(path, expected=HEADER, options=TableReadOptions(no_header=True))
        assert (table.columns, table.rows()) == (["1", "2", "3"], rows)


@pytest.mark.parametrize(
    ("first_row", "is_header"),
    [
        (range(1100, 1112, 2), True),
        (["sample", 2019, 2020, 2021], True),
        (["", 0.5, 0.1, 0.3], True),
        ([400.2, 401.9, 403.1, 405.4, 406.1, 408.8, 410.3, 411.2, 413.7], True),
        ([0, 0, 0, 0], False),
        ([0.5, 0.1, 0.2, 0.3], False),
        (["p0", 0.5, "NA", 0.3], False),
        ([0, 1, 2, 3, 4, 0], None),
        ([12, 7, 30, 4], None),
    ],
)
def test_a_first_row_of_numbers(write_text, first_row, is_header):
    body = np.random.default_rng(0).normal(size=(30, len(first_row))).round(4)
    path = write_text(format_rows([first_row, *body]))
    if is_header is None:
        with pytest.raises(ComodalError, match="--no-header"):
            open_table(path)
    else:
        assert read_table(path).height == 31 - is_header
    assert read_table(path, options=TableReadOptions(no_header=True)).height == 31


def test_numbered_names_above_a_column_of_classes_are_not_data(write_text):
    body = [(*row, index % 2) for index, row in enumerate(np.random.default_rng(0).normal(size=(30, 4)))]
    with pytest.raises(ComodalError, match="--no-header"):
        open_table(write_text(format_rows([(0, 1, 2, 3, 0), *body])))


@pytest.mark.parametrize("text", ["p0,cat,0.5,2\np1,dog,1.5,3\n", 'p0,"[0.5, 1.5]"\np1,"[2.5, 3.5]"\n'])
def test_measurements_beside_text_are_not_a_header(write_text, text):
    assert read_table(write_text(text)).height == 2


@pytest.mark.parametrize("delimiter", ["\t", ",", " "])
def test_r_row_names_are_an_unnamed_first_column(write_text, delimiter):
    rows = [('"x"', '"text"'), ('"p0"', 0.5, '"a, b"'), ('"p1"', 2, '"c"')]
    table = read_table(write_text(format_rows(rows, delimiter)))
    assert table.columns == ["Unnamed: 0", "x", "text"]
    assert table.rows() == [("p0", "0.5", "a, b"), ("p1", "2", "c")]


def test_unquoted_row_names_need_more_evidence(write_text):
    assert read_table(write_text("x\ty\np0\t1\t2\np1\t3\t4\n")).rows() == [("p0", "1", "2"), ("p1", "3", "4")]
    for text in ("id\tx\np0\t1\t2\np1\t3\t4\n", "label,text\ndog,big, old\ncat,small, new\n"):
        with pytest.raises(ComodalError, match="line 2: 3 cells"):
            read_table(write_text(text), expected=HEADER)


@pytest.mark.parametrize("last_text", ['a bone of 12"', 'a 12" bone', "a bone"])
def test_an_open_quote_never_swallows_rows(write_text, last_text):
    rows = [
        ("p1", "car", '"Sedan of the year'),
        ("p2", "cat", "a kitten"),
        ("p3", "dog", last_text),
        *FEBRUARY,
    ]
    table = open_table(write_text(format_rows([HEADER, *rows], "\t")), expected=HEADER).read()
    assert table.rows() == [(*row, line_number) for line_number, row in enumerate(rows, 2)]
    with pytest.raises(ComodalError, match="line 2: a quoted cell"):
        read_table(write_text(format_rows([HEADER, *rows])), expected=HEADER)


@pytest.mark.parametrize(
    ("delimiter", "text"),
    [(",", "Dear Ann\nwell, thanks"), (",", "Sold\n1,000 units"), ("\t", "def f():\n\treturn")],
)
def test_a_quoted_cell_may_span_lines(write_text, delimiter, text):
    path = write_text(format_rows([("id", "text"), (1, f'"{text}"')], delimiter))
    assert read_table(path, expected=HEADER).rows() == [("1", text)]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["(0.729)", "(1,234.5)", "2"], [-0.729, -1234.5, 2]),
        (["12.5%", "(3%)", "0.5", "-7 %"], [0.125, -0.03, 0.5, -0.07]),
        (["$1,234", "-$5", "$(2)", "($3)", "7"], [1234, -5, -2, -3, 7]),
        (["1.234,50 €", "-2 €"], [1234.5, -2]),
        (["CHF 1'234.50", "2.5-"], [1234.5, -2.5]),
        (["1,234,567", "1,234"], [1234567, 1234]),
        (["1 234", "5"], [1234, 5]),
    ],
)
def test_formatted_numbers_are_read(write_text, texts, expected):
    table = open_table(write_text(format_rows([("id", "x"), *enumerate(texts)], "\t")))
    assert infer_column_types(table.read())["x"] == pl.Float64
    np.testing.assert_allclose(parse_numbers(table, table.read(), ["x"])[:, 0], expected)


@pytest.mark.parametrize(
    "texts",
    [
        ["5%", "50"],
        ["$5", "€5"],
        ["1", "(-2)"],
        ["1", "(2"],
        ["1", "<0.1", "2"],
        ["1", "?", "?"],
        ["1 €", "1,234 €"],
    ],
)
def test_an_uncertain_cell_is_an_error_and_its_column_stays_numeric(write_text, texts):
    table = open_table(write_text(format_rows([("id", "x"), *enumerate([*texts, texts[0]])], "\t")))
    assert infer_column_types(table.read())["x"].is_numeric()
    with pytest.raises(ComodalError, match="line 3, column 'x'"):
        parse_numbers(table, table.read(), ["x"])


def test_a_workbook_round_trips_with_text_as_text(tmp_path):
    texts = [
        "007",
        "=1+1",
        "{=A1}",
        "https://example.com",
        "'=a",
        "1e5",
        "<r><t>a</t></r>",
        "a\nb",
        "_x0041_",
        "é😀",
    ] * 5
    frame = pl.DataFrame({"id": texts}).with_columns(
        labels=pl.concat_list("id", pl.lit("b")),
        score=pl.lit(0.1, pl.Float32),
        key=2**60 + 1,
        gap=np.nan,
        count=7,
    )
    write_table(frame.iter_slices(4), tmp_path / "out.xlsx")
    table = open_table(tmp_path / "out.xlsx")
    rows = table.read()
    assert rows["id"].to_list() == texts
    assert parse_string_lists(table, rows, "labels").to_list() == frame["labels"].to_list()
    assert set(rows["score", "key", "gap", "count"].rows()) == {("0.1", str(2**60 + 1), "nan", "7")}
    with zipfile.ZipFile(tmp_path / "out.xlsx") as archive:
        xml = archive.read("xl/worksheets/sheet1.xml")
    assert b"</f>" not in xml
    assert b"<hyperlink" not in xml
    assert b"<v>0.1</v>" in xml


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": ["x" * 32_768]}, "row 2, column 'a'"),
        ({"a": [1, 2, 3]}, "2 rows"),
        ({"a": 1, "b": 2}, "1 columns"),
    ],
)
def test_a_table_beyond_excels_limits_is_refused(tmp_path, monkeypatch, columns, message):
    monkeypatch.setattr(excel_writer, "_MAX_ROWS", 3)
    monkeypatch.setattr(excel_writer, "_MAX_COLUMNS", 1)
    with pytest.raises(ComodalError, match=rf"out\.xlsx.*{message}.*\.parquet"):
        write_table(pl.DataFrame(columns).iter_slices(1), tmp_path / "out.xlsx")
    assert not list(tmp_path.iterdir())


def test_only_an_earlier_output_workbook_is_replaced(tmp_path, write_workbook):
    for rows in ([], JANUARY, FEBRUARY):
        write_table(pl.DataFrame(rows, HEADER, orient="row"), tmp_path / "book.xlsx")
    frame = read_table(tmp_path / "book.xlsx")
    assert frame.rows() == FEBRUARY
    for sheets in ({"Mine": [("a", "b")]}, {"Output": [HEADER], "Notes": [["keep"]]}):
        with pytest.raises(ComodalError, match="--force"):
            write_table(frame, write_workbook(**sheets))
