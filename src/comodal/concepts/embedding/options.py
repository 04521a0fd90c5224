"""The options for concept vectors, shared by the library and the commands. It imports no NumPy."""

from dataclasses import dataclass, fields
from typing import Any, Literal, Self

from comodal.errors import ComodalError, UnknownNameError, check_minimum

METHODS = ("closed-form", "paper")
PAPER_DIM = 100
MAX_DIM = 4096
# The minimum and maximum of each hyperparameter of the paper's training.
HYPERPARAMETER_RANGES = {
    "propagation": (0, 1),
    "layers": (0, 100),
    "alignment": (0, 1e9),
    "learning_rate": (0, 1e9),
    "weight_decay": (0, 1e9),
    "steps": (1, 1e9),
    "tolerance": (0, 1),
}
# The default steps and tolerance. From a random start, alignment goes on long after the perplexity is 1.
_STOPPING_RULES_BY_START = {"identified": (500, 0.1), "random": (5000, 0.01)}
TRAINING_FIELDS = (*HYPERPARAMETER_RANGES, "start")


@dataclass(frozen=True, kw_only=True)
class EmbeddingOptions:
    """How to compute concept vectors. From `propagation` to `weight_decay`, the defaults are section 5's.

    Attributes:
        method: The closed form, or the paper's training (needs torch).
        dim: The vectors' width. The paper's is 100; the closed form chooses its own.
        min_count: Leave out words that occur less often.
        seed: The random seed.
        propagation: For training: δ, the neighbours' weight in one layer of aggregation.
        layers: For training: L, the number of layers of aggregation.
        alignment: For training: λ, the alignment loss's weight.
        learning_rate: For training: Adam's learning rate.
        weight_decay: For training: Adam's weight decay.
        start: For training: the heads start with self-identification solved (identified), or at random.
        steps: For training: the maximum number of steps: 500, or 5,000 from a random start.
        tolerance: For training: stop when ten steps lower the loss by less than this fraction: 0.1, or 0.01
            from a random start. 0 never stops.
        device: For training: cpu, cuda or cuda:N.
    """

    method: Literal["closed-form", "paper"] = "closed-form"
    dim: int | None = None
    min_count: int = 5
    seed: int = 0
    propagation: float = 0.3
    layers: int = 5
    alignment: float = 1.6
    learning_rate: float = 1e-3
    weight_decay: float = 1e-5
    start: Literal["identified", "random"] = "identified"
    steps: int | None = None
    tolerance: float | None = None
    device: str = "cpu"

    @classmethod
    def from_keywords(cls, **keywords: Any) -> Self:
        """Build the options from a caller's keywords, in which None selects the default."""
        field_names = [field.name for field in fields(cls)]
        for name in keywords:
            if name not in field_names:
                raise UnknownNameError("setting", name, field_names)
        return cls(**{name: value for name, value in keywords.items() if value is not None})

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise UnknownNameError("method", self.method, METHODS)
        if self.start not in _STOPPING_RULES_BY_START:
            raise UnknownNameError("start", self.start, _STOPPING_RULES_BY_START)
        if not 0 <= self.seed < 2**63:
            raise ComodalError(f"seed must be from 0 to 2^63 - 1, got {self.seed}")
        for name in (*TRAINING_FIELDS, "device"):
            if self.method != "paper" and getattr(self, name) != getattr(EmbeddingOptions, name):
                raise ComodalError(f"{name} is for the paper's training; add --method paper, or drop it")
        for name, (minimum, maximum) in HYPERPARAMETER_RANGES.items():
            if getattr(self, name) is not None:
                self._coerce_number(name, int if name in ("layers", "steps") else float, minimum, maximum)
        if self.dim is not None:
            self._coerce_number("dim", int, 1 if self.method == "paper" else 2, MAX_DIM)

    def get_stopping_rule(self) -> tuple[int, float]:
        """Return `steps` and `tolerance`, or their defaults for `start`."""
        steps, tolerance = _STOPPING_RULES_BY_START[self.start]
        return self.steps or steps, tolerance if self.tolerance is None else self.tolerance

    def _coerce_number(self, name: str, number_type: type, minimum: float, maximum: float) -> None:
        """Check the field `name`, and store it as `number_type`, since JSON cannot hold NumPy's scalars."""
        value = getattr(self, name)
        check_minimum(name, value, minimum)
        if value > maximum:
            raise ComodalError(f"{name} must be at most {maximum:g}, got {value}")
        if number_type(value) != value:
            raise ComodalError(f"{name} must be a whole number, got {value}")
        object.__setattr__(self, name, number_type(value))
