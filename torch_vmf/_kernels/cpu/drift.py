"""The angle's derivative in the concentration, across rows: see `portable.angle_drift`."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from .. import formulas
from ..quadrature import quadrature
from .elementary import exp, log
from .launch import Kernel, constant, inlined, loop
from .memory import BLOCK, Pointer, advance, block_of, read_parameters, scalars
from .normalizer import fill_gaps, packed_expansion

_EPS = 2.0**-52

_log_density_shape = inlined(formulas.log_density_shape)
_quarter_angle_node = inlined(formulas.quarter_angle_node)


def angle_drift(
    concentration: Tensor, half_tangent: Tensor, dim: int, dtype: torch.dtype
) -> Tensor:
    drift = half_tangent.new_empty(half_tangent.shape)
    rule = packed_rule(dim, dtype)
    _angle_drift(
        drift.numel(), 30, drift, half_tangent.contiguous(), *scalars(concentration), dim, rule
    )
    return drift


@functools.lru_cache(maxsize=256)
def packed_rule(dim: int, dtype: torch.dtype) -> Tensor:
    """The quadrature, followed by the normaliser's expansion."""
    nodes, weights, depth = quadrature(dtype)
    return constant([depth, len(nodes), *nodes, *weights, *packed_expansion(dim, dtype).tolist()])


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
) -> None:
    k = block_of(np.float64)
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        read_parameters(k, concentration, layout, first, count)
        fill_drifts(advance(drift, first), advance(half_tangent, first), k, dim, rule, count)


@loop
def fill_drifts(
    drift: Pointer,
    half_tangent: Pointer,
    concentration: Pointer,
    dim: int,
    rule: Pointer,
    count: int,
) -> None:
    k, gap, flux = block_of(np.float64), block_of(np.float64), block_of(np.float64)
    origin, span = block_of(np.float64), block_of(np.float64)
    over_sine, versine = block_of(np.float64), block_of(np.float64)
    depth, nodes = rule[0], int(rule[1])
    for i in range(count):
        k[i] = concentration[i]
    fill_gaps(gap, k, advance(rule, 2 + 2 * nodes), count)
    for i in range(count):
        tangent = half_tangent[i]
        tangent = _EPS**2 if tangent < _EPS**2 else tangent
        tangent = _EPS**-0.5 if tangent > _EPS**-0.5 else tangent
        c = 1 / math.sqrt(1 + tangent * tangent)
        s = tangent * c
        origin[i], flux[i] = s / (1 + c), 0.0
        sine, versine[i], _ = _quarter_angle_node(origin[i])
        over_sine[i] = 1 / sine

        inwards = versine[i] < gap[i]
        slope, inner, outer = _log_density_shape(dim, k[i], s, c)
        fall, curvature = (slope, inner) if inwards else (-slope, outer)
        reach = 2 * depth / (fall + math.sqrt(fall * fall + 2 * depth * curvature))
        end = max(s - reach, 0.0) if inwards else min(s + reach, 1.0)
        span[i] = end / (1 + math.sqrt(1 - end * end)) - origin[i]
    for n in range(nodes):
        node, weight = rule[2 + n], rule[2 + nodes + n]
        for i in range(count):
            sine, node_versine, stretch = _quarter_angle_node(origin[i] + span[i] * node)
            log_density = k[i] * (versine[i] - node_versine)
            log_density += (dim - 2) * log(sine * over_sine[i])
            flux[i] += weight * (gap[i] - node_versine) * exp(log_density) * stretch
    for i in range(count):
        drift[i] = flux[i] * span[i] * over_sine[i]
