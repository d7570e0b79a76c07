"""Hoff's (2009) exact sampler of frames.

Each column is proposed from a von Mises-Fisher law in the complement of those before it. Projecting
shortens its parameter, and it is accepted with the ratio by which its normaliser has shrunk.
"""

import math

import torch
from torch import Generator, Tensor
from torch.nn.functional import pad

from ..._autodiff import Normalizer, Term
from ..._autodiff import draw as draw_direction
from .limits import check_singular_values
from .partition import partition
from .rejection import first_accepted, owners

# Acceptance is least at equal, large singular values: 2^(-p (p - 1) / 4), or 3% at five columns.
_SAFE_COLUMNS = 5
_LEAST_RATE = 0.01
_MOST_WASTED_ENTRIES = 1e9


def draw(natural: Tensor, shape: list[int], generator: Generator) -> Tensor:
    rows, columns = natural.shape[-2:]
    owner = owners(natural, shape)
    u, s, vh = torch.linalg.svd(natural.reshape(-1, rows, columns), full_matrices=False)
    check_singular_values(s)
    bounds = torch.stack([_log_partition(s[:, j], rows - j) for j in range(columns)], -1)
    if columns > _SAFE_COLUMNS and len(owner):
        _refuse_hopeless((partition(rows, s).log - bounds.sum(-1))[owner].exp(), rows * columns)
    axes = u * s[:, None]
    frames = first_accepted(
        lambda index: _propose(axes[index], bounds[index], generator), owner, natural.shape[-2:]
    )
    return frames.view(*shape, rows, columns) @ vh.view(*natural.shape[:-2], columns, columns)


def _refuse_hopeless(rates: Tensor, entries: int) -> None:
    proposals = (1 / rates[rates < _LEAST_RATE]).sum().item()
    if proposals * entries > _MOST_WASTED_ENTRIES:
        raise ValueError(
            "exact sampling is out of reach: with this many large singular values in natural, "
            f"rejection accepts {rates.min().item():.1e} of its proposals. These samples need "
            f"{proposals:.1e} proposals, and the limit for frames of this size is "
            f"{_MOST_WASTED_ENTRIES / entries:.1e} in one call."
        )


def _log_partition(concentration: Tensor, dim: int) -> Tensor:
    if dim == 1:  # The last column of a square frame has only a sign to choose.
        return torch.logaddexp(concentration, -concentration) - math.log(2)
    return Normalizer(concentration, dim)(Term.LOG_PARTITION)


def _propose(axes: Tensor, bounds: Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
    """The accepted frames and their positions. A proposal is dropped at its first failure."""
    dim, columns = axes.shape[1:]
    uniform = axes.new_empty(2, len(axes)).uniform_(generator=generator)
    shrinkage = _log_partition(axes[..., 0].norm(dim=-1), dim) - bounds[:, 0]
    kept = (uniform[0].log() <= shrinkage).nonzero()[:, 0]
    axes = axes[kept]
    if dim == 1:
        is_positive = uniform[1, kept, None, None] < torch.sigmoid(2 * axes)
        return 2 * is_positive.double() - 1, kept
    first = draw_direction(axes[..., 0], None, kept.shape, generator)[..., None]
    if columns == 1 or not len(kept):
        return first.expand_as(axes), kept
    rest, alive = _propose(_reflect(axes[..., 1:], first)[:, 1:], bounds[kept, 1:], generator)
    first = first[alive]
    return torch.cat([first, _reflect(pad(rest, (0, 0, 1, 0)), first)], -1), kept[alive]


def _reflect(matrix: Tensor, column: Tensor) -> Tensor:
    """The reflection that swaps a unit column with the first axis, of the sign that is farther."""
    normal = column.clone()
    normal[:, 0] += torch.ones_like(column[:, 0]).copysign(column[:, 0])
    return matrix - normal * ((normal * matrix).sum(1, keepdim=True) / normal[:, :1].abs())
