import numpy as np
import pytest
from scipy import sparse
from sklearn.model_selection import train_test_split

from comodal import View, read_view
from comodal.errors import ComodalError
from comodal.io.views import disk_arrays

X = np.arange(18, dtype=np.float32).reshape(6, 3)
IDS = np.array(["a", "b", "a", "c", "d", "e"])
ENCODER = {"model": "m", "fingerprint": "1"}


@pytest.fixture(params=["dense", "sparse", "disk"])
def view(request, tmp_path, monkeypatch):
    if request.param != "disk":
        return View(X if request.param == "dense" else sparse.coo_array(X), IDS, encoder=ENCODER)
    monkeypatch.setattr(disk_arrays, "IN_MEMORY_BYTES", 1)
    View(X, IDS, encoder=ENCODER).save(tmp_path / "source.npz")
    return read_view(tmp_path / "source.npz")


def assert_has_rows(view, rows):
    np.testing.assert_array_equal(np.asarray(view), X[rows])
    assert view.ids.to_list() == IDS[rows].tolist()
    assert view.encoder == ENCODER


@pytest.mark.parametrize(
    "key", [slice(1, 4), slice(None, None, -2), slice(3, 3), [], [5, 0, -1, 0], X[:, 0] > 5, np.array([2])]
)
def test_rows_are_selected_as_in_numpy(view, key):
    assert_has_rows(view[key], key)


def test_an_integer_selects_a_view_of_one_row(view):
    assert_has_rows(view[-1], [5])
    assert (len(view), view.shape) == (6, (6, 3))
    assert [row.ids.item() for row in view] == IDS.tolist()


def test_an_id_selects_all_of_its_rows(view):
    assert_has_rows(view["a"], [0, 2])
    assert_has_rows(view[["e", "a", "e"]], [5, 0, 2, 5])
    assert_has_rows(view[view.ids.tail(2)], [4, 5])
    assert "c" in view
    assert "z" not in view
    with pytest.raises(KeyError, match="no id 'z'"):
        view[["a", "z"]]


@pytest.mark.parametrize("key", [6, [True, False], [0.5], (slice(None), 0)])
def test_an_invalid_key_is_an_index_error(view, key):
    with pytest.raises(IndexError):
        view[key]


def test_scikit_learn_splits_a_view_like_an_array(view):
    train, test, train_rows, test_rows = train_test_split(view, np.arange(6), random_state=0)
    assert_has_rows(train, train_rows)
    assert_has_rows(test, test_rows)


def test_views_concatenate(view):
    assert_has_rows(View.concatenate(view[4:], view, view[0]), [4, 5, *range(6), 0])
    with pytest.raises(ComodalError, match="differ in their encoder"):
        view.concatenate(View(X, IDS))


@pytest.mark.parametrize("suffix", [".npz", ".parquet"])
def test_a_saved_view_reads_back(view, tmp_path, suffix):
    view.save(tmp_path / f"a{suffix}")
    assert_has_rows(read_view(tmp_path / f"a{suffix}"), slice(None))


def test_asarray_does_not_copy_vectors_in_memory():
    assert np.asarray(View(X)) is X
    assert np.asarray(View(X), np.float64).dtype == np.float64
