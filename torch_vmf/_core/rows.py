"""Ops on one vector a row, which may have any finite length."""

import torch
from torch import Tensor

from .._backends.choice import with_kernels
from .._tensors.chunks import in_chunks
from .._tensors.geometry import across, direction_or_zero, length, row_dot, unit
from .._tensors.precision import to_widest, widest_dtype
from .op import Gradients, Needs, Op, Scalars, Vectors, scale_gradient


def normalized(vector: Tensor) -> Tensor:
    """Unit vectors, in the vector's dtype."""
    return Scale.apply(vector, vector.new_ones(()), True)


def _direction_pullback(grad: Tensor, vector: Tensor) -> Tensor:
    """Of the map to unit vectors. A row with no direction gives NaN, or 0 for a zero cotangent."""
    mu, length = direction_or_zero(vector)
    lacks = (mu == 0).all(-1, keepdim=True) & (grad != 0).any(-1, keepdim=True)
    return across(grad, mu) / length * torch.where(lacks, torch.nan, 1.0)


class Length(Op, name="direction_Length"):
    """In the widest dtype. It is NaN where an entry is not finite. Zero has a gradient of zero."""

    vector: Vectors

    def forward(self) -> Tensor:
        return lengths(self.vector)

    def fake(self) -> Tensor:
        return self.empty(dtype=widest_dtype(self.vector.device))

    def pullback(self, grad: Tensor, needs: Needs) -> Gradients:
        return (grad.unsqueeze(-1) * direction_or_zero(self.vector)[0],)


class Scale(Op, name="direction_Scale"):
    """Each vector, or with `normalize` its direction, times a factor, in the vector's dtype.

    Without `normalize` a factor of zero gives zero even for NaN, as a cotangent must.
    """

    vector: Vectors
    factor: Scalars
    normalize: bool

    def forward(self) -> Tensor:
        return scale(self.vector, self.factor, self.normalize)

    def fake(self) -> Tensor:
        return self.empty(self.vector.shape[-1])

    def pullback(self, grad: Tensor, needs: Needs) -> Gradients:
        grad, vector, grad_vector, grad_factor = to_widest(grad), self.vector, None, None
        if needs[0]:
            pull = scale_gradient(grad, to_widest(self.factor).unsqueeze(-1))
            grad_vector = _direction_pullback(pull, vector) if self.normalize else pull
        if needs[1]:
            rows = direction_or_zero(vector)[0] if self.normalize else to_widest(vector)
            grad_factor = scale_gradient(grad, rows).sum(-1)
        return grad_vector, grad_factor


class CoordinateVariance(Op, name="direction_CoordinateVariance"):
    """Of a law with these variances along the vector and across it, in the vector's dtype."""

    vector: Vectors
    along: Scalars
    across: Scalars

    def forward(self) -> Tensor:
        return coordinate_variance(*self.arguments)

    def fake(self) -> Tensor:
        return self.empty(self.vector.shape[-1])

    def pullback(self, grad: Tensor, needs: Needs) -> Gradients:
        grad, mu = to_widest(grad), direction_or_zero(self.vector)[0]
        pull = scale_gradient(grad, 2 * (self.along - self.across).unsqueeze(-1)) * mu
        return (
            _direction_pullback(pull, self.vector) if needs[0] else None,
            row_dot(grad, mu * mu).squeeze(-1),
            row_dot(grad, 1 - mu * mu).squeeze(-1),
        )


@with_kernels("numba", "triton")
def lengths(vector: Tensor) -> Tensor:
    sizes = in_chunks(length, 24 * vector.shape[-1], 1, vector).squeeze(-1).contiguous()
    # Only an infinite entry overflows a row that was widened. In any other it has given NaN.
    is_widened = sizes.dtype == torch.float64 != vector.dtype
    return sizes.nan_to_num(*[torch.nan] * 3) if is_widened else sizes.detach()  # no view


@with_kernels("numba", "triton")
def scale(vector: Tensor, factor: Tensor, normalize: bool) -> Tensor:
    factor = to_widest(factor).unsqueeze(-1)
    scaled = unit(vector) * factor if normalize else (vector * factor).masked_fill_(factor == 0, 0)
    return scaled.to(vector.dtype).contiguous()


@with_kernels("numba")
def coordinate_variance(vector: Tensor, along: Tensor, across: Tensor) -> Tensor:
    squares = unit(vector).square()
    # 1 - squares would cancel where the vector is near an axis.
    dominant = squares > 0.75
    others = torch.where(dominant, squares.masked_fill(dominant, 0).sum(-1, True), 1 - squares)
    variance = across.unsqueeze(-1) * others + along.unsqueeze(-1) * squares
    return variance.to(vector.dtype).contiguous()


@with_kernels("numba")
def in_ranges(
    vector: Tensor, scalars: Tensor | None, lengths: tuple[float, float], is_signed: bool
) -> bool:
    """Whether a kernel has found all lengths in their range, and all scalars finite.

    Unless `is_signed`, none may be negative. Plain torch leaves the question open.
    """
    return False
