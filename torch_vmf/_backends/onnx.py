"""Running torch code so that the ONNX exporter records it, and keeps its digits."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_exporting
from torch.overrides import TorchFunctionMode

from .._tensors import precision
from . import elementary
from .choice import use_backend

_Function = TypeVar("_Function", bound=Callable[..., Any])


def trace(forward: Callable[..., Any], *args: Any) -> Any:
    """An op's portable code. ONNX has no gradients, so the arguments are detached."""
    if torch.jit.is_tracing():  # That exporter drops writes to views, and would give zeros.
        raise ValueError(
            "torch_vmf does not support the deprecated TorchScript exporter: "
            "call torch.onnx.export with dynamo=True, which is the default"
        )
    with use_backend("portable"), _KeepDigits():
        return forward(*(arg.detach() if isinstance(arg, Tensor) else arg for arg in args))


def keeps_digits(function: _Function) -> _Function:
    """Decorates a function that has formulas of its own, outside any op."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_exporting() and torch.onnx.is_in_onnx_export():
            with _KeepDigits():
                return function(*args, **kwargs)
        return function(*args, **kwargs)

    return cast(_Function, wrapper)


def _log1p(x: Tensor) -> Tensor:
    """The exporter's log(1 + x) loses small x. This adds back what the sum rounded away."""
    rounded = 1 + x
    return torch.where(x.abs() < 0.5, rounded.log() + (x - (rounded - 1)) / rounded, rounded.log())


def _expm1(x: Tensor) -> Tensor:
    """Likewise for exp(x) - 1."""
    rounded = x.exp()
    return torch.where(x.abs() < 0.5, (rounded - 1) + rounded * (x - rounded.log()), rounded - 1)


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """The optimiser makes an invalid graph of two clamps of one tensor between constant tensors."""
    x = x if min is None else torch.where(x < min, min, x)
    return x if max is None else torch.where(x > max, max, x)


# By name, what the exporter or onnxruntime lacks or rounds.
_SUBSTITUTES: dict[str, Callable[..., Tensor]] = {
    "log1p": _log1p,
    "expm1": _expm1,
    "clamp": _clamp,
    "clamp_": lambda x, *args, **kwargs: x.copy_(_clamp(x, *args, **kwargs)),
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "log_sigmoid": lambda x: x.clamp(max=0) - (-x.abs()).exp().log1p(),
    "hypot": elementary.hypot,
    "tan": lambda x: x.sin() / x.cos(),
    "atan": elementary.atan,
    "atanh": lambda x: (x.log1p() - (-x).log1p()) / 2,
    "uniform_": lambda x, generator: x.copy_(torch.rand_like(x)),
    "normal_": lambda x, generator: x.copy_(torch.randn_like(x)),
    "argmin": lambda x, *args, **kwargs: (-x.double()).argmax(*args, **kwargs),
}
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "rdiv"}
_SELECTIONS = {"lt", "le", "gt", "ge", "eq", "ne", "where", "masked_fill"}
_FILLS = {"full", "new_full", "full_like"}


class _KeepDigits(TorchFunctionMode):
    """The exporter rounds Python's floats to float32, so they become tensors here.

    Its optimiser also takes a constant of rank 0 for 0 within 1e-8, and for 1 within 1e-5, and
    drops the sum or product. So those get a rank of 1.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name in _SUBSTITUTES:
            with self:
                return _SUBSTITUTES[name](*args, **kwargs)
        name, operands = name.strip("_"), [*args, *kwargs.values()]
        if name in _FILLS and _is_rounded(args[-1]):
            zeros = function(*args[:-1], 0.0, **kwargs)
            return torch.tensor(args[-1], dtype=zeros.dtype).to(zeros.device).expand_as(zeros)
        reals = [x for x in operands if isinstance(x, Tensor) and x.is_floating_point()]
        if reals and name in _ARITHMETIC | _SELECTIONS and any(map(_is_rounded, operands)):
            like: Any = {"dtype": reals[0].dtype, "device": reals[0].device}
            exact = lambda x: torch.tensor(x, **like) if type(x) in (int, float) else x
            args, kwargs = [*map(exact, args)], {key: exact(x) for key, x in kwargs.items()}
        if reals and name in _ARITHMETIC:
            return _with_rank(function, *args, **kwargs)
        return function(*args, **kwargs)


def _is_rounded(x: Any) -> bool:
    """Short floats, such as 0.5, are safe. Leaving them alone keeps the graph small."""
    return type(x) is float and math.isfinite(x) and not (abs(x) < 2**14 and x % 2**-10 == 0)


def _with_rank(function: Callable[..., Tensor], first: Any, second: Any, **kwargs: Any) -> Tensor:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return function(first, second, **kwargs)
    if not first.dim() and not second.dim():
        return function(first[None], second[None], **kwargs)[0]
    return function(_ranked(first, second), _ranked(second, first), **kwargs)


def _ranked(x: Tensor, other: Tensor) -> Tensor:
    """With a rank, it would have a say in the result's dtype."""
    if x.dim():
        return x
    return (precision.cast(x, other.dtype) if other.is_floating_point() else x)[None]
