"""The normaliser of exp(-sum(depths x^2)) on the sphere, as a contour integral.

A Gaussian integral over all of space is the Laplace transform of the integrals over spheres, in
their squared radius. So the normaliser is the inverse transform, at 1, of

    prod (z + depths)^(-1/2).

All its singularities lie on the negative axis. The contour is a hyperbola around them, through a
point just right of the saddle. Each node z stands for a Gaussian with variances R / 2, where
R = 1 / (z + depths), and a moment of x is an average of those Gaussians' moments.
Nothing is divided by a gap between eigenvalues, so ties need no care.

In the formulas a complex number is a pair of reals, which vectorise.
With r = 1 / (z0 + depth) at the hyperbola's vertex z0, and a node z0 + w, each coordinate adds
-log(1 + w r) / 2 to the log of the integrand.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._backends.choice import with_kernels
from .._backends.primitives import (
    Real,
    absolute,
    atan,
    entry,
    exp,
    log,
    log1p,
    nearest_power_of_two,
    sin_cos,
    sqrt,
    where,
)
from .._backends.tables import Table
from .._core.numerics import find_root, stirling_remainder
from .spectrum import fits_stack


class ResolventMoments(NamedTuple):
    log: Tensor  # (...): log E[exp(-sum(depths x^2))] under the uniform distribution
    first: Tensor  # (..., n): the average of R over the nodes
    second: Tensor  # (..., n, n): that of R R'


def resolvent_moments(depths: Tensor) -> ResolventMoments:
    """For float64 `depths` (..., n), the least of which is 0."""
    log, first, second = contour_moments(depths)
    return ResolventMoments(log + log_constant(depths.shape[-1] / 2), first, second)


def shares_and_resolvents(depths: Tensor) -> tuple[Tensor, Tensor]:
    """Complex tensors (..., NODES) and (..., n, NODES). An average is Re sum(shares values)."""
    nodes = contour(depths)
    return nodes.shares, nodes.resolvents


# These were tuned against series in 34 digits. They hold 5e-13 for up to 400,000 coordinates.
NODES = 32  # in the upper half plane; the others are their conjugates
STEP = 0.078  # of the trapezoid rule, in the hyperbola's parameter
SLOPE = 0.62  # of the asymptotes, from the vertical
WIDTH = 5.4  # in standard deviations of the integrand at the saddle
REPULSION = 3.6  # a further pole of this order at 0 moves the saddle clear of the singularities

LEAST_VERTEX = REPULSION + 0.5  # There the top coordinate and that pole alone give a slope of 1.
MOST_STEPS = 10  # The vertex takes 3 in four dimensions, and 7 in 4,096.

MOST_TAIL_SIZE = 256  # for the kernel, whose product of this many factors stays below 1e120

_TERMS = 32  # of Weideman's approximation of erfcx, which then holds 3e-13
_SCALE = math.sqrt(_TERMS / math.sqrt(2))
ROOT_PI = math.sqrt(math.pi)


def _hyperbola() -> Table:
    """For each node, its place at unit width, and its weight in the integral of dz / (2 pi i)."""
    u = STEP * (np.arange(NODES) + 0.5)
    weights = STEP / math.pi * np.stack([np.cosh(u), SLOPE * np.sinh(u)])
    return Table(np.stack([SLOPE * (1 - np.cosh(u)), np.sinh(u), *weights], -1).flat)


def _weideman() -> Table:
    """Fourier coefficients of exp(-t^2) (scale^2 + t^2) in 2 atan(t / scale), highest first."""
    angles = np.arange(1 - 2 * _TERMS, 2 * _TERMS) * np.pi / (2 * _TERMS)
    t = _SCALE * np.tan(angles / 2)
    waves = np.cos(np.arange(_TERMS, 0, -1)[:, None] * angles)
    return Table(waves @ (np.exp(-t * t) * (_SCALE**2 + t * t)) / (4 * _TERMS))


HYPERBOLA, WEIDEMAN = _hyperbola(), _weideman()


@functools.cache
def log_constant(n: float) -> float:
    """lgamma(n) - n log n + n, whose terms cancel, for half the dimension n."""
    rest = stirling_remainder(torch.tensor(n, dtype=torch.float64, device="cpu"), n).item()
    return rest + math.log(2 * math.pi / n) / 2


def times(a: Real, b: Real, c: Real, d: Real) -> tuple[Real, Real]:
    """(a + ib) (c + id)."""
    return a * c - b * d, a * d + b * c


def slope_and_bend(z: Real, depth: Real) -> tuple[Real, Real]:
    """A coordinate's part in minus the first, and in the second, derivative of the log."""
    r = 1 / (z + depth)
    return 0.5 * r, 0.5 * r * r


