"""Match the items of two views one to one."""

from collections.abc import Mapping

import polars as pl

from comodal.errors import ComodalError
from comodal.metrics.matching import check_matching_size, solve_assignment
from comodal.spaces.fitted_space import compute_hub_penalties
from comodal.spaces.projected_view import ProjectedView


def match_views(views: Mapping[str, ProjectedView], hub_correction: bool) -> pl.DataFrame:
    """Return the matching with the greatest total cosine, in the first view's order.

    Hub correction applies to the larger view, whose hubs would otherwise always be matched.
    """
    if len(views) != 2:
        raise ComodalError(f"match takes two views, got {len(views)}")
    left, right = views.values()
    check_matching_size(_count_items(left), _count_items(right))
    left_ids, left_vectors = left.pool_by_id()
    right_ids, right_vectors = right.pool_by_id()
    scores = left_vectors @ right_vectors.T
    if hub_correction and len(left_ids) < len(right_ids):
        scores -= compute_hub_penalties(left.space, left.name, right.name, right_vectors)
    elif hub_correction and len(left_ids) > len(right_ids):
        scores -= compute_hub_penalties(left.space, right.name, left.name, left_vectors)[:, None]
    rows, columns = solve_assignment(scores)
    cosines = (left_vectors[rows] * right_vectors[columns]).sum(axis=1)
    left_column, right_column = (f"{name}_id" if name == "score" else name for name in views)
    matches = pl.DataFrame({left_column: left_ids[rows], right_column: right_ids[columns], "score": cosines})
    ordered_ids = left.data.get_ids().unique(maintain_order=True).to_frame(left_column)
    return ordered_ids.join(matches, left_column, maintain_order="left")


def _count_items(view: ProjectedView) -> int:
    return len(view) if view.data.ids is None else view.data.ids.n_unique()
