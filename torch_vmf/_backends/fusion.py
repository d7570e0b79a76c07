"""A formula in as few of torch's ops as possible, since on a device each is a launch.

It is run once on symbols, which record its steps. Steps that repeat, or that no wanted result
needs, are dropped. Products join the sums that take them, numbers stay on the device, and
`tabulated` formulas become lookups. Later calls run what is left.
"""

import functools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._tensors.precision import in_own_thread, stored_constant
from .._tensors.torch_internals import is_traced
from . import primitives
from .binding import Binder, Choices, in_torch
from .pieces import TABULATED, fit
from .tables import Table


def evaluate(
    entries: Sequence[Tensor],
    formula: Callable[..., Any],
    constants: tuple[Any, ...] = (),
    choices: Choices = (),
    picks: tuple[int, ...] | None = None,
    packed: bool = False,
) -> Sequence[Any]:
    """The formula's results, for entries of one dtype. `Elementwise` describes the arguments."""
    call, like = _Call(formula, constants, choices, picks, packed), entries[0]
    if not is_traced(like) and (steps := _record(call, like.dtype, len(entries))):
        return steps.run(entries)
    return call.results(in_torch, entries)


class _Call(NamedTuple):
    formula: Callable[..., Any]
    constants: tuple[Any, ...]
    choices: Choices
    picks: tuple[int, ...] | None
    packed: bool

    def results(self, bind: Callable[..., Any], entries: Sequence[Any]) -> Sequence[Any]:
        arguments = [entries] if self.packed else entries
        values = bind(self.formula, self.choices)(*arguments, *self.constants)
        return values if self.picks is None else [values[pick] for pick in self.picks]


@functools.lru_cache(maxsize=4096)
def _record(call: _Call, dtype: torch.dtype, count: int) -> "_Steps | None":
    def trace() -> _Steps:
        steps: dict[Any, _Symbol] = {}
        inputs = [_Symbol(steps, _Step(None, ()), torch.ones(1, dtype=dtype)) for _ in range(count)]
        results = call.results(_on_symbols, inputs)
        return _Steps(inputs, _simplified([*steps.values()], results), results, dtype)

    try:
        return in_own_thread(trace)
    except _ReadsValues:
        return None


class _ReadsValues(Exception):
    """A formula that stops early has no fixed steps."""


class _Step(NamedTuple):
    function: Any
    args: tuple[Any, ...]


class _Symbol:
    """The result of a step, with a sample that has its dtype and its axis of nodes."""

    def __init__(self, steps: dict[Any, "_Symbol"], step: _Step, sample: Any) -> None:
        self.steps, self.sample, self.function, self.args = steps, sample, *step

    def __neg__(self) -> Any:
        return self * -1

    def __mul__(self, other: Any) -> Any:
        scale, rest = (1, self) if isinstance(other, _Symbol) else _scaled(self)
        return _call(operator.mul, rest, other if scale == 1 else scale * other)

    __rmul__ = __mul__

    def __invert__(self) -> Any:
        return _call(operator.invert, self)

    def __bool__(self) -> bool:
        raise _ReadsValues

    __hash__ = object.__hash__


_ON_NUMBERS = operator.add, operator.sub, operator.mul, operator.truediv


def _call(function: Any, *args: Any) -> Any:
    """Record `function(*args)`, unless it is known already."""
    symbols = [arg for arg in args if isinstance(arg, _Symbol)]
    if not symbols:
        return function(*args)
    if function in _ON_NUMBERS:  # Torch's fused ops would take a bool for a mask.
        args = tuple(int(arg) if isinstance(arg, bool) else arg for arg in args)
    key = function, *(id(arg) if isinstance(arg, _Symbol | Table) else repr(arg) for arg in args)
    steps = symbols[0].steps
    if key not in steps:
        sample = function(*(arg.sample if isinstance(arg, _Symbol) else arg for arg in args))
        if function is primitives.any_true:
            raise _ReadsValues
        if not isinstance(sample, Tensor | tuple):
            return sample
        for symbol in symbols:
            if sample is symbol.sample:
                return symbol
        steps[key] = _Symbol(steps, _Step(function, args), sample)
    result = steps[key]
    if isinstance(result.sample, Tensor):
        return result
    parts = [_call(operator.getitem, result, place) for place in range(len(result.sample))]
    return getattr(result.sample, "_make", tuple)(parts)


