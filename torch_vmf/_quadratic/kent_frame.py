"""Between a Kent distribution's own coordinates and those of space, and its exponent at a point.

A frame is made exactly orthonormal by Gram and Schmidt's method, which keeps g1. In the formulas a
vector is a tuple, and a frame's nine entries come first, row by row.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .._backends.elementwise import Elementwise
from .._backends.primitives import Real, absolute, rsqrt, where
from .._core.gradients import Masked, all_of, directions, finite_rows, nan_unless, replace_rows
from .._core.op import Gradients, Matrices, Needs, Op, Scalars, Vectors, pullback_of
from .._tensors.geometry import across, dot, row_dot
from .._tensors.precision import to_widest, widest_dtype
from .._tensors.stop_gradient import stop_gradient
from .kent import empty_table, gaussian, nan_if_invalid, weighted, weights, weights_along


def inner(x: Any, y: Any) -> Real:
    return x[0] * y[0] + x[1] * y[1] + x[2] * y[2]


def stretched(scale: Real, x: Any) -> Any:
    return scale * x[0], scale * x[1], scale * x[2]


def _plus(x: Any, scale: Real, y: Any) -> Any:
    return x[0] + scale * y[0], x[1] + scale * y[1], x[2] + scale * y[2]


def _cross(x: Any, y: Any) -> Any:
    return x[1] * y[2] - x[2] * y[1], x[2] * y[0] - x[0] * y[2], x[0] * y[1] - x[1] * y[0]


def to_local(axes: Any, x: Any) -> Any:
    return inner(axes[0], x), inner(axes[1], x), inner(axes[2], x)


def to_space(axes: Any, y: Any) -> Any:
    return _plus(_plus(stretched(y[0], axes[0]), y[1], axes[1]), y[2], axes[2])


def _inverse_length(x: Any) -> Real:
    square = inner(x, x)
    return where(square < math.inf, rsqrt(square), math.nan)


def columns_of(f: Any) -> Any:
    return (f[0], f[3], f[6]), (f[1], f[4], f[7]), (f[2], f[5], f[8])


def _orthonormal(columns: Any) -> Any:
    """The third is NaN if the frame is bad in any way."""
    g1 = stretched(_inverse_length(columns[0]), columns[0])
    g2 = _plus(columns[1], -inner(columns[1], g1), g1)
    g2 = stretched(_inverse_length(g2), g2)
    normal = _cross(g1, g2)
    side = inner(normal, columns[2])
    return g1, g2, stretched(where(side < 0, 0 * side - 1, 0 * side + 1), normal)


def _unless(is_dropped: Real, x: Any) -> Any:
    return where(is_dropped, 0.0, x[0]), where(is_dropped, 0.0, x[1]), where(is_dropped, 0.0, x[2])


def _frame_gradient(columns: Any, axes: Any, torque: Any, is_dropped: Real) -> Any:
    """`torque` holds the derivatives in turns about the axes: g2 to g3, g3 to g1, and g1 to g2."""
    spin = torque[0] / inner(axes[1], columns[1])
    tilt = _plus(
        stretched(torque[2], axes[1]), -torque[1] - spin * inner(axes[0], columns[1]), axes[2]
    )
    a = _unless(is_dropped, stretched(1 / inner(axes[0], columns[0]), tilt))
    b = _unless(is_dropped, stretched(spin, axes[2]))
    zero = where(is_dropped, 0.0, 0 * spin)
    return a[0], b[0], zero, a[1], b[1], zero, a[2], b[2], zero


def _turn(entries: Any) -> Any:
    return to_space(_orthonormal(columns_of(entries)), entries[9:12])


def _turn_gradient(entries: Any) -> Any:
    columns, y, grad = columns_of(entries), entries[9:12], entries[12:15]
    axes = _orthonormal(columns)
    local = to_local(axes, grad)
    is_dropped = absolute(grad[0]) + absolute(grad[1]) + absolute(grad[2]) == 0
    return _frame_gradient(columns, axes, _cross(y, local), is_dropped) + _unless(is_dropped, local)


def statistic(y: Any, centre: Real) -> Any:
    return y[0] - centre, (y[0] - centre) * (y[0] - centre), y[1] * y[1], y[2] * y[2]


def _exponent(entries: Any) -> Any:
    x, k, b = entries[9:12], nan_if_invalid(entries[12], entries[13]), entries[13]
    y = stretched(_inverse_length(x), to_local(_orthonormal(columns_of(entries)), x))
    form = gaussian(k, b)
    return (weighted(weights(form, k, b), statistic(y, form.c)),)


def _exponent_gradient(entries: Any) -> Any:
    x, k, b = entries[9:12], nan_if_invalid(entries[12], entries[13]), entries[13]
    columns, grad, scale = columns_of(entries), entries[14], _inverse_length(x)
    form = gaussian(k, b)
    axes = _orthonormal(columns)
    y = stretched(scale, to_local(axes, x))
    w, s, is_dropped = weights(form, k, b), statistic(y, form.c), grad == 0
    torque = _cross(stretched(grad, (w[0] + 2 * w[1] * s[0], 2 * w[2] * y[1], 2 * w[3] * y[2])), y)
    by_x = _unless(is_dropped, to_space(axes, stretched(scale, _cross(y, torque))))
    by_k = where(is_dropped, 0.0, grad * weighted(weights_along(form, 1, 0), s))
    by_b = where(is_dropped, 0.0, grad * weighted(weights_along(form, 0, 1), s))
    return _frame_gradient(columns, axes, torque, is_dropped) + by_x + (by_k, by_b)


@functools.cache
def _kernel(formula: Any, results: int, ranks: tuple[int, ...], dtype: torch.dtype) -> Elementwise:
    return Elementwise(
        formula,
        (),
        dtype,
        picks=range(results),
        stacked=results > 1,
        columns=[range(3**rank) if rank else None for rank in ranks],
        packed=True,
        cost=15 + 2 * results,
    )


class _InFrame(Op):
    """Its kernel takes all its arguments."""

    frame: Matrices

    def run(self, formula: Any, results: int) -> Tensor:
        kernel = _kernel(formula, results, self.event_ranks, widest_dtype(self.frame.device))
        return kernel(self.frame.flatten(-2), *self.arguments[1:])[0]


class Turn(_InFrame, name="KentTurn"):
    """The vector that has these coordinates in the frame, in the widest dtype."""

    local: Vectors

    def forward(self) -> Tensor:
        return self.run(_turn, 3).contiguous()

    def fake(self) -> Tensor:
        return self.empty(3, dtype=widest_dtype(self.frame.device))

    def pullback(self, grad: Tensor, needs: Needs) -> Gradients:
        return pullback_of(_turned, grad, needs, self.arguments)

    def fused_pullback(self, grad: Tensor, needs: Needs) -> Gradients:
        frame, local = TurnBackward.apply(*self.arguments, grad).split_with_sizes((9, 3), -1)
        return frame.unflatten(-1, (3, 3)), local


class TurnBackward(_InFrame, name="KentTurnBackward"):
    local: Vectors
    grad: Vectors

    def forward(self) -> Tensor:
        return self.run(_turn_gradient, 12)

    def fake(self) -> Tensor:
        return empty_table(self.frame, self.batch_shape(), 12)


class Exponent(_InFrame, name="KentExponent"):
    """The Gaussian's exponent at the direction of x, in the widest dtype."""

    x: Vectors
    k: Scalars
    b: Scalars

    def forward(self) -> Tensor:
        return self.run(_exponent, 1)

    def fake(self) -> Tensor:
        return self.empty(dtype=widest_dtype(self.frame.device))

    def pullback(self, grad: Tensor, needs: Needs) -> Gradients:
        return pullback_of(_exponent_at, grad, needs, self.arguments)

    def fused_pullback(self, grad: Tensor, needs: Needs) -> Gradients:
        table = ExponentBackward.apply(*self.arguments, grad)
        return (
            table[..., :9].unflatten(-1, (3, 3)),
            table[..., 9:12],
            table[..., 12],
            table[..., 13],
        )


