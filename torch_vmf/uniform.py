"""The uniform distribution on the sphere."""

import torch
from torch import Generator, Tensor

from ._core import validation
from ._core.distribution import (
    SphericalDistribution,
    UniformDistribution,
    kl_to_uniform,
    register_divergence,
)
from ._symmetric.distribution import SymmetricDistribution
from ._symmetric.marginal import FamilyMarginal, Marginal, Moments
from ._symmetric.parameters import Polar
from ._symmetric.sample import draw
from ._tensors.geometry import first_axis
from ._tensors.precision import widest_dtype


class SphericalUniform(UniformDistribution, SymmetricDistribution):
    r"""The uniform distribution on the unit vectors of :math:`d` dimensions.

    .. math:: p(x) = \frac{\Gamma(d/2)}{2 \pi^{d/2}}

    It has no parameters, so `log_prob` and `kl_divergence` work on the device of their other
    argument. See `Muller (1959) <https://doi.org/10.1145/377939.377946>`_.

    Args:
        dim: the number of coordinates, d >= 2.
        dtype: the dtype of its samples.
        device: the device of its samples.
        validate_args: whether to check the values that it scores.

    Example:
        >>> SphericalUniform(3).entropy()  # log(4 pi)
        tensor(2.5310)
    """

    def __init__(
        self,
        dim: int,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._place_on(dtype, device)
        super().__init__(torch.Size(), validation.as_dimension(dim), validate_args)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(dim: {self.dim})"

    @property
    def covariance_matrix(self) -> Tensor:
        """The identity over d, of shape (..., d, d)."""
        return torch.diag_embed(self.variance)

    def _zero(self) -> Tensor:
        return torch.zeros((), dtype=widest_dtype(self.device), device=self.device)

    def _marginal(self) -> Marginal:
        return FamilyMarginal("vmf", self._zero(), self.dim, self._dtype)

    def _moments(self) -> Moments:
        zero = self._zero()
        return Moments(zero, zero + 1, zero + 1 / self.dim, zero + 1 / self.dim)

    def _draw(self, shape: torch.Size, generator: Generator | None) -> Tensor:
        axis = first_axis(self.dim, self.dtype, self.device)
        return draw(Polar(axis, axis.new_zeros(())), shape, generator)


register_divergence(SphericalDistribution, SphericalUniform)(kl_to_uniform)
