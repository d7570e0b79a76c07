"""The supports of the matrix laws, with maps onto them for `transform_to` and `biject_to`."""

import math
from typing import Self

import torch
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints, transform_to

from .._geometry import log_area
from .._precision import UNIT_LENGTH_TOLERANCE, precise, result_dtype
from ._autodiff import Nearest

__all__ = ["frames", "rotations"]


class _Frames(constraints.Constraint):
    """Matrices with orthonormal columns, to within the rounding of any dtype."""

    event_dim = 2
    name, definition = "frames", "orthonormal columns"

    def check(self, value: Tensor) -> Tensor:
        value = precise(value)
        error = value.mT @ value - torch.eye(value.shape[-1], device=value.device)
        return (error.abs() <= UNIT_LENGTH_TOLERANCE).flatten(-2).all(-1)

    def log_volume(self, rows: int, columns: int) -> float:
        return sum([log_area(rows - column) for column in range(columns)])


class _Rotations(_Frames):
    """3 x 3 frames of determinant +1."""

    name, definition = "rotations", "orthonormal columns and determinant +1"

    def check(self, value: Tensor) -> Tensor:
        if value.shape[-2:] != (3, 3):
            return value.new_zeros(value.shape[:-2], dtype=torch.bool)
        first, second, third = precise(value).unbind(-1)
        return super().check(value) & ((torch.linalg.cross(first, second) * third).sum(-1) > 0)

    def log_volume(self, rows: int, columns: int) -> float:
        return math.log(8 * math.pi**2)


frames, rotations = _Frames(), _Rotations()


class _Projection(Transform):
    """The nearest frame or rotation to any matrix.

    It is many to one. It maps a standard normal matrix to a uniform point, so with that density,
    times the volume, in the place of a Jacobian, a sampler in the ambient space has the right law.
    """

    domain = constraints.independent(constraints.real, 2)
    codomain: _Frames

    def __init__(self, codomain: _Frames, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.codomain = codomain

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Projection) and other.codomain.name == self.codomain.name

    def with_cache(self, cache_size: int = 1) -> Self:
        return type(self)(self.codomain, cache_size)

    def _call(self, x: Tensor) -> Tensor:
        is_rotation = self.codomain.name == "rotations"
        if x.dim() < 2 or x.size(-2) < x.size(-1) or (is_rotation and x.shape[-2:] != (3, 3)):
            raise ValueError(f"a tensor of shape {tuple(x.shape)} cannot hold {self.codomain.name}")
        return Nearest.apply(precise(x), self.codomain.name).to(x.dtype)

    def _inverse(self, y: Tensor) -> Tensor:
        return y.clone()  # `pyro.param` would otherwise train the caller's tensor in place.

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        log_normal = -(precise(x).square() + math.log(2 * math.pi)).sum((-2, -1)) / 2
        return (log_normal + self.codomain.log_volume(*x.shape[-2:])).to(result_dtype(x.dtype))


for _registry in (transform_to, biject_to):
    _registry.register(_Frames, _Projection)
    _registry.register(_Rotations, _Projection)
