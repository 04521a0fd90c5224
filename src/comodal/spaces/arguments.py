"""Convert the arguments of `Space`'s methods to projected views, through `io.inputs`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from comodal.compute.arrays import is_sparse
from comodal.compute.devices import CPU, Device
from comodal.data.view import View
from comodal.errors import ComodalError
from comodal.io.inputs import ViewLike, ViewsLike, check_view_options, is_path, to_view
from comodal.io.views.options import ViewReadKeywords
from comodal.spaces.fitted_space import FittedSpace
from comodal.spaces.input_check import is_near_training_mean
from comodal.spaces.projected_view import MAX_MAGNITUDE, NamedView, ProjectedView, project_view


class ReadKeywords(ViewReadKeywords, total=False):
    """The options of `read_view`, and whether to refuse rows that are unlike the training rows."""

    check_inputs: bool


def open_view(
    space: FittedSpace,
    name: str,
    data: ViewLike | None,
    read_options: ReadKeywords,
    device: Device = CPU,
    *,
    prepared: bool = False,
    allow_empty: bool = False,
) -> ProjectedView:
    """Return `project_view` of any input: rows, one 1-D row, or None for the items that the space carries."""
    view_options: dict[str, Any] = dict(read_options)
    check_inputs = view_options.pop("check_inputs", True)
    if unknown_keywords := view_options.keys() - ViewReadKeywords.__optional_keys__:
        raise TypeError(f"got an unexpected keyword argument {min(unknown_keywords)!r}")
    check_view_options(space.views, **view_options)
    view = None
    if data is not None and name in space.projections:
        view = to_view(_add_row_axis(data) if is_one_row(data) else data, name, **view_options)
    return project_view(
        space, name, view, device, prepared=prepared, allow_empty=allow_empty, check_inputs=check_inputs
    )


def open_views(
    space: FittedSpace, views: ViewsLike, read_options: ReadKeywords, device: Device = CPU
) -> dict[str, ProjectedView]:
    if not isinstance(views, Mapping) or not views:
        raise ComodalError(f"give the views by name, as in {{{space.views[0]!r}: vectors}}")
    return {name: open_view(space, name, data, read_options, device) for name, data in views.items()}


def split_named_view(space: FittedSpace, view: NamedView, parameter: str) -> tuple[str, ViewLike | None]:
    """Return the name and the data of the argument `parameter`, with None for carried items."""
    if isinstance(view, str):
        return view, None
    if not isinstance(view, Mapping) or len(view) != 1:
        example = f"{{{space.views[0]!r}: vectors}}"
        raise ComodalError(f"give the {parameter} with their view's name, as in {example}")
    return next(iter(view.items()))


def open_search_views(
    space: FittedSpace,
    views: Sequence[tuple[str, ViewLike | None]],
    read_options: ReadKeywords,
    device: Device,
    *,
    prepared: bool = False,
) -> list[ProjectedView]:
    """Open (name, data) pairs whose last one is the gallery, to which `prepared` applies.

    If the queries are other data of the gallery's view, the option `ids` applies only to the gallery.
    """
    *query_views, (gallery_name, gallery_data) = views
    opened = []
    for name, data in query_views:
        is_same_data = data is gallery_data or (
            is_path(data) and is_path(gallery_data) and data == gallery_data
        )
        options = drop_ids(read_options) if name == gallery_name and not is_same_data else read_options
        opened.append(open_view(space, name, data, options, device))
    return [*opened, open_view(space, gallery_name, gallery_data, read_options, device, prepared=prepared)]


def drop_ids(read_options: ReadKeywords) -> ReadKeywords:
    return {**read_options, "ids": None}


def open_raw_view(
    space: FittedSpace, name: str, data: ViewLike | None, read_options: ReadKeywords, device: str
) -> ProjectedView:
    """Open the input of `transform`, which may be empty and must not be transformed already."""
    view = open_view(space, name, data, read_options, Device(device), allow_empty=True)
    if view.stored_format is not None:
        raise ComodalError(f"{view.data.name} is already transformed; give the encoder's own vectors")
    return view


def is_valid_float_row(space: FittedSpace, name: str, row: np.ndarray) -> bool:
    """Return whether `row` is one finite row for the view `name`, so that it needs no other validation."""
    if row.dtype.kind != "f" or name not in space.projections or name in space.covariates:
        return False
    if space.projections[name].scaler.counts is not None:
        return False
    width = space.projections[name].width
    if row.shape not in ((width,), (1, width)):
        return False
    values = row if row.itemsize > 2 else row.astype(np.float32)
    squared_norm = float(np.vdot(values, values))
    return squared_norm < MAX_MAGNITUDE**2 and is_near_training_mean(
        space, name, values.ravel(), squared_norm
    )


def is_one_row(data: Any) -> bool:
    """Return whether `data` is a sequence of numbers. A 1-D column of a frame may hold vectors instead."""
    is_1d = isinstance(data, list | tuple) or len(getattr(data, "shape", ())) == 1
    if not is_1d or hasattr(data, "detach") or is_sparse(data):
        return is_1d
    if not len(data):
        return False
    first_value = next(iter(data))
    return not (hasattr(first_value, "__len__") or is_path(first_value))


def _add_row_axis(row: Any) -> ViewLike:
    """Convert one 1-D row to shape (1, width). The index of a pandas row names its columns."""
    if hasattr(row, "iloc") and all(isinstance(column, str) for column in row.index):
        return View(row.infer_objects().to_numpy()[None], columns=tuple(row.index))
    return row.reshape(1, -1) if hasattr(row, "detach") or is_sparse(row) else np.asarray(row)[None]
