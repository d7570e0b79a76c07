"""Numba kernels that give each lane a row of a few float64 numbers, such as a small matrix.

A kernel takes `(start, stop, rows, *constants, out, source)`, where the range counts
groups of LANES rows. It copies a group to its stack, where `get` and `put` reach one entry of all
its rows.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ..._runtime.cpu.lanes import LANES
from ..._runtime.cpu.launch import Kernel, Launch
from ..._runtime.cpu.memory import BLOCK, Pointer, load, store
from ..._runtime.primitives import Real
from . import MOST_SIZE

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
