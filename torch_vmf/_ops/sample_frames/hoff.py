"""Hoff's (2009) exact sampler of frames.

Each column is proposed from a von Mises-Fisher distribution in the complement of those before it.
Projecting shortens its parameter, and it is accepted with the ratio by which its normaliser has
shrunk. One failure rejects the frame, so as few as 2^(-p (p - 1) / 4) pass, at equal and large
singular values.
"""

import math

import torch
from torch import Generator, Tensor
from torch.nn.functional import pad

from ..._numerics.rejection import first_accepted
from ..normalizer import term
from ..parameters import Natural
from ..sample import draw as draw_direction


def draw_whole(axes: Tensor, index: Tensor, generator: Generator) -> Tensor:
    """A frame for each entry of `index`, from parameters whose columns are orthogonal."""
    rows, columns = axes.shape[1:]
    lengths = axes.norm(dim=1)
    bounds = torch.stack([column_partition(lengths[:, j], rows - j) for j in range(columns)], -1)
    propose = lambda own: _propose(axes[own], bounds[own], generator)
    return first_accepted(propose, index, axes.new_empty(len(index), rows, columns))


def column_partition(concentration: Tensor, dim: int) -> Tensor:
    """The log-partition of a single column."""
    if dim == 1:  # The last column of a square frame has only a sign to choose.
        return torch.logaddexp(concentration, -concentration) - math.log(2)
    return term("log_partition", concentration, dim)


def in_complement(matrix: Tensor, column: Tensor) -> Tensor:
    """The coordinates of a matrix in the complement of a unit column."""
    return _reflect(matrix, column)[:, 1:]


def joined(column: Tensor, rest: Tensor) -> Tensor:
    """A unit column, followed by a frame that is given in the coordinates of its complement."""
    return torch.cat([column, _reflect(pad(rest, (0, 0, 1, 0)), column)], -1)


def _propose(axes: Tensor, bounds: Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
    """The accepted frames and their positions. A proposal is dropped at its first failure."""
    dim, columns = axes.shape[1:]
    uniform = axes.new_empty(2, len(axes)).uniform_(generator=generator)
    shrinkage = column_partition(axes[..., 0].norm(dim=-1), dim) - bounds[:, 0]
    kept = (uniform[0].log() <= shrinkage).nonzero()[:, 0]
    axes = axes[kept]
    if dim == 1:
        is_positive = uniform[1, kept, None, None] < torch.sigmoid(2 * axes)
        return 2 * is_positive.double() - 1, kept
    first = draw_direction(Natural(axes[..., 0]), kept.shape, generator)[..., None]
    if columns == 1 or not len(kept):
        return first.expand_as(axes), kept
    rest, alive = _propose(in_complement(axes[..., 1:], first), bounds[kept, 1:], generator)
    return joined(first[alive], rest), kept[alive]


def _reflect(matrix: Tensor, column: Tensor) -> Tensor:
    """The reflection that swaps a unit column with the first axis, of the sign that is farther."""
    normal = column.clone()
    normal[:, 0] += torch.ones_like(column[:, 0]).copysign(column[:, 0])
    return matrix - normal * ((normal * matrix).sum(1, keepdim=True) / normal[:, :1].abs())
