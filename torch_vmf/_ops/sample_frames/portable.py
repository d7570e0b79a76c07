"""An exact sampler of frames that rejects one column at a time, and never the whole frame.

With F = U diag(s), the first column x has the density exp(s_1 u_1'x + L(t)), where L is the
log-partition of the other columns, and t the singular values of their parameter in the complement
of x. Projecting shrinks singular values, so L(t) <= L(s_2, ...): propose x from a von Mises-Fisher
distribution, and accept it with the ratio. About 2^(-(p - 1) / 2) pass at worst, which is 4% for
ten columns.
"""

import torch
from torch import Generator, Tensor

from ..._numerics.limits import check_range
from ..._numerics.rejection import chunks, first_accepted, parameter_index
from ..cumulants.partition import partition
from ..parameters import Natural
from ..sample import draw as draw_direction
from .hoff import column_partition, draw_whole, in_complement, joined

_MOST_WHOLE_COLUMNS = 5  # Rejecting whole frames is cheaper up to here, where 3% of them pass.


def draw(natural: Tensor, shape: torch.Size, generator: Generator) -> Tensor:
    event_shape = natural.shape[-2:]
    factors = torch.linalg.svd(natural.reshape(-1, *event_shape), full_matrices=False)
    check_range("natural has a singular value", factors.S)
    index = parameter_index(natural.shape[:-2], shape, natural.device)
    frames = natural.new_empty(len(index), *event_shape)
    for chunk in chunks(index, event_shape.numel()):
        used, local = index[chunk].unique(return_inverse=True)
        frames[chunk] = _draw([factor[used] for factor in factors], local, generator)
    return frames.view(*shape, *event_shape)


def _draw(factors: list[Tensor], index: Tensor, generator: Generator) -> Tensor:
    """A frame for each entry of `index`, from a batch of singular value decompositions."""
    u, s, vh = factors
    axes = u * s[:, None]
    if s.shape[-1] <= _MOST_WHOLE_COLUMNS:
        return draw_whole(axes, index, generator) @ vh[index]

    def propose(own: Tensor) -> tuple[Tensor, Tensor]:
        x = draw_direction(Natural(axes[own, :, 0]), own.shape, generator)[..., None]
        projected = _projected_values(u[own, :, 1:].mT @ x, s[own, 1:])
        level = s.new_empty(len(own)).uniform_(generator=generator).log()
        kept = _is_accepted(level, x.shape[1] - 1, projected, s[own, 1:]).nonzero()[:, 0]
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
