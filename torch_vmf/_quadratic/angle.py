"""The angle from the centre of `Bingham` up to d = 4, `MatrixFisherSO3` and `Kent`.

Let a, from 0 to pi / 2, be the angle to the nearer pole for axes, and else half the angle. With
v = 2 sin(a)^2, its density is proportional to

    s^(d - 2) C(s^2 x2, s^2 x3) exp(-g v - b v^2)

C is the mean of exp(-x2 u2^2 - x3 u3^2) over the unit vectors u of d - 1 dimensions.

    axes, and quaternions    s = sin(a), b = 0, and the eigenvalues lie 2g, 2g + x2 and 2g + x3
                             below the top one
    Kent                     s = sin(2a), b = |ovalness| = x2 / 2, and g = concentration - 2b

A score is the derivative of the log of that density in one of the parameters (g, x2, x3).
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._backends.elementwise import Elementwise
from .._backends.primitives import (
    Real,
    absolute,
    add_nodes,
    any_true,
    atan,
    clamp,
    entries_from,
    exp,
    expm1,
    log,
    log1p,
    node_and_weight,
    node_count,
    rsqrt,
    sqrt,
    where,
)
from .._backends.tables import Table, gauss_legendre
from .._core.gradients import forbid_derivative
from .._core.numerics import bracketed_step
from .._core.op import Gradients, Needs, Op, Scalars, Vectors, scale_gradient
from .small import talbot_rule

AXES, ROTATIONS, KENT = range(3)
NOTHING, MEAN, SQUARE, ENTROPY = range(4)  # what is averaged, beside the scores

_REACH = 32  # A tail is integrated until the exponent has fallen this far.
_MOST_STEPS = 24
_CONTOUR_NODES = 10
_WEIGHTS, _ANGLES = 2 + 2 * _CONTOUR_NODES, 4 + 4 * _CONTOUR_NODES  # places in a rule

ONE_DERIVATIVE = "the angle of Bingham, Kent and MatrixFisherSO3 has no second derivative"


def _rule(nodes: Any, weights: Any) -> Table:
    """Three tables of nodes: a contour's points z, its weights, and a rule on (0, 1) for angles.

    The contour's weights hold exp(z) / sqrt(z).
    """
    z, w = talbot_rule(_CONTOUR_NODES, 2 * _CONTOUR_NODES)
    parts = (z.real, z.imag), (w.real, w.imag), (nodes, weights)
    return Table(x for part in parts for x in (len(part[0]), 0, *np.column_stack(part).flat))


# By kind. Kent's needs more nodes, for two modes whose inner tail reaches the centre.
_TAIL_RULES = [_rule(*gauss_legendre(count)) for count in (48, 48, 64)]
# Nodes that crowd at both ends, where the entropy's integrand goes as s log s.
_NODES, _NODE_WEIGHTS = map(np.array, gauss_legendre(80))
_MOMENT_RULE = _rule(_NODES**2 * (3 - 2 * _NODES), 6 * _NODES * (1 - _NODES) * _NODE_WEIGHTS)


def _around(x2: Real, x3: Real, rule: Table, dim: int, scores: int) -> tuple[Real, Real, Real]:
    """C up to a constant and, with `scores`, the means of u2^2 and u3^2.

    C is the inverse Laplace transform at 1 of (z (z + x2) (z + x3))^(-1/2), with d - 1 factors.
    """
    total, second, third = 0 * x2, 0 * x2, 0 * x2
    if dim == 2:
        total = total + 1
    else:
        index = 0
        while index < node_count(rule):
            real, imag = node_and_weight(rule, index, x2)
            w_real, w_imag = node_and_weight(entries_from(rule, _WEIGHTS), index, x2)
            real2, real3 = real + x2, real + x3
            p_real, p_imag = real2, imag
            if dim == 4:
                p_real, p_imag = real2 * real3 - imag * imag, imag * (real2 + real3)
            # Each factor lies above the real axis, and so does the product of their roots.
            size = sqrt(p_real * p_real + p_imag * p_imag)
            larger = size + absolute(p_real)
            root_real = where(p_real < 0, p_imag, where(p_imag < 0, -larger, larger))
            root_imag = where(p_real < 0, larger, absolute(p_imag))
            scale = 1 / (size * sqrt(larger))
            term_real = (w_real * root_real + w_imag * root_imag) * scale
            total = add_nodes(total, term_real)
            if scores:
                cross = (w_imag * root_real - w_real * root_imag) * scale * imag
                square = imag * imag
                second = add_nodes(second, (term_real * real2 + cross) / (real2 * real2 + square))
                third = add_nodes(third, (term_real * real3 + cross) / (real3 * real3 + square))
            index += 1
    share = 0.5 / total
    return total, second * share, third * share


def _exponent(g: Real, x2: Real, kind: int) -> tuple[Real, Real, Real]:
    """p, b and the top's v. Less its maximum, the exponent is -e (p + b e), with e = v - top."""
    return where(g < 0, 0.0, g), x2 * (0.5 * (kind == KENT)), where(g < 0, -g / x2, 0.0)


