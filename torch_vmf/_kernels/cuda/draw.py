"""The draw in one launch: the angle's rejection step, normals, scaling and reflection.

Kernels walk along their rows twice, to sum and then to write. Where a row fits the registers
the walks are unrolled, and the compiler keeps its normals. Longer rows draw them again.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Generator, Tensor

from ..._precision import least_square
from .. import formulas
from ..formulas import Source
from .elementary import exp_and_complement, hypot, log1p, rsqrt
from .launch import Kernel, jit_formula
from .memory import (
    locate,
    nan_outside_range,
    read,
    read_parameters,
    read_tile,
    rows,
    scalars,
    write,
    write_tile,
)
from .random import ANGLE_STREAM, normals, uniforms
from .tiles import in_pieces, lanes, own_rows, tile_for

_NATURAL, _HALF_TANGENT = tl.constexpr(int(Source.NATURAL)), tl.constexpr(int(Source.HALF_TANGENT))
_LEAST_SQUARE = tl.constexpr(least_square(torch.float64))
# Up to here float32 serves for a row's sums and its angle. Most GPUs are slow in float64.
_LONGEST_IN_FLOAT32 = tl.constexpr(4096)
_MOST_UNROLLED = tl.constexpr(8)

_wood_proposal = jit_formula(formulas.wood_proposal)
_sine_and_versine = jit_formula(formulas.sine_and_versine)


def draw(
    loc: Tensor,
    parameter: Tensor,
    seed: Tensor,
    generator: Generator | None,
    source: int,
    keep_angle: bool,
) -> tuple[Tensor, Tensor]:
    shape, total, dim = parameter.shape, parameter.numel(), loc.shape[-1]
    out = loc.new_empty((*shape, dim))
    angles = loc.new_empty(shape if keep_angle else 0, dtype=torch.float64)
    loc, layout = rows(loc, shape)
    # As many entries as a thread's registers hold. Unaligned rows need an address for each.
    per_thread = 16 if source == Source.NATURAL or dim % 4 else 32
    per_thread = 8 if loc.dtype == torch.float64 else per_thread
    tile = in_pieces(tile_for(total, dim, per_thread), per_thread, loc.element_size())
    tensors, layouts = (out, angles, loc, parameter, seed), (layout, scalars(parameter))
    _draw(tile, tensors, total, *layouts, int(source), keep_angle, lanes(tile), dim)
    return out, angles


@Kernel
def _draw(
    out: tl.tensor,
    angles: tl.tensor,
    loc: tl.tensor,
    parameter: tl.tensor,
    seed: tl.tensor,
    total: tl.tensor,
    loc_layout: tl.tuple,
    parameter_layout: tl.tuple,
    SOURCE: tl.constexpr,
    KEEP_ANGLE: tl.constexpr,
    TRIES: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`portable._place` explains the reflection."""
    ENTRY: tl.constexpr = tl.float64 if out.dtype.element_ty == tl.float64 else tl.float32
    # The squares of a natural parameter can leave the range of float32.
    WIDE: tl.constexpr = tl.float64 if SOURCE == _NATURAL or DIM > _LONGEST_IN_FLOAT32 else ENTRY
    PIECES: tl.constexpr = (DIM + COLUMNS - 1) // COLUMNS
    UNROLL: tl.constexpr = PIECES if PIECES <= _MOST_UNROLLED else 1
    row, exists = own_rows(total, ROWS)
    centre, key = locate(row, loc_layout), tl.load(seed)

    zero = tl.zeros((ROWS, COLUMNS), WIDE)
    z_z, z_loc, loc_loc = zero, zero, zero
    for start in tl.range(0, DIM, COLUMNS, loop_unroll_factor=UNROLL):
        z = _tangents(key, row, start, DIM, COLUMNS, ENTRY).to(WIDE)
        entries = read_tile(loc, centre, start, DIM, COLUMNS).to(WIDE)
        z_z, z_loc, loc_loc = z_z + z * z, z_loc + z * entries, loc_loc + entries * entries
    z_z += 0 * loc_loc  # Gives these sums one layout among threads, or z would be drawn for each.
    z_z, z_loc, loc_loc = tl.sum(z_z, 1), tl.sum(z_loc, 1), tl.sum(loc_loc, 1)
    over_length = rsqrt(loc_loc)
    mu_1 = read(loc + centre * DIM) * over_length

    k = read_parameters(parameter, parameter_layout, row)
    if SOURCE == _NATURAL:
        k = nan_outside_range(k * tl.sqrt(loc_loc))
        short = loc_loc < _LEAST_SQUARE
        over_length, mu_1 = tl.where(short, 0.0, over_length), tl.where(short, 1.0, mu_1)
    if SOURCE == _HALF_TANGENT:
        half_tangent = k
    else:
        half_tangent = _half_tangents(key, row, k.to(WIDE), DIM, TRIES)
    sine, versine = _sine_and_versine(half_tangent)
    sine, cosine = sine.to(WIDE), (1 - versine).to(WIDE)
    # A GPU's float32 division is approximate: a Newton step brings the pair back to the circle.
    excess = (sine * sine + (cosine - 1) * (cosine + 1)) * 0.5
    sine, cosine = sine - excess * sine, cosine - excess * cosine
    scale, mu_z = sine * rsqrt(z_z), z_loc * over_length
    along = (cosine - scale * mu_z / (1 + tl.abs(mu_1))) * over_length
    head = (cosine * mu_1 - scale * tl.where(mu_1 < 0, -mu_z, mu_z)).to(ENTRY)

    for start in tl.range(0, DIM, COLUMNS, loop_unroll_factor=UNROLL):
        z = _tangents(key, row, start, DIM, COLUMNS, ENTRY)
        shift = along[:, None] * read_tile(loc, centre, start, DIM, COLUMNS)
        point = scale.to(ENTRY)[:, None] * z + shift.to(ENTRY)
        point = tl.where(start + tl.arange(0, COLUMNS)[None, :] == 0, head[:, None], point)
        write_tile(out, row, exists, start, point, DIM)
    if KEEP_ANGLE:
        write(angles + row, half_tangent, exists)


