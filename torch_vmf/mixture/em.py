"""The data of a fit, and the two steps of EM (Banerjee, Dhillon, Ghosh and Sra, 2005).

Scatter is measured by the gap 1 - R, with R the length of a mean. A component's best concentration
falls as its gap grows, so an upper bound on the one is a lower bound on the other.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._symmetric.normalizer import solve_concentration, terms
from .._tensors.geometry import first_axis
from .._tensors.precision import least_square, rounds_products
from ..estimation.data import NO_SCATTER, Points, Shard, check_lengths, chunks, row_size
from ..estimation.products import combine, lengths, project, upcast_rows
from ..estimation.ranks import Ranks

# Rows within about this angle are one point: two runs of a float32 network differ by 1e-6.
RESOLUTION = 2**-18
_FLOAT64_RESOLUTION = 2**-44  # the same few hundred roundings, in float64
_FINGERPRINT = 4  # Rows are compared by their projections on this many random axes.


class Dataset(NamedTuple):
    """One rank's rows, and a few facts about those of all ranks."""

    x: Points  # (n, d)
    scales: Tensor  # (n,): the reciprocal of each row's length
    weights: Tensor  # (n,): they sum to 1 over all ranks
    point_weights: Tensor  # (n,): a point's total weight at one of its copies, and 0 at the others
    points: int  # the number of distinct points with weight, summed over ranks
    resolution: float  # the angle within which rows are one point
    size: int  # how many numbers the rows of all ranks store
    gap: float  # 1 - R, for the whole sample
    dtype: torch.dtype  # of results
    ranks: Ranks


def prepare(shard: Shard) -> Dataset:
    """One pass over the rows, which also checks them."""
    x, weights, ranks = shard.x.detach(), shard.weights.detach(), shard.ranks
    if len(x.shape) != 2 or weights.dim() != 1:
        raise ValueError(
            "a mixture is fitted to one sample, so x and weights must have shapes (n, d) and "
            f"(n,), but have {tuple(x.shape)} and {tuple(weights.shape)}"
        )
    weights = weights / ranks.sum(weights.sum())
    generator = torch.Generator().manual_seed(0)
    axes = torch.randn(_FINGERPRINT, x.shape[1], generator=generator, device="cpu").to(weights)
    scales, fingerprints = torch.empty_like(weights), weights.new_empty(_FINGERPRINT, len(x))
    mean = weights.new_zeros(1, x.shape[1])
    with ranks.failing_together():
        for rows, chunk in chunks(x):
            chunk = upcast_rows(chunk)
            check_lengths(chunk, row_lengths := lengths(chunk), rows.start)
            scales[rows] = 1 / row_lengths
            fingerprints[:, rows] = project(chunk, axes) / row_lengths
            mean += combine(chunk, (weights[rows] / row_lengths)[None])

    # Float64 rows that were once rounded to less show it in their lengths.
    exact = x.dtype == torch.float64 and bool(((scales - 1).abs() < 1e-12).all())
    resolution = _FLOAT64_RESOLUTION if all(ranks.gather(exact or not len(x))) else RESOLUTION
    point_weights = _merge_copies(fingerprints, weights, resolution)
    counts = ranks.gather((int(point_weights.count_nonzero()), len(x) * row_size(x)))
    points, size = map(sum, zip(*counts, strict=True))
    if points == 1:
        raise ValueError(NO_SCATTER)
    gap = float(ranks.stack(1 - ranks.sum(mean).norm())[0])  # Rank 0's, so that all agree.
    return Dataset(
        x, scales, weights, point_weights, points, resolution, size, gap, shard.dtype, ranks
    )


def _merge_copies(fingerprints: Tensor, weights: Tensor, resolution: float) -> Tensor:
    """Move the weights of a point's copies to the first of them."""
    # Sorting by one projection puts copies side by side. Only rows within one band of it are
    # merged, or dense data would chain into a single point.
    order = fingerprints[0].argsort(stable=True)
    order = order[weights[order] > 0]
    is_new = torch.ones_like(order, dtype=torch.bool)
    is_new[1:] = (fingerprints[0, order] / resolution).floor().diff() != 0
    for projections in fingerprints[1:]:
        is_new[1:] |= projections[order].diff().abs() > resolution
    points = is_new.cumsum(0) - 1
    first = order.scatter_reduce(0, points, order, "amin", include_self=False)
    return torch.zeros_like(weights).index_add_(0, first[points], weights[order])


# No component's mass is then 0, and no product meets slow subnormal numbers.
_LEAST_LOG_SHARE = -50.0
_FLOAT32_GAP = 2**-7  # Float32 products are off by 1e-7, which must be small beside the gap.
_FLOAT32_SIZE = 2**18  # Smaller data gain little from float32, and average out less of its noise.
_FLOAT32_COLUMN = 32  # With fewer entries a column, casting the parameters costs what it gains.
_HARD = 1e15  # At this concentration each point belongs to its nearest direction alone.


class Parameters(NamedTuple):
    """In the widest dtype."""

    log_weights: Tensor  # (K,)
    loc: Tensor  # (K, d)
    concentration: Tensor  # (K,), or (1,) if it is shared


