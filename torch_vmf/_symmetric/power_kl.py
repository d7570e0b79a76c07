"""The KL divergence between power spherical distributions.

It needs the rise in the mean of their statistic when that is taken about another axis.
Let a = (d - 1) / 2, T = -log((1 + nu . x) / 2), and y = sin^2 of half the angle from mu to nu.
Applying the sphere's Laplacian in mu and in nu shows that E[exp(-s T)] solves the hypergeometric
equation, and is a multiple of 2F1(-k, -s; a; 1 - y). Its derivative at s = 0, by Euler's integral,
gives the rise from nu = mu as

    D = integral over r > 0 of (1 + r)^(-a - k) ((1 + y r)^k - 1) dr / r.

The integrand is positive, so nothing cancels. It is analytic in log r within pi / 2 of the real
line, so the trapezoid rule converges geometrically, at a rate that holds for every a, k and y.
"""

import functools
import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._backends.elementwise import Elementwise
from .._backends.primitives import (
    Real,
    add_nodes,
    entry,
    exp,
    expm1,
    log1p,
    node_and_weight,
    node_count,
    where,
)
from .._backends.tables import Table
from .._core.gradients import fused_scale_gradient, multiply
from .._core.op import Gradients, Needs, Op, Scalars, scale_gradient
from .._tensors.precision import not_negative, widest_dtype
from .._tensors.stop_gradient import stop_gradient
from .families.common import nan_if_invalid
from .normalizer import term, terms
from .parameters import Polar
from .versine import versine

_A = 1  # its place in the table of nodes


class RiseTerms(NamedTuple):
    """D, and its derivatives in k and in the versine w = 2 y."""

    value: Real
    k: Real
    w: Real
    kk: Real
    kw: Real
    ww: Real


def rise(k: Real, versine: Real, vercosine: Real, nodes: Table) -> RiseTerms:
    k, a, y, x = nan_if_invalid(k), entry(nodes, _A), versine * 0.5, vercosine * 0.5
    value, index = 0 * (k + y), 0
    in_k, in_y, in_kk, in_ky, in_yy = value, value, value, value, value
    while index < node_count(nodes):
        r, weight = node_and_weight(nodes, index, value)
        whole = log1p(r)
        part, slope = log1p(y * r), r / (1 + y * r)
        fall = where(x < 0.5, log1p(-x * r / (1 + r)), part - whole)  # log((1 + y r) / (1 + r))
        term, lost = weight * exp(k * fall - a * whole), expm1(-k * part)
        kept, is_small = exp(-k * part), k * part < 1
        first = where(is_small, part + whole * lost, fall + whole * kept)
        second = where(
            is_small,
            part * (fall - whole) - whole * whole * lost,
            fall * fall - whole * whole * kept,
        )
        value = add_nodes(value, -term * lost)
        in_k, in_kk = add_nodes(in_k, term * first), add_nodes(in_kk, term * second)
        in_y, in_yy = add_nodes(in_y, term * slope), add_nodes(in_yy, term * slope * slope)
        in_ky, index = add_nodes(in_ky, term * slope * (1 + k * fall)), index + 1

    # At y = 0 the integrals in y converge slowly or not at all, but have closed forms. Where they
    # diverge, D has a cusp in the angle, and its gradient there is taken as zero.
    over = where(a + k > 1, 1 / (a + k - 1), 0 * k)
    in_y, in_ky = where(y == 0, over, in_y), where(y == 0, (a - 1) * over * over, in_ky)
    in_yy = where(y == 0, 0 * k, in_yy)
    return RiseTerms(value, in_k, 0.5 * k * in_y, in_kk, 0.5 * in_ky, 0.25 * k * (k - 1) * in_yy)


# The trapezoid rule's error is about exp(-pi^2 / step), and that of cutting the tails exp(-depth).
_STEP_AND_DEPTH = {torch.float32: (0.45, 20.0), torch.float64: (0.25, 36.0)}
_LARGEST_CONCENTRATION = 1e13  # Beyond it, the rule slowly loses accuracy.
_DERIVATIVES = {"value": ("k", "w"), "k": ("kk", "kw"), "w": ("kw", "ww")}


def power_kl(p: Polar, q: Polar, dtype: torch.dtype) -> Tensor:
    """From precise parameters, and as accurate as `dtype`."""
    dim = p.vector.shape[-1]
    peak, mean = terms(("log_peak", "mean"), p.k, dim, "power")
    aligned = peak - term("log_peak", q.k, dim, family="power") + multiply(q.k - p.k, mean)
    gaps = versine(p.vector, q.vector), versine(stop_gradient(p.vector), -stop_gradient(q.vector))
    return not_negative(aligned) + multiply(q.k, Rise.apply(p.k, *gaps, dim, dtype, "value"))


@functools.lru_cache(maxsize=256)
def _nodes(dim: int, dtype: torch.dtype) -> Table:
    """Even steps in log r, which widen below the least r that matters, 1 / (a + k).

    Relative to D, the integrand falls as r^(1 - a) until r = 1 / y, and then as r^-a.
    """
    a, (step, depth) = (dim - 1) / 2, _STEP_AND_DEPTH[dtype]
    last = depth / a - 2 * math.log(torch.finfo(dtype).eps)
    last = min(last, depth / (a - 1)) if a > 1 else last
    start, pairs = -math.log(_LARGEST_CONCENTRATION), []
    for index in itertools.count(-math.ceil(math.log(depth) / step)):
        widening = math.exp(-step * index)
        pairs += [r := math.exp(start + step * index - widening), step * (1 + widening)]
        if math.log1p(r) > last:
            break
    return Table([len(pairs) // 2, a, *pairs])


@functools.lru_cache(maxsize=256)
def _kernel(dim: int, dtype: torch.dtype, out: torch.dtype, name: str) -> Elementwise:
    nodes, names = _nodes(dim, dtype), (name, *_DERIVATIVES.get(name, (name, name)))
    picks = [RiseTerms._fields.index(name) for name in names]
    return Elementwise(rise, [nodes], out, picks=picks, cost=4 * nodes.values[0])


class Rise(Op, name="power_divergence_Rise"):
    """One of `RiseTerms`. It also returns that one's derivatives, if they are known.

    The vercosine is 2 minus the versine, with more digits. It gets no gradient of its own.
    """

    k: Scalars
    versine: Scalars
    vercosine: Scalars
    dim: int
    dtype: torch.dtype
    name: str
    outputs = 3

    def forward(self) -> tuple:
        job = _kernel(self.dim, self.dtype, widest_dtype(self.k.device), self.name)
        return tuple(job(self.k, self.versine, self.vercosine))

    def fake(self) -> tuple:
        return self.empty(), self.empty(), self.empty()

    def pullback(self, grad: Tensor, needs: Needs, *_: Tensor) -> Gradients:
        if self.name not in _DERIVATIVES:
            raise NotImplementedError("the power spherical KL has no third derivative")
        same = self.k, self.versine, self.vercosine, self.dim, self.dtype
        return [
            scale_gradient(grad, Rise.apply(*same, name)) if need else None
            for name, need in zip(_DERIVATIVES[self.name], needs, strict=False)
        ]

    def fused_pullback(self, grad: Tensor, needs: Needs, *derivatives: Tensor) -> Gradients:
        if self.name not in _DERIVATIVES:
            return self.pullback(grad, needs)
        return [fused_scale_gradient(grad, derivative) for derivative in derivatives]
