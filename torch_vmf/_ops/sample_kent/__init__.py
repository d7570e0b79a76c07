"""Exact Kent samples in the coordinates of their frame, with an unbiased pathwise gradient.

The last axis of `parameters` holds the concentration, which is not negative, and the ovalness.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ..._geometry import broadcast_shape
from ..._numerics.float64 import in_float64, seeded_generator
from ..._stop_gradient import stop_gradient
from ..core import Gradients, Op
from ..limits import limit_derivatives
from . import portable, velocity

_NO_SECOND_DERIVATIVE = "samples have no second derivative in the concentration or the ovalness"


class SampleKent(Op):
    """A unit vector for each entry of `rows`, which gives only its shape."""

    name = "sample_kent_SampleKent"
    schema = "(Tensor parameters, Tensor rows, Tensor seed) -> Tensor"
    event_ranks = 1, 0, 0
    waits = True
    is_random = keeps_result = True

    @staticmethod
    def forward(parameters: Tensor, rows: Tensor, seed: Tensor) -> Tensor:
        return in_float64(partial(portable.draw, rows.shape, seeded_generator(seed)), parameters)

    @staticmethod
    def fake(parameters: Tensor, rows: Tensor, seed: Tensor) -> Tensor:
        return parameters.new_empty((*rows.shape, 3))

    @staticmethod
    def pullback(grad: Tensor, needs: Sequence[bool], *args: Any) -> Gradients:
        parameters, _, _, x = args
        guard = 0 * limit_derivatives(parameters, 0, _NO_SECOND_DERIVATIVE)
        jacobian = Velocity.apply(stop_gradient(parameters), stop_gradient(x)) + guard[..., None]
        return ((jacobian * grad[..., None, :]).sum(-1),)


class Velocity(Op):
    """dx / d parameters, of shape (..., 2, 3)."""

    name = "sample_kent_Velocity"
    schema = "(Tensor parameters, Tensor x) -> Tensor"
    event_ranks = 1, 1
    waits = True

    @staticmethod
    def forward(parameters: Tensor, x: Tensor) -> Tensor:
        return in_float64(velocity.along_parameters, parameters, x)

    @staticmethod
    def fake(parameters: Tensor, x: Tensor) -> Tensor:
        return x.new_empty((*broadcast_shape(parameters.shape[:-1], x.shape[:-1]), 2, 3))
