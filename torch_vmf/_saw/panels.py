"""Panels of y: Chebyshev series on them, searching them, and examining and splitting them.

These are ops, or the compiler would trace their arithmetic anew in every round. Ops take tensors,
so they get `Panels` stacked along a first axis. Entries and values run along the first axis too.
"""

import math
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.polynomial import chebyshev
from torch import Tensor
from torch.nn.functional import logsigmoid

from .._backends.tables import along_nodes
from .._core.op import Op, Scalars, mapped_first
from .._symmetric.marginal import log_uniform, log_zero, y_limit
from .._tensors.precision import constant

_DEGREE = 16
CHEBYSHEV_NODES = _DEGREE + 1


def _flat(*matrices: np.ndarray) -> tuple[float, ...]:
    return tuple(np.vstack(matrices).ravel().tolist())


_POINTS = chebyshev.chebpts2(CHEBYSHEV_NODES)  # on [-1, 1], with both ends
_SERIES = np.linalg.inv(chebyshev.chebvander(_POINTS, _DEGREE))  # a coefficient in each row
_INTEGRAL = chebyshev.chebint(_SERIES, lbnd=-1, scl=0.5)

_UNIT_POINTS = _flat((_POINTS + 1) / 2)
LAST_TWO = _flat(_SERIES[-2:])
MEAN_AND_LAST_TWO = _flat(_INTEGRAL.sum(0), _SERIES[-2:])  # The mean is Clenshaw and Curtis's.
# A term of degree n bulges by up to about (n / 8)^2 of its coefficient between two nodes.
BULGES = _flat((np.arange(2, CHEBYSHEV_NODES)[:, None] / 8) ** 2 * _SERIES[2:])
# The zeros give the density as many terms as its integral.
DENSITY_AND_INTEGRAL = _flat(_SERIES, np.zeros(CHEBYSHEV_NODES), _INTEGRAL)


def chebyshev_nodes(start: Tensor, end: Tensor) -> Tensor:
    """Along a new first axis."""
    return start.lerp(end, along_nodes(_UNIT_POINTS, start))


def flatten_nodes(values: Tensor) -> Tensor:
    """`values.flatten(0, 1)`, which torch 2.11 cannot export if a later axis is dynamic."""
    return values.flatten().view(values.size(0) * values.size(1), *values.shape[2:])


def weighted_sums(matrix: tuple[float, ...], values: Tensor) -> Tensor:
    """Weighted sums over the first axis, one for each row of the matrix."""
    weights = constant(matrix, values).view(-1, CHEBYSHEV_NODES)
    if values.dtype != torch.float64:  # Autocast and TF32 would round a matrix product.
        return (weights[(..., *[None] * (values.dim() - 1))] * values).sum(1)
    return torch.mm(weights, values.flatten(1)).view(len(weights), *values.shape[1:])


_MANY_VALUES = 4096  # From here on, bisection by whole tensors beats a CPU's `searchsorted`.


def search(table: Tensor, values: Tensor) -> Tensor:
    """For each value, the last of its row's ascending entries below it, short of the very last."""
    return Search.apply(table.detach(), values.detach())


class RowsLastOp(Op):
    """Its tensors have their rows from axis `rows_from` on, and vmap's axis becomes the first."""

    rows_from: ClassVar[int] = 1

    @classmethod
    def vmap(cls, info: Any, axes: Any, *args: Any) -> tuple[Any, int]:
        count, size = len(cls.event_ranks), info.batch_size
        pairs = zip(args[:count], axes, strict=False)
        mapped = [mapped_first(arg, axis, size).movedim(0, cls.rows_from) for arg, axis in pairs]
        return cls.registered(*mapped, *args[count:]), cls.rows_from


