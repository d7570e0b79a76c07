"""The matrix Fisher distribution on rotations."""

from torch.distributions import register_kl

from . import constraints
from ._base import MatrixDistribution


class MatrixFisherSO3(MatrixDistribution):
    """The law on 3 x 3 rotations R whose density is proportional to exp(tr(F'R)).

    `log_prob` is with respect to the invariant measure of mass 8 pi^2. There is no `rsample`.

    Args:
        natural: F, any finite matrices of shape (..., 3, 3) with singular values up to 1e8. The
            determinant may be negative. Zero is the uniform law.

    >>> law = MatrixFisherSO3(torch.diag(torch.tensor([3.0, 2.0, -1.0])))
    >>> law.mean.diagonal()
    tensor([0.6187, 0.4004, 0.2312])
    >>> round(law.log_prob_wrt_uniform(law.mode).item(), 4)
    2.5031
    """

    support = constraints.rotations

    @classmethod
    def _check_size(cls, name: str, rows: int, columns: int) -> None:
        if not cls.support.fits(rows, columns):
            raise ValueError(f"{name} must hold 3 x 3 matrices, but they are {rows} x {columns}")


register_kl(MatrixFisherSO3, MatrixFisherSO3)(MatrixFisherSO3._kl_to)
