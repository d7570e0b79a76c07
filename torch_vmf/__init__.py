"""The von Mises-Fisher distribution and its relatives for PyTorch."""

from . import constraints, special
from ._kernels.backends import use_backend
from .dot_product import dot_product_laws
from .matrix import MatrixFisherSO3, MatrixVonMisesFisher
from .power_spherical import PowerSpherical
from .saw import Saw
from .uniform import SphericalUniform
from .von_mises_fisher import VonMisesFisher

__all__ = [
    "MatrixFisherSO3",
    "MatrixVonMisesFisher",
    "PowerSpherical",
    "Saw",
    "SphericalUniform",
    "VonMisesFisher",
    "constraints",
    "dot_product_laws",
    "special",
    "use_backend",
]
