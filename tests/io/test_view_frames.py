import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from comodal.data.view import View
from comodal.errors import ComodalError
from comodal.io.inputs import to_view
from comodal.io.views.reader import read_view

X = np.random.default_rng(0).normal(size=(4, 9))
WIDE = {f"f{index}": column for index, column in enumerate(X.T)}


def get_id_list(view):
    return None if view.ids is None else view.ids.to_list()


@pytest.fixture(
    params=[pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table], ids=["pandas", "polars", "lazy", "arrow"]
)
def build_frame(request):
    return request.param


@pytest.mark.parametrize("column", ["id", " ID ", "Image_ID", "userId", "photo id", "index", "Unnamed: 0"])
def test_a_numeric_id_is_never_a_feature(build_frame, column):
    view = read_view(build_frame({column: [9, 7, 8, 5], **WIDE}))
    assert get_id_list(view) == ["9", "7", "8", "5"]
    assert view.columns == tuple(WIDE)
    np.testing.assert_array_equal(view.vectors, X)


@pytest.mark.parametrize("column", ["Unnamed: 0", "", "index", "__index_level_0__"])
def test_a_saved_default_index_gives_neither_ids_nor_a_feature(build_frame, column):
    view = read_view(build_frame({column: range(4), "a": X[:, 0]}))
    assert (view.ids, view.columns) == (None, ("a",))


def test_names_that_only_end_in_id_are_features(build_frame):
    assert read_view(build_frame({"paid": [1, 2], "acid": [0.5, 2.0]})).columns == ("paid", "acid")


def test_a_pandas_index_gives_the_ids():
    table = pd.DataFrame(X)
    assert get_id_list(read_view(table)) is None
    assert get_id_list(read_view(table.iloc[::-1])) == ["3", "2", "1", "0"]
    indexed = table.assign(sku=list("wxyz"), shop_id=1).set_index("sku")
    assert get_id_list(read_view(indexed)) == list("wxyz")
    assert get_id_list(read_view(indexed, id_column="shop_id")) == ["1"] * 4
    assert get_id_list(read_view(indexed.set_index("shop_id", append=True)))[0] == "w/1"


def test_a_list_column_is_the_vectors_and_a_null_is_a_missing_row(build_frame):
    view = read_view(
        build_frame({"id": ["007", "b", "c"], "year": [1, 2, 3], "image": [None, [1.0, 2.0], [3.0, 4.0]]})
    )
    assert (get_id_list(view), view.columns) == (["007", "b", "c"], None)
    np.testing.assert_array_equal(view.vectors, [[np.nan, np.nan], [1, 2], [3, 4]])


def test_unused_columns_are_logged(build_frame, caplog):
    view = read_view(build_frame({"comment": ["a b"] * 4, "label": [0, 1, 0, 1], **WIDE}))
    assert (view.ids, view.width) == (None, 9)
    assert "'comment', 'label'" in caplog.text


@pytest.mark.parametrize("vector_column", ["age, f[01]", ["age", "f[01]"], ("f1", "age", "f0")])
def test_columns_can_be_selected_by_pattern(build_frame, vector_column):
    view = read_view(build_frame({"age": [1, 2, 3, 4], **WIDE}), vector_column=vector_column)
    assert view.columns == ("age", "f0", "f1")


def test_nullable_pandas_columns_are_numbers():
    table = pd.DataFrame({"a": pd.array([1, None], "Int64"), "b": pd.array([0.5, None], "Float64")})
    np.testing.assert_array_equal(read_view(table).vectors, [[1, 0.5], [np.nan, np.nan]])


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"v": [[1.0, 2.0], [1.0]]}, {}, "row 1 has 1 values"),
        ({"a": [[1.0]], "b": [[2.0]]}, {}, "--vector-column"),
        ({"id": [1], "text": ["a"]}, {}, "no column of numbers"),
        ({"id": ["a", None], "x": [1, 2]}, {}, "row 1 has no id"),
        ({"x": [1]}, {"id_column": "sku"}, "unknown id column 'sku'"),
        ({"x": [1]}, {"vector_column": "y*"}, "unknown vector column"),
    ],
)
def test_errors_name_their_cause(build_frame, columns, options, message):
    with pytest.raises(ComodalError, match=message):
        read_view(build_frame(columns), **options)


TABLES = {
    "two id columns": (pd.DataFrame({"id": [1, 2, 3, 4], "image_id": list("wxyz"), **WIDE}), list("wxyz")),
    "first column": (pd.DataFrame({"sku": list("wxyz"), **WIDE}), None),
    "default index": (pd.DataFrame(WIDE), None),
    "range index": (pd.DataFrame(WIDE, pd.RangeIndex(16, 4, -3)), ["16", "13", "10", "7"]),
    "unnamed index": (pd.DataFrame(WIDE, [9, 7, 8, 5]), ["9", "7", "8", "5"]),
    "named index": (pd.DataFrame(WIDE, pd.Index(list("wxyz"), name="key")), list("wxyz")),
}


@pytest.mark.parametrize("case", TABLES)
def test_the_same_table_gives_the_same_view_in_every_form(tmp_path, case):
    frame, expected_ids = TABLES[case]
    frame.to_csv(tmp_path / "a.csv")
    frame.to_parquet(tmp_path / "a.parquet")
    for source in (frame, pa.table(frame), *tmp_path.iterdir(), pl.scan_csv(tmp_path / "a.csv")):
        view = to_view(source, "image")
        assert (get_id_list(view), view.columns) == (expected_ids, tuple(WIDE))
        np.testing.assert_array_equal(view.vectors, X)


@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        np.ndarray.tolist,
        sparse.coo_array,
        View,
        lambda rows: dict(enumerate(rows)),
        lambda rows: pd.Series(list(rows)),
        lambda rows: pl.Series(rows),
        lambda rows: pa.array(rows.tolist()),
        lambda rows: pa.chunked_array([rows.tolist()]),
    ],
)
def test_ids_apply_to_every_object_in_memory(convert):
    view = to_view(convert(X), "image", ids=[4.0, 3.0, 2.0, 1.0])
    assert (view.name, get_id_list(view)) == ("view 'image'", ["4", "3", "2", "1"])
    np.testing.assert_array_equal(np.asarray(view), X)


def test_an_array_is_not_copied():
    assert read_view(X).vectors is X
