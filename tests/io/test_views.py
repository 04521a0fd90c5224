import gzip
import json
import pickle
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file
from scipy import sparse

from comodal.data.view import View
from comodal.data.view_writer import write_view
from comodal.errors import ComodalError
from comodal.io.tables import parquet
from comodal.io.views import disk_arrays, formats
from comodal.io.views.reader import read_view

X = np.random.default_rng(0).integers(-999, 999, size=(40, 5)) / 64
IDS = [f"{index:03}" for index in range(100, 0, -1)][:40]


def build_wide_frame():
    return pd.DataFrame(X).add_prefix("f").assign(ID=IDS)


def build_list_frame():
    return pd.DataFrame({"id": IDS, "embedding": X.tolist()})


def build_glove_text():
    return "".join(f"{word} {' '.join(map(str, row))} \n" for word, row in zip(IDS, X, strict=True))


WRITERS = {
    "default.npy": lambda path: np.save(path, X.astype(np.float32)),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(X)),
    "big-endian.npy": lambda path: np.save(path, X.astype(">f4")),
    "default.npz": lambda path: np.savez(path, ids=IDS, vectors=X),
    "compressed.npz": lambda path: np.savez_compressed(path, ids=np.array(IDS, "S"), vectors=X),
    "fortran.npz": lambda path: np.savez_compressed(path, np.asfortranarray(X), ids=np.array(IDS, object)),
    "one.safetensors": lambda path: save_file({"e": X, "bias": X[0]}, path, {"ids": json.dumps(IDS)}),
    "wide.parquet": lambda path: build_wide_frame().to_parquet(path),
    "list.parquet": lambda path: build_list_frame().to_parquet(path, row_group_size=7),
    "index.parquet": lambda path: (
        build_wide_frame().rename(columns={"ID": "sku"}).set_index("sku").to_parquet(path)
    ),
    "array.parquet": lambda path: pl.DataFrame({"id": IDS, "v": X.astype(np.float16)}).write_parquet(path),
    "wide.csv": lambda path: build_wide_frame().to_csv(path),
    "german.csv": lambda path: build_wide_frame().to_csv(
        path, sep=";", decimal=",", index=False, encoding="utf-16"
    ),
    "list.csv.gz": lambda path: build_list_frame().to_csv(path, index=False),
    "headerless.tsv": lambda path: pd.DataFrame(X, IDS).to_csv(path, sep="\t", header=False),
    "list.jsonl": lambda path: build_list_frame().to_json(path, orient="records", lines=True),
    "wide.jsonl": lambda path: build_wide_frame().to_json(path, orient="records", lines=True),
    "wide.xlsx": lambda path: build_wide_frame().to_excel(path, index=False),
    "glove.txt": lambda path: path.write_text(build_glove_text()),
    "word2vec.vec.gz": lambda path: path.write_bytes(gzip.compress(f"40 5\n{build_glove_text()}".encode())),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("views")
    for name, write in WRITERS.items():
        write(directory / name)
    return directory


@pytest.fixture
def small_memory_limit(monkeypatch):
    """Make every file count as large."""
    monkeypatch.setattr(disk_arrays, "IN_MEMORY_BYTES", 100)
    monkeypatch.setattr(parquet, "_MAX_BATCH_ROWS", 16)
    monkeypatch.setattr(disk_arrays, "BLOCK_BYTES", 128)
    monkeypatch.setattr(disk_arrays, "_MAX_GAP_BYTES", 40)


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_view(files, name):
    view = read_view(files / name)
    assert isinstance(view.vectors, np.ndarray)
    np.testing.assert_array_equal(view.vectors, X)
    assert view.ids is None if name.endswith(".npy") else view.ids.to_list() == IDS
    assert [source.name for source in view.hash_sources()] == [name]


@pytest.mark.parametrize("name", WRITERS)
def test_a_large_view_stays_on_disk_and_pickles_as_a_path(files, name, small_memory_limit):
    vectors = read_view(files / name).vectors
    assert not isinstance(vectors, np.ndarray)
    assert X[3].tobytes() not in pickle.dumps(vectors)
    keys = [slice(3, 29), slice(35, 99), slice(5, 5), slice(None, None, -3), np.array([], int), X[:, 0] > 0]
    keys += [np.random.default_rng(size).integers(-40, 40, size) for size in (1, 5, 90)]
    for rows in (vectors, pickle.loads(pickle.dumps(vectors))):
        with ThreadPoolExecutor(2) as pool:
            for key, block in zip(keys, pool.map(rows.__getitem__, keys), strict=True):
                np.testing.assert_array_equal(block, X[key])


