"""The state of a concept graph: exact, additive counts, and the options that they were counted with."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array, issparse, triu

from comodal.compute.sparse import replace_entries
from comodal.concepts.counting.count_tables import (
    SYMMETRIC_TABLES,
    TABLE_AXES,
    TABLE_NAMES,
    CountTable,
    CountTables,
    add_tables,
    are_tables_equal,
    get_empty_tables,
    mirror_triangle,
    to_int64,
    unpack_tables,
)
from comodal.concepts.counting.history import SceneHistory
from comodal.concepts.counting.sample import SceneSample
from comodal.concepts.counting.sources import check_disjoint_sources
from comodal.concepts.counting.tokenizers import are_legacy_tokens, check_tokenizer
from comodal.errors import ComodalError, UnknownNameError, check_minimum
from comodal.lazy_mapping import LazyMapping
from comodal.outputs import StrPath
from comodal.storage import JsonObject, ModelFile, SourceFile

MAX_WINDOW = 100
MIN_COUNT = 5  # section 5.1; a public file has no word that occurs less often
SUMMARY_PREFIX = "summary."


@dataclass(frozen=True)
class CountingOptions:
    """How scenes are counted. Two counts can be added only if their options are equal."""

    window: int = 10
    phrases: bool = True
    tokenizer: str = "default"

    def __post_init__(self) -> None:
        if not isinstance(self.window, Integral) or not 1 <= self.window <= MAX_WINDOW:
            raise ComodalError(f"window must be an integer from 1 to {MAX_WINDOW}, got {self.window!r}")
        if self.phrases not in (True, False):
            raise ComodalError(f"phrases must be True or False, got {self.phrases!r}")
        check_tokenizer(self.tokenizer)
        # NumPy scalars are not JSON-serializable.
        object.__setattr__(self, "window", int(self.window))
        object.__setattr__(self, "phrases", bool(self.phrases))

    @property
    def max_private_windows(self) -> int:
        """The largest window count that two words can have if they were met only once or twice."""
        return 2 * (self.window - 1)

    def coarsen_rare_pairs(self, pair_windows: csr_array) -> csr_array:
        """Give one typical count to every word pair with at most `max_private_windows` windows.

        The exact count of a pair met once gives its words' distance, from which a text could be rebuilt.
        """
        is_rare = (pair_windows.data > 0) & (pair_windows.data <= self.max_private_windows)
        typical_count = max(1, self.max_private_windows // 3)
        return replace_entries(pair_windows, np.where(is_rare, typical_count, pair_windows.data))

    def apply_overrides(self, **overrides: Any) -> CountingOptions:
        """Return a copy with `overrides`. To a legacy graph, the default tokenizer is its own."""
        if (self.tokenizer, overrides.get("tokenizer")) == ("legacy", "default"):
            del overrides["tokenizer"]
        return replace(self, **overrides)

    def describe(self) -> JsonObject:
        """Return the options as the graph was given them, so that the legacy tokenizer is "default"."""
        return asdict(self) | ({"tokenizer": "default"} if self.tokenizer == "legacy" else {})

    def describe_differences(self, other: CountingOptions) -> str:
        """Return the options that differ, as in "window 10 against 5", or an empty string."""
        left, right = asdict(self), asdict(other)
        names = [name for name in left if left[name] != right[name]]
        return ", ".join(f"{name} {left[name]} against {right[name]}" for name in names)


class _TableAttribute[T]:
    """A descriptor that reads one of `Counts.tables` at its first use, as a full int64 table."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, counts: Counts, owner: type | None = None) -> T:
        if counts is None:
            return self
        table = counts.tables[self._name]
        if issparse(table):
            table = to_int64(mirror_triangle(table) if self._name in SYMMETRIC_TABLES else table)
        vars(counts)[self._name] = table
        return table


