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

from . import portable
from .formulas import NODES as NODES
from .formulas import log_constant
from .portable import tail_moments as tail_moments


class ResolventMoments(NamedTuple):
    log: Tensor  # (...): log E[exp(b.x - sum(depths x^2))] under the uniform distribution
    first: Tensor  # (..., n): the average of R over the nodes
    second: Tensor  # (..., n, n): that of R R'


def resolvent_moments(depths: Tensor, b: Tensor | None = None) -> ResolventMoments:
    """For float64 `depths` (..., n), the least of which is 0."""
    log, first, second = portable.resolvent_moments(depths, _pulls(depths, b))
    return ResolventMoments(log + log_constant(depths.shape[-1] / 2), first, second)


def shares_and_resolvents(depths: Tensor, b: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Complex tensors (..., NODES) and (..., n, NODES). An average is Re sum(shares values)."""
    nodes = portable.contour(depths, _pulls(depths, b))
    return nodes.shares, nodes.resolvents


def _pulls(depths: Tensor, b: Tensor | None) -> Tensor:
    """c = b^2 / 4."""
    return torch.zeros_like(depths) if b is None else b * b / 4