@triton.jit
def _tangents(
    seed: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Part of a normal vector across the first axis."""
    z, column = normals(seed, row, start, COLUMNS, DTYPE), start + tl.arange(0, COLUMNS)[None, :]
    if DIM < 8:  # So few entries could all be zero, which would leave no direction.
        z = tl.where(z == 0, 2.0**-30, z)
    return tl.where((column > 0) & (column < DIM), z, 0.0)


@triton.jit
def _half_tangents(
    seed: tl.tensor, row: tl.tensor, k: tl.tensor, DIM: tl.constexpr, TRIES: tl.constexpr
) -> tl.tensor:
    """tan(theta / 2) from each row's first proposal that Wood's step accepts, `TRIES` at a time."""
    b = ((DIM - 1) / 4 / (k / 2 + hypot(k / 2, (DIM - 1) / 4)))[:, None]
    lane, made = tl.arange(0, TRIES), 0
    square = tl.full(k.shape, -1, k.dtype)  # negative while the row has none
    while tl.max((square < 0).to(tl.int32)) > 0:
        radial, turn, threshold, _ = uniforms(seed, row, made + lane, ANGLE_STREAM, k.dtype)
        if DIM == 2:
            q, r = tl.zeros_like(radial), tl.zeros_like(radial) + 1
        else:
            q, complement = exp_and_complement(tl.log(radial) * (2 / (DIM - 2)))
            r = tl.sqrt(complement)
        turn *= math.pi / 2
        proposal, e = _wood_proposal(b, q, r, tl.sin(turn), tl.cos(turn))
        rejected = tl.log(threshold) >= (DIM - 1) * (log1p(e) - e)  # NaN passes, and stays NaN
        first = tl.min(tl.where(rejected, TRIES, lane[None, :]), 1)
        chosen = tl.sum(tl.where(lane[None, :] == first[:, None], proposal, 0.0), 1)
        square = tl.where((square < 0) & (first < TRIES), chosen, square)
        made += TRIES
    return tl.sqrt(square)
