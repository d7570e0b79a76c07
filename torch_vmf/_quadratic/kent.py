"""The normaliser and the moments of exp(k x_1 + b (x_2^2 - x_3^2)), and their derivatives.

On the sphere that density is a Gaussian's, whose exponent has no terms that cancel:

    -m (x_1 - c)^2 - (m - b) x_2^2 - (m + b) x_3^2,    m = max(k / 2, |b|, 1),    c = k / 2m.

Its statistic is (u, u^2, x_2^2, x_3^2), with u = x_1 - c. Derivatives hold the centre c still, so
the exponent is linear in k and b, and they are cumulants. The weight of u is then k - 2 c m.

As in `contour`, a node z of a hyperbola stands for independent Gaussians, here with the precisions
2 y = 2 (z + m, z + m - b, z + m + b). The integrand is exp(z (z + m - m c^2) / y_1) over the root
of y_1 y_2 y_3, and u has the mean -c z / y_1. A complex number is a pair of reals.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._backends.elementwise import Elementwise, new_table
from .._backends.primitives import (
    Real,
    absolute,
    add_nodes,
    exp,
    log,
    node_and_weight,
    node_count,
    sqrt,
    where,
)
from .._backends.tables import Table
from .._core.gradients import fused_scale_gradient
from .._core.op import Gradients, Needs, Op, Scalars, scale_gradient
from .._tensors.precision import constant, in_float64, to_widest, widest_dtype
from .contour import NODES, REPULSION, ROOT_PI, SLOPE, STEP, WIDTH, square_root, times, unit_complex

LARGEST = 1e14  # Rounding a direction moves a log-density by about 1e-8 here.


def nan_if_invalid(k: Real, b: Real) -> Real:
    """k. One built at the limit may be rounded past it."""
    return where((k >= 0) & (k <= 1.01 * LARGEST) & (absolute(b) <= 1.01 * LARGEST), k, math.nan)


class Gaussian(NamedTuple):
    m: Real
    c: Real
    m_by_k: Real
    m_by_b: Real


def gaussian(k: Real, b: Real) -> Gaussian:
    half, size, zero = 0.5 * k, absolute(b), 0 * k
    m = where(size > half, size, half)
    m = where(m < 1, 1.0, m)
    by_b = where((size > half) & (size == m), b / m, zero)
    return Gaussian(m, half / m, where(half == m, 0.5, zero), by_b)


def weights(form: Gaussian, k: Real, b: Real) -> Any:
    """Of the statistic in the exponent."""
    return k - 2 * form.c * form.m, -form.m, b - form.m, -b - form.m


def weights_along(form: Gaussian, dk: Real, db: Real) -> Any:
    """Their derivatives."""
    dm = form.m_by_k * dk + form.m_by_b * db
    return dk - 2 * form.c * dm, -dm, db - dm, -db - dm


def weighted(first: Any, second: Any) -> Real:
    return first[0] * second[0] + first[1] * second[1] + first[2] * second[2] + first[3] * second[3]


_PARAMETERS = STEP * (np.arange(NODES) + 0.5)
HYPERBOLA = Table([NODES, 0, *np.stack([np.cosh(_PARAMETERS), np.sinh(_PARAMETERS)], -1).flat])


def _vertex(m: Real, half: Real, size: Real) -> tuple[Real, Real]:
    """The hyperbola's vertex and width.

    The slope is zero where (z + m - k / 2) (z + m - |b|) = r (z + m), and r hardly changes with z.
    """
    first, second, z = m - half, m - size, 4 + 0 * m
    for _ in range(3):
        y, near = z + m, z + second
        r = (REPULSION + 0.5 + 0.5 * near * (1 / y + 1 / (y + size))) * y / (y + half)
        linear, rest = first + second - r, r * m - first * second
        z = 2 * rest / (linear + sqrt(linear * linear + 4 * rest))
    y, near, far = 1 / (z + m), 1 / (z + second), 1 / (z + m + size)
    bend = y * y * (0.5 + 2 * half * half * y) + (REPULSION + 0.5) * near * near + 0.5 * far * far
    return z, WIDTH / sqrt(bend)


def _product(x: Any, y: Any) -> Any:
    return times(x[0], x[1], y[0], y[1])


def _scaled(scale: Real, x: Any) -> Any:
    return scale * x[0], scale * x[1]


def _sum(x: Any, y: Any) -> Any:
    return x[0] + y[0], x[1] + y[1]


def _variance(y: Any) -> Any:
    """1 / 2y."""
    return _scaled(0.5 / (y[0] * y[0] + y[1] * y[1]), (y[0], -y[1]))


def _weighted(p: Any, s: Any) -> Any:
    """For real weights and a complex statistic."""
    real = weighted(p, (s[0][0], s[1][0], s[2][0], s[3][0]))
    return real, weighted(p, (s[0][1], s[1][1], s[2][1], s[3][1]))


def _add(total: Any, share: Any, s: Any) -> Any:
    """The total plus the real part of share s."""
    return (
        add_nodes(total[0], share[0] * s[0][0] - share[1] * s[0][1]),
        add_nodes(total[1], share[0] * s[1][0] - share[1] * s[1][1]),
        add_nodes(total[2], share[0] * s[2][0] - share[1] * s[2][1]),
        add_nodes(total[3], share[0] * s[3][0] - share[1] * s[3][1]),
    )


def _less(x: Any, scale: Real, y: Any) -> Any:
    return x[0] - scale * y[0], x[1] - scale * y[1], x[2] - scale * y[2], x[3] - scale * y[3]


def _over(x: Any, mass: Real) -> Any:
    return x[0] / mass, x[1] / mass, x[2] / mass, x[3] / mass


def _change(p: Any, mean: Any, v: Any) -> Any:
    """The derivative of a node's mean statistic along the weights p. `v` holds its variances."""
    shift = _product(v[0], (p[0] + 2 * p[1] * mean[0], 2 * p[1] * mean[1]))
    return (
        shift,
        _scaled(2, _sum(_product(mean, shift), _scaled(p[1], _product(v[0], v[0])))),
        _scaled(2 * p[2], _product(v[1], v[1])),
        _scaled(2 * p[3], _product(v[2], v[2])),
    )


