"""The backward passes of the draw and the versine, each in one pass over a row."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from ..._geometry import is_pairwise
from ..._precision import cast
from .. import formulas, portable
from ..formulas import Source
from .drift import fill_drifts, packed_rules
from .launch import Kernel, inlined, reduction
from .memory import BLOCK, Pointer, advance, block_of, find_rows, read_parameters, rows, scalars

_sine_and_versine = inlined(formulas.sine_and_versine)
_parameter_cotangent = inlined(formulas.parameter_cotangent)


def draw_pullback(
    grad: Tensor,
    sample: Tensor,
    loc: Tensor,
    parameter: Tensor,
    half_tangent: Tensor,
    source: int,
    needs_parameter: bool,
) -> tuple[Tensor, Tensor | None]:
    shape, dim = half_tangent.shape, loc.shape[-1]
    grad_loc, grad_k = sample.new_empty(sample.shape), sample.new_empty(shape)
    _draw_pullback(
        shape.numel(),
        dim / 2 + 40,
        grad_loc,
        grad_k,
        *rows(grad, shape),
        sample.contiguous(),
        *rows(loc, shape),
        *scalars(parameter),
        half_tangent.contiguous(),
        *packed_rules(dim, sample.dtype),
        source,
        needs_parameter,
        dim,
    )
    return grad_loc, grad_k if needs_parameter else None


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
    parameter: Pointer,
    parameter_layout: Pointer,
    half_tangent: Pointer,
    rule: Pointer,
    debye: Pointer,
    source: int,
    needs_parameter: int,
    dim: int,
) -> None:
    grad_offsets, loc_offsets = block_of(np.int64), block_of(np.int64)
    grad_x, grad_mu, x_mu = block_of(np.float64), block_of(np.float64), block_of(np.float64)
    k, drift = block_of(np.float64), block_of(np.float64)
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        find_rows(grad_offsets, grad_layout, first, count)
        find_rows(loc_offsets, loc_layout, first, count)
        for i in range(count):
            g, x = advance(grad, grad_offsets[i]), advance(sample, (first + i) * dim)
            grad_x[i], grad_loc, x_loc, loc_loc = _draw_sums(
                g, x, advance(loc, loc_offsets[i]), dim
            )
            grad_mu[i], x_mu[i] = grad_loc / math.sqrt(loc_loc), x_loc / math.sqrt(loc_loc)
            out, a, b = advance(out_loc, (first + i) * dim), x_loc / loc_loc, grad_loc / loc_loc
            for j in range(dim):
                out[j] = a * g[j] - b * x[j]
        if not needs_parameter:
            continue
        for i in range(count):
            drift[i] = 1.0
        if source == Source.CONCENTRATION.value:
            read_parameters(k, parameter, parameter_layout, first, count)
            fill_drifts(drift, advance(half_tangent, first), k, dim, rule, debye, count)
        for i in range(count):
            sine, versine = _sine_and_versine(half_tangent[first + i])
            out_k[first + i] = _parameter_cotangent(
                drift[i], sine, versine, grad_x[i], grad_mu[i], x_mu[i]
            )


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
