"""How kernels reach memory: pointers, scratch space, loads and stores of lanes, and 16-bit floats.

Numba has none of those, so float16 travels as uint16, and bfloat16 as int16.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .compiler import by_type, inlined
from .lanes import LANES, Lanes, call, converted, lanes_at

Pointer = Any

BLOCK = 256  # Kernels read this many scalars at a time.


@intrinsic
def advance(typing: Any, pointer: Any, offset: Any) -> Any:
    """The pointer `offset` entries further on."""
    return pointer(pointer, types.int64), lambda _, builder, __, a: builder.gep(a[0], [a[1]])


@intrinsic
def pointer_to(typing: Any, kind: Any, address: Any) -> Any:
    """An address, or another pointer, as a pointer to a NumPy type."""
    target = types.CPointer(kind.instance_type)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        convert = builder.inttoptr if isinstance(address, types.Integer) else builder.bitcast
        return convert(args[1], context.get_value_type(target))

    return target(kind, address), generate


def _scalar_of(kind: Any) -> Any:
    """A NumPy type, or the type in which kernels compute with what a pointer holds."""
    if isinstance(kind, types.CPointer):
        return types.float64 if kind.dtype == types.float64 else types.float32
    return kind.instance_type


def on_stack(context: Any, builder: Any, scalar: Any, blocks: int) -> Any:
    space = cgutils.alloca_once(builder, context.get_value_type(scalar), blocks * BLOCK + LANES)
    space.align = 64
    return space


@intrinsic(prefer_literal=True)
def stack(typing: Any, kind: Any, blocks: Any) -> Any:
    """Space in the caller's frame for this many blocks, and for one load past their end."""
    scalar, count = _scalar_of(kind), blocks.literal_value
    return types.CPointer(scalar)(kind, blocks), lambda c, b, *_: on_stack(c, b, scalar, count)


@intrinsic
def allocate(typing: Any, kind: Any, count: Any) -> Any:
    """Heap space for `count` values, to be given back with `release`."""
    target = types.CPointer(_scalar_of(kind))

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        size = builder.mul(args[1], args[1].type(target.dtype.bitwidth // 8))
        return builder.bitcast(context.nrt.allocate(builder, size), context.get_value_type(target))

    return target(kind, types.int64), generate


@intrinsic
def release(typing: Any, pointer: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        context.nrt.free(builder, builder.bitcast(args[0], cgutils.voidptr_t))
        return context.get_dummy_value()

    return types.void(pointer), generate


def _first_lanes(context: Any, builder: Any, count: Any) -> Any:
    kind = Lanes(types.int32)
    limit = converted(context, builder, count, types.int64, kind)
    return builder.icmp_signed("<", limit.type(list(range(LANES))), limit)


@intrinsic
def load(typing: Any, pointer: Any, offset: Any, count: Any) -> Any:
    """Lanes from `offset` on. Only the first `count` are read, and the others are zero."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        place, align = lanes_at(builder, args[0], args[1]), pointer.dtype.bitwidth // 8
        vector = place.type.pointee
        result = cgutils.alloca_once(builder, vector)
        is_whole = builder.icmp_signed(">=", args[2], args[2].type(LANES))
        with builder.if_else(is_whole, likely=True) as (whole, part):
            with whole:
                builder.store(builder.load(place, align=align), result)
            with part:
                rest = ir.IntType(32)(align), _first_lanes(context, builder, args[2]), vector(None)
                builder.store(call(builder, "masked.load.{}.p0", vector, place, *rest), result)
        return builder.load(result)

    return Lanes(pointer.dtype)(pointer, types.int64, types.int64), generate


@intrinsic
def store(typing: Any, pointer: Any, offset: Any, lanes: Any, count: Any) -> Any:
    """Write the first `count` lanes from `offset` on, in the pointer's type."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        place, align = lanes_at(builder, args[0], args[1]), pointer.dtype.bitwidth // 8
        value = converted(context, builder, args[2], lanes, Lanes(pointer.dtype))
        is_whole = builder.icmp_signed(">=", args[3], args[3].type(LANES))
        with builder.if_else(is_whole, likely=True) as (whole, part):
            with whole:
                builder.store(value, place, align=align)
            with part:
                rest = ir.IntType(32)(align), _first_lanes(context, builder, args[3])
                call(builder, "masked.store.{}.p0", ir.VoidType(), value, place, *rest)
        return context.get_dummy_value()

    return types.void(pointer, types.int64, lanes, types.int64), generate


FLOAT16, BFLOAT16 = types.uint16, types.int16


@intrinsic
def _bits_as(typing: Any, value: Any, kind: Any) -> Any:
    target = kind.instance_type
    return target(value, kind), lambda c, b, _, args: b.bitcast(args[0], c.get_value_type(target))


@inlined
def _from_float16(bits: Any) -> Any:
    """No step meets a subnormal float32, which `set_flush_denormal` would turn to zero."""
    size = np.int32(bits & 0x7FFF)
    normal = _bits_as(np.int32((size << 13) + (112 << 23)), np.float32)  # Biases differ by 112.
    magnitude = np.float32(size) * np.float32(2.0**-24) if size < 0x400 else normal
    magnitude = np.float32(np.nan) if size >= 0x7C00 else magnitude
    return -magnitude if bits & 0x8000 else magnitude


@inlined
def _to_float16(value: Any) -> Any:
    """Round to nearest even."""
    magnitude = abs(value)
    bits = _bits_as(magnitude, np.uint32)
    normal = np.uint32(bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    # Beside 0.5, float32 has the step of float16's subnormals.
    subnormal = _bits_as(magnitude + np.float32(0.5), np.uint32) & 0x7FF
    rounded = np.uint16(subnormal if magnitude < np.float32(2.0**-14) else normal)
    rounded = rounded if magnitude < np.float32(65520) else np.uint16(0x7C00)
    sign = np.uint16((_bits_as(value, np.uint32) >> 16) & 0x8000)
    return np.uint16(rounded | sign if value == value else 0x7E00)


@inlined
def _to_bfloat16(value: Any) -> Any:
    bits = _bits_as(value, np.uint32)
    rounded = np.int16(np.uint32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
    return rounded if value == value else np.int16(0x7FC0)


@by_type
def widened(stored: Any) -> Any:
    """An entry as it was loaded, in float32 or float64."""
    if stored == FLOAT16:
        return lambda stored: _from_float16(stored)
    if stored == BFLOAT16:
        return lambda stored: _bits_as(np.int32(stored << 16), np.float32)
    return lambda stored: stored


@by_type
def narrowed(value: Any, pointer: Any) -> Any:
    """A number as `pointer` stores it."""
    if pointer.dtype == FLOAT16:
        return lambda value, pointer: _to_float16(np.float32(value))
    if pointer.dtype == BFLOAT16:
        return lambda value, pointer: _to_bfloat16(np.float32(value))
    return lambda value, pointer: value
