"""The ops in plain torch: they run on any device, and specify what the fused kernels compute."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Generator, Tensor

from .._geometry import across, contract, dot, is_pairwise, length, polar, row_dot, unit
from .._precision import in_range, precise, precise_dtype, result_dtype
from . import formulas
from .debye import expansion
from .formulas import Source, Term
from .quadrature import quadrature

# Wood's step accepts at least 65% of proposals, so this many all fail with probability 4e-17.
_CERTAIN_TRIES = 36
# Scratch that fits a CPU's cache would leave other devices waiting for their next launch.
_LEAST_CPU_SCRATCH_BYTES, _LEAST_DEVICE_SCRATCH_BYTES = 2**22, 2**27


def normalizer(concentration: Tensor, dim: float, dtype: torch.dtype) -> Tensor:
    k = in_range(concentration)
    v, steps, coefficients = expansion(dim, dtype)
    r = torch.hypot(k, torch.full_like(k, v))
    p, w = v / r, k * (k / (r + v))
    q = (torch.zeros_like(k),) * 4
    for coefficient in coefficients:
        q = formulas.horner_step(p, coefficient, *q)
    spread, excess, slope, bend = formulas.debye_moments(v, k, r, *q)

    # Each step down adds log1p(k A / 2v) to L. `growth` is expm1 of that sum, and `shrink` is its
    # exp(-sum) times (1 + w / 2v)^steps, which neither overflows nor leaves large logs to cancel.
    growth, shrink = torch.zeros_like(k), torch.ones_like(k)
    for step in range(steps):
        growth = growth + (1 + growth) * k * k * spread / (2 * (v - step))
        spread, excess, slope, bend = formulas.recur_down(v - step, k, spread, excess, slope, bend)
        shrink = shrink * (2 * v + w) * spread * ((v - step) / v)
    stretch = torch.log1p(w / (2 * v))
    rest = torch.log1p(w / v) / 2 - torch.log1p(-w / r * q[0])
    log_partition = w - v * stretch - rest + torch.log1p(growth)
    log_peak = v * (k + w) / (r + k) + (v - steps) * stretch + rest + torch.log(shrink)

    ratio, gap = k * spread, (v - steps + 0.5 + excess) / k
    diffuse = ratio < 0.5
    terms = {
        Term.LOG_PARTITION: torch.where(diffuse, log_partition, k - log_peak),
        Term.LOG_PEAK: torch.where(diffuse, k - log_partition, log_peak),
        Term.KL_TO_UNIFORM: torch.where(diffuse, k * ratio - log_partition, log_peak - k * gap),
        Term.RATIO: torch.where(diffuse, ratio, 1 - gap),
        Term.GAP: torch.where(diffuse, 1 - ratio, gap),
        Term.SPREAD: spread,
        Term.SLOPE: slope,
        Term.BEND: bend,
        Term.KL_SLOPE: k * slope,
    }
    return torch.stack([terms[term] for term in Term]).to(dtype).contiguous()


def draw(
    loc: Tensor,
    parameter: Tensor,
    seed: Tensor,
    generator: Generator | None,
    source: int,
    keep_angle: bool,
) -> tuple[Tensor, Tensor]:
    """Uses `generator` and not `seed`, because reading a seed would wait for the device."""
    shape, dim = parameter.shape, loc.shape[-1]
    out = loc.new_empty((*shape, dim))
    angles = loc.new_empty(shape if keep_angle else 0, dtype=precise_dtype(loc.device))
    # Only the CPU can look at which proposals failed without waiting for a device.
    tries = 1 if loc.is_cpu else _CERTAIN_TRIES
    scratch_per_row = 160 * tries + 24 * dim
    least_scratch = _LEAST_CPU_SCRATCH_BYTES if loc.is_cpu else _LEAST_DEVICE_SCRATCH_BYTES
    rows = max(1, max(least_scratch, out.numel() // 4) // scratch_per_row)
    loc = loc.expand_as(out)
    for chunk in _chunks(shape, rows):
        centre, values = _distinct_rows(loc[chunk]), in_range(parameter[chunk])
        if source == Source.NATURAL:
            centre, strength = polar(centre)
            values = in_range(values * strength)
        half_tangent = values
        if source != Source.HALF_TANGENT:
            drawn = _draw_half_tangent(values.flatten(), dim, tries, generator)
            half_tangent = drawn.view_as(values)
        _place(out[chunk], centre, half_tangent, generator)
        if keep_angle:
            angles[chunk] = half_tangent
    return out, angles


def angle_drift(
    concentration: Tensor, half_tangent: Tensor, dim: int, dtype: torch.dtype
) -> Tensor:
    nodes, weights, depth = quadrature(dtype)
    gap = normalizer(concentration, dim, half_tangent.dtype)[Term.GAP]
    k = precise(concentration)
    eps = torch.finfo(k.dtype).eps
    half_tangent = half_tangent.clamp(eps**2, eps**-0.5)
    c = torch.rsqrt(1 + half_tangent**2)
    s = half_tangent * c
    start = s / (1 + c)
    sine, versine, _ = formulas.quarter_angle_node(start)

    # Integrate away from the bulk, where cos(a) - A keeps its sign.
    inwards = versine < gap
    slope, inner, outer = formulas.log_density_shape(dim, k, s, c)
    fall, curvature = torch.where(inwards, slope, -slope), torch.where(inwards, inner, outer)
    reach = 2 * depth / (fall + torch.sqrt(fall**2 + 2 * depth * curvature))
    end = torch.where(inwards, s - reach, s + reach).clamp(0, 1)
    span = end / (1 + torch.sqrt(1 - end**2)) - start

    flux = torch.zeros_like(span)
    rates = torch.stack([span, span / start, 2 * span / ((1 - start) * (1 + start))])
    for node, weight in zip(nodes, weights, strict=True):
        steps = rates * node
        growth, rise, stretch = formulas.relative_node(start, steps[0], steps[1], steps[2], 1)
        log_density = (dim - 2) * torch.log1p(growth) - k * versine * rise
        flux += weight * (gap - versine - versine * rise) * torch.exp(log_density) * stretch
    return (4 * flux * span / sine).contiguous()


def draw_pullback(
    grad: Tensor,
    sample: Tensor,
    loc: Tensor,
    parameter: Tensor,
    half_tangent: Tensor,
    source: int,
    needs_parameter: bool,
) -> tuple[Tensor, Tensor | None]:
    """Each row's gradient in `loc`, and in its concentration or the log of its half tangent."""
    drift = torch.ones_like(half_tangent) if needs_parameter else None
    if needs_parameter and source == Source.CONCENTRATION:
        drift = angle_drift(parameter, half_tangent, sample.shape[-1], sample.dtype)
    return draw_cotangents(grad, sample, loc, half_tangent, drift)


