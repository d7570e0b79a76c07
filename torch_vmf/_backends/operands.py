"""Where a kernel finds the rows of a tensor that is strided or broadcast, and that they exist."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._tensors.geometry import broadcast_shape


class Form:
    """All that a plan for a launch knows of a tensor. Plans are looked up by its identity."""

    __slots__ = "dtype", "extent", "shape", "strides"

    def __init__(self, shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> None:
        self.shape, self.strides, self.dtype = shape, strides, dtype
        last = sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        self.extent = last + 1 if shape.numel() else -math.inf  # in entries


_shared_form = functools.lru_cache(maxsize=4096)(Form)


def form(tensor: Tensor) -> Form:
    """Raises if the tensor's memory has been freed or cut, as FSDP does between uses."""
    dtype = tensor.dtype
    found = _shared_form(tensor.shape, tensor.stride(), dtype)
    if (
        tensor.untyped_storage().nbytes()
        < (found.extent + tensor.storage_offset()) * dtype.itemsize
    ):
        raise RuntimeError(
            f"a tensor of shape {tuple(tensor.shape)} has only {tensor.untyped_storage().nbytes()} "
            "bytes of storage: its memory was freed or resized after it was passed to torch_vmf"
        )
    return found


def dense(vectors: Tensor) -> Tensor:
    """The vectors, copied if their entries are not side by side."""
    return vectors if vectors.stride()[-1] == 1 else vectors.contiguous()


def batch_of(vectors: Form) -> Form:
    """The form of the rows' first entries."""
    return _shared_form(vectors.shape[:-1], vectors.strides[:-1], vectors.dtype)


def joint_batch(*forms: Form) -> torch.Size:
    return functools.reduce(broadcast_shape, [form.shape for form in forms])


def common_dim(*vectors: Form) -> int:
    """Checked here, since a parameter's `data` can be replaced after it was validated."""
    dims = {form.shape[-1] for form in vectors}
    if len(dims) > 1:
        raise ValueError(f"vectors have different dimensions, {sorted(dims)}")
    return dims.pop()


def axes_in(shape: Sequence[int], form: Form) -> list[int]:
    """A size and a stride for each axis of `shape`, innermost first, and merged where even."""
    axes: list[int] = []
    for axis in range(-1, -len(shape) - 1, -1):
        stride = form.strides[axis] if axis >= -len(form.shape) and form.shape[axis] != 1 else 0
        if axes and stride == axes[-2] * axes[-1]:
            axes[-2] *= shape[axis]
        elif shape[axis] != 1:
            axes += [shape[axis], stride]
    return axes or [1, 0]


# A small job takes less time than working out its arguments, so plans are remembered.
cached_plan = functools.lru_cache(maxsize=512)
