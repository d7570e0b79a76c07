"""Every distribution as a Pyro distribution of the same name, and guides for sites on manifolds."""

try:
    import pyro  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'torch_vmf.pyro needs Pyro. Install it with: pip install "torch-vmf[pyro]"', name="pyro"
    ) from error

from . import _hmc  # noqa: F401
from ._angular import dot_product_laws
from ._conjugate import SphericalUniform, VonMisesFisher
from ._distributions import (
    Bingham,
    Kent,
    MatrixVonMisesFisher,
    PowerSpherical,
    Saw,
    SphericalCauchy,
    StiefelUniform,
    VonMisesFisherMixture,
    Watson,
)
from ._guide import AutoVonMisesFisher
from ._rotations import AutoMatrixFisher, MatrixFisherSO3

__all__ = [
    "AutoMatrixFisher",
    "AutoVonMisesFisher",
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
    "dot_product_laws",
]
