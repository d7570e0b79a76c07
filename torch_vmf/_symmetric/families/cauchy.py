"""The spherical Cauchy family: T = 1 - cos(theta) and U = (d - 1) log(1 + k T / (d - 1)).

With a = (d - 1) / 2 and s^2 = 1 + k / a, its t is that of the uniform law, divided by s. That gives
its draws, their derivatives and its tails. Its moments are means under the uniform law.
"""

import itertools
import math
from typing import NamedTuple

import torch

from ..._backends.primitives import (
    Real,
    add_nodes,
    any_true,
    entries_from,
    entry,
    log1p,
    node_and_weight,
    node_count,
    rsqrt,
    sqrt,
    where,
)
from ..._backends.tables import Table
from . import vmf
from .common import AFTER_HEADER, DEPTH, DIM, Energy, Window
from .common import nan_if_invalid as nan_if_invalid
from .common import tail_mass as tail_mass
from .vmf import NODES as NODES
from .vmf import node as node
from .vmf import statistic as statistic
from .vmf import statistic_of_versines as statistic_of_versines
from .vmf import statistic_slope as statistic_slope

IS_AXIAL, READS_VERCOSINE = False, False
ACCEPTANCE, UNIFORMS, COST = 1.0, 3, 100
SINGULAR_DIMS: tuple[int, ...] = ()

_LARGEST_SHIFT = 15.0  # of log s. Beyond it, moments keep only their absolute accuracy.


class Terms(NamedTuple):
    log_peak: Real
    mean: Real
    dmean: Real
    d2mean: Real
    kl: Real
    dkl: Real
    d2kl: Real
    across: Real  # the variance in any direction across the mode
    dacross: Real
    d2across: Real
    along: Real  # and that along it
    dalong: Real


DERIVATIVES = {
    **{"log_peak": "mean", "mean": "dmean", "dmean": "d2mean", "kl": "dkl", "dkl": "d2kl"},
    **{"across": "dacross", "dacross": "d2across", "along": "dalong"},
}


def _uniform_nodes(dim: float, depth: float) -> list[tuple[float, float]]:
    """The trapezoid rule on y > 0 under the uniform law, whose density goes as sech(y)^(d - 1).

    The step is set by the poles at a distance of pi / 2 from the real line, and in high dimensions
    by the peak's width. A moment may grow as cosh(y)^4, but only up to y = log s.
    """
    step = 2 * math.pi / math.hypot(0.64 * depth + 7, math.sqrt(2.2 * depth * (dim - 1)))
    end = depth / (dim - 1) + 1 + _LARGEST_SHIFT
    if dim > 5:
        end = min(end, math.acosh(math.exp((depth + 6) / (dim - 5))))
    nodes = [(n + 0.5) * step for n in range(math.ceil(end / step))]
    return [(y, math.exp((1 - dim) * math.log1p(math.sinh(y) ** 2) / 2)) for y in nodes]


def constants(dim: float, dtype: torch.dtype) -> list[float]:
    """Nodes in sinh(y)^2, and the factor in cosh(y)^2 over which their weights fall away."""
    depth = 36.0 if dtype == torch.float64 else 18.0
    nodes = _uniform_nodes(dim, depth)
    total = math.fsum(weight for _, weight in nodes)
    pairs = [(math.sinh(y) ** 2, weight / total) for y, weight in nodes]
    return [len(pairs), math.exp(2 * depth / (dim - 1)), *itertools.chain(*pairs)]


def trapezoids(dim: float, depth: float) -> list[tuple[float, float]]:
    """Steps stay even, since the angle's square may have its mass as far out as the equator."""
    nodes = [y * math.sqrt(dim - 1) for y, _ in _uniform_nodes(dim, depth)]
    near_mode = [-x for x in nodes if x < depth / math.sqrt(dim - 1) + math.sqrt(2 * depth) + 2]
    return [(x, 1.0) for x in near_mode + nodes]


