"""Tails, quantiles and moments of a family's angle. `variable` names a function of that angle."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._backends.elementwise import Elementwise
from .._backends.primitives import (
    Real,
    absolute,
    add_nodes,
    any_true,
    atan,
    atanh,
    by_precision,
    clamp,
    entry,
    exp,
    like,
    log,
    log1p,
    node_and_weight,
    node_count,
    sqrt,
    tan,
    where,
)
from .._backends.tables import Table
from .._core.numerics import bracketed_step
from .._core.op import Gradients, Needs, Op, Scalars, scale_gradient
from .._tensors.precision import widest_dtype
from .._tensors.stop_gradient import stop_gradient
from .angle import AngleDerivative
from .density import differentiable_log_sine, log_density_at
from .families.common import (
    DIM,
    LOG_SINE_INTEGRAL,
    energy_at,
    log_density,
    log_density_slope,
    log_sine,
)
from .families.interface import UNBOUND, Family
from .families.registry import family_for, nodes_for, rule_for, specialize
from .normalizer import terms_kernel

family: Family = UNBOUND  # Binding replaces this.

# Functions of the angle: theta, its cosine, (1 + cosine) / 2, the logit of that, y and log sine.
ANGLE, COSINE, UNIT, LOGIT, Y, LOG_SINE = range(6)

_MOST_STEPS = 16


def to_y(value: Real, variable: int) -> Real:
    """Values beyond the support count as its ends."""
    y = value
    if variable == ANGLE:
        half = clamp(value, 0.0, 4.0) * 0.5
        y = where(math.pi / 2 - half <= 0, math.inf, log(absolute(tan(half))))
    elif variable == COSINE:
        y = -atanh(clamp(value, -1.0, 1.0))
    elif variable == UNIT:
        y = (log1p(-clamp(value, 0.0, 1.0)) - log(clamp(value, 0.0, 1.0))) * 0.5
    elif variable == LOGIT:
        y = value * -0.5
    return y


def from_t(t: Real, variable: int) -> Real:
    value = t
    if variable == ANGLE:
        value = 2 * atan(t)
    elif variable == COSINE:
        value = 2 / (1 + t * t) - 1
    elif variable == UNIT:
        value = 1 / (1 + t * t)
    elif variable == LOGIT:
        value = -2 * log(t)
    elif variable == Y:
        value = log(t)
    return value


def _from_line(x: Real) -> tuple[Real, Real]:
    """y and dy/dx. For a folded angle they are -asinh(exp(-x)) and cos(theta)."""
    y, stretch = x, like(x, 1.0)
    if family.IS_AXIAL:
        small = exp(-absolute(x))
        root = sqrt(1 + small * small)
        y = where(x < 0, x, 0.0) - log1p(where(x < 0, root, small + small * small / (1 + root)))
        stretch = where(x < 0, 1.0, small) / root
    return y, stretch


def _log_prob(
    k: Real,
    mean: Real,
    log_peak: Real,
    value: Real,
    rule: Table,
    nodes: Table,
    variable: int,
    log2_scale: int,
    sine_power: int,
) -> Any:
    """Where |d value / dy| = 2^log2_scale sin^sine_power. At an end, it is the limit."""
    y, power = to_y(value, variable), entry(rule, DIM) - (1 + sine_power)
    at_end, limit = absolute(y) == math.inf, by_precision(y, 80.0, 700.0)
    y = where(at_end, clamp(y, -limit, limit), y)
    energy = energy_at(k, y, rule)
    rate = 0 * log_peak - power - where(y > 0, energy.in_statistic * family.statistic_slope(y), 0.0)
    result = log_peak - energy.value + power * log_sine(y)
    twos = (0 * k + (log2_scale + family.IS_AXIAL)) * 0.6931471805599453
    result = result - (entry(rule, LOG_SINE_INTEGRAL) + twos)
    return (where(at_end & (absolute(rate) > 1e-9), rate * math.inf, result),)


def _log_tail(
    k: Real, mean: Real, log_peak: Real, y: Real, upper: Real, rule: Table, nodes: Table
) -> tuple[Real, Real]:
    """The log of the mass above y where `upper`, else of that below, and the density over it."""
    ratio = family.tail_mass(k, mean, exp(y), rule, nodes)
    logarithm = log_density(k, log_peak, y, rule)
    light = where(absolute(y) == math.inf, -math.inf, logarithm + log(absolute(ratio)))
    is_light = (upper & (ratio > 0)) | (~upper & (ratio < 0))
    rest = exp(light)
    hazard = where(is_light, 1.0, rest / (1 - rest)) / absolute(ratio)
    return where(is_light, light, log1p(-rest)), hazard


def _tail(
    k: Real,
    mean: Real,
    log_peak: Real,
    value: Real,
    rule: Table,
    nodes: Table,
    variable: int,
    upper: int,
    in_logs: int,
) -> Any:
    """`upper` is a side of y. The second result is the derivative of the log in y."""
    y = to_y(value, variable)
    result, hazard = _log_tail(k, mean, log_peak, y, (y == y) & (0 * mean + upper > 0), rule, nodes)
    if not in_logs:
        result = exp(result)
    return result, where(absolute(y) == math.inf, 0.0, hazard * (1 - 2 * upper))


def _quantile(
    k: Real,
    mean: Real,
    log_peak: Real,
    mass: Real,
    rule: Table,
    nodes: Table,
    variable: int,
    upper: int,
) -> Any:
    """Halley's method on log(-log tail), which is nearly linear in x in the steepest tails."""
    flips = mass > 0.5
    outwards = where(flips, 0 * mass + (1 - 2 * upper), 0 * mass + (2 * upper - 1))
    light = where(flips, 1 - mass, mass)
    depth = -log(where(light == 0, 0.25, light))

    # The start is the normal quantile (Abramowitz and Stegun, 26.2.22), skewed as a log-gamma law.
    root = sqrt(2 * depth)
    mode, width = family.mode_and_width(family.nan_if_invalid(k), entry(rule, DIM))
    normal = root - (2.30753 + 0.27061 * root) / (1 + root * (0.99229 + 0.04481 * root))
    steep = where(mode > 1, 0 * mode - 1, 1.0)  # the side on which the density falls faster
    skew = 0.667 * steep * (1 - mode * mode) / (1 + mode * mode) + 1e-3
    z, centre = steep * outwards * width * normal, log(mode)
    z = where(z > 0, log1p(absolute(z) * skew) / skew, z * (1 - 0.5 * z * skew))
    x = centre + steep * (z - skew * width * width)

    low, high, steps, pending = 0 * x - 1600, 0 * x + 1600, 0, x == x
    while (steps < _MOST_STEPS) & any_true(pending):
        y, stretch = _from_line(x)
        logarithm, hazard = _log_tail(k, mean, log_peak, y, outwards > 0, rule, nodes)
        least = by_precision(y, 1e-30, 1e-300)
        reached, hazard = where(-logarithm < least, least, -logarithm), hazard * stretch + least
        miss, rate = log(depth / reached), hazard / reached
        slope = stretch * log_density_slope(k, y, rule) + (stretch * stretch - 1)
        bend = hazard - rate + outwards * slope
        step = miss / rate / clamp(1 + 0.5 * miss / rate * bend, 0.5, 2.0)
        limit = 4 * width + 2 * absolute(x - centre)
        settled = ~(absolute(miss) > 2e-5)
        moved, low, high = bracketed_step(
            x, low, high, outwards * clamp(step, -limit, limit), settled
        )
        x, pending, steps = where(pending, moved, x), pending & ~settled, steps + 1
    x = where(light == 0, outwards * math.inf + 0 * x, x)
    return (from_t(exp(_from_line(x)[0]), variable),)


