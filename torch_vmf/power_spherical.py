"""The power spherical distribution of De Cao and Aziz (2020)."""

import math
from collections.abc import Sequence

import torch
from torch import Generator, Tensor
from torch.nn.functional import logsigmoid

from ._angle import Moments
from ._autodiff import Rule, draw_log_gamma_ratio
from ._precision import in_range, precise
from ._stirling import remainder
from ._symmetric import DirectedDistribution


class PowerSpherical(DirectedDistribution):
    """The law on unit vectors x with density proportional to (1 + loc . x) ** concentration.

    With a = (d - 1) / 2, the value z = (1 + loc . x) / 2 follows Beta(a + concentration, a).

    Args:
        loc: mean directions, as unit vectors of shape (..., d) with d >= 2.
        concentration: a number, or a tensor of shape (...); 0 is the uniform law.

    >>> PowerSpherical(torch.tensor([0.0, 0.0, 1.0]), 6.0).mean
    tensor([0.0000, 0.0000, 0.7500])
    """

    def _profile(self, y: Tensor) -> Tensor:
        return in_range(self._concentration) * logsigmoid(-2 * y)

    def _log_density(self, value: Tensor, offset: float) -> Tensor:
        # Each pole's own chord keeps the digits of z near it.
        versine, opposite = (self._versine(value, pole) for pole in (self._vector, -self._vector))
        k, near = in_range(self._concentration), versine < 1
        antipode = opposite == 0
        log_z = torch.where(
            near,
            torch.log1p(versine.clamp(max=1) / -2),
            (opposite.masked_fill(near | antipode, 2) / 2).log(),
        )
        density = k * precise(log_z) + (offset - self._log_mass())
        return density.masked_fill(antipode & (k > 0), -math.inf).to(versine.dtype)

    def _log_mass(self) -> Tensor:
        return PowerLogMass.apply(in_range(self._concentration), (self.dim - 1) / 2)

    def _precise_kl(self) -> Tensor:
        return PowerKL.apply(in_range(self._concentration), (self.dim - 1) / 2)

    def _moments(self) -> Moments:
        a, k = (self.dim - 1) / 2, in_range(self._concentration)
        total = 2 * a + k
        across = 2 * ((a + k) / total) / (total + 1)
        return Moments(k / total, 2 * a / total, across * (2 * a / total), across)

    def _draw_y(self, shape: torch.Size, generator: Generator | None) -> Tensor:
        a, k = (self.dim - 1) / 2, in_range(self._concentration)
        # tan^2(theta / 2) is (1 - z) / z, a ratio of Gamma variates.
        return draw_log_gamma_ratio(a, (a + k).expand(shape), self._sample_dtype, generator) / 2


class PowerLogMass(Rule):
    """M(k) = log B(a + k, a) - log B(a, a), with the large terms of Stirling's cancelled."""

    tensors = 1

    @staticmethod
    def forward(k: Tensor, a: float) -> Tensor:
        leading = (a - 0.5) * math.log(2) - (a + k - 0.5) * torch.log1p(a / (a + k))
        return leading - a * torch.log1p(k / (2 * a)) + _remainder_change(k, a)

    @staticmethod
    def pullback(grad: Tensor, needs: Sequence[bool], k: Tensor, a: float) -> tuple[Tensor]:
        slope = -torch.log1p(a / (a + k)) - a / 2 / (a + k) / (2 * a + k) + _remainders(k, a, 1)
        return (grad * slope,)


class PowerKL(Rule):
    """k M'(k) - M(k). Near 0 that cancels, and its Taylor series serves."""

    tensors = 1

    @staticmethod
    def forward(k: Tensor, a: float) -> Tensor:
        closed = (2 * a - 0.5) * torch.log1p(k / (2 * a)) - (a - 0.5) * torch.log1p(k / a)
        closed = closed - (k / (a + k)) * (a / 2) / (2 * a + k)
        closed = closed + k * _remainders(k, a, 1) - _remainder_change(k, a)

        n = torch.arange(2, 21, dtype=torch.float64, device="cpu")
        series = (1 - 1 / n) * (-a) ** n * (torch.special.zeta(n, a) - torch.special.zeta(n, 2 * a))
        ratio = (k / a).clamp(max=0.25)
        powers = ratio.unsqueeze(-1).expand(*k.shape, len(n)).cumprod(-1)
        near_zero = ratio * (series.to(k.dtype).to(k.device, non_blocking=True) * powers).sum(-1)
        return torch.where(k < a / 8, near_zero, closed)

    @staticmethod
    def pullback(grad: Tensor, needs: Sequence[bool], k: Tensor, a: float) -> tuple[Tensor]:
        first, second = 1 / (a + k), 1 / (2 * a + k)
        curvature = a * first * second * (1 + (first + second) / 2) + _remainders(k, a, 2)
        return (grad * k * curvature,)


def _remainders(k: Tensor, a: float, order: int) -> Tensor:
    """A derivative of S(a + k) - S(2a + k)."""
    first, second = remainder(torch.stack([a + k, 2 * a + k]), a, order)
    return first - second


def _remainder_change(k: Tensor, a: float) -> Tensor:
    """S(a + k) - S(2a + k), less its value at k = 0."""
    values = _remainders(torch.cat([k.new_zeros(1), k.flatten()]), a, 0)
    return (values[1:] - values[0]).view(k.shape)
