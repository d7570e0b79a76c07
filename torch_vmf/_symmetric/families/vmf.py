"""The von Mises-Fisher family: T = 1 - cos(theta).

Further notation: v = d/2 - 1 is the Bessel order, L(k) = log E_uniform[exp(k cos theta)], and
A = L' is the Bessel ratio. So T has mean 1 - A and variance A'.
"""

import functools
import math
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from numpy.polynomial import Chebyshev, Polynomial

from ..._backends.primitives import (
    Real,
    clamp,
    entry,
    expm1,
    hypot,
    like,
    log,
    log1p,
    log1pmx,
    narrow,
    polynomial,
    sigmoid,
    sin_cos,
    sqrt,
    where,
)
from ..._backends.tables import Table
from . import common
from .common import AFTER_HEADER, DIM, Window, kl_slope, reach
from .common import dy_dk as dy_dk
from .common import energy as energy
from .common import nan_if_invalid as nan_if_invalid
from .common import second_derivatives as second_derivatives
from .common import tail_mass as tail_mass
from .common import trapezoids as trapezoids

IS_AXIAL, READS_VERCOSINE = False, False
ACCEPTANCE, UNIFORMS, COST = 0.65, 3, 10
SINGULAR_DIMS: tuple[int, ...] = ()
NODES = {False: (16, 16.5), True: (28, 26.0)}  # count and depth, for float32 and for float64

_ORDER, _COEFFICIENTS = AFTER_HEADER, AFTER_HEADER + 1


class Terms(NamedTuple):
    log_peak: Real  # k - L
    kl: Real
    mean: Real
    variance: Real
    dkl: Real
    dmean: Real
    dvariance: Real
    log_partition: Real  # L
    a: Real  # the mean of cos(theta)
    a_over_k: Real  # the variance in any direction across the mode
    d2a_over_k: Real


DERIVATIVES = common.DERIVATIVES | {"log_partition": "a", "a": "variance"}


def constants(dim: float, dtype: torch.dtype) -> list[float]:
    order, coefficients = expansion(dim, dtype)
    return [order, len(coefficients), *coefficients]


def statistic(k: Real, y: Real) -> Real:
    return 2 * sigmoid(2 * y)


def statistic_slope(y: Real) -> Real:
    return 4 * sigmoid(2 * y) * sigmoid(-2 * y)


def statistic_of_versines(k: Real, near: Real, far: Real) -> tuple[Real, Real]:
    return near, 1.0


def normalizer(k: Real, rule: Table) -> Terms:
    """Debye's expansion at an order v where it is exact, and then a recurrence down from there.

    With r = hypot(v, k), w = r - v, p = v / r and P = 1 + (p - 1) Q(p), the expansion is

        L = w - v log1p(w / 2v) - log1p(w / v) / 2 + log P.
    """
    v, wanted = entry(rule, _ORDER), entry(rule, DIM) / 2 - 1
    r = hypot(k, v)
    p, w = v / r, k * (k / (r + v))
    q0, q1, q2, q3 = polynomial(p, rule, _COEFFICIENTS)
    a_over_k, excess = _debye_ratio(v, k, r, q0, q1)
    da, d2a_over_k = _debye_derivatives(v, r, q0, q1, q2, q3)

    # Each step down adds log1p(k A / 2v) to L. `growth` is expm1 of that sum, and `shrink` is its
    # exp(-sum) times (1 + w / 2v)^steps, which neither overflows nor leaves large logs to cancel.
    growth, order = 0 * k, v
    shrink, width = growth + 1, 2 * v + w
    while order > wanted + 0.5:
        product = k * a_over_k
        growth = growth + (1 + growth) * (k * product) * (0.5 / order)
        lower, excess = _recur_down(order, k, a_over_k, excess)
        k_k_da = k * (k * da)
        lower_da = (2 * order - k_k_da) * lower * lower
        bracket = (2 * da + k * (k * d2a_over_k)) * lower + 2 * lower_da * (a_over_k + da)
        a_over_k, da, d2a_over_k = lower, lower_da, -bracket * lower
        shrink, order = shrink * (width * lower) * (order / v), order - 1

    a, gap = k * a_over_k, (wanted + 0.5 + excess) / k
    diffuse, stretch = a < 0.5, log1p(w * (0.5 / v))
    # The other logs are taken as one: of 1 + rise, or of the like product for k - L.
    lag, widening = w / r * q0, w / v  # P is 1 - lag.
    rise = growth - lag * (1 + growth)
    rise = (rise * (2 + rise) - widening) / (1 + widening)
    ratio = shrink / (1 - lag)
    product = where(diffuse, 1 + rise, ratio * (ratio * (1 + widening)))
    rest = (log(product) + where(diffuse, (rise - (product - 1)) / product, 0.0)) * 0.5
    partition = w - v * stretch + rest
    peak = v * ((k + w) / (r + k)) + wanted * stretch + rest
    return assemble(k, diffuse, partition, peak, a, gap, a_over_k, da, d2a_over_k)


