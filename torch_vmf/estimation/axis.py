"""The scatter matrix of weighted unit vectors, and the likeliest Watson distribution."""

import math
from collections.abc import Callable
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from .._core.gradients import finite_rows, forbid_derivative, nan_unless
from .._core.numerics import find_root
from .._symmetric.normalizer import term, terms
from .._tensors.geometry import broadcast_shape, signed, unit, with_rank
from .._tensors.precision import in_float64
from .._tensors.stop_gradient import stop_gradient
from .data import (
    ArrayLike,
    Points,
    chunks,
    joint_batch,
    largest_weight,
    read_weights,
    refuse,
    spoil,
)
from .natural import FitNatural
from .products import Chunk
from .ranks import Ranks
from .sparse import SparseRows


def weight_shares(
    weights: ArrayLike | None, x: Points, event_rank: int, checks: bool = True
) -> Tensor:
    """Weights that sum to 1 along the first axis, with every axis of the batch and of an event.

    They broadcast against `with_rank(x, shares.dim())`.
    """
    given = read_weights(weights, x, checks)
    batch = joint_batch(x, given, event_rank)
    given = given / largest_weight(given, Ranks(), checks)  # against overflow
    given = with_rank(given, len(batch) + 1)
    return (given / given.sum(0))[(..., *[None] * event_rank)]


def mean_and_scatter(
    x: Points,
    weights: ArrayLike | None,
    checks: bool = True,
    change: Callable[[Tensor], Tensor] = lambda points: points,
) -> tuple[Tensor, Tensor]:
    """E[x] and E[xx'] in the widest dtype, for points of shape (n, ..., d), after `change`."""
    shares = weight_shares(weights, x, 1, checks)
    shape = broadcast_shape(shares.shape[1:], x.shape[1:])
    mean = shares.new_full(shape, 0 if x.shape[0] else math.nan)
    scatter = mean[..., None].expand(*shape, shape[-1])
    for rows, chunk in chunks(x, scratch=shape.numel()):
        points, of_points = _directions(chunk, shares[rows], checks)
        points = change(points)
        weighted = of_points * points
        mean = mean + weighted.sum(0)
        scatter = scatter + weighted.movedim(0, -1) @ points.movedim(0, -2)
    return mean, scatter


def _directions(x: Chunk, shares: Tensor, checks: bool) -> tuple[Tensor, Tensor]:
    """Precise unit vectors of the shares' rank, and the shares, which take over any NaN."""
    points = with_rank(unit(x.to_dense()), shares.dim())
    if checks:
        return points, shares
    return points.nan_to_num(0), spoil(shares, ~points.sum(-1, keepdim=True).isnan())


Shape: TypeAlias = Literal["bipolar", "girdle"] | None

_LEAST_SPREAD = 5e-14  # the variance in one direction at |k| = 1e13, ten times the stated range
_LARGEST_MATRIX = 8192  # Its decomposition takes about a minute.
_MOST_STEPS = 40
_ONE_AXIS = (
    "x has only one point, or points that all lie on one axis, among its rows with weight, so "
    "there is no finite estimate of the concentration"
)
_ONE_PLANE = (
    "the points of x lie in a subspace of fewer than d dimensions, as fewer than d points do, so "
    'the likelihood of a girdle has no maximum. Pass shape="bipolar" to fit two poles.'
)


