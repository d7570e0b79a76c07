"""Exact samples of exp(k x_1 + ovalness (x_2^2 - x_3^2)), with an unbiased pathwise gradient.

The last axis of `parameters` holds the concentration, which is not negative, and the ovalness.

Lambert's equal-area map sends x to (u, v) = 2 sin(theta / 2) (cos(phi), sin(phi)), and the
hemisphere x_1 >= 0 to the disc u^2 + v^2 <= 2. There the density is a product (Kent and Hamelryck
2005): with beta = |ovalness|,

    exp(-(k / 2 - beta) u^2 - beta u^4 / 4) exp(-(k / 2 + beta) v^2 + beta v^4 / 4).

Each factor lies under a Gaussian. A fair coin then mirrors the point into the other hemisphere,
where the density is lower by exp(-2 k |x_1|).

The gradient is by implicit reparameterisation.
The polar angle keeps its quantile under the density sin(theta) exp(k cos(theta)) I0(ovalness
sin^2(theta)). Given that angle, the other two coordinates are a Bingham sample on a circle.
"""

import math
from functools import partial

import torch
from torch import Generator, Tensor

from .._backends.tables import gauss_legendre
from .._core.gradients import forbid_derivative
from .._core.numerics import first_accepted, parameter_index, seeded_generator
from .._core.op import Gradients, Needs, Op, Scalars, Vectors
from .._tensors.chunks import in_chunks
from .._tensors.precision import constant, in_float64
from .._tensors.stop_gradient import stop_gradient
from . import kent
from .bingham_sample import along_depths
from .kent import check_parameters

_NO_SECOND_DERIVATIVE = "samples have no second derivative in the concentration or the ovalness"


class SampleKent(Op, name="sample_kent_SampleKent"):
    """A unit vector for each entry of `rows`, which gives only its shape."""

    parameters: Vectors
    rows: Scalars
    seed: Scalars
    waits = keeps_result = True

    def forward(self) -> Tensor:
        draw = partial(_draw, self.rows.shape, seeded_generator(self.seed))
        return in_float64(draw, self.parameters)

    def fake(self) -> Tensor:
        return self.empty(3)

    def pullback(self, grad: Tensor, needs: Needs, x: Tensor) -> Gradients:
        jacobian = Velocity.apply(stop_gradient(self.parameters), stop_gradient(x))
        gradient = (jacobian * grad[..., None, :]).sum(-1)
        return (forbid_derivative(gradient, self.parameters, _NO_SECOND_DERIVATIVE),)


class Velocity(Op, name="sample_kent_Velocity"):
    """dx / d parameters, of shape (..., 2, 3)."""

    parameters: Vectors
    x: Vectors
    waits = True

    def forward(self) -> Tensor:
        return in_float64(along_parameters, self.parameters, self.x)

    def fake(self) -> Tensor:
        return self.empty(2, 3)


_RADIUS = math.sqrt(2)
_FLAT = 1e-30  # A Gaussian of this precision is uniform on the disc, and can still be divided by.


def _draw(shape: torch.Size, generator: Generator, parameters: Tensor) -> Tensor:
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


# These hold 2e-11, also for bimodal densities and parameters of 1e6.
_NODES = 64
_REACH = 45  # standard deviations of cos(theta)
_RULE = gauss_legendre(_NODES)


def along_parameters(parameters: Tensor, x: Tensor) -> Tensor:
    """dx / d(k, ovalness), of shape (..., 2, 3)."""
    ovalness, sizes = parameters[..., 1], parameters.abs()
    natural, along_k = kent.as_natural(sizes), kent.as_natural(constant([1, 0], x))
    mean = in_chunks(kent.moments, 32 * _NODES, 2, natural)[1]
    variance = in_chunks(kent.covariance, 32 * _NODES, 2, natural, along_k)[..., 0, 0]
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
