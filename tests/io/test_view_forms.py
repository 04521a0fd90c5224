"""The forms in which users hold vectors, and the identity rules for views."""

import base64
import io
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import feather
from pyarrow import parquet as pq
from scipy import io as scipy_io
from scipy import sparse

from comodal.data.positional_pairing import check_positional_pairing, check_unused_ids
from comodal.data.view import View
from comodal.errors import ComodalError
from comodal.io.inputs import to_labels, to_views
from comodal.io.views.description import describe_view
from comodal.io.views.reader import read_view

X = np.random.default_rng(0).normal(size=(40, 8)).round(4)
IDS = [f"p{index}" for index in range(40)]
SHUFFLED = np.random.default_rng(1).permutation(40)


def build_frame(**first_columns):
    return pd.concat([pd.DataFrame(first_columns), pd.DataFrame(X).add_prefix("f")], axis=1)


def assert_view(view, ids=IDS, vectors=X):
    assert (None if view.ids is None else view.ids.to_list()) == ids
    np.testing.assert_allclose(np.asarray(view), vectors, atol=1e-6)


def read_in_form(frame, form, directory, **options):
    if form == "frame":
        return read_view(frame, **options)
    path = directory / f"a.{form}"
    frame.to_parquet(path) if form == "parquet" else frame.to_csv(path, index=False)
    return read_view(path, **options)


FORMS = pytest.mark.parametrize("form", ["frame", "csv", "parquet"])
CELL_FORMATS = {
    "nested": lambda row: str([row.tolist()]),
    "numpy": lambda row: np.array2string(row, max_line_width=30),
    "numpy repr": lambda row: repr(row[None].astype("f4")),
    "numpy scalars": lambda row: str(list(row)),
    "torch": lambda row: f"tensor([{row.tolist()}], device='cuda:0', grad_fn=<DivBackward0>)",
    "pgvector": lambda row: str(row.tolist()).replace(" ", ""),
    "postgres": lambda row: "{" + ",".join(map(str, row)) + "}",
    "tuple": lambda row: str(tuple(row.tolist())),
    "r": lambda row: f"c{tuple(row.tolist())}",
    "spaces": lambda row: " ".join(map(str, row)),
    "commas": lambda row: ",".join(map(str, row)),
    "base64": lambda row: base64.b64encode(row.astype("<f4")).decode(),
    "base64 of float64": lambda row: base64.b64encode(row).decode(),
}


@FORMS
@pytest.mark.parametrize("cell_format", CELL_FORMATS)
def test_a_vector_in_a_cell_is_read(tmp_path, form, cell_format):
    frame = pd.DataFrame({"id": IDS, "tokens": 5, "emb": list(map(CELL_FORMATS[cell_format], X))})
    assert_view(read_in_form(frame, form, tmp_path))


@pytest.mark.parametrize(
    ("format_cell", "message"),
    [
        (lambda row: np.array2string(row, threshold=4), "shortened"),
        (lambda row: str([row.tolist()] * 2), "several vectors"),
        (lambda row: str(row.tolist())[:-9], "not a complete list"),
        (lambda row: base64.b64encode(row.astype("<f2")).decode(), "'embedding' holds neither"),
    ],
)
def test_an_unreadable_vector_is_refused(tmp_path, format_cell, message):
    frame = pd.DataFrame({"id": IDS, "seconds": 0.5, "embedding": list(map(format_cell, X))})
    with pytest.raises(ComodalError, match=message):
        read_in_form(frame, "csv", tmp_path)


@FORMS
def test_hashes_dates_and_addresses_are_not_vectors(tmp_path, form):
    hashes = [np.random.default_rng(seed).bytes(32).hex() for seed in range(40)]
    frame = build_frame(id=IDS).assign(sha=hashes, day="2020-01-02 10:00:00.5", site="(40.7, -74.0)")
    assert_view(read_in_form(frame, form, tmp_path))


