"""The KL divergence to a von Mises-Fisher law: from another, and from any law by its moments."""

from typing import Any

import torch
from torch import Tensor

from .._backends.primitives import Real, where
from .._backends.tables import Table
from .._core.gradients import multiply, scaled
from .._core.op import Scalars, Vectors
from .._core.rows import Scale
from .._tensors.geometry import dot
from .._tensors.precision import not_negative, to_widest
from .normalizer import term
from .pairs import PairFormulas, PairOp, zero_if_uniform
from .parameters import SMOOTH_BELOW, Natural, Parameters, Polar, parameters
from .versine import Versine


def _kl(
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


def _kl_gradients(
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


def kl_to_vmf(
    loc: Tensor, kl: Tensor, cosine: Tensor, versine: Tensor, q: Polar, dtype: torch.dtype
) -> Tensor:
    """From any law that is symmetric about `loc`, in ops that can be differentiated twice.

    `kl` is its divergence to the uniform law, and `cosine` and `versine` are means under it.
    """
    k, dim = to_widest(q.k), loc.shape[-1]
    diffuse = kl - multiply(k, cosine) + term("log_partition", k, dim)
    tight = kl + multiply(k, versine) - term("log_peak", k, dim)
    apart = multiply(multiply(k, cosine), Versine.apply(loc, q.vector, dtype))
    return not_negative(torch.where(cosine < 0.5, diffuse, tight) + apart)


def smooth_kl(kl: Tensor, mean: Tensor, q: Parameters) -> Tensor:
    """The same from the law's mean vector. It cancels for tight laws, but is smooth at zero."""
    product = dot(mean.nan_to_num(0, 0, 0), q.natural().nan_to_num(0, 0, 0))
    return not_negative(kl + q.term("log_partition") - product)


def kl_from_moments(
    loc: Tensor, kl: Tensor, cosine: Tensor, versine: Tensor, q: Parameters, dtype: torch.dtype
) -> Tensor:
    """Whichever of the two suits `q`, for a law whose mean lies along `loc`."""
    polar = q.polar(SMOOTH_BELOW)
    found = kl_to_vmf(loc, kl, cosine, versine, polar, dtype)
    if isinstance(q, Polar):
        return found
    smooth = smooth_kl(kl, Scale.apply(loc, cosine, True), q)
    return torch.where(polar.k < SMOOTH_BELOW, smooth, found)


class Divergence(PairOp, name="divergence_Divergence"):
    p_vector: Vectors
    p_k: Scalars | None
    q_vector: Vectors
    q_k: Scalars | None
    dtype: torch.dtype
    formulas = PairFormulas(
        ("log_partition", "log_peak", "a", "mean", "variance", "a_over_k"),
        _kl,
        ((0, 1, 2, 3), (0, 1)),
        _kl_gradients,
        ((2, 3, 4, 5), (2, 3)),
    )

    def parts(self) -> tuple[Tensor, list[Parameters], int, torch.dtype]:
        laws = [parameters(self.p_vector, self.p_k), parameters(self.q_vector, self.q_k)]
        return self.p_vector, laws, 0, self.dtype

    def reference(self) -> Tensor:
        p, q = self.parts()[1]
        near, far = p.polar(SMOOTH_BELOW), q.polar(SMOOTH_BELOW)
        kl, cosine, versine = map(near.term, ("kl", "a", "mean"))
        kl = kl_to_vmf(near.vector, kl, cosine, versine, far, self.dtype)
        if isinstance(p, Natural) or isinstance(q, Natural):
            smooth = smooth_kl(p.term("kl"), p.mean(kl.dtype), q)
            kl = torch.where((near.k < SMOOTH_BELOW) | (far.k < SMOOTH_BELOW), smooth, kl)
        return kl.to(self.dtype)
