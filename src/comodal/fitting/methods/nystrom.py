"""Nystrom features of an RBF kernel: vectors whose inner products approximate the kernel."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from comodal.compute.devices import CPU
from comodal.compute.linalg import approximate_top_eigenpairs, compute_gram, compute_inverse_root, multiply
from comodal.compute.threads import map_in_threads
from comodal.fitting.methods.cca import combine_rows
from comodal.fitting.methods.centroids import compute_centroids
from comodal.fitting.splits import Fold
from comodal.fitting.training_set import FeatureMaps, TrainingSet
from comodal.spaces.projection import ProjectionPart, compute_rbf_features

MAX_INPUT_AXES = 384
ROWS_PER_LANDMARK = 4
# Added to the diagonal of the landmarks' kernel matrix.
_RIDGE = 1e-5


class RbfKernel(NamedTuple):
    """The kernel exp(-gamma d^2), with each view at a total variance of 1.

    The columns of `standardized_views` are standardised before distances are measured.
    """

    gamma: float
    standardized_views: frozenset[str]


class NystromMapper:
    """Fits the feature maps of one training set, and caches their landmarks.

    At `exact_count` landmarks, a view with no more rows than that uses the rows themselves.
    """

    def __init__(self, training_set: TrainingSet, exact_count: int | None = None) -> None:
        self._training_set = training_set
        self._exact_count = exact_count
        self._get_input_basis = cache(self._compute_input_basis)
        self._get_landmarks = cache(self._select_landmarks)

    def fit_maps(
        self, kernel: RbfKernel, landmark_count: int, feature_count: int | None, fold: Fold | None
    ) -> FeatureMaps:
        """Return each view's map from the training set's vectors to one feature a landmark.

        A lower `feature_count` keeps about the span of the kernel's leading principal axes, which
        approximates it much better than that many landmarks do. The maps are fitted to the training items
        of `fold`, or to all items.
        """

        def fit_map(view: str) -> ProjectionPart:
            basis, landmarks = self._get_landmarks(
                view, view in kernel.standardized_views, kernel.gamma, landmark_count, fold
            )
            whitener = _compute_whitener(landmarks.astype(np.float64), feature_count or landmark_count)
            return ProjectionPart(whitener.astype(np.float32), length=None, basis=basis, landmarks=landmarks)

        views = self._training_set.view_names
        return dict(zip(views, map_in_threads(fit_map, views), strict=True))

    def _compute_input_basis(self, view: str, standardize: bool, fold: Fold | None) -> np.ndarray:
        """Return the map (width, k) to the coordinates of distances: for a wide view, its principal axes."""
        training_set = self._training_set
        moments = fold.moments if fold else training_set.moments
        scales = training_set.compute_column_scales(view, moments.compute_variances(view), standardize)
        scales = scales.astype(np.float32)
        if (len(scales) <= MAX_INPUT_AXES and view not in training_set.bases) or not scales.any():
            return np.diag(scales)
        scatter = moments.compute_scatter(view, view, np.float32)
        scatter *= scales
        scatter *= scales[:, None]

        def draw_start(count: int) -> np.ndarray:
            rows = training_set.sample_vectors(view, 2 * count, fold.excluded_items if fold else None)
            return combine_rows(rows * scales, count)

        _, axes = approximate_top_eigenpairs(scatter, MAX_INPUT_AXES, 1e-7, CPU, draw_start=draw_start)
        return scales[:, None] * axes

    def _select_landmarks(
        self, view: str, standardize: bool, gamma: float, count: int, fold: Fold | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the basis (width, k) in which gamma is 1, and up to `count` landmarks (count, k) in it."""
        basis = self._get_input_basis(view, standardize, fold) * np.float32(np.sqrt(gamma))
        excluded_items = fold.excluded_items if fold else None
        rows = self._training_set.sample_vectors(view, ROWS_PER_LANDMARK * count, excluded_items)
        points = multiply(rows, basis)
        is_exact = count == self._exact_count and count >= len(points)
        return basis, points if is_exact else _compute_landmarks(points, count)


def _compute_landmarks(points: np.ndarray, count: int) -> np.ndarray:
    """Return min(count, len(points)) landmarks that are not rows: centroids, then midpoints of centroids."""
    centroids, _ = compute_centroids(points, count, min_cluster_size=2)
    midpoint_count = min(count, len(points)) - len(centroids)
    left = np.arange(midpoint_count) % len(centroids)
    right = np.random.default_rng(0).integers(len(centroids), size=midpoint_count)
    return np.concatenate([centroids, (centroids[left] + centroids[right]) / 2])


def _compute_whitener(landmarks: np.ndarray, feature_count: int) -> np.ndarray:
    """Return W (landmarks, k <= `feature_count`) with W' K W = I, for the landmarks' kernel matrix K."""
    kernel_matrix = compute_rbf_features(landmarks, landmarks)
    if feature_count >= len(landmarks):
        return compute_inverse_root(kernel_matrix, _RIDGE)
    # One step of subspace iteration. Whitening its product first keeps the Gram matrix well conditioned.
    start = np.random.default_rng(0).standard_normal((len(landmarks), feature_count))
    product = multiply(kernel_matrix, start) + _RIDGE * start
    basis = multiply(product, compute_inverse_root(multiply(start.T, product), 0))
    basis = multiply(basis, compute_inverse_root(compute_gram(basis), 0))
    restricted = multiply(basis.T, multiply(kernel_matrix, basis))
    return multiply(basis, compute_inverse_root(restricted, _RIDGE))


def compose_parts(feature_map: ProjectionPart, linear_part: ProjectionPart) -> ProjectionPart:
    """Return one part that applies `feature_map`, then `linear_part`."""
    weights = multiply(feature_map.weights, linear_part.weights)
    return replace(feature_map, weights=weights, bias=linear_part.bias, length=1.0)
