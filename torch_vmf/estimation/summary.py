"""Summary statistics and confidence cones, of directions and of axes."""

import math
import numbers
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.gradients import limit_derivatives
from .._tensors.geometry import across, dot, root, signed, unit, with_rank
from .._tensors.precision import result_dtype
from .axis import principal_axes, weight_shares
from .data import ArrayLike, Points, as_points, chunks, read_shard
from .degrees import degrees_of, scatter_degrees, subsamples
from .quantile import f_quantile
from .ranks import Ranks
from .resultant import Resultant, resultant
from .sparse import SparseRows, without_empty_columns
from .uniformity import bingham_test

_NO_DERIVATIVE = "the default cone has no derivative in the weights: detach them"
_UNEVEN = "the default cone of points that scatter unequally has no derivative: detach x"


class Summary:
    """What `summarize` returns. Each statistic has the sample's batch shape."""

    def __init__(self, sample: Resultant, degrees: Tensor, dtype: torch.dtype) -> None:
        self._sample, self._degrees, self._dtype = sample, degrees, dtype

    def __repr__(self) -> str:
        names = "mean_direction", "mean_resultant_length", "standard_error", "uniformity_pvalue"
        return _listing(self, names)

    @property
    def mean_direction(self) -> Tensor:
        """The direction of the mean; the first axis where that is zero."""
        return self._sample.direction.to(self._dtype)

    @property
    def mean_resultant_length(self) -> Tensor:
        """R, the length of the mean. It is 0 for balanced points, and near 1 for tight ones."""
        return self._sample.length.to(self._dtype)

    @property
    def standard_error(self) -> Tensor:
        """sqrt(mean(sin^2) / (n R^2)), of the mean direction in radians.

        It is infinite where R = 0, and for a single point.
        """
        _, length, _, sine_square, size = self._sample
        error = root(sine_square / size) / length
        return error.masked_fill((length == 0) | (size <= 1), math.inf).to(self._dtype)

    @property
    def uniformity_pvalue(self) -> Tensor:
        """Rayleigh's test, of d n R^2 against chi-square with d degrees of freedom."""
        direction, length, _, _, size = self._sample
        half_dim = torch.full_like(length, direction.shape[-1] / 2)
        return torch.special.gammaincc(half_dim, half_dim * size * length**2).to(self._dtype)

    def cone(self, level: float = 0.95, *, asymptotic: bool = False) -> Tensor:
        """The half-angle, in radians, of a confidence cone about `mean_direction`.

        It is pi, the whole sphere, where the data fix no direction or are a single point.

        Args:
            level: how often the cone is to hold the true direction.
            asymptotic: whether to give the textbook cone. The default allows for the scatter being
                estimated, as Student's interval does, and for its being unequal in different
                directions. The textbook cone is too narrow in both cases.
        """
        _check_level(level)
        direction, length, gap, sine_square, size = self._sample
        tangents = torch.full_like(size, direction.shape[-1] - 1)
        if asymptotic:
            reach = f_quantile(float(level), tangents, math.inf * tangents) / size
        else:
            # The quantile has no derivative in its degrees of freedom.
            count = limit_derivatives((size - 1).masked_fill(size <= 1, 1), 0, _NO_DERIVATIVE)
            reach = f_quantile(float(level), self._degrees, self._degrees * count) / count
            if (self._degrees % 1 != 0).any():  # Whole degrees do not move with the points.
                sine_square = limit_derivatives(sine_square, 0, _UNEVEN)
        # The mean could be zero if its error reaches that far, across the mean or along it.
        along = gap * (1 + length) - sine_square
        fixed = (reach * torch.maximum(sine_square, along) < length**2) & (size > 1)
        sine = root(torch.where(fixed, reach * sine_square, 0)) / torch.where(fixed, length, 1)
        return torch.where(fixed, sine.asin(), math.pi).to(self._dtype)


def summarize(x: ArrayLike, weights: ArrayLike | None = None) -> Summary:
    """The mean direction of unit vectors, its confidence cone, and a test of uniformity.

    Args:
        x: unit vectors of shape (n, ..., d): a tensor, an array, a DataFrame or a sparse matrix.
        weights: relative weights of shape (n, ...). Weighted points count as
            sum(w)^2 / sum(w^2) equal ones, so the weights' scale does not matter.

    Example:
        >>> summary = summarize(torch.tensor([[0.6, 0.8], [0.8, 0.6], [0.28, 0.96]]))
        >>> summary.mean_direction, summary.cone().rad2deg().round()
        (tensor([0.5799, 0.8147]), tensor(55.))
    """
    shard = read_shard(x, weights, Ranks())
    sample = resultant(shard)
    return Summary(sample, scatter_degrees(shard.x, shard.weights, sample), shard.dtype)


class _AxisError(NamedTuple):
    """Variances of one point's influence."""

    turn: Tensor  # on the axis, summed over the directions in which it can turn
    gap: Tensor  # on the gap between the top two eigenvalues, relative to that gap
    degrees: Tensor  # of freedom, of the turn


