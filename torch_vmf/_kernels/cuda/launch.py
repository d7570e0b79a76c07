"""Compiling kernels on first use, and launching them on their tensors' device and its stream."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import driver

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

_MOST_REMEMBERED = 1024


class Tile(NamedTuple):
    """A program takes `rows` rows, and walks along them `columns` entries at a time."""

    rows: int
    columns: int
    warps: int


class Kernel:
    """A Triton kernel `(*tensors, total, *rest, ROWS, COLUMNS)` that handles `total` rows.

    Triton's own dispatch works out at every call which variant the arguments need. Here it does so
    once for each set of values, which covers whatever it may have specialised on.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = triton.jit(function, do_not_specialize=["total"])
        self._launchers: dict[tuple[Any, ...], Callable[..., None]] = {}

    def __call__(self, tile: Tile, tensors: tuple[Tensor, ...], total: int, *rest: Any) -> None:
        if not total:
            return
        # The first axis of a grid holds 2^31 - 1 programs, whose tiles would fill any device.
        grid, args = (-(-total // tile.rows), 1, 1), (*tensors, total, *rest, *tile[:2])
        if INTERPRETED:
            with np.errstate(all="ignore"):  # NumPy would warn of NaN in branches not taken.
                self._function[grid](*args)
            return
        device, active = tensors[0].get_device(), driver.active
        if device != active.get_current_device():
            with torch.cuda.device(device):
                return self(tile, tensors, total, *rest)

        key = (device, tile, total, rest, *[(t.dtype, t.data_ptr() % 16) for t in tensors])
        if launcher := self._launchers.get(key):
            launcher(*args, stream=active.get_current_stream(device))
            return
        compiled = self._function[grid](*args, num_warps=tile.warps, enable_fp_fusion=True)
        if len(self._launchers) >= _MOST_REMEMBERED:
            self._launchers.clear()
        self._launchers[key] = compiled[grid]


def jit_formula(formula: Any) -> Any:
    """One of `formulas` for use in kernels. Triton wants its own names among the globals."""
    names = {"__name__": formula.__module__, "tl": tl, "Real": tl.tensor}
    return triton.jit(FunctionType(formula.__code__, names))
