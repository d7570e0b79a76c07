"""The versine and its backward pass in Triton."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from .._backends.operands import Form, batch_of, cached_plan, common_dim, form, joint_batch
from .._backends.primitives import Real, like
from .._backends.triton.launch import Kernel, Launch
from .._backends.triton.rows import (
    layout_of,
    locate,
    new_sums,
    piece,
    precision_of,
    program_rows,
    read,
    row_layout,
    scaled_rows,
    squares,
    summing_tile,
    whole_rows,
    write,
    write_tile,
)
from .._core.rows import normalized
from .._tensors.geometry import dot, is_pairwise, unit
from .._tensors.precision import cast, rounds_products
from .versine import factors, has_half_precision, over_length

# A float64 product's cosine is off by some 2^-52, which the concentration then multiplies. Up to
# this size of cosine, that is less than what rounding the inputs does to a result of each dtype.
_LARGEST_COSINE = {torch.float64: 0.75, torch.float32: 1 - 2.0**-20}
_LARGEST_FLOAT32_COSINE = 0.9  # likewise, for a product in float32
_PAIRS = 256


class Chord(NamedTuple):
    """Of y - ratio x, where the ratio is near that of their lengths. Its sums do not cancel."""

    ratio: Real
    over_x: Real
    over_y: Real
    square: Real  # over |y|^2
    along: Real  # its part along x, over |y|


def compute_versines(first: Tensor, second: Tensor, dtype: torch.dtype) -> Tensor:
    first, second = whole_rows(first), whole_rows(second)
    in_float32 = (
        dtype == torch.float32 and has_half_precision(first, second) and not rounds_products(first)
    )
    launch, shape, pairwise = _plan(form(first), form(second), dtype, in_float32)
    out = first.new_empty(shape, dtype=dtype)
    if pairwise:
        x, y = (
            normalized(cast(v.detach(), dtype)) if in_float32 else unit(v.detach())
            for v in (first, second)
        )
        launch(out, dot(x, y).contiguous(), first, second)
    else:
        launch(out, first, second)
    return out


@cached_plan
def _plan(
    first: Form, second: Form, dtype: torch.dtype, in_float32: bool
) -> tuple[Launch, torch.Size, bool]:
    shape, dim = joint_batch(batch_of(first), batch_of(second)), common_dim(first, second)
    total, layouts = shape.numel(), (row_layout(shape, first), row_layout(shape, second))
    tile = summing_tile(total, dim)
    if not is_pairwise(first.shape, second.shape):
        return _paired.plan(tile, total, *layouts, dim), shape, False
    largest = _LARGEST_FLOAT32_COSINE if in_float32 else _LARGEST_COSINE[dtype]
    constants = largest, min(tile.rows, _PAIRS), dim
    return _from_cosines.plan(tile._replace(rows=_PAIRS), total, *layouts, *constants), shape, True


def versine_backward(
    pull: Tensor, radial: Tensor | None, moved: Tensor, fixed: Tensor, natural: bool
) -> Tensor:
    tensors = whole_rows(moved), whole_rows(fixed), pull, pull if radial is None else radial
    out = pull.new_empty((*pull.shape, moved.shape[-1]))
    _plan_backward(*map(form, tensors), radial is not None, natural)(out, *tensors)
    return out


@cached_plan
def _plan_backward(moved: Form, fixed: Form, pull: Form, radial: Form, *flags: bool) -> Launch:
    shape, total, dim = pull.shape, pull.shape.numel(), common_dim(moved, fixed)
    layouts = row_layout(shape, moved), row_layout(shape, fixed)
    scalars = layout_of(shape, pull), layout_of(shape, radial)
    tile = summing_tile(total, dim)
    return _versine_backward.plan(tile, total, layouts + scalars, *map(int, flags), dim)


def _chord(x: Any, y: Any, DIM: tl.constexpr, COLUMNS: tl.constexpr) -> Chord:
    x_x, y_y = squares(x, DIM, COLUMNS), squares(y, DIM, COLUMNS)
    over_x, over_y = over_length(x_x), over_length(y_y)
    ratio, square = tl.where(x_x == y_y, 1.0, y_y * over_y * over_x), new_sums(x_x, DIM, COLUMNS)
    along = square
    for start in range(0, DIM, COLUMNS):
        entries = piece(x, start, DIM, COLUMNS)
        chord = piece(y, start, DIM, COLUMNS) - ratio[:, None] * entries
        square, along = square + chord * chord, along + chord * entries
    square, along = like(x_x, tl.sum(square, 1)), like(x_x, tl.sum(along, 1))
    return Chord(ratio, over_x, over_y, square * over_y * over_y, along * over_x * over_y)


def _versines(
    first: Real,
    x_row: Real,
    second: Real,
    y_row: Real,
    model: Real,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> Real:
    x = scaled_rows(first, x_row, model, DIM, COLUMNS)
    chord = _chord(x, scaled_rows(second, y_row, model, DIM, COLUMNS), DIM, COLUMNS)
    # The cosine is 1 + along. Near 1, the part across x does not mind the ratio's rounding.
    across = tl.abs(chord.square - chord.along * chord.along)
    versine = tl.where(chord.along > -0.5, across / (2 + chord.along), -chord.along)
    return tl.where((chord.over_x == 0) | (chord.over_y == 0), float("nan"), versine)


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
    row, exists = program_rows(total, ROWS)
    x_row, y_row = locate(row, first_layout), locate(row, second_layout)
    versines = _versines(first, x_row, second, y_row, precision_of(out, ROWS), DIM, COLUMNS)
    write(out + row, versines, exists)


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
    pair, exists = program_rows(total, ROWS)
    cosine = tl.load(cosines + pair)
    near = exists & (cosine > LARGEST_COSINE)
    write(out + pair, tl.where(cosine < -1, 2.0, 1 - cosine), exists & ~near)

    ranks, count, done = tl.cumsum(near.to(tl.int32), 0), tl.sum(near.to(tl.int32)), 0
    while done < count:
        rank = done + tl.arange(0, AT_ONCE)
        before = tl.sum((ranks[None, :] <= tl.minimum(rank, count - 1)[:, None]).to(tl.int32), 1)
        row = tl.program_id(0).to(tl.int64) * ROWS + before
        x_row, y_row = locate(row, first_layout), locate(row, second_layout)
        versines = _versines(first, x_row, second, y_row, precision_of(out, AT_ONCE), DIM, COLUMNS)
        write(out + row, versines, rank < count)
        done += AT_ONCE


@Kernel
def _versine_backward(
    out: tl.tensor,
    moved: tl.tensor,
    fixed: tl.tensor,
    pulls: tl.tensor,
    radials: tl.tensor,
    total: tl.tensor,
    layouts: tl.tuple,
    HAS_RADIAL: tl.constexpr,
    NATURAL: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The chord stands in for y, since the two differ only along x."""
    row, exists = program_rows(total, ROWS)
    model = precision_of(out, ROWS)
    x = scaled_rows(moved, locate(row, layouts[0]), model, DIM, COLUMNS)
    y = scaled_rows(fixed, locate(row, layouts[1]), model, DIM, COLUMNS)
    chord = _chord(x, y, DIM, COLUMNS)
    pull, radial = like(model, read(pulls + locate(row, layouts[2]))), model
    if HAS_RADIAL:
        radial = like(model, read(radials + locate(row, layouts[3])))
    a, b = factors(pull, radial, chord.along, chord.over_x, chord.over_y, NATURAL)
    scale, dropped = model + 1, (pull == 0) & (radial == 0)
    if not NATURAL:
        scale = tl.where(chord.over_x == 0, float("nan"), x.scale)
    for start in range(0, DIM, COLUMNS):
        entries = piece(x, start, DIM, COLUMNS)
        difference = piece(y, start, DIM, COLUMNS) - chord.ratio[:, None] * entries
        value = (a[:, None] * entries + b[:, None] * difference) * scale[:, None]
        write_tile(out, row, exists, start, tl.where(dropped[:, None], 0.0, value), DIM)
