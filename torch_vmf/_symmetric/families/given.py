"""The family whose parameter is t itself, for laws that draw their angles in some other way."""

import torch

from ..._backends.primitives import Real
from ..._backends.tables import Table
from .common import nan_if_invalid as nan_if_invalid

IS_AXIAL = False
ACCEPTANCE, UNIFORMS = 1.0, 1
SINGULAR_DIMS: tuple[int, ...] = ()
NODES = {False: (1, 0.0), True: (1, 0.0)}


def constants(dim: float, dtype: torch.dtype) -> list[float]:
    return []


def propose(k: Real, dim: Real, u: Real, v: Real, w: Real) -> tuple[Real, Real]:
    return k, u < 0


def dy_dk(k: Real, t: Real, rule: Table, nodes: Table) -> Real:
    return 1 / k
