"""Formulas and constants that all families share, and the quadrature of their tails.

Its integrals run over the tail beyond an angle, relative to the density at that angle.
The tail is the one away from the bulk, on which T - E[T] keeps its sign. A family picks a variable
in which its log-density is concave and has no singularity near by. Its `window` gives the range in
which the density falls by the rule's depth, and its `node` the integrand at a share of that range.
"""

import math
from typing import Any, NamedTuple

from ..._backends.pieces import tabulated
from ..._backends.primitives import (
    Real,
    absolute,
    add_nodes,
    clamp,
    divide,
    entry,
    exp,
    expm1,
    hypot,
    like,
    log,
    log1p,
    narrow,
    node_and_weight,
    node_count,
    sqrt,
    where,
)
from ..._backends.tables import Series, Table, gauss_legendre
from ..._tensors.geometry import log_area
from .interface import UNBOUND, Family

family: Family = UNBOUND  # Binding replaces this.

# The first entries of every family's rule.
DIM, LOG_AREA, LOG_SINE_INTEGRAL, AFTER_HEADER = 0, 1, 2, 3


class Terms(NamedTuple):
    """What a normaliser gives, as functions of k. Each is in a form that does not cancel."""

    log_peak: Real  # the log-density at the mode, with respect to the uniform law
    kl: Real  # to the uniform law: log_peak - k mean
    mean: Real  # of dU/dk, which is T in an exponential family
    variance: Real  # of T
    dkl: Real  # The others are derivatives in k.
    dmean: Real
    dvariance: Real


DERIVATIVES = {"log_peak": "mean", "kl": "dkl", "mean": "dmean", "variance": "dvariance"}

# A row whose proposals all fail is NaN. By chance, that happens less than once in 2^170.
MOST_PROPOSALS = 256

remainder_series = Series([1 / math.factorial(n + 2) for n in range(11)], 6)  # for |x| <= 1/4


def header(dim: float, is_axial: bool) -> tuple[float, float, float]:
    return dim, log_area(dim), log_sine_integral(dim) - is_axial * math.log(2)


def log_sine_integral(dim: float) -> float:
    """Log of the integral of sin^(dim - 2) from 0 to pi: sqrt(pi) Gamma(a) / Gamma(a + 1/2)."""
    a = (dim - 1) / 2
    if a < 100:
        return math.log(math.sqrt(math.pi) * math.gamma(a) / math.gamma(a + 0.5))
    return math.log(math.pi / a) / 2 + 1 / (8 * a) - 1 / (192 * a**3) + 1 / (640 * a**5)


def nan_if_invalid(k: Real) -> Real:
    """NaN outside [0, inf)."""
    return where((k >= 0) & (k < math.inf), k, math.nan)


def kl_slope(k: Real, mean: Real, variance: Real) -> Real:
    """k Var[T]. Where the variance would underflow, T is a Gamma variate and that is its mean."""
    return where(k > 1e19, mean, k * variance)


def sine_and_versine(t: Real) -> tuple[Real, Real]:
    """sin(theta) and 1 - cos(theta), accurate at both poles, and unbiased at the equator."""
    sine = divide(2 * t, 1 + t * t)
    return sine, sine * t


def exp_remainder(x: Real) -> Real:
    """(exp(x) - 1 - x) / x^2."""
    near = absolute(x) < 0.25
    far = where(near, 1.0, x)
    return where(near, remainder_series(clamp(x, -0.25, 0.25)), (expm1(far) - far) / far / far)


def exp_quotient(x: Real) -> Real:
    """(exp(x) - 1) / x."""
    return where(absolute(x) < 1e-30, 1.0, expm1(x) / x)


def log_sine(y: Real) -> Real:
    """log sin(theta), which is -log cosh(y). It is not meant to be differentiated at 0."""
    size = absolute(y)
    square, near = exp(-2 * size), size < 1
    gap = expm1(-size)
    logarithm = log1p(where(near, -gap * gap / (1 + square), square))
    return where(near, logarithm, 0.6931471805599453 - size - logarithm)


class Energy(NamedTuple):
    """U, and its partial derivatives."""

    value: Real
    in_statistic: Real
    in_k: Real
    in_k_k: Real


def energy(k: Real, statistic: Real, dim: Real) -> Energy:
    return Energy(k * statistic, k, statistic, 0.0)


def energy_at(k: Real, y: Real, rule: Table) -> Energy:
    return family.energy(k, family.statistic(k, y), entry(rule, DIM))


