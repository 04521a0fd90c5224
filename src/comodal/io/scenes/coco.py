"""COCO instances, panoptic segments and captions, LVIS, and a detector's list of results.

Only the fields below are decoded, so the polygons that fill most of such a file cost no memory. LVIS's
`neg_category_ids` are verified absences, and are not read.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import starmap
from pathlib import Path

import msgspec
import polars as pl

from comodal.data.columns import LABEL_COLUMN_NAMES, TEXT_COLUMN_NAMES
from comodal.data.ids import to_strings
from comodal.errors import ComodalError
from comodal.io.files import read_head, read_utf8_chunks
from comodal.io.options import SceneReadOptions
from comodal.io.scenes.base import SceneInput, build_batch, is_confident, wrap_in_lists
from comodal.io.scenes.class_names import disambiguate_names, read_category_names
from comodal.io.scenes.jsonl import decode_first_records
from comodal.io.scenes.table import SceneTable
from comodal.io.tables.json_records import JSON_ERRORS, decode_json_file

_Id = int | str | float  # pandas and NumPy write 7 as 7.0
_TOP_LEVEL_KEYS = (b"annotations", b"images", b"categories", b"licenses", b"info")
_JSON_KEY = re.compile(rb'"(\w+)"\s*:')
# Everything up to the next NaN or Infinity that is outside a string.
_NON_FINITE_NUMBER = re.compile(rb'((?:[^"NI]++|"(?:[^"\\]++|\\.)*+")*+)(NaN|Infinity)?')
_FINITE_NUMBERS = {b"NaN": b"null", b"Infinity": b"1e308", None: b""}


class _Image(msgspec.Struct, gc=False):
    id: _Id
    file_name: str | None = None
    coco_url: str | None = None


class _Segment(msgspec.Struct, gc=False):
    category_id: _Id


class _Annotation(msgspec.Struct, gc=False):
    image_id: _Id
    category_id: _Id | None = None
    segments_info: list[_Segment] | None = None
    caption: str | None = None
    score: float | None = None


class _Result(_Annotation, gc=False):
    file_name: str | None = None  # Ultralytics adds it


class _Category(msgspec.Struct, gc=False):
    id: _Id
    name: str
    supercategory: object = None


class _Document(msgspec.Struct, gc=False):
    annotations: list[_Annotation]
    images: list[_Image] = []
    categories: list[_Category] = []


class _Metadata(msgspec.Struct, gc=False):
    categories: list[_Category]
    images: list[_Image] = []


class CocoFile(SceneInput):
    """A file in COCO's format. It is decoded whole, once."""

    format_name = "coco"
    has_local_ids = True
    _category_names: dict[str, str]  # set by `_batches`

    def __getstate__(self) -> dict[str, object]:
        """Pickle without the decoded content."""
        return {"path": self.path, "options": self.options}

    @classmethod
    def detect(cls, path: Path, head: bytes) -> bool:
        """Accept one JSON object with COCO's keys. JSON Lines has a whole object on each of several lines."""
        first_line, _, other_lines = head.partition(b"\n")
        if records := decode_first_records(first_line):
            return "annotations" in records[0] and not other_lines.strip()
        compact_head = b"".join(head.split()).replace(b":{", b":[")
        return head.startswith(b"{") and any(b'"%s":[' % key in compact_head for key in _TOP_LEVEL_KEYS)

    def read_batches(self) -> Iterator[pl.DataFrame]:
        """Yield every image, with or without annotations, and then the annotations."""
        yield from self._batches

    def read_category_names(self) -> dict[str, str]:
        """Return the labels by category id."""
        return self._category_names if self._batches else {}

    @cached_property
    def _batches(self) -> list[pl.DataFrame]:
        document = self._decode_document()
        return [self._convert_images(document.images), *self._convert_annotations(document)]

    def _decode_document(self) -> _Document:
        return _decode_json(self.path, _Document)

    def _convert_images(self, images: list[_Image]) -> pl.DataFrame:
        file_names = [image.file_name or (image.coco_url or "").rpartition("/")[2] for image in images]
        batch = build_batch(
            id=_convert_ids([image.id for image in images]),
            file=pl.Series(file_names, dtype=pl.String).replace("", None),
        )
        distinct_images = batch.drop_nulls("file").unique(["id", "file"])
        for image_id in distinct_images.filter(pl.col("id").is_duplicated())["id"]:
            raise ComodalError(f"{self.path}: two images have the id {image_id}; make the ids unique")
        return batch

    def _convert_annotations(self, document: _Document) -> list[pl.DataFrame]:
        """Return a batch with one row an annotation, and a batch with one row a panoptic segment."""
        annotations = document.annotations
        segment_image_ids, segment_category_ids = [], []
        for index, annotation in enumerate(annotations):
            if annotation.segments_info is not None:
                segment_image_ids += [annotation.image_id] * len(annotation.segments_info)
                segment_category_ids += [segment.category_id for segment in annotation.segments_info]
            elif annotation.category_id is None and annotation.caption is None:
                raise ComodalError(
                    f"{self.path}: annotations[{index}] has no category_id, segments_info or caption"
                )

        codes = _convert_ids([annotation.category_id for annotation in annotations])
        segment_codes = _convert_ids(segment_category_ids)
        used_codes = set(pl.concat([codes, segment_codes]).unique().drop_nulls())
        self._category_names = names = self._get_category_names(document, used_codes)

        scores = pl.Series([annotation.score for annotation in annotations], dtype=pl.Float64)
        is_rejected = ~is_confident(scores, self.options.min_confidence)
        self.log_rejected_labels(codes.filter(is_rejected).count())
        captions = pl.Series([annotation.caption for annotation in annotations], dtype=pl.String)
        annotation_batch = build_batch(
            id=_convert_ids([annotation.image_id for annotation in annotations]),
            labels=wrap_in_lists(codes.replace(names).set(is_rejected, None)),
            texts=wrap_in_lists(to_strings(captions)),
        )
        segment_labels = wrap_in_lists(segment_codes.replace(names))
        return [annotation_batch, build_batch(id=_convert_ids(segment_image_ids), labels=segment_labels)]

    def _get_category_names(self, document: _Document, used_codes: set[str]) -> dict[str, str]:
        """Return the names by category id. Raise ComodalError if one of `used_codes` has none."""
        codes = _convert_ids([category.id for category in document.categories])
        # Roboflow adds an unused parent category, which often has the name of a real one.
        pairs = [
            (code, category.name.strip())
            for code, category in zip(codes, document.categories, strict=True)
            if category.supercategory != "none" or code in used_codes
        ]
        names = disambiguate_names(pairs, self.path)
        if unknown_codes := used_codes - names.keys():
            code = min(unknown_codes)
            index = _find_annotation(document.annotations, code)
            source = self.options.names if self.uses_names else "'categories'"
            raise ComodalError(f"{self.path}: annotations[{index}] has category {code}; add it to {source}")
        return names


