"""Every distribution as a Pyro distribution of the same name, and a guide for spherical sites.

A law joins with one line here: `class Name(tv.Name, PyroLaw): ...`.
"""

try:
    import pyro  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'torch_vmf.pyro needs Pyro. Install it with: pip install "torch-vmf[pyro]"', name="pyro"
    ) from error

from ._conjugate import SphericalUniform as SphericalUniform
from ._conjugate import VonMisesFisher as VonMisesFisher
from ._guide import AutoVonMisesFisher as AutoVonMisesFisher
from ._law import PyroLaw

__all__ = ["AutoVonMisesFisher", *(law.__name__ for law in PyroLaw.__subclasses__())]
