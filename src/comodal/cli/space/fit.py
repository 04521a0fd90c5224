"""The `fit` command."""

from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Group, Parameter

from comodal.cli.inputs import Encoders, ViewOptions, read_groups, split_spec
from comodal.cli.output import (
    DeviceName,
    ModelOutput,
    show,
    show_metadata,
)
from comodal.cli.space.evaluate import show_forecast
from comodal.errors import ComodalError
from comodal.fitting.methods.registry import METHODS
from comodal.fitting.options import AlignXpertOptions, MethodOptions, TuningOptions

if TYPE_CHECKING:
    from comodal.data.view import View
    from comodal.spaces.space import Space

_METHOD_GROUP = Group("Method", help=f"The methods are {', '.join(METHODS)}.", sort_key=1)
_TUNING_GROUP = Group("Settings that are otherwise chosen on held-out items", sort_key=2)
_ALIGNXPERT_GROUP = Group("AlignXpert", sort_key=3)


def fit(
    views: Annotated[list[str], Parameter(consume_multiple=True)],
    /,
    *,
    output: ModelOutput,
    pairs: list[Path] | None = None,
    groups: Path | None = None,
    group_column: str | None = None,
    validation: list[str] | None = None,
    queries: list[str] | None = None,
    relevance: Path | None = None,
    scaling: list[str] | None = None,
    self_training: Annotated[bool, Parameter(negative="--no-self-training")] = True,
    update: bool = False,
    freeze: str | None = None,
    check_inputs: Annotated[bool, Parameter(negative="--no-check-inputs")] = True,
    discount_mismatches: Annotated[
        bool | None, Parameter(negative="--no-discount-mismatches", show_default=False)
    ] = None,
    encoder: Encoders = None,
    scheduler: str | None = None,
    device: DeviceName = "cpu",
    seed: int | None = None,
    method_options: Annotated[MethodOptions | None, Parameter(name="*", group=_METHOD_GROUP)] = None,
    tuning: Annotated[TuningOptions | None, Parameter(name="*", group=_TUNING_GROUP)] = None,
    alignxpert: Annotated[AlignXpertOptions | None, Parameter(name="*", group=_ALIGNXPERT_GROUP)] = None,
    inputs: ViewOptions | None = None,
) -> None:
    """Fit a shared space to two or more views.

    Settings are chosen by retrieval on held-out items, and the space is then refitted on all items.

    Example: comodal fit image=photos.npy text=captions.npy -o photos.comodal

    Args:
        views: NAME=FILE for each view. Views with ids pair by id, and others by position.
        pairs: A table of id pairs with optional weights, for views that share no ids. Repeatable.
        groups: A table of id and group. A group's items are held out together.
        group_column: That table's column of groups, if it has no conventional name.
        validation: The fraction of items to hold out, or NAME=FILE of other items, once for each view.
        queries: With --into, NAME=FILE of real search queries through that view's encoder. Repeatable.
        relevance: With --queries, a table of query and item that judges the forecast's results.
        scaling: auto, standard, raw, unit, root or counts; or NAME=SCALING. Repeatable.
        self_training: Also learn from rows without partners, if that helps on held-out pairs.
        update: Add to an updatable space, skipping items that it already includes.
        freeze: With --update, the view whose vectors stay exactly as they were, so its index stays valid.
        discount_mismatches: Give pairs that seem mismatched less weight. This is the default.
        check_inputs: With --update or --queries, refuse vectors unlike those that the space was fitted on.
        scheduler: The address of a Dask scheduler, whose workers read the files.
        seed: Determines which items are held out. [default: 0]
    """
    if not update:
        output.check_unused("--update to add to it, --force to replace it")
    from comodal.api.fit import fit as fit_to_file

    inputs = inputs or ViewOptions()
    # An update keeps the space's stored value of every setting that is not passed.
    settings = _get_changed_fields(method_options) | _get_changed_fields(tuning)
    other_settings = {"scaling": _parse_scaling(scaling), "alignxpert": alignxpert, "seed": seed}
    other_settings["discount_mismatches"] = discount_mismatches
    settings |= {name: value for name, value in other_settings.items() if value is not None}
    space = fit_to_file(
        inputs.read_views(views),
        output,
        update=update,
        freeze=freeze,
        check_inputs=check_inputs,
        force=output.force,
        pairs=pairs,
        groups=read_groups(groups, inputs, group_column),
        validation=_parse_validation(validation, inputs, views),
        queries=replace(inputs, ids=None).read_views(queries, beside=views) if queries else None,
        relevance=relevance,
        encoders=dict(map(split_spec, encoder or ())),
        scheduler=scheduler,
        device=device,
        self_training=self_training,
        **settings,
    )
    if "alignments" in space.record:
        _show_unpaired_fit(space)
    else:
        _show_fit(space)


def _get_changed_fields(options: MethodOptions | TuningOptions | None) -> dict[str, Any]:
    if options is None:
        return {}
    changed_fields = [field for field in fields(options) if getattr(options, field.name) != field.default]
    return {field.name: getattr(options, field.name) for field in changed_fields}


def _parse_scaling(values: list[str] | None) -> str | dict[str, str] | None:
    """Parse --scaling: one scaling for every view, or NAME=SCALING for each."""
    if not values:
        return None
    return values[0] if len(values) == 1 and "=" not in values[0] else dict(map(split_spec, values))


def _parse_validation(
    values: list[str] | None, inputs: ViewOptions, view_specs: list[str]
) -> float | dict[str, View] | None:
    """Parse --validation: one fraction, or NAME=FILE for each view."""
    if not values:
        return None
    if "=" in values[0]:
        return replace(inputs, ids=None).read_views(values, beside=view_specs)
    try:
        (fraction,) = map(float, values)
    except ValueError:
        raise ComodalError(
            f"--validation takes one fraction, such as 0.2, or NAME=FILE for each view; got {values}"
        ) from None
    return fraction


def _show_unpaired_fit(space: Space) -> None:
    """Print the settings of a fit without pairs, and its checks."""
    import polars as pl

    record = space.record
    show_metadata(
        {"rows": record["items"], "method": record["method"], "dimension": space.dim, **record["chosen"]}
    )
    print()
    show(pl.DataFrame(record["alignments"]))
    if record["aligned"]:
        print("\nThe views aligned, as far as a fit without pairs can tell. Evaluate on pairs to confirm.")
    else:
        print("\nThe fit failed: these views do not align without pairs.")


def _show_fit(space: Space) -> None:
    """Print the selected settings, and the held-out recall beside chance."""
    import polars as pl

    from comodal.fitting.mismatch_detection.discounting import describe_mismatches

    record, held_out = space.record, space.record["held_out"]
    show_metadata(
        {"items": record["items"], "method": record["method"], "dimension": space.dim, **record["chosen"]}
    )
    print()
    if "forecast" in record:
        show_forecast(record["forecast"])
    else:
        show(space.evaluate())
    if "comparison" in record:
        print()
        show(pl.DataFrame(record["comparison"]))
    summary = f"Held-out mean recall is {held_out['mean_recall']:.1f}, and chance is {held_out['chance']:.1f}"
    if not held_out["aligned"]:
        print(f"\n{summary}: these views do not align.")
    elif "into" not in record["chosen"]:
        print(f"\n{summary}.")
    elif "forecast" not in record:
        print(f"\n{summary}. That counts items that find themselves, so real queries will score lower.")
    if held_out["aligned"] and "mismatches" in record:  # an update that adds nothing may show an older record
        print(f"Mismatches: {describe_mismatches(record['mismatches'])}.")
