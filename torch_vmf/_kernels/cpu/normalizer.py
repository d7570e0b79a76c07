"""The normaliser's table, vectorised across rows. `portable.normalizer` explains the method."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import formulas
from ..debye import expansion
from ..formulas import Term
from .elementary import hypot, log, log1p
from .launch import Kernel, Launch, cached_plan, constant, inlined
from .layout import Form, form, read_parameters, scalars
from .memory import BLOCK, Pointer, advance, block_of

_ROWS = len(Term)
_UNROLL = 4

_horner_step = inlined(formulas.horner_step)
_debye_moments = inlined(formulas.debye_moments)
_recur_down = inlined(formulas.recur_down)


def normalizer(concentration: Tensor, dim: float, dtype: torch.dtype) -> Tensor:
    launch, shape = _plan(form(concentration), dim, dtype)
    table = concentration.new_empty(shape, dtype=dtype)
    launch(table, concentration)
    return table


@cached_plan
def _plan(k: Form, dim: float, dtype: torch.dtype) -> tuple[Launch, tuple[int, ...]]:
    total, debye = k.shape.numel(), packed_expansion(dim, dtype)
    return _normalizer.plan(total, 15, (dtype, k.dtype), scalars(k), total, debye), (
        _ROWS,
        *k.shape,
    )


@functools.lru_cache(maxsize=256)
def packed_expansion(dim: float, dtype: torch.dtype) -> Tensor:
    order, steps, coefficients = expansion(dim, dtype)
    padded = (0.0,) * (-len(coefficients) % _UNROLL) + coefficients
    return constant([order, steps, len(padded), *padded])


@inlined
def _expand(moments: Any, quotient: Pointer, k: Pointer, debye: Pointer, count: int) -> None:
    """Fill four blocks with spread, excess, slope and bend at the expansion's order, one with Q."""
    (a, b, c, d), v, p = moments, debye[0], block_of(np.float64)
    for i in range(count):
        p[i], a[i], b[i], c[i], d[i] = v / hypot(v, k[i]), 0.0, 0.0, 0.0, 0.0
    for power in range(3, 3 + int(debye[2]), _UNROLL):
        for i in range(count):
            q0, q1, q2, q3 = a[i], b[i], c[i], d[i]
            for n in range(_UNROLL):
                q0, q1, q2, q3 = _horner_step(p[i], debye[power + n], q0, q1, q2, q3)
            a[i], b[i], c[i], d[i] = q0, q1, q2, q3
    for i in range(count):
        quotient[i] = a[i]
        a[i], b[i], c[i], d[i] = _debye_moments(v, k[i], hypot(v, k[i]), a[i], b[i], c[i], d[i])


@inlined
def _ratio_and_gap(order: float, k: float, spread: float, excess: float) -> tuple[float, float]:
    ratio, gap = k * spread, (order + 0.5 + excess) / k
    return (ratio, 1 - ratio) if ratio < 0.5 else (1 - gap, gap)


@inlined
def fill_gaps(gap: Pointer, k: Pointer, debye: Pointer, count: int) -> None:
    """1 - A alone, for a block of concentrations."""
    a, b, unused = block_of(np.float64), block_of(np.float64), block_of(np.float64)
    _expand((a, b, block_of(np.float64), block_of(np.float64)), unused, k, debye, count)
    v, steps = debye[0], int(debye[1])
    for step in range(steps):
        for i in range(count):
            a[i], b[i], _, _ = _recur_down(v - step, k[i], a[i], b[i], 0.0, 0.0)
    for i in range(count):
        gap[i] = _ratio_and_gap(v - steps, k[i], a[i], b[i])[1]


@Kernel
def _normalizer(
    start: int,
    stop: int,
    table: Pointer,
    concentration: Pointer,
    layout: Pointer,
    total: int,
    debye: Pointer,
) -> None:
    k, w, quotient = block_of(np.float64), block_of(np.float64), block_of(np.float64)
    growth, shrink, kl = block_of(np.float64), block_of(np.float64), block_of(np.float64)
    spread, excess = block_of(np.float64), block_of(np.float64)
    slope, bend = block_of(np.float64), block_of(np.float64)
    partition, peak = block_of(np.float64), block_of(np.float64)
    ratio, gap, kl_slope = block_of(np.float64), block_of(np.float64), block_of(np.float64)
    stretch, rest = block_of(np.float64), block_of(np.float64)
    v, steps = debye[0], int(debye[1])
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        read_parameters(k, concentration, layout, first, count)
        _expand((spread, excess, slope, bend), quotient, k, debye, count)
        for i in range(count):
            w[i], growth[i], shrink[i] = k[i] * (k[i] / (hypot(v, k[i]) + v)), 0.0, 1.0
        for step in range(steps):
            over_twice, fraction = 0.5 / (v - step), (v - step) / v
            for i in range(count):
                growth[i] += (1 + growth[i]) * k[i] * k[i] * spread[i] * over_twice
                spread[i], excess[i], slope[i], bend[i] = _recur_down(
                    v - step, k[i], spread[i], excess[i], slope[i], bend[i]
                )
                shrink[i] *= (2 * v + w[i]) * spread[i] * fraction
        for i in range(count):
            ratio[i], gap[i] = _ratio_and_gap(v - steps, k[i], spread[i], excess[i])
            stretch[i], quotient[i] = log1p(w[i] * (0.5 / v)), -w[i] / (v + w[i]) * quotient[i]
        for i in range(count):
            rest[i] = log1p(w[i] * (1 / v)) / 2 - log1p(quotient[i])
        for i in range(count):
            growth[i] = log1p(growth[i]) if ratio[i] < 0.5 else log(shrink[i])
        for i in range(count):
            r, diffuse, recurred = v + w[i], ratio[i] < 0.5, growth[i]
            log_partition = w[i] - v * stretch[i] - rest[i] + recurred
            log_peak = (
                v * (k[i] + w[i]) / (r + k[i]) + (v - steps) * stretch[i] + rest[i] + recurred
            )
            partition[i] = log_partition if diffuse else k[i] - log_peak
            peak[i] = k[i] - log_partition if diffuse else log_peak
            kl[i] = k[i] * ratio[i] - log_partition if diffuse else log_peak - k[i] * gap[i]
            kl_slope[i] = k[i] * slope[i]
        in_term_order = partition, peak, kl, ratio, gap, spread, slope, bend, kl_slope
        for term in range(_ROWS):
            row, block = advance(table, term * total + first), in_term_order[term]
            for i in range(count):
                row[i] = block[i]
