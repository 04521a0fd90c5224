"""Measure fits to views that already share a space, beside their plain cosine.

COMODAL_DATA=... python benchmarks/quality/shared_columns.py
"""

import polars as pl
from spaces import PHOTOS, load_views

import comodal
from comodal.cli.output import show

train, test = (load_views("flickr8k-siglip", split, PHOTOS) for split in ("train", "test"))
rows = []
for pair_count in (20, 100, 500):
    space = comodal.fit({view: vectors[:pair_count] for view, vectors in train.items()})
    recalls = space.evaluate(test).select("cosine_mean_recall", "mean_recall").row(-1, named=True)
    rows.append({"pairs": pair_count, **recalls, "chosen": str(space.record["chosen"])})
show(pl.DataFrame(rows))
