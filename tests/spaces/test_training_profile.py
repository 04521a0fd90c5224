"""A space recognises its training rows and their distribution, and keeps its state in a second file."""

import pickle
import tracemalloc

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy import sparse

from comodal import Aligner, ComodalError, Space, View
from comodal.report.previews import PreviewSources
from comodal.report.space.views import describe_views
from comodal.spaces import training_profile
from comodal.spaces.evaluation import partner_ranks, training_items
from comodal.spaces.training_profile import build_view_profile, hash_rows, merge_view_profiles
from comodal.storage import ModelFile

TRAINING_COUNT = 300


def encode(latent, encoder_seed, width=32, offset=1.0):
    rng = np.random.default_rng(encoder_seed)
    mixing, mean = rng.normal(size=(latent.shape[1], width)), rng.normal(size=width)
    return latent @ mixing + 2 * offset * mean + 0.5 * rng.normal(size=(len(latent), width))


def fit(views, **options):
    return Aligner(method="linear", **options).fit(views).space_


def select(views, rows):
    return {name: data[rows] for name, data in views.items()}


@pytest.fixture(scope="module")
def latent():
    return np.random.default_rng(0).normal(size=(500, 8))


@pytest.fixture(scope="module")
def views(latent):
    return {"a": encode(latent, 1), "b": encode(latent, 2)}


@pytest.fixture(scope="module")
def space(views):
    return fit(select(views, slice(TRAINING_COUNT)), updatable=True)


def test_public_file_answers_queries_without_the_state(space, views, tmp_path):
    path = tmp_path / "space.comodal"
    space.save(path)
    assert set(Space.load(path).state) == set(space.state)
    assert all(name.startswith("view") for name in ModelFile(path))
    (tmp_path / "space.comodal.state").unlink()
    loaded = pickle.loads(pickle.dumps(Space.load(path)))
    test = select(views, slice(TRAINING_COUNT - 50, None))
    assert_frame_equal(loaded.evaluate(test), space.evaluate(test))
    assert loaded.info() == space.info()
    with pytest.raises(ComodalError, match=r"space\.comodal\.state is missing"):
        loaded.state["keys"]


def test_space_that_is_not_updatable_has_no_state_file(views, tmp_path):
    fit(views).save(tmp_path / "space.comodal")
    assert not (tmp_path / "space.comodal.state").exists()


def test_row_hashes_ignore_storage_and_separate_rows():
    rows = np.random.default_rng(0).normal(size=(200, 40)).astype(np.float32)
    binary = (rows > 0.5).astype(np.int64)
    assert np.array_equal(hash_rows(rows), hash_rows(rows.astype(np.float16)))
    assert np.array_equal(hash_rows(binary), hash_rows(sparse.csr_array(binary.astype(np.float32))))
    for data in (rows, binary, rows + np.float64(1e9), rows * np.float64(1e-60), rows[:, :1]):
        assert len(set(hash_rows(data))) == len(rows)


def test_merged_profile_equals_the_profile_of_all_rows(views):
    rows = views["a"]
    merged = merge_view_profiles(build_view_profile(View(rows[:100])), build_view_profile(View(rows[100:])))
    merged = merge_view_profiles(merged, build_view_profile(View(rows[:0])))
    directions = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    assert np.array_equal(merged.hashes, np.sort(hash_rows(rows)))
    np.testing.assert_allclose(merged.mean, directions.mean(axis=0))
    np.testing.assert_allclose(merged.variances, directions.var(axis=0))
    eigenvalues = np.linalg.eigvalsh(np.cov(directions.T, bias=True))[::-1]
    np.testing.assert_allclose(np.square(merged.factors).sum(axis=1)[:8], eigenvalues[:8], rtol=1e-2)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16])