class AxialSummary:
    """What `summarize_axes` returns. Each statistic has the sample's batch shape.

    Attributes:
        axis: the top eigenvector of the scatter matrix E[xx'], signed so that its largest
            coordinate is positive.
        eigenvalues: all d of that matrix, largest first. They sum to 1.
        uniformity_pvalue: Bingham's test, of whether those eigenvalues are equal.
    """

    def __init__(
        self, axis: Tensor, eigenvalues: Tensor, error: _AxisError, size: Tensor, dtype: torch.dtype
    ) -> None:
        self.axis, self.eigenvalues = axis.to(dtype), eigenvalues.to(dtype)
        test = bingham_test(eigenvalues.square().sum(-1), size, axis.shape[-1])
        self.uniformity_pvalue = test.pvalue.to(dtype)
        self._error, self._size = error, size

    def __repr__(self) -> str:
        return _listing(self, ("axis", "eigenvalues", "uniformity_pvalue"))

    def cone(self, level: float = 0.95) -> Tensor:
        """The half-angle, in radians, of a confidence cone about `axis`.

        It is pi / 2, which holds every axis, where the data fix none or are a single point.

        Args:
            level: how often the cone is to hold the true axis.
        """
        _check_level(level)
        turn, gap, degrees = self._error
        count = (self._size - 1).masked_fill(self._size <= 1, 1)
        reach = f_quantile(float(level), degrees, degrees * count) / count
        sine = 2 * (reach * turn).sqrt()  # of twice the angle, as for any eigenvector
        # If the gap's error reaches zero, the second axis could be the first.
        fixed = (sine < 1) & (reach * gap < 1) & (self._size > 1)
        return torch.where(fixed, sine.asin() / 2, math.pi / 2).to(self.axis.dtype)


@torch.no_grad()
def summarize_axes(x: ArrayLike, weights: ArrayLike | None = None) -> AxialSummary:
    """The principal axis of unit vectors, its confidence cone, and a test of uniformity.

    Here x and -x are the same observation. The results have no gradient.

    Args:
        x: unit vectors of shape (n, ..., d), in any form that `summarize` takes.
        weights: relative weights of shape (n, ...), as for `summarize`.

    Example:
        >>> x = torch.tensor([[0.6, 0.8], [-0.8, -0.6], [0.28, 0.96], [-0.6, -0.8]])
        >>> summary = summarize_axes(x)
        >>> summary.axis, summary.cone().rad2deg().round()
        (tensor([0.5864, 0.8100]), tensor(30.))
    """
    points = as_points(x)
    dim, columns = points.shape[-1], None
    if isinstance(points, SparseRows):
        columns, (points,) = without_empty_columns(points)
    shares = weight_shares(weights, points, event_rank=1)[..., 0]
    _, values, axes = principal_axes(points, weights)
    values, axis = values.clamp(min=0), signed(unit(axes[..., -1]))
    size = (1 / shares.square().sum(0)).expand(axis.shape[:-1])
    error = _error_of_axis(points, shares, size, values, axes, dim)
    if columns is not None:
        axis = axis.new_zeros((*axis.shape[:-1], dim)).index_copy(-1, columns, axis[..., :-1])
    eigenvalues = torch.nn.functional.pad(values.flip(-1), (0, dim - values.shape[-1]))
    return AxialSummary(axis, eigenvalues, error, size, result_dtype(points.dtype))


_SHORTEST_AXIS = 1e-9  # Few points give axes as long as their spread, and rounding gives others.


def _error_of_axis(
    x: Points, shares: Tensor, size: Tensor, values: Tensor, axes: Tensor, dim: int
) -> _AxisError:
    """To first order, x turns the top axis v towards axis j by (x . v) (x . v_j) / (l - l_j)."""
    top, others = unit(axes.mT[..., -1:, :]), axes.mT[..., :-1, :]
    others = others / others.norm(dim=-1, keepdim=True).clamp(min=_SHORTEST_AXIS)
    gaps = values[..., -1:] - values[..., :-1]
    gaps = gaps.clamp(min=torch.finfo(gaps.dtype).eps)
    vectors = torch.cat([top, across(others, top)], -2)

    def turns(cosines: Tensor, gaps: Tensor) -> Tensor:
        return cosines[..., :1] * cosines[..., 1:] / gaps

    turn, gap = torch.zeros_like(size), torch.zeros_like(size)
    for rows, chunk in chunks(x, scratch=size.numel() * x.shape[-1]):
        points = with_rank(unit(chunk.to_dense()), shares.dim() + 1)
        cosines = dot(points[..., None, :], vectors)
        turn += (shares[rows] * turns(cosines, gaps).square().sum(-1)).sum(0)
        widening = (cosines[..., :1] ** 2 - cosines[..., -1:] ** 2) / gaps[..., -1:] - 1
        gap += (shares[rows] * widening.square().sum(-1)).sum(0)
    degrees = size.new_full(size.shape, dim - 1)
    if dim > 2 and len(x) >= 3:
        for members, some, [(points, chosen)] in subsamples([(x, shares, size)], vectors):
            influences = turns(points @ some.mT, gaps.reshape(size.numel(), 1, -1)[members])
            degrees.view(-1)[members] = degrees_of(influences, chosen, dim - 1)
    return _AxisError(turn, gap, degrees)


def _listing(summary: object, names: tuple[str, ...]) -> str:
    lines = "".join(f"    {name}={getattr(summary, name)},\n" for name in names)
    return f"{type(summary).__name__}(\n{lines})"


def _check_level(level: float) -> None:
    if not isinstance(level, numbers.Real) or not 0 < level < 1:
        raise ValueError(f"level must be a number between 0 and 1, but is {level!r}")
