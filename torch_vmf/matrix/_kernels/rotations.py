"""The law on rotations, as a Bingham law of unit quaternions: tr(F'R(q)) = q'Bq, B linear in F.

Its normaliser is the inverse Laplace transform of det(z - B)^(-1/2) at 1. With B's top eigenvalue
taken out, every singularity is on the negative axis, and one Talbot contour serves every F. The
derivatives are products of resolvents under the same integral, so ties need no care.
"""

import functools

import numpy as np
import torch
from torch import Generator, Tensor

from .limits import check_singular_values
from .newton import check_spread, match_mean
from .rejection import first_accepted, owners

_NODES = 16  # in the upper half plane; the others are their conjugates
_HUGE = 1e300  # B must not overflow before the limit is checked.


@functools.cache
def _constants(device: torch.device) -> list[Tensor]:
    """The linear map from F to B, and the nodes and weights of the contour."""
    # For q = (v, w): R = (w^2 - v'v) I + 2 v v' + 2 w [v]x.
    eye, axes = np.eye(3), np.eye(3, 4)
    basis = np.multiply.outer(eye, np.diag([-1, -1, -1, 1])) + 2 * np.einsum(
        "ia,jb->ijab", axes, axes
    )
    basis[..., :3, 3] -= 2 * np.cross(eye[:, None], eye)
    basis = (basis + basis.swapaxes(2, 3)).reshape(9, 16) / 2

    # The contour of Trefethen, Weideman and Schmelzer (2006). Weights are scaled to be exact at 0.
    angle = (np.arange(_NODES) + 0.5) * np.pi / _NODES
    cot = 1 / np.tan(0.6407 * angle)
    nodes = 2 * _NODES * (0.5017 * angle * cot - 0.6122 + 0.2645j * angle)
    weights = np.exp(nodes) * (0.2645 - 0.5017j * (cot - 0.6407 * angle * (1 + cot**2)))
    weights /= (weights / nodes**2).real.sum()
    return [torch.tensor(array, device=device) for array in (basis, nodes, weights)]


def _bingham(matrix: Tensor) -> Tensor:
    return (matrix.flatten(-2) @ _constants(matrix.device)[0]).unflatten(-1, (4, 4))


def _adjoint(form: Tensor) -> Tensor:
    """The adjoint of `_bingham`, and four times its inverse. It maps q q' to R(q)."""
    return (form.flatten(-2) @ _constants(form.device)[0].T).unflatten(-1, (3, 3))


def _rotation(quaternion: Tensor) -> Tensor:
    return _adjoint(quaternion[..., None] * quaternion[..., None, :])


