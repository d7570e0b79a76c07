"""Starts for EM, by spherical k-means++ (Arthur and Vassilvitskii, 2007)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..estimation.data import chunks
from ..estimation.products import combine, project
from .em import Dataset, assign, cosines, directions, norms, product_dtype
from .merging import cheapest_pairs, choose_partners, merge
from .sampling import Draws, draw_directions, subsample


class Style(NamedTuple):
    surplus: int  # It draws this many times too many seeds, and merges their clusters.
    trials: int  # Each seed is the best of this many candidates.


# Thorough seeding finds more clusters in high dimensions, where distances differ little. Plain
# seeding makes further starts differ.
_STYLES = Style(3, 4), Style(2, 4), Style(3, 4), *[Style(1, 2)] * 9
_MOST_STEPS = 16
_TOLERANCE = 5e-4  # relative, in the mean cosine
# Seeding reads its points once for each seed, so it takes few.
_LEAST_POOL = 2**10
_POOL_PER_SEED = 4


def choose_seeds(data: Dataset, count: int, index: int, draws: Draws) -> Tensor:
    """Directions (count, d) that lie far apart, for the start of this index. All ranks agree."""
    surplus, trials = _STYLES[index % len(_STYLES)]
    size = min(surplus * count, data.points)
    pool = subsample(data, max(_LEAST_POOL, _POOL_PER_SEED * size), draws)
    seeds = _spread(pool, size, trials, draws)
    if size == count:
        return seeds
    clusters = assign(data, _k_means(data, seeds))
    while (excess := len(clusters.mass) - count) > 0:
        # Ward's method on the sphere: join the clusters whose sums lose the least length by it.
        losses, partners = choose_partners(clusters, lambda length, _: length, data.is_axial)
        pairs = cheapest_pairs(losses, partners)[:excess]
        clusters = merge(clusters, pairs, partners, excess, data.is_axial)
    return _k_means(data, directions(clusters.sums, clusters.lengths))


def _k_means(data: Dataset, seeds: Tensor) -> Tensor:
    """Lloyd's steps, but a row is compared with its own cluster as that would be without it.

    In many dimensions its share of that cluster's sum would hold it wherever it began.
    """
    dtype, labels = product_dtype(data, data.gap), torch.zeros_like(data.weights, dtype=torch.long)
    lengths, last = None, -math.inf
    for _ in range(_MOST_STEPS):
        sums, total, rounded = torch.zeros_like(seeds), seeds.new_zeros(()), seeds.to(dtype)
        for rows, x in chunks(data.x, len(seeds)):
            x, scales, old = x.to(dtype), data.scales[rows].to(dtype), labels[None, rows]
            weights = data.point_weights[rows].to(dtype)
            products = project(x, rounded).mul_(scales)
            closeness = products.abs() if data.is_axial else products
            if lengths is not None:
                own, share = closeness.gather(0, old), weights / lengths[old]
                rest = (1 - share * (2 * own - share)).clamp(min=0).sqrt()
                closeness.scatter_(0, old, own.where(share > 0.99, (own - share) / rest))
            top, new = closeness.max(0, keepdim=True)
            total += weights @ top[0]
            factors = (weights * scales)[None]
            if data.is_axial:
                factors = factors.copysign(products.gather(0, new))
            sums += combine(x, products.zero_().scatter_(0, new, factors))
            labels[rows] = new[0]
        sums = data.ranks.sum(sums)
        lengths = norms(sums)
        seeds = directions(sums, lengths).where(lengths[:, None] > 0, seeds)
        lengths = lengths.to(dtype)
        if (mean := float(data.ranks.sum(total))) - last <= _TOLERANCE * abs(mean):
            break
        last = mean
    return seeds


def _spread(data: Dataset, count: int, trials: int, draws: Draws) -> Tensor:
    """Candidates are drawn by weight times squared distance from the seeds so far."""
    dtype, weights = product_dtype(data, data.gap), data.point_weights
    distances, rounded_weights = torch.full_like(weights, 2, dtype=dtype), weights.to(dtype)
    seeds = weights.new_empty((count, data.x.shape[1]))
    for index in range(count):
        candidates = draw_directions(data, weights * distances, trials if index else 1, draws)
        outcomes = (1 - cosines(data, candidates.to(dtype))).clamp_(min=torch.finfo(dtype).eps)
        totals = outcomes.clamp_(max=distances) @ rounded_weights
        best = data.ranks.sum(totals.to(weights)).argmin()
        seeds[index], distances = candidates[best], outcomes[best]
    return seeds
