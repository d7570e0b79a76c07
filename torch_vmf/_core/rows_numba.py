"""Lengths and directions in Numba."""

import math
import sys

import numpy as np
import torch
from torch import Tensor

from .._backends.numba.compiler import summing
from .._backends.numba.lanes import LANES
from .._backends.numba.launch import Allocate, Kernel, Launch, allocator
from .._backends.numba.memory import BLOCK, Pointer, advance, narrowed, stack, widened
from .._backends.numba.rows import (
    RowGroup,
    clear,
    combine,
    describe,
    dim_choice,
    fill_gram,
    get,
    group_size,
    needs_rescaling,
    new_gram,
    new_rows_of,
    put,
    read_block,
    row,
    row_layout,
    select,
    width,
)
from .._backends.operands import Form, batch_of, cached_plan, dense, form, joint_batch
from .._backends.primitives import Real, absolute, like, sqrt, where
from .._backends.tables import Table
from .._tensors.geometry import largest_entries


def lengths(vector: Tensor) -> Tensor:
    vector = dense(vector)
    launch, allocate = _plan(_lengths, 0, form(vector))
    out = allocate()
    if launch(out, vector):
        largest = largest_entries(vector.detach().double())
        _plan(_lengths, 0, form(rescaled := vector.detach() / largest))[0](out, rescaled)
        out *= largest.squeeze(-1)
    return out


def scale(vector: Tensor, factor: Tensor, normalize: bool) -> Tensor:
    return _map_rows(_scale, normalize, dense(vector), factor)


def coordinate_variance(vector: Tensor, along: Tensor, across: Tensor) -> Tensor:
    return _map_rows(_coordinate_variance, 0, dense(vector), along, across)


def in_ranges(
    vector: Tensor, scalars: Tensor | None, lengths: tuple[float, float], is_signed: bool
) -> bool:
    vector = dense(vector)
    if scalars is None:
        return not _plan_ranges(form(vector), None, lengths, True)(vector, vector)
    return not _plan_ranges(form(vector), form(scalars), lengths, is_signed)(vector, scalars)


@cached_plan
def _plan_ranges(
    vector: Form, scalars: Form | None, lengths: tuple[float, float], is_signed: bool
) -> Launch:
    rows, dim, other = vector.shape[:-1], vector.shape[-1], scalars or vector
    counts = rows.numel(), scalars.shape.numel() if scalars else 0
    limits = Table([lengths[0] ** 2, lengths[1] ** 2, -sys.float_info.max if is_signed else 0])
    constants = (row_layout(vector, rows), describe(other, other.shape)), counts, limits, dim
    dtypes, choices = (vector.dtype, int), dim_choice(dim, counts[0])
    return _in_ranges.plan(max(counts), dim / 4 + 1, dtypes, (*constants, group_size(dim)), choices)


def _map_rows(kernel: Kernel, flag: int, vector: Tensor, *scalars: Tensor) -> Tensor:
    launch, allocate = _plan(kernel, flag, form(vector), *map(form, scalars))
    out = allocate()
    if launch(out, vector, *scalars):
        vector = vector.detach() / largest_entries(vector)
        _plan(kernel, flag, form(vector), *map(form, scalars))[0](out, vector, *scalars)
    return out


@cached_plan
def _plan(kernel: Kernel, flag: int, vector: Form, *scalars: Form) -> tuple[Launch, Allocate]:
    shape, dim = joint_batch(batch_of(vector), *scalars), vector.shape[-1]
    result = vector.dtype if scalars else torch.float64
    dtypes = [result, vector.dtype, *[int] * len(scalars)]
    layouts = row_layout(vector, shape), *(describe(scalar, shape) for scalar in scalars)
    constants = layouts, dim, group_size(dim), flag
    launch = kernel.plan(
        shape.numel(), dim / 4 + 2, dtypes, constants, dim_choice(dim, shape.numel())
    )
    return launch, allocator((*shape, dim) if scalars else shape, result)


@Kernel
def _lengths(
    start: int,
    stop: int,
    layouts: tuple,
    dim: int,
    size: int,
    _: int,
    out: Pointer,
    vector: Pointer,
) -> int:
    every, sums, flags = new_rows_of(vector, layouts[0]), new_gram(), 0
    for first in range(start, stop, size):
        group = RowGroup(first, min(size, stop - first), dim, first == start)
        x = select(every, group)
        fill_gram(sums, x, x, x, group)
        for i in range(0, group.count, LANES):
            flags |= needs_rescaling(x, get(sums.xx, i), group.count - i)
        for i in range(group.count):
            out[first + i] = math.sqrt(sums.xx[i])
    return flags