def vertex_step(z: Real, slope: Real, bend: Real) -> tuple[Real, Real, Real]:
    """Newton's step to a slope of 1, whether it is small enough to ignore, and the width at z."""
    slope, bend = slope + REPULSION / z, bend + REPULSION / (z * z)
    step = 2 * slope * (sqrt(slope) - 1) / bend  # on slope^(-1/2), which is concave
    deviation = 1 / sqrt(bend)
    return step, step < 0.003 * deviation, WIDTH * deviation


def log_at_vertex(z: Real, depth: Real, half_dim: Real) -> Real:
    """A coordinate's part in the log of the integrand, over that of the uniform distribution."""
    ratio = (z + depth) / half_dim
    logarithm = where(ratio < 0.5, log(ratio), log1p((z - half_dim + depth) / half_dim))
    return -0.5 * logarithm


def square_root(real: Real, imag: Real) -> tuple[Real, Real, Real]:
    """The root in the upper half plane, and its squared size."""
    size = sqrt(real * real + imag * imag)
    larger = sqrt(0.5 * (size + absolute(real)))
    smaller = 0.5 * absolute(imag) / larger
    root = where(real > 0, larger, smaller)
    return where(imag < 0, -root, root), where(real > 0, smaller, larger), size


def resolvent(real: Real, imag: Real, r: Real) -> tuple[Real, Real]:
    """R, from the parts of w r."""
    scale = r / ((1 + real) * (1 + real) + imag * imag)
    return (1 + real) * scale, -imag * scale


def product_mean(centred: Real, r: Real, shift: Real, other: Real, other_shift: Real) -> Real:
    """The average of R R', from those of (R - r) (R' - r'), of R - r and of R' - r'."""
    return r * other + (r * other_shift + other * shift + centred)


def log_factor(real: Real, imag: Real) -> tuple[Real, Real]:
    """log(1 + w r) / 2, from the parts of w r."""
    angle = atan(imag / absolute(1 + real))
    angle = where(real < -1, math.pi - angle, angle)
    return 0.25 * log1p((real + 2) * real + imag * imag), 0.5 * angle


def integrand(w_re: Real, w_im: Real, log_re: Real, log_im: Real) -> tuple[Real, Real]:
    """The integrand over its value at the vertex, from the sum of the coordinates' `log_factor`."""
    size, (cosine, sine) = exp(w_re - log_re), unit_complex(w_im - log_im)
    return size * cosine, size * sine


def unit_complex(phase: Real) -> tuple[Real, Real]:
    """exp(i phase)."""
    turns = nearest_power_of_two(phase * (0.5 / math.pi))[1]
    sine, cosine = sin_cos(0.25 * (phase - turns * (2 * math.pi)))
    for _ in range(2):
        sine, cosine = 2 * sine * cosine, 1 - 2 * sine * sine
    return cosine, sine