def _eigen(natural: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """B's top eigenvalue, how far each eigenvalue is below it, and the eigenvectors."""
    values, axes = torch.linalg.eigh(_bingham(natural.clamp(-_HUGE, _HUGE)))
    check_singular_values((values[..., 3] + values[..., 2]) / 2)
    return values[..., 3], values[..., 3:] - values, axes


def _contour(depths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """E[exp(-sum depths q^2)], each node's share of it, and resolvents of shape (..., node, 4)."""
    _, nodes, weights = _constants(depths.device)
    shifted = nodes[:, None] + depths[..., None, :]
    # Two factors have a total argument in (0, 2 pi), so minus their product avoids the cut.
    roots = (shifted[..., :2] * shifted[..., 2:]).neg_().sqrt_()
    terms = -weights / (roots[..., 0] * roots[..., 1])
    total = terms.real.sum(-1)
    return total, terms * (1 / total[..., None]), shifted.reciprocal_()


def _average(shares: Tensor, matrices: Tensor) -> Tensor:
    return (shares[..., None, None] * matrices).real.sum(-3)


def _squares(shares: Tensor, resolvents: Tensor) -> Tensor:
    """E[q^2] along each eigenvector."""
    return (shares[..., None] * resolvents).sum(-2).real / 2


def nearest(matrix: Tensor) -> Tensor:
    return _rotation(torch.linalg.eigh(_bingham(matrix / 8)).eigenvectors[..., 3])  # no overflow


def moments(natural: Tensor) -> tuple[Tensor, Tensor]:
    top, depths, axes = _eigen(natural)
    total, shares, resolvents = _contour(depths)
    squares = _squares(shares, resolvents)
    squares = squares / squares.sum(-1, keepdim=True)  # Entropy multiplies this error by s.
    return top + total.log(), _adjoint(axes * squares[..., None, :] @ axes.mT)


class _Expansion:
    """The integrand near one B. Its log has gradient r / 2, with resolvent r and dr = r dB r."""

    def __init__(self, natural: Tensor) -> None:
        _, depths, self.axes = _eigen(natural)
        _, self.shares, resolvents = _contour(depths)
        self.r = resolvents.diag_embed()

    def along(self, direction: Tensor) -> tuple[Tensor, Tensor]:
        """r dB at each node, and the derivative of the log of the node's share."""
        form = self.axes.mT @ _bingham(direction) @ self.axes
        # A multiple of I changes no cumulant. This one leaves nothing large to cancel.
        form = form - form[..., 3:, 3:] * torch.eye(4, device=form.device)
        product = self.r.diagonal(0, -2, -1)[..., None] * form[..., None, :, :]
        return product, self.centred(_half_trace(product))

    def centred(self, scalars: Tensor) -> Tensor:
        return scalars - _average(self.shares, scalars)[..., None, :, :]

    def gradient(self, matrices: Tensor) -> Tensor:
        return _adjoint(self.axes @ _average(self.shares, matrices) @ self.axes.mT) / 2


def _half_trace(matrices: Tensor) -> Tensor:
    return matrices.diagonal(0, -2, -1).sum(-1)[..., None, None] / 2


def covariance(natural: Tensor, direction: Tensor) -> Tensor:
    near = _Expansion(natural)
    a, alpha = near.along(direction)
    return near.gradient(a @ near.r + alpha * near.r)


def third_cumulant(natural: Tensor, first: Tensor, second: Tensor) -> Tensor:
    near = _Expansion(natural)
    (a, alpha), (b, beta) = near.along(first), near.along(second)
    both = near.centred(alpha * beta + _half_trace(a @ b))
    return near.gradient((a @ b + b @ a + alpha * b + beta * a) @ near.r + both * near.r)


def draw(natural: Tensor, shape: list[int], generator: Generator) -> Tensor:
    """Rejection from an angular Gaussian (Kent, Ganeiber and Mardia 2018); 44% or more pass."""
    _, depths, axes = _eigen(natural.reshape(-1, 3, 3))
    # Any b in (0, 4] gives an envelope. The best solves sum 1 / (b + 2 depths) = 1.
    b = torch.ones_like(depths[:, :1])
    for _ in range(5):
        inverse = 1 / (b + 2 * depths)
        b = b + (inverse.sum(-1, keepdim=True) - 1) / inverse.square().sum(-1, keepdim=True)

    def propose(index: Tensor) -> tuple[Tensor, Tensor]:
        depth, width = depths[index], b[index]
        q = torch.empty_like(depth).normal_(generator=generator) * (width + 2 * depth).rsqrt()
        q = q / q.norm(dim=-1, keepdim=True)
        ratio = (width + 2 * (depth * q * q).sum(-1, keepdim=True)) / 4
        log_uniform = torch.empty_like(ratio).uniform_(generator=generator).log()
        kept = (log_uniform < 2 * (ratio.log() + 1 - ratio)).nonzero()[:, 0]
        return _rotation((axes[index[kept]] * q[kept, None]).sum(-1)), kept

    return first_accepted(propose, owners(natural, shape), natural.shape[-2:]).view(*shape, 3, 3)


def fit(mean: Tensor) -> Tensor:
    """Match E[q q'], in B's three lower eigenvalues with the top one held at 0."""
    values, axes = torch.linalg.eigh(_bingham(mean))
    target = (values + 1) / 4

    def lower_moments(lower: Tensor) -> tuple[Tensor, Tensor]:
        depths = -torch.nn.functional.pad(lower, (0, 1))
        _, shares, resolvents = _contour(depths - depths.amin(-1, keepdim=True))
        r = resolvents[..., :3]
        squares = _squares(shares, r)
        fourth = _average(shares, r[..., None] * r[..., None, :] / 4 + (r * r / 2).diag_embed())
        return squares, fourth - squares[..., None] * squares[..., None, :]

    start = (1 / target[..., 3:] - 1 / target[..., :3]) / 2
    lower = match_mean(lower_moments, target[..., :3], start)
    check_spread((lower[..., 2] - lower[..., 1] - lower[..., 0]) / 4)
    return _adjoint(axes[..., :3] * lower[..., None, :] @ axes[..., :3].mT) / 4
