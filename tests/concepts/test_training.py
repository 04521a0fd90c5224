"""The paper's training, against Equations 4 to 6 written out literally."""

import numpy as np
import pytest

import comodal
from comodal.concepts.embedding.gradient import build_edge_weights
from comodal.concepts.embedding.options import EmbeddingOptions
from comodal.concepts.lexicon.cooccurrence_scores import find_frequent_words
from comodal.experiments.household import simulate

torch = pytest.importorskip("torch")
objective = pytest.importorskip("comodal.concepts.embedding.objective")


@pytest.fixture(scope="module")
def graph():
    return comodal.ConceptGraph(phrases=False).update(simulate(1500))


def compute_reference_loss(model, edges, cross, options):
    total, aggregated = 0, []
    for parameters, weights in zip(model.graphs, edges, strict=True):
        vectors, hidden_weights, hidden_bias, output_weights, output_bias = (p.double() for p in parameters)
        for _ in range(options.layers):
            vectors = vectors + options.propagation * torch.tensor(weights.toarray()) @ vectors
        logits = (vectors @ hidden_weights + hidden_bias) @ output_weights.T + output_bias
        total += torch.nn.functional.cross_entropy(logits, torch.arange(len(vectors)), reduction="sum")
        aggregated.append(vectors)
    distances = 1 - torch.cosine_similarity(aggregated[0][:, None], aggregated[1][None], dim=2)
    return total + options.alignment * (torch.tensor(cross.toarray()) * distances).sum()


@pytest.mark.parametrize("max_sparse_density", [0, 1e9], ids=["dense", "sparse"])
@pytest.mark.parametrize("noise", [0.01, 0.3], ids=["mild", "underflowing"])
def test_the_loss_and_its_gradients_equal_the_reference(graph, monkeypatch, max_sparse_density, noise):
    monkeypatch.setattr(objective, "_MAX_SPARSE_DENSITY", max_sparse_density)
    monkeypatch.setattr(objective, "_LOGITS_PER_BLOCK", 1)
    *edges, cross = build_edge_weights(graph.counts, find_frequent_words(graph.counts, 1))
    options = EmbeddingOptions(method="paper", dim=8, layers=3)
    model = objective.ConceptObjective(*edges, cross, options, "cpu")
    generator = torch.Generator().manual_seed(1)
    for tensor in model.parameters:
        tensor += noise * torch.randn(tensor.shape, generator=generator)
    loss = sum(model.compute_gradients())

    for tensor in model.parameters:
        tensor.requires_grad_()
    reference_loss = compute_reference_loss(model, edges, cross, options)
    assert loss == pytest.approx(reference_loss.item(), rel=1e-4)
    expected_gradients = torch.autograd.grad(reference_loss, model.parameters)
    for tensor, expected in zip(model.parameters, expected_gradients, strict=True):
        assert (tensor.grad - expected).norm() <= 1e-3 * expected.norm()


def test_a_random_start_begins_at_chance_and_converges(graph):
    initial = graph.embed(method="paper", start="random", min_count=50, steps=1)
    assert initial.record["chosen"]["perplexity"] > 0.5 * len(initial.items["label"])
    space = graph.embed(method="paper", start="random", min_count=50)
    assert space.record["settings"] | {"start": "random", "tolerance": 0.01} == space.record["settings"]
    assert space.record["chosen"]["perplexity"] < 1.05
    assert 200 < space.record["chosen"]["steps"] < space.record["settings"]["steps"]
    nearest = dict(space.search("label", "word", k=1).select("query", "item").rows())
    assert [nearest[label] for label in ("towel", "mirror", "kettle")] == ["towel", "mirror", "kettle"]


def test_a_start_needs_the_papers_method(graph):
    with pytest.raises(comodal.ComodalError, match="start is for the paper's training"):
        graph.embed(start="random")


def test_training_stops_early_with_low_perplexity_and_correct_names(graph):
    space = graph.embed(method="paper", device="torch")
    assert space.dim == 100
    assert space.record["chosen"]["perplexity"] < 1.05
    assert 20 <= space.record["chosen"]["steps"] < space.record["settings"]["steps"]
    nearest = dict(space.search("label", "word", k=1).select("query", "item").rows())
    assert [nearest[label] for label in ("towel", "mirror", "kettle")] == ["towel", "mirror", "kettle"]


def test_the_seed_fixes_the_vectors(graph):
    first, repeated, other = (graph.embed(method="paper", steps=3, seed=seed) for seed in (1, 1, 2))
    assert first.record["chosen"]["steps"] == 3
    assert np.array_equal(first.items["word"].vectors, repeated.items["word"].vectors)
    assert not np.allclose(first.items["word"].vectors, other.items["word"].vectors)


def test_a_high_perplexity_is_reported(graph, caplog):
    assert graph.embed(method="paper", dim=2, steps=1).record["chosen"]["perplexity"] > 1.05
    assert "perplexity" in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"layers": -1},
        {"layers": 1.5},
        {"propagation": 2},
        {"alignment": float("nan")},
        {"steps": 0},
        {"start": "zero"},
        {"lr": 1},
    ],
)
def test_invalid_options_are_refused(graph, options):
    with pytest.raises(comodal.ComodalError, match=next(iter(options))):
        graph.embed(method="paper", **options)


def test_hidden_pairs_need_the_alignment_loss(data):
    graph = comodal.ConceptGraph(phrases=False).update(comodal.read_scenes(data / "scenes/coco-val.jsonl.gz"))
    table = graph.zero_shot(method="paper", trials=2, min_count=50, baselines=["no-alignment"])
    assert table["accuracy"][0] > 40
    assert table["accuracy"][1] < 20
    assert table["perplexity"].max() < 1.05
