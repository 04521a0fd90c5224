"""Section 5.2, object-to-word mapping: Tables 1, 2 and 4 to 7, and Figure 3."""

from collections.abc import Mapping

import polars as pl

from comodal.concepts.lexicon.evaluation import MAX_RANK, build_answer_groups
from comodal.concepts.lexicon.queries import DEFAULT_SCORE
from comodal.experiments.charts import plot_lines
from comodal.experiments.concepts.study import ConceptStudy, read_published_table
from comodal.experiments.results import ExperimentResult

# Table 1: top-1 to top-5 accuracy, by label source and score.
_PUBLISHED_ACCURACIES = {
    ("given", "prior"): (37.13, 50.68, 57.18, 60.98, 64.23),
    ("given", "word-side"): (45.53, 62.87, 71.54, 75.07, 78.05),
    ("given", "label-side"): (70.19, 79.13, 82.11, 84.28, 85.91),
    ("given", "cross"): (75.88, 84.01, 88.08, 90.51, 91.06),
    ("detected", "prior"): (13.84, 21.54, 27.69, 33.85, 38.46),
    ("detected", "word-side"): (38.46, 52.31, 60.00, 67.69, 78.46),
    ("detected", "label-side"): (52.31, 72.31, 76.92, 80.00, 80.00),
    ("detected", "cross"): (70.77, 86.15, 92.31, 95.38, 96.92),
}
_SCORE_TITLES = {
    "prior": "Prior",
    "word-side": "w/o a_o",
    "label-side": "w/o a_w",
    "cross": "The paper's",
    DEFAULT_SCORE: "Our default",
}
_ACCURACY_COLUMNS = [f"top{k}" for k in range(1, MAX_RANK + 1)]
_WORDS_PER_LABEL = 3
_SUCCESS_EXAMPLE_COUNT, _FAILURE_EXAMPLE_COUNT = 9, 6  # as in Table 2
_CURVE_INTERVAL = 10_000
_CASES_CAPTION = (
    f"Each label's {_WORDS_PER_LABEL} likeliest words under Equation 3, in percent. A success has its name "
    "among them. The paper's words are beside any label that it lists too."
)


def measure_accuracy(studies: Mapping[str, ConceptStudy]) -> ExperimentResult:
    """Table 1, for `studies` by label source: "given", and optionally "detected"."""
    measured = []
    notes = ["How often a label's name, singular or plural, is among its first 1 to 5 words."]
    for source, study in studies.items():
        accuracies = study.graph.evaluate(score=list(_SCORE_TITLES), min_count=study.options.min_count)
        measured.append(accuracies.with_columns(source=pl.lit(source)))
        notes.append(f"{source.capitalize()} labels. {study.describe_data()}")
    paper_columns = [f"paper_{column}" for column in _ACCURACY_COLUMNS]
    published_rows = [(*key, *values) for key, values in _PUBLISHED_ACCURACIES.items()]
    published = pl.DataFrame(published_rows, ["source", "score", *paper_columns], orient="row")
    table = pl.concat(measured).join(published, ["source", "score"], "left", maintain_order="left")
    method = pl.col("score").replace(_SCORE_TITLES).alias("method")
    table = table.select("source", method, "labels", *_ACCURACY_COLUMNS, *paper_columns)
    return ExperimentResult("Naming accuracy", notes, {"accuracy": table})


def list_examples(study: ConceptStudy) -> ExperimentResult:
    """Table 2: a few successes and failures, the paper's labels first and then the most frequent."""
    cases = _build_cases(study, [2]).sort(pl.col("paper").is_null(), -pl.col("texts"), maintain_order=True)
    successes = cases.filter(success=True).head(_SUCCESS_EXAMPLE_COUNT)
    failures = cases.filter(success=False).head(_FAILURE_EXAMPLE_COUNT)
    notes = [_CASES_CAPTION, study.describe_data()]
    return ExperimentResult("Some successes and failures", notes, {"cases": pl.concat([successes, failures])})


def list_cases(study: ConceptStudy, *, source: str, success: bool) -> ExperimentResult:
    """Tables 4 and 5 for "given" labels, or 6 and 7 for "detected" ones: every success, or every failure."""
    cases = _build_cases(study, [4, 5] if source == "given" else [6, 7])
    table = cases.filter(success=success).drop("success")
    title = f"{'Successes' if success else 'Failures'} with {source} labels"
    notes = [f"{table.height:,} of {cases.height:,} labels. {_CASES_CAPTION}", study.describe_data()]
    return ExperimentResult(title, notes, {"cases": table})


def _build_cases(study: ConceptStudy, table_numbers: list[int]) -> pl.DataFrame:
    """Return label, texts, success, words and paper (its words in `table_numbers`) for one-word labels."""
    graph, min_count = study.graph, study.options.min_count
    (answers,) = build_answer_groups(graph.counts, gold=None, all_labels=False, min_count=min_count).values()
    ranked = graph.words(list(answers), k=_WORDS_PER_LABEL, score="cross", min_count=min_count, phrases=False)
    predictions: dict[str, dict[str, float]] = {label: {} for label in answers}
    for label, word, probability in ranked.select("label", "word", "probability").iter_rows():
        predictions[label][word] = probability
    published = read_published_table("words").filter(pl.col("table").is_in(table_numbers))
    published_words = dict(published.select("label", "paper").iter_rows())
    rows = []
    for label, probabilities in predictions.items():
        success = not answers[label].isdisjoint(probabilities)
        words = ", ".join(f"{word} {100 * probability:.2f}" for word, probability in probabilities.items())
        rows.append(
            (label, study.text_counts_by_label[label], success, words, published_words.get(label.lower()))
        )
    schema = {"label": str, "texts": int, "success": bool, "words": str, "paper": str}
    return pl.DataFrame(rows, schema, orient="row")


def plot_learning_curve(study: ConceptStudy) -> ExperimentResult:
    """Figure 3."""
    graph, min_count = study.graph, study.options.min_count
    every = study.options.every or (_CURVE_INTERVAL if graph.counts.scenes >= 20 * _CURVE_INTERVAL else None)
    curve = study.cache.get_table(
        "curve",
        study.graph_key | {"every": every, "min_count": min_count},
        lambda: graph.learning_curve(study.scenes, score="cross", every=every, min_count=min_count),
    )
    table = curve.select("scenes", "known_labels", "known_words", "top1", "top5")
    panels = {"accuracy": ["top1", "top5"], "words": ["known_words"], "labels": ["known_labels"]}
    figures = []
    for quantity, columns in panels.items():
        points = table.unpivot(columns, index="scenes", value_name=quantity)
        figures.append(plot_lines(points, "scenes", quantity, series="variable"))
    published_top1 = _PUBLISHED_ACCURACIES["given", "cross"][0]
    notes = [
        "The paper's score as the scenes arrive, in the order read. A label not yet seen is a miss.",
        f"The paper's curve rises steeply, then steadily, to a top-1 of {published_top1}.",
        study.describe_data(),
    ]
    return ExperimentResult("The learning curve", notes, {"curve": table}, [figures[0], figures[1:]])
