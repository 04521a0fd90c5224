"""Views from Matrix Market files, sparse or dense."""

from pathlib import Path

from comodal.data.view import View, ViewOrigin
from comodal.io.views.formats import ViewRequest, translate_parser_errors


def matches_file(path: Path, head: bytes) -> bool:
    return head.lower().startswith(b"%%matrixmarket")


def read_file(path: Path, request: ViewRequest) -> View:
    from scipy.io import mmread

    with translate_parser_errors(path, "Matrix Market"):
        matrix = mmread(path, spmatrix=False)
    return View(matrix, name=str(path), origin=ViewOrigin("Matrix Market"))
