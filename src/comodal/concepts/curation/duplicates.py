"""Find texts that several scenes repeat, exactly or nearly.

Texts are compared as their tokens, so case, punctuation and spacing do not matter. Two are near duplicates
if they share most of their character 4-grams. MinHash with banding (Broder 1997; Leskovec, Rajaraman and
Ullman, Mining of Massive Datasets, chapter 3) proposes the pairs, and each is then measured exactly.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import polars as pl
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from comodal.concepts.counting.sample import hash_label_sets
from comodal.concepts.counting.tokenizers import tokenize
from comodal.data.content_hashes import combine_hashes
from comodal.errors import ComodalError
from comodal.io.inputs import ScenesLike, to_scenes
from comodal.progress import log

_DEFAULT_SIMILARITY = 0.8
_MIN_SIMILARITY = 0.7  # below it, the bands miss many pairs
_SHINGLE_LENGTH = 4
# Bands overlap by half. A pair of similarity 0.8 shares one with a probability of over 0.99.
_SIGNATURE_LENGTH, _BAND_WIDTH = 84, 6
_MAX_ESTIMATE_ERROR = 0.13  # three standard errors of a signature's estimate of a similarity of 0.8
_BLOCK_CHARACTERS = 1 << 17  # the shingles of a block stay in the CPU cache


def find_duplicates(
    scenes: ScenesLike, *, min_similarity: float = _DEFAULT_SIMILARITY, **read_options: object
) -> pl.DataFrame:
    """Return a row for each scene in each group of equal or nearly equal texts.

    The columns are group, from 1; file; id; labels; conflict, whether the group's labelled scenes differ in
    their labels; and text, the one of the scene's texts that is repeated. Groups with a conflict come first,
    then those that span files, then the largest.

    Args:
        scenes: paths, a frame, dicts or the result of `read_scenes`.
        min_similarity: link two texts whose character 4-grams have this Jaccard similarity. A group is a
            connected component of those links. At 1, only texts with the same tokens are linked.
        read_options: the fields of `SceneReadOptions`.
    """
    if not _MIN_SIMILARITY <= min_similarity <= 1:
        raise ComodalError(f"min_similarity must be from {_MIN_SIMILARITY} to 1, got {min_similarity}")
    opened_scenes = to_scenes(scenes, single_pass=True, **read_options)
    table = opened_scenes.collect().with_row_index("scene")
    if "file" not in table:
        table = table.with_columns(file=pl.lit(opened_scenes.shards[0].name or None, pl.String))
    rows = table.select("scene", text="texts").explode("text", empty_as_null=False)
    rows = rows.filter(pl.col("text").str.strip_chars() != "")
    if rows.is_empty():
        raise ComodalError("no scene has text to compare; name a table's column with --text-column")
    rows = rows.with_columns(normalized=_normalize_texts(rows["text"]))
    # Sorted, so that the result does not depend on the order of the scenes.
    distinct = rows.select(pl.col("normalized").unique().sort())
    components = _find_components(distinct["normalized"], min_similarity)
    rows = rows.join(distinct.with_columns(component=components), "normalized", maintain_order="left")
    rows = rows.unique(["component", "scene"], keep="first", maintain_order=True).filter(
        pl.len().over("component") > 1
    )
    return _rank_groups(rows.join(table.drop("texts"), "scene", maintain_order="left"))


def log_duplicates(duplicates: pl.DataFrame) -> None:
    """Log the totals of the result of `find_duplicates`, and how many scenes each file shares with others."""
    group_count, conflict_count = (
        rows["group"].n_unique() for rows in (duplicates, duplicates.filter("conflict"))
    )
    log.info(f"{group_count:,} groups of repeated texts, {conflict_count:,} with conflicting labels")
    leaks = duplicates.filter(pl.col("file").n_unique().over("group") > 1)
    for file, scene_count in leaks.group_by("file").agg(pl.col("id").n_unique()).sort("file").rows():
        log.info(f"  {file}: {scene_count:,} scenes have a text that another file has too")


def _normalize_texts(texts: pl.Series) -> pl.Series:
    """Return each text's tokens, joined by spaces. A text without tokens, such as an emoji, is kept."""
    parts = []
    for block in _split_by_length(texts.str.len_bytes().to_numpy(), 16 * _BLOCK_CHARACTERS):
        composed = texts[block].str.normalize("NFKC")
        joined = tokenize(composed).list.join(" ")
        parts.append(joined.zip_with(joined != "", composed.str.strip_chars()))
    return pl.concat(parts)


def _split_by_length(lengths: np.ndarray, block_length: int) -> Iterator[slice]:
    """Yield consecutive slices of `lengths` whose sums are about `block_length`."""
    block_indices = np.cumsum(lengths, dtype=np.int64) // block_length
    starts = np.flatnonzero(np.diff(block_indices, prepend=-1))
    return (slice(start, stop) for start, stop in pairwise([*starts.tolist(), len(lengths)]))