def fit_axis(
    x: Points, weights: ArrayLike | None, shape: Shape, checks: bool
) -> tuple[Tensor, Tensor]:
    """The axis is the scatter matrix's top eigenvector for poles, and its last for a girdle."""
    if shape not in ("bipolar", "girdle", None):
        raise ValueError(f'shape must be "bipolar", "girdle" or None, but is {shape!r}')
    dim = x.shape[-1]
    if len(x) < (1 if shape == "bipolar" else dim):
        if checks:
            raise ValueError(_ONE_PLANE)
        k = read_weights(weights, x, checks)
        k = k.new_full(joint_batch(x, k), math.nan)
        return k[..., None].expand(*k.shape, dim), k
    matrix, values, axes = principal_axes(x, weights, checks)
    top, last = values[..., -1], values[..., 0]
    lacks = top.isnan()
    if shape != "girdle":
        refuse(lacks := lacks | (1 - top < (dim - 1) * _LEAST_SPREAD), _ONE_AXIS, checks)
        axis, k = unit(axes[..., -1]), watson_concentration(top, lacks, dim).clamp(min=0)
    if shape != "bipolar":
        refuse(lacks := lacks | (last < _LEAST_SPREAD), _ONE_PLANE, checks)
        normal, negative = axes[..., 0], watson_concentration(last, lacks, dim).clamp(max=0)
    if shape == "girdle":
        axis, k = normal, negative
    elif shape is None and dim > 2:  # On the circle, the two are the same distribution.
        # At its maximum, the mean log-likelihood is the divergence from the uniform distribution.
        is_girdle = term("kl", negative, dim, family="watson") > term("kl", k, dim, family="watson")
        axis, k = normal.where(is_girdle[..., None], axis), negative.where(is_girdle, k)

    axis = signed(axis)
    axis, k = axis.masked_fill(lacks[..., None], math.nan), k.masked_fill(lacks, math.nan)
    source, message = matrix[..., 0, :1], FitNatural.no_derivative
    return forbid_derivative(axis, source, message), forbid_derivative(k, source[..., 0], message)


def principal_axes(
    x: Points, weights: ArrayLike | None, checks: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    """A matrix, its ascending eigenvalues and their axes.

    Fewer than d points give one axis each, whose length is the root of its eigenvalue.
    """
    count, dim = len(x), x.shape[-1]
    made_dense = count * dim if count < dim and isinstance(x, SparseRows) else 0
    if max(min(count, dim) ** 2, made_dense) > _LARGEST_MATRIX**2:
        raise ValueError(
            f"x has {count} points of dimension {dim}, which needs a dense matrix above the limit "
            f"of {_LARGEST_MATRIX} x {_LARGEST_MATRIX} entries"
        )
    if count >= dim:
        scatter = mean_and_scatter(x, weights, checks)[1]
        values, axes = _eigh(scatter)
        return scatter, values, axes
    points, shares = _directions(x[0:count], weight_shares(weights, x, 1, checks), checks)
    rows = (shares.sqrt() * points).movedim(0, -2)
    gram = rows @ rows.mT  # It is smaller than the scatter matrix, and has its eigenvalues.
    values, vectors = _eigh(gram)
    return gram, values, stop_gradient(rows).mT @ vectors


def _eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix with NaN gets eigenvalues of NaN, where torch would raise."""
    matrix, is_valid = finite_rows(matrix, 2)
    values, vectors = in_float64(torch.linalg.eigh, matrix)
    return nan_unless(values, is_valid, event_rank=1), vectors


def watson_concentration(target: Tensor, lacks: Tensor, dim: int) -> Tensor:
    """The k at which cos^2(theta) has this mean, within the bounds of Sra and Karp (2013)."""
    target = target.masked_fill(lacks, math.nan)  # which takes no steps
    rest, half = 1 - target, dim / 2
    scale = (target * half - 0.5) / (target * rest)
    low, high = scale * (1 + rest / (half - 0.5)), scale * (1 + 2 * target)
    start = scale * (1 + (1 + 8 * (half + 1) * target * rest / (half - 0.5)).sqrt()) / 2
    tolerance = torch.finfo(target.dtype).eps ** 0.5

    def newton(k: Tensor) -> tuple[Tensor, Tensor]:
        names = "cosine_square", "sine_square", "variance"
        along, across, variance = terms(names, k, dim, "watson")
        miss = torch.log(target / along * (across / rest))  # in the logit, which is nearly linear
        return miss * along * across / variance, miss.abs() < tolerance

    return find_root(newton, start, _MOST_STEPS, low - 1, high + 1)