def _second_change(p: Any, q: Any, p_shift: Any, q_shift: Any, mean: Any, v: Any) -> Any:
    shift = _product(v[0], _sum(_scaled(2 * q[1], p_shift), _scaled(2 * p[1], q_shift)))
    square = _scaled(2, _sum(_product(p_shift, q_shift), _product(mean, shift)))
    return (
        shift,
        _sum(square, _scaled(8 * p[1] * q[1], _cube(v[0]))),
        _scaled(8 * p[2] * q[2], _cube(v[1])),
        _scaled(8 * p[3] * q[3], _cube(v[2])),
    )


def _cube(x: Any) -> Any:
    return _product(x, _product(x, x))


class Cumulants(NamedTuple):
    log: Real  # of the mean of exp(exponent) under the uniform distribution
    mean: Any  # of the statistic
    covariance: Any  # the mean's derivative along p, from order 1
    third: Any  # that one's derivative along q, from order 2


def cumulants(k: Real, b: Real, p: Any, q: Any, nodes: Table, order: int) -> Cumulants:
    form = gaussian(k, b)
    m, c = form.m, form.c
    vertex, width = _vertex(m, 0.5 * k, absolute(b))
    rest, mass = (m - 0.5 * k) * (1 + c), 0 * vertex
    plain = mass, mass, mass, mass
    by_p, by_q, by_both, index = plain, plain, plain, 0
    while index < node_count(nodes):
        cosh, sinh = node_and_weight(nodes, index, vertex)
        z = vertex + width * SLOPE * (1 - cosh), width * sinh
        y1, y2, y3 = (z[0] + m, z[1]), (z[0] + (m - b), z[1]), (z[0] + (m + b), z[1])
        v = _variance(y1), _variance(y2), _variance(y3)
        ratio = _scaled(2, _product(z, v[0]))
        power, volume = _product(ratio, (z[0] + rest, z[1])), _product(y1, _product(y2, y3))
        root_re, root_im, size = square_root(volume[0], volume[1])
        share = _product(unit_complex(power[1]), times(root_re, -root_im, cosh, SLOPE * sinh))
        share, mean = _scaled(exp(power[0]) / size, share), _scaled(-c, ratio)
        s = mean, _sum(_product(mean, mean), v[0]), v[1], v[2]
        mass, plain, index = add_nodes(mass, share[0]), _add(plain, share, s), index + 1
        if order > 0:
            s_p, share_p = _change(p, mean, v), _product(share, _weighted(p, s))
            by_p = _add(_add(by_p, share, s_p), share_p, s)
            if order > 1:
                s_q, share_q = _change(q, mean, v), _product(share, _weighted(q, s))
                by_q = _add(_add(by_q, share, s_q), share_q, s)
                both = _sum(_product(share_p, _weighted(q, s)), _product(share, _weighted(q, s_p)))
                by_both = _add(by_both, share, _second_change(p, q, s_p[0], s_q[0], mean, v))
                by_both = _add(_add(_add(by_both, share_p, s_q), share_q, s_p), both, s)

    first = _over(plain, mass)
    second, third = first, first
    if order > 0:
        p_mean, q_mean = weighted(p, first), weighted(q, first)
        second = _less(_over(by_p, mass), p_mean, first)
        if order > 1:
            third = _less(_over(by_both, mass), p_mean, _over(by_q, mass))
            third = _less(_less(third, q_mean, second), weighted(q, second), first)
    return Cumulants(log(mass * width * (STEP / (2 * ROOT_PI))), first, second, third)


