"""How kernels reach memory: pointers, scratch space and 16-bit floats."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from .launch import BFLOAT16, FLOAT16, inlined, reduction

Pointer = Any

BLOCK = 256  # Kernels work on this many rows at a time, so that their loops run across rows.


@intrinsic
def advance(typing: Any, pointer: Any, offset: Any) -> Any:
    """The pointer `offset` elements further on."""
    return pointer(pointer, types.int64), lambda _, builder, __, a: builder.gep(a[0], [a[1]])


@intrinsic
def reinterpret(typing: Any, value: Any, kind: Any) -> Any:
    """The same bits as another scalar type, or the same address as a pointer to one."""
    scalar = kind.instance_type
    target = types.CPointer(scalar) if isinstance(value, types.CPointer) else scalar

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(target))

    return target(value, kind), generate


def _stack_block(scalar: Any, argument: Any) -> Any:
    def generate(context: Any, builder: Any, *_: Any) -> Any:
        space = cgutils.alloca_once(builder, context.get_value_type(scalar), BLOCK)
        space.align = 64
        return space

    return types.CPointer(scalar)(argument), generate


@intrinsic
def block_of(typing: Any, kind: Any) -> Any:
    """Stack space for BLOCK values. The compiler knows that nothing overlaps it."""
    return _stack_block(kind.instance_type, kind)


@intrinsic
def block_like(typing: Any, model: Any) -> Any:
    return _stack_block(model, model)


@intrinsic
def allocate(typing: Any, model: Any, count: Any) -> Any:
    """Heap space for `count` values of the type of `model`, to be given back with `release`."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        size = builder.mul(args[1], args[1].type(model.bitwidth // 8))
        return builder.bitcast(context.nrt.allocate(builder, size), args[0].type.as_pointer())

    return types.CPointer(model)(model, types.int64), generate


@intrinsic
def release(typing: Any, pointer: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        context.nrt.free(builder, builder.bitcast(args[0], cgutils.voidptr_t))
        return context.get_dummy_value()

    return types.void(pointer), generate


@intrinsic
def like(typing: Any, model: Any, value: Any) -> Any:
    """`value` in the type of `model`. Numba would otherwise widen float32 at every constant."""
    return model(model, value), lambda context, b, _, a: context.cast(b, a[1], value, model)


def by_type(choose: Callable[..., Any]) -> Any:
    """Make a function whose body `choose` picks from the types of its arguments."""

    def function(*args: Any) -> Any:
        raise NotImplementedError("only kernels can call this")

    overload(function, strict=False, jit_options={"forceinline": True})(choose)
    return function


@inlined
def _from_float16(bits: Any) -> Any:
    # Multiplying rebiases the exponent, and normalises subnormals on the way.
    magnitude = reinterpret(np.uint32((bits & 0x7FFF) << 13), np.float32) * np.float32(2.0**112)
    magnitude = np.float32(np.nan) if bits & 0x7C00 == 0x7C00 else magnitude
    return -magnitude if bits & 0x8000 else magnitude


@inlined
def _to_float16(value: Any) -> Any:
    """Round to nearest even. Samples never overflow, so that case is left out."""
    magnitude = abs(value)
    bits = reinterpret(magnitude, np.uint32)
    normal = np.uint32(bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    # Beside 0.5, float32 has the step of float16's subnormals.
    subnormal = reinterpret(magnitude + np.float32(0.5), np.uint32) & 0x7FF
    rounded = np.uint16(subnormal if magnitude < np.float32(2.0**-14) else normal)
    sign = np.uint16((reinterpret(value, np.uint32) >> 16) & 0x8000)
    return np.uint16(rounded | sign if value == value else 0x7E00)


@inlined
def _to_bfloat16(value: Any) -> Any:
    bits = reinterpret(value, np.uint32)
    rounded = np.int16(np.uint32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
    return rounded if value == value else np.int16(0x7FC0)


@by_type
def load(pointer: Any, index: Any) -> Any:
    """`pointer[index]`, with 16-bit floats widened to float32."""
    if pointer.dtype == FLOAT16:
        return lambda pointer, index: _from_float16(pointer[index])
    if pointer.dtype == BFLOAT16:
        return lambda pointer, index: reinterpret(np.int32(pointer[index] << 16), np.float32)
    return lambda pointer, index: pointer[index]


@by_type
def narrowed(value: Any, pointer: Any) -> Any:
    """`value` as `pointer` stores it."""
    if pointer.dtype == FLOAT16:
        return lambda value, pointer: _to_float16(np.float32(value))
    if pointer.dtype == BFLOAT16:
        return lambda value, pointer: _to_bfloat16(np.float32(value))
    return lambda value, pointer: value


@reduction
def squared_length(row: Pointer, dim: int) -> Any:
    total = 0.0
    for j in range(dim):
        entry = np.float64(load(row, j))
        total += entry * entry
    return total
