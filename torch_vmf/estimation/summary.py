"""Summary statistics, confidence cones and the test of uniformity.

A cone depends on the number of directions in which the sample scatters about its mean.
With tangent covariance S, the mean's squared error is nearly a multiple of chi-square with
(tr S)^2 / tr(S^2) degrees of freedom (Box, 1954). That is d - 1 for isotropic scatter, and far
less for text embeddings.
"""

import math
import numbers

import torch
from torch import Tensor

from .._core.gradients import limit_derivatives
from .._tensors.geometry import unit, with_rank
from .data import ArrayLike, Points, chunk_rows, read_shard
from .quantile import f_quantile
from .ranks import Ranks
from .resultant import Resultant, resultant
from .sparse import SparseRows

_NO_DERIVATIVE = "the default cone has no derivative in the weights: detach them"
_UNEVEN = "the default cone of points that scatter unequally has no derivative: detach x"


class Summary:
    """What `summarize` returns. Each statistic has the sample's batch shape."""

    def __init__(self, sample: Resultant, degrees: Tensor, dtype: torch.dtype) -> None:
        self._sample, self._degrees, self._dtype = sample, degrees, dtype

    def __repr__(self) -> str:
        names = "mean_direction", "mean_resultant_length", "standard_error", "uniformity_pvalue"
        return "Summary(\n" + "".join(f"    {n}={getattr(self, n)},\n" for n in names) + ")"

    @property
    def mean_direction(self) -> Tensor:
        """The direction of the mean; the first axis where that is zero."""
        return self._sample.direction.to(self._dtype)

    @property
    def mean_resultant_length(self) -> Tensor:
        """R, the length of the mean. It is 0 for balanced points, and near 1 for tight ones."""
        return self._sample.length.to(self._dtype)

    @property
    def standard_error(self) -> Tensor:
        """sqrt(mean(sin^2) / (n R^2)), of the mean direction in radians.

        It is infinite where R = 0, and for a single point.
        """
        _, length, _, sine_square, size = self._sample
        error = _root(sine_square / size) / length
        return error.masked_fill((length == 0) | (size <= 1), math.inf).to(self._dtype)

    @property
    def uniformity_pvalue(self) -> Tensor:
        """Rayleigh's test, of d n R^2 against chi-square with d degrees of freedom."""
        direction, length, _, _, size = self._sample
        half_dim = torch.full_like(length, direction.shape[-1] / 2)
        return torch.special.gammaincc(half_dim, half_dim * size * length**2).to(self._dtype)

    def cone(self, level: float = 0.95, *, asymptotic: bool = False) -> Tensor:
        """The half-angle, in radians, of a confidence cone about `mean_direction`.

        It is pi, the whole sphere, where the data fix no direction or are a single point.

        Args:
            level: how often the cone is to hold the true direction.
            asymptotic: whether to give the textbook cone. The default allows for the scatter being
                estimated, as Student's interval does, and for its being unequal in different
                directions. The textbook cone is too narrow in both cases.
        """
        if not isinstance(level, numbers.Real) or not 0 < level < 1:
            raise ValueError(f"level must be a number between 0 and 1, but is {level!r}")
        direction, length, gap, sine_square, size = self._sample
        tangents = torch.full_like(size, direction.shape[-1] - 1)
        if asymptotic:
            reach = f_quantile(float(level), tangents, math.inf * tangents) / size
        else:
            # The quantile has no derivative in its degrees of freedom.
            count = limit_derivatives((size - 1).masked_fill(size <= 1, 1), 0, _NO_DERIVATIVE)
            reach = f_quantile(float(level), self._degrees, self._degrees * count) / count
            if (self._degrees % 1 != 0).any():  # Whole degrees do not move with the points.
                sine_square = limit_derivatives(sine_square, 0, _UNEVEN)
        # The mean could be zero if its error reaches that far, across the mean or along it.
        along = gap * (1 + length) - sine_square
        fixed = (reach * torch.maximum(sine_square, along) < length**2) & (size > 1)
        sine = _root(torch.where(fixed, reach * sine_square, 0)) / torch.where(fixed, length, 1)
        return torch.where(fixed, sine.asin(), math.pi).to(self._dtype)


def summarize(x: ArrayLike, weights: ArrayLike | None = None) -> Summary:
    """The mean direction of unit vectors, its confidence cone, and a test of uniformity.

    Args:
        x: unit vectors of shape (n, ..., d): a tensor, an array, a DataFrame or a sparse matrix.
        weights: relative weights of shape (n, ...). Weighted points count as
            sum(w)^2 / sum(w^2) equal ones, so the weights' scale does not matter.

    Example:
        >>> summary = summarize(torch.tensor([[0.6, 0.8], [0.8, 0.6], [0.28, 0.96]]))
        >>> summary.mean_direction, summary.cone().rad2deg().round()
        (tensor([0.5799, 0.8147]), tensor(55.))
    """
    shard = read_shard(x, weights, Ranks())
    sample = resultant(shard)
    return Summary(sample, scatter_degrees(shard.x, shard.weights, sample), shard.dtype)


def _root(square: Tensor) -> Tensor:
    """The square root, with gradient 0 at 0: NaN there would spread to the rest of a batch."""
    return square.masked_fill(square == 0, 1).sqrt().masked_fill(square == 0, 0)


