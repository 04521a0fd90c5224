"""Section 4.2's retrieval with the prompts of Appendix E: Figures 3, 4 and 5."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import polars as pl

from comodal.data.columns import find_column
from comodal.data.view import View
from comodal.errors import ComodalError, UnknownNameError
from comodal.experiments.alignxpert.data_set import (
    MultiViewDataSet,
    compare_spaces,
    prepend_column,
    read_vectors,
)
from comodal.experiments.charts import plot_bars, plot_radar
from comodal.experiments.results import ExperimentResult
from comodal.io.inputs import to_table
from comodal.spaces.space import Space

# By the appendix's table of prompts: the task, and its k.
TASKS = {"1": ("image retrieval", 25), "2": ("text retrieval", 150)}
_COLUMNS = ("text", "table", "relevant_column", "relevant_value")
_METRICS = ("precision", "recall", "f1")
_CHANCE = "chance"
_STATEMENTS_TASK = "text retrieval, no negations"
_FIGURE_4_PROMPT = "(?i)bug.*yellow"
_FIGURE_4_RESULTS = 10


@dataclass(frozen=True)
class Prompts:
    """queries.csv and its vectors. A prompt's answers have its `relevant_value` in its `relevant_column`.

    With a `pattern`, the column holds text, and the value is 1 where that regular expression matches, else 0.
    """

    data_set: MultiViewDataSet
    table: pl.DataFrame
    vectors: View

    @classmethod
    def read(cls, data_set: MultiViewDataSet) -> Prompts:
        if not {"image", "text"} <= data_set.test.views.keys():
            raise ComodalError(
                f"--retrieval needs the test views image and text, got {[*data_set.test.views]}"
            )
        path = data_set.directory / "queries.csv"
        table = to_table(path, expected=_COLUMNS)
        names = {find_column(table.columns, [name]) or name: name for name in (*_COLUMNS, "pattern")}
        table = table.rename(names, strict=False)
        if not set(_COLUMNS) <= set(table.columns):
            raise ComodalError(f"{path} has the columns {table.columns}; it needs {', '.join(_COLUMNS)}")
        if "pattern" not in table.columns:
            table = table.with_columns(pattern=None)
        table = table.select(pl.col(*_COLUMNS, "pattern").cast(pl.String))
        table = table.with_columns(pl.col("table").str.strip_suffix(".0"))
        for row, (text, task, column, _, pattern) in enumerate(table.iter_rows(), 1):
            if text is None or task not in TASKS or table["text"].eq(text).sum() > 1:
                raise ComodalError(f"{path}, prompt {row}: give it a text of its own, and the table 1 or 2")
            if column is not None and column not in data_set.test.items.columns:
                raise ComodalError(f"{path}, prompt {row}: the test items have no column {column!r}")
            if pattern and pl.Series([""]).str.contains(pattern, strict=False).has_nulls():
                raise ComodalError(f"{path}, prompt {row}: {pattern!r} is not a regular expression")
        if table["table"].n_unique() < len(TASKS):
            raise ComodalError(f"{path} needs prompts for both table 1 and table 2")
        row_ids = pl.int_range(table.height, eager=True).cast(pl.String)
        vectors = replace(read_vectors(data_set.directory, "queries", row_ids, path), ids=table["text"])
        data_set.train.check_width("text", vectors)
        return cls(data_set, table, vectors)

    def build_relevance(self, task: str) -> pl.DataFrame:
        """Return the query and item of every relevant pair in one task."""
        items = self.data_set.test.items
        task_prompts = self.table.filter(table=task).drop_nulls(_COLUMNS)
        rows = [
            (text, item)
            for text, _, column, value, pattern in task_prompts.iter_rows()
            for item in items["id"].filter(_mask_equal(_derive_values(items[column], pattern), value))
        ]
        if not rows:
            raise ComodalError(
                f"no test item answers table {task} of {self.data_set.directory / 'queries.csv'}; "
                "check relevant_column and relevant_value"
            )
        return pl.DataFrame(rows, ["query", "item"], orient="row")

    def describe(self) -> str:
        """Describe the data set, and say how many prompts have answers that are derived from text."""
        derived = self.table.drop_nulls()
        if derived.is_empty():
            return self.data_set.describe()
        columns = ", ".join(derived["relevant_column"].unique(maintain_order=True))
        return (
            f"{self.data_set.describe()} The answers to {derived.height} prompts are derived by matching "
            f"words in the column {columns}, and not by looking at the images."
        )

    def select(self, texts: Iterable[str]) -> dict[str, View]:
        """Return the prompts with these `texts`, as queries or a gallery."""
        return {"text": _select_ids(self.vectors, list(texts))}


def _derive_values(cells: pl.Series, pattern: str | None) -> pl.Series:
    """Return `cells`, or with a `pattern`, "1" where it matches in any letter case and "0" elsewhere."""
    return cells.str.contains(f"(?i){pattern}").cast(pl.Int8).cast(pl.String) if pattern else cells


def _mask_equal(cells: pl.Series, value: str) -> pl.Series:
    """Return which `cells` equal `value`, as text or as a number, such as 1.0 and 1."""
    numbers = pl.Series([value]).append(cells).cast(pl.Float64, strict=False)
    return (cells == value) | (numbers[1:] == numbers[:1])


def _select_ids(view: View, ids: list[str]) -> View:
    """Return the rows with these `ids`, in the view's order."""
    return view[view.get_ids().is_in(ids).to_numpy()]


