"""Logarithm, exponential and sine without branches or library calls, so that loops vectorise."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from ..formulas import Real
from .launch import inlined
from .memory import by_type, like, reinterpret

_LOG_2 = math.log(2)


def _series(coefficients: Sequence[float], float32_terms: int) -> Any:
    """An unrolled power series, cut shorter for float32."""

    @intrinsic
    def evaluate(typing: Any, x: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            terms = coefficients[:float32_terms] if x == types.float32 else coefficients
            # Estrin's scheme: Horner's would leave the loops waiting on one long chain.
            parts, power = [context.get_constant(x, term) for term in terms], args[0]
            while len(parts) > 1:
                pairs = zip(parts[::2], parts[1::2], strict=False)
                sums = [builder.fadd(low, builder.fmul(high, power)) for low, high in pairs]
                parts, power = sums + parts[2 * len(sums) :], builder.fmul(power, power)
            return parts[0]

        return x(x), generate

    return evaluate


_atanh_series = _series([2 / (2 * n + 1) for n in range(11)], 5)
_exp_series = _series([1 / math.factorial(n) for n in range(13)], 8)
_sin_series = _series([(-1) ** n / math.factorial(2 * n + 1) for n in range(8)], 5)
_cos_series = _series([(-1) ** n / math.factorial(2 * n) for n in range(9)], 5)


@intrinsic
def _split(typing: Any, x: Any) -> Any:
    """m between sqrt(1/2) and sqrt(2), and e, such that x = m 2^e."""
    integer, digits = (types.int32, 23) if x == types.float32 else (types.int64, 52)
    lowest = int(np.array(math.sqrt(0.5), dtype=x.name).view(integer.name))
    pair = types.UniTuple(x, 2)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], context.get_value_type(integer))
        exponent = builder.ashr(builder.sub(bits, bits.type(lowest)), bits.type(digits))
        mantissa = builder.sub(bits, builder.shl(exponent, bits.type(digits)))
        exponent = context.cast(builder, exponent, integer, types.int32)  # AVX2 converts no int64
        parts = builder.bitcast(mantissa, args[0].type), builder.sitofp(exponent, args[0].type)
        return context.make_tuple(builder, pair, parts)

    return pair(x), generate


@inlined
def log(x: Real) -> Real:
    """For positive normal numbers only: NaN gives a finite number."""
    mantissa, exponent = _split(x)
    z = (mantissa - like(x, 1)) / (mantissa + like(x, 1))
    return exponent * like(x, _LOG_2) + z * _atanh_series(z * z)


@inlined
def log1p(x: Real) -> Real:
    mantissa, exponent = _split(like(x, 1) + x)
    excess = x if exponent == 0 else mantissa - like(x, 1)
    z = excess / (excess + like(x, 2))
    return exponent * like(x, _LOG_2) + z * _atanh_series(z * z)


@by_type
def _reduce(x: Any) -> Any:
    """2^n and n, for the integer n nearest to x. Adding `shift` leaves n in the low bits."""
    real, integer = (np.float32, np.int32) if x == types.float32 else (np.float64, np.int64)
    digits, bias = np.finfo(real).nmant, np.finfo(real).maxexp - 1
    shift = real(1.5 * 2.0**digits)

    def body(x: Any) -> Any:
        bits = integer((reinterpret(x + shift, integer) + bias) << digits)
        return reinterpret(bits, real), (x + shift) - shift

    return body


@inlined
def exp(x: Real) -> Real:
    """Relative error below (2 + |x|) eps, for |x| < 60. Nothing is less than exp(-60)."""
    x = like(x, -60) if x < like(x, -60) else x
    power, n = _reduce(x * like(x, 1 / _LOG_2))
    return power * _exp_series(x - n * like(x, _LOG_2))


@inlined
def sin_cos(x: Real) -> tuple[Real, Real]:
    """For |x| <= pi / 4."""
    return x * _sin_series(x * x), _cos_series(x * x)


@inlined
def hypot(positive: float, other: float) -> float:
    """For 1 <= positive < 1e100 and other >= 0, without overflow."""
    return other if other > 1e150 else math.sqrt(positive * positive + other * other)