def _distance(drop: Real, p: Real, b: Real) -> Real:
    """The |e| at which the exponent has fallen by `drop`."""
    return 2 * drop / (absolute(p) + sqrt(p * p + 4 * b * drop))


def _middle(g: Real, x2: Real, kind: int) -> Real:
    """A sin(a)^2 with much of the mass on each side. Tails are integrated away from it."""
    p, b, top = _exponent(g, x2, kind)
    return clamp(0.5 * (top + _distance(0.5, p, b)), 0.0, 0.5)


def _density(
    g: Real, x2: Real, x3: Real, sine: Real, cosine: Real, rule: Table, kind: int, dim: int,
    scores: int,
) -> tuple[Real, Real, Real, Real, Real, Real]:  # fmt: skip
    """s, C and the exponent, and then the scores, each up to a constant."""
    p, b, top = _exponent(g, x2, kind)
    s, e = sine, 2 * sine * sine - top
    if kind == KENT:
        s = 2 * sine * cosine
    around, second, third = _around(s * s * x2, s * s * x3, rule, dim, scores)
    score2 = -s * s * second - (kind == KENT) * e * (0.5 * e + top)
    return s, around, -e * (p + b * e), -e, score2, -s * s * third


def _logarithm(s: Real, around: Real, exponent: Real, dim: int) -> Real:
    """The log of the density, from its parts."""
    result = exponent + log(around)
    if dim > 2:
        result = result + (dim - 2) * log(s)
    return result


