"""Jacobi's method in Numba, and the launch of kernels that give each lane a small matrix.

LAPACK takes ten times as long at 4 x 4.
A kernel takes `(start, stop, rows, *constants, out, source)`, where the range counts
groups of LANES rows. It copies a group to its stack, where `get` and `put` reach one entry of all
its rows.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._backends.numba.lanes import LANES
from .._backends.numba.launch import Kernel, Launch
from .._backends.numba.memory import BLOCK, Pointer, advance, load, stack, store
from .._backends.primitives import Real, absolute, any_true, sqrt, where
from .spectrum import MOST_SIZE

BLOCKS = (MOST_SIZE + 1) ** 2 * LANES // BLOCK + 1  # of stack, for a matrix and a few vectors


def launch_rows(
    kernel: Kernel,
    cost: float,
    source: Tensor,
    size: int,
    constants: tuple[Any, ...],
) -> Tensor:
    """From rows (..., m) to rows (..., size). `cost` is roughly the nanoseconds for each."""
    columns = source.movedim(-1, 0).contiguous()
    out = columns.new_empty(size, *source.shape[:-1])
    _plan(kernel, cost, source.shape[:-1].numel(), constants)(out, columns)
    return out.movedim(0, -1)


@functools.lru_cache(maxsize=256)
def _plan(kernel: Kernel, cost: float, rows: int, constants: tuple[Any, ...]) -> Launch:
    return kernel.plan(-(-rows // LANES), cost * LANES, [torch.float64] * 2, (rows, *constants))


def get(group: Pointer, index: int) -> Real:
    return load(group, index * LANES, LANES)


def put(group: Pointer, index: int, value: Real) -> None:
    store(group, index * LANES, value, LANES)


def read_group(group: Pointer, source: Pointer, size: int, rows: int, index: int) -> None:
    """Lanes past the last row get zeros."""
    for i in range(size):
        put(group, i, load(source, i * rows + index * LANES, rows - index * LANES))


def write_group(out: Pointer, group: Pointer, size: int, rows: int, index: int) -> None:
    for i in range(size):
        store(out, i * rows + index * LANES, get(group, i), rows - index * LANES)


_MOST_SWEEPS = 30  # Each one squares the error, so about six are needed.
_NEGLIGIBLE = 2.0**-56  # times the largest entry: less than the rounding of the matrix itself


def eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    n = matrix.shape[-1]
    out = launch_rows(_eigh, 3 * n**3, matrix.flatten(-2), n + n * n, (n,)).contiguous()
    return out[..., :n], out[..., n:].unflatten(-1, (n, n))


def _rotate(
    a: Pointer, first: int, second: int, stride: int, n: int, sine: Real, cosine: Real
) -> None:
    """Turn two rows or two columns, given the places of their first entries."""
    for i in range(0, n * stride, stride):
        x, y = get(a, first + i), get(a, second + i)
        put(a, first + i, cosine * x - sine * y)
        put(a, second + i, sine * x + cosine * y)


def _sweep(a: Pointer, axes: Pointer, n: int, least: Real) -> bool:
    """Zero each entry above the diagonal in turn, and say whether any needed it."""
    has_turned = False
    for p in range(n):
        for q in range(p + 1, n):
            off, low, high = get(a, p * n + q), get(a, p * n + p), get(a, q * n + q)
            turns = absolute(off) > least  # A finished lane stays as it is, whatever the others do.
            if any_true(turns):
                has_turned = True
                cot = (high - low) / (2 * off)  # of twice the angle
                tan = where(turns, 1 / (absolute(cot) + sqrt(1 + cot * cot)), 0.0)
                tan = where(cot < 0, -tan, tan)
                cosine = 1 / sqrt(1 + tan * tan)
                _rotate(axes, p, q, n, n, tan * cosine, cosine)
                _rotate(a, p, q, n, n, tan * cosine, cosine)
                for i in range(n):
                    put(a, p * n + i, get(a, i * n + p))
                    put(a, q * n + i, get(a, i * n + q))
                # These forms round less than the products would.
                put(a, p * n + p, low - tan * off)
                put(a, q * n + q, high + tan * off)
                put(a, p * n + q, where(turns, 0.0, off))
                put(a, q * n + p, where(turns, 0.0, off))
    return has_turned


def _sort(result: Pointer, n: int) -> None:
    """Order the columns of an (n + 1) x n table by its first row."""
    for p in range(n):
        for q in range(p + 1, n):
            swaps = get(result, q) < get(result, p)
            for i in range(0, n + n * n, n):
                x, y = get(result, i + p), get(result, i + q)
                put(result, i + p, where(swaps, y, x))
                put(result, i + q, where(swaps, x, y))


@Kernel
def _eigh(start: int, stop: int, rows: int, n: int, out: Pointer, source: Pointer) -> int:
    a, result = stack(np.float64, BLOCKS), stack(np.float64, BLOCKS)
    axes = advance(result, n * LANES)
    for group in range(start, stop):
        read_group(a, source, n * n, rows, group)
        largest = 0 * get(a, 0)
        for i in range(n * n):
            largest = where(absolute(get(a, i)) > largest, absolute(get(a, i)), largest)
            put(axes, i, 0 * largest + (1.0 if i % (n + 1) == 0 else 0.0))
        for _ in range(_MOST_SWEEPS):
            if not _sweep(a, axes, n, _NEGLIGIBLE * largest):
                break
        for i in range(n):
            put(result, i, get(a, i * n + i))
        _sort(result, n)
        write_group(out, result, n + n * n, rows, group)
    return 0
