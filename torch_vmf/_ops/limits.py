"""The one way to say that a derivative is unknown."""

import math

import torch
from torch import Tensor

from .._torch_internals import can_read_values
from .core import (
    Gradients,
    Needs,
    Op,
    Scalars,
    is_differentiated,
    scale_gradient,
)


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
