"""The families of angles on which kernels specialise. Each is a module of formulas.

Notation: d is the dimension, k the concentration, theta the angle from the mode, t = tan(theta / 2)
and y = log t. A family's density on the sphere is proportional to exp(-k T), for a statistic T of
the angle that is 0 at the mode. With these members it gets fused samples, gradients and tails:

    constants(dim, dtype)         the numbers that follow `common.header` in its `rule`
    nan_if_invalid(k)             k, or NaN outside the family's range
    IS_AXIAL                      whether theta and pi - theta are equally likely
    statistic(k, y)               T, to which the sign of k may add a constant
    statistic_slope(y)            dT/dy
    Terms, DERIVATIVES            what its normaliser gives, and each term's derivative
    normalizer(k, rule)           those terms; the first are as in `common.Terms`
    mean(k, rule)                 E[T] alone
    propose(k, dim, u, v, w)      t from three uniform values, and whether it is rejected
    ACCEPTANCE                    the least share of proposals that pass
    mode_and_width(k, dim)        exp(x) at the peak of the density of x, and that peak's width
    dy_dk, tail_mass              from `quadrature`, or in closed form
    window, node, NODES           what `quadrature` needs

An axial family is folded at the equator: its tails, quantiles and density of y are those of
min(theta, pi - theta). The variable x runs over the whole line, and has one peak. It is y, or
log tan(theta) for a folded angle.

Formulas reach the family through the global name `family`, which binding replaces.
"""

import functools
from types import ModuleType

import torch

from ..._backends import primitives
from ..._backends.binding import Choices
from ..._backends.tables import Table
from . import given, power, vmf, vmf_3d, watson
from .common import header, node_entries

_FAMILIES = {"given": given, "power": power, "vmf": vmf, "watson": watson}


def family_for(name: str, dim: float) -> ModuleType:
    return vmf_3d if name == "vmf" and dim == 3 else _FAMILIES[name]


def specialize(name: str, dim: float, dtype: torch.dtype = torch.float64) -> Choices:
    """The choices that bind a kernel to a family, with inner loops in `dtype`."""
    narrow = primitives.narrow if dtype == torch.float64 else primitives.to_float32
    return ("family", family_for(name, dim)), ("narrow", narrow)


@functools.cache
def rule_for(name: str, dim: float, dtype: torch.dtype) -> Table:
    """A family's constants at one dimension, for results as accurate as `dtype`."""
    family = family_for(name, dim)
    return Table([*header(dim, family.IS_AXIAL), *family.constants(dim, dtype)])


@functools.cache
def nodes_for(name: str, dim: float, dtype: torch.dtype) -> Table:
    """The Gauss-Legendre rule of `quadrature`, with the depth at which the density is cut."""
    return Table(node_entries(*family_for(name, dim).NODES[dtype == torch.float64]))
