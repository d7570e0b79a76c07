"""Products in whose gradients a cotangent of zero gives zero, even beside NaN.

A padded row has no direction, so its values are NaN. When a loss drops that row, torch's own
product would still send 0 * NaN to every parameter that the rows share.
"""

import torch
from torch import Tensor

from .._runtime.primitives import Real, where
from .._torch_internals import can_read_values
from .core import Gradients, Needs, Op, Scalars, is_differentiated, scale_gradient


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
