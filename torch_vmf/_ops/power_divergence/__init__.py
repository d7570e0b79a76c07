"""The KL divergence between power spherical laws."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._geometry import broadcast_shape
from ..._precision import not_negative, precise_dtype
from ..._runtime.elementwise import Elementwise
from ..._runtime.tables import Table
from ..._stop_gradient import stop_gradient
from ..core import Gradients, Op, scale_gradient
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


class Rise(Op):
    """One of `formulas.Rise`. It also returns that one's derivatives, if they are known.

    The vercosine is 2 minus the versine, with more digits. It gets no gradient of its own.
    """

    name = "power_divergence_Rise"
    schema = (
        "(Tensor k, Tensor versine, Tensor vercosine, int dim, ScalarType dtype, str name)"
        " -> (Tensor, Tensor, Tensor)"
    )
    event_ranks = 0, 0, 0

    @staticmethod
    def forward(*args: Any) -> tuple:
        dim, dtype, name = args[3:]
        return tuple(_kernel(dim, dtype, precise_dtype(args[0].device), name)(*args[:3]))

    @staticmethod
    def fake(k: Tensor, versine: Tensor, *_: Any) -> tuple:
        return tuple(k.new_empty(broadcast_shape(k.shape, versine.shape)) for _ in range(3))

    @staticmethod
    def pullback(grad: Tensor, needs: Sequence[bool], *args: Any) -> Gradients:
        if args[5] not in _DERIVATIVES:
            raise NotImplementedError("the power spherical KL has no third derivative")
        return [
            scale_gradient(grad, Rise.apply(*args[:5], name)) if need else None
            for name, need in zip(_DERIVATIVES[args[5]], needs, strict=False)
        ]

    @classmethod
    def fused_pullback(cls, grad: Tensor, needs: Sequence[bool], *args: Any) -> Gradients:
        if args[5] not in _DERIVATIVES:
            return cls.pullback(grad, needs, *args)
        return [fused_scale_gradient(grad, derivative) for derivative in args[6:]]
