"""The overlaps from ops that can be differentiated twice."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._geometry import dot
from ..._precision import precise_dtype, upcast
from ..core import Gradients, Op, scale_gradient
from ..direction import Length
from ..masking import nan_unless
from ..normalizer import elongation, kernel, term
from ..parameters import SMOOTH_BELOW, Natural, Polar, parameters
from ..versine import versine
from .formulas import BHATTACHARYYA, MGF, squared_length


def overlap(
    p_vector: Tensor, p_k: Tensor | None, q_vector: Tensor, q_k: Tensor | None, kind: int
) -> Tensor:
    """Up to a constant."""
    (p, p_valid), (q, q_valid) = _harmless(p_vector, p_k), _harmless(q_vector, q_k)
    near, far, dim = p.polar(SMOOTH_BELOW), q.polar(SMOOTH_BELOW), p_vector.shape[-1]
    h = 0.5 if kind == BHATTACHARYYA else 1.0
    square = squared_length(versine(near.vector, -far.vector), near.k, far.k)
    is_tight = (near.k + far.k >= dim) & (square >= SMOOTH_BELOW)
    if p_k is None or q_k is None:
        is_short = (near.k < SMOOTH_BELOW) | (far.k < SMOOTH_BELOW)
        one, two = p.natural(), q.natural()
        square = torch.where(is_short, dot(one, one) + dot(two, two) + 2 * dot(one, two), square)
        is_tight = is_tight & ~is_short

    partitions = p.term("log_partition") + (0 if kind == MGF else q.term("log_partition"))
    smooth = _square_term("log_partition", h * h * square, dim) - h * partitions
    length = square.where(is_tight, 1).sqrt()
    shortfall = 2 * near.k * far.k * versine(near.vector, far.vector) / (near.k + far.k + length)
    peaks = near.term("log_peak") + (far.k if kind == MGF else far.term("log_peak"))
    tight = h * (peaks - shortfall) - term("log_peak", h * length, dim)
    result = torch.where(is_tight, tight, smooth)
    return nan_unless(-result if kind == BHATTACHARYYA else result, p_valid, q_valid)


def _harmless(vector: Tensor, k: Tensor | None) -> tuple[Polar | Natural, Tensor]:
    """Precise parameters with ones in place of the bad rows, and which rows are valid."""
    length = Length.apply(vector.detach())
    is_valid = length < math.inf if k is None else (length > 0) & (length < math.inf)
    vector = upcast(vector).where(is_valid[..., None], 1)
    if k is not None:
        in_range = (k >= 0) & (k < math.inf)
        k, is_valid = upcast(k).where(in_range, 1), is_valid & in_range
    return parameters(vector, k), is_valid


def _square_term(name: str, square: Tensor, dim: float) -> Tensor:
    return SquareTerm.apply(square, float(dim), name)


class SquareTerm(Op):
    """L or A / k as a function of k^2, in which they are smooth at zero."""

    name = "overlap_reference_SquareTerm"
    schema = "(Tensor square, float dim, str name) -> Tensor"
    event_ranks = (0,)

    @staticmethod
    def forward(square: Tensor, dim: float, name: str) -> Tensor:
        job = kernel("vmf", dim, (name,), precise_dtype(square.device))
        return job(square.clamp(min=0).sqrt_())[0]

    @staticmethod
    def fake(square: Tensor, dim: float, name: str) -> Tensor:
        return square.new_empty(square.shape)

    @staticmethod
    def pullback(
        grad: Tensor, needs: Sequence[bool], square: Tensor, dim: float, name: str
    ) -> Gradients:
        if name == "log_partition":
            return (scale_gradient(grad, _square_term("a_over_k", square, dim) / 2),)
        if name == "a_over_k":
            return (scale_gradient(grad, elongation(square, dim, _square_term) / 2),)
        raise NotImplementedError("overlaps have no third derivative")
