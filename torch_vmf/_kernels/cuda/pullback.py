"""The backward passes of the draw and the versine, each in one launch."""

import triton.language as tl
from torch import Tensor

from ..._geometry import is_pairwise
from .. import formulas, portable
from ..formulas import Source
from .drift import drift_rule, drifts
from .elementary import rsqrt
from .launch import Kernel, jit_formula
from .memory import locate, read, read_parameters, read_tile, rows, scalars, write, write_tile
from .tiles import lanes, own_rows, spread_out, tile_for
from .versine import dots

_sine_and_versine = jit_formula(formulas.sine_and_versine)
_parameter_cotangent = jit_formula(formulas.parameter_cotangent)


def draw_pullback(
    grad: Tensor,
    sample: Tensor,
    loc: Tensor,
    parameter: Tensor,
    half_tangent: Tensor,
    source: int,
    needs_parameter: bool,
) -> tuple[Tensor, Tensor | None]:
    shape, total, dim = half_tangent.shape, half_tangent.numel(), loc.shape[-1]
    grad_loc, grad_k = sample.new_empty(sample.shape), sample.new_empty(shape)
    (grad, grad_layout), (loc, loc_layout) = rows(grad, shape), rows(loc, shape)
    tile = spread_out(tile_for(total, dim, 16), total)
    _draw_pullback(
        tile,
        (grad_loc, grad_k, grad, sample.contiguous(), loc, parameter, half_tangent.contiguous()),
        total,
        grad_layout,
        loc_layout,
        scalars(parameter),
        needs_parameter,
        source == Source.CONCENTRATION,
        lanes(tile),
        dim,
        *drift_rule(dim, sample.dtype),
    )
    return grad_loc, grad_k if needs_parameter else None


def versine_pullback(grad: Tensor, moved: Tensor, fixed: Tensor) -> Tensor:
    if is_pairwise(moved.shape, fixed.shape):
        return portable.versine_pullback(grad, moved, fixed)
    shape, total, dim = grad.shape, grad.numel(), moved.shape[-1]
    out = grad.new_empty((*shape, dim))
    (x, x_layout), (y, y_layout) = rows(moved, shape), rows(fixed, shape)
    layouts = scalars(grad), x_layout, y_layout
    _versine_pullback(tile_for(total, dim, 16), (out, grad, x, y), total, *layouts, dim)
    return out.sum_to_size(moved.shape)


@Kernel
def _draw_pullback(
    out_loc: tl.tensor,
    out_k: tl.tensor,
    grad: tl.tensor,
    sample: tl.tensor,
    loc: tl.tensor,
    parameter: tl.tensor,
    half_tangent: tl.tensor,
    total: tl.tensor,
    grad_layout: tl.tuple,
    loc_layout: tl.tuple,
    parameter_layout: tl.tuple,
    NEEDS_PARAMETER: tl.constexpr,
    HAS_DRIFT: tl.constexpr,
    LANES: tl.constexpr,
    DIM: tl.constexpr,
    NODES: tl.constexpr,
    WEIGHTS: tl.constexpr,
    DEPTH: tl.constexpr,
    ORDER: tl.constexpr,
    STEPS: tl.constexpr,
    COEFFICIENTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`portable.draw_cotangents` explains the rule."""
    row, exists = own_rows(total, ROWS)
    pull, centre = locate(row, grad_layout), locate(row, loc_layout)
    grad_x = dots(grad, pull, sample, row, DIM, COLUMNS)
    grad_loc = dots(grad, pull, loc, centre, DIM, COLUMNS)
    x_loc = dots(sample, row, loc, centre, DIM, COLUMNS)
    loc_loc = dots(loc, centre, loc, centre, DIM, COLUMNS)
    a, b = (x_loc / loc_loc)[:, None], (grad_loc / loc_loc)[:, None]
    for start in range(0, DIM, COLUMNS):
        g = read_tile(grad, pull, start, DIM, COLUMNS)
        x = read_tile(sample, row, start, DIM, COLUMNS)
        write_tile(out_loc, row, exists, start, a * g - b * x, DIM)

    if NEEDS_PARAMETER:
        tangent, over_length = read(half_tangent + row).to(tl.float64), rsqrt(loc_loc)
        drift = 1.0
        if HAS_DRIFT:
            k = read_parameters(parameter, parameter_layout, row)
            drift = drifts(
                k, tangent, LANES, DIM, NODES, WEIGHTS, DEPTH, ORDER, STEPS, COEFFICIENTS
            )
        sine, versine = _sine_and_versine(tangent)
        grad_mu, x_mu = grad_loc * over_length, x_loc * over_length
        grad_k = _parameter_cotangent(drift, sine, versine, grad_x, grad_mu, x_mu)
        write(out_k + row, grad_k, exists)


@Kernel
def _versine_pullback(
    out: tl.tensor,
    grad: tl.tensor,
    moved: tl.tensor,
    fixed: tl.tensor,
    total: tl.tensor,
    grad_layout: tl.tuple,
    moved_layout: tl.tuple,
    fixed_layout: tl.tuple,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, exists = own_rows(total, ROWS)
    x_row, y_row = locate(row, moved_layout), locate(row, fixed_layout)
    x_x = dots(moved, x_row, moved, x_row, DIM, COLUMNS)
    x_y = dots(moved, x_row, fixed, y_row, DIM, COLUMNS)
    y_y = dots(fixed, y_row, fixed, y_row, DIM, COLUMNS)
    scale = (read(grad + locate(row, grad_layout)) * rsqrt(x_x * y_y))[:, None]
    along = (x_y / x_x)[:, None]
    for start in range(0, DIM, COLUMNS):
        x = read_tile(moved, x_row, start, DIM, COLUMNS)
        y = read_tile(fixed, y_row, start, DIM, COLUMNS)
        write_tile(out, row, exists, start, scale * (along * x - y), DIM)
