"""The mean of weighted directions, their scatter about it, and the parameters that these give."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.gradients import nan_unless
from .._core.op import is_differentiated
from .._core.rows import Length
from .._symmetric.normalizer import solve_concentration
from .._symmetric.versine import versine
from .._tensors.geometry import first_axis, root, with_rank
from .._tensors.precision import to_widest
from .._tensors.stop_gradient import stop_gradient
from .._tensors.torch_internals import all_true, can_read_values, has_values, is_plain
from .data import (
    NO_SCATTER,
    ArrayLike,
    ArrayRows,
    Shard,
    check_lengths,
    check_rows,
    chunk_rows,
    chunks,
    joint_batch,
    read_shard,
    refuse,
    row_size,
    spoil,
)
from .labels import TALLIES, Labels, class_table, of_each_row, read_labels, sum_by_class
from .products import Chunk, lengths, project, sum_directions, upcast_rows
from .ranks import Group, Ranks
from .sparse import SparseRows

# A sum of directions gives 1 - R to within a few eps. Where that is less than this many eps, by the
# result's dtype, it is taken from the points' distances to their mean instead.
_LEAST_SUMMED_GAP = {torch.float32: 2.0**28, torch.float64: 2.0**42}
_EMPTY_CLASS = "a class has no rows with weight: pass validate_args=False to give it NaN"


class Resultant(NamedTuple):
    """A sample's statistics, in the widest dtype. Angles are from `direction`."""

    direction: Tensor  # the first axis, where the mean is zero
    length: Tensor  # R
    gap: Tensor  # 1 - R, with digits of its own; 0 for identical points
    sine_square: Tensor  # the mean of sin^2
    size: Tensor  # Kish's effective number of points, sum(w)^2 / sum(w^2)


class Sums(NamedTuple):
    """What the first pass over the rows of all ranks finds."""

    directions: Tensor
    total: Tensor  # of the weights
    squares: Tensor  # of the weights
    faults: Tensor  # how many rows with weight are bad, or have a bad weight


class Mean(NamedTuple):
    direction: Tensor
    length: Tensor
    total: Tensor  # of the weights; 1 where there are none
    size: Tensor  # 0 where there is no weight, or a bad row or weight


def resultant(shard: Shard) -> Resultant:
    """All the statistics, in two passes."""
    return _scatter(shard, _mean(_sums(shard, checks=True)))


def estimate_parameters(
    x: ArrayLike,
    weights: ArrayLike | None,
    bias_corrected: bool,
    group: Group,
    labels: ArrayLike | None = None,
    classes: int | None = None,
    checks: bool = True,
) -> tuple[Tensor, Tensor]:
    """The mean direction and the concentration, in the dtype of `x` or in float32 if wider."""
    ranks = Ranks(group)
    settings = {"bias_corrected": bool(bias_corrected), "validate_args": bool(checks)}
    ranks.check_same(**settings, classes=classes, **{"having labels": labels is not None})
    if labels is None and classes is not None:
        raise ValueError("classes needs labels, which give each row's class")
    shard = read_shard(x, weights, ranks, checks)
    checks, dim = checks and has_values(shard.weights), shard.x.shape[-1]
    rows = None if labels is None else read_labels(labels, classes, shard, checks)
    mean = _mean(_sums(shard, checks) if rows is None else _class_sums(shard, rows, checks))
    if rows is not None:
        refuse(mean.size == 0, _EMPTY_CLASS, checks)

    length, gap, size = mean.length, 1 - mean.length, mean.size
    # All ranks must make the same passes, so there they wait for the answer.
    can_ask = is_plain(length) and (checks or length.is_cpu or ranks.size > 1)
    if not can_ask or (_is_tight(mean, shard.dtype) & (size > 1)).any():
        _, length, gap, _, _ = _scatter(shard, mean, rows)
    lacks = (gap == 0) | (size <= 1)
    refuse(lacks, NO_SCATTER, checks)
    has_estimate = None if checks or (can_read_values(lacks) and not lacks.any()) else ~lacks
    if has_estimate is not None:  # Harmless values keep the other members' gradients finite.
        length, gap = length.masked_fill(lacks, 0.5), gap.masked_fill(lacks, 0.5)
        size = size.masked_fill(lacks, 3)
    if bias_corrected:
        concentration = _corrected_concentration(dim, length, gap, size)
    else:
        concentration = solve_concentration(dim, length, gap)
    return (
        nan_unless(mean.direction.to(shard.dtype), has_estimate, event_rank=1),
        nan_unless(concentration.to(shard.dtype), has_estimate),
    )


