"""Gamma variates with implicit gradients. Torch's own is a fit, and has no forward mode."""

from collections.abc import Sequence

import torch
from torch import Generator, Tensor

from .._kernels import ops
from .._kernels.quadrature import gauss_legendre
from .._precision import constant
from .draw import new_seed
from .rule import Rule, Underivable

_RULE, _DEPTH = gauss_legendre(48), 24.0
_ONCE = "samples have no second derivative in the concentration"


def draw_log_gamma(shape_parameter: Tensor, generator: Generator | None) -> Tensor:
    """The log of one Gamma variate for each shape parameter, which is 1/2 or more."""
    seed = new_seed(shape_parameter, generator)
    variate = ops.gamma(shape_parameter.detach(), seed, generator)
    return LogGamma.apply(shape_parameter, variate)


class LogGamma(Rule):
    tensors = 2

    @staticmethod
    def forward(alpha: Tensor, variate: Tensor) -> Tensor:
        return variate.log()

    @staticmethod
    def pullback(grad: Tensor, needs: Sequence[bool], alpha: Tensor, g: Tensor) -> tuple[Tensor]:
        """At a fixed quantile, d log g is the integral of the score over a tail, over the density.

        At log g + s, the log-density of log g is higher by alpha s - g expm1(s), and the score is
        log g + s - digamma(alpha). Take the tail on which that keeps its sign.
        """
        guard, alpha = 0 * Underivable.apply(alpha, _ONCE), alpha.detach()
        score, excess = g.log() - alpha.digamma(), g - alpha
        # It falls by _DEPTH within these: expm1(s) - s exceeds s^2/2 above, and s^2/(2 - s) below.
        up = 2 * _DEPTH / (excess + torch.sqrt(excess.square() + 2 * _DEPTH * g))
        for _ in range(2):
            up = torch.minimum(up, torch.log1p((_DEPTH + alpha * up) / g))
        linear = -2 * excess - _DEPTH
        down = 4 * _DEPTH / (linear + torch.sqrt(linear.square() + 8 * _DEPTH * alpha))
        span = torch.where(score > 0, up, -down).unsqueeze(-1)
        s = span * constant(_RULE[0], g)
        density = torch.exp(-excess.unsqueeze(-1) * s - g.unsqueeze(-1) * (torch.expm1(s) - s))
        flux = ((score.unsqueeze(-1) + s) * density * span * constant(_RULE[1], g)).sum(-1)
        return (grad * (flux + guard),)
