"""Lengths and directions in Triton."""

import torch
import triton.language as tl
from torch import Tensor

from .._backends.operands import Form, batch_of, cached_plan, form, joint_batch
from .._backends.primitives import like, rsqrt
from .._backends.triton.launch import Kernel, Launch
from .._backends.triton.rows import (
    layout_of,
    locate,
    piece,
    precision_of,
    program_rows,
    read,
    read_tile,
    row_layout,
    scaled_rows,
    squares,
    summing_tile,
    whole_rows,
    write,
    write_tile,
)


def lengths(vector: Tensor) -> Tensor:
    out, vector = vector.new_empty(vector.shape[:-1], dtype=torch.float64), whole_rows(vector)
    _plan_lengths(form(vector))(out, vector)
    return out


@cached_plan
def _plan_lengths(vector: Form) -> Launch:
    shape, dim = vector.shape[:-1], vector.shape[-1]
    total = shape.numel()
    return _lengths.plan(summing_tile(total, dim), total, row_layout(shape, vector), dim)


def scale(vector: Tensor, factor: Tensor, normalize: bool) -> Tensor:
    vector = whole_rows(vector)
    launch, shape = _plan_scale(form(vector), form(factor), normalize)
    out = vector.new_empty(shape)
    launch(out, vector, factor)
    return out


@cached_plan
def _plan_scale(vector: Form, factor: Form, normalize: bool) -> tuple[Launch, tuple[int, ...]]:
    shape, dim = joint_batch(batch_of(vector), factor), vector.shape[-1]
    total, layouts = shape.numel(), (row_layout(shape, vector), layout_of(shape, factor))
    return _scale.plan(summing_tile(total, dim), total, *layouts, normalize, dim), (*shape, dim)


@Kernel
def _lengths(
    out: tl.tensor,
    vectors: tl.tensor,
    total: tl.tensor,
    layout: tl.tuple,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, exists = program_rows(total, ROWS)
    x = scaled_rows(vectors, locate(row, layout), precision_of(vectors, ROWS), DIM, COLUMNS)
    square = squares(x, DIM, COLUMNS)
    length = tl.where(square == 0, square, square * rsqrt(square))
    write(out + row, length.to(tl.float64) * (1 / x.scale.to(tl.float64)), exists)


@Kernel
def _scale(
    out: tl.tensor,
    vectors: tl.tensor,
    factors: tl.tensor,
    total: tl.tensor,
    layout: tl.tuple,
    factor_layout: tl.tuple,
    NORMALIZE: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, exists = program_rows(total, ROWS)
    model, stored = precision_of(vectors, ROWS), locate(row, layout)
    factor = like(model, read(factors + locate(row, factor_layout)))
    if NORMALIZE:
        x = scaled_rows(vectors, stored, model, DIM, COLUMNS)
        factor = factor * rsqrt(squares(x, DIM, COLUMNS))
    for start in range(0, DIM, COLUMNS):
        if NORMALIZE:
            entries = piece(x, start, DIM, COLUMNS)
        else:
            entries = read_tile(vectors, stored, start, DIM, COLUMNS)
            entries = tl.where(factor[:, None] == 0, 0.0, entries)
        write_tile(out, row, exists, start, factor[:, None] * entries, DIM)
