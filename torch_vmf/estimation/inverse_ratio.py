"""The concentration at which a von Mises-Fisher distribution's mean has a given length."""

import math

import torch
from torch import Tensor

from .._numerics.roots import find_root
from .._ops.core import Gradients, KnownValue, Needs, Scalars, scale_gradient
from .._ops.normalizer import term, terms
from .._stop_gradient import stop_gradient

# The start is off by at most 7%, and each step squares that.
_NEWTON_STEPS = 4


def solve_concentration(dim: int, ratio: Tensor, gap: Tensor) -> Tensor:
    """The root of A(k) = ratio, where `gap` is 1 - ratio with digits of its own.

    Both are in the precise dtype. The start is Banerjee's, refined as in Sra (2012).
    """
    diffuse = ratio < 0.5
    target = torch.where(diffuse, ratio, -gap)  # A, or A - 1: the one that keeps its digits
    ratio, gap = stop_gradient(ratio), stop_gradient(gap)
    k = ratio * (dim - ratio * ratio) / (gap * (1 + ratio))
    k = k.masked_fill((ratio < 0) | (gap < 0), math.nan)

    def newton(k: Tensor) -> tuple[Tensor, Tensor]:
        a, one_minus_a, slope = terms(("a", "mean", "variance"), k, dim)
        reached = torch.where(diffuse, a, -one_minus_a)
        step = (target - reached) / slope
        return step, step.abs() <= math.sqrt(torch.finfo(k.dtype).eps) * k

    return InverseRatio.apply(target, find_root(newton, k, _NEWTON_STEPS), dim)


class InverseRatio(KnownValue, name="estimation_inverse_ratio_InverseRatio"):
    """A root that has been found, with the inverse function's derivative 1 / A'."""

    ratio: Scalars
    root: Scalars
    dim: int
    keeps_result = True

    def pullback(self, grad: Tensor, needs: Needs, k: Tensor) -> Gradients:
        return (scale_gradient(grad, 1 / term("variance", k, self.dim)),)
