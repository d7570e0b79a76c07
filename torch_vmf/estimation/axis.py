"""The scatter matrix of weighted unit vectors, and the likeliest Watson distribution."""

from typing import Literal, TypeAlias

import torch
from torch import Tensor

from .._core.gradients import forbid_derivative
from .._core.numerics import find_root
from .._symmetric.normalizer import term, terms
from .._tensors.geometry import broadcast_shape, unit, with_rank
from .._tensors.precision import in_float64
from .._tensors.stop_gradient import stop_gradient
from .data import ArrayLike, Points, chunks, joint_batch, largest_weight, read_weights, refuse
from .natural import FitNatural
from .ranks import Ranks
from .sparse import SparseRows


def weight_shares(weights: ArrayLike | None, x: Points, event_rank: int) -> Tensor:
    """Weights that sum to 1 along the first axis, with every axis of the batch and of an event.

    They broadcast against `with_rank(x, shares.dim())`.
    """
    given = read_weights(weights, x)
    batch = joint_batch(x, given, event_rank)
    given = with_rank(given / largest_weight(given, Ranks()), len(batch) + 1)  # against overflow
    return (given / given.sum(0))[(..., *[None] * event_rank)]


def mean_and_scatter(x: Points, weights: ArrayLike | None) -> tuple[Tensor, Tensor]:
    """E[x] and E[xx'] in the widest dtype, for points of shape (n, ..., d)."""
    shares = weight_shares(weights, x, event_rank=1)
    mean = scatter = shares.new_zeros(())
    for rows, chunk in chunks(x, scratch=broadcast_shape(shares.shape[1:], x.shape[1:]).numel()):
        points = with_rank(unit(chunk.to_dense()), shares.dim())
        weighted = shares[rows] * points
        mean = mean + weighted.sum(0)
        scatter = scatter + weighted.movedim(0, -1) @ points.movedim(0, -2)
    return mean, scatter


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


def fit_axis(x: Points, weights: ArrayLike | None, shape: Shape) -> tuple[Tensor, Tensor]:
    """The axis is the scatter matrix's top eigenvector for poles, and its last for a girdle."""
    if shape not in ("bipolar", "girdle", None):
        raise ValueError(f'shape must be "bipolar", "girdle" or None, but is {shape!r}')
    dim = x.shape[-1]
    if len(x) < dim and shape != "bipolar":
        raise ValueError(_ONE_PLANE)
    matrix, values, axes = principal_axes(x, weights)
    top, last = values[..., -1], values[..., 0]
    if shape != "girdle":
        refuse(1 - top < (dim - 1) * _LEAST_SPREAD, _ONE_AXIS)
        axis, k = unit(axes[..., -1]), _concentration(top, dim).clamp(min=0)
    if shape != "bipolar":
        refuse(last < _LEAST_SPREAD, _ONE_PLANE)
        normal, negative = axes[..., 0], _concentration(last, dim).clamp(max=0)
    if shape == "girdle":
        axis, k = normal, negative
    elif shape is None and dim > 2:  # On the circle, the two are the same distribution.
        # At its maximum, the mean log-likelihood is the divergence from the uniform distribution.
        is_girdle = term("kl", negative, dim, family="watson") > term("kl", k, dim, family="watson")
        axis, k = normal.where(is_girdle[..., None], axis), negative.where(is_girdle, k)

    axis = signed(axis)
    source, message = matrix[..., 0, :1], FitNatural.no_derivative
    return forbid_derivative(axis, source, message), forbid_derivative(k, source[..., 0], message)


def signed(axis: Tensor) -> Tensor:
    """The end of an axis whose largest coordinate is positive."""
    return axis * axis.gather(-1, axis.abs().argmax(-1, keepdim=True)).sign()


def principal_axes(x: Points, weights: ArrayLike | None) -> tuple[Tensor, Tensor, Tensor]:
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
        scatter = mean_and_scatter(x, weights)[1]
        values, axes = in_float64(torch.linalg.eigh, scatter)
        return scatter, values, axes
    shares = weight_shares(weights, x, event_rank=1)
    rows = (shares.sqrt() * with_rank(unit(x[0:count].to_dense()), shares.dim())).movedim(0, -2)
    gram = rows @ rows.mT  # It is smaller than the scatter matrix, and has its eigenvalues.
    values, vectors = in_float64(torch.linalg.eigh, gram)
    return gram, values, stop_gradient(rows).mT @ vectors


def _concentration(target: Tensor, dim: int) -> Tensor:
    """The k at which cos^2(theta) has this mean, within the bounds of Sra and Karp (2013)."""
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
