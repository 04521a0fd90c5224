"""Classification metrics, from 0 to 1. Classes are indices from 0."""

import numpy as np


def compute_accuracy(truth: np.ndarray, predicted: np.ndarray) -> float:
    return float(np.mean(truth == predicted))


def compute_wilson_interval[T: (float, np.ndarray)](fraction: T, count: T, z: float = 1.96) -> tuple[T, T]:
    """Return the Wilson (1927) interval of a `fraction` of `count` trials, by default at 95% confidence."""
    centre = fraction + z**2 / (2 * count)
    margin = z * (fraction * (1 - fraction) / count + (z / (2 * count)) ** 2) ** 0.5
    return (centre - margin) / (1 + z**2 / count), (centre + margin) / (1 + z**2 / count)


def compute_effective_count(is_correct: np.ndarray, groups: np.ndarray) -> float:
    """Return how many independent trials `is_correct` equals, if those with equal `groups` are dependent.

    That is their count over the design effect (Kish 1965), and lies between the counts of groups and trials.
    """
    _, group_indices = np.unique(groups, return_inverse=True)
    deviations = is_correct - is_correct.mean()
    group_sums = np.bincount(group_indices, deviations)
    count = len(groups) * (deviations @ deviations) / max(group_sums @ group_sums, 1e-12)
    return float(np.clip(count, len(group_sums), len(groups)))


def compute_f1_scores(truth: np.ndarray, predicted: np.ndarray) -> tuple[float, float]:
    """Return micro and macro F1, over the classes that are true or predicted at least once."""
    totals = np.bincount(np.concatenate([truth, predicted]))
    true_positives = np.bincount(truth[truth == predicted], minlength=len(totals))
    class_scores = 2 * true_positives[totals > 0] / totals[totals > 0]
    return float(2 * true_positives.sum() / totals.sum()), float(class_scores.mean())


def compute_binary_auroc(is_positive: np.ndarray, scores: np.ndarray) -> float:
    """Return the probability that a positive scores above a negative. A tie counts a half."""
    positives, negatives = scores[is_positive], np.sort(scores[~is_positive])
    below_counts = np.searchsorted(negatives, positives, "left")
    at_most_counts = np.searchsorted(negatives, positives, "right")
    return float((below_counts + at_most_counts).mean() / (2 * len(negatives)))


def compute_auroc(truth: np.ndarray, scores: np.ndarray) -> float | None:
    """Return the mean one-against-rest AUROC of `scores` (items, classes).

    A class counts if it has a column, and items both in and out of it. With no such class, return None.
    """
    classes, sizes = np.unique(truth, return_counts=True)
    scorable = classes[(classes < scores.shape[1]) & (sizes < len(truth))]
    areas = [compute_binary_auroc(truth == index, scores[:, index]) for index in scorable]
    return float(np.mean(areas)) if areas else None