_MOST_ROWS = 256  # They give the degrees to about a tenth, and a cone hardly feels that.
_LOG_FALSE_ALARMS = -5  # The test's bound is loose: it errs about once in a thousand samples.
# In simulations, the test missed unequal scatter in up to this many points so often that 95% cones
# covered less than 91%.
_FEW_POINTS = 12
# From n such points, the estimate less 1 is lowered by this over n - 1 of itself. That lifted the
# worst simulated coverage, of three points with a spectrum like that of embeddings, above 90%.
_MARGIN = 1.35


def scatter_degrees(x: Points, weights: Tensor, sample: Resultant) -> Tensor:
    """The cone's degrees of freedom, which are not differentiated.

    They are Box's where isotropy is clearly rejected, and d - 1 where it is not. Few points cannot
    reject it, so theirs are a cautious estimate. That is a whole number, so that it stays constant
    when the points move a little.
    """
    direction, size = sample.direction.detach(), sample.size.detach()
    batch, dim = direction.shape[:-1], direction.shape[-1]
    degrees = direction.new_full(batch, dim - 1)
    if dim == 2 or len(x) < 3 or not batch.numel():
        return degrees
    rows, chosen = _subsample(with_rank(weights.detach(), len(batch) + 1), size)
    rows, chosen = (t.expand(-1, *batch).reshape(len(t), -1).T for t in (rows, chosen))
    x, axes = x.detach(), direction.reshape(-1, 1, dim)
    members = torch.arange(len(rows), device=x.device)
    for some in members.split(chunk_rows(x.device, rows.shape[1], dim)):
        points, axis = _gather(x, rows[some], some, batch, axes[some])
        points = unit(points)
        tangents = points - (points @ axis.mT) * axis
        degrees.view(-1)[some] = _degrees(tangents, chosen[some].to(tangents), dim - 1)
    return degrees.masked_fill(sample.gap == 0, dim - 1)


def _subsample(weights: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
    """Rows, and which of them count: a seeded draw by weight, so that those count equally."""
    generator = torch.Generator().manual_seed(0)
    levels = 1 - torch.rand(len(weights), generator=generator, device="cpu", dtype=torch.float64)
    chances = weights * (size / weights.sum(0))
    odds = chances / with_rank(levels.to(weights), weights.dim())
    odds, rows = odds.topk(min(len(weights), _MOST_ROWS), dim=0)
    return rows, odds >= 1


def _gather(
    x: Points, rows: Tensor, members: Tensor, batch: torch.Size, axes: Tensor
) -> tuple[Tensor, Tensor]:
    """These rows (members, rows) of some members of the batch, and their axes in the same basis."""
    if isinstance(x, SparseRows):  # One coordinate stands for all the columns that are empty.
        part = x[rows.flatten()]
        used, columns = part.columns.unique(return_inverse=True)
        points = SparseRows(part.offsets, columns, part.values, len(used) + 1).to_dense()
        rest = axes.index_fill(-1, used.long(), 0).norm(dim=-1, keepdim=True)
        return points.unflatten(0, rows.shape), torch.cat([axes[..., used], rest], -1)
    if not isinstance(x, Tensor):
        needed, rows = rows.unique(return_inverse=True)
        x = x[needed]
    index = torch.unravel_index(members[:, None], batch) if batch else ()
    return with_rank(x, len(batch) + 2).expand(-1, *batch, -1)[(rows, *index)], axes


def _degrees(tangents: Tensor, chosen: Tensor, most: int) -> Tensor:
    """Of samples (members, rows, d), in which the rows that are `chosen` count."""
    n = chosen.sum(-1)
    mean = (chosen / n[:, None])[:, None] @ tangents
    y = (tangents - mean).mul_(chosen[..., None])
    gram = y @ y.mT if y.shape[1] < y.shape[2] else y.mT @ y
    squares = torch.linalg.vector_norm(y, dim=-1).square()
    total = squares.sum(-1).square()
    pairs, selves = gram.square_().sum((1, 2)) / total, squares.square().sum(-1) / total

    # Himeno and Yamada's (2014) unbiased estimates of tr(S^2) and (tr S)^2, less a common factor.
    trace_of_square = (n - 1) * (n - 2) * pairs + 1 - n * (n - 1) * selves
    square_of_trace = 2 * pairs + n * (n - 3) + 1 - n * (n - 1) * selves
    estimate = square_of_trace / trace_of_square
    # John's test. Under isotropy this is a centred chi-square; the bound is Laurent and Massart's.
    excess = (most / estimate - 1) * (n * (n - 3)).sqrt() * most / 2
    bound = math.sqrt(-2 * (most - 1) * (most + 2) * _LOG_FALSE_ALARMS) - 2 * _LOG_FALSE_ALARMS
    degrees = torch.where((n >= 4) & (excess > bound), estimate.clamp(min=1), most)

    # The same ratio from the estimates that are unbiased for normal scatter, which need only three.
    estimate = (n - 2 * pairs) / ((n - 1) * pairs - 1).clamp(min=0)
    cautious = (1 + (estimate - 1) * (1 - _MARGIN / (n - 1))).round()
    return torch.where((n >= 3) & (n <= _FEW_POINTS), cautious.fmin(degrees), degrees)
