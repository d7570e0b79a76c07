"""The table of laws that the contract suite holds to torch's conventions. A law joins with a line.

Each entry builds its law from unconstrained tensors: vectors (..., *event_shape) and scalars (...).
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import truth
from torch.distributions import kl_divergence, transform_to
from torch.nn.functional import normalize

import torch_vmf as tv


class Space(NamedTuple):
    """A manifold, with two laws on it to take divergences against. Both are built from a point."""

    event_shape: Callable  # for a dimension
    points: Callable  # random ones in float64, for a whole shape
    uniform: Callable
    other: Callable


def _matrices(law, event_shape):
    return Space(
        event_shape,
        lambda *shape: transform_to(law.support)(torch.randn(shape, dtype=torch.float64)),
        lambda x: law(torch.zeros_like(x)),
        lambda x: law(torch.ones_like(x).tril()),
    )


SPHERE = Space(
    lambda dim: (dim,),
    truth.directions,
    lambda x: tv.SphericalUniform(x.shape[-1], device=x.device),
    lambda x: tv.VonMisesFisher(torch.ones_like(x) / x.shape[-1] ** 0.5, 3.0),
)
FRAMES = _matrices(tv.MatrixVonMisesFisher, lambda dim: (dim, 2))
ROTATIONS = _matrices(tv.MatrixFisherSO3, lambda dim: (3, 3))

# What a law has besides `sample` and its densities, given the law, its space and a point.
PARTS = {
    "entropy": lambda law, space, x: law.entropy(),
    "kl_to_uniform": lambda law, space, x: kl_divergence(law, space.uniform(x)),
    "kl_to_other": lambda law, space, x: kl_divergence(law, space.other(x)),
    "kl_from_uniform": lambda law, space, x: kl_divergence(space.uniform(x), law),
    "kl_to_itself": lambda law, space, x: kl_divergence(law, law),
    "mean": lambda law, space, x: law.mean,
    "mode": lambda law, space, x: law.mode,
    "variance": lambda law, space, x: law.variance,
    "covariance_matrix": lambda law, space, x: law.covariance_matrix,
    "rsample": lambda law, space, x: law.rsample(),
}


class Entry(NamedTuple):
    build: Callable
    space: Space = SPHERE
    lacks: tuple[str, ...] = ()  # names in `PARTS`; asking for one must raise
    has_parameters: bool = True


def _uniform(vector, scalar):
    law = tv.SphericalUniform(vector.shape[-1], dtype=vector.dtype, device=vector.device)
    return law.expand(scalar.shape)


def _matrix(law, space):
    lacks = "rsample", "variance", "covariance_matrix"
    return Entry(lambda v, s: law(v * s.exp()[..., None, None]), space, lacks)


LAWS = {
    "vmf": Entry(lambda v, s: tv.VonMisesFisher(normalize(v, dim=-1), s.exp())),
    "natural": Entry(lambda v, s: tv.VonMisesFisher.from_natural(v * s.exp()[..., None])),
    "uniform": Entry(_uniform, has_parameters=False),
    "frames": _matrix(tv.MatrixVonMisesFisher, FRAMES),
    "rotations": _matrix(tv.MatrixFisherSO3, ROTATIONS),
}
