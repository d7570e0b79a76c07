"""Drawing from Kent's distribution in Numba."""

from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from .._backends.numba.lanes import LANES, lane_numbers
from .._backends.numba.launch import Kernel, allocator
from .._backends.numba.memory import BLOCK, Pointer, load, stack, store
from .._backends.numba.random import philox, three_uniforms
from .._backends.numba.rows import describe, read_block
from .._backends.operands import Form, cached_plan, form
from .._backends.primitives import Real
from .kent_sample import first_point


def draw_points(
    k: Tensor, b: Tensor, shape: torch.Size, seed: Tensor, generator: Generator | None
) -> Tensor:
    launch, new_points = _plan(form(k), form(b), shape)
    out = new_points()
    launch(out, k, b, seed)
    return out


@cached_plan
def _plan(k: Form, b: Form, shape: torch.Size) -> tuple[Any, Any]:
    dtypes, layouts = (
        (torch.float64, int, int, torch.int64),
        (describe(k, shape), describe(b, shape)),
    )
    launch = _draw.plan(shape.numel(), 60, dtypes, layouts, (("uniforms_for", _uniforms),))
    return launch, allocator((*shape, 3), torch.float64)


def _uniforms(seed: int, row: Any, attempt: int, model: Real) -> Any:
    one, two = philox(seed, row, attempt)
    return three_uniforms(one, two, model)


@Kernel
def _draw(
    start: int,
    stop: int,
    k_layout: Pointer,
    b_layout: Pointer,
    out: Pointer,
    ks: int,
    bs: int,
    seed: Pointer,
) -> int:
    k, b, points = stack(np.float64, 1), stack(np.float64, 1), stack(np.float64, 3)
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        read_block(k, ks, k_layout, first, count)
        read_block(b, bs, b_layout, first, count)
        for i in range(0, count, LANES):
            rows = lane_numbers() + (first + i)
            x = first_point(load(k, i, LANES), load(b, i, LANES), seed[0], rows)
            for axis in range(3):
                store(points, axis * BLOCK + i, x[axis], LANES)
        for i in range(count):
            for axis in range(3):
                out[3 * (first + i) + axis] = points[axis * BLOCK + i]
    return 0
