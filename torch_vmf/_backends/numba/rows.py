"""Reading blocks of scalars and of rows, sums along rows, and combinations of rows.

Scalars may have any dtype and strides, so that neither needs a new kernel.
Each row's scalars are in blocks, from which kernels load lanes. LLVM vectorises the loops here:
along long rows, and across the shortest ones, whose dimension binding compiles in.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from ..binding import Choices
from ..operands import Form, axes_in, batch_of
from ..primitives import Real, any_true
from .compiler import by_type, inlined, outlined, summing
from .lanes import LANES, lane_numbers
from .launch import constant
from .memory import BLOCK, Pointer, advance, load, narrowed, on_stack, pointer_to, store, widened

_DTYPES = torch.float64, torch.float32, torch.float16, torch.bfloat16
_FLOAT64, _FLOAT32, _FLOAT16, _ = range(4)
_DTYPE, _OFFSET, _AXES, _SIZE, _STRIDE = range(5)


def describe(form: Form, shape: Sequence[int], offset: int = 0) -> Tensor:
    """A layout: the dtype, an offset, the number of axes, and then their sizes and strides."""
    axes = axes_in(shape, form)
    return constant([_DTYPES.index(form.dtype), offset, len(axes) // 2, *axes])


@inlined
def is_evenly_spaced(layout: Pointer, stride: int) -> bool:
    """With a stride of 0, whether one row serves all."""
    return layout[_AXES] == 1 and layout[_STRIDE] == stride


@inlined
def _offset(layout: Pointer, outer: int) -> int:
    """Where a run along the innermost axis starts."""
    offset, last = layout[_OFFSET], _SIZE + 2 * (layout[_AXES] - 1)
    for axis in range(_SIZE + 2, last, 2):
        offset += outer % layout[axis] * layout[axis + 1]
        outer //= layout[axis]
    return offset + outer * layout[last + 1]


@outlined
def find_rows(offsets: Pointer, layout: Pointer, first: int, count: int) -> None:
    """Write the offsets of `count` rows from row `first` on."""
    size, stride, done = layout[_SIZE], layout[_STRIDE], 0
    outer, inner = first // size, first % size
    while done < count:
        base, run = _offset(layout, outer) + inner * stride, min(size - inner, count - done)
        for i in range(0, run, LANES):
            store(offsets, done + i, (lane_numbers() + i) * stride + base, LANES)
        done, outer, inner = done + run, outer + 1, 0


@inlined
def _read_run(out: Pointer, source: Pointer, stride: int, count: int) -> None:
    if stride == 0:
        for i in range(0, count, LANES):
            store(out, i, source[0], LANES)
    elif stride == 1:
        for i in range(0, count, LANES):
            store(out, i, load(source, i, count - i), LANES)
    else:
        for i in range(count):
            out[i] = source[i * stride]


@outlined
def read_block(out: Pointer, address: int, layout: Pointer, first: int, count: int) -> None:
    """Copy scalars to float64 scratch. Spare lanes repeat the last one."""
    dtype, size, stride, done = layout[_DTYPE], layout[_SIZE], layout[_STRIDE], 0
    outer, inner = first // size, first % size
    while done < count:
        base, run = _offset(layout, outer) + inner * stride, min(size - inner, count - done)
        target = advance(out, done)
        if dtype == _FLOAT64:
            _read_run(target, advance(pointer_to(np.float64, address), base), stride, run)
        elif dtype == _FLOAT32:
            _read_run(target, advance(pointer_to(np.float32, address), base), stride, run)
        else:
            i = 0
            while i < run:
                bits = pointer_to(np.int16, address)[base + i * stride]
                target[i] = widened(np.uint16(bits)) if dtype == _FLOAT16 else widened(bits)
                i += 1
        done, outer, inner = done + run, outer + 1, 0
    if count % LANES:
        store(out, count, out[count - 1], LANES)


@outlined
def write_block(values: Pointer, address: int, layout: Pointer, first: int, count: int) -> None:
    """Copy float64 scratch to a contiguous float32 or float64 tensor."""
    base = layout[_OFFSET] + first
    for i in range(0, count, LANES):
        if layout[_DTYPE] == _FLOAT64:
            store(pointer_to(np.float64, address), base + i, load(values, i, LANES), count - i)
        else:
            store(pointer_to(np.float32, address), base + i, load(values, i, LANES), count - i)


SHORT_DIM = 0  # Binding replaces this for short rows.

LONGEST_SHORT_ROW, _MANY_ROWS = 7, 2**14
_CACHED = 2**11  # entries of each operand: a group is read twice, and should stay in the L1 cache
_PIECE = 2**10  # Summing long rows in pieces keeps the sums right to rounding.


class RowGroup(NamedTuple):
    first: int
    count: int  # type: ignore[assignment]
    dim: int
    is_first: bool  # of the groups that this call of the kernel handles


class Rows(NamedTuple):
    """One tensor's rows, with scratch for a block of offsets and for a block of short rows."""

    start: Pointer
    layout: Pointer
    offsets: Pointer
    copy: Pointer


