"""Tails, quantiles and moments of a family's angle. `variable` names a function of that angle."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._geometry import broadcast_shape
from ..._precision import precise_dtype, upcast
from ..._runtime.binding import in_torch
from ..._runtime.elementwise import Elementwise
from ..._runtime.tables import Table
from ..._stop_gradient import stop_gradient
from ..angle import AngleDerivative
from ..core import Gradients, Op, scale_gradient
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


def _run(formula: Any, k: Tensor, value: Tensor, family: str, dim: int, *args: Any) -> Any:
    normalizer, job = _kernels(formula, family, dim, precise_dtype(k.device), *args)
    return job(k, normalizer(k)[0], value)


def _new(k: Tensor, value: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    shape = broadcast_shape(k.shape, value.shape)
    return value.new_empty(shape, dtype=dtype or precise_dtype(k.device))


def log_density(k: Tensor, y: Tensor, family: str, dim: int) -> Tensor:
    """Of a finite y, with two derivatives."""
    inside, statistic = y.clamp(-40, 40), in_torch(family_for(family, dim).statistic)(k, y)
    log_sine = -torch.log1p(2 * torch.sinh(inside / 2).square()) - (y - inside).abs()
    offset = (
        term("log_peak", k, dim, family=family)
        - rule_for(family, dim, y.dtype).values[LOG_SINE_INTEGRAL]
    )
    return (dim - 1) * log_sine + (offset - k * statistic)


class AngleLogProb(Op):
    """`formulas.log_prob`. It has no derivative."""

    name = "tails_AngleLogProb"
    schema = (
        "(Tensor k, Tensor value, str family, int dim, ScalarType dtype, int variable,"
        " int doublings, int sines) -> Tensor"
    )
    event_ranks = 0, 0

    @staticmethod
    def forward(k: Tensor, value: Tensor, family: str, dim: int, dtype: Any, *flags: int) -> Tensor:
        return _run(formulas.log_prob, k, value, family, dim, dtype, 1, *flags)[0]

    @staticmethod
    def fake(k: Tensor, value: Tensor, family: str, dim: int, dtype: Any, *_: int) -> Tensor:
        return _new(k, value, dtype)


class Tail(Op):
    """The mass above the value's y with `upper`, else below it. For derivatives use `LogTail`."""

    name = "tails_Tail"
    schema = (
        "(Tensor k, Tensor value, str family, int dim, ScalarType dtype, int variable, bool upper,"
        " bool in_logs) -> Tensor"
    )
    event_ranks = 0, 0

    @staticmethod
    def forward(
        k: Tensor, value: Tensor, family: str, dim: int, dtype: torch.dtype, *flags: int
    ) -> Tensor:
        return _run(formulas.tail, k, value, family, dim, dtype, 1, *map(int, flags))[0]

    @staticmethod
    def fake(
        k: Tensor, value: Tensor, family: str, dim: int, dtype: torch.dtype, *_: int
    ) -> Tensor:
        return _new(k, value, dtype)


class LogTail(Op):
    """Of y, in the precise dtype. It also returns its derivative in y."""

    name = "tails_LogTail"
    schema = "(Tensor k, Tensor y, str family, int dim, bool upper) -> (Tensor, Tensor)"
    event_ranks = 0, 0
    keeps_result = True

    @staticmethod
    def forward(k: Tensor, y: Tensor, family: str, dim: int, upper: bool) -> tuple:
        return tuple(_run(formulas.tail, k, y, family, dim, y.dtype, 2, Y, int(upper), 1))

    @staticmethod
    def fake(k: Tensor, y: Tensor, *_: Any) -> tuple:
        return _new(k, y), _new(k, y)

    @staticmethod
    def pullback(grad: Tensor, needs: Sequence[bool], *args: Any) -> Gradients:
        k, y, family, dim, _, result, slope = args
        at_end = y.isinf()
        y = y.masked_fill(at_end, 0)
        # This is the log of the slope. Far out it cancels, so it supplies only the derivatives.
        logarithm = log_density(k, y, family, dim) - result.masked_fill(at_end, 0)
        grad_y = scale_gradient(grad, slope * (logarithm - stop_gradient(logarithm)).exp())
        if not needs[0]:
            return None, grad_y
        return scale_gradient(
            -grad_y, AngleDerivative.apply(k, y.exp(), family, dim, y.dtype)
        ), grad_y


class Quantile(Op):
    """The value whose y has this mass above it with `upper`, else below it.

    Only the variable y has derivatives. At a mass of 0 or 1 they are zero.
    """

    name = "tails_Quantile"
    schema = (
        "(Tensor k, Tensor mass, str family, int dim, ScalarType dtype, int variable, bool upper)"
        " -> Tensor"
    )
    event_ranks = 0, 0
    keeps_result = True

    @staticmethod
    def forward(
        k: Tensor, mass: Tensor, family: str, dim: int, dtype: torch.dtype, *flags: int
    ) -> Tensor:
        return _run(formulas.quantile, k, mass, family, dim, dtype, 1, *map(int, flags))[0]

    @staticmethod
    def fake(k: Tensor, mass: Tensor, family: str, dim: int, dtype: torch.dtype, *_: int) -> Tensor:
        return _new(k, mass, dtype)

    @staticmethod
    def pullback(grad: Tensor, needs: Sequence[bool], *args: Any) -> Gradients:
        k, _, family, dim, dtype, variable, upper, y = args
        assert variable == Y
        grad, y = grad.masked_fill(y.isinf(), 0), y.masked_fill(y.isinf(), 0)
        grad_k = grad_mass = None
        if needs[0]:
            grad_k = scale_gradient(grad, AngleDerivative.apply(k, y.exp(), family, dim, dtype))
        if needs[1]:
            grad_mass = scale_gradient(
                -grad if upper else grad, (-log_density(k, y, family, dim)).exp()
            )
        return grad_k, grad_mass


@functools.lru_cache(maxsize=256)
def _expectation(family: str, dim: int, dtype: torch.dtype, *flags: int) -> Elementwise:
    constants: list[Any] = [rule_for(family, dim, dtype), _TRAPEZOIDS, *flags]
    return Elementwise(
        formulas.expectation, constants, dtype, choices=specialize(family, dim), cost=600
    )


class Expectation(Op):
    """The derivative of this order in k of E[(value - centre)^power]. `centre` is a constant."""

    name = "tails_Expectation"
    schema = (
        "(Tensor k, Tensor centre, str family, int dim, int variable, int power, int order)"
        " -> Tensor"
    )
    event_ranks = 0, 0

    @staticmethod
    def forward(k: Tensor, centre: Tensor, family: str, dim: int, *flags: int) -> Tensor:
        return _expectation(family, dim, upcast(centre).dtype, *flags)(k, centre)[0]

    @staticmethod
    def fake(k: Tensor, centre: Tensor, *_: Any) -> Tensor:
        return _new(k, centre)

    @staticmethod
    def pullback(grad: Tensor, needs: Sequence[bool], *args: Any) -> Gradients:
        *same, order = args
        if order == 2:
            raise NotImplementedError("the moments of an angle have no third derivative")
        return (scale_gradient(grad, Expectation.apply(*same, order + 1)),)
