"""Write a graph as two files: the public model, and the state with the whole counts and the scene hashes.

The public file has the counts of frequent words and of frequent bigrams, and no exact count for two words
that were met together only once or twice. Its summary holds the results that default queries would compute
from the other counts, and the tagger, which has no feature of fewer than five scenes.
"""

from dataclasses import asdict, replace
from functools import partial

import numpy as np

from comodal.compute.threads import limit_blas_threads, run_concurrently
from comodal.concepts.counting.count_tables import TABLE_AXES, CountTables, pack_tables
from comodal.concepts.counting.counts import MIN_COUNT, SUMMARY_PREFIX, Counts
from comodal.concepts.lexicon.function_words import find_function_words
from comodal.concepts.lexicon.queries import compute_rare_maxima, find_candidates
from comodal.concepts.lexicon.relations import precompute_decisions
from comodal.concepts.tagging.training import TAGGER_PREFIX, get_tagger_arrays
from comodal.outputs import StrPath
from comodal.storage import ModelState, write_model


def save_graph(counts: Counts, path: StrPath) -> None:
    """Write `path` and its state. A graph that was opened without a state is written without one."""
    sources = [asdict(replace(source, marks="")) for source in counts.sources]
    meta = {"settings": asdict(counts.settings), "sources": sources}
    if counts.summary is not None:
        state, arrays, summary = None, pack_tables(counts.tables), counts.summary
    else:
        history_meta, history_arrays = counts.history.pack()
        state = ModelState(history_meta, pack_tables(counts.tables) | history_arrays)
        with limit_blas_threads():
            public_part, tagger_arrays = run_concurrently(
                partial(_build_public_part, counts),
                partial(get_tagger_arrays, counts.select_counts(MIN_COUNT)),
            )
        tables, summary = public_part
        summary = {**summary, **{TAGGER_PREFIX + name: array for name, array in tagger_arrays.items()}}
        arrays = pack_tables(tables)
    arrays |= {SUMMARY_PREFIX + name: array for name, array in summary.items()}
    write_model(path, "graph", meta, arrays, state)


def _build_public_part(counts: Counts) -> tuple[CountTables, dict[str, np.ndarray]]:
    """Return the tables and the summary of the public file."""
    whole = Counts(counts.settings, counts.tables)  # its cached int64 tables are released afterwards
    tables, summary = _select_frequent_tables(whole), _summarize_rare_words(whole)
    frequent, labels = Counts(counts.settings, tables, summary=summary), np.arange(len(counts.labels))
    precompute_decisions(frequent, find_candidates(frequent, labels, min_count=MIN_COUNT, phrases=True))
    summary["decisions"] = np.array(sorted(frequent.decisions.items()), np.uint64).reshape(-1, 2)
    return {**tables, "word_word": counts.settings.coarsen_rare_pairs(tables["word_word"])}, summary


def _select_frequent_tables(counts: Counts) -> CountTables:
    is_frequent = counts.word_occurrences >= MIN_COUNT
    masks = {"words": is_frequent, "bigrams": counts.bigram_texts >= MIN_COUNT}
    indices = {axis: np.flatnonzero(mask) for axis, mask in masks.items() if not mask.all()}
    public_word_indices = is_frequent.cumsum(dtype=np.int32) - 1
    tables = dict(counts.tables)
    tables["words"] = [counts.words[word] for word in np.flatnonzero(is_frequent).tolist()]
    tables["bigrams"] = public_word_indices[counts.bigrams[masks["bigrams"]]]
    for name, axes in TABLE_AXES.items():
        if axes and axes[0] in indices:
            tables[name] = tables[name][indices[axes[0]]]
        if len(axes) == 2 and axes[1] in indices:
            tables[name] = tables[name][:, indices[axes[1]]]
    return tables


def _summarize_rare_words(counts: Counts) -> dict[str, np.ndarray]:
    """Return the arrays of `Counts.summary`, with no decision yet."""
    is_frequent, labels = counts.word_occurrences >= MIN_COUNT, np.arange(len(counts.labels))
    function_words = find_function_words(counts)
    is_most_frequent = np.arange(len(counts.words)) == function_words.most_frequent
    masks = np.stack([is_most_frequent, function_words.ubiquitous_mask, function_words.mask])
    return {
        "totals": np.array([counts.word_count, counts.token_count], np.int64),
        "function_words": masks[:, is_frequent],
        "rare_maxima": compute_rare_maxima(counts, labels, MIN_COUNT),
        "decisions": np.zeros((0, 2), np.uint64),
    }
