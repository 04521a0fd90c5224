"""AlignXpert's objective (section 3.1 and Algorithm 1), in torch.

Its "i, j" are views. Similarity is a kernel between one item's own projections, and stress is summed over
the views. No term repels non-matching pairs, so only stress prevents a collapse.

A view's projection is [inputs @ weights, gain * fixed]. Both terms depend only on inner products, so those of
the `fixed` columns are computed once a batch, and a step costs the same at any dimension.
"""

from collections.abc import Mapping
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor

_EPSILON = 1e-12


class ViewBatch(NamedTuple):
    """One view of a mini-batch. `inputs` is (items, k), and the other tensors are (items, items).

    `mask` is 1 where both items have the view. `distances` are between their features, and 0 elsewhere.
    """

    inputs: Tensor
    fixed_gram: Tensor
    distances: Tensor
    mask: Tensor


class Batch(NamedTuple):
    """A mini-batch. By pair of views, it has each item's weight and the product of its fixed columns."""

    views: dict[str, ViewBatch]
    pair_weights: dict[tuple[str, str], Tensor]
    fixed_products: dict[tuple[str, str], Tensor]


def build_batch(
    features: Mapping[str, Tensor],
    inputs: Mapping[str, Tensor],
    fixed: Mapping[str, Tensor],
    presence: Mapping[str, Tensor],
    item_weights: Tensor,
) -> Batch:
    """Precompute what no step changes. By view, `presence` is a mask (items,), and the rest (items, any)."""
    views = {}
    for view, vectors in features.items():
        mask = torch.outer(presence[view], presence[view]).to(vectors.dtype)
        distances = _compute_distances(vectors @ vectors.T) * mask
        views[view] = ViewBatch(inputs[view], fixed[view] @ fixed[view].T, distances, mask)
    pairs = list(combinations(views, 2))
    pair_weights = {(a, b): item_weights * (presence[a] & presence[b]) for a, b in pairs}
    total_weight = torch.stack(list(pair_weights.values())).sum().clamp_min(_EPSILON)
    return Batch(
        views,
        {pair: weights / total_weight for pair, weights in pair_weights.items()},
        {(a, b): torch.linalg.vecdot(fixed[a], fixed[b]) for a, b in pairs},
    )


def _compute_similarity(products: Tensor, left_squares: Tensor, right_squares: Tensor, kernel: str) -> Tensor:
    """Return the `kernel` (n,) of n pairs of vectors, from their inner products and squared norms."""
    if kernel == "cosine":
        return products * (left_squares * right_squares).clamp_min(_EPSILON).rsqrt()
    if kernel == "rbf":
        return torch.exp(products - (left_squares + right_squares) / 2)
    # Without normalisation, scaling the weights up would raise the polynomial without bound.
    return (products + 1) ** 3 / ((left_squares + 1) * (right_squares + 1)) ** 1.5


def _compute_distances(gram: Tensor) -> Tensor:
    squared_norms = gram.diagonal()
    return torch.add(squared_norms[:, None] + squared_norms, gram, alpha=-2).clamp_min(_EPSILON).sqrt()


def _compute_stress(view: ViewBatch, gram: Tensor) -> Tensor:
    """Return sqrt(sum (d - d')^2 / sum d^2), where d' are the distances that `gram` implies."""
    errors = view.distances - _compute_distances(gram) * view.mask
    return (errors.square().sum() / view.distances.square().sum().clamp_min(_EPSILON) + _EPSILON).sqrt()


def compute_loss(
    batch: Batch,
    weights: Mapping[str, Tensor],
    gains: Mapping[str, Tensor],
    kernel: str,
    stress_weight: float,
) -> Tensor:
    """Return -mean similarity + stress_weight * stress. The optimiser's weight decay is the third term.

    By view, `weights` are (k, trained columns) and `gains` are scalars.
    """
    trained, squared_norms, terms = {}, {}, []
    for name, view in batch.views.items():
        trained[name] = view.inputs @ weights[name]
        gram = torch.addmm(gains[name].square() * view.fixed_gram, trained[name], trained[name].T)
        squared_norms[name] = gram.diagonal()
        terms.append(stress_weight * _compute_stress(view, gram))
    for (a, b), pair_weights in batch.pair_weights.items():
        fixed_products = gains[a] * gains[b] * batch.fixed_products[a, b]
        products = torch.linalg.vecdot(trained[a], trained[b]) + fixed_products
        terms.append(
            -_compute_similarity(products, squared_norms[a], squared_norms[b], kernel) @ pair_weights
        )
    return torch.stack(terms).sum()
