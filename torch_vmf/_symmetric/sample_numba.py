"""The draw in Numba: angles for a block of rows, then normals and reflection while in cache."""

from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from .._backends.numba.lanes import LANES
from .._backends.numba.launch import Kernel, allocator
from .._backends.numba.memory import BLOCK, Pointer, allocate, release, stack, store, widened
from .._backends.numba.random import SPARE, fill_normal
from .._backends.numba.rows import (
    RowGroup,
    Rows,
    clear,
    combine,
    describe,
    dim_choice,
    fill_gram,
    get,
    gram_lanes,
    group_size,
    needs_rescaling,
    new_gram,
    new_rows_of,
    put,
    read_block,
    row,
    row_layout,
    select,
)
from .._backends.operands import Form, batch_of, cached_plan, common_dim, dense, form, joint_batch
from .._backends.primitives import any_true, like, where
from .._tensors.geometry import largest_entries
from .._tensors.precision import result_dtype
from .angle import derivative_rule, first_derivative
from .angle_numba import fill_half_tangents
from .families.registry import specialize
from .sample import angle_dtype, cotangents, reflection
from .versine import over_length


def draw_points(
    loc: Tensor,
    k: Tensor,
    seed: Tensor,
    generator: Generator | None,
    family: str,
    natural: bool,
    outputs: int,
    rescaled: bool = False,
) -> tuple[Tensor, ...]:
    loc = dense(loc)
    launch, new_sample, new_angle = _plan_draw(form(loc), form(k), outputs, family, natural)
    x = new_sample()
    t, chord = new_angle() if outputs > 1 else x, new_sample() if outputs > 2 else x
    if launch(x, t, chord, loc, k, seed) and not rescaled:
        loc = loc.detach() / largest_entries(loc)
        return draw_points(loc, k, seed, generator, family, natural, outputs, True)
    return (x, t, chord)[:outputs]


def sample_backward(
    grad: Tensor, x: Tensor, loc: Tensor, k: Tensor, t: Tensor, *flags: Any, rescaled: bool = False
) -> tuple[Tensor, Tensor]:
    grad, x, loc = dense(grad), dense(x), dense(loc)
    launch, new_loc, new_k = _plan_backward(
        form(grad), form(x), form(loc), form(k), form(t), *flags
    )
    grad_loc, grad_k = new_loc(), new_k()
    if launch(grad_loc, grad_k, grad, x, loc, k, t) and not rescaled:
        largest, natural = largest_entries(loc), flags[-1]
        grad_loc, grad_k = sample_backward(grad, x, loc / largest, k, t, *flags, rescaled=True)
        return grad_loc if natural else grad_loc / largest, grad_k
    return grad_loc, grad_k


