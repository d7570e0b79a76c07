"""Components that a mixture would gain by.

Beside a mixture of density p, a candidate of weight w and density q gains the mean of
log(1 - w + w q / p). Many are fitted to the neighbours of random rows and judged on those alone.
The best then take a few steps of EM on all rows, while the mixture stands still. Neighbours are too
few to show that a component covers two clusters, so half of each component is a candidate too.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from .._symmetric.normalizer import solve_concentration, term
from ..estimation.data import chunk_rows, row_size
from ..estimation.products import Chunk, combine, project, upcast_rows
from ..estimation.sparse import SparseRows
from .em import (
    LEAST_LOG_SHARE,
    Dataset,
    Parameters,
    cosines,
    directions,
    exponentiate,
    linear_form,
    log_joints,
    norms,
    product_dtype,
)
from .run import LEAST_POINTS, Run
from .sampling import Draws, draw_directions

_LEAST_DRAWS = 192
_LEAST_DRAWS_IN_BACKGROUND = 768  # A faint source's rows are explained no worse than the others.
_LEAST_REFINED = 8
_SIZES = 8, 32  # A row's two candidates are fitted to this many neighbours.
_NEIGHBOURS = 48  # Both are judged on this many.
_BLOCK = 64  # rows whose neighbours are found in one pass
_STEPS = 2
_POWER_STEPS = 6
_MOST_OVERLAP = 0.3  # of a candidate's mass, with better candidates
_SAME = 0.1  # Two directions are one if a candidate's log-density falls less between them.
_MOST_WEIGHT = 0.9
_LEAST_GAP = 2**-17  # Anything tighter may be rounded copies of one point, which EM will tell.


class Candidates(NamedTuple):
    weights: Tensor  # (C,)
    loc: Tensor  # (C, d)
    concentration: Tensor  # (C,)
    gains: Tensor  # (C,)
    rows: Tensor  # (C, 8): the neighbours that each began with; -1 - j for half of component j

    @property
    def parameters(self) -> Parameters:
        """Weights are relative to those of the mixture, which sum to 1."""
        return Parameters(self.weights.logit(), self.loc, self.concentration)

    def take(self, index: Tensor | slice | list[int]) -> "Candidates":
        return Candidates(*(part[index] for part in self))


class Survey(NamedTuple):
    """What the candidates of all rounds beside one mixture start from."""

    log_density: Tensor  # of each row of this rank
    chances: Tensor  # that the row begins a candidate
    splits: Candidates


def survey(run: Run, pool: Dataset, draws: Draws) -> Survey:
    """`pool` may be a subsample of the run's data."""
    data, parameters = run.data, run.parameters
    log_density = torch.empty_like(data.weights)
    labels = torch.empty_like(data.weights, dtype=torch.long)
    for rows, _, scores, _ in log_joints(data, *linear_form(data, parameters)):
        labels[rows] = scores.max(0).indices
        top, density, _ = exponentiate(scores, parameters.background)
        log_density[rows] = density.log_().add_(top)

    # A third of the chance goes by weight, a third evenly to the components, and a third to the
    # worst explained rows. That falls as one over their place, to serve clusters of any size.
    weights, order = data.point_weights, log_density.argsort(stable=True)
    totals = weights.new_zeros(len(parameters.loc)).index_add_(0, labels, weights)
    even = weights / totals.clamp(min=torch.finfo(weights.dtype).tiny)[labels]
    places = torch.empty_like(weights).index_copy_(0, order, weights[order].cumsum(0))
    parts = torch.stack([weights, even, weights / (places + _SIZES[0] / data.points)])
    chances = (parts / data.ranks.sum(parts.sum(1, keepdim=True))).sum(0)
    return Survey(log_density, chances, _splits(pool, run, draws))


def propose(run: Run, surveyed: Survey, most: int, tried: Tensor, draws: Draws) -> Candidates:
    """Up to `most` that overlap little, best first. None has a direction that was `tried`."""
    data, count = run.data, max(_LEAST_REFINED, 2 * most)
    log_density, chances, splits = surveyed
    size = _NEIGHBOURS * max(data.ranks.gather(row_size(data.x))) + data.x.shape[1]
    block, best = min(_BLOCK, max(8, chunk_rows(data.x.device, size))), list[Candidates]()
    least = _LEAST_DRAWS_IN_BACKGROUND if run.parameters.background else _LEAST_DRAWS
    for _ in range(0, max(least, 2 * len(run.parameters.loc)), block):
        centres = draw_directions(data, chances, block, draws)
        best = [_best([*best, _fit_to_neighbours(run, centres, log_density)], count)]
    (found,) = best
    for _ in range(_STEPS + 1):
        found, overlaps = _refine(run, found, log_density)
    found = _concatenate([found.take(overlaps < _MOST_OVERLAP), splits])
    for some in tried.split(_BLOCK):
        products = some @ found.loc.T
        distances = 1 - (products.abs() if data.is_axial else products)
        found = found.take((found.concentration * distances > _SAME).all(0))
    return _best([found], most)