@pytest.mark.parametrize("name", WRITERS)
@given(data=st.data())
def test_a_damaged_file_is_read_or_refused(files, name, data):
    content = bytearray((files / name).read_bytes())
    boundary_offsets = st.integers(-200, 200).map(lambda offset: offset % len(content))
    offset = data.draw(st.integers(0, len(content) - 1) | boundary_offsets)
    content[offset : offset + data.draw(st.sampled_from([1, 4, len(content)]))] = data.draw(
        st.binary(max_size=4)
    )
    path = files / f"damaged-{name}"
    path.write_bytes(content)
    with suppress(ComodalError):
        view = read_view(path)
        assert view.vectors.size <= 2 * X.size


@pytest.mark.parametrize("word", [b"embedding", b"element"])
def test_a_parquet_name_that_is_not_utf8_is_refused(files, tmp_path, word):
    (tmp_path / "a.parquet").write_bytes(
        (files / "list.parquet").read_bytes().replace(word, b"\xff" + word[1:])
    )
    with pytest.raises(ComodalError, match=r"not a \w+ Parquet"):
        read_view(tmp_path / "a.parquet")


def test_a_header_cannot_allocate_more_memory_than_the_file_holds(files, tmp_path):
    path = tmp_path / "oversized.npy"
    path.write_bytes(
        (files / "default.npy").read_bytes().replace(b"(40, 5), }" + b" " * 8, b"(4000000000, 5), }")
    )
    tracemalloc.start()
    with pytest.raises(ComodalError, match="truncated"):
        read_view(path)
    assert tracemalloc.get_traced_memory()[1] < 1 << 20
    tracemalloc.stop()


class TouchOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_no_pickle_is_executed(tmp_path):
    payload = np.array([TouchOnUnpickle(tmp_path / "executed")], object)
    np.save(tmp_path / "a.npy", payload)
    np.savez(tmp_path / "b.npz", ids=payload, vectors=X[:1])
    (tmp_path / "c.pkl").write_bytes(pickle.dumps(payload))
    for name in ("a.npy", "b.npz", "c.pkl"):
        with pytest.raises(ComodalError, match="pickle"):
            read_view(tmp_path / name)
    assert not (tmp_path / "executed").exists()


def test_object_ids_may_repeat_and_mix_types(tmp_path):
    ids = ["é", "b", 7, 2**40, "é", "b"] * 400
    np.savez(tmp_path / "a.npz", ids=np.array(ids, object), vectors=np.ones((2400, 1)))
    assert read_view(tmp_path / "a.npz").ids.to_list() == list(map(str, ids))


def test_bfloat16_and_sparse_files_are_read(tmp_path):
    import ml_dtypes

    bfloat16_values = X.astype(ml_dtypes.bfloat16)
    save_file({"vectors": bfloat16_values, "ids": np.arange(40) + 5}, tmp_path / "a.safetensors")
    view = read_view(tmp_path / "a.safetensors")
    np.testing.assert_array_equal(view.vectors, bfloat16_values.astype(np.float32))
    assert view.ids[0] == "5"
    sparse.save_npz(tmp_path / "b.npz", sparse.coo_array(X))
    np.testing.assert_array_equal(read_view(tmp_path / "b.npz").vectors.toarray(), X)


@pytest.mark.parametrize("on_disk", [False, True])
def test_shards_are_read_in_natural_order(tmp_path, on_disk, request):
    if on_disk:
        request.getfixturevalue("small_memory_limit")
    for index, rows in {1: slice(0, 9), 2: slice(9, 30), 10: slice(30, 40)}.items():
        np.save(tmp_path / f"part-{index}.npy", X[rows])
        pd.DataFrame(X).add_prefix("f")[rows].to_parquet(tmp_path / f"part-{index}.parquet")
    for pattern in ("*.npy", "*.parquet"):
        view = read_view(tmp_path / pattern)
        for rows in (slice(None), slice(10, 31), np.array([39, 0, 9, 8])):
            np.testing.assert_array_equal(view.vectors[rows], X[rows])
        assert view.get_ids().to_list() == list(map(str, range(40)))
        assert f"part-10{pattern[1:]}, row 2" in view.describe_row(32)


def test_incompatible_shards_are_refused(tmp_path):
    write_view(tmp_path / "a1.npz", [X], encoder={"fingerprint": "1"})
    for options, block, message in [
        ({"encoder": {"fingerprint": "2"}}, X, "encoder"),
        ({"encoder": {"fingerprint": "1"}, "ids": pl.Series(["a"] * 40)}, X, "no ids in"),
        ({}, X[:, :2], "has 2 columns"),
    ]:
        write_view(tmp_path / "a2.npz", [block], **options)
        with pytest.raises(ComodalError, match=message):
            read_view(tmp_path / "a*.npz")


def test_ids_are_read_from_a_separate_table_or_sequence(files, tmp_path):
    pd.DataFrame({"text": "a, b", "Id": IDS}).to_csv(tmp_path / "items.csv", index=False)
    (tmp_path / "ids.txt").write_text("\n".join(IDS))
    (tmp_path / "bare.csv").write_text("\n".join(IDS))
    np.save(tmp_path / "ids.npy", IDS)
    for ids in (*tmp_path.iterdir(), IDS, pd.DataFrame({"text": "a", "id": IDS}), pl.Series(IDS)):
        assert read_view(files / "default.npy", ids=ids).ids.to_list() == IDS
        assert read_view(X, ids=ids).ids.to_list() == IDS
    (tmp_path / "ids.txt").write_text("a\nb\n")
    with pytest.raises(ComodalError, match=r"ids\.txt has 2 ids, but .* 40 rows"):
        read_view(files / "default.npy", ids=tmp_path / "ids.txt")


