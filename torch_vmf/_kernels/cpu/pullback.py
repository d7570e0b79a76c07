"""The backward passes of the draw and the versine, each in one pass over a row."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from ..._geometry import is_pairwise
from ..._precision import cast
from .. import formulas, portable
from .launch import Kernel, inlined, reduction
from .memory import BLOCK, Pointer, advance, block_of, find_rows, rows

_sine_and_versine = inlined(formulas.sine_and_versine)
_concentration_cotangent = inlined(formulas.concentration_cotangent)


def draw_pullback(
    grad: Tensor, sample: Tensor, loc: Tensor, half_tangent: Tensor, drift: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    shape, dim = half_tangent.shape, loc.shape[-1]
    grad_loc, grad_k = sample.new_empty(sample.shape), sample.new_empty(shape)
    _draw_pullback(
        shape.numel(),
        dim / 2 + 10,
        grad_loc,
        grad_k,
        *rows(grad, shape),
        sample.contiguous(),
        *rows(loc, shape),
        half_tangent.contiguous(),
        half_tangent.new_zeros(shape) if drift is None else drift,
        dim,
    )
    return grad_loc, None if drift is None else grad_k


def versine_pullback(grad: Tensor, moved: Tensor, fixed: Tensor) -> Tensor:
    if is_pairwise(moved, fixed):
        return portable.versine_pullback(grad, moved, fixed)
    shape, dim = grad.shape, moved.shape[-1]
    out = grad.new_empty((*shape, dim))
    _versine_pullback(
        shape.numel(),
        dim / 2 + 10,
        out,
        grad.contiguous(),
        *rows(cast(moved, grad.dtype), shape),
        *rows(cast(fixed, grad.dtype), shape),
        dim,
    )
    return out.sum_to_size(moved.shape)


@reduction
def _draw_sums(grad: Pointer, x: Pointer, loc: Pointer, dim: int) -> Any:
    grad_x, grad_loc, x_loc, loc_loc = 0.0, 0.0, 0.0, 0.0
    for j in range(dim):
        pull, point, centre = np.float64(grad[j]), np.float64(x[j]), np.float64(loc[j])
        grad_x += pull * point
        grad_loc += pull * centre
        x_loc += point * centre
        loc_loc += centre * centre
    return grad_x, grad_loc, x_loc, loc_loc


@Kernel
def _draw_pullback(
    start: int,
    stop: int,
    out_loc: Pointer,
    out_k: Pointer,
    grad: Pointer,
    grad_layout: Pointer,
    sample: Pointer,
    loc: Pointer,
    loc_layout: Pointer,
    half_tangent: Pointer,
    drift: Pointer,
    dim: int,
) -> None:
    grad_offsets, loc_offsets = block_of(np.int64), block_of(np.int64)
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        find_rows(grad_offsets, grad_layout, first, count)
        find_rows(loc_offsets, loc_layout, first, count)
        for i in range(count):
            row = first + i
            g, x = advance(grad, grad_offsets[i]), advance(sample, row * dim)
            grad_x, grad_loc, x_loc, loc_loc = _draw_sums(g, x, advance(loc, loc_offsets[i]), dim)
            scale = 1 / math.sqrt(loc_loc)
            grad_mu, x_mu = grad_loc * scale, x_loc * scale
            sine, versine = _sine_and_versine(half_tangent[row])
            out_k[row] = _concentration_cotangent(drift[row], sine, versine, grad_x, grad_mu, x_mu)
            out, a, b = advance(out_loc, row * dim), x_mu * scale, grad_mu * scale
            for j in range(dim):
                out[j] = a * g[j] - b * x[j]


@reduction
def _gram(x: Pointer, y: Pointer, dim: int) -> Any:
    x_x, x_y, y_y = 0.0, 0.0, 0.0
    for j in range(dim):
        a, b = np.float64(x[j]), np.float64(y[j])
        x_x += a * a
        x_y += a * b
        y_y += b * b
    return x_x, x_y, y_y


@Kernel
def _versine_pullback(
    start: int,
    stop: int,
    out: Pointer,
    grad: Pointer,
    moved: Pointer,
    moved_layout: Pointer,
    fixed: Pointer,
    fixed_layout: Pointer,
    dim: int,
) -> None:
    x_offsets, y_offsets = block_of(np.int64), block_of(np.int64)
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        find_rows(x_offsets, moved_layout, first, count)
        find_rows(y_offsets, fixed_layout, first, count)
        for i in range(count):
            x, y = advance(moved, x_offsets[i]), advance(fixed, y_offsets[i])
            x_x, x_y, y_y = _gram(x, y, dim)
            row, along = advance(out, (first + i) * dim), x_y / x_x
            scale = grad[first + i] / math.sqrt(x_x * y_y)
            for j in range(dim):
                row[j] = scale * (along * x[j] - y[j])
