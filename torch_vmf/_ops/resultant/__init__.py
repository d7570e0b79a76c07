"""All that fitting asks of a chunk of rows, dense or sparse: their lengths, and two products."""

from typing import TypeAlias

from torch import Tensor

from ..._geometry import contract, length, with_rank
from ..._precision import precise_dtype
from ..._sparse import SparseRows
from . import portable

Chunk: TypeAlias = Tensor | SparseRows


def upcast_rows(x: Chunk) -> Chunk:
    return x.to(precise_dtype(x.device))


def lengths(x: Chunk) -> Tensor:
    """The precise length of each row."""
    if isinstance(x, Tensor):
        return length(x).squeeze(-1)
    return portable.sparse_lengths(x.to(precise_dtype(x.device)))


def project(x: Chunk, vectors: Tensor) -> Tensor:
    """`vectors @ x.T`, of shape (K, rows)."""
    if isinstance(x, Tensor):
        return vectors @ x.T
    return portable.sparse_project(x, vectors)


def combine(x: Chunk, weights: Tensor) -> Tensor:
    """`weights @ x`, of shape (K, d)."""
    if isinstance(x, Tensor):
        return weights @ x
    return portable.sparse_combine(x, weights)


def sum_directions(x: Chunk, weights: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The weighted sum of the rows' directions, of this shape (..., d), and the rows' lengths."""
    if isinstance(x, Tensor) and len(shape) == 1:
        return portable.sum_directions(x, weights)
    x = upcast_rows(x)
    row_lengths = lengths(x)
    factors = with_rank(weights, len(shape)) / with_rank(row_lengths, len(shape))
    if isinstance(x, Tensor):
        sums = contract(factors.unsqueeze(-1), with_rank(x, len(shape) + 1), (1, *shape))
    else:
        sums = combine(x, factors.reshape(len(x), -1).T)
    return sums.reshape(shape), row_lengths
