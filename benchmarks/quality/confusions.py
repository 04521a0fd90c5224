"""How often `find_confusions` ranks first a label that was split in two at random.

COMODAL_DATA=... python benchmarks/quality/confusions.py
"""

import os
from pathlib import Path

import numpy as np
import polars as pl

import comodal

DATA_SETS = ("banking77-train", "reuters-train", "goemotions-train", "coco-val", "audiocaps")
LABEL_SIZES = (20, 30, 40, 50, 100, 300, 1000, 3000)

for name in DATA_SETS:
    scenes = comodal.read_scenes(Path(os.environ["COMODAL_DATA"], "scenes", f"{name}.jsonl.gz")).collect()
    counts = scenes["labels"].explode(empty_as_null=False).value_counts().sort("count", "labels")
    nearest = {int(np.abs(counts["count"].to_numpy().astype(int) - size).argmin()) for size in LABEL_SIZES}
    results = []
    for label, count in counts[sorted(nearest)].rows():
        is_moved = pl.Series(np.random.default_rng(count).random(scenes.height) < 0.5)
        moved_labels = pl.col("labels").list.eval(pl.element().replace(label, "twin"))
        split = scenes.with_columns(pl.when(is_moved).then(moved_labels).otherwise("labels"))
        pairs = [set(row[:2]) for row in comodal.find_confusions(split).rows()]
        rank = pairs.index({label, "twin"}) + 1 if {label, "twin"} in pairs else None
        results.append(f"{count} scenes: rank {rank}")
    print(name, "; ".join(results))
