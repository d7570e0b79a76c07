"""Exact samples of exp(k x_1 + ovalness (x_2^2 - x_3^2)) on the sphere.

Lambert's equal-area map sends x to (u, v) = 2 sin(theta / 2) (cos(phi), sin(phi)), and the
hemisphere x_1 >= 0 to the disc u^2 + v^2 <= 2. There the density is a product (Kent and Hamelryck
2005): with beta = |ovalness|,

    exp(-(k / 2 - beta) u^2 - beta u^4 / 4) exp(-(k / 2 + beta) v^2 + beta v^4 / 4).

Each factor lies under a Gaussian. A fair coin then mirrors the point into the other hemisphere,
where the density is lower by exp(-2 k |x_1|).
"""

import math

import torch
from torch import Generator, Tensor

from ..._numerics.rejection import first_accepted, parameter_index
from ..cumulants.diagonal import check_parameters

_RADIUS = math.sqrt(2)
_FLAT = 1e-30  # A Gaussian of this precision is uniform on the disc, and can still be divided by.


def draw(shape: torch.Size, generator: Generator, parameters: Tensor) -> Tensor:
    """At least 19% of proposals pass."""
    check_parameters(parameters)
    k, ovalness = parameters.reshape(-1, 2).unbind(-1)
    beta = ovalness.abs()
    table = torch.stack([k, ovalness, *_envelope(k, beta)], -1)

    def propose(index: Tensor) -> tuple[Tensor, Tensor]:
        k, ovalness, centre, precision, height = table[index].unbind(-1)
        beta, uniform = ovalness.abs(), k.new_empty(6, len(k)).uniform_(generator=generator)
        u = _truncated_normal(centre, precision, uniform[0])
        v = _truncated_normal(0.0, k + beta + _FLAT, uniform[1])
        signs = torch.where(uniform[3:] < 0.5, 1.0, -1.0)
        cosine = 1 - (u * u + v * v) / 2
        log_ratio = _log_factor(u, k, beta) + precision / 2 * (u - centre) ** 2 - height
        log_ratio += beta / 4 * v * v * (v * v - 2) + (signs[0] - 1) * k * cosine
        kept = ((uniform[2].log() < log_ratio) & (cosine >= 0)).nonzero()[:, 0]
        scale = ((1 + cosine) / 2).sqrt()
        x = major_first((signs * torch.stack([cosine, scale * u, scale * v])).T, ovalness)
        return x[kept], kept

    index = parameter_index(parameters.shape[:-1], shape, parameters.device)
    return first_accepted(propose, index, k.new_empty(len(index), 3), entries=6).view(*shape, 3)


def _log_factor(u: Tensor, k: Tensor, beta: Tensor) -> Tensor:
    return (beta - k / 2 - beta / 4 * u * u) * u * u


def _envelope(k: Tensor, beta: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The centre, precision and log-height of a Gaussian above the factor in u, for u >= 0."""
    # Around 0: the tangent of -u^4 at the u^2 that equals the resulting variance.
    linear = k / 2 - beta
    root = torch.hypot(linear, beta.sqrt())
    precision = torch.where(linear < 0, beta / (root - linear), root + linear) + _FLAT
    # Around a mode at m: (u^2 - m^2)^2 >= m^2 (u - m)^2.
    mode = (-2 * linear / beta).sqrt()
    is_apart = -linear > beta.sqrt()  # The mode is e times as high as the saddle, or more.
    return (
        mode.where(is_apart, 0),
        torch.where(is_apart, -linear, precision),
        torch.where(is_apart, _log_factor(mode, k, beta), beta / 4 / precision**2),
    )


def _truncated_normal(centre: Tensor | float, precision: Tensor, uniform: Tensor) -> Tensor:
    """Between 0 and the disc's radius."""
    scale = (precision / 2).sqrt()
    level = torch.lerp((-centre * scale).erf(), ((_RADIUS - centre) * scale).erf(), uniform)
    return centre + level.erfinv() / scale


def major_first(x: Tensor, ovalness: Tensor) -> Tensor:
    """Swap the last two coordinates where the ovalness is negative."""
    return x.where(ovalness[..., None] >= 0, x.flip(-1).roll(1, -1))
