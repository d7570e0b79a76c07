"""The cumulants of the matrix von Mises-Fisher distribution, from those of its diagonal form.

With F = U diag(s) V', the log-partition depends on s alone, and the mean is U diag(m) V'.
"""

import torch
from torch import Tensor

from .._core.validation import check_range
from .partition import partition

# Where two singular values nearly tie, a difference quotient of the means gives way to its limit.
# The two are equally accurate at a gap of about `_TIE` times this power of the values' size. The
# power is above 1 because the means flatten as the values grow.
_TIE, _TIE_POWER = 2e-5, 1.2
_STENCIL_STEP = 5e-3  # balances rounding against the stencil's own error, in units of the scale


def _svd(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return torch.linalg.svd(matrix, full_matrices=False)


def moments(natural: Tensor) -> tuple[Tensor, Tensor]:
    u, s, vh = _svd(natural)
    check_range("natural has a singular value", s)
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
    step = _STENCIL_STEP * first / size
    step = step.nan_to_num(0, 0, 0).expand(torch.broadcast_shapes(step.shape, second.shape))
    values = covariance(torch.stack([natural + k * step for k in (1, 2, 3, -1, -2, -3)]), second)
    near, middle, far = values[:3] - values[3:]
    return (45 * near - 9 * middle + far) * size / (60 * _STENCIL_STEP)
