"""The matrix ops with their derivatives. None goes through an SVD, whose backward fails at ties.

The log-partition's derivatives are the cumulants of X. Each is symmetric in its directions, so a
pullback swaps one direction for the cotangent, or adds the cotangent to the next cumulant.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._autodiff import Rule, Underivable
from .._precision import precise
from . import _ops

_NO_FOURTH_CUMULANT = (
    "this derivative needs the fourth derivative of the matrix normaliser, "
    "and torch_vmf has only the first three"
)


class Moments:
    """The log-partition and the mean, in the precise dtype, from one call of the kernel."""

    def __init__(self, natural: Tensor, manifold: str) -> None:
        self.natural, self.manifold = precise(natural), manifold
        self._log_partition, self._mean = _ops.moments(manifold, self.natural.detach())

    def log_partition(self) -> Tensor:
        return LogPartition.apply(self.natural, self._log_partition, self._mean, self.manifold)

    def mean(self) -> Tensor:
        return Mean.apply(self.natural, self._mean, self.manifold)


class LogPartition(Rule):
    tensors = 3

    @staticmethod
    def forward(natural: Tensor, value: Tensor, mean: Tensor, manifold: str) -> Tensor:
        return value.clone()

    @staticmethod
    def pullback(grad: Tensor, needs: Sequence[bool], *args: Any) -> tuple[Tensor]:
        natural, _, mean, manifold = args
        return (grad[..., None, None] * Mean.apply(natural, mean, manifold),)


class Mean(Rule):
    tensors = 2

    @staticmethod
    def forward(natural: Tensor, value: Tensor, manifold: str) -> Tensor:
        return value.clone()

    @staticmethod
    def pullback(grad: Tensor, needs: Sequence[bool], *args: Any) -> tuple[Tensor]:
        natural, _, manifold = args
        return (Covariance.apply(natural, grad, manifold),)


class Covariance(Rule):
    tensors = 2

    @staticmethod
    def forward(natural: Tensor, direction: Tensor, manifold: str) -> Tensor:
        return _ops.covariance(manifold, natural, direction)

    @staticmethod
    def pullback(grad: Tensor, needs: Sequence[bool], *args: Any) -> tuple[Tensor | None, ...]:
        natural, direction, manifold = args
        third = None
        if needs[0]:
            last = Underivable.apply(natural, _NO_FOURTH_CUMULANT)
            third = ThirdCumulant.apply(last, direction, grad, manifold)
        return third, Covariance.apply(natural, grad, manifold) if needs[1] else None


class ThirdCumulant(Rule):
    """`natural` comes through `Underivable`, which raises if its zero gradient is ever used."""

    tensors = 3

    @staticmethod
    def forward(natural: Tensor, first: Tensor, second: Tensor, manifold: str) -> Tensor:
        return _ops.third_cumulant(manifold, natural, first, second)

    @staticmethod
    def pullback(grad: Tensor, needs: Sequence[bool], *args: Any) -> tuple[Tensor | None, ...]:
        natural, first, second, manifold = args
        return (
            0 * grad,
            ThirdCumulant.apply(natural, second, grad, manifold) if needs[1] else None,
            ThirdCumulant.apply(natural, first, grad, manifold) if needs[2] else None,
        )


class Nearest(Rule):
    """The point Q of the manifold that maximises tr(F'Q), with derivatives of every order.

    S = Q'F is symmetric, so the turn W = Q'dQ solves S W + W S = Q'dF - dF'Q.
    """

    tensors = 1

    @staticmethod
    def forward(matrix: Tensor, manifold: str) -> Tensor:
        return _ops.nearest(manifold, matrix)

    @staticmethod
    def pullback(grad: Tensor, needs: Sequence[bool], *args: Any) -> tuple[Tensor]:
        matrix, manifold = args
        rows, columns = matrix.shape[-2:]
        q = Nearest.apply(matrix, manifold)
        stretch, inside = q.mT @ matrix, q.mT @ grad
        # Solve in a basis of the skew matrices: on the others the equation may be singular.
        eye = torch.eye(columns, dtype=q.dtype, device=q.device)
        i, j = torch.triu_indices(columns, columns, 1, device=q.device)
        basis = eye[i, :, None] * eye[j, None] - eye[j, :, None] * eye[i, None]
        system = (stretch.unsqueeze(-3) @ basis).flatten(-2) @ basis.flatten(-2).mT
        torque = (inside.unsqueeze(-3) * basis).sum((-2, -1)).unsqueeze(-1)
        turn = ((torch.linalg.inv_ex(system).inverse @ torque).unsqueeze(-1) * basis).sum(-3)
        if rows == columns:
            return (q @ turn,)
        return (q @ turn + (grad - q @ inside) @ torch.linalg.inv_ex(stretch).inverse,)
