"""Routines on small matrices, which have a Numba kernel and otherwise run in plain torch."""

from typing import Any

from torch import Tensor

MOST_SIZE = 16  # Beyond this, torch's matrix products and LAPACK are as fast.


def is_small(rows: Tensor, *_: Any) -> bool:
    """For a tensor whose last axis has the matrices' size."""
    return rows.shape[-1] <= MOST_SIZE
