"""The spherical Cauchy distribution."""

import math

import torch
from torch import Tensor
from torch.distributions import register_kl

from ._backends.onnx import keeps_digits
from ._core.distribution import kl_to_uniform
from ._core.gradients import multiply, replace_rows
from ._symmetric.distribution import DirectedDistribution
from ._symmetric.marginal import Moments
from ._symmetric.normalizer import terms
from ._tensors.precision import to_widest
from .uniform import SphericalUniform


class SphericalCauchy(DirectedDistribution):
    r"""The spherical Cauchy distribution on the unit vectors :math:`x` of :math:`d` dimensions.

    .. math:: p(x) = \frac{1}{\omega_d} \left( \frac{\sqrt{1 + 2c}}{1 + c\, (1 - \mu \cdot x)}
        \right)^{d - 1}, \qquad c = \frac{\kappa}{d - 1}

    Here :math:`\omega_d` is the area of the unit sphere. Its mode is as sharp as that of a
    `VonMisesFisher` of the same concentration, but its tails are heavy. The literature's parameter
    :math:`\rho` has :math:`\kappa = 2 (d - 1) \rho / (1 - \rho)^2`. On the circle it is the wrapped
    Cauchy distribution.

    Args:
        loc: the mean directions :math:`\mu`, as unit vectors of shape (..., d) with d >= 2.
        concentration: :math:`\kappa`, a number or a tensor of shape (...); 0 is uniform.
        validate_args: whether to check the values.

    Example:
        >>> SphericalCauchy(torch.tensor([0.0, 1.0]), 4.0).mean  # rho is 1/2.
        tensor([0.0000, 0.5000])
    """

    _family = "cauchy"

    @keeps_digits
    def _moments(self) -> Moments:
        """The mean cosine is (1 - across) k / (d - 1 + k)."""
        m, k = self.dim - 1, to_widest(self._concentration)
        along, across = terms(("along", "across"), k, self.dim, self._family)
        k = replace_rows(k, (k >= 0) & (k < math.inf), event_rank=0, fill=0).values
        rest = m / (m + k)
        share = torch.where(k < m, k / (m + k), 1 - rest)  # The quotient's derivative cancels.
        return Moments(multiply(share, 1 - across), rest + multiply(share, across), along, across)


@register_kl(SphericalUniform, SphericalCauchy)
def _kl_uniform_cauchy(p: SphericalUniform, q: SphericalCauchy) -> Tensor:
    """A conformal map of the sphere swaps the two, so their divergence is symmetric."""
    p._joint_shape(q)
    return kl_to_uniform(q, p)