def _point(k: Real, x: Real, dim: Real, variable: int) -> tuple[Real, Real, Real, Any]:
    """The variable, dy/dx, the log of the density of y up to a constant, and the energy."""
    y, stretch = _from_line(x)
    t = exp(y)
    far, log_cosh = 2 / (1 + t * t), log1p((t - 1) * (t - 1) / (2 * t))
    energy = family.energy(k, family.statistic_of_versines(k, far * t * t, far)[0], dim)
    value = from_t(t, variable)
    if variable == LOG_SINE:
        value = -log_cosh
    return value, stretch, (1 - dim) * log_cosh - energy.value, energy


def _moment(k: Real, rule: Table, nodes: Table, variable: int, power: int, order: int) -> Any:
    """A derivative in k of the mean or, for a power of 2, the variance, by `family.trapezoids`.

    Values are taken from that at the peak, so that one pass gives the variance.
    """
    k, dim = family.nan_if_invalid(k), entry(rule, DIM)
    mode, width = family.mode_and_width(k, dim)
    peak, mass = log(mode), 0 * k
    centre, _, top, _ = _point(k, peak, dim, variable)
    if family.IS_AXIAL:
        centre = _point(k, mass + 80, dim, variable)[0]  # on the equator
    mean, dmean = mass, mass
    if order > 0:
        terms = family.normalizer(k, rule)
        mean, dmean = terms.mean, terms.dmean

    offset, slope, first, second, index = mass, mass, mass, mass, 0
    while index < node_count(nodes):
        node, weight = node_and_weight(nodes, index, mass)
        value, stretch, logarithm, energy = _point(k, peak + width * node, dim, variable)
        density, value = weight * stretch * exp(logarithm - top), value - centre
        part = density * value
        mass, offset = add_nodes(mass, density), add_nodes(offset, part)
        if order > 0:
            score = mean - energy.in_k
            slope = add_nodes(slope, part * score)
            if order == 2:
                score = score * score + dmean - energy.in_k_k
            part = part * score
        first, second, index = add_nodes(first, part), add_nodes(second, part * value), index + 1

    offset, slope, first = offset / mass, slope / mass, first / mass
    if family.IS_AXIAL and variable != LOG_SINE:  # The other half of the sphere cancels these.
        offset, slope, first = 0 * mass, 0 * mass, 0 * mass
    result = first
    if power == 2:
        result = second / mass - offset * first
        if order > 0:
            result = result - offset * first - 2 * (order - 1) * slope * slope
    elif order == 0:
        result = centre + first
    return (result,)