def draw_cotangents(
    grad: Tensor,
    sample: Tensor,
    loc: Tensor,
    half_tangent: Tensor,
    drift: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """Each row's gradient in `loc` and, given its angle's drift, in the angle's parameter."""
    grad, sample, mu = precise(grad), precise(sample), unit(loc)
    x_mu, grad_mu = row_dot(sample, mu), row_dot(grad, mu)
    # The smallest rotation that moves mu. Differentiating the reflection would add a spin about
    # mu, which is pure noise.
    grad_loc = (x_mu * grad - grad_mu * sample) / length(loc)
    if drift is None:
        return grad_loc, None
    sine, versine = formulas.sine_and_versine(half_tangent)
    products = (product.squeeze(-1) for product in (row_dot(grad, sample), grad_mu, x_mu))
    return grad_loc, formulas.parameter_cotangent(drift, sine, versine, *products)


def versine(first: Tensor, second: Tensor) -> Tensor:
    dtype = result_dtype(first.dtype, second.dtype)
    first, second = unit(first), unit(second)
    if is_pairwise(first.shape, second.shape):
        result = dot(first, second).neg_().add_(1).clamp_(0, 2)
    else:
        result = (first - second).square_().sum(-1) / 2
    return result.to(dtype).contiguous()


def versine_pullback(grad: Tensor, moved: Tensor, fixed: Tensor) -> Tensor:
    pull = contract(precise(grad).unsqueeze(-1), unit(fixed), moved.shape)
    return across(pull, unit(moved)) / -length(moved)


def _chunks(shape: torch.Size, rows: int) -> Iterator[tuple[int | slice, ...]]:
    """Indices that cut an array of this shape into contiguous pieces of at most `rows` entries."""
    if shape.numel() <= rows:
        yield from [()] if shape.numel() else []
        return
    axis = next(axis for axis in range(len(shape)) if shape[axis + 1 :].numel() <= rows)
    step = rows // shape[axis + 1 :].numel()
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            yield (*outer, slice(start, start + step))


def _distinct_rows(vectors: Tensor) -> Tensor:
    """Undo `expand`."""
    return vectors[tuple(slice(None) if stride else slice(1) for stride in vectors.stride()[:-1])]


def _draw_half_tangent(k: Tensor, dim: int, tries: int, generator: Generator | None) -> Tensor:
    """tan(theta / 2) for each concentration."""
    eps = torch.finfo(k.dtype).eps

    def uniform(*shape: int) -> Tensor:
        return k.new_empty(shape).uniform_(generator=generator).clamp_(min=eps / 4)

    if dim == 3:  # The versine is a truncated exponential: invert its CDF.
        k = k.clamp(min=eps**2)
        versine = -torch.log1p(uniform(len(k)) * torch.expm1(-2 * k)) / k
        return torch.sqrt(versine / (2 - versine).clamp(min=eps))

    b = (dim - 1) / (2 * k + torch.hypot(2 * k, torch.full_like(k, dim - 1)))
    radial, turn, threshold = uniform(3, tries, len(k))
    log_q = radial.log() * (2 / (dim - 2) if dim > 2 else math.inf)
    turn = turn * (math.pi / 2)
    r = torch.sqrt(-torch.expm1(log_q))
    square, e = formulas.wood_proposal(b, log_q.exp(), r, turn.sin(), turn.cos())
    rejected = threshold.log() >= (dim - 1) * (torch.log1p(e) - e)  # NaN passes, and stays NaN
    if tries > 1:
        return square.gather(0, rejected.byte().argmin(0, keepdim=True))[0].sqrt()
    half_tangent, again = square[0].sqrt(), rejected[0].nonzero()[:, 0]
    if len(again):
        half_tangent[again] = _draw_half_tangent(k[again], dim, tries, generator)
    return half_tangent


def _place(out: Tensor, loc: Tensor, half_tangent: Tensor, generator: Generator | None) -> None:
    """Fill `out` with points at the given angles from `loc`, in uniform directions.

    A normal vector z with z_1 = 0 is a uniform tangent at e1. The Householder reflection along
    mu + s e1, with s = sign(mu_1) so that it is never short, makes it one at mu. Scaling, that
    reflection and adding cos(theta) mu come to one rank-one update of z.
    """
    dtype = result_dtype(out.dtype)
    z = out if out.dtype == dtype else torch.empty_like(out, dtype=dtype)
    z.normal_(generator=generator)
    z[..., 0] = 0
    z[..., 1].masked_fill_(z[..., 1] == 0, 2**-30)  # At d = 2 a zero would leave no direction.

    mu = unit(loc).to(dtype)
    mu_1, mu_z = precise(mu[..., :1]), precise(row_dot(z, mu))
    sine, versine = formulas.sine_and_versine(half_tangent.unsqueeze(-1))
    scale, cosine = sine / precise(row_dot(z, z)).sqrt(), 1 - versine
    along = cosine - scale * mu_z / (1 + mu_1.abs())
    # addmm_ would do for a single mu, but it rounds its factors where TF32 or bfloat16 is allowed.
    z.mul_(scale.to(dtype)).addcmul_(along.to(dtype), mu)
    z[..., :1] = cosine * mu_1 - scale * torch.where(mu_1 < 0, -mu_z, mu_z)
    if z is not out:
        out.copy_(z)
