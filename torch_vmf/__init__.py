"""The von Mises-Fisher distribution and its relatives for PyTorch."""

from . import _migrations, constraints, special  # noqa: F401
from ._runtime.backends import use_backend
from .bingham import Bingham
from .divergences import bhattacharyya_distance, log_expected_likelihood
from .dot_product import dot_product_laws
from .estimation import summarize
from .kent import Kent
from .matrix import MatrixFisherSO3, MatrixVonMisesFisher, StiefelUniform
from .mixture import VonMisesFisherMixture
from .power_spherical import PowerSpherical
from .saw import Saw
from .uniform import SphericalUniform
from .von_mises_fisher import VonMisesFisher
from .watson import Watson

__all__ = [
    "Bingham",
    "Kent",
    "MatrixFisherSO3",
    "MatrixVonMisesFisher",
    "PowerSpherical",
    "Saw",
    "SphericalUniform",
    "StiefelUniform",
    "VonMisesFisher",
    "VonMisesFisherMixture",
    "Watson",
    "bhattacharyya_distance",
    "constraints",
    "dot_product_laws",
    "log_expected_likelihood",
    "special",
    "summarize",
    "use_backend",
]
