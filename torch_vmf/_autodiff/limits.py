"""Guards for values that autograd can differentiate further than is right."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._kernels.ops import is_plain
from .rule import Rule, Underivable, is_differentiated


def is_free_to_read(*tensors: Tensor) -> bool:
    """Whether Python can branch on these values with no wait for a device or broken trace."""
    return is_plain(*tensors) and tensors[0].is_cpu


def differentiable_once(tensor: Tensor, message: str) -> Tensor:
    """The same values, whose second derivative raises `message`."""
    return Once.apply(tensor, message)


def limit_derivatives(tensor: Tensor, orders: Tensor, message: str) -> Tensor:
    """The same values, each with as many derivatives as `orders` says.

    The next one raises `message`, or is NaN where `orders` cannot be read.
    """
    return Limited.apply(tensor, orders, message)


class Once(Rule):
    tensors = 1

    @staticmethod
    def forward(tensor: Tensor, message: str) -> Tensor:
        return tensor.clone()

    @staticmethod
    def pullback(
        grad: Tensor, needs: Sequence[bool], tensor: Tensor, message: str
    ) -> tuple[Tensor]:
        if not is_differentiated(tensor):
            return (grad,)
        return (grad * (1 + 0 * Underivable.apply(tensor, message)),)


class Limited(Rule):
    tensors = 2

    @staticmethod
    def forward(tensor: Tensor, orders: Tensor, message: str) -> Tensor:
        return tensor.clone()

    @staticmethod
    def pullback(
        grad: Tensor, needs: Sequence[bool], tensor: Tensor, orders: Tensor, message: str
    ) -> tuple[Tensor]:
        if is_free_to_read(orders) and (orders < 1).any():
            raise NotImplementedError(message)
        if is_differentiated(tensor):
            grad = grad * (1 + 0 * Limited.apply(tensor, orders - 1, message))
        return (grad * torch.where(orders < 1, math.nan, 1.0),)
