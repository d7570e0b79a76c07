"""The von Mises-Fisher log-density as one step of the graph."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._geometry import broadcast_shape, direction_or_zero, dot, log_area
from ..._precision import precise_dtype
from ..._runtime.elementwise import Elementwise, new_table
from ..core import Gradients, Op, pullback_of
from ..direction import Length
from ..families import rule_for
from ..multiply import multiply
from ..normalizer import kernel, term
from ..parameters import SMOOTH_BELOW, parameters
from ..versine import Versine, parameter_gradients
from . import formulas


def _reference(
    value: Tensor, vector: Tensor, k: Tensor | None, wrt_area: bool, dtype: torch.dtype
) -> Tensor:
    """The same function from ops that can be differentiated twice."""
    law, dim = parameters(vector, k), vector.shape[-1]
    loc, strength = law.polar(SMOOTH_BELOW)
    density = term("log_peak", strength, dim) - multiply(strength, Versine.apply(value, loc, dtype))
    if k is None:
        product = dot(direction_or_zero(value)[0], law.natural().nan_to_num(0, 0, 0))
        density = torch.where(strength < SMOOTH_BELOW, product - law.term("log_partition"), density)
    return (density - wrt_area * log_area(dim)).to(dtype)


@functools.lru_cache(maxsize=256)
def _kernels(
    dim: int, dtype: torch.dtype, wide: torch.dtype, *flags: int
) -> tuple[Elementwise, Elementwise]:
    constants: list[Any] = [rule_for("vmf", dim, dtype), *flags]
    job = Elementwise(formulas.log_prob, constants, dtype, columns=(None, None, (0,)), cost=1)
    return kernel("vmf", dim, ("log_peak", "mean"), dtype, wide), job


class LogProb(Op):
    """Without `k`, the vector is natural. It also returns the versines and a table of terms."""

    name = "log_prob_LogProb"
    schema = (
        "(Tensor value, Tensor vector, Tensor? k, bool wrt_area, ScalarType dtype)"
        " -> (Tensor, Tensor, Tensor)"
    )
    event_ranks = 1, 1, 0

    @staticmethod
    def forward(
        value: Tensor, vector: Tensor, k: Tensor | None, wrt_area: bool, dtype: torch.dtype
    ) -> tuple:
        flags = int(wrt_area), int(k is None)
        normalizer, job = _kernels(vector.shape[-1], dtype, precise_dtype(vector.device), *flags)
        k = Length.forward(vector) if k is None else k
        versines, (table,) = Versine.forward(value, vector, dtype), normalizer(k)
        return job(versines, k, table)[0], versines, table

    @staticmethod
    def fake(value: Tensor, vector: Tensor, k: Tensor | None, _: bool, dtype: torch.dtype) -> tuple:
        versines, rows = (
            Versine.fake(value, vector, dtype),
            vector.shape[:-1] if k is None else k.shape,
        )
        result = versines.new_empty(broadcast_shape(versines.shape, rows))
        return result, versines, new_table(vector, rows, 2, precise_dtype(vector.device))

    @staticmethod
    def pullback(grad: Tensor, needs: Sequence[bool], *args: Any) -> Gradients:
        return pullback_of(_reference, grad, needs, args[:5])

    @classmethod
    def fused_pullback(cls, grad: Tensor, needs: Sequence[bool], *args: Any) -> Gradients:
        value, vector, k, _, _, versines, table = args
        natural = k is None
        k = Length.apply(vector) if natural else k
        slope, *pulls = LogProbBackward.apply(grad, versines, k, table, natural)
        moved, _ = parameter_gradients(pulls[0], slope, versines, value, vector, False, needs[0])
        return moved, *parameter_gradients(
            pulls[-1], slope, versines, vector, value, natural, needs[1]
        )


@functools.cache
def _backward_kernel(dtype: torch.dtype, natural: bool) -> Elementwise:
    columns, picks = (None, None, None, (1,)), range(2 + natural)
    return Elementwise(
        formulas.gradients, [int(natural)], dtype, picks=picks, columns=columns, cost=2
    )


class LogProbBackward(Op):
    name = "log_prob_LogProbBackward"
    schema = "(Tensor grad, Tensor versines, Tensor k, Tensor table, bool natural) -> Tensor[]"
    event_ranks = 0, 0, 0, 1

    @staticmethod
    def forward(grad: Tensor, versines: Tensor, k: Tensor, table: Tensor, natural: bool) -> Any:
        return tuple(_backward_kernel(versines.dtype, natural)(grad, versines, k, table))

    @staticmethod
    def fake(grad: Tensor, versines: Tensor, k: Tensor, table: Tensor, natural: bool) -> Any:
        return [versines.new_empty(grad.shape) for _ in range(2 + natural)]
