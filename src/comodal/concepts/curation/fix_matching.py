"""Matching fixes to the scenes and labels that they mean, and refusing those that are stale or contradictory.

A spreadsheet drops leading zeros, rounds long numbers, changes case and loses characters. So an id, label or
text that matches nothing exactly is compared again in a form that survives those changes.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from typing import NamedTuple

import polars as pl

from comodal.concepts.curation.fix_table import MAX_FIX_TEXT_LENGTH, TEXT_SEPARATOR, Fix
from comodal.errors import ComodalError, UnknownNameError
from comodal.io.scenes.editing.base import LabelEdit, normalize_label
from comodal.io.scenes.editing.dataset import SceneKey
from comodal.progress import log

_MIN_ROUNDED_NUMBER = 1e11  # Excel writes these to CSV with six digits, as 1.23457E+11
_ROUNDED_ID = re.compile(r"\d{12,}\.0|[\d.]+e\+?\d+|inf")  # as `_simplify_names` writes those
_STALE_HINT = "the data has changed since the audit, so audit it again or leave out this row"


class Scene(NamedTuple):
    key: SceneKey
    file: str
    id: str
    has_id: bool
    labels: list[str]
    text: str


def list_scenes(scenes: pl.DataFrame) -> list[Scene]:
    """Convert rows of `EditableDataset.scenes`."""
    text = pl.col("texts").list.join(TEXT_SEPARATOR)
    rows = scenes.select("shard", "scene_index", "file", "id", "has_id", "labels", text).iter_rows()
    return [
        Scene((shard, index), file, scene_id, has_id, list(map(normalize_label, labels)), text)
        for shard, index, file, scene_id, has_id, labels, text in rows
    ]


def _simplify_names(names: pl.Series) -> pl.Series:
    """Return what a spreadsheet keeps of ids or labels: their letters in one case, or their numeric value."""
    text = (
        names.cast(pl.String)
        .str.normalize("NFC")
        .str.strip_chars()
        .str.strip_chars_start("'")
        .str.to_lowercase()
    )
    numbers = text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    rounded = numbers.zip_with(numbers.abs() < _MIN_ROUNDED_NUMBER, numbers.round_sig_figs(6))
    return rounded.cast(pl.String).fill_null(text)


def _simplify_texts(texts: pl.Series) -> pl.Series:
    """Return the first ASCII letters of each text, which every encoding keeps."""
    return (
        texts.cast(pl.String).str.head(1000).str.replace_all("[^A-Za-z]", "").str.head(20).str.to_lowercase()
    )


def _repair_mojibake(text: str) -> str:
    """Undo Excel's reading of UTF-8 as Windows-1252, if `text` can be the result of that."""
    with suppress(UnicodeError):
        raw = b"".join(char.encode("latin-1" if char <= "\xff" else "cp1252") for char in text)
        return raw.decode()
    return text


def _is_same_text(cell: str, text: str) -> bool:
    """Return whether `cell` is `text`, up to spacing, truncation, and characters that an encoding lacks."""
    if cell == text:
        return True
    expected = "".join(unicodedata.normalize("NFC", text).split()).lstrip("'")
    # Reading strips a cell's whitespace, so a truncated text may be shorter than the limit.
    is_truncated = len(cell) >= MAX_FIX_TEXT_LENGTH or (
        len(text) > MAX_FIX_TEXT_LENGTH and len(cell) >= len(text[:MAX_FIX_TEXT_LENGTH].strip())
    )
    for spelling in {cell, _repair_mojibake(cell)}:
        actual = "".join(unicodedata.normalize("NFC", spelling).split()).lstrip("'")
        actual = actual.rstrip(".…") if is_truncated else actual
        if actual == expected or (is_truncated and expected.startswith(actual)):
            return True
        if "?" in actual:
            pattern = "[^\0->@-\x7f]+".join(map(re.escape, re.split(r"\?+", actual)))
            if re.fullmatch(pattern, expected):
                return True
    is_value = bool(re.fullmatch(r"[-+\d.,eE]+|(?i:true|false)", text))
    return is_value and _simplify_names(pl.Series([cell, text])).n_unique() == 1


