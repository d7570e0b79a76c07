"""The concentration at which a von Mises-Fisher law's mean has a given length."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._autodiff import Normalizer, Rule, Term

# The start is off by at most 7%, and each step squares that.
_NEWTON_STEPS = 4


def solve_concentration(dim: int, ratio: Tensor, gap: Tensor) -> Tensor:
    """The root of A(k) = ratio, where `gap` is 1 - ratio with digits of its own.

    Both are in the precise dtype. The start is Banerjee's, refined as in Sra (2012).
    """
    diffuse = ratio < 0.5
    target = torch.where(diffuse, ratio, -gap)  # A, or A - 1: the one that keeps its digits
    ratio, gap = ratio.detach(), gap.detach()
    k = ratio * (dim - ratio * ratio) / (gap * (1 + ratio))
    k = k.masked_fill((ratio < 0) | (gap < 0), math.nan)
    for _ in range(_NEWTON_STEPS):
        table = Normalizer(k, dim).table
        reached = torch.where(diffuse, table[Term.RATIO], -table[Term.GAP])
        k = k + (target.detach() - reached) / table[Term.SLOPE]
    return InverseRatio.apply(target, k, dim)


class InverseRatio(Rule):
    """A root that has been found, with the inverse function's derivative 1 / A'."""

    tensors = 2

    @staticmethod
    def forward(ratio: Tensor, root: Tensor, dim: int) -> Tensor:
        return root.clone()

    @staticmethod
    def pullback(
        grad: Tensor, needs: Sequence[bool], ratio: Tensor, root: Tensor, dim: int
    ) -> tuple[Tensor]:
        return (grad / Normalizer(InverseRatio.apply(ratio, root, dim), dim)(Term.SLOPE),)
