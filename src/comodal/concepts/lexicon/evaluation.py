"""Naming accuracy (section 5.2) and its learning curve. Only this module interprets a label's spelling."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import cast

import numpy as np
import polars as pl

from comodal.concepts.counting.accumulator import count_batches
from comodal.concepts.counting.counts import MIN_COUNT, CountingOptions, Counts
from comodal.concepts.counting.sources import read_distinct_scenes
from comodal.concepts.counting.tokenizers import join_tokens, normalize_unicode, tokenize
from comodal.concepts.lexicon.cooccurrence_scores import find_frequent_words
from comodal.concepts.lexicon.lookup import Names, to_name_list
from comodal.concepts.lexicon.queries import SCORES, rank_words
from comodal.data.columns import find_column
from comodal.data.ids import to_strings
from comodal.data.scenes import Scenes
from comodal.errors import ComodalError, check_minimum
from comodal.io.inputs import TableLike, is_path, to_table
from comodal.progress import log, track_progress

MAX_RANK = 5
_RANKS = range(1, MAX_RANK + 1)
_ACCURACY_SCHEMA = {"score": pl.String, "group": pl.String, "labels": pl.Int64} | {
    f"top{rank}": pl.Float64 for rank in _RANKS
}
_TYPEGUARD_SWITCH = "TYPEGUARD_DISABLE"
_QUALIFIER_PATTERN = re.compile(r"\([^()]*\)")

type GoldLike = TableLike | Mapping[str, Names] | Iterable[tuple[str, str]]
type Answers = dict[str, set[str]]  # the correct names of each label


def find_one_word_pairs(counts: Counts, min_count: int = MIN_COUNT) -> list[tuple[str, str]]:
    """Return (label, word) for the labels spelled as one frequent word, with each word's first label only."""
    labels_by_word = {word: label for label, word in reversed(_find_one_word_labels(counts, min_count))}
    return sorted((label, word) for word, label in labels_by_word.items())


def to_gold_pairs(gold: GoldLike) -> list[tuple[str, str]]:
    """Convert a path, a frame, a mapping to one word or many, or pairs to a list of (label, word)."""
    from comodal.io.tables.frames import is_frame

    if is_path(gold) or is_frame(gold):
        labels, words = _read_gold_columns(gold)
    else:
        if isinstance(gold, Mapping):
            gold = [(label, word) for label, names in gold.items() for word in to_name_list(names)]
        pairs = list(cast(Iterable[tuple[str, str]], gold))
        labels = pl.Series([label for label, _ in pairs], strict=False)
        words = pl.Series([word for _, word in pairs], strict=False)
    table = pl.DataFrame({"label": normalize_unicode(to_strings(labels)), "word": to_strings(words)})
    return table.drop_nulls().rows()


def _read_gold_columns(gold: TableLike) -> tuple[pl.Series, pl.Series]:
    table = to_table(gold, expected=("label", "word"), headerless=True)
    label_column = find_column(table.columns, ["label", "column_1"])
    word_column = find_column(table.columns, ["word", "name", "column_2"])
    if label_column is None or word_column is None:
        source = gold if is_path(gold) else "the gold list"
        raise ComodalError(f"{source} has the columns {table.columns}; it needs label and word")
    return table[label_column], table[word_column]


def build_answer_groups(
    counts: Counts, *, gold: GoldLike | None, all_labels: bool, min_count: int
) -> dict[str, Answers]:
    """Return the labels to test with their correct names, by group name."""
    if gold is not None:
        return {"gold": _build_gold_answers(counts, to_gold_pairs(gold))}
    if not all_labels:
        pairs = _find_one_word_labels(counts, min_count)
        if not pairs:
            raise ComodalError(
                f"no label is spelled as a word that occurs {min_count} times, so the correct names are "
                "unknown; give them with --gold, or lower --min-count"
            )
        return {"one-word": _build_answers(counts, pairs)}
    pairs = []
    for label in counts.labels:
        pairs += [(label, name) for name in _QUALIFIER_PATTERN.sub(" ", label).split(",")]
    answers = _build_answers(counts, pairs)
    multi_word = {label: names for label, names in answers.items() if all(" " in name for name in names)}
    return {"all": answers, "multi-word": multi_word} if multi_word else {"all": answers}


def compute_accuracies(
    counts: Counts, groups: dict[str, Answers], *, score: Names, min_count: int, phrases: bool
) -> pl.DataFrame:
    """Return percentages for each score and group, with the columns score, group, labels and top1 to top5."""
    tested_labels = set().union(*groups.values())
    labels = np.flatnonzero([label in tested_labels for label in counts.labels])
    phrases = phrases and "one-word" not in groups  # section 5.2 ranks single words
    rows = []
    for score_name in SCORES if score == "all" else to_name_list(score):
        table = rank_words(counts, labels, k=MAX_RANK, score=score_name, min_count=min_count, phrases=phrases)
        for group, answers in groups.items():
            hit_ranks = _find_first_hit_ranks(table, answers)
            accuracies = [100 * np.sum(hit_ranks <= k) / len(answers) if answers else None for k in _RANKS]
            rows.append((score_name, group, len(answers), *accuracies))
    return pl.DataFrame(rows, _ACCURACY_SCHEMA, orient="row")