def tail_integral(z_re: Real, z_im: Real, x: Real, weideman: Table) -> tuple[Real, Real]:
    """The integral of exp(-z (t^2 - x^2)) from x >= 0 on, for z in the upper half plane.

    It is sqrt(pi / 4z) erfcx(x sqrt(z)), with erfcx as in Weideman (1994, SIAM J. Numer. Anal. 31).
    """
    root_re, root_im, size = square_root(z_re, z_im)
    real, imag = _SCALE + x * root_re, x * root_im
    scale = 1 / (real * real + imag * imag)
    inverse_re, inverse_im = real * scale, -imag * scale
    point_re, point_im = 2 * _SCALE * inverse_re - 1, 2 * _SCALE * inverse_im
    # A real polynomial at a complex point, by Goertzel's real recurrence.
    twice, square = 2 * point_re, point_re * point_re + point_im * point_im
    last, before = 0 * x, 0 * x
    for index in range(_TERMS - 1):
        last, before = entry(weideman, index) - square * before + twice * last, last
    real = entry(weideman, _TERMS - 1) + point_re * last - square * before
    real, imag = times(real, point_im * last, inverse_re, inverse_im)
    real, imag = times(ROOT_PI * real + 0.5, ROOT_PI * imag, inverse_re, inverse_im)
    scale = 1 / size
    return times(real, imag, root_re * scale, -root_im * scale)


class Contour(NamedTuple):
    log: Tensor  # (...): the log-normaliser, less `log_constant`
    nodes: Tensor  # (..., NODES), complex
    shares: Tensor  # (..., NODES), complex; their real parts sum to 1
    resolvents: Tensor  # (..., n, NODES), complex
    at_vertex: Tensor  # (..., n, 1): the resolvents r


def contour(depths: Tensor) -> Contour:
    depths = depths[..., None]
    total = lambda parts: [part.sum(-2, keepdim=True) for part in parts]
    step = lambda z: vertex_step(z, *total(slope_and_bend(z, depths)))
    start = torch.full_like(depths[..., :1, :], LEAST_VERTEX)
    z = find_root(lambda z: step(z)[:2], start, MOST_STEPS)
    r, width = 1 / (z + depths), step(z)[2]

    w_re, w_im, *weights = (width * column for column in HYPERBOLA.on(z.device).view(NODES, 4).T)
    ratio = w_re * r, w_im * r
    (real, imag), logs = resolvent(*ratio, r), log_factor(*ratio)
    values = integrand(w_re, w_im, *total(logs))
    terms = torch.complex(*times(*values, *weights))[..., 0, :]
    mass, half_dim = terms.real.sum(-1, keepdim=True), depths.shape[-2] / 2
    log = z - half_dim + log_at_vertex(z, depths, half_dim).sum(-2, keepdim=True)
    nodes = torch.complex(z + w_re, w_im)[..., 0, :]
    log, resolvents = (log[..., 0] + mass.log())[..., 0], torch.complex(real, imag)
    return Contour(log, nodes, terms * (1 / mass), resolvents, r)


@with_kernels("numba", when=fits_stack)
def contour_moments(depths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    log, _, shares, resolvents, r = contour(depths)
    deviations = resolvents - r  # Where R hardly varies, these sum without rounding.
    weighted = deviations * shares[..., None, :]
    shift, centred = weighted.sum(-1, keepdim=True).real, (weighted @ deviations.mT).real
    return log, (r + shift)[..., 0], product_mean(centred, r, shift, r.mT, shift.mT)


@with_kernels("numba", when=lambda depths, x: depths.shape[-1] <= MOST_TAIL_SIZE)
def tail_moments(depths: Tensor, x: Tensor) -> Tensor:
    """The averages of (1, K) times (1, z, R_1 ... R_n), of shape (..., 2, n + 2).

    The contour is that of all the depths but the last. K is `tail_integral` at z plus that one.
    """
    _, nodes, shares, resolvents, _ = contour(depths[..., :-1])
    last = nodes + depths[..., -1:]
    tails = tail_integral(last.real, last.imag, x[..., None], WEIDEMAN)
    weights = torch.stack([shares, shares * torch.complex(*tails)], -2)
    values = torch.cat(
        [torch.stack([torch.ones_like(nodes), nodes], -2), resolvents, 1 / last[..., None, :]], -2
    )
    return (weights @ values.mT).real
