"""The contour in Numba, with a row in each lane."""

import numpy as np
import torch
from torch import Tensor

from .._backends.numba.lanes import LANES
from .._backends.numba.launch import Kernel
from .._backends.numba.memory import BLOCK, Pointer, advance, stack
from .._backends.primitives import Real, any_true, log, where
from .contour import (
    HYPERBOLA,
    LEAST_VERTEX,
    MOST_STEPS,
    MOST_TAIL_SIZE,
    NODES,
    WEIDEMAN,
    integrand,
    log_at_vertex,
    product_mean,
    resolvent,
    slope_and_bend,
    square_root,
    tail_integral,
    times,
    vertex_step,
)
from .spectrum_numba import BLOCKS, get, launch_rows, put, read_group, write_group

_TAIL_BLOCKS = 3 * MOST_TAIL_SIZE * LANES // BLOCK


def contour_moments(depths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    n = depths.shape[-1]
    out = launch_rows(_resolvent_moments, 130 * n, depths, 1 + n + n * n, (n, HYPERBOLA))
    return out[..., 0], out[..., 1 : n + 1], out[..., n + 1 :].unflatten(-1, (n, n))


def tail_moments(depths: Tensor, x: Tensor) -> Tensor:
    n = depths.shape[-1]
    rows = torch.cat([depths, x[..., None]], -1)
    out = launch_rows(_tail_moments, 250 * n, rows, 2 * n + 4, (n, HYPERBOLA, WEIDEMAN))
    return out.unflatten(-1, (2, n + 2))


def _vertex(given: Pointer, n: int, used: int) -> tuple[Real, Real]:
    """The vertex and the width of the contour of the first `used` of n coordinates.

    `given` holds the depths, and gets r after them.
    """
    z = width = 0 * get(given, 0) + LEAST_VERTEX
    for _ in range(MOST_STEPS):
        slope = bend = 0 * z
        for i in range(used):
            one, two = slope_and_bend(z, get(given, i))
            slope, bend = slope + one, bend + two
        step, is_settled, width = vertex_step(z, slope, bend)
        if not any_true(~is_settled):
            break
        z = where(is_settled, z, z + step)
    for i in range(n):
        put(given, n + i, 1 / (z + get(given, i)))
    return z, width


def _node(
    resolvents: Pointer, given: Pointer, n: int, used: int, width: Real, node: Pointer
) -> tuple[Real, Real]:
    """A node's term in the integral. Its resolvents are written as pairs.

    It needs no logarithms: the coordinates' factors are multiplied, and share one root. That
    root changes sign whenever the product comes round to the upper half plane again.
    """
    w_re, w_im = width * node[0], width * node[1]
    product_im = 0 * width
    product_re = sign = 1 + product_im
    for i in range(n):
        r = get(given, n + i)
        real, imag = w_re * r, w_im * r
        if i < used:
            was_below = product_im < 0
            product_re, product_im = times(product_re, product_im, 1 + real, imag)
            sign = where(was_below & (product_im >= 0), -sign, sign)
        real, imag = resolvent(real, imag, r)
        put(resolvents, 2 * i, real)
        put(resolvents, 2 * i + 1, imag)
    real, imag = integrand(w_re, w_im, 0.0, 0.0)
    root_re, root_im, size = square_root(product_re, product_im)
    real, imag = times(real, imag, root_re, -root_im)
    scale = sign * width / size
    return times(real, imag, scale * node[2], scale * node[3])


def _add(sums: Pointer, index: int, real: Real, imag: Real, resolvents: Pointer, n: int) -> None:
    """Add the real parts of a weight's products with the resolvents, from `index` on."""
    for i in range(n):
        product = real * get(resolvents, 2 * i) - imag * get(resolvents, 2 * i + 1)
        put(sums, index + i, get(sums, index + i) + product)


@Kernel
def _resolvent_moments(
    start: int,
    stop: int,
    rows: int,
    n: int,
    hyperbola: Pointer,
    out: Pointer,
    source: Pointer,
) -> int:
    given, resolvents = stack(np.float64, BLOCKS), stack(np.float64, BLOCKS)
    sums = stack(np.float64, BLOCKS)
    half_dim = n / 2
    for group in range(start, stop):
        read_group(given, source, n, rows, group)
        z, width = _vertex(given, n, n)
        mass = 0 * z
        for i in range(1 + n + n * n):
            put(sums, i, mass)
        for j in range(NODES):
            real, imag = _node(resolvents, given, n, n, width, advance(hyperbola, 4 * j))
            mass += real
            for i in range(n):  # As in `contour.contour_moments`.
                put(resolvents, 2 * i, get(resolvents, 2 * i) - get(given, n + i))
            _add(sums, 1, real, imag, resolvents, n)
            for i in range(n):
                weighted = times(real, imag, get(resolvents, 2 * i), get(resolvents, 2 * i + 1))
                _add(sums, 1 + n + i * n, weighted[0], weighted[1], resolvents, i + 1)
        _divide(sums, 1 + n + n * n, mass)
        for i in range(n - 1, -1, -1):
            r, shift = get(given, n + i), get(sums, 1 + i)
            for j in range(i + 1):
                centred, other = get(sums, 1 + n + i * n + j), get(given, n + j)
                second = product_mean(centred, r, shift, other, get(sums, 1 + j))
                put(sums, 1 + n + i * n + j, second)
                put(sums, 1 + n + j * n + i, second)
            put(sums, 1 + i, r + shift)
        total = z - half_dim
        for i in range(n):
            total += log_at_vertex(z, get(given, i), half_dim)
        put(sums, 0, total + log(mass))
        write_group(out, sums, 1 + n + n * n, rows, group)
    return 0


@Kernel
def _tail_moments(
    start: int,
    stop: int,
    rows: int,
    n: int,
    hyperbola: Pointer,
    weideman: Pointer,
    out: Pointer,
    source: Pointer,
) -> int:
    given, values = stack(np.float64, _TAIL_BLOCKS), stack(np.float64, _TAIL_BLOCKS)
    sums = stack(np.float64, _TAIL_BLOCKS)
    for group in range(start, stop):
        read_group(given, source, n + 1, rows, group)
        x = get(given, n)
        z, width = _vertex(given, n, n - 1)
        for i in range(2 * n + 4):
            put(sums, i, 0 * z)
        put(values, 0, 0 * z + 1)  # The pairs of 1 and of the node come before the resolvents.
        put(values, 1, 0 * z)
        for j in range(NODES):
            node = advance(hyperbola, 4 * j)
            real, imag = _node(advance(values, 4 * LANES), given, n, n - 1, width, node)
            z_re, z_im = z + width * node[0], width * node[1]
            put(values, 2, z_re)
            put(values, 3, z_im)
            _add(sums, 0, real, imag, values, n + 2)
            tail = tail_integral(z_re + get(given, n - 1), z_im, x, weideman)
            real, imag = times(real, imag, tail[0], tail[1])
            _add(sums, n + 2, real, imag, values, n + 2)
        _divide(sums, 2 * n + 4, get(sums, 0))
        write_group(out, sums, 2 * n + 4, rows, group)
    return 0


def _divide(sums: Pointer, count: int, mass: Real) -> None:
    for i in range(count):
        put(sums, i, get(sums, i) / mass)
