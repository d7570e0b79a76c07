"""The power spherical distribution of De Cao and Aziz (2020)."""

import math

import torch
from torch import Generator, Tensor
from torch.nn.functional import logsigmoid

from ._angle import Moments
from ._autodiff import draw_log_gamma
from ._precision import constant, in_range, precise
from ._symmetric import DirectedDistribution

# B_2n / (2n (2n - 1)), the coefficients of Stirling's series, which is exact from 12 up.
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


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
        """log B(a + k, a) - log B(a, a), with the large terms of Stirling's formula cancelled."""
        a, k = (self.dim - 1) / 2, in_range(self._concentration)
        leading = (a - 0.5) * math.log(2) - (a + k - 0.5) * torch.log1p(a / (a + k))
        return leading - a * torch.log1p(k / (2 * a)) + _stirling_terms(a, k)[0]

    def _precise_kl(self) -> Tensor:
        """k M'(k) - M(k) for the log-mass M. Near 0 that cancels, and its Taylor series serves."""
        a, k = (self.dim - 1) / 2, in_range(self._concentration)
        remainder, slope = _stirling_terms(a, k)
        closed = (2 * a - 0.5) * torch.log1p(k / (2 * a)) - (a - 0.5) * torch.log1p(k / a)
        closed = closed - (k / (a + k)) * (a / 2) / (2 * a + k) + k * slope - remainder

        n = torch.arange(2, 21, dtype=torch.float64, device="cpu")
        series = (1 - 1 / n) * (-a) ** n * (torch.special.zeta(n, a) - torch.special.zeta(n, 2 * a))
        n, series = (t.to(k.dtype).to(k.device, non_blocking=True) for t in (n, series))
        near_zero = (series * (k / a).clamp(max=0.25).unsqueeze(-1) ** n).sum(-1)
        return torch.where(k < a / 8, near_zero, closed)

    def _moments(self) -> Moments:
        a, k = (self.dim - 1) / 2, in_range(self._concentration)
        total = 2 * a + k
        across = 2 * ((a + k) / total) / (total + 1)
        return Moments(k / total, 2 * a / total, across * (2 * a / total), across)

    def _draw_y(self, shape: torch.Size, generator: Generator | None) -> Tensor:
        a, k = (self.dim - 1) / 2, in_range(self._concentration)
        # tan^2(theta / 2) is (1 - z) / z, a ratio of Gamma variates. NaN must not reach their loop.
        shapes = torch.stack([k.new_full(shape, a), (a + k.nan_to_num(0)).expand(shape)])
        first, second = draw_log_gamma(shapes, generator)
        return (first - second) / 2 + 0 * k


def _stirling_terms(a: float, k: Tensor) -> tuple[Tensor, Tensor]:
    """S(a + k) - S(2a + k) - S(a) + S(2a), and its derivative in k.

    S(x) = lgamma(x) - (x - 1/2) log x + x - log(2 pi) / 2 is the remainder of Stirling's formula.
    """
    x = torch.stack([a + k, 2 * a + k, torch.full_like(k, a), torch.full_like(k, 2 * a)])
    shifts = max(0, math.ceil(12 - a))
    low = x.unsqueeze(-1) + torch.arange(shifts, device=k.device)
    step = torch.log1p(1 / low)
    value = ((low + 0.5) * step - 1).sum(-1)
    slope = (step - (1 / low + 1 / (low + 1)) / 2).sum(-1)
    powers = 1 + 2 * torch.arange(len(_STIRLING), device=k.device)
    terms = constant(_STIRLING, k) * (x + shifts).unsqueeze(-1) ** -powers
    value, slope = value + terms.sum(-1), slope - (powers * terms).sum(-1) / (x + shifts)
    return value[0] - value[1] - value[2] + value[3], slope[0] - slope[1]
