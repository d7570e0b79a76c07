"""Exact samples of the matrix von Mises-Fisher distribution. They have no pathwise gradient.

Many columns are rejected one at a time.
With F = U diag(s), the first column x has the density exp(s_1 u_1'x + L(t)), where L is the
log-partition of the other columns, and t the singular values of their parameter in the complement
of x. Projecting shrinks singular values, so L(t) <= L(s_2, ...): propose x from a von Mises-Fisher
distribution, and accept it with the ratio. About 2^(-(p - 1) / 2) pass at worst, which is 4% for
ten columns.

A few are rejected as a whole, as in Hoff (2009).
Each column is proposed from a von Mises-Fisher distribution in the complement of those before it.
Projecting shortens its parameter, and it is accepted with the ratio by which its normaliser has
shrunk. One failure rejects the frame, so as few as 2^(-p (p - 1) / 4) pass, at equal and large
singular values.
"""

import math

import torch
from torch import Generator, Tensor
from torch.nn.functional import pad

from .._core.numerics import first_accepted, parameter_index, positions_in_chunks, seeded_generator
from .._core.op import Matrices, Op, Scalars
from .._core.validation import check_range
from .._symmetric.normalizer import term
from .._symmetric.parameters import Natural
from .._symmetric.sample import draw as draw_direction
from .._tensors.precision import in_float64
from .partition import partition


class SampleFrames(Op, name="sample_frames_SampleFrames"):
    """A frame for each entry of `rows`, which gives only its shape."""

    natural: Matrices
    rows: Scalars
    seed: Scalars
    waits = True

    def forward(self) -> Tensor:
        generator = seeded_generator(self.seed)
        return in_float64(lambda f: _draw_frames(f, self.rows.shape, generator), self.natural)

    def fake(self) -> Tensor:
        return self.empty(*self.natural.shape[-2:])


_MOST_WHOLE_COLUMNS = 5  # Rejecting whole frames is cheaper up to here, where 3% of them pass.


def _draw_frames(natural: Tensor, shape: torch.Size, generator: Generator) -> Tensor:
    event_shape = natural.shape[-2:]
    factors = torch.linalg.svd(natural.reshape(-1, *event_shape), full_matrices=False)
    check_range("natural has a singular value", factors.S)
    index = parameter_index(natural.shape[:-2], shape, natural.device)
    frames = natural.new_empty(len(index), *event_shape)
    for chunk in positions_in_chunks(index, event_shape.numel()):
        used, local = index[chunk].unique(return_inverse=True)
        frames[chunk] = _draw([factor[used] for factor in factors], local, generator)
    return frames.view(*shape, *event_shape)


def _draw(factors: list[Tensor], index: Tensor, generator: Generator) -> Tensor:
    """A frame for each entry of `index`, from a batch of singular value decompositions."""
    u, s, vh = factors
    axes = u * s[:, None]
    if s.shape[-1] <= _MOST_WHOLE_COLUMNS:
        return draw_whole(axes, index, generator) @ vh[index]

    def propose(members: Tensor) -> tuple[Tensor, Tensor]:
        x = draw_direction(Natural(axes[members, :, 0]), members.shape, generator)[..., None]
        projected = _projected_values(u[members, :, 1:].mT @ x, s[members, 1:])
        level = s.new_empty(len(members)).uniform_(generator=generator).log()
        kept = _is_accepted(level, x.shape[1] - 1, projected, s[members, 1:]).nonzero()[:, 0]
        return x[kept], kept

    first = first_accepted(propose, index, u.new_empty(len(index), u.shape[1], 1), u[0].numel())
    rest = torch.linalg.svd(in_complement(axes[index, :, 1:], first), full_matrices=False)
    each = torch.arange(len(index), device=index.device)
    return joined(first, _draw(list(rest), each, generator)) @ vh[index]


def _projected_values(z: Tensor, s: Tensor) -> Tensor:
    """The singular values of (I - x x') U diag(s), from z = U'x and the root of I - z z'."""
    slack = (1 - z.mT @ z).clamp(min=0)
    return torch.linalg.svdvals(s.diag_embed() - z * (z.mT * s[:, None]) / (1 + slack.sqrt()))


def _is_accepted(level: Tensor, rows: int, t: Tensor, s: Tensor) -> Tensor:
    """Whether `level` < L(t) - L(s), for t <= s. Bounds decide most cases without computing L.

    With A_d the mean length of a single column in d dimensions, A_n(s_i) <= dL/ds_i <=
    A_(n-p+1)(s_i). Above: given the others, a column is von Mises-Fisher in their complement, with
    a parameter no longer than s_i. Below: the others weight a column x by a factor that grows with
    |u_i'x|, since less of their own parameter is then projected away.
    """
    both = torch.stack([t, s])
    lower, upper = (
        torch.sub(*column_partition(both, dim)).sum(-1) for dim in (rows - s.shape[-1] + 1, rows)
    )
    accepted = level < lower
    undecided = (~accepted & (level < upper)).nonzero()[:, 0]
    if len(undecided):
        values, inverse = both[:, undecided].flatten(0, 1).unique(dim=0, return_inverse=True)
        exact = torch.sub(*partition(rows, values).log[inverse].view(2, -1))
        accepted[undecided] = level[undecided] < exact
    return accepted


def draw_whole(axes: Tensor, index: Tensor, generator: Generator) -> Tensor:
    """A frame for each entry of `index`, from parameters whose columns are orthogonal."""
    rows, columns = axes.shape[1:]
    lengths = axes.norm(dim=1)
    bounds = torch.stack([column_partition(lengths[:, j], rows - j) for j in range(columns)], -1)
    propose = lambda members: _propose(axes[members], bounds[members], generator)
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
