"""Quantiles of y, and draws by inversion, with implicit gradients.

Quantiles have relative accuracy in each tail. Draws need only absolute accuracy in the mass.
"""

import math

import torch
from torch import Tensor

from .._backends.tables import along_nodes
from .._core.gradients import limit_derivatives
from .._core.numerics import find_root
from .._core.op import Scalars, is_differentiated
from .._symmetric.marginal import log_uniform, log_zero
from .._tensors.stop_gradient import stop_gradient
from .._tensors.torch_internals import can_read_values
from .panels import DENSITY_AND_INTEGRAL, RowsLastOp, chebyshev_nodes, search, weighted_sums
from .table import Integrals, Tails

_FIXED_QUANTILE_STEPS, _MOST_QUANTILE_STEPS = 12, 80
_ONCE = "quantiles and samples have no second derivative in the parameters of the angle"


def quantile(table: Integrals, mass: Tensor, above: bool) -> Tensor:
    """The y that has this mass above it, or below it."""
    is_light = mass <= 0.5
    upper, mass = is_light if above else ~is_light, mass.where(is_light, 1 - mass)
    target = torch.where(mass == 0, 0.25, mass).log()
    rule = table.panel_rule()
    tails = Tails.of(rule.log_integral(table.detached_log_density(rule.y)).log_softmax(0))
    y = _solve(table, tails, stop_gradient(target), upper)
    if is_differentiated(target) or table.profile.is_differentiated():
        tail = table.log_tail(y, search(table.partition.edges, y), upper)
        miss = (tail - stop_gradient(tail)) - (target - stop_gradient(target))
        y = implicit(table, y, torch.where(upper, -miss, miss), stop_gradient(tail))
    is_beyond = tails.above[:-1] < log_zero(y.dtype) / 2
    end_of_support = table.partition.edges[:-1].where(is_beyond, math.inf).amin(0)
    return torch.where(mass == 0, torch.where(upper, end_of_support, -math.inf), y)


def implicit(table: Integrals, y: Tensor, change: Tensor, log_unit: Tensor | float) -> Tensor:
    """`y`, which moves to undo a change of the mass below it. `change` is 0, but has a gradient."""
    log_density = table.detached_log_density(y) + log_uniform(y, table.dim)
    # A point can round to just outside the support, where it has no density.
    return limit_derivatives(y - (log_unit - log_density).exp().nan_to_num(0, 0) * change, 1, _ONCE)


def _solve(table: Integrals, tails: Tails, target: Tensor, upper: Tensor) -> Tensor:
    """Newton's method on the log of the tail's mass, inside the panel that holds the root."""
    edges = table.partition.edges
    panel = torch.where(upper, search(-tails.above, -target), search(tails.below, target))
    low, high = edges.gather(0, panel), edges.gather(0, panel + 1)
    at_low, at_high = tails.at(panel, upper), tails.at(panel + 1, upper)
    outer, beyond = high.where(upper, low), at_high.where(upper, at_low)
    sign, tolerance = torch.where(upper, 1, -1), torch.finfo(low.dtype).eps ** 0.55

    def newton(y: Tensor) -> tuple[Tensor, Tensor]:
        rule = table.rule(y, outer)
        values = table.detached_log_density(torch.cat([rule.y, y[None]]))
        tail = torch.logaddexp(rule.log_integral(values[:-1]), beyond)
        # Outside the support both logs stand for -inf. The step must still have a direction.
        log_reach = (tail - values[-1] - log_uniform(y, table.dim)).clamp(-40, 80)
        miss = tail - target
        return sign * miss * log_reach.exp(), miss.abs() < tolerance

    share = ((target - at_low) / (at_high - at_low)).nan_to_num(0.5).clamp(0.02, 0.98)
    steps = _MOST_QUANTILE_STEPS if can_read_values(low, target) else _FIXED_QUANTILE_STEPS
    return find_root(newton, low.lerp(high, share), steps, low, high).nan_to_num()


# From this many draws a row, one fine table costs less than a series for each draw.
MANY_DRAWS = 512
# So many pieces of the panels keep the interpolated CDF within 1e-7.
_LEAST_PIECES, _LEAST_PIECES_A_PANEL = 1536, 16
_FIXED_STEPS, _MOST_STEPS = 8, 50