@cached_plan
def _plan_draw(loc: Form, k: Form, outputs: int, family: str, natural: bool) -> tuple[Any, ...]:
    shape, dim = joint_batch(batch_of(loc), k), loc.shape[-1]
    real, size = angle_dtype(loc.dtype, k.dtype, natural), group_size(dim)
    # Blocks are what threads share. Their size depends on `dim` alone, so the samples do too.
    block = min(BLOCK, max(1, 2**16 // dim))
    constants = row_layout(loc, shape), describe(k, shape), shape.numel(), dim, block, size
    launch = _draw.plan(
        -(-shape.numel() // block),
        block * (dim + 8),
        (loc.dtype, real, loc.dtype, loc.dtype, int, torch.int64),
        (*constants, outputs, natural),
        specialize(family, dim, real) + dim_choice(dim, shape.numel()),
    )
    return launch, allocator((*shape, dim), loc.dtype), allocator(shape, real)


@cached_plan
def _plan_backward(
    grad: Form, x: Form, loc: Form, k: Form, t: Form, family: str, *flags: bool
) -> Any:
    vectors, dim = (grad, x, loc), common_dim(grad, x, loc)
    shape = joint_batch(*map(batch_of, vectors), k, t)
    layouts = *(row_layout(v, shape) for v in vectors), describe(k, shape), describe(t, shape)
    tables, choices = derivative_rule(family, dim, result_dtype(loc.dtype))
    launch = _backward.plan(
        shape.numel(),
        dim / 3 + 30,
        (x.dtype, t.dtype, grad.dtype, x.dtype, loc.dtype, int, int),
        (layouts, *tables, dim, group_size(dim), *flags),
        choices + dim_choice(dim, shape.numel()),
    )
    return launch, allocator((*shape, dim), x.dtype), allocator(shape, t.dtype)


@Kernel
def _draw(
    start: int,
    stop: int,
    loc_layout: Pointer,
    k_layout: Pointer,
    total: int,
    dim: int,
    block: int,
    size: int,
    outputs: int,
    natural: int,
    out: Pointer,
    angles: Pointer,
    chords: Pointer,
    centres: Pointer,
    k: int,
    seed: Pointer,
) -> int:
    t, normals, sums, flags = stack(np.float64, 1), allocate(out, size * dim + SPARE), new_gram(), 0
    scale, along, shorter, head = stack(out, 1), stack(out, 1), stack(out, 1), stack(out, 1)
    every_loc = new_rows_of(centres, loc_layout)
    z = Rows(normals, loc_layout, stack(np.int64, 1), normals)
    for i in range(size):
        z.offsets[i] = i * dim
    for first in range(start * block, min(stop * block, total), block):
        count = min(block, total - first)
        fill_half_tangents(t, k, k_layout, first, count, dim, seed[0])
        for done in range(0, count, size):
            group = RowGroup(
                first + done, min(size, count - done), dim, first + done == start * block
            )
            loc = select(every_loc, group)
            fill_normal(normals, group.count * dim, seed[0], group.first * dim)
            for i in range(group.count):
                row(z, i)[0], head[i] = 0, widened(row(loc, i)[0])
            fill_gram(sums, z, loc, loc, group)
            for i in range(0, group.count, LANES):
                dots, loc_1 = gram_lanes(sums, i), get(head, i)
                flags |= needs_rescaling(loc, dots.yy, group.count - i)
                z_z, z_loc = like(loc_1, dots.xx), like(loc_1, dots.xy)
                loc_loc = like(loc_1, dots.yy)
                parts = reflection(
                    like(loc_1, get(t, done + i)), z_z, z_loc, loc_loc, loc_1, natural
                )
                put(scale, i, parts.scale)
                put(along, i, parts.along)
                put(shorter, i, parts.along - parts.over_length)
                put(head, i, parts.head)
            for i in range(group.count):
                row(z, i)[0] = head[i]
            for output in range(0, outputs, 2):
                target, factors = (chords, shorter) if output else (out, along)
                combine(target, group, scale, z, factors, loc, None, None)
        for i in range(count if outputs > 1 else 0):
            angles[first + i] = t[i]
    release(normals)
    return flags


@Kernel
def _backward(
    start: int,
    stop: int,
    layouts: tuple,
    rule: Pointer,
    nodes: Pointer,
    dim: int,
    size: int,
    needs_k: int,
    is_chord: int,
    natural: int,
    out_loc: Pointer,
    out_k: Pointer,
    grads: Pointer,
    samples: Pointer,
    centres: Pointer,
    ks: int,
    ts: int,
) -> int:
    every_g, every_x = new_rows_of(grads, layouts[0]), new_rows_of(samples, layouts[1])
    every_loc, sums, flags = new_rows_of(centres, layouts[2]), new_gram(), 0
    k, t, dy_dk = stack(np.float64, 1), stack(np.float64, 1), stack(np.float64, 1)
    a, b, c, dropped = stack(samples, 1), stack(samples, 1), stack(samples, 1), stack(samples, 1)
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        read_block(k, ks, layouts[3], first, count)
        read_block(t, ts, layouts[4], first, count)
        for i in range(0, count, LANES):
            row_t = get(t, i)
            put(dy_dk, i, first_derivative(get(k, i), row_t, rule, nodes)[0] if needs_k else row_t)
        for done in range(0, count, size):
            group = RowGroup(first + done, min(size, count - done), dim, first + done == start)
            g, x, loc = select(every_g, group), select(every_x, group), select(every_loc, group)
            fill_gram(sums, g, x, loc, group)
            drops = False
            for i in range(0, group.count, LANES):
                dots, place = gram_lanes(sums, i), done + i
                flags |= needs_rescaling(loc, dots.zz, group.count - i)
                inverse = over_length(dots.zz)
                g_mu, x_mu = dots.xz * inverse, dots.yz * inverse
                g_across, x_mu = dots.xy - x_mu * g_mu, where(inverse == 0, x_mu, x_mu + is_chord)
                scalars = get(t, place), get(dy_dk, place), get(k, place)
                parts = cotangents(*scalars, g_across, g_mu, x_mu, dim, natural)
                factor = like(inverse, 1) if natural else inverse
                put(a, i, parts.of_grad * factor)
                put(b, i, parts.of_sample * factor)
                put(c, i, (parts.of_direction + parts.of_sample * is_chord) * factor * inverse)
                is_dropped = (x_mu != x_mu) & (dots.xx == 0)
                drops |= any_true(is_dropped)
                put(dropped, i, where(is_dropped, like(inverse, 1), 0.0))
                grad_k = where(is_dropped, 0.0, parts.concentration)
                store(out_k, group.first + i, grad_k, group.count - i)
            if natural or is_chord:
                combine(out_loc, group, a, g, b, x, c, loc)
            else:
                combine(out_loc, group, a, g, b, x, None, None)
            if drops:
                clear(out_loc, group, dropped)
    return flags
