"""The power spherical family: T = -log cos^2(theta / 2).

With a = (d - 1) / 2 and b = a + k, the value sin^2(theta / 2) follows Beta(a, b).
"""

import math
from typing import Any

import torch

from ..._backends.primitives import (
    Real,
    absolute,
    by_precision,
    clamp,
    entry,
    exp,
    expm1,
    like,
    log,
    log1p,
    log1pmx,
    narrow,
    polynomial,
    sigmoid,
    softplus,
    sqrt,
    where,
)
from ..._backends.tables import Series, Table
from ..._core.numerics import STIRLING
from .common import AFTER_HEADER, DIM, Window, exp_remainder, kl_slope, reach, remainder_series
from .common import DERIVATIVES as DERIVATIVES
from .common import Terms as Terms
from .common import dy_dk as dy_dk
from .common import energy as energy
from .common import nan_if_invalid as nan_if_invalid
from .common import second_derivatives as second_derivatives
from .common import tail_mass as tail_mass
from .common import trapezoids as trapezoids

IS_AXIAL, READS_VERCOSINE = False, True
ACCEPTANCE, UNIFORMS, COST = 0.51, 3, 10
SINGULAR_DIMS: tuple[int, ...] = (2,)  # at the mode
NODES = {False: (20, 18.0), True: (32, 28.0)}  # count and depth, for float32 and for float64

_SHIFTS, _OFFSET, _COEFFICIENTS = AFTER_HEADER, AFTER_HEADER + 1, AFTER_HEADER + 2

# x^(n + 1) times the nth derivative of the remainder S(x) of Stirling's formula, in 1 / x^2.
_s0, _s1, _s2, _s3 = (
    Series([(-1) ** n * math.perm(2 * j + n, n) * c for j, c in enumerate(STIRLING)], 7)
    for n in range(4)
)


def constants(dim: float, dtype: torch.dtype) -> list[float]:
    """The steps up to Stirling's range, a term of log_peak, and the KL's Taylor series in k / a."""
    a = (dim - 1) / 2
    shifts = max(0, math.ceil((12 if dtype == torch.float64 else 5) - a))
    low, high = a + shifts, 2 * a + shifts
    remainders = [sum(c / x ** (2 * j + 1) for j, c in enumerate(STIRLING)) for x in (low, high)]
    offset = remainders[0] - remainders[1] - (low - 0.5) * math.log1p(a / low)
    powers = range(20 if dtype == torch.float64 else 12, 1, -1)
    taylor = [(-1) ** n * (1 - 1 / n) * (_zeta(n, a) - _zeta(n, 2 * a) / 2**n) for n in powers]
    return [shifts, offset, len(taylor), *taylor]


def _zeta(n: int, a: float) -> float:
    """a^n times Hurwitz's zeta function, by Euler and Maclaurin's formula."""
    x = a + 40
    terms = enumerate(STIRLING)  # They are B_2m / (2m (2m - 1)), with m = j + 1.
    tail = sum(c * (2 * j + 1) * math.comb(n + 2 * j, n - 1) / x ** (2 * j + 1) for j, c in terms)
    return math.fsum((a / (a + j)) ** n for j in range(40)) + (a / x) ** n * (
        x / (n - 1) + 0.5 + tail
    )


def statistic(k: Real, y: Real) -> Real:
    return softplus(2 * y)


def statistic_slope(y: Real) -> Real:
    return 2 * sigmoid(2 * y)


def statistic_of_versines(k: Real, near: Real, far: Real) -> tuple[Real, Real]:
    return -where(near < 1, log1p(where(near < 1, near, 0.0) * -0.5), log(far * 0.5)), 1 / far


def normalizer(k: Real, rule: Table) -> Terms:
    """log_peak is log B(a, a) - log B(a, b). Stirling's large terms are cancelled by hand."""
    a, shifts = (entry(rule, DIM) - 1) * 0.5, entry(rule, _SHIFTS)
    growth, low = 0 * k, a
    steps, variance, skew = growth, growth, growth
    while low < a + shifts - 0.5:  # Gamma(x + 1) = x Gamma(x)
        p, q = 1 / (low + k), 1 / (low + a + k)
        gap = a * p * q
        growth = growth + (1 + growth) * (k * q) * (a / low)
        steps, variance = steps + gap, variance + gap * (p + q)
        skew, low = skew + gap * (p * p + p * q + q * q), low + 1

    p, q = 1 / (low + k), 1 / (low + a + k)
    gap, pp, qq, stretch = a * p * q, p * p, q * q, log1p(a * p)
    mean = steps + _digamma_difference(stretch, gap, pp, qq)
    variance = variance + gap * (1 + (p + q) * 0.5) + (pp * p * _s2(pp) - qq * q * _s2(qq))
    dvariance = pp * pp * _s3(pp) - qq * qq * _s3(qq) - gap * (p + q + pp + p * q + qq) - 2 * skew
    peak = (low + k - 0.5) * stretch + a * log1p(k / (low + a)) + log1p(growth)
    peak = peak + (entry(rule, _OFFSET) - (p * _s0(pp) - q * _s0(qq)))

    diffuse = k < a / 8  # There the KL's two terms cancel.
    ratio = where(diffuse, k / a, 0.0)
    taylor = polynomial(ratio, rule, _COEFFICIENTS)[0] * ratio * ratio
    peak, kl = where(diffuse, taylor + k * mean, peak), where(diffuse, taylor, peak - k * mean)
    return Terms(peak, kl, mean, variance, kl_slope(k, mean, variance), -variance, dvariance)


