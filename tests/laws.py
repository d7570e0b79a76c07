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
VARIANCES = "variance", "covariance_matrix"


class Entry(NamedTuple):
    build: Callable
    space: Space = SPHERE
    lacks: tuple[str, ...] = ()  # names in `PARTS`; asking for one must raise
    has_parameters: bool = True
    largest: float = 1e12  # the largest exp(scalar) in the law's range
    backends: tuple[str, ...] = ("auto",)


def _uniform(vector, scalar):
    law = tv.SphericalUniform(vector.shape[-1], dtype=vector.dtype, device=vector.device)
    return law.expand(scalar.shape)


def _matrix(law, space):
    return Entry(
        lambda v, s: law(v * s.exp()[..., None, None]), space, ("rsample", *VARIANCES), largest=9e5
    )


def _directed(law, *args):
    return lambda v, s: law(normalize(v, dim=-1), s.exp(), *args)


def _mixture(vector, scalar):
    loc = normalize(torch.stack([vector, vector.roll(1, -1)], -2), dim=-1)
    logits = torch.stack([scalar.tanh(), -scalar.tanh()], -1)
    return tv.VonMisesFisherMixture(logits, loc, torch.stack([scalar, scalar - 1], -1).exp())


def _soft_step(u):
    return u.sigmoid().log()


BOTH = "auto", "portable"  # Laws that only place their angles share the ops that these cover.
ONE_WAY = "kl_from_uniform", "kl_to_itself"
LAWS = {
    "vmf": Entry(_directed(tv.VonMisesFisher), backends=BOTH),
    "natural": Entry(
        lambda v, s: tv.VonMisesFisher.from_natural(v * s.exp()[..., None]), backends=BOTH
    ),
    "uniform": Entry(_uniform, has_parameters=False, backends=BOTH),
    "power": Entry(_directed(tv.PowerSpherical), lacks=ONE_WAY),
    "saw": Entry(_directed(tv.Saw, _soft_step), lacks=ONE_WAY),
    "mixture": Entry(_mixture, lacks=tuple(sorted(PARTS.keys() - {"mean", *VARIANCES}))),
    "frames": _matrix(tv.MatrixVonMisesFisher, FRAMES),
    "rotations": _matrix(tv.MatrixFisherSO3, ROTATIONS),
}
