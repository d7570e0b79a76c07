"""The test that groups share a mean direction: Welch's analysis of variance, on the sphere.

Each group's mean, over its standard error, is a vector z. Under the null hypothesis they all lie
on one ray, up to noise. Their squared distances from the nearest ray sum to a multiple of
chi-square, whose degrees of freedom follow from the shapes of the groups' scatter.
"""

import functools

import torch
from torch import Tensor

from .._core import validation
from .._tensors.geometry import across, dot, unit, unit_or_first_axis, with_rank
from .._tensors.precision import in_float64, result_dtype
from .data import ArrayLike, Points, Shard, chunks, read_shard, refuse
from .degrees import MOST_ROWS, box_ratios, centred, subsamples, sum_of_squared_products, tangents
from .products import lengths, project, upcast_rows
from .quantile import f_survival
from .ranks import Ranks
from .resultant import Resultant, resultant
from .uniformity import HypothesisTest

# Many groups share this many rows for the shapes of their scatter, since their errors average out.
_ROWS_IN_ALL, _LEAST_ROWS = 1024, 32


@torch.no_grad()
def compare_means(*groups: ArrayLike) -> HypothesisTest:
    """Test whether independent samples of unit vectors have the same mean direction.

    It assumes neither equal concentrations nor round scatter. The statistic is an F ratio, which
    is about 1 where the directions are the same. It has no gradient.

    Args:
        *groups: two or more samples of shape (n, ..., d), in any form that `summarize` takes. Each
            has its own n, of at least 3, and their batch shapes broadcast.

    Example:
        >>> angles = torch.tensor([0.0, 0.1, 0.2, 0.3, 1.0, 1.1, 1.2, 1.3])
        >>> first, second = torch.stack([angles.cos(), angles.sin()], -1).split(4)
        >>> compare_means(first, second).pvalue < 0.001
        tensor(True)
    """
    if len(groups) < 2:
        raise ValueError(
            f"compare_means needs two or more groups, each as an argument, but got {len(groups)}"
        )
    shards, samples = zip(*(_read(x, index) for index, x in enumerate(groups)), strict=True)
    if len(dims := {shard.x.shape[-1] for shard in shards}) > 1:
        raise ValueError(f"the groups must have one dimension, but have {sorted(dims)}")
    join = functools.partial(validation.joint_shape, "the groups")
    batch = functools.reduce(join, [sample.size.shape for sample in samples])

    # From here on, the last axis of the batch is the group.
    directions = torch.stack([sample.direction.expand(*batch, -1) for sample in samples], -2)
    length, gap, _, size = (
        torch.stack([part.expand(batch) for part in parts], -1)
        for parts in zip(*(sample[1:] for sample in samples), strict=True)
    )
    variance = gap * (1 + length)
    distance, v, common = _nearest_ray(directions, length * ((size - 1) / variance).sqrt())
    along = [_variance_along(s.x, own, common) for s, own in zip(shards, samples, strict=True)]
    noise = (1 - torch.stack(along, -1) / variance).clamp(min=torch.finfo(gap.dtype).eps)

    # The distance's mean, and half its variance, from within the groups and from between them.
    kept = (1 - v**2) * noise
    own, between = _overlaps(shards, common, v**2 * noise)
    mean, within = kept.sum(-1), kept**2 * own
    numerator = mean**2 / (within.sum(-1) + between)
    denominator = mean**2 / (within / (size - 1)).sum(-1)

    count = len(groups)
    f = (numerator / (count - 1)).clamp(min=1)  # degrees of freedom a group; Welch's case is 1
    corrected = denominator / (1 + 2 * (count - 2) / ((count + 1) * f))
    ratio = distance / mean / (1 + 2 * (count - 1) / denominator - 2 / corrected)
    # This F distribution has the same variance and more skew: a margin that simulations set.
    pvalue = f_survival(1 + f**0.25 * (ratio - 1), numerator / f.sqrt(), corrected / f.sqrt())
    dtype = result_dtype(*(shard.dtype for shard in shards))
    return HypothesisTest(ratio.to(dtype), pvalue.to(dtype))


def _read(x: ArrayLike, index: int) -> tuple[Shard, Resultant]:
    try:
        shard = read_shard(x, None, Ranks())
        if len(shard.x) < 3:
            raise ValueError(f"x needs at least 3 rows, but has {len(shard.x)}")
        sample = resultant(shard)
        refuse(sample.gap == 0, "x has identical points, so the error of its mean is unknown")
    except ValueError as error:
        raise ValueError(f"in group {index}: {error}") from None
    return shard, sample


def _nearest_ray(directions: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The vectors' summed squared distance from it, their unit weights v in it, and its direction.

    The distance is the trace of their Gram matrix, cut off at 0, less its top eigenvalue. Those two
    would cancel in tight groups, so it is summed from the parts that make up their difference.
    """
    chords = torch.cdist(directions, directions, compute_mode="donot_use_mm_for_euclid_dist")
    versines = (chords.square() / 2).clamp(max=1)
    gram = sizes[..., None] * (1 - versines) * sizes[..., None, :]
    v = in_float64(torch.linalg.eigh, gram)[1][..., -1].abs()
    w = (v * sizes)[..., None, :]
    distance = across(sizes, v).square().sum(-1) + (w @ versines @ w.mT)[..., 0, 0]
    return distance, v, unit_or_first_axis((w @ directions)[..., 0, :])


def _variance_along(x: Points, sample: Resultant, axis: Tensor) -> Tensor:
    mean = sample.length * dot(sample.direction, axis)
    total = torch.zeros_like(mean)
    for _, chunk in chunks(x, scratch=mean.numel()):
        if isinstance(chunk, Tensor):
            cosines = dot(with_rank(unit(chunk), axis.dim() + 1), axis)
        else:
            cosines = project(upcast_rows(chunk), axis.reshape(-1, x.shape[-1])) / lengths(chunk)
            cosines = cosines.T.reshape(len(chunk), *mean.shape)
        total += (cosines - mean).square().sum(0)
    return total / len(x)


def _overlaps(shards: tuple[Shard, ...], axis: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """tr(S_g^2) for each group, and the weighted sum of tr(S_g S_h) over all other pairs.

    S is a group's covariance at right angles to the axis, scaled to a trace of 1.
    """
    shape, weights = weights.shape, weights.reshape(-1, len(shards))
    own, between = torch.empty_like(weights), weights.new_empty(len(weights))
    samples = [(shard.x, shard.weights, shard.weights.sum()) for shard in shards]
    most_rows = min(max(_ROWS_IN_ALL // len(shards), _LEAST_ROWS), MOST_ROWS)
    for members, some, parts in subsamples(samples, axis[..., None, :], most_rows):
        scaled, selves = [], torch.zeros_like(between[members])
        for group, (points, chosen) in enumerate(parts):
            y, weight = centred(tangents(points, some), chosen), weights[members, group]
            ratios = box_ratios(y, chosen.sum(-1))
            own[members, group] = 1 / (ratios.general if y.shape[1] > 3 else ratios.normal)
            scaled.append(y * (weight / y.square().sum((1, 2))).sqrt()[:, None, None])
            selves += weight**2 / ratios.sample
        between[members] = sum_of_squared_products(torch.cat(scaled, 1)) - selves
    # NaN comes from a group with no such scatter.
    own = own.nan_to_num(1).clamp(1 / (axis.shape[-1] - 1), 1)
    return own.view(shape), between.nan_to_num(0).clamp(min=0).view(shape[:-1])
