"""The Pyro classes that add no method of their own."""

import torch

import torch_vmf as tv

from ._angular import PyroSymmetric, PyroWithAngle
from ._conjugate import VonMisesFisher
from ._law import PyroLaw


class PowerSpherical(tv.PowerSpherical, PyroSymmetric): ...


class SphericalCauchy(tv.SphericalCauchy, PyroSymmetric): ...


class Saw(tv.Saw, PyroSymmetric): ...


class VonMisesFisherMixture(tv.VonMisesFisherMixture, PyroLaw):
    _component_law = VonMisesFisher


class Watson(tv.Watson, PyroSymmetric): ...


class Bingham(tv.Bingham, PyroWithAngle): ...  # type: ignore[misc]  # Its `angle` calls Pyro's.


class Kent(tv.Kent, PyroWithAngle): ...


class StiefelUniform(tv.StiefelUniform, PyroLaw): ...


class MatrixVonMisesFisher(tv.MatrixVonMisesFisher, PyroLaw): ...


# Releases 0.1.0 and 0.2.0 stored them under their public names.
for _law in (
    PowerSpherical,
    Saw,
    VonMisesFisherMixture,
    Watson,
    Bingham,
    Kent,
    StiefelUniform,
    MatrixVonMisesFisher,
):
    torch.serialization.add_safe_globals([(_law, f"torch_vmf.pyro.{_law.__name__}")])