def _integrate(
    g: Real, x2: Real, x3: Real, sine: Real, cosine: Real, upper: Real, centre: Real, rule: Table,
    kind: int, dim: int, scores: int, moment: int,
) -> Any:  # fmt: skip
    """The log of the mass below a point, or above it where `upper`, and the means in that tail.

    Those are of the scores, of the `moment`'s function f, and of f times the scores. The variable
    is r = tan(a / 2). C changes fastest within h of 0, so the rule is laid out in asinh(r / h).
    """
    p, b, top = _exponent(g, x2, kind)
    e = 2 * sine * sine - top
    e = where(upper | (e < 0), e, 0.0)
    drop = e * (p + b * e)
    reach = _distance(drop + _REACH, p, b)
    edge = clamp(0.5 * (top + where(upper, reach, -reach)), 0.0, 1.0)
    r, far = sine / (1 + cosine), sqrt(edge) / (1 + sqrt(1 - edge))
    gap = cosine * (1 + cosine / (1 + sine)) / (1 + cosine)  # 1 - r, with all its digits
    width = where(edge == 1, gap, absolute(far - r))
    low, gap = where(upper, r, far), where(upper, gap, gap + width)
    # Where s may underflow, it is taken in units of about its largest value.
    unit = where(upper, 1.0, r + 1e-300)
    if kind == KENT:
        unit = where(upper, gap + 1e-300, unit)

    high, h_square = low + width, 2 / (1 + (x2 + x3) * (1 + 3 * (kind == KENT)))
    radius = sqrt(low * low + h_square)
    span = log1p(
        width * (1 + (low + high) / (radius + sqrt(high * high + h_square))) / (low + radius)
    )

    mass = 0 * (span + centre)
    sum1, sum2, sum3, sum_f, sum_f1, sum_f2, sum_f3 = mass, mass, mass, mass, mass, mass, mass
    index, nodes = 0, entries_from(rule, _ANGLES)
    while index < node_count(nodes):
        node, weight = node_and_weight(nodes, index, span)
        growth = expm1(span * node)
        sinh = growth * (2 + growth) / (2 + 2 * growth)
        cosh_less_one = growth - sinh
        offset = low * cosh_less_one + radius * sinh
        at = low + offset
        inverse = 1 / (1 + at * at)
        sin_a, cos_a = 2 * at * inverse, (gap - offset) * (1 + at) * inverse
        s, around, exponent, score1, score2, score3 = _density(
            g, x2, x3, sin_a, cos_a, rule, kind, dim, scores
        )
        weight = weight * (radius * (1 + cosh_less_one) + low * sinh) * 2 * inverse
        weight = weight * around * exp(exponent + drop)
        if dim > 2:
            weight = weight * (s / unit)
        if dim > 3:
            weight = weight * (s / unit)
        mass = add_nodes(mass, weight)
        if scores:
            sum1, sum2 = add_nodes(sum1, weight * score1), add_nodes(sum2, weight * score2)
            sum3 = add_nodes(sum3, weight * score3)
        if moment != NOTHING:
            f = atan(at) * (4 - 2 * (kind == AXES)) - centre
            if moment == SQUARE:
                f = f * f
            if moment == ENTROPY:
                f = -_logarithm(s, around, exponent, dim)
            f = f * weight
            sum_f, sum_f1 = add_nodes(sum_f, f), add_nodes(sum_f1, f * score1)
            sum_f2, sum_f3 = add_nodes(sum_f2, f * score2), add_nodes(sum_f3, f * score3)
        index += 1
    log_mass, share = _logarithm(unit, mass, log(span) - drop, dim), 1 / mass
    return (
        log_mass, sum1 * share, sum2 * share, sum3 * share,
        sum_f * share, sum_f1 * share, sum_f2 * share, sum_f3 * share,
    )  # fmt: skip


def _whole(
    g: Real, x2: Real, x3: Real, centre: Real, rule: Table, kind: int, dim: int, scores: int,
    moment: int,
) -> Any:  # fmt: skip
    """The `moment` and its four slopes, and then the totals that the next three formulas take.

    Those are the log of the mass, the share of it below the middle, and the scores' means.
    """
    middle = _middle(g, x2, kind)
    sine, cosine = sqrt(middle), sqrt(1 - middle)
    below = _integrate(g, x2, x3, sine, cosine, g != g, centre, rule, kind, dim, scores, moment)
    above = _integrate(g, x2, x3, sine, cosine, g == g, centre, rule, kind, dim, scores, moment)
    odds = exp(above[0] - below[0])
    log_total, share = below[0] + log1p(odds), 1 / (1 + odds)
    mean1, mean2 = share * (below[1] + odds * above[1]), share * (below[2] + odds * above[2])
    mean3, f = share * (below[3] + odds * above[3]), share * (below[4] + odds * above[4])
    slope1 = share * (below[5] + odds * above[5]) - f * mean1
    slope2 = share * (below[6] + odds * above[6]) - f * mean2
    slope3 = share * (below[7] + odds * above[7]) - f * mean3
    if moment == ENTROPY:
        f = f + log_total + 0.6931471805599453  # The angle has half the density of a.
    return f, slope1, slope2, slope3, 0 * f, log_total, share, mean1, mean2, mean3


def _from_y(y: Real, kind: int) -> tuple[Real, Real, Real]:
    """sin(a), cos(a) and da / dy."""
    t = exp(-absolute(y))
    larger = rsqrt(1 + t * t)
    sine, cosine = where(y < 0, t * larger, larger), where(y < 0, larger, t * larger)
    stretch = sine * cosine
    if kind == AXES:
        sine, cosine, stretch = 2 * stretch, (cosine - sine) * (cosine + sine), 2 * stretch
    return sine, cosine, stretch


