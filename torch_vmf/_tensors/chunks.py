"""Cutting work in plain torch into chunks, so that its scratch memory stays bounded."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .geometry import broadcast_shape
from .torch_internals import is_traced

# Scratch that fits a CPU's cache would leave other devices waiting for their next launch.
_CPU_SCRATCH_BYTES, _DEVICE_SCRATCH_BYTES = 2**22, 2**27
# Each chunk repeats every launch, so on those devices this many rows stay whole, within a limit.
_WHOLE_ROWS, _MOST_WHOLE_BYTES = 2**16, 2**30


def rows_per_chunk(bytes_each: float, device: torch.device, spare_bytes: int = 0) -> int:
    """How many rows to take at once, if each needs this much scratch."""
    least = _CPU_SCRATCH_BYTES if device.type == "cpu" else _DEVICE_SCRATCH_BYTES
    return max(1, int(max(least, spare_bytes) / bytes_each))


def _chunk_size(
    shape: torch.Size, bytes_each: float, like: Tensor, spare_bytes: int = 0
) -> int | None:
    """None if the array stays whole."""
    if is_traced(like):
        return None
    if not like.is_cpu:
        spare_bytes = max(spare_bytes, min(math.ceil(_WHOLE_ROWS * bytes_each), _MOST_WHOLE_BYTES))
    size = rows_per_chunk(bytes_each, like.device, spare_bytes)
    return size if shape.numel() > size else None


def chunks(
    shape: torch.Size, bytes_each: float, like: Tensor, spare_bytes: int = 0
) -> Iterator[tuple[int | slice, ...]]:
    """Indices that cut an array into contiguous pieces. A traced call is left whole."""
    if (size := _chunk_size(shape, bytes_each, like, spare_bytes)) is None:
        yield from [()] if is_traced(like) or shape.numel() else []
        return
    axis = next(axis for axis in range(len(shape)) if shape[axis + 1 :].numel() <= size)
    step = size // shape[axis + 1 :].numel()
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            yield (*outer, slice(start, start + step))


def in_chunks(function: Callable[..., Any], bytes_each: int, rank: int, *tensors: Tensor) -> Any:
    """`function(*tensors)`, a few rows at a time. The axes before the last `rank` broadcast."""
    batch = functools.reduce(broadcast_shape, [tensor.shape[:-rank] for tensor in tensors])
    if _chunk_size(batch, bytes_each, tensors[0]) is None:
        return function(*tensors)
    outputs: list[Tensor] = []
    for chunk in chunks(batch, bytes_each, tensors[0]):
        parts = function(*(t.expand(batch + t.shape[-rank:])[chunk] for t in tensors))
        listed, axes = [parts] if isinstance(parts, Tensor) else parts, len(batch) + 1 - len(chunk)
        outputs = outputs or [part.new_empty(batch + part.shape[axes:]) for part in listed]
        for output, part in zip(outputs, listed, strict=True):
            output[chunk] = part
    return outputs[0] if isinstance(parts, Tensor) else tuple(outputs)


def distinct(tensor: Tensor, event_rank: int = 0) -> Tensor:
    """Undo `expand` of the batch axes, leaving axes of size 1."""
    strides = tensor.stride()[: tensor.dim() - event_rank]
    return tensor[tuple(slice(None) if stride else slice(1) for stride in strides)]
