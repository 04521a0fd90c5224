"""The `fix` command."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from comodal.cli.inputs import SceneOptions, get_provided_options
from comodal.cli.output import RequiredOutput, show
from comodal.errors import ComodalError

_MAX_PRINTED_IDS = 5


def fix(
    *scenes: str,
    output: Annotated[RequiredOutput, Parameter(help="The fixed file, or a directory for several.")],
    fixes: Path | None = None,
    min_score: float | None = None,
    rename: list[str] | None = None,
    inputs: SceneOptions | None = None,
) -> None:
    """Apply accepted label fixes, and write the data set in its own format.

    It prints action, label, new_label, scenes and first_ids for each kind of change, and skipped if the
    format cannot take one.

    Example:
        comodal fix train.csv --fixes fixes.xlsx -o train-fixed.csv

        comodal fix train.csv --rename puppy=dog -o train-fixed.csv

    Args:
        scenes: The files that were audited.
        fixes: The table from `audit --fixes`. Rows with yes, true, 1 or x in `accept` are applied.
        min_score: Also apply the fixes with at least this score, unless `accept` says no.
        rename: OLD=NEW renames a label in every scene, or merges it into an existing one. Repeatable.
    """
    import polars as pl

    from comodal.api.fix import fix as fix_scenes

    renames: dict[str, str] = {}
    for spec in rename or ():
        label, _, new_label = spec.partition("=")
        if renames.setdefault(label, new_label) != new_label:
            raise ComodalError(f"--rename gives {label!r} two new names; keep one")
    changes = fix_scenes(
        scenes, fixes, output, min_score=min_score, rename=renames, **get_provided_options(inputs)
    )
    groups = changes.group_by("action", "label", "new_label", "skipped", maintain_order=True)
    totals = groups.agg(scenes=pl.len(), first_ids=pl.col("id").head(_MAX_PRINTED_IDS))
    totals = totals.sort("scenes", descending=True, maintain_order=True)
    show(totals if totals["skipped"].count() else totals.drop("skipped"))