class Gram(NamedTuple):
    xx: Real
    xy: Real
    yy: Real
    xz: Real
    yz: Real
    zz: Real


def dim_choice(dim: int, rows: int) -> Choices:
    """A kernel of its own takes seconds to compile. From d = 4, only large batches gain by it."""
    is_short = dim <= (LONGEST_SHORT_ROW if rows >= _MANY_ROWS else 3)
    return (("SHORT_DIM", dim if is_short else 0),)


def group_size(dim: int) -> int:
    size = min(BLOCK, max(1, _CACHED // dim))
    return size - size % LANES or size


def row_layout(vectors: Form, shape: torch.Size) -> Tensor:
    return describe(batch_of(vectors), shape)


@intrinsic
def new_rows_of(typing: Any, start: Any, layout: Any) -> Any:
    """`Rows`, with scratch in the caller's frame."""
    kind = types.BaseTuple.from_types([start, layout, types.CPointer(types.int64), start], Rows)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        offsets = on_stack(context, builder, types.int64, 1)
        copy = on_stack(context, builder, start.dtype, LONGEST_SHORT_ROW)
        return context.make_tuple(builder, kind, [*args, offsets, copy])

    return kind(start, layout), generate


@intrinsic
def new_gram(typing: Any) -> Any:
    """A `Gram` of blocks in the caller's frame."""
    kind = types.BaseTuple.from_types([types.CPointer(types.float64)] * len(Gram._fields), Gram)

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        blocks = [on_stack(context, builder, types.float64, 1) for _ in kind]
        return context.make_tuple(builder, kind, blocks)

    return kind(), generate


def width(group: RowGroup) -> int:
    return SHORT_DIM or group.dim


def select(rows: Rows, group: RowGroup) -> Rows:
    """This group's rows. Short ones are side by side, in a copy if need be."""
    if SHORT_DIM and is_evenly_spaced(rows.layout, SHORT_DIM):
        return Rows(
            advance(rows.start, group.first * SHORT_DIM), rows.layout, rows.offsets, rows.copy
        )
    if group.is_first or not is_evenly_spaced(rows.layout, 0):
        find_rows(rows.offsets, rows.layout, group.first, group.count)
        for i in range(group.count if SHORT_DIM else 0):
            for j in range(SHORT_DIM):
                rows.copy[i * SHORT_DIM + j] = rows.start[rows.offsets[i] + j]
    return Rows(rows.copy if SHORT_DIM else rows.start, rows.layout, rows.offsets, rows.copy)


def row(rows: Rows, i: int) -> Pointer:
    return advance(rows.start, i * SHORT_DIM if SHORT_DIM else rows.offsets[i])


@summing
def _products(x: Pointer, y: Pointer, z: Pointer, start: int, stop: int) -> Any:
    xx = xy = yy = xz = yz = zz = 0.0
    for j in range(start, stop):
        a, b, c = np.float64(widened(x[j])), np.float64(widened(y[j])), np.float64(widened(z[j]))
        xx, xy, yy = xx + a * a, xy + a * b, yy + b * b
        xz, yz, zz = xz + a * c, yz + b * c, zz + c * c
    return xx, xy, yy, xz, yz, zz


def fill_gram(sums: Gram, x: Rows, y: Rows, z: Rows, group: RowGroup) -> None:
    """Dot products in float64, into blocks. The compiler drops those that are never read."""
    xx, xy, yy, xz, yz, zz = sums
    for i in range(group.count):
        parts = _products(row(x, i), row(y, i), row(z, i), 0, min(width(group), _PIECE))
        xx[i], xy[i], yy[i], xz[i], yz[i], zz[i] = parts
    if width(group) > _PIECE:  # Such a group has one row.
        xx[1] = xy[1] = yy[1] = xz[1] = yz[1] = zz[1] = 0
    for start in range(_PIECE, width(group), _PIECE):
        parts = _products(row(x, 0), row(y, 0), row(z, 0), start, min(group.dim, start + _PIECE))
        _add(xx, parts[0])
        _add(xy, parts[1])
        _add(yy, parts[2])
        _add(xz, parts[3])
        _add(yz, parts[4])
        _add(zz, parts[5])


def _add(total: Pointer, term: float) -> None:
    """Kahan's summation, with the sum in entry 0 and what rounding added to it in entry 1."""
    before, term = total[0], term - total[1]
    total[0] = before + term
    total[1] = (total[0] - before) - term if total[0] < np.inf else 0  # Overflow stays infinite.


@inlined
def gram_lanes(sums: Gram, i: int) -> Gram:
    xx, xy, yy = load(sums.xx, i, LANES), load(sums.xy, i, LANES), load(sums.yy, i, LANES)
    return Gram(
        xx, xy, yy, load(sums.xz, i, LANES), load(sums.yz, i, LANES), load(sums.zz, i, LANES)
    )


def combine(
    out: Pointer, group: RowGroup, a: Pointer, x: Rows, b: Pointer, y: Any, c: Pointer, z: Any
) -> None:
    """Write a x + b y + c z, in the precision of the blocks of factors. Last terms may be None."""
    dim = width(group)
    for i in range(group.count):
        target, first, one = advance(out, (group.first + i) * dim), row(x, i), a[i]
        if y is not None:
            second, two = row(y, i), b[i]
        if z is not None:
            third, three = row(z, i), c[i]
        for j in range(dim):
            value = one * widened(first[j])
            if y is not None:
                value += two * widened(second[j])
            if z is not None:
                value += three * widened(third[j])
            target[j] = narrowed(value, out)


def clear(out: Pointer, group: RowGroup, chosen: Pointer) -> None:
    """Overwrite with zeros the rows whose entry in `chosen` is not zero."""
    for i in range(group.count):
        for j in range(group.dim if chosen[i] else 0):
            out[(group.first + i) * group.dim + j] = 0


@inlined
def put(block: Pointer, i: int, lanes: Real) -> None:
    store(block, i, lanes, LANES)


@inlined
def get(block: Pointer, i: int) -> Real:
    return load(block, i, LANES)


@by_type
def _least_square(pointer: Any) -> Any:
    """A sum of 0 may have underflowed for float64 rows, but for others means a row of zeros."""
    return (lambda pointer: -1.0) if pointer.dtype == types.float64 else (lambda pointer: 0.0)


def needs_rescaling(rows: Rows, squares: Real, rest: int) -> int:
    """1 if one of the first `rest` rows is too long or too short for float32 arithmetic.

    A kernel returns this, and is then run again on rows divided by their `largest_entries`.
    """
    is_short = (squares < 1e-30) & (squares > _least_square(rows.start))
    return 1 if any_true((is_short | (squares > 1e30)) & (lane_numbers() < rest)) else 0
