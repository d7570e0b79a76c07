"""The data of a fit, and the two steps of EM (Banerjee, Dhillon, Ghosh and Sra, 2005).

Scatter is measured by the gap 1 - R, with R the length of a mean. A component's best concentration
falls as its gap grows, so an upper bound on the one is a lower bound on the other.

For axes, each component is an equal pair about opposite directions. Its density has cosh in place
of exp, a row enters its sum with the expected sign, and the M step is the same.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._symmetric.normalizer import solve_concentration, terms
from .._tensors.geometry import first_axis
from .._tensors.precision import least_square, rounds_products
from ..estimation.data import NO_SCATTER, Points, Shard, check_lengths, chunk_rows, chunks, row_size
from ..estimation.products import Chunk, combine, lengths, project, upcast_rows
from ..estimation.ranks import Ranks
from ..estimation.sparse import SparseRows

# Rows within about this angle are one point: two runs of a float32 network differ by 1e-6.
RESOLUTION = 2**-18
_FLOAT64_RESOLUTION = 2**-44  # the same few hundred roundings, in float64
_FINGERPRINT = 4  # Rows are compared by their projections on this many random axes.


class Dataset(NamedTuple):
    """One rank's rows, and a few facts about those of all ranks."""

    x: Points  # (n, d), or only the columns in use
    dim: int
    columns: Tensor | slice  # which of the d those are
    is_axial: bool  # whether x and -x are one point
    scales: Tensor  # (n,): the reciprocal of each row's length
    weights: Tensor  # (n,): they sum to 1 over all ranks
    point_weights: Tensor  # (n,): a point's total weight at one of its copies, and 0 at the others
    points: int  # the number of distinct points with weight, summed over ranks
    resolution: float  # the angle within which rows are one point
    size: int  # how many numbers the rows of all ranks store
    gap: float  # 1 - R, for the whole sample
    dtype: torch.dtype  # of results
    ranks: Ranks


def prepare(shard: Shard, is_axial: bool = False) -> Dataset:
    """One pass over the rows, which also checks them."""
    x, weights, ranks = shard.x.detach(), shard.weights.detach(), shard.ranks
    if len(x.shape) != 2 or weights.dim() != 1:
        raise ValueError(
            "a mixture is fitted to one sample, so x and weights must have shapes (n, d) and "
            f"(n,), but have {tuple(x.shape)} and {tuple(weights.shape)}"
        )
    dim, weights = x.shape[1], weights / ranks.sum(weights.sum())
    x, columns = _drop_unused_columns(x, ranks)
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
            factors = weights[rows] / row_lengths
            if is_axial:  # Turn all rows to one side.
                factors *= (signs := fingerprints[0, rows].sign())
                fingerprints[:, rows] *= signs
            mean += combine(chunk, factors[None])

    # Float64 rows that were once rounded to less show it in their lengths.
    exact = x.dtype == torch.float64 and bool(((scales - 1).abs() < 1e-12).all())
    resolution = _FLOAT64_RESOLUTION if all(ranks.gather(exact or not len(x))) else RESOLUTION
    point_weights = _merge_copies(fingerprints, weights, resolution)
    counts = ranks.gather((int(point_weights.count_nonzero()), len(x) * row_size(x)))
    points, size = map(sum, zip(*counts, strict=True))
    if points == 1:
        raise ValueError(NO_SCATTER)
    gap = float(ranks.stack(1 - ranks.sum(mean).norm())[0])  # Rank 0's, so that all agree.
    facts = points, resolution, size, gap, shard.dtype, ranks
    return Dataset(x, dim, columns, is_axial, scales, weights, point_weights, *facts)


def _drop_unused_columns(x: Points, ranks: Ranks) -> tuple[Points, Tensor | slice]:
    """Every sum of rows is zero in them. Hashed features leave most columns so."""
    if not all(ranks.gather(isinstance(x, SparseRows))):
        return x, slice(None)
    assert isinstance(x, SparseRows)
    is_used = torch.zeros(x.width, dtype=torch.int32, device=x.device)
    for _, chunk in chunks(x):
        is_used[chunk.columns] = 1  # type: ignore[union-attr]
    is_used = ranks.sum(is_used) > 0
    columns = is_used.nonzero()[:, 0]
    if not 0 < 2 * len(columns) <= x.width:  # A copy of the indices would save little.
        return x, slice(None)
    x, places = x[:], is_used.cumsum(0, dtype=torch.int32) - 1
    return replace(x, columns=places.index_select(0, x.columns), width=len(columns)), columns


