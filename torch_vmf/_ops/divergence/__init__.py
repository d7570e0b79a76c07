"""The KL divergence to a von Mises-Fisher law: one step of the graph, if it is from another."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._geometry import broadcast_shape, dot
from ..._precision import not_negative, precise_dtype, upcast
from ..._runtime.elementwise import Elementwise, new_table
from ..core import Gradients, Op, pullback_of
from ..direction import Length
from ..multiply import multiply
from ..normalizer import kernel, term
from ..parameters import SMOOTH_BELOW, Natural, Polar, parameters
from ..versine import Versine, parameter_gradients
from . import formulas

_TERMS = "log_partition", "log_peak", "a", "mean", "variance", "a_over_k"


def kl_to_vmf(
    loc: Tensor, kl: Tensor, cosine: Tensor, versine: Tensor, q: Polar, dtype: torch.dtype
) -> Tensor:
    """From any law that is symmetric about `loc`, in ops that can be differentiated twice.

    `kl` is its divergence to the uniform law, and `cosine` and `versine` are means under it.
    """
    k, dim = upcast(q.k), loc.shape[-1]
    diffuse = kl - multiply(k, cosine) + term("log_partition", k, dim)
    tight = kl + multiply(k, versine) - term("log_peak", k, dim)
    apart = multiply(multiply(k, cosine), Versine.apply(loc, q.vector, dtype))
    return not_negative(torch.where(cosine < 0.5, diffuse, tight) + apart)


def smooth_kl(kl: Tensor, mean: Tensor, q: Polar | Natural) -> Tensor:
    """The same from the law's mean vector. It cancels for tight laws, but is smooth at zero."""
    product = dot(mean.nan_to_num(0, 0, 0), q.natural().nan_to_num(0, 0, 0))
    return not_negative(kl + q.term("log_partition") - product)


def _reference(
    p_vector: Tensor, p_k: Tensor | None, q_vector: Tensor, q_k: Tensor | None, dtype: torch.dtype
) -> Tensor:
    p, q = parameters(p_vector, p_k), parameters(q_vector, q_k)
    near, far = p.polar(SMOOTH_BELOW), q.polar(SMOOTH_BELOW)
    kl = kl_to_vmf(near.vector, near.term("kl"), near.term("a"), near.term("mean"), far, dtype)
    if p_k is None or q_k is None:
        smooth = smooth_kl(p.term("kl"), p.mean(kl.dtype), q)
        kl = torch.where((near.k < SMOOTH_BELOW) | (far.k < SMOOTH_BELOW), smooth, kl)
    return kl.to(dtype)


@functools.cache
def _kernel(
    formula: Callable, dtype: torch.dtype, flags: tuple[bool, bool], picks: tuple[int, ...]
) -> Elementwise:
    columns = [None, None, (0, 1, 2, 3), None, (0, 1)]
    if formula is formulas.gradients:
        columns = [None, None, None, (2, 3, 4, 5), None, (2, 3)]
    return Elementwise(formula, [*map(int, flags)], dtype, picks=picks, columns=columns, cost=3)


class Divergence(Op):
    """A vector without a `k` is natural. It also returns the versines and each law's table."""

    name = "divergence_Divergence"
    schema = (
        "(Tensor p_vector, Tensor? p_k, Tensor q_vector, Tensor? q_k, ScalarType dtype)"
        " -> (Tensor, Tensor, Tensor, Tensor)"
    )
    event_ranks = 1, 0, 1, 0

    @staticmethod
    def forward(
        p_vector: Tensor,
        p_k: Tensor | None,
        q_vector: Tensor,
        q_k: Tensor | None,
        dtype: torch.dtype,
    ) -> tuple:
        job = _kernel(formulas.divergence, dtype, (p_k is None, q_k is None), (0,))
        normalizer = kernel(
            "vmf", p_vector.shape[-1], _TERMS, dtype, precise_dtype(p_vector.device)
        )
        p_k = Length.forward(p_vector) if p_k is None else p_k
        q_k = Length.forward(q_vector) if q_k is None else q_k
        versines, (p,), (q,) = (
            Versine.forward(p_vector, q_vector, dtype),
            normalizer(p_k),
            normalizer(q_k),
        )
        return job(versines, p_k, p, q_k, q)[0], versines, p, q

    @staticmethod
    def fake(
        p_vector: Tensor,
        p_k: Tensor | None,
        q_vector: Tensor,
        q_k: Tensor | None,
        dtype: torch.dtype,
    ) -> tuple:
        versines = Versine.fake(p_vector, q_vector, dtype)
        rows = [
            v.shape[:-1] if k is None else k.shape for v, k in ((p_vector, p_k), (q_vector, q_k))
        ]
        result = versines.new_empty(functools.reduce(broadcast_shape, rows, versines.shape))
        tables = (
            new_table(result, shape, len(_TERMS), precise_dtype(result.device)) for shape in rows
        )
        return result, versines, *tables

    @staticmethod
    def pullback(grad: Tensor, needs: Sequence[bool], *args: Any) -> Gradients:
        return pullback_of(_reference, grad, needs, args[:5])

    @classmethod
    def fused_pullback(cls, grad: Tensor, needs: Sequence[bool], *args: Any) -> Gradients:
        p_vector, p_k, q_vector, q_k, _, versines, p, q = args
        naturals = p_k is None, q_k is None
        p_k = Length.apply(p_vector) if p_k is None else p_k
        q_k = Length.apply(q_vector) if q_k is None else q_k
        both = needs[2] or needs[3]
        parts = DivergenceBackward.apply(grad, versines, p_k, p, q_k, q, *naturals, both)
        sides = (
            (p_vector, q_vector, naturals[0], needs[0]),
            (q_vector, p_vector, naturals[1], needs[2]),
        )
        return [
            gradient
            for slope, pull, side in zip(parts[::2], parts[1::2], sides, strict=False)
            for gradient in parameter_gradients(pull, slope, versines, *side)
        ]


class DivergenceBackward(Op):
    """`formulas.gradients` of p, or of `both` laws."""

    name = "divergence_DivergenceBackward"
    schema = (
        "(Tensor grad, Tensor versines, Tensor p_k, Tensor p, Tensor q_k, Tensor q, bool p_natural,"
        " bool q_natural, bool both) -> Tensor[]"
    )
    event_ranks = 0, 0, 0, 1, 0, 1

    @staticmethod
    def forward(*args: Any) -> Any:
        picks = (0, 1, 2, 3) if args[8] else (0, 1)
        return tuple(_kernel(formulas.gradients, args[1].dtype, args[6:8], picks)(*args[:6]))

    @staticmethod
    def fake(grad: Tensor, versines: Tensor, *args: Any) -> Any:
        return [versines.new_empty(grad.shape) for _ in range(4 if args[-1] else 2)]
