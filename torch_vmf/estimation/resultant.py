"""The mean of weighted directions, their scatter about it, and the law that these give."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import _validation
from .._autodiff import versine
from .._geometry import contract, length, polar, unit, with_rank
from .._precision import precise, result_dtype
from .data import NO_SCATTER, ArrayLike, as_points, as_weights, chunk_rows, refuse
from .inverse_ratio import solve_concentration


class Resultant(NamedTuple):
    """A sample's statistics, in the precise dtype. Angles are from `direction`."""

    direction: Tensor  # the first axis, where the mean is zero
    length: Tensor  # R
    gap: Tensor  # 1 - R, from the chords
    sine_square: Tensor  # the mean of sin^2
    size: Tensor  # Kish's effective number of points, sum(w)^2 / sum(w^2)


def resultant(x: Tensor, weights: Tensor) -> Resultant:
    """Two passes in chunks over checked points (n, ..., d) with weights (n, ...)."""
    if weights.shape == (*x.shape[:-1], 1) and x.shape[1:-1].numel() > 1:
        raise ValueError(
            f"weights is a column of shape {tuple(weights.shape)} beside x of shape "
            f"{tuple(x.shape)}, which would pair the weights of each sample with the points of "
            "others. Pass weights.squeeze(-1) for one a point, or x[:, None] for every pairing."
        )
    batch = _validation.joint_shape("x and weights", x.shape[1:-1], weights.shape[1:])
    shape = (*batch, x.shape[-1])
    x, weights = with_rank(x, len(batch) + 2), with_rank(weights, len(batch) + 1)
    rows = chunk_rows(x.device, *shape)
    chunks = list(zip(x.split(rows), weights.split(rows), strict=True))
    total, eps = weights.sum(0), torch.finfo(weights.dtype).eps

    mean = weights.new_zeros(shape)
    for points, w in chunks:
        points = precise(points)
        mean = mean + contract(w.unsqueeze(-1) / length(points), points, (1, *shape))[0]
    direction, mean_length = polar(mean / total.unsqueeze(-1), shortest=4 * eps)
    direction = unit(direction)

    gap = sine_square = squares = weights.new_zeros(batch)
    for points, w in chunks:
        versines = versine(precise(points).expand(len(points), *shape), direction)
        gap = gap + (w * versines).sum(0) / total
        sine_square = sine_square + (w * versines * (2 - versines)).sum(0) / total
        squares = squares + w.square().sum(0)
    size = total.square() / squares
    # Rounding leaves identical points some scatter: that of their mean, and their own.
    least_gap = max(eps**1.5, torch.finfo(result_dtype(x.dtype)).eps ** 2 / 2)
    refuse((gap < least_gap) | (size <= 1), NO_SCATTER)
    mean_length = torch.where(gap < 0.5, 1 - gap, mean_length)
    return Resultant(direction, mean_length, gap, sine_square.clamp(min=0), size)


def estimate_parameters(
    x: ArrayLike, weights: ArrayLike | None, bias_corrected: bool
) -> tuple[Tensor, Tensor]:
    """The mean direction and the concentration, in the dtype of `x` or in float32 if wider."""
    x = as_points(x)
    sample, dtype = resultant(x, as_weights(weights, x)), result_dtype(x.dtype)
    if bias_corrected:
        concentration = _corrected_concentration(x.shape[-1], sample)
    else:
        concentration = solve_concentration(x.shape[-1], sample.length, sample.gap)
    return sample.direction.to(dtype), concentration.to(dtype)


def _corrected_concentration(dim: int, sample: Resultant) -> Tensor:
    _, length, gap, _, size = sample
    # R^2 is the mean cosine of all pairs. Without the pairs of a point with itself, that mean is
    # unbiased for A^2.
    square = ((size * length.square() - 1) / (size - 1)).clamp(min=0)
    complement = (gap * (1 + length) * size / (size - 1)).clamp(max=1)
    ratio = square.masked_fill(square == 0, 1).sqrt().masked_fill(square == 0, 0)
    root = solve_concentration(dim, ratio, complement / (1 + ratio))
    # For tight points the root is k f / chi2(f), whose mean is k f / (f - 2), or infinite for
    # f <= 2. That excess fades with A^2.
    freedom = ((dim - 1) * (size - 1)).clamp(min=3)
    return root * (1 - 2 * square / freedom)
