"""Algorithm 1 of the AlignXpert paper, in mini-batches.

From a rotation, only the first `trained_dim` columns of the weights are trained freely, within the span of
the leading shared axes. The other columns keep their directions and share one gain. The loss is still exact.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from itertools import chain, cycle, islice, repeat
from typing import TYPE_CHECKING

import numpy as np

from comodal.compute.arrays import DeviceArray
from comodal.compute.devices import Device
from comodal.compute.linalg import compute_top_eigenpairs
from comodal.errors import ComodalError, import_optional
from comodal.fitting.items import ItemSet, RowVectors
from comodal.fitting.methods.alignxpert_features import FeatureSpace
from comodal.fitting.methods.cca import combine_rows
from comodal.fitting.options import MAX_DIM, AlignXpertOptions, FitOptions
from comodal.fitting.splits import Fold
from comodal.fitting.training_set import TrainingSet
from comodal.progress import track_progress
from comodal.spaces.projection import ProjectionPart

if TYPE_CHECKING:
    from comodal.fitting.methods.alignxpert_loss import Batch

# At an exact isometry, the gradient of stress has the direction of the rounding errors.
_INITIAL_CONTRACTION = 0.98
_INPUT_AXES_PER_TRAINED_COLUMN = 3
_COLUMN_SAMPLE_ROWS = 256
_CONVERGENCE_WINDOW = 50
_MIN_CACHED_BATCHES = 16
_MAX_CACHED_BATCHES = 64


@contextmanager
def limit_torch_threads() -> Iterator[None]:
    """Run torch on one thread. Its own threads spin between small products, and stall on a busy machine."""
    torch = import_optional("torch", "torch")
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


class AlignXpertTrainer:
    """Trains in `features` on the training items of `fold`, or on all items."""

    def __init__(
        self, training_set: TrainingSet, fold: Fold | None, features: FeatureSpace, options: FitOptions
    ) -> None:
        self._training_set = fold.training_set if fold else training_set
        self._item_indices = fold.training_items if fold else training_set.hash_order
        self._is_refit = fold is None
        self._features = features
        self._seed = options.seed
        self._options = options.alignxpert or AlignXpertOptions()
        self._device = Device("torch" if options.device == "cpu" else options.device)
        self._is_random_start = self._options.as_printed or self._options.start == "random"
        # Random columns are useless until they are trained.
        self._trained_dim = MAX_DIM if self._is_random_start else self._options.trained_dim
        self._get_initial_weights = lru_cache(2)(self._initialize_weights)
        self._get_batches = lru_cache(1)(lambda dim, count: list(islice(self._iterate_batches(dim), count)))

    def _to_tensor(self, array: np.ndarray) -> DeviceArray:
        return self._device.from_numpy(array.astype(np.float32, copy=False))

    @cached_property
    def _column_keys(self) -> dict[str, np.ndarray]:
        """By view, a number for each feature that depends on its content and not on its position."""
        keys = {}
        for view, feature_map in self._features.maps.items():
            sample = self._training_set.sample_vectors(view, _COLUMN_SAMPLE_ROWS)
            features = feature_map.compute_features(sample, self._training_set.device)
            keys[view] = combine_rows(features.astype(np.float64), 1)[:, 0]
        return keys

    def _draw_weights(self, dim: int) -> dict[str, np.ndarray]:
        """Return weights (features, dim) uniform within 1 / sqrt(features), as torch initialises a layer.

        Their rows follow a permutation of the features, and a change of their signs.
        """
        rng, weights = np.random.default_rng(self._seed), {}
        for view, keys in self._column_keys.items():
            rows = rng.uniform(-1, 1, (len(keys), dim))[np.argsort(np.argsort(np.abs(keys)))]
            weights[view] = rows * np.copysign(len(keys) ** -0.5, keys)[:, None]
        return weights

    def _initialize_weights(self, dim: int) -> dict[str, np.ndarray]:
        """Return each view's initial weights (features, dim): random, or the Procrustes rotation."""
        weights = self._draw_weights(dim)
        if not self._is_random_start:
            for view, shared_axes in self._features.shared_axes.items():
                axes = shared_axes[:, :dim]
                weights[view] *= 0.03  # columns beyond the shared axes stay small and random
                weights[view][:, : axes.shape[1]] = axes / (np.linalg.norm(axes, axis=0).max(initial=0) or 1)
                weights[view] = _INITIAL_CONTRACTION * compute_nearest_rotation(weights[view])
        return {view: matrix.astype(np.float32) for view, matrix in weights.items()}

    @cached_property
    def _input_bases(self) -> dict[str, np.ndarray]:
        """An orthonormal basis of the leading shared axes, for each view that it more than halves.

        The basis is random within that span. Adam moves each weight by at most the learning rate, so weights
        that start as a diagonal matrix would barely change scale.
        """
        axis_count, bases = _INPUT_AXES_PER_TRAINED_COLUMN * self._trained_dim, {}
        for view, keys in self._column_keys.items():
            if len(keys) > 2 * axis_count:
                axes = self._get_initial_weights(axis_count)[view] / _INITIAL_CONTRACTION
                rotation = compute_nearest_rotation(axes.T @ self._draw_weights(axis_count)[view])
                bases[view] = axes @ rotation.astype(np.float32)
        return bases

    def _iterate_batches(self, dim: int) -> Iterator[Batch]:
        """Yield random mini-batches without end."""
        from comodal.fitting.methods.alignxpert_loss import build_batch

        rng = np.random.default_rng(self._seed)
        bases = {view: self._to_tensor(basis) for view, basis in self._input_bases.items()}
        fixed_weights = {
            view: self._to_tensor(weights[:, self._trained_dim :])
            for view, weights in self._get_initial_weights(dim).items()
        }
        epochs = (
            self._training_set.iterate_batches(item_indices, self._options.batch_size, rng)
            for item_indices in repeat(self._item_indices)
        )
        for items in chain.from_iterable(epochs):
            features, presence = self._draw_features(items, rng)
            inputs = features | {view: features[view] @ basis for view, basis in bases.items()}
            fixed = {view: features[view] @ weights for view, weights in fixed_weights.items()}
            yield build_batch(features, inputs, fixed, presence, self._to_tensor(items.weights))

    def _draw_features(
        self, items: ItemSet[RowVectors], rng: np.random.Generator
    ) -> tuple[dict[str, DeviceArray], dict[str, DeviceArray]]:
        """Return by view the features of one row an item, and a presence mask.

        Where an item has several rows in a view, one is drawn with its weight as the probability.
        """
        features, presence = {}, {}
        for (view, rows), row_counts in zip(items.rows.items(), items.count_rows(), strict=True):
            feature_map, is_present = self._features.maps[view], row_counts > 0
            sort_keys = rng.exponential(size=len(rows.weights)) / rows.weights
            order = np.lexsort((sort_keys, rows.item_indices))
            drawn_rows = rows.values[order[(np.cumsum(row_counts) - row_counts)[is_present]]]
            block = np.zeros((len(items), len(feature_map.scales)), np.float32)
            block[is_present] = feature_map.compute_features(drawn_rows, self._training_set.device)
            features[view] = self._to_tensor(block)
            presence[view] = self._device.from_numpy(is_present)
        return features, presence

    def _schedule_batches(self, dim: int) -> Iterable[Batch]:
        """Return one training's batches. Those that cover the rows once are cached, and then repeated.

        On a larger set a search repeats `_MAX_CACHED_BATCHES`, and the refit reads a new batch at each step.
        """
        options = self._options
        step_count = min(
            options.steps, options.epochs * max(len(self._item_indices) // options.batch_size, 1)
        )
        row_count = max(len(rows.item_indices) for rows in self._training_set.items.rows.values())
        batch_count = min(max(row_count // options.batch_size, _MIN_CACHED_BATCHES), step_count)
        if self._is_refit and batch_count > _MAX_CACHED_BATCHES:
            return islice(self._iterate_batches(dim), step_count)
        return islice(cycle(self._get_batches(dim, min(batch_count, _MAX_CACHED_BATCHES))), step_count)

    def train_parts(self, dim: int, stress_weight: float, regularization: float) -> dict[str, ProjectionPart]:
        """Minimise the loss with Adam, and return each view's map into `dim` dimensions."""
        torch = import_optional("torch", "torch")
        from comodal.fitting.methods.adam import Adam
        from comodal.fitting.methods.alignxpert_loss import compute_loss

        bases, weights, gains, fixed_weights = self._input_bases, {}, {}, {}
        optimizers = []
        # A step can change the scale of a dense matrix by this much, so a gain gets the same rate.
        gain_rate = self._options.learning_rate * self._trained_dim**0.5
        for view, initial in self._get_initial_weights(dim).items():
            trained, fixed_weights[view] = np.hsplit(initial, [self._trained_dim])
            trained = bases[view].T @ trained if view in bases else trained.copy()
            weights[view] = self._to_tensor(trained).requires_grad_()
            gains[view] = self._to_tensor(np.ones(1)).requires_grad_()
            gain_decay = 2 * regularization * float(np.square(fixed_weights[view]).sum())
            optimizers += [
                Adam(weights[view], self._options.learning_rate, 2 * regularization),
                Adam(gains[view], gain_rate, gain_decay),
            ]
        losses: list[float] = []
        batches = self._schedule_batches(dim)
        if self._is_refit:  # a search trains concurrently, and shows its trials instead
            batches = track_progress("AlignXpert", batches, total=self._options.steps, unit="steps")
        torch.set_flush_denormal(True)  # decayed weights become denormal, which is many times slower
        try:
            for batch in batches:
                loss = compute_loss(batch, weights, gains, self._options.similarity, stress_weight)
                loss.backward()
                for optimizer in optimizers:
                    optimizer.apply_gradient()
                losses.append(loss.item())
                if _has_converged(losses):
                    break
        finally:
            torch.set_flush_denormal(False)
        if not np.isfinite(losses).all():
            raise ComodalError(
                f"AlignXpert's training diverged; lower learning_rate from {self._options.learning_rate}"
            )
        parts = {}
        for view, feature_map in self._features.maps.items():
            trained = self._device.to_numpy(weights[view].detach())
            trained = bases[view] @ trained if view in bases else trained
            parts[view] = feature_map.build_part(
                np.hstack([trained, gains[view].item() * fixed_weights[view]])
            )
        return parts


def _has_converged(losses: Sequence[float]) -> bool:
    """Return whether the last two complete windows of steps have the same mean loss."""
    if len(losses) < 2 * _CONVERGENCE_WINDOW or len(losses) % _CONVERGENCE_WINDOW:
        return False
    previous_mean, current_mean = np.reshape(losses[-2 * _CONVERGENCE_WINDOW :], (2, -1)).mean(axis=1)
    return bool(abs(previous_mean - current_mean) < 1e-4)


def compute_nearest_rotation(matrix: np.ndarray) -> np.ndarray:
    """Return the nearest matrix with orthonormal columns, or rows if it is wide: the Procrustes solution."""
    if matrix.shape[0] < matrix.shape[1]:
        return compute_nearest_rotation(matrix.T).T
    eigenvalues, eigenvectors = compute_top_eigenpairs(matrix.T @ matrix, threshold=1e-12)
    return matrix @ ((eigenvectors / np.sqrt(eigenvalues)) @ eigenvectors.T)
