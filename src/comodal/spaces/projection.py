"""One view's map into a space: scale each row, apply one or more parts, and concatenate their outputs."""

from dataclasses import dataclass, fields
from functools import cached_property
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from comodal.compute.arrays import DeviceArray, Matrix, is_sparse
from comodal.compute.devices import CPU, Device
from comodal.compute.linalg import normalize_rows

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# Weight matrices up to this size get a second, column-major copy.
_MAX_COPIED_WEIGHTS = 1 << 22
MIN_ROW_TOTAL = 1e-12


def compute_rbf_features(points: DeviceArray, landmarks: DeviceArray, xp: ModuleType = np) -> DeviceArray:
    """Return exp(-|point - landmark|^2), shape (points, landmarks). Gamma is part of the points' scale."""
    exponents = (2 * points) @ landmarks.T
    exponents -= xp.vecdot(points, points)[:, None]
    exponents -= xp.vecdot(landmarks, landmarks)
    return xp.exp(exponents, out=exponents)


class CountNormalizer(NamedTuple):
    """x -> log(1 + total x / sum(x)) * weights, which is log-normalisation and then TF-IDF weighting.

    `total` is 0-D, and `weights` has the shape (width,). The field names are stored keys.
    """

    total: np.ndarray
    weights: np.ndarray

    def __call__(self, rows: Matrix) -> Matrix:
        """Normalise counts (n, width), as float32. A negative value counts as 0."""
        rows = rows.astype(np.float32)
        if is_sparse(rows):
            rows.sum_duplicates()
        values = rows.data if is_sparse(rows) else rows
        values.clip(min=0, out=values)
        factors = np.float32(self.total) / np.maximum(np.asarray(rows.sum(axis=1)).ravel(), MIN_ROW_TOTAL)
        values *= np.repeat(factors, np.diff(rows.indptr)) if is_sparse(rows) else factors[:, None]
        np.log1p(values, out=values)
        values *= self.weights[rows.indices] if is_sparse(rows) else self.weights
        return rows


@dataclass(frozen=True, eq=False)
class Scaler:
    """x -> (normalize(sign(x) |x|^power) - centre) * scale, which gives float32 values of magnitude about 1.

    Attributes:
        centre, scale: shape (width,), in float64 so that any offset or unit is represented exactly.
        power: the exponent of the signed power transform.
        normalize: divide each row by its L2 norm before centring.
        counts: for raw counts, what is applied first.
    """

    centre: np.ndarray
    scale: np.ndarray
    power: float = 1.0
    normalize: bool = False
    counts: CountNormalizer | None = None

    @classmethod
    def identity(cls, width: int) -> Scaler:
        return cls(np.zeros(width), np.ones(width))

    @cached_property
    def narrowed_parameters(self) -> tuple[np.ndarray, np.ndarray]:
        """`centre` and `scale` in float32 if that loses no precision, and otherwise in float64."""
        is_in_range = (np.abs(np.log10(self.scale)) < 15).all() and np.abs(self.centre).max() <= 1e15
        if is_in_range:
            centre = self.centre.astype(np.float32)
            if (np.abs(centre - self.centre) * self.scale < 1e-6).all():
                return centre, self.scale.astype(np.float32)
        return self.centre, self.scale

    def __call__(self, rows: Matrix, offsets: np.ndarray | None = None) -> Matrix:
        """Scale `rows` (n, width), and subtract `offsets`. Sparse rows stay so if nothing is subtracted."""
        if offsets is not None:
            return np.asarray(self(rows) - offsets)
        if self.counts is not None:
            rows = self.counts(rows)
        if is_sparse(rows):
            if not self.centre.any():
                return self._scale_sparse(rows)
            rows = rows.toarray()
        fits_float32 = rows.dtype.itemsize <= 2 or rows.dtype == np.float32
        centre, scale = self.narrowed_parameters if fits_float32 else (self.centre, self.scale)
        rows = rows.astype(centre.dtype, copy=False)
        if self.power != 1:
            magnitudes = np.abs(rows)
            np.power(magnitudes, self.power, out=magnitudes)
            rows = np.copysign(magnitudes, rows, out=magnitudes)
        if self.normalize:
            rows = rows * _compute_inverse_norms(rows)
            rows -= centre
        else:
            rows = rows - centre
        rows *= scale
        return rows.astype(np.float32, copy=False)

    def _scale_sparse(self, rows: csr_array) -> csr_array:
        rows = rows.astype(np.float64)
        rows.sum_duplicates()
        rows.data = np.copysign(np.abs(rows.data) ** self.power, rows.data)
        if self.normalize:
            norms = np.sqrt(np.asarray(rows.power(2).sum(axis=1)).ravel())
            rows.data /= np.repeat(np.where(norms > 0, norms, 1), np.diff(rows.indptr))
        rows.data *= self.scale[rows.indices]
        return rows.astype(np.float32)


