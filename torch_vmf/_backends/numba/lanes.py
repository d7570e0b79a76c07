"""`Lanes`: a Numba type for a SIMD vector, with arithmetic, comparisons and bit operations.

LLVM vectorises only innermost loops, so it would leave scalar any formula that has a loop of its
own. On lanes a formula runs as it does on a tensor: a number takes the type of the lanes it meets.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

LANES = 16  # One AVX-512 register of float32.


class Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"lanes_{dtype}")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        scalar = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(scalar, LANES))


MASK = Lanes(types.boolean)


def lanes_at(builder: Any, pointer: Any, offset: Any = 0) -> Any:
    """A pointer to scalars, moved on by `offset` of them, as a pointer to a vector."""
    place = builder.gep(pointer, [ir.IntType(64)(offset) if isinstance(offset, int) else offset])
    return builder.bitcast(place, ir.VectorType(pointer.type.pointee, LANES).as_pointer())


def converted(context: Any, builder: Any, value: Any, kind: Any, target: Lanes) -> Any:
    """A number or lanes as lanes of another type."""
    vector = context.get_value_type(target)
    if not isinstance(kind, Lanes):
        scalar, index = context.cast(builder, value, kind, target.dtype), ir.IntType(32)
        first = builder.insert_element(vector(ir.Undefined), scalar, index(0))
        return builder.shuffle_vector(first, first, ir.VectorType(index, LANES)(None))
    if kind == target:
        return value
    old, new = kind.dtype, target.dtype
    if isinstance(old, types.Float):
        return (builder.fpext if new.bitwidth > old.bitwidth else builder.fptrunc)(value, vector)
    if isinstance(new, types.Float):
        return builder.sitofp(value, vector)
    return (builder.zext if new.bitwidth > old.bitwidth else builder.trunc)(value, vector)


def widest(*kinds: Any) -> Lanes | None:
    """The type in which lanes and numbers meet, or None if they are not such."""
    lanes = [kind for kind in kinds if isinstance(kind, Lanes)]
    if lanes and all(isinstance(kind, Lanes | types.Number | types.Boolean) for kind in kinds):
        return max(lanes, key=lambda kind: getattr(kind.dtype, "bitwidth", 1))
    return None


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """One of LLVM's intrinsics. "{}" in its name stands for the vector type that it works on."""
    vector = next(t for t in (result, *(a.type for a in args)) if isinstance(t, ir.VectorType))
    full = "llvm." + name.format(f"v{LANES}{vector.element.intrinsic_name}")
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, full), args)


def _define(function: Any, arity: int, emit: Callable[..., Any], compares: bool = False) -> None:
    class Template(AbstractTemplate):
        def generic(self, args: Any, keywords: Any) -> Any:
            common = widest(*args)
            return common and (MASK if compares else common)(*args)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        common = widest(*signature.args)
        assert common is not None
        pairs = zip(args, signature.args, strict=True)
        values = [converted(context, builder, *pair, common) for pair in pairs]
        return emit(builder, isinstance(common.dtype, types.Float), *values)

    infer_global(function)(Template)
    lower_builtin(function, *[Lanes] * arity)(lower)
    for scalar in (types.Number, types.Boolean) if arity == 2 else ():
        lower_builtin(function, Lanes, scalar)(lower)
        lower_builtin(function, scalar, Lanes)(lower)


def _arithmetic(name: str, on_floats: str, on_ints: str) -> None:
    def emit(builder: Any, is_float: bool, *values: Any) -> Any:
        return getattr(builder, on_floats if is_float else on_ints)(*values)

    _define(getattr(operator, name), 2, emit)
    _define(getattr(operator, "i" + name.rstrip("_")), 2, emit)


def _comparison(name: str, symbol: str) -> None:
    def emit(builder: Any, is_float: bool, *values: Any) -> Any:
        on_floats = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        return (on_floats if is_float else builder.icmp_signed)(symbol, *values)

    _define(getattr(operator, name), 2, emit, compares=True)


for _name in ("add", "sub", "mul"):
    _arithmetic(_name, "f" + _name, _name)
for _name, _instruction in {
    "and_": "and_",
    "or_": "or_",
    "lshift": "shl",
    "rshift": "ashr",
}.items():
    _arithmetic(_name, "", _instruction)
_arithmetic("truediv", "fdiv", "")
for _name, _symbol in {
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "eq": "==",
    "ne": "!=",
}.items():
    _comparison(_name, _symbol)
_define(operator.neg, 1, lambda builder, _, x: builder.fneg(x))
_define(operator.invert, 1, lambda builder, _, x: builder.xor(x, x.type([True] * LANES)))


@intrinsic
def to(typing: Any, value: Any, kind: Any) -> Any:
    """A number or lanes, as lanes of a NumPy type. Integers are widened with zeros."""
    target = Lanes(kind.instance_type)
    return target(value, kind), lambda c, b, _, args: converted(c, b, args[0], value, target)


@intrinsic
def bits_as(typing: Any, lanes: Any, kind: Any) -> Any:
    """The same bits as lanes of a NumPy type."""
    target = Lanes(kind.instance_type)
    return target(lanes, kind), lambda c, b, _, args: b.bitcast(args[0], c.get_value_type(target))


@intrinsic
def lane_numbers(typing: Any) -> Any:
    kind = Lanes(types.int64)
    return kind(), lambda context, *_: context.get_value_type(kind)(list(range(LANES)))
