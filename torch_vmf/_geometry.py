"""Shapes, lengths and areas, in plain differentiable torch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ._precision import precise, precise_dtype


def log_area(dim: int) -> float:
    """Log of the surface area of the unit sphere in `dim` dimensions."""
    half = dim / 2
    if dim < 300:  # The logs below cancel near dim = 19, where the area is 1.
        return math.log(2 * math.pi**half / math.gamma(half))
    return math.log(2) + half * math.log(math.pi) - math.lgamma(half)


def broadcast_shape(first: Sequence[int], second: Sequence[int]) -> torch.Size:
    """`torch.broadcast_shapes`, which costs as much as a small draw, raising ValueError."""
    longer, shorter = (first, second) if len(first) >= len(second) else (second, first)
    shape = list(longer)
    for axis in range(-len(shorter), 0):
        if shape[axis] == 1:
            shape[axis] = shorter[axis]
        elif shorter[axis] != 1 and shorter[axis] != shape[axis]:
            raise ValueError(f"batch shapes {tuple(first)} and {tuple(second)} do not broadcast")
    return torch.Size(shape)


def expanded(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """`tensor.expand(shape)`, without a node in the graph where there is nothing to do."""
    return tensor if tensor.shape == shape else tensor.expand(shape)


def first_axis(dim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return (torch.arange(dim, device=device) == 0).to(dtype)


def row_dot(first: Tensor, second: Tensor) -> Tensor:
    """Dot products of paired rows, as a column."""
    return (first * second).sum(-1, keepdim=True)


def length(vector: Tensor) -> Tensor:
    """Lengths as a column, in the precise dtype. `vector_norm` sums long rows less accurately."""
    vector = precise(vector)
    return row_dot(vector, vector).sqrt()


def unit(vector: Tensor) -> Tensor:
    """The vectors' directions, in the precise dtype."""
    vector = precise(vector)
    return vector / length(vector)


def across(vector: Tensor, direction: Tensor) -> Tensor:
    """The part of `vector` that is orthogonal to a unit vector."""
    return vector - row_dot(vector, direction) * direction


def contract(first: Tensor, second: Tensor, shape: Sequence[int]) -> Tensor:
    """`(first * second).sum_to_size(shape)`, as a matrix product: the product is never stored."""
    rank = max(first.dim(), second.dim())
    padded = [1] * (rank - len(shape)) + list(shape)
    kept = [axis for axis in range(rank) if padded[axis] != 1]
    first_axes, second_axes = (list(range(rank - t.dim(), rank)) for t in (first, second))
    if precise_dtype(first.device) == torch.float64:  # which autocast leaves alone
        return torch.einsum(first, first_axes, second, second_axes, kept).reshape(shape)
    with torch.autocast(first.device.type, enabled=False):
        return torch.einsum(first, first_axes, second, second_axes, kept).reshape(shape)


def dot(first: Tensor, second: Tensor) -> Tensor:
    """Dot products of broadcast rows. N rows against K take memory of order N K, not N K d."""
    shape = broadcast_shape(first.shape[:-1], second.shape[:-1])
    return contract(first, second, (*shape, 1)).squeeze(-1)


def is_pairwise(first: Tensor, second: Tensor) -> bool:
    """Whether broadcasting these rows against each other repeats the rows of both."""
    pairs = broadcast_shape(first.shape[:-1], second.shape[:-1]).numel()
    return pairs * first.shape[-1] > max(first.numel(), second.numel())


def polar(vector: Tensor, shortest: float = 0.0) -> tuple[Tensor, Tensor]:
    """The vector and its precise length; the first axis and 0 where it is too short.

    That is below `shortest`, or where its squares underflow. Such rows get no gradient.
    """
    squared = precise(vector).square().sum(-1)
    limits = torch.finfo(squared.dtype)
    short = squared < max(shortest**2, limits.tiny / limits.eps)
    axis = first_axis(vector.shape[-1], vector.dtype, vector.device)
    lengths = squared.masked_fill(short, 1).sqrt().masked_fill(short, 0)
    return torch.where(short.unsqueeze(-1), axis, vector), lengths
