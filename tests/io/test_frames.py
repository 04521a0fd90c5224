"""Frames of every library open as the same table, and share one id-column rule with files."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest

from comodal import ComodalError, View
from comodal.io.tables.frames import is_frame
from comodal.io.tables.id_columns import find_id_candidates, find_id_column
from comodal.io.tables.reader import open_table, read_table
from comodal.io.tables.table import PANDAS_INDEX, ROW_NUMBER

COLUMNS = {"id": ["007", "8"], "score": [0.5, 2.0], "labels": [["dog", "cat"], []]}


def build_arrow_table(columns):
    return pytest.importorskip("pyarrow").table(columns)


@pytest.mark.parametrize("build_frame", [pl.DataFrame, pl.LazyFrame, pd.DataFrame, build_arrow_table])
def test_every_library_gives_the_same_table(build_frame):
    frame = build_frame(COLUMNS)
    assert is_frame(frame)
    assert read_table(frame).to_dict(as_series=False) == COLUMNS
    (batch,) = pickle.loads(pickle.dumps(open_table(frame))).batches(["score"])
    assert batch.to_dict(as_series=False) == {"score": [0.5, 2.0], ROW_NUMBER: [0, 1]}


@pytest.mark.parametrize(
    "data", ["a.csv", COLUMNS, np.eye(2), View(np.eye(2)), pd.Series([1]), pl.Series([1])]
)
def test_other_values_are_not_frames(data):
    assert not is_frame(data)


def test_a_polars_frame_is_not_copied():
    frame = pl.DataFrame(COLUMNS)
    assert open_table(frame).frame is frame


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([[], ["a", None], None], [[], ["a", None], []]),
        ([{"b", "a"}, ("c",), "d"], [["a", "b"], ["c"], ["d"]]),
        ([[1, 2], [3]], [[1, 2], [3]]),
        ([[1, 2], [0.5, 3]], [[1, 2], [0.5, 3]]),
        ([[1], ["dog"]], [["1"], ["dog"]]),
        ([np.array([0.5, 2], np.float32), None], [[0.5, 2], []]),
        (pd.Series([1, 2.5, None], dtype=object), [1, 2.5, None]),
        ([7.0, "a", None], ["7", "a", None]),
        (pd.Categorical([3, None, 4]), ["3", None, "4"]),
        (pd.array([2**60 + 1, None], "Int64"), [2**60 + 1, None]),
        (pd.array([True, None], "boolean"), [True, None]),
        (pd.array(["a", None], "string"), ["a", None]),
    ],
)
def test_pandas_object_and_nullable_columns_are_converted(values, expected):
    assert read_table(pd.DataFrame({"x": values}))["x"].to_list() == expected


def test_pandas_needs_no_pyarrow_and_polars_imports_no_pandas():
    script = """if True:
        import sys
        sys.modules["pyarrow"] = None
        import polars as pl
        from comodal.io.tables.reader import read_table
        read_table(pl.LazyFrame({"a": [1]}))
        assert "pandas" not in sys.modules
        import pandas as pd
        print(read_table(pd.DataFrame({"a": ["x"], "b": [[1.5]], "c": pd.Categorical(["y"])})).rows())
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout == "[('x', [1.5], 'y')]\n"


@pytest.mark.parametrize(
    ("index", "column", "values", "is_named"),
    [
        (pd.RangeIndex(2), PANDAS_INDEX, [0, 1], False),
        (pd.Index(["p", "q"]), PANDAS_INDEX, ["p", "q"], False),
        (pd.Index(["p", "q"], name="photo"), "photo", ["p", "q"], True),
        (pd.Index(["p", "q"], name="x"), PANDAS_INDEX, ["p", "q"], True),
        (
            pd.MultiIndex.from_arrays([["p", "q"], [1, 2]], names=["a", "b"]),
            PANDAS_INDEX,
            ["p/1", "q/2"],
            True,
        ),
    ],
)
def test_a_pandas_index_is_the_last_column(index, column, values, is_named):
    table = open_table(pd.DataFrame({"x": [5, 6]}, index))
    assert table.columns == ["x", column]
    assert table.frame[column].to_list() == values
    assert table.named_index_columns == ((column,) if is_named else ())


@pytest.mark.parametrize("index", [pd.RangeIndex(4, 0, -2), pd.Index(["p", "q"], name="photo")])
def test_an_arrow_table_keeps_its_pandas_index(index):
    frame = pd.DataFrame({"x": [5, 6]}, index)
    actual, expected = open_table(pytest.importorskip("pyarrow").Table.from_pandas(frame)), open_table(frame)
    assert actual.frame.equals(expected.frame)
    assert actual.named_index_columns == expected.named_index_columns


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "two columns named 'a'"),
        (pd.DataFrame({"v": [[0.5], ["x"]]}), "column 'v' holds more than numbers"),
        (3, "a path or a frame, got int"),
    ],
)
def test_an_invalid_frame_is_rejected(source, message):
    with pytest.raises(ComodalError, match=message):
        open_table(source)


@pytest.mark.parametrize(
    ("columns", "named_index", "expected"),
    [
        (["id", "Image ID"], (), "Image ID"),
        (["path", "file_name", "id"], (), "id"),
        (["path", "filename"], (), "filename"),
        (["path", "photo"], ("photo",), "photo"),
        (["id", "photo"], ("photo",), "id"),
    ],
)
def test_every_kind_of_table_has_the_same_id_column(columns, named_index, expected):
    schema = dict.fromkeys(columns, pl.String())
    assert find_id_column(schema, "t", None, named_index) == expected
    assert find_id_candidates(schema, "t", None, named_index)[0] == expected


@pytest.mark.parametrize("column", ["word", "key", "user_id", "Unnamed: 0"])
def test_only_views_and_labels_fall_back_on_other_id_names(column):
    schema = {"x": pl.Float64(), column: pl.String()}
    assert find_id_column(schema, "t") is None
    assert find_id_candidates(schema, "t") == [column]
