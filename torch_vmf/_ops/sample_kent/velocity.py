"""How a Kent sample moves with its parameters, by implicit reparameterisation.

The polar angle keeps its quantile under the density sin(theta) exp(k cos(theta)) I0(ovalness
sin^2(theta)). Given that angle, the other two coordinates are a Bingham sample on a circle.
"""

import torch
from torch import Tensor

from ..._precision import constant
from ..._runtime.chunks import in_chunks
from ..._runtime.tables import gauss_legendre
from ..cumulants import diagonal
from ..cumulants import portable as cumulants
from ..sample_bingham.velocity import along_depths
from .portable import major_first

# These hold 2e-11, also for bimodal densities and parameters of 1e6.
_NODES = 64
_REACH = 45  # standard deviations of cos(theta)
_RULE = gauss_legendre(_NODES)


def along_parameters(parameters: Tensor, x: Tensor) -> Tensor:
    """dx / d(k, ovalness), of shape (..., 2, 3)."""
    ovalness, sizes = parameters[..., 1], parameters.abs()
    natural, along_k = diagonal.kent(sizes), diagonal.kent(constant([1, 0], x))
    mean = cumulants.moments(natural, False, "diagonal")[1]
    variance = cumulants.covariance(natural, None, along_k, "diagonal")[..., 0, 0]
    moments = torch.stack([mean[..., 0, 0], variance.sqrt(), mean[..., 1, 1] - mean[..., 1, 2]], -1)
    velocity = in_chunks(_velocity, 16 * _NODES, 1, sizes, moments, major_first(x, ovalness))
    velocity[..., 1, :] *= torch.where(ovalness >= 0, 1, -1)[..., None]
    return major_first(velocity, ovalness[..., None])


def _velocity(parameters: Tensor, moments: Tensor, x: Tensor) -> Tensor:
    """For an ovalness of 0 or more. `moments` holds E[x_1], its deviation and E[x_2^2 - x_3^2]."""
    beta, cosine = parameters[..., 1:], x[..., :1]
    sine = x[..., 1:].norm(dim=-1, keepdim=True).clamp(min=1e-100)
    azimuth = x[..., 1:] / sine
    polar = _polar_velocity(parameters, moments, sine.atan2(cosine))
    meridian = torch.cat([-sine, cosine * azimuth], -1)
    velocity = polar[..., None] * meridian[..., None, :]

    # The circle's depth is 2 beta sin^2(theta), which changes with the angle as well.
    depth_change = 4 * beta * sine * cosine * polar
    depth_change[..., 1:] += 2 * sine**2
    turn = along_depths(torch.cat([0 * sine, 2 * beta * sine**2], -1), azimuth)[..., 1]
    velocity[..., 1:] += depth_change[..., None] * (sine * turn)[..., None, :]
    return velocity


def _polar_velocity(parameters: Tensor, moments: Tensor, theta: Tensor) -> Tensor:
    """The integral of the density's derivative from theta away from the bulk, over the density."""
    (k, beta), (mean, deviation, oval) = parameters.split(1, -1), moments.split(1, -1)
    versine = 2 * (theta / 2).sin() ** 2
    last = versine + _REACH * deviation.copysign(versine - (1 - mean))
    span = 2 * (last / 2).clamp(0, 1).sqrt().asin() - theta
    u, weights = (constant(part, theta) for part in _RULE)
    step = span * (u * u * (3 - 2 * u))  # This gathers nodes at both ends.
    angle = theta + step

    argument, start = beta * angle.sin() ** 2, beta * theta.sin() ** 2
    rise = 2 * (theta + step / 2).sin() * (step / 2).sin()  # of the versine, without cancelling
    log_ratio = rise * (beta * (angle.cos() + theta.cos()) - k)
    ratio = log_ratio.exp() * angle.sin() / (theta.sin() * torch.special.i0e(start))
    ratio *= span * (weights * 6 * u * (1 - u))
    even, odd = ratio * torch.special.i0e(argument), ratio * torch.special.i1e(argument)
    by_k, by_beta = even * (1 - mean - versine - rise), odd * angle.sin() ** 2 - even * oval
    return torch.stack([by_k.sum(-1), by_beta.sum(-1)], -1)
