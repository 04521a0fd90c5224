"""Concept vectors by the paper's training (conceptual-systems paper, sections 4 and 5)."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from comodal.compute.devices import Device
from comodal.concepts.counting.counts import Counts
from comodal.concepts.embedding.options import EmbeddingOptions
from comodal.concepts.lexicon.cooccurrence_scores import compute_cross_weights, compute_edge_weights
from comodal.errors import ComodalError, import_optional
from comodal.progress import track_progress

if TYPE_CHECKING:
    from comodal.concepts.embedding.objective import ConceptObjective

TARGET_PERPLEXITY = 1.05  # section 6.2
# The softmax compares every node with every node, so a step's time is quadratic in their number.
_MAX_NODES = 50_000
_CONVERGENCE_WINDOW = 10
_ABSOLUTE_TOLERANCE = 0.01
_MAX_LOG_PERPLEXITY = 700  # math.exp overflows above 709


class TrainedVectors(NamedTuple):
    """Aggregated float32 vectors, and the perplexity of self-identification over labels and words."""

    label_vectors: np.ndarray
    word_vectors: np.ndarray
    perplexity: float
    step_count: int


def build_edge_weights(counts: Counts, vocabulary: np.ndarray) -> tuple[csr_array, csr_array, csr_array]:
    """Return the label-label and word-word weights of Equation 1, and the label-word ones of Equation 2."""
    word_windows = counts.word_windows[vocabulary]
    return (
        compute_edge_weights(counts.label_label, counts.label_windows),
        compute_edge_weights(counts.word_word[vocabulary][:, vocabulary], word_windows),
        compute_cross_weights(counts.label_word[:, vocabulary], counts.label_windows, word_windows),
    )


def train_vectors(counts: Counts, vocabulary: np.ndarray, options: EmbeddingOptions) -> TrainedVectors:
    """Minimise Equation 6 with Adam, for all labels and for the word indices `vocabulary`."""
    if max(len(counts.labels), len(vocabulary)) > _MAX_NODES:
        raise ComodalError(
            f"the paper's training takes up to {_MAX_NODES:,} labels and as many words, and this graph has "
            f"{len(counts.labels):,} and {len(vocabulary):,}; raise the minimum count, or use the closed form"
        )
    device = Device(options.device).torch_name
    import_optional("torch", "torch")
    from comodal.concepts.embedding.objective import ConceptObjective

    objective = ConceptObjective(*build_edge_weights(counts, vocabulary), options, device)
    return _minimize_objective(objective, options)


def _minimize_objective(objective: ConceptObjective, options: EmbeddingOptions) -> TrainedVectors:
    import torch

    node_count = sum(len(graph.vectors) for graph in objective.graphs)
    max_steps, tolerance = options.get_stopping_rule()
    optimizer = torch.optim.Adam(
        objective.parameters, options.learning_rate, weight_decay=options.weight_decay, fused=True
    )
    losses: list[float] = []
    with track_progress("training", unit="steps") as progress:
        for step in range(max_steps + 1):
            identification_loss, alignment_loss = objective.compute_gradients()
            losses.append(identification_loss + alignment_loss)
            if not math.isfinite(losses[-1]):
                raise ComodalError("the training diverged; lower the propagation, layers or learning rate")
            perplexity = math.exp(min(identification_loss / node_count, _MAX_LOG_PERPLEXITY))
            if step == max_steps or (perplexity < TARGET_PERPLEXITY and _has_plateaued(losses, tolerance)):
                break
            optimizer.step()
            progress.set_postfix_str(f"perplexity {perplexity:.3f}, loss {losses[-1]:.2f}", refresh=False)
            progress.update()
    label_vectors, word_vectors = objective.aggregate_vectors()
    return TrainedVectors(label_vectors.numpy(force=True), word_vectors.numpy(force=True), perplexity, step)


def _has_plateaued(losses: list[float], tolerance: float) -> bool:
    """Return whether the last window of steps lowered the loss by less than the fraction `tolerance`."""
    if not tolerance or len(losses) <= 2 * _CONVERGENCE_WINDOW:
        return False
    previous_loss = min(losses[-2 * _CONVERGENCE_WINDOW : -_CONVERGENCE_WINDOW])
    current_loss = min(losses[-_CONVERGENCE_WINDOW:])
    return previous_loss - current_loss < tolerance * previous_loss + _ABSOLUTE_TOLERANCE
