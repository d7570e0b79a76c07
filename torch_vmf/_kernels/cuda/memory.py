"""Reading broadcast tensors in place, and writing dense ones.

A layout is `(size, stride, ..., size, stride, stride)`, from the innermost batch axis outwards,
with strides counted in rows. The outermost axis needs no size.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import INTERPRETED

Layout = tuple[int, ...]


def rows(tensor: Tensor, shape: torch.Size) -> tuple[Tensor, Layout]:
    """The tensor, copied if its rows are not whole rows apart, and their layout in `shape`."""
    layout = _row_layout(shape, tensor.shape, tensor.stride())
    if layout is None:
        return rows(tensor.clone(memory_format=torch.contiguous_format), shape)
    return tensor, layout


def scalars(tensor: Tensor) -> Layout:
    return _layout(tensor.shape, tensor.stride())


@functools.lru_cache(maxsize=1024)
def _row_layout(shape: torch.Size, sizes: torch.Size, strides: Layout) -> Layout | None:
    dim = sizes[-1]
    steps = [step if size > 1 else 0 for size, step in zip(sizes[:-1], strides, strict=False)]
    if shape.numel() and (strides[-1] != 1 or any(step % dim for step in steps)):
        return None
    return _layout(shape, (0,) * (len(shape) - len(steps)) + tuple(step // dim for step in steps))


@functools.lru_cache(maxsize=1024)
def _layout(shape: torch.Size, strides: Layout) -> Layout:
    merged: list[int] = []
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if merged and stride == merged[-2] * merged[-1]:
            merged[-2] *= size
        elif size > 1:
            merged += size, stride
    return (*merged[:-2], merged[-1]) if merged else (0,)


@triton.jit
def locate(row: tl.tensor, layout: tl.tuple) -> tl.tensor:
    """Where each row of the broadcast shape is stored, counted in rows."""
    found = tl.zeros_like(row)
    for axis in tl.static_range(0, len(layout) - 1, 2):
        found += row % layout[axis] * layout[axis + 1]
        row = row // layout[axis]
    return found + row * layout[len(layout) - 1]


@triton.jit
def _widened(value: tl.tensor) -> tl.tensor:
    if value.dtype != tl.float64:
        value = value.to(tl.float32)
    return value


@triton.jit
def read(pointer: tl.tensor) -> tl.tensor:
    """Values in float32 or float64."""
    return _widened(tl.load(pointer))


@triton.jit
def read_parameters(pointer: tl.tensor, layout: tl.tuple, row: tl.tensor) -> tl.tensor:
    return nan_outside_range(read(pointer + locate(row, layout)).to(tl.float64))


@triton.jit
def nan_outside_range(k: tl.tensor) -> tl.tensor:
    return tl.where((k >= 0) & (k < float("inf")), k, float("nan"))


@triton.jit
def read_tile(
    pointer: tl.tensor, row: tl.tensor, start: tl.tensor, DIM: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Part of each stored row in float32 or float64, and zeros past its end."""
    column = start + tl.arange(0, COLUMNS)[None, :]
    return _widened(tl.load(pointer + row[:, None] * DIM + column, column < DIM, 0.0))


@triton.jit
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


@triton.jit
def write(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    if pointer.dtype.element_ty != tl.float64:
        value = value.to(tl.float32)
    if INTERPRETED and pointer.dtype.element_ty == tl.bfloat16:
        # The interpreter truncates where a GPU rounds to the nearest even value.
        bits = value.to(tl.uint32, bitcast=True)
        value = (bits + 0x7FFF + (bits >> 16 & 1)).to(tl.float32, bitcast=True)
    tl.store(pointer, value, mask)
