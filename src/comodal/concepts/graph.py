"""The concept graph: counts, and the queries on them."""

from __future__ import annotations  # `inspect.signature` would evaluate the type-only imports

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import polars as pl

from comodal.concepts.counting.accumulator import update_counts
from comodal.concepts.counting.counts import MIN_COUNT, CountingOptions, Counts
from comodal.concepts.lexicon.cooccurrence_scores import find_frequent_words
from comodal.concepts.lexicon.evaluation import (
    GoldLike,
    build_answer_groups,
    compute_accuracies,
    compute_learning_curve,
)
from comodal.concepts.lexicon.lookup import Names
from comodal.concepts.lexicon.neighbours import DEFAULT_NEIGHBOUR_SCORE, build_network_tables, find_related
from comodal.concepts.lexicon.queries import DEFAULT_SCORE, find_labels, find_words
from comodal.concepts.lexicon.relations import find_relations
from comodal.errors import ComodalError, UnknownNameError
from comodal.io.inputs import ScenesLike, to_scenes
from comodal.outputs import StrPath, to_output
from comodal.storage import JsonObject

if TYPE_CHECKING:
    from comodal.spaces.space import Space

_EXPORT_FORMATS = ("csv", "jsonl", "parquet", "xlsx")
_DEFAULT_CURVE_POINT_COUNT = 20


