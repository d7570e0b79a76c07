"""Elementary functions as formulas without branches or library calls, for Numba and Triton."""

import math

from .primitives import Real, absolute, by_precision, nearest_power_of_two, split, sqrt, where
from .tables import Series

# Each series is cut where its next term is below rounding, over the range that it is used on.
_atanh_tail = Series([2 / (2 * n + 3) for n in range(11)], 4)  # (2 atanh z - 2z) / z^3, in z^2
_exp_quotient = Series([1 / math.factorial(n + 1) for n in range(13)], 7)  # expm1(x) / x
_sin = Series([(-1) ** n / math.factorial(2 * n + 1) for n in range(8)], 5)
_cos = Series([(-1) ** n / math.factorial(2 * n) for n in range(9)], 5)
_atan = Series([(-1) ** n / (2 * n + 1) for n in range(11)], 5)


def add_nodes(total: Real, terms: Real) -> Real:
    return total + terms


def clamp(x: Real, low: Real, high: Real) -> Real:
    return where(x < low, low, where(x > high, high, x))


def divide(x: Real, y: Real) -> Real:
    return x / y


def rsqrt(x: Real) -> Real:
    return 1 / sqrt(x)


def hypot(x: Real, y: Real) -> Real:
    return where(absolute(x) > 1e18, absolute(x), sqrt(x * x + y * y))


def log_of_normal(x: Real) -> Real:
    """For positive normal numbers only. With z = (m - 1) / (m + 1), log m is 2 atanh z."""
    mantissa, exponent = split(x)
    z = (mantissa - 1) / (mantissa + 1)
    return exponent * 0.6931471805599453 + z * (2 + z * z * _atanh_tail(z * z))


def log(x: Real) -> Real:
    small = x < 2.0**-100  # These may be subnormal.
    result = log_of_normal(where(small, x * 2.0**100, x))
    return _with_ends(x, where(small, result - 69.31471805599453, result))


def _with_ends(x: Real, logarithm: Real) -> Real:
    return where(x > 0, where(x < math.inf, logarithm, x), where(x == 0, x - math.inf, math.nan))


def log1p(x: Real) -> Real:
    mantissa, exponent = split(1 + x)
    excess = where(exponent == 0, x, mantissa - 1)
    z = excess / (excess + 2)
    return _with_ends(1 + x, exponent * 0.6931471805599453 + z * (2 + z * z * _atanh_tail(z * z)))


def log1pmx(x: Real) -> Real:
    """For x > -1. It uses excess - 2z = z * excess, which leaves nothing to cancel near 0."""
    mantissa, exponent = split(1 + x)
    excess = where(exponent == 0, x, mantissa - 1)
    z = excess / (excess + 2)
    near = z * (z * z * _atanh_tail(z * z) - excess)
    return near + where(exponent == 0, 0.0, exponent * 0.6931471805599453 + (mantissa - (1 + x)))


def _reduced_exp(x: Real) -> tuple[Real, Real]:
    """2^n and expm1(r), where x = n log 2 + r. The first part of log 2 times n is exact."""
    limit = by_precision(x, 87.0, 708.0)
    inside = clamp(x, -limit, limit)
    power, n = nearest_power_of_two(inside * 1.4426950408889634)
    rest = (inside - n * 0.693359375) + n * 2.1219444005469058e-4
    return where(x < -limit, 0.0, where(x > limit, math.inf, power)), rest * _exp_quotient(rest)


def exp(x: Real) -> Real:
    return unbiased_exp(x)


def unbiased_exp(x: Real) -> Real:
    power, excess = _reduced_exp(x)
    return power * (1 + excess)


def expm1(x: Real) -> Real:
    power, excess = _reduced_exp(x)
    return where(power < math.inf, power * excess + (power - 1), power)


def sigmoid(x: Real) -> Real:
    return 1 / (1 + exp(-x))


def softplus(x: Real) -> Real:
    return where(x > 0, x, 0.0) + log1p(exp(-absolute(x)))


def atanh(x: Real) -> Real:
    size = log1p(2 * absolute(x) / (1 - absolute(x))) * 0.5
    return where(x < 0, -size, size)


def sin_cos(x: Real) -> tuple[Real, Real]:
    return x * _sin(x * x), _cos(x * x)


def tan(x: Real) -> Real:
    """For 0 <= x <= pi / 2, in float64. The small constant is what rounding takes from pi / 2."""
    steep = x > math.pi / 4
    sine, cosine = sin_cos(where(steep, (math.pi / 2 - x) + 6.123233995736766e-17, x))
    return where(steep, cosine, sine) / where(steep, sine, cosine)


def atan(x: Real) -> Real:
    """For x >= 0. Halving the angle twice brings it within reach of the series."""
    z = where(x > 1, 1 / x, x)
    z = z / (1 + sqrt(1 + z * z))
    z = z / (1 + sqrt(1 + z * z))
    angle = 4 * z * _atan(z * z)
    return where(x > 1, math.pi / 2 - angle, angle)