def _define_operators() -> None:
    for name in "add sub truediv pow and or xor lt le gt ge eq ne".split():
        function = getattr(operator, f"__{name}__")
        setattr(_Symbol, f"__{name}__", lambda x, y, f=function: _call(f, x, y))
        setattr(_Symbol, f"__r{name}__", lambda x, y, f=function: _call(f, y, x))


_define_operators()


class _Lookup(NamedTuple):
    """A `tabulated` formula. It is fitted once it is known which of its results are wanted."""

    formula: Callable[..., Any]
    choices: Choices

    def __call__(self, x: Tensor, table: Table) -> Any:
        return in_torch(self.formula, self.choices)(x, table)

    def step(self, x: _Symbol, table: Table, picks: set[int]) -> _Step:
        pieces = table.in_float64 and fit(*self, table.in_float64(), tuple(sorted(picks)))
        return _Step(pieces, (x,)) if pieces else _Step(self, (x, table))


class _SymbolBinder(Binder):
    def bind(self, value: Any, choices: Choices = ()) -> Any:
        bound = super().bind(value, choices)
        if not any(value is formula for formula in TABULATED):
            return bound
        lookup = functools.partial(_call, _Lookup(value, choices))
        return lambda x, table: (lookup if table.in_float64 else bound)(x, table)


def _recorded(value: Any) -> Any:
    return functools.partial(_call, value) if callable(value) else value


_versions = ModuleType("recorded_primitives")
vars(_versions).update({name: _recorded(value) for name, value in vars(primitives).items()})
vars(_versions)["divide"] = operator.truediv
_on_symbols = _SymbolBinder(_versions, lambda function: function, _recorded).bind


def _simplified(symbols: list[_Symbol], results: Sequence[Any]) -> dict[_Symbol, _Step]:
    """The steps that the results need, last first."""
    uses: Counter[_Symbol] = Counter(_symbols(results))
    for symbol in reversed(symbols):
        uses.update(_symbols(symbol.args) if uses[symbol] else ())
    steps, needed, picks = {}, set(_symbols(results)), defaultdict(set)
    for symbol in reversed(symbols):
        if symbol in needed:
            step = _Step(symbol.function, symbol.args)
            if step.function is operator.getitem:
                picks[step.args[0]].add(step.args[1])
            elif isinstance(step.function, _Lookup):
                step = step.function.step(step.args[0], step.args[1], picks[symbol])
            elif _is_arithmetic(symbol, *_ON_NUMBERS):
                step = _fused(symbol, uses) or step
            steps[symbol] = step
            needed.update(_symbols(step.args))
    return steps


def _symbols(values: Sequence[Any]) -> list[_Symbol]:
    return [value for value in values if isinstance(value, _Symbol)]


def _is_arithmetic(value: Any, *functions: Any) -> bool:
    return (
        isinstance(value, _Symbol)
        and value.function in functions
        and all(symbol.sample.is_floating_point() for symbol in _symbols(value.args))
    )


def _scaled(value: Any, least: float = 0) -> tuple[float, Any]:
    """c and x, if `value` is c x for a number of at least this size. Otherwise 1 and `value`."""
    if _is_arithmetic(value, operator.mul):
        rest, scale = value.args
        # With a factor of zero, some devices would skip the term, and lose its NaN.
        if not isinstance(scale, _Symbol) and scale and abs(scale) >= least:
            return scale, rest
    return 1, value


