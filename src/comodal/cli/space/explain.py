"""The command `explain`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from comodal.cli.inputs import CheckInputs, ViewOptions, read_groups
from comodal.cli.output import TableOutput, show
from comodal.errors import check_minimum
from comodal.progress import log

_PRINTED_AXIS_COUNT = 5


def explain(
    space: Path,
    /,
    *views: str,
    k: Annotated[int, Parameter(name=["-k", "--top"])] = 5,
    axes: int | None = None,
    pairs: list[Path] | None = None,
    groups: Path | None = None,
    group_column: str | None = None,
    output: TableOutput = None,
    check_inputs: CheckInputs = True,
    inputs: ViewOptions | None = None,
) -> None:
    """List a space's axes: held-out correlation, p-value and strongest features.

    Columns: axis, correlation, p_value, view, feature, loading.

    Example: comodal explain mice.comodal gene=gene.csv lipid=lipid.csv -o axes.csv

    Args:
        space: The space file.
        views: NAME=FILE for two or more views. Training items are cross-validated. Without views, the
            figures are those that the fit recorded on its held-out items.
        k: How many features to list for each axis and view.
        axes: List only the first N significant axes. By default 5 are printed, and a file gets every axis.
        pairs: A table of id pairs, if ids differ by view. Repeatable.
        groups: A table of id and group, for items that are not independent.
        group_column: That table's column of groups, if it has no conventional name.
    """
    from comodal.api import explain as explanation

    inputs = inputs or ViewOptions()
    group_table = read_groups(groups, inputs, group_column)
    data = inputs.read_views(views) if views else None
    check_minimum("axes", 1 if axes is None else axes, 1)
    table = explanation.explain(space, data, k=k, pairs=pairs, groups=group_table, check_inputs=check_inputs)
    log.info(explanation.summarize_axes(table))
    if axes is not None or output is None:
        table = explanation.select_significant_axes(table, axes or _PRINTED_AXIS_COUNT)
    show(table, output)
