"""The eigendecomposition in plain torch."""

import torch
from torch import Tensor

from ..._runtime.backends import with_kernels
from ..small_rows import is_small


@with_kernels("numba", when=is_small)
def eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """For symmetric float64 matrices whose entries are below 1e301."""
    return torch.linalg.eigh(matrix)
