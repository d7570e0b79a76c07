"""Gamma variates with implicit gradients. Torch's own is a fit, and has no forward mode."""

from collections.abc import Sequence

import torch
from torch import Generator, Tensor

from .._kernels import ops
from .._kernels.quadrature import gauss_legendre
from .._precision import constant
from .draw import new_seed
from .rule import Rule, Underivable

# Nodes and weights, and the fall of the log-density at which it is cut: for float64, and the rest.
_QUADRATURES = {True: (gauss_legendre(48), 24.0), False: (gauss_legendre(28), 17.0)}
_ONCE = "samples have no second derivative in the concentration"


def draw_log_gamma_ratio(
    fixed: float, alpha: Tensor, dtype: torch.dtype, generator: Generator | None
) -> Tensor:
    """log(g1 / g2) for Gamma variates whose shapes, `fixed` and `alpha`, are 1/2 or more.

    The gradient in `alpha` has the accuracy of `dtype`.
    """
    shapes = alpha.detach().nan_to_num(1)  # NaN must not reach the rejection loop.
    shapes = torch.stack([torch.full_like(shapes, fixed), shapes])
    first, second = ops.gamma(shapes, new_seed(alpha, generator), generator)
    return first.log() - LogGamma.apply(alpha, second, dtype == torch.float64)


class LogGamma(Rule):
    tensors = 2

    @staticmethod
    def forward(alpha: Tensor, variate: Tensor, fine: bool) -> Tensor:
        return variate.log() + 0 * alpha

    @staticmethod
    def pullback(
        grad: Tensor, needs: Sequence[bool], alpha: Tensor, g: Tensor, fine: bool
    ) -> tuple[Tensor]:
        """At a fixed quantile, d log g is the integral of the score over a tail, over the density.

        At log g + s, the log-density of log g is higher by alpha s - g expm1(s), and the score is
        log g + s - digamma(alpha). Take the tail on which that keeps its sign.
        """
        (nodes, weights), depth = _QUADRATURES[fine]
        guard, alpha = 0 * Underivable.apply(alpha, _ONCE), alpha.detach()
        score, excess = g.log() - alpha.digamma(), g - alpha
        # It falls by depth within these: expm1(s) - s exceeds s^2/2 above, and s^2/(2 - s) below.
        up = 2 * depth / (excess + torch.sqrt(excess.square() + 2 * depth * g))
        for _ in range(2):
            up = torch.minimum(up, torch.log1p((depth + alpha * up) / g))
        linear = -2 * excess - depth
        down = 4 * depth / (linear + torch.sqrt(linear.square() + 8 * depth * alpha))
        span = torch.where(score > 0, up, -down)
        axes = (-1, *[1] * g.dim())
        s = span * constant(nodes, g).view(axes)
        density = torch.exp(g * (s - torch.expm1(s)) - excess * s)
        flux = ((score + s) * density * constant(weights, g).view(axes)).sum(0)
        return (grad * (flux * span + guard),)