def assemble(
    k: Real,
    diffuse: Real,
    partition: Real,
    peak: Real,
    a: Real,
    gap: Real,
    a_over_k: Real,
    da: Real,
    d2a_over_k: Real,
) -> Terms:
    """L and A keep their digits where the law is diffuse, and k - L and 1 - A elsewhere."""
    mean = where(diffuse, 1 - a, gap)
    return Terms(
        where(diffuse, k - partition, peak),
        where(diffuse, k * a - partition, peak - k * gap),
        mean,
        da,
        kl_slope(k, mean, da),
        -da,
        k * d2a_over_k,
        where(diffuse, partition, k - peak),
        where(diffuse, a, 1 - gap),
        a_over_k,
        d2a_over_k,
    )


def mean(k: Real, rule: Table) -> Real:
    order, wanted = entry(rule, _ORDER), entry(rule, DIM) / 2 - 1
    r = hypot(k, order)
    q0, q1, _, _ = polynomial(order / r, rule, _COEFFICIENTS)
    a_over_k, excess = _debye_ratio(order, k, r, q0, q1)
    while order > wanted + 0.5:
        a_over_k, excess = _recur_down(order, k, a_over_k, excess)
        order -= 1
    a = k * a_over_k
    return where(a < 0.5, 1 - a, (wanted + 0.5 + excess) / k)


def _debye_ratio(v: Real, k: Real, r: Real, q0: Real, q1: Real) -> tuple[Real, Real]:
    """A / k and the excess, by dp/dk = -p k / r^2. The excess is k (1 - A) - (v + 1/2).

    It tends to 0 as k grows. Carrying 1 - A itself down to d = 2 would multiply its error by 49.
    """
    over_r = 1 / r
    p = v * over_r
    m1 = p * (q0 + (p - 1) * q1) / (1 + (p - 1) * q0)  # p P' / P
    return 1 / (v + r) - (0.5 + m1) * over_r * over_r, m1 - (0.5 + m1) * p * p - v * v / (r + k)


def _debye_derivatives(
    v: Real, r: Real, q0: Real, q1: Real, q2: Real, q3: Real
) -> tuple[Real, Real]:
    """A' and A'' / k. With D = p d/dp, m_n is D^n P / P, and g_n is D^n (1/2 + m_1)."""
    over_r, over_sum = 1 / r, 1 / (v + r)
    p, over_r2 = v * over_r, over_r * over_r
    less, square = p - 1, p * p
    scale = p / (1 + less * q0)
    m1, second = scale * (q0 + less * q1), scale * p * (q1 + less * q2)
    m2, m3 = m1 + 2 * second, m1 + 6 * (second + scale * square * (q2 + less * q3))
    g0, g1 = 0.5 + m1, m2 - m1 * m1
    g2 = m3 - m1 * (m2 + 2 * g1)
    h0 = square * (2 * g0 + g1) - (g0 + g1)
    h1 = square * (4 * (g0 + g1) + g2) - (g1 + g2)
    leading = p * over_sum
    second_over_k = ((2 * h0 + h1) * over_r2 - leading * (2 - v * over_sum)) * over_r2
    return leading - h0 * over_r2, second_over_k


def _recur_down(v: Real, k: Real, a_over_k: Real, excess: Real) -> tuple[Real, Real]:
    """A / k and the excess at order v - 1, from A_{v-1} = k / (2v + k A_v)."""
    lower, rest = 1 / (2 * v + k * (k * a_over_k)), (v - 0.5) - excess  # 2v - k (1 - A_v)
    return lower, -excess - rest * rest * lower


def _peak_odds(k: Real, dim: Real) -> tuple[Real, Real]:
    """t^2 at the peak of the density of y, and hypot(2k, d - 1) / 4."""
    quarter = (dim - 1) * 0.25
    root = hypot(k * 0.5, quarter)
    return quarter / (k * 0.5 + root), root


def mode_and_width(k: Real, dim: Real) -> tuple[Real, Real]:
    odds, root = _peak_odds(k, dim)
    return sqrt(odds), (1 + odds) / (4 * sqrt(odds * root))


def uniform_angle(dim: Real, u: Real, v: Real) -> tuple[Real, Real, Real, Real]:
    """1 - cos(theta) and 1 + cos(theta) of a uniform point, by Ulrich's (1984) Beta variate.

    The last two results are factors of -cos(theta).
    """
    complement = -expm1(log(v) * (2 / (dim - 2 + 1e-30)))  # 1 - v^(2 / (d - 2)), and 1 at d = 2
    r = sqrt(complement)
    sine, cosine = sin_cos((u - 0.5) * (math.pi / 2))
    base, plus, minus = (1 - complement) / (1 + r), cosine + sine, cosine - sine
    return base + r * plus * plus, base + r * minus * minus, r, 2 * sine * cosine


def propose(k: Real, dim: Real, u: Real, v: Real, w: Real) -> tuple[Real, Real]:
    """Wood's (1994) rejection step."""
    b, _ = _peak_odds(k, dim)
    near, far, r, turn = uniform_angle(dim, u, v)
    odds = b * near
    e = (1 - b) * r * turn / (far + odds)
    return sqrt(odds / far), log(w) >= (dim - 1) * log1pmx(e)  # NaN passes, and stays NaN.


