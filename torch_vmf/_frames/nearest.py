"""The point of a manifold that maximises a linear or quadratic form, with all its derivatives.

Torch's own derivatives of `svd` and `eigh` fail wherever two values tie. These exist wherever the
maximum is unique.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._backends.elementwise import Elementwise
from .._backends.primitives import Reals, where
from .._core.gradients import Masked, finite_rows, mask_or_none, nan_unless, replace_rows
from .._core.op import Gradients, Matrices, Needs, Op, is_differentiated
from .._quadratic.small import Summarize, Summary, has_kernels, is_small
from .._quadratic.spectrum import QUATERNION, SYMMETRIC, eigh
from .._tensors.geometry import across, row_dot, signed
from .._tensors.precision import in_float64, to_widest
from .._tensors.stop_gradient import stop_gradient


def nearest(matrix: Tensor, manifold: str) -> Tensor:
    """The point X of "frames" or "rotations" that maximises tr(matrix' X)."""
    matrix, is_valid = finite_rows(matrix, 2)
    if manifold == "frames":
        point = PolarFactor.apply(_scaled(matrix))
    else:
        point = QUATERNION.rotation(SmallTopEigenvector.apply(QUATERNION.matrix(_scaled(matrix))))
    return nan_unless(point, is_valid, event_rank=2)


def principal_axis(matrix: Tensor) -> Tensor:
    """The unit x that maximises x' matrix x, signed so that its largest coordinate is positive."""
    matrix, is_valid = finite_rows(matrix, 2)
    op = SmallTopEigenvector if is_small(SYMMETRIC, matrix) else TopEigenvector
    axis = op.apply(SYMMETRIC.matrix(_scaled(matrix)))
    return nan_unless(axis, is_valid, event_rank=1)


def orthonormalized(frames: Tensor) -> Masked:
    """Undo rounding, which the singular values would magnify. Each step squares the error.

    A matrix is bad if it is zero, not finite, or so large that the steps might overflow.
    """
    if not is_differentiated(frames) and frames.shape[-2:] == (3, 3) and has_kernels(frames):
        (table,) = _ORTHONORMALIZE(frames.flatten(-2))
        return Masked(table[..., 1:].unflatten(-1, (3, 3)), mask_or_none(table[..., 0] > 0))
    frames, columns = to_widest(frames), frames.shape[-1]
    square = stop_gradient(frames).square().sum((-2, -1))
    has_size = (square > 0) & (square < 2 * columns)
    frames, is_valid = replace_rows(frames, has_size, event_rank=2, fill=0)
    target = 1.5 * torch.eye(columns, dtype=frames.dtype, device=frames.device)
    for _ in range(_STEPS):
        frames = frames @ target.sub(frames.mT @ frames, alpha=0.5)
    return Masked(frames, is_valid)


def _orthonormalize(x: Reals) -> Reals:
    """The same as a formula of 3 x 3 matrices: whether one is valid, and then its entries."""
    a, b, c, d, e, f, g, h, i = x
    square = (a * a + b * b + c * c) + (d * d + e * e + f * f) + (g * g + h * h + i * i)
    is_valid = (square > 0) & (square < 6)
    a, b, c = where(is_valid, a, 0.0), where(is_valid, b, 0.0), where(is_valid, c, 0.0)
    d, e, f = where(is_valid, d, 0.0), where(is_valid, e, 0.0), where(is_valid, f, 0.0)
    g, h, i = where(is_valid, g, 0.0), where(is_valid, h, 0.0), where(is_valid, i, 0.0)
    for _ in range(_STEPS):
        p, s = 1.5 - 0.5 * (a * a + d * d + g * g), -0.5 * (a * b + d * e + g * h)
        q, t = 1.5 - 0.5 * (b * b + e * e + h * h), -0.5 * (a * c + d * f + g * i)
        r, u = 1.5 - 0.5 * (c * c + f * f + i * i), -0.5 * (b * c + e * f + h * i)
        a, b, c = a * p + b * s + c * t, a * s + b * q + c * u, a * t + b * u + c * r
        d, e, f = d * p + e * s + f * t, d * s + e * q + f * u, d * t + e * u + f * r
        g, h, i = g * p + h * s + i * t, g * s + h * q + i * u, g * t + h * u + i * r
    return where(is_valid, 1 + 0 * a, 0.0), a, b, c, d, e, f, g, h, i


_STEPS = 4
_ORTHONORMALIZE = Elementwise(
    _orthonormalize,
    (),
    torch.float64,
    picks=range(10),
    stacked=True,
    columns=[range(9)],
    packed=True,
)


def _scaled(matrix: Tensor) -> Tensor:
    """Entries of size 1 at most, so that nothing overflows. The maximum stays where it is."""
    size = stop_gradient(matrix).abs().amax((-2, -1), keepdim=True)
    return matrix / size.masked_fill(size == 0, 1)


class PolarFactor(Op, name="nearest_PolarFactor"):
    """The Q of F = Q S, with S symmetric. The turn W = Q'dQ solves S W + W S = Q'dF - dF'Q."""

    matrix: Matrices
    waits = keeps_result = True

    def forward(self) -> Tensor:
        return in_float64(polar_factor, self.matrix)

    def fake(self) -> Tensor:
        return self.empty(*self.matrix.shape[-2:])

    def pullback(self, grad: Tensor, needs: Needs, q: Tensor) -> Gradients:
        stretch, inside = q.mT @ self.matrix, q.mT @ grad
        turn = Solve.apply(stretch, inside - inside.mT, True)
        result = q @ (turn - turn.mT) / 2
        if q.shape[-2] > q.shape[-1]:
            result = result + Solve.apply(stretch, grad - q @ inside, False)
        return (result,)


class TopEigenvector(Op, name="nearest_TopEigenvector"):
    """The v of a symmetric B. With the eigenvalue t, (t - B) dv is the part of dB v across v."""

    matrix: Matrices
    waits = keeps_result = True

    def forward(self) -> Tensor:
        return in_float64(lambda matrix: signed(eigh(matrix)[1][..., -1]), self.matrix)

    def fake(self) -> Tensor:
        return self.empty(self.matrix.shape[-1])

    def pullback(self, grad: Tensor, needs: Needs, v: Tensor) -> Gradients:
        row, eye = v[..., None, :], torch.eye(v.shape[-1], dtype=v.dtype, device=v.device)
        # Adding v v' makes the system regular, and changes nothing across v.
        system = row_dot(row @ self.matrix, row) * eye - self.matrix + row.mT * row
        op = Solve if self.waits else SmallSolve
        return (row.mT * op.apply(system, across(grad, v)[..., None, :], False),)


class SmallTopEigenvector(TopEigenvector, name="SmallTopEigenvector"):
    waits = False

    def forward(self) -> Tensor:
        return signed(_small_eigh(self.matrix)[1][..., 0]).contiguous()


class Solve(Op, name="nearest_Solve"):
    """The X of X S = B, or of X S + S X = B, for a symmetric S. B = 0 gives 0 whatever S is."""

    system: Matrices
    right: Matrices
    two_sided: bool
    waits = keeps_result = True

    def forward(self) -> Tensor:
        return in_float64(
            partial(solve, torch.linalg.eigh, self.two_sided), self.system, self.right
        )

    def fake(self) -> Tensor:
        return self.empty(*self.right.shape[-2:])

    def pullback(self, grad: Tensor, needs: Needs, x: Tensor) -> Gradients:
        solved = self.apply(self.system, grad, self.two_sided)
        change = x.mT @ solved + solved @ x.mT if self.two_sided else x.mT @ solved
        return -change, solved


class SmallSolve(Solve, name="SmallSolve"):
    waits = False

    def forward(self) -> Tensor:
        return in_float64(partial(solve, _small_eigh, self.two_sided), self.system, self.right)


def _small_eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The largest eigenvalue comes first."""
    size = matrix.shape[-1]
    summary = Summary(Summarize(matrix, "axes", False, False).forward(), size, size)
    spectrum = summary.spectrum()
    return summary.top()[..., None] - spectrum[..., -1, :], spectrum[..., :-1, :]


def polar_factor(matrix: Tensor) -> Tensor:
    u, _, vh = torch.linalg.svd(matrix, full_matrices=False)
    return u @ vh


def solve(decompose: Callable[..., Any], two_sided: bool, system: Tensor, right: Tensor) -> Tensor:
    values, axes = decompose(system)
    turned, divisors = right @ axes, values[..., None, :]
    if two_sided:
        turned, divisors = axes.mT @ turned, divisors + divisors.mT
    solved = (turned / divisors).where(turned != 0, 0) @ axes.mT
    return axes @ solved if two_sided else solved