class Search(RowsLastOp, name="_angle_quadrature_lookup_Search"):
    table: Scalars
    values: Scalars

    def forward(self) -> Tensor:
        table, values = self.table, self.values
        if table.is_cpu and table[0].numel() == 1 and values.numel() > _MANY_VALUES:
            return _bisect(table.flatten(), values.flatten()).view(values.shape)
        by_row = (tensor.movedim(0, -1).contiguous() for tensor in (table[1:-1], values))
        return torch.searchsorted(*by_row).movedim(-1, 0).contiguous()

    def fake(self) -> Tensor:
        return self.values.new_empty(self.values.shape, dtype=torch.int64)


def _bisect(entries: Tensor, values: Tensor) -> Tensor:
    """Without the branches that a CPU mispredicts in `searchsorted`."""
    index, count = torch.zeros_like(values, dtype=torch.int32), len(entries) - 1
    while half := count // 2:
        index.add_(entries[half:].index_select(0, index) < values, alpha=half)
        count -= half
    return index.long()


_DERIVATIVE_TOLERANCE = _ROUGHNESS_TOLERANCE = 1e-9
_LOG_NARROW = math.log(1e-2)  # of the width of a peak
_NEAR_BY = 1e-3  # in cos(theta)
_UNIT_JUMP = 0.03  # about the least that a jump of 1 leaves in the last two coefficients
_HUGE = 1e30  # It stands for infinity in a matrix product, also in float32.


class Panels(NamedTuple):
    """Intervals of y. Each field has shape (count, *rows)."""

    start: Tensor
    end: Tensor
    log_mass: Tensor
    log_error: Tensor
    log_roughness: Tensor  # the error relative to the density near by, however light the panel is

    def log_relative_width(self, dim: int) -> Tensor:
        """Log of each panel's width over that of a peak."""
        return ((self.end - self.start).clamp(min=1 / _HUGE) * math.sqrt(dim)).log()

    def excess(self, dim: int, tolerance: float | None) -> Tensor:
        """Log of each panel's error over what is allowed, or without a tolerance its roughness."""
        eps = torch.finfo(self.start.dtype).eps
        if tolerance is None:
            excess = self.log_roughness - math.log(max(_ROUGHNESS_TOLERANCE, 100 * eps))
        else:
            excess = self.log_error - self._log_allowed_error(dim, tolerance)
        # The nodes of the pieces of a narrower panel would round to each other.
        return excess.where(self.end - self.start > 500 * eps * (1 + self.start.abs()), -math.inf)

    def _log_allowed_error(self, dim: int, tolerance: float) -> Tensor:
        # A derivative divides a panel's error by its width. Near a kink or an edge, which is where
        # panels are narrow, the series understates that error.
        log_width, eps = self.log_relative_width(dim), torch.finfo(self.start.dtype).eps
        wide, narrow = (math.log(max(least, _DERIVATIVE_TOLERANCE)) for least in (tolerance, eps))
        for_derivatives = torch.where(log_width < _LOG_NARROW, log_width + narrow, log_width + wide)
        for_mass = for_derivatives.clamp(max=math.log(tolerance)) + self.log_mass.logsumexp(0)
        square = log_square_versine(self.end)
        for_variance = (self.log_mass + square).logsumexp(0) - square + math.log(1e3 * tolerance)
        return torch.minimum(for_mass, for_variance)


def log_square_versine(y: Tensor) -> Tensor:
    """Up to a constant. With this weight, a tail of next to no mass can decide the variance."""
    return 2 * logsigmoid(2 * y)


def even_steps(low: float, high: float, count: int) -> tuple[float, ...]:
    return tuple(low + (high - low) * n / count for n in range(count + 1))


def nodes(pieces: Tensor, relative_tails: bool) -> Tensor:
    """Chebyshev's points in each piece, and for `relative_tails` one a little nearer the mode."""
    start, end = pieces
    inside = chebyshev_nodes(start, end)
    if not relative_tails:
        return inside
    near_by = (start.tanh() - _NEAR_BY).clamp(min=-1).atanh().minimum(start)
    return torch.cat([inside, near_by.clamp(min=-y_limit(start.dtype))[None]])


