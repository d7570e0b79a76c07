"""The versine and its backward pass in Numba."""

import math

import numpy as np
import torch
from torch import Tensor

from .._backends.numba.compiler import summing
from .._backends.numba.lanes import LANES
from .._backends.numba.launch import Allocate, Kernel, Launch, allocator
from .._backends.numba.memory import Pointer, advance, stack
from .._backends.numba.rows import (
    RowGroup,
    clear,
    combine,
    describe,
    dim_choice,
    fill_gram,
    get,
    gram_lanes,
    group_size,
    needs_rescaling,
    new_gram,
    new_rows_of,
    put,
    read_block,
    row,
    row_layout,
    select,
    width,
)
from .._backends.operands import Form, batch_of, cached_plan, common_dim, dense, form, joint_batch
from .._backends.primitives import any_true, like, sqrt, where
from .._core.rows_numba import lengths
from .._tensors.geometry import as_matrices, broadcast_shape, is_pairwise, largest_entries
from .._tensors.precision import cast, rounds_products
from .versine import factors, over_length

# A product's cosine is off by some eps, which the concentration then multiplies. Beyond about 45
# degrees, rounding the inputs does as much.
_NEAR = 0.3


def compute_versines(
    first: Tensor, second: Tensor, dtype: torch.dtype, rescaled: bool = False
) -> Tensor:
    # The kernel's sums are in float64 anyway, so float32 rows need no copy.
    given = first.dtype if first.dtype == second.dtype == torch.float32 else dtype
    first, second = dense(cast(first, given)), dense(cast(second, given))
    plan = _plan(form(first), form(second), dtype)
    if plan is None:
        return _pairwise(cast(first.detach(), dtype), cast(second.detach(), dtype))
    out = plan[1]()
    if plan[0](out, first, second) and not rescaled:
        first, second = (cast(v.detach(), dtype) / largest_entries(v) for v in (first, second))
        return compute_versines(first, second, dtype, True)
    return out


def versine_backward(
    pull: Tensor,
    radial: Tensor | None,
    moved: Tensor,
    fixed: Tensor,
    natural: bool,
    rescaled: bool = False,
) -> Tensor:
    moved, fixed = dense(cast(moved, pull.dtype)), dense(cast(fixed, pull.dtype))
    tensors = moved, fixed, pull, pull if radial is None else radial
    launch, allocate = _plan_backward(radial is not None, natural, *map(form, tensors))
    out = allocate()
    if launch(out, *tensors) and not rescaled:
        largest, fixed = largest_entries(moved), fixed / largest_entries(fixed)
        out = versine_backward(pull, radial, moved / largest, fixed, natural, True)
        return out if natural else out / largest
    return out


@cached_plan
def _plan(first: Form, second: Form, dtype: torch.dtype) -> tuple[Launch, Allocate] | None:
    shape, dim = joint_batch(batch_of(first), batch_of(second)), common_dim(first, second)
    if is_pairwise(first.shape, second.shape):
        return None
    layouts = row_layout(first, shape), row_layout(second, shape)
    dtypes = dtype, first.dtype, second.dtype
    constants = *layouts, dim, group_size(dim), dtype == torch.float64
    launch = _paired.plan(
        shape.numel(), dim / 4 + 2, dtypes, constants, dim_choice(dim, shape.numel())
    )
    return launch, allocator(shape, dtype)


@cached_plan
def _plan_backward(has_radial: bool, natural: bool, *forms: Form) -> tuple[Launch, Allocate]:
    vectors, scalars = forms[:2], forms[2:]
    shape, dim = joint_batch(*map(batch_of, vectors), *scalars), common_dim(*vectors)
    layouts = *(row_layout(v, shape) for v in vectors), *(describe(s, shape) for s in scalars)
    dtypes = [*[vectors[0].dtype] * 3, int, int]
    constants = (dim, group_size(dim), has_radial, natural)
    launch = _backward.plan(
        shape.numel(), dim / 3 + 3, dtypes, (layouts, *constants), dim_choice(dim, shape.numel())
    )
    return launch, allocator((*shape, dim), vectors[0].dtype)


def _pairwise(first: Tensor, second: Tensor) -> Tensor:
    dtype, shape = first.dtype, broadcast_shape(first.shape[:-1], second.shape[:-1])
    if rounds_products(first):
        first, second = first.double(), second.double()
    first, second, restore = as_matrices(first, second, (*shape, 1))
    (first, first_scales), (second, second_scales) = _in_range(first), _in_range(second)
    (batch, n, dim), m = first.shape, second.shape[1]
    out = allocator((batch, n, m), first.dtype)()
    torch.bmm(first, second.mT, out=out)  # Autocast leaves `out=` calls alone.
    tensors = out, first, second, first_scales, second_scales
    _from_products.plan(batch * n, m / 4, [t.dtype for t in tensors], (n, m, dim))(*tensors)
    return restore(out).squeeze(-1).to(dtype).contiguous()