@pytest.mark.parametrize("suffix", ["parquet", "feather", "arrow", "table"])
@pytest.mark.parametrize("kind", ["tensor", "nested", "bytes"])
def test_arrow_types_are_read(tmp_path, suffix, kind):
    ids = [uuid.UUID(int=index << 70) for index in range(40)]
    vectors = {
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(X.reshape(40, 1, 8)),
        "nested": X[:, None].tolist(),
        "bytes": [row.astype("<f4").tobytes() for row in X],
    }[kind]
    made = pa.array(range(40), pa.timestamp("us", "+05:30"))
    source = table = pa.table(
        {"id": pa.array([key.bytes for key in ids], pa.uuid()), "v": vectors, "made": made}
    )
    if suffix == "arrow":
        with pa.ipc.new_stream(source := tmp_path / "a.arrow", table.schema) as writer:
            writer.write_table(table, max_chunksize=7)
    elif suffix != "table":
        write = pq.write_table if suffix == "parquet" else feather.write_feather
        write(table, source := tmp_path / f"a.{suffix}")
    assert_view(read_view(source), list(map(str, ids)))


@pytest.mark.parametrize("delimiter", [" ", ",", "\t", ";", ", "])
@pytest.mark.parametrize("header", ["made by a script\non Monday", "names", "bare names"])
def test_savetxt_headers_are_read(tmp_path, delimiter, header):
    comments, footer = ("", "") if header == "bare names" else ("# ", "the end")
    values, ids = X, None
    if "names" in header:
        header = delimiter.join(["id", *"abcdefgh"])
        values, ids = np.c_[100 + SHUFFLED, X], [str(100 + index) for index in SHUFFLED]
    np.savetxt(tmp_path / "a.txt", values, "%g", delimiter, header=header, footer=footer, comments=comments)
    assert_view(read_view(tmp_path / "a.txt"), ids)


@pytest.mark.parametrize("delimiter", [" ", "\t"])
def test_row_names_from_r_are_ids(tmp_path, delimiter):
    lines = [[f'"PC {index}"' for index in range(8)]]
    lines += [[f'"{name}"', *map(str, row)] for name, row in zip(IDS, X, strict=True)]
    (tmp_path / "a.txt").write_text("".join(delimiter.join(line) + "\n" for line in lines))
    assert_view(read_view(tmp_path / "a.txt"))


@pytest.mark.parametrize("header", ["", "40 8\n"])
@pytest.mark.parametrize("first_word", ["#", "new york", "route 66", '"', "{", ","])
def test_word_vectors_may_have_odd_tokens(tmp_path, header, first_word):
    words = [first_word, "web 2.0", " ", "\xa0", "nan", "null", "1999", ". . .", *IDS[8:]]
    lines = [f"{word} {' '.join(map(str, row))}\n" for word, row in zip(words, X, strict=True)]
    (tmp_path / "a.txt").write_text(header + "".join(lines))
    assert_view(read_view(tmp_path / "a.txt"), words)


def test_extra_axes_and_matrix_market_are_read(tmp_path):
    np.save(tmp_path / "a.npy", X[:, None])
    np.savez(tmp_path / "a.npz", vectors=X[:, :, None, None])
    scipy_io.mmwrite(tmp_path / "dense.mtx", X)
    scipy_io.mmwrite(tmp_path / "genes.mtx", sparse.coo_array(X.T))
    for source in (X[:, None], tmp_path / "a.npy", tmp_path / "a.npz", tmp_path / "dense.mtx"):
        assert_view(read_view(source), None)
    assert_view(read_view(tmp_path / "genes.mtx", layout="transposed", ids=IDS))


