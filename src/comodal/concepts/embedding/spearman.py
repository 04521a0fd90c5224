"""Section 5.3's baseline: the mapping under which two sets' internal similarities correlate best."""

import math
from itertools import permutations

import numpy as np


def find_best_mapping(
    left: np.ndarray, right: np.ndarray, mapping_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return each left item's index among the right items, for symmetric (n, n) similarity matrices.

    All n! mappings are scored if `mapping_count` allows, or else about that many random ones. A mapping only
    permutes the ranks, so Spearman's correlation is monotonic in their inner product. Matrix products score
    1,000 permutations of the left items against 1,000 of the right, which is a million mappings.
    """
    item_count = len(left)
    identity = np.arange(item_count)
    if math.factorial(min(item_count, 20)) <= mapping_count:
        left_orders = identity[None]
        right_orders = np.array(list(permutations(range(item_count))), np.int8)
    else:
        left_count = math.isqrt(mapping_count)
        left_orders = rng.permuted(np.tile(identity, (left_count, 1)), axis=1)
        right_orders = rng.permuted(np.tile(identity, (mapping_count // left_count, 1)), axis=1)
    left_ranks, right_ranks = _compute_centered_ranks(left), _compute_centered_ranks(right)
    scores = np.zeros((len(left_orders), len(right_orders)), np.float32)
    for index in range(1, item_count):
        left_rows = left_ranks[left_orders[:, index, None], left_orders[:, :index]]
        right_rows = right_ranks[right_orders[:, index, None], right_orders[:, :index]]
        scores += left_rows @ right_rows.T
    best_left, best_right = np.unravel_index(scores.argmax(), scores.shape)
    return right_orders[best_right][np.argsort(left_orders[best_left])]


def _compute_centered_ranks(similarity: np.ndarray) -> np.ndarray:
    """Return 2 · (rank - mean rank) of each off-diagonal entry, shape (n, n). Ties get their mean rank."""
    upper_triangle = np.triu_indices(len(similarity), 1)
    values = similarity[upper_triangle]
    sorted_values = np.sort(values)
    doubled_ranks = sorted_values.searchsorted(values) + sorted_values.searchsorted(values, "right")
    ranks = np.zeros(similarity.shape, np.float32)
    ranks[upper_triangle] = doubled_ranks - len(values)
    return ranks + ranks.T
