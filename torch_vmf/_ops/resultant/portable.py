"""The passes over rows in plain torch, which can be differentiated."""

import torch
from torch import Tensor

from ..._geometry import length
from ..._precision import upcast
from ..._runtime.backends import with_kernels
from ..._sparse import SparseRows
from ..core import is_differentiated


def _is_plain_on_cpu(x: Tensor | SparseRows, *others: Tensor) -> bool:
    """The kernels have no derivatives."""
    values = x if isinstance(x, Tensor) else x.values
    return values.is_cpu and not is_differentiated(values, *others)


@with_kernels("numba", when=_is_plain_on_cpu)
def sum_directions(x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    x = upcast(x)
    lengths = length(x).squeeze(-1)
    return ((weights / lengths)[:, None] * x).sum(0), lengths


@with_kernels("numba", when=_is_plain_on_cpu)
def sparse_lengths(x: SparseRows) -> Tensor:
    merged = _as_coo(x).coalesce()
    squares = merged.values().square()
    return squares.new_zeros(len(x)).index_add(0, merged.indices()[0], squares).sqrt()


@with_kernels("numba", when=_is_plain_on_cpu)
def sparse_project(x: SparseRows, vectors: Tensor) -> Tensor:
    return torch.sparse.mm(_as_coo(x), vectors.T).T


@with_kernels("numba", when=_is_plain_on_cpu)
def sparse_combine(x: SparseRows, weights: Tensor) -> Tensor:
    return torch.sparse.mm(_as_coo(x).t(), weights.T).T


def _as_coo(x: SparseRows) -> Tensor:
    places = torch.stack([x.entry_rows(), x.columns])
    return torch.sparse_coo_tensor(places, x.values, x.shape, check_invariants=False)
