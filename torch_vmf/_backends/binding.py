"""Binding a formula to a back end: a copy of it, whose global names mean that back end's versions.

Binding follows calls, so a kernel that is bound gets bound copies of all the formulas that it
uses. It can also replace a name outright. That is how kernels specialise on a `family` of angles,
or on whether `narrow` rounds to float32.
"""

import dis
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from . import elementary, primitives
from .tables import Series

_PRIMITIVES = {
    name
    for name, value in vars(primitives).items()
    if isinstance(value, BuiltinFunctionType)
    or getattr(value, "__module__", "") == primitives.__name__
}

Choices = tuple[tuple[str, Any], ...]


class Binder:
    """The bound copies for one back end.

    Args:
        versions: the back end's versions of the primitives.
        compile: turns a copy into what the back end's code can call.
        adapt: does the same for a `Series` or a number.
    """

    def __init__(
        self, versions: ModuleType, compile: Callable[[Any], Any], adapt: Callable[[Any], Any]
    ) -> None:
        self._versions, self._compile, self._adapt = versions, compile, adapt
        self._bound: dict[tuple[Any, Choices], Any] = {}

    def bind(self, value: Any, choices: Choices = ()) -> Any:
        """A function, or a module of them, as the back end runs it."""
        if isinstance(value, Series | int | float):
            return self._remember(value, (), self._adapt) if callable(value) else self._adapt(value)
        if isinstance(value, ModuleType) and value.__name__.startswith("torch_vmf."):
            return self._remember(value, choices, lambda module: self._module(module, choices))
        if not isinstance(value, FunctionType) or not value.__module__.startswith("torch_vmf."):
            return value
        if value.__module__ in (primitives.__name__, elementary.__name__):
            if hasattr(self._versions, value.__name__):
                return self.primitive(value.__name__)
            choices = ()  # One copy serves every kernel.
        return self._remember(value, choices, lambda f: self._compile(self.copy(f, choices)))

    def copy(self, function: Any, choices: Choices) -> Any:
        """A plain function with bound globals. Its name tells it from the other copies."""
        names = dict(function.__globals__)
        for instruction in dis.get_instructions(function):
            name = instruction.argval
            if instruction.opname == "LOAD_GLOBAL" and name in function.__globals__:
                names[name] = self._resolve(name, function.__globals__[name], choices)
        copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__)
        copy.__qualname__ = "_".join([function.__name__, *(label(v) for _, v in choices)])
        copy.__annotations__ = function.__annotations__
        return copy

    def _resolve(self, name: str, value: Any, choices: Choices) -> Any:
        if name in dict(choices):
            return self.bind(dict(choices)[name], choices)
        if name in _PRIMITIVES and value is getattr(primitives, name):
            return self.primitive(name)
        return self.bind(value, choices)

    def primitive(self, name: str) -> Any:
        """The back end's own version, or else the one in `elementary`."""
        if self._versions is primitives:
            return getattr(primitives, name)
        return self.bind(
            getattr(self._versions if hasattr(self._versions, name) else elementary, name)
        )

    def _module(self, module: ModuleType, choices: Choices) -> ModuleType:
        """Its members are bound when first read, since they may refer back to the module."""
        bound = ModuleType("_".join([module.__name__, *(label(v) for _, v in choices)]))
        bound.__getattr__ = lambda name: self.bind(getattr(module, name), choices)  # type: ignore[method-assign]
        return bound

    def _remember(self, value: Any, choices: Choices, make: Callable[[Any], Any]) -> Any:
        if (value, choices) not in self._bound:
            self._bound[value, choices] = make(value)
        return self._bound[value, choices]


def label(value: Any) -> str:
    """A choice as part of a name."""
    name = f"{value.__module__}.{value.__name__}" if callable(value) else None
    name = name or getattr(value, "__name__", str(value))
    return "_".join(name.replace("torch_vmf.", "").split("."))


in_torch = Binder(primitives, lambda function: function, lambda value: value).bind
