"""Means of functions of the angle. Each function here stacks its results along a first axis."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._ops.tails.formulas import from_t
from ..._torch_internals import can_read_values
from ..density import log_sine, log_zero
from .table import Table

_CLOSE_KL = 1e-3  # Below this divergence from the uniform law, plain means lose too many digits.


class _Nodes(NamedTuple):
    y: Tensor
    weights: Tensor  # probabilities
    log_uniform_weights: Tensor
    log_ratio: Tensor  # the law's density over the uniform one

    def mean(self, values: Tensor) -> Tensor:
        return (self.weights * values).sum(0)


class _NearlyUniform(NamedTuple):
    """A rule for the uniform law. Means of differences from that law keep their digits."""

    applies: Tensor
    weights: Tensor
    log_ratio: Tensor


def cosine_moments(table: Table) -> Tensor:
    """The fields of `Moments`."""
    nodes = _nodes(table)
    cosine, versine = -nodes.y.tanh(), 2 * torch.sigmoid(2 * nodes.y)
    mean, gap = nodes.mean(cosine), nodes.mean(versine)
    near = _nearly_uniform(nodes, nodes.mean(nodes.log_ratio))
    if near is not None:
        excess = near.log_ratio.expm1()
        excess = excess - (near.weights * excess).sum(0)  # This mean is 0 but for rounding.
        mean = (near.weights * cosine * excess).sum(0).where(near.applies, mean)
    across = nodes.mean((2 * log_sine(nodes.y)).exp()) / (table.dim - 1)
    return torch.stack([mean, gap, nodes.mean((versine - gap).square()), across])


def kl_to_uniform(table: Table) -> Tensor:
    nodes = _nodes(table)
    kl = nodes.mean(nodes.log_ratio)
    near = _nearly_uniform(nodes, kl)
    if near is not None:
        x = near.log_ratio
        series = x.square() * (1 / 2 + x * (1 / 3 + x * (1 / 8 + x * (1 / 30 + x / 144))))
        excess = torch.where(x.abs() < 0.01, series, x * x.exp() - x.expm1())
        kl = (near.weights * excess).sum(0).where(near.applies, kl)
    return kl[None]


def mean_and_variance(table: Table, variable: int) -> Tensor:
    nodes = _nodes(table)
    values = from_t(nodes.y.exp(), variable)
    mean = nodes.mean(values)
    return torch.stack([mean, nodes.mean((values - mean).square())])


def mean_log_sine(table: Table) -> Tensor:
    nodes = _nodes(table)
    return nodes.mean(log_sine(nodes.y))[None]


def _nodes(table: Table) -> _Nodes:
    rule = table.panel_rule()
    y, log_weights = rule.y.flatten(0, 1), rule.log_weights.flatten(0, 1)
    profile = table.profile.differentiable(-y.tanh()).clamp(min=log_zero(y.dtype))
    # At a large concentration `log_total` is rounded coarsely, so normalise once more.
    log_ratio = profile - table.partition.log_total
    log_ratio = log_ratio - (log_ratio + log_weights).logsumexp(0)
    # Below the clamp the weight is 0, and derivatives overflow.
    return _Nodes(y, (log_ratio + log_weights).exp(), log_weights, log_ratio.clamp(min=-1e4))


def _nearly_uniform(nodes: _Nodes, kl: Tensor) -> _NearlyUniform | None:
    """None if it is known to apply to no row."""
    applies = kl < _CLOSE_KL
    if can_read_values(applies) and not applies.any():
        return None
    covered = nodes.log_uniform_weights.logsumexp(0)
    applies = applies & (covered.abs() < max(1e-10, 100 * torch.finfo(kl.dtype).eps))
    weights = (nodes.log_uniform_weights - covered).exp()
    return _NearlyUniform(applies, weights, (nodes.log_ratio + covered).clamp(max=60))
