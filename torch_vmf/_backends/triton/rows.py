"""Sharing rows out among programs, reading them in place, and writing dense ones.

A layout is `(size, stride, ..., size, stride, stride)`, from the innermost batch axis outwards,
with strides counted in rows. The outermost axis needs no size.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..operands import Form, axes_in, form
from ..primitives import Real
from .launch import INTERPRETED, Tile

Layout = tuple[int, ...]


def whole_rows(vectors: Tensor) -> Tensor:
    """The vectors, copied unless each is dense and they are whole rows apart."""
    if vectors.is_contiguous():
        return vectors
    (*sizes, dim), (*steps, last) = vectors.shape, vectors.stride()
    if last == 1 and not any(n > 1 and step % dim for n, step in zip(sizes, steps, strict=True)):
        return vectors
    form(vectors)  # which checks that there is memory to copy
    return vectors.contiguous()


def row_layout(shape: torch.Size, vectors: Form) -> Layout:
    steps = tuple(step // vectors.shape[-1] for step in vectors.strides[:-1])
    return layout_of(shape, Form(vectors.shape[:-1], steps, vectors.dtype))


def layout_of(shape: torch.Size, scalars: Form) -> Layout:
    *inner, _, outermost = axes_in(shape, scalars)
    return *inner, outermost


def locate(row: tl.tensor, layout: tl.tuple) -> tl.tensor:
    """Where each row of the broadcast shape is stored, counted in rows."""
    found = tl.zeros_like(row)
    for axis in tl.static_range(0, len(layout) - 1, 2):
        found += row % layout[axis] * layout[axis + 1]
        row = row // layout[axis]
    return found + row * layout[len(layout) - 1]


def _widened(value: tl.tensor) -> tl.tensor:
    if value.dtype != tl.float64:
        value = value.to(tl.float32)
    return value


def read(pointer: tl.tensor) -> tl.tensor:
    """Values in float32 or float64."""
    return _widened(tl.load(pointer))


def read_tile(
    pointer: tl.tensor, row: tl.tensor, start: tl.tensor, DIM: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Part of each stored row in float32 or float64, and zeros past its end."""
    column = start + tl.arange(0, COLUMNS)[None, :]
    return _widened(tl.load(pointer + row[:, None] * DIM + column, column < DIM, 0.0))


