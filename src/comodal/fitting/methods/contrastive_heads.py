"""Training heads of one hidden layer with the InfoNCE loss (van den Oord et al. 2018), on torch."""

import math
from collections.abc import Iterator, Mapping
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from comodal.compute.devices import CPU, Device
from comodal.fitting.items import ItemRows, ItemSet, RowIndices, RowVectors
from comodal.fitting.methods.adam import Adam, compute_rate_factor
from comodal.fitting.methods.cca import CcaSolver, Whitening
from comodal.fitting.options import FitOptions
from comodal.fitting.splits import Fold
from comodal.fitting.training_set import TrainingSet
from comodal.progress import track_progress
from comodal.spaces.projection import ProjectionPart

_MAX_INPUT_AXES = 384
_SHRINKAGE = 3.0
_CALIBRATION_ROWS = 512
_BATCH_SIZE = 512
_MIN_BATCHES_PER_EPOCH = 4
_EPOCHS = 60
_MAX_STEPS = 4000
_LEARNING_RATE = 4e-3
_WEIGHT_DECAY = 0.1
_WARMUP_FRACTION = 0.1
_TEMPERATURE = 0.04
_MAX_BUFFER_VALUES = 1 << 25
_READ_BLOCK_ROWS = 2048


class Regularization(NamedTuple):
    """How strongly training is regularised.

    Attributes:
        power: each input axis is weighted by its correlation to this power.
        input_noise: the deviation of the Gaussian noise on inputs, whose mean variance is 1.
        dropout: the fraction of the hidden units that each row drops.
    """

    power: float
    input_noise: float
    dropout: float


class _Head(NamedTuple):
    """One view's parameters, for inputs that its input map has reduced."""

    hidden_weights: torch.Tensor
    hidden_bias: torch.Tensor
    weights: torch.Tensor
    bias: torch.Tensor

    def embed_noisily(
        self, inputs: torch.Tensor, regularization: Regularization, generator: torch.Generator
    ) -> torch.Tensor:
        """Return unit vectors (n, dim) for `inputs` (n, axes), with input noise and dropout."""
        _, input_noise, dropout = regularization
        noisy_inputs = inputs + torch.empty_like(inputs).normal_(0, input_noise, generator=generator)
        hidden = torch.addmm(self.hidden_bias, noisy_inputs, self.hidden_weights).relu_()
        is_kept = torch.empty_like(hidden).uniform_(generator=generator).ge_(dropout)
        outputs = torch.addmm(self.bias, hidden * is_kept, self.weights, alpha=1 / (1 - dropout))
        return functional.normalize(outputs)

    def build_part(self, input_map: ProjectionPart) -> ProjectionPart:
        """Return the composition of `input_map` and this head."""
        hidden_weights, hidden_bias, weights, bias = (tensor.detach().cpu().numpy() for tensor in self)
        return ProjectionPart(
            weights,
            bias,
            basis=input_map.weights @ hidden_weights,
            hidden_bias=input_map.bias @ hidden_weights + hidden_bias,
        )


def _fit_input_maps(training_set: TrainingSet, fold: Fold | None, power: float) -> dict[str, ProjectionPart]:
    """Return each view's map onto the top axes of a strongly regularised CCA, with a mean variance of 1.

    The axes and their signs depend only on content, so the order of the columns does not affect training.
    """
    solver = CcaSolver(
        fold.moments if fold else training_set.moments, training_set.compute_column_scales, CPU
    )
    views = training_set.view_names
    solution = solver.solve(
        {view: Whitening(_SHRINKAGE, training_set.is_standardized(view)) for view in views}
    )
    if not len(solution.correlations):  # a view is constant
        shapes = {view: (width, 1) for view, width in training_set.widths.items()}
        return {
            view: ProjectionPart(np.zeros(shape, np.float32), np.zeros(1, np.float32), length=None)
            for view, shape in shapes.items()
        }
    maps = solution.compute_affine_maps(_MAX_INPUT_AXES)
    excluded_items = fold.excluded_items if fold else None
    samples = {
        view: training_set.sample_vectors(view, _CALIBRATION_ROWS, excluded_items) @ weights + bias
        for view, (weights, bias) in maps.items()
    }
    third_moments = sum((sample**3).sum(axis=0) for sample in samples.values())
    axis_scales = np.where(third_moments < 0, -1, 1) * solution.correlations[:_MAX_INPUT_AXES] ** power
    input_maps = {}
    for view, (weights, bias) in maps.items():
        scales = axis_scales / (np.std(samples[view] * axis_scales) or 1)
        input_maps[view] = ProjectionPart(
            (weights * scales).astype(np.float32), (bias * scales).astype(np.float32), length=None
        )
    return input_maps


