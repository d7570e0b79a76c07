"""The constraint to the sphere, and the transforms that let optimisers and samplers reach it."""

import math
import operator
from typing import Self

import torch
from torch import Tensor
from torch.distributions import Transform, biject_to, transform_to
from torch.distributions.constraints import Constraint, real_vector

from ._precision import (
    UNIT_LENGTH_TOLERANCE,
    cast,
    least_square,
    precise,
    precise_dtype,
    result_dtype,
)

__all__ = ["sphere"]

# The radius has this many degrees of freedom more than a standard normal vector's. Without them the
# density peaks at the origin: a funnel in which NUTS diverges and Laplace's method collapses.
_EXTRA_DEGREES = 10


class _Sphere(Constraint):
    """Unit vectors, to within the rounding of any dtype that they may have passed through."""

    event_dim = 1

    def check(self, value: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(value, dim=-1)
        return length.clamp(1 - UNIT_LENGTH_TOLERANCE, 1 + UNIT_LENGTH_TOLERANCE) == length

    def __reduce__(self) -> str:
        return "sphere"  # Copies and pickles come back as the one instance.


sphere = _Sphere()


class _Normalize(Transform):
    """A vector's direction. Zero, where Pyro's initialisers start, has a generic one."""

    domain = real_vector
    codomain = sphere

    def with_cache(self, cache_size: int = 1) -> Self:
        return self if self._cache_size == cache_size else type(self)(cache_size)

    def _call(self, x: Tensor) -> Tensor:
        dim = _dimension(x)
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=precise_dtype(x.device))
        zero = length == 0
        start = _generic_matrix(dim, 1, length)[:, 0]
        return cast(x.addcmul(zero, start / start.norm()) / (length + zero), x.dtype)

    def _inverse(self, y: Tensor) -> Tensor:
        return self._call(y)  # Never `y` itself, which `pyro.param` would then train in place.


class _NormalizeWithRadius(_Normalize):
    """Normalising as a change of variables, for samplers and Gaussian guides.

    No smooth bijection reaches the sphere, so the length r is kept as an auxiliary variable, with
    a chi law of its own. The "log-determinant" is the log of that density over r^(d-1). Then the
    direction keeps its law, and the evidence its value.
    """

    def _inverse(self, y: Tensor) -> Tensor:
        return self._call(y) * math.sqrt(_dimension(y) + _EXTRA_DEGREES)  # A typical length.

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        half, square = (_dimension(x) + _EXTRA_DEGREES) / 2, precise(x).square().sum(-1)
        log_square = square.clamp(least_square(square.dtype)).log()
        result = (_EXTRA_DEGREES * log_square - square) / 2
        result = result - ((half - 1) * math.log(2) + math.lgamma(half))
        return cast(result, result_dtype(x.dtype))


def _generic_matrix(rows: int, columns: int, like: Tensor) -> Tensor:
    """A fixed start of full rank, and of determinant 1 if square, that no model singles out.

    An axis or the identity is often a stationary point, which no optimiser would leave.
    """
    places = torch.arange(rows * columns, dtype=like.dtype, device=like.device)
    below = places.square().cos().view(rows, columns).tril(-1)
    return below + torch.eye(rows, columns, dtype=like.dtype, device=like.device)


def _dimension(vectors: Tensor) -> int:
    dim = operator.index(vectors.size(-1)) if vectors.dim() else 0
    if dim < 2 or not vectors.is_floating_point():
        raise ValueError(
            "the sphere needs floating vectors with a last dimension of at least 2 (the circle), "
            f"not {vectors.dtype} of shape {tuple(vectors.shape)}"
        )
    return dim


transform_to.register(sphere, lambda _: _Normalize())
biject_to.register(sphere, lambda _: _NormalizeWithRadius())
