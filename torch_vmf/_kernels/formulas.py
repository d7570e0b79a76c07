"""The arithmetic that all back ends share.

Each function uses + - * / alone, so it runs on tensors as it stands, and Numba compiles it for
scalars. Callers supply the loops, roots and logarithms.

Notation: d is the dimension, k the concentration, v = d/2 - 1 the Bessel order, theta the angle
from the mode, L(k) = log E_uniform[exp(k cos theta)], and A = L' the Bessel ratio.
"""

from enum import IntEnum
from typing import Any

Real = Any  # a tensor or a scalar


class Term(IntEnum):
    """The rows of the normaliser's table. Each is computed in a form that does not cancel."""

    LOG_PARTITION = 0  # L
    LOG_PEAK = 1  # k - L: the log-density at the mode, with respect to the uniform law
    KL_TO_UNIFORM = 2  # k A - L
    RATIO = 3  # A: the mean of cos theta
    GAP = 4  # 1 - A
    SPREAD = 5  # A / k: the variance in any direction across the mode
    SLOPE = 6  # A': the variance along the mode
    BEND = 7  # A'' / k
    KL_SLOPE = 8  # k A'


class Source(IntEnum):
    """Where a draw gets each row's angle from, given that row's parameter."""

    CONCENTRATION = 0  # the von Mises-Fisher law with this concentration
    NATURAL = 1  # the same, times the length of `loc`; a `loc` of zero stands for the first axis
    HALF_TANGENT = 2  # the parameter is tan(theta / 2) itself


def horner_step(
    p: Real, coefficient: Real, q0: Real, q1: Real, q2: Real, q3: Real
) -> tuple[Real, Real, Real, Real]:
    """One step of Horner's rule for Q, Q', Q''/2 and Q'''/6."""
    return q0 * p + coefficient, q1 * p + q0, q2 * p + q1, q3 * p + q2


def debye_moments(
    v: Real, k: Real, r: Real, q0: Real, q1: Real, q2: Real, q3: Real
) -> tuple[Real, Real, Real, Real]:
    """Spread, excess, slope and bend at a high order, from r = hypot(v, k) and Q at p = v / r.

    With w = r - v and P = 1 + (p - 1) Q, Debye's expansion is

        L = w - v log1p(w / 2v) - log1p(w / v) / 2 + log P(p).

    These are its derivatives, through dp/dk = -p k / r^2. With D = p d/dp, m_n is D^n P / P and
    g_n is D^n (1/2 + m_1). The excess is k (1 - A) - (v + 1/2), which tends to 0 as k grows:
    carrying 1 - A itself down to d = 2 would multiply its error by 49.
    """
    over_r, over_sum = 1 / r, 1 / (v + r)
    p, over_r2 = v * over_r, over_r * over_r
    scale = p / (1 + (p - 1) * q0)
    second = scale * p * (q1 + (p - 1) * q2)
    m1 = scale * (q0 + (p - 1) * q1)
    m2 = m1 + 2 * second
    m3 = m1 + 6 * second + 6 * scale * p * p * (q2 + (p - 1) * q3)
    g0, g1, g2 = 0.5 + m1, m2 - m1 * m1, m3 - 3 * m1 * m2 + 2 * m1 * m1 * m1
    h0 = g0 * (2 * p * p - 1) - g1 * (1 - p * p)
    h1 = 4 * p * p * (g0 + g1) - g1 - g2 * (1 - p * p)

    spread = over_sum - g0 * over_r2
    excess = m1 * (1 - p * p) - 0.5 * p * p - v * v / (r + k)
    slope = p * over_sum - h0 * over_r2
    bend = ((2 * h0 + h1) * over_r2 - p * (v + 2 * r) * over_sum * over_sum) * over_r2
    return spread, excess, slope, bend


