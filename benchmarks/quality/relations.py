"""How often `relations`, the lower ranks of `words`, and `related` are right.

    COMODAL_DATA=... python benchmarks/quality/relations.py

The simulated scenes have known answers. The real ones are judged by model_labelled_relations.toml.
"""

import os
import tomllib
from pathlib import Path

import numpy as np
import polars as pl

import comodal
from comodal.cli.output import show
from comodal.experiments.household import list_true_relations, simulate

JUDGED = tomllib.loads(Path(__file__).with_name("model_labelled_relations.toml").read_text())
KEY = ["label", "relation", "name"]


def learn_graph(name):
    path = Path(os.environ["COMODAL_DATA"]) / "scenes" / f"{name}.jsonl.gz"
    return comodal.ConceptGraph().update(comodal.read_scenes(path))


def judge_relation(label, name):
    """What a word is to a COCO label: "other name", "narrower word" or "companion"."""
    coco = JUDGED["coco"]
    for relation, stems in (
        ("other name", [label, *coco["names"].get(label, [])]),
        ("narrower word", coco["kinds"].get(label, [])),
    ):
        if any(name in (stem, f"{stem}s", f"{stem}es") for stem in stems):
            return relation
    return "companion"


def measure_simulated(seeds=5):
    rows = []
    for seed in range(seeds):
        relations = comodal.ConceptGraph().update(simulate(4000, seed)).relations(k=20).select(KEY)
        both = relations.with_columns(listed=1).join(
            list_true_relations().with_columns(known=1), on=KEY, how="full", coalesce=True
        )
        rows.append(both.fill_null(0))
    correct = (pl.col("listed") * pl.col("known")).sum()
    return (
        pl.concat(rows)
        .group_by("relation")
        .agg(precision=100 * correct / pl.sum("listed"), recall=100 * correct / pl.sum("known"))
        .sort("relation")
    )


def measure_coco_relations(graph):
    """What the words listed under each relation are judged to be."""
    relations = graph.relations().filter(pl.col("relation") != "name")
    judged = pl.Series(
        [judge_relation(label, name) for label, name in relations.select("label", "name").rows()]
    )
    percentages = {kind: 100 * (pl.col("judged") == kind).mean() for kind in judged.unique().sort()}
    return (
        relations.with_columns(judged=judged)
        .group_by("relation")
        .agg(listed=pl.len(), **percentages)
        .sort("relation")
    )


def measure_lower_ranks(graph):
    """The percentage of ranks 2 and 3 that name the label or a kind of it."""
    rows = []
    for score in ("explain-away", "cross"):
        lower = graph.words(k=3, score=score).filter(pl.col("rank") > 1).select("label", "word").rows()
        rows.append(
            (score, 100 * np.mean([judge_relation(label, word) != "companion" for label, word in lower]))
        )
    return pl.DataFrame(rows, schema=["score", "names at ranks 2 and 3"], orient="row")


def measure_audiocaps_hierarchy(graph):
    pairs = graph.relations(k=100).filter(relation="narrower label").select("label", "name").rows()
    correct = [narrow in JUDGED["audiocaps"]["narrower"].get(broad, []) for broad, narrow in pairs]
    return pl.DataFrame({"narrower labels listed": len(pairs), "right": 100 * np.mean(correct)})


def measure_common_neighbours(graph):
    """The percentage of the top ten that are among the ten commonest words, or the commonest label."""
    counts = graph.counts
    words = {counts.words[index] for index in np.argsort(-counts.word_occurrences)[:10]}
    label = counts.labels[counts.label_scenes.argmax()]
    names = graph.words(k=1, phrases=False)["word"].unique()
    rows = []
    for score in ("correlation", "paper"):
        near = pl.concat(graph.related(word=name, score=score) for name in names)["name"]
        first = [graph.related(label=other, k=1, score=score)["name"][0] for other in counts.labels]
        rows.append((score, 100 * near.is_in(words).mean(), 100 * np.mean([name == label for name in first])))
    return pl.DataFrame(rows, schema=["score", "commonest words", f"{label} comes first"], orient="row")


if __name__ == "__main__":
    coco = learn_graph("coco")
    for title, table in {
        "simulated scenes": measure_simulated(),
        "coco: relations": measure_coco_relations(coco),
        "coco: words": measure_lower_ranks(coco),
        "audiocaps: labels": measure_audiocaps_hierarchy(learn_graph("audiocaps")),
        "coco: related": measure_common_neighbours(coco),
    }.items():
        print(f"\n{title}")
        show(table)
