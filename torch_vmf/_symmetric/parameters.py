"""The two ways to give a von Mises-Fisher law, with one interface.

Formulas in a direction and a concentration keep their digits where that is large, but have singular
derivatives where a natural parameter is zero. Formulas in the natural parameter are smooth there.
"""

import operator
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.rows import Length, Scale
from .._tensors.geometry import first_axis
from .._tensors.precision import result_dtype, widest_dtype
from .normalizer import elongation, natural_term, term

SMOOTH_BELOW = 1.0  # the concentration at which the two kinds of formula take over from each other


class Polar(NamedTuple):
    """Directions of any length, and concentrations."""

    vector: Tensor
    k: Tensor

    def rows(self) -> torch.Size:
        """The shape of the concentrations."""
        return self.k.shape

    def concentration(self) -> Tensor:
        return self.k

    def polar(self, shortest: float = 0.0) -> "Polar":
        return self

    def natural(self, dtype: torch.dtype | None = None) -> Tensor:
        return Scale.apply(self.vector.to(dtype or widest_dtype(self.k.device)), self.k, True)

    def term(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        return term(name, self.k, _dim(self.vector), dtype)

    def elongation(self) -> Tensor:
        return elongation(self.k, _dim(self.vector))

    def mean(self, dtype: torch.dtype) -> Tensor:
        return Scale.apply(self.vector.to(dtype), self.term("a", result_dtype(dtype)), True)


class Natural(NamedTuple):
    """Directions times concentrations."""

    vector: Tensor
    k: None = None

    def rows(self) -> torch.Size:
        return self.vector.shape[:-1]

    def concentration(self) -> Tensor:
        return Length.apply(self.vector)

    def polar(self, shortest: float = 0.0) -> Polar:
        """The first axis and 0, with no gradient, where the length is 0 or below `shortest`."""
        vector, lengths = self.vector, Length.apply(self.vector.detach())
        short = ((lengths < shortest) | (lengths == 0)).unsqueeze(-1)
        vector = torch.where(
            short, first_axis(vector.shape[-1], vector.dtype, vector.device), vector
        )
        return Polar(vector, Length.apply(vector).masked_fill(short.squeeze(-1), 0))

    def natural(self, dtype: torch.dtype | None = None) -> Tensor:
        return self.vector.to(dtype or widest_dtype(self.vector.device))

    def term(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        return natural_term(name, self.vector, _dim(self.vector), dtype)

    def elongation(self) -> Tensor:
        return elongation(self.vector, _dim(self.vector), natural_term)

    def mean(self, dtype: torch.dtype) -> Tensor:
        return Scale.apply(self.vector.to(dtype), self.term("a_over_k"), False)


Parameters = Polar | Natural


def parameters(vector: Tensor, k: Tensor | None) -> Parameters:
    """As ops and laws store them: without `k`, the vector is natural."""
    return Natural(vector) if k is None else Polar(vector, k)


def _dim(vector: Tensor) -> int:
    return operator.index(vector.shape[-1])  # Under `torch.jit.trace`, sizes are tensors.
