"""Section 4's objective in torch: neighbourhood aggregation, self-identification and alignment.

The gradients are explicit, so a step builds no autograd graph and stores no (nodes, nodes) logits.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn import functional

from comodal.compute.arrays import split_range
from comodal.concepts.embedding.options import PAPER_DIM, EmbeddingOptions

type _LinearMap = Callable[[Tensor], Tensor]

# Adam moves a coordinate by about the learning rate a step, so small vectors rotate in few steps.
_INITIAL_SCALE = 0.01
_IDENTIFIED_START_GAIN = 30.0
_LOGITS_PER_BLOCK = 1 << 19
# Above this fraction of stored entries, a dense product is faster than a sparse one.
_MAX_SPARSE_DENSITY = 1 / 6


class GraphParameters(NamedTuple):
    """One graph's node vectors, and its head: section 4.2's perceptron, with one output a node."""

    vectors: Tensor  # (nodes, dim), before aggregation
    hidden_weights: Tensor  # (dim, dim)
    hidden_bias: Tensor  # (dim,)
    output_weights: Tensor  # (nodes, dim)
    output_bias: Tensor  # (nodes,)


def _build_sparse_map(matrix: csr_array, device: str) -> _LinearMap:
    """Return the map `vectors -> matrix @ vectors`. `embedding_bag` is twice as fast as torch's CSR."""
    columns = torch.tensor(matrix.indices, dtype=torch.int64, device=device)
    row_starts = torch.tensor(matrix.indptr[:-1], dtype=torch.int64, device=device)
    weights = torch.tensor(matrix.data, dtype=torch.float32, device=device)
    return lambda vectors: functional.embedding_bag(
        columns, vectors, row_starts, mode="sum", per_sample_weights=weights
    )


def _build_aggregation_map(edges: csr_array, options: EmbeddingOptions, device: str) -> _LinearMap:
    """Return Equation 4, repeated: R -> (I + propagation · E)^layers R, for the symmetric `edges` E."""
    sum_neighbours = _build_sparse_map(edges, device)

    def apply_layers(vectors: Tensor) -> Tensor:
        for _ in range(options.layers):
            vectors = torch.add(vectors, sum_neighbours(vectors), alpha=options.propagation)
        return vectors

    node_count = edges.shape[0]
    if edges.nnz * options.layers > _MAX_SPARSE_DENSITY * node_count * node_count:
        return apply_layers(torch.eye(node_count, device=device)).matmul
    return apply_layers


def _initialize_parameters(
    node_count: int, aggregate: _LinearMap, options: EmbeddingOptions, generator: torch.Generator, device: str
) -> GraphParameters:
    """Return small random vectors, and the head that `options.start` selects. The paper specifies neither.

    "random" is the default of `torch.nn.Linear`, uniform within ±1/√dim. "identified" points each node's
    output weights along its aggregated vector, so that nodes identify themselves from the first step.
    """
    dim = options.dim or PAPER_DIM
    vectors = (_INITIAL_SCALE * torch.randn(node_count, dim, generator=generator)).to(device)
    if options.start == "random":
        shapes = ((dim, dim), (dim,), (node_count, dim), (node_count,))
        uniform = [2 * torch.rand(shape, generator=generator) - 1 for shape in shapes]
        return GraphParameters(vectors, *((tensor / math.sqrt(dim)).to(device) for tensor in uniform))
    return GraphParameters(
        vectors,
        _IDENTIFIED_START_GAIN * torch.eye(dim, device=device),
        vectors.new_zeros(dim),
        _IDENTIFIED_START_GAIN * functional.normalize(aggregate(vectors)),
        vectors.new_zeros(node_count),
    )


