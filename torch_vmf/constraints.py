"""The constraint to the sphere, and the transforms that let optimisers and samplers reach it.

`transform_to(sphere)` normalises a vector, for optimisers. `biject_to(sphere)` also keeps its
length as an auxiliary variable, for samplers and Gaussian guides.

>>> torch.distributions.transform_to(sphere)(torch.tensor([3.0, 4.0]))
tensor([0.6000, 0.8000])
"""

import math
import operator
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import Transform, biject_to, transform_to
from torch.distributions.constraints import Constraint, real_vector
from torch.linalg import vector_norm

from ._tensors.geometry import unit
from ._tensors.precision import (
    UNIT_LENGTH_TOLERANCE,
    cast,
    is_capturing,
    result_dtype,
    widest_dtype,
)
from ._tensors.stop_gradient import stop_gradient
from ._tensors.torch_internals import can_read_values, is_plain

__all__ = ["sphere"]

# The auxiliary length's mean square is the dimension plus this. Pyro adds about 1e-4 to each
# variance in the mass matrix of NUTS, which swamps those of a tight direction on a shorter vector.
# A longer vector would turn more slowly in SVI.
_EXTRA_SQUARE_LENGTH = 20

# The relative deviation that Laplace's method gives an auxiliary variable. It adds three times its
# square to a direction's variance. A smaller one would make the Hessian harder to invert.
_LAPLACE_DEVIATION = 0.02


class _Sphere(Constraint):
    """Unit vectors, to within the rounding of any dtype that they may have passed through."""

    event_dim = 1

    def check(self, value: Tensor) -> Tensor:
        length = vector_norm(value, dim=-1)
        return length.clamp(1 - UNIT_LENGTH_TOLERANCE, 1 + UNIT_LENGTH_TOLERANCE) == length

    def __reduce__(self) -> str:
        return "sphere"  # Copies and pickles come back as the one instance.


sphere = _Sphere()
"""Unit vectors along the last axis. A length within 2^-6 of 1 passes, to allow for rounding."""


class _Storable(Transform):
    """Versions of torch remember a transform's inverse in different ways, so it is made anew."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _inv=None)


class _Normalize(_Storable):
    """A vector's direction."""

    domain = real_vector
    codomain = sphere

    def with_cache(self, cache_size: int = 1) -> Self:
        return self if self._cache_size == cache_size else type(self)(cache_size)

    def _call(self, x: Tensor) -> Tensor:
        return self._project(_random_if_zero(x))

    def _project(self, x: Tensor) -> Tensor:
        _dimension(x)
        return cast(_apply_to_any(unit, x, dims=(-1,)), x.dtype)

    def _inverse(self, y: Tensor) -> Tensor:
        return self._call(y)  # Never `y` itself, which `pyro.param` would then train in place.


class _NormalizeWithRadius(_Normalize):
    """Normalising as a change of variables, for samplers and Gaussian guides.

    No smooth bijection reaches the sphere, so the length r is kept as an auxiliary variable, with a
    scaled chi distribution. The "log-determinant" is the log of its density over r^(d-1). That
    leaves the direction's distribution and the model's evidence unchanged.
    """

    def _call(self, x: Tensor) -> Tensor:
        return self._project(x)  # Never at random, since guides invert a mean of zero at each step.

    def _inverse(self, y: Tensor) -> Tensor:
        return self._call(y) * _typical_length(_dimension(y))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return cast(_apply_to_any(_log_length_density, x, dims=(-1,)), result_dtype(x.dtype))


def _log_length_density(x: Tensor) -> Tensor:
    """The log of the auxiliary length's density at r = |x|, over r^(d-1)."""
    dim = _dimension(x)
    extra = _extra_degrees(dim)
    shape = (dim + extra) / 2  # of r^2, a gamma variable
    rate = shape / _typical_length(dim) ** 2
    length = vector_norm(x, dim=-1, dtype=widest_dtype(x.device))
    log_constant = math.log(2) + shape * math.log(rate) - math.lgamma(shape)
    log_length = length.log()
    return extra * log_length - rate * length.square() + log_constant + _pin(log_length)


def _pin(auxiliary: Tensor) -> Tensor:
    """Zero, with a gradient of zero and the curvature of a narrow normal log-density.

    NUTS and fitted Gaussians need a broad auxiliary variable, and see only values and gradients.
    Laplace's method sees the Hessian. It would fit the length r with a normal that reaches zero,
    and a step t across the direction turns it by t / r. The direction's posterior is the same for
    any density of r, so this gives the Hessian that of a narrow one.
    """
    return (auxiliary - stop_gradient(auxiliary)).square() * (-0.5 / _LAPLACE_DEVIATION**2)


def _typical_length(dim: int) -> float:
    return math.sqrt(dim + _EXTRA_SQUARE_LENGTH)


def _extra_degrees(dim: int) -> float:
    """How many more degrees of freedom the auxiliary length has than a normal vector's.

    They keep NUTS from the origin, where the direction jumps. But they make the density a shell,
    and a Gaussian guide that settles on one side of it is overconfident. With this many, the 95%
    cap of the best diagonal Gaussian holds 87% or more of a von Mises-Fisher posterior. One more
    would leave 78% on the circle.
    """
    return math.sqrt(2 * dim)


def _random_if_zero(x: Tensor) -> Tensor:
    """Pyro's default initialisers project a constant zero, which says nothing of its site.

    Only a draw can start two sites apart, as the components of a mixture need.
    """
    if x.requires_grad or not x.is_floating_point() or not is_plain(x) or is_capturing(x.device):
        return x
    return x if x.any() else torch.randn_like(x)


def _apply_to_any(function: Callable[[Tensor], Tensor], x: Tensor, dims: tuple[int, ...]) -> Tensor:
    """Apply a function of finite, nonzero vectors or matrices, which lie along `dims`, to any.

    Parameters often start at zero, so each zero of a batch stands for a point of its own. One that
    is not finite, such as padding, gives NaN with a gradient of zero.
    """
    largest = vector_norm(x.detach(), math.inf, dim=dims, keepdim=True)
    finite = largest < math.inf
    usable = finite & (largest > 0)
    if can_read_values(usable) and usable.all():
        return function(x)
    result = function(torch.where(finite, x, 0).addcmul(~usable, _scattered_like(x)))
    return result.where(finite if result.dim() == x.dim() else finite.squeeze(dims), math.nan)


def _scattered_like(x: Tensor) -> Tensor:
    """Fixed numbers without a pattern, cos(n^2).

    Equal starts would never separate the components of a mixture, and an axis or the identity is
    often a stationary point.
    """
    places = torch.arange(x.numel(), dtype=widest_dtype(x.device), device=x.device)
    return places.square().cos().to(x.dtype).view(x.shape)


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
