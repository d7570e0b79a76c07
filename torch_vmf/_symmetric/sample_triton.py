"""The draw in one Triton launch, and its backward pass in another.

Kernels walk along their rows to sum, and then to write. Where a row fits the registers the walks
are unrolled, and the compiler keeps its normals. Longer rows draw them again.
"""

import torch
import triton.language as tl
from torch import Generator, Tensor

from .._backends.operands import Form, batch_of, cached_plan, common_dim, form, joint_batch
from .._backends.primitives import Real, like
from .._backends.triton.launch import Kernel, Launch
from .._backends.triton.random import normals
from .._backends.triton.rows import (
    in_pieces,
    lanes,
    layout_of,
    locate,
    new_sums,
    piece,
    precision_of,
    program_rows,
    read,
    read_tile,
    row_layout,
    scaled_rows,
    squares,
    summing_tile,
    tile_for,
    whole_rows,
    write,
    write_tile,
)
from .._tensors.precision import result_dtype
from .angle import AngleDerivative
from .angle_triton import half_tangents
from .families.registry import specialize
from .sample import angle_dtype, cotangents, reflection
from .versine import over_length

_MOST_UNROLLED = 8


def draw_points(
    loc: Tensor,
    k: Tensor,
    seed: Tensor,
    generator: Generator | None,
    family: str,
    natural: bool,
    outputs: int,
) -> tuple[Tensor, ...]:
    loc = whole_rows(loc)
    launch, shape, real = _plan(form(loc), form(k), outputs, family, natural)
    x = loc.new_empty(shape)
    t = loc.new_empty(shape[:-1] if outputs > 1 else 1, dtype=real)
    chord = torch.empty_like(x) if outputs > 2 else x
    launch(x, t, chord, loc, k, seed)
    return (x, t, chord)[:outputs]


@cached_plan
def _plan(
    loc: Form, k: Form, outputs: int, family: str, natural: bool
) -> tuple[Launch, tuple[int, ...], torch.dtype]:
    """The launch, the shape of the samples, and the dtype of their angles."""
    shape, dim = joint_batch(batch_of(loc), k), loc.shape[-1]
    # As many entries as a thread's registers hold. Unaligned rows need an address for each.
    per_thread = 8 if loc.dtype == torch.float64 else 16 if dim % 4 else 32
    tile = in_pieces(tile_for(shape.numel(), dim, per_thread), per_thread, loc.dtype.itemsize)
    rest = row_layout(shape, loc), layout_of(shape, k), outputs, int(natural), lanes(tile), dim
    launch = _draw.plan(tile, shape.numel(), *rest, choices=specialize(family, dim))
    return launch, (*shape, dim), angle_dtype(loc.dtype, k.dtype, natural)


def sample_backward(
    grad: Tensor,
    x: Tensor,
    loc: Tensor,
    k: Tensor,
    t: Tensor,
    family: str,
    needs_k: bool,
    is_chord: bool,
    natural: bool,
) -> tuple[Tensor, Tensor]:
    dim, dtype = loc.shape[-1], result_dtype(loc.dtype)
    dy_dk = AngleDerivative(k, t, family, dim, dtype).forward() if needs_k else t
    tensors = whole_rows(grad), whole_rows(x), whole_rows(loc), k, t, dy_dk
    launch, shape = _plan_backward(is_chord, natural, *map(form, tensors))
    grad_loc, grad_k = x.new_empty(shape), t.new_empty(shape[:-1])
    launch(grad_loc, grad_k, *tensors)
    return grad_loc, grad_k


@cached_plan
def _plan_backward(is_chord: bool, natural: bool, *forms: Form) -> tuple[Launch, tuple[int, ...]]:
    vectors, scalars = forms[:3], forms[3:]
    shape, dim = joint_batch(*map(batch_of, vectors), *scalars), common_dim(*vectors)
    layouts = *(row_layout(shape, v) for v in vectors), *(layout_of(shape, s) for s in scalars)
    total, flags = shape.numel(), (int(is_chord), int(natural))
    return _backward.plan(summing_tile(total, dim), total, layouts, *flags, dim), (*shape, dim)