def _hash_shingles(texts: pl.Series) -> tuple[np.ndarray, np.ndarray]:
    """Return the uint32 hashes of the texts' 4-grams, concatenated, and the number that each text has."""
    padded = " " + texts + "  "
    lengths = padded.str.len_chars().to_numpy().astype(np.int64)
    characters = np.frombuffer(padded.str.join().item().encode("utf-32-le"), np.uint32).astype(np.uint64)
    pairs = characters[:-1] << 32 | characters[1:]
    hashes = combine_hashes(combine_hashes(pairs[:-2], np.uint64(1)), pairs[2:])
    is_within_text = np.ones(len(characters), bool)
    is_within_text[np.cumsum(lengths)[:, None] - np.arange(1, _SHINGLE_LENGTH)] = False
    return hashes[is_within_text[: len(hashes)]].astype(np.uint32), lengths - (_SHINGLE_LENGTH - 1)


def _compute_signatures(texts: pl.Series, lengths: np.ndarray) -> np.ndarray:
    """Return the low byte of each MinHash of each text, shape (texts, `_SIGNATURE_LENGTH`)."""
    seeds = np.arange(1, _SIGNATURE_LENGTH + 1, dtype=np.uint64)
    multipliers = combine_hashes(seeds, seeds).astype(np.uint32) | 1
    signatures = np.empty((len(texts), _SIGNATURE_LENGTH), np.uint8)
    for block in _split_by_length(lengths, _BLOCK_CHARACTERS):
        shingles, counts = _hash_shingles(texts[block])
        starts = np.cumsum(counts) - counts
        for index, multiplier in enumerate(multipliers):
            signatures[block, index] = np.minimum.reduceat(shingles * multiplier, starts)
    return signatures


def _propose_pairs(signatures: np.ndarray, band_start: int) -> np.ndarray:
    """Pair each text with the previous and the first text that have its band, shape (2, pairs).

    That is linear in the size of a bucket, and connects it as all pairs would if its texts are alike.
    """
    # Two more bytes order a bucket, so that neighbours are the most alike.
    columns = np.arange(band_start, band_start + 8)
    keys = signatures.take(columns, axis=1, mode="wrap").view(">u8").ravel().astype(np.uint64)
    order = (
        pl.select(pl.int_range(len(keys)).sort_by(pl.Series(keys), maintain_order=True)).to_numpy().ravel()
    )
    buckets = keys[order] >> 8 * (8 - _BAND_WIDTH)
    positions = np.flatnonzero(buckets[1:] == buckets[:-1]) + 1
    firsts = np.searchsorted(buckets, buckets[positions])
    is_distant = firsts < positions - 1
    return order[np.hstack([[positions - 1, positions], [firsts[is_distant], positions[is_distant]]])]


def _measure_similarities(texts: pl.Series, lengths: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return the Jaccard similarity of the 4-grams of each pair of texts, shape (pairs,)."""
    similarities = np.empty(pairs.shape[1])
    for block in _split_by_length(lengths[pairs].sum(axis=0), _BLOCK_CHARACTERS):
        pair_count = block.stop - block.start
        key_sets = []
        for indices in pairs[:, block]:
            shingles, counts = _hash_shingles(texts.gather(indices))
            keys = np.sort(np.repeat(np.arange(pair_count) << 32, counts) | shingles)
            key_sets.append(keys[np.diff(keys, prepend=-1) > 0])
        keys = np.sort(np.concatenate(key_sets))
        shared_counts = np.bincount(keys[1:][keys[1:] == keys[:-1]] >> 32, minlength=pair_count)
        similarities[block] = shared_counts / (np.bincount(keys >> 32) - shared_counts)
    return similarities


def _find_components(texts: pl.Series, min_similarity: float) -> np.ndarray:
    """Return the index of the connected component of each of the distinct `texts`, shape (texts,)."""
    components = np.arange(len(texts))
    if min_similarity == 1:
        return components
    lengths = texts.str.len_chars().to_numpy().astype(np.int64)
    signatures = _compute_signatures(texts, lengths)
    for band_start in range(0, _SIGNATURE_LENGTH, _BAND_WIDTH // 2):
        pairs = _propose_pairs(signatures, band_start)
        pairs = pairs[:, components[pairs[0]] != components[pairs[1]]]
        estimates = (signatures[pairs[0]] == signatures[pairs[1]]).mean(axis=1)
        pairs = pairs[:, estimates >= min_similarity - _MAX_ESTIMATE_ERROR]
        left, right = components[pairs[:, _measure_similarities(texts, lengths, pairs) >= min_similarity]]
        links = coo_array((np.ones(len(left), bool), (left, right)), shape=(len(texts), len(texts)))
        components = connected_components(links, directed=False)[1][components]
    return components


def _rank_groups(rows: pl.DataFrame) -> pl.DataFrame:
    """Return the table of `find_duplicates`, from a row for each scene in each `component`."""
    rows = rows.with_columns(label_set=hash_label_sets(rows["labels"])[0])
    groups = rows.group_by("component").agg(
        conflict=pl.max("label_set") > pl.col("label_set").replace(0, None).min(),
        is_leak=pl.col("file").first().ne_missing(pl.col("file").last()),
        size=pl.len(),
        first_text=pl.min("normalized"),
    )
    groups = groups.with_columns(pl.col("conflict").fill_null(False))
    groups = groups.sort("conflict", "is_leak", "size", "first_text", descending=[True, True, True, False])
    rows = rows.join(groups.with_columns(group=pl.int_range(1, pl.len() + 1)), "component")
    return rows.sort("group", "file", "id", "text", "label_set").select(
        "group", "file", "id", "labels", "conflict", "text"
    )