class Counts:
    """Counts over L labels, W words and B bigrams (adjacent words). Treat every array as read-only.

    Vocabularies are sorted, nothing is pruned, and all counts are int64. The window counts are d and c of
    sections 3.2 and 3.3 of the conceptual-systems paper: a text of N tokens is N + window - 1 inputs, each a
    set of words with the scene's labels; a scene without text is one input; nothing pairs with itself.

    The exception is a public file without its state, which has only the counts that default queries read.

    Attributes:
        summary: None if the counts are whole. Otherwise the results that need the missing counts.
        hides_rare_pairs: queries see rare word pairs only as the public file stores them.
        tagger_arrays: the cache of `tagging.training.get_tagger_arrays`, by minimum count.
    """

    labels = _TableAttribute[list[str]]()
    words = _TableAttribute[list[str]]()
    scenes = _TableAttribute[int]()
    texts = _TableAttribute[int]()
    word_occurrences = _TableAttribute[np.ndarray]()  # (W,)

    # The number of windows that contain a label, a word or a pair.
    label_windows = _TableAttribute[np.ndarray]()  # (L,)
    word_windows = _TableAttribute[np.ndarray]()  # (W,)
    label_label = _TableAttribute[csr_array]()  # (L, L)
    word_word = _TableAttribute[csr_array]()  # (W, W)
    label_word = _TableAttribute[csr_array]()  # (L, W)

    # The number of texts that do.
    label_texts = _TableAttribute[np.ndarray]()  # (L,)
    word_texts = _TableAttribute[np.ndarray]()  # (W,)
    text_label_label = _TableAttribute[csr_array]()  # (L, L), with label_texts on the diagonal
    text_label_word = _TableAttribute[csr_array]()  # (L, W)
    bigrams = _TableAttribute[np.ndarray]()  # (B, 2) word indices, sorted; B is 0 if phrases=False
    bigram_texts = _TableAttribute[np.ndarray]()  # (B,)
    label_bigram = _TableAttribute[csr_array]()  # (L, B)

    # The number of scenes that do.
    label_scenes = _TableAttribute[np.ndarray]()  # (L,)
    scene_label_label = _TableAttribute[csr_array]()  # (L, L)

    def __init__(
        self,
        settings: CountingOptions,
        tables: CountTables,
        sources: tuple[SourceFile, ...] = (),
        history: SceneHistory | None = None,
        summary: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self.settings = settings
        self.tables = tables
        self.sources = sources
        self.summary = summary
        self.hides_rare_pairs = summary is not None
        self.tagger_arrays: dict[int, Mapping[str, np.ndarray]] = {}
        self._history = history
        self._file: ModelFile | None = None
        self._default_counts: Counts | None = None

    @classmethod
    def empty(cls, settings: CountingOptions | None = None, *, tagger: bool = False) -> Self:
        """Return the counts of no scene. With `tagger`, updates keep a sample of scenes to train one on."""
        history = SceneHistory(sample=SceneSample() if tagger else None)
        return cls(settings or CountingOptions(), get_empty_tables(), history=history)

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Open a graph's counts: whole if it has its state file or format 1, or else the public part."""
        file = ModelFile(path, "graph")
        settings = CountingOptions(**file.meta["settings"])
        sources = tuple(SourceFile(**source) for source in file.meta["sources"])
        if file.version == 1:
            if settings.tokenizer == "default":
                settings = replace(settings, tokenizer="legacy")
            return cls(settings, unpack_tables(file), sources, SceneHistory(legacy_sources=sources))
        names = [name.removeprefix(SUMMARY_PREFIX) for name in file if name.startswith(SUMMARY_PREFIX)]
        summary = LazyMapping(names, lambda name: file[SUMMARY_PREFIX + name])
        public = cls(settings, unpack_tables(file), sources, summary=summary)
        public._file = file
        if file.state is None:
            return public
        whole = cls(settings, unpack_tables(file.state), sources)
        whole._file, whole._default_counts = file, public
        return whole

    @property
    def history(self) -> SceneHistory:
        """The hashes of the counted scenes, which are read at their first use."""
        if self._history is None:
            state = self._file.state if self._file is not None else None
            self._history = SceneHistory() if state is None else SceneHistory.unpack(state.meta, state)
        return self._history

    @property
    def word_count(self) -> int:
        """The number of distinct words, including the rare ones."""
        return len(self.word_occurrences) if self.summary is None else int(self.summary["totals"][0])

    @property
    def token_count(self) -> int:
        """The number of occurrences of all words, including the rare ones."""
        return int(self.word_occurrences.sum() if self.summary is None else self.summary["totals"][1])

    @cached_property
    def decisions(self) -> dict[int, int]:
        """The cache of `lexicon.candidates.cache_decisions`."""
        return {} if self.summary is None else dict(self.summary["decisions"].tolist())

    def select_counts(self, min_count: int) -> Counts:
        """Return the counts for a query. From MIN_COUNT up, they do not depend on the state file."""
        check_minimum("min_count", min_count, 1)
        if min_count < MIN_COUNT:
            return self.require_whole(f"a minimum count under {MIN_COUNT}")
        if self.hides_rare_pairs:
            return self
        if self._default_counts is None:
            view = self.replace()
            view.hides_rare_pairs = True
            self._default_counts = view
        return self._default_counts

    def require_whole(self, purpose: str) -> Counts:
        """Return these counts if they are whole, or raise ComodalError. `purpose` is what needs them."""
        if self.summary is None:
            return self
        if self._file is not None:
            self._file.require_state(purpose)
        raise ComodalError(f"{purpose} needs the model's state file; load the graph with it")

    def open_state_counts(self) -> Counts | None:
        """Return the whole counts if these are a public file's and its state is present."""
        if self.summary is None or self._file is None or self._file.state is None:
            return None
        return Counts(self.settings, unpack_tables(self._file.state))

    def replace(self, **arrays: CountTable) -> Counts:
        """Return a copy with the tables named in `arrays` replaced. It shares the other tables."""
        for name, array in arrays.items():
            if name not in TABLE_NAMES:
                raise UnknownNameError("array", name, TABLE_NAMES)
            if issparse(array):
                matrix = to_int64(csr_array(triu(array) if name in SYMMETRIC_TABLES else array, copy=True))
                matrix.sum_duplicates()
                matrix.eliminate_zeros()
                arrays[name] = matrix
        original = self.tables
        tables = LazyMapping(TABLE_NAMES, lambda name: arrays[name] if name in arrays else original[name])
        replaced = Counts(self.settings, tables, self.sources, self._history, self.summary)
        replaced._file, replaced.hides_rare_pairs = self._file, self.hides_rare_pairs
        cached_names = (TABLE_AXES.keys() & vars(self).keys()) - arrays.keys()
        vars(replaced).update({name: vars(self)[name] for name in cached_names})
        return replaced

    def _match_tokenizer(self, other: Counts) -> CountingOptions:
        """Return the settings, with the legacy tokenizer if `other` has it and it gives these same counts."""
        is_mixed = (self.settings.tokenizer, other.settings.tokenizer) == ("default", "legacy")
        return (
            replace(self.settings, tokenizer="legacy")
            if is_mixed and are_legacy_tokens(self.words)
            else self.settings
        )

    def __add__(self, other: Counts) -> Counts:
        settings, other_settings = self._match_tokenizer(other), other._match_tokenizer(self)
        if {settings.tokenizer, other_settings.tokenizer} == {"default", "legacy"}:
            raise ComodalError(
                "one graph has words such as 'c++' or 'u.s.', which the other's legacy tokenizer splits; add "
                "its files to the older graph with learn --update, or learn it again with --tokenizer legacy"
            )
        if differences := settings.describe_differences(other_settings):
            raise ComodalError(
                f"these graphs have different settings ({differences}); learn one again with the other's"
            )
        history = self.require_whole("a merge").history.merge(other.require_whole("a merge").history)
        check_disjoint_sources(self.sources, other.sources, history.legacy_sources)
        tables = add_tables(self.tables, other.tables)
        return Counts(settings, tables, self.sources + other.sources, history)

    def __eq__(self, other: object) -> bool:
        """Compare the settings and every table, but not the source files."""
        if not isinstance(other, Counts):
            return NotImplemented
        return self._match_tokenizer(other) == other._match_tokenizer(self) and all(
            are_tables_equal(self.tables[name], other.tables[name]) for name in TABLE_NAMES
        )

    def __repr__(self) -> str:
        return f"Counts({self.scenes:,} scenes, {len(self.labels):,} labels, {self.word_count:,} words)"

    def __reduce__(self) -> tuple[Callable[..., Counts], tuple[object, ...]]:
        return Counts, (self.settings, dict(self.tables), self.sources, self.history, self.summary)
