"""The first two moments of weighted unit vectors."""

from torch import Tensor

from .._geometry import broadcast_shape, unit, with_rank
from .data import ArrayLike, Points, chunks, joint_batch, largest_weight, read_weights
from .ranks import Ranks


def weight_shares(weights: ArrayLike | None, x: Points, event_rank: int) -> Tensor:
    """Weights that sum to 1 along the first axis, with every axis of the batch and of an event.

    They broadcast against `with_rank(x, shares.dim())`.
    """
    given = read_weights(weights, x)
    batch = joint_batch(x, given, event_rank)
    given = with_rank(given / largest_weight(given, Ranks()), len(batch) + 1)  # against overflow
    return (given / given.sum(0))[(..., *[None] * event_rank)]


def mean_and_scatter(x: Points, weights: ArrayLike | None) -> tuple[Tensor, Tensor]:
    """E[x] and E[xx'] in the widest dtype, for points of shape (n, ..., d)."""
    shares = weight_shares(weights, x, event_rank=1)
    mean = scatter = shares.new_zeros(())
    for rows, chunk in chunks(x, scratch=broadcast_shape(shares.shape[1:], x.shape[1:]).numel()):
        points = with_rank(unit(chunk.to_dense()), shares.dim())
        weighted = shares[rows] * points
        mean = mean + weighted.sum(0)
        scatter = scatter + weighted.movedim(0, -1) @ points.movedim(0, -2)
    return mean, scatter
