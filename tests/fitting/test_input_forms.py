"""Views, pairs, groups and labels in every input form give the same result as arrays."""

import gzip
import io
import shutil
import sys
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
import tqdm
from planted import compute_cosines, make_views
from polars.testing import assert_frame_equal

import comodal
from comodal import ComodalError, View
from comodal.data.class_labels import align_labels
from comodal.data.pairs import pair_views
from comodal.io.inputs import to_labels

TRAIN, TEST = make_views(120, noise=1, test_count=40)
A, B = TRAIN.values()
NAMES = [f"{index}.jpg" for index in range(120)]
PATHS = [f"images/{name}" for name in NAMES]
PERMUTATION = np.random.default_rng(0).permutation(120)
CLASSES = (A[:, 0] > 0).astype(int)

fit_linear = partial(comodal.fit, method="linear")


@pytest.fixture(scope="module")
def array_space():
    return fit_linear(TRAIN)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_same_space(space, other):
    assert space.record["items"] == other.record["items"]
    np.testing.assert_allclose(compute_cosines(space, TEST), compute_cosines(other, TEST), atol=1e-4)


@pytest.mark.parametrize(
    "b", [pd.Series(list(B)), pl.Series(B.tolist()), pd.Series(list(B)).to_numpy(), dict(enumerate(B))]
)
def test_a_column_or_dict_of_vectors_is_a_view(array_space, b):
    assert_same_space(fit_linear({"a": A, "b": b}), array_space)
    np.testing.assert_allclose(array_space.transform("b", b), array_space.transform("b", B), atol=1e-5)


def test_a_tables_classes_are_not_among_its_features(array_space):
    table = pd.DataFrame(A, columns=list("abcdefghijklmnopqrst")).assign(Target=CLASSES)
    assert_same_space(fit_linear({"a": table, "b": B}), array_space)


def test_a_shuffled_frame_beside_an_array_is_ambiguous():
    frame = pd.DataFrame(A).iloc[PERMUTATION]
    with pytest.raises(ComodalError, match="shuffled index"):
        fit_linear({"a": frame, "b": B[PERMUTATION]})
    assert fit_linear({"a": frame, "b": pd.DataFrame(B).head(100)}).record["items"] == 100


@pytest.mark.parametrize("id_format", ["{}.jpg", "{}", "C:\\data\\images\\{}.JPG"])
def test_ids_that_name_one_file_pair(array_space, id_format):
    ids = [id_format.format(index) for index in PERMUTATION]
    assert_same_space(fit_linear({"a": View(A, PATHS), "b": View(B[PERMUTATION], ids)}), array_space)


def test_only_unambiguous_file_names_pair():
    def find_links(left_ids, right_ids):
        views = {"a": View(A[: len(left_ids)], left_ids), "b": View(B[: len(right_ids)], right_ids)}
        return list(zip(*pair_views(views).find_links("a", "b"), strict=True))

    assert find_links(["x/1.jpg", "y/1.jpg", "x/2.jpg", "x/3.jpg"], ["1.jpg", "2.jpg", "3.png"]) == [(2, 1)]
    left_ids, right_ids = ["dog", "cat", "amazon.com", "caf\xe9"], ["dog", "cat", "amazon", "cafe\u0301"]
    assert find_links(left_ids, right_ids) == [(0, 0), (1, 1), (3, 3)]


def test_pairs_as_a_dict_or_with_a_binary_label_column(array_space):
    views = {"a": View(A, PATHS), "b": View(B, [f"c{index}" for index in range(120)])}
    captions = views["b"].ids.to_list()
    assert_same_space(fit_linear(views, pairs=dict(zip(NAMES, captions, strict=True))), array_space)
    labelled_pairs = {"left": NAMES * 2, "right": captions + captions[::-1], "label": [1] * 120 + [0] * 120}
    pd.DataFrame(labelled_pairs).to_csv("judged.csv")
    assert_same_space(fit_linear(views, pairs="judged.csv"), array_space)
    for invalid_pairs in ([], [1, 2], 3, [(NAMES[0], "c0", 0)]):
        with pytest.raises(ComodalError):
            fit_linear(views, pairs=invalid_pairs)


def test_evaluate_reads_tables_of_pairs_without_a_header(cli, array_space, tmp_path):
    array_space.save("space")
    np.save("a.npy", A), np.save("b.npy", B[PERMUTATION])
    (tmp_path / "pairs.txt").write_text("".join(f"{a} {b}\n" for b, a in enumerate(PERMUTATION)))
    evaluate = ["evaluate", "space", "a=a.npy", "b=b.npy", "-k", 1, "-o", "out.parquet"]
    cli(*evaluate, "--relevance", "pairs.txt", "--allow-training-items")
    expected = array_space.evaluate(TRAIN, allow_training_items=True)["R@1"][0]
    assert pl.read_parquet("out.parquet").select("queries", "precision").row(0) == (120, expected)


