"""Compare the default naming score with Equation 2: on whole data sets, small samples and noisy labels.

COMODAL_DATA=... python benchmarks/quality/naming.py
"""

import os
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

import comodal
from comodal.cli.output import show

DATA_SETS = {
    "coco": ["coco"],
    "audiocaps": ["audiocaps"],
    "reuters": ["reuters-train", "reuters-test"],
    "banking77": ["banking77-train", "banking77-test"],
    "goemotions": ["goemotions-train", "goemotions-test"],
    "coco-chinese": ["coco-chinese"],
}
SAMPLE_SEEDS = range(100, 105)
CHINESE_NAMES = tomllib.loads(
    Path(__file__).with_name("model_labelled_chinese_names.toml").read_text("utf-8")
)
STOP_WORDS = set("about after and by for into my not of on or to up via".split())  # noqa: SIM905


def add_label_noise(scenes: pl.DataFrame, seed: int) -> pl.DataFrame:
    """Imitate a detector: miss 30% of labels, mistake 5% for a fixed other one, add one to 30% of scenes."""
    rng, occurrences = np.random.default_rng(seed), scenes["labels"].explode().drop_nulls().to_list()
    names = sorted(set(occurrences))
    mistaken = dict(zip(names, rng.choice(names, len(names)).tolist(), strict=True))
    label_lists = []
    for labels in scenes["labels"].to_list():
        detected = {label for label in labels if rng.random() > 0.3}
        detected |= {mistaken[label] for label in labels if rng.random() < 0.05}
        if rng.random() < 0.3:
            detected.add(occurrences[rng.integers(len(occurrences))])
        label_lists.append(sorted(detected))
    return scenes.with_columns(labels=pl.Series(label_lists, dtype=pl.List(pl.String)))


def build_gold(name: str, labels: list[str]) -> dict[str, list[str]] | None:
    """Return the correct words of labels that are not spelled as one: any word or character of the name."""
    if name == "banking77":
        return {label: sorted(set(re.findall("[a-z]+", label.lower())) - STOP_WORDS) for label in labels}
    if name == "coco-chinese":
        return {label: list(CHINESE_NAMES[label]) for label in labels if label in CHINESE_NAMES}
    return None


def learn_graphs() -> Iterator[tuple[str, str, comodal.ConceptGraph]]:
    """Yield the data set's name, the variant of its scenes, and their graph."""
    for name, stems in DATA_SETS.items():
        paths = [Path(os.environ["COMODAL_DATA"], "scenes", f"{stem}.jsonl.gz") for stem in stems]
        scenes = comodal.read_scenes(*paths).collect()
        variants = [("all", scenes)]
        for seed in SAMPLE_SEEDS:
            variants.append(("1,000 scenes", scenes.sample(1000, seed=seed)))
            variants.append(("4,000, noisy", add_label_noise(scenes.sample(4000, seed=seed), seed)))
        for variant, sample in variants:
            yield name, variant, comodal.ConceptGraph(phrases=False).update(sample)


def measure_naming(graphs: Iterator[tuple[str, str, comodal.ConceptGraph]]) -> pl.DataFrame:
    """Return each score's top-1, top-3 and top-5 in percent, as means over the samples."""
    tables = [
        graph.evaluate(
            score=["explain-away", "cross"], gold=build_gold(name, graph.counts.labels)
        ).with_columns(data=pl.lit(name), variant=pl.lit(variant))
        for name, variant, graph in graphs
    ]
    means = pl.concat(tables).drop("group").group_by("data", "variant", "score", maintain_order=True).mean()
    accuracies = pl.concat_str(pl.col("top1", "top3", "top5").round(1), separator=", ")
    table = means.select("data", "variant", "score", pl.col("labels").round(), accuracies=accuracies)
    return table.pivot("score", values="accuracies")


if __name__ == "__main__":
    show(measure_naming(learn_graphs()))
