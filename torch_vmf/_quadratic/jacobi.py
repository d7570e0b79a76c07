"""Jacobi's method up to 4 x 4, as a formula and on whole matrices. Neither waits for a device.

`size` is the sum of the entries' sizes.
"""

import numpy as np
import torch
from torch import Tensor

from .._backends.primitives import Real, Reals, absolute, any_true, rsqrt, sqrt, where
from .._tensors.precision import constant, is_capturing
from .._tensors.torch_internals import can_read_values
from .tuples import either, mix, select, transposed

_MOST_SWEEPS = 12
_SWEEPS = 6  # where none is skipped. Of 20,000 matrices, many nearly tied, none needed more than 5.


def _negligible(size: Real) -> Real:
    """Less than the rounding of the matrix, but with a square that does not underflow."""
    return size * 2.0**-58 + 1e-150


def _tangent(gap: Real, off: Real, least: Real) -> Real:
    """Of the smaller turn that zeroes an entry, given the gap between its two diagonal entries."""
    twice = 2 * off
    tangent = where(gap < 0, -twice, twice) / (absolute(gap) + sqrt(gap * gap + twice * twice))
    return where(absolute(off) > least, tangent, 0.0)


def _turned(u: Reals, v: Reals, sine: Real, cosine: Real) -> Reals:
    return mix(cosine, u, -sine, v), mix(sine, u, cosine, v)


def _ordered(a: Real, u: Reals, b: Real, v: Reals) -> Reals:
    """Two eigenvalues with their vectors, the larger first."""
    swaps = a < b
    return where(swaps, b, a), select(swaps, v, u), where(swaps, a, b), select(swaps, u, v)


def _exceeds(least: Real, a: Real, b: Real, c: Real, d: Real, e: Real, f: Real) -> Real:
    first = (absolute(a) > least) | (absolute(b) > least) | (absolute(c) > least)
    return first | (absolute(d) > least) | (absolute(e) > least) | (absolute(f) > least)


def eigenpairs(b: Reals, size: Real, dim: int) -> Reals:
    """The eigenvalues in descending order, and the matrix whose columns are the eigenvectors.

    Each round turns the pairs (0, 1) and (2, 3), and then moves index 1 to the end. A finished
    matrix takes no more turns, so its result does not depend on the others in its lanes.
    """
    zero, least = 0 * size, _negligible(size)
    one, lowest = zero + 1, -1 - 2 * size  # The padding sorts last.
    d0, d1, d2, d3 = b[0], b[5], either(dim > 2, b[10], lowest), either(dim > 3, b[15], lowest)
    b01, b02, b03, b12, b13, b23 = b[1], b[2], b[3], b[6], b[7], b[11]
    v0, v1 = (one, zero, zero, zero), (zero, one, zero, zero)
    v2, v3 = (zero, zero, one, zero), (zero, zero, zero, one)
    sweeps = 0
    while (sweeps < _MOST_SWEEPS) & any_true(_exceeds(least, b01, b02, b03, b12, b13, b23)):
        sweeps += 1
        for _ in range(3):
            t, u = _tangent(d1 - d0, b01, least), _tangent(d3 - d2, b23, least)
            c, e = rsqrt(1 + t * t), rsqrt(1 + u * u)
            s, r = t * c, u * e
            v0, v1 = _turned(v0, v1, s, c)
            v2, v3 = _turned(v2, v3, r, e)
            v1, v2, v3 = v2, v3, v1
            d0, d1, d2, d3 = d0 - t * b01, d2 - u * b23, d3 + u * b23, d1 + t * b01
            w, x, y, z = c * b02 - s * b12, c * b03 - s * b13, s * b02 + c * b12, s * b03 + c * b13
            b01, b02, b13, b23 = e * w - r * x, r * w + e * x, e * y - r * z, r * y + e * z
            b03, b12 = zero, zero
    d0, v0, d1, v1 = _ordered(d0, v0, d1, v1)
    d2, v2, d3, v3 = _ordered(d2, v2, d3, v3)
    d0, v0, d2, v2 = _ordered(d0, v0, d2, v2)
    d1, v1, d3, v3 = _ordered(d1, v1, d3, v3)
    d1, v1, d2, v2 = _ordered(d1, v1, d2, v2)
    return (d0, d1, d2, d3), transposed(v0 + v1 + v2 + v3)


def _rounds(dim: int) -> tuple[float, ...]:
    """The identity, and for each round of a sweep an antisymmetric matrix that marks its pairs."""
    i, j = np.indices((dim, dim))
    marks = [np.sign(j - i) * (i ^ j == partner) for partner in range(1, 2 if dim == 2 else 4)]
    return tuple(np.ravel([np.eye(dim), *marks]).tolist())


_ROUNDS = {dim: _rounds(dim) for dim in (2, 3, 4)}


def plain_eigh(b: Tensor, size: Tensor, may_wait: bool) -> tuple[Tensor, Tensor]:
    """`torch.linalg.eigh` where its wait does no harm. The sweeps take hundreds of launches."""
    dim = b.shape[-1]
    eye, *rounds = constant(_ROUNDS[dim], b).view(-1, dim, dim)  # A capture needs them in place.
    if can_read_values(b) or (may_wait and not is_capturing(b.device)):
        return torch.linalg.eigh(b)
    axes, least = eye, _negligible(size)
    for marks in rounds * (_SWEEPS if dim > 2 else 1):
        diagonal = (b * eye).sum(-1, keepdim=True)
        tangents = _tangent((diagonal.mT - diagonal) * marks, (b + b.mT) * (marks / 2), least)
        turn = (eye + tangents) * (1 + (tangents * tangents).sum(-1, keepdim=True)).rsqrt()
        b, axes = turn.mT @ b @ turn, axes @ turn
    values, order = (b * eye).sum(-1).sort()
    return values, axes.gather(-1, order[..., None, :].expand_as(axes))
