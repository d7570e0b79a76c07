"""KL(p, q) to a von Mises-Fisher law q, from the normalisers and the versine w between them."""

from typing import Any

from ..._runtime.primitives import Real, where
from ..._runtime.tables import Table
from ..multiply import scaled
from ..pair import zero_if_uniform


def divergence(
    w: Real,
    p_k: Real,
    p_partition: Real,
    p_peak: Real,
    p_a: Real,
    p_mean: Real,
    q_k: Real,
    q_partition: Real,
    q_peak: Real,
    rule: Table,
    kind: int,
    p_natural: int,
    q_natural: int,
) -> Any:
    """The part for equal directions has two forms, which cancel at opposite ends of p's range."""
    w, excess = zero_if_uniform(zero_if_uniform(w, p_k, p_natural), q_k, q_natural), q_k - p_k
    diffuse, tight = (q_partition - p_partition) - excess * p_a, (p_peak - q_peak) + excess * p_mean
    aligned = where(p_a < 0.5, diffuse, tight)
    return (where(aligned < 0, 0.0, aligned) + q_k * p_a * w,)


def gradients(
    grad: Real,
    w: Real,
    p_k: Real,
    p_a: Real,
    p_mean: Real,
    p_variance: Real,
    p_a_over_k: Real,
    q_k: Real,
    q_a: Real,
    q_mean: Real,
    rule: Table,
    kind: int,
    p_natural: int,
    q_natural: int,
) -> Any:
    w = zero_if_uniform(zero_if_uniform(w, p_k, p_natural), q_k, q_natural)
    rise = where(p_a < 0.5, q_a - p_a, p_mean - q_mean) + p_a * w
    p_pull = q_k * p_a + 0 * rise
    q_pull = p_pull
    if p_natural:
        p_pull = q_k * p_a_over_k + 0 * rise
    if q_natural:
        q_pull = p_a + 0 * rise
    p_slope = p_variance * (p_k - q_k + q_k * w + 0 * rise)
    return scaled(grad, p_slope), scaled(grad, p_pull), scaled(grad, rise), scaled(grad, q_pull)
