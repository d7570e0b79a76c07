"""The matrix von Mises-Fisher distribution on orthonormal frames."""

from torch.distributions import register_kl

from . import constraints
from ._base import MatrixDistribution
from ._kernels.limits import MOST_COLUMNS


class MatrixVonMisesFisher(MatrixDistribution):
    """The law on n x p matrices X with X'X = I whose density is proportional to exp(tr(F'X)).

    `log_prob` is with respect to the measure of mass area(S^(n-1)) ... area(S^(n-p)), so that one
    column is `VonMisesFisher`. Square frames include reflections. There is no `rsample`.

    Args:
        natural: F, any finite matrices of shape (..., n, p) with p <= n, p <= 10 and singular
            values up to 1e8. Zero is the uniform law.

    >>> law = MatrixVonMisesFisher(5 * torch.eye(3, 2))
    >>> law.sample((4,)).shape
    torch.Size([4, 3, 2])
    >>> law.mean.diagonal()
    tensor([0.8408, 0.8408])
    """

    support = constraints.frames

    @classmethod
    def _check_size(cls, name: str, rows: int, columns: int) -> None:
        if rows < 2 or not 1 <= columns <= rows:
            raise ValueError(
                f"{name} must hold n x p matrices with n >= 2 and 1 <= p <= n, "
                f"but they are {rows} x {columns}"
            )
        if columns > MOST_COLUMNS:
            raise ValueError(
                f"{name} has {columns} columns, above the limit of {MOST_COLUMNS}: "
                "the exact normaliser's cost doubles with each column"
            )


register_kl(MatrixVonMisesFisher, MatrixVonMisesFisher)(MatrixVonMisesFisher._kl_to)
