"""Covariates, counts and missing cells. Usage: measurements.py cortex | batches [TRIALS] | missing"""

import logging
import os
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import polars as pl

import comodal


def get_tables() -> Path:
    return Path(os.environ["COMODAL_DATA"]) / "tables"


def measure_cortex(scaling: str = "auto") -> None:
    """Fit raw counts, and transfer cell types from the training cells' RNA to the test cells' ATAC."""
    training, test = (get_tables() / "cortex" / f"{part}.h5mu" for part in ("train", "test"))
    space = comodal.fit({"rna": training, "atac": training}, scaling=scaling)
    recall = space.evaluate({"rna": test, "atac": test})["mean_recall"][-1]
    _, metrics = space.classify({"rna": training}, labels=training, test={"atac": test}, test_labels=test)
    print(f"mean recall {recall:.1f}, accuracy {metrics['accuracy'][0]:.1f}")


def measure_batches(trials: str = "20") -> None:
    """Count the fits that align unrelated views with shared batch and age effects."""
    designs = [
        ("normal", 40, 120, 8),
        ("normal", 200, 20, 4),
        ("normal", 150, 200, 15),
        ("counts", 200, 100, 4),
        ("unequal variances", 150, 20, 4),
    ]
    for kind, item_count, width, batch_count in designs:
        aligned_counts = Counter()
        for seed in range(int(trials)):
            rng = np.random.default_rng(seed)
            batch, age = rng.permutation(item_count) % batch_count, rng.normal(size=item_count)
            design = np.column_stack([np.eye(batch_count)[batch], age])
            views = {name: design @ rng.normal(size=(batch_count + 1, width)) for name in "ab"}
            for name, effects in views.items():
                if kind == "counts":
                    log_rates = 0.4 * effects + rng.normal(1, 1, width) + rng.normal(0, 0.3, (item_count, 1))
                    views[name] = rng.poisson(np.exp(log_rates))
                elif kind == "unequal variances":
                    views[name] = effects + rng.normal(size=effects.shape) * 1.5 ** batch[:, None]
                else:
                    views[name] = effects + rng.normal(size=effects.shape)
            space = comodal.fit(views, covariates=pl.DataFrame({"batch": batch, "age": age}))
            aligned_counts["--covariates"] += space.record["held_out"]["aligned"]
            if kind == "normal":
                residuals = {
                    name: rows - design @ np.linalg.lstsq(design, rows)[0] for name, rows in views.items()
                }
                aligned_counts["least squares"] += comodal.fit(residuals, method="linear").record["held_out"][
                    "aligned"
                ]
        print(
            f"{kind}, {item_count} x {width}, {batch_count} batches: aligned {dict(aligned_counts)}",
            flush=True,
        )


def measure_missing() -> None:
    """Remove 30% of TCGA's cells at random, and compare imputation with column means."""
    rng = np.random.default_rng(0)
    for name in ("mrna", "mirna", "protein"):
        values = np.asarray(comodal.read_view(get_tables() / "tcga" / "train" / f"{name}.csv"))
        is_missing = rng.random(values.shape) < 0.3
        observed = np.where(is_missing, np.nan, values)
        errors = np.asarray(comodal.read_view(observed, impute=True)) - values
        mean_errors = np.nanmean(observed, axis=0) - values
        print(
            f"{name}: R2 {1 - np.mean(errors[is_missing] ** 2) / np.mean(mean_errors[is_missing] ** 2):.2f}"
        )


if __name__ == "__main__":
    logging.getLogger("comodal").setLevel(logging.ERROR)
    measures = {"cortex": measure_cortex, "batches": measure_batches, "missing": measure_missing}
    measures[sys.argv[1]](*sys.argv[2:])
