"""A family's log-density on the sphere, as an op on pairs of a point and a direction."""

import math
from typing import Any

import torch
from torch import Tensor

from .._backends.primitives import Real, entry, where
from .._backends.tables import Table
from .._core.gradients import multiply, nan_unless, replace_rows, scaled
from .._core.op import Scalars, Vectors
from .._tensors.geometry import direction_or_zero, dot
from .._tensors.precision import to_widest, widest_dtype
from .._tensors.stop_gradient import stop_gradient
from .._tensors.torch_internals import can_read_values
from .families.common import DIM, LOG_AREA
from .families.interface import UNBOUND, Family
from .families.registry import family_for
from .normalizer import term
from .pairs import PairFormulas, PairOp, zero_if_uniform
from .parameters import SMOOTH_BELOW, Natural, Parameters, Polar, parameters
from .versine import Versine

family: Family = UNBOUND  # Binding replaces this.

# Beyond these versines, 2 minus one has lost a digit, or from float64 is worse than float32.
FAR, _FAR_FOR_FLOAT32 = 1.9, 2 - 1e-7


def signed_versines(
    first: Tensor, second: Tensor, dtype: torch.dtype, far: float, at_antipode: float
) -> Tensor:
    """Versines, but beyond `far` minus the vercosines, which keep their digits there."""
    gaps = Versine(first, second, dtype).forward()
    if can_read_values(gaps) and (not gaps.numel() or gaps.max() <= far):
        return gaps
    opposite = Versine(first, -second, dtype).forward().neg_()
    return torch.where(
        gaps > far, opposite.masked_fill_(opposite == 0, at_antipode), gaps, out=gaps
    )


def differentiable_log_sine(y: Tensor) -> Tensor:
    """-log cosh(y), with every derivative. `exp` is several times faster than `sinh`."""
    root = (y / 2).exp()
    return -torch.log1p((root - root.reciprocal()).square() / 2)


def log_density_at(k: Tensor, statistic: Tensor, family: str, dim: int) -> Tensor:
    """With respect to the uniform law, at a finite T or NaN. It has two derivatives."""
    record, k = family_for(family, dim), to_widest(k)
    is_valid = (record.nan_if_invalid(stop_gradient(k)) + stop_gradient(statistic)).isfinite()
    harmless, rest = (replace_rows(x, is_valid, event_rank=0, fill=0) for x in (k, statistic))
    energy = nan_unless(record.energy(harmless.values, rest.values, dim).value, rest.is_valid)
    return term("log_peak", k, dim, family=family) - energy


def _statistic(k: Real, w: Real) -> tuple[Real, Real]:
    """T and dT/dw, from a signed versine."""
    return family.statistic_of_versines(k, where(w < 0, 2 + w, w), where(w < 0, -w, 2 - w))


def _log_prob(w: Real, k: Real, log_peak: Real, rule: Table, wrt_area: int, natural: int) -> Any:
    statistic, _ = _statistic(k, w)
    statistic = where((statistic == math.inf) & (k == 0), 0.0, statistic)
    energy = family.energy(k, statistic, entry(rule, DIM))
    return (log_peak - wrt_area * entry(rule, LOG_AREA) - energy.value,)


def _log_prob_gradients(
    grad: Real, w: Real, k: Real, mean: Real, rule: Table, wrt_area: int, natural: int
) -> Any:
    """Where T is infinite, they are taken as zero."""
    statistic, in_versine = _statistic(k, w)
    energy = family.energy(k, statistic, entry(rule, DIM))
    grad, score = where(statistic == math.inf, 0.0, grad), mean - energy.in_k
    in_k, in_w = scaled(grad, score), scaled(grad, 0 * score - energy.in_statistic * in_versine)
    return in_k, in_w, in_k


class FamilyLogProb(PairOp, name="FamilyLogProb"):
    value: Vectors
    vector: Vectors
    k: Scalars
    wrt_area: bool
    dtype: torch.dtype
    family: str
    formulas = PairFormulas(
        ("log_peak", "mean"), _log_prob, ((0,),), _log_prob_gradients, ((1,),), uses_family=True
    )

    def parts(self) -> tuple[Tensor, list[Parameters], int, torch.dtype]:
        return self.value, [Polar(self.vector, self.k)], int(self.wrt_area), self.dtype

    def versines(self, first: Tensor, second: Tensor, dtype: torch.dtype) -> Tensor:
        if not self._record().READS_VERCOSINE:
            return super().versines(first, second, dtype)
        wide = self._versine_dtype()
        return signed_versines(first, second, wide, FAR if wide == dtype else _FAR_FOR_FLOAT32, 2.0)

    def gradient_dtype(self, versines: Tensor) -> torch.dtype:
        return self.dtype

    def fake(self) -> tuple:
        result, versines, table = super().fake()
        return result, versines.to(self._versine_dtype()), table

    def reference(self) -> Tensor:
        record, k, wide = self._record(), to_widest(self.k), widest_dtype(self.k.device)
        gaps = [Versine.apply(self.value, pole, wide) for pole in (self.vector, -self.vector)]
        known = record.statistic_of_versines(k, *map(stop_gradient, gaps))[0]
        harmless = [gap.where(known.isfinite(), 1) for gap in gaps]
        statistic = record.statistic_of_versines(k, *harmless)[0]
        density = log_density_at(k, statistic, self.family, self.value.shape[-1])
        return nan_unless(density.masked_fill(known.isinf(), 0), ~known.isnan()).to(self.dtype)

    def _record(self) -> Family:
        return family_for(self.family, self.value.shape[-1])

    def _versine_dtype(self) -> torch.dtype:
        """A girdle lies where the cosine, 1 minus the versine, is near 0."""
        return widest_dtype(self.value.device) if self._record().IS_AXIAL else self.dtype


def _vmf_log_prob(
    w: Real, k: Real, log_peak: Real, rule: Table, wrt_area: int, natural: int
) -> Any:
    return (log_peak - wrt_area * entry(rule, LOG_AREA) - k * zero_if_uniform(w, k, natural),)


def _vmf_log_prob_gradients(
    grad: Real, w: Real, k: Real, mean: Real, rule: Table, wrt_area: int, natural: int
) -> Any:
    slope = mean - zero_if_uniform(w, k, natural)
    in_k, in_w = scaled(grad, slope), scaled(grad, 0 * slope - k)
    return in_k, in_w, in_k, scaled(grad, 0 * slope - 1)


class LogProb(PairOp, name="log_prob_LogProb"):
    """Of the von Mises-Fisher family, which may have a natural parameter in place of `k`."""

    value: Vectors
    vector: Vectors
    k: Scalars | None
    wrt_area: bool
    dtype: torch.dtype
    formulas = PairFormulas(
        ("log_peak", "mean"), _vmf_log_prob, ((0,),), _vmf_log_prob_gradients, ((1,),)
    )

    def parts(self) -> tuple[Tensor, list[Parameters], int, torch.dtype]:
        return self.value, [parameters(self.vector, self.k)], int(self.wrt_area), self.dtype

    def reference(self) -> Tensor:
        law = parameters(self.vector, self.k)
        polar = law.polar(SMOOTH_BELOW)
        versines = Versine.apply(self.value, polar.vector, self.dtype)
        density = polar.term("log_peak") - multiply(polar.k, versines)
        if isinstance(law, Natural):
            product = dot(direction_or_zero(self.value)[0], law.natural().nan_to_num(0, 0, 0))
            smooth = product - law.term("log_partition")
            density = torch.where(polar.k < SMOOTH_BELOW, smooth, density)
        return density.to(self.dtype)
