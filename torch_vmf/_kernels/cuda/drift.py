"""The angle's derivative in the concentration, a thread a row: see `portable.angle_drift`."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import formulas
from ..debye import expansion
from ..formulas import Term
from ..quadrature import quadrature
from .elementary import clamp, rsqrt
from .launch import Kernel, jit_formula
from .memory import read, read_parameters, scalars, write
from .normalizer import terms
from .tiles import own_rows, tile_for

_GAP = tl.constexpr(int(Term.GAP))

_log_density_shape = jit_formula(formulas.log_density_shape)
_quarter_angle_node = jit_formula(formulas.quarter_angle_node)


def angle_drift(
    concentration: Tensor, half_tangent: Tensor, dim: int, dtype: torch.dtype
) -> Tensor:
    drift, total = half_tangent.new_empty(half_tangent.shape), half_tangent.numel()
    tensors = drift, concentration, half_tangent.contiguous()
    rule = drift_rule(dim, dtype)
    _angle_drift(tile_for(total, 1, 4), tensors, total, scalars(concentration), dim, *rule)
    return drift


@functools.lru_cache(maxsize=256)
def drift_rule(dim: int, dtype: torch.dtype) -> tuple[Any, ...]:
    """The constants of `drifts`: the quadrature, followed by the normaliser's expansion."""
    return *quadrature(dtype), *expansion(dim, dtype)


@triton.jit
def drifts(
    k: tl.tensor,
    half_tangent: tl.tensor,
    LANES: tl.constexpr,
    DIM: tl.constexpr,
    NODES: tl.constexpr,
    WEIGHTS: tl.constexpr,
    DEPTH: tl.constexpr,
    ORDER: tl.constexpr,
    STEPS: tl.constexpr,
    COEFFICIENTS: tl.constexpr,
) -> tl.tensor:
    """Each row takes its nodes `LANES` at a time."""
    gap = terms(k, ORDER, STEPS, COEFFICIENTS)[_GAP]
    tangent = clamp(half_tangent, 2.0**-104, 2.0**26)
    c = rsqrt(1 + tangent * tangent)
    s = tangent * c
    origin = s / (1 + c)
    sine, versine, _ = _quarter_angle_node(origin)

    inwards = versine < gap
    slope, inner, outer = _log_density_shape(DIM, k, s, c)
    fall, curvature = tl.where(inwards, slope, -slope), tl.where(inwards, inner, outer)
    reach = 2 * DEPTH / (fall + tl.sqrt(fall * fall + 2 * DEPTH * curvature))
    end = clamp(tl.where(inwards, s - reach, s + reach), 0.0, 1.0)
    span = end / (1 + tl.sqrt(1 - end * end)) - origin

    # A `while` loop, because Triton lays out what it computes apart from the caller's tile. Plain
    # code would take the tile's layout, in which each thread repeats the work of several rows.
    flux, done = tl.zeros_like(span), 0
    while done < len(NODES):
        n, over_sine = done + tl.arange(0, LANES)[None, :], (1 / sine)[:, None]
        node = origin[:, None] + span[:, None] * _pick(NODES, n)
        node_sine, node_versine, stretch = _quarter_angle_node(node)
        log_density = k[:, None] * (versine[:, None] - node_versine)
        log_density += (DIM - 2) * tl.log(node_sine * over_sine)
        weight = _pick(WEIGHTS, n) * span[:, None] * over_sine
        flux += tl.sum(weight * (gap[:, None] - node_versine) * tl.exp(log_density) * stretch, 1)
        done += LANES
    return flux


@triton.jit
def _pick(VALUES: tl.constexpr, index: tl.tensor) -> tl.tensor:
    """VALUES[index] in float64, and zero past their end."""
    picked = tl.zeros(index.shape, tl.float64)
    for n in tl.static_range(len(VALUES)):
        picked = tl.where(index == n, VALUES[n], picked)
    return picked


@Kernel
def _angle_drift(
    out: tl.tensor,
    concentration: tl.tensor,
    half_tangent: tl.tensor,
    total: tl.tensor,
    layout: tl.tuple,
    DIM: tl.constexpr,
    NODES: tl.constexpr,
    WEIGHTS: tl.constexpr,
    DEPTH: tl.constexpr,
    ORDER: tl.constexpr,
    STEPS: tl.constexpr,
    COEFFICIENTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, exists = own_rows(total, ROWS)
    k = read_parameters(concentration, layout, row)
    tangent = read(half_tangent + row).to(tl.float64)
    drift = drifts(k, tangent, 1, DIM, NODES, WEIGHTS, DEPTH, ORDER, STEPS, COEFFICIENTS)
    write(out + row, drift, exists)
