"""Drawing angles in Numba."""

import numpy as np
import torch
from torch import Generator, Tensor

from .._backends.numba.lanes import LANES, lane_numbers
from .._backends.numba.launch import Kernel, Launch
from .._backends.numba.memory import BLOCK, Pointer, load, stack, store
from .._backends.numba.random import philox, three_uniforms
from .._backends.numba.rows import describe, read_block
from .._backends.operands import Form, cached_plan, form
from .._backends.primitives import by_precision, like, narrow, where
from .families.common import MOST_PROPOSALS
from .families.interface import UNBOUND, Family
from .families.registry import specialize

family: Family = UNBOUND  # Binding replaces this.


def draw_angles(
    k: Tensor, seed: Tensor, generator: Generator | None, family: str, dim: int, dtype: torch.dtype
) -> Tensor:
    out = k.new_empty(k.shape, dtype=dtype)
    _plan(form(k), family, dim, dtype)(out, k, seed)
    return out


@cached_plan
def _plan(k: Form, family: str, dim: int, dtype: torch.dtype) -> Launch:
    dtypes, constants = (dtype, int, torch.int64), (describe(k, k.shape), dim)
    return _draw.plan(k.shape.numel(), 6, dtypes, constants, specialize(family, dim, dtype))


@Kernel
def _draw(
    start: int, stop: int, layout: Pointer, dim: int, out: Pointer, k: int, seed: Pointer
) -> int:
    t = stack(np.float64, 1)
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        fill_half_tangents(t, k, layout, first, count, dim, seed[0])
        for i in range(0, count, LANES):
            store(out, first + i, load(t, i, LANES), count - i)
    return 0


def fill_half_tangents(
    out: Pointer, address: int, layout: Pointer, first: int, count: int, dim: int, seed: int
) -> None:
    """The rejection step for a block, in rounds. The rows still pending are packed into lanes."""
    k, proposals, rejected = stack(np.float64, 1), stack(np.float64, 1), stack(np.int64, 1)
    pending, bits = stack(np.int64, 1), stack(np.int64, 2)
    read_block(k, address, layout, first, count)
    for i in range(0, count, LANES):
        store(pending, i, lane_numbers() + i, LANES)
    attempt = 0
    while count and attempt < MOST_PROPOSALS:
        for i in range(0, count, LANES):  # Two short loops overlap better than one long chain.
            one, two = philox(seed, load(pending, i, LANES) + first, attempt)
            store(bits, i, one, LANES)
            store(bits, BLOCK + i, two, LANES)
        for i in range(0, count, LANES):
            row_k = narrow(family.nan_if_invalid(load(k, i, LANES)))
            row_k = where(
                row_k > by_precision(row_k, 1e38, 1e308), by_precision(row_k, 1e38, 1e308), row_k
            )
            u, v, w = three_uniforms(load(bits, i, LANES), load(bits, BLOCK + i, LANES), row_k)
            t, failed = family.propose(row_k, like(row_k, dim), u, v, w)
            store(proposals if attempt else out, i, t, LANES)
            store(rejected, i, where(failed, lane_numbers() + 1, 0), LANES)
        left = 0
        for i in range(count if attempt else 0):
            out[pending[i]] = proposals[i]
        for i in range(count if family.ACCEPTANCE < 1 else 0):
            pending[left], k[left] = pending[i], k[i]
            left += rejected[i] != 0
        count, attempt = left, attempt + 1
    for i in range(count):
        out[pending[i]] = np.nan
