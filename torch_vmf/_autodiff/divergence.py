"""The KL divergence between two von Mises-Fisher laws, as one step of the graph."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._kernels import ops
from .._precision import precise
from .normalizer import NormalizerTerm, Term
from .rule import Rule, is_differentiated


def vmf_divergence(p_k: Tensor, q_k: Tensor, versine: Tensor, dim: int) -> Tensor:
    """From the two concentrations, and 1 - cos of the angle between the directions."""
    p_k, q_k = precise(p_k), precise(q_k)
    tables = [ops.normalizer(k.detach(), dim, k.dtype) for k in (p_k, q_k)]
    return Divergence.apply(p_k, q_k, versine, *tables, dim)


def _terms(k: Tensor, table: Tensor, dim: int) -> Callable[[Term], Tensor]:
    if is_differentiated(k):
        return lambda term: NormalizerTerm.apply(k, table, int(term), dim, False)
    return table.unbind().__getitem__


class Divergence(Rule):
    """Each difference comes in two forms, which cancel at opposite ends of the concentration."""

    tensors = 5

    @staticmethod
    def forward(
        p_k: Tensor, q_k: Tensor, versine: Tensor, p_table: Tensor, q_table: Tensor, _: int
    ) -> Tensor:
        p, q = p_table.unbind(), q_table.unbind()
        mean, excess = p[Term.RATIO], q_k - p_k
        diffuse = (q[Term.LOG_PARTITION] - p[Term.LOG_PARTITION]) - excess * mean
        tight = (p[Term.LOG_PEAK] - q[Term.LOG_PEAK]) + excess * p[Term.GAP]
        return torch.where(mean < 0.5, diffuse, tight).clamp(min=0) + q_k * mean * versine

    @staticmethod
    def pullback(
        grad: Tensor,
        needs: Sequence[bool],
        p_k: Tensor,
        q_k: Tensor,
        versine: Tensor,
        p_table: Tensor,
        q_table: Tensor,
        dim: int,
    ) -> tuple[Tensor | None, ...]:
        p, q = _terms(p_k, p_table, dim), _terms(q_k, q_table, dim)
        mean, grad_p, grad_q = p(Term.RATIO), None, None
        if needs[0]:
            grad_p = grad * p(Term.SLOPE) * (p_k - q_k + q_k * versine)
        if needs[1]:
            rise = torch.where(mean < 0.5, q(Term.RATIO) - mean, p(Term.GAP) - q(Term.GAP))
            grad_q = grad * (rise + mean * versine)
        return grad_p, grad_q, grad * q_k * mean if needs[2] else None
