"""The two steps of EM (Banerjee, Dhillon, Ghosh and Sra, 2005).

The likelihood has no maximum: it grows without bound as a component closes in on one point. So a
component that rests on fewer than three distinct points may not become tighter than is typical:
that is the average of the components, where such a one counts as loose as the whole sample. Its
concentration still moves towards the best one, or stays, so the likelihood never falls.

A component is lopsided if it has three points, but one outweighs the rest. It may be a sound
cluster, or be closing in on that point, and only the outcome tells. So it is free until it loses
the others. Then the run starts again with that component held: while lopsided, it may become no
tighter than those others lie about its mean.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._autodiff import Normalizer, Term
from .._geometry import polar, unit
from .._precision import rounds_products
from ..estimation.data import chunk_rows
from ..estimation.inverse_ratio import solve_concentration
from .dataset import Dataset

_LEAST_SUPPORT = 2.5  # three points, of which other components may have a share
_LEAST_SCORE = -50.0  # No component's mass is then 0, and no product meets slow subnormal numbers.
_FLOAT32_GAP = 2**-7  # Float32 products are off by 1e-7, which must be small beside 1 - A.
_FLOAT32_SIZE = 2**20  # Smaller data gain little from float32, and average out less of its noise.


class Parameters(NamedTuple):
    """In the precise dtype."""

    log_weights: Tensor  # (K,)
    loc: Tensor  # (K, d)
    concentration: Tensor  # (K,), or (1,) if it is shared


class Expectation(NamedTuple):
    """Each component's share of the points."""

    sums: Tensor  # (K, d): the weighted sum of its directions
    mass: Tensor  # (K,): the sum of its weights
    headcount: Tensor  # (K,): the sum of its responsibilities for the distinct points
    support: Tensor  # (K,): Kish's effective number of those points, given their weights
    least_gap: float  # the smallest 1 - R that these sums can tell
    log_likelihood: float  # the mean over all points, with respect to the uniform law

    @property
    def thin(self) -> Tensor:
        return self.headcount.maximum(self.support) < _LEAST_SUPPORT

    @property
    def lopsided(self) -> Tensor:
        return ~self.thin & (self.support < _LEAST_SUPPORT)


def expect(data: Dataset, parameters: Parameters) -> Expectation:
    """One pass over the points: two matrix products, and a softmax while a chunk is in cache."""
    log_weights, loc, concentration = parameters
    terms = Normalizer(concentration, loc.shape[1])
    dtype = torch.float32 if _float32_suffices(data.x, terms(Term.GAP)) else loc.dtype
    natural = concentration[:, None] * loc
    offset = log_weights - terms(Term.LOG_PARTITION)
    rounded_natural, rounded_offset = natural.to(dtype), offset.to(dtype)

    sums, tallies, total = torch.zeros_like(loc), loc.new_zeros(3, len(loc)), loc.new_zeros(())
    rows = chunk_rows(loc.device, sum(loc.shape))
    columns = data.x, data.scales, data.weights, data.point_weights, data.fractions
    chunks = zip(*(column.split(rows) for column in columns), strict=True)
    for x, scales, weights, point_weights, fractions in chunks:
        x, scales = x.to(dtype), scales.to(dtype)
        scores = rounded_natural @ x.T  # (K, rows), so that every pass runs along the long axis
        torch.addcmul(rounded_offset[:, None], scores, scales, out=scores)
        top = scores.amax(0)
        density = scores.sub_(top).clamp_(min=_LEAST_SCORE).exp_().sum(0)
        shares = weights.to(dtype) / density
        parts = shares, shares * point_weights.to(dtype), fractions.to(dtype) / density
        tallies += torch.stack(parts) @ scores.T
        sums += scores.mul_(shares * scales) @ x
        total += weights @ density.log_().to(loc.dtype).add_(top)

    # Rounding the parameters errs alike for all points, so it does not average out. Undo it.
    mass, squares, headcount = tallies
    total += ((natural - rounded_natural) * sums).sum() + (offset - rounded_offset) @ mass
    least_gap = _FLOAT32_GAP / 2 if dtype != loc.dtype else torch.finfo(dtype).eps
    support = mass.square() / squares
    return Expectation(sums, mass, headcount, support, least_gap, float(total / data.weights.sum()))


def maximize(expectation: Expectation, concentration: Tensor, held: Tensor) -> Parameters:
    """The next parameters. `concentration` is the present one, and has the shape of the next."""
    sums, mass, headcount, support, least_gap, _ = expectation
    direction, lengths = polar(sums)
    ratios, overall = lengths / mass, sums.sum(0).norm() / mass.sum()
    held, sizes = held & expectation.lopsided, headcount.maximum(support)
    sound = ~(expectation.thin | held)
    typical = torch.where(sound, ratios, overall) @ sizes / sizes.sum()
    if len(concentration) == 1:
        ratios, sound = ratios[None] @ mass / mass.sum(), sizes.mean() >= _LEAST_SUPPORT
        limits = typical[None]
    else:  # The heavy point has about 1 / sqrt(support) of the mass, and none of the scatter.
        others = 1 - (1 - ratios).clamp(min=least_gap) / (1 - support.rsqrt()).clamp(min=least_gap)
        limits = torch.where(held, others.maximum(typical), typical)
    ratios = torch.stack([ratios, limits]).clamp(max=1 - least_gap)
    best, limit = solve_concentration(sums.shape[1], ratios, 1 - ratios)
    concentration = torch.where(sound, best, best.minimum(limit.maximum(concentration)))
    return Parameters((mass / mass.sum()).log(), unit(direction), concentration)


def _float32_suffices(x: Tensor, gaps: Tensor) -> bool:
    return (
        x.dtype != torch.float64
        and x.numel() > _FLOAT32_SIZE
        and not rounds_products(x)
        and bool(gaps.min() > _FLOAT32_GAP)
    )