class CocoResults(CocoFile):
    """A detector's list of annotations. The `names` option supplies the categories."""

    format_name = "coco-results"
    uses_names = True

    @classmethod
    def detect(cls, path: Path, head: bytes) -> bool:
        return head.startswith(b"[") and {"image_id", "category_id"} <= _find_keys(head)

    @classmethod
    def open_file(cls, path: Path, options: SceneReadOptions) -> SceneInput:
        """Open the list as a table if it has a column of labels, or the options select its columns."""
        keys = _find_keys(read_head(path))
        has_text_only = not options.names and keys.intersection(TEXT_COLUMN_NAMES)
        if has_text_only or keys.intersection([*LABEL_COLUMN_NAMES, options.label_column]):
            return SceneTable.open_file(path, options)
        return cls(path, options)

    def _decode_document(self) -> _Document:
        """Combine the results with the categories and images of a COCO file that `names` refers to."""
        names_path = self.options.names
        if names_path is None:
            raise ComodalError(
                f"{self.path} holds COCO results, whose labels are numbers; name them with --names FILE"
            )
        results = _decode_json(self.path, list[_Result])
        file_names = {result.image_id: result.file_name for result in results}
        if read_head(names_path).startswith(b"{"):
            metadata = _decode_json(names_path, _Metadata)
            categories = metadata.categories
            known_images = {image.id: image for image in metadata.images}
        else:
            used_codes = _convert_ids(list({result.category_id for result in results})).drop_nulls()
            names = read_category_names(names_path, set(used_codes))
            categories = [_Category(code, name) for code, name in names.items()]
            known_images = {}
        if file_names.keys() <= known_images.keys():
            images = [known_images[image_id] for image_id in file_names]
        else:
            images = list(starmap(_Image, file_names.items()))
        return _Document(list(results), images, categories)


def _find_keys(head: bytes) -> set[str]:
    return {key.decode() for key in _JSON_KEY.findall(head)}


def _decode_json[T](path: Path, value_type: type[T]) -> T:
    """Decode a JSON file that may hold NaN and Infinity, as Python's `json` writes them. NaN becomes None."""
    try:
        return decode_json_file(path, value_type)
    except ComodalError:
        text = b"".join(read_utf8_chunks(path))
        text = _NON_FINITE_NUMBER.sub(lambda match: match[1] + _FINITE_NUMBERS[match[2]], text)
        with suppress(*JSON_ERRORS):
            return msgspec.json.decode(text, type=value_type)
        raise


def _convert_ids(ids: Sequence[_Id | None]) -> pl.Series:
    """Convert JSON ids to strings. One list may mix integers, floats and strings."""
    try:
        return to_strings(pl.Series(ids, dtype=pl.Int64))
    except TypeError, OverflowError:
        integers = [int(value) if isinstance(value, float) and value.is_integer() else value for value in ids]
        return pl.Series([None if value is None else str(value) for value in integers], dtype=pl.String)


def _find_annotation(annotations: list[_Annotation], code: str) -> int:
    """Return the index of the first annotation that has the category `code`, itself or in a segment."""
    indices, category_ids = [], []
    for index, annotation in enumerate(annotations):
        for labelled in (annotation, *(annotation.segments_info or ())):
            indices.append(index)
            category_ids.append(labelled.category_id)
    return indices[_convert_ids(category_ids).to_list().index(code)]
