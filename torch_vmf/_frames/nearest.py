"""The point of a manifold that maximises a linear or quadratic form, with all its derivatives.

Torch's own derivatives of `svd` and `eigh` fail wherever two values tie. These exist wherever the
maximum is unique.
"""

import torch
from torch import Tensor

from .._core.gradients import finite_rows, nan_unless
from .._core.op import Gradients, Matrices, Needs, Op
from .._quadratic.spectrum import QUATERNION, SYMMETRIC, eigh
from .._tensors.geometry import across, row_dot
from .._tensors.precision import in_float64
from .._tensors.stop_gradient import stop_gradient


def nearest(matrix: Tensor, manifold: str) -> Tensor:
    """The point X of "frames" or "rotations" that maximises tr(matrix' X)."""
    matrix, is_valid = finite_rows(matrix, 2)
    if manifold == "frames":
        point = PolarFactor.apply(_scaled(matrix))
    else:
        point = QUATERNION.rotation(TopEigenvector.apply(QUATERNION.matrix(_scaled(matrix))))
    return nan_unless(point, is_valid, event_rank=2)


def principal_axis(matrix: Tensor) -> Tensor:
    """The unit x that maximises x' matrix x, signed so that its largest coordinate is positive."""
    matrix, is_valid = finite_rows(matrix, 2)
    axis = TopEigenvector.apply(SYMMETRIC.matrix(_scaled(matrix)))
    return nan_unless(axis, is_valid, event_rank=1)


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
        return in_float64(top_eigenvector, self.matrix)

    def fake(self) -> Tensor:
        return self.empty(self.matrix.shape[-1])

    def pullback(self, grad: Tensor, needs: Needs, v: Tensor) -> Gradients:
        row, eye = v[..., None, :], torch.eye(v.shape[-1], dtype=v.dtype, device=v.device)
        # Adding v v' makes the system regular, and changes nothing across v.
        system = row_dot(row @ self.matrix, row) * eye - self.matrix + row.mT * row
        return (row.mT * Solve.apply(system, across(grad, v)[..., None, :], False),)


class Solve(Op, name="nearest_Solve"):
    """The X of X S = B, or of X S + S X = B, for a symmetric S. B = 0 gives 0 whatever S is."""

    system: Matrices
    right: Matrices
    two_sided: bool
    waits = keeps_result = True

    def forward(self) -> Tensor:
        return in_float64(lambda s, b: solve(s, b, self.two_sided), self.system, self.right)

    def fake(self) -> Tensor:
        return self.empty(*self.right.shape[-2:])

    def pullback(self, grad: Tensor, needs: Needs, x: Tensor) -> Gradients:
        solved = Solve.apply(self.system, grad, self.two_sided)
        change = x.mT @ solved + solved @ x.mT if self.two_sided else x.mT @ solved
        return -change, solved


def polar_factor(matrix: Tensor) -> Tensor:
    u, _, vh = torch.linalg.svd(matrix, full_matrices=False)
    return u @ vh


def top_eigenvector(matrix: Tensor) -> Tensor:
    vector = eigh(matrix)[1][..., -1]
    return vector * vector.gather(-1, vector.abs().argmax(-1, keepdim=True)).sign()


def solve(system: Tensor, right: Tensor, two_sided: bool) -> Tensor:
    values, axes = torch.linalg.eigh(system)
    turned, divisors = right @ axes, values[..., None, :]
    if two_sided:
        turned, divisors = axes.mT @ turned, divisors + divisors.mT
    solved = (turned / divisors).where(turned != 0, 0) @ axes.mT
    return axes @ solved if two_sided else solved
