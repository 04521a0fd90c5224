"""Whether an alignment without pairs succeeded. No recall can be measured, so two indirect checks decide."""

from collections.abc import Sequence

import numpy as np

from comodal.compute.linalg import EPSILON, normalize_rows
from comodal.storage import JsonObject

ALIGNED = "aligned"
RESTARTS_DISAGREE = "restarts disagree"
DISTRIBUTIONS_DIFFER = "distributions differ"
# Text encoders reach 0.85 or more on 2,000 rows each. Photos and captions stay below 0.1.
MIN_AGREEMENT = 0.6
MIN_OVERLAP = 0.4
_MIN_OVERLAP_Z_SCORE = 6
_SAMPLE_ROWS = 1000


def evaluate_rotations(
    source: np.ndarray, target: np.ndarray, rotations: Sequence[np.ndarray], rng: np.random.Generator
) -> JsonObject:
    """Return the `agreement`, `overlap` and `status` of the first of the results of `search_rotations`."""
    source, target = (
        normalize_rows(rows[-2 * _SAMPLE_ROWS :, : len(rotations[0])]) for rows in (source, target)
    )
    mapped = source @ rotations[0]
    agreements = [_compute_agreement(mapped, source @ rotation) for rotation in rotations[1:]]
    agreement = sorted(agreements)[-2]  # one other restart may reach the same local optimum by chance
    overlap = _compute_overlap(mapped, target, rng)
    status = ALIGNED
    if agreement < MIN_AGREEMENT:
        status = RESTARTS_DISAGREE
    elif overlap < MIN_OVERLAP:
        status = DISTRIBUTIONS_DIFFER
    return {"agreement": round(agreement, 3), "overlap": round(overlap, 3), "status": status}


def _compute_agreement(left: np.ndarray, right: np.ndarray) -> float:
    """Return the R@1 between two rotations of the same unit rows (n, k).

    Their mean cosine would be high even if the rotations agreed only on a few large clusters.
    """
    nearest_indices = (left @ right.T).argmax(axis=1)
    return float(np.mean(nearest_indices == np.arange(len(left))))


def _compute_overlap(mapped: np.ndarray, target: np.ndarray, rng: np.random.Generator) -> float:
    """Return how near the unit rows `mapped` are to their nearest neighbours among those of `target`.

    At 1 they are as near as other rows of `target`. At 0 they are as near as rows with random signs, which
    keep the spectrum and nothing else. In few dimensions, restarts agree even on unrelated views.
    """
    gallery, other_rows = np.array_split(target, 2)

    def compute_nearest_cosines(queries: np.ndarray) -> np.ndarray:
        return (queries @ gallery.T).max(axis=1)

    null_cosines = compute_nearest_cosines(other_rows * rng.choice(np.float32([-1, 1]), other_rows.shape))
    null_mean = float(null_cosines.mean())
    mapped_gain = float(compute_nearest_cosines(mapped).mean()) - null_mean
    own_gain = float(compute_nearest_cosines(other_rows).mean()) - null_mean
    # A sample without structure has no gain of its own, and its overlap must not be a ratio of noise.
    min_gain = _MIN_OVERLAP_Z_SCORE * float(null_cosines.std()) / len(null_cosines) ** 0.5
    return float(np.clip(mapped_gain / max(own_gain, min_gain / MIN_OVERLAP, EPSILON), 0, 1))


def list_alignment_warnings(record: JsonObject) -> list[str]:
    """Return a warning for each failure among the `alignments` of a space's `record`, if it has them."""
    warnings = []
    for alignment in record.get("alignments", ()):
        if alignment["status"] == ALIGNED:
            continue
        metric, minimum = "overlap", MIN_OVERLAP
        if alignment["status"] == RESTARTS_DISAGREE:
            metric, minimum = "agreement", MIN_AGREEMENT
        warnings.append(
            f"{alignment['from']!r} did not align with {alignment['to']!r}: the {alignment['status']} "
            f"({metric} {alignment[metric]:.2f}, below {minimum}); --unpaired needs encoders of one "
            "modality on similar items, so add rows or give some pairs"
        )
    return warnings