def _in_range(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Contiguous rows whose products neither overflow nor underflow, and 1 over their lengths."""
    sizes = lengths(vectors := vectors.contiguous())
    if ((sizes > 1e15) | ((sizes < 1e-15) & (sizes > 0))).any():
        sizes = lengths(vectors := vectors / largest_entries(vectors))
    return vectors, sizes.reciprocal_()


@summing
def _half_squared_chord(x: Pointer, over_x: float, y: Pointer, over_y: float, dim: int) -> float:
    """|x / |x| - y / |y||^2 / 2, which keeps the digits that 1 - cos loses."""
    total, ratio = 0.0, over_y / over_x
    if abs(ratio - 1) < 1e-15:  # Equal rows give exactly 0, in whichever order each was summed.
        ratio = 1.0
    for j in range(dim):
        difference = x[j] - y[j] * ratio
        total += difference * difference
    return total * over_x * over_x / 2


@Kernel
def _paired(
    start: int,
    stop: int,
    first_layout: Pointer,
    second_layout: Pointer,
    dim: int,
    size: int,
    is_double: int,
    out: Pointer,
    firsts: Pointer,
    seconds: Pointer,
) -> int:
    every_x, every_y = new_rows_of(firsts, first_layout), new_rows_of(seconds, second_layout)
    sums, results, flags = new_gram(), stack(np.float64, 1), 0
    # Float64 sums of float32 entries have digits to spare, except at the smallest angles.
    near = _NEAR if is_double else 1e-6
    for first in range(start, stop, size):
        group = RowGroup(first, min(size, stop - first), dim, first == start)
        x, y, has_near = select(every_x, group), select(every_y, group), False
        fill_gram(sums, x, y, y, group)
        for i in range(0, group.count, LANES):
            dots, rest = gram_lanes(sums, i), group.count - i
            flags |= needs_rescaling(x, dots.xx, rest) | needs_rescaling(y, dots.yy, rest)
            put(results, i, 1 - dots.xy / sqrt(dots.xx * dots.yy))
            has_near |= any_true(get(results, i) < near)
        for i in range(group.count if has_near else 0):
            if results[i] < near:
                over_x, over_y = 1 / math.sqrt(sums.xx[i]), 1 / math.sqrt(sums.yy[i])
                results[i] = _half_squared_chord(row(x, i), over_x, row(y, i), over_y, width(group))
        for i in range(group.count):
            out[first + i] = results[i]
    return flags


@Kernel
def _from_products(
    start: int,
    stop: int,
    n: int,
    m: int,
    dim: int,
    products: Pointer,
    firsts: Pointer,
    seconds: Pointer,
    first_scales: Pointer,
    second_scales: Pointer,
) -> int:
    """Turns dot products into versines in place, and redoes the near pairs from their chords."""
    for i in range(start, stop):
        x, out, others = advance(firsts, i * dim), advance(products, i * m), i // n * m
        over_x, over_y, near = first_scales[i], advance(second_scales, others), 0
        for j in range(m):
            out[j] = 1 - out[j] * over_x * over_y[j]
            near += out[j] < np.float32(_NEAR)
        j = 0
        while near:
            if out[j] < np.float32(_NEAR):
                out[j] = _half_squared_chord(
                    x, over_x, advance(seconds, (others + j) * dim), over_y[j], dim
                )
                near -= 1
            j += 1
    return 0


@Kernel
def _backward(
    start: int,
    stop: int,
    layouts: tuple,
    dim: int,
    size: int,
    has_radial: int,
    natural: int,
    out: Pointer,
    moved: Pointer,
    fixed: Pointer,
    pulls: int,
    radials: int,
) -> int:
    every_x, every_y = new_rows_of(moved, layouts[0]), new_rows_of(fixed, layouts[1])
    sums, dropped, flags = new_gram(), stack(np.float64, 1), 0
    a, b = stack(np.float64, 1), stack(np.float64, 1)  # They first hold `pull` and `radial`.
    for first in range(start, stop, size):
        group = RowGroup(first, min(size, stop - first), dim, first == start)
        x, y, drops = select(every_x, group), select(every_y, group), False
        fill_gram(sums, x, y, y, group)
        read_block(a, pulls, layouts[2], first, group.count)
        read_block(b, radials, layouts[3], first, group.count * has_radial or 1)
        for i in range(0, group.count, LANES):
            dots, rest, pull = gram_lanes(sums, i), group.count - i, get(a, i)
            flags |= needs_rescaling(x, dots.xx, rest) | needs_rescaling(y, dots.yy, rest)
            radial = get(b, i) if has_radial else like(pull, 0)
            over_x = over_length(dots.xx) if natural else 1 / sqrt(dots.xx)
            over_y = over_length(dots.yy)
            of_x, of_y = factors(pull, radial, dots.xy * over_x * over_y, over_x, over_y, natural)
            is_dropped = (of_x != of_x) & (pull == 0) & (radial == 0)
            drops |= any_true(is_dropped)
            put(a, i, of_x)
            put(b, i, of_y)
            put(dropped, i, where(is_dropped, like(pull, 1), 0.0))
        combine(out, group, a, x, b, y, None, None)
        if drops:
            clear(out, group, dropped)
    return flags
