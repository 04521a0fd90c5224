"""Plant single label errors in real scenes, and measure how `audit` and two peers rank them.

    COMODAL_DATA=... python benchmarks/quality/label_errors.py [NAME...]

In up to 10,000 scenes, 2% lose one of several labels, 2% gain one, and 2% have one replaced. Single-label
data only has replacements. New labels are drawn by frequency. The data's own errors count as false alarms.
"""

import os
import runpy
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
from cleanlab import rank
from cleanlab.multilabel_classification import rank as multilabel_rank
from sklearn.metrics import average_precision_score

import comodal
from comodal.cli.output import show
from comodal.concepts.audit.pipeline import run_audit

NAMES = ("banking77-train", "reuters-train", "goemotions-train", "coco-val")
BANDS = (0.1, 0.3, 0.5, 0.7, 0.9)
predict_labels = runpy.run_path(str(Path(__file__).parents[1] / "peers/audit_logistic.py"))["predict_labels"]

# For each scene and label, the score of its being missing or wrong; and for each scene, of any error.
type Scores = tuple[np.ndarray, np.ndarray]


def plant_errors(name: str) -> pl.DataFrame:
    """Return scenes whose ids are row indices. The column `truth` has their published labels."""
    path = Path(os.environ["COMODAL_DATA"], "scenes", f"{name}.jsonl.gz")
    scenes, rng = comodal.read_scenes(path).collect().head(10_000), np.random.default_rng(0)
    label_lists = scenes["labels"].list.unique(maintain_order=True).to_list()
    pool = [label for labels in label_lists for label in labels]
    sizes = np.array(list(map(len, label_lists)))
    kinds = [(True, False, 2), (False, True, 1), (True, True, 1)] if sizes.max() > 1 else [(True, True, 1)]
    for drops, adds, min_size in kinds:
        for row in rng.choice(np.flatnonzero(sizes >= min_size), scenes.height // 50, replace=False):
            labels, sizes[row] = label_lists[row], 0
            while (new_label := pool[rng.integers(len(pool))]) in labels:
                pass
            if drops:
                labels.pop(rng.integers(len(labels)))
            if adds:
                labels.append(new_label)
    ids = pl.int_range(pl.len()).cast(pl.String)
    return scenes.select("texts", id=ids, labels=pl.Series(label_lists), truth="labels")


def score_with_peers(presence: np.ndarray, probabilities: np.ndarray) -> Iterator[tuple[str, Scores]]:
    errors = np.where(presence, 1 - probabilities, probabilities)
    yield "logistic regression", (errors, errors.max(axis=1))
    label_lists = [np.flatnonzero(row).tolist() for row in presence]
    qualities = multilabel_rank.get_label_quality_scores_per_class(
        label_lists, probabilities, adjust_pred_probs=True
    )
    if (presence.sum(axis=1) == 1).all():
        normalized = probabilities / probabilities.sum(axis=1, keepdims=True)
        scene_qualities = rank.get_label_quality_scores(presence.argmax(axis=1), normalized)
    else:
        scene_qualities = multilabel_rank.get_label_quality_scores(label_lists, probabilities)
    yield "cleanlab", (1 - qualities, 1 - scene_qualities)


def measure(name: str) -> tuple[list[dict], pl.DataFrame]:
    """Return each method's average precisions, and the audit's fixes with the column `is_planted`."""
    scenes = plant_errors(name)
    names, presence, probabilities = predict_labels(scenes)
    presence = presence > 0
    is_error = presence != np.array([np.isin(names, labels) for labels in scenes["truth"].to_list()])
    with run_audit(scenes.drop("truth"), min_score=0) as tables:
        audited, fixes = pl.concat(tables.scenes), pl.concat(tables.fixes)
    rows = fixes["id"].cast(int).to_numpy()
    errors, is_planted = np.zeros(presence.shape), np.ones(fixes.height, bool)
    for labels in (fixes["label"], fixes["new_label"].fill_null(fixes["label"])):
        cells = rows, np.searchsorted(names, labels.to_list())
        np.maximum.at(errors, cells, fixes["score"].to_numpy())
        is_planted &= is_error[cells]
    suspicions = audited.sort(pl.col("id").cast(int))["suspicion"].fill_null(0).to_numpy()
    methods = [("comodal", (errors, suspicions)), *score_with_peers(presence, probabilities)]
    results = [
        {
            "scenes": name,
            "method": method,
            "missing": 100 * average_precision_score(is_error[~presence], scores[~presence]),
            "wrong": 100 * average_precision_score(is_error[presence], scores[presence]),
            "any": 100 * average_precision_score(is_error.any(axis=1), scene_scores),
        }
        for method, (scores, scene_scores) in methods
    ]
    return results, fixes.select("score", scenes=pl.lit(name), is_planted=is_planted)


if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)
    results, all_fixes = zip(*map(measure, sys.argv[1:] or NAMES), strict=True)
    show(pl.concat(map(pl.DataFrame, results)))
    listed = pl.concat(all_fixes).filter(pl.col("score") >= BANDS[0])
    banded = listed.with_columns(band=np.take(BANDS, np.digitize(listed["score"], BANDS) - 1))
    for keys in (["scenes", "band"], ["band"]):
        show(banded.group_by(keys).agg(pl.len(), pl.mean("score", "is_planted")).sort(keys))