class ConceptGraph:
    """Which words name each label, learned from scenes by counting.

    The only state is `counts`. Each query derives its result from them, and returns a polars frame. Words
    that occur fewer than `min_count` times are excluded from results, but never from the counts. A
    graph that is opened without its state file cannot be updated, merged or queried with a lower `min_count`.

    A method that takes `scenes` accepts a path, a list of paths, a pandas, polars or Arrow table, a dict, an
    iterable of dicts or `read_scenes(...)`. Its `read_options` are the keywords of `read_scenes`.

    Args:
        window: The number of consecutive words in a co-occurrence window.
        phrases: Whether to count adjacent words, so that a name can be several words.
        tokenizer: "default", "nltk", or "legacy", which was the default of format 1.
        tagger: Whether to keep a bounded sample of scenes, on which `save` or the first `tag` trains a
            classifier. Without it, `tag` works from the counts alone.
    """

    def __init__(
        self, *, window: int = 10, phrases: bool = True, tokenizer: str = "default", tagger: bool = True
    ) -> None:
        self.counts = Counts.empty(CountingOptions(window, phrases, tokenizer), tagger=tagger)

    @classmethod
    def from_counts(cls, counts: Counts) -> Self:
        """Return a graph around `counts`, the raw counts that every graph has under that name."""
        graph = cls.__new__(cls)
        graph.counts = counts
        return graph

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Open a saved graph. Each table is read when a query first needs it."""
        return cls.from_counts(Counts.load(path))

    def save(self, path: StrPath, force: bool = False) -> None:
        """Write the public model `path`, and `path`.state. `force` replaces a file that is not a model."""
        from comodal.concepts.serialization import save_graph

        save_graph(self.counts, to_output(path, force=force))

    def update(self, scenes: ScenesLike, **read_options: object) -> Self:
        """Count more scenes, skipping those that are already counted, and return this graph."""
        self.counts = update_counts(self.counts, scenes, **read_options)
        return self

    def merge(self, *others: ConceptGraph) -> Self:
        """Return a new graph: the sum of this one and `others`, none of which changes."""
        for other in others:
            if not isinstance(other, ConceptGraph):
                raise ComodalError(f"a graph merges only with graphs, not with a {type(other).__name__}")
        return self.from_counts(sum((other.counts for other in others), self.counts))

    def words(
        self,
        labels: Names | None = None,
        *,
        k: int = 5,
        score: str = DEFAULT_SCORE,
        min_count: int = MIN_COUNT,
        phrases: bool = True,
    ) -> pl.DataFrame:
        """Return the likeliest names of one label, several or all: label, rank, word, probability.

        `score` is "explain-away", or one of the paper's, which rank single words: "cross", "label-side",
        "word-side" and "prior".
        """
        counts = self.counts.select_counts(min_count)
        return find_words(counts, labels, k=k, score=score, min_count=min_count, phrases=phrases)

    def labels(
        self, words: Names, *, k: int = 5, score: str = DEFAULT_SCORE, min_count: int = MIN_COUNT
    ) -> pl.DataFrame:
        """Return the likeliest labels for one or more words or phrases: word, rank, label, probability."""
        return find_labels(self.counts.select_counts(min_count), words, k=k, score=score, min_count=min_count)

    def related(
        self,
        word: str | None = None,
        *,
        label: str | None = None,
        k: int = 10,
        score: str = DEFAULT_NEIGHBOUR_SCORE,
        min_count: int = MIN_COUNT,
    ) -> pl.DataFrame:
        """Return the words nearest a word, or the labels nearest a label: rank, name, weight.

        `score` is "correlation", or "paper" for Equation 1.
        """
        return find_related(self.counts, word=word, label=label, k=k, score=score, min_count=min_count)

    def relations(
        self, labels: Names | None = None, *, k: int = 5, min_count: int = MIN_COUNT, phrases: bool = True
    ) -> pl.DataFrame:
        """Return the words and labels related to each label: label, relation, rank, name, score.

        The relations are name, other name, narrower word, companion, broader label and narrower label.
        """
        counts = self.counts.select_counts(min_count)
        return find_relations(counts, labels, k=k, min_count=min_count, phrases=phrases)

    def evaluate(
        self,
        *,
        score: Names = DEFAULT_SCORE,
        gold: GoldLike | None = None,
        all_labels: bool = False,
        min_count: int = MIN_COUNT,
        phrases: bool = True,
    ) -> pl.DataFrame:
        """Return the naming accuracy in percent: score, group, labels, top1 to top5. Plurals are correct.

        Args:
            score: One score, several, or "all".
            gold: The correct names: a path or a frame with the columns label and word, a mapping, or pairs.
                By default a label's spelling is its correct name.
            all_labels: Test every label, without a qualifier in brackets and with each name between commas.
                By default, as in section 5.2, only those spelled as one frequent word, against single words.
            min_count: Exclude words that occur less often.
            phrases: Whether to rank phrases too, with `gold` or `all_labels`.
        """
        counts = self.counts.select_counts(min_count)
        groups = build_answer_groups(counts, gold=gold, all_labels=all_labels, min_count=min_count)
        return compute_accuracies(counts, groups, score=score, min_count=min_count, phrases=phrases)

    def learning_curve(
        self,
        scenes: ScenesLike,
        *,
        every: int | None = None,
        score: Names = DEFAULT_SCORE,
        gold: GoldLike | None = None,
        all_labels: bool = False,
        min_count: int = MIN_COUNT,
        phrases: bool = True,
        **read_options: object,
    ) -> pl.DataFrame:
        """Count `scenes` from zero with this graph's settings, and evaluate at intervals (Figure 3).

        This graph does not change. Every point tests the labels that `evaluate` tests on it, so a label not
        yet counted is a miss. `every` is the number of scenes between points, by default about a twentieth of
        the graph's. The columns are scenes, known_labels and known_words, then those of `evaluate`.
        """
        counts = self.counts.select_counts(min_count)
        groups = build_answer_groups(counts, gold=gold, all_labels=all_labels, min_count=min_count)
        if every is None:
            interval = max(counts.scenes / _DEFAULT_CURVE_POINT_COUNT, 1)
            every = int(float(f"{interval:.1g}"))  # one significant digit
        evaluate = partial(
            compute_accuracies, groups=groups, score=score, min_count=min_count, phrases=phrases
        )
        scenes = to_scenes(scenes, single_pass=True, **read_options)
        return compute_learning_curve(
            scenes, self.counts.settings, evaluate, every=every, min_count=min_count
        )

    def tables(self, *, k: int = 10, min_count: int = MIN_COUNT) -> dict[str, pl.DataFrame]:
        """Return the "lexicon", the "nodes" and each node's `k` strongest "edges", for networkx or Gephi."""
        return build_network_tables(self.counts.select_counts(min_count), k=k, min_count=min_count)

    def export(
        self,
        folder: StrPath,
        *,
        k: int = 10,
        min_count: int = MIN_COUNT,
        format: str = "csv",
        force: bool = False,
    ) -> list[Path]:
        """Write `tables()` into the directory `folder` as csv, jsonl, parquet or xlsx, and return the paths.

        Without `force`, a file is replaced only if an earlier export wrote it.
        """
        from comodal.io.table_writer import write_tables

        if format not in _EXPORT_FORMATS:
            raise UnknownNameError("format", format, _EXPORT_FORMATS)
        return write_tables(self.tables(k=k, min_count=min_count), to_output(folder, force=force), format)

    def embed(
        self,
        *,
        method: str = "closed-form",
        dim: int | None = None,
        min_count: int = MIN_COUNT,
        seed: int = 0,
        device: str = "cpu",
        **settings: Any,
    ) -> Space:
        """Return a space with the views `label` and `word`. `settings` are fields of `EmbeddingOptions`."""
        from comodal.concepts.embedding.vectors import embed

        return embed(
            self.counts, method=method, dim=dim, min_count=min_count, seed=seed, device=device, **settings
        )

    def match(
        self,
        labels: Names | StrPath,
        words: Names | StrPath,
        *,
        method: str = "closed-form",
        min_count: int = MIN_COUNT,
        seed: int = 0,
        device: str = "cpu",
        **settings: Any,
    ) -> pl.DataFrame:
        """Pair labels with words one to one: label, word, score.

        `labels` and `words` are each a name, several names, or the `Path` of a file with one name a line.
        The other arguments are those of `embed`.
        """
        from comodal.concepts.embedding.vectors import match

        return match(
            self.counts,
            labels,
            words,
            method=method,
            min_count=min_count,
            seed=seed,
            device=device,
            **settings,
        )

    def zero_shot(
        self,
        *,
        pairs: int = 20,
        trials: int = 30,
        protocol: str = "pair",
        method: str = "closed-form",
        baselines: str | Iterable[str] = ("random", "spearman", "no-alignment"),
        gold: GoldLike | None = None,
        min_count: int = MIN_COUNT,
        seed: int = 0,
        **settings: Any,
    ) -> pl.DataFrame:
        """Hide correct pairs and match them again, as in section 5.3: `evaluate --zero-shot`."""
        from comodal.concepts.zero_shot import evaluate_zero_shot

        return evaluate_zero_shot(
            self.counts,
            pairs=pairs,
            trials=trials,
            protocol=protocol,
            method=method,
            baselines=baselines,
            gold=gold,
            min_count=min_count,
            seed=seed,
            **settings,
        )

    def tag(
        self,
        scenes: ScenesLike,
        *,
        k: int = 5,
        min_score: float = 0.0,
        min_count: int = MIN_COUNT,
        **read_options: object,
    ) -> pl.DataFrame:
        """Return the labels that each scene's texts imply: id, label, score.

        `scenes` may also be a text or a list of texts. A score is the probability that the scene has the
        label, and a scene without a known word gets no row.
        """
        from comodal.concepts.tagging import tag

        return tag(self.counts, scenes, k=k, min_score=min_score, min_count=min_count, **read_options)

    def evaluate_tagging(
        self, scenes: ScenesLike, *, min_count: int = MIN_COUNT, **read_options: object
    ) -> pl.DataFrame:
        """Score the tags of labelled test scenes, overall and by label: `evaluate --tagging`."""
        from comodal.concepts.tagging.evaluation import evaluate_tagging

        return evaluate_tagging(self.counts, scenes, min_count=min_count, **read_options)

    def info(self) -> JsonObject:
        """Return the graph's size, settings and source files."""
        counts = self.counts.select_counts(MIN_COUNT)
        return {
            "kind": "graph",
            "scenes": counts.scenes,
            "texts": counts.texts,
            "labels": len(counts.labels),
            "words": counts.word_count,
            "frequent words": len(find_frequent_words(counts, MIN_COUNT)),
            **counts.settings.describe(),
            "sources": [source.name for source in counts.sources],
        }

    def __repr__(self) -> str:
        counts = self.counts.select_counts(MIN_COUNT)
        settings = ", ".join(f"{name}={value!r}" for name, value in counts.settings.describe().items())
        sizes = f"{counts.scenes:,} scenes, {len(counts.labels):,} labels, {counts.word_count:,} words"
        return f"ConceptGraph({sizes}; {settings})"