def recur_down(
    v: Real, k: Real, spread: Real, excess: Real, slope: Real, bend: Real
) -> tuple[Real, Real, Real, Real]:
    """Spread, excess, slope and bend at order v - 1, from A_{v-1} = k / (2v + k A_v)."""
    lower = 1 / (2 * v + k * (k * spread))
    lower_slope = (2 * v - k * (k * slope)) * lower * lower
    lower_bend = -((2 * slope + k * (k * bend)) * lower + 2 * lower_slope * (spread + slope))
    rest = v - 0.5 - excess  # 2v - k (1 - A_v)
    return lower, -excess - rest * rest * lower, lower_slope, lower_bend * lower


def wood_proposal(b: Real, q: Real, r: Real, sine: Real, cosine: Real) -> tuple[Real, Real]:
    """Wood's (1994) proposal tan^2(theta / 2), and e: accept if log u < (d - 1) (log1p(e) - e).

    Here b = (d - 1) / (2k + hypot(2k, d - 1)). The symmetric Beta variate g1 / (g1 + g2) is
    Ulrich's (1984), from q = U^(2 / (d - 2)), r = sqrt(1 - q), and a uniform angle in (0, pi/2).
    """
    g1 = q / (1 + r) + 2 * r * sine * sine
    g2 = q / (1 + r) + 2 * r * cosine * cosine
    return b * g1 / g2, (1 - b) * r * (sine - cosine) * (sine + cosine) / (g2 + b * g1)


def sine_and_versine(half_tangent: Real) -> tuple[Real, Real]:
    """sin(theta) and 1 - cos(theta) from tan(theta / 2), accurate at both poles."""
    sine = 2 * half_tangent / (1 + half_tangent * half_tangent)
    return sine, sine * half_tangent


def log_density_shape(dim: Real, k: Real, s: Real, c: Real) -> tuple[Real, Real, Real]:
    """Slope of the angle's log-density in s = sin(theta / 2), and its least curvature each side.

    With c = cos(theta / 2), that log-density is -2 k s^2 + (d - 2) log(s c). Its curvature is
    4k + (d - 2) (1/s^2 + (1 + s^2) / c^4), and the bracket is never below 5.9. So a parabola with
    this slope and curvature lies above it, and tells where the density has become negligible.
    """
    slope = (dim - 2) * (1 / s - s / (c * c)) - 4 * k * s
    return slope, 4 * k + (dim - 2) * (1 / (s * s) + 1), 4 * k + (dim - 2) * 5.9


def quarter_angle_node(u: Real) -> tuple[Real, Real, Real]:
    """sin(a), 1 - cos(a) and da/du at u = tan(a / 4), in which all three are rational."""
    scale = 1 / (1 + u * u)
    s, c = 2 * u * scale, (1 - u) * (1 + u) * scale
    return 2 * s * c, 2 * s * s, 4 * scale


def relative_node(
    u: Real, step: Real, growth: Real, shrinkage: Real, one: Real
) -> tuple[Real, Real, Real]:
    """The relative changes in sin(a) and 1 - cos(a), and da/du / 4, after a step in u = tan(a / 4).

    Here growth = step / u and shrinkage = 2 step / (1 - u^2). Differences of `quarter_angle_node`
    would carry a rounding error that the dimension multiplies, which float32 cannot afford. `one`
    is 1 in the type of the others, since Numba widens float32 at a literal.
    """
    end = u + step
    scale = one / (one + end * end)
    s, c = growth * (one - u * end) * scale, shrinkage * (u + end) * scale  # of sin, cos(a / 2)
    return s - c * (one + s), s * (one + one + s), scale


def parameter_cotangent(
    drift: Real, sine: Real, versine: Real, grad_x: Real, grad_mu: Real, x_mu: Real
) -> Real:
    """grad . dx/dk for a sample x around mu, from the three dot products of grad, x and mu.

    Here drift = (dtheta/dk) / sin(theta), and dx/dtheta is -sin(theta) mu plus cos(theta) times
    the unit tangent (x - (x . mu) mu) / sin(theta).
    """
    return drift * ((1 - versine) * (grad_x - x_mu * grad_mu) - sine * sine * grad_mu)
