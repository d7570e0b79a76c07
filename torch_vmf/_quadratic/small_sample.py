"""`bingham_sample`'s draw and gradient up to four dimensions, each as one formula."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .._backends.elementwise import Elementwise
from .._backends.primitives import (
    Real,
    Reals,
    absolute,
    any_true,
    exp,
    expm1,
    rsqrt,
    sin_cos,
    sqrt,
    where,
)
from .._backends.tables import Table
from .contour import WEIDEMAN, tail_integral, times
from .small import NODES, RULES, node_at, spectrum_columns, term_at
from .tuples import (
    add,
    apply,
    block,
    columns_of,
    congruence,
    coordinate,
    either,
    entrywise,
    filled,
    inner,
    leading,
    mix,
    picks_of,
    reciprocal,
    scale,
    select,
    symmetric,
    total,
    transposed,
)

MOST_PROPOSALS = 96  # At least 44% pass, so all fail, and leave NaN, less than once in 2^80.
LEAST_FIRST = 1e-8  # Terms of order 1 / x_1 cancel. Moving x_1 this far changes the rest as much.

four_uniforms: Any = None  # Binding replaces this.


def _on_circle(radius: Real, u: Real) -> Reals:
    sine, cosine = sin_cos((u - 0.5) * (math.pi / 2))
    sine, cosine = 2 * sine * cosine, (cosine - sine) * (cosine + sine)
    return radius * (2 * sine * cosine), radius * ((cosine - sine) * (cosine + sine))


def _draw(entries: Reals, seed: Any, index: Any, dim: int) -> Reals:
    """Of a spectrum. Only a Gaussian's direction counts, so it is never drawn."""
    doubled = scale(2.0, entries[16:20])
    one = 0 * doubled[0] + 1
    inverse = leading(reciprocal(add(filled(one), doubled)), dim)
    offset = 1 + total(inverse) * (total(inverse) - 1) / inner(inverse, inverse)
    p = add(filled(offset), doubled)
    widths = rsqrt(p[0]), rsqrt(p[1]), rsqrt(p[2]), rsqrt(p[3])
    x, is_pending, made = filled(one * math.nan), one > 0, 0
    while (made < MOST_PROPOSALS) & any_true(is_pending):
        u, v, w, level = four_uniforms(seed, index, made)
        direction = leading(_on_circle(sqrt(u), v) + _on_circle(sqrt(1 - u), w), dim)
        proposal = entrywise(direction, widths)
        ratio = inner(direction, direction) / (dim * inner(proposal, proposal))
        height = ratio * exp(1 - ratio)  # A proposal passes with its power dim / 2.
        rest = either(dim > 3, height * height, either(dim > 2, height, one))
        passes = is_pending & (level * level < height * height * rest)
        x, is_pending, made = select(passes, proposal, x), is_pending & ~passes, made + 1
    return apply(block(entries[0:16], dim), scale(rsqrt(inner(x, x)), x))


def _tails(rules: Table, weideman: Table, depths: Reals, x: Real, k: int) -> Reals:
    """`contour.tail_moments` of the coordinates up to k: those of z, R, K, K z and K R."""
    mass, last = 0 * x, coordinate(depths, k)
    z, r, tail, tail_z, tail_r = mass, filled(mass), mass, mass, filled(mass)
    for index in range(NODES):
        node = node_at(rules, index, 0 * x)
        z_re, z_im = node[0], node[1]
        real, imag = tail_integral(z_re + last, z_im, x, weideman)
        term_re, term_im, r_re, r_im = term_at(node, depths, k)
        real, imag = times(real, imag, term_re, term_im)
        mass, tail = mass + term_re, tail + real
        z, tail_z = z + (term_re * z_re - term_im * z_im), tail_z + (real * z_re - imag * z_im)
        r = add(r, mix(term_re, r_re, -term_im, r_im))
        tail_r = add(tail_r, mix(real, r_re, -imag, r_im))
    share = 1 / mass
    r, tail_r = leading(scale(share, r), k + 1), leading(scale(share, tail_r), k + 1)
    return share * z, r, share * tail, share * tail_z, tail_r


