"""Counter-based random numbers: what a row gets depends on the seed and its index alone."""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from ..elementary import log_of_normal
from ..primitives import Real, sin_cos, sqrt, where
from . import primitives
from .compiler import by_type, inlined
from .lanes import LANES, Lanes, bits_as, converted, lane_numbers, to
from .memory import Pointer, load, pointer_to, store

_NORMAL_STREAM = -1  # Streams 0, 1, 2 ... are the rounds of the angle's rejection step.


@intrinsic
def philox(typing: Any, seed: Any, index: Any, stream: Any) -> Any:
    """128 bits of Philox4x32-10 (Salmon et al., 2011) for each lane of `index`, as two int64.

    Each 32-bit word lives in a 64-bit lane, the form that SIMD multiplies take.
    """
    words = Lanes(types.int64)
    pair = types.UniTuple(words, 2)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def word(value: int) -> Any:
            return context.get_value_type(words)([value] * LANES)

        def high(x: Any) -> Any:
            return builder.lshr(x, word(32))

        def low(x: Any) -> Any:
            return builder.and_(x, word(0xFFFFFFFF))

        given = [
            converted(context, builder, *p, words) for p in zip(args, signature.args, strict=True)
        ]
        k0, k1, c0, c1, c2, c3 = (half for x in given for half in (x, high(x)))
        for _ in range(10):
            p0, p1 = builder.mul(low(c0), word(0xD2511F53)), builder.mul(low(c2), word(0xCD9E8D57))
            c0, c1 = builder.xor(builder.xor(high(p1), c1), k0), p1
            c2, c3 = builder.xor(builder.xor(high(p0), c3), k1), p0
            k0, k1 = builder.add(k0, word(0x9E3779B9)), builder.add(k1, word(0xBB67AE85))
        joined = [builder.or_(low(a), builder.shl(b, word(32))) for a, b in ((c0, c1), (c2, c3))]
        return context.make_tuple(builder, pair, joined)

    return pair(words if seed == words else types.int64, words, types.int64), generate


@inlined
def _double(bits: Any) -> Any:
    """The midpoint of one of 2^52 equal parts of (0, 1), chosen by the top bits."""
    return bits_as(((bits >> 12) & (2**52 - 1)) | (1023 << 52), np.float64) - (1 - 2.0**-53)


@inlined
def _single(bits: Any) -> Any:
    """A value strictly inside (0, 1), from the low 31 bits."""
    value = (to(to(bits, np.int32) & 0x7FFFFFFF, np.float32) + 0.5) * 2.0**-31
    return primitives.where(value < 1, value, 1 - 2.0**-24)


@by_type
def three_uniforms(one: Any, two: Any, model: Any) -> Any:
    """From 128 bits, in the precision of `model`. In float64 they get 52, 40 and 36 bits."""
    if model.dtype == types.float32:
        return lambda one, two, model: (_single(one), _single(one >> 32), _single(two))
    return lambda one, two, model: (
        _double(one),
        _double(two >> 24 << 24 | 1 << 23),
        _double(two << 40 | (one & 0xFFF) << 28 | 1 << 27),
    )


def four_uniforms(seed: int, index: Any, round: int) -> tuple[Real, Real, Real, Real]:
    """In float64. Where the last goes unused, the compiler drops its counter."""
    one, two = philox(seed, index, 2 * round)
    last = _double(philox(seed, index, 2 * round + 1)[0])
    u, v, w = three_uniforms(one, two, last)
    return u, v, w, last


@by_type
def _uniform_and_coin(random: Any) -> Any:
    """A value strictly inside (0, 1) and an independent bit, from a float's random bits."""
    if random.dtype == types.float32:
        return lambda random: (_single(bits_as(random, np.int32)), bits_as(random, np.int32) < 0)
    return lambda random: (_double(bits_as(random, np.int64)), bits_as(random, np.int64) & 1 != 0)


@by_type
def _words_for(out: Any, count: Any) -> Any:
    size = out.dtype.bitwidth
    return lambda out, count: -(-count * size // 64)


SPARE = 4 * LANES  # `fill_normal` may write this many values more than it is asked for.


def fill_normal(out: Pointer, count: int, seed: int, place: int) -> None:
    """Write normal values, none of them zero, by Box and Muller's method.

    Calls for disjoint ranges `place ... place + count` take disjoint counters.
    """
    words, counters = pointer_to(np.int64, out), lane_numbers() + place * LANES
    for i in range(0, _words_for(out, count), 2 * LANES):
        one, two = philox(seed, counters + i, _NORMAL_STREAM)
        store(words, i, one, LANES)
        store(words, i + LANES, two, LANES)
    for i in range(0, count, 2 * LANES):
        first, second = _box_muller(load(out, i, LANES), load(out, i + LANES, LANES))
        store(out, i, first, LANES)
        store(out, i + LANES, second, LANES)


def _box_muller(one: Real, two: Real) -> tuple[Real, Real]:
    u, negate = _uniform_and_coin(one)
    v, swap = _uniform_and_coin(two)
    radius = sqrt(-2 * log_of_normal(u))
    radius = where(negate, -radius, radius)
    # The angle covers a quarter of the circle, and the coins move it to any of the four.
    sine, cosine = sin_cos((v - 0.5 + 2.0**-60) * (math.pi / 2))
    return radius * where(swap, sine, cosine), radius * where(swap, cosine, sine)
