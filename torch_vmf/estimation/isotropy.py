"""In how many directions a sample scatters about its mean.

With tangent covariance S, the mean's squared error is nearly a multiple of chi-square with
(tr S)^2 / tr(S^2) degrees of freedom (Box, 1954). That is d - 1 for isotropic scatter, and far
less for text embeddings.
"""

import math

import torch
from torch import Tensor

from .._geometry import unit, with_rank
from .data import chunk_rows
from .resultant import Resultant

_MOST_ROWS = 256  # They give the degrees to about a tenth, and a cone hardly feels that.
_SURPRISE = 5  # Isotropic scatter is rejected about once in a thousand samples.


def scatter_degrees(x: Tensor, weights: Tensor, sample: Resultant) -> Tensor:
    """d - 1, or Box's degrees where isotropy is clearly rejected. It is not differentiated."""
    direction, size = sample.direction.detach(), sample.size.detach()
    batch, dim = direction.shape[:-1], direction.shape[-1]
    degrees = direction.new_full(batch, dim - 1)
    if dim == 2 or len(x) < 4 or not batch.numel():
        return degrees
    rows, chosen = _thin(with_rank(weights.detach(), len(batch) + 1), size)
    rows, chosen = (t.expand(-1, *batch).reshape(len(t), -1).T for t in (rows, chosen))
    x = with_rank(x.detach(), len(batch) + 2).expand(-1, *batch, dim)
    members = torch.arange(len(rows), device=x.device)
    for chunk in members.split(chunk_rows(x.device, rows.shape[1], dim)):
        index = torch.unravel_index(chunk[:, None], batch) if batch else ()
        points, axis = unit(x[(rows[chunk], *index)]), direction[index]
        tangents = points - (points @ axis.view(-1, dim, 1)) * axis
        degrees.view(-1)[chunk] = _degrees(tangents, chosen[chunk].to(tangents))
    return degrees


def _thin(weights: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
    """Rows, and which of them are chosen: by a fixed lottery on the weights, to count equally."""
    generator = torch.Generator().manual_seed(0)
    levels = 1 - torch.rand(len(weights), generator=generator, device="cpu", dtype=torch.float64)
    chances = weights * (size / weights.sum(0))
    odds = chances / with_rank(levels.to(weights), weights.dim())
    odds, rows = odds.topk(min(len(weights), _MOST_ROWS), dim=0)
    return rows, odds >= 1


def _degrees(tangents: Tensor, chosen: Tensor) -> Tensor:
    """Of samples (members, rows, d), in which the rows that are `chosen` count."""
    n, full = chosen.sum(-1), tangents.shape[-1] - 1
    mean = (chosen / n[:, None])[:, None] @ tangents
    y = (tangents - mean).mul_(chosen[..., None])
    gram = y @ y.mT if y.shape[1] < y.shape[2] else y.mT @ y
    squares = torch.linalg.vector_norm(y, dim=-1).square()
    total = squares.sum(-1).square()
    pairs, selves = gram.square_().sum((1, 2)) / total, squares.square().sum(-1) / total
    # Himeno and Yamada's (2014) unbiased estimates of tr(S^2) and (tr S)^2, less a common factor.
    trace_of_square = (n - 1) * (n - 2) * pairs + 1 - n * (n - 1) * selves
    square_of_trace = 2 * pairs + n * (n - 3) + 1 - n * (n - 1) * selves
    degrees = square_of_trace / trace_of_square
    # John's test. Under isotropy this is a centred chi-square; the bound is Laurent and Massart's.
    excess = (full / degrees - 1) * (n * (n - 3)).sqrt() * full / 2
    bound = math.sqrt(2 * (full - 1) * (full + 2) * _SURPRISE) + 2 * _SURPRISE
    return torch.where((n >= 4) & (excess > bound), degrees.clamp(min=1), full)
