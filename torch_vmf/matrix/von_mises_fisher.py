"""The matrix von Mises-Fisher distribution on orthonormal frames."""

import torch
from torch import Generator, Tensor

from .._core.distribution import kl_to_uniform, register_divergence
from .._core.gradients import finite_rows
from .._exponential import kl_from_uniform, kl_within_family
from .._frames.sample import SampleFrames
from .._tensors.precision import to_widest
from .._tensors.stop_gradient import stop_gradient
from . import constraints
from ._base import MatrixDistribution
from .uniform import StiefelUniform

_MOST_COLUMNS = 10  # The normaliser has 2^columns states.


class MatrixVonMisesFisher(MatrixDistribution):
    r"""The distribution of n x p matrices with orthonormal columns, around a mean frame.

    .. math::
        p(X) = \frac{\exp \operatorname{tr}(F^\top X)}
            {{}_0F_1(n/2;\, F^\top F / 4)\; \omega_n \cdots \omega_{n-p+1}}

    Here :math:`{}_0F_1` is the hypergeometric function of a matrix, and :math:`\omega_d` the area
    of the unit sphere in d dimensions, so one column is `VonMisesFisher`. Square frames include
    reflections. There is no `rsample`. See
    `Khatri and Mardia (1977) <https://doi.org/10.1111/j.2517-6161.1977.tb01610.x>`_.

    Args:
        natural: F, any finite matrices of shape (..., n, p) with p <= n, p <= 10 and singular
            values up to 1e8. Zero is the uniform distribution, which `StiefelUniform` has for
            any p.
        validate_args: whether to check the values.

    Example:
        >>> frames = MatrixVonMisesFisher(5 * torch.eye(3, 2))
        >>> frames.sample((4,)).shape
        torch.Size([4, 3, 2])
        >>> frames.mean.diagonal()
        tensor([0.8408, 0.8408])
    """

    support = constraints.frames

    def _draw(self, shape: torch.Size, generator: Generator | None) -> Tensor:
        natural, is_valid = finite_rows(to_widest(stop_gradient(self._natural)), 2)
        x = SampleFrames.apply(natural, *self._rows_and_seed(shape, generator))
        return self._as_samples(x, is_valid)

    @classmethod
    def _check_size(cls, name: str, rows: int, columns: int) -> None:
        if rows < 2 or not 1 <= columns <= rows:
            raise ValueError(
                f"{name} must hold n x p matrices with n >= 2 and 1 <= p <= n, "
                f"but they are {rows} x {columns}"
            )
        if columns > _MOST_COLUMNS:
            raise ValueError(
                f"{name} has {columns} columns, above the limit of {_MOST_COLUMNS}: the exact "
                "normaliser's cost doubles with each column. StiefelUniform has no such limit."
            )


register_divergence(MatrixVonMisesFisher, MatrixVonMisesFisher)(kl_within_family)
register_divergence(StiefelUniform, MatrixVonMisesFisher)(kl_from_uniform)
register_divergence(MatrixVonMisesFisher, StiefelUniform)(kl_to_uniform)
