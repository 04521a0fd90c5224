"""YOLO labels: a text file for each image, and a line for each object that starts with its class number."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path

import polars as pl

from comodal.errors import ComodalError
from comodal.io.files import read_head, read_lines
from comodal.io.options import SceneReadOptions
from comodal.io.scenes.base import SceneDirectory, build_batch, is_confident
from comodal.io.scenes.class_names import find_yolo_names, read_numbered_names
from comodal.io.scenes.yolo_confidence import extract_confidences
from comodal.io.tables.reader import is_text_file
from comodal.progress import track_progress

_NUMBER = r"-?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
_OBJECT_LINE = re.compile(rf"(?P<code>\d{{1,9}})(?:\.0*)?(?P<numbers>(?:\s+{_NUMBER}){{4,}})", re.ASCII)
_OBJECT_PREFIX = re.compile(rb"\d+ \d\.\d")
_IMAGE_LIST_LINE = re.compile(r"[^\t,;|]+\.(jpe?g|png|bmp|webp|tiff?)", re.IGNORECASE)
_DOCUMENT_NAME = re.compile(r"(classes|(readme|license)(\.\w+)?)\.txt", re.IGNORECASE)
_SPLIT_LIST_NAMES = ("train.txt", "val.txt", "valid.txt", "trainval.txt", "test.txt")
_OBJECT_SCHEMA = pl.Schema(
    {
        "file_index": pl.Int64,
        "label": pl.String,
        "length": pl.Int64,
        "penultimate": pl.Float64,
        "last": pl.Float64,
    }
)
_MAX_SAMPLE_COUNT = 200
_MAX_DETECTION_FILES = 100


class YoloDirectory(SceneDirectory):
    """The label files of one directory or glob. An id is the file's stem, or its path if stems repeat."""

    format_name = "yolo"
    file_pattern = "**/*.txt"
    uses_names = True

    def __init__(self, files: Sequence[Path], options: SceneReadOptions) -> None:
        super().__init__(files, options)
        self.files = [file for file in files if file != options.names and not _is_auxiliary_file(file)]
        if not self.files:
            raise ComodalError(f"{files[0]} holds no YOLO labels; pass the directory of label files")
        directories = dict.fromkeys(file.parent for file in self.files)
        if options.names:
            self.names = dict.fromkeys(directories, read_numbered_names(options.names))
        else:
            self.names = {directory: find_yolo_names(directory, self.path) for directory in directories}

    @classmethod
    def detect(cls, path: Path, head: bytes) -> bool:
        if path.suffix.lower() != ".txt":
            return False
        if not head:  # an image without objects, unless the file is binary
            return is_text_file(path)
        first_line = _get_first_line(head)
        is_auxiliary = _DOCUMENT_NAME.fullmatch(path.name) or _IMAGE_LIST_LINE.fullmatch(first_line)
        return bool(is_auxiliary or _OBJECT_LINE.fullmatch(first_line))

    @classmethod
    def find_files(cls, directory: Path) -> list[Path]:
        """Return the text files in the subdirectories named `labels`, or all if there are none."""
        files = cls.list_candidates(directory)
        depth = len(directory.parts)
        files = [file for file in files if "labels" in file.parts[depth:]] or files
        heads = islice(filter(None, map(read_head, files)), _MAX_DETECTION_FILES)
        return files if any(_OBJECT_LINE.fullmatch(_get_first_line(head)) for head in heads) else []

    def read_batches(self) -> Iterator[pl.DataFrame]:
        has_unique_stems = len({file.stem for file in self.files}) == len(self.files)
        rejected_count = 0
        with track_progress("reading", total=len(self.files), unit="files") as progress_bar:
            for directory, group in groupby(self.files, lambda file: file.parent):
                files = list(group)
                relative_names = pl.Series([self.get_relative_name(file) for file in files])
                ids = relative_names.str.replace(".*/", "") if has_unique_stems else relative_names
                # Ultralytics keeps the image of labels/a.txt at images/a.jpg.
                yield build_batch(id=ids, file=relative_names.str.replace("(^|/)labels/", "${1}images/"))

                objects, samples = _read_objects(files, self.names[directory])
                confidences = extract_confidences(objects, samples, directory, self.options.min_confidence)
                accepted = objects.filter(is_confident(confidences, self.options.min_confidence))
                rejected_count += objects.height - accepted.height
                by_file = accepted.group_by("file_index", maintain_order=True).agg("label")
                yield build_batch(id=ids.gather(by_file["file_index"]), labels=by_file["label"])
                progress_bar.update(len(files))
        self.log_rejected_labels(rejected_count)


def _get_first_line(head: bytes) -> str:
    return head.partition(b"\n")[0].decode(errors="replace").strip()


def _is_auxiliary_file(file: Path) -> bool:
    """Return whether `file` is a README, a names file or a list of images, which exports keep with labels."""
    if _DOCUMENT_NAME.fullmatch(file.name):
        return True
    # A list of images may have any name. A label file's first bytes spare it the cost of decoding twice.
    with file.open("rb", buffering=0) as stream:
        if _OBJECT_PREFIX.match(stream.read(16)):
            return False
    head = read_head(file)
    return bool(_IMAGE_LIST_LINE.fullmatch(_get_first_line(head))) if head else file.name in _SPLIT_LIST_NAMES


def _read_objects(files: Sequence[Path], names: dict[str, str]) -> tuple[pl.DataFrame, list[list[float]]]:
    """Return a frame of `_OBJECT_SCHEMA` with one row a line, and the samples for `extract_confidences`."""
    rows = []
    samples: list[list[float]] = []
    for file_index, file in enumerate(files):
        for line_number, line in enumerate(_read_label_lines(file), 1):
            if line:
                label, numbers = _parse_object(line, names, file, line_number)
                rows.append((file_index, label, len(numbers), float(numbers[-2]), float(numbers[-1])))
                if len(numbers) > 6 and len(samples) < _MAX_SAMPLE_COUNT:
                    samples.append(list(map(float, numbers)))
    return pl.DataFrame(rows, _OBJECT_SCHEMA, orient="row"), samples


def _read_label_lines(file: Path) -> list[str]:
    """Return the stripped lines. Plain ASCII skips `read_lines`, whose setup dominates for tiny files."""
    content = file.read_bytes()
    if content.isascii() and b"\0" not in content:
        return [line.strip() for line in content.decode().splitlines()]
    return read_lines(file)


def _parse_object(line: str, names: dict[str, str], file: Path, line_number: int) -> tuple[str, list[str]]:
    """Return the label of one line, and the numbers after its class."""
    match = _OBJECT_LINE.fullmatch(line)
    if not match:
        raise ComodalError(
            f"{file}, line {line_number}: expected a class number and a box, got {line[:40]!r}"
        )
    label = names.get(str(int(match["code"])))
    if label is None:
        raise ComodalError(
            f"{file}, line {line_number}: class {match['code']} is not among the {len(names)} "
            "names, which count from 0; check --names"
        )
    return label, match["numbers"].split()
