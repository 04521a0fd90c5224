"""A bounded sample of a graph's scenes, which does not depend on their order or on how they were sharded."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from comodal.concepts.counting.indexing import compute_offsets, index_labels
from comodal.data.content_hashes import hash_strings, sum_hash_lists
from comodal.data.scenes import SCENE_SCHEMA

_MAX_SIZE = 20_000_000
# A scene's size is its bytes of text plus these, which stand for the time that its rows take in training.
_SCENE_SIZE = 24
_LABEL_SIZE = 4
# Without a limit, the copies of one scene could fill the sample.
_MAX_COPIES = 32
_MAX_PENDING_BATCHES = 500
_MAX_PENDING_BYTES = 16_000_000
# The high bits of a key depend only on the texts, so most scenes are rejected before their labels are read.
_LABEL_BITS = 24
_NO_KEY_LIMIT = 2**64 - 1
_LIST_COLUMNS = ("labels", "texts")
_SCHEMA = pl.Schema(
    {"key": pl.UInt64(), "size": pl.Int64(), **{name: SCENE_SCHEMA[name] for name in _LIST_COLUMNS}}
)


@dataclass(frozen=True)
class SceneSample:
    """The scenes with text whose content hashes are lowest, up to a total size (a bottom-k sample).

    Attributes:
        scenes: The columns key, size, labels and texts, in no particular order.
        key_limit: Scenes with this key or a higher one are left out.
        pending_batches: Batches that `flush` has yet to add.
        pending_bytes: Their estimated size in memory.
    """

    scenes: pl.DataFrame = field(default_factory=_SCHEMA.to_frame)
    key_limit: int = _NO_KEY_LIMIT
    pending_batches: tuple[pl.DataFrame, ...] = ()
    pending_bytes: float = 0

    @property
    def fraction(self) -> float:
        """The expected fraction of the scenes that are in the flushed sample. It is 1 if all of them fit."""
        return self.key_limit / _NO_KEY_LIMIT

    def add_batch(self, batch: pl.DataFrame) -> SceneSample:
        """Return this sample with a batch of scenes. The work is deferred, so a small batch costs little."""
        batches = (*self.pending_batches, batch[list(_LIST_COLUMNS)])
        byte_count = self.pending_bytes + batch.estimated_size()
        sample = replace(self, pending_batches=batches, pending_bytes=byte_count)
        is_due = len(batches) >= _MAX_PENDING_BATCHES or byte_count >= _MAX_PENDING_BYTES
        return sample.flush() if is_due else sample

    def flush(self) -> SceneSample:
        """Return this sample with no pending batch."""
        if not self.pending_batches:
            return self
        candidates = _select_candidates(pl.concat(self.pending_batches), self.key_limit)
        return _trim_scenes(pl.concat([self.scenes, candidates]), self.key_limit)

    def merge(self, other: SceneSample) -> SceneSample:
        left, right = self.flush(), other.flush()
        return _trim_scenes(pl.concat([left.scenes, right.scenes]), min(left.key_limit, right.key_limit))

    def pack(self) -> dict[str, np.ndarray]:
        """Return the arrays for a state file."""
        sample = self.flush()
        return {
            "sample.key_limit": np.array([sample.key_limit], np.uint64),
            "sample.scenes": np.frombuffer(
                sample.scenes.write_ipc(None, compression="lz4").getvalue(), np.uint8
            ),
        }

    @classmethod
    def unpack(cls, arrays: Mapping[str, np.ndarray]) -> SceneSample | None:
        """Return the sample in a state file, or None if it has none."""
        if "sample.scenes" not in arrays:
            return None
        return cls(pl.read_ipc(arrays["sample.scenes"].tobytes()), int(arrays["sample.key_limit"][0]))


def merge_samples(left: SceneSample | None, right: SceneSample | None) -> SceneSample | None:
    """Return the sample of two graphs' scenes, or None if either graph keeps no sample."""
    return None if left is None or right is None else left.merge(right)


def _select_candidates(batch: pl.DataFrame, key_limit: int) -> pl.DataFrame:
    """Return the scenes whose keys may be under `key_limit`. The order of labels and texts has no effect."""
    text_hashes, byte_counts = hash_text_lists(batch["texts"])
    keys = text_hashes >> _LABEL_BITS << _LABEL_BITS
    mask = (byte_counts > 0) & (keys <= key_limit)
    # A polars string is a view that keeps its whole batch in memory. Concatenation copies it.
    scenes = batch.filter(mask).select(pl.all().list.eval(pl.element() + ""))
    label_hashes, label_counts = hash_label_sets(scenes["labels"])
    columns = {
        "key": keys[mask] | label_hashes >> (64 - _LABEL_BITS),
        "size": byte_counts[mask] + _SCENE_SIZE + _LABEL_SIZE * label_counts,
    }
    return pl.DataFrame(columns).hstack(scenes)


def hash_text_lists(text_lists: pl.Series) -> tuple[np.ndarray, np.ndarray]:
    """Return the hash of each scene's stripped, non-blank texts in any order, and their length in bytes."""
    texts = text_lists.explode(empty_as_null=False).str.strip_chars()
    offsets = compute_offsets(text_lists.list.len().to_numpy())
    byte_counts = texts.str.len_bytes().to_numpy().astype(np.int64)
    return sum_hash_lists(hash_strings(texts) * (byte_counts > 0), offsets), sum_hash_lists(
        byte_counts, offsets
    )


def hash_label_sets(label_lists: pl.Series) -> tuple[np.ndarray, np.ndarray]:
    """Return the hash of each scene's set of labels, and the size of that set."""
    labels = index_labels(label_lists)
    presence = labels.sum_by_name(np.ones(len(labels.indices), bool)).tocsc()
    return sum_hash_lists(hash_strings(labels.names)[presence.indices], presence.indptr), np.diff(
        presence.indptr
    )


def _trim_scenes(scenes: pl.DataFrame, key_limit: int) -> SceneSample:
    """Keep the lowest keys under `key_limit` that fit. Equal keys are kept or dropped together."""
    keys, sizes = scenes["key"].to_numpy(), scenes["size"].to_numpy()
    order = np.argsort(keys)
    sorted_keys = keys[order]
    copy_indices = np.arange(len(keys)) - sorted_keys.searchsorted(sorted_keys)
    order = order[copy_indices < _MAX_COPIES]
    fitting_count = sizes[order].cumsum().searchsorted(_MAX_SIZE, "right")
    if fitting_count < len(order):
        key_limit = min(key_limit, int(keys[order[fitting_count]]))
    mask = np.zeros(len(keys), bool)
    mask[order] = keys[order] < key_limit
    return SceneSample(scenes.filter(mask), key_limit)
