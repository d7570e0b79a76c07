"""Products in whose gradients a cotangent of zero gives zero, even beside NaN.

A padded row has no direction, so its values are NaN. When a loss drops that row, torch's own
product would still send 0 * NaN to every parameter that the rows share.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._runtime.primitives import Real, where
from .core import Gradients, Op, is_differentiated, scale_gradient
from .limits import can_sync


def multiply(first: Tensor, second: Tensor) -> Tensor:
    return Multiply.apply(first, second) if is_differentiated(first, second) else first * second


def fused_scale_gradient(grad: Tensor, derivative: Tensor) -> Tensor:
    """`scale_gradient` in fewer steps, where it will not be differentiated."""
    product = grad * derivative
    if can_sync(product) and product.equal(product):  # It holds no NaN.
        return product
    return product.masked_fill(grad.logical_not(), 0)


def scaled(grad: Real, derivative: Real) -> Real:
    """The same as a formula."""
    return where(grad == 0, 0.0, grad * derivative)


class Multiply(Op):
    name = "multiply_Multiply"
    schema = "(Tensor first, Tensor second) -> Tensor"
    event_ranks = 0, 0

    @staticmethod
    def forward(first: Tensor, second: Tensor) -> Tensor:
        dtype = torch.promote_types(first.dtype, second.dtype)  # whatever their ranks
        return (first.to(dtype) * second.to(dtype)).contiguous()

    @staticmethod
    def pullback(grad: Tensor, needs: Sequence[bool], first: Tensor, second: Tensor) -> Gradients:
        return (
            scale_gradient(grad, second) if needs[0] else None,
            scale_gradient(grad, first) if needs[1] else None,
        )