def _fused(symbol: _Symbol, uses: Counter[_Symbol]) -> _Step | None:
    """One op of the form a + c x, a + c x y or a + c x / y, if it does the work of several."""
    if symbol.function in (operator.mul, operator.truediv):
        count, step = _sum_with(-0.0, 1, symbol, uses, is_alone=True)
        return step if count > 1 else None
    first, second = symbol.args
    options = [_sum_with(first, 1 if symbol.function is operator.add else -1, second, uses)]
    if symbol.function is operator.add:
        options.append(_sum_with(second, 1, first, uses))
    elif not isinstance(second, _Symbol):
        options.append(_sum_with(-second, 1, first, uses))
    count, step = max(options, key=lambda option: option[0])
    return step if count else None


def _sum_with(
    base: Any, sign: int, term: Any, uses: Counter[_Symbol], is_alone: bool = False
) -> tuple[int, _Step]:
    """`base + sign * term`, and how many of the term's steps it takes in.

    A product that has other uses is left, so that all of them see it rounded alike. Devices differ
    in the order of c x y, so it takes in only a small c from outside, or a large c from inside.
    """
    scale, product = _scaled(term)
    count = int(product is not term)
    is_private = (is_alone or uses[term] == 1) and (not count or uses[product] == 1)
    if not is_private and abs(math.frexp(scale)[0]) != 0.5:  # A power of two rounds nothing.
        scale, product, count = 1, term, 0
    if is_private and abs(scale) <= 1 and _is_arithmetic(product, operator.mul, operator.truediv):
        x, y = product.args
        if product.function is operator.mul and _scaled(y, 0.5)[0] != 1:
            x, y = y, x
        inner, rest = _scaled(x, 0.5) if abs(scale) == 1 else (1, x)
        function = torch.addcmul if product.function is operator.mul else torch.addcdiv
        step = _Step(functools.partial(function, value=sign * scale * inner), (base, rest, y))
        return count + 1 + (rest is not x), step
    return count, _Step(functools.partial(torch.add, alpha=sign * scale), (base, product))


# These would make a tensor of a number in each call.
_TAKE_TENSORS = {torch.add, torch.addcmul, torch.addcdiv, primitives.where, primitives.hypot} | {
    getattr(operator, name) for name in "add sub mul truediv lt le gt ge eq ne".split()
}


class _Steps:
    """Steps that read and write places in one list, which starts with the inputs."""

    def __init__(
        self,
        inputs: list[_Symbol],
        steps: dict[_Symbol, _Step],
        results: Sequence[Any],
        dtype: torch.dtype,
    ) -> None:
        self.dtype, self.values = dtype, [None] * len(inputs)
        self.numbers: list[int] = []  # the places of those that become tensors
        self.on_device: dict[torch.device, list[Any]] = {}
        places = {symbol: place for place, symbol in enumerate(inputs)}

        def place_of(value: Any, as_tensor: bool = False) -> int:
            if isinstance(value, _Symbol):
                if (place := places.setdefault(value, len(self.values))) == len(self.values):
                    self.values.append(None)
                return place
            if as_tensor and not isinstance(value, bool):
                self.numbers.append(len(self.values))
            self.values.append(value)
            return len(self.values) - 1

        self.results, self.steps = [place_of(result) for result in results], []
        for symbol, (function, args) in steps.items():
            last_uses = [value for value in _symbols(args) if value not in places]
            as_tensor = getattr(function, "func", function) in _TAKE_TENSORS
            given = [place_of(value, as_tensor) for value in args]
            self.steps.append((function, given, places[symbol], [places[x] for x in last_uses]))
        self.steps.reverse()

    def run(self, tensors: Sequence[Tensor]) -> list[Any]:
        values = [*(self.on_device.get(tensors[0].device) or self._load(tensors[0].device))]
        values[: len(tensors)] = tensors
        for function, given, result, last_uses in self.steps:
            values[result] = function(*[values[place] for place in given])
            for place in last_uses:
                values[place] = None
        return [values[place] for place in self.results]

    def _load(self, device: torch.device) -> list[Any]:
        values: list[Any] = [*self.values]
        numbers = stored_constant(tuple(values[n] for n in self.numbers), self.dtype, device)
        for place, number in zip(self.numbers, in_own_thread(numbers.unbind), strict=True):
            values[place] = number
        return self.on_device.setdefault(device, values)
