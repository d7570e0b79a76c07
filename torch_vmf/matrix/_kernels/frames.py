"""The cumulants of the law on frames, from those of its diagonal form.

With F = U diag(s) V', the log-partition depends on s alone, and the mean is U diag(m) V'.
"""

import torch
from torch import Tensor

from .columnwise import draw
from .limits import check_singular_values
from .newton import check_spread, match_mean
from .partition import partition

__all__ = ["covariance", "draw", "fit", "moments", "nearest", "third_cumulant"]

# A quotient loses digits as its run shrinks, and its limit as the run grows. They lose as many at
# about `_TIE` times this power of the scale, which is above 1 because m flattens in tight laws.
_TIE, _TIE_POWER = 2e-5, 1.2
_STENCIL_STEP = 5e-3


def _svd(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return torch.linalg.svd(matrix, full_matrices=False)


def nearest(matrix: Tensor) -> Tensor:
    u, _, vh = _svd(matrix)
    return u @ vh


def moments(natural: Tensor) -> tuple[Tensor, Tensor]:
    u, s, vh = _svd(natural)
    check_singular_values(s)
    log, means, _ = partition(natural.shape[-2], s)
    return log, u * means[..., None, :] @ vh


def covariance(natural: Tensor, direction: Tensor) -> Tensor:
    """The mean's derivative along a direction, with its limits where singular values meet."""
    u, s, vh = _svd(natural)
    _, m, jacobian = partition(natural.shape[-2], s, covariance=True)
    variances = jacobian.diagonal(0, -2, -1)
    average = (variances[..., None] + variances[..., None, :]) / 2
    tie = _TIE * (1 + s[..., None] + s[..., None, :]) ** _TIE_POWER
    turned = direction @ vh.mT
    inside = u.mT @ turned

    block = (jacobian @ inside.diagonal(0, -2, -1)[..., None])[..., 0].diag_embed()
    for sign in (1, -1):  # the symmetric part, then the skew part
        run, rise = (v[..., None] - sign * v[..., None, :] for v in (s, m))
        slope = torch.where(run.abs() < tie, average - sign * jacobian, rise / run)
        slope.diagonal(0, -2, -1).zero_()
        block = block + slope * (inside + sign * inside.mT) / 2
    if natural.shape[-2] == natural.shape[-1]:
        return u @ block @ vh
    slope = torch.where(s < _TIE, variances, m / s)
    return (u @ block + (turned - u @ inside) * slope[..., None, :]) @ vh


def third_cumulant(natural: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """The covariance's derivative along `first`, by central differences of sixth order.

    Its closed form divides twice by differences of singular values, and is less accurate near ties.
    """
    u, s, vh = _svd(natural)
    # Entry (i, j) of U'FV matters on the scale sqrt((1 + s_i) (1 + s_j)).
    weights = (1 + s[..., None, :]).rsqrt()
    turned = first @ vh.mT * weights
    inside = u.mT @ turned
    parts = torch.cat([inside * weights.mT, (turned - u @ inside) * weights[..., -1:]], -2)
    size = torch.linalg.matrix_norm(parts, keepdim=True)
    step = _STENCIL_STEP * first / size.masked_fill(size == 0, 1)
    step = step.expand(torch.broadcast_shapes(step.shape, second.shape))
    values = covariance(torch.stack([natural + k * step for k in (1, 2, 3, -1, -2, -3)]), second)
    near, middle, far = values[:3] - values[3:]
    return (45 * near - 9 * middle + far) * size / (60 * _STENCIL_STEP)


def fit(mean: Tensor) -> Tensor:
    rows, columns = mean.shape[-2:]
    u, target, vh = _svd(mean)

    def diagonal_moments(values: Tensor) -> tuple[Tensor, Tensor]:
        signs = torch.ones_like(values).copysign(values)
        _, means, jacobian = partition(rows, values.abs(), covariance=True)
        return signs * means, signs[..., None] * jacobian * signs[..., None, :]

    # Right for diffuse laws, and for tight ones with equal singular values.
    start = target * (rows - (columns + 1) / 2 * target**2) / (1 - target**2)
    values = match_mean(diagonal_moments, target, start)
    check_spread(values)
    return u * values[..., None, :] @ vh
