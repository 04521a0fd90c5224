"""Pascal VOC: an XML file for each image. An object's `part` elements, such as a hand, are not labels."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree

import polars as pl

from comodal.errors import ComodalError
from comodal.io.files import read_utf8_chunks
from comodal.io.scenes.base import SceneDirectory, build_batch, is_confident, wrap_in_lists
from comodal.progress import track_progress

_ROOT_TAG = re.compile(rb"<annotation[\s>]")
_DECLARED_ENCODING = re.compile(rb"""<\?xml[^>]*encoding=["'](?!utf)([\w-]+)""", re.IGNORECASE)
_OBJECT_SCHEMA = pl.Schema({"id": pl.String, "label": pl.String, "confidence": pl.Float64})


class VocDirectory(SceneDirectory):
    """The XML files of one directory or glob. An id is the file's stem, or its path if stems repeat."""

    format_name = "voc"
    file_pattern = "**/*.[xX][mM][lL]"

    @classmethod
    def detect(cls, path: Path, head: bytes) -> bool:
        return head.startswith(b"<") and bool(_ROOT_TAG.search(head))

    def read_batches(self) -> Iterator[pl.DataFrame]:
        has_unique_stems = len({file.stem for file in self.files}) == len(self.files)
        ids, declared_names, rows = [], {}, []
        with track_progress("reading", total=len(self.files), unit="files") as progress_bar:
            for file in self.files:
                root = _parse_xml(file)
                if root.tag == "annotation":
                    relative_name = self.get_relative_name(file)
                    ids.append(relative_name.rpartition("/")[2] if has_unique_stems else relative_name)
                    declared_names[file] = PureWindowsPath(root.findtext("filename", "").strip()).name
                    rows += [(ids[-1], *_parse_object(element, file)) for element in root.findall("object")]
                progress_bar.update(1)
        yield build_batch(id=pl.Series(ids, dtype=pl.String), file=self._resolve_image_names(declared_names))

        objects = pl.DataFrame(rows, _OBJECT_SCHEMA, orient="row")
        accepted = objects.filter(is_confident(objects["confidence"], self.options.min_confidence))
        yield build_batch(id=accepted["id"], labels=wrap_in_lists(accepted["label"]))
        self.log_rejected_labels(objects.height - accepted.height)

    def _resolve_image_names(self, declared_names: dict[Path, str]) -> pl.Series:
        """Return the relative path of each XML file's image, given the `filename` that the file declares.

        Renaming files leaves `filename` stale. So the XML file's stem is used if `filename` repeats in
        a directory, or if an image with that stem exists.
        """
        name_counts = Counter((file.parent, name) for file, name in declared_names.items())
        directories = {file.parent for file in declared_names}
        image_stems = {directory: _list_image_stems(directory) for directory in directories}
        image_names = []
        for file, name in declared_names.items():
            directory, separator, stem = self.get_relative_name(file).rpartition("/")
            is_stale = name_counts[file.parent, name] > 1 or file.stem in image_stems[file.parent]
            use_stem = not name or is_stale or name.rpartition(".")[0] == stem
            image_names.append(directory + separator + (stem if use_stem else name))
        return pl.Series(image_names, dtype=pl.String).str.replace("(^|/)Annotations/", "${1}JPEGImages/")


def _list_image_stems(directory: Path) -> set[str]:
    """Return the stems of the images beside the XML files of `directory`, or in a sibling directory."""
    directories = [directory, directory.parent / "JPEGImages", directory.parent / "images"]
    files = [file for candidate in directories for file in candidate.glob("*.*")]
    return {file.stem for file in files if file.suffix.lower() in (".jpg", ".jpeg", ".png", ".bmp", ".webp")}


def _parse_xml(file: Path) -> ElementTree.Element:
    text = _read_xml_text(file)
    if "<!ENTITY" in text:
        raise ComodalError(f"{file} declares an XML entity, which is never expanded; remove its DOCTYPE")
    try:
        return ElementTree.fromstring(text.lstrip())
    except ElementTree.ParseError as error:
        raise ComodalError(f"{file} is not valid XML ({error}); fix the file or remove it") from error


def _read_xml_text(file: Path) -> str:
    """Decode `file` in its declared encoding, or as any other text. Expat lacks the multi-byte encodings."""
    content = file.read_bytes()
    if encoding := find_declared_encoding(content):
        return content.decode(encoding)
    return b"".join(read_utf8_chunks(file, len(content) + 1)).decode()


def find_declared_encoding(content: bytes) -> str | None:
    """Return the encoding that the XML `content` declares, if it is not Unicode and decodes the content."""
    if declaration := _DECLARED_ENCODING.match(content):
        with suppress(LookupError, UnicodeError):
            content.decode(declaration[1].decode())
            return declaration[1].decode()
    return None


def _parse_object(element: ElementTree.Element, file: Path) -> tuple[str, float | None]:
    """Return the label of an `object` element, and the confidence that a detector may have added."""
    label = element.findtext("name", "").strip()
    if not label:
        raise ComodalError(f"{file} has an <object> without a <name>; add one, or remove the object")
    confidence = element.findtext("confidence") or element.findtext("score")
    try:
        return label, float(confidence) if confidence else None
    except ValueError as error:
        raise ComodalError(f"{file}: {label!r} has the confidence {confidence!r}; write a number") from error
