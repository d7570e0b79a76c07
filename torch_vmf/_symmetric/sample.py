"""Points on the sphere, with unbiased pathwise gradients.

A point is an angle from its family, a uniform tangent and one reflection. The gradient is not
a finite difference at a fixed seed: see `cotangents`.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from .._backends.choice import with_kernels
from .._backends.fusion import evaluate
from .._backends.primitives import Real, absolute, rsqrt, where
from .._backends.tables import Series
from .._core.gradients import limit_derivatives
from .._core.op import Gradients, Needs, Op, Scalars, Vectors, is_differentiated, new_seed
from .._tensors.chunks import chunks, distinct, in_chunks
from .._tensors.geometry import (
    broadcast_shape,
    direction_or_zero,
    expanded,
    row_dot,
    unit,
    unit_and_length,
)
from .._tensors.precision import constant, result_dtype, rounds_products, to_widest
from .._tensors.stop_gradient import stop_gradient
from .angle import AngleDerivative, ImplicitAngle, draw_half_tangents, scratch_bytes
from .families.common import sine_and_versine
from .parameters import Natural, Parameters

_NO_SECOND_DERIVATIVE = "samples have no second derivative in `natural`"

# (exp(x) - 1 - x) / x^2, for |x| <= 1
_remainder = Series([1 / math.factorial(n + 2) for n in range(17)], 10)


def draw(
    law: Parameters, shape: torch.Size, generator: Generator | None, family: str = "vmf"
) -> Tensor:
    """Samples of shape (*shape, d)."""
    loc, natural = law.vector, isinstance(law, Natural)
    seed = new_seed(loc, generator)
    k = expanded((Natural(stop_gradient(loc)) if natural else law).concentration(), shape)
    op = Rsample if loc.dtype.itemsize > 2 else RsampleInHalf
    return (op if is_differentiated(loc, k) else Sample).apply(
        loc, k, seed, generator, family, natural
    )


class Sample(Op, name="sample_Sample"):
    """With `natural`, `k` is the length of `loc`."""

    loc: Vectors
    k: Scalars
    seed: Scalars
    generator: Generator | None
    family: str
    natural: bool

    def forward(self) -> Any:
        arguments: Any = *self.arguments, self.outputs
        results = draw_points(*arguments)
        return results[0] if self.outputs == 1 else results

    def fake(self) -> Any:
        x, chord = self.empty(self.loc.shape[-1]), self.empty(self.loc.shape[-1])
        t = self.empty(dtype=angle_dtype(self.loc.dtype, self.k.dtype, self.natural))
        return x if self.outputs == 1 else (x, t, chord)[: self.outputs]


class Rsample(Sample, name="sample_Rsample"):
    """It also returns t, the tangent of half the angle."""

    outputs, keeps_result = 2, True

    def pullback(
        self, grad: Tensor, needs: Needs, x: Tensor, t: Tensor, chord: Tensor | None = None
    ) -> Gradients:
        """It is unbiased at every `loc` and `k`, so its own derivative through x and t is too."""
        loc, k, natural, x = self.loc, self.k, self.natural, to_widest(x)
        constants = self.family, loc.shape[-1], result_dtype(loc.dtype)
        if natural:
            loc = limit_derivatives(loc, 0, _NO_SECOND_DERIVATIVE)
        mu, length = direction_or_zero(loc)
        if chord is not None:
            x = x + stop_gradient(mu + chord - x)
        t = ImplicitAngle.apply(k, to_widest(t), *constants)
        dy_dk = AngleDerivative.apply(k, t, *constants) if needs[1] or natural else 0 * t
        grad_loc, grad_k = pull_back(grad, x, mu, length, _columns(k, t, dy_dk), False, natural)
        return grad_loc if needs[0] else None, grad_k if needs[1] else None

    def fused_pullback(
        self, grad: Tensor, needs: Needs, x: Tensor, t: Tensor, chord: Tensor | None = None
    ) -> Gradients:
        flags = needs[1] or self.natural, chord is not None, self.natural
        x = x if chord is None else chord
        return SampleBackward.apply(grad, x, self.loc, self.k, t, self.family, *flags)


class RsampleInHalf(Rsample, name="sample_RsampleInHalf"):
    """Half precision rounds a tight sample's tangent away, so this also returns x - mu."""

    outputs = 3


