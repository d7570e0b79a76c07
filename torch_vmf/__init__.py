"""The von Mises-Fisher distribution and its relatives for PyTorch."""

from . import constraints, special
from ._kernels.backends import use_backend
from .matrix import MatrixFisherSO3, MatrixVonMisesFisher
from .uniform import SphericalUniform
from .von_mises_fisher import VonMisesFisher

__all__ = [
    "MatrixFisherSO3",
    "MatrixVonMisesFisher",
    "SphericalUniform",
    "VonMisesFisher",
    "constraints",
    "special",
    "use_backend",
]