@FORMS
@pytest.mark.parametrize("names", [("sample", "feature"), ("user_id", "question")])
def test_a_long_table_needs_the_layout_option(tmp_path, form, names):
    item, feature = names
    frame = build_frame(**{item: IDS}).melt(item, var_name=feature).assign(view="a")
    with pytest.raises(ComodalError, match="--layout long"):
        read_in_form(frame, form, tmp_path)
    assert_view(read_in_form(frame, form, tmp_path, layout="long"))
    with pytest.raises(ComodalError, match="no value of 'f7' for 'p39'"):
        read_in_form(frame[:-1], form, tmp_path, layout="long")


def test_a_table_keyed_by_two_ids_needs_the_layout_option():
    users, movies = np.divmod(np.arange(60), 6)
    frame = pl.DataFrame({"userId": users, "movieId": movies, "rating": users / 2, "timestamp": range(60)})
    with pytest.raises(ComodalError, match="--layout long"):
        read_view(frame)
    assert read_view(frame, layout="long", id_column="userId").shape == (10, 6)


@FORMS
@pytest.mark.parametrize(("column", "prefix"), [("index", "PC"), ("name", "dim_"), ("feature", "x")])
def test_items_in_columns_need_the_layout_option(tmp_path, form, column, prefix):
    frame = pd.DataFrame(X.T, [f"{prefix}{index}" for index in range(8)], IDS).reset_index(names=column)
    with pytest.raises(ComodalError, match="--layout transposed"):
        read_in_form(frame, form, tmp_path)
    assert_view(read_in_form(frame, form, tmp_path, layout="transposed"))


@FORMS
def test_an_odd_cell_in_a_numeric_column_is_an_error(tmp_path, form):
    frame = build_frame(id=IDS).astype({"f3": str})
    assert_view(read_in_form(frame, form, tmp_path))
    frame.loc[5, "f3"] = "<0.01"
    with pytest.raises(ComodalError, match=r"'f3'.*<0\.01"):
        np.asarray(read_in_form(frame, form, tmp_path))


@FORMS
def test_a_rank_and_a_source_file_are_not_ids(tmp_path, form):
    left = read_in_form(build_frame(rank=SHUFFLED + 1, file="jan.csv"), form, tmp_path)
    right = read_view(build_frame(rank=SHUFFLED[::-1] + 1, run_id="first"))
    check_positional_pairing({"a": left, "b": right})
    assert_view(left, None)
    assert_view(right, None)


@FORMS
@pytest.mark.parametrize("names", [np.array(IDS), np.arange(1001, 1041)])
def test_unused_names_in_another_order_are_refused(tmp_path, form, names):
    left = read_in_form(build_frame(who=names), form, tmp_path)
    check_positional_pairing({"a": left, "b": read_view(build_frame(who=names))})
    with pytest.raises(ComodalError, match="--id-column 'who'"):
        check_positional_pairing({"a": left, "b": read_view(build_frame(who=names[SHUFFLED]))})
    with pytest.raises(ComodalError, match="--id-column 'who'"):
        check_unused_ids(left, pl.Series(names[SHUFFLED].astype(str)))


def test_options_may_differ_by_view():
    frames = {"a": build_frame(who=IDS), "b": build_frame(sample=IDS)}
    for view in to_views(frames, id_column={"a": "who", "b": "sample"}).values():
        assert_view(view)


