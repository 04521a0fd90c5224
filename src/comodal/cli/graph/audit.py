"""The `audit` command."""

import re
from collections.abc import Iterator
from glob import glob
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from comodal.cli.inputs import InputOptions
from comodal.cli.output import (
    OptionalFile,
    TableOutput,
    show,
)
from comodal.errors import ComodalError, check_minimum
from comodal.outputs import OutputFile
from comodal.progress import log

if TYPE_CHECKING:
    import polars as pl

    from comodal.concepts.audit.tables import AuditSummary
    from comodal.data.scenes import Scenes

_MAX_PRINTED_TEXT_LENGTH = 100
_MAX_LOGGED_LABELS = 5


def audit(
    *scenes: str,
    output: TableOutput = None,
    summary: OptionalFile = None,
    fixes: OptionalFile = None,
    min_score: float | None = None,
    duplicates: OptionalFile = None,
    confusions: OptionalFile = None,
    fully_labelled: bool = False,
    threshold: float = 0.5,
    top: Annotated[int, Parameter(name=["-k", "--top"])] = 20,
    tokenizer: Literal["default", "nltk"] = "default",
    pairs: list[Path] | None = None,
    groups: Path | None = None,
    inputs: InputOptions | None = None,
) -> None:
    """Find wrong and missing labels, or mismatched pairs of vectors.

    Columns for scenes: id, suspicion, flagged, labels, missing_labels, unsupported_labels, evidence, text.
    For views: id, suspicion, flagged, and where an id has several pairs, view, row and row_id.

    --fixes writes id, action, label, new_label, score, evidence, text and accept. --duplicates writes group,
    file, id, labels, conflict and text. --confusions writes label, other_label, score, scenes, other_scenes,
    both, words, other_words, example and other_example. With only the last two options, the labels are not
    audited.

    Example:
        comodal audit scenes.jsonl -o audit.csv --summary labels.csv

        comodal audit labels.csv image=photos.parquet --fixes fixes.xlsx

        comodal audit train.csv test.csv --duplicates duplicates.csv --confusions confusions.csv

        comodal audit image=photos.npy text=captions.npy -o audit.csv

    Args:
        scenes: Files of labelled scenes, with any vectors of them as NAME=FILE; or only two or more views.
        summary: Also write a table of the suspected errors by label.
        fixes: Write the labels to add, remove or replace, likeliest first, for `comodal fix`.
        min_score: Write the fixes with at least this probability; by default 0.1.
        duplicates: Write the groups of equal or nearly equal texts, with conflicting labels first.
        confusions: Write the pairs of labels that are most alike, and the words that tell them apart.
        fully_labelled: A scene without labels has none that apply, as against not being labelled yet.
        threshold: Flag scenes or pairs with at least this suspicion, from 0 to 1.
        top: How many rows to print. A file from -o holds them all.
        tokenizer: How to split texts into words.
        pairs: For views, a table of id pairs, if they share no ids. Repeatable.
        groups: For views, a table of id and group. A group's items do not help to score each other.
    """
    check_minimum("top", top, 1)
    inputs = inputs or InputOptions()
    if min_score is not None and not fixes:
        raise ComodalError("--min-score selects the rows of --fixes; give --fixes FILE, or use --threshold")
    view_specs = [argument for argument in scenes if _is_view_spec(argument)]
    scene_paths = [argument for argument in scenes if argument not in view_specs]
    if view_specs and not scene_paths:
        from comodal.api.audit import audit as audit_views

        if summary or fixes or fully_labelled:
            option = "--summary" if summary else "--fixes" if fixes else "--fully-labelled"
            raise ComodalError(f"{option} needs labels, and views have none; give a file of scenes too")
        if duplicates or confusions:
            raise ComodalError("--duplicates and --confusions compare texts; give files of scenes")
        table = audit_views(inputs.read_views(scenes), threshold=threshold, pairs=pairs, groups=groups)
        show(table if output else table.head(top), output)
        hint = "; -o FILE writes all" if not output and top < table.height else ""
        log.info(f"flagged {table['flagged'].sum():,} of {table.height:,} pairs{hint}")
        return
    if pairs or groups:
        raise ComodalError("--pairs and --groups apply to views alone; give only two or more as NAME=FILE")
    if fixes:
        _check_unreviewed(fixes)
    opened_scenes = inputs.read_scenes(scene_paths)
    views = inputs.read_views(view_specs) if view_specs else None
    _write_comparisons(opened_scenes, duplicates, confusions)
    if (duplicates or confusions) and not (output or summary or fixes):
        return
    from comodal.concepts.audit.pipeline import run_audit
    from comodal.concepts.audit.tables import MIN_LISTED_SCORE, AuditSummary

    if fixes and min_score is None:
        min_score = MIN_LISTED_SCORE
    totals = AuditSummary()
    with run_audit(
        opened_scenes,
        views=views,
        threshold=threshold,
        min_score=min_score,
        fully_labelled=fully_labelled,
        tokenizer=tokenizer,
    ) as tables:
        batches = map(totals.add, tables.scenes)
        show(batches if output else _build_preview(batches, top), output)
        if not output and top < totals.scene_count:
            log.info(
                f"these are the {top:,} most suspicious scenes; -o FILE writes all, with their whole text"
            )
        if summary:
            show(totals.build_table(), summary)
        _log_totals(totals)
        if fixes:
            _write_fixes(tables.fixes, fixes)


