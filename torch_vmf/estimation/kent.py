"""Kent's maximum likelihood: Newton's method in the frame, the concentration and the ovalness.

In the frame's coordinates the log-likelihood of a point is k r_1 + ovalness r_2 - L(k, ovalness),
with r = (E[x_1], E[x_2^2 - x_3^2]). It is not concave in the frame, so the search starts from the
mean direction and from each axis of the scatter matrix, and keeps the best.
"""

import torch
from torch import Tensor

from .._core.op import Matrices, Op, Vectors
from .._core.validation import LARGEST_PARAMETER, is_in_range
from .._quadratic import kent
from .._quadratic.contour import NODES
from .._tensors.chunks import in_chunks
from .._tensors.geometry import polar, row_dot, unit
from .._tensors.precision import constant, in_float64
from .natural import MOST_STEPS, NO_DERIVATIVE, TOLERANCE, check_convergence, check_spread


class FitKent(Op, name="fit_natural_FitKent"):
    """From E[x] and E[xx'], the frame and a vector of the concentration and the ovalness."""

    mean: Vectors
    scatter: Matrices
    outputs, waits, no_derivative = 2, True, NO_DERIVATIVE

    def forward(self) -> tuple[Tensor, Tensor]:
        return in_float64(fit, self.mean, self.scatter)

    def fake(self) -> tuple[Tensor, Tensor]:
        return self.empty(3, 3), self.empty(2)


_CAUSE = "there are fewer than three distinct points"
_LENGTHS = [0.0, *(2.0**-power for power in range(-1, 8))]  # of a step, as fractions of Newton's
_PATIENCE = 30  # steps for the searches that trail; one that starts well needs up to 25
_TRUSTED = 1e-5  # Below this gain the quadratic model is more accurate than the likelihood itself.


def fit(mean: Tensor, scatter: Tensor) -> tuple[Tensor, Tensor]:
    moments = torch.cat([mean[..., None, :], scatter], -2)
    frame, parameters, is_done = in_chunks(_search, 16 * 4 * len(_LENGTHS) * 3 * NODES, 2, moments)
    check_spread(parameters, _CAUSE)
    check_convergence(is_done)

    # Of the equivalent frames, take a rotation for which both parameters are positive.
    signs = torch.ones_like(parameters).copysign(parameters)
    first = frame[..., 0] * signs[..., :1]
    second = frame[..., 1].where(signs[..., 1:] > 0, frame[..., 2])
    return torch.stack([first, second, torch.linalg.cross(first, second)], -1), parameters.abs()