def _list_item_names(data_set: MultiViewDataSet) -> pl.DataFrame:
    """Return each test item's id as `item`, and its display name as `name`."""
    items = data_set.test.items
    return items.select(item="id", name="name" if "name" in items.columns else "id")


def rank_statements(prompts: Prompts) -> ExperimentResult:
    """Figure 3: one image against each statement of the text retrieval task."""
    data_set, names = prompts.data_set, _list_item_names(prompts.data_set)
    requested = data_set.options.item or names["item"][0]
    matches = names.filter((pl.col("item") == requested) | (pl.col("name") == requested))
    if matches.is_empty():
        raise UnknownNameError("test item", requested, [*names["name"].drop_nulls(), *names["item"]])
    item, name = matches.row(0)
    statements = prompts.table.filter(table="2").select(item="text")
    image = {"image": _select_ids(data_set.test.views["image"], [item])}
    gallery = prompts.select(statements["item"])

    def search_statements(space: Space, hub_correction: bool) -> pl.DataFrame:
        results = space.search(image, gallery, k=statements.height, hub_correction=hub_correction)
        return statements.join(results, "item", maintain_order="left")

    score = pl.col("score")
    scores = data_set.measure_spaces(search_statements).select(
        "space",
        pl.col("item").alias("statement"),
        "rank",
        score,
        ((score - score.mean()) / score.std()).over("space").alias("standardised"),
    )
    notes = [
        f"The image of {name} as a query among the statements. Each space has its own scale, so the bars "
        "show its scores less their mean, over their deviation.",
        "The paper shows one rabbit-like Pokémon, which AlignXpert is the surest is based on an animal. "
        "One item proves nothing either way.",
        data_set.describe(),
    ]
    figure = plot_bars(scores, "statement", "standardised", series="space")
    return ExperimentResult("Text retrieval for one image", notes, {"scores": scores}, [figure])


def rank_images(prompts: Prompts) -> ExperimentResult:
    """Figure 4: the first images for the paper's prompt of two conditions, or else for the first prompt."""
    data_set, relevance = prompts.data_set, prompts.build_relevance("1")
    texts = relevance["query"]
    text = next(iter(texts.filter(texts.str.contains(_FIGURE_4_PROMPT))), texts[0])
    relevant_ids = relevance.filter(query=text)["item"]
    conditions = _find_conditions(prompts, text)
    partial_matches = data_set.test.items.filter(
        pl.any_horizontal(False, *(pl.col(name) == "1" for name in conditions))
    )
    symbols = dict.fromkeys(partial_matches["id"], "▲ ") | dict.fromkeys(relevant_ids, "● ")
    query, gallery = prompts.select([text]), {"image": data_set.test.views["image"]}
    results = (
        data_set.measure_spaces(
            lambda space, hub_correction: space.search(
                query, gallery, k=_FIGURE_4_RESULTS, hub_correction=hub_correction
            )
        )
        .join(_list_item_names(data_set), "item", maintain_order="left")
        .with_columns(name=pl.col("item").replace_strict(symbols, default="") + pl.col("name"))
        .pivot("space", index="rank", values="name")
    )
    chance_hits = results.height * len(relevant_ids) / data_set.test.items.height
    notes = [
        f"The first images for “{text}”. ● is a good match: the test items hold {len(relevant_ids):,}, "
        f"so a random list would have {chance_hits:.1f}. "
        f"▲ meets one of the conditions ({', '.join(conditions) or 'there are none'}).",
        "The paper reports that AlignXpert retrieves the most good matches for this example.",
        prompts.describe(),
    ]
    return ExperimentResult("Image retrieval for one prompt", notes, {"results": results})


