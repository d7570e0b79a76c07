"""The angle's derivative in the concentration, across rows: see `portable.angle_drift`."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from .. import formulas
from ..quadrature import quadrature
from .elementary import exp, log1p
from .launch import Kernel, constant, inlined, loop
from .layout import form, read_parameters, scalars
from .memory import BLOCK, Pointer, advance, block_like, block_of, like
from .normalizer import fill_gaps, packed_expansion

_EPS = 2.0**-52
_MOST_FLOAT32_DIM = 64  # The error of float32 nodes grows as the root of the dimension.

_log_density_shape = inlined(formulas.log_density_shape)
_relative_node = inlined(formulas.relative_node)


def angle_drift(
    concentration: Tensor, half_tangent: Tensor, dim: int, dtype: torch.dtype
) -> Tensor:
    drift, k = half_tangent.new_empty(half_tangent.shape), form(concentration)
    dtypes, rules = (drift.dtype, drift.dtype, k.dtype), packed_rules(dim, dtype)
    launch = _angle_drift.plan(drift.numel(), 30, dtypes, scalars(k), dim, *rules)
    launch(drift, half_tangent.contiguous(), concentration)
    return drift


@functools.lru_cache(maxsize=256)
def packed_rules(dim: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The quadrature, in the dtype that its nodes are computed in, and the normaliser's rule."""
    nodes, weights, depth = quadrature(dtype)
    real = np.float32 if dtype != torch.float64 and dim <= _MOST_FLOAT32_DIM else np.float64
    return constant([depth, len(nodes), *nodes, *weights], real), packed_expansion(dim, dtype)


@Kernel
def _angle_drift(
    start: int,
    stop: int,
    drift: Pointer,
    half_tangent: Pointer,
    concentration: Pointer,
    layout: Pointer,
    dim: int,
    rule: Pointer,
    debye: Pointer,
) -> None:
    k = block_of(np.float64)
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        read_parameters(k, concentration, layout, first, count)
        fill_drifts(advance(drift, first), advance(half_tangent, first), k, dim, rule, debye, count)


@loop
def fill_drifts(
    drift: Pointer,
    half_tangent: Pointer,
    concentration: Pointer,
    dim: int,
    rule: Pointer,
    debye: Pointer,
    count: int,
) -> None:
    k, gap = block_of(np.float64), block_of(np.float64)
    factor, versine = block_of(np.float64), block_of(np.float64)
    depth, nodes, one = rule[0], int(rule[1]), like(rule[0], 1)
    origin, span, growth = block_like(one), block_like(one), block_like(one)
    shrinkage, decay = block_like(one), block_like(one)
    change, rise, stretch = block_like(one), block_like(one), block_like(one)
    mass, moment = block_like(one), block_like(one)
    for i in range(count):
        k[i] = concentration[i]
    fill_gaps(gap, k, debye, count)
    for i in range(count):
        tangent = half_tangent[i]
        tangent = _EPS**2 if tangent < _EPS**2 else tangent
        tangent = _EPS**-0.5 if tangent > _EPS**-0.5 else tangent
        c = 1 / math.sqrt(1 + tangent * tangent)
        s = tangent * c
        u = s / (1 + c)
        versine[i] = 2 * s * s

        inwards = versine[i] < gap[i]
        slope, inner, outer = _log_density_shape(dim, k[i], s, c)
        fall, curvature = (slope, inner) if inwards else (-slope, outer)
        reach = 2 * depth / (fall + math.sqrt(fall * fall + 2 * depth * curvature))
        end = max(s - reach, 0.0) if inwards else min(s + reach, 1.0)
        width = end / (1 + math.sqrt(1 - end * end)) - u
        # sin(theta) is 2 s c, and 1 - u^2 is 2 c / (1 + c).
        over_sine = width / (s * c)
        origin[i], span[i], decay[i], factor[i] = u, width, k[i] * versine[i], 2 * over_sine
        growth[i], shrinkage[i] = over_sine * c * (1 + c), over_sine * s * (1 + c)
        mass[i], moment[i] = 0, 0
    for n in range(nodes):
        node, weight, power = rule[2 + n], rule[2 + nodes + n], like(one, dim - 2)
        # Three short loops overlap better in the processor than one long chain.
        for i in range(count):
            change[i], rise[i], stretch[i] = _relative_node(
                origin[i], span[i] * node, growth[i] * node, shrinkage[i] * node, one
            )
        for i in range(count):
            change[i] = power * log1p(change[i]) - decay[i] * rise[i]
        for i in range(count):
            density = weight * stretch[i] * exp(change[i])
            mass[i] += density
            moment[i] += density * rise[i]
    for i in range(count):
        drift[i] = factor[i] * ((gap[i] - versine[i]) * mass[i] - versine[i] * moment[i])