def write_tile(
    pointer: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    start: tl.tensor,
    tile: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    column = start + tl.arange(0, tile.shape[1])[None, :]
    write(pointer + row[:, None] * DIM + column, tile, exists[:, None] & (column < DIM))


def write(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    if pointer.dtype.element_ty != tl.float64:
        value = value.to(tl.float32)
    if INTERPRETED and pointer.dtype.element_ty == tl.bfloat16:
        # The interpreter truncates where a GPU rounds to the nearest even value.
        bits = value.to(tl.uint32, bitcast=True)
        value = (bits + 0x7FFF + (bits >> 16 & 1)).to(tl.float32, bitcast=True)
    tl.store(pointer, value, mask)


LONGEST_IN_FLOAT32 = 4096  # Longer rows are summed in float64.


class Rows(NamedTuple):
    """Rows that are read times `scale`, a power of two that brings their largest entry near 1."""

    pointer: Any
    row: Real
    scale: Real


def scaled_rows(
    pointer: Real, row: Real, model: Real, DIM: tl.constexpr, COLUMNS: tl.constexpr
) -> Rows:
    """They are read in the precision of `model`."""
    largest = tl.zeros((row.shape[0], COLUMNS), model.dtype)
    for start in range(0, DIM, COLUMNS):
        entries = read_tile(pointer, row, start, DIM, COLUMNS).to(model.dtype)
        largest = tl.maximum(largest, tl.abs(entries))
    top = tl.max(largest, 1)
    if model.dtype == tl.float64:
        exponent = tl.maximum(2046 - (top.to(tl.int64, bitcast=True) >> 52), 1)
        scale = (exponent << 52).to(tl.float64, bitcast=True)
    else:
        exponent = tl.maximum(254 - (top.to(tl.int32, bitcast=True) >> 23), 1)
        scale = (exponent << 23).to(tl.float32, bitcast=True)
    return Rows(pointer, row, scale)


def piece(rows: Any, start: Real, DIM: tl.constexpr, COLUMNS: tl.constexpr) -> Real:
    entries = read_tile(rows.pointer, rows.row, start, DIM, COLUMNS)
    return entries.to(rows.scale.dtype) * rows.scale[:, None]


def new_sums(model: Real, DIM: tl.constexpr, COLUMNS: tl.constexpr) -> Real:
    """A tile of zeros, in which to sum along rows."""
    if DIM > LONGEST_IN_FLOAT32:
        zeros = tl.zeros((model.shape[0], COLUMNS), tl.float64)
    else:
        zeros = tl.zeros((model.shape[0], COLUMNS), model.dtype)
    return zeros


def squares(rows: Any, DIM: tl.constexpr, COLUMNS: tl.constexpr) -> Real:
    sums = new_sums(rows.scale, DIM, COLUMNS)
    for start in range(0, DIM, COLUMNS):
        entries = piece(rows, start, DIM, COLUMNS)
        sums += entries * entries
    return tl.sum(sums, 1).to(rows.scale.dtype)


def precision_of(pointer: Real, ROWS: tl.constexpr) -> Real:
    """A zero for each row, in the type that computes with what `pointer` holds."""
    if pointer.dtype.element_ty == tl.float64:
        zeros = tl.zeros((ROWS,), tl.float64)
    else:
        zeros = tl.zeros((ROWS,), tl.float32)
    return zeros


_WARP, _MOST_WARPS = 32, 8
_SCALAR_WARPS = 2
# The interpreter pays for each operation, whatever its size, so it gets tiles of up to this many
# elements. No result depends on the tiling, but for the order of sums.
_INTERPRETED_TILE = 2**18 if INTERPRETED else 0


def tile_for(total: int, dim: int, per_thread: int) -> Tile:
    """The tile for `total` rows, of which a thread holds at most `per_thread` entries at once."""
    if not _INTERPRETED_TILE:
        return _device_tile(dim, per_thread)
    columns = min(max(4, triton.next_power_of_2(dim)), _INTERPRETED_TILE // 4)
    return Tile(min(triton.next_power_of_2(total or 1), _INTERPRETED_TILE // columns), columns, 1)


def summing_tile(total: int, dim: int) -> Tile:
    """For a kernel that keeps several sums along rows. Those in float64 take two registers each."""
    return tile_for(total, dim, 16 if dim <= LONGEST_IN_FLOAT32 else 8)


def _device_tile(dim: int, per_thread: int) -> Tile:
    """One warp where that is enough: it sums without barriers, and small batches spread widely."""
    per_warp = _WARP * per_thread
    columns = min(max(4, triton.next_power_of_2(dim)), _MOST_WARPS * per_warp)
    return Tile(min(max(1, per_warp // columns), _WARP), columns, max(1, columns // per_warp))


def in_pieces(tile: Tile, per_thread: int, itemsize: int) -> Tile:
    """The tile cut into pieces of four entries for each thread, but half a cache line at least.

    Triton spreads a row over as many threads as it can, and each repeats what is done once for that
    row. Narrow pieces leave a row to few.
    """
    columns = min(tile.columns, max(4 * tile.columns // per_thread, 64 // itemsize))
    return tile if _INTERPRETED_TILE else Tile(tile.rows, columns, tile.warps)


def scalar_tile(total: int) -> Tile:
    """A thread for each row."""
    return (
        tile_for(total, 1, 4)
        if _INTERPRETED_TILE
        else Tile(_SCALAR_WARPS * _WARP, 1, _SCALAR_WARPS)
    )


def lanes(tile: Tile) -> int:
    """How many threads of a warp can share the work that is done once for a row."""
    return min(_WARP, max(1, _WARP * tile.warps // tile.rows))


def program_rows(total: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """This program's rows in 64 bits, and which exist. The others repeat the last, to be read."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return tl.minimum(row, total - 1), row < total
