"""The terms of a family's normaliser. Each one's derivative is made of the others.

`families.common.Terms` and `families.vmf.Terms` name them. A concentration outside
its family's range gives NaN in its own row.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._backends.elementwise import Elementwise
from .._backends.pieces import tabulated
from .._backends.primitives import Real
from .._backends.tables import Table
from .._core.gradients import fused_scale_gradient, multiply
from .._core.numerics import find_root
from .._core.op import (
    Gradients,
    KnownValue,
    Needs,
    Op,
    Scalars,
    Vectors,
    is_differentiated,
    scale_gradient,
)
from .._core.rows import Length, Scale
from .._tensors.precision import widest_dtype
from .._tensors.stop_gradient import stop_gradient
from .families.interface import UNBOUND, Family
from .families.registry import family_for, rule_for, specialize

# Derivatives in k^2 / 2, which is smooth where a natural parameter passes through zero.
_NATURAL_DERIVATIVES = {"log_partition": "a_over_k", "kl": "variance", "variance": "d2a_over_k"}
_UNKNOWN = (
    "this needs the third derivative of a mean, such as the Bessel ratio, in the concentration, "
    "and torch_vmf has only the first two"
)


def term(
    name: str, k: Tensor, dim: float, dtype: torch.dtype | None = None, family: str = "vmf"
) -> Tensor:
    """One term, in the widest dtype by default."""
    return Term.apply(k, family, float(dim), name, dtype or widest_dtype(k.device))


def natural_term(
    name: str, natural: Tensor, dim: float, dtype: torch.dtype | None = None
) -> Tensor:
    """A von Mises-Fisher term at the length of natural parameters, with derivatives at zero too."""
    return NaturalTerm.apply(natural, float(dim), name, dtype or widest_dtype(natural.device))


def square_term(name: str, square: Tensor, dim: float) -> Tensor:
    """The same from the squares of those lengths, in the widest dtype."""
    return SquareTerm.apply(square, float(dim), name, widest_dtype(square.device))


def terms(names: Sequence[str], k: Tensor, dim: float, family: str = "vmf") -> Sequence[Tensor]:
    """Several terms in the widest dtype: from one launch, if no derivative is wanted."""
    if is_differentiated(k):
        return [term(name, k, dim, family=family) for name in names]
    return terms_kernel(family, dim, tuple(names), widest_dtype(k.device))(k)


def elongation(parameter: Tensor, dim: float, term_of: Callable[..., Tensor] = term) -> Tensor:
    """(A' - A/k) / k^2, the derivative of A/k in k^2 / 2, in a form that does not cancel.

    It follows from k / A = d + k A_{d+2}. `term_of` is `term` or one of its two relatives.
    """
    across, above = term_of("a_over_k", parameter, dim), dim + 2
    slope = term_of("a_over_k", parameter, above) + term_of("variance", parameter, above)
    return -multiply(multiply(across, across), slope)


@functools.lru_cache(maxsize=1024)
def terms_kernel(
    family: str,
    dim: float,
    names: tuple[str, ...],
    dtype: torch.dtype,
    table_dtype: torch.dtype | None = None,
) -> Elementwise:
    """Terms as accurate as `dtype`. With `table_dtype`, they come as one table."""
    return Elementwise(
        all_terms,
        [rule_for(family, dim, dtype)],
        table_dtype or dtype,
        picks=[family_for(family, dim).Terms._fields.index(name) for name in names],
        stacked=table_dtype is not None,
        choices=specialize(family, dim),
        cost=family_for(family, dim).COST,
    )


@functools.lru_cache(maxsize=1024)
def _with_derivative(family: str, dim: float, name: str, dtype: torch.dtype) -> Elementwise:
    return terms_kernel(
        family, dim, (name, family_for(family, dim).DERIVATIVES.get(name, name)), dtype
    )


class Term(Op, name="normalizer_Term"):
    """It also returns the derivative, where that is another term."""

    k: Scalars
    family: str
    dim: float
    name: str
    dtype: torch.dtype
    outputs = 2

    def forward(self) -> tuple:
        return tuple(_with_derivative(self.family, self.dim, self.name, self.dtype)(self.k))

    def fake(self) -> tuple:
        return self.empty(dtype=self.dtype), self.empty(dtype=self.dtype)

    def pullback(self, grad: Tensor, needs: Needs, _: Tensor) -> Gradients:
        other = functools.partial(term, k=self.k, dim=self.dim, family=self.family)
        if simple := family_for(self.family, self.dim).DERIVATIVES.get(self.name):
            derivative = other(simple)
        elif self.name == "dmean":
            derivative = -other("dvariance")
        elif self.name == "dkl":
            derivative = other("variance") + multiply(self.k, other("dvariance"))
        elif self.name == "a_over_k":
            derivative = multiply(self.k, elongation(self.k, self.dim))
        else:
            raise NotImplementedError(_UNKNOWN)
        return (scale_gradient(grad, derivative),)

    def fused_pullback(self, grad: Tensor, needs: Needs, derivative: Tensor) -> Gradients:
        if self.name in family_for(self.family, self.dim).DERIVATIVES:
            return (fused_scale_gradient(grad, derivative),)
        return self.pullback(grad, needs, derivative)


class NaturalTerm(Op, name="normalizer_NaturalTerm"):
    """It also returns the derivative in k^2 / 2, where that is another term."""

    natural: Vectors
    dim: float
    name: str
    dtype: torch.dtype
    outputs = 2

    def concentration(self) -> Tensor:
        return Length(self.natural).forward()

    def forward(self) -> tuple:
        names = self.name, _NATURAL_DERIVATIVES.get(self.name, self.name)
        return tuple(terms_kernel("vmf", self.dim, names, self.dtype)(self.concentration()))

    def fake(self) -> tuple:
        return self.empty(dtype=self.dtype), self.empty(dtype=self.dtype)

    def derivative(self, term_of: Callable[..., Tensor]) -> Tensor:
        if self.name in _NATURAL_DERIVATIVES:
            return term_of(_NATURAL_DERIVATIVES[self.name], self.natural, self.dim)
        if self.name == "a_over_k":
            return elongation(self.natural, self.dim, term_of)
        raise NotImplementedError(_UNKNOWN)

    def pullback(self, grad: Tensor, needs: Needs, _: Tensor) -> Gradients:
        slope = scale_gradient(grad, self.derivative(natural_term))
        return (scale_gradient(slope.unsqueeze(-1), self.natural),)

    def fused_pullback(self, grad: Tensor, needs: Needs, derivative: Tensor) -> Gradients:
        if self.name in _NATURAL_DERIVATIVES:
            return (Scale.apply(self.natural, fused_scale_gradient(grad, derivative), False),)
        return self.pullback(grad, needs, derivative)


class SquareTerm(NaturalTerm, name="SquareTerm"):
    """Its `natural` is that vector's squared length."""

    natural: Scalars
    fused_pullback = Op.fused_pullback  # type: ignore[assignment]

    def concentration(self) -> Tensor:
        return self.natural.clamp(min=0).sqrt_()

    def pullback(self, grad: Tensor, needs: Needs, _: Tensor) -> Gradients:
        return (scale_gradient(grad, self.derivative(square_term) / 2),)


family: Family = UNBOUND  # Binding replaces this.


@tabulated
def all_terms(k: Real, rule: Table) -> Any:
    return family.normalizer(family.nan_if_invalid(k), rule)


# The start is off by at most 7%, and each step squares that.
_NEWTON_STEPS = 4


def solve_concentration(dim: int, ratio: Tensor, gap: Tensor) -> Tensor:
    """The root of A(k) = ratio, where `gap` is 1 - ratio with digits of its own.

    Both are in the widest dtype. The start is Banerjee's, refined as in Sra (2012).
    """
    diffuse = ratio < 0.5
    target = torch.where(diffuse, ratio, -gap)  # A, or A - 1: the one that keeps its digits
    ratio, gap = stop_gradient(ratio), stop_gradient(gap)
    k = ratio * (dim - ratio * ratio) / (gap * (1 + ratio))
    k = k.masked_fill((ratio < 0) | (gap < 0), math.nan)

    def newton(k: Tensor) -> tuple[Tensor, Tensor]:
        a, one_minus_a, slope = terms(("a", "mean", "variance"), k, dim)
        reached = torch.where(diffuse, a, -one_minus_a)
        step = (target - reached) / slope
        return step, step.abs() <= math.sqrt(torch.finfo(k.dtype).eps) * k

    return InverseRatio.apply(target, find_root(newton, k, _NEWTON_STEPS), dim)


class InverseRatio(KnownValue, name="estimation_inverse_ratio_InverseRatio"):
    """A root that has been found, with the inverse function's derivative 1 / A'."""

    ratio: Scalars
    root: Scalars
    dim: int
    keeps_result = True

    def pullback(self, grad: Tensor, needs: Needs, k: Tensor) -> Gradients:
        return (scale_gradient(grad, 1 / term("variance", k, self.dim)),)
