"""Measure fits and audits on real vectors with a fraction of the training pairs mismatched.

    COMODAL_DATA=... python benchmarks/quality/mismatches.py [flickr8k] [digits]

The second view's rows are permuted among a random fraction of the items. The test rows are unchanged.
"""

import sys
from collections.abc import Iterator

import numpy as np
import polars as pl
from sklearn.metrics import roc_auc_score
from spaces import PHOTOS, load_views

import comodal
from comodal.cli.output import show

VIEW_NAMES = {"flickr8k": PHOTOS, "digits": ("fou", "pix")}


def permute_rows(rows: np.ndarray, fraction: float, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return `rows` with `fraction` of them permuted, and the mask of those."""
    moved = np.random.default_rng(seed).permutation(len(rows))[: round(fraction * len(rows))]
    order = np.arange(len(rows))
    order[moved] = np.roll(moved, 1)
    return rows[order], order != np.arange(len(rows))


def measure_mismatches(name: str) -> Iterator[dict[str, object]]:
    train, test = (load_views(name, split, VIEW_NAMES[name]) for split in ("train", "test"))
    view = VIEW_NAMES[name][1]
    for fraction in (0.2, 0.5, 0.8):
        rows, is_mismatched = permute_rows(train[view], fraction)
        views = {**train, view: rows}
        space, plain = comodal.fit(views), comodal.fit(views, discount_mismatches=False)
        audited = comodal.audit(views).sort(pl.col("id").cast(int))
        yield {
            "data": name,
            "mismatched": fraction,
            "estimated": space.record["mismatches"]["fraction"],
            "mean_recall": space.evaluate(test)["mean_recall"][-1],
            "undiscounted": plain.evaluate(test)["mean_recall"][-1],
            "auroc": f"{roc_auc_score(is_mismatched, audited['suspicion']):.3f}",
            "flagged_precision": is_mismatched[audited["flagged"]].mean(),
            "flagged_recall": audited["flagged"].filter(is_mismatched).mean(),
        }


if __name__ == "__main__":
    show(pl.DataFrame([row for name in sys.argv[1:] or VIEW_NAMES for row in measure_mismatches(name)]))