@pytest.mark.parametrize("column", ["photo_id", "filename", "sku", ""])
def test_groups_and_labels_join_on_an_id_column_of_any_name(array_space, column):
    views, groups = {"a": View(A, PATHS), "b": View(B, PATHS)}, np.arange(120) // 10
    table = pd.DataFrame({column: NAMES, "group": groups, "label": CLASSES}).iloc[PERMUTATION]
    table.to_csv("items.csv", index=False)
    grouped = fit_linear(views, groups="items.csv")
    assert grouped.record["held_out"] == fit_linear(TRAIN, groups=groups).record["held_out"]
    evaluate = partial(array_space.evaluate_relevance, {"a": views["a"]}, allow_training_items=True)
    assert_frame_equal(evaluate(classes=table.reset_index(drop=True)), evaluate(classes=CLASSES))


def test_labels_and_groups_are_refused_if_an_unused_column_would_reorder_them(array_space):
    frame = pd.DataFrame(A).add_prefix("f").assign(sku=NAMES)
    table = pl.DataFrame({"id": NAMES, "label": CLASSES})[PERMUTATION]
    with pytest.raises(ComodalError, match="--id-column 'sku'"):
        fit_linear({"a": frame, "b": B}, groups=table)
    with pytest.raises(ComodalError, match="--id-column 'sku'"):
        array_space.classify({"a": frame}, labels=table)
    with pytest.raises(ComodalError, match="--id-column 'sku'"):
        fit_linear({"a": frame, "b": View(B, NAMES)[PERMUTATION]})


def test_an_id_in_two_groups_is_refused():
    groups = pl.DataFrame({"id": [*NAMES, "7.jpg"], "group": range(121)})
    with pytest.raises(ComodalError, match=r"'7\.jpg' has more than one group"):
        fit_linear({"a": View(A, NAMES), "b": View(B, NAMES)}, groups=groups)


def test_a_whole_series_labels_both_halves_of_a_split_frame(array_space):
    frame = pd.DataFrame(A).iloc[PERMUTATION]
    results, _ = array_space.classify({"a": frame[:90]}, labels=pd.Series(CLASSES), test={"a": frame[90:]})
    assert results["truth"].cast(int).to_list() == CLASSES[PERMUTATION[90:]].tolist()


@pytest.mark.parametrize(("width", "jitter"), [(6, 1e-6), (40, 0.05)])
def test_near_copies_of_noise_do_not_align(width, jitter):
    rng = np.random.default_rng(0)
    a, b = np.tile(rng.standard_normal((2, 40, width)), (1, 3, 1)) + jitter * rng.standard_normal(
        (2, 120, width)
    )
    space = comodal.fit({"a": a, "b": b}, method="kernel", gamma=1)
    assert not space.record["held_out"]["aligned"]
    results, _ = space.classify({"a": a, "b": b}, labels=np.tile(np.arange(40) % 2, 3), test_share=0.2)
    assert set(np.unique_counts(results["id"].cast(int) % 40).counts) == {3}


@pytest.mark.parametrize("suffix", ["npy", "csv"])
def test_a_copy_of_a_shard_counts_once(array_space, suffix):
    for view, rows in TRAIN.items():
        for index, part in ((0, slice(50)), (2, slice(50, None))):
            if suffix == "npy":
                np.save(f"{view}{index}.npy", rows[part])
            else:
                pd.DataFrame(rows.astype(float), NAMES).add_prefix("f")[part].to_csv(f"{view}{index}.csv")
        if suffix == "npy":
            shutil.copy(f"{view}0.npy", f"{view}1.npy")
    if suffix == "csv":
        with gzip.open("a1.csv.gz", "wb") as copy, open("a0.csv", "rb") as original:  # noqa: PTH123
            shutil.copyfileobj(original, copy)
    views = {view: comodal.read_view(f"{view}?.*") for view in TRAIN}
    assert_same_space(fit_linear(views), array_space)
    evaluate = partial(array_space.evaluate, allow_training_items=True)
    assert_frame_equal(evaluate(views), evaluate(TRAIN))


def test_a_repeated_shard_counts_again_beside_new_rows():
    for index, (a, b) in enumerate([(A[:60], B[:60]), (A[:60], B[:60] + 1), (A[60:], B[:60] + 1)]):
        np.save(f"a{index}.npy", a), np.save(f"b{index}.npy", b)
    assert fit_linear({"a": "a?.npy", "b": "b?.npy"}).record["items"] == 180


def test_a_space_does_not_merge_with_itself():
    with pytest.raises(ComodalError, match="are in another too"):
        comodal.merge([fit_linear(TRAIN, updatable=True)] * 2)


def test_a_transformed_npy_file_is_recognised_and_loads_in_numpy(cli):
    space = fit_linear(TRAIN, dim=B.shape[1])
    space.save("space")
    np.save("a.npy", A), np.save("b.npy", B)
    cli("transform", "space", "b=b.npy", "-o", "shared.npy")
    for mode in (None, "r"):
        np.testing.assert_array_equal(np.load("shared.npy", mmap_mode=mode), space.transform("b", B))
    cli("search", "space", "--queries", "a=a.npy", "--gallery", "b=shared.npy", "-o", "results.parquet")
    assert_frame_equal(pl.read_parquet("results.parquet"), space.search({"a": A}, {"b": B}), abs_tol=1e-5)
    assert "already transformed" in cli("transform", "space", "b=shared.npy", "-o", "x.npy", fails=True).err


