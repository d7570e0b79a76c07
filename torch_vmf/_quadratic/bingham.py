"""The cumulants of xx' under exp(x'Bx) on the sphere, and so those of a rotation.

In B's eigenbasis, the log of the contour's integrand has the gradient R / 2 in B, where R is the
diagonal matrix of resolvents. Its derivative along a symmetric D is R D R / 2.
"""

import torch
from torch import Tensor

from .._backends.primitives import Real
from .._tensors.chunks import rows_per_chunk
from .contour import resolvent_moments, shares_and_resolvents
from .spectrum import QuadraticForm

SERIES_REACH = 5e-3  # Below this depth the series errs by less than the contour's rounding, 1e-15.


def moments(form: QuadraticForm, natural: Tensor) -> tuple[Tensor, Tensor]:
    return moments_and_saved(form, natural)[:2]


def moments_and_saved(form: QuadraticForm, natural: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The last result stacks the eigenvectors and the resolvents' second and first moments."""
    top, depths, axes = form.spectrum(natural)
    log, first, second = resolvent_moments(depths)
    if (is_small := depths[..., -1] < SERIES_REACH).any():
        log = near_uniform(depths).where(is_small, log)
    squares = first / first.sum(-1, keepdim=True)  # The entropy magnifies an error in the sum.
    mean = form.adjoint(axes * squares[..., None, :] @ axes.mT)
    return top + log, mean, torch.cat([axes, second, first[..., None, :]], -2)


def series(squares: Real, cubes: Real, fourths: Real, dim: Real) -> Real:
    """The log-normaliser of eigenvalues that add up to 0, from the sums of their powers.

    Its terms are the cumulants of x'Bx under the uniform distribution.
    """
    second = 1 / (dim * (dim + 2))
    third, fourth = 4 * second / (3 * (dim + 4)), 2 * second / ((dim + 4) * (dim + 6))
    higher = third * cubes + fourth * fourths
    return squares * (second - 2 * (dim + 3) * second * fourth * squares) + higher


def near_uniform(depths: Tensor) -> Tensor:
    mean = depths.mean(-1)
    centred = mean[..., None] - depths
    square = centred * centred
    sums = torch.stack([square, square * centred, square * square]).sum(-1)
    return series(sums[0], sums[1], sums[2], depths.shape[-1]) - mean


def covariance(form: QuadraticForm, natural: Tensor, direction: Tensor) -> Tensor:
    return covariance_from_saved(form, moments_and_saved(form, natural)[2], direction)


def covariance_from_saved(form: QuadraticForm, saved: Tensor, direction: Tensor) -> Tensor:
    dim = saved.shape[-1]
    axes, second, first = saved[..., :dim, :], saved[..., dim:-1, :], saved[..., -1, :]
    return covariance_from_moments(form, axes, first, second, direction)


def covariance_from_moments(
    form: QuadraticForm, axes: Tensor, first: Tensor, second: Tensor, direction: Tensor
) -> Tensor:
    change = _in_eigenbasis(form.matrix(direction), axes)
    result, diagonal = second / 2 * change, change.diagonal(0, -2, -1)[..., None, :]
    lower = (square_covariance(first, second)[..., 1:, :] * diagonal).sum(-1)
    # The squares sum to 1. The top one's own formula cancels where it is near 1.
    result.diagonal(0, -2, -1).copy_(torch.cat([-lower.sum(-1, keepdim=True), lower], -1))
    return form.adjoint(axes @ result @ axes.mT)


def square_covariance(first: Tensor, second: Tensor) -> Tensor:
    """The covariance matrix of x^2 in the eigenbasis, from the moments of the resolvents."""
    between_nodes = (second - first[..., None] * first[..., None, :]) / 4
    return between_nodes + (second.diagonal(0, -2, -1) / 2).diag_embed()


def third_cumulant(form: QuadraticForm, natural: Tensor, first: Tensor, second: Tensor) -> Tensor:
    _, depths, axes = form.spectrum(natural)
    shares, resolvents = shares_and_resolvents(depths)
    one, two = (_in_eigenbasis(form.matrix(d), axes)[..., None, :, :] for d in (first, second))
    one, two = torch.broadcast_tensors(one, two)
    # From here on the axes are (..., node, row, column), with as many nodes as there is room for.
    shares, rows = shares[..., None, None], resolvents.mT[..., None, :]
    squares = (shares * rows).sum(-3, keepdim=True).real / 2
    result = torch.zeros_like(one[..., 0, :, :])
    count = rows_per_chunk(16 * max(1, one.numel()), one.device)
    for share, row in zip(shares.split(count, -3), rows.split(count, -3), strict=True):
        a, b, centred = row.mT * one, row.mT * two, row / 2 - squares
        # The derivatives of the log of a node's share, along each direction and along both.
        alpha, beta = (_total(centred * d.diagonal(0, -2, -1)[..., None, :]) for d in (one, two))
        both = alpha * beta + _total(a * b.mT) / 2
        term = (a @ b + b @ a + alpha * b + beta * a) * row / 2
        result += (share * (term + (both * centred)[..., 0, :].diag_embed())).real.sum(-3)
    return form.adjoint(axes @ result @ axes.mT)


def _in_eigenbasis(direction: Tensor, axes: Tensor) -> Tensor:
    """A multiple of the identity changes no cumulant. This one leaves nothing large to cancel."""
    turned = axes.mT @ direction @ axes
    turned.diagonal(0, -2, -1).sub_(turned[..., 0, :1].clone())
    return turned


def _total(matrices: Tensor) -> Tensor:
    return matrices.sum((-2, -1), keepdim=True)
