"""What the experiments share: their options, the published tables, and each set of scenes with its graph."""

from dataclasses import asdict, dataclass
from functools import cached_property
from importlib.resources import files
from typing import Literal

import numpy as np
import polars as pl
import xxhash

from comodal.concepts.counting.counts import MIN_COUNT
from comodal.concepts.counting.tokenizers import check_tokenizer
from comodal.concepts.embedding.options import EmbeddingOptions
from comodal.concepts.graph import ConceptGraph
from comodal.concepts.lexicon.cooccurrence_scores import find_frequent_words
from comodal.concepts.zero_shot import evaluate_zero_shot, find_correct_pairs
from comodal.data.scenes import Scenes
from comodal.errors import check_minimum
from comodal.experiments.cache import ResultCache
from comodal.progress import track_progress
from comodal.storage import JsonObject


def read_published_table(name: Literal["words", "zero_shot"]) -> pl.DataFrame:
    """Read the paper's "words" (Tables 2 and 4 to 7) or "zero_shot" (Tables 8 to 10, which hold Table 3)."""
    return pl.read_csv((files(__package__) / f"paper_{name}.csv").read_bytes())


@dataclass(frozen=True, kw_only=True)
class ConceptStudyOptions:
    """The options of the experiments. The defaults are the paper's.

    Attributes:
        tokenizer: "nltk" or "default".
        min_count: Leave out words that occur less often. Training time is quadratic in the vocabulary.
        min_shared: Hide only pairs that co-occur in this many texts.
        trials: Trials in each zero-shot cell. The paper ran 20 in Tables 8 and 9, and 30 elsewhere.
        start: How the heads start: "random", or "identified", which needs far fewer steps.
        steps: The maximum number of steps in one training; by default, as in `EmbeddingOptions`.
        every: Scenes between the points of Figure 3: 10,000, or a twentieth of a smaller data set.
        seed: For the samples of pairs and for the training.
        device: Where the training runs.
    """

    tokenizer: str = "nltk"
    min_count: int = MIN_COUNT
    min_shared: int = 0
    trials: int | None = None
    start: str = "random"
    steps: int | None = None
    every: int | None = None
    seed: int = 0
    device: str = "cpu"

    def __post_init__(self) -> None:
        check_tokenizer(self.tokenizer)
        minimums = {"min_count": 1, "min_shared": 0, "trials": 1, "steps": 1, "every": 1, "seed": 0}
        for name, minimum in minimums.items():
            if (value := getattr(self, name)) is not None:
                check_minimum(name, value, minimum)


@dataclass(frozen=True)
class ConceptStudy:
    """One set of scenes and its graph. Results that are slow to compute are stored in `cache`."""

    scenes: Scenes
    options: ConceptStudyOptions
    cache: ResultCache

    @cached_property
    def graph_key(self) -> dict[str, object]:
        """What the graph depends on. The hash of the parsed scenes also covers the reading options."""
        hasher = xxhash.xxh3_128()
        for batch in track_progress("Reading scenes", self.scenes, unit="batches"):
            hasher.update(batch.write_ndjson().encode())
        return {"scenes": hasher.hexdigest(), "tokenizer": self.options.tokenizer}

    @cached_property
    def graph(self) -> ConceptGraph:
        def learn_graph() -> ConceptGraph:
            return ConceptGraph(phrases=False, tokenizer=self.options.tokenizer, tagger=False).update(
                self.scenes
            )

        return self.cache.get_model("graph", self.graph_key, learn_graph, ConceptGraph.load)

    @cached_property
    def correct_pair_count(self) -> int:
        min_count, min_shared = self.options.min_count, self.options.min_shared
        return len(find_correct_pairs(self.graph.counts, min_count=min_count, min_shared=min_shared))

    @cached_property
    def text_counts_by_label(self) -> dict[str, int]:
        counts = self.graph.counts
        return dict(zip(counts.labels, counts.label_texts.tolist(), strict=True))

    def describe_data(self) -> str:
        counts, options = self.graph.counts, self.options
        file_names = ", ".join(source.name for source in counts.sources)
        word_count = len(find_frequent_words(counts, options.min_count))
        return (
            f"{file_names or 'Scenes'}: {counts.scenes:,} scenes, {counts.texts:,} texts, "
            f"{len(counts.labels):,} labels, and {word_count:,} words that occur at least "
            f"{options.min_count} times ({options.tokenizer} tokens)."
        )

    def build_embedding_keywords(self, method: str = "paper", **hyperparameters: float) -> JsonObject:
        """Return every field of `EmbeddingOptions`, so that equal settings have equal cache keys."""
        options = self.options
        training = {"start": options.start, "steps": options.steps, "device": options.device}
        keywords = training | hyperparameters if method == "paper" else {}
        embedding_options = EmbeddingOptions.from_keywords(
            method=method, min_count=options.min_count, seed=options.seed, **keywords
        )
        return asdict(embedding_options)

    def run_trial(self, trial_index: int, **zero_shot_options: object) -> pl.DataFrame:
        """Return one zero-shot trial's rows: the method, then the random and Spearman baselines.

        Trials with the same `trial_index` hide the same pairs, and a trial that two tables share runs once.
        """
        seed = int(np.random.SeedSequence([self.options.seed, trial_index]).generate_state(1)[0])
        keywords: JsonObject = zero_shot_options | {"seed": seed, "min_shared": self.options.min_shared}
        return self.cache.get_table(
            "trial",
            self.graph_key | keywords,
            lambda: evaluate_zero_shot(
                self.graph.counts, trials=1, baselines=("random", "spearman"), **keywords
            ),
        )