def mean(k: Real, rule: Table) -> Real:
    a, shifts = (entry(rule, DIM) - 1) * 0.5, entry(rule, _SHIFTS)
    steps, low = 0 * k, a
    while low < a + shifts - 0.5:
        steps, low = steps + a / (low + k) / (low + a + k), low + 1
    p, q = 1 / (low + k), 1 / (low + a + k)
    return steps + _digamma_difference(log1p(a * p), a * p * q, p * p, q * q)


def _digamma_difference(stretch: Real, gap: Real, pp: Real, qq: Real) -> Real:
    """From 1 / p to 1 / q in Stirling's range, where `stretch` is log(p / q) and `gap` is p - q."""
    return stretch + gap * 0.5 - (pp * _s1(pp) - qq * _s1(qq))


def mode_and_width(k: Real, dim: Real) -> tuple[Real, Real]:
    a = (dim - 1) * 0.5
    return sqrt(a / (a + k)), sqrt(0.25 / a + 0.25 / (a + k))


def propose(k: Real, dim: Real, u: Real, v: Real, w: Real) -> tuple[Real, Real]:
    """Cheng's (1978) rejection step for t^2, a Beta variate's odds, from a log-logistic law."""
    a = (dim - 1) * 0.5
    odds = a / (a + k)
    scale = where(dim + 0 * k > 3, sqrt((1 + odds * (1 - 2 / a)) / (2 * a - 1 - odds)), 1 / a)
    x = log((1 - u) / u) * scale
    share, excess = odds / (1 + odds), expm1(x)
    # The log-ratio is -a (log1p(moved) / share - x). Near 0 its linear terms are cancelled by hand.
    moved, near = share * excess, absolute(x) < 0.25
    quotient = where(near, log1pmx(moved), log1p(moved)) / moved
    quotient = where(absolute(moved) < 1e-15, where(near, -0.5 * moved, 1.0), quotient)
    log_ratio = -a * (where(near, x * x * remainder_series(x), -x) + quotient * excess)
    return sqrt(odds) * exp(x * 0.5), log(4 * u * (1 - u) * w) > log_ratio  # NaN passes.


def window(k: Real, mean: Real, t: Real, dim: Real, depth: Real) -> Window:
    """In w = sqrt(T), which is smooth at the mode, and in which the far tail is Gaussian.

    The log-density of w is -b T + (a - 1) log(1 - exp(-T)) + log w. Its curvature is about 2b at
    least, and grows towards the mode. Steps are relative to w.
    """
    limit = by_precision(t, 1e18, 1e153)
    bounded = clamp(t, 1 / limit, limit)
    odds, a = bounded * bounded, (dim - 1) * 0.5
    value = log1p(odds)
    ratio, decay = value / odds, (a + k) * value
    slope = narrow((a - 1) * ratio - decay)  # in T, times T; its terms cancel
    inwards = value < mean

    value_, ratio_, power = narrow(value), narrow(ratio), like(slope, a - 1)
    inner = 1 + power * ratio_ * (4 * (value_ + ratio_) - 2)
    curvature = 2 * narrow(decay) + where(inwards, inner, 0.0)
    fall = where(inwards, 2 * slope + 1, -2 * slope - 1)
    step = reach(fall, where(curvature > 1e-30, curvature, 1e-30), like(slope, depth))
    step = where(inwards, where(step < 1, -step, -1.0), step)
    state = (step, value_, ratio_, slope, power)
    return Window(value, value, like(k, step) * (value + ratio), state)


def node(state: Any, share: Real) -> tuple[Real, Real, Real]:
    """As for the von Mises-Fisher family."""
    span, value, ratio, slope, power = state
    step = span * share
    rise = step * (2 + step)
    lag = ratio * value * rise * rise * exp_remainder(-value * rise)
    growth = ratio * rise - lag  # the relative rise in 1 - exp(-T)
    return power * (log1pmx(growth) - lag) + slope * rise, 1 + step, rise