class Split(RowsLastOp, name="_angle_quadrature_panels_Split"):
    """Cut the `count` panels of highest priority in each row into `parts`.

    It gives the panels that stay, the starts and ends of the new pieces, and their nodes.
    """

    panels: Scalars
    count: int
    parts: int
    relative_tails: bool
    dim: int
    tolerance: float | None
    outputs, rows_from = 3, 2

    def forward(self) -> tuple:
        panels, count = Panels(*self.panels), self.count
        # A row that is done splits wide panels with some mass, lest it narrow a kink down to noise.
        excess = panels.excess(self.dim, self.tolerance)
        size = (panels.end - panels.start).log() + panels.log_mass / 8
        order = torch.where(excess > 0, excess, size - size.amax(0)).argsort(0)
        stacked = self.panels.gather(1, order.expand_as(self.panels))
        start, end = stacked[:2, -count:]
        points = start.lerp(end, along_nodes(even_steps(0, 1, self.parts), start))
        pieces = torch.stack([points[:-1], points[1:]]).flatten(1, 2)
        return tuple(
            t.contiguous()
            for t in (stacked[:, :-count], pieces, nodes(pieces, self.relative_tails))
        )

    def fake(self) -> tuple:
        (fields, panels, *rows), new = self.panels.shape, self.count * self.parts
        points = CHEBYSHEV_NODES + self.relative_tails
        sizes = (fields, panels - self.count), (2, new), (points, new)
        return tuple(self.panels.new_empty(*size, *rows) for size in sizes)


class Examine(RowsLastOp, name="_angle_quadrature_panels_Examine"):
    """Panels from starts and ends, by the Chebyshev coefficients of the density on each."""

    pieces: Scalars
    y: Scalars
    profile: Scalars
    dim: int
    relative_tails: bool
    rows_from = 2

    def forward(self) -> Tensor:
        (start, end), y, dim, eps = self.pieces, self.y, self.dim, torch.finfo(self.y.dtype).eps
        profile = self.profile.clamp(min=log_zero(y.dtype))
        profile, near_by = profile[:CHEBYSHEV_NODES], profile[-1]
        uniform = log_uniform(y[:CHEBYSHEV_NODES], dim)
        logs = profile + uniform
        top, place = logs.max(0)
        # Splitting does not mend rounding, which grows with the terms that cancel in the logs.
        sine_term = uniform.gather(0, place[None])[0]
        noise = 4 * eps * ((top - sine_term).abs() + sine_term.abs() + 1)
        logs = logs.sub_(top).clamp_(min=-_HUGE)
        # A narrow peak can hide between the nodes. Its height is bounded by the curvature of the
        # log-density and, since the profile never rises, by the slope of the sine's term.
        width, hidden = end - start, weighted_sums(BULGES, logs).abs_().sum(0)
        hidden = torch.minimum(hidden, (dim - 1) * width / 10)

        density = logs.clamp_(min=-y_limit(y.dtype)).exp_()  # `exp` is slow where it underflows.
        sums = weighted_sums(MEAN_AND_LAST_TWO, density)
        mean, last = sums[0], sums[1:].abs().sum(0)
        error = (last - noise.clamp(max=1e-2)).clamp(min=0)
        log_mass, log_error = top + (mean * width).log(), top + hidden + (error * width).log()

        rough = torch.full_like(start, -math.inf)
        if self.relative_tails:
            rough = weighted_sums(LAST_TWO, profile.clamp(min=-_HUGE)).abs().sum(0)
            rough = (rough - 32 * eps * profile.abs().amax(0).clamp(max=_HUGE)).clamp(0, _UNIT_JUMP)
            rough = rough.log() + (profile[0] - near_by).clamp(max=0)
        return torch.stack(Panels(start, end, log_mass, log_error, rough)).contiguous()

    def fake(self) -> Tensor:
        return self.pieces.new_empty(len(Panels._fields), *self.pieces.shape[1:])