def _search(moments: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    mean, scatter = moments[..., None, :1, :].mT, moments[..., None, 1:, :]
    frame = _starts(mean[..., 0], scatter)
    length = row_dot(frame[..., 0], mean[..., 0])
    k = length * (3 - length**2) / (1 - length**2).clamp(min=0.1 / LARGEST_PARAMETER)
    parameters = torch.cat([k, 0 * k], -1)  # about the von Mises-Fisher fit
    lengths = constant(_LENGTHS, k).view(-1, *[1] * k.dim())
    is_done = torch.zeros_like(k, dtype=torch.bool)
    for count in range(MOST_STEPS):
        step, gain = _newton(parameters, frame.mT @ mean, frame.mT @ scatter @ frame)
        trials = lengths * step.masked_fill(is_done, 0)
        frames = frame @ torch.linalg.matrix_exp(_skew(trials[..., 2:]))
        trials = parameters + trials[..., :2]
        statistics = _statistics(frames.mT @ mean, frames.mT @ scatter @ frames)
        values = row_dot(trials, statistics) - kent.moments(kent.as_natural(trials))[0][..., None]
        choice = values.argmax(0).masked_fill(gain < _TRUSTED, _LENGTHS.index(1))[None]
        parameters, value = (t.take_along_dim(choice, 0)[0] for t in (trials, values))
        frame = frames.take_along_dim(choice[..., None], 0)[0]
        is_done |= (gain < TOLERANCE**2) | ~is_in_range(parameters / 8).all(-1, keepdim=True)
        best = (value - 1e-6 * ~is_done).argmax(-2, keepdim=True)  # A finished search wins a tie.
        if (is_done if count < _PATIENCE else is_done.take_along_dim(best, -2)).all():
            break
    return (
        frame.take_along_dim(best[..., None], -3)[..., 0, :, :],
        parameters.take_along_dim(best, -2)[..., 0, :],
        is_done.take_along_dim(best, -2)[..., 0, 0],
    )


def _starts(mean: Tensor, scatter: Tensor) -> Tensor:
    """Four frames, whose last two axes diagonalise the scatter across the first."""
    axes = torch.linalg.eigh(scatter[..., 0, :, :]).eigenvectors.mT
    first = torch.cat([unit(polar(mean)[0]), axes], -2)[..., None]
    along = first * first.mT
    across = torch.eye(3, dtype=mean.dtype, device=mean.device) - along
    return torch.linalg.eigh(across @ scatter @ across + 2 * along).eigenvectors.flip(-1)


def _statistics(mean: Tensor, scatter: Tensor) -> Tensor:
    return torch.stack([mean[..., 0, 0], scatter[..., 1, 1] - scatter[..., 2, 2]], -1)


def _skew(turn: Tensor) -> Tensor:
    """The matrices of the cross products with these vectors."""
    eye = torch.eye(3, dtype=turn.dtype, device=turn.device)
    return torch.linalg.cross(*torch.broadcast_tensors(eye, turn[..., None, :]))


def _newton(parameters: Tensor, mean: Tensor, scatter: Tensor) -> tuple[Tensor, Tensor]:
    """An uphill step in the two parameters and a turn of the frame, and twice its expected gain."""
    turns = _skew(torch.eye(3, dtype=mean.dtype, device=mean.device))

    def turned(mean: Tensor, scatter: Tensor) -> tuple[Tensor, Tensor]:
        """Derivatives along each of the three turns, on a new axis."""
        product = scatter[..., None, :, :] @ turns
        return -turns @ mean[..., None, :, :], product + product.mT

    once = turned(mean, scatter)
    slopes = _statistics(*once)  # (..., turn, statistic)
    bends = (_statistics(*turned(*once)) * parameters[..., None, None, :]).sum(-1)

    natural, basis = kent.as_natural(parameters), kent.as_natural(turns.new_ones(2).diag_embed())
    expected = (kent.moments(natural)[1][..., None, :, :] * basis).sum((-2, -1))
    covariance = kent.covariance(natural[..., None, :, :], basis).flatten(-2) @ basis.flatten(1).T
    by_turn = (slopes * parameters[..., None, :]).sum(-1)
    gradient = torch.cat([_statistics(mean, scatter) - expected, by_turn], -1)
    top = torch.cat([covariance, -slopes.mT], -1)
    information = torch.cat([top, torch.cat([-slopes, -(bends + bends.mT) / 2], -1)], -2)

    # Without ovalness, turning about the mean changes nothing. Damping keeps that step finite, and
    # fades at the maximum.
    damping = gradient[..., 1:2] ** 2 / covariance[..., 1, 1:] + TOLERANCE**2
    information.diagonal(0, -2, -1)[..., 2:] += damping
    # Scale to a unit diagonal, and climb away from saddles by taking each curvature's size.
    scale = information.diagonal(0, -2, -1).abs().clamp(min=1e-100).rsqrt()
    curvatures, axes = torch.linalg.eigh(scale[..., None] * information * scale[..., None, :])
    along = ((scale * gradient)[..., None] * axes).sum(-2) / (curvatures.abs() + 1e-13)
    step = scale * (axes * along[..., None, :]).sum(-1)
    gain = row_dot(step, gradient)
    growth = step[..., :2].norm(dim=-1, keepdim=True) / (1 + parameters.norm(dim=-1, keepdim=True))
    angle = step[..., 2:].norm(dim=-1, keepdim=True)
    return step / torch.maximum(growth, angle).clamp(min=1), gain