def resolve_labels(fixes: Sequence[Fix], known_labels: pl.Series) -> list[Fix]:
    """Return `fixes` with their labels spelled as the data spells them, except where `is_exact`.

    A respelled label and a new label are logged.
    """
    labels = set(known_labels)
    spellings: dict[str, list[str]] = defaultdict(list)
    for label, simplified in zip(known_labels, _simplify_names(known_labels), strict=True):
        spellings[simplified].append(label)
    cells = sorted({cell for fix in fixes for cell in (fix.label, fix.new_label) if cell})
    repaired_cells = _simplify_names(pl.Series(list(map(_repair_mojibake, cells)), dtype=pl.String))
    resolved: dict[str | None, str | None] = {None: None}
    for cell, simplified in zip(cells, repaired_cells, strict=True):
        is_respelled = normalize_label(cell) not in labels and len(spellings[simplified]) == 1
        resolved[cell] = spellings[simplified][0] if is_respelled else normalize_label(cell)
    results = []
    respelled_locations: dict[tuple[str | None, str | None], str] = {}
    for fix in fixes:
        written = [cell and normalize_label(cell) for cell in (fix.label, fix.new_label)]
        label, new_label = written if fix.is_exact else (resolved[fix.label], resolved[fix.new_label])
        if label == new_label and fix.label != fix.new_label:  # the fix is the spelling itself
            new_label = written[1]
        for old_spelling, new_spelling in zip(written, (label, new_label), strict=True):
            if old_spelling != new_spelling:
                respelled_locations.setdefault((old_spelling, new_spelling), fix.location)
        if label and label not in labels:
            raise ComodalError(f"{fix.location}: {UnknownNameError('label', label, sorted(labels))}")
        results.append(fix._replace(label=label, new_label=new_label))
    for (old_spelling, new_spelling), location in respelled_locations.items():
        log.warning(f"{location}: no scene has the label {old_spelling!r}, so it is read as {new_spelling!r}")
    for new_label in sorted({fix.new_label for fix in results if fix.new_label and fix.id} - labels):
        log.warning(f"no scene had the label {new_label!r} before; check its spelling")
    return results


def select_own_fixes(fixes: Sequence[Fix], files: Iterable[str]) -> list[Fix]:
    """Return the fixes for `files`, with `file` set to one of those, or to None if the files were renamed."""
    names = set(files)
    names_by_base = {PurePosixPath(name).name: name for name in names}
    matches = {
        file: file if file in names else names_by_base.get(PurePosixPath(file).name)
        for file in {fix.file for fix in fixes if fix.file}
    }
    exact_names = names & matches.keys()
    matches = {file: None if name in exact_names and name != file else name for file, name in matches.items()}
    other_files = sorted(file for file, name in matches.items() if not name) if any(matches.values()) else []
    own_fixes = [
        fix._replace(file=matches.get(fix.file or "")) for fix in fixes if fix.file not in other_files
    ]
    if other_files:
        log.warning(
            f"left out {len(fixes) - len(own_fixes):,} fixes for other files, such as {other_files[0]}"
        )
    return own_fixes


