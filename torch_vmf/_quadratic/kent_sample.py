"""Exact samples of exp(k x_1 + b (x_2^2 - x_3^2)), with an unbiased pathwise gradient.

The formulas take b >= 0, and a negative one swaps the last two coordinates.

Lambert's equal-area map sends x to (u, v) = 2 sin(theta / 2) (cos(phi), sin(phi)), in the disc
u^2 + v^2 <= 4. There the density is a product (Kent and Hamelryck 2005):

    exp(-(k / 2 - b) u^2 - b u^4 / 4) exp(-(k / 2 + b) v^2 + b v^4 / 4).

Each factor lies under a Gaussian. Where b is large beside k, that of v is close only on the
hemisphere x_1 >= 0. A fair coin then mirrors the point into the other one, where the density is
lower by exp(-2 k |x_1|).

The gradient is by implicit reparameterisation. The versine w = 1 - x_1 keeps its quantile under the
density exp(-k w) I0(a), with a = b sin^2(theta). Given w, the azimuth keeps its own under
exp(-2 a sin^2(phi)).
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor

from .._backends.elementwise import Elementwise, draw
from .._backends.primitives import (
    Real,
    absolute,
    add_nodes,
    any_true,
    clamp,
    exp,
    log,
    node_and_weight,
    node_count,
    sqrt,
    where,
)
from .._backends.tables import Series, Table, gauss_legendre
from .._core.gradients import forbid_derivative, fused_scale_gradient
from .._core.numerics import first_accepted, parameter_index, seeded_generator
from .._core.op import Gradients, Needs, Op, Scalars, Vectors, scale_gradient
from .._tensors.chunks import chunks
from .._tensors.precision import float64_device, in_float64, to_widest
from .._tensors.stop_gradient import stop_gradient
from .._tensors.torch_internals import has_values
from .contour import unit_complex
from .kent import empty_table, evaluate, gaussian, in_double, nan_if_invalid

_NO_SECOND_DERIVATIVE = "samples have no second derivative in the concentration or the ovalness"


class SampleKent(Op, name="SampleKent"):
    """A unit vector in the widest dtype for each entry of `rows`, which gives only its shape."""

    k: Scalars
    b: Scalars
    rows: Scalars
    seed: Scalars
    generator: Generator | None
    keeps_result = True

    def forward(self) -> Tensor:
        k, b, rows, seed, generator = self.arguments
        portable = partial(_draw_points, k, b, rows.shape, seed, generator)
        return draw(k, _FIRST_POINT, (k, b, rows, seed), portable)

    def fake(self) -> Tensor:
        return empty_table(self.k, self.batch_shape(), 3)

    def pullback(self, grad: Tensor, needs: Needs, x: Tensor) -> Gradients:
        jacobian = Velocity.apply(*map(stop_gradient, (self.k, self.b, x))).unflatten(-1, (2, 3))
        gradient = scale_gradient(grad.unsqueeze(-2), jacobian).sum(-1)
        either = (self.k + self.b).unsqueeze(-1)
        return forbid_derivative(gradient, either, _NO_SECOND_DERIVATIVE).unbind(-1)

    def fused_pullback(self, grad: Tensor, needs: Needs, x: Tensor) -> Gradients:
        jacobian = Velocity.apply(self.k, self.b, x).unflatten(-1, (2, 3))
        return fused_scale_gradient(grad.unsqueeze(-2), jacobian).sum(-1).unbind(-1)


class Velocity(Op, name="KentVelocity"):
    """dx / dk and then dx / db, of shape (..., 6)."""

    k: Scalars
    b: Scalars
    x: Vectors

    def forward(self) -> Tensor:
        return in_double(along_parameters, self.k, self.b, self.x)

    def fake(self) -> Tensor:
        return empty_table(self.k, self.batch_shape(), 6)


MOST_PROPOSALS = 200  # At least 17% pass, so all fail less than once in 2^53.


class Envelope(NamedTuple):
    """A Gaussian in (u, v) above the density, which peaks at 1, or else the uniform law."""

    k: Real
    b: Real
    mode: Real  # its u^2
    centre: Real
    u_deviation: Real
    v_deviation: Real
    height: Real  # its log
    is_flat: Real
    mirrors: Real


def envelope(k: Real, b: Real) -> Envelope:
    k, size = nan_if_invalid(k, b), absolute(b)
    linear = 0.5 * k - size
    mode = where(linear < 0, -2 * linear / size, 0.0)
    # Around 0: the tangent of -u^4 at the u^2 that equals the resulting variance.
    root = sqrt(linear * linear + size)
    along = where(linear < 0, size / (root - linear), root + linear)
    height = 0.25 * size * (1 / (along * along) - mode * mode)
    # Around a mode at m that is e times as high as the saddle: (u^2 - m^2)^2 >= m^2 (u - m)^2.
    is_apart = -linear > sqrt(size)
    along, height = where(is_apart, -linear, along), where(is_apart, 0.0, height)
    mirrors = 3 * k < size
    across = where(mirrors, k + size, k)
    mass = exp(height) / sqrt(along * across)  # over 2 pi, for each sign of u and hemisphere
    mass = where(is_apart, 2 * mass, mass)
    is_tight = where(mirrors, 2 * mass, mass) < 2
    return Envelope(
        k,
        b,
        mode,
        where(is_tight & is_apart, sqrt(mode), 0.0),
        where(is_tight, 1 / sqrt(along), 0 * k + 1),
        where(is_tight, 1 / sqrt(across), 0 * k + 1),
        where(is_tight, height, 0.0),
        ~is_tight,
        is_tight & mirrors,
    )


def propose(e: Envelope, radial: Real, angular: Real, level: Real) -> Any:
    """From three values in (0, 1], a point and whether it is rejected. One that is NaN is not."""
    negates = angular > 0.5
    angular = where(negates, 2 * angular - 1, 2 * angular)
    flips = e.mirrors & (angular > 0.5)
    cosine, sine = unit_complex(angular * (4 * math.pi))
    square = where(e.is_flat, 4 * radial, -2 * log(radial))
    radius = sqrt(square)
    u, v = e.centre + e.u_deviation * radius * cosine, e.v_deviation * radius * sine

    size, half, u2, v2 = absolute(e.b), 0.5 * e.k, u * u, v * v
    x1 = 1 - 0.5 * (u2 + v2)
    depth = where(half > size, half - size, 0.0) * u2 + 0.25 * size * (u2 - e.mode) * (u2 - e.mode)
    depth += v2 * (half + size - 0.25 * size * v2) + where(flips, 2 * e.k * x1, 0.0)
    log_ratio = where(e.is_flat, 0.0, 0.5 * square - e.height) - depth
    is_outside = (x1 < -1) | (e.mirrors & (x1 < 0)) | ((e.centre > 0) & (u < 0))
    scale = sqrt(0.5 + 0.5 * x1)
    x2, x3 = scale * where(negates, -u, u), scale * v
    swaps, is_rejected = e.b < 0, is_outside | (log(level) > log_ratio)
    return where(flips, -x1, x1), where(swaps, x3, x2), where(swaps, x2, x3), is_rejected


four_uniforms: Any = None  # Binding replaces this.


def _first_point(k: Real, b: Real, row: Real, seed: Any, index: Any) -> Any:
    """The first proposal that is accepted, or NaN."""
    e = envelope(k, b)
    x1, x2, x3, made = k * math.nan, k * math.nan, k * math.nan, 0
    is_pending = e.k >= 0
    while (made < MOST_PROPOSALS) & any_true(is_pending):
        radial, angular, level, _ = four_uniforms(seed, index, made)
        y1, y2, y3, is_rejected = propose(e, radial, angular, level)
        is_new = is_pending & ~is_rejected
        x1, x2, x3 = where(is_new, y1, x1), where(is_new, y2, x2), where(is_new, y3, x3)
        is_pending, made = is_pending & is_rejected, made + 1
    return x1, x2, x3


_FIRST_POINT = Elementwise(
    _first_point, (), torch.float64, picks=range(3), stacked=True, is_random=True, cost=60
)


def _draw_points(
    k: Tensor, b: Tensor, shape: torch.Size, seed: Tensor, generator: Generator | None
) -> Tensor:
    k, b = torch.broadcast_tensors(to_widest(k.detach()), to_widest(b.detach()))
    out = empty_table(k, shape, 3)
    if float64_device(k).type == "cpu" and has_values(k):
        return out.copy_(in_float64(partial(_with_retries, shape, seeded_generator(seed)), k, b))
    # Looking at the failures would mean a wait, so all proposals are made at once.
    parts = envelope(k, b)
    for chunk in chunks(shape, 160 * MOST_PROPOSALS, k):
        some = [part.expand(shape)[chunk] for part in parts]
        x, is_rejected = _proposals(some, (MOST_PROPOSALS, *some[0].shape), generator)
        first = is_rejected.to(torch.uint8).argmin(0, keepdim=True)[..., None]
        x = x.masked_fill(is_rejected[..., None], math.nan)
        out[chunk] = x.gather(0, first.expand(*first.shape[:-1], 3))[0]
    return out


def _with_retries(shape: torch.Size, generator: Generator, k: Tensor, b: Tensor) -> Tensor:
    parts = envelope(k.flatten(), b.flatten())

    def accepted(index: Tensor) -> tuple[Tensor, Tensor]:
        x, is_rejected = _proposals([part[index] for part in parts], index.shape, generator)
        kept = (~is_rejected).nonzero()[:, 0]
        return x[kept], kept

    index = parameter_index(k.shape, shape, k.device)
    return first_accepted(accepted, index, k.new_empty(len(index), 3), 6).view(*shape, 3)


def _proposals(
    parts: list[Tensor], shape: Sequence[int], generator: Generator | None
) -> tuple[Tensor, Tensor]:
    uniforms = 1 - parts[0].new_empty((3, *shape)).uniform_(generator=generator)
    *x, is_rejected = propose(Envelope(*parts), *uniforms)
    return torch.stack(x, -1), is_rejected


_KNEE, _BESSEL_TERMS = 4.0, 32


def _bessel_series(order: int) -> Series:
    """In z = (a - knee) / (a + knee), of i0e(a) or of i0e(a) - i1e(a), without its decay."""

    def values(z: Any) -> Any:
        a = torch.from_numpy(_KNEE * (1 + z) / (1 - z))
        bessel = torch.special.i0e(a) - order * torch.special.i1e(a)
        return np.array((bessel * (a + _KNEE) ** (order + 0.5)).tolist())

    chebyshev = np.polynomial.chebyshev
    coefficients = chebyshev.cheb2poly(chebyshev.chebinterpolate(values, _BESSEL_TERMS - 1))
    return Series(coefficients.tolist(), _BESSEL_TERMS)


_even, _excess = _bessel_series(0), _bessel_series(1)


def _bessels(a: Real) -> tuple[Real, Real]:
    """i0e(a), and i0e(a) - i1e(a), which gives E[x_3^2] on a circle of latitude."""
    inverse = 1 / (a + _KNEE)
    z, decay = (a - _KNEE) * inverse, sqrt(inverse)
    return decay * _even(z), decay * inverse * _excess(z)


def _rule(count: int) -> Table:
    """Gauss and Legendre's, with its nodes gathered at both ends."""
    u, weights = map(np.array, gauss_legendre(count))
    return Table([count, 0, *np.stack([u * u * (3 - 2 * u), weights * 6 * u * (1 - u)], -1).flat])


