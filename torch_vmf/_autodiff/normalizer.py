"""The normaliser's terms as differentiable functions: each one's derivative is made of others."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._kernels import ops
from .._kernels.formulas import Term
from .._precision import precise_dtype
from .rule import Rule

# The terms whose derivative is another term: in k, and in k^2 / 2.
_DERIVATIVES: tuple[dict[int, Term], dict[int, Term]] = (
    {
        Term.LOG_PARTITION: Term.RATIO,
        Term.LOG_PEAK: Term.GAP,
        Term.KL_TO_UNIFORM: Term.KL_SLOPE,
        Term.RATIO: Term.SLOPE,
    },
    {Term.LOG_PARTITION: Term.SPREAD, Term.KL_TO_UNIFORM: Term.SLOPE, Term.SLOPE: Term.BEND},
)


class Normalizer:
    """The terms at one dimension, as functions of k or, with `squared`, of k^2 / 2.

    The second form stays smooth where a natural parameter passes through zero. Terms come in
    `dtype`, which is the precise one by default.
    """

    def __init__(
        self, argument: Tensor, dim: float, dtype: torch.dtype | None = None, squared: bool = False
    ) -> None:
        k = (2 * argument.detach()).sqrt() if squared else argument.detach()
        self.table = ops.normalizer(k, dim, dtype or precise_dtype(k.device))
        self.argument, self.dim, self.squared = argument, dim, squared

    def __call__(self, term: Term) -> Tensor:
        return NormalizerTerm.apply(self.argument, self.table, int(term), self.dim, self.squared)

    def elongation(self) -> Tensor:
        """(A' - A/k) / k^2, the spread's derivative in k^2 / 2, in a form that does not cancel.

        It follows from 1 / spread = d + k A_{d+2}.
        """
        above = Normalizer(self.argument, self.dim + 2, squared=self.squared)
        return -self(Term.SPREAD).square() * (above(Term.SPREAD) + above(Term.SLOPE))

    def composite_derivative(self, term: int) -> Tensor:
        """The derivative of a term that `_DERIVATIVES` lacks."""
        k = self.argument
        if term == Term.SPREAD:
            return self.elongation() if self.squared else k * self.elongation()
        if term == Term.GAP and not self.squared:
            return -self(Term.SLOPE)
        if term == Term.SLOPE and not self.squared:
            return k * self(Term.BEND)
        if term == Term.KL_SLOPE and not self.squared:
            return self(Term.SLOPE) + k * (k * self(Term.BEND))
        raise NotImplementedError(
            "this derivative needs the third derivative of the Bessel ratio in the concentration, "
            "and torch_vmf has only the first two"
        )


class NormalizerTerm(Rule):
    tensors = 2

    @staticmethod
    def forward(argument: Tensor, table: Tensor, term: int, dim: float, squared: bool) -> Tensor:
        return table[term].clone()

    @staticmethod
    def pullback(
        grad: Tensor,
        needs: Sequence[bool],
        argument: Tensor,
        table: Tensor,
        term: int,
        dim: float,
        squared: bool,
    ) -> tuple[Tensor]:
        row = _DERIVATIVES[squared].get(term)
        if row is None:
            return (grad * Normalizer(argument, dim, squared=squared).composite_derivative(term),)
        return (grad * NormalizerTerm.apply(argument, table, int(row), dim, squared),)

    @classmethod
    def fused_pullback(cls, *args: Any) -> tuple[Tensor]:
        grad, _, _, table, term, _, squared = args
        row = _DERIVATIVES[squared].get(term)
        return cls.pullback(*args) if row is None else (grad * table[int(row)],)