def _along_depths(
    rules: Table, weideman: Table, depths: Reals, x: Reals, g: Reals, dim: int
) -> Reals:
    """The cotangent g times `bingham_sample.along_depths`, whose steps these are."""
    zero = 0 * x[0]
    size = where(absolute(x[0]) > LEAST_FIRST, absolute(x[0]), zero + LEAST_FIRST)
    x = where(x[0] < 0, -size, size), x[1], x[2], x[3]
    mass, outer_r, outer_z = zero, filled(zero), zero
    for index in range(NODES):
        term_re, term_im, r_re, r_im = term_at(node_at(rules, index, zero), depths, dim)
        mass, outer_r = mass + term_re, add(outer_r, mix(term_re, r_re, -term_im, r_im))
    outer_r = leading(scale(1 / mass, outer_r), dim)
    growth, result = filled(zero), filled(zero)
    for step in range(1, dim):
        k = dim - step
        x_k, rho = coordinate(x, k), inner(leading(x, k), x)
        radius = sqrt(rho)
        z, r, tail, tail_z, tail_r = _tails(
            rules, weideman, scale(rho, depths), absolute(x_k) / radius, k
        )
        radius, inner_r = where(x_k < 0, -radius, radius), scale(rho, r)
        row = mix(0.5 * radius * tail, outer_r, -0.5 * radius * rho, tail_r)
        outer_r = leading(inner_r, k)
        row = add(row, scale(0.5 * x_k, mix(1.0, outer_r, -1.0, inner_r)))
        row = add(row, scale(radius * (tail_z / rho - tail * outer_z), growth))
        growth, outer_z = add(growth, scale(-2 * x_k, row)), z / rho
        result = add(result, scale(coordinate(g, k), row))
    return add(result, scale(g[0] / (2 * x[0]), growth))


def _turning(gap: Real, x_i: Real, x_j: Real, g_i: Real, g_j: Real) -> Real:
    """An entry of the gradient above the diagonal, from `bingham_sample.turning_rates`."""
    gap = absolute(gap) + 1e-100
    excess = expm1(gap * x_i * x_i) + expm1(-gap * x_j * x_j)
    return 0.5 * (g_j * x_i - g_i * x_j) / (gap * (1 + 2 / excess))


def _pull_back(entries: Reals, rules: Table, weideman: Table, dim: int) -> Reals:
    """The gradient in B, of a spectrum, a sample and its cotangent."""
    axes, a = block(entries[0:16], dim), leading(entries[16:20], dim)
    x, g = apply(transposed(axes), entries[20:24]), apply(transposed(axes), entries[24:28])
    along = _along_depths(rules, weideman, a, x, g, dim)
    # Moving all the eigenvalues together moves no sample.
    diagonal = along[1] + along[2] + along[3], -along[1], -along[2], -along[3]
    b01 = _turning(a[1], x[0], x[1], g[0], g[1])
    b02 = _turning(a[2], x[0], x[2], g[0], g[2])
    b03 = _turning(a[3], x[0], x[3], g[0], g[3])
    b12 = _turning(a[2] - a[1], x[1], x[2], g[1], g[2])
    b13 = _turning(a[3] - a[1], x[1], x[3], g[1], g[3])
    b23 = _turning(a[3] - a[2], x[2], x[3], g[2], g[3])
    return congruence(axes, symmetric(diagonal, b01, b02, b03, b12, b13, b23))


@functools.cache
def draw_job(dim: int) -> Elementwise:
    return Elementwise(
        _draw,
        (dim,),
        torch.float64,
        picks=range(dim),
        stacked=True,
        columns=[spectrum_columns(dim)],
        packed=True,
        is_random=True,
        cost=100,
    )


@functools.cache
def _pull_back_job(dim: int) -> Elementwise:
    return Elementwise(
        _pull_back,
        (RULES[dim], WEIDEMAN, dim),
        torch.float64,
        picks=picks_of(dim),
        stacked=True,
        columns=[spectrum_columns(dim), *[columns_of(1, dim, 1)] * 2],
        packed=True,
        cost=600,
    )


def pull_back_small(spectrum: Tensor, x: Tensor, cotangent: Tensor) -> Tensor:
    dim = x.shape[-1]
    (each,) = _pull_back_job(dim)(spectrum.flatten(-2), x, cotangent)
    return each.unflatten(-1, (dim, dim)).sum_to_size(*spectrum.shape[:-2], dim, dim).contiguous()
