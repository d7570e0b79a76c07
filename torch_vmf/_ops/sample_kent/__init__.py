"""Exact Kent samples in the coordinates of their frame, with an unbiased pathwise gradient.

The last axis of `parameters` holds the concentration, which is not negative, and the ovalness.
"""

from functools import partial

from torch import Tensor

from ..._numerics.float64 import in_float64, seeded_generator
from ..._stop_gradient import stop_gradient
from ..core import Gradients, Needs, Op, Scalars, Vectors
from ..limits import forbid_derivative
from . import portable, velocity

_NO_SECOND_DERIVATIVE = "samples have no second derivative in the concentration or the ovalness"


class SampleKent(Op, name="sample_kent_SampleKent"):
    """A unit vector for each entry of `rows`, which gives only its shape."""

    parameters: Vectors
    rows: Scalars
    seed: Scalars
    waits = keeps_result = True

    def forward(self) -> Tensor:
        draw = partial(portable.draw, self.rows.shape, seeded_generator(self.seed))
        return in_float64(draw, self.parameters)

    def fake(self) -> Tensor:
        return self.empty(3)

    def pullback(self, grad: Tensor, needs: Needs, x: Tensor) -> Gradients:
        jacobian = Velocity.apply(stop_gradient(self.parameters), stop_gradient(x))
        gradient = (jacobian * grad[..., None, :]).sum(-1)
        return (forbid_derivative(gradient, self.parameters, _NO_SECOND_DERIVATIVE),)


class Velocity(Op, name="sample_kent_Velocity"):
    """dx / d parameters, of shape (..., 2, 3)."""

    parameters: Vectors
    x: Vectors
    waits = True

    def forward(self) -> Tensor:
        return in_float64(velocity.along_parameters, self.parameters, self.x)

    def fake(self) -> Tensor:
        return self.empty(2, 3)
