"""The Watson family: T = sin^2(theta), less 1 for a negative k, whose mode is the equator.

With a = (d - 1) / 2 and z = sin^2(theta), the density of y is proportional to z^a exp(-k z). It
peaks at z = min(1, a / k): on the equator up to k = a, and from there ever nearer to the poles.
The normaliser is Kummer's function, whose expansions all fail near that turn. So it is taken by
the quadrature that serves the tails.
"""

import math
from typing import Any, NamedTuple

import torch

from ..._backends.primitives import (
    Real,
    absolute,
    add_nodes,
    by_precision,
    clamp,
    divide,
    entries_from,
    entry,
    exp,
    expm1,
    hypot,
    like,
    log,
    log1p,
    log1pmx,
    narrow,
    node_and_weight,
    node_count,
    polynomial,
    rsqrt,
    sigmoid,
    sqrt,
    unbiased_exp,
    where,
)
from ..._backends.tables import Table
from . import common
from .common import AFTER_HEADER, DEPTH, DIM, LOG_SINE_INTEGRAL, Window, node_entries
from .common import dy_dk as dy_dk
from .common import energy as energy
from .common import second_derivatives as second_derivatives
from .common import tail_mass as tail_mass

IS_AXIAL, READS_VERCOSINE = True, True
ACCEPTANCE, UNIFORMS, COST = 0.37, 3, 100
SINGULAR_DIMS: tuple[int, ...] = ()
NODES = {False: (16, 16.5), True: (32, 30.0)}  # count and depth, for float32 and for float64
_WHOLE_NODES = {False: (30, 22.0), True: (56, 38.0)}  # likewise, for both sides of the peak

_MOST_PRODUCTS = 14  # Up to this power of the sine, products cost less than a logarithm.
_TAYLOR_TERMS = 24  # enough for |k| < d / 8; the series converges at least to |k| = d / 2
_TAYLOR, _WHOLE_RULE = AFTER_HEADER, AFTER_HEADER + 1 + _TAYLOR_TERMS


class Terms(NamedTuple):
    log_peak: Real
    kl: Real
    mean: Real
    variance: Real
    dkl: Real
    dmean: Real
    dvariance: Real
    cosine_square: Real  # the mean of cos^2(theta)
    sine_square: Real  # and that of sin^2(theta)


DERIVATIVES = common.DERIVATIVES | {"cosine_square": "variance", "sine_square": "dmean"}


class _Angle(NamedTuple):
    """An angle up to pi / 2, from which integrals start. Their steps are relative to its z or t."""

    z: Real
    cosine: Real
    slope: Real  # of the log-density of theta, in log z
    power: Real  # of sin(theta) in that density; a scalar


class _Bulk(NamedTuple):
    """The mass over the density of y at the peak, and moments of the relative rise in z."""

    mass: Real
    first: Real
    second: Real
    third: Real


def constants(dim: float, dtype: torch.dtype) -> list[float]:
    """The KL's Taylor series in k / b, with b = d / 2, and the normaliser's nodes.

    The mean m of cos^2(theta) has k m' = 1/2 + (k - b) m - k m^2, and that is the KL's derivative.
    """
    b, m = dim / 2, [1 / dim]
    for n in range(1, _TAYLOR_TERMS + 1):
        square = math.fsum(low * high for low, high in zip(m, reversed(m), strict=True))
        m.append((m[-1] - square) * b / (n + b))
    taylor = [b * m[n] * n / (n + 1) for n in range(_TAYLOR_TERMS, 0, -1)]
    return [_TAYLOR_TERMS, *taylor, *node_entries(*_WHOLE_NODES[dtype == torch.float64])]


def nan_if_invalid(k: Real) -> Real:
    return where(absolute(k) < math.inf, k, math.nan)


def statistic(k: Real, y: Real) -> Real:
    cosine = _cosine(y)
    return where(k < 0, -cosine * cosine, 4 * sigmoid(2 * y) * sigmoid(-2 * y))


def statistic_slope(y: Real) -> Real:
    return 8 * sigmoid(2 * y) * sigmoid(-2 * y) * _cosine(y)


def statistic_of_versines(k: Real, near: Real, far: Real) -> tuple[Real, Real]:
    cosine = (far - near) * 0.5
    return where(k < 0, -cosine * cosine, near * far), 2 * cosine


def _cosine(y: Real) -> Real:
    """-tanh(y), which is accurate at the equator."""
    excess = expm1(2 * clamp(y, -20.0, 20.0))
    return -excess / (excess + 2)


