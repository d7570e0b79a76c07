"""The angle's derivative in the concentration, across rows: see `portable.angle_drift`."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from .. import formulas
from ..formulas import Term
from ..quadrature import quadrature
from .elementary import exp, log
from .launch import Kernel, constant, inlined
from .memory import BLOCK, Pointer, block_of, read_concentrations, scalars
from .normalizer import normalizer

_EPS = 2.0**-52

_log_density_shape = inlined(formulas.log_density_shape)
_quarter_angle_node = inlined(formulas.quarter_angle_node)


def angle_drift(
    concentration: Tensor, half_tangent: Tensor, dim: int, dtype: torch.dtype
) -> Tensor:
    drift = half_tangent.new_empty(half_tangent.shape)
    _angle_drift(
        drift.numel(),
        40,
        drift,
        half_tangent.contiguous(),
        normalizer(concentration, dim)[Term.GAP],
        *scalars(concentration),
        float(dim),
        _packed_quadrature(dtype),
    )
    return drift


@functools.cache
def _packed_quadrature(dtype: torch.dtype) -> Tensor:
    nodes, weights, depth = quadrature(dtype)
    return constant([depth, len(nodes), *nodes, *weights])


@Kernel
def _angle_drift(
    start: int,
    stop: int,
    drift: Pointer,
    half_tangent: Pointer,
    gaps: Pointer,
    concentration: Pointer,
    layout: Pointer,
    dim: float,
    rule: Pointer,
) -> None:
    k, gap, flux = block_of(np.float64), block_of(np.float64), block_of(np.float64)
    origin, span = block_of(np.float64), block_of(np.float64)
    over_sine, versine = block_of(np.float64), block_of(np.float64)
    depth, nodes = rule[0], int(rule[1])
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        read_concentrations(k, concentration, layout, first, count)
        for i in range(count):
            tangent = half_tangent[first + i]
            tangent = _EPS**2 if tangent < _EPS**2 else tangent
            tangent = _EPS**-0.5 if tangent > _EPS**-0.5 else tangent
            c = 1 / math.sqrt(1 + tangent * tangent)
            s = tangent * c
            origin[i], gap[i], flux[i] = s / (1 + c), gaps[first + i], 0.0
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
            drift[first + i] = flux[i] * span[i] * over_sine[i]
