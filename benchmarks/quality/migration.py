"""Measure `--into` on SciFact's test queries beside a scaled rotation, from 1,000 documents as pairs.

COMODAL_DATA=... python benchmarks/quality/migration.py
"""

import os
from pathlib import Path

import numpy as np
import polars as pl
from scipy.linalg import orthogonal_procrustes

import comodal
from comodal.cli.output import show
from comodal.compute.linalg import normalize_rows
from comodal.fitting.migration.strategies import find_top_columns
from comodal.metrics.retrieval import compute_ndcg

DIRECTORY = Path(os.environ["COMODAL_DATA"], "vectors", "scifact")


def load_vectors(encoder: str, name: str) -> np.ndarray:
    return normalize_rows(np.load(DIRECTORY / encoder / f"{name}.npz")["vectors"].astype(np.float32))


def apply_rotation(source: np.ndarray, target: np.ndarray, rows: np.ndarray) -> np.ndarray:
    source_deviations, target_deviations = source - source.mean(axis=0), target - target.mean(axis=0)
    rotation, _ = orthogonal_procrustes(source_deviations, target_deviations)
    scale = np.linalg.norm(target_deviations) / np.linalg.norm(source_deviations)
    return normalize_rows(scale * (rows - source.mean(axis=0)) @ rotation + target.mean(axis=0))


query_ids, document_ids = (comodal.read_view(DIRECTORY / f"e5/{name}.npz") for name in ("queries", "corpus"))
judgments = pl.read_csv(DIRECTORY / "qrels.csv", infer_schema=False)
grades = np.zeros((len(query_ids), len(document_ids)))
grades[query_ids.find_rows(judgments["query"]), document_ids.find_rows(judgments["item"])] = 1
rng = np.random.default_rng(0)
pair_rows, is_reembedded = rng.permutation(len(document_ids))[:1000], rng.random(len(document_ids)) < 0.5
rows = []
for old_encoder, new_encoder in (("minilm", "e5"), ("paraphrase", "minilm"), ("paraphrase", "e5")):
    old, new = load_vectors(old_encoder, "corpus"), load_vectors(new_encoder, "corpus")
    queries = load_vectors(new_encoder, "queries")
    pairs = {"old": old[pair_rows], "new": new[pair_rows]}
    into_old, into_new = (comodal.Aligner(into=view).fit(pairs).space_ for view in pairs)
    mapped_vectors = {
        "--into": (into_old.transform("new", queries), into_new.transform("old", old)),
        "rotation": (
            apply_rotation(pairs["new"], pairs["old"], queries),
            apply_rotation(*pairs.values(), old),
        ),
    }
    for method, (mapped_queries, mapped_index) in mapped_vectors.items():
        query_scores, new_scores = mapped_queries @ old.T, queries @ new.T
        thresholds = np.sort(query_scores)[:, [-100]]
        scores = {
            "old": load_vectors(old_encoder, "queries") @ old.T,
            "mapped queries": query_scores,
            "mapped index": queries @ mapped_index.T,
            "half": np.where(is_reembedded, new_scores, queries @ mapped_index.T),
            "re-ranked": np.where(query_scores >= thresholds, new_scores, -1),
            "new": new_scores,
        }
        results = {name: find_top_columns(values, 10) for name, values in scores.items()}
        row = {name: 100 * compute_ndcg(grades, columns).mean() for name, columns in results.items()}
        row["re-embedded %"] = 100 * is_reembedded[results["half"]].mean()
        rows.append({"change": f"{old_encoder} to {new_encoder}", "method": method, **row})
show(pl.DataFrame(rows))
