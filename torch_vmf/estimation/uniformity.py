"""Tests of uniformity that sum a function psi of the cosine over pairs of points.

Under uniformity psi has mean 0, and so has its product with any other pair's. The sum's variance
then comes from single pairs, and its third moment from single pairs and triangles. Both are exact
at any n and d, and the p-value is that of the gamma distribution that has them.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._symmetric.normalizer import term
from .._tensors.geometry import unit
from .._tensors.precision import widest_dtype
from .axis import mean_and_scatter
from .data import ArrayLike, Points, chunk_rows, read_shard
from .products import Chunk, lengths, project, upcast_rows
from .ranks import Ranks
from .resultant import resultant
from .sparse import SparseRows, without_empty_columns

_MOST_PRODUCTS = 8192**2  # rows times the size of a block, until blocks reach their least size
_LEAST_BLOCK = 128
_HARMONICS = 60  # Later ones add nothing in float64.
_MOST_SHAPE = 1e12  # A gamma distribution of this shape is normal to six digits.


class HypothesisTest(NamedTuple):
    """What `uniformity_test` and `compare_means` return. Both parts have the batch's shape."""

    statistic: Tensor
    """It is large where the data speak against the null hypothesis."""
    pvalue: Tensor
    """The probability of so large a statistic under that hypothesis."""


class _Moments(NamedTuple):
    """Means under uniformity."""

    square: float  # of psi
    cube: float
    triangle: float  # of the product of psi over the three pairs of three points


@torch.no_grad()
def uniformity_test(x: ArrayLike) -> HypothesisTest:
    """Test whether unit vectors are uniform on the sphere, against any alternative.

    It sums exp(c x_i . x_j) over pairs of rows, with c = sqrt(d) + 4. The statistic is the number
    of standard deviations by which that sum exceeds its mean. It has no gradient.

    Above 8,192 rows it takes only the pairs within random blocks, so its time is at most linear
    in n. Rayleigh's and Bingham's tests then keep every row's evidence of a mean or an axis, and
    the result is the most significant of the three, corrected for that choice.

    Args:
        x: unit vectors of shape (n, ..., d), in any form that `summarize` takes.

    Example:
        >>> corners = torch.cat([torch.eye(3), -torch.eye(3)]).repeat(10, 1)
        >>> uniformity_test(corners).pvalue < 0.001
        tensor(True)
    """
    shard = read_shard(x, None, Ranks())
    points, sample = shard.x, resultant(shard)
    count, dim = len(points), points.shape[-1]
    block = max(_LEAST_BLOCK, _MOST_PRODUCTS // count)
    tests = [_exponential_test(points, math.ceil(count / block))]
    if count > block:
        tests.append(_rayleigh_test(sample.length, sample.size, dim))
    if count > block >= dim:  # The scatter matrix then costs no more than the blocks.
        scatter = mean_and_scatter(points, None)[1]
        tests.append(bingham_test(scatter.square().sum((-2, -1)), sample.size, dim))
    statistics, pvalues = map(torch.stack, zip(*tests, strict=True))
    least, which = pvalues.min(0, keepdim=True)
    pvalue = -torch.expm1(len(tests) * torch.log1p(-least[0]))  # Sidak's correction
    return HypothesisTest(statistics.gather(0, which)[0].to(shard.dtype), pvalue.to(shard.dtype))


def bingham_test(square: Tensor, size: Tensor, dim: int) -> HypothesisTest:
    """From tr(S^2) of the scatter matrix. Here psi is cos^2 - 1/d."""
    variance = 2 * (dim - 1) / (dim**2 * (dim + 2))
    cube = variance * 4 * (dim - 2) / (dim * (dim + 4))
    total = (size**2 * square - size - size * (size - 1) / dim) / 2
    return _test(total, size[None], _Moments(variance, cube, 2 * variance / (dim * (dim + 2))))


def _rayleigh_test(length: Tensor, size: Tensor, dim: int) -> HypothesisTest:
    """From the length of the mean. Here psi is the cosine."""
    return _test(((size * length) ** 2 - size) / 2, size[None], _Moments(1 / dim, 0, 1 / dim**2))


def _test(total: Tensor, sizes: Tensor, moments: _Moments) -> HypothesisTest:
    """Of a sum over the pairs within blocks, whose sizes are along the first axis."""
    pairs = (sizes * (sizes - 1) / 2).sum(0)
    triples = (sizes * (sizes - 1) * (sizes - 2).clamp(min=0)).sum(0)  # ordered ones
    deviation = (pairs * moments.square).sqrt()
    skewness = (pairs * moments.cube + triples * moments.triangle) / deviation**3
    shape, statistic = (4 / skewness**2).clamp(max=_MOST_SHAPE), total / deviation
    pvalue = torch.special.gammaincc(shape, (shape + statistic * shape.sqrt()).clamp(min=0))
    return HypothesisTest(statistic.where(pairs > 0, 0), pvalue.where(pairs > 0, 1))


def _exponential_test(x: Points, blocks: int) -> HypothesisTest:
    """Here psi is a von Mises-Fisher density, with respect to the uniform one, less 1."""
    dim = x.shape[-1]
    c = math.sqrt(dim) + 4
    multiples = c * torch.arange(1, 4, dtype=torch.float64, device="cpu")
    once, twice, thrice = term("log_partition", multiples, dim).tolist()
    square = math.expm1(twice - 2 * once)
    moments = _Moments(square, math.expm1(thrice - 3 * once) - 3 * square, _triangle(dim, c))

    # Neighbouring rows of sorted data are alike, even if all rows together are uniform.
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0), device="cpu")
    parts = order.to(x.device).tensor_split(blocks)
    total = torch.zeros(x.shape[1:-1], dtype=widest_dtype(x.device), device=x.device)
    for rows in parts:
        total += _sum_over_pairs(x[rows], c, once)
    return _test(total, total.new_tensor([len(rows) for rows in parts]), moments)


def _sum_over_pairs(x: Chunk, c: float, log_partition: float) -> Tensor | int:
    x = unit(x) if isinstance(x, Tensor) else upcast_rows(without_empty_columns(x)[1][0])

    def from_some_rows(rows: slice) -> Tensor:
        """Over their pairs with all later rows."""
        some, later = x[rows], x[rows.start :]
        if isinstance(later, SparseRows):
            cosines = project(later, unit(some.to_dense())) / lengths(later)
        else:
            cosines = some.to_dense().movedim(0, -2) @ later.movedim(0, -1)
        # The rounding of exp is far below psi's deviation, and expm1 is slower.
        return cosines.mul_(c).sub_(log_partition).exp_().sub_(1).triu_(1).sum((-2, -1))

    step = chunk_rows(x.device, x.shape[1:-1].numel(), len(x) + x.shape[-1])
    return sum(from_some_rows(slice(start, start + step)) for start in range(0, len(x), step))


def _triangle(dim: int, c: float) -> float:
    """The sum of psi's cubed eigenvalues.

    Each harmonic of degree k has the eigenvalue I(k + d/2 - 1, c) / I(d/2 - 1, c).
    """
    ratios = [0.0]  # of successive Bessel functions, by their stable recurrence downwards
    for k in reversed(range(_HARMONICS)):
        ratios.insert(0, c / (dim + 2 * k + c * ratios[0]))
    total, product = 0.0, 1.0  # That is binomial(k + d - 3, k - 1) times the cubed eigenvalue.
    for k, ratio in enumerate(ratios, 1):
        product *= ratio**3
        total += (2 * k + dim - 2) / k * product
        product *= (k + dim - 2) / k
    return total
