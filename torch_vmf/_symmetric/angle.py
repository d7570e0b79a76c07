"""A family's angle, as t = tan(theta / 2): draws, and their implicit derivatives.

The angle keeps its quantile as the concentration moves. Differentiating the accepted proposal
instead would be biased.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor

from .._backends.binding import Choices
from .._backends.choice import with_kernels
from .._backends.elementwise import Elementwise
from .._backends.fusion import evaluate
from .._backends.primitives import Real
from .._backends.tables import Table
from .._core.op import (
    Gradients,
    KnownValue,
    Needs,
    Op,
    Scalars,
    is_differentiated,
    new_seed,
    scale_gradient,
)
from .._tensors.chunks import chunks, distinct
from .._tensors.precision import to_widest, widest_dtype
from .._tensors.stop_gradient import stop_gradient
from .._tensors.torch_internals import has_values
from .families.common import MOST_PROPOSALS
from .families.interface import UNBOUND, Family
from .families.registry import family_for, nodes_for, rule_for, specialize


def draw_angle(
    k: Tensor, family: str, dim: int, dtype: torch.dtype, generator: Generator | None
) -> Tensor:
    """A value of t for each concentration, as accurate as `dtype`."""
    t = DrawAngle.apply(stop_gradient(k), new_seed(k, generator), generator, family, dim, dtype)
    return ImplicitAngle.apply(k, t, family, dim, dtype) if is_differentiated(k) else t


def derivative_rule(
    family: str, dim: int, dtype: torch.dtype
) -> tuple[tuple[Table, Table], Choices]:
    """The constants and the choices of a kernel that computes dy/dk as accurately as `dtype`."""
    tables = rule_for(family, dim, dtype), nodes_for(family, dim, dtype)
    is_singular = dim in family_for(family, dim).SINGULAR_DIMS
    return tables, specialize(family, dim, torch.float64 if is_singular else dtype)


@functools.lru_cache(maxsize=256)
def _kernel(order: int, family: str, dim: int, dtype: torch.dtype, out: torch.dtype) -> Elementwise:
    formula = first_derivative if order == 1 else second_derivatives
    tables, choices = derivative_rule(family, dim, dtype if order == 1 else out)
    return Elementwise(formula, tables, out, picks=range(order), choices=choices, cost=40)


class DrawAngle(Op, name="angle_DrawAngle"):
    k: Scalars
    seed: Scalars
    generator: Generator | None
    family: str
    dim: int
    dtype: torch.dtype

    def forward(self) -> Tensor:
        return draw_angles(*self.arguments)

    def fake(self) -> Tensor:
        return self.empty(dtype=self.dtype)


class _AtAngle(Op):
    k: Scalars
    t: Scalars
    family: str
    dim: int
    dtype: torch.dtype

    def derivatives(self, order: int) -> Sequence[Tensor]:
        wide = widest_dtype(self.t.device)
        return _kernel(order, self.family, self.dim, self.dtype, wide)(self.k, self.t)


class ImplicitAngle(_AtAngle, KnownValue, name="angle_ImplicitAngle"):
    """A value of t that has been found, as a function of k."""

    keeps_result = True

    def pullback(self, grad: Tensor, needs: Needs, t: Tensor) -> Gradients:
        dy_dk = AngleDerivative.apply(self.k, t, self.family, self.dim, self.dtype)
        return (scale_gradient(grad, t * dy_dk),)


class AngleDerivative(_AtAngle, name="angle_AngleDerivative"):
    """dy/dk, which is dtheta/dk over sin(theta). It is precise, and as exact as `dtype`."""

    def forward(self) -> Tensor:
        return self.derivatives(1)[0]

    def fake(self) -> Tensor:
        return self.empty(dtype=widest_dtype(self.t.device))

    def pullback(self, grad: Tensor, needs: Needs) -> Gradients:
        if self.family == "given":
            return (scale_gradient(grad, -1 / self.k.square()),)
        return [scale_gradient(grad, d) for d in SecondAngleDerivatives.apply(*self.arguments)]


class SecondAngleDerivatives(_AtAngle, name="angle_SecondAngleDerivatives"):
    outputs = 2
    no_derivative = "samples, quantiles and tails have no third derivative in the concentration"

    def forward(self) -> tuple:
        return tuple(self.derivatives(2))

    def fake(self) -> tuple:
        return tuple(self.empty(dtype=widest_dtype(self.t.device)) for _ in range(2))


family: Family = UNBOUND  # Binding replaces this.


def _propose(k: Real, u: Real, v: Real, w: Real, dim: int) -> Any:
    return family.propose(family.nan_if_invalid(k), dim, u, v, w)


def first_derivative(k: Real, t: Real, rule: Table, nodes: Table) -> Any:
    return (family.dy_dk(family.nan_if_invalid(k), t, rule, nodes),)


def second_derivatives(k: Real, t: Real, rule: Table, nodes: Table) -> Any:
    return family.second_derivatives(family.nan_if_invalid(k), t, rule, nodes)


@with_kernels("numba", "triton")
def draw_angles(
    k: Tensor, seed: Tensor, generator: Generator | None, family: str, dim: int, dtype: torch.dtype
) -> Tensor:
    out = k.new_empty(k.shape, dtype=dtype)
    for chunk in chunks(k.shape, scratch_bytes(family, dim, k), k):
        out[chunk] = draw_half_tangents(k[chunk], family, dim, generator)
    return out


def scratch_bytes(family: str, dim: int, k: Tensor) -> int:
    """For one row."""
    return 160 * _tries(family, dim, k)


def _can_retry(k: Tensor) -> bool:
    """Under a transform too, so that a seed gives the same draws there."""
    return k.is_cpu and has_values(k)


def _tries(family: str, dim: int, k: Tensor) -> int:
    """Where looking at the failures would mean a wait: so many that all fail once in 2^54."""
    acceptance = family_for(family, dim).ACCEPTANCE
    return 1 if acceptance == 1 or _can_retry(k) else math.ceil(-54 / math.log2(1 - acceptance))


def draw_half_tangents(
    k: Tensor, family: str, dim: int, generator: Generator | None, rounds: int = MOST_PROPOSALS
) -> Tensor:
    """In the widest dtype. A row whose proposals all fail is NaN."""
    record, tries = family_for(family, dim), _tries(family, dim, k)
    given = to_widest(distinct(k).contiguous())
    uniforms = given.new_empty((record.UNIFORMS, tries, *k.shape))
    uniforms = uniforms.uniform_(generator=generator).clamp_(min=torch.finfo(given.dtype).eps / 4)
    entries = given, *uniforms.expand(3, *uniforms.shape[1:])
    t, rejected = evaluate(entries, _propose, (dim,), specialize(family, dim))
    if tries > 1 or rounds == 1:
        t = t.masked_fill(rejected, math.nan)
        return t.gather(0, rejected.to(torch.uint8).argmin(0, keepdim=True))[0]
    t = t.expand(1, *k.shape)[0]
    if record.ACCEPTANCE < 1 and len(again := rejected.view(-1).nonzero()[:, 0]):
        is_shared = given.dim() <= 1 and given.numel() == 1  # Then it stays one value.
        rest = given.expand(len(again)) if is_shared else k.reshape(-1)[again]
        t.view(-1)[again] = draw_half_tangents(rest, family, dim, generator, rounds - 1)
    return t
