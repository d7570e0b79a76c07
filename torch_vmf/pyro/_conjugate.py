"""The two distributions whose densities multiply to a von Mises-Fisher density."""

from torch import Tensor
from torch.distributions import Distribution

import torch_vmf as tv

from .._tensors.precision import result_dtype
from .._tensors.stop_gradient import stop_gradient
from ._angular import PyroSymmetric


def _conjugate_update(
    self: tv.VonMisesFisher | tv.SphericalUniform, other: Distribution
) -> tuple[Distribution, Tensor]:
    """Multiply this density by `other`'s, and normalise the product.

    Args:
        other: a `VonMisesFisher` or `SphericalUniform` whose batch broadcasts against this one.

    Returns:
        The product as a distribution, and the log of its integral over the sphere.
    """
    if not isinstance(other, (tv.VonMisesFisher, tv.SphericalUniform)):
        raise NotImplementedError(
            f"{type(self).__name__} is not conjugate to {type(other).__name__}"
        )
    shape = self._shape_and_dtype(other)[0]
    factors = [law for law in (self, other) if isinstance(law, tv.VonMisesFisher)]
    if not factors:
        return self.expand(shape), -other.entropy().expand(shape)
    natural = sum(
        (law._parameters.natural() for law in factors[1:]), factors[0]._parameters.natural()
    )
    # Half precision could hold neither the size nor the digits of the concentration.
    natural = natural.to(result_dtype(*(law._vector.dtype for law in factors)))
    updated = VonMisesFisher.from_natural(natural, self._validate_args).expand(shape)
    # The ratio of the densities is the same everywhere, and cancels least at the mode.
    x = stop_gradient(updated.mode)
    return updated, self.log_prob(x) + other.log_prob(x) - updated.log_prob(x)


class VonMisesFisher(tv.VonMisesFisher, PyroSymmetric):
    conjugate_update = _conjugate_update


class SphericalUniform(tv.SphericalUniform, PyroSymmetric):
    conjugate_update = _conjugate_update
