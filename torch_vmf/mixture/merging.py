"""Which pairs of components cost least to merge.

Each component has one partner. One that is its own partner merges into the background.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..estimation.data import chunk_rows
from .em import (
    LEAST_LOG_SHARE,
    Dataset,
    Expectation,
    exponentiate,
    join,
    linear_form,
    log_joints,
    maximize,
    norms,
)
from .run import Run


def choose_partners(
    clusters: Expectation,
    worth: Callable[[Tensor, Tensor], Tensor],
    is_axial: bool,
    spared: int = 0,
) -> tuple[Tensor, Tensor]:
    """The least loss of `worth(length, mass)` for each cluster, and the partner that gives it.

    The last `spared` clusters are no one's partner. The table of pairs is taken in blocks of rows.
    """
    sums, lengths, mass = clusters[:3]
    own, size = worth(lengths, mass), chunk_rows(sums.device, 4, len(sums))
    least, partners = torch.empty_like(mass), torch.empty_like(mass, dtype=torch.long)
    for start in range(0, len(sums), size):
        rows = slice(start, start + size)
        products = sums[rows] @ sums.T
        products = products.abs_() if is_axial else products
        joint = products.mul_(2).add_(lengths[rows, None] ** 2).add_(lengths**2).clamp_(min=0)
        losses = (own[rows, None] + own).sub_(worth(joint.sqrt_(), mass[rows, None] + mass))
        losses.diagonal(start).fill_(math.inf)
        losses[:, len(sums) - spared :] = math.inf
        least[rows], partners[rows] = losses.min(-1)
    return least, partners


def merge_costs(run: Run, spared: int = 0) -> tuple[Tensor, Tensor]:
    """What the mean log-density loses as each component merges, before any EM, and its partner.

    The last `spared` components cost infinitely much, and are no one's partner.
    """
    data, clusters, k = run.data, run.expectation, run.parameters.concentration

    def log_likelihood(length: Tensor, mass: Tensor) -> Tensor:
        """Of a cluster's own points under its own component, roughly and up to a constant."""
        if run.shared:
            return k * length + mass * mass.log()
        square = (length / mass).square_().clamp_(max=1 - clusters.resolution)
        return mass * (square / 2 - (data.dim - 1) / 2 * (-square).log1p_() + mass.log())

    losses, partners = choose_partners(clusters, log_likelihood, data.is_axial, spared)
    own = torch.arange(len(partners), device=partners.device)
    costs, deletions = _costs(data, run, _add(clusters, own, partners, data.is_axial), partners)
    costs[losses == math.inf] = math.inf
    if clusters.background:
        costs, partners = costs.minimum(deletions), partners.where(costs < deletions, own)
    costs[len(costs) - spared :] = math.inf
    return costs, partners


def _costs(data: Dataset, run: Run, merged: Expectation, partners: Tensor) -> Tensor:
    """Of merging each component with its partner, and with the background: shape (2, K)."""
    old, count = run.parameters, len(partners)
    if run.shared:
        new = maximize(data, merged, run.least_gaps)._replace(concentration=old.concentration)
    else:  # A pair of a few points may be no tighter than its members.
        gaps = run.expectation.gaps().maximum(run.least_gaps)
        new = maximize(data, merged, gaps.minimum(gaps[partners]))
    new = new._replace(log_weights=old.log_weights.logaddexp(old.log_weights[partners]))

    costs = old.log_weights.new_zeros(2, count)
    for rows, _, scores, _ in log_joints(data, *linear_form(data, join(old, new))):
        scores, joined = scores.split(count)
        second = scores.masked_fill(scores == scores.amax(0), -math.inf).amax(0)
        top, density, _ = exponentiate(scores, old.background)
        shares, log_density = scores.div_(density), top.add_(density.log())
        weights, rest, second = data.weights[rows].to(top.dtype), 1 - shares, second - log_density
        if old.background:
            uniform = old.log_weights.to(top.dtype)[:, None] - log_density
            costs[1] -= _log_sum(rest, uniform, second) @ weights
        rest.sub_(shares[partners])
        costs[0] -= _log_sum(rest, joined.sub_(log_density), second) @ weights
    return data.ranks.sum(costs)


def _log_sum(rest: Tensor, log_share: Tensor, second: Tensor) -> Tensor:
    """log(rest + exp(log_share)). Where rounding has lost `rest`, its log is about `second`."""
    least = 64 * torch.finfo(rest.dtype).eps
    sums = log_share.clamp(LEAST_LOG_SHARE, -LEAST_LOG_SHARE).exp_().add_(rest).abs_().log_()
    return sums.where(rest > least, log_share.clamp_(min=second.clamp(max=math.log(least))))


def cheapest_pairs(costs: Tensor, partners: Tensor) -> Tensor:
    """The components in order of finite cost. Of two that choose each other, one is left out."""
    order = costs.argsort(stable=True)
    is_repeat = (partners[partners[order]] == order) & (partners[order] < order)
    return order[~is_repeat & (costs[order] < math.inf)]


def merge(
    clusters: Expectation, chosen: Tensor, partners: Tensor, most: int, is_axial: bool
) -> Expectation:
    """Merge the first `most` of the chosen into their partners. No component is in two pairs."""
    taken, disjoint = set[int](), []
    for pair in zip(chosen.tolist(), partners[chosen].tolist(), strict=True):
        if taken.isdisjoint(pair):
            taken.update(pair)
            disjoint.append(pair[0])
    gone = chosen.new_tensor(disjoint[:most])
    targets = partners[gone]
    kept = torch.ones_like(partners, dtype=torch.bool).index_fill_(0, gone, False)
    joined = _add(clusters, gone, targets, is_axial)
    sums, lengths, mass, points = (
        part.index_copy(0, targets, new)[kept]
        for part, new in zip(clusters[:4], joined[:4], strict=True)
    )
    background = clusters.background + float(clusters.mass[gone[gone == targets]].sum())
    return clusters._replace(
        sums=sums, lengths=lengths, mass=mass, points=points, background=background
    )


def _add(clusters: Expectation, first: Tensor, second: Tensor, is_axial: bool) -> Expectation:
    """The statistics of these pairs."""
    sums, others = clusters.sums[first], clusters.sums[second]
    if is_axial:
        others = others.where((sums * others).sum(-1, keepdim=True) >= 0, -others)
    mass, points = (part[first] + part[second] for part in (clusters.mass, clusters.points))
    return clusters._replace(sums=sums.add_(others), lengths=norms(sums), mass=mass, points=points)