# What `terms` gives: the log-normalisers of the Gaussian's exponent and of Kent's own, the KL to
# the uniform law, and the means of u, of the exponent's slope in b, of x_1, x_2^2 - x_3^2 and
# 1 - x_1, of the three squares in the statistic, and of u^2 plus twice the minor axis's square.
_NAMES = "log log_partition kl u by_b mean oval versine uu x2x2 x3x3 squares".split()
_SLOPES = {"log": "u by_b", "log_partition": "mean oval"}  # in k and in b


def _terms(
    k: Real, b: Real, dk: Real, db: Real, ek: Real, eb: Real, nodes: Table, order: int
) -> Any:
    """The terms, or their derivatives along (dk, db), or along that and (ek, eb)."""
    k = nan_if_invalid(k, b)
    form = gaussian(k, b)
    p, q = weights_along(form, dk, db), weights_along(form, ek, eb)
    found, zero = cumulants(k, b, p, q, nodes, order), 0 * form.c
    own = zero, -form.m, b - form.m, -b - form.m
    s, centre, versine = found.mean, form.c, (form.m - 0.5 * k) / form.m
    total = found.log + (form.m + 0.5 * k * form.c)
    kl = weighted(own, s) - found.log
    kl = where(kl < 0, 0.0, kl)
    if order > 0:
        s, centre, versine = found.covariance, zero, zero
        kl = weighted(own, s)
        if order > 1:
            s, kl = found.third, weighted(own, found.third) + weighted(q, s)
    # In a tight distribution, u as minus half the squared distance from the pole keeps its digits.
    offset, by_b = weighted(weights_along(form, 1, 0), s), weighted(weights_along(form, 0, 1), s)
    # Between two modes, the square along the major axis follows more exactly from the others.
    across = versine * (1 + form.c) - 2 * form.c * offset - s[1]
    x2 = where(form.m_by_b > 0, across - s[3], s[2])
    x3 = where(form.m_by_b < 0, across - s[2], s[3])
    return (
        found.log,
        total,
        kl,
        offset,
        by_b,
        centre + offset,
        x2 - x3,
        versine - offset,
        s[1],
        x2,
        x3,
        s[1] + 2 * where(b < 0, s[2], s[3]),
    )


@functools.cache
def _kernel(names: str, order: int) -> Elementwise:
    return Elementwise(
        _terms,
        (HYPERBOLA, order),
        torch.float64,
        picks=[*map(_NAMES.index, names.split())],
        stacked=True,
        columns=(None, None, (0, 1), (0, 1)) if order else (),
        cost=150 * (1 + order),
    )


def evaluate(names: str, order: int, k: Tensor, b: Tensor) -> Tensor:
    """`terms` of plain tensors, in float64."""
    if not order:  # The directions go unused.
        return _kernel(names, order)(k, b, k, k, k, k)[0]
    axes, basis = (..., *[None] * order), constant([1, 0, 0, 1], k).view(2, 2)
    return _kernel(names, order)(k[axes], b[axes], basis, basis[:, None] if order > 1 else basis)[0]


def terms(k: Tensor, b: Tensor, names: str, order: int = 0) -> Tensor:
    """The named terms along the last axis, and before it an axis for k and b for each derivative.

    They have the widest dtype, and are NaN where the parameters are invalid or past the range. A
    log-normaliser is named alone.
    """
    return KentTerms.apply(k, b, names, order)


class KentTerms(Op, name="KentTerms"):
    k: Scalars
    b: Scalars
    names: str
    order: int

    def forward(self) -> Tensor:
        return in_double(functools.partial(evaluate, self.names, self.order), self.k, self.b)

    def fake(self) -> Tensor:
        return empty_table(
            self.k, (*self.batch_shape(), *[2] * self.order), len(self.names.split())
        )

    def pullback(self, grad: Tensor, needs: Needs, scale: Any = scale_gradient) -> Gradients:
        if self.order == 2:
            raise NotImplementedError(NO_FOURTH_CUMULANT)
        if self.names in _SLOPES:
            return scale(grad, terms(self.k, self.b, _SLOPES[self.names])).unbind(-1)
        slopes = terms(self.k, self.b, self.names, self.order + 1)
        axes = tuple(range(-1 - self.order, 0))
        return scale(grad.unsqueeze(axes[0] - 1), slopes).sum(axes).unbind(-1)

    def fused_pullback(self, grad: Tensor, needs: Needs) -> Gradients:
        return self.pullback(grad, needs, fused_scale_gradient)


NO_FOURTH_CUMULANT = (
    "this derivative needs the fourth derivative of the normaliser, "
    "and torch_vmf has only the first three"
)


def in_double(function: Any, *tensors: Tensor) -> Tensor:
    """A kernel's table in the widest dtype. A device without float64 leaves it to the CPU."""
    if widest_dtype(tensors[0].device) == torch.float64:
        return function(*tensors)
    table = in_float64(function, to_widest(tensors[0]), *tensors[1:])
    return empty_table(table, table.shape[:-1], table.shape[-1]).copy_(table)


def empty_table(like: Tensor, shape: Sequence[int], count: int) -> Tensor:
    return new_table(like, shape, count, widest_dtype(like.device))
