"""Shapes, lengths and areas, in plain differentiable torch."""

import math
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .precision import least_square, to_widest, widest_dtype
from .stop_gradient import stop_gradient


def log_area(dim: float) -> float:
    """Log of the surface area of the unit sphere in `dim` dimensions."""
    half = dim / 2
    if dim < 300:  # The logs below cancel near dim = 19, where the area is 1.
        return math.log(2 * math.pi**half / math.gamma(half))
    return math.log(2) + half * math.log(math.pi) - math.lgamma(half)


def broadcast_shape(first: Sequence[int], second: Sequence[int]) -> torch.Size:
    """`torch.broadcast_shapes`, which costs as much as a small draw, raising ValueError."""
    if torch.jit.is_tracing():  # A trace would freeze the choices below, and with them the sizes.
        point = torch.zeros(())
        try:
            return torch.broadcast_tensors(point.expand(first), point.expand(second))[0].shape
        except RuntimeError:
            first, second = ([operator.index(size) for size in s] for s in (first, second))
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
    return tensor.expand(shape) if torch.jit.is_tracing() or tensor.shape != shape else tensor


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    """New axes after the first, so that it stays in front when the others broadcast."""
    return tensor[(slice(None), *[None] * (rank - tensor.dim()))]


def first_axis(dim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return (torch.arange(dim, device=device) == 0).to(dtype)


def row_dot(first: Tensor, second: Tensor) -> Tensor:
    """Dot products of paired rows, as a column."""
    return (first * second).sum(-1, keepdim=True)


def largest_entries(vector: Tensor) -> Tensor:
    """A column by which to divide vectors so that their squares neither overflow nor underflow."""
    largest = stop_gradient(vector).abs().amax(-1, keepdim=True)
    return largest.where(largest > 0, 1)


def _rescaled(vector: Tensor) -> tuple[Tensor, Tensor | None]:
    wide = to_widest(vector)
    if wide.dtype == torch.float64 != vector.dtype:
        return wide, None
    largest = stop_gradient(wide).abs().amax(-1, keepdim=True)
    largest = largest.clamp(min=torch.finfo(wide.dtype).tiny)
    return wide / largest, largest


def length(vector: Tensor) -> Tensor:
    """Lengths as a column, in the widest dtype. `vector_norm` sums long rows less accurately."""
    vector, scale = _rescaled(vector)
    lengths = row_dot(vector, vector).sqrt()
    return lengths if scale is None else lengths * scale


def unit(vector: Tensor) -> Tensor:
    """The vectors' directions, in the widest dtype."""
    vector = _rescaled(vector)[0]
    return vector / row_dot(vector, vector).sqrt()


def unit_and_length(vector: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`direction_or_zero` where no derivative is wanted, and which rows have no direction."""
    vector, scale = _rescaled(vector)
    norm = row_dot(vector, vector).sqrt()
    is_bad, lengths = (norm / norm).isnan(), norm if scale is None else norm * scale
    return (vector / norm).masked_fill(is_bad, 0), lengths.masked_fill(is_bad, 1), is_bad


def direction_or_zero(vector: Tensor) -> tuple[Tensor, Tensor]:
    """`unit` and `length`. A row with no direction gets zeros, a length of 1 and no gradient."""
    is_bad = unit_and_length(vector.detach())[2]
    vector = vector.masked_fill(is_bad, 1)
    return unit(vector).masked_fill(is_bad, 0), length(vector).masked_fill(is_bad, 1)


def signed(axis: Tensor) -> Tensor:
    """The end of an axis whose largest coordinate is positive."""
    return axis * axis.gather(-1, axis.abs().argmax(-1, keepdim=True)).sign()


def across(vector: Tensor, direction: Tensor) -> Tensor:
    """The part of `vector` that is orthogonal to a unit vector."""
    return vector.addcmul(row_dot(vector, direction), direction, value=-1)


def as_matrices(
    first: Tensor, second: Tensor, shape: Sequence[int]
) -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
    """Batches of matrices A and B, and a function that turns A B' into `contract`'s result."""
    rank = max(first.dim(), second.dim())
    one, two, target = ([1] * (rank - len(s)) + list(s) for s in (first.shape, second.shape, shape))
    summed = [axis for axis in range(rank) if target[axis] == 1]
    left = [axis for axis in range(rank) if target[axis] != 1 and two[axis] == 1]
    right = [axis for axis in range(rank) if target[axis] != 1 and one[axis] == 1]
    shared = [axis for axis in range(rank) if axis not in summed + left + right]
    order = shared + left + right + summed

    def arrange(tensor: Tensor, sizes: list[int], kept: list[int]) -> Tensor:
        merged = [math.prod([sizes[axis] for axis in axes]) for axes in (shared, kept, summed)]
        return tensor.reshape(sizes).permute(order).reshape(merged)

    def restore(product: Tensor) -> Tensor:
        product = product.reshape([target[axis] for axis in order])
        return product.permute([order.index(axis) for axis in range(rank)]).reshape(shape)

    return arrange(first, one, left), arrange(second, two, right), restore


def contract(first: Tensor, second: Tensor, shape: Sequence[int]) -> Tensor:
    """`(first * second).sum_to_size(shape)`, for factors that agree on the axes that are summed.

    A product that would outgrow its factors and the result is never stored. `einsum` does the
    same, but cannot take batched gradients.
    """
    size = math.prod(broadcast_shape(first.shape, second.shape))
    if size <= first.numel() or size <= second.numel() or size <= math.prod(shape):
        return (first * second).sum_to_size(shape)
    first, second, restore = as_matrices(first, second, shape)
    if first.dtype == torch.float64 or first.is_meta:  # which autocast leaves alone
        return restore(first @ second.transpose(1, 2))
    with torch.autocast(first.device.type, enabled=False):
        return restore(first @ second.transpose(1, 2))


def dot(first: Tensor, second: Tensor) -> Tensor:
    """Dot products of broadcast rows. N rows against K take memory of order N K, not N K d."""
    if torch.jit.is_tracing():  # `contract` chooses its route by the sizes.
        return torch.einsum("...i,...i", first, second)
    shape = broadcast_shape(first.shape[:-1], second.shape[:-1])
    return contract(first, second, (*shape, 1)).squeeze(-1)


def is_pairwise(first: torch.Size, second: torch.Size) -> bool:
    """Whether broadcasting vectors of these shapes against each other repeats the rows of both."""
    size = math.prod(broadcast_shape(first, second))  # `numel` would fix a symbolic size.
    return size > math.prod(first) and size > math.prod(second)


def unit_or_first_axis(vector: Tensor) -> Tensor:
    """`unit`, but the first axis, with no gradient, where the squares underflow."""
    short = length(vector.detach()) < math.sqrt(least_square(widest_dtype(vector.device)))
    axis = first_axis(vector.shape[-1], vector.dtype, vector.device)
    return unit(torch.where(short, axis, vector))


def root(square: Tensor) -> Tensor:
    """The square root, with a gradient of 0 at 0: NaN there would spread to the rest of a batch."""
    return square.masked_fill(square == 0, 1).sqrt().masked_fill(square == 0, 0)
