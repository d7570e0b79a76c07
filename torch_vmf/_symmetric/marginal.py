"""The distribution of the angle theta from the mode, in y = log tan(theta / 2).

That resolves both poles, and makes a peak about d^-1/2 wide at any concentration. Then
cos(theta) = -tanh(y) and sin(theta) = sech(y).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from .._core.gradients import multiply, nan_unless, replace_rows
from .._core.op import is_differentiated
from .._tensors.geometry import expanded
from .._tensors.precision import to_widest
from .._tensors.stop_gradient import stop_gradient
from .._tensors.torch_internals import can_read_values
from .angle import draw_angle
from .density import differentiable_log_sine, log_density_at
from .families.common import log_sine_integral
from .families.registry import family_for
from .normalizer import term
from .tails import LOG_SINE, AngleLogProb, AngleMoment, LogTail, Quantile, Tail, Y, from_t, to_y


def y_limit(dtype: torch.dtype) -> float:
    """The largest |y| whose sine is a normal number."""
    return 700.0 if dtype == torch.float64 else 80.0


def log_zero(dtype: torch.dtype) -> float:
    """Stands for log 0, since sums of -inf have NaN derivatives."""
    return torch.finfo(dtype).min / 8


def log_uniform(y: Tensor, dim: int) -> Tensor:
    """The log-density of y under the uniform law."""
    return (dim - 1) * differentiable_log_sine(y) - log_sine_integral(dim)


def log_constant(dim: int, log2_scale: int) -> float:
    """What normalises a power of the sine, for a variable that is scaled by 2^log2_scale."""
    return log_sine_integral(dim) + log2_scale * math.log(2)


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


class Moments(NamedTuple):
    """The first two moments of a rotationally symmetric law."""

    cosine: Tensor  # E[cos theta]
    versine: Tensor  # E[1 - cos theta]
    along: Tensor  # the variance along the mode
    across: Tensor  # the variance in any direction across it


class Marginal:
    """The angle for a batch of parameters. It is made anew for each call of a law's method.

    `variable` names a function of the angle, as in `tails`, and `upper` is a side of
    y. Tensors come and go in the widest dtype, unless a dtype is given.
    """

    dim: int

    def log_density(self, y: Tensor) -> Tensor:
        """On the sphere, with respect to the uniform law."""
        raise NotImplementedError

    def log_tail(self, y: Tensor, upper: bool) -> Tensor:
        raise NotImplementedError

    def quantile_of_y(self, mass: Tensor, upper: bool) -> Tensor:
        raise NotImplementedError

    def draw(self, shape: torch.Size, dtype: torch.dtype, generator: Generator | None) -> Tensor:
        """tan(theta / 2), at least as accurate as `dtype`."""
        raise NotImplementedError

    def mean(self, variable: int) -> Tensor:
        raise NotImplementedError

    def variance(self, variable: int) -> Tensor:
        raise NotImplementedError

    def mean_log_sine(self) -> Tensor:
        raise NotImplementedError

    def kl_to_uniform(self) -> Tensor:
        raise NotImplementedError

    def entropy(self, log2_scale: int, sine_power: int) -> Tensor:
        """Of a variable as in `log_prob`."""
        entropy = log_constant(self.dim, log2_scale) - self.kl_to_uniform()
        return entropy - (self.dim - 1 - sine_power) * self.mean_log_sine()

    def log_prob(
        self, value: Tensor, dtype: torch.dtype, variable: int, log2_scale: int, sine_power: int
    ) -> Tensor:
        """|d value / dy| is 2^log2_scale sin^sine_power. `value` has the shape of the result."""
        y, power = guarded_y(value, variable), self.dim - 1 - sine_power
        limit = y_limit(y.dtype)
        density, beyond = overshoot(self.log_density, power, y, limit)
        density = density + power * differentiable_log_sine(y.clamp(-limit, limit))
        density = density + beyond.masked_fill(density.isinf(), 0)
        return (density - log_constant(self.dim, log2_scale)).to(dtype)

    def tail(
        self, value: Tensor, dtype: torch.dtype, variable: int, upper: bool, log: bool
    ) -> Tensor:
        result = self.log_tail(guarded_y(value, variable), upper)
        if not log:
            result = nan_unless(result.masked_fill(result.isnan(), 0).exp(), ~result.isnan())
        return result.to(dtype)

    def quantile(self, mass: Tensor, dtype: torch.dtype, variable: int, upper: bool) -> Tensor:
        y = self.quantile_of_y(to_widest(mass), upper)
        # At an end of the support the derivative is 0, not NaN.
        inside = from_t(y.masked_fill(~y.isfinite(), 0).exp(), variable)
        return torch.where(y.isfinite(), inside, from_t(stop_gradient(y).exp(), variable)).to(dtype)


def guarded_y(value: Tensor, variable: int) -> Tensor:
    """At an end of the support y is infinite. Its derivative is then 0, as outside, not NaN."""
    value = to_widest(value)
    y = to_y(stop_gradient(value), variable)
    return torch.where(y.isfinite(), to_y(value.masked_fill(~y.isfinite(), 0.5), variable), y)


class FamilyMarginal(Marginal):
    """Its mean and variance are at least as accurate as `dtype`."""

    def __init__(self, family: str, k: Tensor, dim: int, dtype: torch.dtype) -> None:
        # One cast for all uses, or their gradients would be rounded before they cancel.
        self.family, self.k, self.dim = family, to_widest(k) if is_differentiated(k) else k, dim
        self.dtype = dtype

    def log_density(self, y: Tensor) -> Tensor:
        statistic = family_for(self.family, self.dim).statistic(self.k, y)
        return log_density_at(self.k, statistic, self.family, self.dim)

    def log_tail(self, y: Tensor, upper: bool) -> Tensor:
        return LogTail.apply(self.k, y, self.family, self.dim, upper)

    def quantile_of_y(self, mass: Tensor, upper: bool) -> Tensor:
        return Quantile.apply(self.k, mass, self.family, self.dim, mass.dtype, Y, upper)

    def draw(self, shape: torch.Size, dtype: torch.dtype, generator: Generator | None) -> Tensor:
        return draw_angle(expanded(self.k, shape), self.family, self.dim, dtype, generator)

    def mean(self, variable: int) -> Tensor:
        return self._moment(self.dtype, variable, 1)

    def variance(self, variable: int) -> Tensor:
        return self._moment(self.dtype, variable, 2)

    def mean_log_sine(self) -> Tensor:
        return self._moment(torch.float64, LOG_SINE, 1)  # The entropy multiplies it by d.

    def kl_to_uniform(self) -> Tensor:
        return term("kl", self.k, self.dim, family=self.family)

    def log_prob(
        self, value: Tensor, dtype: torch.dtype, variable: int, log2_scale: int, sine_power: int
    ) -> Tensor:
        flags = variable, log2_scale, sine_power
        if is_differentiated(self.k, value):
            return super().log_prob(value, dtype, *flags)
        return AngleLogProb.apply(self.k, value, self.family, self.dim, dtype, *flags)

    def tail(
        self, value: Tensor, dtype: torch.dtype, variable: int, upper: bool, log: bool
    ) -> Tensor:
        if is_differentiated(self.k, value):
            return super().tail(value, dtype, variable, upper, log)
        return Tail.apply(self.k, value, self.family, self.dim, dtype, variable, upper, log)

    def quantile(self, mass: Tensor, dtype: torch.dtype, variable: int, upper: bool) -> Tensor:
        if is_differentiated(self.k, mass):
            return super().quantile(mass, dtype, variable, upper)
        return Quantile.apply(self.k, mass, self.family, self.dim, dtype, variable, upper)

    def _moment(self, dtype: torch.dtype, variable: int, power: int) -> Tensor:
        return AngleMoment.apply(self.k, self.family, self.dim, dtype, variable, power, 0)


class Mirrored(Marginal):
    """The angle from one pole, given a later base class for the angle to the nearer of two."""

    # The fused tails and quantiles are those of the folded angle.
    tail, quantile = Marginal.tail, Marginal.quantile

    def log_tail(self, y: Tensor, upper: bool) -> Tensor:
        y = -y if upper else y
        beyond = y > 0
        cap = super().log_tail(torch.where(beyond, -y, y), False) - math.log(2)
        cap, is_valid = replace_rows(cap, ~cap.isnan(), event_rank=0, fill=-1)
        return nan_unless(torch.where(beyond, torch.log1p(-cap.exp()), cap), is_valid)

    def quantile_of_y(self, mass: Tensor, upper: bool) -> Tensor:
        beyond = mass > 0.5
        y = super().quantile_of_y(2 * torch.where(beyond, 1 - mass, mass), False)
        return torch.where(beyond == upper, y, -y)


class AxialMarginal(Mirrored, FamilyMarginal):
    def mean(self, variable: int) -> Tensor:
        """Every variable is antisymmetric about its value on the equator."""
        k = to_widest(self.k)
        return from_t(k.new_ones(()), variable) + 0 * k