@functools.lru_cache(maxsize=256)
def _kernels(
    formula: Any,
    family: str,
    dim: int,
    wide: torch.dtype,
    dtype: torch.dtype,
    results: int,
    *flags: int,
) -> tuple[Elementwise, Elementwise]:
    """The normaliser, which runs once for each concentration, and a formula on its table."""
    return terms_kernel(family, dim, ("mean", "log_peak"), wide, wide), Elementwise(
        formula,
        (rule_for(family, dim, wide), nodes_for(family, dim, wide), *flags),
        dtype,
        picks=range(results),
        columns=(None, (0, 1)),
        choices=specialize(family, dim),
        cost={_log_prob: 10, _tail: 60, _quantile: 150}[formula],
    )


def _run(
    formula: Any,
    k: Tensor,
    value: Tensor,
    family: str,
    dim: int,
    dtype: torch.dtype,
    *flags: int,
    results: int = 1,
) -> Sequence[Tensor]:
    wide = widest_dtype(k.device)
    normalizer, job = _kernels(formula, family, dim, wide, dtype, results, *map(int, flags))
    return job(k, normalizer(k)[0], value)


class _AtValue(Op):
    k: Scalars
    value: Scalars
    family: str
    dim: int
    dtype: torch.dtype
    variable: int

    def fake(self) -> Tensor:
        return self.empty(dtype=self.dtype)


def differentiable_log_density(k: Tensor, y: Tensor, family: str, dim: int) -> Tensor:
    """Of a finite y, with two derivatives."""
    inside, constant = y.clamp(-40, 40), rule_for(family, dim, y.dtype).values[LOG_SINE_INTEGRAL]
    log_sine = differentiable_log_sine(inside) - (y - inside).abs()
    statistic = family_for(family, dim).statistic(k, y)
    return (dim - 1) * log_sine + (log_density_at(k, statistic, family, dim) - constant)


class AngleLogProb(_AtValue, name="AngleLogProb"):
    """The log-density. It has no derivative."""

    log2_scale: int
    sine_power: int

    def forward(self) -> Tensor:
        return _run(_log_prob, *self.arguments)[0]


class Tail(_AtValue, name="tails_Tail"):
    """The mass above the value's y with `upper`, else below it. For derivatives use `LogTail`."""

    upper: bool
    in_logs: bool

    def forward(self) -> Tensor:
        return _run(_tail, *self.arguments)[0]


