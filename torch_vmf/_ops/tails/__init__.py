"""Tails, quantiles and moments of a family's angle. `variable` names a function of that angle."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..._precision import precise_dtype
from ..._runtime.binding import in_torch
from ..._runtime.elementwise import Elementwise
from ..._runtime.tables import Table
from ..._stop_gradient import stop_gradient
from ..angle import AngleDerivative
from ..core import Gradients, Needs, Op, Scalars, scale_gradient
from ..families import family_for, nodes_for, rule_for, specialize
from ..families.common import LOG_SINE_INTEGRAL
from ..normalizer import kernel, term
from . import formulas
from .formulas import Y

# With these steps in asinh(y), the trapezoidal rule is exact to rounding for the widest peak, at
# d = 2, and reaches 74 widths into its exponential tail.
_STEPS = [(n - 63.5) * 0.079 for n in range(128)]
_TRAPEZOIDS = Table([len(_STEPS), 0, *(f(step) for step in _STEPS for f in (math.sinh, math.cosh))])


@functools.lru_cache(maxsize=256)
def _kernels(
    formula: Any,
    family: str,
    dim: int,
    wide: torch.dtype,
    dtype: torch.dtype,
    results: int,
    *flags: int,
) -> tuple[Elementwise, Elementwise]:
    """The normaliser, which runs once for each concentration, and a formula on its table."""
    return kernel(family, dim, ("mean", "log_peak"), wide, wide), Elementwise(
        formula,
        (rule_for(family, dim, wide), nodes_for(family, dim, wide), *flags),
        dtype,
        picks=range(results),
        columns=(None, (0, 1)),
        choices=specialize(family, dim),
        cost={formulas.log_prob: 10, formulas.tail: 60, formulas.quantile: 150}[formula],
    )


def _run(
    formula: Any,
    k: Tensor,
    value: Tensor,
    family: str,
    dim: int,
    dtype: torch.dtype,
    *flags: int,
    results: int = 1,
) -> Sequence[Tensor]:
    wide = precise_dtype(k.device)
    normalizer, job = _kernels(formula, family, dim, wide, dtype, results, *map(int, flags))
    return job(k, normalizer(k)[0], value)


class _AtValue(Op):
    k: Scalars
    value: Scalars
    family: str
    dim: int
    dtype: torch.dtype
    variable: int

    def fake(self) -> Tensor:
        return self.empty(dtype=self.dtype)


def log_density(k: Tensor, y: Tensor, family: str, dim: int) -> Tensor:
    """Of a finite y, with two derivatives."""
    inside, statistic = y.clamp(-40, 40), in_torch(family_for(family, dim).statistic)(k, y)
    log_sine = -torch.log1p(2 * torch.sinh(inside / 2).square()) - (y - inside).abs()
    offset = (
        term("log_peak", k, dim, family=family)
        - rule_for(family, dim, y.dtype).values[LOG_SINE_INTEGRAL]
    )
    return (dim - 1) * log_sine + (offset - k * statistic)


class AngleLogProb(_AtValue, name="AngleLogProb"):
    """`formulas.log_prob`. It has no derivative."""

    log2_scale: int
    sine_power: int

    def forward(self) -> Tensor:
        return _run(formulas.log_prob, *self.arguments)[0]


class Tail(_AtValue, name="tails_Tail"):
    """The mass above the value's y with `upper`, else below it. For derivatives use `LogTail`."""

    upper: bool
    in_logs: bool

    def forward(self) -> Tensor:
        return _run(formulas.tail, *self.arguments)[0]


class LogTail(Op, name="tails_LogTail"):
    """Of y, in the precise dtype. It also returns its derivative in y."""

    k: Scalars
    y: Scalars
    family: str
    dim: int
    upper: bool
    outputs, keeps_result = 2, True

    def forward(self) -> tuple:
        k, y, family, dim, upper = self.arguments
        return tuple(_run(formulas.tail, k, y, family, dim, y.dtype, Y, upper, True, results=2))

    def fake(self) -> tuple:
        return self.empty(dtype=self.y.dtype), self.empty(dtype=self.y.dtype)

    def pullback(self, grad: Tensor, needs: Needs, result: Tensor, slope: Tensor) -> Gradients:
        at_end = self.y.isinf()
        y = self.y.masked_fill(at_end, 0)
        # This is the log of the slope. Far out it cancels, so it supplies only the derivatives.
        logarithm = log_density(self.k, y, self.family, self.dim) - result.masked_fill(at_end, 0)
        grad_y = scale_gradient(grad, slope * (logarithm - stop_gradient(logarithm)).exp())
        if not needs[0]:
            return None, grad_y
        dy_dk = AngleDerivative.apply(self.k, y.exp(), self.family, self.dim, y.dtype)
        return scale_gradient(-grad_y, dy_dk), grad_y


class Quantile(Op, name="tails_Quantile"):
    """The value whose y has this mass above it with `upper`, else below it.

    Only the variable y has derivatives. At a mass of 0 or 1 they are zero.
    """

    k: Scalars
    mass: Scalars
    family: str
    dim: int
    dtype: torch.dtype
    variable: int
    upper: bool
    keeps_result = True

    def forward(self) -> Tensor:
        return _run(formulas.quantile, *self.arguments)[0]

    def fake(self) -> Tensor:
        return self.empty(dtype=self.dtype)

    def pullback(self, grad: Tensor, needs: Needs, y: Tensor) -> Gradients:
        assert self.variable == Y
        grad, y = grad.masked_fill(y.isinf(), 0), y.masked_fill(y.isinf(), 0)
        grad_k = grad_mass = None
        if needs[0]:
            dy_dk = AngleDerivative.apply(self.k, y.exp(), self.family, self.dim, self.dtype)
            grad_k = scale_gradient(grad, dy_dk)
        if needs[1]:
            dy_dmass = (-log_density(self.k, y, self.family, self.dim)).exp()
            grad_mass = scale_gradient(-grad if self.upper else grad, dy_dmass)
        return grad_k, grad_mass


@functools.lru_cache(maxsize=256)
def _expectation(family: str, dim: int, dtype: torch.dtype, *flags: int) -> Elementwise:
    constants: list[Any] = [rule_for(family, dim, dtype), _TRAPEZOIDS, *flags]
    return Elementwise(
        formulas.expectation, constants, dtype, choices=specialize(family, dim), cost=600
    )


class Expectation(Op, name="tails_Expectation"):
    """The derivative of this order in k of E[(value - centre)^power]. `centre` is a constant."""

    k: Scalars
    centre: Scalars
    family: str
    dim: int
    variable: int
    power: int
    order: int

    def forward(self) -> Tensor:
        wide, flags = precise_dtype(self.k.device), (self.variable, self.power, self.order)
        return _expectation(self.family, self.dim, wide, *flags)(self.k, self.centre)[0]

    def fake(self) -> Tensor:
        return self.empty(dtype=precise_dtype(self.k.device))

    def pullback(self, grad: Tensor, needs: Needs) -> Gradients:
        if self.order == 2:
            raise NotImplementedError("the moments of an angle have no third derivative")
        following = replace(self, order=self.order + 1)
        return (scale_gradient(grad, self.apply(*following.arguments)),)
