"""The matrix Fisher distribution on rotations."""

from typing import ClassVar, Self

import torch
from torch import Generator, Tensor

from .._core.distribution import register_divergence
from .._exponential import Cumulants, SmallCumulants, kl_within_family
from .._quadratic.bingham_sample import draw
from .._quadratic.marginal import RotationMarginal
from .._quadratic.spectrum import QUATERNION
from .._symmetric.distribution import DistributionWithAngle
from .._tensors.precision import cast, result_dtype, to_widest
from ..bingham import Bingham
from . import constraints
from ._base import MatrixDistribution


class MatrixFisherSO3(MatrixDistribution, DistributionWithAngle):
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
    _bingham_law: ClassVar[type[Bingham]] = Bingham

    @classmethod
    def from_bingham(cls, bingham: Bingham) -> Self:
        """The distribution of the rotations of a `Bingham`'s unit quaternions (w, x, y, z).

        Args:
            bingham: a distribution of dimension 4, whose `validate_args` this one takes.
        """
        if not isinstance(bingham, Bingham):
            raise ValueError(f"bingham must be a Bingham, not {type(bingham).__name__}")
        if bingham.dim != 4:
            raise ValueError(f"bingham must have dimension 4, but has {bingham.dim}")
        matrix = bingham._matrix
        natural = QUATERNION.inverse(to_widest(matrix).roll((-1, -1), (-2, -1)))
        law = cls(cast(natural, result_dtype(matrix.dtype)), bingham._validate_args)
        return law.expand(bingham.batch_shape)

    def to_bingham(self) -> Bingham:
        """The distribution of the unit quaternion (w, x, y, z), in Hamilton's convention.

        Its matrix is symmetric, has trace 0, and is in float32 at least. The two distributions have
        the same `log_partition` and `log_prob_wrt_uniform`.

        Example:
            >>> MatrixFisherSO3(torch.eye(3)).to_bingham().matrix.diagonal()
            tensor([ 3., -1., -1., -1.])
        """
        matrix = QUATERNION.matrix(to_widest(self._natural)).roll((1, 1), (-2, -1))
        law = self._bingham_law(cast(matrix, self._dtype), self._validate_args)
        return law.expand(self._batch_shape)

    def _cumulants(self) -> Cumulants:
        return SmallCumulants(to_widest(self._natural), "rotations", self._validate_args)

    def _draw(self, shape: torch.Size, generator: Generator | None) -> Tensor:
        natural, (rows, seed) = to_widest(self._natural), self._rows_and_seed(shape, generator)
        q, is_valid = draw(natural, rows, seed, generator, "rotations", self._validate_args)
        return self._as_samples(QUATERNION.rotation(q), is_valid)

    def _marginal(self) -> RotationMarginal:
        return RotationMarginal(self)

    @classmethod
    def _check_size(cls, name: str, rows: int, columns: int) -> None:
        if not cls.support.fits(rows, columns):
            raise ValueError(f"{name} must hold 3 x 3 matrices, but they are {rows} x {columns}")


register_divergence(MatrixFisherSO3, MatrixFisherSO3)(kl_within_family)
