"""The normaliser's terms as differentiable functions: each one's derivative is made of others."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._kernels import ops
from .._kernels.formulas import Term
from .rule import Rule


class Normalizer:
    """The terms at one dimension, as functions of k or, with `squared`, of k^2 / 2.

    The second form stays smooth where a natural parameter passes through zero.
    """

    def __init__(
        self, argument: Tensor, dim: float, squared: bool = False, table: Tensor | None = None
    ) -> None:
        if table is None:
            fixed = argument.detach()
            table = ops.normalizer((2 * fixed).sqrt() if squared else fixed, dim)
        self.argument, self.dim, self.squared, self.table = argument, dim, squared, table

    def __call__(self, term: int, dtype: torch.dtype | None = None) -> Tensor:
        """A `Term`, by default in the precise dtype."""
        constants = int(term), self.dim, self.squared, dtype or self.table.dtype
        return NormalizerTerm.apply(self.argument, self.table, *constants)

    def elongation(self) -> Tensor:
        """(A' - A/k) / k^2, the spread's derivative in k^2 / 2, in a form that does not cancel.

        It follows from 1 / spread = d + k A_{d+2}.
        """
        above = Normalizer(self.argument, self.dim + 2, self.squared)
        return -self(Term.SPREAD).square() * (above(Term.SPREAD) + above(Term.SLOPE))

    def derivative(self, term: int) -> Tensor:
        if not self.squared:
            if term == Term.LOG_PARTITION:
                return self(Term.RATIO)
            if term == Term.LOG_PEAK:
                return self(Term.GAP)
            if term == Term.RATIO:
                return self(Term.SLOPE)
            if term == Term.GAP:
                return -self(Term.SLOPE)
            return self.argument * self._derivative_in_square(term)
        return self._derivative_in_square(term)

    def _derivative_in_square(self, term: int) -> Tensor:
        if term == Term.KL_TO_UNIFORM:
            return self(Term.SLOPE)
        if term == Term.LOG_PARTITION:
            return self(Term.SPREAD)
        if term == Term.SPREAD:
            return self.elongation()
        if term == Term.SLOPE:
            return self(Term.BEND)
        raise NotImplementedError(
            "this derivative needs the third derivative of the Bessel ratio in the concentration, "
            "and torch_vmf has only the first two"
        )


class NormalizerTerm(Rule):
    tensors = 2

    @staticmethod
    def forward(
        argument: Tensor, table: Tensor, term: int, dim: float, squared: bool, dtype: torch.dtype
    ) -> Tensor:
        return table[term].to(dtype, copy=True)

    @staticmethod
    def pullback(
        grad: Tensor,
        needs: Sequence[bool],
        argument: Tensor,
        table: Tensor,
        term: int,
        dim: float,
        squared: bool,
        dtype: torch.dtype,
    ) -> tuple[Tensor]:
        return (grad * Normalizer(argument, dim, squared, table).derivative(term),)
