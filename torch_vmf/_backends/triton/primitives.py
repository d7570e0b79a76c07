"""The primitives of formulas in Triton. `_backends.primitives` says what each one means.

Those from libdevice are left to `elementary`, since Triton's interpreter cannot run them.
"""

import triton.language as tl

from ..primitives import Real

COEFFICIENTS: tuple[float, ...] = ()  # Binding replaces these two.
FLOAT32_TERMS = 0


def where(mask: Real, first: Real, second: Real) -> Real:
    return tl.where(mask, first, second)


def absolute(x: Real) -> Real:
    return tl.abs(x)


def divide(x: Real, y: Real) -> Real:
    return x / y if y.dtype == tl.float64 else tl.div_rn(like(y, x), y)


def sqrt(x: Real) -> Real:
    return tl.sqrt(x)


def rsqrt(x: Real) -> Real:
    """A GPU's float32 root is approximate, and gets a Newton step."""
    if x.dtype == tl.float64:
        y = 1 / tl.sqrt(x)
    else:
        y = tl.rsqrt(x)
        y = tl.where(x == 0, y, y + 0.5 * y * (1 - x * y * y))
    return y


def exp(x: Real) -> Real:
    return tl.exp(x)


def log(x: Real) -> Real:
    return tl.log(x)


def like(model: Real, value: Real) -> Real:
    return tl.zeros_like(model) + tl.cast(value, model.dtype)


def narrow(x: Real) -> Real:
    return x


def to_float32(x: Real) -> Real:
    return x.to(tl.float32)


def by_precision(model: Real, single: Real, double: Real) -> Real:
    if model.dtype == tl.float64:
        value = tl.full((), double, tl.float64)
    else:
        value = tl.full((), single, tl.float32)
    return value


def any_true(mask: Real) -> Real:
    return tl.max(mask.to(tl.int32)) > 0


def entry(table: Real, index: int) -> Real:
    return tl.load(table + index)


def entries_from(table: Real, index: int) -> Real:
    return table + index


def polynomial(x: Real, table: Real, index: int) -> Real:
    q0 = tl.zeros_like(x)
    q1, q2, q3, n, count = q0, q0, q0, 0, tl.load(table + index).to(tl.int32)
    while n < count:
        n += 1
        q0, q1, q2, q3 = q0 * x + tl.load(table + index + n), q1 * x + q0, q2 * x + q1, q3 * x + q2
    return q0, q1, q2, q3


def node_count(nodes: Real) -> Real:
    return tl.load(nodes).to(tl.int32)


def node_and_weight(nodes: Real, index: int, model: Real) -> Real:
    node, weight = tl.load(nodes + 2 * index + 2), tl.load(nodes + 2 * index + 3)
    return node.to(model.dtype), weight.to(model.dtype)


def split(x: Real) -> Real:
    """The constants are the bits of sqrt(1/2)."""
    if x.dtype == tl.float64:
        bits = x.to(tl.int64, bitcast=True)
        exponent = (bits - 0x3FE6A09E667F3BCD) >> 52
        mantissa = (bits - (exponent << 52)).to(tl.float64, bitcast=True)
    else:
        bits = x.to(tl.int32, bitcast=True)
        exponent = (bits - 0x3F3504F3) >> 23
        mantissa = (bits - (exponent << 23)).to(tl.float32, bitcast=True)
    return mantissa, exponent.to(tl.int32).to(x.dtype)


def nearest_power_of_two(x: Real) -> Real:
    n = tl.floor(x + 0.5)
    if x.dtype == tl.float64:
        power = ((n.to(tl.int64) + 1023) << 52).to(tl.float64, bitcast=True)
    else:
        power = ((n.to(tl.int32) + 127) << 23).to(tl.float32, bitcast=True)
    return power, n


def series(x: Real) -> Real:
    total = tl.zeros_like(x)
    for n in tl.static_range(len(COEFFICIENTS) - 1, -1, -1):
        if x.dtype == tl.float64 or n < FLOAT32_TERMS:
            total = total * x + COEFFICIENTS[n]
    return total