def window(k: Real, mean: Real, t: Real, dim: Real, depth: Real) -> Window:
    """In u = tan(theta / 4), where the integrand is rational but for its exponential.

    With s = sin(theta / 2) and c = cos(theta / 2), the log-density of theta is
    -2 k s^2 + (d - 2) log(s c). Its curvature in s is 4k + (d - 2) (1/s^2 + (1 + s^2) / c^4), where
    the bracket is never below 5.9. Steps are relative to s, which keeps every digit at both poles.
    """
    bounded = clamp(t, 0.0, 1e15)
    odds = bounded * bounded
    cosine_square = 1 / (1 + odds)
    versine = 2 * odds * cosine_square
    decay = k * versine
    slope = narrow((dim - 2) * 0.5 * (1 - odds) - decay)  # in s^2, times s^2; its terms cancel
    inwards = versine < mean

    # Rounding the rest moves the window's end, or the nodes together, which does little harm.
    c, odds_, square = sqrt(narrow(cosine_square)), narrow(odds), narrow(versine) * 0.5
    s, power = narrow(bounded) * c, like(c, dim - 2)
    bend = narrow(decay) + power * 0.5 * where(inwards, 1 + square, 5.9 * square)
    step = reach(where(inwards, slope, -slope), bend + 1e-30, like(c, depth * 0.5))  # all halved
    room = c * c / (1 + s)  # 1 - s
    step = where(inwards, -clamp(step, 0.0, 1.0), step)
    left = room - step * s
    step = where(left > 0, step, room / s)
    end = sqrt(where(left > 0, left, 0.0) * (1 + s + step * s))  # c there
    growth = step * (1 + (2 + step) / ((1 + step) * c + end)) / (1 + end)  # the span in u, over u
    u = s / (1 + c)
    state = (u * u, 2 * c / (1 + c), growth, odds_ * 0.5 * power, slope, power, u * u * (1 + c) / c)
    return Window(versine, versine, like(k, growth * 2 / (c * (1 + c))), state)


def node(state: Any, share: Real) -> tuple[Real, Real, Real]:
    """The change in log-density, a factor of the Jacobian, and the relative rise in T.

    The change is split into its linear part and terms of second order. None of them cancel, so
    float32 serves at any dimension.
    """
    square, complement, growth, odds, slope, power, shrinkage = state
    step = growth * share
    moved = square * step
    scale = 1 / (1 + (square + moved) * (1 + step))
    s = step * (complement - moved) * scale  # the relative rise in sin(theta / 2)
    c = step * shrinkage * (2 + step) * scale  # and the relative fall in its cosine
    sine, rise = s - c * (1 + s), s * (2 + s)
    change = power * (log1pmx(sine) - 0.5 * sine * sine) + rise * (slope - odds * rise)
    return change, scale, rise


_DEBYE_TERMS = 12
# For each dtype: the lowest order at which those terms are exact, and a negligible coefficient.
_LIMITS = {torch.float64: (24, 1e-19), torch.float32: (10, 1e-10)}


class Expansion(NamedTuple):
    """Expand at `order`, then recur down in steps of 1 to the order that is wanted.

    The expansion's sum is a polynomial in p = v / hypot(v, k). Scaled to 1 at p = 1, it is
    1 + (p - 1) Q(p), and `coefficients` are those of Q, highest power first.
    """

    order: float
    coefficients: tuple[float, ...]


def expansion(dim: float, dtype: torch.dtype) -> Expansion:
    lowest_order, negligible = _LIMITS[dtype]
    wanted = dim / 2 - 1
    steps = max(0, math.ceil(lowest_order - wanted))
    order = wanted + steps
    total = [
        math.fsum(u[power] * order**-term for term, u in enumerate(_polynomials()))
        for power in range(3 * _DEBYE_TERMS)
    ]
    quotient = [math.fsum(total[power:]) / math.fsum(total) for power in range(1, len(total))]
    # On 0 <= p <= 1 far fewer Chebyshev polynomials than powers matter.
    series = Polynomial(quotient).convert(kind=Chebyshev, domain=[0, 1])
    dropped = series - series.trim(negligible)
    kept = (Polynomial(quotient) - dropped.convert(kind=Polynomial)).coef
    return Expansion(order, tuple(kept[: len(series.trim(negligible))][::-1].tolist()))


@functools.cache
def _polynomials() -> list[list[float]]:
    """U_0 = 1 and U_{j+1} = p^2 (1 - p^2) U_j' / 2 + integral of (1 - 5 p^2) U_j / 8."""
    rows = [[Fraction(power == 0) for power in range(3 * _DEBYE_TERMS)]]
    while len(rows) < _DEBYE_TERMS:
        row = [Fraction(0)] * (3 * _DEBYE_TERMS)
        for n, coefficient in enumerate(rows[-1][:-3]):
            if coefficient:
                row[n + 1] += coefficient * (Fraction(n, 2) + Fraction(1, 8 * (n + 1)))
                row[n + 3] -= coefficient * (Fraction(n, 2) + Fraction(5, 8 * (n + 3)))
        rows.append(row)
    return [[float(coefficient) for coefficient in row] for row in rows]
