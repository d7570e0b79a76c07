"""Integrals of the density of y over a partition's panels, and over parts of them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._backends.tables import along_nodes, gauss_legendre
from .._core.gradients import limit_derivatives
from .._symmetric.marginal import log_uniform, log_zero, y_limit
from .._tensors.stop_gradient import stop_gradient
from .._tensors.torch_internals import can_read_values
from .panels import flatten_nodes, search
from .partition import Partition
from .profile import Profile

# The plain rule is exact to a higher degree than a panel's Chebyshev series has.
PLAIN_NODES, GRADED_NODES = 10, 40
_PLAIN_RULE, _GRADED_RULE = gauss_legendre(PLAIN_NODES), gauss_legendre(GRADED_NODES)
_ROUGH = (
    "this derivative of a Saw needs a smoother log_g: a jump in g rules out gradients in the "
    "concentration and in tensors of log_g, and a kink rules out second derivatives"
)


class Rule(NamedTuple):
    """Nodes along the first axis, and the logs of their weights under the uniform law."""

    y: Tensor
    log_weights: Tensor

    def cosines(self) -> Tensor:
        """At the nodes of all the intervals, along one axis."""
        return -flatten_nodes(self.y).tanh()

    def log_integral(self, profile: Tensor) -> Tensor:
        return (profile.clamp(min=log_zero(profile.dtype)) + self.log_weights).logsumexp(0)


class Weighed(NamedTuple):
    log_shares: Tensor  # of the mass in each panel
    log_density: Tensor  # at the points that were asked for, with respect to the uniform law


class Integrals(NamedTuple):
    """The law of y for each row, differentiable through the profile at fixed nodes.

    With `relative_tails`, every panel has relative accuracy, however light it is. Without, it is
    cheaper, and accurate relative to the whole mass. Points have shape (count, *rows).
    """

    profile: Profile
    dim: int
    relative_tails: bool
    partition: Partition

    def rule(self, start: Tensor, end: Tensor) -> Rule:
        """For the integral between two points, in either order."""
        span = end - start
        if self.relative_tails:
            y, weights = self._graded_nodes(start, end)
        else:
            nodes, weights = (along_nodes(part, span) for part in _PLAIN_RULE)
            y = torch.addcmul(start, span, nodes)
        log_width = span.abs().clamp(min=torch.finfo(span.dtype).tiny).log()
        return Rule(y, log_uniform(y, self.dim) + log_width + weights.log())

    def panel_rule(self) -> Rule:
        return self.rule(self.partition.edges[:-1], self.partition.edges[1:])

    def detached_log_density(self, y: Tensor) -> Tensor:
        """With respect to the uniform law."""
        values = self.profile.detached(-y.tanh()).clamp(min=log_zero(y.dtype))
        return values - self.partition.log_total

    def weigh(self, cosine: Tensor) -> Weighed:
        """The panels and some points, by one call of `log_g`.

        The gradients of a density and of its normaliser nearly cancel. In one call they do so
        before they are rounded to the dtype of a tensor that `log_g` closes over.
        """
        rule = self.panel_rule()
        at_nodes = rule.cosines()
        # Weights that are formed from large logs do not quite sum to 1, which spoils derivatives.
        values = self.profile.differentiable(torch.cat([at_nodes, cosine]))
        values, count = values - self.partition.log_total, at_nodes.size(0)
        log_masses = rule.log_integral(values[:count].reshape_as(rule.y))
        log_total = self.guarded(log_masses.logsumexp(0, keepdim=True))
        return Weighed(log_masses - log_total, values[count:] - log_total)

    def guarded(self, integral: Tensor) -> Tensor:
        """The same values, without the derivatives in the parameters that g is too rough for."""
        if not self.profile.is_differentiated():
            return integral
        # This depends on all parameters and on nothing else, even if g is made of steps alone.
        parameters = self.profile.differentiable(-self.partition.edges[:1].tanh()) + self.profile.k
        parameters = parameters.nan_to_num(0, 0, 0).expand_as(integral)
        orders = self.partition.orders
        zero = limit_derivatives(parameters, orders, _ROUGH) - parameters
        if not can_read_values(orders):  # At 0, a power has no derivative beyond its exponent.
            change = parameters - stop_gradient(parameters)
            zero = zero + 0 * change.pow(orders.clamp(min=1) + 0.5)
        return integral + zero

    def log_tail(self, y: Tensor, panel: Tensor, upper: Tensor) -> Tensor:
        """Log of the mass above a point in a known panel where `upper`, else of that below it."""
        rule = self.rule(y, self.partition.edges.gather(0, panel + upper))
        log_shares, log_density = self.weigh(rule.cosines())
        inside = rule.log_integral(log_density.reshape_as(rule.y))
        return _log_add(inside, Tails.of(log_shares).at(panel + upper, upper))

    def log_cdf_or_survival(self, y: Tensor, survival: bool) -> Tensor:
        """It comes from the lighter tail, so that it keeps its relative accuracy."""
        edges = self.partition.edges
        below_middle = self.partition.log_shares.exp().cumsum(0) < 0.5
        upper = y > torch.where(below_middle, edges[1:], edges[:1]).amax(0)
        # Short of the last edge, so that the mass beyond that edge is negligible.
        limit = 0.8 * y_limit(y.dtype)
        inside = y.clamp(-limit, limit)
        # A point on an edge goes to the panel on its tail's side, which gives it a gradient.
        nudge = 4 * torch.finfo(y.dtype).eps * (1 + inside.detach().abs())
        panel = search(edges, inside.detach() + torch.where(upper, nudge, -nudge))
        light = self.log_tail(inside, panel, upper).clamp(max=0)
        # Beyond the limit the profile is constant, and log sin(theta) is linear.
        light = light - (self.dim - 1) * (y.abs() - limit).clamp(min=0)
        light = torch.where(light < log_zero(y.dtype) / 2, -math.inf, light)
        is_light = upper if survival else ~upper
        return light.where(is_light, torch.log1p(-light.masked_fill(is_light, -1).exp()))

    def _graded_nodes(self, start: Tensor, end: Tensor) -> tuple[Tensor, Tensor]:
        """Nodes that crowd towards the denser end, for a far tail that falls by any amount."""

        def log_density(y: Tensor) -> Tensor:
            return self.detached_log_density(y) + log_uniform(stop_gradient(y), self.dim)

        ends = log_density(torch.stack([start, end]))
        near = torch.where(ends[0] >= ends[1], start, end)
        span = torch.where(ends[0] >= ends[1], end, start) - near
        share = (torch.finfo(span.dtype).eps ** 0.25 / stop_gradient(span).abs()).clamp(max=1)
        # How far the log-density would fall over the span at its first slope. A jump is no slope,
        # so that may not be far more than it does fall.
        fall = (ends.amax(0) - log_density(near + share * span)) / share
        fall = torch.minimum(fall, 50 * (ends[0] - ends[1]).abs()).nan_to_num().clamp(1e-3, 1e30)
        nodes, weights = (along_nodes(part, span) for part in _GRADED_RULE)
        rate = torch.log1p(fall.clamp(max=400))
        grown = torch.expm1(rate * nodes)
        return near + span * (grown / fall), weights * (rate / fall) * (grown + 1)


class Tails(NamedTuple):
    """The logs of the masses on each side of each edge."""

    below: Tensor
    above: Tensor

    @staticmethod
    def of(log_shares: Tensor) -> "Tails":
        """A scan by doubling: `logcumsumexp` has no usable second or forward-mode derivative."""
        logs = torch.stack([log_shares, log_shares.flip(0)], 1)
        nothing = torch.full_like(logs, log_zero(logs.dtype))
        sums, reach = torch.cat([nothing[:1], logs]), 1
        while reach < len(logs):
            sums = _log_add(sums, torch.cat([nothing[:reach], sums[:-reach]]))
            reach *= 2
        return Tails(sums[:, 0], sums[:, 1].flip(0))

    def at(self, edge: Tensor, upper: Tensor) -> Tensor:
        return torch.where(upper, self.above.gather(0, edge), self.below.gather(0, edge))


def _log_add(first: Tensor, second: Tensor) -> Tensor:
    """`logaddexp` has a NaN second derivative where its arguments are far apart."""
    return torch.stack([first, second]).logsumexp(0)