class SampleBackward(Op, name="sample_SampleBackward"):
    """Each row's gradient in `loc` and in `k`. With `is_chord`, `x` holds x - mu."""

    grad: Vectors
    x: Vectors
    loc: Vectors
    k: Scalars
    t: Scalars
    family: str
    needs_k: bool
    is_chord: bool
    natural: bool
    outputs = 2

    def forward(self) -> tuple[Tensor, Tensor]:
        return sample_backward(*self.arguments)

    def fake(self) -> tuple[Tensor, Tensor]:
        return self.empty(self.x.shape[-1], dtype=self.x.dtype), self.empty(dtype=self.t.dtype)


class Reflection(NamedTuple):
    """The point is `scale * z + along * loc`, once the first entry of z is `head`."""

    scale: Real
    along: Real
    head: Real
    over_length: Real  # 1 / |loc|


class Cotangents(NamedTuple):
    """The gradient in loc is `of_grad * g + of_sample * x + of_direction * mu`."""

    of_grad: Real
    of_sample: Real
    of_direction: Real
    concentration: Real


def reflection(
    t: Real, z_z: Real, z_loc: Real, loc_loc: Real, loc_1: Real, natural: int
) -> Reflection:
    """From the dot products of loc and a normal vector z whose first entry is 0.

    Such a z is a uniform tangent at e1. The Householder reflection along mu + s e1, with
    s = sign(mu_1) so that it is never short, makes it one at mu. Scaling it to sin(theta), that
    reflection, and adding cos(theta) mu come to one rank-one update of z. A natural parameter of
    zero stands for e1.
    """
    sine, versine = sine_and_versine(t)
    cosine = 1 - versine
    # Division is approximate on a GPU. This Newton step brings the pair back to the circle.
    shrink = 1 - (sine * sine - versine * (1 + cosine)) * 0.5
    scale, cosine = sine * shrink * rsqrt(z_z), cosine * shrink
    over_length = rsqrt(loc_loc)
    if natural:
        over_length = where(loc_loc == 0, 0.0, over_length)
    turn = z_loc * over_length / (1 + absolute(loc_1) * over_length)
    head = where(loc_1 < 0, turn, -turn)
    if natural:
        head = where(loc_loc == 0, cosine / scale, head)
    return Reflection(scale, (cosine - scale * turn) * over_length, head, over_length)


def cotangents(
    t: Real, dy_dk: Real, k: Real, g_across: Real, g_mu: Real, x_mu: Real, dim: int, natural: int
) -> Cotangents:
    """For a cotangent g at the sample x, where `g_across` is g . (x - (x . mu) mu).

    In the concentration the angle keeps its quantile. In mu the sample follows the smallest
    rotation, which gives (x . mu) g - (g . mu) x. Differentiating the reflection would add a spin
    about mu, which is pure noise. For a natural parameter the chain rule divides that by k, and its
    noise has no bound near zero. Below k = 1, a bounded field that moves the density in the same
    way takes its place. Otherwise the caller divides by the length of loc.
    """
    sine, versine = sine_and_versine(t)
    # Far past the stated range, the rounding of `g_across` would outweigh the term in sin^2.
    g_across = where((t < 1e-7) & (absolute(g_across) < 2e-15 * absolute(g_mu)), 0.0, g_across)
    grad_k = (dy_dk * (1 - versine)) * g_across - (dy_dk * sine) * sine * g_mu
    of_grad, of_sample, of_direction = x_mu, -g_mu, 0 * g_mu
    if natural:
        diffuse = k < 1
        small, g_x = where(diffuse, k, 0.0), g_across + x_mu * g_mu
        flow, fall = where(diffuse, 0 * k + 1 / (dim - 1), 0.0), -small * x_mu
        turn = where(diffuse, flow * fall * x_mu * _remainder(fall), 1 / where(diffuse, 1.0, k))
        of_grad, of_sample = turn * x_mu + flow, -turn * g_mu - flow * g_x
        of_direction = grad_k - flow * (g_mu - g_x * x_mu)
    return Cotangents(of_grad, of_sample, of_direction, grad_k)


