"""The power spherical distribution."""

import math

import torch
from torch import Tensor

from ._backends.onnx import keeps_digits
from ._core.distribution import register_divergence
from ._core.gradients import nan_unless, replace_rows
from ._symmetric.distribution import DirectedDistribution
from ._symmetric.marginal import Moments
from ._symmetric.parameters import Polar
from ._symmetric.power_kl import power_kl
from ._tensors.precision import to_widest


class PowerSpherical(DirectedDistribution):
    r"""The power spherical distribution on the unit vectors :math:`x` of :math:`d` dimensions.

    .. math:: p(x) = \frac{\Gamma(2a + \kappa)}{2^{2a + \kappa} \pi^a \Gamma(a + \kappa)}
        (1 + \mu \cdot x)^\kappa, \qquad a = \frac{d - 1}{2}

    See `De Cao and Aziz (2020) <https://arxiv.org/abs/2006.04437>`_.

    Args:
        loc: the mean directions :math:`\mu`, as unit vectors of shape (..., d) with d >= 2.
        concentration: :math:`\kappa`, a number or a tensor of shape (...); 0 is uniform.
        validate_args: whether to check the values.

    Example:
        >>> PowerSpherical(torch.tensor([0.0, 0.0, 1.0]), 6.0).mean
        tensor([0.0000, 0.0000, 0.7500])
    """

    _family = "power"

    @keeps_digits
    def _moments(self) -> Moments:
        a, k = (self.dim - 1) / 2, to_widest(self._concentration)
        k, is_valid = replace_rows(k, (k >= 0) & (k < math.inf), event_rank=0, fill=0)
        total = 2 * a + k
        across, versine = 2 * ((a + k) / total) / (total + 1), 2 * a / total
        moments = k / total, versine, across * versine, across
        return Moments(*(nan_unless(moment, is_valid) for moment in moments))


@register_divergence(PowerSpherical, PowerSpherical)
def _kl_power_power(p: PowerSpherical, q: PowerSpherical, dtype: torch.dtype) -> Tensor:
    first, second = (Polar(to_widest(law._vector), to_widest(law._concentration)) for law in (p, q))
    return power_kl(first, second, dtype)
