"""The table of laws that the contract suite holds to torch's conventions. A law joins with a line.

Each entry builds its law from unconstrained tensors: vectors (..., d) and scalars (...).
"""

from collections.abc import Callable
from typing import NamedTuple

from torch.nn.functional import normalize

import torch_vmf as tv


class Entry(NamedTuple):
    build: Callable
    has_parameters: bool = True


def _uniform(vector, scalar):
    law = tv.SphericalUniform(vector.shape[-1], dtype=vector.dtype, device=vector.device)
    return law.expand(scalar.shape)


LAWS = {
    "vmf": Entry(lambda v, s: tv.VonMisesFisher(normalize(v, dim=-1), s.exp())),
    "natural": Entry(lambda v, s: tv.VonMisesFisher.from_natural(v * s.exp()[..., None])),
    "uniform": Entry(_uniform, has_parameters=False),
}
