"""A family's angle, as t = tan(theta / 2): draws, and their implicit derivatives.

The angle keeps its quantile as the concentration moves. Differentiating the accepted proposal
instead would be biased.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor

from ..._geometry import broadcast_shape
from ..._precision import precise_dtype
from ..._runtime.backends import dispatch
from ..._runtime.binding import Choices
from ..._runtime.elementwise import Elementwise
from ..._runtime.tables import Table
from ..._stop_gradient import stop_gradient
from ..core import Gradients, Op, is_differentiated, new_seed, scale_gradient
from ..families import nodes_for, rule_for, specialize
from . import formulas

_ARGUMENTS = "(Tensor k, Tensor t, str family, int dim, ScalarType dtype)"


def draw_angle(
    k: Tensor, family: str, dim: int, dtype: torch.dtype, generator: Generator | None
) -> Tensor:
    """A value of t for each concentration, as accurate as `dtype`."""
    t = DrawAngle.apply(stop_gradient(k), new_seed(k, generator), generator, family, dim, dtype)
    return ImplicitAngle.apply(k, t, family, dim, dtype) if is_differentiated(k) else t


def _new_precise(k: Tensor, t: Tensor) -> Tensor:
    return t.new_empty(broadcast_shape(k.shape, t.shape), dtype=precise_dtype(t.device))


def derivative_rule(
    family: str, dim: int, dtype: torch.dtype
) -> tuple[tuple[Table, Table], Choices]:
    """The constants and the choices of a kernel that computes dy/dk as accurately as `dtype`."""
    tables = rule_for(family, dim, dtype), nodes_for(family, dim, dtype)
    is_singular = family == "power" and dim == 2  # at the mode, which float32 cannot resolve
    return tables, specialize(family, dim, torch.float64 if is_singular else dtype)


@functools.lru_cache(maxsize=256)
def _kernel(order: int, family: str, dim: int, dtype: torch.dtype, out: torch.dtype) -> Elementwise:
    formula = formulas.first_derivative if order == 1 else formulas.second_derivatives
    tables, choices = derivative_rule(family, dim, dtype if order == 1 else out)
    return Elementwise(formula, tables, out, picks=range(order), choices=choices, cost=40)


class DrawAngle(Op):
    name = "angle_DrawAngle"
    schema = (
        "(Tensor k, Tensor seed, Generator? generator, str family, int dim, ScalarType dtype)"
        " -> Tensor"
    )
    event_ranks = 0, 0
    is_random = True

    @staticmethod
    def forward(k: Tensor, *args: Any) -> Tensor:
        return dispatch(__name__, "draw", k, k, *args)

    @staticmethod
    def fake(k: Tensor, *args: Any) -> Tensor:
        return k.new_empty(k.shape, dtype=args[-1])


class ImplicitAngle(Op):
    """A value of t that has been found, as a function of k."""

    name = "angle_ImplicitAngle"
    schema = _ARGUMENTS + " -> Tensor"
    event_ranks = 0, 0
    keeps_result = True

    @staticmethod
    def forward(k: Tensor, t: Tensor, *_: Any) -> Tensor:
        return t.expand(broadcast_shape(k.shape, t.shape)).clone(
            memory_format=torch.contiguous_format
        )

    @staticmethod
    def pullback(
        grad: Tensor, needs: Sequence[bool], k: Tensor, _: Tensor, *args: Any
    ) -> Gradients:
        *constants, t = args
        return (scale_gradient(grad, t * AngleDerivative.apply(k, t, *constants)),)


class AngleDerivative(Op):
    """dy/dk, which is dtheta/dk over sin(theta). It is precise, and as exact as `dtype`."""

    name = "angle_AngleDerivative"
    schema = _ARGUMENTS + " -> Tensor"
    event_ranks = 0, 0

    @staticmethod
    def forward(k: Tensor, t: Tensor, family: str, dim: int, dtype: torch.dtype) -> Tensor:
        return _kernel(1, family, dim, dtype, precise_dtype(t.device))(k, t)[0]

    @staticmethod
    def fake(k: Tensor, t: Tensor, *_: Any) -> Tensor:
        return _new_precise(k, t)

    @staticmethod
    def pullback(
        grad: Tensor, needs: Sequence[bool], k: Tensor, t: Tensor, *args: Any
    ) -> Gradients:
        if args[0] == "given":
            return (scale_gradient(grad, -1 / k.square()),)
        return [scale_gradient(grad, part) for part in SecondAngleDerivatives.apply(k, t, *args)]


class SecondAngleDerivatives(Op):
    name = "angle_SecondAngleDerivatives"
    schema = _ARGUMENTS + " -> (Tensor, Tensor)"
    event_ranks = 0, 0
    no_derivative = "samples, quantiles and tails have no third derivative in the concentration"

    @staticmethod
    def forward(k: Tensor, t: Tensor, family: str, dim: int, dtype: torch.dtype) -> tuple:
        return tuple(_kernel(2, family, dim, dtype, precise_dtype(t.device))(k, t))

    @staticmethod
    def fake(k: Tensor, t: Tensor, *_: Any) -> tuple:
        return _new_precise(k, t), _new_precise(k, t)
