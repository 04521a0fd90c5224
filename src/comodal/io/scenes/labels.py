"""From the labels as a file spells them to the labels of scenes: names, multi-hot lists and verdicts."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path

import polars as pl

from comodal.errors import ComodalError
from comodal.io.scenes.class_names import (
    OPEN_IMAGES_CODE,
    disambiguate_names,
    read_category_names,
    read_coded_names,
)
from comodal.progress import log

BINARY_DIGITS = {"0": "0", "1": "1", "0.0": "0", "1.0": "1", "false": "0", "true": "1"}

_INTEGER = re.compile(r"(-?[0-9]{1,18})(?:\.0*)?")
_UNLABELLED = "-1"
_MIN_MULTI_HOT_ROWS = 3
# The first few are split at when the evidence is certain. The others are common inside one name.
_SPLIT_SEPARATORS = ",;#\t\n"
_OTHER_SEPARATORS = "/+&: "


def is_label_code(label: str) -> bool:
    """Return whether `label` is a class number or an Open Images code, which `names` can translate."""
    return bool(_INTEGER.fullmatch(label) or OPEN_IMAGES_CODE.fullmatch(label))


def find_distinct_labels(labels: pl.Series) -> list[str]:
    return labels.explode(empty_as_null=False).unique().drop_nulls().to_list()


class LabelDecoder:
    """Converts the label lists of one input, a batch at a time.

    It strips whitespace, writes 7.0 as 7, expands multi-hot lists, drops -1 where that means unlabelled,
    and replaces codes by their names.

    Args:
        path: the input, for messages.
        read_labels: yields all the input's label lists again. It is called only for -1 and for `names_path`.
        names_path: the user's file of class names.
        class_names: the names that the input itself gives to 0, 1, 2...
    """

    def __init__(
        self,
        path: Path,
        read_labels: Callable[[], Iterable[pl.Series]],
        names_path: Path | None = None,
        class_names: Sequence[str] = (),
    ) -> None:
        self._path = path
        self._read_labels = read_labels
        self._names_path = names_path
        self._class_names = class_names
        self._decoded: dict[str, str | None] = {}
        self.multi_hot_width: int | None = None  # 0 if the lists are not multi-hot

    def decode(self, labels: pl.Series) -> pl.Series:
        """Return the decoded lists of one batch."""
        labels = self.expand_multi_hot(labels)
        distinct_labels = find_distinct_labels(labels)
        for label in sorted(set(distinct_labels) - self._decoded.keys()):
            self._decoded[label] = self._decode_label(label.strip())
        changes = {label: self._decoded[label] for label in distinct_labels if self._decoded[label] != label}
        return labels.list.eval(pl.element().replace(changes).drop_nulls()) if changes else labels

    def decode_label(self, label: str) -> str | None:
        """Return the name of one label as the input spells it, or None if it means unlabelled."""
        return self._decoded[label] if label in self._decoded else self._decode_label(label.strip())

    def list_codes(self) -> tuple[dict[str, str], bool]:
        """Return the names by code, first as the input spells them, and whether every label needs a code."""
        names = {code: name for code, name in self._decoded.items() if name}
        if any(map(OPEN_IMAGES_CODE.fullmatch, names)):
            return names | self._coded_names, bool(self._coded_names)
        if self.multi_hot_width:
            return {str(code): str(code) for code in range(self.multi_hot_width)} | self._names, True
        has_numbers = not names or any(map(_INTEGER.fullmatch, names))
        return (names | self._names, bool(self._names)) if has_numbers else (names, False)

    def check_labels(self) -> None:
        """After the last batch, report Open Images codes without a name, and labels that differ in case."""
        labels = sorted(set(filter(None, self._decoded.values())))
        if codes := list(filter(OPEN_IMAGES_CODE.fullmatch, labels)):
            if self._names_path and len(codes) == len(labels):
                raise ComodalError(
                    f"{self._names_path} names no label of {self._path}, such as {codes[0]}; "
                    "it needs rows of code,name"
                )
            hint = f"{self._names_path} lacks them" if self._names_path else "pass --names FILE to name them"
            log.warning(f"{self._path.name}: {len(codes):,} labels stay codes, such as {codes[0]}; {hint}")
        spellings: dict[str, str] = {}
        for label in labels:
            if (other := spellings.setdefault(label.casefold(), label)) != label:
                log.warning(
                    f"{self._path.name}: {other!r} and {label!r} differ only in letter case, and are two "
                    "labels; if they are one, spell them alike"
                )
                break

    def expand_multi_hot(self, labels: pl.Series) -> pl.Series:
        """Return the indices of the ones if the lists are multi-hot. The first batch with labels decides."""
        if self.multi_hot_width == 0 or not (distinct_labels := find_distinct_labels(labels)):
            return labels
        if self.multi_hot_width is None:
            self.multi_hot_width = _find_multi_hot_width(labels, distinct_labels)
            if not self.multi_hot_width:
                return labels
            log.info(f"{self._path.name}: the labels are multi-hot lists; a label is the index of a 1")
        if not (_are_binary(distinct_labels) and labels.list.len().is_in([0, self.multi_hot_width]).all()):
            raise ComodalError(
                f"{self._path}: the first labels are multi-hot lists of {self.multi_hot_width} zeros and "
                "ones, but later ones are not; write every row in one way"
            )
        is_one = pl.element().str.to_lowercase().is_in(["1", "1.0", "true"])
        return labels.list.eval(is_one.arg_true().cast(pl.String))

    def _decode_label(self, label: str) -> str | None:
        integer = _INTEGER.fullmatch(label)
        if not integer:
            return self._coded_names.get(label, label) if OPEN_IMAGES_CODE.fullmatch(label) else label or None
        code = integer[1]
        if code in self._names:
            return self._names[code]
        if code == _UNLABELLED and (self._names or self._is_minus_one_unlabelled):
            return None
        if self._names:
            raise ComodalError(
                f"{self._path}: the label {code} is not among the {len(self._names):,} class names; "
                "pass --names FILE with a name for each label"
            )
        return code

    @cached_property
    def _coded_names(self) -> dict[str, str]:
        return read_coded_names(self._names_path) if self._names_path else {}

    @cached_property
    def _names(self) -> dict[str, str]:
        """The names of the class numbers, by their digits."""
        if self._names_path:
            return read_category_names(self._names_path, set(map(str, self._class_numbers - {-1})))
        return disambiguate_names(
            ((str(code), name) for code, name in enumerate(self._class_names)), self._path
        )

    @cached_property
    def _class_numbers(self) -> set[int]:
        """The integer labels of the whole input."""
        if self.multi_hot_width:
            return set(range(self.multi_hot_width))
        labels = {label.strip() for batch in self._read_labels() for label in find_distinct_labels(batch)}
        return {int(match[1]) for match in map(_INTEGER.fullmatch, labels) if match}

    @cached_property
    def _is_minus_one_unlabelled(self) -> bool:
        """Whether -1 is a marker among class numbers. Beside only 0 and 1 it may be the negative class."""
        codes = self._class_numbers
        is_marker = min(codes) == -1 and max(codes) != 1
        if is_marker:
            log.warning(f"{self._path.name}: the label -1 is read as unlabelled")
        elif codes == {-1, 0, 1}:
            log.warning(
                f"{self._path.name}: -1 is read as a label, like 0 and 1; "
                "if it means unlabelled, pass --names with the names of 0 and 1"
            )
        return is_marker


def _are_binary(labels: Iterable[str]) -> bool:
    return all(label.lower() in BINARY_DIGITS for label in labels)


def _find_multi_hot_width(labels: pl.Series, distinct_labels: list[str]) -> int:
    """Return the length of the lists if all have that many zeros and ones, and otherwise 0."""
    if not _are_binary(distinct_labels):
        return 0
    lengths = labels.list.len()
    lengths = lengths.filter(lengths > 0)
    is_multi_hot = len(lengths) >= _MIN_MULTI_HOT_ROWS and lengths.n_unique() == 1 and lengths[0] > 1
    return lengths[0] if is_multi_hot else 0


def find_label_separator(labels: Collection[str], path: Path) -> str | None:
    """Return the separator inside `labels` if their parts are labels too. Warn if the parts only recur.

    "Pigeon, dove" is one name, because its parts occur nowhere else.
    """
    for separator in _SPLIT_SEPARATORS + _OTHER_SEPARATORS:
        compounds = sorted(label for label in labels if separator in label)
        if not compounds or any(map(OPEN_IMAGES_CODE.fullmatch, compounds[:1])):
            continue
        parts = [part.strip() for label in compounds for part in label.split(separator)]
        are_parts_labels = 10 * sum(part in labels for part in parts) >= 9 * len(parts) and all(parts)
        if are_parts_labels and len(compounds) > 1 and separator in _SPLIT_SEPARATORS:
            log.info(f"{path.name}: labels are split at {separator!r}, as in {compounds[0][:60]!r}")
            return separator
        min_recurrence = 1.5 if separator in _SPLIT_SEPARATORS else 4
        if are_parts_labels or len(parts) >= min_recurrence * len(set(parts)):
            log.warning(
                f"{path.name}: {compounds[0][:60]!r} is read as one label; "
                f"if it is several, pass --label-separator {separator!r}"
            )
            return None
    return None
