"""Measure concept vectors and the audit on real scenes, and print one table.

    COMODAL_DATA=... python benchmarks/quality/concepts.py [zero-shot] [apart] [names] [audit] [paper]

Without arguments it runs all but `paper`, which trains 40 times.
"""

import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.metrics import roc_auc_score

import comodal
from comodal.cli.output import show
from comodal.concepts.counting.tokenizers import tokenize
from comodal.concepts.lexicon.evaluation import find_one_word_pairs
from comodal.concepts.zero_shot import find_correct_pairs

Row = tuple[str, str, float]


@cache
def load_scenes(name: str) -> pl.DataFrame:
    return comodal.read_scenes(Path(os.environ["COMODAL_DATA"], "scenes", f"{name}.jsonl.gz")).collect()


def learn_graph(data: pl.DataFrame) -> comodal.ConceptGraph:
    return comodal.ConceptGraph(phrases=False).update(data)


@cache
def get_graph(name: str) -> comodal.ConceptGraph:
    return learn_graph(load_scenes(name))


def measure_matching_apart(name: str, trials: int = 30, pairs: int = 20, min_shared: int = 5) -> float:
    """The accuracy of `match` when no hidden label meets any text, and no hidden word any label.

    Each scene with a hidden label or word is split in two: its labels alone, and its texts alone.
    """
    data, counts = load_scenes(name), get_graph(name).counts
    tokens = tokenize(data["texts"].list.join(" "))
    pool, hits = find_correct_pairs(counts, min_shared=min_shared), []
    for trial in range(trials):
        sampled_pairs = np.random.default_rng(trial).choice(pool, pairs, replace=False)
        truth = {counts.labels[label]: counts.words[word] for label, word in sampled_pairs}
        has_hidden_name = _contains_any(data["labels"], list(truth)) | _contains_any(
            tokens, list(truth.values())
        )
        apart = data.filter(has_hidden_name)
        learned = (
            learn_graph(data.filter(~has_hidden_name))
            .update(apart.select("labels"))
            .update(apart.select("texts"))
        )
        hits += [truth[label] == word for label, word, _ in learned.match(truth, truth.values()).rows()]
    return 100 * float(np.mean(hits))


def _contains_any(lists: pl.Series, names: list[str]) -> pl.Series:
    return lists.list.eval(pl.element().is_in(names)).list.any()


def measure_nearest_names(name: str, k: int) -> float:
    """How often a one-word label's spelling, or that plus s or es, is among its `k` nearest words."""
    matches = get_graph(name).embed().search("label", "word", k=k)
    nearest = dict(matches.group_by("query").agg("item").rows())
    pairs = find_one_word_pairs(get_graph(name).counts)
    return 100 * float(np.mean([bool({w, f"{w}s", f"{w}es"} & set(nearest[label])) for label, w in pairs]))


def swap_label_sets(name: str, seed: int, fraction: float = 0.05) -> pl.DataFrame:
    """Scenes of which a fraction have had their label sets rotated. The column `bad` marks those."""
    data = load_scenes(name)
    selected = np.random.default_rng(seed).choice(data.height, round(fraction * data.height), replace=False)
    source = np.arange(data.height)
    source[selected] = np.roll(selected, 1)
    return data.with_columns(
        id=pl.int_range(pl.len()).cast(pl.String),
        labels=data["labels"].gather(source),
        bad=source != np.arange(data.height),
    )


def audit_swaps(name: str, seeds: int = 10) -> dict[str, float]:
    """Means over the seeds: the AUROC, and the percentages flagged of swapped and of other scenes."""
    metrics = []
    for seed in range(seeds):
        data = swap_label_sets(name, seed)
        table = comodal.audit(data).join(data.select("id", "bad"), "id")
        flagged = [100 * table.filter(pl.col("bad") == bad)["flagged"].mean() for bad in (True, False)]
        metrics.append([roc_auc_score(table["bad"], table["suspicion"].fill_null(0)), *flagged])
    return dict(
        zip(("AUROC", "% of swapped flagged", "% of others flagged"), np.mean(metrics, 0), strict=True)
    )


def measure_zero_shot(name: str, **options: object) -> Iterator[Row]:
    for protocol in ("pair", "strict"):
        for row in get_graph(name).zero_shot(protocol=protocol, **options).iter_rows(named=True):
            title = f"zero-shot, {protocol}, {row['method']}" + (
                ", any pair" if "min_shared" in options else ""
            )
            yield title, name, row["accuracy"]
            yield f"{title}: deviation", name, row["deviation"]
            if row["perplexity"] is not None:
                yield f"{title}: perplexity", name, row["perplexity"]


def measure_all(parts: list[str]) -> Iterator[Row]:
    for name in ("coco", "audiocaps"):
        if "zero-shot" in parts:
            yield from measure_zero_shot(name)
            yield from measure_zero_shot(name, min_shared=0, baselines=())
        if "apart" in parts:
            yield "match, kept apart", name, measure_matching_apart(name)
            if name == "audiocaps":
                yield "match, kept apart, any pair", name, measure_matching_apart(name, min_shared=0)
        if "names" in parts:
            yield from ((f"name among the nearest {k}", name, measure_nearest_names(name, k)) for k in (1, 5))
    for name in ("coco-val", "audiocaps"):
        if "audit" in parts:
            yield (
                "audit, % flagged as published",
                name,
                100 * comodal.audit(load_scenes(name))["flagged"].mean(),
            )
            metrics = audit_swaps(name)
            yield from ((f"audit, {title}", name, value) for title, value in metrics.items())
    if "paper" in parts:
        yield from measure_zero_shot("coco-val", method="paper", min_count=20, trials=10)


if __name__ == "__main__":
    requested = sys.argv[1:] or ["zero-shot", "apart", "names", "audit"]
    show(pl.DataFrame(list(measure_all(requested)), ["measure", "scenes", "value"], orient="row"))