def test_training_items_are_refused(space, views, dtype):
    rows = np.random.default_rng(0).permutation(TRAINING_COUNT)[:100]
    data = {
        name: View(views[name][rows].astype(np.float32).astype(dtype), [f"x{i}" for i in range(100)])
        for name in views
    }
    with pytest.raises(ComodalError, match="training items"):
        space.evaluate(data)
    assert space.evaluate(data, allow_training_items=True)["queries"][0] == 100
    assert space.evaluate_geometry(data).height


def test_training_items_are_left_out_of_mixed_data(space, views, caplog):
    assert_frame_equal(space.evaluate(views), space.evaluate(select(views, slice(TRAINING_COUNT, None))))
    assert "left out 600 rows of training items" in caplog.text


def test_mixed_data_is_refused_if_the_hashes_are_a_sample(views, monkeypatch):
    for module in (training_profile, training_items):
        monkeypatch.setattr(module, "MAX_HASHES", 100)
    space = fit(select(views, slice(TRAINING_COUNT)))
    with pytest.raises(ComodalError, match=r"about \d+% of the items"):
        space.evaluate(views)
    new_queries = {"a": views["a"][:TRAINING_COUNT] + 0.1, "b": views["b"][:TRAINING_COUNT]}
    assert space.evaluate(new_queries)["queries"][0] == TRAINING_COUNT


def test_shared_prompts_stay_while_training_rows_are_left_out(space, views):
    classes = [f"class{index % 10}" for index in range(500)]
    images, prompts = View(views["a"], classes), View(views["b"][:10], classes[:10])
    expected = space.evaluate({"a": images[TRAINING_COUNT:], "b": prompts})
    assert expected["queries"].to_list()[:2] == [200, 10]
    assert_frame_equal(space.evaluate({"a": images, "b": prompts}), expected)
    gallery = View(views["a"], [str(index) for index in range(500)])
    labels = dict(zip(gallery.ids, classes, strict=True))
    assert_frame_equal(
        space.evaluate_relevance({"b": prompts}, {"a": gallery}, classes=labels),
        space.evaluate_relevance({"b": prompts}, {"a": gallery[TRAINING_COUNT:]}, classes=labels),
    )


def test_relevance_keeps_training_documents_and_drops_training_queries(space, views):
    relevance = pl.DataFrame({"query": range(500), "item": range(500)})
    table = space.evaluate_relevance({"a": views["a"]}, {"b": views["b"]}, relevance=relevance, k=1)
    assert table["query"].to_list() == list(map(str, range(TRAINING_COUNT, 500)))
    assert set(table["gallery"]) == {500}
    with pytest.raises(ComodalError, match="training items"):
        space.evaluate_relevance({"a": views["a"]}, {"b": views["b"]}, relevance=relevance[:TRAINING_COUNT])


@pytest.mark.parametrize(("start", "label"), [(200, "includes training items"), (300, "recognises none")])
def test_report_labels_training_items(space, views, start, label):
    findings = describe_views(space, select(views, slice(start, 400)), None, None, PreviewSources(), 0)
    assert label in repr(findings.sections[0])
    assert ("with training items" in repr(findings.metrics)) == (start < TRAINING_COUNT)


def test_plain_cosine_is_shown_where_widths_match(space, views):
    queries = views["a"][TRAINING_COUNT:]
    gallery = queries + np.random.default_rng(0).normal(scale=4, size=queries.shape)
    cosines = queries @ (gallery / np.linalg.norm(gallery, axis=1, keepdims=True)).T
    ranks = (cosines >= cosines.diagonal()[:, None]).sum(axis=1)
    relevance = pl.DataFrame({"query": range(200), "item": range(200)})
    table = space.summarize_relevance(
        [("a", queries), ("a", gallery)], relevance=relevance, k=1, check_inputs=False
    )
    assert table["cosine_recall"].item() == pytest.approx(100 * np.mean(ranks == 1))
    table = space.evaluate({"a": queries, "b": gallery}, check_inputs=False)
    assert table["cosine_mean_recall"][0] == pytest.approx(100 * np.mean([ranks <= k for k in (1, 5, 10)]))


