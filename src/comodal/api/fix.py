"""Applying accepted fixes to a data set, and writing it in its own format."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from comodal.compute.threads import limit_blas_threads
from comodal.concepts.curation.fix_matching import (
    Scene,
    combine_fixes,
    list_scenes,
    match_scenes,
    resolve_labels,
    select_own_fixes,
)
from comodal.concepts.curation.fix_table import Fix, read_fixes
from comodal.errors import ComodalError
from comodal.io.inputs import TableLike, is_path
from comodal.io.options import SceneReadOptions
from comodal.io.scenes.editing.base import LabelEdit
from comodal.io.scenes.editing.dataset import EditableDataset, SceneKey
from comodal.outputs import StrPath, to_output
from comodal.progress import log

_CHANGE_SCHEMA = pl.Schema(
    dict.fromkeys(["file", "id", "action", "label", "new_label", "skipped"], pl.String)
)


@limit_blas_threads()
def fix(
    scenes: StrPath | Sequence[StrPath],
    fixes: TableLike | None,
    output: StrPath,
    *,
    min_score: float | None = None,
    rename: Mapping[str, str] | None = None,
    force: bool = False,
    **read_options: Any,
) -> pl.DataFrame:
    """Write a copy of the files that hold the labels of `scenes`, with the accepted fixes applied.

    Everything else is copied verbatim. If a fix is stale, or contradicts another, nothing is
    written. The result has a row for each change: file, id, action, label, new_label, and skipped, which is
    null or the reason why the format could not take the change.

    Args:
        scenes: the paths that were audited.
        fixes: the table of `audit --fixes`, as a path or a frame; or None, with `rename`.
        output: a file, or a directory if several files hold labels. It is never an input.
        min_score: also apply the fixes with at least this score, unless `accept` rejects them.
        rename: a new name for each of some labels, applied after the fixes. An existing name merges the two.
        force: replace an existing output.
        read_options: the fields of `SceneReadOptions`.
    """
    paths = [scenes] if is_path(scenes) else scenes
    if not isinstance(paths, list | tuple) or not paths or not all(map(is_path, paths)):
        raise ComodalError("`fix` edits files; give the paths of the scenes")
    if fixes is None and (min_score is not None or not rename):
        raise ComodalError("give --fixes FILE, as `audit --fixes` writes it, or only --rename OLD=NEW")
    options = SceneReadOptions(**read_options)
    output_file = to_output(output, paths, options, fixes if is_path(fixes) else None, force=force)
    accepted = [] if fixes is None else read_fixes(fixes, min_score)
    for label, new_label in (rename or {}).items():
        location = f"--rename {label}={new_label}"
        accepted.append(Fix(location, None, str(label).strip(), str(new_label).strip(), is_exact=True))
        if not (accepted[-1].label and accepted[-1].new_label):
            raise ComodalError(f"{location} has an empty label; write OLD=NEW")
    if not accepted:
        raise ComodalError("no fix is accepted; write yes in the column accept, or pass a lower --min-score")

    dataset = EditableDataset(paths, options)
    labels = dataset.scenes["labels"].explode(empty_as_null=False).unique().str.normalize("NFC").unique()
    accepted = resolve_labels(select_own_fixes(accepted, dataset.scenes["file"].unique()), labels)
    renaming = combine_fixes([row for row in accepted if row.id is None], allow_chains=True)
    renames = {label: new_label for label, new_label in renaming.replacements.items() if new_label}
    matches = match_scenes([row for row in accepted if row.id is not None], dataset.scenes)
    edits, changes = _plan_edits(dataset, matches, renames)
    dataset.write(edits, output_file, renames)
    skipped = changes["skipped"].drop_nulls()
    log.info(f"changed {changes.height - len(skipped):,} labels in {len(edits):,} scenes, and wrote {output}")
    for reason, count in skipped.value_counts().sort("skipped").rows():
        log.warning(f"skipped {count:,} labels to add: {reason}")
    return changes


def _plan_edits(
    dataset: EditableDataset, matches: list[tuple[Fix, Scene]], renames: dict[str, str]
) -> tuple[dict[SceneKey, LabelEdit], pl.DataFrame]:
    """Return each changed scene's edit, and the table of changes. `renames` apply after `matches`."""
    fixes_by_scene: dict[SceneKey, list[Fix]] = defaultdict(list)
    for accepted, scene in matches:
        fixes_by_scene[scene.key].append(accepted)
    scenes = [scene for _, scene in matches]
    if renames:
        is_renamed = pl.element().str.normalize("NFC").is_in(list(renames))
        scenes += list_scenes(dataset.scenes.filter(pl.col("labels").list.eval(is_renamed).list.any()))
    edits = {}
    changes: list[tuple[str | None, ...]] = []
    for key, scene in sorted({scene.key: scene for scene in scenes}.items()):
        fixed, edit = combine_fixes(fixes_by_scene[key]), LabelEdit()
        for label in dict.fromkeys(scene.labels):
            new_label = fixed.replacements.get(label, label)
            new_label = new_label and renames.get(new_label, new_label)
            if new_label != label:
                edit.replacements[label] = new_label
                action = "rename" if label not in fixed.replacements else "replace" if new_label else "remove"
                changes.append((scene.file, scene.id, action, label, new_label, None))
        for label in (renames.get(label, label) for label in fixed.additions):
            if label not in edit.apply(scene.labels):
                reason = dataset.check_addition(key)
                edit.additions += [] if reason else [label]
                changes.append((scene.file, scene.id, "add", label, None, reason))
        if edit != LabelEdit():
            edits[key] = edit
    return edits, pl.DataFrame(changes, _CHANGE_SCHEMA, orient="row")
