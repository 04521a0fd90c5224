"""Describing a view file as it would be read."""

from typing import Any

from comodal.io.views.reader import ViewLike, read_view
from comodal.storage import JsonObject

_EXAMPLE_COUNT = 5


def describe_view(source: ViewLike, **read_options: Any) -> JsonObject:
    """Read `source` with the options of `read_view`, and return what was found, as JSON values.

    `items` counts the distinct ids. `id_column` is None if the ids are not a column, and `first_ids` if there
    are no ids. `encoder` and `role` are None unless the file records them.
    """
    view = read_view(source, **read_options)
    return {
        "format": view.origin.format_name,
        "files": [str(path) for path in view.paths],
        "id_column": view.origin.id_column,
        "vector_columns": list(view.origin.vector_columns),
        "unused_columns": list(view.origin.unused_columns),
        "rows": len(view),
        "items": len(view) if view.ids is None else view.ids.n_unique(),
        "width": view.width,
        "dtype": view.vectors.dtype.name,
        "encoder": view.encoder,
        "role": view.role,
        "first_ids": None if view.ids is None else view.ids.head(_EXAMPLE_COUNT).to_list(),
    } | (
        {"categories": [name for name in view.columns or () if "=" in name]} if view.category_columns else {}
    )