def test_leading_missing_rows_are_nan(tmp_path):
    table = pl.DataFrame({"id": range(1501), "vector": [None] * 1500 + [[1.0, 2.0]]})
    table.write_parquet(tmp_path / "a.parquet")
    table.write_ndjson(tmp_path / "a.jsonl")
    for path in tmp_path.iterdir():
        view = read_view(path)
        assert view.read_rows(slice(None))[1].nonzero()[0].tolist() == [1500]


def test_words_may_hold_spaces_and_savetxt_output_has_none(tmp_path):
    (tmp_path / "a.txt").write_text(', 1 2\n. . . 3 4\n"a\xa0b 5 6\n7 7 8\n', "utf-8")
    assert read_view(tmp_path / "a.txt").ids.to_list() == [",", ". . .", '"a\xa0b', "7"]
    np.savetxt(tmp_path / "b.txt", X)
    view = read_view(tmp_path / "b.txt")
    assert view.ids is None
    np.testing.assert_array_equal(view.vectors, X)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "a 1 2\n\nb 1\n", "line 3 has 1 values"),
        ("a.txt", "a 1 2\nb 1 2 3\n", "line 2 has 3 values"),
        ("a.txt", "a 1 2\nb 1 x\n", "line 2: 'x' is not a number"),
        ("a.txt", "3 2\na 1 2\n", "first line says 3"),
        ("a.csv", "id,x\na,1\nb,2\nc,oops\n", "line 4, column 'x'"),
        ("a.jsonl", '{"v": [1, 2]}\n{"v": [1]}\n', "line 2 has 1 values"),
        ("a.csv", "id,x\n", "no vectors"),
        ("a.csv", "", "empty"),
    ],
)
def test_errors_name_the_file_and_row(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ComodalError, match=f"{name}.*{message}"):
        read_view(tmp_path / name)


@pytest.mark.parametrize("suffix", [".npz", ".parquet"])
@pytest.mark.parametrize("ids", [None, IDS])
def test_written_views_keep_ids_encoder_and_role(tmp_path, suffix, ids):
    path, metadata = tmp_path / f"a{suffix}", {"encoder": {"model": "é"}, "role": {"role": "gallery"}}
    write_view(path, iter([X[:7], X[7:7], X[7:]]), ids=ids and pl.Series(ids), **metadata)
    view = read_view(path)
    assert (view.encoder, view.role) == tuple(metadata.values())
    assert view.ids is None if ids is None else view.ids.to_list() == ids
    independently_read = (
        np.load(path)["vectors"] if suffix == ".npz" else np.stack(pd.read_parquet(path)["vector"])
    )
    for vectors in (view.vectors, independently_read):
        assert vectors.dtype == np.float32
        np.testing.assert_array_equal(vectors, X)


def test_npy_output_warns_that_it_drops_the_ids(tmp_path, caplog):
    write_view(tmp_path / "a.npy", [X[:7], X[7:]], ids=pl.Series(IDS))
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), X)
    assert "cannot hold the ids" in caplog.text


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.parquet", "a.csv"])
def test_a_failed_write_leaves_the_old_file(tmp_path, name):
    (tmp_path / name).write_text("old")
    with pytest.raises(ComodalError, match="cannot write"):
        write_view(tmp_path / name, [X[:7]], ids=pl.Series(IDS))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_new_format_needs_only_a_module_and_a_registry_entry(tmp_path, monkeypatch):
    toy_format = SimpleNamespace(
        matches_file=lambda path, head: head.startswith(b"TOY"),
        read_file=lambda path, request: View(
            np.frombuffer(path.read_bytes()[3:]).reshape(-1, 5), name=path.name
        ),
    )
    monkeypatch.setitem(sys.modules, "toy_format", toy_format)
    monkeypatch.setattr(formats, "VIEW_FORMATS", ("toy_format", *formats.VIEW_FORMATS))
    (tmp_path / "1.toy").write_bytes(b"TOY" + X[:7].tobytes())
    (tmp_path / "2.toy").write_bytes(b"TOY" + X[7:].tobytes())
    np.testing.assert_array_equal(read_view(tmp_path / "*.toy").vectors, X)


def test_a_parquet_path_may_contain_glob_characters(tmp_path):
    path = tmp_path / "a[1]*.parquet"
    write_view(path, [X[:7], X[7:]], encoder={"model": "m"})
    view = read_view(path)
    assert view.encoder == {"model": "m"}
    np.testing.assert_array_equal(view.vectors, X)