_RULE = _rule(64)
_DEPTH = 36  # An integral ends where the log-density has fallen by this much.


def _versine_velocity(k: Real, b: Real, w: Real, offset: Real, squares: Real, nodes: Table) -> Any:
    """dw / d(k, b) times i0e(a): the integral of the density's derivative, away from the bulk.

    `offset` is E[u], and `squares` E[u^2 + 2 x_3^2]. The variable is h = sin(theta / 2).
    """
    c = gaussian(k, b).c
    u, h = (1 - c) - w, sqrt(0.5 * w)
    slope, is_outward = (k - 2 * b * c) - 2 * b * u, u < offset
    fall = clamp(where(is_outward, slope, -slope), 0.0, math.inf)
    reach = 2 * _DEPTH / (fall + sqrt(fall * fall + 4 * _DEPTH * b))
    span = sqrt(0.5 * clamp(where(is_outward, w + reach, w - reach), 0.0, 2.0)) - h
    by_k, by_squares, index = 0 * span, 0 * span, 0
    while index < node_count(nodes):
        node, weight = node_and_weight(nodes, index, span)
        step = span * node
        rise, half = 2 * step * (2 * h + step), h + step
        s = 4 * half * half * (1 - half * half)
        even, excess = _bessels(b * s)
        share, u_node = weight * half * exp(-rise * (slope + b * rise)), u - rise
        by_k, index = add_nodes(by_k, share * even * (u_node - offset)), index + 1
        by_squares = add_nodes(
            by_squares, share * (even * (u_node * u_node - squares) + s * excess)
        )
    return 4 * span * by_k, -4 * span * (by_squares + 2 * c * by_k)


