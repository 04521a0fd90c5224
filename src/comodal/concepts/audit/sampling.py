"""Read the scenes of an audit with their vectors' rows, and draw the bounded sample that it learns from."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from comodal.concepts.counting.indexing import index_tokens
from comodal.concepts.counting.sample import hash_label_sets
from comodal.concepts.counting.sources import read_distinct_scenes
from comodal.data.class_labels import look_up_labels
from comodal.data.content_hashes import combine_hashes, hash_strings, sum_hash_lists
from comodal.data.scenes import Scenes
from comodal.data.view import View
from comodal.errors import ComodalError
from comodal.progress import log, track_progress

_MAX_BATCH_SCENES = 20_000
_MAX_SAMPLE_SCENES = 100_000
_MAX_SAMPLE_BYTES = 15_000_000
_MAX_COPIES = 2  # of one scene, so that a mistake that was copied many times is not learned as a rule
# Above this fraction of the scenes, an empty label list means "not labelled yet", not "nothing".
_MAX_UNLABELLED_FRACTION = 0.1
# Data is single-label if at most this fraction of its labelled scenes have several labels.
_MAX_MULTI_LABEL_FRACTION = 0.005
HAS_LABELS = pl.col("labels").list.len() > 0


@dataclass(frozen=True)
class SceneVectors:
    """A view whose rows belong to scenes.

    Attributes:
        scene_rows: The rows of each scene, boolean (scenes, rows).
        hashes: A hash of each scene's vectors, or 0 if it has none.
    """

    name: str
    view: View
    scene_rows: csr_array
    hashes: np.ndarray


@dataclass(frozen=True)
class Sample:
    """The scenes that an audit learns from, and totals over all the scenes that it can score.

    Attributes:
        scenes: Rows from `read_keyed_scenes`, in an order that depends only on their content.
        labels: Every label, the most frequent first.
        label_counts: The number of scenes with each of `labels`.
        scene_count: The number of scenes that `label_counts` covers.
        scores_unlabelled: Whether an empty label list is a claim that no label applies.
        is_single_label: Whether a scene is meant to have exactly one label.
    """

    scenes: pl.DataFrame
    labels: pl.Series
    label_counts: np.ndarray
    scene_count: int
    scores_unlabelled: bool
    is_single_label: bool


def match_views(scenes: Scenes, views: dict[str, View]) -> list[SceneVectors]:
    """Match the rows of `views` to `scenes`: by id, or by position if a view has no ids."""
    if not views:
        return []
    id_batches = [batch["id"] for batch in read_distinct_scenes(scenes, log_repeats=False)]
    ids = pl.concat([pl.Series("id", [], pl.String), *id_batches]).to_frame().with_row_index("label")
    matches = []
    for name, view in sorted(views.items()):
        row_scenes = look_up_labels(ids, view.ids, len(view), view, "scene")
        row_hashes = _hash_rows(view)
        rows = np.flatnonzero(row_scenes.is_not_null().to_numpy() & (row_hashes > 0))
        coordinates = row_scenes.gather(rows).to_numpy(), rows
        scene_rows = csr_array((np.ones(len(rows), bool), coordinates), (ids.height, len(view)))
        hashes = sum_hash_lists(row_hashes[scene_rows.indices], scene_rows.indptr)
        if missing_count := np.count_nonzero(hashes == 0):
            log.warning(f"{view.name}: {missing_count:,} of {ids.height:,} scenes have no vector")
        matches.append(SceneVectors(name, view, scene_rows, hashes))
    return matches


def _hash_rows(view: View) -> np.ndarray:
    """Return a hash of a fixed random projection of each row, or 0 for a missing row."""
    direction = np.random.default_rng(0).standard_normal(view.width)
    hashes = np.zeros(len(view), np.uint64)
    for rows in view.split_rows():
        vectors, is_present = view.read_rows(rows)
        # Dropping the low bits removes the rounding, which depends on a row's position in its block.
        bits = (vectors @ direction).view(np.uint64) >> 24
        hashes[rows] = combine_hashes(bits, np.uint64(1)) * is_present
    return hashes


def read_keyed_scenes(
    scenes: Scenes, vectors: Sequence[SceneVectors], description: str, *, log_repeats: bool = False
) -> Iterator[pl.DataFrame]:
    """Yield batches of distinct scenes with the columns `scene`, their index, and `key`.

    The key is the hash of a scene's vectors, or else the MinHash of its texts, or else null. It decides the
    fold, so copies share a fold whatever their ids, case or punctuation, and cannot support each other.
    """
    start = 0
    normalized_labels = pl.col("labels").list.eval(pl.element().str.normalize("NFC"))
    with track_progress(description, unit="scenes") as progress:
        for whole_batch in read_distinct_scenes(scenes, log_repeats=log_repeats):
            for part in whole_batch.iter_slices(_MAX_BATCH_SCENES):
                batch = part.with_columns(normalized_labels.list.unique(maintain_order=True))
                vector_keys = np.zeros(batch.height, np.uint64)
                for scene_vectors in vectors:
                    vector_keys += scene_vectors.hashes[start : start + batch.height]
                keys = np.where(vector_keys > 0, vector_keys, _hash_texts(batch["texts"]))
                yield batch.with_row_index("scene", start).with_columns(key=pl.Series(keys).replace(0, None))
                start += batch.height
                progress.update(batch.height)


def _hash_texts(texts: pl.Series) -> np.ndarray:
    """Return the lowest of each scene's texts' sums of token hashes, or 0 for a scene without tokens."""
    tokens = index_tokens(texts.explode(empty_as_null=False))
    text_hashes = sum_hash_lists(hash_strings(tokens.names)[tokens.indices], tokens.offsets)
    text_scenes = np.repeat(np.arange(len(texts)), texts.list.len().to_numpy())
    # Subtracting 1 wraps the hash 0, of a text without tokens, to the highest value.
    minima = np.full(len(texts), np.iinfo(np.uint64).max)
    np.minimum.at(minima, text_scenes, text_hashes - 1)
    return minima + 1


def draw_sample(batches: Iterable[pl.DataFrame], *, fully_labelled: bool) -> Sample:
    """Count the labels in `batches` from `read_keyed_scenes`, and keep the scenes of the lowest hashes.

    With `fully_labelled`, an empty label list means that no label applies, however many scenes have one.
    """
    samples: dict[bool, pl.DataFrame] = {}  # by whether the scenes have labels
    max_orders = dict.fromkeys([True, False], 2**64 - 1)
    label_counts = pl.DataFrame(schema={"labels": pl.String, "count": pl.Int64})
    size_counts = np.zeros(3, np.int64)  # scenes with no label, one, and several
    for whole_batch in batches:
        batch = whole_batch.drop_nulls("key")
        size_counts += np.bincount(batch["labels"].list.len().clip(0, 2).to_numpy(), minlength=3)
        batch_counts = batch["labels"].explode(empty_as_null=False).value_counts().cast({"count": pl.Int64})
        label_counts = pl.concat([label_counts, batch_counts]).group_by("labels").sum()
        keys = batch["key"].to_numpy()
        batch = batch.with_columns(order=combine_hashes(keys, keys))
        for has_labels, max_order in max_orders.items():
            part = _add_content_hashes(batch.filter(HAS_LABELS.eq(has_labels), pl.col("order") <= max_order))
            if part.height or has_labels not in samples:
                parts = [samples.get(has_labels, part.clear()), part]
                samples[has_labels], max_orders[has_labels] = _truncate_sample(parts, max_order)

    unlabelled_count, labelled_count = int(size_counts[0]), int(size_counts[1:].sum())
    if not labelled_count:
        raise ComodalError(
            "no scene has both labels and text, so nothing can disagree; give files with both, name a "
            "table's columns with --label-column and --text-column, or give vectors as NAME=FILE"
        )
    has_few_unlabelled = bool(unlabelled_count <= _MAX_UNLABELLED_FRACTION * size_counts.sum())
    has_few_multi_label = bool(size_counts[2] <= _MAX_MULTI_LABEL_FRACTION * labelled_count)
    scores_unlabelled = fully_labelled or has_few_unlabelled
    if not scores_unlabelled:
        log.warning(
            f"{unlabelled_count:,} of {size_counts.sum():,} scenes with text or vectors have no labels; "
            "taken as not labelled yet, they get suggested labels and no suspicion. "
            "If no label applies to them, pass --fully-labelled"
        )
    label_counts = label_counts.sort("count", "labels", descending=[True, False])
    return Sample(
        _truncate_sample(samples.values(), 0)[0] if scores_unlabelled else samples[True],
        label_counts["labels"],
        label_counts["count"].to_numpy(),
        labelled_count + unlabelled_count * scores_unlabelled,
        scores_unlabelled,
        has_few_multi_label and (has_few_unlabelled or not fully_labelled),
    )


def _add_content_hashes(scenes: pl.DataFrame) -> pl.DataFrame:
    texts = scenes["texts"].list.join(" ")
    return scenes.with_columns(
        label_hash=hash_label_sets(scenes["labels"])[0],
        text_hash=hash_strings(texts),
        byte_count=texts.str.len_bytes().cast(pl.Int64),
    )


def _truncate_sample(parts: Iterable[pl.DataFrame], max_order: int) -> tuple[pl.DataFrame, int]:
    """Return the first scenes of `parts` that fit, and the order of the next one, or else `max_order`."""
    scenes = pl.concat(parts).sort("order", "label_hash", "text_hash")
    scenes = scenes.filter(pl.int_range(pl.len()).over("order", "label_hash") < _MAX_COPIES)
    sample = scenes.head(_MAX_SAMPLE_SCENES).filter(pl.col("byte_count").cum_sum() <= _MAX_SAMPLE_BYTES)
    # A gathered string column keeps the buffers of every batch alive, and serialising it compacts them.
    compacted = pl.read_ipc(sample.write_ipc(None).getvalue())
    return compacted, scenes["order"][sample.height] if sample.height < scenes.height else max_order
