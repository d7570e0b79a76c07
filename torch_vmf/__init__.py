"""The von Mises-Fisher distribution and its relatives for PyTorch."""

from . import constraints, special
from ._kernels.backends import use_backend
from .estimation import summarize
from .mixture import VonMisesFisherMixture
from .uniform import SphericalUniform
from .von_mises_fisher import VonMisesFisher

__all__ = [
    "SphericalUniform",
    "VonMisesFisher",
    "VonMisesFisherMixture",
    "constraints",
    "special",
    "summarize",
    "use_backend",
]
