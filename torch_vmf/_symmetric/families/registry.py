"""The families by name, and their constants and bindings for kernels."""

import functools
from typing import cast

import torch

from ..._backends import primitives
from ..._backends.binding import Choices
from ..._backends.tables import Table
from . import cauchy, given, power, vmf, vmf_3d, watson
from .common import header, node_entries
from .interface import Draws, Family

_GIVEN: Draws = given  # It has no density, so only the ops that draw may ask for it.
_FAMILIES: dict[str, Family] = {
    "cauchy": cauchy,
    "given": cast(Family, _GIVEN),
    "power": power,
    "vmf": vmf,
    "watson": watson,
}


def family_for(name: str, dim: float) -> Family:
    return vmf_3d if name == "vmf" and dim == 3 else _FAMILIES[name]


def specialize(name: str, dim: float, dtype: torch.dtype = torch.float64) -> Choices:
    """The choices that bind a kernel to a family, with inner loops in `dtype`."""
    narrow = primitives.narrow if dtype == torch.float64 else primitives.to_float32
    return ("family", family_for(name, dim)), ("narrow", narrow)


@functools.cache
def rule_for(name: str, dim: float, dtype: torch.dtype) -> Table:
    """A family's constants at one dimension, for results as accurate as `dtype`."""
    family = family_for(name, dim)
    wider = None if dtype == torch.float64 else lambda: rule_for(name, dim, torch.float64)
    return Table([*header(dim, family.IS_AXIAL), *family.constants(dim, dtype)], wider)


@functools.cache
def nodes_for(name: str, dim: float, dtype: torch.dtype) -> Table:
    """The Gauss-Legendre rule of `integrals`, with the depth at which the density is cut."""
    return Table(node_entries(*family_for(name, dim).NODES[dtype == torch.float64]))
