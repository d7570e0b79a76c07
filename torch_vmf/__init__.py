"""The von Mises-Fisher distribution and its relatives for PyTorch."""

from . import constraints, special
from ._kernels.backends import use_backend
from .uniform import SphericalUniform
from .von_mises_fisher import VonMisesFisher

__all__ = ["SphericalUniform", "VonMisesFisher", "constraints", "special", "use_backend"]
