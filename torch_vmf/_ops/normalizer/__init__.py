"""The terms of a family's normaliser. Each one's derivative is made of the others.

`families.common.Terms` and `families.von_mises_fisher.Terms` name them. A concentration outside
its family's range gives NaN in its own row.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._precision import precise_dtype
from ..._runtime.elementwise import Elementwise
from ..core import Gradients, Op, is_differentiated, scale_gradient
from ..direction import Length, Scale
from ..families import family_for, rule_for, specialize
from ..multiply import fused_scale_gradient, multiply
from . import formulas

# Derivatives in k^2 / 2, which is smooth where a natural parameter passes through zero.
_NATURAL_DERIVATIVES = {"log_partition": "a_over_k", "kl": "variance", "variance": "d2a_over_k"}
_UNKNOWN = (
    "this needs the third derivative of a mean, such as the Bessel ratio, in the concentration, "
    "and torch_vmf has only the first two"
)


def term(
    name: str, k: Tensor, dim: float, dtype: torch.dtype | None = None, family: str = "vmf"
) -> Tensor:
    """One term, in the precise dtype by default."""
    return Term.apply(k, family, float(dim), name, dtype or precise_dtype(k.device))


def natural_term(
    name: str, natural: Tensor, dim: float, dtype: torch.dtype | None = None
) -> Tensor:
    """A von Mises-Fisher term at the length of natural parameters, with derivatives at zero too."""
    return NaturalTerm.apply(natural, float(dim), name, dtype or precise_dtype(natural.device))


def terms(names: Sequence[str], k: Tensor, dim: float, family: str = "vmf") -> Sequence[Tensor]:
    """Several terms in the precise dtype: from one launch, if no derivative is wanted."""
    if is_differentiated(k):
        return [term(name, k, dim, family=family) for name in names]
    return kernel(family, dim, tuple(names), precise_dtype(k.device))(k)


def elongation(parameter: Tensor, dim: float, term_of: Callable[..., Tensor] = term) -> Tensor:
    """(A' - A/k) / k^2, the derivative of A/k in k^2 / 2, in a form that does not cancel.

    It follows from k / A = d + k A_{d+2}. `term_of` is `term` or `natural_term`.
    """
    across, above = term_of("a_over_k", parameter, dim), dim + 2
    slope = term_of("a_over_k", parameter, above) + term_of("variance", parameter, above)
    return -multiply(multiply(across, across), slope)


@functools.lru_cache(maxsize=1024)
def kernel(
    family: str,
    dim: float,
    names: tuple[str, ...],
    dtype: torch.dtype,
    table_dtype: torch.dtype | None = None,
) -> Elementwise:
    """Terms as accurate as `dtype`. With `table_dtype`, they come as one table."""
    return Elementwise(
        formulas.terms,
        [rule_for(family, dim, dtype)],
        table_dtype or dtype,
        picks=[family_for(family, dim).Terms._fields.index(name) for name in names],
        stacked=table_dtype is not None,
        choices=specialize(family, dim),
        cost=100 if family == "watson" else 10,  # Only that one is a quadrature.
    )


@functools.lru_cache(maxsize=1024)
def _with_derivative(family: str, dim: float, name: str, dtype: torch.dtype) -> Elementwise:
    return kernel(family, dim, (name, family_for(family, dim).DERIVATIVES.get(name, name)), dtype)


class Term(Op):
    """It also returns the derivative, where that is another term."""

    name = "normalizer_Term"
    schema = "(Tensor k, str family, float dim, str name, ScalarType dtype) -> (Tensor, Tensor)"
    event_ranks = (0,)

    @staticmethod
    def forward(k: Tensor, family: str, dim: float, name: str, dtype: torch.dtype) -> tuple:
        return tuple(_with_derivative(family, dim, name, dtype)(k))

    @staticmethod
    def fake(k: Tensor, family: str, dim: float, name: str, dtype: torch.dtype) -> tuple:
        return k.new_empty(k.shape, dtype=dtype), k.new_empty(k.shape, dtype=dtype)

    @staticmethod
    def pullback(
        grad: Tensor, needs: Sequence[bool], k: Tensor, family: str, dim: float, name: str, *_: Any
    ) -> Gradients:
        other = functools.partial(term, k=k, dim=dim, family=family)
        if simple := family_for(family, dim).DERIVATIVES.get(name):
            derivative = other(simple)
        elif name == "dmean":
            derivative = -other("dvariance")
        elif name == "dkl":
            derivative = other("variance") + multiply(k, other("dvariance"))
        elif name == "a_over_k":
            derivative = multiply(k, elongation(k, dim))
        else:
            raise NotImplementedError(_UNKNOWN)
        return (scale_gradient(grad, derivative),)

    @classmethod
    def fused_pullback(cls, grad: Tensor, *args: Any) -> Gradients:
        _, _, family, dim, name, _, derivative = args
        if name in family_for(family, dim).DERIVATIVES:
            return (fused_scale_gradient(grad, derivative),)
        return cls.pullback(grad, *args)


class NaturalTerm(Op):
    """It also returns the derivative in k^2 / 2, where that is another term."""

    name = "normalizer_NaturalTerm"
    schema = "(Tensor natural, float dim, str name, ScalarType dtype) -> (Tensor, Tensor)"
    event_ranks = (1,)

    @staticmethod
    def forward(natural: Tensor, dim: float, name: str, dtype: torch.dtype) -> tuple:
        names = name, _NATURAL_DERIVATIVES.get(name, name)
        return tuple(kernel("vmf", dim, names, dtype)(Length.forward(natural)))

    @staticmethod
    def fake(natural: Tensor, dim: float, name: str, dtype: torch.dtype) -> tuple:
        return tuple(natural.new_empty(natural.shape[:-1], dtype=dtype) for _ in range(2))

    @staticmethod
    def pullback(
        grad: Tensor, needs: Sequence[bool], natural: Tensor, dim: float, name: str, *_: Any
    ) -> Gradients:
        if name in _NATURAL_DERIVATIVES:
            derivative = natural_term(_NATURAL_DERIVATIVES[name], natural, dim)
        elif name == "a_over_k":
            derivative = elongation(natural, dim, natural_term)
        else:
            raise NotImplementedError(_UNKNOWN)
        return (scale_gradient(scale_gradient(grad, derivative).unsqueeze(-1), natural),)

    @classmethod
    def fused_pullback(cls, grad: Tensor, *args: Any) -> Gradients:
        _, natural, _, name, _, derivative = args
        if name in _NATURAL_DERIVATIVES:
            return (Scale.apply(natural, fused_scale_gradient(grad, derivative), False),)
        return cls.pullback(grad, *args)
