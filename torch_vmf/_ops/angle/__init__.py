"""A family's angle, as t = tan(theta / 2): draws, and their implicit derivatives.

The angle keeps its quantile as the concentration moves. Differentiating the accepted proposal
instead would be biased.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Generator, Tensor

from ..._precision import precise_dtype
from ..._runtime.binding import Choices
from ..._runtime.elementwise import Elementwise
from ..._runtime.tables import Table
from ..._stop_gradient import stop_gradient
from ..core import (
    Gradients,
    KnownValue,
    Needs,
    Op,
    Scalars,
    is_differentiated,
    new_seed,
    scale_gradient,
)
from ..families import nodes_for, rule_for, specialize
from . import formulas, portable


def draw_angle(
    k: Tensor, family: str, dim: int, dtype: torch.dtype, generator: Generator | None
) -> Tensor:
    """A value of t for each concentration, as accurate as `dtype`."""
    t = DrawAngle.apply(stop_gradient(k), new_seed(k, generator), generator, family, dim, dtype)
    return ImplicitAngle.apply(k, t, family, dim, dtype) if is_differentiated(k) else t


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


class DrawAngle(Op, name="angle_DrawAngle"):
    k: Scalars
    seed: Scalars
    generator: Generator | None
    family: str
    dim: int
    dtype: torch.dtype

    def forward(self) -> Tensor:
        return portable.draw(*self.arguments)

    def fake(self) -> Tensor:
        return self.empty(dtype=self.dtype)


class _AtAngle(Op):
    k: Scalars
    t: Scalars
    family: str
    dim: int
    dtype: torch.dtype

    def derivatives(self, order: int) -> Sequence[Tensor]:
        wide = precise_dtype(self.t.device)
        return _kernel(order, self.family, self.dim, self.dtype, wide)(self.k, self.t)


class ImplicitAngle(_AtAngle, KnownValue, name="angle_ImplicitAngle"):
    """A value of t that has been found, as a function of k."""

    keeps_result = True

    def pullback(self, grad: Tensor, needs: Needs, t: Tensor) -> Gradients:
        dy_dk = AngleDerivative.apply(self.k, t, self.family, self.dim, self.dtype)
        return (scale_gradient(grad, t * dy_dk),)


class AngleDerivative(_AtAngle, name="angle_AngleDerivative"):
    """dy/dk, which is dtheta/dk over sin(theta). It is precise, and as exact as `dtype`."""

    def forward(self) -> Tensor:
        return self.derivatives(1)[0]

    def fake(self) -> Tensor:
        return self.empty(dtype=precise_dtype(self.t.device))

    def pullback(self, grad: Tensor, needs: Needs) -> Gradients:
        if self.family == "given":
            return (scale_gradient(grad, -1 / self.k.square()),)
        return [scale_gradient(grad, d) for d in SecondAngleDerivatives.apply(*self.arguments)]


class SecondAngleDerivatives(_AtAngle, name="angle_SecondAngleDerivatives"):
    outputs = 2
    no_derivative = "samples, quantiles and tails have no third derivative in the concentration"

    def forward(self) -> tuple:
        return tuple(self.derivatives(2))

    def fake(self) -> tuple:
        return tuple(self.empty(dtype=precise_dtype(self.t.device)) for _ in range(2))
