"""Fitting a space to an output file: streamed, locked against other writers, and optionally on a cluster."""

from __future__ import annotations  # `inspect.signature` would evaluate the type-only imports

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from comodal.compute.cluster import MapReduce, connect_client, map_reduce_locally, map_reduce_on_cluster
from comodal.errors import ComodalError
from comodal.fitting.continuity import PreviousSpace
from comodal.fitting.incremental import restore_training_set
from comodal.fitting.migration.forecast import add_forecast, check_forecast_inputs
from comodal.fitting.options import FitOptions
from comodal.fitting.pipeline import ValidationLike, fit_space, to_fit_inputs, to_validation
from comodal.fitting.preparation import build_training_set
from comodal.fitting.unpaired_alignment.pipeline import fit_unpaired_space
from comodal.io.inputs import LabelsLike, PairsLike, ViewsLike, to_pairs, to_view
from comodal.io.paired_views import PairedViews
from comodal.io.views.options import VIEW_READ_OPTION_NAMES
from comodal.outputs import StrPath, to_output
from comodal.spaces.space import Space
from comodal.storage import lock_model

if TYPE_CHECKING:
    from distributed import Client


def fit(
    views: ViewsLike | PairedViews,
    output: StrPath | None = None,
    *,
    update: bool = False,
    freeze: str | None = None,
    check_inputs: bool = True,
    force: bool = False,
    pairs: PairsLike | None = None,
    groups: LabelsLike | None = None,
    validation: ValidationLike = None,
    queries: ViewsLike | None = None,
    relevance: PairsLike | None = None,
    encoders: Mapping[str, StrPath] | None = None,
    scheduler: str | Client | None = None,
    **settings: Any,
) -> Space:
    """Fit a space to views on disk or in memory, save it to `output` if there is one, and return it.

    Args:
        views: by name, each a path, a glob of shards, a frame, an array, a tensor or a View.
        output: the space's file. It is replaced atomically.
        update: add to the updatable space at `output`, with its settings, skipping items that it includes.
            The result is rotated onto the old space, and keeps its dimension unless `dim` is given.
        freeze: in an update, the view whose vectors stay exactly as they were.
        check_inputs: in an update or among `queries`, refuse vectors unlike the training rows.
        force: replace `output` if it exists.
        pairs, groups, validation: as in `Aligner.fit`.
        queries: with `into`, real search queries by view. They select the map, and inform the forecast of
            the change of encoder, which is `space.record["forecast"]`.
        relevance: a table of query and item, with an optional grade, that judges the forecast's results.
        encoders: by view, the model that made vectors which do not record one; see `Space.set_encoder`.
        scheduler: a Dask scheduler's address, or a `distributed.Client`, whose workers read the files.
        settings: `Aligner`'s parameters, and the fields of `ViewReadOptions`.
    """
    if update and (force or output is None):
        raise ComodalError("update adds to the space in the output file; give that file, and omit force")
    if freeze is not None and not (update and output is not None and Path(output).expanduser().exists()):
        raise ComodalError("--freeze keeps a view of an existing space; give that space with --update")
    read_options = {name: settings.pop(name) for name in VIEW_READ_OPTION_NAMES if name in settings}
    if update:
        settings["updatable"] = True
    options = FitOptions.from_dict(settings)
    inputs = to_fit_inputs(views, pairs, groups, **read_options)
    if encoders:
        from comodal.spaces.querying.query_encoding import declare_encoders

        inputs = replace(inputs, views=declare_encoders(inputs.views, encoders))
    if queries is not None:
        if not isinstance(queries, Mapping):
            raise ComodalError("give the queries by view, as in {'old': old_queries, 'new': new_queries}")
        query_options = {name: value for name, value in read_options.items() if name != "ids"}
        query_views = {name: to_view(data, name, **query_options) for name, data in queries.items()}
        inputs = replace(inputs, queries=query_views)
    judgments = None if relevance is None else to_pairs(relevance, inputs.views)
    check_forecast_inputs(inputs, options, judgments is not None)
    converted_validation = to_validation(validation, **read_options)
    if output is not None:
        output = to_output(
            output, views, pairs, groups, validation, queries, relevance, read_options, force=force
        )
    with ExitStack() as stack:
        if output is not None:
            stack.enter_context(lock_model(output))
            if not update:
                output.check_unused("--update to add to it, --force to replace it")
        map_reduce: MapReduce = map_reduce_locally
        if scheduler is not None:
            client = stack.enter_context(connect_client(scheduler))
            map_reduce = partial(map_reduce_on_cluster, client, description="Reading vectors")
        if options.unpaired:
            space = fit_unpaired_space(inputs, options, converted_validation, map_reduce)
            if output is not None:
                space.save(output)
            return space
        previous, previous_set = None, None
        if update and output is not None and output.path.exists():
            space = Space.load(output)
            previous, previous_set = PreviousSpace(space, freeze), restore_training_set(space)
            options = _merge_update_options(space, options, settings)
            previous.check_frozen_view(options)
        training_set = build_training_set(inputs, options, previous_set, map_reduce, check_inputs)
        if training_set is not previous_set:
            if previous is not None and check_inputs:
                previous.check_views(inputs.views)
            space = fit_space(training_set, options, converted_validation, previous)
            if options.method == "map":
                add_forecast(space, inputs, options, judgments, check_inputs)
            if output is not None:
                space.save(output)
    return space


def _merge_update_options(space: Space, requested: FitOptions, settings: Mapping[str, object]) -> FitOptions:
    """Return the space's options overridden by `settings`, which may not change its seed or scalings."""
    stored_settings = space.record["settings"]
    if "seed" in settings and requested.seed != stored_settings["seed"]:
        raise ComodalError(
            f"the space was sampled with the seed {stored_settings['seed']}; omit the seed to update it"
        )
    for view, scaling in space.record["scalings"].items():
        if requested.get_scaling(view) not in ("auto", scaling):
            raise ComodalError(
                f"{view!r} has the scaling {scaling!r} from its first fit; omit the scaling to update it"
            )
    return FitOptions.from_dict({**stored_settings, **settings})
