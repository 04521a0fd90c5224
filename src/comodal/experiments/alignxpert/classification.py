"""Figure 6: a small network on all the views of each space."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import polars as pl

from comodal.errors import ComodalError, UnknownNameError
from comodal.experiments.alignxpert.data_set import MultiViewDataSet, compare_spaces
from comodal.experiments.charts import plot_bars
from comodal.experiments.results import ExperimentResult
from comodal.progress import track_progress
from comodal.spaces.evaluation.retrieval import disable_logging

_METRICS = ("accuracy", "micro_f1", "macro_f1", "auroc")
_BASELINE = "majority class"


def find_label_column(data_set: MultiViewDataSet) -> str:
    """Return the column of the items' table that holds the classes."""
    columns = [name for name in data_set.train.items.columns if name != "id" and name in data_set.test.items]
    requested = data_set.options.label
    if requested is None and len(columns) != 1:
        raise ComodalError(
            f"the items in {data_set.directory} have the columns {columns}; choose one with --label"
        )
    if requested is not None and requested not in columns:
        raise UnknownNameError(f"column of {data_set.options.items}", requested, columns)
    return requested or columns[0]


def compare_classifiers(data_set: MultiViewDataSet, column: str) -> ExperimentResult:
    """Figure 6: train on `column` of the training items in each space, and score the test items."""
    options = data_set.options
    labels = [split.items.select("id", label=column) for split in (data_set.train, data_set.test)]
    test_key = {"test": data_set.test.cache_key, "labels": [table.rows() for table in labels]}
    trial_seeds = [
        (name, options.seed + trial) for name in options.space_names for trial in range(options.trials)
    ]
    trials = pl.concat(
        data_set.cache.get_table(
            "classifier-trial",
            data_set.build_cache_key(name) | test_key | {"trial": seed},
            partial(_run_trial, data_set, name, labels, seed),
        )
        for name, seed in track_progress("Classifying", trial_seeds, unit="trials")
    )
    classifiers = trials.filter(pl.col("space") != _BASELINE)
    baseline = trials.filter(space=_BASELINE).head(1)
    table = (
        pl.concat([classifiers, baseline])
        .group_by("space", maintain_order=True)
        .agg(pl.len().cast(pl.Int64).alias("trials"), pl.mean(*_METRICS), auroc_deviation=pl.std("auroc"))
    )
    accuracies = {
        name: 100 * np.mean(classifiers.filter(space=name)["is_correct"].to_list(), axis=0)
        for name in options.space_names
    }
    percentages = table.with_columns(pl.col("auroc") * 100).unpivot(
        _METRICS, index="space", value_name="percent"
    )
    error = _compute_chance_error(labels[1]["label"])
    above_chance = table.filter(pl.col("auroc") > 0.5 + 2 * error)["space"]
    conclusion = (
        f"Above it by two errors: {', '.join(above_chance)}" if len(above_chance) else "No space beats chance"
    )
    notes = [
        f"Predicting {column!r} for the test items, as a mean over the network's seeds. The AUROC of chance "
        f"is 0.5, with a sampling error of {error:.3f} on these items. {conclusion}.",
        "A difference is in points of accuracy. Its 95% interval resamples the test items, so it leaves out "
        "the choice of training items.",
        "The paper reports that AlignXpert, in 2,038 dimensions, gains very little over the image space and "
        "much over the text space.",
        data_set.describe(),
    ]
    figure = plot_bars(percentages, "variable", "percent", series="space", baseline=_BASELINE)
    tables = {"metrics": table, "differences": compare_spaces(accuracies, options.seed)}
    return ExperimentResult("Classification", notes, tables, [figure])


def _run_trial(data_set: MultiViewDataSet, name: str, labels: list[pl.DataFrame], seed: int) -> pl.DataFrame:
    """Return the metrics of one network and of the baseline, with the network's `is_correct` by item id."""
    training_views = {view: data_set.train.views[view] for view in data_set.test.views}
    space = data_set.get_space(name)
    # The first trial has logged what every other one would repeat.
    is_first = (name, seed) == (data_set.options.space_names[0], data_set.options.seed)
    with nullcontext() if is_first else disable_logging():
        predictions, metrics = space.classify(
            training_views, labels=labels[0], test=data_set.test.views, test_labels=labels[1], seed=seed
        )
    if metrics is None:
        raise ComodalError(f"no test item in {data_set.directory} has a class in {data_set.options.items}")
    scored = predictions.drop_nulls("truth").sort("id")
    is_correct = pl.lit((scored["label"] == scored["truth"]).implode()).first()
    return metrics.select(*_METRICS, space=pl.col("model").replace("head", name), is_correct=is_correct)


def _compute_chance_error(classes: pl.Series) -> float:
    """Return the Mann-Whitney standard error of a random AUROC, for the rarest class against the rest."""
    sizes = classes.drop_nulls().unique_counts().to_numpy()
    positives = sizes.min()
    negatives = max(sizes.sum() - positives, 1)
    return float(((positives + negatives + 1) / (12 * positives * negatives)) ** 0.5)