def with_all_columns(data: Dataset, vectors: Tensor) -> Tensor:
    whole = vectors.new_zeros((len(vectors), data.dim))
    whole[:, data.columns] = vectors
    return whole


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
LEAST_LOG_SHARE = -50.0
_FLOAT32_GAP = 2**-7  # Float32 products are off by 1e-7, which must be small beside the gap.
_FLOAT32_SIZE = 2**18  # Smaller data gain little from float32, and average out less of its noise.
_FLOAT32_COLUMN = 32  # With fewer entries a column, casting the parameters costs what it gains.
_HARD = 1e15  # At this concentration each point belongs to its nearest direction alone.


class Parameters(NamedTuple):
    """In the widest dtype."""

    log_weights: Tensor  # (K,)
    loc: Tensor  # (K, d)
    concentration: Tensor  # (K,), or (1,) if it is shared
    background: float = 0.0  # the weight of a uniform component beside the K; 0 if there is none


class Expectation(NamedTuple):
    """Each component's share of the points of all ranks."""

    sums: Tensor  # (K, d): the weighted sum of its directions
    lengths: Tensor  # (K,): of those sums
    mass: Tensor  # (K,): the sum of its weights
    points: Tensor  # (K,): the sum of its responsibilities for the distinct points
    background: float  # the uniform component's mass
    resolution: float  # the smallest gap that these sums can tell
    log_likelihood: float  # the mean over all points, with respect to the uniform distribution

    def gaps(self, shared: bool = False) -> Tensor:
        """One for each component, or one for all."""
        return 1 - (
            self.lengths.sum(0, True) / self.mass.sum() if shared else self.lengths / self.mass
        )


def expect(data: Dataset, parameters: Parameters) -> Expectation:
    """The E step: two products, and a softmax while a chunk is in cache."""
    return _tally(data, *linear_form(data, parameters), parameters.background)


def assign(data: Dataset, directions: Tensor) -> Expectation:
    """The E step of k-means: each point goes to its nearest direction, or evenly to several."""
    offsets = directions.new_zeros(len(directions))
    return _tally(data, _HARD * directions, offsets, product_dtype(data, data.gap), 0.0)


def maximize(data: Dataset, expectation: Expectation, least_gaps: Tensor) -> Parameters:
    """The M step. With one bound for K > 1 components, they share their concentration."""
    gaps = expectation.gaps(shared=len(least_gaps) == 1)
    gaps = gaps.maximum(least_gaps).clamp(expectation.resolution, 1)
    concentration = solve_concentration(data.dim, 1 - gaps, gaps)
    loc = directions(expectation.sums, expectation.lengths)
    total = float(expectation.mass.sum()) + expectation.background
    log_weights = (expectation.mass / total).log()
    return Parameters(log_weights, loc, concentration, expectation.background / total)


def extrapolate(earlier: Expectation, later: Expectation, factor: float) -> Expectation:
    """The sums as they would be after `factor` more steps like the one between these two."""
    sums = earlier.sums.lerp(later.sums, 1 + factor)
    mass = earlier.mass.lerp(later.mass, 1 + factor)
    background = later.background + factor * (later.background - earlier.background)
    background = max(background, later.background / 2)
    return later._replace(sums=sums, lengths=norms(sums), mass=mass, background=background)


def join(*parts: Parameters) -> Parameters:
    """All their components, with the weights as they are, and the first one's background."""
    each = [
        (part.log_weights, part.loc, part.concentration.expand(len(part.loc))) for part in parts
    ]
    log_weights, loc, concentration = map(torch.cat, zip(*each, strict=True))
    return Parameters(log_weights, loc, concentration, parts[0].background)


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


def linear_form(data: Dataset, parameters: Parameters) -> tuple[Tensor, Tensor, torch.dtype]:
    """The arguments of `log_joints`."""
    log_weights, loc, concentration, _ = parameters
    gaps, log_partitions = terms(("mean", "log_partition"), concentration, data.dim)
    dtype = product_dtype(data, float(gaps.min()))
    return concentration[:, None] * loc, log_weights - log_partitions, dtype