def _find_first_hit_ranks(table: pl.DataFrame, answers: Answers) -> np.ndarray:
    """Return the rank of the first correct name in `table`, for each label that has one."""
    ranks: dict[str, int] = {}
    for label, rank, word in table.select("label", "rank", "word").iter_rows():
        if word in answers.get(label, ()):
            ranks.setdefault(label, rank)
    return np.array(list(ranks.values()))


def _tokenize_names(counts: Counts, names: list[str]) -> list[list[str]]:
    return tokenize(pl.Series(names, dtype=pl.String), counts.settings.tokenizer).to_list()


def _find_one_word_labels(counts: Counts, min_count: int) -> list[tuple[str, str]]:
    vocabulary = {counts.words[word] for word in find_frequent_words(counts, min_count)}
    tokenized = zip(counts.labels, _tokenize_names(counts, counts.labels), strict=True)
    return [(label, tokens[0]) for label, tokens in tokenized if len(tokens) == 1 and tokens[0] in vocabulary]


def _build_gold_answers(counts: Counts, pairs: list[tuple[str, str]]) -> Answers:
    unknown_labels = {label for label, _ in pairs} - set(counts.labels)
    answers = _build_answers(counts, [(label, word) for label, word in pairs if label not in unknown_labels])
    example = f", such as {min(unknown_labels)!r}" if unknown_labels else ""
    if not answers:
        raise ComodalError(f"the graph has none of the gold list's labels{example}; spell them as it does")
    if unknown_labels:
        log.warning(f"gold labels skipped because the graph lacks them: {len(unknown_labels):,}{example}")
    return answers


def _build_answers(counts: Counts, pairs: list[tuple[str, str]]) -> Answers:
    """Group (label, name) by label, normalizing each name and adding its singular and plural."""
    answers: Answers = {}
    for (label, _), tokens in zip(pairs, _tokenize_names(counts, [name for _, name in pairs]), strict=True):
        if tokens:
            forms = {join_tokens([*tokens[:-1], noun]) for noun in _load_inflector()(tokens[-1])}
            answers.setdefault(label, set()).update(forms)
    return answers


@cache
def _load_inflector() -> Callable[[str], set[str]]:
    """Return a function from an English noun to its singular and plural forms."""
    # typeguard would recompile 24 of inflect's methods at import, which takes over a second.
    was_set = _TYPEGUARD_SWITCH in os.environ
    os.environ.setdefault(_TYPEGUARD_SWITCH, "1")
    try:
        import inflect
    finally:
        if not was_set:
            del os.environ[_TYPEGUARD_SWITCH]

    engine = inflect.engine()
    return lambda noun: {noun, engine.plural_noun(noun), engine.singular_noun(noun) or noun}


def compute_learning_curve(
    scenes: Scenes,
    options: CountingOptions,
    evaluate: Callable[[Counts], pl.DataFrame],
    *,
    every: int,
    min_count: int,
) -> pl.DataFrame:
    """Count `scenes` from zero, and call `evaluate` after every `every` scenes and after the last.

    The columns are scenes, known_labels and known_words (the frequent ones), then those of `evaluate`.
    """
    check_minimum("every", every, 1)
    points = []
    for counts in track_progress("learning curve", _count_prefixes(scenes, options, every), unit="points"):
        point = evaluate(counts).select(
            pl.lit(counts.scenes, pl.Int64).alias("scenes"),
            pl.lit(len(counts.labels), pl.Int64).alias("known_labels"),
            pl.lit(len(find_frequent_words(counts, min_count)), pl.Int64).alias("known_words"),
            pl.all(),
        )
        points.append(point)
    if not points:
        raise ComodalError("a learning curve needs scenes, and there are none")
    return pl.concat(points)


def _count_prefixes(scenes: Scenes, options: CountingOptions, step: int) -> Iterator[Counts]:
    """Yield the counts of the first `step`, 2 * `step`, ... scenes, and finally of all of them."""
    counts, pending_count = Counts.empty(options), 0
    for batch in read_distinct_scenes(scenes, log_repeats=False):
        while batch.height:
            head, batch = batch[: step - pending_count], batch[step - pending_count :]
            counts = count_batches(counts, [head], show_progress=False)
            pending_count = (pending_count + head.height) % step
            if not pending_count:
                yield counts
    if pending_count:
        yield counts
