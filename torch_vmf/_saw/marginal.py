"""The angle of a Saw law, by adaptive quadrature.

A call finds panels for each row of parameters without autograd (`partition`). It then
evaluates `log_g` once more at fixed nodes, and derivatives pass through that alone (`table`).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from .._core.gradients import nan_unless, replace_rows
from .._core.op import draw_uniform
from .._symmetric.density import differentiable_log_sine
from .._symmetric.marginal import Marginal, Moments, log_zero
from .._symmetric.tails import from_t
from .._tensors.geometry import broadcast_shape
from .._tensors.precision import to_widest
from .._tensors.torch_internals import can_read_values
from .draws import MANY_DRAWS, draw_y, pieces_a_panel, quantile
from .panels import CHEBYSHEV_NODES, flatten_nodes
from .partition import Partition, partition
from .profile import Profile, Scratch, by_chunks_of_rows
from .table import GRADED_NODES, PLAIN_NODES, Integrals

# Scratch, with room for a `log_g` of a few operations.
_NODE_BYTES = 128  # 16 tensors of float64
_PARTITION_BYTES = 2**16  # the nodes of one round, and the panels of enough rounds for a jump

Method = Callable[[Integrals, Tensor], Tensor]


class TabulatedMarginal(Marginal):
    """`dtype` is that of the results, which need no more accuracy than it has."""

    def __init__(self, profile: Profile, dim: int, dtype: torch.dtype) -> None:
        self.profile, self.dim, self.dtype = profile, dim, dtype

    def log_density_at_versine(self, versine: Tensor, offset: float) -> Tensor:
        """`offset` plus `log_density`, in the dtype of `versine`."""

        def method(table: Integrals, versine: Tensor) -> Tensor:
            cosine = (1 - to_widest(versine)).clamp(min=-1)
            return (table.weigh(cosine).log_density + offset).to(versine.dtype)

        return self._at(versine, method, nodes=1)

    def log_density(self, y: Tensor) -> Tensor:
        return self._at(y, lambda table, y: table.weigh(-y.tanh()).log_density, nodes=1)

    def tail(
        self, value: Tensor, dtype: torch.dtype, variable: int, upper: bool, log: bool
    ) -> Tensor:
        def method(table: Integrals, value: Tensor) -> Tensor:
            return _RelativeTails(table).tail(value, dtype, variable, upper, log)

        return self._at(value, method, GRADED_NODES, relative_tails=True)

    def quantile(self, mass: Tensor, dtype: torch.dtype, variable: int, upper: bool) -> Tensor:
        def method(table: Integrals, mass: Tensor) -> Tensor:
            mass, is_valid = replace_rows(mass, (mass >= 0) & (mass <= 1), 0, 0.5)
            return nan_unless(
                _RelativeTails(table).quantile(mass, dtype, variable, upper), is_valid
            )

        return self._at(mass, method, GRADED_NODES, relative_tails=True)

    def draw(self, shape: torch.Size, dtype: torch.dtype, generator: Generator | None) -> Tensor:
        k = self.profile.k
        are_many = math.prod(shape) >= MANY_DRAWS * k.numel()
        are_many = not isinstance(are_many, torch.SymBool) and are_many  # Asking would fix a size.

        def method(table: Integrals, u: Tensor) -> Tensor:
            return draw_y(table, u.clamp(min=torch.finfo(u.dtype).eps / 4), are_many).exp()

        nodes = CHEBYSHEV_NODES
        if are_many:
            nodes = PLAIN_NODES if self.profile.is_differentiated() else 1
        t = self._at(draw_uniform(shape, k, generator), method, nodes, interpolates=are_many)
        # A function of NaN has a NaN gradient even where the loss drops it, so stop that here.
        return t.where(~t.isnan(), math.nan) if self.profile.is_differentiated() else t

    def moments(self) -> Moments:
        return Moments(*self._means(cosine_moments).unbind())

    def mean(self, variable: int) -> Tensor:
        return self._means(lambda table: mean_and_variance(table, variable))[0]

    def variance(self, variable: int) -> Tensor:
        return self._means(lambda table: mean_and_variance(table, variable))[1]

    def mean_log_sine(self) -> Tensor:
        return self._means(mean_log_sine)[0]

    def kl_to_uniform(self) -> Tensor:
        return self._means(kl_to_uniform)[0]

    def _means(self, function: Callable[[Integrals], Tensor]) -> Tensor:
        nothing = self.profile.k.detach()[None][:0]
        return self._run(self.profile, nothing, lambda table, _: table.guarded(function(table)), 0)

    def _at(
        self,
        values: Tensor,
        method: Method,
        nodes: int,
        relative_tails: bool = False,
        interpolates: bool = False,
    ) -> Tensor:
        """`method` for values that broadcast against the rows. Those of a row share its table."""
        profile, rows = self.profile, self.profile.k.shape
        shape = broadcast_shape(values.shape, rows)
        leading = len(shape) - len(rows)
        shared = list(range(leading))
        if torch.jit.is_tracing():  # An axis of size 1 may be longer when the trace runs.
            profile = profile.expand(shape[leading:])
        else:
            shared += [leading + axis for axis, size in enumerate(rows) if size == 1]
        front = list(range(len(shared)))
        moved = values.expand(shape).movedim(shared, front)
        by_row = moved[None].flatten(0, len(shared))
        by_row = by_row.reshape(by_row.size(0), *profile.k.shape)

        def masked(table: Integrals, values: Tensor) -> Tensor:
            values, is_valid = replace_rows(values, ~values.isnan(), 0, 0.5)
            return nan_unless(method(table, values), is_valid)

        result = self._run(profile, by_row, masked, nodes, relative_tails, interpolates)
        return result.reshape_as(moved).movedim(front, shared).contiguous()

    def _run(
        self,
        profile: Profile,
        values: Tensor,
        method: Method,
        nodes: int,
        relative_tails: bool = False,
        interpolates: bool = False,
    ) -> Tensor:
        """`nodes` is how many points `log_g` is evaluated at for each value."""

        def evaluate(profile: Profile, values: Tensor, *fields: Tensor) -> Tensor:
            table = Integrals(profile, self.dim, relative_tails, Partition(*fields))
            result, is_resolved = method(table, values), table.partition.is_resolved
            if profile.is_valid is None and can_read_values(is_resolved) and is_resolved.all():
                return result
            return nan_unless(result, profile.is_valid, is_resolved)

        def partition_and_evaluate(profile: Profile, values: Tensor) -> Tensor:
            found = partition(profile, self.dim, self.dtype, relative_tails)
            panels, each = len(found.log_shares), GRADED_NODES if relative_tails else PLAIN_NODES
            each += 2 * pieces_a_panel(panels) if interpolates else 0
            scratch = Scratch(_NODE_BYTES * panels * each, _NODE_BYTES * nodes)
            return by_chunks_of_rows(evaluate, scratch, profile, values, *found)

        return by_chunks_of_rows(partition_and_evaluate, Scratch(_PARTITION_BYTES), profile, values)


class _RelativeTails(Marginal):
    """One chunk of rows, for `Marginal` to convert values to y and back."""

    def __init__(self, table: Integrals) -> None:
        self.table = table

    def log_tail(self, y: Tensor, upper: bool) -> Tensor:
        return self.table.log_cdf_or_survival(y, upper)

    def quantile_of_y(self, mass: Tensor, upper: bool) -> Tensor:
        return quantile(self.table, mass, upper)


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


def cosine_moments(table: Integrals) -> Tensor:
    """The fields of `Moments`."""
    nodes = _nodes(table)
    cosine, versine = -nodes.y.tanh(), 2 * torch.sigmoid(2 * nodes.y)
    mean, gap = nodes.mean(cosine), nodes.mean(versine)
    near = _nearly_uniform(nodes, nodes.mean(nodes.log_ratio))
    if near is not None:
        excess = near.log_ratio.expm1()
        excess = excess - (near.weights * excess).sum(0)  # This mean is 0 but for rounding.
        mean = (near.weights * cosine * excess).sum(0).where(near.applies, mean)
    across = nodes.mean((2 * differentiable_log_sine(nodes.y)).exp()) / (table.dim - 1)
    return torch.stack([mean, gap, nodes.mean((versine - gap).square()), across])


def kl_to_uniform(table: Integrals) -> Tensor:
    nodes = _nodes(table)
    kl = nodes.mean(nodes.log_ratio)
    near = _nearly_uniform(nodes, kl)
    if near is not None:
        x = near.log_ratio
        series = x.square() * (1 / 2 + x * (1 / 3 + x * (1 / 8 + x * (1 / 30 + x / 144))))
        excess = torch.where(x.abs() < 0.01, series, x * x.exp() - x.expm1())
        kl = (near.weights * excess).sum(0).where(near.applies, kl)
    return kl[None]


def mean_and_variance(table: Integrals, variable: int) -> Tensor:
    nodes = _nodes(table)
    values = from_t(nodes.y.exp(), variable)
    mean = nodes.mean(values)
    return torch.stack([mean, nodes.mean((values - mean).square())])


def mean_log_sine(table: Integrals) -> Tensor:
    nodes = _nodes(table)
    return nodes.mean(differentiable_log_sine(nodes.y))[None]


def _nodes(table: Integrals) -> _Nodes:
    rule = table.panel_rule()
    y, log_weights = flatten_nodes(rule.y), flatten_nodes(rule.log_weights)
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
