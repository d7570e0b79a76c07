"""The normaliser's table, a thread for each row. `portable.normalizer` explains the method."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import formulas
from ..debye import expansion
from ..formulas import Term
from .elementary import hypot, log1p
from .launch import Kernel, jit_formula
from .memory import read_parameters, scalars, write
from .tiles import own_rows, tile_for

_TERMS = len(Term)

_horner_step = jit_formula(formulas.horner_step)
_debye_moments = jit_formula(formulas.debye_moments)
_recur_down = jit_formula(formulas.recur_down)


def normalizer(concentration: Tensor, dim: float, dtype: torch.dtype) -> Tensor:
    table = concentration.new_empty((_TERMS, *concentration.shape), dtype=dtype)
    total = concentration.numel()
    tile = tile_for(total, 1, 4)
    _normalizer(tile, (table, concentration), total, scalars(concentration), *expansion(dim, dtype))
    return table


@triton.jit
def terms(
    k: tl.tensor, ORDER: tl.constexpr, STEPS: tl.constexpr, COEFFICIENTS: tl.constexpr
) -> tl.tuple:
    """Every `Term` in order, from an `Expansion`. The compiler drops those that are not used."""
    r = hypot(k, ORDER)
    p, w = ORDER / r, k * (k / (r + ORDER))
    zero = tl.zeros_like(k)
    q0, q1, q2, q3 = zero, zero, zero, zero
    for power in tl.static_range(len(COEFFICIENTS)):
        q0, q1, q2, q3 = _horner_step(p, zero + COEFFICIENTS[power], q0, q1, q2, q3)
    v = tl.full((), ORDER, tl.float64)
    spread, excess, slope, bend = _debye_moments(v, k, r, q0, q1, q2, q3)

    growth, shrink = zero, zero + 1
    for _ in range(STEPS):
        growth += (1 + growth) * k * k * spread / (2 * v)
        spread, excess, slope, bend = _recur_down(v, k, spread, excess, slope, bend)
        shrink *= (2 * ORDER + w) * spread * (v / ORDER)
        v -= 1
    stretch = log1p(w / (2 * ORDER))
    rest = log1p(w / ORDER) / 2 - log1p(-w / r * q0)
    partition = w - ORDER * stretch - rest + log1p(growth)
    peak = ORDER * (k + w) / (r + k) + v * stretch + rest + tl.log(shrink)

    ratio, gap = k * spread, (v + 0.5 + excess) / k
    diffuse = ratio < 0.5
    return (
        tl.where(diffuse, partition, k - peak),
        tl.where(diffuse, k - partition, peak),
        tl.where(diffuse, k * ratio - partition, peak - k * gap),
        tl.where(diffuse, ratio, 1 - gap),
        tl.where(diffuse, 1 - ratio, gap),
        spread,
        slope,
        bend,
        k * slope,
    )


@Kernel
def _normalizer(
    table: tl.tensor,
    concentration: tl.tensor,
    total: tl.tensor,
    layout: tl.tuple,
    ORDER: tl.constexpr,
    STEPS: tl.constexpr,
    COEFFICIENTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, exists = own_rows(total, ROWS)
    values = terms(read_parameters(concentration, layout, row), ORDER, STEPS, COEFFICIENTS)
    for term in tl.static_range(len(values)):
        write(table + row + term * total.to(tl.int64), values[term], exists)
