"""The caption files of Flickr8k and Flickr30k, and Karpathy's splits of those two and of COCO."""

import re
from collections.abc import Iterator
from pathlib import Path

import msgspec
import polars as pl

from comodal.data.ids import to_strings
from comodal.errors import ComodalError
from comodal.io.files import read_line_blocks
from comodal.io.scenes.base import SceneInput, build_batch, wrap_in_lists
from comodal.io.scenes.jsonl import decode_first_records
from comodal.io.tables.json_records import decode_json_file

_FIRST_TOKEN_LINE = re.compile(rb'[^\t\n,"]+?(#\d+\t|\.\w{3,4}#\d+ )')
_TOKEN_LINE = r"^(?<id>[^\t]+?)#\d+(?:\s(?<text>.*))?$"
_KARPATHY_KEYS = re.compile(rb'"images"\s*:\s*\[\s*\{[^{}]*"sentences"\s*:\s*\[\s*\{')


class FlickrTokenFile(SceneInput):
    """One caption a line: the image's name, `#`, the caption's index, a tab and the caption."""

    format_name = "flickr"

    @classmethod
    def detect(cls, path: Path, head: bytes) -> bool:
        return bool(_FIRST_TOKEN_LINE.match(head))

    def read_batches(self) -> Iterator[pl.DataFrame]:
        for first_line_number, block in read_line_blocks(self.path):
            lines = to_strings(pl.Series(block.decode().split("\n")))
            fields = lines.str.extract_groups(_TOKEN_LINE).struct.unnest()
            for index in (lines.is_not_null() & fields["id"].is_null()).arg_true():
                raise ComodalError(
                    f"{self.path}, line {first_line_number + index}: expected NAME#0, a tab and a caption, "
                    f"got {lines[index][:40]!r}; fix the line or remove it"
                )
            captions = fields.drop_nulls("id")
            yield build_batch(id=captions["id"], texts=wrap_in_lists(to_strings(captions["text"])))


class _Sentence(msgspec.Struct, gc=False):
    raw: str | None = None
    tokens: list[str] = []


class _Image(msgspec.Struct, gc=False):
    filename: str
    sentences: list[_Sentence]
    filepath: str = "."
    cocoid: int | None = None


class _Document(msgspec.Struct, gc=False):
    images: list[_Image]


class KarpathyFile(SceneInput):
    """A file such as dataset_coco.json, with all its splits. An id is the `cocoid`, or the file name."""

    format_name = "karpathy"
    has_local_ids = True

    @classmethod
    def detect(cls, path: Path, head: bytes) -> bool:
        is_document = head.startswith(b"{") and len(decode_first_records(head)) < 2
        return is_document and bool(_KARPATHY_KEYS.search(head))

    def read_batches(self) -> Iterator[pl.DataFrame]:
        images = decode_json_file(self.path, _Document).images
        file_names = pl.Series([image.filename for image in images], dtype=pl.String)
        if file_names.is_duplicated().any():
            paths = pl.Series([f"{image.filepath}/{image.filename}" for image in images])
            file_names = paths.str.strip_prefix("./")
        coco_ids = to_strings(pl.Series([image.cocoid for image in images], dtype=pl.Int64))
        ids = coco_ids.fill_null(file_names)
        yield build_batch(id=ids, file=file_names)

        image_indices = [index for index, image in enumerate(images) for _ in image.sentences]
        texts = [
            sentence.raw or " ".join(sentence.tokens) for image in images for sentence in image.sentences
        ]
        captions = to_strings(pl.Series(texts, dtype=pl.String))
        yield build_batch(id=ids.gather(image_indices), texts=wrap_in_lists(captions))
