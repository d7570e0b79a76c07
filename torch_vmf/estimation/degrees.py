"""The number of directions in which a sample scatters, on which cones and tests depend.

With tangent covariance S, the mean's squared error is nearly a multiple of chi-square with
(tr S)^2 / tr(S^2) degrees of freedom (Box, 1954). That is d - 1 for isotropic scatter, and far
less for text embeddings. It is estimated from a subsample, and is not differentiated.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._tensors.geometry import unit, with_rank
from .data import Points, chunk_rows
from .resultant import Resultant
from .sparse import SparseRows, without_empty_columns

MOST_ROWS = 256  # They give the degrees to about a tenth, and a cone hardly feels that.
_LOG_FALSE_ALARMS = -5  # The test's bound is loose: it errs about once in a thousand samples.
# In simulations, the test missed unequal scatter in up to this many points so often that 95% cones
# covered less than 91%.
_FEW_POINTS = 12
# From n such points, the estimate less 1 is lowered by this over n - 1 of itself. That lifted the
# worst simulated coverage, of three points with a spectrum like that of embeddings, above 90%.
_MARGIN = 1.35


def scatter_degrees(x: Points, weights: Tensor, sample: Resultant) -> Tensor:
    """The degrees of freedom of the cone about the mean direction."""
    direction, size = sample.direction.detach(), sample.size.detach()
    dim = direction.shape[-1]
    degrees = size.new_full(size.shape, dim - 1)
    if dim == 2 or len(x) < 3:
        return degrees
    whole = x.detach(), weights.detach(), size
    for members, axis, [(points, chosen)] in subsamples([whole], direction[..., None, :]):
        degrees.view(-1)[members] = degrees_of(tangents(points, axis), chosen, dim - 1)
    return degrees.masked_fill(sample.gap == 0, dim - 1)


def degrees_of(vectors: Tensor, chosen: Tensor, most: int) -> Tensor:
    """Of samples (members, rows, d), in which the rows that are `chosen` count.

    They are Box's where isotropy is clearly rejected, and `most` where it is not. Few points cannot
    reject it, so theirs are a cautious estimate. That is a whole number, so that it stays constant
    when the points move a little.
    """
    n = chosen.sum(-1)
    _, general, normal = box_ratios(centred(vectors, chosen), n)
    # John's test. Under isotropy this is a centred chi-square; the bound is Laurent and Massart's.
    excess = (most / general - 1) * (n * (n - 3)).sqrt() * most / 2
    bound = math.sqrt(-2 * (most - 1) * (most + 2) * _LOG_FALSE_ALARMS) - 2 * _LOG_FALSE_ALARMS
    degrees = torch.where((n >= 4) & (excess > bound), general.clamp(min=1), most)
    cautious = (1 + (normal - 1) * (1 - _MARGIN / (n - 1))).round()
    return torch.where((n >= 3) & (n <= _FEW_POINTS), cautious.fmin(degrees), degrees)


def tangents(points: Tensor, axis: Tensor) -> Tensor:
    return points - (points @ axis.mT) * axis


def centred(vectors: Tensor, chosen: Tensor) -> Tensor:
    """The chosen rows less their mean, and zeros for the others."""
    mean = (chosen / chosen.sum(-1, keepdim=True))[:, None] @ vectors
    return (vectors - mean).mul_(chosen[..., None])


def sum_of_squared_products(y: Tensor) -> Tensor:
    """Over all pairs of rows. It is tr(S^2) for S = y'y."""
    return (y @ y.mT if y.shape[1] < y.shape[2] else y.mT @ y).square_().sum((1, 2))


class BoxRatios(NamedTuple):
    """(tr S)^2 / tr(S^2), three ways."""

    sample: Tensor  # of the sample's own covariance
    general: Tensor  # from unbiased estimates of both terms, which need four points
    normal: Tensor  # from those that are unbiased for normal scatter, which need only three


def box_ratios(y: Tensor, n: Tensor) -> BoxRatios:
    """Of `n` centred rows in each member."""
    squares = torch.linalg.vector_norm(y, dim=-1).square()
    total = squares.sum(-1).square()
    pairs, selves = sum_of_squared_products(y) / total, squares.square().sum(-1) / total
    # Himeno and Yamada's (2014) estimates, less a common factor.
    trace_of_square = (n - 1) * (n - 2) * pairs + 1 - n * (n - 1) * selves
    square_of_trace = 2 * pairs + n * (n - 3) + 1 - n * (n - 1) * selves
    normal = (n - 2 * pairs) / ((n - 1) * pairs - 1).clamp(min=0)
    return BoxRatios(1 / pairs, square_of_trace / trace_of_square, normal)


def subsamples(
    samples: Sequence[tuple[Points, Tensor, Tensor]], vectors: Tensor, most_rows: int = MOST_ROWS
) -> Iterator[tuple[Tensor, Tensor, list[tuple[Tensor, Tensor]]]]:
    """A few rows of each sample, for some members of the batch at a time.

    Args:
        samples: each one's points, weights and effective size.
        vectors: of shape (..., m, d), with the whole batch.
        most_rows: of each sample.

    Yields:
        The members' flat indices; their vectors; and each sample's unit vectors (members, rows, d)
        with a 1 for each row that counts. If all samples are sparse, one coordinate of both stands
        for all the columns that are empty.
    """
    batch = vectors.shape[:-2]
    if not batch.numel():
        return
    draws = [_draw(weights, size.expand(batch), most_rows) for _, weights, size in samples]
    vectors, count = vectors.reshape(-1, *vectors.shape[-2:]), sum(r.shape[1] for r, _ in draws)
    step = chunk_rows(vectors.device, count, vectors.shape[-1])
    for members in torch.arange(len(vectors), device=vectors.device).split(step):
        some = vectors[members]
        parts = [
            _gather(x, rows[members], members, batch)
            for (x, _, _), (rows, _) in zip(samples, draws, strict=True)
        ]
        if len(sparse := [part for part in parts if isinstance(part, SparseRows)]) == len(parts):
            used, parts[:] = without_empty_columns(*sparse)
            rest = some.index_fill(-1, used, 0).norm(dim=-1, keepdim=True)
            some = torch.cat([some[..., used], rest], -1)
        points = [unit(part.to_dense()).unflatten(0, (len(members), -1)) for part in parts]
        counted = [chosen[members].to(some) for _, chosen in draws]
        yield members, some, list(zip(points, counted, strict=True))


def _draw(weights: Tensor, size: Tensor, most_rows: int) -> tuple[Tensor, Tensor]:
    """Rows (members, rows), and which count: a seeded draw by weight, so those count equally."""
    generator = torch.Generator().manual_seed(0)
    levels = 1 - torch.rand(len(weights), generator=generator, device="cpu", dtype=torch.float64)
    weights = with_rank(weights, size.dim() + 1)
    odds = weights * (size / weights.sum(0)) / with_rank(levels.to(weights), weights.dim())
    odds, rows = odds.reshape(len(odds), -1).T.topk(min(len(weights), most_rows))
    return rows, odds >= 1


def _gather(x: Points, rows: Tensor, members: Tensor, batch: torch.Size) -> Tensor | SparseRows:
    """These rows (members, rows) of some members of the batch, one member after another."""
    if isinstance(x, SparseRows):
        return x[rows.flatten()]
    if not isinstance(x, Tensor):
        needed, rows = rows.unique(return_inverse=True)
        x = x[needed]
    index = torch.unravel_index(members[:, None], batch) if batch else ()
    return with_rank(x, len(batch) + 2).expand(-1, *batch, -1)[(rows, *index)].flatten(0, 1)