def _stream_batches(
    training_set: TrainingSet,
    item_indices: np.ndarray,
    input_maps: Mapping[str, ProjectionPart],
    batch_size: int,
    rng: np.random.Generator,
) -> Iterator[ItemSet[RowVectors]]:
    """Yield random batches without end, with one reduced row for each view that an item has.

    The items are loaded into a buffer of bounded size: only once if all fit, and otherwise in every epoch.
    """

    def read_inputs(view: str, row_indices: RowIndices) -> RowVectors:
        input_map = input_maps[view]
        inputs = np.empty((len(row_indices), len(input_map.bias)), np.float32)
        order = np.argsort(row_indices)  # files are read fastest in order
        for block in np.array_split(order, len(order) // _READ_BLOCK_ROWS + 1):
            inputs[block] = input_map(training_set.reader.read_vectors(view, RowIndices(row_indices[block])))
        return RowVectors(inputs)

    all_rows = training_set.items.rows
    value_count = sum(len(all_rows[view].values) * len(part.bias) for view, part in input_maps.items())
    buffer_count = min(math.ceil(value_count / _MAX_BUFFER_VALUES), len(item_indices) // batch_size)
    buffer = None
    while True:
        for buffered_indices in np.array_split(rng.permutation(item_indices), buffer_count):
            if buffer is None or buffer_count > 1:
                buffer = training_set.items[buffered_indices].map_values(read_inputs)
            indexed = buffer.map_values(lambda _, vectors: RowIndices(np.arange(len(vectors))))
            for batch_indices in np.array_split(rng.permutation(len(buffer)), len(buffer) // batch_size):
                batch = indexed[batch_indices]
                rows = {}
                for view, view_rows in batch.rows.items():
                    drawn = _draw_rows(view_rows, rng)
                    rows[view] = ItemRows(RowVectors(buffer.rows[view].values[drawn.values]), *drawn[1:])
                yield ItemSet(rows, batch.weights, batch.group_keys, batch.initial_keys)


def _draw_rows(rows: ItemRows[RowIndices], rng: np.random.Generator) -> ItemRows[RowIndices]:
    """Return one row of each item, drawn with its weight as the probability."""
    order = np.lexsort((-rows.weights / rng.exponential(size=len(rows.weights)), rows.item_indices))
    _, first_rows = np.unique(rows.item_indices, return_index=True)
    return rows.select(order[first_rows])


def compute_info_nce(left: torch.Tensor, right: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Return the weighted sum over the pairs of unit rows (n, dim) of both directions' cross-entropies."""
    logits = (left / _TEMPERATURE) @ right.T
    return weights @ (logits.logsumexp(0) + logits.logsumexp(1) - 2 * logits.diagonal())


def _compute_loss(
    outputs: Mapping[str, torch.Tensor], batch: ItemSet[RowVectors], device: Device
) -> torch.Tensor:
    """Return the InfoNCE loss of every two views over the items that have both, divided by the batch size."""
    losses = []
    for a, b in combinations(outputs, 2):
        shared_items, rows_a, rows_b = np.intersect1d(
            batch.rows[a].item_indices, batch.rows[b].item_indices, return_indices=True
        )
        weights = device.from_numpy(batch.weights[shared_items].astype(np.float32))
        left, right = outputs[a][device.from_numpy(rows_a)], outputs[b][device.from_numpy(rows_b)]
        losses.append(compute_info_nce(left, right, weights))
    return torch.stack(losses).sum() / len(batch)


def _initialize_layer(
    input_width: int, width: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return weights and a bias that are uniform within 1 / sqrt(input_width), as torch's are."""
    values = rng.uniform(-1, 1, (input_width + 1, width)) / math.sqrt(input_width)
    return values[1:], values[0]


def train_heads(
    training_set: TrainingSet,
    fold: Fold | None,
    options: FitOptions,
    hidden_width: int,
    dim: int,
    regularization: Regularization,
) -> dict[str, ProjectionPart]:
    """Return each view's head onto `dim` columns, trained on the training items of `fold`, or on all."""
    training_set = fold.training_set if fold else training_set  # its weights ignore the held-out items
    device = Device("torch" if options.device == "cpu" else options.device)
    rng = np.random.default_rng(options.seed)
    generator = torch.Generator(device.torch_name).manual_seed(int(options.seed))
    input_maps = _fit_input_maps(training_set, fold, regularization.power)

    input_width = len(next(iter(input_maps.values())).bias)
    # The inputs are already aligned, so equal initial parameters give aligned outputs.
    initial = [*_initialize_layer(input_width, hidden_width, rng), *_initialize_layer(hidden_width, dim, rng)]
    heads = {
        view: _Head(*(device.from_numpy(array.astype(np.float32)).requires_grad_() for array in initial))
        for view in input_maps
    }
    item_indices = fold.training_items if fold else training_set.hash_order
    batch_size = min(_BATCH_SIZE, math.ceil(len(item_indices) / _MIN_BATCHES_PER_EPOCH))
    step_count = min(_EPOCHS * (len(item_indices) // batch_size), _MAX_STEPS)
    parameters = [tensor for head in heads.values() for tensor in head]
    optimizers = [Adam(tensor, _LEARNING_RATE, _WEIGHT_DECAY, is_decoupled=True) for tensor in parameters]
    batches = islice(_stream_batches(training_set, item_indices, input_maps, batch_size, rng), step_count)
    for step, batch in enumerate(track_progress("Training heads", batches, total=step_count, unit="steps")):
        outputs = {
            view: heads[view].embed_noisily(device.from_numpy(rows.values), regularization, generator)
            for view, rows in batch.rows.items()
        }
        _compute_loss(outputs, batch, device).backward()
        rate_factor = compute_rate_factor(step, step_count, _WARMUP_FRACTION)
        for optimizer in optimizers:
            optimizer.apply_gradient(rate_factor)
    return {view: head.build_part(input_maps[view]) for view, head in heads.items()}
