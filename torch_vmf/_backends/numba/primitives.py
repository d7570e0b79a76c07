"""The primitives of formulas on SIMD lanes. `_backends.primitives` says what each one means."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..primitives import Real
from ..tables import Series
from .compiler import by_type, inlined
from .lanes import LANES, Lanes, bits_as, call, converted, to, widest
from .memory import Pointer, advance


@intrinsic
def where(typing: Any, mask: Any, first: Any, second: Any) -> Any:
    kind = widest(first, second)
    assert kind is not None

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        pairs = zip(args[1:], (first, second), strict=True)
        return builder.select(args[0], *(converted(context, builder, *p, kind) for p in pairs))

    return kind(mask, first, second), generate


@intrinsic
def sqrt(typing: Any, x: Any) -> Any:
    return x(x), lambda _, builder, __, args: call(builder, "sqrt.{}", args[0].type, *args)


@intrinsic
def absolute(typing: Any, x: Any) -> Any:
    return x(x), lambda _, builder, __, args: call(builder, "fabs.{}", args[0].type, *args)


@intrinsic
def like(typing: Any, model: Any, value: Any) -> Any:
    return model(model, value), lambda c, b, _, args: converted(c, b, args[1], value, model)


@intrinsic
def by_precision(typing: Any, model: Any, single: Any, double: Any) -> Any:
    place, kind = (2, double) if model.dtype == types.float64 else (1, single)
    return model(model, single, double), lambda c, b, _, a: converted(c, b, a[place], kind, model)


@intrinsic
def any_true(typing: Any, mask: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        word = ir.IntType(LANES)
        return builder.icmp_unsigned("!=", builder.bitcast(args[0], word), word(0))

    return types.boolean(mask), generate


@intrinsic
def narrow(typing: Any, x: Any) -> Any:
    return x(x), lambda _, __, ___, args: args[0]


@intrinsic
def to_float32(typing: Any, x: Any) -> Any:
    single = Lanes(types.float32)
    return single(x), lambda c, b, _, args: converted(c, b, args[0], x, single)


@inlined
def entry(table: Pointer, index: int) -> float:
    return table[index]


@inlined
def entries_from(table: Pointer, index: int) -> Pointer:
    return advance(table, index)


@inlined
def polynomial(x: Real, table: Pointer, index: int) -> tuple[Real, Real, Real, Real]:
    q0 = q1 = q2 = q3 = like(x, 0)
    for n in range(index + 1, index + 1 + int(table[index])):
        q0, q1, q2, q3 = q0 * x + table[n], q1 * x + q0, q2 * x + q1, q3 * x + q2
    return q0, q1, q2, q3


@inlined
def node_count(nodes: Pointer) -> int:
    return int(nodes[0])


@inlined
def node_and_weight(nodes: Pointer, index: int, model: Real) -> tuple[Real, Real]:
    return like(model, nodes[2 * index + 2]), like(model, nodes[2 * index + 3])


def _format(lanes: Any) -> tuple[Any, Any, int, int]:
    """The float type, the integer type of its size, its digits, and its exponent's bias."""
    real, integer = (
        (np.float32, np.int32) if lanes.dtype == types.float32 else (np.float64, np.int64)
    )
    return real, integer, np.finfo(real).nmant, np.finfo(real).maxexp - 1


@by_type
def split(x: Any) -> Any:
    real, integer, digits, _ = _format(x)
    lowest = int(np.array(math.sqrt(0.5), dtype=real).view(integer))

    def body(x: Any) -> Any:
        bits = bits_as(x, integer)
        exponent = (bits - lowest) >> digits
        # AVX2 converts no int64.
        return bits_as(bits - (exponent << digits), real), to(to(exponent, np.int32), real)

    return body


@by_type
def nearest_power_of_two(x: Any) -> Any:
    real, integer, digits, bias = _format(x)
    shift = 1.5 * 2.0**digits  # Adding this leaves the nearest integer in the low bits.
    return lambda x: (
        bits_as((bits_as(x + shift, integer) + bias) << digits, real),
        (x + shift) - shift,
    )


def unrolled(series: Series) -> Any:
    @intrinsic
    def evaluate(typing: Any, x: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            count = series.float32_terms if x.dtype == types.float32 else None
            # Estrin's scheme: Horner's would leave the processor waiting on one long chain.
            power = args[0]
            parts = [power.type([term] * LANES) for term in series.coefficients[:count]]
            while len(parts) > 1:
                pairs = zip(parts[::2], parts[1::2], strict=False)
                sums = [builder.fadd(low, builder.fmul(high, power)) for low, high in pairs]
                parts, power = sums + parts[2 * len(sums) :], builder.fmul(power, power)
            return parts[0]

        return x(x), generate

    return evaluate
