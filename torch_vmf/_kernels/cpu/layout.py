"""Where a kernel finds the rows of a tensor that is strided or broadcast."""

import ctypes
import mmap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .launch import constant, loop
from .memory import Pointer, block_of, load

HUGE_BYTES = 2**22


class Form(NamedTuple):
    """All that a plan knows of a tensor."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


def form(tensor: Tensor) -> Form:
    return tuple.__new__(Form, (tensor.shape, tensor.stride(), tensor.dtype))  # `Form(...)` is slow


def dense(vectors: Tensor) -> Tensor:
    """The vectors, copied if their entries are not side by side."""
    return vectors if vectors.stride()[-1] == 1 else vectors.contiguous()


def scalars(form: Form) -> Tensor:
    """The layout from which `find_rows` locates a tensor's entries."""
    return _layout(form.shape, form.shape, form.strides)


def rows(form: Form, shape: torch.Size) -> Tensor:
    """The layout of dense vectors, when their rows are broadcast to `shape`."""
    return _layout(shape, form.shape[:-1], form.strides[:-1])


def ask_for_huge_pages(tensor: Tensor) -> None:
    """As NumPy does for its arrays. Faulting in small pages takes longer than a draw into them."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
        size = ctypes.c_size_t(tensor.nbytes - mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, mmap.MADV_HUGEPAGE)


def _layout(shape: Sequence[int], sizes: Sequence[int], strides: Sequence[int]) -> Tensor:
    """The number of axes, then each one's size and stride, innermost first and merged if even."""
    axes: list[int] = []
    for axis in range(-1, -len(shape) - 1, -1):
        stride = strides[axis] if axis >= -len(sizes) and sizes[axis] != 1 else 0
        if axes and stride == axes[-2] * axes[-1]:
            axes[-2] *= shape[axis]
        elif shape[axis] != 1:
            axes += [shape[axis], stride]
    axes = axes or [1, 0]
    return constant([len(axes) // 2, *axes], np.int64)


@loop
def find_rows(offsets: Pointer, layout: Pointer, first: int, count: int) -> None:
    """Write the offsets, in elements, of `count` rows from row `first` on."""
    size, stride = layout[1], layout[2]
    outer, inner = first // size, first % size
    done = 0
    while done < count:
        base, rest = inner * stride, outer
        for axis in range(1, layout[0]):
            base += rest % layout[2 * axis + 1] * layout[2 * axis + 2]
            rest //= layout[2 * axis + 1]
        run = min(size - inner, count - done)
        for i in range(run):
            offsets[done + i] = base + i * stride
        done, outer, inner = done + run, outer + 1, 0


@loop
def read_parameters(k: Pointer, source: Pointer, layout: Pointer, first: int, count: int) -> None:
    """Copy a block of parameters to `k`, with NaN for those outside [0, inf)."""
    if layout[0] == 1 and layout[2] == 1:
        for i in range(count):
            k[i] = load(source, first + i)
    else:
        offsets = block_of(np.int64)
        find_rows(offsets, layout, first, count)
        for i in range(count):
            k[i] = load(source, offsets[i])
    for i in range(count):
        k[i] = k[i] if 0 <= k[i] < np.inf else np.nan
