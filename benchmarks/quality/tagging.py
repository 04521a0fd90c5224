"""Measure tagging on real scenes, and print one table.

    COMODAL_DATA=... python benchmarks/quality/tagging.py [NAME...]

A data set with a published split uses it. Otherwise every fifth scene is tagged by a graph of the others.
For each band of scores, the table has the share of tags that are right minus their mean score, in points.
"""

import os
import sys
from itertools import pairwise
from pathlib import Path

import polars as pl

import comodal
from comodal.cli.output import show

SCENES = Path(os.environ["COMODAL_DATA"]) / "scenes"
NAMES = ("banking77", "reuters", "goemotions", "coco-val", "coco-chinese", "audiocaps")
BANDS = (0.1, 0.3, 0.5, 0.7, 0.9, 1.0)


def load_split(name: str) -> tuple[pl.DataFrame, pl.DataFrame]:
    if (SCENES / f"{name}-train.jsonl.gz").exists():
        return pl.read_ndjson(SCENES / f"{name}-train.jsonl.gz"), pl.read_ndjson(
            SCENES / f"{name}-test.jsonl.gz"
        )
    scenes = comodal.read_scenes(SCENES / f"{name}.jsonl.gz").collect()
    is_test = pl.int_range(pl.len()) % 5 == 0
    return scenes.filter(~is_test), scenes.filter(is_test)


def measure_tagging(name: str) -> dict[str, object]:
    train, test = load_split(name)
    row: dict[str, object] = {"scenes": name}
    for prefix, tagger in (("counts ", False), ("", True)):
        graph = comodal.ConceptGraph(tagger=tagger).update(train)
        overall = graph.evaluate_tagging(test).row(0, named=True)
        row |= {f"{prefix}P@1": overall["precision_at_1"], f"{prefix}mAP": overall["average_precision"]}
    tags = graph.tag(test, k=100, min_score=BANDS[0]).join(test, "id")
    for low, high in pairwise(BANDS):
        band = tags.filter(pl.col("score").is_between(low, high, "right"))
        errors = band.select(pl.col("labels").list.contains(pl.col("label")) - pl.col("score"))
        row[f"to {high}"] = 100 * errors.to_series().mean()
    other_texts = load_split("banking77" if name == "reuters" else "reuters")[1].head(500)
    row["off-topic median"] = graph.tag(other_texts, k=1)["score"].median()
    return row


if __name__ == "__main__":
    show(pl.DataFrame(list(map(measure_tagging, sys.argv[1:] or NAMES))))
