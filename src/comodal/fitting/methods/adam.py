"""Adam and its schedule. torch's optimizer classes would import torch's compiler, which takes seconds."""

import math

import torch
from torch import Tensor
from torch.optim.adam import adam

# The first and the last learning rate of a cycle, as fractions of its peak. These are torch's defaults.
_INITIAL_RATE_FACTOR = 1 / 25
_FINAL_RATE_FACTOR = _INITIAL_RATE_FACTOR / 1e4


class Adam:
    """torch's Adam for one tensor, or AdamW if the weight decay `is_decoupled`."""

    def __init__(
        self, parameter: Tensor, learning_rate: float, weight_decay: float, *, is_decoupled: bool = False
    ) -> None:
        self._parameter, self._learning_rate, self._weight_decay = parameter, learning_rate, weight_decay
        self._is_decoupled = is_decoupled
        self._first_moment, self._second_moment = torch.zeros_like(parameter), torch.zeros_like(parameter)
        self._step_count = torch.zeros((), device=parameter.device)

    def apply_gradient(self, rate_factor: float = 1.0) -> None:
        """Take one step at `rate_factor` times the learning rate, and clear the parameter's gradient."""
        gradient, self._parameter.grad = self._parameter.grad, None
        assert gradient is not None
        tensors = [self._parameter.detach()], [gradient], [self._first_moment], [self._second_moment]
        adam(
            *tensors,
            max_exp_avg_sqs=[],
            state_steps=[self._step_count],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=rate_factor * self._learning_rate,
            decoupled_weight_decay=self._is_decoupled,
            weight_decay=self._weight_decay,
            eps=1e-8,
            maximize=False,
        )


def compute_rate_factor(step: int, step_count: int, warmup_fraction: float) -> float:
    """Return the learning rate at `step` as a fraction of its peak, under torch's `OneCycleLR` schedule."""
    peak_step = warmup_fraction * step_count - 1
    if step < peak_step:
        min_factor, distance = _INITIAL_RATE_FACTOR, 1 - step / peak_step
    else:
        min_factor, distance = _FINAL_RATE_FACTOR, (step - peak_step) / (step_count - 1 - peak_step)
    return min_factor + (1 - min_factor) * (1 + math.cos(math.pi * distance)) / 2
