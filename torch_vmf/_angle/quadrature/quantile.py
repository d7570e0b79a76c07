"""Quantiles of y, with relative accuracy in each tail and implicit gradients."""

import math

import torch
from torch import Tensor

from ..._numerics.roots import find_root
from ..._ops.core import is_differentiated
from ..._ops.limits import limit_derivatives
from ..._stop_gradient import stop_gradient
from ..._torch_internals import can_read_values
from ..density import log_uniform, log_zero
from .lookup import search
from .table import Table, Tails

_FIXED_STEPS, _MOST_STEPS = 12, 80
_ONCE = "quantiles and samples have no second derivative in the parameters of the angle"


def quantile(table: Table, mass: Tensor, above: bool) -> Tensor:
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


def implicit(table: Table, y: Tensor, change: Tensor, log_unit: Tensor | float) -> Tensor:
    """`y`, which moves to undo a change of the mass below it. `change` is 0, but has a gradient."""
    log_density = table.detached_log_density(y) + log_uniform(y, table.dim)
    # A point can round to just outside the support, where it has no density.
    return limit_derivatives(y - (log_unit - log_density).exp().nan_to_num(0, 0) * change, 1, _ONCE)


def _solve(table: Table, tails: Tails, target: Tensor, upper: Tensor) -> Tensor:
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
    steps = _MOST_STEPS if can_read_values(low, target) else _FIXED_STEPS
    return find_root(newton, low.lerp(high, share), steps, low, high).nan_to_num()
