"""The one way to say that a derivative is unknown."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._torch_internals import is_plain
from .core import Gradients, Op, is_differentiated, scale_gradient


def can_sync(*tensors: Tensor) -> bool:
    """Whether Python can branch on these values with no wait for a device or broken trace."""
    return is_plain(*tensors) and tensors[0].is_cpu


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


class Limit(Op):
    name = "limits_Limit"
    schema = "(Tensor tensor, Tensor? own_orders, int orders, str message) -> Tensor"
    event_ranks = 0, 0

    @staticmethod
    def forward(tensor: Tensor, own_orders: Tensor | None, orders: int, message: str) -> Tensor:
        if own_orders is not None:
            tensor = torch.broadcast_tensors(tensor, own_orders)[0]
        return tensor.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def pullback(
        grad: Tensor,
        needs: Sequence[bool],
        tensor: Tensor,
        own_orders: Tensor | None,
        orders: int,
        message: str,
    ) -> Gradients:
        left = orders if own_orders is None else own_orders
        if left < 1 if isinstance(left, int) else can_sync(left) and (left < 1).any():
            raise NotImplementedError(message)
        if isinstance(left, Tensor):
            grad = scale_gradient(grad, torch.where(left < 1, math.nan, 1.0))
        if is_differentiated(tensor):  # This ties the gradient to a node with one order less.
            grad = grad * (1 + 0 * limit_derivatives(tensor, left - 1, message).nan_to_num(0, 0, 0))
        return (grad,)
