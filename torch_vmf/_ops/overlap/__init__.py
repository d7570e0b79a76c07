"""An overlap of two von Mises-Fisher laws as one step of the graph. `formulas` names the kinds."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._geometry import broadcast_shape
from ..._precision import precise_dtype
from ..._runtime.elementwise import Elementwise, new_table
from ..core import Gradients, Op, pullback_of
from ..direction import Length
from ..families import rule_for, specialize
from ..limits import can_sync
from ..normalizer import kernel
from ..versine import Versine, parameter_gradients
from . import formulas, reference

_TERMS = "log_partition", "log_peak", "a", "mean"
_FAR = 1.9  # Beyond this versine, 2 minus it has lost more than a digit.


def _gaps(p_vector: Tensor, q_vector: Tensor, dtype: torch.dtype) -> Tensor:
    """The versines, but near antipodes minus the vercosines, which keep their digits there."""
    gaps = Versine.forward(p_vector, q_vector, dtype)
    if can_sync(gaps) and (not gaps.numel() or gaps.max() <= _FAR):
        return gaps
    opposite = Versine.forward(p_vector, -q_vector, dtype).clamp_(min=torch.finfo(dtype).tiny)
    return torch.where(gaps > _FAR, opposite.neg_(), gaps, out=gaps)


@functools.lru_cache(maxsize=256)
def _kernel(
    formula: Callable, dim: int, dtype: torch.dtype, out: torch.dtype, count: int, *flags: int
) -> Elementwise:
    columns = [None, None, (0, 1), None, (0, 1)]
    if formula is formulas.gradients:
        columns = [None, None, None, (2, 3), None, (2, 3)]
    return Elementwise(
        formula,
        [rule_for("vmf", dim, dtype), *map(int, flags)],
        out,
        picks=range(count),
        columns=columns,
        choices=specialize("vmf", dim),
    )


class Overlap(Op):
    """A vector without a `k` is natural. It also returns the gaps and each law's table."""

    name = "overlap_Overlap"
    schema = (
        "(Tensor p_vector, Tensor? p_k, Tensor q_vector, Tensor? q_k, int kind, ScalarType dtype)"
        " -> (Tensor, Tensor, Tensor, Tensor)"
    )
    event_ranks = 1, 0, 1, 0

    @staticmethod
    def forward(*args: Any) -> tuple:
        p_vector, p_k, q_vector, q_k, kind, dtype = args
        dim = p_vector.shape[-1]
        job = _kernel(formulas.overlap, dim, dtype, dtype, 1, kind, p_k is None, q_k is None)
        normalizer = kernel("vmf", dim, _TERMS, dtype, precise_dtype(p_vector.device))
        p_k = Length.forward(p_vector) if p_k is None else p_k
        q_k = Length.forward(q_vector) if q_k is None else q_k
        gaps, (p,), (q,) = _gaps(p_vector, q_vector, dtype), normalizer(p_k), normalizer(q_k)
        return job(gaps, p_k, p, q_k, q)[0], gaps, p, q

    @staticmethod
    def fake(*args: Any) -> tuple:
        p_vector, p_k, q_vector, q_k, _, dtype = args
        gaps, wide = Versine.fake(p_vector, q_vector, dtype), precise_dtype(p_vector.device)
        p_rows = p_vector.shape[:-1] if p_k is None else p_k.shape
        q_rows = q_vector.shape[:-1] if q_k is None else q_k.shape
        result = gaps.new_empty(broadcast_shape(gaps.shape, broadcast_shape(p_rows, q_rows)))
        return result, gaps, *(new_table(gaps, s, len(_TERMS), wide) for s in (p_rows, q_rows))

    @staticmethod
    def pullback(grad: Tensor, needs: Sequence[bool], *args: Any) -> Gradients:
        return pullback_of(reference.overlap, grad, needs, args[:5])

    @classmethod
    def fused_pullback(cls, grad: Tensor, needs: Sequence[bool], *args: Any) -> Gradients:
        p_vector, p_k, q_vector, q_k, kind, dtype, gaps, p, q = args
        naturals = p_k is None, q_k is None
        p_k = Length.apply(p_vector) if p_k is None else p_k
        q_k = Length.apply(q_vector) if q_k is None else q_k
        # At antipodes the gradient in the versine reaches k^2 / d, and multiplies any rounding.
        if not can_sync(gaps) or (gaps.numel() and not gaps.min() >= 0):
            dtype = precise_dtype(gaps.device)
        constants = p_vector.shape[-1], dtype, kind, *naturals
        p_slope, q_slope, *pulls = OverlapBackward.apply(grad, gaps, p_k, p, q_k, q, *constants)
        return (
            *parameter_gradients(
                pulls[0], p_slope, gaps, p_vector, q_vector, naturals[0], needs[0]
            ),
            *parameter_gradients(
                pulls[-1], q_slope, gaps, q_vector, p_vector, naturals[1], needs[2]
            ),
        )


class OverlapBackward(Op):
    """`formulas.gradients`. Unless a law is natural the last two are equal, and come once."""

    name = "overlap_OverlapBackward"
    schema = (
        "(Tensor grad, Tensor gaps, Tensor p_k, Tensor p, Tensor q_k, Tensor q, int dim,"
        " ScalarType dtype, int kind, bool p_natural, bool q_natural) -> Tensor[]"
    )
    event_ranks = 0, 0, 0, 1, 0, 1

    @staticmethod
    def forward(*args: Any) -> Any:
        dim, dtype, kind, *naturals = args[6:]
        count = 3 + any(naturals)
        job = _kernel(formulas.gradients, dim, args[1].dtype, dtype, count, kind, *naturals)
        return tuple(job(*args[:6]))

    @staticmethod
    def fake(grad: Tensor, *args: Any) -> Any:
        return [grad.new_empty(grad.shape, dtype=args[6]) for _ in range(3 + any(args[-2:]))]
