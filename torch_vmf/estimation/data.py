"""Users' data as checked tensors, and the size of the chunks that they are read in."""

import math
import warnings
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from .. import _validation
from .._precision import precise_dtype

ArrayLike: TypeAlias = Tensor | npt.ArrayLike

NO_SCATTER = (
    "x has only one point, or identical points, among its rows with weight, so there is no finite "
    "estimate of the concentration"
)


def as_tensor(name: str, data: ArrayLike) -> Tensor:
    """Real numbers as a floating tensor, which shares their memory where torch can."""
    if isinstance(data, Tensor):
        return _validation.as_scalars(name, data, torch.get_default_dtype(), None)
    if np.ma.is_masked(data):
        raise ValueError(f"{name} has masked entries. Drop their rows first.")
    array = np.asarray(data)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be an array of real numbers, not of {array.dtype}")
    size = min(array.itemsize, 8) if array.dtype.kind == "f" else 8
    array = array.astype(f"=f{size}", copy=False)
    if any(stride < 0 or stride % size for stride in array.strides):
        array = array.copy()
    # Torch warns of read-only arrays, such as memory maps, but nothing here writes to them.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.from_numpy(array)


def as_points(data: ArrayLike) -> Tensor:
    """Unit vectors of shape (n, ..., d), with n >= 1."""
    x = as_tensor("x", data)
    if x.shape[:1] == (0,):
        raise ValueError("x has no rows")
    if x.dim() < 2:
        raise ValueError(
            f"x must have shape (n, ..., d), with one point a row, but has shape {tuple(x.shape)}"
        )
    _validation.check_vectors("x", x)
    if not x.detach().sum(-1).isfinite().all():  # The full check takes memory like the data's.
        _check_finite("x", x)
    _validation.check_directions("x", x)
    return x


def as_weights(data: ArrayLike | None, x: Tensor) -> Tensor:
    """Precise weights of shape (n, ...) on the points' device, scaled so that the largest is 1."""
    dtype = precise_dtype(x.device)
    if data is None:
        return x.new_ones((), dtype=dtype).expand(len(x))
    weights = as_tensor("weights", data).to(x.device, dtype)
    if weights.shape[:1] != x.shape[:1]:
        raise ValueError(
            f"weights must have a row for each of the {len(x)} rows of x, "
            f"but has shape {tuple(weights.shape)}"
        )
    _check_finite("weights", weights)
    if (weights < 0).any():
        raise ValueError(f"weights must not be negative, but one is {weights.min().item():.6g}")
    largest = weights.detach().amax(0)
    refuse(largest == 0, "weights are all zero")
    return weights / largest


def refuse(bad: Tensor, message: str) -> None:
    """Raise if any member of a batch is bad, and say which."""
    if bad.any():
        index = tuple(bad.nonzero()[0].tolist())
        raise ValueError(message + (f" (at batch index {index})" if index else ""))


def chunk_rows(device: torch.device, *row_shape: int) -> int:
    """How many rows stay in a CPU's cache, or are enough to keep an accelerator busy."""
    elements = 2**20 if device.type == "cpu" else 2**25
    return max(1, elements // (math.prod(row_shape) + 32))  # Each row has some scalars too.


def _check_finite(name: str, tensor: Tensor) -> None:
    if not (finite := tensor.isfinite()).all():
        row = int(finite.reshape(len(tensor), -1).all(-1).byte().argmin())
        raise ValueError(f"{name} must be finite, but row {row} holds NaN or infinity")
