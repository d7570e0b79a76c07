"""1 - cos of the angle between directions: by the chord, or by a matrix product."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._geometry import broadcast_shape, dot, is_pairwise, unit
from ..._precision import result_dtype
from .launch import Kernel, Tile
from .memory import locate, read_tile, rows, write
from .tiles import own_rows, tile_for

# A float64 product's cosine is off by some 2^-52, which the concentration then multiplies. Up to
# this size of cosine, that is less than what rounding the inputs does to a result of each dtype.
_LARGEST_COSINE = {torch.float64: 0.75, torch.float32: 1 - 2.0**-20}
_PAIRS = 256


def versine(first: Tensor, second: Tensor) -> Tensor:
    shape, dim = broadcast_shape(first.shape[:-1], second.shape[:-1]), first.shape[-1]
    out = first.new_empty(shape, dtype=result_dtype(first.dtype, second.dtype))
    total = out.numel()
    (x, x_layout), (y, y_layout) = rows(first, shape), rows(second, shape)
    tile = tile_for(total, dim, 16)
    if is_pairwise(first.shape, second.shape):
        cosines = dot(unit(first.detach()), unit(second.detach())).contiguous()
        constants = _LARGEST_COSINE[out.dtype], min(tile.rows, _PAIRS), dim
        tile = Tile(_PAIRS, tile.columns, tile.warps)
        _from_cosines(tile, (out, cosines, x, y), total, x_layout, y_layout, *constants)
    else:
        _paired(tile, (out, x, y), total, x_layout, y_layout, dim)
    return out


@triton.jit
def dots(
    first: tl.tensor,
    x_row: tl.tensor,
    second: tl.tensor,
    y_row: tl.tensor,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The dot products of pairs of stored rows, in float64."""
    result = tl.zeros(x_row.shape, tl.float64)
    for start in range(0, DIM, COLUMNS):
        x = read_tile(first, x_row, start, DIM, COLUMNS).to(tl.float64)
        result += tl.sum(x * read_tile(second, y_row, start, DIM, COLUMNS), 1)
    return result


@triton.jit
def _half_squared_chords(
    first: tl.tensor,
    x_row: tl.tensor,
    second: tl.tensor,
    y_row: tl.tensor,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """|x / |x| - y / |y||^2 / 2, which keeps the digits that 1 - cos loses."""
    x_x = dots(first, x_row, first, x_row, DIM, COLUMNS)
    y_y = dots(second, y_row, second, y_row, DIM, COLUMNS)
    ratio, squares = (tl.sqrt(x_x) / tl.sqrt(y_y))[:, None], tl.zeros_like(x_x)
    for start in range(0, DIM, COLUMNS):
        x = read_tile(first, x_row, start, DIM, COLUMNS)
        chord = x - read_tile(second, y_row, start, DIM, COLUMNS) * ratio
        squares += tl.sum(chord * chord, 1)
    return squares / (2 * x_x)


@Kernel
def _paired(
    out: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    total: tl.tensor,
    first_layout: tl.tuple,
    second_layout: tl.tuple,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, exists = own_rows(total, ROWS)
    x_row, y_row = locate(row, first_layout), locate(row, second_layout)
    write(out + row, _half_squared_chords(first, x_row, second, y_row, DIM, COLUMNS), exists)


@Kernel
def _from_cosines(
    out: tl.tensor,
    cosines: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    total: tl.tensor,
    first_layout: tl.tuple,
    second_layout: tl.tuple,
    LARGEST_COSINE: tl.constexpr,
    AT_ONCE: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Takes the cosine where it is good enough, and gathers the other pairs for their chords."""
    pair, exists = own_rows(total, ROWS)
    cosine = tl.load(cosines + pair)
    near = exists & (tl.abs(cosine) > LARGEST_COSINE)
    write(out + pair, 1 - cosine, exists & ~near)

    ranks, count, done = tl.cumsum(near.to(tl.int32), 0), tl.sum(near.to(tl.int32)), 0
    while done < count:
        rank = done + tl.arange(0, AT_ONCE)
        before = tl.sum((ranks[None, :] <= tl.minimum(rank, count - 1)[:, None]).to(tl.int32), 1)
        row = tl.program_id(0).to(tl.int64) * ROWS + before
        x_row, y_row = locate(row, first_layout), locate(row, second_layout)
        versines = _half_squared_chords(first, x_row, second, y_row, DIM, COLUMNS)
        write(out + row, versines, rank < count)
        done += AT_ONCE