def _log_prob(
    g: Real, x2: Real, x3: Real, log_total: Real, share: Real, mean1: Real, mean2: Real,
    mean3: Real, y: Real, rule: Table, kind: int, dim: int, scores: int, upper: int,
) -> Any:  # fmt: skip
    """The angle's log-density, and its slopes in the parameters and in y."""
    sine, cosine, stretch = _from_y(y, kind)
    s, around, exponent, score1, score2, score3 = _density(
        g, x2, x3, sine, cosine, rule, kind, dim, scores
    )
    p, b, top = _exponent(g, x2, kind)
    log_slope = cosine  # of s in y
    if kind != AXES:
        log_slope = cosine * cosine - (kind == KENT) * sine * sine
    e = -score1
    in_log_s = dim - 2 + 2 * (x2 * score2 + x3 * score3 + b * e * (e + 2 * top))
    slope = in_log_s * log_slope - (p + 2 * b * e) * 4 * sine * cosine * stretch
    result = _logarithm(s, around, exponent, dim) - log_total - 0.6931471805599453
    return result, score1 - mean1, score2 - mean2, score3 - mean3, slope


def _log_tail(
    g: Real, x2: Real, x3: Real, log_total: Real, share: Real, mean1: Real, mean2: Real,
    mean3: Real, y: Real, rule: Table, kind: int, dim: int, scores: int, upper: int,
) -> Any:  # fmt: skip
    """The log of the mass below y, or above it with `upper`, and its four slopes."""
    sine, cosine, stretch = _from_y(y, kind)
    is_above = sine * sine > _middle(g, x2, kind)
    tail = _integrate(g, x2, x3, sine, cosine, is_above, 0 * g, rule, kind, dim, scores, NOTHING)
    is_outer = where(is_above, 0 * g + upper, 0 * g + (1 - upper)) != 0
    outer = exp(tail[0] - log_total)
    result = where(is_outer, tail[0] - log_total, log1p(-outer))
    factor = where(is_outer, 1.0, -outer / (1 - outer))
    s, around, exponent, _, _, _ = _density(g, x2, x3, sine, cosine, rule, kind, dim, 0)
    hazard = exp(_logarithm(s, around, exponent, dim) + log(stretch) - log_total - result)
    at_end = absolute(y) == math.inf
    return (
        result,
        where(at_end, 0.0, factor * (tail[1] - mean1)),
        where(at_end, 0.0, factor * (tail[2] - mean2)),
        where(at_end, 0.0, factor * (tail[3] - mean3)),
        where(at_end, 0.0, hazard * (1 - 2 * upper)),
    )


def _quantile(
    g: Real, x2: Real, x3: Real, log_total: Real, share: Real, mean1: Real, mean2: Real,
    mean3: Real, mass: Real, rule: Table, kind: int, dim: int, scores: int, upper: int,
) -> Any:  # fmt: skip
    """y, by Newton's method on the log of a tail, which is nearly linear in x.

    x is log cos(a) above the middle, and log sin(a) below it.
    """
    below, above = mass, 1 - mass
    if upper:
        below, above = above, below
    is_above = below > share
    outer = where(is_above, above, below)
    target = log(where(outer == 0, 0.25, outer))

    # The start is where the exponent has fallen as far as the tail must, if that is on this side.
    p, b, top = _exponent(g, x2, kind)
    middle, reach = _middle(g, x2, kind), _distance(-target, p, b)
    start = 0.5 * (top + where(is_above, reach, -reach))
    high = 0.5 * where(is_above, log1p(-middle), log(middle))
    x = 0.5 * where(is_above, log1p(-start), log(start))
    x = where((x < high) & (x > -700), x, high) + 0 * target

    low, steps, pending = 0 * x - 700, 0, x == x
    while (steps < _MOST_STEPS) & any_true(pending):
        one, other = exp(x), sqrt(-expm1(2 * x))
        sine, cosine = where(is_above, other, one), where(is_above, one, other)
        tail = _integrate(g, x2, x3, sine, cosine, is_above, 0 * g, rule, kind, dim, 0, NOTHING)
        s, around, exponent, _, _, _ = _density(g, x2, x3, sine, cosine, rule, kind, dim, 0)
        miss = target + log_total - tail[0]
        step = miss * other * exp(tail[0] - _logarithm(s, around, exponent, dim) - x)
        settled = ~(absolute(miss) > 1e-5)
        moved, low, high = bracketed_step(x, low, high, step, settled)
        x, pending, steps = where(pending, moved, x), pending & ~settled, steps + 1

    x = where(outer == 0, 0 * x - math.inf, x)
    other = 0.5 * log(-expm1(2 * x))
    log_sine, log_cosine = where(is_above, other, x), where(is_above, x, other)
    y = log_sine - log_cosine
    if kind == AXES:
        y = log_sine - log1p(exp(log_cosine))
    return (y,)