def test_an_index_that_restarts_is_no_id(tmp_path):
    frame = build_frame().set_axis([*range(25), *range(15)])
    frame.to_csv(tmp_path / "a.csv")
    assert_view(read_view(frame), None)
    assert_view(read_view(tmp_path / "a.csv"), None)
    for ambiguous in (frame.iloc[SHUFFLED], frame.reset_index(names="id")):
        with pytest.raises(ComodalError, match=r"restart.*--id-column"):
            read_view(ambiguous)
    assert read_view(frame.set_axis(np.arange(40) // 5)).ids.n_unique() == 8


def test_a_missing_value_marker_or_a_constant_is_no_id():
    with pytest.raises(ComodalError, match="row 39 has no id"):
        read_view(build_frame(id=[*IDS[:39], "NA"]))
    with pytest.raises(ComodalError, match=r"'id'.*one item"):
        read_view(build_frame(id=["x"] * 40))
    assert "null" in read_view(pd.DataFrame({"word": ["a", "null", "the"], "x": [0.5, 1, 2]}))


def test_shards_continue_an_id_but_never_reuse_one(tmp_path):
    ids = [str(index // 5) for index in range(40)]
    frame = build_frame(id=ids)
    frame[:22].to_parquet(tmp_path / "a-0.parquet", index=False)
    for second_shard in (frame[22:], frame[10:]):
        second_shard.to_parquet(tmp_path / "a-1.parquet", index=False)
        if len(second_shard) == 30:
            frame[:20].to_parquet(tmp_path / "a-0.parquet", index=False)
        assert_view(read_view(tmp_path / "a-*.parquet"), ids)
    frame[20:].assign(id=ids[:20]).to_parquet(tmp_path / "a-1.parquet", index=False)
    with pytest.raises(ComodalError, match=r"a-1\.parquet reuses the id '0'"):
        read_view(tmp_path / "a-*.parquet")


def test_joined_files_never_reuse_an_id(tmp_path):
    text = io.StringIO()
    for rows in (slice(0, 20), slice(20, 40)):
        build_frame()[rows].assign(id=IDS[:20]).to_csv(text, index=False)
    (tmp_path / "a.csv").write_text(text.getvalue())
    with pytest.raises(ComodalError, match="reuses the id 'p0'"):
        read_view(tmp_path / "a.csv")


def test_ids_may_be_sharded(tmp_path):
    for index, rows in {2: slice(0, 15), 10: slice(15, 40)}.items():
        np.save(tmp_path / f"v{index}.npy", X[rows])
        pl.DataFrame({"caption": "x", "url": IDS[rows]}).write_parquet(tmp_path / f"m{index}.parquet")
    with pytest.raises(ComodalError, match="--id-column"):
        read_view(tmp_path / "v*.npy", ids=tmp_path / "m*.parquet")
    view = read_view(tmp_path / "v*.npy", ids=tmp_path / "m*.parquet", id_column="url")
    assert_view(view)
    assert [path.name for path in view.paths] == ["v2.npy", "v10.npy", "m2.parquet", "m10.parquet"]
    (tmp_path / "m2.parquet").rename(tmp_path / "m11.parquet")
    with pytest.raises(ComodalError, match=r"25 ids, but .*v2\.npy has 15"):
        read_view(tmp_path / "v*.npy", ids=tmp_path / "m*.parquet", id_column="url")


def test_a_label_table_takes_no_ids_from_distinct_integers():
    labels = ["cat", "dog"] * 20
    assert to_labels(pl.DataFrame({"rank": SHUFFLED, "label": labels})).columns == ["label"]
    with pytest.raises(ComodalError, match="--id-column 'subject'"):
        to_labels(pl.DataFrame({"subject": SHUFFLED, "label": labels}))


@pytest.mark.parametrize("ids", [None, ["007", "NA", "=1+1", 'a,"b"', "1e3", "é", *IDS[6:]]])
def test_csv_output_is_read_back(tmp_path, ids):
    role = {"space": "abc", "view": "a, b", "role": None}
    View(X, ids, role=role).save(tmp_path / "a.csv")
    view = read_view(tmp_path / "a.csv", id_column="other", layout="long")
    assert_view(view, ids)
    assert view.role == role
    np.testing.assert_allclose(pd.read_csv(tmp_path / "a.csv").iloc[:, -8:], X, atol=1e-6)
    assert "\n=" not in (tmp_path / "a.csv").read_text()


def test_a_description_lists_the_columns(tmp_path):
    build_frame(id=IDS, note="x").to_csv(tmp_path / "a.csv", index=False)
    description = describe_view(tmp_path / "a.csv")
    expected = {"format": "CSV", "id_column": "id", "unused_columns": ["note"], "rows": 40, "width": 8}
    assert expected.items() <= description.items()
