"""The density of y under the uniform law, and the range of y."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._ops.families.common import log_sine_integral
from .._ops.multiply import multiply
from .._stop_gradient import stop_gradient
from .._torch_internals import can_read_values


def y_limit(dtype: torch.dtype) -> float:
    """The largest |y| whose sine is a normal number."""
    return 700.0 if dtype == torch.float64 else 80.0


def log_zero(dtype: torch.dtype) -> float:
    """Stands for log 0, since sums of -inf have NaN derivatives."""
    return torch.finfo(dtype).min / 8


def log_sine(y: Tensor) -> Tensor:
    """-log cosh(y), with every derivative. `exp` is several times faster than `sinh`."""
    root = (y / 2).exp()
    return -torch.log1p((root - root.reciprocal()).square() / 2)


def log_uniform(y: Tensor, dim: int) -> Tensor:
    """The log-density of y under the uniform law."""
    return (dim - 1) * log_sine(y) - log_sine_integral(dim)


def log_constant(dim: int, doublings: int) -> float:
    """What normalises a power of the sine, for a variable that is scaled by 2^doublings."""
    return log_sine_integral(dim) + doublings * math.log(2)


def overshoot(
    log_density: Callable[[Tensor], Tensor], power: int, y: Tensor, limit: float
) -> tuple[Tensor, Tensor]:
    """The log-density at y held within `limit`, and what density * sin^power gains from there to y.

    Its log is linear out there.
    """
    if can_read_values(y) and not (y.abs() > limit).any():
        return log_density(y), y.new_zeros(()).expand_as(y)
    inside, excess = y.clamp(-limit, limit), (y.abs() - limit).clamp(min=0)
    values = log_density(torch.stack([inside, inside - 1]))
    last, before = values.clamp(min=log_zero(y.dtype))
    rate = torch.where(y > limit, last - before, 0) - power
    at_infinity = torch.where(rate.abs() < 1e-9, 0, stop_gradient(rate) * math.inf)
    gain = multiply(rate, excess.masked_fill(y.isinf(), 0))
    return values[0], torch.where(y.isinf(), at_infinity, gain)
