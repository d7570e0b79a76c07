"""The Gauss-Legendre rules that give a sampled angle's derivative in the concentration."""

import functools
from typing import NamedTuple

import numpy as np
import torch


class Quadrature(NamedTuple):
    """Nodes and weights on (0, 1), for a density cut where its log has fallen by `depth`."""

    nodes: tuple[float, ...]
    weights: tuple[float, ...]
    depth: float


@functools.cache
def quadrature(dtype: torch.dtype) -> Quadrature:
    """The rule that is accurate enough for gradients of samples of this dtype."""
    count, depth = (28, 26.0) if dtype == torch.float64 else (18, 16.0)
    return Quadrature(*gauss_legendre(count), depth)


def gauss_legendre(count: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Nodes and weights on (0, 1)."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return tuple(((nodes + 1) / 2).tolist()), tuple((weights / 2).tolist())
