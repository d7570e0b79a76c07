"""Exact values that owe nothing to the package: the reference tables, mpmath and quadrature."""

import functools
import math
from pathlib import Path

import mpmath as mp
import numpy as np
import torch
from scipy.integrate import cumulative_simpson

mp.mp.dps = 60

_FOLDER = Path(__file__).parent / "reference"
VMF = np.genfromtxt(_FOLDER / "vmf.csv", delimiter=",", names=True)
ANGLE = np.genfromtxt(_FOLDER / "angle.csv", delimiter=",", names=True)
DIMS = sorted({int(dim) for dim in VMF["dim"]})
KAPPAS = sorted({float(kappa) for kappa in VMF["kappa"]})


def columns(table, dim):
    """The rows of one dimension, as a tensor for each column."""
    rows = table[table["dim"] == dim]
    return {name: torch.tensor(rows[name].copy()) for name in table.dtype.names}


def log_area(dim):
    half = mp.mpf(dim) / 2
    return mp.log(2) + half * mp.log(mp.pi) - mp.loggamma(half)


def log_partition(dim, kappa):
    """log E_uniform[exp(kappa t)]."""
    return mp.log(mp.hyp0f1(mp.mpf(dim) / 2, mp.mpf(kappa) ** 2 / 4, maxterms=10**6))


@functools.cache
def ratio_derivatives(dim, kappa):
    """The Bessel ratio A, A' and A'', by its Riccati equation."""
    if kappa == 0:
        return mp.mpf(0), mp.mpf(1) / dim, mp.mpf(0)
    k = mp.mpf(kappa)
    a = k / dim * mp.exp(log_partition(dim + 2, k) - log_partition(dim, k))
    slope = 1 - a**2 - (dim - 1) * a / k
    return a, slope, -2 * a * slope - (dim - 1) * (slope - a / k) / k


def moments(dim, natural):
    """E[x] and E[x x'] at one natural parameter, as tensors."""
    kappa = natural.norm().item()
    a, slope, _ = ratio_derivatives(dim, kappa)
    mu = natural / (kappa or 1)
    spread = a / kappa if kappa else slope
    along = float(slope + a**2 - spread)
    return float(a) * mu, float(spread) * torch.eye(dim).double() + along * mu.outer(mu)


@functools.cache
def _angle_table(dim, kappa):
    root = (dim - 1) + math.hypot(dim - 1, 2 * kappa)
    centre = math.atan2(math.sqrt(2 * (dim - 1) / root), 2 * kappa / root)
    width = (2 * kappa**2 / root + dim - 1) ** -0.5
    grid = np.linspace(max(centre - 14 * width, 0), min(centre + 14 * width, math.pi), 40001)
    log_density = -2 * kappa * np.sin(grid / 2) ** 2
    log_density += (dim - 2) * np.log(np.maximum(np.sin(grid), 1e-300))
    mass = cumulative_simpson(np.exp(log_density - log_density.max()), x=grid, initial=0)
    return grid, mass / mass[-1]


def angle_cdf(dim, kappa, angle):
    return np.interp(angle, *_angle_table(dim, kappa))


def directions(*shape, dtype=torch.float64):
    return torch.nn.functional.normalize(torch.randn(shape, dtype=torch.float64), dim=-1).to(dtype)


def normalized(vectors):
    return vectors.double() / vectors.double().norm(dim=-1, keepdim=True)


def angle_between(first, second):
    first, second = normalized(first), normalized(second)
    return 2 * torch.atan2((first - second).norm(dim=-1), (first + second).norm(dim=-1))


def at_angle(loc, angle):
    """Points in float64 at these angles from `loc`, in random directions."""
    mu = normalized(loc)
    noise = torch.randn(*torch.broadcast_shapes(angle.shape, loc.shape[:-1]), loc.shape[-1])
    tangent = noise.double()
    for _ in range(2):
        tangent = normalized(tangent - (tangent * mu).sum(-1, keepdim=True) * mu)
    return angle.cos()[..., None] * mu + angle.sin()[..., None] * tangent


def awkward_directions(count, dim):
    """Rows that cycle through e1, -e1, 1e-7 from each, e2 and three random directions."""
    loc = directions(count, dim)
    for row, (first, second) in enumerate([(1, 0), (-1, 0), (1, 1e-7), (-1, 1e-7), (0, 1)]):
        loc[row::8] = 0
        loc[row::8, 0], loc[row::8, 1] = first, second
    return loc
