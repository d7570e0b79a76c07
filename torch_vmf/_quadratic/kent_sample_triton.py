"""Drawing from Kent's distribution in Triton, with a thread for each point."""

import torch
import triton.language as tl
from torch import Generator, Tensor

from .._backends.operands import Form, cached_plan, form
from .._backends.primitives import Real
from .._backends.triton.launch import Kernel, Launch
from .._backends.triton.random import ANGLE_STREAM, uniforms
from .._backends.triton.rows import layout_of, locate, program_rows, read, scalar_tile, write
from .kent_sample import first_point


def draw_points(
    k: Tensor, b: Tensor, shape: torch.Size, seed: Tensor, generator: Generator | None
) -> Tensor:
    out = k.new_empty((*shape, 3), dtype=torch.float64)
    _plan(form(k), form(b), shape)(out, k, b, seed)
    return out


@cached_plan
def _plan(k: Form, b: Form, shape: torch.Size) -> Launch:
    total, layouts = shape.numel(), (layout_of(shape, k), layout_of(shape, b))
    choices = (("uniforms_for", _uniforms),)
    return _draw_kent.plan(scalar_tile(total), total, *layouts, choices=choices)


def _uniforms(seed: Real, row: Real, attempt: Real, model: Real) -> tl.tuple:
    u, v, w, _ = uniforms(seed, row, attempt + tl.arange(0, 1), ANGLE_STREAM, model.dtype)
    return tl.sum(u, 1), tl.sum(v, 1), tl.sum(w, 1)


@Kernel
def _draw_kent(
    out: tl.tensor,
    ks: tl.tensor,
    bs: tl.tensor,
    seed: tl.tensor,
    total: tl.tensor,
    k_layout: tl.tuple,
    b_layout: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, exists = program_rows(total, ROWS)
    k = read(ks + locate(row, k_layout)).to(tl.float64)
    b = read(bs + locate(row, b_layout)).to(tl.float64)
    x = first_point(k, b, tl.load(seed), row)
    for axis in tl.static_range(3):
        write(out + 3 * row + axis, x[axis], exists)