def log_density(k: Real, log_peak: Real, y: Real, rule: Table) -> Real:
    """Of y."""
    uniform = (entry(rule, DIM) - 1) * log_sine(y) - entry(rule, LOG_SINE_INTEGRAL)
    return uniform + (log_peak - energy_at(k, y, rule).value)


def log_density_slope(k: Real, y: Real, rule: Table) -> Real:
    cosine = 2 / (1 + exp(2 * y)) - 1
    fall = energy_at(k, y, rule).in_statistic * family.statistic_slope(y)
    return (entry(rule, DIM) - 1) * cosine - fall


def trapezoids(dim: float, depth: float) -> list[tuple[float, float]]:
    """Even steps in asinh(x), which widen in the exponential tails of a low dimension.

    The hardest case is a tight law, whose t^2 is a Gamma variate. The step is fitted to that.
    """
    scale, root = 1.3 * math.sqrt(dim - 1), math.sqrt(2 * depth)
    step = 1 / (0.165 * root + depth / 3 * (dim - 1) ** -0.78) / scale
    end = math.hypot(root, depth * math.sqrt(2 / (dim - 1))) + 0.5 + 9 / (dim - 1)
    count = math.ceil(math.asinh(end / scale) / step)
    steps = [(n + 0.5) * step for n in range(-count, count)]
    return [(scale * math.sinh(x), math.cosh(x)) for x in steps]


DEPTH = 1  # its place in the table of nodes


class Window(NamedTuple):
    statistic: Real  # T at the angle
    unit: Real  # of the rise in T that `family.node` gives
    jacobian: Real  # dy for a unit of the nodes' range; negative towards the mode
    state: Any  # what `family.node` needs


class TailIntegrals(NamedTuple):
    """Of the density, times a power of the rise in T, in dy from the angle to the tail's end."""

    excess: Real  # T - E[T] at the angle
    mass: Real
    first: Real
    second: Real


def node_entries(count: int, depth: float) -> list[float]:
    """A Gauss-Legendre rule, laid out as `node_and_weight` reads it."""
    pairs = zip(*gauss_legendre(count), strict=True)
    return [count, depth, *(number for pair in pairs for number in pair)]


def reach(fall: Real, curvature: Real, depth: Real) -> Real:
    """Where a parabola with this slope and curvature has fallen by `depth`."""
    size = sqrt(curvature * (2 * depth))
    ratio = fall / size
    total = absolute(ratio) + hypot(ratio, like(ratio, 1.0))
    return 2 * depth * where(ratio > 0, 1 / total, total) / size


def integrals(k: Real, mean: Real, t: Real, rule: Table, nodes: Table) -> TailIntegrals:
    window = family.window(k, mean, t, entry(rule, DIM), entry(nodes, DEPTH))
    mass = narrow(window.jacobian) * 0
    first, second, index = mass, mass, 0
    while index < node_count(nodes):
        node, weight = node_and_weight(nodes, index, mass)
        log_change, factor, rise = family.node(window.state, node)
        density = weight * factor * exp(log_change)
        mass, first = add_nodes(mass, density), add_nodes(first, density * rise)
        second, index = add_nodes(second, density * rise * rise), index + 1
    scale = window.jacobian * window.unit
    return TailIntegrals(
        window.statistic - mean,
        window.jacobian * like(k, mass),
        scale * like(k, first),
        scale * like(k, second) * window.unit,
    )


@tabulated
def _mean(k: Real, rule: Table) -> Any:
    return (family.mean(family.nan_if_invalid(k), rule),)


def dy_dk(k: Real, t: Real, rule: Table, nodes: Table) -> Real:
    """At a fixed quantile: the mass that crosses the angle as k grows, over the density there."""
    tail = integrals(k, _mean(k, rule)[0], t, rule, nodes)
    return -tail.excess * tail.mass - tail.first


def second_derivatives(k: Real, t: Real, rule: Table, nodes: Table) -> tuple[Real, Real]:
    """By differentiating under the integral of `dy_dk`."""
    terms = family.normalizer(k, rule)
    excess, mass, first, second = integrals(k, terms.mean, t, rule, nodes)
    in_y = excess + (excess * mass + first) * log_density_slope(k, log(t), rule)
    return excess * first + second - terms.variance * mass, in_y / t


def tail_mass(k: Real, mean: Real, t: Real, rule: Table, nodes: Table) -> Real:
    """Over the density of y. It is negative for the tail that holds the mode."""
    return integrals(k, mean, t, rule, nodes).mass
