"""The normaliser's table, vectorised across rows. `portable.normalizer` explains the method."""

import functools

import numpy as np
import torch
from torch import Tensor

from .. import formulas
from ..debye import expansion
from ..formulas import Term
from .elementary import hypot, log, log1p
from .launch import Kernel, constant, inlined
from .memory import BLOCK, Pointer, advance, block_of, read_concentrations, scalars

_horner_step = inlined(formulas.horner_step)
_debye_moments = inlined(formulas.debye_moments)
_recur_down = inlined(formulas.recur_down)


def normalizer(concentration: Tensor, dim: float) -> Tensor:
    table = concentration.new_empty((len(Term), *concentration.shape), dtype=torch.float64)
    total = concentration.numel()
    _normalizer(total, 25, table, total, *scalars(concentration), _packed_expansion(dim))
    return table


@functools.lru_cache(maxsize=256)
def _packed_expansion(dim: float) -> Tensor:
    order, steps, coefficients = expansion(dim)
    return constant([order, steps, len(coefficients), *coefficients])


@Kernel
def _normalizer(
    start: int,
    stop: int,
    table: Pointer,
    total: int,
    concentration: Pointer,
    layout: Pointer,
    debye: Pointer,
) -> None:
    k, r, p = block_of(np.float64), block_of(np.float64), block_of(np.float64)
    w, correction = block_of(np.float64), block_of(np.float64)
    growth, shrink = block_of(np.float64), block_of(np.float64)
    # These hold Q and its derivatives first, then spread, excess, slope and bend.
    a, b = block_of(np.float64), block_of(np.float64)
    c, d = block_of(np.float64), block_of(np.float64)
    v, steps, degree = debye[0], int(debye[1]), int(debye[2])
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        read_concentrations(k, concentration, layout, first, count)
        for i in range(count):
            r[i] = hypot(v, k[i])
            p[i], w[i] = v / r[i], k[i] * (k[i] / (r[i] + v))
            a[i], b[i], c[i], d[i], growth[i], shrink[i] = 0.0, 0.0, 0.0, 0.0, 0.0, 1.0
        for power in range(degree):
            coefficient = debye[3 + power]
            for i in range(count):
                a[i], b[i], c[i], d[i] = _horner_step(p[i], coefficient, a[i], b[i], c[i], d[i])
        for i in range(count):
            correction[i] = -w[i] / r[i] * a[i]
            a[i], b[i], c[i], d[i] = _debye_moments(v, k[i], r[i], a[i], b[i], c[i], d[i])
        for step in range(steps):
            over_twice, fraction = 0.5 / (v - step), (v - step) / v
            for i in range(count):
                growth[i] += (1 + growth[i]) * k[i] * k[i] * a[i] * over_twice
                a[i], b[i], c[i], d[i] = _recur_down(v - step, k[i], a[i], b[i], c[i], d[i])
                shrink[i] *= (2 * v + w[i]) * a[i] * fraction

        for i in range(count):
            stretch = log1p(w[i] * (0.5 / v))
            rest = log1p(w[i] * (1 / v)) / 2 - log1p(correction[i])
            log_partition = w[i] - v * stretch - rest + log1p(growth[i])
            log_peak = v * (k[i] + w[i]) / (r[i] + k[i]) + (v - steps) * stretch + rest
            growth[i], shrink[i] = log_partition, log_peak + log(shrink[i])
        for i in range(count):
            out = advance(table, first + i)
            ratio, gap = k[i] * a[i], (v - steps + 0.5 + b[i]) / k[i]
            log_partition, log_peak = growth[i], shrink[i]
            if ratio < 0.5:
                log_peak, gap, kl = k[i] - log_partition, 1 - ratio, k[i] * ratio - log_partition
            else:
                log_partition, ratio, kl = k[i] - log_peak, 1 - gap, log_peak - k[i] * gap
            out[Term.LOG_PARTITION.value * total] = log_partition
            out[Term.LOG_PEAK.value * total] = log_peak
            out[Term.KL_TO_UNIFORM.value * total] = kl
            out[Term.RATIO.value * total] = ratio
            out[Term.GAP.value * total] = gap
            out[Term.SPREAD.value * total] = a[i]
            out[Term.SLOPE.value * total] = c[i]
            out[Term.BEND.value * total] = d[i]
