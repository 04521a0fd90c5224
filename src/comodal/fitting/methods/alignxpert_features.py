"""The feature spaces in which AlignXpert projects: a view's own columns, or its Nystrom features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from comodal.compute.devices import Device
from comodal.fitting.methods.cca import CcaSolver, Whitening
from comodal.fitting.methods.kernel import KernelSearch
from comodal.fitting.methods.nystrom import compose_parts
from comodal.fitting.moments import Moments
from comodal.fitting.options import FitOptions
from comodal.fitting.scaling import compute_column_scales
from comodal.fitting.splits import Fold
from comodal.fitting.training_set import FeatureMaps, TrainingSet, apply_part
from comodal.spaces.projection import ProjectionPart

# CCA with this shrinkage whitens nothing, so its axes are the Procrustes rotation.
_ROTATION_SHRINKAGE = 1e6
# Whitening the kernel's features with this fraction of their total variance as the ridge damps only the few
# dominant axes. Values from 0.01 to 0.1 score alike.
_KERNEL_RIDGE = 0.03
_MIN_KERNEL_FEATURES = 256
# With fewer items, landmarks from held-out rows inflate the held-out score, and a fold's own are cheap.
_MIN_SHARED_LANDMARK_ITEMS = 1000


@dataclass(frozen=True, eq=False)
class FeatureMap:
    """One view's map to features with a mean of 0 and a total variance of 1: (kernel(x) - mean) * scales."""

    mean: np.ndarray
    scales: np.ndarray
    kernel: ProjectionPart | None = None

    def compute_features(self, vectors: np.ndarray, device: Device) -> np.ndarray:
        features = apply_part(self.kernel, vectors, device) if self.kernel else vectors
        return (features - self.mean) * self.scales

    def build_part(self, weights: np.ndarray) -> ProjectionPart:
        """Return this map followed by `weights` (features, dim)."""
        scaled_weights = self.scales[:, None] * weights
        part = ProjectionPart(scaled_weights, -self.mean @ scaled_weights)
        return compose_parts(self.kernel, part) if self.kernel else part


class FeatureSpace(NamedTuple):
    """By view, the feature map and the shared axes (features, axes) in descending order of covariance."""

    maps: dict[str, FeatureMap]
    shared_axes: dict[str, np.ndarray]


def fit_linear_features(training_set: TrainingSet, fold: Fold | None) -> FeatureSpace:
    """Centre and scale each view's columns, on the training items of `fold` or on all items."""
    moments = fold.moments if fold else training_set.moments
    whitenings = {
        view: Whitening(_ROTATION_SHRINKAGE, training_set.is_standardized(view))
        for view in training_set.view_names
    }
    solution = CcaSolver(moments, training_set.compute_column_scales, training_set.device).solve(whitenings)
    maps, shared_axes = {}, {}
    for view, (axes, _) in solution.compute_affine_maps(len(solution.correlations)).items():
        variances = moments.compute_variances(view)
        scales = training_set.compute_column_scales(view, variances, whitenings[view].standardize)
        maps[view] = FeatureMap(moments.compute_mean(view).astype(np.float32), scales.astype(np.float32))
        shared_axes[view] = axes / np.where(scales, scales, 1)[:, None]
    return FeatureSpace(maps, shared_axes)


class KernelFeatures:
    """The Nystrom features of the kernel that the kernel method's probes select."""

    def __init__(self, training_set: TrainingSet, folds: Sequence[Fold], options: FitOptions) -> None:
        self._training_set = training_set
        search = KernelSearch(training_set, folds, options)
        self.kernel = search.best_probe.kernel
        # A wide kernel's leading axes are linear, so there must be more features than columns.
        feature_count = max(2 * max(training_set.widths.values()), options.dim or 0, _MIN_KERNEL_FEATURES)
        self._fit_maps = partial(search.fit_feature_maps, feature_count)
        # With mismatches discounted, each fold has a training set of its own weights.
        self._get_moments = cache(lambda weighted_set: weighted_set.compute_moments(None, self._fit_maps()))

    def _compute_moments(self, fold: Fold | None, nystrom_maps: FeatureMaps) -> Moments:
        if fold and nystrom_maps is not self._fit_maps():
            return fold.training_set.compute_moments(fold.training_items, nystrom_maps)
        moments = self._get_moments(fold.training_set if fold else self._training_set)
        if fold and len(fold.excluded_items):
            moments -= fold.training_set.compute_moments(fold.excluded_items, nystrom_maps)
        return moments

    def fit_features(self, fold: Fold | None) -> FeatureSpace:
        """Centre, whiten and scale the features, on the training items of `fold` or on all items."""
        is_small = self._training_set.item_count < _MIN_SHARED_LANDMARK_ITEMS
        nystrom_maps = self._fit_maps(fold if is_small else None)
        moments = self._compute_moments(fold, nystrom_maps)
        device = self._training_set.device
        whitenings = {view: Whitening(_KERNEL_RIDGE * width) for view, width in moments.widths.items()}
        solution = CcaSolver(moments, _compute_uniform_scales, device).solve(whitenings)
        maps, shared_axes = {}, {}
        for view, nystrom_map in nystrom_maps.items():
            whitener = device.to_numpy(solution.whiteners[view]).astype(np.float32)
            scatter = moments.compute_scatter(view, view, np.float32)
            variance = np.vdot(whitener, scatter @ whitener) / (moments.get_weight(view, view) or 1)
            maps[view] = FeatureMap(
                moments.compute_mean(view).astype(np.float32) @ whitener,
                np.full(whitener.shape[1], variance**-0.5 if variance > 0 else 0, np.float32),
                replace(nystrom_map, weights=nystrom_map.weights @ whitener),
            )
            shared_axes[view] = device.to_numpy(solution.directions[view])
        return FeatureSpace(maps, shared_axes)


def _compute_uniform_scales(_view: str, variances: np.ndarray, _standardize: bool) -> np.ndarray:
    return compute_column_scales(None, variances, standardize=False)
