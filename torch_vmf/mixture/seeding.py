"""Starts for EM, by spherical k-means++ (Arthur and Vassilvitskii, 2007)."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from ..estimation.data import chunks
from ..estimation.products import project
from .em import Dataset, assign, directions, product_dtype


class Style(NamedTuple):
    """Seeding misses small clusters, and EM cannot move a component to a missed one."""

    surplus: int  # So it draws this many times too many seeds, and merges their clusters.
    trials: int  # Each seed is the best of this many candidates.


# Thorough seeding finds every cluster in high dimensions, where distances differ little. Plain
# seeding makes the starts differ.
_STYLES = Style(3, 4), Style(2, 4), Style(1, 2)
_LLOYD_STEPS = 3
# Seeding reads its points once for each seed, so it takes a subsample of large data.
_LEAST_POOL = 2**14
_POOL_PER_SEED = 32
# Several starts are seeded in the same passes, within these limits on memory.
_MOST_STARTS = 16
_MOST_SEED_ENTRIES = 2**22


def choose_seeds(
    data: Dataset, count: int, starts: int, generator: Generator | None
) -> Iterator[Tensor]:
    """For each start, directions (count, d) that lie far apart. All ranks get the same."""
    device = data.x.device if generator is None else generator.device
    seed = data.ranks.gather(int(torch.randint(2**62, (), generator=generator, device=device)))[0]
    common = torch.Generator().manual_seed(seed)
    pool = _subsample(data, max(_LEAST_POOL, _POOL_PER_SEED * count), seed)
    for index, (surplus, trials) in enumerate(_STYLES):
        size = min(surplus * count, data.points)
        together = max(1, min(_MOST_STARTS, _MOST_SEED_ENTRIES // (size * data.x.shape[1])))
        for left in range(len(range(index, starts, len(_STYLES))), 0, -together):
            for seeds in _spread(pool, size, min(left, together), trials, common):
                yield seeds if size == count else _merge(_cluster_sums(pool, seeds), count)


def _spread(data: Dataset, count: int, starts: int, trials: int, generator: Generator) -> Tensor:
    """Seeds (starts, count, d). Candidates are drawn by weight times squared distance."""
    dtype, weights = product_dtype(data, data.gap), data.point_weights
    distances = weights.new_full((starts, 1, len(weights)), 2, dtype=dtype)
    seeds = weights.new_empty((starts, count, data.x.shape[1]))
    each = torch.arange(starts, device=weights.device)
    masses = data.ranks.stack(weights.sum().expand(starts))
    for index in range(count):
        chances = weights * distances[:, 0]
        candidates = _draw(data, chances, masses, trials if index else 1, generator)
        vectors = candidates.flatten(0, 1).to(dtype)
        outcomes = distances.new_empty((len(vectors), len(weights)))
        for rows, x in chunks(data.x, len(vectors)):
            outcomes[:, rows] = project(x.to(dtype), vectors).mul_(-data.scales[rows].to(dtype))
        outcomes = outcomes.add_(1).clamp_(min=torch.finfo(dtype).eps).unflatten(0, (starts, -1))
        torch.minimum(outcomes, distances, out=outcomes)
        costs = data.ranks.stack((outcomes @ weights.to(dtype)).to(weights))
        best = costs.sum(0).argmin(-1)
        masses = costs[:, each, best]
        seeds[:, index], distances = candidates[each, best], outcomes[each, best, None]
    return seeds


def _draw(
    data: Dataset, chances: Tensor, masses: Tensor, count: int, generator: Generator
) -> Tensor:
    """For each start, `count` points of any rank, as directions (starts, count, d).

    A rank is drawn by `masses` (ranks, starts), and then a row of it by `chances` (starts, n).
    """
    for_ranks, for_rows = _uniform((2, len(chances), count), chances, generator)
    is_local = _quantile(masses.T, for_ranks) == data.ranks.rank
    rows = _quantile(chances, for_rows)[is_local]
    drawn = chances.new_zeros((*is_local.shape, data.x.shape[1]))
    drawn[is_local] = data.x[rows].to_dense() * data.scales[rows, None]
    return data.ranks.sum(drawn)


def _quantile(chances: Tensor, levels: Tensor) -> Tensor:
    """For each row of `chances`, the indices at which its sum reaches these shares of its total."""
    cumulative = torch.nn.functional.pad(chances, (1, 0)).cumsum(-1).contiguous()
    return torch.searchsorted(cumulative, levels * cumulative[:, -1:]) - 1


def _cluster_sums(data: Dataset, seeds: Tensor) -> Tensor:
    """The sums of the clusters' directions, after a few steps of k-means."""
    clusters = assign(data, seeds)
    for _ in range(_LLOYD_STEPS - 1):
        clusters = assign(data, directions(clusters.sums, clusters.lengths))
    return clusters.sums


def _merge(sums: Tensor, count: int) -> Tensor:
    """Ward's method on the sphere: join the clusters whose sums lose the least length by it."""
    products = sums @ sums.T
    members = torch.eye(len(sums), dtype=sums.dtype, device=sums.device)
    while (excess := len(members) - count) > 0:
        squares = products.diagonal().clamp(min=0)[:, None]
        joint = (squares + squares.T + (products + products.T)).clamp(min=0).sqrt()
        losses = (squares.sqrt() + squares.sqrt().T - joint).fill_diagonal_(math.inf)
        least, partners = losses.min(-1)
        # A round joins every cheap pair that choose each other, so that there are few rounds.
        cheap = least.argsort(stable=True)[:excess]
        gone = cheap[(partners[partners[cheap]] == cheap) & (cheap < partners[cheap])]
        kept = torch.ones_like(least, dtype=torch.bool).index_fill_(0, gone, False)
        join = partial(_join, gone=gone, targets=partners[gone], kept=kept)
        members, products = join(members), join(join(products).T)
    sums = members @ sums
    return directions(sums, sums.norm(dim=-1))


def _join(rows: Tensor, gone: Tensor, targets: Tensor, kept: Tensor) -> Tensor:
    return rows.index_add(0, targets, rows[gone])[kept]


def _subsample(data: Dataset, size: int, seed: int) -> Dataset:
    """About `size` distinct points, weighted to stand for all: Duffield's priority sampling."""
    if sum(data.ranks.gather(len(data.x))) <= 2 * size:  # A copy would save little.
        return data
    rows = data.point_weights.nonzero()[:, 0]
    weights, size = data.point_weights[rows], math.ceil(size * len(rows) / data.points)
    if len(rows) > size:
        generator = torch.Generator().manual_seed(seed + 1 + data.ranks.rank)
        priorities, kept = (weights / _uniform(rows.shape, weights, generator)).topk(size + 1)
        kept = kept[:-1].sort().values
        rows, weights = rows[kept], weights[kept].clamp(min=priorities[-1])
    return data._replace(
        x=data.x[rows], scales=data.scales[rows], weights=weights, point_weights=weights
    )


def _uniform(shape: tuple[int, ...], like: Tensor, generator: Generator) -> Tensor:
    """Draws from (0, 1]."""
    return 1 - torch.rand(shape, generator=generator, dtype=like.dtype, device="cpu").to(
        like.device
    )
