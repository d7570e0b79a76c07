"""The draw: angles for a block of rows, then normals, scaling and reflection while in cache."""

import math
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from ..._precision import least_square, result_dtype
from .. import formulas
from ..formulas import Source
from .elementary import exp, hypot, log, sin_cos
from .launch import Kernel, Launch, cached_plan, inlined, loop, reduction
from .layout import (
    HUGE_BYTES,
    Form,
    ask_for_huge_pages,
    dense,
    find_rows,
    form,
    read_parameters,
    rows,
    scalars,
)
from .memory import (
    BLOCK,
    Pointer,
    advance,
    allocate,
    block_of,
    like,
    load,
    narrowed,
    release,
    squared_length,
)
from .random import fill_normal, philox, uniform

_TILE = 2048  # elements: the normals, `loc` and the output of a tile all stay in the L1 cache
_LEAST_SQUARE = least_square(torch.float64)

_wood_proposal = inlined(formulas.wood_proposal)
_sine_and_versine = inlined(formulas.sine_and_versine)


def draw(
    loc: Tensor,
    parameter: Tensor,
    seed: Tensor,
    generator: Generator | None,
    source: int,
    keep_angle: bool,
) -> tuple[Tensor, Tensor]:
    loc = dense(loc)
    launch, shape, angle_shape, is_huge = _plan(form(loc), form(parameter), source, keep_angle)
    out, angles = loc.new_empty(shape), loc.new_empty(angle_shape, dtype=torch.float64)
    if is_huge:
        ask_for_huge_pages(out)
    launch(out, angles, loc, parameter, seed)
    return out, angles


