"""Matching a view that may have layer features with the columns that a space was fitted on."""

from dataclasses import replace

import numpy as np

from comodal.compute.arrays import is_sparse
from comodal.data.encoder_identity import is_same_encoder
from comodal.data.named_columns import SelectedColumns
from comodal.data.view import View
from comodal.errors import ComodalError
from comodal.storage import JsonObject

_INSPECTED_ROWS = 16
_FLOAT16_TOLERANCE = 2e-3


def conform_layers(view: View, name: str, fitted_encoder: JsonObject | None, fitted_width: int) -> View:
    """Return `view`, or only its standard vectors if the view `name` was fitted on standard vectors.

    Raise ComodalError if `name` was fitted on layer features of this encoder that `view` lacks.
    """
    fitted_layers = (fitted_encoder or {}).get("layers")
    layers = (view.encoder or {}).get("layers")
    if view.role is not None or is_sparse(view.vectors):
        return view
    if fitted_layers:
        if is_same_encoder(fitted_encoder, view.encoder) and layers != fitted_layers:
            raise ComodalError(
                f"{view.name} lacks the layer features that {name!r} was fitted on; "
                "encode it again with --layers (layers=True)"
            )
        return view
    if view.encoder:
        if not layers or layers["standard_width"] != fitted_width:
            return view
        encoder = {key: value for key, value in view.encoder.items() if key != "layers"}
    elif "modality" in (fitted_encoder or {}) and _has_equal_block_norms(view, fitted_width):
        encoder = None  # so that the standard vectors are compared with the training rows
    else:
        return view
    vectors = SelectedColumns(view.vectors, np.arange(fitted_width))
    return replace(view, vectors=vectors, encoder=encoder, columns=None)


def _has_equal_block_norms(view: View, block_width: int) -> bool:
    """Recognise layer features that have lost their record, as in a .npy file, by their blocks' norms."""
    if view.width <= block_width or view.width % block_width or not len(view):
        return False
    rows, _ = view.read_rows(slice(0, min(len(view), _INSPECTED_ROWS)))
    norms = np.linalg.norm(rows.reshape(len(rows), -1, block_width), axis=2)
    return bool(norms.any() and np.allclose(norms, norms[:, :1], _FLOAT16_TOLERANCE, 0))
