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


def _matrices(law, event_shape, uniform):
    return Space(
        event_shape,
        lambda *shape: transform_to(law.support)(torch.randn(shape, dtype=torch.float64)),
        uniform,
        lambda x: law(torch.ones_like(x).tril()),
    )


SPHERE = Space(
    lambda dim: (dim,),
    truth.directions,
    lambda x: tv.SphericalUniform(x.shape[-1], dtype=x.dtype, device=x.device),
    lambda x: tv.VonMisesFisher(torch.ones_like(x) / x.shape[-1] ** 0.5, 3.0),
)
AXES = SPHERE._replace(other=lambda x: tv.Bingham(torch.ones_like(x).diag_embed().cumsum(-1)))
ROUND_AXES = SPHERE._replace(other=lambda x: tv.Watson.from_direction(torch.ones_like(x), -3.0))
ORDINARY_SPHERE = SPHERE._replace(
    event_shape=lambda dim: (3,),
    other=lambda x: tv.Kent(torch.ones_like(x).diag_embed().roll(1, -1), 3.0, 2.0),
)
FRAMES = _matrices(
    tv.MatrixVonMisesFisher,
    lambda dim: (dim, 2),
    lambda x: tv.StiefelUniform(*x.shape[-2:], dtype=x.dtype, device=x.device),
)
ROTATIONS = _matrices(
    tv.MatrixFisherSO3, lambda dim: (3, 3), lambda x: tv.MatrixFisherSO3(torch.zeros_like(x))
)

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


def _uniform_frames(matrix, scalar):
    law = tv.StiefelUniform(*matrix.shape[-2:], dtype=matrix.dtype, device=matrix.device)
    return law.expand(scalar.shape)


def _matrix(law, space, *lacks):
    build = lambda v, s: law(v * s.exp()[..., None, None])
    return Entry(build, space, (*lacks, *VARIANCES), largest=9e5)


def _watson(vector, scalar):
    """It is a girdle at the smaller scalars."""
    return tv.Watson(normalize(vector, dim=-1), scalar.exp() - 1)


def _bingham(vector, scalar):
    """Its matrix is not symmetric, and all its eigenvalues but two tie.

    Rounding then picks the eigenvectors, and with them a seed's samples. So the axis avoids
    `normalize`, which rounds differently once it is decomposed.
    """
    axis = vector / (vector * vector).sum(-1, keepdim=True).sqrt()
    return tv.Bingham((scalar.exp()[..., None] * axis)[..., None] * axis.roll(1, -1)[..., None, :])


def _kent(vector, scalar):
    """Its frame is a reflection. It is bimodal at the larger scalars."""
    normal = normalize(vector.double() if vector.dtype.itemsize == 2 else vector, dim=-1)
    eye = torch.eye(3, dtype=normal.dtype, device=normal.device)
    frame = (eye - 2 * normal[..., None] * normal[..., None, :]).to(vector.dtype)
    return tv.Kent(frame, scalar.exp(), scalar.exp() * (scalar / 2 + 0.5).tanh())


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
    "power": Entry(_directed(tv.PowerSpherical), lacks=("kl_from_uniform",)),
    "cauchy": Entry(_directed(tv.SphericalCauchy)),
    "saw": Entry(_directed(tv.Saw, _soft_step), lacks=ONE_WAY),
    "mixture": Entry(_mixture, lacks=tuple(sorted(PARTS.keys() - {"mean", "mode", *VARIANCES}))),
    "watson": Entry(_watson, ROUND_AXES),
    "bingham": Entry(_bingham, AXES, largest=1e8),
    "kent": Entry(_kent, ORDINARY_SPHERE, largest=8e13),  # bfloat16 rounds log(1e14) up.
    "stiefel": Entry(_uniform_frames, FRAMES, ("covariance_matrix",), has_parameters=False),
    "frames": _matrix(tv.MatrixVonMisesFisher, FRAMES, "rsample"),
    "rotations": _matrix(tv.MatrixFisherSO3, ROTATIONS),
}
