"""Section 5.3 and Appendix A.2.2, zero-shot learning: Tables 3 and 8 to 11.

A cell is one configuration to measure, and is one row of the published tables.
"""

import polars as pl

from comodal.concepts.embedding.options import EmbeddingOptions
from comodal.errors import ComodalError
from comodal.experiments.concepts.study import ConceptStudy, read_published_table
from comodal.experiments.results import ExperimentResult
from comodal.progress import track_progress
from comodal.storage import JsonObject

# Table 11, by number of pairs and method.
_PUBLISHED_MILLISECONDS = {
    (5, "spearman"): 52.25,
    (5, "paper"): 0.18,
    (10, "spearman"): 449887.29,
    (10, "paper"): 0.19,
    (20, "spearman"): 484357.88,
    (20, "paper"): 0.44,
}
_TRIAL_COUNTS_BY_TABLE = {8: 20, 9: 20, 10: 30}
_METHOD_TITLES = {
    "random": "Random",
    "spearman": "Spearman correlation",
    "paper": "The paper's",
    "closed-form": "Our default",
}
_METRIC_COLUMNS = (
    *("trials", "accuracy", "deviation", "error", "chance", "perplexity"),
    *("paper_accuracy", "paper_deviation", "paper_perplexity"),
)
_ACCURACY_CAPTION = (
    "The percentage of hidden pairs that are matched again: its mean, its deviation over the trials, and the "
    "standard error of the mean."
)


def compare_methods(study: ConceptStudy) -> ExperimentResult:
    """Table 3, and the closed form on the same samples of pairs."""
    has_table_3_alignment = pl.col("alignment").is_in([0.0, EmbeddingOptions.alignment])
    cells = _read_cells(10).filter(pl.col("pairs") > 5, has_table_3_alignment)
    closed_form = cells.select("table", "pairs", method=pl.lit("closed-form")).unique(maintain_order=True)
    cells = pl.concat([cells, closed_form], how="diagonal").sort("pairs", maintain_order=True)
    table = _measure_cells(study, cells).select("pairs", "method", *_METRIC_COLUMNS)
    return _build_result(study, "Zero-shot matching", table, _ACCURACY_CAPTION)


def sweep_aggregation(study: ConceptStudy, *, table_number: int) -> ExperimentResult:
    """Table 8, with the protocol "pair", or Table 9, with "strict"."""
    table = _measure_cells(study, _read_cells(table_number)).select("layers", "propagation", *_METRIC_COLUMNS)
    is_strict = table_number == 9
    hidden = "every count of their labels and words with the other kind" if is_strict else "their own count"
    title = f"Layers and propagation, for 10 pairs that lose {hidden}"
    return _build_result(study, title, table, _ACCURACY_CAPTION)


def sweep_alignment(study: ConceptStudy) -> ExperimentResult:
    """Table 10."""
    table = _measure_cells(study, _read_cells(10)).select("pairs", "method", "alignment", *_METRIC_COLUMNS)
    return _build_result(study, "The weight of alignment", table, _ACCURACY_CAPTION)


def measure_matching_time(study: ConceptStudy) -> ExperimentResult:
    """Table 11."""
    cells = _read_cells(10).filter(pl.col("method") != "random", alignment=EmbeddingOptions.alignment)
    published = [_PUBLISHED_MILLISECONDS[key] for key in cells.select("pairs", "method").iter_rows()]
    table = _measure_cells(study, cells.with_columns(paper_milliseconds=pl.Series(published)))
    table = table.select("pairs", "method", "trials", "milliseconds", "paper_milliseconds")
    caption = "The median time of one matching, once the vectors are trained. The paper gives the mean."
    return _build_result(study, "The time to match", table, caption)


def _read_cells(table_number: int) -> pl.DataFrame:
    return read_published_table("zero_shot").filter(table=table_number)


def _measure_cells(study: ConceptStudy, cells: pl.DataFrame) -> pl.DataFrame:
    """Return the `cells` for which the graph has enough correct pairs, with the measured metrics."""
    feasible = cells.filter(pl.col("pairs") <= study.correct_pair_count)
    if feasible.is_empty():
        raise ComodalError(
            f"only {study.correct_pair_count} labels are spelled as a frequent word, and this table hides at "
            f"least {cells.select(pl.min('pairs')).item()}; "
            "lower --min-count, or choose other tables with --only"
        )
    progress = track_progress("zero-shot", feasible.to_dicts(), unit="cells")
    metrics = pl.concat(_measure_cell(study, cell) for cell in progress)
    is_unaligned = (pl.col("method") == "paper") & (pl.col("alignment") == 0)
    method_title = pl.col("method").replace(_METHOD_TITLES)
    return feasible.hstack(metrics).with_columns(
        method=pl.when(is_unaligned).then(pl.lit("w/o L_align")).otherwise(method_title),
        alignment=pl.when(pl.col("method") != "random").then("alignment"),
        error=pl.col("deviation") / pl.col("trials").sqrt(),
        chance=100 / pl.col("pairs"),
    )


def _measure_cell(study: ConceptStudy, cell: JsonObject) -> pl.DataFrame:
    """Run the trials of `cell`, and return one row of metrics."""
    if cell["method"] == "closed-form":
        keywords = study.build_embedding_keywords("closed-form")
    else:
        hyperparameters = {name: cell[name] for name in ("propagation", "layers", "alignment")}
        keywords = study.build_embedding_keywords("paper", **hyperparameters)
    keywords |= {"pairs": cell["pairs"], "protocol": "strict" if cell["table"] == 9 else "pair"}
    trial_count = study.options.trials or _TRIAL_COUNTS_BY_TABLE[cell["table"]]
    trials = pl.concat(study.run_trial(trial_index, **keywords) for trial_index in range(trial_count))
    return trials.filter(method=cell["method"]).select(
        trials=pl.len().cast(pl.Int64),
        accuracy=pl.mean("accuracy"),
        deviation=pl.std("accuracy"),
        perplexity=pl.mean("perplexity"),
        milliseconds=pl.median("milliseconds"),
    )


def _build_result(study: ConceptStudy, title: str, table: pl.DataFrame, caption: str) -> ExperimentResult:
    sampling = (
        f"The pairs are drawn from {study.correct_pair_count:,}; any cell that needs more is left out. Every "
        "cell hides the same pairs in its first trial, and so on, so the cells' errors are not independent."
    )
    return ExperimentResult(title, [caption, study.describe_data(), sampling], {"cells": table})
