"""Drawing angles in Triton."""

import math

import torch
import triton.language as tl
from torch import Generator, Tensor

from .._backends.operands import Form, cached_plan, form
from .._backends.primitives import Real, any_true, by_precision, like
from .._backends.triton.launch import Kernel, Launch
from .._backends.triton.random import ANGLE_STREAM, uniforms
from .._backends.triton.rows import (
    layout_of,
    locate,
    precision_of,
    program_rows,
    read,
    scalar_tile,
    write,
)
from .families.common import MOST_PROPOSALS
from .families.interface import UNBOUND, Family
from .families.registry import specialize

family: Family = UNBOUND  # Binding replaces this.


def draw_angles(
    k: Tensor, seed: Tensor, generator: Generator | None, family: str, dim: int, dtype: torch.dtype
) -> Tensor:
    out = k.new_empty(k.shape, dtype=dtype)
    _plan(form(k), family, dim, dtype)(out, k, seed)
    return out


@cached_plan
def _plan(k: Form, family: str, dim: int, dtype: torch.dtype) -> Launch:
    total, choices = k.shape.numel(), specialize(family, dim, dtype)
    return _draw_angles.plan(scalar_tile(total), total, layout_of(k.shape, k), dim, choices=choices)


@Kernel
def _draw_angles(
    out: tl.tensor,
    k: tl.tensor,
    seed: tl.tensor,
    total: tl.tensor,
    layout: tl.tuple,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, exists = program_rows(total, ROWS)
    row_k, model = read(k + locate(row, layout)), precision_of(out, ROWS)
    write(out + row, half_tangents(tl.load(seed), row, row_k, model, DIM, 1), exists)


def half_tangents(
    seed: Real, row: Real, k: Real, model: Real, DIM: tl.constexpr, TRIES: tl.constexpr
) -> Real:
    """t from each row's first proposal that is accepted, `TRIES` at a time."""
    row_k = like(model, family.nan_if_invalid(k))
    largest = by_precision(row_k, 1e37, 1e308)  # Float32's root takes a subnormal 1 / k for zero.
    row_k = tl.where(row_k > largest, largest, row_k)
    lane, made, dim = tl.arange(0, TRIES), 0, tl.full((), DIM, row_k.dtype)
    t = tl.full(row_k.shape, -1, row_k.dtype)  # negative while the row has none
    while (made < MOST_PROPOSALS) & any_true(t < 0):
        u, v, w, _ = uniforms(seed, row, made + lane, ANGLE_STREAM, row_k.dtype)
        u = tl.minimum(u, by_precision(u, 1 - 2.0**-24, 1.0))
        proposal, rejected = family.propose(row_k[:, None] + tl.zeros_like(u), dim, u, v, w)
        first = tl.min(tl.where(rejected, TRIES, lane[None, :]), 1)
        chosen = tl.sum(tl.where(lane[None, :] == first[:, None], proposal, 0.0), 1)
        t = tl.where((t < 0) & (first < TRIES), chosen, t)
        made += TRIES
    return tl.where(t < 0, math.nan, t)