def _azimuth_velocity(a: Real, t: Real, mean: Real, nodes: Table) -> Real:
    """dphi / da, as an integral over t = tan(phi / 2) in the first quadrant.

    `mean` is that of 2 sin^2(phi).
    """
    sine = 2 * t / (1 + t * t)
    last = clamp(sine * sine + 0.5 * _DEPTH / a, 0.0, 1.0)
    span = sqrt(last) / (1 + sqrt(1 - last)) - t
    total, index = 0 * span, 0
    while index < node_count(nodes):
        node, weight = node_and_weight(nodes, index, span)
        t_node = t + span * node
        scale = 2 / (1 + t_node * t_node)
        square = t_node * scale * t_node * scale
        share = weight * scale * exp(2 * a * (sine * sine - square))
        total, index = add_nodes(total, share * (mean - 2 * square)), index + 1
    return span * total


def _velocity(entries: Any, nodes: Table) -> Any:
    k, b, x1, swaps = entries[0], absolute(entries[1]), entries[2], entries[1] < 0
    x2, x3 = where(swaps, entries[4], entries[3]), where(swaps, entries[3], entries[4])
    square = x2 * x2 + x3 * x3
    w = clamp(where(x1 > 0, square / (1 + x1), 1 - x1), 0.0, 2.0)
    s = w * (2 - w) + 1e-37  # On the axis any azimuth will do.
    even, excess = _bessels(b * s)
    w_k, w_b = _versine_velocity(k, b, w, entries[5], entries[6], nodes)
    w_k, w_b = w_k / even, w_b / even
    t = absolute(x3) / (sqrt(square + 1e-37) + absolute(x2))
    spin = _azimuth_velocity(b * s, t, excess / even, nodes)
    spin = where(x2 * x3 < 0, -spin, spin)
    by_k = _moved(x1, x2, x3, w_k, s, spin * 2 * b * x1 * w_k, swaps)
    w_b, turn = where(swaps, -w_b, w_b), spin * (2 * b * x1 * w_b + s)
    return by_k + _moved(x1, x2, x3, w_b, s, where(swaps, -turn, turn), swaps)


def _moved(x1: Real, x2: Real, x3: Real, dw: Real, s: Real, turn: Real, swaps: Real) -> Any:
    growth = x1 * dw / s
    major, minor = growth * x2 - turn * x3, growth * x3 + turn * x2
    return -dw, where(swaps, minor, major), where(swaps, major, minor)


_VELOCITY = Elementwise(
    _velocity,
    (_RULE,),
    torch.float64,
    picks=range(6),
    stacked=True,
    columns=(None, None, range(3), range(2)),
    packed=True,
    cost=500,
)


def along_parameters(k: Tensor, b: Tensor, x: Tensor) -> Tensor:
    return _VELOCITY(k, b, x, evaluate("u squares", 0, k, b))[0]
