"""The von Mises-Fisher distribution and its relatives for PyTorch."""

from . import (
    _migrations,  # noqa: F401
    constraints,
    special,
)
from ._backends.choice import use_backend
from .bingham import Bingham
from .divergences import bhattacharyya_distance, log_expected_likelihood
from .dot_product import dot_product_laws
from .estimation import compare_means, summarize, summarize_axes, uniformity_test
from .kent import Kent
from .matrix.fisher_so3 import MatrixFisherSO3
from .matrix.uniform import StiefelUniform
from .matrix.von_mises_fisher import MatrixVonMisesFisher
from .mixture.distribution import VonMisesFisherMixture
from .mixture.families import fit_mixture
from .power_spherical import PowerSpherical
from .saw import Saw
from .spherical_cauchy import SphericalCauchy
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
    "SphericalCauchy",
    "SphericalUniform",
    "StiefelUniform",
    "VonMisesFisher",
    "VonMisesFisherMixture",
    "Watson",
    "bhattacharyya_distance",
    "compare_means",
    "constraints",
    "dot_product_laws",
    "fit_mixture",
    "log_expected_likelihood",
    "special",
    "summarize",
    "summarize_axes",
    "uniformity_test",
    "use_backend",
]
