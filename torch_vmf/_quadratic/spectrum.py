"""The two kinds of parameter of a quadratic form x'Bx, and the eigendecomposition of B."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._backends.choice import with_kernels
from .._core.validation import check_range
from .._tensors.precision import constant


class Spectrum(NamedTuple):
    top: Tensor  # (...): the largest eigenvalue of B
    depths: Tensor  # (..., d): how far each eigenvalue is below it, ascending from 0
    axes: Tensor  # (..., d, d): the eigenvectors, as columns


MOST_SIZE = 16  # Beyond this, torch's matrix products and LAPACK are as fast.


def fits_stack(rows: Tensor, *_: Any) -> bool:
    """Whether a Numba kernel has room for matrices of the size of the last axis."""
    return rows.shape[-1] <= MOST_SIZE


@with_kernels("numba", when=fits_stack)
def eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """For symmetric float64 matrices whose entries are below 1e301."""
    return torch.linalg.eigh(matrix)


class QuadraticForm:
    """B is the symmetric part of the parameter."""

    measure = "matrix has an eigenvalue"

    def dimension(self, natural: Tensor) -> int:
        return natural.shape[-1]

    def matrix(self, natural: Tensor) -> Tensor:
        return natural / 2 + natural.mT / 2  # Halving first cannot overflow.

    def adjoint(self, symmetric: Tensor) -> Tensor:
        """From gradients in B to those in the parameter, and so from E[xx'] to the mean."""
        return symmetric

    def inverse(self, symmetric: Tensor) -> Tensor:
        """A parameter whose B differs from this one by a multiple of the identity at most."""
        return symmetric

    def scatter(self, mean: Tensor) -> Tensor:
        """E[xx'], from the mean."""
        return mean

    def size(self, values: Tensor) -> Tensor:
        """The quantity that has a limit, from the eigenvalues of B in descending order."""
        return values.abs().amax(-1)

    def spectrum(self, natural: Tensor) -> Spectrum:
        negated, axes = eigh(-self.matrix(natural.clamp(-1e300, 1e300)))
        check_range(self.measure, self.size(-negated))
        return Spectrum(-negated[..., 0], negated - negated[..., :1], axes)


class QuaternionForm(QuadraticForm):
    """tr(F'R) = q'Bq, for the rotation R of a unit quaternion q. B has trace 0."""

    measure = "natural has a singular value"

    def dimension(self, natural: Tensor) -> int:
        return 4

    def matrix(self, natural: Tensor) -> Tensor:
        return (natural.flatten(-2) @ _rotation_table(natural)).unflatten(-1, (4, 4))

    def adjoint(self, symmetric: Tensor) -> Tensor:
        batch = symmetric.shape[:-2]  # Batched gradients can be reshaped, but not flattened.
        return (symmetric.reshape(*batch, 16) @ _rotation_table(symmetric).T).reshape(*batch, 3, 3)

    def inverse(self, symmetric: Tensor) -> Tensor:
        return self.adjoint(symmetric) / 4

    def scatter(self, mean: Tensor) -> Tensor:
        return (self.matrix(mean) + torch.eye(4, dtype=mean.dtype, device=mean.device)) / 4

    def size(self, values: Tensor) -> Tensor:
        return (values[..., 0] + values[..., 1] - values[..., 2] - values[..., 3]) / 4

    def rotation(self, quaternion: Tensor) -> Tensor:
        return self.adjoint(quaternion[..., None] * quaternion[..., None, :])


def _rotation_table(like: Tensor) -> Tensor:
    return constant(_ROTATION, like).view(9, 16)


def _rotation_coefficients() -> tuple[float, ...]:
    """R's nine entries in the 16 products of q = (v, w): (w^2 - v'v) I + 2 v v' + 2 w [v]x."""
    eye, vector_part = np.eye(3), np.eye(3, 4)
    table = np.multiply.outer(eye, np.diag([-1, -1, -1, 1]))
    table += 2 * np.einsum("ia,jb->ijab", vector_part, vector_part)
    table[..., :3, 3] -= 2 * np.cross(eye[:, None], eye)
    return tuple(((table + table.swapaxes(2, 3)) / 2).ravel().tolist())


_ROTATION = _rotation_coefficients()
SYMMETRIC, QUATERNION = QuadraticForm(), QuaternionForm()
FORMS = {"axes": SYMMETRIC, "rotations": QUATERNION}
