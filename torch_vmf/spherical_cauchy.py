"""The spherical Cauchy distribution."""

import torch
from torch import Tensor

from ._backends.onnx import keeps_digits
from ._core.distribution import register_divergence
from ._core.gradients import Masked, multiply, nan_unless, replace_rows
from ._symmetric.distribution import DirectedDistribution
from ._symmetric.marginal import Moments
from ._symmetric.normalizer import term, terms
from ._symmetric.versine import versine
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
        k = _harmless(k).values
        rest = m / (m + k)
        share = torch.where(k < m, k / (m + k), 1 - rest)  # The quotient's derivative cancels.
        return Moments(multiply(share, 1 - across), rest + multiply(share, across), along, across)


def _harmless(x: Tensor) -> Masked:
    """Zero in place of a concentration or a versine that is out of range."""
    return replace_rows(x, (x >= 0) & x.isfinite(), event_rank=0, fill=0)


@register_divergence(SphericalCauchy, SphericalCauchy)
@keeps_digits
def _kl_cauchy_cauchy(p: SphericalCauchy, q: SphericalCauchy, dtype: torch.dtype) -> Tensor:
    """A conformal map of the sphere makes q uniform, and leaves p in its family.

    Each law is a point of hyperbolic space, log s from the origin. The map keeps their distance h,
    which the law of cosines gives. The notation is that of `_symmetric.families.cauchy`.
    """
    a = (p.dim - 1) / 2
    given = p._concentration, q._concentration, versine(p._vector, q._vector, dtype)
    (p_k, q_k, w), masks = zip(*(_harmless(to_widest(x)) for x in given), strict=True)
    p_s, q_s = (1 + p_k / a).sqrt(), (1 + q_k / a).sqrt()
    apart = (p_k / p_s) * (q_k / q_s) * w / (4 * a * a)
    excess = ((p_k - q_k) / (a * (p_s + q_s))).square() / (2 * p_s * q_s) + apart  # cosh(h) - 1
    x = excess * (excess + 2)

    is_close = x < 1e-4  # The root has no derivative at 0, so there the log is expanded.
    small, series = x.where(is_close, 0), 0 * w
    for n in range(4, 0, -1):
        series = small * ((a + n - 1) / (a + n - 0.5)) * (1 / n - series)
    rise = excess + x.where(~is_close, 1).sqrt()  # exp(h) - 1
    kl = term("kl", a * rise * (rise + 2), p.dim, family=p._family)
    return nan_unless(torch.where(is_close, a * series, kl), *masks)


@register_divergence(SphericalUniform, SphericalCauchy)
def _kl_uniform_cauchy(p: SphericalUniform, q: SphericalCauchy, dtype: torch.dtype) -> Tensor:
    """The divergence depends on a distance alone, so it is symmetric."""
    return q._kl_to_uniform()