def _compute_inverse_norms(rows: np.ndarray) -> np.ndarray | float:
    """Return 1 / |row| as a column (n, 1), with 0 for a zero row."""
    if len(rows) == 1 and 1e-30 < (squared_norm := float(np.vdot(rows, rows))) < 1e30:
        return squared_norm**-0.5  # for one row, the calls below would cost more than the arithmetic
    with np.errstate(over="ignore", under="ignore"):
        squared_norms = np.vecdot(rows, rows)
    norms = np.sqrt(squared_norms)
    if not (squared_norms.min(initial=1) > 1e-30 and squared_norms.max(initial=1) < 1e30):
        norms = np.hypot.reduce(np.abs(rows), axis=1)  # slower, but it cannot overflow or underflow
        norms[norms < np.finfo(rows.dtype).tiny] = np.inf
    return 1 / norms[:, None]


def _multiply_on_device(rows: DeviceArray, matrix: DeviceArray, device: Device) -> DeviceArray:
    """Return `rows @ matrix` on `device`. Sparse rows are multiplied on the CPU."""
    return device.from_numpy(rows @ device.to_numpy(matrix)) if is_sparse(rows) else rows @ matrix


@dataclass(frozen=True, eq=False)
class ProjectionPart:
    """z -> features(z) @ weights + bias, rescaled to the norm `length` unless that is None.

    A linear part's features are z itself, and without `weights` it is the identity. A kernel part's features
    are `compute_rbf_features(z @ basis, landmarks)`. A trained head's are
    `max(z @ basis + hidden_bias, 0)`. The arrays are float32, and their names are stored keys.
    """

    weights: DeviceArray = None
    bias: DeviceArray = None
    length: float | None = 1.0
    basis: DeviceArray = None
    landmarks: DeviceArray = None
    hidden_bias: DeviceArray = None

    def get_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that are set, by field name, in the order of the fields."""
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "length"}
        return {name: array for name, array in values.items() if array is not None}

    def to_device(self, device: Device) -> ProjectionPart:
        arrays = {name: device.from_numpy(array) for name, array in self.get_arrays().items()}
        return ProjectionPart(length=self.length, **arrays)

    @cached_property
    def _column_major_weights(self) -> np.ndarray:
        """A copy for single rows, which BLAS multiplies up to twice as fast in this layout."""
        return np.asfortranarray(self.weights) if self.weights.size <= _MAX_COPIED_WEIGHTS else self.weights

    @cached_property
    def weight_sums(self) -> DeviceArray:
        """The sum of each column of `weights`, accumulated in float64."""
        if isinstance(self.weights, np.ndarray):
            return self.weights.sum(axis=0, dtype=np.float64).astype(np.float32)
        return self.weights.double().sum(0).float()

    def _apply_weights(self, rows: DeviceArray, device: Device) -> DeviceArray:
        if type(rows) is np.ndarray and len(rows) == 1:
            return rows @ self._column_major_weights
        return _multiply_on_device(rows, self.weights, device)

    def __call__(self, rows: DeviceArray, device: Device = CPU) -> DeviceArray:
        """Map scaled rows (n, width) to this part's columns of the space."""
        if self.landmarks is not None:
            points = _multiply_on_device(rows, self.basis, device)
            rows = compute_rbf_features(points, self.landmarks, device.xp)
        elif self.hidden_bias is not None:
            rows = (_multiply_on_device(rows, self.basis, device) + self.hidden_bias).clip(min=0)
        if self.landmarks is not None and self.weights is not None:
            # A wide kernel's features are nearly equal and its weights large, so their products cancel.
            # Taking the features' mean out of the float32 sum keeps one more digit.
            row_means = device.xp.mean(rows, axis=1, keepdims=True)
            rows -= row_means
            rows = self._apply_weights(rows, device) + row_means * self.weight_sums
        elif self.weights is not None:
            rows = self._apply_weights(rows, device)
        elif is_sparse(rows):
            rows = device.from_numpy(rows.toarray())
        if self.bias is not None:
            rows = rows + self.bias
        return rows if self.length is None else normalize_rows(rows, device.xp, self.length)


@dataclass(frozen=True, eq=False)
class Projection:
    """A view's whole map, from `width` columns to `dim`."""

    scaler: Scaler
    parts: tuple[ProjectionPart, ...]

    @property
    def width(self) -> int:
        return len(self.scaler.centre)

    @property
    def dim(self) -> int:
        return sum(self.width if part.weights is None else part.weights.shape[1] for part in self.parts)

    def to_device(self, device: Device) -> Projection:
        """Return the projection with its parts on `device`. Call it with that same device."""
        if device.xp is np:
            return self  # with its cached copies of the weights
        return Projection(self.scaler, tuple(part.to_device(device) for part in self.parts))

    def __call__(self, rows: Matrix, device: Device = CPU, offsets: np.ndarray | None = None) -> DeviceArray:
        """Map finite rows (n, width) to float32 vectors (n, dim) on `device`. See `Scaler` for `offsets`."""
        rows = self.scaler(rows, offsets)
        if not is_sparse(rows):
            rows = device.from_numpy(rows)
        outputs = [part(rows, device) for part in self.parts]
        return outputs[0] if len(outputs) == 1 else device.xp.concat(outputs, axis=1)
