"""Retrieval metrics. Ranks start at 1, and an item that ties with a query's partner ranks above it."""

from collections.abc import Sequence

import numpy as np

from comodal.compute.arrays import DeviceArray
from comodal.compute.devices import CPU, Device

RECALL_AT = (1, 5, 10)
# Equal float32 vectors get scores this far apart, because BLAS sums in an order that depends on the row.
TIE_TOLERANCE = 3e-7
_RESAMPLE_COUNT = 2000


def mask_scores_at_least(scores: DeviceArray, partner_scores: DeviceArray) -> DeviceArray:
    """The tie rule: mark the `scores` (queries, items) that equal or exceed `partner_scores` (queries,)."""
    return scores >= (partner_scores - TIE_TOLERANCE)[:, None]


def count_by_row(mask: DeviceArray, device: Device = CPU) -> np.ndarray:
    """Count the true values in each row of `mask`, on its device."""
    if device.xp is not np:
        return device.to_numpy(device.xp.count_nonzero(mask, axis=1))
    # This is several times as fast as `np.count_nonzero`.
    return np.bitwise_count(np.packbits(mask, axis=1)).sum(axis=1, dtype=np.int64)


def compute_partner_ranks(scores: np.ndarray, queries: np.ndarray, partners: np.ndarray) -> np.ndarray:
    """Return the rank of each query's best partner, shape (queries,). Other partners do not count.

    `scores` is (queries, gallery). `queries` and `partners` list the correct (row, column) pairs, at least
    one for every row.
    """
    best_scores = np.full(len(scores), -np.inf, scores.dtype)
    np.maximum.at(best_scores, queries, scores[queries, partners])
    outranks = mask_scores_at_least(scores, best_scores)
    outranks[queries, partners] = False
    return 1 + np.count_nonzero(outranks, axis=1)


def compute_chance_recall(partner_counts: np.ndarray, gallery_size: int, k: int) -> float:
    """Return the recall at `k` of a random ranking, given each query's number of partners in the gallery."""
    draws = np.arange(min(k, gallery_size))
    distinct_counts, query_counts = np.unique(partner_counts, return_counts=True)
    miss_probabilities = np.clip(1 - distinct_counts[:, None] / (gallery_size - draws), 0, None)
    return float(1 - np.average(miss_probabilities.prod(axis=1), weights=query_counts))


def compute_mean_recall(ranks: np.ndarray) -> float:
    """Return the mean of recall at 1, 5 and 10, from 0 to 1."""
    return float(np.mean([ranks <= k for k in RECALL_AT]))


def compute_mean_reciprocal_rank(ranks: np.ndarray) -> float:
    return float(np.mean(1 / ranks))


def compute_recall_interval(ranks: np.ndarray, seed: int = 0) -> tuple[float, float]:
    """Return a 95% bootstrap interval for the mean recall, resampling the queries.

    A query's contribution to the mean takes only four values, so a resample is one multinomial draw.
    """
    hit_counts = sum((ranks <= k).astype(np.int64) for k in RECALL_AT)
    frequencies = np.bincount(hit_counts, minlength=len(RECALL_AT) + 1) / len(ranks)
    resamples = np.random.default_rng(seed).multinomial(len(ranks), frequencies, _RESAMPLE_COUNT)
    recalls = resamples @ np.linspace(0, 1, len(frequencies)) / len(ranks)
    low, high = np.quantile(recalls, [0.025, 0.975])
    return float(low), float(high)


def summarize_ranks(
    ranks: np.ndarray,
    partner_counts: np.ndarray,
    gallery_size: int,
    *,
    ks: Sequence[int] = RECALL_AT,
    seed: int = 0,
) -> dict[str, float]:
    """Return one direction's row of the evaluation table, without the columns `from` and `to`.

    Recalls are percentages. `mean_recall` is always over `RECALL_AT`, and `chance`, `low` and `high`
    refer to it. They come last, because polars prints the last columns however wide the table is.
    """
    low, high = compute_recall_interval(ranks, seed)
    chance_recalls = [compute_chance_recall(partner_counts, gallery_size, k) for k in RECALL_AT]
    return {
        "queries": len(ranks),
        "gallery": int(gallery_size),
        "median_rank": float(np.median(ranks)),
        "mrr": compute_mean_reciprocal_rank(ranks),
        **{f"R@{k}": 100 * float(np.mean(ranks <= k)) for k in ks},
        "mean_recall": 100 * compute_mean_recall(ranks),
        "low": 100 * low,
        "high": 100 * high,
        "chance": 100 * float(np.mean(chance_recalls)),
    }


def compute_discounts(ranks: np.ndarray) -> np.ndarray:
    """Return the weight of each of `ranks` in discounted cumulative gain, whose gains are the grades."""
    return 1 / np.log2(ranks + 1.0)


def compute_ndcg(grades: np.ndarray, results: np.ndarray) -> np.ndarray:
    """Return each query's nDCG at k, from `grades` (queries, items) and the columns `results` (queries, k).

    Every query must have a positive grade.
    """
    k = results.shape[1]
    discounts = compute_discounts(np.arange(1, k + 1))
    ideal_grades = -np.sort(np.partition(-grades, k - 1)[:, :k])
    return (np.take_along_axis(grades, results, 1) @ discounts) / (ideal_grades @ discounts)


def compute_mean_interval(values: np.ndarray, seed: int = 0) -> tuple[float, float]:
    """Return a 95% bootstrap interval for the mean of `values`, one for each query."""
    resamples = np.random.default_rng(seed).choice(values, (_RESAMPLE_COUNT, len(values)))
    low, high = np.quantile(resamples.mean(axis=1), [0.025, 0.975])
    return float(low), float(high)


def compute_precision_recall_f1(
    hit_counts: np.ndarray, result_counts: np.ndarray, relevant_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each query's precision, recall and F1 at k (AlignXpert, section 3.2).

    Args:
        hit_counts: how many of each query's results are relevant.
        result_counts: k, or the gallery's size if that is smaller.
        relevant_counts: how many relevant items the gallery holds.
    """
    f1 = 2 * hit_counts / (result_counts + relevant_counts)
    return hit_counts / result_counts, hit_counts / relevant_counts, f1
