"""`Aligner` as a scikit-learn estimator, and the inputs that its methods take."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from planted import compute_cosines, make_views, measure_recall
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.utils.estimator_checks import check_fit_score_takes_y, parametrize_with_checks

import comodal
from comodal import Aligner, ComodalError, View
from comodal.io.paired_views import PairedViews

TRAIN, TEST = make_views(150, noise=1, test_count=50)
X, Y = TRAIN.values()
IDS = [f"item{index}" for index in range(150)]
OTHER_WORDING = "the input is rejected, but not in scikit-learn's words"
EXPECTED_FAILURES = {
    "check_fit_score_takes_y": "partial_fit after fit needs updatable=True, which is checked separately",
    "check_dtype_object": "a non-numeric object raises ValueError, not TypeError",
    "check_complex_data": OTHER_WORDING,
    "check_estimators_empty_data_messages": OTHER_WORDING,
    "check_fit2d_1sample": OTHER_WORDING,
    "check_fit2d_predict1d": OTHER_WORDING,
}


def make_aligner():
    return Aligner("linear", dim=6, shrinkage=0.1, power=1)


@parametrize_with_checks(
    [make_aligner()], expected_failed_checks=lambda _: EXPECTED_FAILURES, xfail_strict=True
)
def test_scikit_learns_estimator_checks(estimator, check):
    check(estimator)


def test_an_updatable_aligner_takes_y_in_every_method():
    check_fit_score_takes_y("Aligner", make_aligner().set_params(updatable=True))


def test_named_views_clone_and_pickle():
    aligner = Aligner("linear", dim=6)
    with pytest.raises(NotFittedError):
        aligner.score(TEST)
    assert aligner.fit(views=TRAIN).score(TEST) == pytest.approx(measure_recall(aligner.space_, TEST) / 100)
    assert repr(aligner) == "Aligner(dim=6, method='linear')"
    assert clone(aligner).get_params() == aligner.get_params() and not hasattr(clone(aligner), "space_")
    restored = pickle.loads(pickle.dumps(aligner))
    np.testing.assert_array_equal(restored.transform(TEST)["a"], aligner.transform(TEST)["a"])
    with pytest.raises(ComodalError, match="updatable"):
        aligner.partial_fit(TEST)


def test_x_and_y_equal_the_views_named_x_and_y():
    reference = make_aligner().fit({"x": X, "y": Y})
    expected = reference.transform({"x": X, "y": Y})
    aligner = make_aligner()
    np.testing.assert_array_equal(aligner.fit_transform(X, Y), expected["x"])
    np.testing.assert_array_equal(aligner.transform(X, Y), [expected["x"], expected["y"]])
    assert aligner.score(X, Y) == reference.score({"x": X, "y": Y})
    assert aligner.n_features_in_ == 20
    with pytest.raises(ComodalError, match="give X and y"):
        aligner.fit(X)


def test_cross_val_score_equals_a_loop_even_if_only_y_has_an_index():
    folds = KFold(3, shuffle=True, random_state=0)
    expected = [
        make_aligner().fit(X[train], Y[train]).score(X[test], Y[test]) for train, test in folds.split(X)
    ]
    np.testing.assert_allclose(cross_val_score(make_aligner(), X, pd.DataFrame(Y), cv=folds), expected)
    np.testing.assert_allclose(
        cross_val_score(make_aligner(), PairedViews({"x": X, "y": Y}), cv=folds), expected
    )


@pytest.mark.parametrize("data", [(X, Y), (PairedViews(TRAIN),)])
def test_grid_search_selects_the_better_dimension(data):
    search = GridSearchCV(make_aligner(), {"dim": [1, 6]}, cv=2, error_score="raise").fit(*data)
    assert search.best_params_ == {"dim": 6} and search.best_estimator_.space_.dim == 6


def test_pipeline_as_last_and_as_middle_step():
    scaled = StandardScaler().fit_transform(X)
    reference = make_aligner().fit(scaled, Y)
    assert make_pipeline(StandardScaler(), make_aligner()).fit(X, Y).score(X, Y) == reference.score(scaled, Y)
    pipeline = make_pipeline(StandardScaler(), make_aligner(), FunctionTransformer(np.negative))
    np.testing.assert_allclose(pipeline.fit_transform(X, Y), -reference.transform(scaled), atol=1e-5)


def test_paired_views_split_by_item():
    caption_items = np.random.default_rng(0).permutation(np.repeat(np.arange(150), 2))
    source_views = {
        "photo": View(X, IDS),
        "caption": View(Y[caption_items], [IDS[item] for item in caption_items]),
        "audio": View(X[100:, :5], IDS[100:]),
    }
    views = PairedViews(source_views)
    train, test = train_test_split(views, test_size=50, random_state=0)
    assert (len(views), len(train), len(test)) == (150, 100, 50)
    assert sorted([*train.ids, *test.ids]) == sorted(IDS)
    for selection in (train, test, train[10:40], views[np.arange(150) >= 120]):
        for name, view in selection.views.items():
            source = source_views[name]
            assert sorted(view.ids) == sorted(id_ for id_ in source.ids if id_ in set(selection.ids))
            source_rows = [source.ids.index_of(id_) for id_ in view.ids]
            np.testing.assert_array_equal(view.vectors, source.vectors[source_rows])
    assert list(views[:100].views) == ["photo", "caption"]
    assert comodal.fit(train, method="linear").record["items"] == 100
    held_out_ids = set(IDS[::3])
    masks = {name: view.ids.is_in(held_out_ids).to_numpy() for name, view in source_views.items()}
    aligner = make_aligner().fit({name: view[~masks[name]] for name, view in source_views.items()})
    expected = aligner.score({name: view[masks[name]] for name, view in source_views.items()})
    split = np.setdiff1d(np.arange(150), np.arange(0, 150, 3)), np.arange(0, 150, 3)
    assert cross_val_score(make_aligner(), views, cv=[split]) == pytest.approx([expected])


def test_paths_frames_and_tensors_give_the_same_space(tmp_path):
    groups = pl.DataFrame({"id": IDS, "group": np.arange(150) // 5})
    pairs = pl.DataFrame({"a": IDS, "b": IDS})
    expected = comodal.fit(
        {"a": View(X, IDS), "b": View(Y, IDS)}, method="linear", groups=groups, pairs=pairs
    )
    table = pl.DataFrame({"code": IDS, "features": X, "unused": Y}).reverse()
    table.write_parquet(tmp_path / "a.parquet")
    groups.write_csv(tmp_path / "groups.csv")
    pairs.write_csv(tmp_path / "pairs.csv")
    read_options = {"id_column": "code", "vector_column": {"a": "features"}, "ids": {"b": IDS}}
    for a, tables in [
        (tmp_path / "a.parquet", {"groups": tmp_path / "groups.csv", "pairs": tmp_path / "pairs.csv"}),
        (table.lazy(), {"groups": groups.lazy(), "pairs": pairs.lazy()}),
    ]:
        views = {"a": a, "b": torch.from_numpy(Y)}
        aligner = Aligner("linear").fit(views, **tables, **read_options)
        for space in (
            aligner.space_,
            Aligner().partial_fit(views, **tables, **read_options).space_,
            comodal.fit(views, method="linear", **tables, **read_options),
        ):
            np.testing.assert_allclose(
                compute_cosines(space, TEST), compute_cosines(expected, TEST), atol=1e-4
            )
        assert aligner.score(views, **read_options) == pytest.approx(aligner.score(TRAIN))
        vectors = aligner.transform(views, **read_options)
        np.testing.assert_allclose(vectors["a"][::-1], aligner.transform(TRAIN)["a"], atol=1e-5)


def test_validation_views_may_be_paths(tmp_path):
    for view, rows in TEST.items():
        np.save(tmp_path / f"{view}.npy", rows)
    aligner = make_aligner().fit(TRAIN, validation={view: tmp_path / f"{view}.npy" for view in TEST})
    assert aligner.space_.record == make_aligner().fit(TRAIN, validation=TEST).space_.record