def _splits(data: Dataset, run: Run, draws: Draws) -> Candidates:
    """For each component, the half that lies to one side along its widest scatter.

    That scatter is found by power steps. The gain is that of stretching a Gaussian to match it.
    """
    log_weights, loc, k, background = run.parameters
    form = linear_form(data, run.parameters)
    axes = torch.randn(loc.shape[1], generator=draws.common, dtype=loc.dtype, device="cpu").to(loc)
    for _ in range(_POWER_STEPS):
        axes = axes - (axes * loc).sum(1, keepdim=True) * loc
        axes = directions(axes, norms(axes))
        rounded, sums, tallies = axes.to(form[2]), torch.zeros_like(loc), loc.new_zeros(2, len(loc))
        for rows, x, shares, _ in log_joints(data, *form):
            density, scales = exponentiate(shares, background)[1], data.scales[rows].to(form[2])
            tallies[0] += shares.mul_(data.weights[rows].to(form[2]) / density).sum(1)
            products = project(x, rounded).mul_(scales)
            tallies[1] += products.mul_(shares.mul_(products)).sum(1)
            sums += combine(x, shares.mul_(scales))
        axes, (mass, squares) = data.ranks.sum(sums), data.ranks.sum(tallies)
    axes = axes - (axes * loc).sum(1, keepdim=True) * loc
    lengths, expected = norms(axes), term("a_over_k", k, data.dim)
    ratio = (lengths**2 / (squares * mass * expected)).nan_to_num(1, 1).clamp(min=1)
    gains = mass * (ratio - 1 - ratio.log()) / 2
    halves = loc + (expected * (ratio - 1)).sqrt()[:, None] * directions(axes, lengths)
    numbers = -1 - torch.arange(len(loc), device=loc.device)[:, None].expand(-1, _SIZES[0])
    loc = directions(halves, norms(halves))
    return Candidates(log_weights.exp() / 2, loc, k.expand(len(loc)), gains, numbers)


def _concatenate(parts: list[Candidates]) -> Candidates:
    return Candidates._make(map(torch.cat, zip(*parts, strict=True)))


def _best(parts: list[Candidates], count: int) -> Candidates:
    """Up to `count` that share no row with a better one."""
    every, taken, chosen = _concatenate(parts), set[int](), list[int]()
    order = every.gains.argsort(descending=True, stable=True)
    for index, rows in zip(order.tolist(), every.rows[order].tolist(), strict=True):
        if len(chosen) < count and taken.isdisjoint(rows):
            taken.update(rows)
            chosen.append(index)
    return every.take(chosen)


def _fit_to_neighbours(run: Run, centres: Tensor, log_density: Tensor) -> Candidates:
    """The candidates of the first size for all centres, and then those of the second."""
    data, ranks = run.data, run.data.ranks
    closeness, rows = _neighbours(data, centres.to(product_dtype(data, data.gap)))
    numbers, places = _merge_neighbours(data, closeness, rows)
    weights = data.point_weights[rows] * (places < _NEIGHBOURS)  # (centres, neighbours)
    members = torch.stack([weights * (places < size) for size in _SIZES])

    x, scales = upcast_rows(data.x[rows.flatten()]), data.scales[rows]
    if data.is_axial:
        scales = scales * _project_each(x, centres[None])[0].sign()
    sums = ranks.sum(_combine_each(x, members * scales))
    mass, squares = ranks.sum(torch.stack([members.sum(-1), members.square().sum(-1)]))
    lengths, shares = norms(sums), mass.clamp(max=_MOST_WEIGHT)
    k = _concentration(run, lengths, mass, squares)

    # A row is left out of the direction that it is judged by.
    products = _project_each(x, sums) * scales
    others = (lengths[..., None] ** 2 - 2 * members * products + members**2).clamp(min=0).sqrt()
    along = ((products - members) / others).nan_to_num(0).clamp(-1, 1)
    offsets = shares.logit() - term("log_partition", k, data.dim)
    odds = k[..., None] * along + offsets[..., None] - log_density[rows]
    gains = ranks.sum((softplus(odds) * weights).sum(-1)) + (-shares).log1p()
    loc = directions(sums.flatten(0, 1), lengths.flatten())
    first = numbers[:, : _SIZES[0]].repeat(len(_SIZES), 1)
    return Candidates(shares.flatten(), loc, k.flatten(), gains.flatten(), first)


def _neighbours(data: Dataset, centres: Tensor) -> tuple[Tensor, Tensor]:
    """The cosines and indices of each centre's nearest rows. Copies and weightless rows lose."""
    closeness = centres.new_empty(len(centres), 0)
    nearest = closeness.long()
    size = 2 * chunk_rows(centres.device, len(centres))
    for start in range(0, len(data.x), size):
        found = cosines(data, centres, rows := slice(start, start + size))
        if (is_out := data.point_weights[rows] == 0).any():
            found.masked_fill_(is_out, -2)
        found, indices = _nearest(found)
        closeness, places = _nearest(torch.cat([closeness, found], 1))
        nearest = torch.cat([nearest, indices + start], 1).gather(1, places)
    return closeness, nearest