class LogTail(Op, name="tails_LogTail"):
    """Of y, in the widest dtype. It also returns its derivative in y."""

    k: Scalars
    y: Scalars
    family: str
    dim: int
    upper: bool
    outputs, keeps_result = 2, True

    def forward(self) -> tuple:
        k, y, family, dim, upper = self.arguments
        return tuple(_run(_tail, k, y, family, dim, y.dtype, Y, upper, True, results=2))

    def fake(self) -> tuple:
        return self.empty(dtype=self.y.dtype), self.empty(dtype=self.y.dtype)

    def pullback(self, grad: Tensor, needs: Needs, result: Tensor, slope: Tensor) -> Gradients:
        at_end = self.y.isinf()
        y = self.y.masked_fill(at_end, 0)
        # This is the log of the slope. Far out it cancels, so it supplies only the derivatives.
        density = differentiable_log_density(self.k, y, self.family, self.dim)
        logarithm = density - result.masked_fill(at_end, 0)
        grad_y = scale_gradient(grad, slope * (logarithm - stop_gradient(logarithm)).exp())
        if not needs[0]:
            return None, grad_y
        dy_dk = AngleDerivative.apply(self.k, y.exp(), self.family, self.dim, y.dtype)
        return scale_gradient(-grad_y, dy_dk), grad_y


class Quantile(Op, name="tails_Quantile"):
    """The value whose y has this mass above it with `upper`, else below it.

    Only the variable y has derivatives. At a mass of 0 or 1 they are zero.
    """

    k: Scalars
    mass: Scalars
    family: str
    dim: int
    dtype: torch.dtype
    variable: int
    upper: bool
    keeps_result = True

    def forward(self) -> Tensor:
        return _run(_quantile, *self.arguments)[0]

    def fake(self) -> Tensor:
        return self.empty(dtype=self.dtype)

    def pullback(self, grad: Tensor, needs: Needs, y: Tensor) -> Gradients:
        assert self.variable == Y
        grad, y = grad.masked_fill(y.isinf(), 0), y.masked_fill(y.isinf(), 0)
        grad_k = grad_mass = None
        if needs[0]:
            dy_dk = AngleDerivative.apply(self.k, y.exp(), self.family, self.dim, self.dtype)
            grad_k = scale_gradient(grad, dy_dk)
        if needs[1]:
            dy_dmass = (-differentiable_log_density(self.k, y, self.family, self.dim)).exp()
            grad_mass = scale_gradient(-grad if self.upper else grad, dy_dmass)
        return grad_k, grad_mass


@functools.lru_cache(maxsize=256)
def _moment_kernel(
    family: str, dim: int, wide: torch.dtype, dtype: torch.dtype, *flags: int
) -> Elementwise:
    pairs = family_for(family, dim).trapezoids(dim, 36.0 if dtype == torch.float64 else 21.0)
    nodes = Table([len(pairs), 0, *itertools.chain(*pairs)])
    constants: list[Any] = [rule_for(family, dim, wide), nodes, *flags]
    return Elementwise(
        _moment, constants, wide, choices=specialize(family, dim), cost=5 * len(pairs)
    )


class AngleMoment(Op, name="AngleMoment"):
    """The derivative of this order in k of the mean or, for a power of 2, the variance.

    It comes in the widest dtype, and is at least as accurate as `dtype`.
    """

    k: Scalars
    family: str
    dim: int
    dtype: torch.dtype
    variable: int
    power: int
    order: int

    def forward(self) -> Tensor:
        wide, flags = widest_dtype(self.k.device), (self.variable, self.power, self.order)
        dtype = self.dtype if self.order == 0 and wide == torch.float64 else wide
        return _moment_kernel(self.family, self.dim, wide, dtype, *flags)(self.k)[0]

    def fake(self) -> Tensor:
        return self.empty(dtype=widest_dtype(self.k.device))

    def pullback(self, grad: Tensor, needs: Needs) -> Gradients:
        if self.order == 2:
            raise NotImplementedError("the moments of an angle have no third derivative")
        following = replace(self, order=self.order + 1)
        return (scale_gradient(grad, self.apply(*following.arguments)),)
