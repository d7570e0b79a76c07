"""Random rows of data that may be sharded."""

import math

import torch
from torch import Generator, Tensor

from .em import Dataset


class Draws:
    """Two streams from one seed, rank 0's: one that all ranks share, and one for this rank."""

    def __init__(self, data: Dataset, generator: Generator | None) -> None:
        device = data.x.device if generator is None else generator.device
        seed = int(torch.randint(2**62, (), generator=generator, device=device))
        seed = data.ranks.gather(seed)[0]
        self.common = torch.Generator().manual_seed(seed)
        self.own = torch.Generator().manual_seed(seed + 1 + data.ranks.rank)


def draw_directions(data: Dataset, chances: Tensor, count: int, draws: Draws) -> Tensor:
    """Rows of any rank as dense unit vectors, on all ranks. A rank is drawn, and then its row."""
    for_ranks, for_rows = _uniform((2, count), chances, draws.common)
    is_local = _quantile(data.ranks.stack(chances.sum()), for_ranks) == data.ranks.rank
    rows = _quantile(chances, for_rows[is_local])
    drawn = chances.new_zeros((count, data.x.shape[1]))
    drawn[is_local] = data.x[rows].to_dense() * data.scales[rows, None]
    return data.ranks.sum(drawn)


def subsample(data: Dataset, size: int, draws: Draws) -> Dataset:
    """About `size` distinct points, weighted to stand for all: Duffield's priority sampling."""
    if sum(data.ranks.gather(len(data.x))) <= 2 * size:  # A copy would save little.
        return data
    rows = data.point_weights.nonzero()[:, 0]
    weights = data.point_weights[rows]
    if len(rows) > (size := math.ceil(size * len(rows) / data.points)):
        priorities, kept = (weights / _uniform(rows.shape, weights, draws.own)).topk(size + 1)
        kept = kept[:-1].sort().values
        rows, weights = rows[kept], weights[kept].clamp(min=priorities[-1])
    weights = weights / data.ranks.sum(weights.sum())
    return data._replace(
        x=data.x[rows],
        scales=data.scales[rows],
        weights=weights,
        point_weights=weights,
        points=sum(data.ranks.gather(len(rows))),
    )


def _quantile(chances: Tensor, levels: Tensor) -> Tensor:
    """The indices at which the sum of `chances` reaches these shares of its total."""
    cumulative = chances.cumsum(0)
    return torch.searchsorted(cumulative, levels * cumulative[-1:].sum())


def _uniform(shape: tuple[int, ...], like: Tensor, generator: Generator) -> Tensor:
    """Draws from (0, 1]."""
    levels = torch.rand(shape, generator=generator, dtype=like.dtype, device="cpu")
    return 1 - levels.to(like.device)
