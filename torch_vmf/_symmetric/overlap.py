"""Overlaps of two von Mises-Fisher laws, p and q, from s = |k_p mu_p + k_q mu_q|.

With h = 1/2 for the Bhattacharyya distance and 1 otherwise, each is made of
L(h s) - h L(k_p) - h L(k_q). For tight laws those terms cancel, so L is written as k - log_peak,
and k_p + k_q - s as a quotient.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends.primitives import Real, entry, sqrt, where
from .._backends.tables import Table
from .._core.gradients import nan_unless, scaled
from .._core.op import Scalars, Vectors
from .._core.rows import Length
from .._tensors.geometry import dot
from .._tensors.precision import to_widest, widest_dtype
from .._tensors.torch_internals import can_read_values
from .density import FAR, signed_versines
from .families.common import DIM, LOG_AREA
from .normalizer import all_terms, square_term, term
from .pairs import PairFormulas, PairOp, zero_if_uniform
from .parameters import SMOOTH_BELOW, Natural, Parameters, Polar, parameters
from .versine import versine

# In the moment-generating function, q stands for the argument, and has no normaliser.
EXPECTED_LIKELIHOOD, BHATTACHARYYA, MGF = 0, 1, 2


class Triangle(NamedTuple):
    versine: Real  # 1 - cos of the angle between the directions
    vercosine: Real  # 1 + cos
    length: Real  # s


def squared_length(vercosine: Real, p_k: Real, q_k: Real) -> Real:
    return (p_k - q_k) * (p_k - q_k) + 2 * p_k * q_k * vercosine


def triangle(gap: Real, p_k: Real, q_k: Real, p_natural: int, q_natural: int) -> Triangle:
    """`gap` is the versine or, where it is negative, minus the vercosine."""
    gap = zero_if_uniform(zero_if_uniform(gap, p_k, p_natural), q_k, q_natural)
    versine, vercosine = where(gap < 0, 2 + gap, gap), where(gap < 0, -gap, 2 - gap)
    return Triangle(versine, vercosine, sqrt(squared_length(vercosine, p_k, q_k)))


def _overlap(
    gap: Real,
    p_k: Real,
    p_partition: Real,
    p_peak: Real,
    q_k: Real,
    q_partition: Real,
    q_peak: Real,
    rule: Table,
    kind: int,
    p_natural: int,
    q_natural: int,
) -> Any:
    versine, _, length = triangle(gap, p_k, q_k, p_natural, q_natural)
    h = 1 - 0.5 * (kind == BHATTACHARYYA)
    if kind == MGF:
        q_partition, q_peak = 0 * q_k, q_k
    joint = all_terms(h * length, rule)
    shortfall = 2 * p_k * q_k * versine / (p_k + q_k + length)
    diffuse = joint.log_partition - h * (p_partition + q_partition)
    tight = h * (p_peak + q_peak - shortfall) - joint.log_peak
    result = where(p_k + q_k < entry(rule, DIM), diffuse, tight)
    if kind == EXPECTED_LIKELIHOOD:
        result = result - entry(rule, LOG_AREA)
    if kind == BHATTACHARYYA:
        is_zero = (result >= 0) | ((versine == 0) & (p_k == q_k) & (result > -1))  # but not NaN
        result = where(is_zero, 0.0, -result)
    return (result,)


def _slope(k: Real, a: Real, mean: Real, other: Real, sides: Triangle, joint: Any) -> Real:
    """A(h s) ds/dk - A(k). Where both terms are near 1, it is made of what each lacks of 1."""
    versine, vercosine, length = sides
    along = k - other + other * vercosine  # s ds/dk
    lack = other * other * versine * vercosine / (length * (length + along))
    is_tight = (a > 0.5) & (along > 0.5 * length)
    return where(is_tight, mean - joint.mean - joint.a * lack, joint.a_over_s * along - a)


class _Joint(NamedTuple):
    a: Real
    mean: Real
    a_over_s: Real


def _overlap_gradients(
    grad: Real,
    gap: Real,
    p_k: Real,
    p_a: Real,
    p_mean: Real,
    q_k: Real,
    q_a: Real,
    q_mean: Real,
    rule: Table,
    kind: int,
    p_natural: int,
    q_natural: int,
) -> Any:
    sides = triangle(gap, p_k, q_k, p_natural, q_natural)
    h = 1 - 0.5 * (kind == BHATTACHARYYA)
    if kind == MGF:
        q_a, q_mean = 0 * q_k, 1 + 0 * q_k
    if kind == BHATTACHARYYA:
        grad = -0.5 * grad
    terms = all_terms(h * sides.length + 0 * (p_a + q_a), rule)  # NaN if a law is invalid
    joint = _Joint(terms.a, terms.mean, h * terms.a_over_k)
    p_pull, q_pull = -joint.a_over_s * q_k, -joint.a_over_s * p_k
    if not p_natural:
        p_pull = p_pull * p_k
    if not q_natural:
        q_pull = q_pull * q_k
    return (
        scaled(grad, _slope(p_k, p_a, p_mean, q_k, sides, joint)),
        scaled(grad, p_pull),
        scaled(grad, _slope(q_k, q_a, q_mean, p_k, sides, joint)),
        scaled(grad, q_pull),
    )


def _differentiable_overlap(p: Parameters, q: Parameters, kind: int) -> Tensor:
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
    vector = to_widest(law.vector).where(is_valid[..., None], 1)
    if isinstance(law, Natural):
        return Natural(vector), is_valid
    in_range = (law.k >= 0) & (law.k < math.inf)
    return Polar(vector, to_widest(law.k).where(in_range, 1)), is_valid & in_range


class Overlap(PairOp, name="overlap_Overlap"):
    p_vector: Vectors
    p_k: Scalars | None
    q_vector: Vectors
    q_k: Scalars | None
    kind: int
    dtype: torch.dtype
    formulas = PairFormulas(
        ("log_partition", "log_peak", "a", "mean"),
        _overlap,
        ((0, 1), (0, 1)),
        _overlap_gradients,
        ((2, 3), (2, 3)),
        uses_family=True,
    )

    def parts(self) -> tuple[Tensor, list[Parameters], int, torch.dtype]:
        laws = [parameters(self.p_vector, self.p_k), parameters(self.q_vector, self.q_k)]
        return self.p_vector, laws, self.kind, self.dtype

    def reference(self) -> Tensor:
        p, q = self.parts()[1]
        return _differentiable_overlap(p, q, self.kind)

    def versines(self, first: Tensor, second: Tensor, dtype: torch.dtype) -> Tensor:
        return signed_versines(first, second, dtype, FAR, -torch.finfo(dtype).tiny)

    def gradient_dtype(self, versines: Tensor) -> torch.dtype:
        """At antipodes the gradient in the versine reaches k^2 / d, and multiplies any rounding."""
        if can_read_values(versines) and (not versines.numel() or versines.min() >= 0):
            return versines.dtype
        return widest_dtype(versines.device)
