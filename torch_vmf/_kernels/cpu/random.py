"""Counter-based random numbers: what a row gets depends on the seed and its index alone."""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from .elementary import log, sin_cos
from .launch import inlined, loop
from .memory import Pointer, advance, by_type, like, reinterpret

NORMAL_STREAM = -1  # Streams 0, 1, 2 ... are the rounds of the angle's rejection step.


@intrinsic
def philox(typing: Any, seed: Any, index: Any, stream: Any) -> Any:
    """128 bits of Philox4x32-10 (Salmon et al., 2011), as two int64.

    Each 32-bit word lives in a 64-bit lane, the form that SIMD multiplies take.
    """
    pair = types.UniTuple(types.int64, 2)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        word = args[0].type

        def high(x: Any) -> Any:
            return builder.lshr(x, word(32))

        def low(x: Any) -> Any:
            return builder.and_(x, word(0xFFFFFFFF))

        k0, k1, c0, c1, c2, c3 = (half for x in args for half in (x, high(x)))
        for _ in range(10):
            p0, p1 = builder.mul(low(c0), word(0xD2511F53)), builder.mul(low(c2), word(0xCD9E8D57))
            c0, c1 = builder.xor(builder.xor(high(p1), c1), k0), p1
            c2, c3 = builder.xor(builder.xor(high(p0), c3), k1), p0
            k0, k1 = builder.add(k0, word(0x9E3779B9)), builder.add(k1, word(0xBB67AE85))
        joined = [builder.or_(low(a), builder.shl(b, word(32))) for a, b in ((c0, c1), (c2, c3))]
        return context.make_tuple(builder, pair, joined)

    return pair(types.int64, types.int64, types.int64), generate


@inlined
def uniform(bits: int) -> float:
    """The midpoint of one of 2^52 equal parts of (0, 1), chosen by the top bits."""
    one_to_two = reinterpret(((bits >> 12) & (2**52 - 1)) | (1023 << 52), np.float64)
    return one_to_two - (1 - 2.0**-53)


@by_type
def _uniform_and_coin(random: Any) -> Any:
    """A value strictly inside (0, 1) and an independent bit, from a float's random bits."""

    def from_float64(random: Any) -> Any:
        bits = reinterpret(random, np.int64)
        return uniform(bits), bits & 1 != 0

    def from_float32(random: Any) -> Any:
        bits = reinterpret(random, np.int32)
        value = (np.float32(np.int32(bits & 0x7FFFFFFF)) + np.float32(0.5)) * np.float32(2.0**-31)
        return value if value < np.float32(1) else np.float32(1 - 2.0**-24), bits < 0

    return from_float64 if random == types.float64 else from_float32


@loop
def fill_normal(out: Pointer, counters: int, pairs: int, seed: int, first: int) -> None:
    """Write 2 * pairs normal values, none of them zero, by Box and Muller's method.

    They take the 16 * counters bytes that Philox gives from counter `first` on.
    """
    lower = reinterpret(out, np.int64)
    upper = advance(lower, counters)
    for i in range(counters):
        lower[i], upper[i] = philox(seed, first + i, NORMAL_STREAM)

    second = advance(out, pairs)
    for i in range(pairs):
        u, negate = _uniform_and_coin(out[i])
        v, swap = _uniform_and_coin(second[i])
        radius = math.sqrt(like(u, -2) * log(u))
        radius = -radius if negate else radius
        # The angle covers a quarter of the circle, and the coins move it to any of the four.
        sine, cosine = sin_cos((v - like(v, 0.5) + like(v, 2.0**-60)) * like(v, math.pi / 2))
        out[i] = radius * (sine if swap else cosine)
        second[i] = radius * (cosine if swap else sine)
