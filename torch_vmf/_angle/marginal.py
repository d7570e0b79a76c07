"""What a rotationally symmetric law knows of its angle."""

from typing import NamedTuple

import torch
from torch import Generator, Tensor

from .._ops.masking import nan_unless
from .._ops.tails.formulas import from_t, to_y
from .._precision import upcast
from .._stop_gradient import stop_gradient
from .density import log_constant, log_sine, overshoot, y_limit


class Moments(NamedTuple):
    """The first two moments of a rotationally symmetric law."""

    cosine: Tensor  # E[cos theta]
    versine: Tensor  # E[1 - cos theta]
    along: Tensor  # the variance along the mode
    across: Tensor  # the variance in any direction across it


class Marginal:
    """The angle for a batch of parameters. It is made anew for each call of a law's method.

    `variable` names a function of the angle, as in `_ops.tails.formulas`, and `upper` is a side of
    y. Tensors come and go in the precise dtype, unless a dtype is given.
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

    def log_prob(
        self, value: Tensor, dtype: torch.dtype, variable: int, doublings: int, sines: int
    ) -> Tensor:
        """|d value / dy| is 2^doublings sin^sines. `value` has the shape of the result."""
        y, power = guarded_y(value, variable), self.dim - 1 - sines
        limit = y_limit(y.dtype)
        density, beyond = overshoot(self.log_density, power, y, limit)
        density = density + power * log_sine(y.clamp(-limit, limit))
        density = density + beyond.masked_fill(density.isinf(), 0)
        return (density - log_constant(self.dim, doublings)).to(dtype)

    def tail(
        self, value: Tensor, dtype: torch.dtype, variable: int, upper: bool, log: bool
    ) -> Tensor:
        result = self.log_tail(guarded_y(value, variable), upper)
        if not log:
            result = nan_unless(result.masked_fill(result.isnan(), 0).exp(), ~result.isnan())
        return result.to(dtype)

    def quantile(self, mass: Tensor, dtype: torch.dtype, variable: int, upper: bool) -> Tensor:
        y = self.quantile_of_y(upcast(mass), upper)
        # At an end of the support the derivative is 0, not NaN.
        inside = from_t(y.masked_fill(~y.isfinite(), 0).exp(), variable)
        return torch.where(y.isfinite(), inside, from_t(stop_gradient(y).exp(), variable)).to(dtype)


def guarded_y(value: Tensor, variable: int) -> Tensor:
    """At an end of the support y is infinite. Its derivative is then 0, as outside, not NaN."""
    value = upcast(value)
    y = to_y(stop_gradient(value), variable)
    return torch.where(y.isfinite(), to_y(value.masked_fill(~y.isfinite(), 0.5), variable), y)