def match_scenes(fixes: Sequence[Fix], scenes: pl.DataFrame) -> list[tuple[Fix, Scene]]:
    """Return each fix with each scene that it means: one, or several copies of one.

    Raises:
        ComodalError: a fix matches no scene, or several that differ.
    """
    if not scenes["texts"].list.len().sum():  # the labels are given without the file of their texts
        fixes = [fix._replace(text=None) for fix in fixes]
    fix_ids = _simplify_names(pl.Series([_repair_mojibake(fix.id or "") for fix in fixes], dtype=pl.String))
    fix_texts = _simplify_texts(pl.Series([fix.text for fix in fixes], dtype=pl.String))
    scenes = scenes.with_columns(
        id_key=_simplify_names(scenes["id"]),
        text_key=_simplify_texts(scenes["texts"].list.join(TEXT_SEPARATOR)),
    )
    has_fixed_text = ~pl.col("has_id") & pl.col("text_key").is_in(fix_texts.implode())
    scenes = scenes.filter(pl.col("id_key").is_in(fix_ids.implode()) | has_fixed_text)
    by_id, by_text, by_keys, by_id_key = (defaultdict[object, list[Scene]](list) for _ in range(4))
    for scene, id_key, text_key in zip(
        list_scenes(scenes), scenes["id_key"], scenes["text_key"], strict=True
    ):
        by_id[scene.id].append(scene)
        by_keys[id_key, text_key].append(scene)
        by_id_key[id_key].append(scene)
        by_text[id_key if scene.has_id else None, "".join(scene.text.split())].append(scene)

    matches, errors = [], []
    for fix, id_key, text_key in zip(fixes, fix_ids, fix_texts, strict=True):
        text = "".join((fix.text or "").split())
        if fix.text:
            # An audit of several files numbers the scenes without ids across all, so their text decides.
            lookups = [
                by_text[id_key, text],
                by_keys[id_key, text_key],
                by_text[None, text] if fix.file else [],
            ]
        else:  # a long number that is only close may be another scene's id
            lookups = [] if _ROUNDED_ID.fullmatch(id_key) else [by_id_key[id_key]]
        filtered = (_filter_scenes(fix, lookup) for lookup in [by_id[fix.id], *lookups])
        candidates = next(filter(None, filtered), [])
        try:
            matches += [(fix, scene) for scene in _choose_scenes(fix, candidates, by_id[fix.id])]
        except ComodalError as error:
            errors.append(error)
    if errors:
        others = f" ({len(errors) - 1:,} more fixes do not match)" if len(errors) > 1 else ""
        raise ComodalError(f"{errors[0]}{others}")
    return matches


def _filter_scenes(fix: Fix, scenes: list[Scene]) -> list[Scene]:
    """Return the `scenes` that have the file and the text of `fix`, as far as it gives them."""
    scenes = [scene for scene in scenes if fix.file in (None, scene.file)]
    return [scene for scene in scenes if fix.text is None or _is_same_text(fix.text, scene.text)]


def _choose_scenes(fix: Fix, candidates: list[Scene], same_id: list[Scene]) -> list[Scene]:
    if not candidates:
        is_edited = fix.text is not None and any(fix.file in (None, scene.file) for scene in same_id)
        problem = f"scene {fix.id!r} has another text" if is_edited else f"no scene has the id {fix.id!r}"
        raise ComodalError(f"{fix.location}: {problem}; {_STALE_HINT}")
    if len({(scene.id, scene.text) for scene in candidates}) > 1:
        first, second = candidates[0], candidates[-1]
        raise ComodalError(
            f"{fix.location}: the id {fix.id!r} may be {first.id!r} in {first.file} or {second.id!r} in "
            f"{second.file}; keep the columns text and file, and format the ids as text"
        )
    if fix.label:
        scenes = [scene for scene in candidates if fix.label in scene.labels]
    else:
        scenes = [scene for scene in candidates if fix.new_label not in scene.labels]
    if not scenes:
        problem = f"does not have {fix.label!r}" if fix.label else f"already has {fix.new_label!r}"
        raise ComodalError(f"{fix.location}: scene {fix.id!r} {problem}; {_STALE_HINT}")
    return scenes


def combine_fixes(fixes: Sequence[Fix], *, allow_chains: bool = False) -> LabelEdit:
    """Return the edit that the fixes of one scene make, or raise ComodalError if two contradict each other.

    With `allow_chains`, a label may be both replaced and a replacement, as in a swap of two names.
    """
    by_label: dict[str | None, Fix] = {}
    for fix in fixes:
        if fix.label and by_label.setdefault(fix.label, fix).new_label != fix.new_label:
            raise _build_contradiction(fix, by_label[fix.label], fix.label)
    for fix in () if allow_chains else fixes:
        other = by_label.get(fix.new_label)
        if other and other.new_label != fix.new_label:
            raise _build_contradiction(fix, other, fix.new_label)
    replacements = {
        label: fix.new_label for label, fix in by_label.items() if label and label != fix.new_label
    }
    additions = {fix.new_label for fix in fixes if fix.new_label and not fix.label} - {*replacements.values()}
    return LabelEdit(replacements, sorted(additions))


def _build_contradiction(fix: Fix, other: Fix, label: str | None) -> ComodalError:
    scene = f" of scene {fix.id!r}" if fix.id else ""
    return ComodalError(
        f"{fix.location} contradicts {other.location} about the label {label!r}{scene}; accept only one"
    )
