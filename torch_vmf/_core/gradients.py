"""Derivatives that are unknown, and gradients beside bad rows.

A bad row, such as padding, gives NaN in its own place and must not reach other rows' gradients.
Autograd multiplies a cotangent of zero by NaN, and then sums over rows. So bad rows are replaced by
harmless ones on the way in, and their results become NaN on the way out.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._backends.primitives import Real, where
from .._tensors.geometry import row_dot
from .._tensors.precision import least_square
from .._tensors.torch_internals import can_read_values
from .op import Gradients, Needs, Op, Scalars, is_differentiated, scale_gradient


def limit_derivatives(tensor: Tensor, orders: int | Tensor, message: str) -> Tensor:
    """The same values, which can be differentiated `orders` times. Once more raises `message`.

    A tensor gives each entry its own limit. Past it, the derivative is NaN where raising would mean
    waiting for a device.
    """
    if not is_differentiated(tensor):
        return tensor
    if isinstance(orders, Tensor):
        return Limit.apply(tensor, orders, 0, message)
    return Limit.apply(tensor, None, orders, message)


class Limit(Op, name="Limit"):
    tensor: Scalars
    entry_orders: Scalars | None
    orders: int
    message: str

    def forward(self) -> Tensor:
        return self.tensor.expand(self.batch_shape()).clone(memory_format=torch.contiguous_format)

    def pullback(self, grad: Tensor, needs: Needs) -> Gradients:
        left = self.orders if self.entry_orders is None else self.entry_orders
        if left < 1 if isinstance(left, int) else can_read_values(left) and (left < 1).any():
            raise NotImplementedError(self.message)
        if isinstance(left, Tensor):
            grad = scale_gradient(grad, torch.where(left < 1, math.nan, 1.0))
        return (_tied(grad, limit_derivatives(self.tensor, left - 1, self.message)),)


def forbid_derivative(value: Tensor, of: Tensor, message: str) -> Tensor:
    """The same values, whose derivative in `of` raises `message`. The two broadcast."""
    return _tied(value, limit_derivatives(of, 0, message))


def _tied(value: Tensor, other: Tensor) -> Tensor:
    """As a factor, `other` is also reached by the derivatives of a gradient's transpose."""
    return value * (1 + 0 * other.nan_to_num(0, 0, 0)) if is_differentiated(other) else value


class Masked(NamedTuple):
    """Harmless values, and which rows of the batch are the given ones. None stands for all."""

    values: Tensor
    is_valid: Tensor | None


def finite_rows(rows: Tensor, event_rank: int) -> Masked:
    """A row, which spans the last `event_rank` axes, is bad unless all of it is finite."""
    if can_read_values(rows) and rows.detach().sum().isfinite():
        return Masked(rows, None)
    return Masked(rows.nan_to_num(0, 0, 0), rows.isfinite().flatten(-event_rank).all(-1))


def mask_or_none(is_valid: Tensor) -> Tensor | None:
    """None if all rows are valid, and that can be seen with no wait."""
    return None if can_read_values(is_valid) and is_valid.all() else is_valid


def replace_rows(rows: Tensor, is_valid: Tensor, event_rank: int, fill: float) -> Masked:
    if mask_or_none(is_valid) is None:
        return Masked(rows, None)
    return Masked(rows.where(is_valid[(..., *[None] * event_rank)], fill), is_valid)


def directions(vectors: Tensor) -> Masked:
    """Unit vectors. One that is zero or not finite is bad."""
    square = row_dot(vectors, vectors)
    has_length = (square > least_square(square.dtype)) & (square < math.inf)
    vectors, is_valid = replace_rows(vectors, has_length[..., 0], event_rank=1, fill=1)
    if is_valid is not None:
        square = row_dot(vectors, vectors)
    return Masked(vectors * square.rsqrt(), is_valid)


def all_of(*masks: Tensor | None) -> Tensor | None:
    joint = None
    for mask in masks:
        if mask is not None:
            joint = mask if joint is None else joint & mask
    return joint


def nan_unless(result: Tensor, *masks: Tensor | None, event_rank: int = 0) -> Tensor:
    """NaN in the rows where a mask is false."""
    mask = all_of(*masks)
    return result if mask is None else NanUnless.apply(result, mask[(..., *[None] * event_rank)])


class NanUnless(Op, name="masking_NanUnless"):
    result: Scalars
    is_valid: Scalars

    def forward(self) -> Tensor:
        return self.result.where(self.is_valid, math.nan).contiguous()

    def pullback(self, grad: Tensor, needs: Needs) -> Gradients:
        return (scale_gradient(grad, torch.where(self.is_valid, 1.0, math.nan)),)


def multiply(first: Tensor, second: Tensor) -> Tensor:
    return Multiply.apply(first, second) if is_differentiated(first, second) else first * second


def fused_scale_gradient(grad: Tensor, derivative: Tensor) -> Tensor:
    """`scale_gradient` in fewer steps, where it will not be differentiated."""
    product = grad * derivative
    if can_read_values(product) and product.equal(product):  # It holds no NaN.
        return product
    return product.masked_fill(grad.logical_not(), 0)


def scaled(grad: Real, derivative: Real) -> Real:
    """The same as a formula."""
    return where(grad == 0, 0.0, grad * derivative)


class Multiply(Op, name="multiply_Multiply"):
    first: Scalars
    second: Scalars

    def forward(self) -> Tensor:
        dtype = torch.promote_types(self.first.dtype, self.second.dtype)  # whatever their ranks
        return (self.first.to(dtype) * self.second.to(dtype)).contiguous()

    def pullback(self, grad: Tensor, needs: Needs) -> Gradients:
        return (
            scale_gradient(grad, self.second) if needs[0] else None,
            scale_gradient(grad, self.first) if needs[1] else None,
        )