def _nearest(closeness: Tensor) -> tuple[Tensor, Tensor]:
    """`topk`, which is slow. The largest entries lie in the groups with the largest maxima."""
    count = closeness.shape[1]
    if (size := math.isqrt(count // _NEIGHBOURS)) < 2:
        return closeness.topk(min(_NEIGHBOURS, count))
    groups = count // size
    maxima = closeness[:, : size * groups].unflatten(1, (size, groups)).amax(1)
    every = torch.arange(count, device=closeness.device)
    members = maxima.topk(_NEIGHBOURS).indices[..., None] + every[: size * groups : groups]
    rows = torch.cat([members.flatten(1), every[size * groups :].expand(len(members), -1)], 1)
    values, places = closeness.gather(1, rows).topk(_NEIGHBOURS)
    return values, rows.gather(1, places)


def _merge_neighbours(data: Dataset, closeness: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The numbers of all ranks' neighbours, nearest first, and the places of this rank's."""
    ranks, padding = data.ranks, (0, _NEIGHBOURS - rows.shape[1])
    everyone = ranks.stack(pad(closeness.to(data.weights), padding, value=-3))
    numbers = ranks.stack(pad(rows * ranks.size + ranks.rank, padding))
    order = torch.cat([*everyone], -1).argsort(descending=True, stable=True)
    places = order.argsort()[:, ranks.rank * _NEIGHBOURS :][:, : rows.shape[1]]
    return torch.cat([*numbers], -1).gather(-1, order), places


def _combine_each(x: Chunk, weights: Tensor) -> Tensor:
    """Sums (S, groups, d) of rows that come in equal groups, with weights (S, groups, rows)."""
    sizes, groups, count = weights.shape
    if isinstance(x, Tensor):
        return torch.einsum("sgr,grd->sgd", weights, x.unflatten(0, (groups, count)))
    return combine(_block_diagonal(x, groups), weights.flatten(1)).reshape(sizes, groups, -1)


def _project_each(x: Chunk, vectors: Tensor) -> Tensor:
    """Products (S, groups, rows) of such rows with their group's vectors (S, groups, d)."""
    sizes, groups, _ = vectors.shape
    shape = groups, len(x) // groups
    if isinstance(x, Tensor):
        return torch.einsum("sgd,grd->sgr", vectors, x.unflatten(0, shape))
    return project(_block_diagonal(x, groups), vectors.flatten(1)).reshape(sizes, *shape)


def _block_diagonal(x: SparseRows, groups: int) -> SparseRows:
    shifts = x.entry_rows() // max(1, len(x) // groups) * x.width
    return replace(x, columns=x.columns + shifts, width=groups * x.width)


def _concentration(run: Run, lengths: Tensor, mass: Tensor, squares: Tensor) -> Tensor:
    """From the mean product of two different points. `squares` sums the squared weights."""
    if run.shared:
        return run.parameters.concentration.expand(mass.shape)
    ratio = ((lengths**2 - squares) / (mass**2 - squares)).nan_to_num(0).clamp(min=0).sqrt()
    ratio = ratio.clamp(max=1 - _LEAST_GAP)
    return solve_concentration(run.data.dim, ratio, 1 - ratio)


def _refine(run: Run, found: Candidates, log_density: Tensor) -> tuple[Candidates, Tensor]:
    """A step of EM for each alone, and how much each overlaps those that were better before it."""
    typical = run.parameters.concentration.median()
    data, found = run.data, found.take(found.gains.argsort(descending=True, stable=True))
    sums, tallies = torch.zeros_like(found.loc), found.loc.new_zeros(5, len(found.loc))
    for rows, x, odds, factors in log_joints(data, *linear_form(data, found.parameters)):
        weights = data.point_weights[rows].to(odds.dtype)
        odds.sub_(log_density[rows].to(odds.dtype)).clamp_(min=LEAST_LOG_SHARE / 2)
        shares = odds.clamp(max=-LEAST_LOG_SHARE).sigmoid_()
        tallies[0] += odds.sub_(shares.log()) @ weights  # log(1 + e^odds)
        tallies[4] += shares @ weights.sign()
        earlier = shares.cumsum(0).sub_(shares).clamp_(max=1)
        tallies[1] += shares.mul_(weights).sum(1)
        tallies[2] += earlier.mul_(shares).sum(1)
        tallies[3] += (shares * shares).sum(1)
        sums += combine(x, shares.mul_(factors))
    (gains, mass, overlaps, squares, points), sums = data.ranks.sum(tallies), data.ranks.sum(sums)
    k = _concentration(run, lengths := norms(sums), mass, squares)
    k = k.where(points >= LEAST_POINTS, typical)  # EM would bound it near there.
    gains = gains + (-found.weights).log1p()
    new = Candidates(mass.clamp(max=_MOST_WEIGHT), directions(sums, lengths), k, gains, found.rows)
    order = gains.argsort(descending=True, stable=True)
    return new.take(order), (overlaps / mass)[order]
