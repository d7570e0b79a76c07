"""The sums of each class in Numba, which reads each row once and stores no copy of it."""

import math

import numpy as np
from torch import Tensor

from .._backends.numba.compiler import summing
from .._backends.numba.launch import Kernel
from .._backends.numba.memory import Pointer, advance, widened
from .._backends.operands import dense, form
from .._tensors.precision import UNIT_LENGTH_TOLERANCE
from .labels import TALLIES


def sum_by_label(x: Tensor, weights: Tensor, labels: Tensor, classes: int) -> Tensor:
    x, (count, dim) = dense(x), x.shape
    tensors = (
        weights.new_zeros(classes, dim + TALLIES),
        x,
        weights.contiguous(),
        labels.contiguous(),
    )
    # Threads share out the classes. Each part scans all labels, which pays only for long rows.
    parts = min(classes, 1 + dim // 16)
    dtypes, constants = [form(t).dtype for t in tensors], (parts, classes, count, dim, x.stride(0))
    _sum_by_label.plan(parts, count * (dim / 3 + 4) / max(parts, 1), dtypes, constants)(*tensors)
    return tensors[0]


@Kernel
def _sum_by_label(
    start: int,
    stop: int,
    parts: int,
    classes: int,
    count: int,
    dim: int,
    stride: int,
    table: Pointer,
    x: Pointer,
    weights: Pointer,
    labels: Pointer,
) -> int:
    first, end = classes * start // parts, classes * stop // parts
    for i in range(count):
        if not first <= labels[i] < end:
            continue
        entries, out = advance(x, i * stride), advance(table, labels[i] * (dim + TALLIES))
        length, weight = math.sqrt(_square(entries, dim)), weights[i]
        if 0 < length < math.inf and weight == weight:
            factor = weight / length
            for j in range(dim):
                out[j] += factor * widened(entries[j])
            out[dim] += weight
            out[dim + 1] += weight * weight
        elif weight != 0:
            out[dim + 2] += 1
        if not abs(length - 1) <= UNIT_LENGTH_TOLERANCE:
            out[dim + 3] += 1
    return 0


@summing
def _square(entries: Pointer, dim: int) -> float:
    total = 0.0
    for j in range(dim):
        entry = np.float64(widened(entries[j]))
        total += entry * entry
    return total
