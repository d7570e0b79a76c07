"""The backward passes of the draw and the versine, each in one pass over a row."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._geometry import broadcast_shape, is_pairwise
from ..._precision import cast
from .. import formulas, portable
from ..formulas import Source
from .drift import fill_drifts, packed_rules
from .launch import Kernel, Launch, cached_plan, inlined, reduction
from .layout import Form, dense, find_rows, form, read_parameters, rows, scalars
from .memory import BLOCK, Pointer, advance, block_of

_CACHED = 2**15  # elements: a block of rows is read twice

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
    grad, sample, loc = dense(grad), sample.contiguous(), dense(loc)
    forms = form(grad), form(loc), form(parameter)
    launch = _plan_draw(*forms, sample.dtype, half_tangent.dtype, source, needs_parameter)
    grad_loc, grad_k = torch.empty_like(sample), sample.new_empty(parameter.shape)
    launch(grad_loc, grad_k, grad, sample, loc, parameter, half_tangent.contiguous())
    return grad_loc, grad_k if needs_parameter else None


def versine_pullback(grad: Tensor, moved: Tensor, fixed: Tensor) -> Tensor:
    moved, fixed = dense(cast(moved, grad.dtype)), dense(cast(fixed, grad.dtype))
    if (plan := _plan_versine(form(moved), form(fixed))) is None:
        return portable.versine_pullback(grad, moved, fixed)
    launch, shape = plan
    out = grad.new_empty(shape)
    launch(out, grad.contiguous(), moved, fixed)
    return out if shape == moved.shape else out.sum_to_size(moved.shape)


@cached_plan
def _plan_draw(
    grad: Form,
    loc: Form,
    parameter: Form,
    dtype: torch.dtype,
    angle_dtype: torch.dtype,
    source: int,
    needs_parameter: bool,
) -> Launch:
    shape, dim = parameter.shape, loc.shape[-1]
    return _draw_pullback.plan(
        shape.numel(),
        dim / 2 + 30,
        (dtype, dtype, grad.dtype, dtype, loc.dtype, parameter.dtype, angle_dtype),
        *(rows(grad, shape), rows(loc, shape), scalars(parameter), *packed_rules(dim, dtype)),
        *(source, needs_parameter, dim),
    )


@cached_plan
def _plan_versine(moved: Form, fixed: Form) -> tuple[Launch, tuple[int, ...]] | None:
    if is_pairwise(moved.shape, fixed.shape):
        return None
    shape, dim = broadcast_shape(moved.shape[:-1], fixed.shape[:-1]), moved.shape[-1]
    constants = rows(moved, shape), rows(fixed, shape), dim
    launch = _versine_pullback.plan(shape.numel(), dim / 2 + 10, [moved.dtype] * 4, *constants)
    return launch, (*shape, dim)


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
    sample: Pointer,
    loc: Pointer,
    parameter: Pointer,
    half_tangent: Pointer,
    grad_layout: Pointer,
    loc_layout: Pointer,
    parameter_layout: Pointer,
    rule: Pointer,
    debye: Pointer,
    source: int,
    needs_parameter: int,
    dim: int,
) -> None:
    grad_offsets, loc_offsets = block_of(np.int64), block_of(np.int64)
    grad_x, grad_mu, x_mu = block_of(np.float64), block_of(np.float64), block_of(np.float64)
    k, drift, scale = block_of(np.float64), block_of(np.float64), block_of(np.float64)
    block = min(BLOCK, max(1, _CACHED // dim))
    for first in range(start, stop, block):
        count = min(block, stop - first)
        find_rows(grad_offsets, grad_layout, first, count)
        find_rows(loc_offsets, loc_layout, first, count)
        for i in range(count):
            g, x = advance(grad, grad_offsets[i]), advance(sample, (first + i) * dim)
            centre = advance(loc, loc_offsets[i])
            grad_x[i], grad_mu[i], x_mu[i], scale[i] = _draw_sums(g, x, centre, dim)
        for i in range(count):
            scale[i] = 1 / math.sqrt(scale[i])
            grad_mu[i], x_mu[i] = grad_mu[i] * scale[i], x_mu[i] * scale[i]
        for i in range(count):
            g, x = advance(grad, grad_offsets[i]), advance(sample, (first + i) * dim)
            out, a, b = (
                advance(out_loc, (first + i) * dim),
                x_mu[i] * scale[i],
                grad_mu[i] * scale[i],
            )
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
    fixed: Pointer,
    moved_layout: Pointer,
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
