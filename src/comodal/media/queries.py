"""Queries as programs hold them: texts, paths, encoded bytes, open files, PIL images and arrays."""

import os
from collections.abc import Iterable, Mapping
from io import BytesIO
from numbers import Real
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from comodal.errors import ComodalError, import_optional
from comodal.io.tables.frames import is_frame
from comodal.outputs import StrPath

if TYPE_CHECKING:
    from PIL.Image import Image

# An array is an image's pixels. With a sample rate, it is a recording's samples.
type QueryLike = StrPath | bytes | IO[bytes] | Image | ArrayLike | tuple[ArrayLike, int]
# What a network preprocesses: a text, a path, the content of a file, or a decoded image.
type MediaItem = str | bytes | Image

_CHANNEL_COUNTS = (1, 3, 4)
_MAX_SAMPLE_RATE = 1_000_000


def list_queries(queries: QueryLike | Iterable[QueryLike], modality: str) -> list[MediaItem]:
    """Convert one query, or several, to the items that the encoder of `modality` takes."""
    items = [_convert_query(query, modality) for query in _split_queries(queries, modality)]
    if not items or any(isinstance(item, str | bytes) and not item.strip() for item in items):
        raise ComodalError(f"a query is empty; give some {modality}")
    return items


def _split_queries(queries: Any, modality: str) -> Iterable[Any]:
    if isinstance(queries, Mapping) or is_frame(queries):  # iteration would yield keys or column names
        raise ComodalError(
            f"give {modality} as one query, a list or a column, not as a {type(queries).__name__}"
        )
    if hasattr(queries, "to_pylist"):
        return queries.to_pylist()
    is_pair = isinstance(queries, tuple | list) and len(queries) == 2
    if modality == "audio" and is_pair and any(map(_is_number, queries)):
        return [queries]
    if hasattr(queries, "shape") and not queries.shape:
        return [np.asarray(queries).item()]
    if hasattr(queries, "shape") and np.asarray(queries).dtype.kind in "biuf":
        return queries if len(queries.shape) == 4 else [queries]
    is_file = isinstance(queries, str | bytes | bytearray | memoryview) or hasattr(queries, "read")
    return queries if isinstance(queries, Iterable) and not is_file else [queries]


def _is_number(value: object) -> bool:
    return isinstance(value, Real)


def _convert_query(query: Any, modality: str) -> MediaItem:
    if modality == "text":
        if not isinstance(query, str):
            raise ComodalError(f"a text query is a string, got {type(query).__name__}")
        return query.encode(errors="replace").decode()
    if isinstance(query, str | os.PathLike):
        path = str(Path(query).expanduser()) if str(query).startswith("~") else str(query)
        Path(path).open("rb").close()  # fail before the slow import of torch
        return path
    if isinstance(query, bytes | bytearray | memoryview) or hasattr(query, "read"):
        return bytes(query.read() if hasattr(query, "read") else query)
    return _convert_pixels(query) if modality == "image" else _encode_samples(query)


def _convert_pixels(image: Any) -> Image:
    """Convert (height, width), (height, width, channels) or (channels, height, width) to a PIL image."""
    pillow = import_optional("PIL.Image", "media")
    if isinstance(image, pillow.Image):
        return image
    pixels = np.asarray(image)
    if pixels.ndim == 3 and pixels.shape[2] not in _CHANNEL_COUNTS:
        pixels = np.moveaxis(pixels, 0, 2)
    has_image_shape = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in _CHANNEL_COUNTS)
    # A nested list is ambiguous: the rows of one image, or several grey images.
    if isinstance(image, list) or pixels.dtype.kind not in "biuf" or not has_image_shape or not pixels.size:
        raise ComodalError(
            f"an image is a path, bytes, a PIL image or an array of height by width by 1, 3 or 4 channels; "
            f"got {type(image).__name__} of shape {np.shape(image)}"
        )
    is_fraction = pixels.dtype.kind in "bf" and pixels.max() <= 1
    white = 1 if is_fraction else 65535 if pixels.dtype == np.uint16 else 255
    if not 0 <= pixels.min() <= pixels.max() <= white:
        raise ComodalError(
            f"an image's values are from 0 to 1 or to 255, got {pixels.min():.3g} to {pixels.max():.3g}; "
            "give the pixels before any normalisation"
        )
    levels = (pixels * (255 / white)).round().astype(np.uint8)
    return pillow.fromarray(levels[:, :, 0] if levels.shape[2:] == (1,) else levels)


def _encode_samples(recording: Any) -> bytes:
    """Return (samples, sample rate) as a WAV file. The shorter of two axes is the channels."""
    if not isinstance(recording, tuple | list) or len(recording) != 2:
        raise ComodalError("audio is a path, bytes, or an array with its sample rate, as in (samples, 16000)")
    # SciPy and Gradio put the sample rate first.
    values, sample_rate = reversed(recording) if _is_number(recording[0]) else recording
    samples = np.asarray(values)
    if samples.ndim not in (1, 2) or samples.dtype.kind not in "if" or not _is_number(sample_rate):
        raise ComodalError("give audio as (samples, sample rate), with a 1-D or 2-D array of samples")
    if samples.dtype == np.int64:  # scaling by this type's range would give silence
        raise ComodalError("int64 samples have no standard range; give int16, int32, or floats from -1 to 1")
    if samples.dtype.kind == "i":
        samples = samples / (np.iinfo(samples.dtype).max + 1)
    if samples.ndim == 2 and 0 < samples.shape[0] < samples.shape[1]:
        samples = samples.T
    if not 1 <= sample_rate <= _MAX_SAMPLE_RATE:
        raise ComodalError(f"the sample rate must be from 1 to {_MAX_SAMPLE_RATE:,}, got {sample_rate}")
    soundfile = import_optional("soundfile", "media")
    soundfile.write(file := BytesIO(), samples.astype(np.float32), int(sample_rate), "FLOAT", format="WAV")
    return file.getvalue()


def open_binary(source: str | bytes) -> IO[bytes]:
    """Open a path, or the content of a file."""
    return BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb")
