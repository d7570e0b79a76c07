"""Starts for EM, by spherical k-means++ (Arthur and Vassilvitskii, 2007)."""

import torch
from torch import Generator, Tensor

from .._autodiff import versine
from .._geometry import unit
from .._precision import widened
from .dataset import Dataset

_LEAST_POOL = 2**14
_POOL_PER_SEED = 32


def choose_seeds(data: Dataset, count: int, trials: int, generator: Generator | None) -> Tensor:
    """Directions (count, d) of points that lie far apart.

    Each is the best of `trials` points, drawn in proportion to their weight and their squared
    distance from the earlier seeds.
    """
    points, weights = _pool(data, max(_LEAST_POOL, _POOL_PER_SEED * count), generator)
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
