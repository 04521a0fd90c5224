"""AlignXpert's feature maps, and its training of only the leading dimensions."""

import numpy as np
import pytest
from planted import compute_cosines, make_views, measure_recall

import comodal

torch = pytest.importorskip("torch")

OPTIONS = {"steps": 30, "stress_weight": 1.0, "regularization": 0.0, "batch_size": 64}
TRAIN, TEST = make_views(latent_dim=3, noise=0.1, nonlinear=True)


def fit_space(views, dim=14, **options):
    settings = {
        "dim": dim,
        "landmarks": None if options.get("feature_map") == "linear" else 96,
        "validation": 0.2,
    }
    return comodal.fit(views, method="alignxpert", alignxpert=OPTIONS | options, **settings)


@pytest.fixture(scope="module")
def kernel_space():
    return fit_space(TRAIN)


def test_the_kernel_map_is_selected_for_a_nonlinear_relation(kernel_space):
    linear_space = fit_space(TRAIN, feature_map="linear")
    assert kernel_space.record["chosen"]["feature map"] == "kernel"
    assert linear_space.record["chosen"]["feature map"] == "linear"
    assert measure_recall(kernel_space, TEST) > 2 * measure_recall(linear_space, TEST)


def test_a_kernel_space_reloads_and_exports(kernel_space, tmp_path):
    kernel_space.save(tmp_path / "space.comodal")
    space, rows = comodal.load(tmp_path / "space.comodal"), TEST["a"]
    np.testing.assert_array_equal(space.transform("a", rows), kernel_space.transform("a", rows))
    onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime has no Python 3.15 build")
    space.export(tmp_path)
    (vectors,) = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"rows": rows})
    np.testing.assert_allclose(vectors, space.transform("a", rows), atol=1e-4)


def test_few_trained_dimensions_keep_the_recall_and_ignore_the_column_order():
    train, test = make_views(widths=(60, 30), noise=1.5)
    thread_count = torch.get_num_threads()
    space = fit_space(train, 30, feature_map="linear", trained_dim=6)
    assert torch.get_num_threads() == thread_count
    assert np.linalg.matrix_rank(space.transform("a", test["a"])) == 30
    assert measure_recall(space, test) > measure_recall(fit_space(train, 30, feature_map="linear"), test) - 2
    order = np.random.default_rng(0).permutation(60)
    shuffled_train, shuffled_test = ({**views, "a": views["a"][:, order]} for views in (train, test))
    shuffled_space = fit_space(shuffled_train, 30, feature_map="linear", trained_dim=6)
    expected = compute_cosines(space, test)
    np.testing.assert_allclose(compute_cosines(shuffled_space, shuffled_test), expected, atol=1e-3)


def test_a_set_too_large_to_cache_is_streamed():
    train, test = make_views()
    assert measure_recall(fit_space(train, feature_map="linear", batch_size=4, steps=80), test) > 85


@pytest.mark.parametrize(
    ("options", "message"),
    [({"feature_map": "rbf"}, "unknown feature map 'rbf'"), ({"trained_dim": 0}, "trained_dim must")],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(comodal.ComodalError, match=message):
        fit_space(TRAIN, **options)


def test_a_small_set_takes_no_landmark_from_held_out_rows(monkeypatch):
    from comodal.fitting.methods.alignxpert_features import KernelFeatures

    fit_features, landmarks = KernelFeatures.fit_features, {}

    def record_landmarks(self, fold):
        features = fit_features(self, fold)
        landmarks[fold is None] = features.maps["a"].kernel.landmarks
        return features

    monkeypatch.setattr(KernelFeatures, "fit_features", record_landmarks)
    fit_space(make_views(60)[0], feature_map="kernel", steps=2)
    assert {is_refit: len(rows) for is_refit, rows in landmarks.items()} == {False: 48, True: 60}


@pytest.mark.parametrize("name", ["gamma", "landmarks"])
def test_kernel_options_are_refused_without_a_kernel(name):
    with pytest.raises(comodal.ComodalError, match=f"--{name} does not apply"):
        comodal.fit(TRAIN, method="alignxpert", alignxpert={"feature_map": "linear"}, **{name: 4})


def test_adam_equals_the_torch_optimizer():
    from comodal.fitting.methods.adam import Adam

    actual, expected = (torch.arange(6.0).reshape(2, 3).requires_grad_() for _ in range(2))
    optimizer, reference = Adam(actual, 0.1, 0.5), torch.optim.Adam([expected], 0.1, weight_decay=0.5)
    for _ in range(5):
        reference.zero_grad()
        (actual.sin() + expected.sin()).sum().backward()
        optimizer.apply_gradient()
        reference.step()
    torch.testing.assert_close(actual, expected)