def _differentiate_identification(graph: GraphParameters, aggregated: Tensor) -> tuple[Tensor, Tensor]:
    """Return Σ_i cross-entropy(head(aggregated[i]), i) and its gradient for `aggregated` (nodes, dim).

    Also sets `.grad` of the head's parameters.
    """
    hidden = torch.addmm(graph.hidden_bias, aggregated, graph.hidden_weights)
    hidden_gradient = torch.empty_like(hidden)
    weights_gradient, bias_gradient = torch.zeros_like(hidden), torch.zeros_like(graph.output_bias)
    loss = hidden.new_zeros(())
    block_size = max(128, _LOGITS_PER_BLOCK // len(hidden)) if hidden.is_cpu else 4096
    for row_slice in split_range(len(hidden), block_size):
        block = hidden[row_slice]
        logits = torch.addmm(graph.output_bias, block, graph.output_weights.T)
        probabilities = logits.softmax(dim=1)
        target_probabilities = probabilities.diagonal(row_slice.start)
        if target_probabilities.min() > 1e-30:
            loss -= target_probabilities.log().sum()
        else:
            loss -= logits.log_softmax(dim=1).diagonal(row_slice.start).sum()
        # Denormal numbers make a matrix product many times slower.
        logits_gradient = torch.threshold_(probabilities, 1e-25, 0)
        logits_gradient.diagonal(row_slice.start).sub_(1)
        torch.mm(logits_gradient, graph.output_weights, out=hidden_gradient[row_slice])
        weights_gradient.addmm_(logits_gradient.T, block)
        bias_gradient += logits_gradient.sum(dim=0)
    graph.output_weights.grad, graph.output_bias.grad = weights_gradient, bias_gradient
    graph.hidden_weights.grad = aggregated.T @ hidden_gradient
    graph.hidden_bias.grad = hidden_gradient.sum(dim=0)
    return loss, hidden_gradient @ graph.hidden_weights.T


class ConceptObjective:
    """Equation 6, for edge weights of shape (labels, labels), (words, words) and (labels, words).

    Attributes:
        graphs: The labels' and the words' parameters.
        parameters: Every tensor to train.
    """

    def __init__(
        self,
        label_edges: csr_array,
        word_edges: csr_array,
        cross_edges: csr_array,
        options: EmbeddingOptions,
        device: str,
    ) -> None:
        self._aggregations = [
            _build_aggregation_map(edges, options, device) for edges in (label_edges, word_edges)
        ]
        self._words_to_labels = _build_sparse_map(cross_edges, device)
        self._labels_to_words = _build_sparse_map(cross_edges.T.tocsr(), device)
        self._cross_total = float(np.sum(cross_edges.data))
        self._alignment_weight = options.alignment

        generator = torch.Generator().manual_seed(options.seed)
        self.graphs = [
            _initialize_parameters(node_count, aggregate, options, generator, device)
            for node_count, aggregate in zip(cross_edges.shape, self._aggregations, strict=True)
        ]
        self.parameters = [tensor for graph in self.graphs for tensor in graph]

    def aggregate_vectors(self) -> list[Tensor]:
        """Return the labels' and the words' vectors after the last layer."""
        return [
            aggregate(graph.vectors) for graph, aggregate in zip(self.graphs, self._aggregations, strict=True)
        ]

    def compute_gradients(self) -> tuple[float, float]:
        """Set each `.grad`. Return the self-identification loss, and λ times the alignment loss."""
        aggregated = self.aggregate_vectors()
        norms = [vectors.norm(dim=1, keepdim=True).clamp_min_(1e-12) for vectors in aggregated]
        directions = [vectors / norm for vectors, norm in zip(aggregated, norms, strict=True)]
        # Equation 5: Σ e (1 - cosine) = Σ e - Σ_nodes direction · (the weighted sum of its partners').
        partner_sums = [self._words_to_labels(directions[1]), self._labels_to_words(directions[0])]
        identification_loss = 0.0
        for index, graph in enumerate(self.graphs):
            loss, gradient = _differentiate_identification(graph, aggregated[index])
            identification_loss += loss.item()
            cosine_sums = torch.linalg.vecdot(directions[index], partner_sums[index])[:, None]
            tangents = partner_sums[index].addcmul_(cosine_sums, directions[index], value=-1)
            gradient.addcdiv_(tangents, norms[index], value=-self._alignment_weight)
            graph.vectors.grad = self._aggregations[index](gradient)  # the map is its own transpose
        return identification_loss, self._alignment_weight * (self._cross_total - cosine_sums.sum().item())
