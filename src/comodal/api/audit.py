"""Auditing either kind of data: scenes, or the pairs of several views."""

import os
from collections.abc import Mapping

import polars as pl

from comodal.compute.threads import limit_blas_threads
from comodal.data.columns import LABEL_COLUMN_NAMES, find_column
from comodal.errors import ComodalError
from comodal.io.inputs import LabelsLike, PairsLike, ScenesLike, ViewsLike
from comodal.io.paired_views import PairedViews


@limit_blas_threads()
def audit(
    scenes: ScenesLike | ViewsLike | PairedViews,
    *,
    views: ViewsLike | None = None,
    threshold: float = 0.5,
    fully_labelled: bool = False,
    tokenizer: str = "default",
    pairs: PairsLike | None = None,
    groups: LabelsLike | None = None,
    **read_options: object,
) -> pl.DataFrame:
    """Return every scene, or every pair of views' rows, the most suspicious first.

    Each is scored by a model that was fitted without it. The first columns are id; suspicion, from 0 to 1,
    or null if it cannot be scored; and flagged. `comodal audit --help` lists the others. Views
    add `view` and `row` (an index from 0) unless the id names one pair, and with `pairs` that row's `row_id`.

    Args:
        scenes: paths, a frame, dicts or the result of `read_scenes`; or two or more views by name.
        views: for scenes, their vectors by name, as further evidence.
        threshold: flag from this suspicion.
        fully_labelled, tokenizer: for scenes, as in `suggest_fixes`.
        pairs, groups: for views, as in `Aligner.fit`.
        read_options: the fields of `SceneReadOptions`, or of `ViewReadOptions`.
    """
    if isinstance(scenes, PairedViews) or (isinstance(scenes, Mapping) and not _is_one_scene(scenes)):
        if views is not None:
            raise ComodalError(
                "views= adds vectors to scenes; for pairs, give all views as the first argument"
            )
        if fully_labelled:
            raise ComodalError("fully_labelled applies to scenes, and views have no labels; omit it")
        from comodal.fitting.mismatch_detection.audit import audit_pairs
        from comodal.fitting.pipeline import to_fit_inputs

        return audit_pairs(to_fit_inputs(scenes, pairs, groups, **read_options), threshold)
    if pairs is not None or groups is not None:
        raise ComodalError("pairs and groups apply to views; give two or more, as in {'image': x, 'text': y}")
    from comodal.concepts.audit import audit as audit_scenes

    return audit_scenes(
        scenes,
        views=views,
        threshold=threshold,
        fully_labelled=fully_labelled,
        tokenizer=tokenizer,
        **read_options,
    )


def _is_one_scene(fields: Mapping[str, object]) -> bool:
    """Return whether a dict has labels, which a view of that name, a path or a matrix, does not."""
    key = find_column(fields, LABEL_COLUMN_NAMES)
    labels = fields[key] if key else None
    if isinstance(labels, str):
        return not os.path.lexists(labels) and "*" not in labels
    return isinstance(labels, list | tuple | set) and all(isinstance(label, str | int) for label in labels)
