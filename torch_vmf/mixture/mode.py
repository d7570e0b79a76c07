"""The highest point of a mixture's density, by ascent from every component.

The log-density is f(x) = logsumexp(offsets + natural x). Its gradient g is the natural parameters'
mean under the responsibilities, and its Hessian their covariance. So f is convex, and the mean
shift, from x to the direction of g, never lowers it. On the sphere, the curvature is g . x less
that covariance across x.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.op import Gradients, Matrices, Needs, Op, Vectors
from .._tensors.chunks import in_chunks
from .._tensors.geometry import across, first_axis, row_dot, unit

_MOST_SHIFTS = 200  # About 10 serve, and more on a ridge or a flat top.
_NEAR = 1e-5  # a shift, in units of the local spread, from which Newton's steps take over
_NEWTON_STEPS = 3


class Mode(Op, name="MixtureMode"):
    """From precise parameters that are finite, but for offsets of -inf."""

    offsets: Vectors
    natural: Matrices
    waits = keeps_result = True

    def forward(self) -> Tensor:
        count, dim = self.natural.shape[-2:]
        if not math.prod(self.batch_shape()):
            return self.fake()
        scratch = 8 * count * (3 * count + 8 * dim)
        return in_chunks(_highest, scratch, 2, self.offsets[..., None, :], self.natural)

    def fake(self) -> Tensor:
        return self.empty(self.natural.shape[-1])

    def pullback(self, grad: Tensor, needs: Needs, mode: Tensor) -> Gradients:
        """By the implicit function theorem, as g stays parallel to the mode."""
        x = mode[..., None, :]
        point = _evaluate(self.offsets[..., None, :], self.natural, x)
        pull = _over_curvature(across(grad[..., None, :], x), self.natural, point)
        shares = point.shares.mT
        slopes = shares * row_dot(self.natural - point.gradient, pull)
        return slopes[..., 0], shares * pull + slopes * x


class Point(NamedTuple):
    """Some points of each mixture, as the rows of matrices."""

    x: Tensor
    height: Tensor  # f
    shares: Tensor  # the responsibilities
    gradient: Tensor

    def where(self, condition: Tensor, other: "Point") -> "Point":
        return Point(*(a.where(condition, b) for a, b in zip(self, other, strict=True)))


def _evaluate(offsets: Tensor, natural: Tensor, x: Tensor) -> Point:
    logs = offsets + x @ natural.mT
    top = logs.amax(-1, keepdim=True)
    terms = (logs - top).exp()
    total = terms.sum(-1, keepdim=True)
    shares = terms / total
    return Point(x, top + total.log(), shares, shares @ natural)


def _highest(offsets: Tensor, natural: Tensor) -> Tensor:
    """For offsets (..., 1, K), modes (..., d)."""
    batch = torch.broadcast_shapes(offsets.shape[:-2], natural.shape[:-2])
    offsets, natural = (
        t.expand(*batch, -1, -1).reshape(-1, *t.shape[-2:]) for t in (offsets, natural)
    )
    point = _evaluate(offsets, natural, _ascend(offsets, natural))
    for _ in range(_NEWTON_STEPS):
        step = _over_curvature(across(point.gradient, point.x), natural, point)
        trial = _evaluate(offsets, natural, unit(point.x + step))
        point = trial.where(trial.height >= point.height - _rounding(point), point)
    return point.x.reshape(*batch, -1)


def _ascend(offsets: Tensor, natural: Tensor) -> Tensor:
    """The best end of the mean shifts, which are lengthened by Barzilai and Borwein's secant."""
    # Components that surround a point can make a mode there that none of them climbs to.
    starts = torch.cat([natural, _direction(natural, 0).sum(-2, keepdim=True)], -2)
    axis = first_axis(natural.shape[-1], natural.dtype, natural.device)
    point = _evaluate(offsets, natural, _direction(starts, axis))
    shift, rate = _shift(point), torch.ones_like(point.height)
    best, members = torch.empty_like(natural[:, :1]), torch.arange(len(natural), device=rate.device)
    for _ in range(_MOST_SHIFTS):
        # Twice what a plain shift gains at least, or its square in units of the local spread.
        gain = _norm(point.gradient) * row_dot(shift, shift)
        least = _NEAR**2 * _norm(point.gradient).clamp(max=1)  # The spread is at most a radian.
        is_moving = (gain > least + _rounding(point)).any(1)[:, 0]
        if not is_moving.all():
            best[members], kept = _top(point), is_moving.nonzero()[:, 0]
            members, offsets, natural, shift, rate, gain, *parts = (
                t[kept] for t in (members, offsets, natural, shift, rate, gain, *point)
            )
            point = Point(*parts)
            if not len(kept):
                break
        rate = rate.minimum(gain.rsqrt()).clamp(min=1)  # A longer step could pass over a peak.
        trial = _evaluate(offsets, natural, _direction(point.x + rate * shift, point.x))
        is_taken, following = (trial.height >= point.height) | (rate == 1), _shift(trial)
        step = trial.x - point.x
        bend = row_dot(step, shift - following)
        secant = (row_dot(step, step) / bend).where(bend > 0, math.inf)
        rate = secant.minimum(4 * rate).where(is_taken, rate / 4)
        point, shift = trial.where(is_taken, point), following.where(is_taken, shift)
    best[members] = _top(point)
    return best


def _top(point: Point) -> Tensor:
    return point.x.take_along_dim(point.height.argmax(-2, keepdim=True), -2)


def _shift(point: Point) -> Tensor:
    return _direction(point.gradient, point.x) - point.x


def _norm(vectors: Tensor) -> Tensor:
    return torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)


def _direction(vectors: Tensor, otherwise: Tensor | float) -> Tensor:
    norm = _norm(vectors)
    return (vectors / norm).where(norm > 0, otherwise)


def _rounding(point: Point) -> Tensor:
    """A bound on the error of the height."""
    return 16 * torch.finfo(point.x.dtype).eps * (1 + _norm(point.gradient) + point.height.abs())


def _over_curvature(tangent: Tensor, natural: Tensor, point: Point) -> Tensor:
    """The tangent times the inverse of the curvature at one point, or zero where f is flat."""
    radial = row_dot(point.gradient, point.x)
    radial = radial.masked_fill(radial == 0, math.inf)
    deviations = across(natural - point.gradient, point.x)
    weighted = point.shares.mT * deviations / radial
    # The curvature is radial (I - D'W). Woodbury's identity inverts it in the smaller dimension.
    count, dim = natural.shape[-2:]
    eye = torch.eye(min(count, dim), dtype=natural.dtype, device=natural.device)
    if dim <= count:
        return tangent @ torch.linalg.inv_ex(eye - deviations.mT @ weighted).inverse / radial
    inverse = torch.linalg.inv_ex(eye - weighted @ deviations.mT).inverse
    return (tangent + tangent @ deviations.mT @ inverse @ weighted) / radial