def draw_y(table: Integrals, u: Tensor, are_many: bool) -> Tensor:
    """The y that has a mass of `u` below it."""
    y = _interpolate(table, u) if are_many else _invert_series(table, u)
    if not table.profile.is_differentiated():
        return y
    # Each point takes its lighter tail, so that the gradient keeps its digits near either end.
    edges, upper = table.partition.edges, u > 0.5
    edge = search(edges, y) + upper
    rule = table.rule(y, edges.gather(0, edge))
    log_shares, log_density = table.weigh(rule.cosines())
    inside = (log_density.reshape_as(rule.y) + rule.log_weights).exp().sum(0)
    shares = log_shares.exp()
    below, above = _sums_before(shares), _sums_before(shares.flip(0)).flip(0)
    mass = torch.where(upper, -(above.gather(0, edge) + inside), below.gather(0, edge) + inside)
    return implicit(table, y, mass - stop_gradient(mass), 0.0)


def pieces_a_panel(panels: int) -> int:
    return max(_LEAST_PIECES_A_PANEL, _LEAST_PIECES // panels)


def _sums_before(masses: Tensor) -> Tensor:
    return torch.cat([torch.zeros_like(masses[:1]), masses.cumsum(0)])


def _invert_series(table: Integrals, u: Tensor) -> Tensor:
    """On its panel the density is a polynomial, so Newton's steps need no calls of `log_g`."""
    edges, shares = table.partition.edges, table.partition.log_shares.exp()
    sums = _sums_before(shares)
    panel = search(sums, u)
    start, end = edges.gather(0, panel), edges.gather(0, panel + 1)
    y = chebyshev_nodes(start, end)
    density = (table.detached_log_density(y) + log_uniform(y, table.dim)).softmax(0)
    share = ((u - sums.gather(0, panel)) / shares.gather(0, panel)).clamp(0, 1)
    return start.lerp(end, InvertSeries.apply(density, share[None])[0]).nan_to_num()


class InvertSeries(RowsLastOp, name="_angle_quadrature_draws_InvertSeries"):
    """The point in [0, 1] with this share of the mass below it, from the density at the nodes."""

    density: Scalars
    share: Scalars

    def forward(self) -> Tensor:
        density, share = self.density, self.share
        series = weighted_sums(DENSITY_AND_INTEGRAL, density).unflatten(0, (2, -1))
        series = series / series[1].sum(0)  # At the end every polynomial is 1.
        degrees = along_nodes(tuple(range(series.size(1))), share[0])
        tolerance = math.sqrt(torch.finfo(share.dtype).eps)

        def newton(x: Tensor) -> tuple[Tensor, Tensor]:
            slope, mass = (series * torch.cos(degrees * torch.acos(2 * x - 1))).sum(1)
            step = (share - mass) / slope.clamp(min=tolerance**2)
            return step, step.abs() < tolerance

        # Start from the quantile of an exponential with the same density at both ends.
        rate = (density[-1] / density[0]).log().nan_to_num(0).clamp(-8, 8)
        start = torch.log1p(share * rate.expm1()).div(rate).where(rate != 0, share).clamp(0, 1)
        steps = _MOST_STEPS if can_read_values(share) else _FIXED_STEPS
        return find_root(newton, start, steps, 0.0, 1.0).contiguous()

    def fake(self) -> Tensor:
        return self.share.new_empty(self.share.shape)


def _interpolate(table: Integrals, u: Tensor) -> Tensor:
    """Invert the CDF on narrow pieces by a rational quadratic, which is monotone at any slopes."""
    edges = table.partition.edges
    count = 2 * pieces_a_panel(len(edges) - 1)
    cuts = along_nodes(tuple(n / count for n in range(count)), edges[0])
    y = torch.cat([edges[:-1, None].lerp(edges[1:, None], cuts).flatten(0, 1), edges[-1:]])
    edges, density = y[::2], (table.detached_log_density(y) + log_uniform(y, table.dim)).exp()
    width, left, right = edges.diff(dim=0), density[:-1:2], density[2::2]
    average = (left + 4 * density[1::2] + right) / 6  # Simpson's rule
    sums = _sums_before(average * width)
    sums = sums / sums[-1]
    first, last = ((average / end).nan_to_num(1.0).clamp(max=1e6) for end in (left, right))
    piece = search(sums, u)
    share = (u - sums.gather(0, piece)) / sums.diff(dim=0).gather(0, piece)
    mixed = share * (1 - share)
    rise = torch.addcmul(share.square(), first.gather(0, piece), mixed)
    run = 1 + (first + last - 2).gather(0, piece) * mixed
    return torch.addcmul(edges.gather(0, piece), width.gather(0, piece), rise / run).nan_to_num()
