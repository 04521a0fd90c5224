"""Everything that takes a device gives the CPU's results on a GPU."""

import numpy as np
import polars as pl
import pytest

import comodal
from comodal.experiments.household import simulate

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def generate_views(row_count, seed):
    factors = np.random.default_rng(seed).standard_normal((row_count, 24))
    views = {}
    for name, width in {"a": 300, "b": 64}.items():
        signal = np.tanh(factors @ np.random.default_rng(width).standard_normal((24, width)) / 4)
        noise = np.random.default_rng([seed, width]).standard_normal(signal.shape)
        views[name] = (signal + 0.7 * noise).astype(np.float32)
    return views


@pytest.fixture(scope="module")
def space():
    return comodal.fit(generate_views(2000, 0))


@pytest.mark.parametrize(
    "options",
    [
        {"method": "auto"},
        {"method": "linear"},
        {"method": "linear", "updatable": True},
        {"method": "kernel"},
        {"method": "ridge", "into": "b"},
        {"method": "alignxpert", "dim": 32, "alignxpert": {"steps": 30}},
    ],
    ids=str,
)
def test_fit(options):
    spaces = [comodal.fit(generate_views(2000, 0), device=device, **options) for device in ("cpu", "cuda")]
    expected, actual = (space.evaluate(generate_views(1000, 1))["mean_recall"][-1] for space in spaces)
    assert actual == pytest.approx(expected, abs=0.3)


def test_contrastive_heads():
    """Dropout and input noise come from the device's own generator, so only the quality is comparable."""
    spaces = [
        comodal.fit(generate_views(2000, 0), method="contrastive", device=name) for name in ("cpu", "cuda")
    ]
    expected, actual = (space.evaluate(generate_views(1000, 1))["mean_recall"][-1] for space in spaces)
    assert actual == pytest.approx(expected, abs=1)


@pytest.mark.parametrize("role", [None, "query", "gallery"])
def test_transform(space, role):
    rows = generate_views(500, 1)["a"]
    rows[7] = np.nan
    actual = space.transform("a", rows, role=role, device="cuda")
    np.testing.assert_allclose(actual, space.transform("a", rows, role=role), atol=2e-5)


@pytest.mark.parametrize("rows_per_item", [1, 5, 50])
def test_search(space, rows_per_item):
    views = generate_views(60_000, 1)
    views["a"][100:400] = views["a"][0]
    gallery = {"a": comodal.View(views["a"], np.arange(60_000) // rows_per_item)}
    expected, actual = (
        space.search({"b": views["b"][:300]}, gallery, device=name) for name in ("cpu", "cuda")
    )
    np.testing.assert_allclose(actual["score"], expected["score"], atol=2e-5)
    assert (actual["item"] == expected["item"]).mean() > 0.995  # rounding may swap nearly equal scores


def test_evaluate(space):
    views = generate_views(20_000, 1)
    classes = np.arange(20_000) % 7
    for measure in (
        lambda device: space.evaluate(views, device=device),
        lambda device: space.summarize_relevance(views, classes=classes, device=device),
    ):
        expected, actual = (measure(device).select(pl.selectors.numeric()) for device in ("cpu", "cuda"))
        np.testing.assert_allclose(actual.to_numpy(), expected.to_numpy(), atol=0.03, rtol=1e-3)


def test_the_papers_concept_vectors():
    graph = comodal.ConceptGraph().update(simulate(2000))
    spaces = [graph.embed(method="paper", steps=20, tolerance=0, device=name) for name in ("cpu", "cuda")]
    expected, actual = (space.transform("label", None) for space in spaces)
    np.testing.assert_allclose(actual, expected, atol=5e-3)
