"""The angle from the mode, and functions of it, as Pyro distributions."""

import torch

from .. import dot_product, radial
from .._symmetric.distribution import DistributionWithAngle, SymmetricDistribution
from ._law import PyroLaw


class Angle(radial.Angle, PyroLaw): ...


class Radial(radial.Radial, PyroLaw): ...


class UnitRadial(radial.UnitRadial, PyroLaw): ...


class LogitRadial(radial.LogitRadial, PyroLaw): ...


class PyroWithAngle(DistributionWithAngle, PyroLaw):
    """`PyroLaw` for a distribution whose angle Pyro can sample too."""

    @property
    def angle(self) -> Angle:
        """The distribution of theta, the angle from the centre."""
        return Angle(self)


class PyroSymmetric(SymmetricDistribution, PyroWithAngle):
    """The same for a rotationally symmetric distribution, which also has the cosine."""

    @property
    def radial(self) -> Radial:
        """The distribution of cos(theta)."""
        return Radial(self)


def dot_product_laws(
    dim: int, *, dtype: torch.dtype | None = None, device: torch.device | str | int | None = None
) -> dot_product.DotProductLaws:
    """`torch_vmf.dot_product_laws`, as Pyro distributions."""
    law = dot_product.dot_product_laws(dim, dtype=dtype, device=device).cosine.law
    return dot_product.DotProductLaws(Radial(law), UnitRadial(law), LogitRadial(law))
