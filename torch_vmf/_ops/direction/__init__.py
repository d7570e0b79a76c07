"""Ops on one vector a row, which may have any finite length."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._geometry import across, broadcast_shape, direction_or_zero, row_dot
from ..._precision import precise_dtype, upcast
from ..._runtime.backends import dispatch
from ..core import Gradients, Op, scale_gradient


def normalized(vector: Tensor) -> Tensor:
    """Unit vectors, in the vector's dtype."""
    return Scale.apply(vector, vector.new_ones(()), True)


def _like_rows(vector: Tensor, *scalars: Tensor) -> Tensor:
    shape = vector.shape[:-1]
    for scalar in scalars:
        shape = broadcast_shape(shape, scalar.shape)
    return vector.new_empty((*shape, vector.shape[-1]))


def _direction_pullback(grad: Tensor, vector: Tensor) -> Tensor:
    """Of the map to unit vectors. A row with no direction gives NaN, or 0 for a zero cotangent."""
    mu, length = direction_or_zero(vector)
    lacks = (mu == 0).all(-1, keepdim=True) & (grad != 0).any(-1, keepdim=True)
    return across(grad, mu) / length * torch.where(lacks, torch.nan, 1.0)


class Length(Op):
    """In the precise dtype. It is NaN where an entry is not finite. Zero has a gradient of zero."""

    name = "direction_Length"
    schema = "(Tensor vector) -> Tensor"
    event_ranks = (1,)

    @staticmethod
    def forward(vector: Tensor) -> Tensor:
        return dispatch(__name__, "lengths", vector, vector)

    @staticmethod
    def fake(vector: Tensor) -> Tensor:
        return vector.new_empty(vector.shape[:-1], dtype=precise_dtype(vector.device))

    @staticmethod
    def pullback(grad: Tensor, needs: Sequence[bool], vector: Tensor) -> Gradients:
        return (grad.unsqueeze(-1) * direction_or_zero(vector)[0],)


class Scale(Op):
    """Each vector, or with `normalize` its direction, times a factor, in the vector's dtype.

    Without `normalize` a factor of zero gives zero even for NaN, as a cotangent must.
    """

    name = "direction_Scale"
    schema = "(Tensor vector, Tensor factor, bool normalize) -> Tensor"
    event_ranks = 1, 0

    @staticmethod
    def forward(vector: Tensor, factor: Tensor, normalize: bool) -> Tensor:
        return dispatch(__name__, "scale", vector, vector, factor, normalize)

    @staticmethod
    def fake(vector: Tensor, factor: Tensor, normalize: bool) -> Tensor:
        return _like_rows(vector, factor)

    @staticmethod
    def pullback(
        grad: Tensor, needs: Sequence[bool], vector: Tensor, factor: Tensor, normalize: bool
    ) -> Gradients:
        grad, grad_vector, grad_factor = upcast(grad), None, None
        if needs[0]:
            grad_vector = scale_gradient(grad, upcast(factor).unsqueeze(-1))
            grad_vector = _direction_pullback(grad_vector, vector) if normalize else grad_vector
        if needs[1]:
            scaled = direction_or_zero(vector)[0] if normalize else upcast(vector)
            grad_factor = scale_gradient(grad, scaled).sum(-1)
        return grad_vector, grad_factor


class CoordinateVariance(Op):
    """Of a law with these variances along the vector and across it, in the vector's dtype."""

    name = "direction_CoordinateVariance"
    schema = "(Tensor vector, Tensor along, Tensor across) -> Tensor"
    event_ranks = 1, 0, 0

    @staticmethod
    def forward(vector: Tensor, along: Tensor, across: Tensor) -> Tensor:
        return dispatch(__name__, "coordinate_variance", vector, vector, along, across)

    @staticmethod
    def fake(vector: Tensor, along: Tensor, across: Tensor) -> Tensor:
        return _like_rows(vector, along, across)

    @staticmethod
    def pullback(
        grad: Tensor, needs: Sequence[bool], vector: Tensor, along: Tensor, across: Tensor
    ) -> Gradients:
        grad, mu = upcast(grad), direction_or_zero(vector)[0]
        pull = scale_gradient(grad, 2 * (along - across).unsqueeze(-1)) * mu
        return (
            _direction_pullback(pull, vector) if needs[0] else None,
            row_dot(grad, mu * mu).squeeze(-1),
            row_dot(grad, 1 - mu * mu).squeeze(-1),
        )
