"""Routines on small matrices, which have a Numba kernel and otherwise run in plain torch."""

import importlib
from typing import Any

from torch import Tensor

from ..._runtime.backends import backend_for, dispatch

MOST_SIZE = 16  # Beyond this, torch's matrix products and LAPACK are as fast.


def dispatch_small(
    package: str, function: str, rows: Tensor, *args: Any, most: int = MOST_SIZE
) -> Any:
    """Call a package's function on a tensor whose last axis has the matrices' size."""
    if rows.shape[-1] <= most and rows.is_cpu and backend_for(rows) == "numba":
        return dispatch(package, function, rows, rows, *args)
    return getattr(importlib.import_module(f"{package}.portable"), function)(rows, *args)