@Kernel
def _draw(
    out: tl.tensor,
    angles: tl.tensor,
    chords: tl.tensor,
    centres: tl.tensor,
    ks: tl.tensor,
    seed: tl.tensor,
    total: tl.tensor,
    loc_layout: tl.tuple,
    k_layout: tl.tuple,
    OUTPUTS: tl.constexpr,
    NATURAL: tl.constexpr,
    TRIES: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    PIECES: tl.constexpr = (DIM + COLUMNS - 1) // COLUMNS
    UNROLL: tl.constexpr = PIECES if PIECES <= _MOST_UNROLLED else 1
    row, exists = program_rows(total, ROWS)
    model, key = precision_of(out, ROWS), tl.load(seed)
    loc = scaled_rows(centres, locate(row, loc_layout), model, DIM, COLUMNS)

    z_z = new_sums(model, DIM, COLUMNS)
    z_loc, loc_loc = z_z, z_z
    for start in tl.range(0, DIM, COLUMNS, loop_unroll_factor=UNROLL):
        z = _tangents(key, row, start, model, DIM, COLUMNS)
        entries = piece(loc, start, DIM, COLUMNS)
        z_z, z_loc, loc_loc = z_z + z * z, z_loc + z * entries, loc_loc + entries * entries
    z_z += 0 * loc_loc  # Gives these sums one layout among threads, or z would be drawn for each.
    z_z, z_loc, loc_loc = tl.sum(z_z, 1), tl.sum(z_loc, 1), tl.sum(loc_loc, 1)
    loc_1 = like(z_z, read(centres + loc.row * DIM) * loc.scale)

    k = read(ks + locate(row, k_layout))
    t = half_tangents(key, row, k, precision_of(angles, ROWS), DIM, TRIES)
    parts = reflection(like(z_z, t), z_z, z_loc, loc_loc, loc_1, NATURAL)
    scale, along = like(model, parts.scale)[:, None], like(model, parts.along)[:, None]

    for start in tl.range(0, DIM, COLUMNS, loop_unroll_factor=UNROLL):
        z = _tangents(key, row, start, model, DIM, COLUMNS)
        entries = piece(loc, start, DIM, COLUMNS)
        is_head = start + tl.arange(0, COLUMNS)[None, :] == 0
        z = scale * tl.where(is_head, like(model, parts.head)[:, None], z)
        write_tile(out, row, exists, start, z + along * entries, DIM)
        if OUTPUTS > 2:
            shorter = along - like(model, parts.over_length)[:, None]
            write_tile(chords, row, exists, start, z + shorter * entries, DIM)
    if OUTPUTS > 1:
        write(angles + row, t, exists)


def _tangents(
    seed: Real, row: Real, start: Real, model: Real, DIM: tl.constexpr, COLUMNS: tl.constexpr
) -> Real:
    """Part of a normal vector across the first axis."""
    z = normals(seed, row, start, COLUMNS, model.dtype)
    column = start + tl.arange(0, COLUMNS)[None, :]
    if DIM < 8:  # So few entries could all be zero, which would leave no direction.
        z = tl.where(z == 0, 2.0**-30, z)
    return tl.where((column > 0) & (column < DIM), z, 0.0)


@Kernel
def _backward(
    out_loc: tl.tensor,
    out_k: tl.tensor,
    grads: tl.tensor,
    samples: tl.tensor,
    centres: tl.tensor,
    ks: tl.tensor,
    ts: tl.tensor,
    derivatives: tl.tensor,
    total: tl.tensor,
    layouts: tl.tuple,
    IS_CHORD: tl.constexpr,
    NATURAL: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """It works with the chord x - mu, whose sums keep their digits in float32 at small angles."""
    row, exists = program_rows(total, ROWS)
    g_row, x_row = locate(row, layouts[0]), locate(row, layouts[1])
    model = precision_of(out_loc, ROWS)
    loc = scaled_rows(centres, locate(row, layouts[2]), model, DIM, COLUMNS)
    inverse = over_length(squares(loc, DIM, COLUMNS))

    g_chord = new_sums(model, DIM, COLUMNS)
    g_mu, chord_mu, size = g_chord, g_chord, g_chord
    for start in range(0, DIM, COLUMNS):
        g, mu = read_tile(grads, g_row, start, DIM, COLUMNS), piece(loc, start, DIM, COLUMNS)
        mu = mu * inverse[:, None]
        chord = read_tile(samples, x_row, start, DIM, COLUMNS) - (1 - IS_CHORD) * mu
        g_chord, g_mu, chord_mu = g_chord + g * chord, g_mu + g * mu, chord_mu + chord * mu
        size += tl.abs(g)
    g_chord, g_mu = like(model, tl.sum(g_chord, 1)), like(model, tl.sum(g_mu, 1))
    chord_mu, dropped = like(model, tl.sum(chord_mu, 1)), tl.sum(size, 1) == 0

    k = like(model, read(ks + locate(row, layouts[3])))
    t = like(model, read(ts + locate(row, layouts[4])))
    dy_dk = like(model, read(derivatives + locate(row, layouts[5])))
    g_across = g_chord - chord_mu * g_mu
    x_mu = tl.where(inverse == 0, chord_mu, chord_mu + 1)
    parts = cotangents(t, dy_dk, k, g_across, g_mu, x_mu, DIM, NATURAL)
    write(out_k + row, tl.where(dropped, 0.0, parts.concentration), exists)

    for start in range(0, DIM, COLUMNS):
        value = parts.of_grad[:, None] * read_tile(grads, g_row, start, DIM, COLUMNS)
        value += parts.of_sample[:, None] * read_tile(samples, x_row, start, DIM, COLUMNS)
        if NATURAL or IS_CHORD:
            along = (parts.of_direction + IS_CHORD * parts.of_sample) * inverse
            value += along[:, None] * piece(loc, start, DIM, COLUMNS)
        if not NATURAL:
            value = value * inverse[:, None] * loc.scale[:, None]
        write_tile(out_loc, row, exists, start, tl.where(dropped[:, None], 0.0, value), DIM)
