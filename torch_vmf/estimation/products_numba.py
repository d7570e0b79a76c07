"""The passes over rows in Numba. Torch's own take several passes, or sort a sparse matrix first."""

import math

import numpy as np
import torch
from torch import Tensor

from .._backends.numba.compiler import summing
from .._backends.numba.lanes import LANES
from .._backends.numba.launch import Kernel, Launch
from .._backends.numba.memory import Pointer, advance, load, stack, store, widened
from .._backends.numba.rows import (
    RowGroup,
    describe,
    dim_choice,
    fill_gram,
    group_size,
    new_gram,
    new_rows_of,
    read_block,
    row,
    row_layout,
    select,
)
from .._backends.operands import Form, cached_plan, dense, form
from .._backends.primitives import like
from .sparse import SparseRows

SHORT_DIM = 0  # Binding replaces this for short rows.
_PIECE = 2048  # Rows are summed in pieces of this many, whatever the number of threads.


def sum_one_sample(x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    x = dense(x)
    launch, shape = _plan(form(x), form(weights))
    sums, lengths = weights.new_zeros(shape), weights.new_empty(len(x))
    launch(sums, lengths, x, weights)
    return sums.sum(0), lengths


def sparse_lengths(x: SparseRows) -> Tensor:
    lengths = x.values.new_empty(len(x))
    _run(_lengths, 1, x, 1, lengths, x.values.new_zeros(x.width))
    return lengths


def sparse_project(x: SparseRows, vectors: Tensor) -> Tensor:
    out = vectors.new_empty(len(x), len(vectors))
    _run(_project, len(x), x, len(vectors), out, vectors.T.contiguous())
    return out.T.contiguous()


def sparse_combine(x: SparseRows, weights: Tensor) -> Tensor:
    out = weights.new_zeros(x.width * len(weights) + LANES)
    _run(_combine, 1, x, len(weights), out, weights.T.contiguous())  # Threads would collide.
    return out[:-LANES].view(x.width, len(weights)).T


@cached_plan
def _plan(x: Form, weights: Form) -> tuple[Launch, tuple[int, ...]]:
    """Also the shape of the partial sums."""
    count, dim = x.shape
    pieces, choices = math.ceil(count / _PIECE), dim_choice(dim, count)
    layouts = row_layout(x, weights.shape), describe(weights, weights.shape)
    dtypes, constants = [*[torch.float64] * 2, x.dtype, int], (layouts, count, dim, group_size(dim))
    launch = _sum_directions.plan(pieces, _PIECE * (dim / 4 + 2), dtypes, constants, choices)
    return launch, (pieces, dim)


def _run(kernel: Kernel, items: int, x: SparseRows, count: int, *others: Tensor) -> None:
    tensors = *(part.contiguous() for part in (x.offsets, x.columns, x.values)), *others
    cost = len(x.values) * (1 + count / 8) / max(items, 1)
    kernel.plan(items, cost, [form(tensor).dtype for tensor in tensors], (len(x), count))(*tensors)


@Kernel
def _sum_directions(
    start: int,
    stop: int,
    layouts: tuple,
    count: int,
    dim: int,
    size: int,
    sums: Pointer,
    lengths: Pointer,
    vectors: Pointer,
    weights: int,
) -> int:
    every, gram, factors = new_rows_of(vectors, layouts[0]), new_gram(), stack(np.float64, 1)
    for piece in range(start, stop):
        out, end = advance(sums, piece * dim), min((piece + 1) * _PIECE, count)
        for first in range(piece * _PIECE, end, size):
            group = RowGroup(first, min(size, end - first), dim, True)
            x = select(every, group)
            fill_gram(gram, x, x, x, group)
            read_block(factors, weights, layouts[1], first, group.count)
            for i in range(group.count):
                lengths[first + i] = math.sqrt(gram.xx[i])
                factors[i] /= lengths[first + i]
            for j in range(SHORT_DIM):
                out[j] += _weighted_sum(factors, advance(row(x, 0), j), SHORT_DIM, group.count)
            for i in range(0 if SHORT_DIM else group.count):
                entries, factor = row(x, i), factors[i]
                for j in range(dim):
                    out[j] += factor * widened(entries[j])
    return 0


@summing
def _weighted_sum(weights: Pointer, column: Pointer, stride: int, count: int) -> float:
    total = 0.0
    for i in range(count):
        total += weights[i] * widened(column[i * stride])
    return total


@Kernel
def _lengths(
    start: int,
    stop: int,
    rows: int,
    _: int,
    offsets: Pointer,
    columns: Pointer,
    values: Pointer,
    out: Pointer,
    row: Pointer,
) -> int:
    for i in range(rows):
        for entry in range(offsets[i], offsets[i + 1]):  # Entries of one column add up.
            row[columns[entry]] += values[entry]
        total = 0.0
        for entry in range(offsets[i], offsets[i + 1]):
            total += row[columns[entry]] ** 2
            row[columns[entry]] = 0
        out[i] = math.sqrt(total)
    return 0


@Kernel
def _project(
    start: int,
    stop: int,
    rows: int,
    count: int,
    offsets: Pointer,
    columns: Pointer,
    values: Pointer,
    out: Pointer,
    vectors: Pointer,
) -> int:
    zero = like(load(vectors, 0, 1), 0)
    for i in range(start, stop):
        for j in range(0, count, LANES):
            total = zero
            for entry in range(offsets[i], offsets[i + 1]):
                total += load(vectors, columns[entry] * count + j, count - j) * values[entry]
            store(out, i * count + j, total, count - j)
    return 0


@Kernel
def _combine(
    start: int,
    stop: int,
    rows: int,
    count: int,
    offsets: Pointer,
    columns: Pointer,
    values: Pointer,
    out: Pointer,
    weights: Pointer,
) -> int:
    """Spare lanes add zero to what follows in `out`, which is quicker than masking them."""
    for i in range(rows):
        for j in range(0, count, LANES):
            weight = load(weights, i * count + j, count - j)
            for entry in range(offsets[i], offsets[i + 1]):
                place = columns[entry] * count + j
                store(out, place, load(out, place, LANES) + weight * values[entry], LANES)
    return 0
