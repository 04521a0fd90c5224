"""The options of a fit, shared by the library and the `fit` command. This module imports no NumPy."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

from comodal.errors import ComodalError, UnknownNameError, check_minimum
from comodal.fitting.methods.registry import METHODS

if TYPE_CHECKING:
    from comodal.storage import JsonObject

MAX_DIM = 16_384
MAX_LANDMARKS = 8_192
_MAX_SEED = 2**32 - 1
_SIMILARITIES = ("cosine", "rbf", "polynomial")
_INITIALIZATIONS = ("procrustes", "random")
FEATURE_MAPS = ("linear", "kernel")


@dataclass(frozen=True, kw_only=True)
class MethodOptions:
    """Which kind of space to fit.

    Attributes:
        method: The fitting method. auto selects linear, kernel or both.
        dim: The space's dimension; by default it is selected on held-out items.
        into: Map the other views into this one, which stays unchanged, and forecast the change of encoder.
        unpaired: Pair no row, whatever its position or id. For encoders of one modality.
        compare: Also record every method's held-out score, and the score with fewer pairs.
        updatable: Store what updates and merges need, including a sample of rows. Linear only.
    """

    method: str = "auto"
    dim: int | None = None
    into: str | None = None
    unpaired: bool = False
    compare: bool = False
    updatable: bool = False


@dataclass(frozen=True, kw_only=True)
class TuningOptions:
    """Hyperparameters of the linear, kernel and ridge methods. None selects one on held-out items.

    Attributes:
        shrinkage: Relative to each view's mean eigenvalue; 0 is unregularised CCA.
        power: Weight each axis by its correlation to this power.
        landmarks: The kernel's landmark count in each view. The row count is exact, and stores the rows.
        gamma: The kernel is exp(-gamma d^2), at a total variance of 1.
    """

    shrinkage: float | None = None
    power: float | None = None
    landmarks: int | None = None
    gamma: float | None = None


@dataclass(frozen=True, kw_only=True)
class AlignXpertOptions:
    """AlignXpert's options: the five of the paper's Appendix D, then those that it leaves unspecified.

    Attributes:
        learning_rate: Adam's step size.
        epochs: The maximum number of passes over the data.
        dim_range: The smallest and largest dimension to try; by default the narrowest and widest view's.
        regularization: The weight penalty; by default it is selected on held-out items.
        stress_weight: The weight of stress; by default it is selected on held-out items.
        feature_map: linear for a view's columns, or kernel; by default it is selected on held-out items.
        similarity: The kernel between an item's projections: cosine, rbf or polynomial.
        width_penalty: The held-out score that the largest dimension must gain over a dimension of 0.
        start: The initial weights: procrustes or random.
        trained_dim: From procrustes, train this many dimensions freely; the others share one gain.
        steps: The maximum number of mini-batch steps in one training.
        batch_size: The number of items in a mini-batch.
        as_printed: Use the paper's printed weights (0.001 and 0.1) and a random start. This collapses.
    """

    learning_rate: float = 0.001
    epochs: int = 1000
    dim_range: tuple[int, int] | None = None
    regularization: float | None = None
    stress_weight: float | None = None
    feature_map: str | None = None
    similarity: str = "cosine"
    width_penalty: float = 0.01
    start: str = "procrustes"
    trained_dim: int = 256
    steps: int = 200
    batch_size: int = 256
    as_printed: bool = False

    @property
    def fixed_feature_map(self) -> str | None:
        """The feature map that these options require, or None if it is selected on held-out items."""
        return self.feature_map or ("linear" if self.as_printed else None)

    def check_values(self) -> None:
        """Raise ComodalError for a value out of range. `FitOptions` calls this."""
        for name, minimum in {"epochs": 1, "steps": 1, "trained_dim": 1, "batch_size": 2}.items():
            check_minimum(name, getattr(self, name), minimum)
        for name in ("learning_rate", "width_penalty", "regularization", "stress_weight"):
            check_minimum(name, getattr(self, name) or 0, 0)
        _check_names("similarity", [self.similarity], _SIMILARITIES)
        if self.feature_map is not None:
            _check_names("feature map", [self.feature_map], FEATURE_MAPS)
        _check_names("start", [self.start], _INITIALIZATIONS)
        if self.dim_range and not 1 <= self.dim_range[0] <= self.dim_range[1] <= MAX_DIM:
            raise ComodalError(f"dim_range must ascend within 1 to {MAX_DIM:,}, got {self.dim_range}")


@dataclass(frozen=True, kw_only=True)
class FitOptions(TuningOptions, MethodOptions):
    """All of `Aligner`'s parameters, validated. Its docstring describes them."""

    scaling: str | Mapping[str, str] = "auto"
    discount_mismatches: bool = True
    alignxpert: AlignXpertOptions | None = None
    self_training: bool = True
    device: str = "cpu"
    seed: int = 0

    def __post_init__(self) -> None:
        _check_names("method", [self.method], list(METHODS))
        if self.into is not None and self.method == "auto":
            object.__setattr__(self, "method", "map")
        if self.alignxpert:
            self.alignxpert.check_values()
        self._check_ranges()
        self._check_compatibility()

    def _check_ranges(self) -> None:
        integer_ranges = {"dim": (1, MAX_DIM), "landmarks": (2, MAX_LANDMARKS), "seed": (0, _MAX_SEED)}
        for name, (low, high) in integer_ranges.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and low <= int(value) <= high):
                raise ComodalError(f"{name} must be an integer from {low} to {high:,}, got {value!r}")
        for name, minimum in {"shrinkage": 0, "power": 0, "gamma": 1e-6}.items():
            value = getattr(self, name)
            if value is not None and not minimum <= value <= 1e9:
                raise ComodalError(f"{name} must be from {minimum} to 1e9, got {value}")

    def _check_unpaired(self) -> None:
        is_provided = {field.name: getattr(self, field.name) is not None for field in fields(TuningOptions)}
        is_provided |= {"updatable": self.updatable, "compare": self.compare}
        is_provided["method"] = self.method != "auto" and not METHODS[self.method].maps_into_view
        if names := [name for name, value in is_provided.items() if value]:
            raise ComodalError(f"--{names[0]} applies only to a fit from pairs; omit it or --unpaired")

    def _check_compatibility(self) -> None:
        if self.unpaired:
            self._check_unpaired()
        if METHODS[self.method].maps_into_view and self.into is None:
            raise ComodalError(f"the method {self.method} maps into one view; give --into VIEW")
        if not METHODS[self.method].maps_into_view and self.into is not None:
            raise ComodalError(
                f"the method {self.method} does not map into one view; omit --method or --into"
            )
        if self.into is not None and self.updatable:
            raise ComodalError("a map into one view cannot be updatable; omit --into, or fit it all at once")
        if self.into is not None and self.dim:
            raise ComodalError("a map has the width of the view that it maps into; omit --dim")
        if self.updatable and self.method not in ("auto", "linear"):
            raise ComodalError(
                f"only a linear space can be updatable, not {self.method}; use --method linear"
            )
        uses_alignxpert = self.method == "alignxpert" or self.compare
        if self.alignxpert not in (None, AlignXpertOptions()) and not uses_alignxpert:
            raise ComodalError(
                f"AlignXpert's options do not apply to {self.method}; give --method alignxpert"
            )
        kernel_options = [name for name in ("gamma", "landmarks") if getattr(self, name) is not None]
        if (
            kernel_options
            and not self.compare
            and self.alignxpert
            and self.alignxpert.feature_map == "linear"
        ):
            raise ComodalError(
                f"--{kernel_options[0]} does not apply to --feature-map linear; omit one of them"
            )

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Build options from a user's keywords, or from the `settings` of a space's record."""
        _check_names("setting", values, [field.name for field in fields(cls)])
        alignxpert = values.get("alignxpert")
        if isinstance(alignxpert, Mapping):
            _check_names("setting", alignxpert, [field.name for field in fields(AlignXpertOptions)])
            values = {**values, "alignxpert": AlignXpertOptions(**alignxpert)}
        return cls(**values)

    def to_record(self) -> JsonObject:
        """Return the options that affect the space, as JSON values."""
        omitted = ("unpaired", "device", "compare")  # the record's method implies `unpaired`
        values = {name: value for name, value in asdict(self).items() if name not in omitted}
        return json.loads(json.dumps(values, default=lambda numpy_scalar: numpy_scalar.item()))

    def get_scaling(self, view: str) -> str:
        return self.scaling if isinstance(self.scaling, str) else self.scaling.get(view, "auto")


def _check_names(kind: str, names: Iterable[str], known_names: list[str] | tuple[str, ...]) -> None:
    for name in names:
        if name not in known_names:
            raise UnknownNameError(kind, name, known_names)