# Below these sizes a batched product takes longer than a broadcast one.
_LEAST_BATCHED_ROWS, _LEAST_BATCHED_DIM = 32, 16


def angle_dtype(loc: torch.dtype, k: torch.dtype, natural: bool) -> torch.dtype:
    return result_dtype(loc) if natural else result_dtype(loc, k)


@with_kernels("numba", "triton")
def draw_points(
    loc: Tensor,
    k: Tensor,
    seed: Tensor,
    generator: Generator | None,
    family: str,
    natural: bool,
    outputs: int,
) -> tuple[Tensor, ...]:
    """Uses `generator` and not `seed`, because reading a seed would wait for the device."""
    shape, dim = broadcast_shape(loc.shape[:-1], k.shape), loc.shape[-1]
    results = [loc.new_empty((*shape, dim))]
    if outputs > 1:
        results.append(loc.new_empty(shape, dtype=angle_dtype(loc.dtype, k.dtype, natural)))
    if outputs > 2:
        results.append(torch.empty_like(results[0]))
    row_bytes = max(scratch_bytes(family, dim, k), (24 if loc.numel() == dim else 32) * dim)
    loc, k, spare = loc.expand_as(results[0]), k.expand(shape), results[0].numel() // 4
    for chunk in chunks(shape, row_bytes, loc, spare):
        t = draw_half_tangents(k[chunk], family, dim, generator)
        vector, column = distinct(loc[chunk], event_rank=1), k[chunk].unsqueeze(-1)
        mu = _natural_direction(vector, column) if natural else unit(vector).nan_to_num_(0, 0, 0)
        out = results[0][chunk]
        x = out if out.dtype.itemsize > 2 else torch.empty_like(out, dtype=torch.float32)
        _place(x, mu.to(x.dtype), t, generator, natural)
        if x is not out:
            out.copy_(x)
        if outputs > 1:
            results[1][chunk] = t
        if outputs > 2:
            results[2][chunk] = x - mu
    return tuple(results)


def _natural_direction(natural: Tensor, k: Tensor) -> Tensor:
    """From its length, a column. It is zero where that is NaN, or too small to keep its digits."""
    k = to_widest(distinct(k))
    return torch.where(k >= torch.finfo(k.dtype).tiny, natural / k, constant((0.0,), k))


def _place(z: Tensor, mu: Tensor, t: Tensor, generator: Generator | None, natural: bool) -> None:
    """Fill `z` with points at these angles from `mu`, in uniform directions."""
    z.normal_(generator=generator)
    z[..., 0] = 0
    if z.shape[-1] < 8:  # So few entries could all be zero, which would leave no direction.
        z[..., 1].add_(2**-60)
    # A matrix product rounds its factors where TF32 or bfloat16 is allowed.
    is_exact = z.dtype == torch.float64 or not rounds_products(z)
    rows, is_single = z.view(-1, z.shape[-1]), is_exact and mu.numel() == mu.shape[-1]
    if is_single:  # Autocast leaves `out=` and in-place calls alone.
        z_mu = torch.mv(rows, mu.view(-1), out=z.new_empty(rows.shape[0])).view(t.shape)
    else:
        z_mu = (z * mu).sum(-1)
    z_z, z_mu, wide = to_widest((z * z).sum(-1)), to_widest(z_mu), to_widest(mu)
    mu_mu, mu_1 = wide.square().sum(-1), wide[..., 0]
    scale, along, head, _ = evaluate((t, z_z, z_mu, mu_mu, mu_1), reflection, (natural,))
    z[..., 0] = head
    z.mul_(scale.to(z.dtype).unsqueeze(-1))
    along = along.to(z.dtype).unsqueeze(-1)
    if is_single:
        rows.addmm_(along.view(-1, 1), mu.view(1, -1))
    elif is_exact and _pays_to_batch(z, mu):
        count, dim = z.shape[-2:]
        centres = mu.expand(*z.shape[:-2], 1, dim).reshape(-1, 1, dim)
        z.view(-1, count, dim).baddbmm_(along.view(-1, count, 1), centres)
    else:
        z.addcmul_(along, mu)


