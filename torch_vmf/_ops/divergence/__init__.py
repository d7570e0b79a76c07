"""The KL divergence to a von Mises-Fisher law: one step of the graph, if it is from another."""

import torch
from torch import Tensor

from ..._geometry import dot
from ..._precision import not_negative, upcast
from ..core import Scalars, Vectors
from ..multiply import multiply
from ..normalizer import term
from ..pair import PairFormulas, PairOp
from ..parameters import SMOOTH_BELOW, Natural, Parameters, Polar, parameters
from ..versine import Versine
from . import formulas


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


def smooth_kl(kl: Tensor, mean: Tensor, q: Parameters) -> Tensor:
    """The same from the law's mean vector. It cancels for tight laws, but is smooth at zero."""
    product = dot(mean.nan_to_num(0, 0, 0), q.natural().nan_to_num(0, 0, 0))
    return not_negative(kl + q.term("log_partition") - product)


class Divergence(PairOp, name="divergence_Divergence"):
    p_vector: Vectors
    p_k: Scalars | None
    q_vector: Vectors
    q_k: Scalars | None
    dtype: torch.dtype
    formulas = PairFormulas(
        ("log_partition", "log_peak", "a", "mean", "variance", "a_over_k"),
        formulas.divergence,
        ((0, 1, 2, 3), (0, 1)),
        formulas.gradients,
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