def test_arrays_appended_to_one_npy_file_are_not_dropped(tmp_path):
    with (tmp_path / "batches.npy").open("wb") as file:
        np.save(file, A), np.save(file, A)
    with pytest.raises(ComodalError, match="several arrays"):
        comodal.read_view("batches.npy")


def test_a_terminal_shows_the_search_for_settings(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    initialize, no_delays = tqdm.tqdm.__init__, {"delay": 0, "mininterval": 0}
    monkeypatch.setattr(tqdm.tqdm, "__init__", lambda *a, **k: initialize(*a, **k | no_delays))
    monkeypatch.setattr(sys, "stderr", Terminal())
    fit_linear(TRAIN)
    assert "Choosing settings: 5 trials" in sys.stderr.getvalue()


@pytest.mark.parametrize("keys", [range(1000, 1240, 2), [f"Ann {index}" for index in range(120)]])
@pytest.mark.parametrize("write", ["to_csv", "to_parquet"])
def test_a_column_that_is_named_as_the_ids_is_no_feature(keys, write):
    table = pd.DataFrame({"patient": keys, "pulse": np.arange(120) % 40, "height": A[:, 0]}).iloc[PERMUTATION]
    getattr(table, write)("table", index=False)
    view = comodal.read_view("table", id_column="patient")
    assert view.columns == ("pulse", "height")
    assert view.ids.to_list() == table["patient"].astype(str).tolist()
    getattr(table.drop(columns="patient"), write)("table", index=False)
    assert comodal.read_view("table").columns == ("pulse", "height")


def test_empty_rows_never_shift_a_pairing_by_position(array_space):
    def write(path, rows, empty, **options):
        table = pd.DataFrame(np.insert(rows.astype(float), empty, np.nan, axis=0))
        table.add_prefix("f").to_csv(path, index=False, **options)

    write("a.csv", A, [5])
    assert_same_space(fit_linear({"a": "a.csv", "b": B}), array_space)
    write("b.csv", B, [90])
    with pytest.raises(ComodalError, match=r"a\.csv, row 5 follows an empty row"):
        fit_linear({"a": "a.csv", "b": "b.csv"})
    write("a.csv", A, [5], na_rep="NaN"), write("b.csv", B, [90], na_rep="NaN")
    assert fit_linear({"a": "a.csv", "b": "b.csv"}).record["items"] == 119


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("y.npy", lambda path, y: np.save(path, y.to_numpy())),
        ("y.txt", lambda path, y: np.savetxt(path, y, "%d")),
        ("y.csv", lambda path, y: y.to_csv(path, index=False)),
        ("y.csv", lambda path, y: y[::-1].to_csv(path)),
        ("y.csv", lambda path, y: y[::-1].to_csv(path, header=False)),
        ("y.csv", lambda path, y: y[::-1].rename_axis("frame").rename("video_id").to_csv(path)),
    ],
)
def test_labels_and_groups_need_no_conventional_header(name, write):
    write(name, pd.Series(CLASSES, NAMES, name="kind"))
    for table in (to_labels(name, kind="group"), to_labels(name)):
        assert align_labels(table, pl.Series(NAMES), 120, View(A)).cast(int).to_list() == CLASSES.tolist()


@pytest.mark.parametrize("table", [{0: NAMES}, {"caption": "a dog", "photo_id": NAMES}])
@pytest.mark.parametrize("index", [False, True])
def test_ids_come_from_a_table_that_pandas_saved(table, index):
    np.save("a.npy", A)
    pd.DataFrame(table).to_csv("ids.csv", index=index)
    assert comodal.read_view("a.npy", ids="ids.csv").ids.to_list() == NAMES


def test_an_update_skips_repeated_items(caplog):
    aligner = comodal.Aligner().partial_fit({"a": A[:50], "b": B[:50]})
    aligner.partial_fit({"a": A[40:], "b": B[40:]})
    assert "skipped 10 of 80 items" in caplog.text


def test_a_space_fitted_on_anothers_output_takes_those_files(cli, array_space):
    array_space.save("first")
    np.save("a.npy", A), np.save("b.npy", B)
    cli("transform", "first", "a=a.npy", "-o", "shared.npy")
    second = fit_linear({"a": "shared.npy", "b": B})
    expected = second.transform("a", array_space.transform("a", A))
    np.testing.assert_array_equal(second.transform("a", comodal.read_view("shared.npy")), expected)
    cli("transform", "first", "b=b.npy", "-o", "other.npy")
    with pytest.raises(ComodalError, match="another space"):
        second.transform("a", comodal.read_view("other.npy"))


def test_a_dict_of_row_indices_joins_by_id_in_any_order():
    table = to_labels({row: CLASSES[row] for row in PERMUTATION.tolist()})
    assert align_labels(table, None, 120, View(A)).cast(int).to_list() == CLASSES.tolist()
