"""What the concept graph consumes: batches of scenes, grouped into shards."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from comodal.errors import ComodalError
from comodal.storage import SourceFile

# A batch is a polars frame of this schema. No list is null or holds a null; labels may repeat.
SCENE_SCHEMA = pl.Schema({"id": pl.String(), "labels": pl.List(pl.String), "texts": pl.List(pl.String)})
# A shard's batches may also have this column, the file name of each scene's image. Only hashing reads it.
IMAGE_COLUMN = "image"

# Counting one scene costs its labels times its labels, texts and words, plus its words times the window.
MAX_LABELS = 2_000
MAX_TEXTS = 10_000
MAX_TEXT_BYTES = 1_000_000
# Up to this many rows, a Python loop over a batch takes less time than a few polars calls.
MAX_SMALL_BATCH_ROWS = 32


@dataclass(frozen=True)
class SceneShard:
    """Scenes that can be read independently: one native file, or all the files that join by id.

    Attributes:
        batches: yields frames of `SCENE_SCHEMA`, with a null id where the input has none. It pickles, so
            that a worker can call it, and yields the same batches each time, so that a job can resume.
        sources: returns the name and content hash of each file.
        name: the file name that tells this shard from the others, or "" for scenes from memory.
        paths: the files that hold the scenes.
    """

    batches: Callable[[], Iterator[pl.DataFrame]]
    sources: Callable[[], tuple[SourceFile, ...]] = tuple
    name: str = ""
    paths: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Scenes:
    """Scenes that can be read any number of times, a batch at a time.

    Attributes:
        shards: the inputs, which are appended.
        auxiliary_paths: files that are read but hold no scenes, such as class names.
    """

    shards: tuple[SceneShard, ...]
    auxiliary_paths: tuple[Path, ...] = ()

    @property
    def paths(self) -> tuple[Path, ...]:
        """Every file that is read."""
        return (*(path for shard in self.shards for path in shard.paths), *self.auxiliary_paths)

    def __iter__(self) -> Iterator[pl.DataFrame]:
        """Yield every batch in order. A scene without an id gets its index among all the scenes.

        With several shards, whose ids may collide, a last column `file` holds the name of the shard.
        """
        start = 0
        for shard in self.shards:
            file_column = {"file": pl.lit(shard.name)} if len(self.shards) > 1 else {}
            for batch in shard.batches():
                scene_indices = pl.int_range(start, start + batch.height).cast(pl.String)
                yield batch.select(pl.col("id").fill_null(scene_indices), "labels", "texts", **file_column)
                start += batch.height

    def collect(self) -> pl.DataFrame:
        """Return all the scenes in one frame, with the columns that iteration yields."""
        return pl.concat([SCENE_SCHEMA.to_frame(), *self], how="diagonal")


def check_scene_limits(batch: pl.DataFrame, describe_row: Callable[[int], str]) -> None:
    """Raise ComodalError if a scene exceeds a limit. `describe_row` returns a location: "a.jsonl, line 7"."""
    label_counts, text_counts, text_bytes = measure_scenes(batch)
    if label_counts.max(initial=0) > MAX_LABELS:  # repeats do not count, but are slow to remove
        label_counts = batch["labels"].list.unique().list.len().to_numpy()
    for unit, sizes, limit in (
        ("labels", label_counts, MAX_LABELS),
        ("texts", text_counts, MAX_TEXTS),
        ("bytes of text", text_bytes, MAX_TEXT_BYTES),
    ):
        if sizes.max(initial=0) > limit:
            row_index = int(np.argmax(sizes > limit))
            raise ComodalError(
                f"{describe_row(row_index)}: {sizes[row_index]:,} {unit}, and a scene may have {limit:,}; "
                "split the scene"
            )


def measure_scenes(batch: pl.DataFrame) -> np.ndarray:
    """Return each scene's numbers of labels, of texts and of UTF-8 bytes of text, shape (3, scenes)."""
    labels, texts = batch["labels"], batch["texts"]
    if batch.height <= MAX_SMALL_BATCH_ROWS:
        text_lists = texts.to_list()
        byte_counts = [len("".join(strings).encode()) for strings in text_lists]
        return np.array([list(map(len, labels.to_list())), list(map(len, text_lists)), byte_counts], np.int64)
    text_bytes = texts.list.eval(pl.element().str.len_bytes()).list.sum()
    return np.array(
        [sizes.to_numpy() for sizes in (labels.list.len(), texts.list.len(), text_bytes)], np.int64
    )


def skip_rows(read_batches: Callable[[], Iterator[pl.DataFrame]], row_count: int) -> Iterator[pl.DataFrame]:
    """Yield the batches without their first `row_count` rows."""
    for batch in read_batches():
        yield batch[row_count:]
        row_count = max(row_count - batch.height, 0)
