"""The angle of a law in one of `_ops.families`."""

import torch
from torch import Generator, Tensor

from .._geometry import expanded
from .._ops.angle import draw_angle
from .._ops.core import is_differentiated
from .._ops.families import family_for
from .._ops.multiply import multiply
from .._ops.normalizer import term
from .._ops.tails import AngleLogProb, Expectation, LogTail, Quantile, Tail
from .._ops.tails.formulas import LOG_SINE, Y
from .._precision import upcast
from .._stop_gradient import stop_gradient
from .marginal import Marginal


class FamilyMarginal(Marginal):
    def __init__(self, family: str, k: Tensor, dim: int) -> None:
        # One cast for all uses, or their gradients would be rounded before they cancel.
        self.family, self.k, self.dim = family, upcast(k) if is_differentiated(k) else k, dim

    def log_density(self, y: Tensor) -> Tensor:
        statistic = family_for(self.family, self.dim).statistic(self.k, y)
        return term("log_peak", self.k, self.dim, family=self.family) - multiply(self.k, statistic)

    def log_tail(self, y: Tensor, upper: bool) -> Tensor:
        return LogTail.apply(self.k, y, self.family, self.dim, upper)

    def quantile_of_y(self, mass: Tensor, upper: bool) -> Tensor:
        return Quantile.apply(self.k, mass, self.family, self.dim, mass.dtype, Y, upper)

    def draw(self, shape: torch.Size, dtype: torch.dtype, generator: Generator | None) -> Tensor:
        return draw_angle(expanded(self.k, shape), self.family, self.dim, dtype, generator)

    def mean(self, variable: int) -> Tensor:
        return self._expectation(variable, upcast(self.k.new_zeros(())), 1)

    def variance(self, variable: int) -> Tensor:
        mean = self.mean(variable)
        centre = stop_gradient(mean)
        return self._expectation(variable, centre, 2) - multiply(mean - centre, mean - centre)

    def mean_log_sine(self) -> Tensor:
        return self._expectation(LOG_SINE, upcast(self.k.new_zeros(())), 1)

    def kl_to_uniform(self) -> Tensor:
        return term("kl", self.k, self.dim, family=self.family)

    def log_prob(
        self, value: Tensor, dtype: torch.dtype, variable: int, doublings: int, sines: int
    ) -> Tensor:
        flags = variable, doublings, sines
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

    def _expectation(self, variable: int, centre: Tensor, power: int) -> Tensor:
        return Expectation.apply(self.k, centre, self.family, self.dim, variable, power, 0)