def normalizer(k: Real, rule: Table) -> Terms:
    peak = _peak(k, entry(rule, DIM))
    z = peak.z
    mass, first, second, third = _bulk(peak, rule)
    spread, skew = second - first * first, third - first * (3 * second - 2 * first * first)
    variance, sine_square = z * z * spread, z + z * first
    mean = where(k < 0, first, sine_square)
    kl = entry(rule, LOG_SINE_INTEGRAL) - log(mass) - (peak.power + 1) * 0.5 * log(z)

    ratio = k / (entry(rule, DIM) * 0.5)
    diffuse = absolute(ratio) < 0.25  # There the KL's terms cancel.
    ratio = where(diffuse, ratio, 0.0)
    kl = where(diffuse, polynomial(ratio, rule, _TAYLOR)[0] * ratio * ratio, kl - k * z * first)
    return Terms(
        kl + k * mean,
        kl,
        mean,
        variance,
        where(absolute(k) > 1e19, mean, k * variance),  # as in `common.kl_slope`
        -variance,
        -z * z * z * skew,
        peak.cosine * peak.cosine - z * first,
        sine_square,
    )


def mean(k: Real, rule: Table) -> Real:
    peak = _peak(k, entry(rule, DIM))
    first = _bulk(peak, rule).first
    return where(k < 0, first, peak.z + peak.z * first)


def _peak(k: Real, dim: Real) -> _Angle:
    """Of the density of y."""
    a = (dim - 1) * 0.5 + 0 * k
    larger = where(k < a, a, k)
    return _Angle(a / larger, sqrt((larger - a) / larger), larger - k - 0.5, dim - 2)


def _bulk(peak: _Angle, rule: Table) -> _Bulk:
    nodes = entries_from(rule, _WHOLE_RULE)
    depth = entry(nodes, DEPTH)
    start = _span(peak, 0 * peak.z - 1, depth)
    length = _span(peak, 0 * peak.z + 1, depth) - start
    shape, low, width = _shape(peak), narrow(start), narrow(length)
    mass = width * 0
    first, second, third, index = mass, mass, mass, 0
    while index < node_count(nodes):
        share, weight = node_and_weight(nodes, index, mass)
        log_change, factor, rise = _integrand(shape, low + width * share)
        density = weight * factor * exp(log_change)
        mass, first = add_nodes(mass, density), add_nodes(first, density * rise)
        second = add_nodes(second, density * rise * rise)
        third, index = add_nodes(third, density * rise * rise * rise), index + 1
    over = 1 / like(length, mass)
    return _Bulk(
        length * like(length, mass),
        over * like(length, first),
        over * like(length, second),
        over * like(length, third),
    )


def _span(angle: _Angle, side: Real, depth: Real) -> Real:
    """The relative step in t over which the density falls by `depth`, or to the end of its range.

    `side` is 1 towards the equator and -1 towards the pole. The step r in z solves a quadratic,
    by the bound r - log(1 + r) >= r^2 / (2 + 4r / 3).
    """
    z, cosine, slope, power = angle
    fall, bend = -side * slope, side * depth * (2 / 3)
    divisor = fall - bend + hypot(fall + bend, sqrt(power * depth + 1e-30 + 0 * z))
    room = where(side > 0, cosine * cosine / z, 1.0)
    fits = room * divisor > 2 * depth
    rise = side * where(fits, 2 * depth / divisor, room)
    left = cosine * cosine - z * rise
    end = sqrt(where((fits | (side < 0)) & (left > 0), left, 0.0))  # the cosine there
    in_sine = rise / (1 + sqrt(1 + rise))
    return (in_sine * (1 + cosine) + z * rise / (cosine + end + 1e-30)) / (1 + end)


def _shape(angle: _Angle) -> Any:
    """t^2, 1 - t^2, the slope and the power, in the precision of the nodes."""
    cosine = narrow(angle.cosine)
    over = 1 / (1 + cosine)
    square = narrow(angle.z) * over * over
    return square, 2 * cosine * over, narrow(angle.slope), angle.power


