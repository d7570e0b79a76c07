"""The overlaps from ops that can be differentiated twice."""

import math

import torch
from torch import Tensor

from ..._geometry import dot
from ..._precision import upcast
from ..direction import Length
from ..masking import nan_unless
from ..normalizer import square_term, term
from ..parameters import SMOOTH_BELOW, Natural, Parameters, Polar
from ..versine import versine
from .formulas import BHATTACHARYYA, MGF, squared_length


def overlap(p: Parameters, q: Parameters, kind: int) -> Tensor:
    """Up to a constant."""
    (p, p_valid), (q, q_valid) = _harmless(p), _harmless(q)
    near, far, dim = p.polar(SMOOTH_BELOW), q.polar(SMOOTH_BELOW), p.vector.shape[-1]
    h = 0.5 if kind == BHATTACHARYYA else 1.0
    square = squared_length(versine(near.vector, -far.vector), near.k, far.k)
    is_tight = (near.k + far.k >= dim) & (square >= SMOOTH_BELOW)
    if isinstance(p, Natural) or isinstance(q, Natural):
        is_short = (near.k < SMOOTH_BELOW) | (far.k < SMOOTH_BELOW)
        one, two = p.natural(), q.natural()
        square = torch.where(is_short, dot(one, one) + dot(two, two) + 2 * dot(one, two), square)
        is_tight = is_tight & ~is_short

    partitions = p.term("log_partition") + (0 if kind == MGF else q.term("log_partition"))
    smooth = square_term("log_partition", h * h * square, dim) - h * partitions
    length = square.where(is_tight, 1).sqrt()
    shortfall = 2 * near.k * far.k * versine(near.vector, far.vector) / (near.k + far.k + length)
    peaks = near.term("log_peak") + (far.k if kind == MGF else far.term("log_peak"))
    tight = h * (peaks - shortfall) - term("log_peak", h * length, dim)
    result = torch.where(is_tight, tight, smooth)
    return nan_unless(-result if kind == BHATTACHARYYA else result, p_valid, q_valid)


def _harmless(law: Parameters) -> tuple[Parameters, Tensor]:
    """Precise parameters with ones in place of the bad rows, and which rows are valid."""
    length = Length.apply(law.vector.detach())
    is_valid = length < math.inf if isinstance(law, Natural) else (length > 0) & (length < math.inf)
    vector = upcast(law.vector).where(is_valid[..., None], 1)
    if isinstance(law, Natural):
        return Natural(vector), is_valid
    in_range = (law.k >= 0) & (law.k < math.inf)
    return Polar(vector, upcast(law.k).where(in_range, 1)), is_valid & in_range
