"""The fitted state of a space. The modules of this package take it, and `Space` adds the public methods."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np

from comodal.compute.arrays import DeviceArray
from comodal.compute.devices import CPU, Device
from comodal.data.imputation import Imputer
from comodal.data.view import View
from comodal.errors import ComodalError
from comodal.spaces.covariates import CovariateModel
from comodal.spaces.hubness import ReferenceCentroids
from comodal.spaces.projection import Projection
from comodal.spaces.training_profile import ViewProfile
from comodal.storage import JsonObject

_MAX_LISTED_SOURCES = 8


@dataclass(frozen=True, eq=False)
class MissingState(Mapping[str, np.ndarray]):
    """The state of an updatable space that was loaded without its state file. Every access raises."""

    message: str

    def _raise_error(self, *_: object) -> NoReturn:
        raise ComodalError(self.message)

    __getitem__ = __iter__ = __len__ = _raise_error


@dataclass(eq=False, repr=False)
class FittedSpace:
    """Everything that a space's model file holds. Each mapping but `record` and `state` is by view name.

    Attributes:
        projections: each view's map into the space.
        record: how the space was made: the method, settings, selected values, held-out scores and sources.
        reference_centroids: for hub correction. Queries from a view without them get plain cosines.
        columns: the column names of the views that had them.
        encoders: the encoder of each view, where known.
        items: vectors with ids that the space carries, such as a graph's labels and words.
        state: an updatable space's moments and sample, which go to its state file. If that file was absent
            when the space was loaded, reading from this mapping raises ComodalError.
        profiles: what recognises each view's training rows and distribution. Format 1 has none.
        statistics: each view's arrays for `explain` and `predict`. Only a fit from pairs records them.
        imputers: what fills the missing cells of the views that were fitted with `impute`.
        covariates: the regressions that are subtracted from the views that were fitted with covariates.
    """

    projections: dict[str, Projection]
    record: JsonObject
    reference_centroids: dict[str, ReferenceCentroids] = field(default_factory=dict)
    columns: dict[str, tuple[str, ...]] = field(default_factory=dict)
    encoders: dict[str, JsonObject] = field(default_factory=dict)
    items: Mapping[str, View] = field(default_factory=dict)
    state: Mapping[str, np.ndarray] | None = None
    profiles: dict[str, ViewProfile] = field(default_factory=dict)
    statistics: dict[str, Mapping[str, np.ndarray]] = field(default_factory=dict)
    imputers: dict[str, Imputer] = field(default_factory=dict)
    covariates: dict[str, CovariateModel] = field(default_factory=dict)

    @property
    def views(self) -> list[str]:
        """The names of the views."""
        return list(self.projections)

    @property
    def dim(self) -> int:
        """The dimension of the space."""
        return next(iter(self.projections.values())).dim

    def __repr__(self) -> str:
        views = ", ".join(f"{name}: {projection.width:,}" for name, projection in self.projections.items())
        return f"Space({self.record['method']}, {self.dim:,} dimensions, from {views})"

    def info(self) -> JsonObject:
        """Return what the space is and how it was made, as the flat dict that `comodal info` prints."""
        record = self.record
        metadata: JsonObject = {"kind": "space", "method": record["method"], "dimension": self.dim}
        metadata |= {f"view {name}": self._describe_view(name) for name in self.views}
        metadata["hub correction"] = bool(self.reference_centroids)
        metadata["updatable"] = self.state is not None
        if "items" in record:
            metadata["items"] = record["items"]
        if unmatched := {name: count for name, count in record.get("unmatched", {}).items() if count}:
            metadata["unmatched ids"] = unmatched
        if settings := {
            name: value for name, value in record.get("settings", {}).items() if value is not None
        }:
            metadata["settings"] = settings
        metadata |= {f"chosen {name}": value for name, value in record.get("chosen", {}).items()}
        if forecast := record.get("forecast"):
            metadata["advice"] = forecast["advice"]
        elif validation := record.get("held_out"):
            metadata["held-out items"] = validation["items"]
            metadata["held-out mean recall"] = validation["mean_recall"]
            metadata["chance"] = validation["chance"]
            metadata["aligned"] = validation["aligned"]
        if "alignments" in record:  # a fit without pairs
            metadata["aligned"] = record["aligned"]
            for alignment in record["alignments"]:
                metadata[f"checks of {alignment['from']}"] = {
                    name: alignment[name] for name in ("agreement", "overlap", "status")
                }
        if source_names := [source["name"] for source in record.get("sources", ())]:
            metadata["sources"] = source_names[:_MAX_LISTED_SOURCES]
            if len(source_names) > _MAX_LISTED_SOURCES:
                metadata["sources"].append(f"and {len(source_names) - _MAX_LISTED_SOURCES:,} more")
        return metadata

    def _describe_view(self, name: str) -> str:
        description = f"{self.projections[name].width:,} columns"
        if name in self.encoders:
            description += f", from {self.encoders[name].get('model')}"
        if name in self.items:
            description += f", carries {len(self.items[name]):,} items"
        return description


def find_reference_centroids(
    space: FittedSpace, query_view: str | None, gallery_view: str
) -> ReferenceCentroids | None:
    """Return the centroids that correct a search from `query_view`, or None for a search by cosine.

    There is no correction within one view, so that an item finds itself, nor if `query_view` is None.
    """
    if query_view is None or query_view == gallery_view:
        return None
    return space.reference_centroids.get(query_view)


def compute_hub_penalties(
    space: FittedSpace, query_view: str | None, gallery_view: str, vectors: DeviceArray, device: Device = CPU
) -> DeviceArray:
    """Return the penalty of each unit vector (n, dim) of `gallery_view`, or zeros without a correction."""
    centroids = find_reference_centroids(space, query_view, gallery_view)
    if centroids is None:
        return device.xp.zeros_like(vectors[:, 0])
    return centroids.compute_penalties(vectors, device)
