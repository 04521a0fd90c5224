"""The interface of a scene format, and the helpers that its implementations share.

A format subclasses `SceneInput` (one file holds the data set) or `SceneDirectory` (one file an image),
sets `format_name`, implements `detect` and `read_batches`, and is listed in `registry.py`.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import polars as pl
import xxhash

from comodal.data.scenes import SCENE_SCHEMA
from comodal.io.files import hash_file, read_head
from comodal.io.options import SceneReadOptions
from comodal.progress import log
from comodal.storage import JsonObject, SourceFile

# A row is a scene or a part of one. `file` is the name of its image, or null if that is unknown.
INPUT_SCHEMA = pl.Schema({**SCENE_SCHEMA, "file": pl.String()})
# The bits of `content_flags`.
HAS_LABELS, HAS_TEXTS = 1, 2
# Starts a label that a row's confidence or verdict rejects. The join removes it, after it has shown that the
# row's text is a repeat.
REJECTED_PREFIX = "\0"

_MAX_DETECTION_FILES = 100


class SceneInput(ABC):
    """An open input in one format. It must pickle, because a cluster worker may read it.

    Attributes:
        format_name: the name of the format, such as "coco".
        has_local_ids: the ids only number this input's images, so other inputs match by `file` first.
        uses_names: the labels are codes, which the `names` option translates.
        marks_rejected_labels: `read_sections` may yield labels that start with `REJECTED_PREFIX`.
    """

    format_name: ClassVar[str]
    has_local_ids = False
    uses_names = False
    marks_rejected_labels = False

    def __init__(self, path: Path, options: SceneReadOptions) -> None:
        self.path = path
        self.options = options

    @classmethod
    @abstractmethod
    def detect(cls, path: Path, head: bytes) -> bool:
        """Return whether the file has this format.

        `head` is about the first 64 kB of its text as UTF-8, decompressed and without leading whitespace.
        It may end inside a line, and is empty for a binary file.
        """

    @classmethod
    def open_file(cls, path: Path, options: SceneReadOptions) -> SceneInput:
        """Open a file that `detect` accepted."""
        return cls(path, options)

    @property
    def paths(self) -> tuple[Path, ...]:
        """Every file that is read, other than `options.names`."""
        return (self.path,)

    @abstractmethod
    def read_batches(self) -> Iterator[pl.DataFrame]:
        """Yield frames made by `build_batch`, the same on every call.

        Every row needs an id. Rows that share one become one scene, in order of first appearance.
        """

    def read_sections(self) -> Iterator[tuple[int, pl.DataFrame]]:
        """Yield (section index, batch). Sections, such as sheets, are treated like separate files."""
        return ((0, batch) for batch in self.read_batches())

    @cached_property
    def content_flags(self) -> int:
        """Whether the input brings labels, texts or both."""
        flags = 0
        for batch in self.read_batches():
            flags |= compute_content_flags(batch)
        return flags

    def check_grouping(self, row_count: int, scene_count: int) -> None:  # noqa: B027
        """Report that the ids group `row_count` rows into `scene_count` scenes, or raise ComodalError."""

    def describe(self) -> JsonObject:
        """Return the path and the format, and for a table its columns by use."""
        return {"path": str(self.path), "format": self.format_name}

    def hash_content(self) -> SourceFile:
        """Return the name and content hash that a model records for this input."""
        return hash_file(self.path)

    def log_rejected_labels(self, label_count: int) -> None:
        """Report how many labels failed `is_confident`."""
        if label_count:
            log.info(
                f"{self.path.name}: left out {label_count:,} labels "
                f"with confidence 0 or below {self.options.min_confidence}"
            )


class SceneDirectory(SceneInput):
    """An input of one file an image, from a directory or a glob. `detect` tests one such file.

    Attributes:
        file_pattern: the glob of the format's files, relative to the directory.
        files: the files to read.
        path: their deepest common directory.
    """

    file_pattern: ClassVar[str]
    has_local_ids = True
    content_flags = HAS_LABELS  # which spares a pass over every file

    def __init__(self, files: Sequence[Path], options: SceneReadOptions) -> None:
        common_directory = os.path.commonpath({file.parent for file in files})
        super().__init__(Path(common_directory), options)
        self.files = list(files)

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(self.files)

    @classmethod
    def list_candidates(cls, directory: Path) -> list[Path]:
        """Return the files under `directory` that would be read if it had this format."""
        return list_visible_files(directory, cls.file_pattern)

    @classmethod
    def find_files(cls, directory: Path) -> list[Path]:
        """Return the files to read under `directory`, or none if it has another format."""
        files = cls.list_candidates(directory)
        is_detected = any(cls.detect(file, read_head(file)) for file in files[:_MAX_DETECTION_FILES])
        return files if is_detected else []

    def get_relative_name(self, file: Path) -> str:
        """Return the path of `file` below `self.path`, without its suffix, as valid Unicode."""
        relative_path = "/".join(file.parts[len(self.path.parts) :])
        return relative_path.removesuffix(file.suffix).encode(errors="replace").decode()

    def hash_content(self) -> SourceFile:
        hasher = xxhash.xxh3_128()
        for file in self.files:
            hasher.update(self.get_relative_name(file).encode() + b"\0" + file.read_bytes() + b"\0")
        return SourceFile(self.path.name, hasher.hexdigest())


def list_visible_files(directory: Path, pattern: str) -> list[Path]:
    return sorted(path for path in directory.glob(pattern) if not path.name.startswith("."))


def build_batch(**columns: pl.Series) -> pl.DataFrame:
    """Return a frame of `INPUT_SCHEMA` from some of its columns. The others are null, or empty lists."""
    defaults = [
        pl.lit([] if dtype.is_nested() else None, dtype).alias(name)
        for name, dtype in INPUT_SCHEMA.items()
        if name not in columns
    ]
    return pl.DataFrame(columns).with_columns(defaults)[INPUT_SCHEMA.names()]


def compute_content_flags(rows: pl.DataFrame) -> int:
    has_labels, has_texts = rows.select(pl.col("labels", "texts").list.len().sum() > 0).row(0)
    return HAS_LABELS * has_labels | HAS_TEXTS * has_texts


def wrap_in_lists(strings: pl.Series) -> pl.Series:
    """Convert each string to a list of one, and each null to an empty list."""
    return strings.to_frame().select(pl.concat_list(pl.first()).list.drop_nulls()).to_series()


def is_confident(confidence: pl.Series, min_confidence: float) -> pl.Series:
    """Return the mask of labels to keep. Confidence 0 is a verified absence, and null is certainty."""
    return ((confidence > 0) & (confidence >= min_confidence)).fill_null(True)
