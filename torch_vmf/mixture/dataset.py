"""What a fit needs to know of its points, worked out once and without copying them."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._ops.resultant import combine, lengths, project, upcast_rows
from ..estimation.data import NO_SCATTER, Points, check_lengths, chunks, row_size
from ..estimation.ranks import Ranks
from ..estimation.shard import Shard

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
