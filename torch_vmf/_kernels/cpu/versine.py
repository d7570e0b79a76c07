"""1 - cos of the angle between directions: by the chord, or by a matrix product."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._geometry import as_matrices, broadcast_shape, is_pairwise
from ..._precision import cast, result_dtype, rounds_products
from .launch import Kernel, Launch, cached_plan, reduction
from .layout import Form, dense, find_rows, form, rows
from .memory import BLOCK, Pointer, advance, block_of, like, squared_length

# A product's cosine is off by some eps, which the concentration then multiplies. Beyond about 45
# degrees, rounding the inputs does as much.
_NEAR = 0.3


def versine(first: Tensor, second: Tensor) -> Tensor:
    dtype = result_dtype(first.dtype, second.dtype)
    first, second = dense(cast(first, dtype)), dense(cast(second, dtype))
    launch, shape = _plan(form(first), form(second))
    if launch is None:
        return _pairwise(first, second, shape)
    out = first.new_empty(shape)
    launch(out, first, second)
    return out


@cached_plan
def _plan(first: Form, second: Form) -> tuple[Launch | None, torch.Size]:
    shape, dim = broadcast_shape(first.shape[:-1], second.shape[:-1]), first.shape[-1]
    if is_pairwise(first.shape, second.shape):
        return None, shape
    constants = rows(first, shape), rows(second, shape), dim
    return _paired.plan(shape.numel(), dim / 2 + 5, [first.dtype] * 3, *constants), shape


def _pairwise(first: Tensor, second: Tensor, shape: torch.Size) -> Tensor:
    dtype = first.dtype
    if rounds_products(first):
        first, second = first.double(), second.double()
    first, second, restore = as_matrices(first.detach(), second.detach(), (*shape, 1))
    first, second = first.contiguous(), second.contiguous()
    (batch, n, dim), m = first.shape, second.shape[1]

    out = first.new_empty((batch, n, m))
    torch.bmm(first, second.mT, out=out)  # Autocast leaves `out=` calls alone.
    scales = second.new_empty((batch, m), dtype=torch.float64)
    _inverse_lengths.plan(batch * m, dim / 4, (scales.dtype, out.dtype), dim)(scales, second)
    launch = _from_products.plan(
        batch * n, (dim + m) / 4, [*[out.dtype] * 3, scales.dtype], n, m, dim
    )
    launch(out, first, second, scales)
    return restore(out).squeeze(-1).to(dtype).contiguous()


@reduction
def _half_squared_chord(x: Pointer, x_scale: float, y: Pointer, y_scale: float, dim: int) -> Any:
    """|x / |x| - y / |y||^2 / 2, which keeps the digits that 1 - cos loses."""
    total, ratio = 0.0, y_scale / x_scale
    for j in range(dim):
        difference = x[j] - y[j] * ratio
        total += difference * difference
    return total * x_scale * x_scale / 2


@Kernel
def _paired(
    start: int,
    stop: int,
    out: Pointer,
    first: Pointer,
    second: Pointer,
    first_layout: Pointer,
    second_layout: Pointer,
    dim: int,
) -> None:
    x_offsets, y_offsets = block_of(np.int64), block_of(np.int64)
    for row in range(start, stop, BLOCK):
        count = min(BLOCK, stop - row)
        find_rows(x_offsets, first_layout, row, count)
        find_rows(y_offsets, second_layout, row, count)
        y_scale = 0.0
        for i in range(count):
            x, y = advance(first, x_offsets[i]), advance(second, y_offsets[i])
            if i == 0 or y_offsets[i] != y_offsets[i - 1]:
                y_scale = 1 / math.sqrt(squared_length(y, dim))
            x_scale = 1 / math.sqrt(squared_length(x, dim))
            out[row + i] = _half_squared_chord(x, x_scale, y, y_scale, dim)


@Kernel
def _inverse_lengths(start: int, stop: int, out: Pointer, vectors: Pointer, dim: int) -> None:
    for i in range(start, stop):
        out[i] = 1 / math.sqrt(squared_length(advance(vectors, i * dim), dim))


@Kernel
def _from_products(
    start: int,
    stop: int,
    products: Pointer,
    first: Pointer,
    second: Pointer,
    second_scales: Pointer,
    n: int,
    m: int,
    dim: int,
) -> None:
    for i in range(start, stop):
        x, out, others = advance(first, i * dim), advance(products, i * m), i // n * m
        x_scale, y_scales = 1 / math.sqrt(squared_length(x, dim)), advance(second_scales, others)
        near = 0
        for j in range(m):
            out[j] = 1 - out[j] * x_scale * y_scales[j]
            near += out[j] < like(out[j], _NEAR)
        j = 0
        while near:
            if out[j] < like(out[j], _NEAR):
                y = advance(second, (others + j) * dim)
                out[j] = _half_squared_chord(x, x_scale, y, y_scales[j], dim)
                near -= 1
            j += 1