def _check_unreviewed(output: OutputFile) -> None:
    """Raise ComodalError if `output` is an earlier table of fixes with anything under `accept`."""
    from comodal.concepts.audit.tables import FIX_SCHEMA
    from comodal.io.inputs import to_table
    from comodal.io.table_writer import check_table_path, has_columns

    check_table_path(output)
    if output.path.is_file() and not output.force and has_columns(FIX_SCHEMA.names(), output.path):
        verdicts = to_table(output.path, expected=FIX_SCHEMA.names())["accept"].cast(str).replace("", None)
        if verdicts.count():
            raise ComodalError(
                f"{output} has {verdicts.count():,} rows marked under accept; "
                "pass --force to replace it, or choose another name"
            )


def _write_fixes(batches: Iterator[pl.DataFrame], output: OutputFile) -> None:
    row_counts: list[int] = []

    def count_fixes(batch: pl.DataFrame) -> pl.DataFrame:
        row_counts.append(batch.height)
        return batch

    show(map(count_fixes, batches), output)
    log.info(
        f"suggested {sum(row_counts):,} fixes; write yes under accept, and apply them with `comodal fix`"
    )


def _write_comparisons(scenes: Scenes, duplicates: OptionalFile, confusions: OptionalFile) -> None:
    """Write the tables of repeated texts and of confused labels, each if it has a path."""
    if duplicates:
        from comodal.concepts.curation.duplicates import find_duplicates, log_duplicates

        groups = find_duplicates(scenes)
        show(groups, duplicates)
        log_duplicates(groups)
    if confusions:
        from comodal.concepts.curation.confusions import find_confusions

        label_pairs = find_confusions(scenes)
        show(label_pairs, confusions)
        log.info(f"wrote {label_pairs.height:,} pairs of labels, the most alike first")
        for label, other_label, score, *_ in label_pairs.head(_MAX_LOGGED_LABELS).rows():
            log.info(f"  {label} and {other_label}: {score:.2f}")


def _is_view_spec(argument: str) -> bool:
    """Return whether `argument` is NAME=FILE, and not a path such as split=train/scenes.parquet."""
    return bool(re.match(r"[^=/]+=.", argument)) and not glob(argument)  # noqa: PTH207


def _build_preview(batches: Iterator[pl.DataFrame], row_count: int) -> pl.DataFrame:
    """Consume all `batches`, and return their first `row_count` rows with long texts truncated."""
    import polars as pl

    preview = next(batches).head(row_count)
    for batch in batches:
        preview = preview.vstack(batch.head(row_count - preview.height))
    text = pl.col("text")
    is_long = text.str.len_chars() > _MAX_PRINTED_TEXT_LENGTH
    truncated = text.str.head(_MAX_PRINTED_TEXT_LENGTH - 3) + "..."
    return preview.with_columns(pl.when(is_long).then(truncated).otherwise(text))


def _log_totals(totals: AuditSummary) -> None:
    unscored = f"; {totals.unscored_count:,} could not be judged" if totals.unscored_count else ""
    log.info(f"flagged {totals.flagged_count:,} of {totals.scene_count:,} scenes{unscored}")
    for label, _, _, missing, unsupported in totals.build_table().head(_MAX_LOGGED_LABELS).rows():
        if missing or unsupported:
            log.info(f"  {label}: seems missing from {missing:,} scenes, and unsupported in {unsupported:,}")
