"""The normaliser of exp(b.x - sum(depths x^2)) on the sphere, as a contour integral.

A Gaussian integral over all of space is the Laplace transform of the integrals over spheres, in
their squared radius. So the normaliser is the inverse transform, at 1, of

    prod (z + depths)^(-1/2) exp(b^2 / (4 (z + depths))).

All its singularities lie on the negative axis. The contour is a hyperbola around them, through a
point just right of the saddle. Each node z stands for a Gaussian with variances R / 2 and means
b R / 2, where R = 1 / (z + depths), and a moment of x is an average of those Gaussians' moments.
Nothing is divided by a gap between eigenvalues, so ties need no care.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._precision import constant
from ..small_rows import dispatch_small
from . import portable
from .formulas import MOST_TAIL_SIZE, log_constant
from .formulas import NODES as NODES


class ResolventMoments(NamedTuple):
    log: Tensor  # (...): log E[exp(b.x - sum(depths x^2))] under the uniform distribution
    first: Tensor  # (..., n): the average of R over the nodes
    second: Tensor  # (..., n, n): that of R R'


def resolvent_moments(
    depths: Tensor, b: Tensor | None = None, counts: tuple[int, ...] = ()
) -> ResolventMoments:
    """For float64 `depths` (..., n), the least of which is 0.

    Depth i holds for `counts[i]` coordinates, by default one. Then b_i is the length of b in them.
    """
    log, first, second = dispatch_small(
        __name__, "resolvent_moments", depths, *_coefficients(depths, b, counts)
    )
    return ResolventMoments(
        log + log_constant((sum(counts) or depths.shape[-1]) / 2), first, second
    )


def shares_and_resolvents(
    depths: Tensor, b: Tensor | None = None, counts: tuple[int, ...] = ()
) -> tuple[Tensor, Tensor]:
    """Complex tensors (..., NODES) and (..., n, NODES). An average is Re sum(shares values)."""
    nodes = portable.contour(depths, *_coefficients(depths, b, counts))
    return nodes.shares, nodes.resolvents


def tail_moments(depths: Tensor, x: Tensor) -> Tensor:
    """The averages of (1, K) times (1, z, R_1 ... R_n), of shape (..., 2, n + 2).

    The contour is that of all the depths but the last. K is `formulas.tail` at z plus that one.
    """
    halves = half_counts((1,) * (depths.shape[-1] - 1) + (0,), depths)
    return dispatch_small(__name__, "tail_moments", depths, x, halves, most=MOST_TAIL_SIZE)


def half_counts(counts: tuple[int, ...], like: Tensor) -> Tensor:
    return constant(counts or (1,) * like.shape[-1], like) / 2


def _coefficients(
    depths: Tensor, b: Tensor | None, counts: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    return torch.zeros_like(depths) if b is None else b * b / 4, half_counts(counts, depths)