def _pays_to_batch(z: Tensor, mu: Tensor) -> bool:
    """Whether each direction has a contiguous run of many long rows."""
    if z.dim() < 3 or mu.shape[-2] != 1:
        return False
    return z.shape[-2] >= _LEAST_BATCHED_ROWS and z.shape[-1] >= _LEAST_BATCHED_DIM


@with_kernels("numba", "triton")
def sample_backward(
    grad: Tensor,
    x: Tensor,
    loc: Tensor,
    k: Tensor,
    t: Tensor,
    family: str,
    needs_k: bool,
    is_chord: bool,
    natural: bool,
) -> tuple[Tensor, Tensor]:
    dim, dtypes = x.shape[-1], (x.dtype, t.dtype)

    def of_chunk(grad: Tensor, x: Tensor, loc: Tensor, *columns: Tensor) -> Any:
        loc, k = distinct(loc, event_rank=1), columns[0]
        mu, length = (_natural_direction(loc, k), k) if natural else unit_and_length(loc)[:2]
        grads = pull_back(grad, x, mu, length, columns, is_chord, natural)
        return tuple(part.to(dtype).contiguous() for part, dtype in zip(grads, dtypes, strict=True))

    k, t = to_widest(distinct(k)), to_widest(t)
    dy_dk = AngleDerivative(k, t, family, dim, result_dtype(loc.dtype)).forward() if needs_k else t
    return in_chunks(of_chunk, 56 * dim + 256, 1, grad, x, loc, *_columns(k, t, dy_dk))


def _columns(*scalars: Tensor) -> list[Tensor]:
    return [to_widest(scalar).unsqueeze(-1) for scalar in scalars]


def pull_back(
    grad: Tensor,
    x: Tensor,
    mu: Tensor,
    length: Tensor,
    columns: Sequence[Tensor],
    is_chord: bool,
    natural: bool,
) -> tuple[Tensor, Tensor]:
    """Each row's gradients in `length * mu` and in k. It can be differentiated.

    The columns are k, t and dy/dk, in the widest dtype.
    """
    grad, x = to_widest(grad), to_widest(x)
    x = x + mu if is_chord else x
    # A row that is NaN and has no cotangent gets harmless numbers, and so gives zero.
    dropped = x[..., :1].isnan() & (grad == 0).all(-1, keepdim=True)
    x = x.masked_fill(dropped, 0)
    k, t, dy_dk = (column.masked_fill(dropped, 1) for column in columns)
    x_mu, g_mu = row_dot(x, mu), row_dot(grad, mu)
    g_across = row_dot(grad, x).addcmul(x_mu, g_mu, value=-1)
    given = t, dy_dk, k, g_across, g_mu, x_mu
    of_grad, of_sample, of_direction, grad_k = evaluate(given, cotangents, (x.shape[-1], natural))
    grad_loc = (of_grad * grad).addcmul(of_sample, x)
    return grad_loc.addcmul(of_direction, mu) if natural else grad_loc / length, grad_k.squeeze(-1)
