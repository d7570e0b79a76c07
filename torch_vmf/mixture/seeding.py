"""Starts for EM, by spherical k-means++ (Arthur and Vassilvitskii, 2007)."""

import math

import torch
from torch import Generator, Tensor

from .._autodiff import versine
from .._geometry import length, polar, unit
from .._precision import widened
from ..estimation.data import chunk_rows
from .dataset import Dataset

_LEAST_POOL = 2**14
_POOL_PER_SEED = 32
_LLOYD_STEPS = 3


def choose_seeds(
    data: Dataset, count: int, surplus: int, trials: int, generator: Generator | None
) -> Tensor:
    """Directions (count, d) that lie far apart.

    Seeding misses small clusters, and EM cannot move a component to a missed one. So it draws
    `surplus` times too many seeds, and merges their clusters down to `count`.
    """
    points, weights = _pool(data, max(_LEAST_POOL, _POOL_PER_SEED * count), generator)
    seeds = _spread(points, weights, min(surplus * count, len(points)), trials, generator)
    if len(seeds) == count:
        return seeds
    weighted = weights[:, None] * unit(points)
    for _ in range(_LLOYD_STEPS):
        chunks = points[:, None].split(chunk_rows(points.device, len(seeds)))
        nearest = torch.cat([versine(chunk, seeds.to(chunk)).argmin(-1) for chunk in chunks])
        sums = torch.zeros_like(seeds).index_add_(0, nearest, weighted)
        seeds = unit(polar(sums)[0])
    return unit(polar(_merge(sums, count))[0])


def _spread(
    points: Tensor, weights: Tensor, count: int, trials: int, generator: Generator | None
) -> Tensor:
    """Each seed is the best of `trials` points, drawn by weight times squared distance."""
    distances = torch.full_like(weights, 2)
    seeds: list[Tensor] = []
    for _ in range(count):
        cumulative = (weights * distances).cumsum(0)
        levels = _uniform(trials if seeds else 1, weights, generator) * cumulative[-1]
        candidates = torch.searchsorted(cumulative, levels)
        outcomes = torch.minimum(versine(points[:, None], points[candidates]), distances[:, None])
        best = (weights @ outcomes).argmin()
        distances = outcomes[:, best]
        seeds.append(candidates[best])
    return unit(points[torch.stack(seeds)])


def _merge(sums: Tensor, count: int) -> Tensor:
    """Ward's method on the sphere: join the clusters whose sums lose the least length by it."""
    while (excess := len(sums) - count) > 0:
        lengths = length(sums)
        joint = (lengths**2 + lengths.T**2 + 2 * sums @ sums.T).clamp(min=0).sqrt()
        losses = (lengths + lengths.T - joint.maximum(joint.T)).fill_diagonal_(math.inf)
        least, partners = losses.min(-1)
        # A round joins every cheap pair that choose each other, so that there are few rounds.
        cheap = least.argsort(stable=True)[:excess]
        gone = cheap[(partners[partners[cheap]] == cheap) & (cheap < partners[cheap])]
        kept = torch.ones_like(least, dtype=torch.bool).index_fill_(0, gone, False)
        sums = sums.index_add(0, partners[gone], sums[gone])[kept]
    return sums


def _pool(data: Dataset, size: int, generator: Generator | None) -> tuple[Tensor, Tensor]:
    """At most `size` distinct points, and weights with which they stand for all.

    Seeding reads its points once for each seed, so large data are thinned by priority sampling.
    """
    rows, weights = data.distinct, data.point_weights[data.distinct]
    if len(rows) > size:
        priorities, kept = (weights / _uniform(len(rows), weights, generator)).topk(size + 1)
        rows, weights = rows[kept[:-1]], weights[kept[:-1]].clamp(min=priorities[-1])
    return widened(data.x[rows]), weights


def _uniform(count: int, like: Tensor, generator: Generator | None) -> Tensor:
    """Draws from (0, 1], with a generator on any device."""
    device = like.device if generator is None else generator.device
    draws = torch.rand(count, generator=generator, dtype=like.dtype, device=device)
    return 1 - draws.to(like.device)
