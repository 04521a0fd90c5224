"""AnnData and MuData, as objects or as .h5ad and .h5mu files: a matrix as a view, and `obs` as a table."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from comodal.data.named_columns import select_columns
from comodal.data.view import View, ViewOrigin, to_matrix
from comodal.errors import ComodalError, UnknownNameError, import_optional
from comodal.io.views.formats import ViewRequest, translate_parser_errors

# An AnnData or a MuData. Their packages are optional, and slow to import.
type AnnotatedData = Any


def is_annotated_data(data: object) -> bool:
    return hasattr(type(data), "obs_names")


def matches_file(path: Path, head: bytes) -> bool:
    return path.suffix.lower() in (".h5ad", ".h5mu")


@contextmanager
def open_annotated_data(path: Path) -> Iterator[AnnotatedData]:
    """Open a file, with each main matrix left on disk."""
    if path.suffix.lower() == ".h5mu":
        read = import_optional("mudata", "single-cell").read_h5mu
    else:
        read = import_optional("anndata", "single-cell").read_h5ad
    with translate_parser_errors(path, path.suffix), warnings.catch_warnings(action="ignore"):
        data = read(path, backed="r")
        try:
            yield data
        finally:
            data.file.close()


def read_file(path: Path, request: ViewRequest) -> View:
    with open_annotated_data(path) as data:
        return convert_annotated_data(data, str(path), request)


def convert_annotated_data(data: AnnotatedData, name: str, request: ViewRequest) -> View:
    """Return `X` of the requested modality. `vector_column` selects a layer, an `obsm` entry or variables."""
    if hasattr(data, "mod"):
        modality = request.modality or (next(iter(data.mod)) if len(data.mod) == 1 else None)
        if modality not in data.mod:
            raise ComodalError(
                f"{name} has the modalities {list(data.mod)}"
                f"{'' if modality is None else f', and not {modality!r}'}; name the view after one of them"
            )
        data, name = data.mod[modality], f"{name} ({modality})"
    if not data.obs_names.is_unique:
        duplicate = data.obs_names[data.obs_names.duplicated()][0]
        raise ComodalError(f"{name} has several cells named {duplicate!r}; call obs_names_make_unique()")
    key = ",".join(request.requested_columns)
    columns = None if key in data.obsm else tuple(map(str, data.var_names))
    is_matrix_key = key in data.obsm or key in data.layers
    matrix = (data.obsm if key in data.obsm else data.layers)[key] if is_matrix_key else data.X
    if matrix is None:
        raise ComodalError(f"{name} has no X; name a layer or an entry of obsm with --vector-column")
    if hasattr(matrix, "to_memory"):
        matrix = matrix.to_memory()
    origin = ViewOrigin("AnnData", "obs_names", (key if is_matrix_key else "X",))
    view = View(to_matrix(matrix, name), data.obs_names.tolist(), name, columns, origin=origin)
    if is_matrix_key or request.vector_column is None:
        return view
    from comodal.io.views.layout import match_columns

    variables = list(columns or ())
    try:
        selected = match_columns(variables, request.vector_column, name)
    except ComodalError:
        known_names = [*filter(None, data.layers), *data.obsm, *variables]
        raise ComodalError(f"{name}: {UnknownNameError('layer or variable', key, known_names)}") from None
    return select_columns(view, np.flatnonzero(np.isin(variables, selected)))
