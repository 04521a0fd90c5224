"""Views from word2vec and GloVe text: a word and its numbers on each line, separated by spaces."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from comodal.data.view import View, ViewOrigin
from comodal.errors import ComodalError
from comodal.io.files import read_head, read_line_blocks
from comodal.io.views.disk_arrays import DecodedArray
from comodal.io.views.formats import ViewRequest
from comodal.io.views.table import may_be_text

_NUMBER = r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?"
_VECTOR_LINE = re.compile(
    rf"\S+(?: [^\s,;]+){{0,3}}?[ \t]+{_NUMBER} +{_NUMBER}(?: +{_NUMBER})*+ *(?:\S*)$".encode()
)
_TWO_NUMBERS = re.compile(rf"{_NUMBER} +{_NUMBER}".encode())
# word2vec's first line: the row count and the width.
_HEADER_LINE = re.compile(r"([0-9]{1,12})[ \t]+([0-9]{1,9})")
_TOKEN = r"[^ \t]+"
_SAMPLE_LINES = 1000
# A word may end in a number such as 66 or 2.0, but not in one with this many decimals.
_MIN_VALUE_DECIMALS = 3


@dataclass(frozen=True)
class _TextLayout:
    """`declared_rows` is the count in word2vec's header line. Text from `np.savetxt` has no words."""

    width: int
    declared_rows: int | None
    has_words: bool


def matches_file(path: Path, head: bytes) -> bool:
    if not may_be_text(path, head):
        return False
    first_line = read_head(path).partition(b"\n")[0].strip()
    has_vector_line = _TWO_NUMBERS.fullmatch(first_line) or _VECTOR_LINE.match(first_line)
    return bool(has_vector_line) or ".vec" in path.suffixes[-2:]


def read_file(path: Path, request: ViewRequest) -> View:
    layout = _detect_layout(path)
    if layout.width < 1:
        raise ComodalError(f"{path} has no numbers after its first word; give word2vec or GloVe text")
    decode = partial(_decode_vectors, path.absolute(), layout)
    words: list[pl.Series] = []
    vectors = DecodedArray(path, partial(decode, words), request.cache)
    vectors.decode = decode  # a cluster worker decodes the file again, and needs no copy of the words
    if layout.declared_rows not in (None, len(vectors)):
        raise ComodalError(
            f"{path} has {len(vectors):,} vectors, but its first line says {layout.declared_rows:,}; "
            "copy it again, or remove that line"
        )
    origin = ViewOrigin("word vectors" if layout.has_words else "text")
    return View(vectors, pl.concat(words) if layout.has_words else None, str(path), origin=origin)


def _tokenize_lines(path: Path) -> Iterator[pl.DataFrame]:
    """Yield frames of `line` (its number), `tokens` and `is_indented`, for the lines that are not empty."""
    for first_line, block in read_line_blocks(path):
        lines = pl.Series(block[:-1].decode().split("\n"))
        frame = pl.DataFrame(
            {"tokens": lines.str.extract_all(_TOKEN), "is_indented": lines.str.starts_with(" ")}
        )
        frame = frame.with_row_index("line", first_line).filter(pl.col("tokens").list.len() > 0)
        if frame.height:
            yield frame


def _detect_layout(path: Path) -> _TextLayout:
    first_frame = next(_tokenize_lines(path), None)
    if first_frame is None:
        raise ComodalError(f"{path} is empty")
    tokens = first_frame["tokens"].head(_SAMPLE_LINES)
    header = _HEADER_LINE.fullmatch(" ".join(tokens[0]))
    # Two integers are data if the next line also has two tokens, unless they declare a width of 1.
    if header and (len(tokens) == 1 or len(tokens[1]) != 2 or header[2] == "1"):
        return _TextLayout(int(header[2]), int(header[1]), has_words=True)
    token_count, _ = Counter(tokens.list.len()).most_common(1)[0]
    is_footer = (tokens.list.first() == "#") & (tokens.list.len() != token_count)
    tokens = tokens.filter(~is_footer)
    first_column = tokens.list.get(0)
    second_column = tokens.list.get(1, null_on_oob=True)
    # An unnamed first column of integers, before real numbers, is an index unless it repeats.
    has_integer_ids = (
        _parses_as(first_column, pl.Int64)
        and first_column.is_unique().all()
        and not _parses_as(second_column, pl.Int64)
    )
    has_words = has_integer_ids or not _parses_as(first_column, pl.Float64)
    return _TextLayout(token_count - has_words, None, has_words)


def _parses_as(tokens: pl.Series, dtype: type[pl.DataType]) -> bool:
    return not tokens.cast(dtype, strict=False).has_nulls()


def _resembles_value(token: str, values: pl.Series) -> bool:
    """Return whether the number `token` is as precise as `values`, and so is more likely one too many."""
    value_decimals = max(len(value.partition(".")[2]) for value in values)
    return len(token.partition(".")[2]) >= min(_MIN_VALUE_DECIMALS, value_decimals)


def _decode_vectors(
    path: Path, layout: _TextLayout, words: list[pl.Series] | None = None
) -> Iterator[np.ndarray]:
    """Yield blocks of shape (rows, width), and append each block's words to `words`."""
    width = layout.width
    for index, frame in enumerate(_tokenize_lines(path)):
        has_header = index == 0 and layout.declared_rows is not None
        if not layout.has_words:
            frame = frame.filter(pl.col("tokens").list.first() != "#")
        line_numbers, tokens, is_indented = frame.slice(int(has_header))
        word_lengths = tokens.list.len().cast(pl.Int64) - width
        if layout.has_words:
            # A word may hold spaces, or be one.
            has_wrong_width = (word_lengths < 0) | ((word_lengths == 0) & ~is_indented)
            last_word_token = tokens.list.get(-width - 1, null_on_oob=True)
            ends_in_number = last_word_token.cast(pl.Float32, strict=False).is_finite().fill_null(False)
            for row in ((word_lengths > 1) & ends_in_number).arg_true():
                has_wrong_width[row] = _resembles_value(last_word_token[row], tokens[row].tail(width))
        else:
            has_wrong_width = word_lengths != 0
        for row in has_wrong_width.arg_true():
            raise ComodalError(
                f"{path}, line {line_numbers[row]} has {len(tokens[row]) - layout.has_words} values, "
                f"but the file's vectors have {width}; correct the line or remove it"
            )
        cells = tokens.list.tail(width).explode().head(len(tokens) * width)
        values = cells.cast(pl.Float32 if layout.has_words else pl.Float64, strict=False)
        for cell_index in values.is_null().arg_true():
            line = line_numbers[cell_index // width]
            raise ComodalError(
                f"{path}, line {line}: {cells[cell_index][:40]!r} is not a number; "
                "correct the line or remove it"
            )
        if words is not None:
            word_tokens = pl.lit(tokens).list.head(pl.lit(word_lengths))
            words.append(pl.select(word_tokens.list.join(" ")).to_series().replace("", " "))
        yield values.to_numpy().reshape(len(tokens), width)
