"""All that fitting asks of a chunk of rows, dense or sparse: their lengths, and two products."""

from typing import TypeAlias

import torch
from torch import Tensor

from .._backends.choice import with_kernels
from .._core.op import is_differentiated
from .._tensors.geometry import contract, length, with_rank
from .._tensors.precision import to_widest, widest_dtype
from .sparse import SparseRows

Chunk: TypeAlias = Tensor | SparseRows


def upcast_rows(x: Chunk) -> Chunk:
    return x.to(widest_dtype(x.device))


def lengths(x: Chunk) -> Tensor:
    """The precise length of each row."""
    if isinstance(x, Tensor):
        return length(x).squeeze(-1)
    return sparse_lengths(x.to(widest_dtype(x.device)))


def project(x: Chunk, vectors: Tensor) -> Tensor:
    """`vectors @ x.T`, of shape (K, rows)."""
    if isinstance(x, Tensor):
        return vectors @ x.T
    return sparse_project(x, vectors)


def combine(x: Chunk, weights: Tensor) -> Tensor:
    """`weights @ x`, of shape (K, d)."""
    if isinstance(x, Tensor):
        return weights @ x
    return sparse_combine(x, weights)


def sum_directions(x: Chunk, weights: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The weighted sum of the rows' directions, of this shape (..., d), and the rows' lengths."""
    if isinstance(x, Tensor) and len(shape) == 1:
        return sum_one_sample(x, weights)
    x = upcast_rows(x)
    row_lengths = lengths(x)
    divisors = row_lengths.masked_fill(row_lengths == 0, 1)  # An empty sparse row adds nothing.
    factors = with_rank(weights, len(shape)) / with_rank(divisors, len(shape))
    if isinstance(x, Tensor):
        sums = contract(factors.unsqueeze(-1), with_rank(x, len(shape) + 1), (1, *shape))
    else:
        sums = combine(x, factors.reshape(len(x), -1).T)
    return sums.reshape(shape), row_lengths


def _is_plain_on_cpu(x: Tensor | SparseRows, *others: Tensor) -> bool:
    """The kernels have no derivatives."""
    values = x if isinstance(x, Tensor) else x.values
    return values.is_cpu and not is_differentiated(values, *others)


@with_kernels("numba", when=_is_plain_on_cpu)
def sum_one_sample(x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    x = to_widest(x)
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