@cached_plan
def _plan(
    loc: Form, parameter: Form, source: int, keep_angle: bool
) -> tuple[Launch, Any, Any, bool]:
    shape, dim, dtype = parameter.shape, loc.shape[-1], loc.dtype
    # Blocks are what threads share. Their size depends on `dim` alone, so the samples do too.
    block, total = min(BLOCK, max(1, 32 * _TILE // dim)), shape.numel()
    launch = _draw.plan(
        -(-total // block),
        block * (dim + 15),
        (dtype, torch.float64, dtype, parameter.dtype, torch.int64),
        *(rows(loc, shape), scalars(parameter), keep_angle, source, total, dim, block),
        16 // result_dtype(dtype).itemsize,
    )
    is_huge = total * dim * dtype.itemsize >= HUGE_BYTES
    return launch, (*shape, dim), shape if keep_angle else 0, is_huge


@Kernel
def _draw(
    start: int,
    stop: int,
    out: Pointer,
    angles: Pointer,
    loc: Pointer,
    parameter: Pointer,
    seed: Pointer,
    loc_layout: Pointer,
    parameter_layout: Pointer,
    keep_angle: int,
    source: int,
    total: int,
    dim: int,
    block: int,
    normals_per_counter: int,
) -> None:
    k, half_tangent, offsets = block_of(np.float64), block_of(np.float64), block_of(np.int64)
    natural = source == Source.NATURAL.value
    tile = max(1, _TILE // dim)
    z = allocate(load(loc, 0), tile * dim + 4)
    for first in range(start * block, min(stop * block, total), block):
        count = min(block, total - first)
        read_parameters(k, parameter, parameter_layout, first, count)
        find_rows(offsets, loc_layout, first, count)
        strength = 0.0
        for i in range(count if natural else 0):
            if i == 0 or offsets[i] != offsets[i - 1]:
                strength = math.sqrt(squared_length(advance(loc, offsets[i]), dim))
            k[i] *= strength
        if source == Source.HALF_TANGENT.value:
            for i in range(count):
                half_tangent[i] = k[i]
        else:
            _draw_half_tangents(half_tangent, k, dim, seed[0], first, count)
        for i in range(count if keep_angle else 0):
            angles[first + i] = half_tangent[i]
        for row in range(0, count, tile):
            size, element = min(tile, count - row), (first + row) * dim
            counters = -(-size * dim // normals_per_counter)
            fill_normal(z, counters, counters * normals_per_counter // 2, seed[0], element)
            _place(
                advance(out, element),
                z,
                loc,
                advance(offsets, row),
                advance(half_tangent, row),
                size,
                dim,
                _LEAST_SQUARE if natural else 0.0,
            )
    release(z)


@loop
def _draw_half_tangents(
    out: Pointer, k: Pointer, dim: int, seed: int, first: int, count: int
) -> None:
    """tan(theta / 2) by Wood's rejection step, in rounds over the rows still pending."""
    pending, rejected = block_of(np.int64), block_of(np.int64)
    b, proposal = block_of(np.float64), block_of(np.float64)
    turn, q = block_of(np.float64), block_of(np.float64)
    threshold, e = block_of(np.float64), block_of(np.float64)
    m = dim - 1.0
    for i in range(count):
        pending[i], b[i] = i, m / (2 * k[i] + hypot(m, 2 * k[i]))
    power = 2 / (dim - 2.0)  # inf at d = 2, where q is 0
    attempt = 0
    while count:
        # Short loops overlap better in the processor than one long chain.
        for i in range(count):
            # The 128 bits are shared out as 52 for the turn, 40 for q and 36 for the threshold.
            one, two = philox(seed, first + pending[i], attempt)
            turn[i], q[i] = uniform(one), uniform(two >> 24 << 24 | 1 << 23)
            threshold[i] = uniform(two << 40 | (one & 0xFFF) << 28 | 1 << 27)
        for i in range(count):
            q[i], threshold[i] = power * log(q[i]), log(threshold[i])
        for i in range(count):
            q[i] = exp(q[i])
        for i in range(count):
            sine, cosine = sin_cos((turn[i] - 0.5) * (math.pi / 2))
            sine, cosine = (cosine + sine) * math.sqrt(0.5), (cosine - sine) * math.sqrt(0.5)
            proposal[i], e[i] = _wood_proposal(b[i], q[i], math.sqrt(abs(1 - q[i])), sine, cosine)
        for i in range(count):
            proposal[i] = math.sqrt(proposal[i])
            rejected[i] = threshold[i] >= m * (log(1 + e[i]) - e[i])  # NaN passes, and stays NaN
        left = 0
        for i in range(count):
            out[pending[i]] = proposal[i]
            pending[left], b[left] = pending[i], b[i]
            left += rejected[i]
        count, attempt = left, attempt + 1


@reduction
def _sums(z: Pointer, loc: Pointer, dim: int) -> Any:
    z_z, z_loc, loc_loc = 0.0, 0.0, 0.0
    for j in range(dim):
        normal, entry = np.float64(z[j]), np.float64(load(loc, j))
        z_z += normal * normal
        z_loc += normal * entry
        loc_loc += entry * entry
    return z_z, z_loc, loc_loc


@loop
def _place(
    out: Pointer,
    z: Pointer,
    loc: Pointer,
    offsets: Pointer,
    half_tangent: Pointer,
    count: int,
    dim: int,
    least: float,
) -> None:
    """Turn rows of normals into points at the given angles from `loc`: see `portable._place`.

    A `loc` whose squared length is below `least` stands for the first axis.
    """
    z_z, z_loc, loc_loc = block_of(np.float64), block_of(np.float64), block_of(np.float64)
    scale, along, head = block_of(np.float64), block_of(np.float64), block_of(np.float64)
    for i in range(count):
        z[i * dim], head[i] = 0, load(loc, offsets[i])
        z_z[i], z_loc[i], loc_loc[i] = 0.0, 0.0, 0.0
    for j in range(0, dim, _TILE):  # Summing long rows in parts keeps their length 1 to rounding.
        for i in range(count):
            part = _sums(advance(z, i * dim + j), advance(loc, offsets[i] + j), min(_TILE, dim - j))
            z_z[i], z_loc[i], loc_loc[i] = (
                z_z[i] + part[0],
                z_loc[i] + part[1],
                loc_loc[i] + part[2],
            )
    for i in range(count):
        sine, versine = _sine_and_versine(half_tangent[i])
        over_length = 0.0 if loc_loc[i] < least else 1 / math.sqrt(loc_loc[i])
        mu_1, mu_z = 1.0 if loc_loc[i] < least else head[i] * over_length, z_loc[i] * over_length
        scale[i] = sine / math.sqrt(z_z[i])
        along[i] = (1 - versine - scale[i] * mu_z / (1 + abs(mu_1))) * over_length
        head[i] = (1 - versine) * mu_1 - scale[i] * (-mu_z if mu_1 < 0 else mu_z)
    for i in range(count):
        point, normal, centre = advance(out, i * dim), advance(z, i * dim), advance(loc, offsets[i])
        a, b = like(z[0], scale[i]), like(z[0], along[i])
        for j in range(dim):
            point[j] = narrowed(a * normal[j] + b * load(centre, j), out)
        point[0] = narrowed(head[i], out)