@Kernel
def _in_ranges(
    start: int,
    stop: int,
    layouts: tuple,
    counts: tuple,
    limits: Pointer,
    dim: int,
    size: int,
    vector: Pointer,
    scalars: int,
) -> int:
    every, sums, given = new_rows_of(vector, layouts[0]), new_gram(), stack(np.float64, 1)
    passed = 1
    for first in range(start, min(stop, counts[0]), size):
        group = RowGroup(first, min(size, stop - first, counts[0] - first), dim, first == start)
        x = select(every, group)
        fill_gram(sums, x, x, x, group)
        for i in range(group.count):
            passed &= (sums.xx[i] >= limits[0]) & (sums.xx[i] <= limits[1])
    for first in range(start, min(stop, counts[1]), BLOCK):
        count = min(BLOCK, stop - first, counts[1] - first)
        read_block(given, scalars, layouts[1], first, count)
        for i in range(count):
            passed &= (given[i] >= limits[2]) & (given[i] < np.inf)
    return 1 - passed


@Kernel
def _scale(
    start: int,
    stop: int,
    layouts: tuple,
    dim: int,
    size: int,
    normalize: int,
    out: Pointer,
    vector: Pointer,
    factors: int,
) -> int:
    every, sums, flags = new_rows_of(vector, layouts[0]), new_gram(), 0
    given, factor = stack(np.float64, 1), stack(vector, 1)
    for first in range(start, stop, size):
        group = RowGroup(first, min(size, stop - first), dim, first == start)
        x = select(every, group)
        read_block(given, factors, layouts[1], first, group.count)
        if normalize:
            fill_gram(sums, x, x, x, group)
        for i in range(0, group.count, LANES):
            squares = get(sums.xx, i) if normalize else like(get(given, i), 1)
            multiplier, rest = get(given, i), group.count - i
            flags |= needs_rescaling(x, squares, rest)
            if normalize:  # The quotient may be out of range where the result is not.
                multiplier = multiplier / sqrt(squares)
                flags |= needs_rescaling(x, where(multiplier == 0, 1.0, absolute(multiplier)), rest)
            put(factor, i, multiplier)
        combine(out, group, factor, x, None, None, None, None)
        if not normalize:
            for i in range(group.count):
                given[i] = given[i] == 0
            clear(out, group, given)
    return flags


@summing
def _minor_squares(x: Pointer, scale: Real, limit: Real, dim: int) -> Real:
    total = scale - scale
    for j in range(dim):
        mu = widened(x[j]) * scale
        total += mu * mu if mu * mu < limit else scale - scale
    return total


@Kernel
def _coordinate_variance(
    start: int,
    stop: int,
    layouts: tuple,
    dim: int,
    size: int,
    _: int,
    out: Pointer,
    vector: Pointer,
    alongs: int,
    acrosses: int,
) -> int:
    """As in `rows.coordinate_variance`."""
    every, sums, flags = new_rows_of(vector, layouts[0]), new_gram(), 0
    along, across = stack(np.float64, 1), stack(np.float64, 1)
    scales, a, b = stack(vector, 1), stack(vector, 1), stack(vector, 1)
    for first in range(start, stop, size):
        group = RowGroup(first, min(size, stop - first), dim, first == start)
        x = select(every, group)
        fill_gram(sums, x, x, x, group)
        read_block(along, alongs, layouts[1], first, group.count)
        read_block(across, acrosses, layouts[2], first, group.count)
        for i in range(0, group.count, LANES):
            flags |= needs_rescaling(x, get(sums.xx, i), group.count - i)
            put(scales, i, 1 / sqrt(get(sums.xx, i)))
            put(a, i, get(along, i))
            put(b, i, get(across, i))
        limit, one = np.float32(0.75), np.float32(1)
        for i in range(group.count):
            entries, target = row(x, i), advance(out, (first + i) * width(group))
            rest = _minor_squares(entries, scales[i], limit, width(group))
            for j in range(width(group)):
                mu = widened(entries[j]) * scales[i]
                others = one - mu * mu if mu * mu < limit else rest
                target[j] = narrowed(a[i] * (mu * mu) + b[i] * others, out)
    return flags
