"""The KL divergence between power spherical laws."""

import functools
import itertools
import math

import torch
from torch import Tensor

from ..._precision import not_negative, precise_dtype
from ..._runtime.elementwise import Elementwise
from ..._runtime.tables import Table
from ..._stop_gradient import stop_gradient
from ..core import Gradients, Needs, Op, Scalars, scale_gradient
from ..multiply import fused_scale_gradient, multiply
from ..normalizer import term, terms
from ..parameters import Polar
from ..versine import versine
from . import formulas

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
    picks = [formulas.Rise._fields.index(name) for name in names]
    return Elementwise(formulas.rise, [nodes], out, picks=picks, cost=4 * nodes.values[0])


class Rise(Op, name="power_divergence_Rise"):
    """One of `formulas.Rise`. It also returns that one's derivatives, if they are known.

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
        job = _kernel(self.dim, self.dtype, precise_dtype(self.k.device), self.name)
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