def energy(k: Real, statistic: Real, dim: Real) -> Energy:
    rise = k * (statistic / (dim - 1))
    over = 1 / (1 + rise)
    in_k = statistic * over
    return Energy((dim - 1) * log1p(rise), k * over, in_k, in_k * in_k / (1 - dim))


def normalizer(k: Real, rule: Table) -> Terms:
    """With x = sinh(log s)^2, r = sinh(y)^2 and f = r / (1 + x + r), under the uniform law:

        kl = a E[log(1 + x / (1 + r))],   across = E[f],
        along = E[f / (1 + x + r)] + E[f^2] + (E[f^2] - E[f]^2) x / (1 + x).

    Averaging over y and -y has left no terms to cancel.
    """
    a, nodes = (entry(rule, DIM) - 1) * 0.5, entries_from(rule, AFTER_HEADER)
    mean, share = a / (a + k), k / (a + k)  # 1 / s^2 and 1 minus that
    x = k * share * (0.25 / a)
    last = (2 + x) * entry(nodes, DEPTH)
    logs, index, pending = 0 * k, 0, k == k
    f, fe, fee, ff, ffe = logs, logs, logs, logs, logs  # e stands for 1 / (1 + x + r)
    while (index < node_count(nodes)) & any_true(pending):
        r, weight = node_and_weight(nodes, index, k)
        pending, e = pending & (r < last), 1 / (1 + x + r)
        weight = where(pending, weight, 0.0)  # Then no row depends on its neighbours.
        ratio = r * e
        part = weight * ratio
        logs, f = add_nodes(logs, weight * log1p(x / (1 + r))), add_nodes(f, part)
        fe, fee = add_nodes(fe, part * e), add_nodes(fee, part * e * e)
        ff, ffe = add_nodes(ff, part * ratio), add_nodes(ffe, part * ratio * e)
        index += 1

    rate, over = mean / a, 1 / (1 + x)
    dx, d2x = share * (1 + mean) * (0.25 / a), mean * rate * rate * 0.5
    mean_e, tanh_square, spread = (1 - f) * over, x * over, ff - f * f
    along_in_x = spread * over * over - 2 * (fee + ffe + tanh_square * (ffe - f * fe))
    return Terms(
        a * log1p(k / a),
        mean,
        -mean * rate,
        2 * mean * rate * rate,
        a * logs,
        a * dx * mean_e,
        a * (d2x * mean_e - dx * dx * (mean_e - fe) * over),
        f,
        -dx * fe,
        2 * dx * dx * fee - d2x * fe,
        fe + ff + tanh_square * spread,
        dx * along_in_x,
    )


def mean(k: Real, rule: Table) -> Real:
    a = (entry(rule, DIM) - 1) * 0.5
    return a / (a + k)


def mode_and_width(k: Real, dim: Real) -> tuple[Real, Real]:
    a = (dim - 1) * 0.5
    return sqrt(a / (a + k)), rsqrt(dim - 1 + 0 * k)


def propose(k: Real, dim: Real, u: Real, v: Real, w: Real) -> tuple[Real, Real]:
    near, far, _, _ = vmf.uniform_angle(dim, u, v)
    return mode_and_width(k, dim)[0] * sqrt(near / (far + 1e-34)), u < 0


def dy_dk(k: Real, t: Real, rule: Table, nodes: Table) -> Real:
    return -0.5 / (k + (entry(rule, DIM) - 1) * 0.5)


def second_derivatives(k: Real, t: Real, rule: Table, nodes: Table) -> tuple[Real, Real]:
    slope = dy_dk(k, t, rule, nodes)
    return 2 * slope * slope, 0 * slope


def window(k: Real, mean: Real, t: Real, dim: Real, depth: Real) -> Window:
    """That of the uniform law. Only the mass in it has a meaning here."""
    return vmf.window(0 * k, 1 + 0 * k, t * rsqrt(mean), dim, depth)