class Expectation(NamedTuple):
    """Each component's share of the points of all ranks."""

    sums: Tensor  # (K, d): the weighted sum of its directions
    lengths: Tensor  # (K,): of those sums
    mass: Tensor  # (K,): the sum of its weights
    points: Tensor  # (K,): the sum of its responsibilities for the distinct points
    resolution: float  # the smallest gap that these sums can tell
    log_likelihood: float  # the mean over all points, with respect to the uniform distribution

    def gaps(self, shared: bool = False) -> Tensor:
        """One for each component, or one for all."""
        return 1 - (
            self.lengths.sum(0, True) / self.mass.sum() if shared else self.lengths / self.mass
        )


def expect(data: Dataset, parameters: Parameters) -> Expectation:
    """The E step: two products, and a softmax while a chunk is in cache."""
    log_weights, loc, concentration = parameters
    gaps, log_partitions = terms(("mean", "log_partition"), concentration, loc.shape[1])
    dtype = product_dtype(data, float(gaps.min()))
    return _tally(data, concentration[:, None] * loc, log_weights - log_partitions, dtype)


def assign(data: Dataset, directions: Tensor) -> Expectation:
    """The E step of k-means: each point goes to its nearest direction, or evenly to several."""
    offsets = directions.new_zeros(len(directions))
    return _tally(data, _HARD * directions, offsets, product_dtype(data, data.gap))


def maximize(expectation: Expectation, least_gaps: Tensor) -> Parameters:
    """The M step. With one bound for K > 1 components, they share their concentration."""
    gaps = expectation.gaps(shared=len(least_gaps) == 1)
    gaps = gaps.maximum(least_gaps).clamp(expectation.resolution, 1)
    concentration = solve_concentration(expectation.sums.shape[1], 1 - gaps, gaps)
    loc = directions(expectation.sums, expectation.lengths)
    return Parameters((expectation.mass / expectation.mass.sum()).log(), loc, concentration)


def extrapolate(earlier: Expectation, later: Expectation, factor: float) -> Expectation:
    """The sums as they would be after `factor` more steps like the one between these two."""
    sums = earlier.sums.lerp(later.sums, 1 + factor)
    mass = earlier.mass.lerp(later.mass, 1 + factor)
    return later._replace(sums=sums, lengths=_lengths(sums), mass=mass)


def directions(sums: Tensor, lengths: Tensor) -> Tensor:
    """Unit vectors; the first axis for a sum of zero."""
    loc = sums / lengths[:, None]
    if (short := lengths.square() < least_square(lengths.dtype)).any():
        loc[short] = first_axis(loc.shape[1], loc.dtype, loc.device)
    return loc


def product_dtype(data: Dataset, gap: float) -> torch.dtype:
    """The dtype of products with the data, which must resolve this gap."""
    is_large = data.size > max(_FLOAT32_SIZE, _FLOAT32_COLUMN * data.x.shape[1])
    suffices = data.dtype == torch.float32 and is_large and gap > _FLOAT32_GAP
    return torch.float32 if suffices and not rounds_products(data.weights) else data.weights.dtype


def _tally(data: Dataset, natural: Tensor, offsets: Tensor, dtype: torch.dtype) -> Expectation:
    """Share out each point x by the softmax of `natural @ x + offsets`."""
    rounded_natural, rounded_offsets = natural.to(dtype), offsets.to(dtype)
    sums, tallies, total = None, natural.new_zeros(2, len(natural)), natural.new_zeros(())
    for rows, x in chunks(data.x, len(natural)):
        x, scales, weights = x.to(dtype), data.scales[rows].to(dtype), data.weights[rows]
        scores = project(x, rounded_natural)  # (K, rows), so that every pass runs along the rows
        torch.addcmul(rounded_offsets[:, None], scores, scales, out=scores)
        top = scores.amax(0)
        density = scores.sub_(top).clamp_(min=_LEAST_LOG_SHARE).exp_().sum(0)
        tallies[1] += scores @ (data.point_weights[rows].sign().to(dtype) / density)
        tallies[0] += scores.mul_(weights.to(dtype) / density).sum(1)  # more exact than a product
        part = combine(x, scores.mul_(scales))
        sums = part.to(natural.dtype) if sums is None else sums.add_(part)
        total += weights @ density.log_().to(natural.dtype).add_(top)
    sums = torch.zeros_like(natural) if sums is None else sums  # This rank has no rows.

    resolution = torch.finfo(dtype).eps
    if dtype != natural.dtype:
        # Rounding the parameters errs alike for all points, so it does not average out. Undo it.
        total += ((natural - rounded_natural) * sums).sum() + (offsets - rounded_offsets) @ tallies[
            0
        ]
        resolution = _FLOAT32_GAP / 2
    scalars = data.ranks.sum(torch.cat([*tallies, total[None]]))  # in one message
    sums, (mass, points, total) = data.ranks.sum(sums), scalars.split(len(natural))
    return Expectation(sums, _lengths(sums), mass, points, resolution, float(total))


def _lengths(sums: Tensor) -> Tensor:
    return (sums * sums).sum(1).sqrt()  # `norm` is slow on the sparse product's layout.
