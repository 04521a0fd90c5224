"""Neither the views' names, nor their order, nor the order of their columns changes a space's scores."""

import numpy as np
import pytest
from planted import make_views
from scipy.sparse import csr_array
from sklearn.datasets import load_digits

import comodal

FAST_ALIGNXPERT = {"steps": 10, "stress_weight": 1.0, "regularization": 0.0, "batch_size": 64}


def assert_invariant(train, test, **settings):
    new_names = dict(zip(train, "zyx", strict=False))
    rng = np.random.default_rng(1)
    orders = {view: rng.permutation(rows.shape[1]) for view, rows in train.items()}

    def shuffle_views(views):
        return {new_names[view]: views[view][:, orders[view]] for view in reversed(views)}

    space = comodal.fit(train, **settings)
    if "into" in settings:
        settings["into"] = new_names[settings["into"]]
    shuffled_space, shuffled_test = comodal.fit(shuffle_views(train), **settings), shuffle_views(test)
    assert shuffled_space.views == [*shuffled_test]
    expected = space.search({"a": test["a"]}, {"b": test["b"]}, k=5)["score"]
    scores = shuffled_space.search({"z": shuffled_test["z"]}, {"y": shuffled_test["y"]}, k=5)["score"]
    np.testing.assert_allclose(scores, expected, atol=1e-3)
    recalls = [model.record["held_out"]["mean_recall"] for model in (space, shuffled_space)]
    assert recalls[0] == pytest.approx(recalls[1], abs=0.05)


@pytest.mark.parametrize("widths", [(20, 20), (20, 14, 14)])
@pytest.mark.parametrize(
    "settings",
    [
        {"method": "linear"},
        {"method": "kernel", "landmarks": 48},
        {"method": "ridge", "into": "a"},
        {"method": "alignxpert", "alignxpert": FAST_ALIGNXPERT},
    ],
    ids=lambda settings: settings["method"],
)
def test_every_method_is_invariant(settings, widths):
    assert_invariant(*make_views(200, widths, noise=2), **settings)


def test_a_map_into_one_view_depends_only_on_which_view_is_new():
    train, test = make_views(200, (20, 14), noise=2)
    order = np.random.default_rng(1).permutation(14)
    expected = comodal.fit(train, into="a").transform("b", test["b"])
    space = comodal.fit({"new": train["b"][:, order], "old": train["a"]}, into="old")
    np.testing.assert_allclose(space.transform("new", test["b"][:, order]), expected, atol=1e-3)


def test_the_approximate_solver_is_invariant():
    views = make_views(900, (340, 340), latent_dim=60, noise=20)
    assert_invariant(*views, method="linear", validation=0.2)


def test_small_integers_with_near_duplicates_are_invariant():
    train, test = (
        dict(zip("ab", np.hsplit(rows, 2), strict=True)) for rows in np.split(load_digits().data[:500], [400])
    )
    assert_invariant(train, test, method="linear")


@pytest.mark.parametrize("to_matrix", [np.asarray, csr_array])
@pytest.mark.parametrize("binary_views", ["b", "ab"])
def test_binary_views_are_invariant(binary_views, to_matrix):
    train, test = make_views(200, (20, 30))
    for views in (train, test):
        views |= {view: to_matrix(views[view] > 0) for view in binary_views}
    assert_invariant(train, test, method="linear")