def test_classes_rank_as_listed_pairs_do(space, views, monkeypatch):
    data = {
        name: View(rows[TRAINING_COUNT:], [f"c{i % 3}" for i in range(200)]) for name, rows in views.items()
    }
    by_class = space.evaluate(data)
    monkeypatch.setattr(partner_ranks, "_MAX_LINKS_PER_MEMBERSHIP", 1000)
    assert_frame_equal(by_class, space.evaluate(data))


def test_classes_take_linear_memory(space):
    latent = np.random.default_rng(1).normal(size=(5000, 8))
    ids = [f"c{int(value > 0)}" for value in latent[:, 0]]
    data = {"a": View(encode(latent, 1), ids), "b": View(encode(latent, 2), ids)}
    tracemalloc.start()
    table = space.evaluate(data)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert table["R@1"][0] > 80
    assert peak < 150e6  # the 12.5 million pairs alone would take more


@pytest.mark.parametrize("offset", [0, 1])
def test_another_encoder_is_refused_everywhere(latent, offset, tmp_path):
    views = {"a": encode(latent, 1, offset=offset), "b": encode(latent, 2, offset=offset)}
    space, path = fit(select(views, slice(TRAINING_COUNT))), tmp_path / "other.npy"
    np.save(path, encode(latent, 3, offset=offset))
    data, labels = {"a": path, "b": views["b"]}, (latent[:, 0] > 0).tolist()
    calls = [
        lambda **options: space.transform("a", path, **options),
        lambda **options: space.search({"b": views["b"]}, {"a": path}, **options),
        lambda **options: space.match(data, **options),
        lambda **options: space.evaluate(data, **options),
        lambda **options: space.classify(data, labels=labels, **options),
    ]
    for call in calls:
        with pytest.raises(ComodalError, match=r"other\.npy is unlike.*--no-check-inputs"):
            call()
        assert len(call(check_inputs=False))


def test_one_shard_of_another_encoder_is_named(space, views, latent):
    shards = View(views["a"], name="first.npy").concatenate(View(encode(latent, 3)[:50], name="second.npy"))
    with pytest.raises(ComodalError, match=r"second\.npy is unlike"):
        space.transform("a", shards)


def test_transformed_array_is_refused(views):
    space = fit(views, dim=32)
    with pytest.raises(ComodalError, match="already transformed"):
        space.transform("a", space.transform("a", views["a"]))


def test_change_of_domain_is_accepted(space):
    rng = np.random.default_rng(2)
    for shift in rng.normal(scale=2, size=(20, 8)):
        rows = encode(shift + 0.3 * rng.normal(size=(40, 8)), 1)
        assert space.transform("a", rows).shape == (40, space.dim)
        assert space.transform("a", rows[0]).shape == (space.dim,)


@pytest.mark.parametrize(("row_count", "width"), [(40, 8), (40, 500), (100, 64), (2000, 16)])
def test_new_noise_is_accepted_after_fitting_noise(row_count, width):
    training, test = np.random.default_rng(0).normal(size=(2, 2, row_count, width))
    space = fit({"a": training[0], "b": training[1]})
    assert space.transform("a", test[0]).shape == (row_count, space.dim)


def test_classify_refuses_test_ids_that_restart(space, views, latent):
    labels = [str(value > 0) for value in latent[:, 0]]
    ids = [f"item{index}" for index in range(TRAINING_COUNT)]
    training = {"a": View(views["a"][:TRAINING_COUNT], ids)}
    options = {
        "labels": dict(zip(ids, labels, strict=False)),
        "test": {"a": View(views["a"][TRAINING_COUNT:], ids[:200])},
    }
    with pytest.raises(ComodalError, match="--test-labels"):
        space.classify(training, **options)
    test_labels = dict(zip(ids, labels[TRAINING_COUNT:], strict=False))
    assert space.classify(training, **options, test_labels=test_labels).metrics["accuracy"][0] > 85