def _integrand(shape: Any, step: Real) -> tuple[Real, Real, Real]:
    """At t (1 + step): the integrand, as an exponent and a factor, and the rise in z."""
    square, complement, slope, power = shape
    moved = square * step
    scale = 1 / (1 + (square + moved) * (1 + step))
    sine = step * (complement - moved) * scale  # the relative rise in sin(theta)
    rise = sine * (2 + sine)
    factor, change = scale * (1 + square), slope * rise
    if power <= _MOST_PRODUCTS:
        left, change = power, (slope - like(slope, power * 0.5)) * rise
        while left > 0.5:
            factor, left = factor + factor * sine, left - 1
    else:
        change = change + like(slope, power) * (log1pmx(sine) - 0.5 * sine * sine)
    return change, factor, rise


def window(k: Real, mean: Real, t: Real, dim: Real, depth: Real) -> Window:
    """In t, where the integrand is rational but for its exponential. Tails end at the equator."""
    limit = by_precision(t, 1e18, 1e150)
    bounded = clamp(t, 1 / limit, limit)
    scale = 1 / (1 + bounded * bounded)
    sine = 2 * bounded * scale
    cosine = absolute(1 - bounded) * (1 + bounded) * scale + 1e-17  # No window is empty.
    z, power = sine * sine, dim - 2
    value = where(k < 0, -cosine * cosine, z)
    angle = _Angle(z, cosine, power * 0.5 - k * z, power)
    span = _span(angle, where(value < mean, 0 * value - 1, 1.0), depth)
    return Window(value, z, where(t > 1, -span, span), (_shape(angle), narrow(span)))


def node(state: Any, share: Real) -> tuple[Real, Real, Real]:
    shape, span = state
    return _integrand(shape, span * share)


def mode_and_width(k: Real, dim: Real) -> tuple[Real, Real]:
    """At the peak, o = tan^2(theta) solves o^2 + 2 h o = d - 1."""
    h = k - (dim - 2) * 0.5
    root = hypot(h, sqrt(dim - 1 + 0 * k))
    odds = where(h > 0, (dim - 1) / (root + absolute(h)), root - h)
    return sqrt(odds), (1 + odds) / (2 * sqrt(odds) * sqrt(root))


def trapezoids(dim: float, depth: float) -> list[tuple[float, float]]:
    """One rule for all, since in any dimension a narrow peak may trail off to the equator."""
    steps = [(n - 63.5) * 0.079 for n in range(128)]
    return [(2 * math.sinh(x), math.cosh(x)) for x in steps]


def propose(k: Real, dim: Real, u: Real, v: Real, w: Real) -> tuple[Real, Real]:
    """y from Student's t with two degrees of freedom, centred on a peak and cut at the equator.

    The acceptance of an angular Gaussian would fall as 1 / sqrt(d). Here the scale follows the
    peak's curvature, but stays wide near k = a, where the peak is flat or has a shoulder. Its
    numbers were tuned for acceptance, and keep the density below exp(0.08) times the envelope.
    """
    k = where(k < -1e30, -1e30, k)
    a = (dim - 1) * 0.5
    larger = where(k < a, a, k)
    square, slope = (larger - a) / larger, larger - k
    cosine, parting = sqrt(square), a * square * square
    curvature = 0.7 * slope + 1.1 * a * square * parting / (parting + 4.3) + 0.24 * sqrt(a + 0 * k)
    scale = rsqrt(curvature * (a / (a + 0.22)))

    # A girdle's scale may be far below rounding, so its peak must be at exactly t = 1.
    peak = where(k < a, 1.0, sqrt(a / larger) / (1 + cosine))
    edge = -log(peak) / scale
    mass = u * (1 + edge * rsqrt(1 + edge * edge))  # twice the envelope's, from the pole
    root = sqrt(mass * (2 - mass))  # The envelope's density is its cube.
    step = clamp(scale * (1 - mass) / root, -8.0, 60.0)  # towards the pole; none pass beyond these

    excess, shrink = expm1(step), unbiased_exp(-step)
    growth = excess * shrink * (excess + cosine * (excess + 2)) * 0.5  # relative, in cosh(y)
    over = 1 / (1 + growth)
    rise = -growth * over * (1 + over)  # and in z
    change = where(rise > -0.5, log1pmx(rise), -2 * log1p(growth) - rise)
    t = peak * shrink
    rejected = log(w * root * root * root) > a * change + slope * rise - 0.08  # NaN passes.
    # Just below 1, half of all t have a reciprocal that rounds up. That would widen a tight girdle.
    mirrored = where(k < by_precision(k, -1e9, -1e26), 1 + excess, divide(1.0, t))
    return where(v < 0.5, t, mirrored), rejected