@functools.cache
def _job(formula: Any, rule: Table, picks: range, *flags: int) -> Elementwise:
    columns = (range(3), None) if formula is _whole else (range(3), range(5), None)
    cost = len(rule.values) * (2 if formula is _log_prob else 10)
    options: Any = {"picks": picks, "stacked": True, "columns": columns, "cost": cost}
    return Elementwise(formula, (rule, *flags), torch.float64, **options)


_MOMENTS = {"mean": MEAN, "square": SQUARE, "entropy": ENTROPY}


class OvalAngle(Op, name="OvalAngle"):
    """A method's result and, with `has_slopes`, its slopes in the parameters and the value.

    "log_prob", "log_tail"         the value is y
    "quantile"                     the value is a mass, and the result is y
    "draw"                         both are y, which keeps its quantile as the parameters move
    "mean", "square", "entropy"    the value is a constant, which is subtracted from the angle
    """

    parameters: Vectors
    value: Scalars
    kind: int
    dim: int
    method: str
    upper: bool
    has_slopes: bool
    outputs = 2

    def forward(self) -> tuple[Tensor, Tensor]:
        parameters, value, kind, dim, method, upper, has_slopes = self.arguments
        flags, picks = (kind, dim, int(has_slopes)), range(1 + 4 * has_slopes)
        if method in _MOMENTS:
            job = _job(_whole, _MOMENT_RULE, picks, *flags, _MOMENTS[method])
            return self._split(*job(parameters, value))

        rule, zero = _TAIL_RULES[kind], value.new_zeros(())
        (totals,) = _job(_whole, rule, range(5, 10), *flags, NOTHING)(parameters, zero)

        def run(formula: Any, at: Tensor, picks: range = picks) -> Tensor:
            return _job(formula, rule, picks, *flags, int(upper))(parameters, totals, at)[0]

        if method in ("log_prob", "log_tail"):
            return self._split(run(_log_prob if method == "log_prob" else _log_tail, value))
        y = value[..., None] if method == "draw" else run(_quantile, value, range(1))
        if not has_slopes:
            return self._split(y)
        _, slopes, hazard = run(_log_tail, y[..., 0]).split([1, 3, 1], -1)
        slopes = torch.where(slopes == 0, 0, -slopes / hazard)
        return self._split(torch.cat([y, slopes, 1 / (value[..., None] * hazard)], -1))

    def fake(self) -> tuple[Tensor, Tensor]:
        return self.empty(), self.empty(4 * self.has_slopes)

    def pullback(self, grad: Tensor, needs: Needs, slopes: Tensor) -> Gradients:
        inputs = (self.parameters.sum(-1) + self.value)[..., None]
        grads = forbid_derivative(scale_gradient(grad[..., None], slopes), inputs, ONE_DERIVATIVE)
        return grads[..., :3], grads[..., 3]

    @staticmethod
    def _split(table: Tensor) -> Any:
        parts = table[..., 0], table[..., 1:]
        return tuple(part.clone(memory_format=torch.contiguous_format) for part in parts)
