"""Read and write a space's model file, and hash its contents.

Arrays are named by their view's index, because a view's name may contain any character.
"""

import json

import numpy as np
import xxhash

from comodal.data.imputation import Imputer
from comodal.data.view import View
from comodal.errors import ComodalError
from comodal.lazy_mapping import LazyMapping
from comodal.outputs import StrPath
from comodal.spaces.covariates import CovariateModel
from comodal.spaces.fitted_space import FittedSpace, MissingState
from comodal.spaces.hubness import ReferenceCentroids
from comodal.spaces.projection import CountNormalizer, Projection, ProjectionPart, Scaler
from comodal.spaces.training_profile import ViewProfile
from comodal.storage import JsonObject, ModelFile, ModelState, pack_strings, unpack_strings, write_model

_KIND = "space"
_FORMAT_1_STATE_PREFIX = "state/"


def _serialize_view(space: FittedSpace, name: str) -> tuple[JsonObject, dict[str, np.ndarray]]:
    """Return the metadata and the arrays of one view's projection and reference centroids.

    The keys and their order are hashed into every prepared gallery, so neither may change.
    """
    projection = space.projections[name]
    metadata: JsonObject = {
        "name": name,
        "power": float(projection.scaler.power),
        "unit": bool(projection.scaler.normalize),
        "lengths": [None if part.length is None else float(part.length) for part in projection.parts],
    }
    arrays = {"centre": projection.scaler.centre, "scale": projection.scaler.scale}
    for part_index, part in enumerate(projection.parts):
        arrays |= {f"part{part_index}/{key}": array for key, array in part.get_arrays().items()}
    if reference := space.reference_centroids.get(name):
        metadata["bank"] = {"sharpness": float(reference.sharpness), "strength": float(reference.strength)}
        arrays |= {"centroids": reference.centroids, "shares": reference.weights}
    steps = {
        "counts": projection.scaler.counts,
        "imputer": space.imputers.get(name),
        "covariates": space.covariates.get(name),
    }
    for prefix, step in steps.items():
        arrays |= {f"{prefix}/{key}": array for key, array in step._asdict().items()} if step else {}
    if name in space.covariates:
        metadata["covariates"] = arrays.pop("covariates/columns")
    return metadata, arrays


def compute_fingerprint(space: FittedSpace) -> str:
    """Return a hash of everything that determines the space's vectors and scores."""
    hasher = xxhash.xxh3_64()
    for name in sorted(space.views):
        metadata, arrays = _serialize_view(space, name)
        hasher.update(json.dumps(metadata).encode())
        for array in arrays.values():
            hasher.update(np.ascontiguousarray(array).data)
    return hasher.hexdigest()


def write_space(space: FittedSpace, path: StrPath) -> None:
    """Write the public file, and the state file if the space has its state."""
    views = []
    arrays: dict[str, np.ndarray] = {}
    for view_index, name in enumerate(space.views):
        view_metadata, view_arrays = _serialize_view(space, name)
        if name in space.encoders:
            view_metadata["encoder"] = dict(space.encoders[name])
        if name in space.columns:
            view_arrays["columns"] = pack_strings(list(space.columns[name]))
        if name in space.items:
            view_arrays["items"] = space.items[name].vectors[:]
            view_arrays["ids"] = pack_strings(space.items[name].get_ids().to_list())
        if name in space.profiles:
            view_arrays |= {f"profile/{key}": array for key, array in space.profiles[name]._asdict().items()}
        view_arrays |= {f"statistics/{key}": array for key, array in space.statistics.get(name, {}).items()}
        views.append(view_metadata)
        arrays |= {f"view{view_index}/{key}": array for key, array in view_arrays.items()}
    meta = {"record": space.record, "views": views, "updatable": space.state is not None}
    if space.state is None or isinstance(space.state, MissingState):
        write_model(path, _KIND, meta, arrays)
    else:
        write_model(path, _KIND, meta, arrays, ModelState({}, space.state))


def read_space[S: FittedSpace](path: StrPath, space_class: type[S]) -> S:
    """Open the model file at `path` as a `space_class`. Its items and state are read at their first use."""
    file = ModelFile(path, _KIND)
    space = space_class({}, file.meta["record"])
    views = {}
    for view_index, metadata in enumerate(file.meta["views"]):
        name = metadata["name"]
        arrays = views[name] = _select_arrays(file, f"view{view_index}/")
        space.projections[name] = _read_projection(metadata, arrays)
        if "centroids" in arrays:
            reference = ReferenceCentroids(arrays["centroids"], arrays["shares"], **metadata["bank"])
            space.reference_centroids[name] = reference
        if "columns" in arrays:
            space.columns[name] = tuple(unpack_strings(arrays["columns"]))
        if "profile/hashes" in arrays:
            space.profiles[name] = ViewProfile(**_select_arrays(arrays, "profile/"))
        if statistics := _select_arrays(arrays, "statistics/"):
            space.statistics[name] = statistics
        if "imputer/means" in arrays:
            space.imputers[name] = Imputer(**_select_arrays(arrays, "imputer/"))
        if "covariates" in metadata:
            terms = tuple(metadata["covariates"])
            space.covariates[name] = CovariateModel(terms, **_select_arrays(arrays, "covariates/"))
        if "encoder" in metadata:
            space.encoders[name] = metadata["encoder"]

    def read_items(name: str) -> View:
        from comodal.data.ids import to_ids  # imports polars

        description = f"the space's {name!r} items"
        return View(
            views[name]["items"], to_ids(unpack_strings(views[name]["ids"]), description), description
        )

    space.items = LazyMapping([name for name in views if "items" in views[name]], read_items)
    if file.meta["updatable"] and file.version == 1:
        space.state = _select_arrays(file, _FORMAT_1_STATE_PREFIX)
    elif file.meta["updatable"]:
        try:
            space.state = file.require_state("an update or a merge")
        except ComodalError as error:
            space.state = MissingState(str(error))
    return space


def _select_arrays(arrays: LazyMapping[np.ndarray], prefix: str) -> LazyMapping[np.ndarray]:
    """Return the arrays whose keys start with `prefix`, by the rest of their key, without reading them."""
    keys = [key.removeprefix(prefix) for key in arrays if key.startswith(prefix)]
    return LazyMapping(keys, lambda key: arrays[prefix + key])


def _read_projection(metadata: JsonObject, arrays: LazyMapping[np.ndarray]) -> Projection:
    counts = CountNormalizer(**_select_arrays(arrays, "counts/")) if "counts/total" in arrays else None
    scaler = Scaler(arrays["centre"], arrays["scale"], metadata["power"], metadata["unit"], counts)
    parts = [
        ProjectionPart(length=length, **_select_arrays(arrays, f"part{part_index}/"))
        for part_index, length in enumerate(metadata["lengths"])
    ]
    return Projection(scaler, tuple(parts))