class ExponentBackward(_InFrame, name="KentExponentBackward"):
    x: Vectors
    k: Scalars
    b: Scalars
    grad: Scalars

    def forward(self) -> Tensor:
        return self.run(_exponent_gradient, 14)

    def fake(self) -> Tensor:
        return empty_table(self.frame, self.batch_shape(), 14)


# The same in plain torch, which can be differentiated to any order beside bad rows.


def orthonormal(frame: Tensor) -> Masked:
    frame, is_finite = finite_rows(to_widest(frame), 2)
    g1, g2, g3 = frame.unbind(-1)
    g1, has_first = directions(g1)
    g2, has_second = directions(across(g2, g1))
    normal = torch.linalg.cross(g1, g2)
    g3 = normal * torch.where(row_dot(normal, g3) < 0, -1, 1)
    return Masked(torch.stack([g1, g2, g3], -1), all_of(is_finite, has_first, has_second))


def _turned(frame: Tensor, local: Tensor) -> Tensor:
    (axes, is_valid), (local, is_finite) = orthonormal(frame), finite_rows(to_widest(local), 1)
    return nan_unless(dot(axes, local[..., None, :]), is_valid, is_finite, event_rank=1)


def _exponent_at(frame: Tensor, x: Tensor, k: Tensor, b: Tensor) -> Tensor:
    (axes, is_valid), (x, is_unit) = orthonormal(frame), directions(to_widest(x))
    exponent, is_in_range = mean_exponent(k, b, dot(axes.mT, x[..., None, :]))
    return nan_unless(exponent, is_valid, is_unit, is_in_range)


def mean_exponent(k: Tensor, b: Tensor, mean: Tensor, variances: Tensor | None = None) -> Masked:
    """For points whose coordinates in the frame have these moments."""
    k, b = to_widest(k), to_widest(b)
    is_valid = nan_if_invalid(k, b) >= 0
    (k, mask), (b, _) = replace_rows(k, is_valid, 0, 0), replace_rows(b, is_valid, 0, 0)
    k0, b0 = stop_gradient(k), stop_gradient(b)
    form = gaussian(k0, b0)
    s = statistic(mean.unbind(-1), form.c)
    if variances is not None:
        s = s[0], *map(torch.add, s[1:], variances.unbind(-1))
    # The exponent is linear in the parameters, and these slopes leave nothing to cancel.
    by_k, by_b = weighted(weights_along(form, 1, 0), s), weighted(weights_along(form, 0, 1), s)
    return Masked(weighted(weights(form, k0, b0), s) + (k - k0) * by_k + (b - b0) * by_b, mask)
