"""Compiling kernels on first use, and launching them on their tensors' device and its stream."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import driver

from ..binding import Binder, Choices
from ..choice import KernelError, compiling, reporting
from ..replay import watching
from ..tables import Series
from . import primitives

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Tile(NamedTuple):
    """A program takes `rows` rows, and walks along them `columns` entries at a time."""

    rows: int
    columns: int
    warps: int


def _jit(function: Any, **options: Any) -> Any:
    """Triton looks up the names in annotations, and its interpreter wants `tl` among them."""
    function.__globals__.update(dict.fromkeys(("Real", "Reals", "Table", "Any"), tl.tensor), tl=tl)
    return triton.jit(function, **options)


def _helper(function: Any) -> Any:
    jitted = _jit(function)
    # At every call the interpreter would patch `tl` anew, which the kernel's launch has done.
    return (lambda *args: jitted.rewrite()(*args)) if INTERPRETED else jitted


def _adapt(value: Any) -> Any:
    if not isinstance(value, Series):
        return value if INTERPRETED else tl.constexpr(value)
    function = binder.copy(primitives.series, ())
    function.__qualname__ += f"_{abs(hash(value.coefficients))}"
    function.__globals__["COEFFICIENTS"] = _adapt(value.coefficients)
    function.__globals__["FLOAT32_TERMS"] = _adapt(value.float32_terms)
    return _helper(function)


binder = Binder(primitives, _helper, _adapt)


class Kernel:
    """A Triton kernel `(*tensors, total, *rest, ROWS, COLUMNS)` that handles `total` rows."""

    def __init__(self, function: Callable[..., None], takes_tuple: bool = False) -> None:
        """With `takes_tuple`, the kernel gets its tensors as one argument."""
        self._function, self._takes_tuple = function, takes_tuple
        self._variants: dict[Choices, Any] = {}

    def plan(self, tile: Tile, total: int, *rest: Any, choices: Choices = ()) -> "Launch":
        """A launch that lacks only its tensors, whose dtypes must be the same in every call."""
        with compiling, reporting("triton", "could not compile a kernel"):
            if choices not in self._variants:
                function = binder.copy(self._function, choices)
                function.__qualname__ = function.__name__  # Triton tells variants by their calls.
                self._variants[choices] = _jit(function, do_not_specialize=["total"])
        return Launch(self._variants[choices], self._takes_tuple, tile, total, rest)


class Launch:
    """Triton's own dispatch works out at every call which compiled code the arguments need.

    Here it does so once for each device and alignment of the tensors, since all else is fixed.
    """

    def __init__(self, jitted: Any, takes_tuple: bool, tile: Tile, total: int, rest: tuple) -> None:
        self._jitted, self._takes_tuple, self._warps = jitted, takes_tuple, tile.warps
        # The first axis of a grid holds 2^31 - 1 programs, whose tiles would fill any device.
        self._grid = -(-total // tile.rows), 1, 1
        self._rest = total, *rest, tile.rows, tile.columns
        self._launchers: dict[tuple[int, ...], Callable[..., None]] = {}

    def __call__(self, *tensors: Tensor) -> None:
        if not self._grid[0]:
            return
        if watcher := watching.get():
            return watcher.launch(self, tensors)
        args = ((tensors,) if self._takes_tuple else tensors) + self._rest
        if INTERPRETED.value:
            with np.errstate(all="ignore"):  # NumPy would warn of NaN in branches not taken.
                self._jitted[self._grid](*args)
            return
        device, active = tensors[0].get_device(), driver.active
        if device != active.get_current_device():
            with torch.cuda.device(device):
                return self(*tensors)

        key = device, *[tensor.data_ptr() % 16 for tensor in tensors]
        launcher = self._launchers.get(key) or self._launchers.setdefault(key, self._load(args))
        try:
            launcher(*args, stream=active.get_current_stream(device))
        except RuntimeError as error:
            raise KernelError(f"the triton back end could not launch a kernel ({error})") from error

    def _load(self, args: tuple) -> Callable[..., None]:
        with compiling, reporting("triton", "could not compile or load a kernel"):
            options = {"num_warps": self._warps, "enable_fp_fusion": True}
            compiled = self._jitted.run(*args, grid=self._grid, warmup=True, **options)
            # Inside Triton's `AsyncCompileMode` that is a future.
            return (compiled.result() if hasattr(compiled, "result") else compiled)[self._grid]
