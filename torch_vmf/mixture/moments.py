"""A mixture's moments. A batch of N mixtures that share K directions forms no N x K x d tensor."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .._core.gradients import replace_rows
from .._core.rows import CoordinateVariance, Length, normalized
from .._symmetric.normalizer import elongation, terms
from .._symmetric.parameters import SMOOTH_BELOW, Natural, parameters
from .._tensors.geometry import broadcast_shape, contract
from .._tensors.precision import to_widest
from .._tensors.stop_gradient import stop_gradient
from ..estimation.data import chunk_rows

_ANY_SIZE = 256  # stands for a dynamic size, which reading it would fix


class MixtureMoments:
    """Precise moments, from weights (..., K), directions (..., K, d) and concentrations.

    Without concentrations, the vectors are natural parameters.

    A member with a bad parameter gets NaN. It is computed from stand-ins, so that the parameters
    that it shares with other members keep finite gradients.
    """

    def __init__(self, weights: Tensor, vector: Tensor, concentration: Tensor | None) -> None:
        dim, length = vector.shape[-1], Length.apply(vector.detach())
        is_good = length < math.inf if concentration is None else (length > 0) & (length < math.inf)
        vector = replace_rows(to_widest(vector), is_good, event_rank=1, fill=1).values
        self.natural = Natural(vector) if concentration is None else None
        vector, k = parameters(vector, concentration).polar(SMOOTH_BELOW)
        good_k = (k >= 0) & (k < math.inf)
        self.bad = ~(is_good & good_k & ~weights.isnan()).all(-1, keepdim=True)
        self.weights, self.k = weights.nan_to_num(0), torch.where(good_k, to_widest(k), 0)
        self.loc = self.axis = normalized(vector)
        # The lengths of the components' means, and their variances along and across those.
        self.lengths, self.along, self.across = terms(("a", "variance", "a_over_k"), self.k, dim)
        if self.natural is not None:
            # A short natural parameter stands in for `loc`, whose derivative is singular at zero.
            self.is_short, across = self.k < SMOOTH_BELOW, self.natural.term("a_over_k")
            self.loc = self.natural.vector.where(self.is_short[..., None], self.axis)
            self.lengths = across.where(self.is_short, self.lengths)
            self.along = (across + self.natural.elongation()).where(self.is_short, self.along)
            self.across = across.where(self.is_short, self.across)
        self.centre = self._average(self.lengths, self.loc)

    def mean(self) -> Tensor:
        return self.centre.masked_fill(self.bad, math.nan)

    def variance(self) -> Tensor:
        """The mean of the components' variances, plus the variance of their means."""
        squares = self.loc.square()
        zero = squares.new_zeros(())  # With unit variance across alone, this is 1 - squares.
        others = CoordinateVariance.apply(self.axis, zero, zero + 1)
        if self.natural is not None:
            others = (1 - squares).where(self.is_short[..., None], others)
        within = self._average(self.along, squares)
        within = within + self._average(self.across, others)
        # The first form cancels for tight components, so it gives only the derivatives. The second
        # would store all its terms for them.
        rough = self._average(self.lengths.square(), squares) - self.centre.square()
        exact = sum((w * v.square()).sum(-2) for w, v in self._deviations(detached=True))
        return (within + (exact + (rough - stop_gradient(rough)))).masked_fill(self.bad, math.nan)

    def covariance_matrix(self) -> Tensor:
        # Each component adds a multiple of the identity, which `variance` has, and outer products.
        stretch = elongation(self.k, self.loc.shape[-1]) * self.k.square()
        if self.natural is not None:
            stretch = self.natural.elongation().where(self.is_short, stretch)
        stretch = self.weights * stretch
        terms = self._deviations(detached=False), self._groups(stretch[..., None], self.loc)
        outer = stretch.new_zeros(())
        for factors, vectors in itertools.chain(*terms):
            outer = outer + (factors * vectors).mT @ vectors
        outer = ((outer + outer.mT) / 2).masked_fill(self.bad[..., None], math.nan)
        diagonal = torch.eye(outer.shape[-1], dtype=torch.bool, device=outer.device)
        return torch.where(diagonal, self.variance().unsqueeze(-1), outer)

    def _average(self, scalars: Tensor, vectors: Tensor) -> Tensor:
        """The weighted mean over components of scalars (..., K) times vectors (..., K, d)."""
        factors = (self.weights * scalars).unsqueeze(-1)
        if torch.jit.is_tracing():  # `contract` chooses its route by the sizes.
            return torch.einsum("...k,...ki->...i", factors[..., 0], vectors)
        batch = broadcast_shape(factors.shape[:-2], vectors.shape[:-2])
        return contract(factors, vectors, (*batch, 1, vectors.shape[-1])).squeeze(-2)

    def _deviations(self, detached: bool) -> Iterator[tuple[Tensor, Tensor]]:
        """The weights, and the components' means less the mixture's, in groups."""
        weights, lengths = torch.broadcast_tensors(self.weights, self.lengths)
        parts = [weights[..., None], lengths[..., None], self.loc, self.centre.unsqueeze(-2)]
        *parts, centre = [stop_gradient(part) for part in parts] if detached else parts
        return ((w, length * loc - centre) for w, length, loc in self._groups(*parts))

    def _groups(self, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Tensors (..., K, :), so few components at a time that scratch memory stays small."""
        shape = [_ANY_SIZE if isinstance(n, torch.SymInt) else int(n) for n in self.centre.shape]
        size = chunk_rows(self.centre.device, *shape)
        return zip(*(tensor.split(size, -2) for tensor in tensors), strict=True)
