"""Overlaps of two von Mises-Fisher laws, p and q, from s = |k_p mu_p + k_q mu_q|.

With h = 1/2 for the Bhattacharyya distance and 1 otherwise, each is made of
L(h s) - h L(k_p) - h L(k_q). For tight laws those terms cancel, so L is written as k - log_peak,
and k_p + k_q - s as a quotient.
"""

from typing import Any, NamedTuple

from ..._runtime.primitives import Real, entry, sqrt, where
from ..._runtime.tables import Table
from ..families.common import DIM, LOG_AREA
from ..multiply import scaled
from ..pair import zero_if_uniform

family: Any = None  # Binding replaces this.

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


def overlap(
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
    joint = family.normalizer(h * length, rule)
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


def gradients(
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
    terms = family.normalizer(h * sides.length + 0 * (p_a + q_a), rule)  # NaN if a law is invalid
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