def _sums(shard: Shard, checks: bool) -> Sums:
    """The first pass, which also checks the rows."""
    x, weights, _, ranks = shard
    batch = joint_batch(x, weights)
    sums, faults = weights.new_zeros((*batch, x.shape[-1])), weights.new_zeros(batch)
    with ranks.failing_together():
        for rows, chunk in chunks(x, math.prod(batch)):
            given, is_done = weights[rows], False
            if checks or can_read_values(given):
                part, row_lengths = sum_directions(chunk, given, sums.shape)
                if checks:
                    check_lengths(chunk, row_lengths, rows.start)
                is_done = checks or _is_sound(part, row_lengths)
            if not is_done:
                chunk, is_good = _without_bad_rows(chunk)
                given = spoil(with_rank(given, sums.dim()), with_rank(is_good, sums.dim()))
                faults = faults + given.isnan().sum(0)
                part = sum_directions(chunk, given.nan_to_num(0), sums.shape)[0]
            sums = sums + part
    if weights.dim() == 1 and not is_differentiated(weights) and weights.stride(0) == 0:
        total = squares = weights[:1].sum() * len(weights)  # They are all 1.
    else:
        weights = weights if checks else weights.nan_to_num(0)
        total, squares = weights.sum(0), weights.square().sum(0)
    tallies = ranks.sum(torch.stack([total.expand(batch), squares.expand(batch), faults]))
    return Sums(ranks.sum(sums), *tallies.unbind())


def _is_sound(sums: Tensor, row_lengths: Tensor) -> bool:
    """Whether it is known that no bad row or weight went into these sums."""
    if not can_read_values(sums):
        return False
    return bool(sums.isfinite().all() and ((row_lengths > 0) & (row_lengths < math.inf)).all())


def _without_bad_rows(x: Chunk) -> tuple[Chunk, Tensor]:
    """Finite rows, and which of them are the given ones."""
    row_lengths = Length.apply(stop_gradient(x)) if isinstance(x, Tensor) else lengths(x.detach())
    is_good = (row_lengths > 0) & (row_lengths < math.inf)
    if isinstance(x, Tensor):
        return x.where(is_good[..., None], 1), is_good
    return replace(x, values=x.values.where(is_good[x.entry_rows()], 1)), is_good


def _class_sums(shard: Shard, labels: Labels, checks: bool) -> Sums:
    x, weights, _, ranks = shard
    batch, dim = joint_batch(x, weights), x.shape[-1]
    with ranks.failing_together():
        if isinstance(x, ArrayRows):
            table = weights.new_zeros(labels.classes, *batch, dim + TALLIES)
            for rows, chunk in chunks(x):
                table = table + class_table(chunk, weights[rows], labels.of(rows))
        else:
            table = class_table(x, weights, labels)
        if checks and not all_true(table[..., -1] == 0):
            check_rows(x)
    table = ranks.sum(table)
    return Sums(table[..., :dim], *table[..., dim:-1].unbind(-1))


def _mean(sums: Sums) -> Mean:
    is_void = (sums.squares == 0) | (sums.faults > 0)
    total, squares = sums.total.masked_fill(is_void, 1), sums.squares.masked_fill(is_void, 1)
    shortest = 4 * torch.finfo(total.dtype).eps * total
    is_zero = Length.apply(stop_gradient(sums.directions)) < shortest
    axis = first_axis(sums.directions.shape[-1], total.dtype, total.device)
    vector = torch.where(is_zero[..., None], axis, sums.directions)
    norm = lengths(vector)
    length, size = (norm / total).masked_fill(is_zero, 0), total.square() / squares
    return Mean(vector / norm[..., None], length, total, size.masked_fill(is_void, 0))


def _is_tight(mean: Mean, dtype: torch.dtype) -> Tensor:
    return 1 - mean.length < _LEAST_SUMMED_GAP[dtype] * torch.finfo(mean.length.dtype).eps


def _scatter(shard: Shard, mean: Mean, labels: Labels | None = None) -> Resultant:
    """The second pass, over the points' versines, 1 - cos, from their mean direction."""
    x, weights, dtype, ranks = shard
    shape = mean.direction.shape[labels is not None :]
    # Sparse rows give cosines cheaply, but small angles need the rows' differences from the mean.
    by_cosines = isinstance(x, SparseRows) and labels is None and not _is_tight(mean, dtype).any()
    step = chunk_rows(x.device, *shape[:-1], row_size(x) if by_cosines else shape[-1])
    sums = weights.new_zeros((*mean.length.shape, 2))
    for rows, chunk in chunks(x, rows=step):
        if by_cosines:
            cosines = project(upcast_rows(chunk), mean.direction.reshape(-1, shape[-1]))
            versines = (1 - cosines / lengths(chunk)).T.reshape(len(chunk), *shape[:-1])
        else:
            # In torch 2.16, `to_dense` fails under `vmap` even for a dense tensor.
            points = chunk if isinstance(chunk, Tensor) else chunk.to_dense()
            points = with_rank(to_widest(points), len(shape) + 1)
            axes = mean.direction
            axes = axes if labels is None else of_each_row(axes, labels.of(rows))
            versines = versine(points.expand(-1, *shape), axes)
        versines = versines.nan_to_num(0)  # The first pass has counted bad rows and weights.
        weighted = with_rank(weights[rows].nan_to_num(0), len(shape)) * versines
        terms = torch.stack([weighted, weighted * (2 - versines)], -1)
        sums = sums + (terms.sum(0) if labels is None else sum_by_class(terms, labels.of(rows)))
    gap, sine_square = (ranks.sum(sums) / mean.total[..., None]).unbind(-1)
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
    ratio = root(square)
    k = solve_concentration(dim, ratio, complement / (1 + ratio))
    # For tight points that is k f / chi2(f), whose mean is k f / (f - 2), or infinite for
    # f <= 2. That excess fades with A^2.
    freedom = ((dim - 1) * (size - 1)).clamp(min=3)
    return k * (1 - 2 * square / freedom)
