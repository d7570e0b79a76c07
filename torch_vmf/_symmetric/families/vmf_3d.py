"""The von Mises-Fisher family at d = 3, where T is a truncated exponential variate on (0, 2)."""

import math

import torch

from ..._backends.primitives import Real, clamp, exp, expm1, log1p, polynomial, sqrt, where
from ..._backends.tables import Table
from .common import AFTER_HEADER, exp_quotient, exp_remainder
from .common import energy as energy
from .common import nan_if_invalid as nan_if_invalid
from .common import second_derivatives as second_derivatives
from .common import trapezoids as trapezoids
from .vmf import DERIVATIVES as DERIVATIVES
from .vmf import NODES as NODES
from .vmf import Terms as Terms
from .vmf import assemble
from .vmf import mode_and_width as mode_and_width
from .vmf import node as node
from .vmf import statistic as statistic
from .vmf import statistic_of_versines as statistic_of_versines
from .vmf import statistic_slope as statistic_slope
from .vmf import window as window

IS_AXIAL, READS_VERCOSINE = False, False
ACCEPTANCE, UNIFORMS, COST = 1.0, 1, 10
SINGULAR_DIMS: tuple[int, ...] = ()

_SERIES_BELOW = 1.5  # Above this, the closed forms lose less than two digits.


def constants(dim: float, dtype: torch.dtype) -> list[float]:
    """Q, where sinh(k) / k = 1 + k^2 Q(k^2)."""
    count = 12 if dtype == torch.float64 else 8
    return [count, *(1 / math.factorial(2 * n + 3) for n in reversed(range(count)))]


def normalizer(k: Real, rule: Table) -> Terms:
    """L = log(sinh(k) / k), and its derivatives: in s = k^2 below, and from coth(k) above."""
    diffuse = k < _SERIES_BELOW
    s = where(diffuse, k * k, 0.0)
    q0, q1, q2, q3 = polynomial(s, rule, AFTER_HEADER)
    decay = exp(-2 * k)
    over = 1 / where(diffuse, 1 + s * q0, 1 - decay)
    m1, m2, m3 = (q0 + s * q1) * over, 2 * (q1 + s * q2) * over, 6 * (q2 + s * q3) * over
    second = m2 - m1 * m1
    third = m3 - m1 * (m2 + 2 * second)

    over_k, excess = 1 / k, 2 * decay * over  # coth(k) - 1
    gap, cosech_square = over_k - excess, 2 * excess * over
    d2a = 2 * (cosech_square * (1 + excess) - over_k * over_k * over_k)
    logarithm = log1p(where(diffuse, s * q0, k * over - 1))
    return assemble(
        k,
        diffuse,
        logarithm,
        logarithm + 0.6931471805599453,
        2 * k * m1,
        gap,
        where(diffuse, 2 * m1, (1 - gap) * over_k),
        where(diffuse, 2 * m1 + 4 * s * second, over_k * over_k - cosech_square),
        where(diffuse, 12 * second + 8 * s * third, d2a * over_k),
    )


def mean(k: Real, rule: Table) -> Real:
    return normalizer(k, rule).mean


def propose(k: Real, dim: Real, u: Real, v: Real, w: Real) -> tuple[Real, Real]:
    """By inverting the CDF."""
    rate = where(k < 1e-18, 1e-18, k)
    scaled = log1p(u * expm1(-2 * rate)) * -0.5  # k T / 2
    rest = rate - scaled
    return sqrt(scaled / where(rest < 1e-16 * rate, 1e-16 * rate, rest)), u < 0


def _versines(t: Real) -> tuple[Real, Real]:
    """1 - cos(theta) and 1 + cos(theta)."""
    bounded = clamp(t, 0.0, 1e18)
    far = 2 / (1 + bounded * bounded)
    return bounded * bounded * far, far


def dy_dk(k: Real, t: Real, rule: Table, nodes: Table) -> Real:
    """Differentiating the CDF gives terms linear in k, which are cancelled here by hand."""
    near, far = _versines(t)
    rate = where(k < 1e-18, 1e-18, k)
    x, z = rate * far, rate * near
    decay = exp(-x)
    beyond = where(x < 1, x * decay * exp_remainder(x), (1 - decay) / x - decay)
    return (z * exp_remainder(-z) * decay + beyond) / expm1(-2 * rate)


def tail_mass(k: Real, mean: Real, t: Real, rule: Table, nodes: Table) -> Real:
    near, far = _versines(t)
    inwards = near < mean
    return exp_quotient(where(inwards, k * near, -k * far)) / where(inwards, -far, near)
