"""The mean of weighted directions, their scatter about it, and the parameters that these give."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._symmetric.normalizer import solve_concentration
from .._symmetric.versine import versine
from .._tensors.geometry import polar, unit, with_rank
from .._tensors.precision import to_widest
from .data import (
    NO_SCATTER,
    ArrayLike,
    Shard,
    check_lengths,
    chunk_rows,
    chunks,
    joint_batch,
    read_shard,
    refuse,
    row_size,
)
from .products import lengths, project, sum_directions, upcast_rows
from .ranks import Group, Ranks
from .sparse import SparseRows

# A sum of directions gives 1 - R to within a few eps. Where that is less than this many eps, by the
# result's dtype, it is taken from the points' distances to their mean instead.
_LEAST_SUMMED_GAP = {torch.float32: 2.0**28, torch.float64: 2.0**42}


class Resultant(NamedTuple):
    """A sample's statistics, in the widest dtype. Angles are from `direction`."""

    direction: Tensor  # the first axis, where the mean is zero
    length: Tensor  # R
    gap: Tensor  # 1 - R, with digits of its own; 0 for identical points
    sine_square: Tensor  # the mean of sin^2
    size: Tensor  # Kish's effective number of points, sum(w)^2 / sum(w^2)


class Mean(NamedTuple):
    """What the first pass over the rows finds."""

    direction: Tensor
    length: Tensor
    total: Tensor  # of the weights
    size: Tensor


def resultant(shard: Shard) -> Resultant:
    """All the statistics, in two passes."""
    return _scatter(shard, _mean(shard))


def estimate_parameters(
    x: ArrayLike, weights: ArrayLike | None, bias_corrected: bool, group: Group
) -> tuple[Tensor, Tensor]:
    """The mean direction and the concentration, in the dtype of `x` or in float32 if wider."""
    ranks = Ranks(group)
    ranks.check_same(bias_corrected=bool(bias_corrected))
    shard = read_shard(x, weights, ranks)
    mean, dim = _mean(shard), shard.x.shape[-1]
    length, gap = mean.length, 1 - mean.length
    if _is_tight(mean, shard.dtype):
        _, length, gap, _, _ = _scatter(shard, mean)
    refuse((gap == 0) | (mean.size <= 1), NO_SCATTER)
    if bias_corrected:
        concentration = _corrected_concentration(dim, length, gap, mean.size)
    else:
        concentration = solve_concentration(dim, length, gap)
    return mean.direction.to(shard.dtype), concentration.to(shard.dtype)


def _mean(shard: Shard) -> Mean:
    """The first pass, which also checks the rows."""
    x, weights, _, ranks = shard
    batch = joint_batch(x, weights)
    sums = weights.new_zeros((*batch, x.shape[-1]))
    with ranks.failing_together():
        for rows, chunk in chunks(x, batch.numel()):
            part, row_lengths = sum_directions(chunk, weights[rows], sums.shape)
            check_lengths(chunk, row_lengths, rows.start)
            sums = sums + part
    if weights.dim() == 1 and weights.stride(0) == 0 and not weights.requires_grad:
        total = squares = weights[:1].sum() * len(weights)  # They are all 1.
    else:
        total, squares = weights.sum(0), weights.square().sum(0)
    total, squares = ranks.sum(torch.stack([total, squares]))
    eps = torch.finfo(sums.dtype).eps
    direction, length = polar(ranks.sum(sums) / total.unsqueeze(-1), shortest=4 * eps)
    return Mean(unit(direction), length, total, (total.square() / squares).expand(batch))


def _is_tight(mean: Mean, dtype: torch.dtype) -> bool:
    least = _LEAST_SUMMED_GAP[dtype] * torch.finfo(mean.length.dtype).eps
    return bool((1 - mean.length < least).any())


def _scatter(shard: Shard, mean: Mean) -> Resultant:
    """The second pass, over the points' versines, 1 - cos, from their mean direction."""
    x, weights, dtype, ranks = shard
    shape = mean.direction.shape
    # Sparse rows give cosines cheaply, but small angles need the rows' differences from the mean.
    by_cosines = isinstance(x, SparseRows) and not _is_tight(mean, dtype)
    step = chunk_rows(x.device, *shape[:-1], row_size(x) if by_cosines else shape[-1])
    sums = weights.new_zeros((2, *shape[:-1]))
    for rows, chunk in chunks(x, rows=step):
        if by_cosines:
            cosines = project(upcast_rows(chunk), mean.direction.reshape(-1, shape[-1])) / lengths(
                chunk
            )
            versines = (1 - cosines).T.reshape(len(chunk), *shape[:-1])
        else:
            points = with_rank(to_widest(chunk.to_dense()), len(shape) + 1)
            versines = versine(points.expand(len(points), *shape), mean.direction)
        weighted = with_rank(weights[rows], len(shape)) * versines
        sums = sums + torch.stack([weighted.sum(0), (weighted * (2 - versines)).sum(0)])
    gap, sine_square = ranks.sum(sums) / mean.total
    # Rounding leaves identical points some scatter: that of their mean, and their own.
    identical = gap < max(torch.finfo(gap.dtype).eps ** 1.5, torch.finfo(dtype).eps ** 2 / 2)
    gap, sine_square = gap.masked_fill(identical, 0), sine_square.masked_fill(identical, 0)
    length = torch.where(gap < 0.5, 1 - gap, mean.length)
    return Resultant(mean.direction, length, gap, sine_square.clamp(min=0), mean.size)


def _corrected_concentration(dim: int, length: Tensor, gap: Tensor, size: Tensor) -> Tensor:
    # R^2 is the mean cosine of all pairs. Without the pairs of a point with itself, that mean is
    # unbiased for A^2.
    square = ((size * length.square() - 1) / (size - 1)).clamp(min=0)
    complement = (gap * (1 + length) * size / (size - 1)).clamp(max=1)
    ratio = square.masked_fill(square == 0, 1).sqrt().masked_fill(square == 0, 0)
    root = solve_concentration(dim, ratio, complement / (1 + ratio))
    # For tight points the root is k f / chi2(f), whose mean is k f / (f - 2), or infinite for
    # f <= 2. That excess fades with A^2.
    freedom = ((dim - 1) * (size - 1)).clamp(min=3)
    return root * (1 - 2 * square / freedom)
