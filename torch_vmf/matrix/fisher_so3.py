"""The matrix Fisher distribution on rotations."""

import torch
from torch import Generator, Tensor
from torch.distributions import register_kl

from .._core.gradients import finite_rows
from .._quadratic.bingham_sample import SampleBingham
from .._quadratic.spectrum import QUATERNION
from .._tensors.precision import to_widest
from . import constraints
from ._base import MatrixDistribution


class MatrixFisherSO3(MatrixDistribution):
    r"""The distribution of 3 x 3 rotations whose unit quaternion has a `Bingham` distribution.

    .. math::
        p(R) = \frac{\exp \operatorname{tr}(F^\top R)}{8 \pi^2\; {}_1F_1(1/2;\, 2;\, B)}

    Here B is the symmetric 4 x 4 matrix with :math:`q^\top B q = \operatorname{tr}(F^\top R)` for
    the quaternion q of R, and :math:`8 \pi^2` is the volume of all rotations. See
    Prentice (1986), *Orientation statistics without parametric assumptions*, and
    `Mohlin et al. (2020) <https://arxiv.org/abs/2006.09740>`_ for its use as a loss.

    Args:
        natural: F, any finite matrices of shape (..., 3, 3) with singular values up to 1e8. The
            determinant may be negative. Zero is the uniform distribution.
        validate_args: whether to check the values.

    Example:
        >>> rotations = MatrixFisherSO3(torch.diag(torch.tensor([3.0, 2.0, -1.0])))
        >>> rotations.mean.diagonal()
        tensor([0.6187, 0.4004, 0.2312])
        >>> round(rotations.log_prob_wrt_uniform(rotations.mode).item(), 4)
        2.5031
    """

    support = constraints.rotations
    has_rsample = True

    def _draw(self, shape: torch.Size, generator: Generator | None) -> Tensor:
        natural, is_valid = finite_rows(to_widest(self._natural), 2)
        q = SampleBingham.apply(natural, *self._rows_and_seed(shape, generator), "rotations")
        return self._as_samples(QUATERNION.rotation(q), is_valid)

    @classmethod
    def _check_size(cls, name: str, rows: int, columns: int) -> None:
        if not cls.support.fits(rows, columns):
            raise ValueError(f"{name} must hold 3 x 3 matrices, but they are {rows} x {columns}")


register_kl(MatrixFisherSO3, MatrixFisherSO3)(MatrixFisherSO3._kl_to)
