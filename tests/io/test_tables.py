"""Reading table files in the variants that users save, and writing tables."""

import csv
import gzip
import io
import json
import os
import pickle
import re

import numpy as np
import polars as pl
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from comodal.data.columns import find_column
from comodal.errors import ComodalError
from comodal.io import files
from comodal.io.files import read_names
from comodal.io.table_writer import write_table
from comodal.io.tables import cells, delimited, dialect, reader
from comodal.io.tables.reader import open_table, read_table
from comodal.io.tables.table import ROW_NUMBER
from comodal.outputs import OutputFile

EXPECTED = ("id", "label", "text")
CLEAN = 'id,label,text\n007,dog,"Un chien, près du café"\n8,,"says ""hi"""\n'
ROWS = [("007", "dog", "Un chien, près du café"), ("8", None, 'says "hi"')]
SEMICOLONS = 'id;label;text\n007;dog;Un chien, près du café\n8;;"says ""hi"""\n'


@pytest.fixture
def write_file(tmp_path):
    def write(content, name="table.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


VARIANTS = {
    "clean": CLEAN,
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")},
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "gzip": gzip.compress(CLEAN.encode()),
    "no last line end": CLEAN.rstrip(),
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "declared": "sep=;\n" + SEMICOLONS,
    "title": "My photos, 2024\n\n" + SEMICOLONS,
    "padded title": "Label,,\n,,\n" + CLEAN,
    "export details": "Exported,Monday\nText,all\n" + CLEAN,
    "total": CLEAN + '\n,Total:,"$1,234.50"\n',
    "empty rows": CLEAN.replace("\n", "\n\n,,\n  \n"),
    "padding": ' ID , Label ,TEXT \n007, dog , "Un chien, près du café"\n 8,,says "hi" \n',
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_reads_as_the_clean_file(write_file, variant):
    table = read_table(write_file(VARIANTS[variant]), expected=EXPECTED)
    assert table.rows() == ROWS
    assert [name.lower() for name in table.columns] == list(EXPECTED)


@pytest.mark.parametrize("variant", ["clean", "semicolons", "tabs", "title", "padded title", "empty rows"])
def test_a_header_with_unexpected_names_is_still_found(write_file, variant):
    assert read_table(write_file(VARIANTS[variant])).rows() == ROWS


def test_a_late_non_ascii_character_decides_the_encoding(write_file, caplog):
    text = "id,text\n" + "1,plain\n" * 50_000 + "2,naïve señor’s\n"
    assert read_table(write_file(text.encode("cp1252")))["text"][-1] == "naïve señor’s"
    assert "1252" in caplog.text


@pytest.mark.parametrize(
    ("code_page", "text"),
    [
        ("cp1250", "Żółty pies biegnie po łące"),
        ("cp1250", "Žlutý pes běží přes louku"),
        ("cp1251", "Собака бежит по лугу"),
        ("cp1252", "Un cane è seduto sul divano. Un uomo beve un caffè in città."),
        ("cp1252", "En rød hund på græsset"),
        ("cp1253", "Ένας σκύλος τρέχει στο λιβάδι"),
        ("cp1254", "Sarı köpek çayırda koşuyor"),
        ("cp1256", "كلب يركض في الحقل"),
        ("cp874", "สุนัขวิ่งอยู่ในทุ่งหญ้า"),
        ("cp932", "犬が草原を走っている。赤いかばんを持った男性。"),
        ("cp936", "一只狗在草地上奔跑"),
        ("cp949", "개가 들판을 달리고 있다"),
        ("cp950", "一隻狗在草地上奔跑"),
    ],
)
def test_windows_code_pages_are_detected(write_file, code_page, text):
    assert read_table(write_file(f"id,text\n1,{text}\n".encode(code_page)))["text"].to_list() == [text]


@pytest.mark.parametrize("ascii_line_count", [0, 20_000])
def test_utf8_with_an_invalid_byte_is_an_error_with_its_line(write_file, ascii_line_count):
    content = b"id,text\n1,it\x92s\n" + b"2,plain\n" * ascii_line_count + "3,près du café\n".encode()
    with pytest.raises(ComodalError, match="line 2: this is not utf-8"):
        read_table(write_file(content))


@pytest.mark.parametrize("rows", ["Total,5\ncat,6\n", "Total,A fuel brand\n", "total,5\n"])
def test_a_row_that_only_resembles_a_total_is_data(write_file, rows):
    assert read_table(write_file("label,text\ndog,4\n" + rows)).height == 1 + rows.count("\n")


def test_excel_with_a_cover_sheet_and_a_title(tmp_path):
    import xlsxwriter

    with xlsxwriter.Workbook(tmp_path / "book.xlsx") as workbook:
        workbook.add_worksheet("About").write(0, 0, "Our photos")
        sheet = workbook.add_worksheet("Data")
        for row, values in {
            1: ["Photos"],
            3: ["id", "label", "text"],
            4: ROWS[0],
            6: (8, *ROWS[1][1:]),
        }.items():
            sheet.write_row(row, 0, values)
    table = open_table(tmp_path / "book.xlsx", expected=EXPECTED).read()
    assert table.drop(ROW_NUMBER).rows() == ROWS
    assert table[ROW_NUMBER].to_list() == [5, 7]


def test_excel_numbers_keep_their_digits(tmp_path):
    frame = pl.DataFrame({"id": ["a", "b"], "x": [1.234567e-11, 0.123456789012345]})
    frame.write_excel(tmp_path / "book.xlsx")
    assert read_table(tmp_path / "book.xlsx", numbers=["x"]).equals(frame)


def test_a_json_field_may_first_appear_late_and_change_type(write_file):
    lines = ['{"id": 1}'] * 10_000 + ['{"id": "007", "tags": ["a"]}', "", '{"id": null, "tags": "a|b"}']
    table = read_table(write_file("\n".join(lines), "table.jsonl"))
    assert table.tail(3).rows() == [("1", None), ("007", '["a"]'), (None, "a|b")]


def test_a_json_list_of_records(write_file):
    records = [dict(zip(EXPECTED, row, strict=True)) for row in ROWS]
    assert read_table(write_file(json.dumps(records, indent=2), "table.json")).rows() == ROWS


@pytest.mark.parametrize("text", ["cat,chat\nword,mot\n", "cat\tchat\nword\tmot\n", "cat chat\nword mot\n"])
def test_a_headerless_file_keeps_its_first_row(write_file, text):
    table = read_table(write_file(text), expected=["label", "word"], headerless=True)
    assert table.rows() == [("cat", "chat"), ("word", "mot")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,text\n1,a\n2,b, c\n", "line 3: 3 cells"),
        ('id,text\n1,"a\nb"\n\n2\n', "line 5: 1 cells"),
        ('id,text\n1,"open\n2,b\n', "line 2: a quoted cell"),
        ('id,text\n1,"a" b\n', "line 2: a quoted cell"),
        ("id,text,text\n1,a,b\n", "2 columns named 'text'"),
        ("", "is empty"),
        ('{"id": 1}\n\n{"id": 2\n', "line 3"),
        ('{"id": 1}\n[1]\n', "line 2"),
        ('{"id": ' + "[" * 100_000, "line 1"),
        (("id,text\n" + "1,é\n" * 40_000).encode() + b"2,\xff\n", "line 40002"),
        (gzip.compress(CLEAN.encode())[:-9], "gzip"),
        (b"PAR1 and no more", "Parquet"),
        (b"PK\x03\x04 and no more", "Excel"),
        (b"\x89PNG\r\n", "not text or a table"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_a_malformed_table_is_rejected_with_its_location(write_file, content, message):
    with pytest.raises(ComodalError, match=rf"table\.csv.*{message}"):
        read_table(write_file(content), expected=EXPECTED)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_rejected(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ComodalError, match="pipe"):
        read_table(tmp_path / "pipe")


def test_unquoted_tsv_may_start_a_cell_with_a_quotation(write_file):
    table = read_table(write_file('id\ttext\n1\t"Stop" says a sign\n2\ta 5" nail\n'), expected=EXPECTED)
    assert table["text"].to_list() == ['"Stop" says a sign', 'a 5" nail']


@pytest.mark.parametrize("size", [7, 1 << 20])
@given(
    rows=st.lists(st.tuples(*[st.text('ab é,;"\n\t', max_size=6)] * 2), max_size=8),
    delimiter=st.sampled_from(",;\t"),
    line_ending=st.sampled_from(["\n", "\r\n"]),
)
def test_csv_module_output_round_trips_at_any_block_size(
    tmp_path_factory, size, rows, delimiter, line_ending
):
    # A cell with a delimiter after a line feed can be indistinguishable from rows after an open quote.
    assume(not any(re.search(rf"\n.*\S.*{delimiter}", delimiter.join(row)) for row in rows))
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=line_ending).writerows([("id", "text"), *rows])
    path = tmp_path_factory.mktemp("csv") / "table.csv"
    path.write_bytes(text.getvalue().encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "HEAD_BYTES", min(size, 1 << 16))
        patch.setattr(delimited, "read_line_blocks", lambda path, _=0: files.read_line_blocks(path, size))
        patch.setattr(dialect, "HEAD_BYTES", size)
        patch.setattr(files, "detect_encoding", lambda *_: "utf-8")
        actual = (
            pickle.loads(pickle.dumps(open_table(path, expected=EXPECTED))).read().drop(ROW_NUMBER).rows()
        )
    trimmed = [tuple(cell.strip() or None for cell in row) for row in rows]
    assert actual == [row for row in trimmed if any(row)]


@pytest.mark.parametrize(
    "text",
    [
        "a,b\n0.5,-1234.25\n2,\n",
        "a;b\n0,5;-1234,25\n2;NA\n",
        "a;b\n0,5;-1.234,25\n2;\n",
        'a,b\n"0,5","-1 234,25"\n2,nan\n',
        'a,b\n5e-1,"−1,234.25"\n2,\n',
        "0,5;-1234,25\n2,0;\n",
        "0,5\t-1234,25\n2,0\tnan\n",
    ],
)
def test_number_formats_are_parsed(write_file, text):
    table = open_table(write_file(text))
    np.testing.assert_array_equal(
        cells.parse_numbers(table, table.read(), table.columns), [[0.5, -1234.25], [2, np.nan]]
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\tb\n1\t2\n3\t1,234\n", "line 3, column 'b': '1,234' could have decimals or thousands"),
        ("a;b\n0.5;2\n0,5;1\n", "line 3, column 'a': '0,5' is not a number"),
        ("a,b\n1,2\n3,four\n", "line 3, column 'b': 'four' is not a number"),
    ],
)
def test_an_ambiguous_number_is_an_error(write_file, text, message):
    with pytest.raises(ComodalError, match=message):
        read_table(write_file(text), numbers=["a", "b"])


def test_types_and_vectors_of_text_cells(write_file):
    table = open_table(
        write_file('id,n,x,v,none\na,1,0.5,"[1, 2.5]",\nb,2,1,[3. 4e0],\nc,3,oops,,\nd,4,2,"[null, 1]",\n')
    )
    batch = table.read()
    assert list(cells.infer_column_types(batch).values()) == [
        pl.String,
        pl.Int64,
        pl.Float64,
        pl.List(pl.Float64),
        pl.String,
    ]


@pytest.mark.parametrize(
    ("text", "delimiter"),
    [
        ("a,b,c\n1,x;y,3\n4,5,6\n", ","),
        ("a,b\n1,dog|cat\n2,cat|cow\n", ","),
        ("1,dog|cat\n2,cat|cow\n", ","),
        ('1,"a;b"\n2,"c;d"\n', ","),
        ("a;b\n0,5;1,5\n2,5;3,5\n", ";"),
        ("0,5;1,5\n2,5;3,5\n", ";"),
        ("Report, 2024\nx|y|z\n1|a, b|2\n3|c|4\n", "|"),
        ("p\tq\nred, big\ta;b\nsmall\tc;d\n", "\t"),
    ],
)
def test_the_delimiter_gives_the_most_rows_one_width(write_file, text, delimiter):
    assert open_table(write_file(text)).delimiter == delimiter


def test_reading_a_csv_file_opens_it_three_times(write_file, monkeypatch):
    path, opened_paths, open_file = write_file("id,text\n1,a\n"), [], files.open_decompressed
    monkeypatch.setattr(files, "open_decompressed", lambda path: opened_paths.append(path) or open_file(path))
    assert read_table(path).rows() == [("1", "a")]
    assert opened_paths == [path] * 3  # the format, the dialect and the rows


def test_a_registered_format_is_detected(write_file, monkeypatch):
    def open_words(path, _options):
        return open_table(pl.DataFrame({"word": path.read_text().split()[1:]}))

    words = reader.TableFormat(lambda head: head.raw.startswith(b"#words"), open_words)
    monkeypatch.setattr(reader, "TABLE_FORMATS", {"words": words, **reader.TABLE_FORMATS})
    assert read_table(write_file("#words dog cat"))["word"].to_list() == ["dog", "cat"]


def test_find_column():
    assert find_column(["Image ID", "Caption"], ["image_id"]) == "Image ID"
    assert find_column(["a"], ["b"]) is None
    assert find_column(["id", "Key"], ["id"], "key") == "Key"
    with pytest.raises(ComodalError, match="unknown column 'c'"):
        find_column(["a", "b"], ["a"], "c")
    with pytest.raises(ComodalError, match="one name"):
        find_column(["Text", "text"], ["text"])


def test_read_names(write_file):
    assert read_names(write_file(" hot dog \r\n\r\ncafé, bar".encode("utf-16"))) == ["hot dog", "café, bar"]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet", ".xlsx"])
def test_a_stream_of_batches_is_one_table(tmp_path, suffix):
    frame = pl.DataFrame(
        {"id": ["007", "-8", "=9"], "labels": [["a, b", 'c"'], [], ["=d"]], "score": [-0.5, 1e-9, 2]}
    )
    write_table(frame.iter_slices(1), tmp_path / f"out{suffix}")
    table = open_table(tmp_path / f"out{suffix}")
    reloaded = table.read()
    assert reloaded["id"].equals(frame["id"])
    assert cells.parse_string_lists(table, reloaded, "labels", "|").to_list() == frame["labels"].to_list()
    assert cells.parse_numbers(table, reloaded, ["score"])[:, 0].tolist() == frame["score"].to_list()
    assert [path.name for path in tmp_path.iterdir()] == [f"out{suffix}"]


def test_csv_formulas_are_escaped_and_round_trip(tmp_path):
    texts = ["=1+1", "+a", "-a", "@a", "\t=a", "'=a", "''-a", "'tis", "-5", "a=b", "＝1"]
    frame = pl.DataFrame({"=name": texts, "kind": pl.Series(texts, dtype=pl.Categorical), "value": -1.5})
    write_table(frame, tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
        written = {cell for row in csv.reader(file) for cell in row}
    assert {cell for cell in written if cell.lstrip()[0] in "=+-@＝"} == {"-5", "-1.5"}
    assert read_table(tmp_path / "out.csv", numbers=["value"]).equals(frame.cast({"kind": pl.String}))


def test_parquet_keeps_metadata(tmp_path):
    write_table([pl.DataFrame({"a": [1]})] * 3, tmp_path / "out.parquet", metadata={"made": "here"})
    assert pl.read_parquet_metadata(tmp_path / "out.parquet")["made"] == "here"


@pytest.mark.parametrize("name", ["out.csv", "out.parquet", "out.xlsx", "out.txt"])
def test_a_failed_write_leaves_the_old_file(write_file, name):
    def generate_batches():
        assert name != "out.txt", "an unknown suffix is rejected before any batch is generated"
        yield from [pl.DataFrame({"a": [1]})] * 3
        raise ComodalError("stopped")

    path = write_file("old", name)
    with pytest.raises(ComodalError, match=r"stopped|end its name in"):
        write_table(generate_batches(), OutputFile(path, force=True))
    assert [(file.name, file.read_text()) for file in path.parent.iterdir()] == [(name, "old")]