def _find_conditions(prompts: Prompts, text: str) -> list[str]:
    """Return the other attributes that all of a prompt's answers have, among the training and test items."""
    _, _, column, value, pattern = prompts.table.filter(text=text).row(0)
    if pattern:
        return []
    items = pl.concat([prompts.data_set.train.items, prompts.data_set.test.items], how="diagonal")
    answers = items.filter(pl.col(column) == value).drop("id", column)
    return [attribute.name for attribute in answers if attribute.eq_missing("1").all()]


def score_prompts(prompts: Prompts) -> ExperimentResult:
    """Figure 5: precision, recall and F1 in both tasks, as means over the prompts."""
    by_prompt = pl.concat(_score_task(prompts, task) for task in TASKS)
    # An encoder that ignores negation loses on each negation what it gains on the statement.
    statements = prompts.table.filter(pl.col("table") == "2", pl.col("relevant_value") != "0")["text"]
    by_statement = by_prompt.filter(pl.col("query").is_in(statements.implode()))
    scores = pl.concat([by_prompt, by_statement.with_columns(task=pl.lit(_STATEMENTS_TASK))])
    means = (
        pl.concat([scores, _compute_chance_scores(scores)], how="diagonal")
        .group_by("task", "k", "space", maintain_order=True)
        .agg(
            pl.len().cast(pl.Int64).alias("prompts"),
            pl.mean(*_METRICS),
            precision_error=(pl.mean("variance") / pl.len()).sqrt(),
        )
        .sort("task", maintain_order=True)
    )
    paper_means = means.filter(pl.col("task") != _STATEMENTS_TASK)
    spokes = paper_means.unpivot(_METRICS, index=["task", "space"]).with_columns(
        spoke=pl.col("variable") + "\n" + pl.col("task")
    )
    notes = [
        "Each prompt ranks the test images. Chance is what a random ranking scores on average, and its error "
        f"takes the prompts as independent. {by_prompt['query'].n_unique()} of the {prompts.table.height} "
        "prompts have a relevant test item, and the rest are left out.",
        "The paper reports a loss in the text space, little loss in the image space, and a marginal gain "
        "for AlignXpert.",
        "A difference is in points of precision, with a 95% interval that resamples the attributes. A "
        "statement and its negation are one attribute.",
        prompts.describe(),
    ]
    figure = plot_radar(
        spokes.sort("task", maintain_order=True), "spoke", "value", series="space", baseline=_CHANCE
    )
    tables = {"means": means, "differences": _compare_precisions(prompts, scores), "prompts": by_prompt}
    return ExperimentResult("Precision, recall and F1", notes, tables, [figure])


def _compare_precisions(prompts: Prompts, scores: pl.DataFrame) -> pl.DataFrame:
    """Return `compare_spaces` for each task of `scores`, over the attributes that the prompts ask about."""
    # Prompts of table 1 can ask for different values of one column, such as a colour.
    value = pl.when(table="1").then("relevant_value")
    attribute = pl.concat_str("relevant_column", "pattern", value, separator="\n", ignore_nulls=True)
    precisions = (
        scores.join(prompts.table.select(query="text", attribute=attribute), "query")
        .group_by("task", "space", "attribute")
        .agg(pl.mean("precision"))
        .sort("task", "attribute")
    )
    options, tables = prompts.data_set.options, []
    for (task,), rows in precisions.group_by("task", maintain_order=True):
        values = {name: rows.filter(space=name)["precision"].to_numpy() for name in options.space_names}
        tables.append(prepend_column(compare_spaces(values, options.seed), "task", task))
    return pl.concat(tables)


def _score_task(prompts: Prompts, task: str) -> pl.DataFrame:
    (name, k), relevance = TASKS[task], prompts.build_relevance(task)
    queries, gallery = (
        prompts.select(relevance["query"].unique()),
        {"image": prompts.data_set.test.views["image"]},
    )
    table = prompts.data_set.measure_spaces(
        lambda space, hub_correction: space.evaluate_relevance(
            queries, gallery, relevance=relevance, k=k, hub_correction=hub_correction
        )
    )
    return prepend_column(table, "task", name)


def _compute_chance_scores(by_prompt: pl.DataFrame) -> pl.DataFrame:
    """Return each prompt's expected scores under a random ranking, and its precision's variance."""
    result_count, gallery, precision = pl.min_horizontal("k", "gallery"), pl.col("gallery"), pl.col("chance")
    recall = 100 * result_count / gallery
    return by_prompt.unique(["task", "query"], maintain_order=True).select(
        "task",
        "k",
        space=pl.lit(_CHANCE),
        precision=precision,
        recall=recall,
        f1=2 * precision * recall / (precision + recall),
        variance=precision * (100 - precision) / result_count * (gallery - result_count) / (gallery - 1),
    )