def log_joints(
    data: Dataset, natural: Tensor, offsets: Tensor, dtype: torch.dtype
) -> Iterator[tuple[slice, Chunk, Tensor, Tensor]]:
    """Chunks of rows x, with `natural @ x + offsets` and each row's factor in a sum of directions.

    The scores have shape (K, rows), so that every pass runs along the rows.
    """
    natural, offsets = natural.to(dtype), offsets.to(dtype)[:, None]
    for rows, x in chunks(data.x, len(natural)):
        x, scales = x.to(dtype), data.scales[rows].to(dtype)
        scores = project(x, natural)
        if data.is_axial:
            signs = scores.mul_(scales).tanh()  # and cosh z = exp |z| / (1 + |tanh z|)
            yield rows, x, scores.abs_().sub_(signs.abs().log1p_()).add_(offsets), signs * scales
        else:
            yield rows, x, torch.addcmul(offsets, scores, scales, out=scores), scales


def exponentiate(scores: Tensor, background: float) -> tuple[Tensor, Tensor, Tensor | None]:
    """Turn log joint densities into `exp(scores - top)`, in place.

    Returns the top of each row, the sum of the results, and the background's part of that sum.
    """
    top = scores.amax(0)
    if background:
        top.clamp_(min=math.log(background))
    density = scores.sub_(top).clamp_(min=LEAST_LOG_SHARE).exp_().sum(0)
    if not background:
        return top, density, None
    uniform = (math.log(background) - top).clamp_(min=LEAST_LOG_SHARE).exp_()
    return top, density.add_(uniform), uniform


def _tally(
    data: Dataset, natural: Tensor, offsets: Tensor, dtype: torch.dtype, background: float
) -> Expectation:
    """Share out each point by the softmax of its `log_joints`."""
    sums, tallies = None, natural.new_zeros(2 * len(natural) + 2)  # They go in one message.
    sizes = len(natural), len(natural), 1, 1
    mass, points, rest, total = tallies.split(sizes)
    for rows, x, scores, factors in log_joints(data, natural, offsets, dtype):
        top, density, uniform = exponentiate(scores, background)
        shares = data.weights[rows].to(dtype) / density
        points += scores @ (data.point_weights[rows].sign().to(dtype) / density)
        mass += scores.mul_(shares).sum(1)  # more exact than a product
        if uniform is not None:
            rest += uniform.mul_(shares).sum()
        part = combine(x, scores.mul_(factors))
        sums = part.to(natural.dtype) if sums is None else sums.add_(part)
        total += data.weights[rows] @ density.log_().to(natural.dtype).add_(top)
    sums = torch.zeros_like(natural) if sums is None else sums  # This rank has no rows.

    resolution = torch.finfo(dtype).eps
    if dtype != natural.dtype:
        # Rounding the parameters errs alike for all points, so it does not average out. Undo it.
        total += ((natural - natural.to(dtype)) * sums).sum() + (offsets - offsets.to(dtype)) @ mass
        resolution = _FLOAT32_GAP / 2
    (mass, points, rest, total), sums = data.ranks.sum(tallies).split(sizes), data.ranks.sum(sums)
    return Expectation(sums, norms(sums), mass, points, float(rest), resolution, float(total))


def norms(sums: Tensor) -> Tensor:
    return (sums * sums).sum(-1).sqrt()  # `norm` is slow on the sparse product's layout.


def cosines(data: Dataset, vectors: Tensor, rows: slice = slice(None)) -> Tensor:
    """Of these rows with unit vectors or axes, of shape (K, rows) and in the vectors' dtype."""
    first, last, _ = rows.indices(len(data.x))
    size = chunk_rows(vectors.device, row_size(data.x) + len(vectors))
    scales = data.scales[rows].to(vectors.dtype)
    found = vectors.new_empty((len(vectors), last - first))
    for start in range(0, last - first, size):
        x = data.x[first + start : min(first + start + size, last)]
        part = slice(start, start + size)
        torch.mul(project(x.to(vectors.dtype), vectors), scales[part], out=found[:, part])
    return found.abs_() if data.is_axial else found
