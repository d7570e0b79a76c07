"""Adaptive panels on which the density of y is a polynomial, found without leaving the device."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._backends.tables import along_nodes
from .._core.validation import OutOfRangeError
from .._symmetric.marginal import log_uniform, log_zero, y_limit
from .._tensors.stop_gradient import stop_gradient
from .._tensors.torch_internals import can_read_values
from .panels import Examine, Panels, Split, even_steps, log_square_versine, nodes
from .profile import Profile

# A round cuts each row's worst panels into parts. Fewer parts usually do for a smooth g.
_SPLITS, _PARTS, _FIRST_PARTS, _FIRST_ROUNDS = 3, 8, 4, 2
# Where the error cannot be read, there are enough rounds to narrow a jump down to 8^-13 = 2e-12.
_FIXED_ROUNDS, _MOST_ROUNDS = 13, 60
_MOST_ROUNDING = 2e-3  # of the log-density; for exp(k cos(theta)) that is k = 9e12 in float64


class Partition(NamedTuple):
    """Each field has one axis in front of the rows. It has size 1 in the last three."""

    edges: Tensor  # ascending
    log_shares: Tensor  # of the mass in each panel, accurate relative to the whole
    log_total: Tensor
    orders: Tensor  # how many derivatives of an integral can be taken at fixed nodes
    is_resolved: Tensor


@torch.no_grad()
def partition(profile: Profile, dim: int, dtype: torch.dtype, relative_tails: bool) -> Partition:
    """Panels for results of this dtype.

    With `relative_tails`, they cover every y, and find jumps and kinks even with no mass nearby.
    """
    eps = torch.finfo(profile.k.dtype).eps
    tolerance = max(eps, 1e-11 if relative_tails or dtype == torch.float64 else 1e-7)
    edges = edges_of_whole_range(profile) if relative_tails else edges_around_mass(profile, dim)
    panels = _refine(profile, dim, relative_tails, tolerance, torch.stack([edges[:-1], edges[1:]]))
    total = panels.log_mass.logsumexp(0, keepdim=True)
    has_mass = total > log_zero(total.dtype) / 2  # False also where log_g gives NaN.
    log_shares, log_error = panels.log_mass - total, panels.log_error - total

    is_resolved = log_error.logsumexp(0, keepdim=True) < math.log(max(1e-6, 1000 * eps))
    # Rounding hides the shape if log_g is huge, or if most of the mass is so near the mode that
    # its cosine has few digits left. There the log-density has a slope of about dim / sin^2.
    is_blurred = eps * (dim - 1) * panels.end.clamp(max=0).sinh().square() > _MOST_ROUNDING
    is_resolved = is_resolved & ((log_shares.exp() * is_blurred).sum(0, keepdim=True) < 0.5)
    is_resolved = is_resolved & (eps * total.abs() < _MOST_ROUNDING) & has_mass
    if can_read_values(total) and (has_mass & ~is_resolved).any():
        raise OutOfRangeError(
            "the quadrature cannot resolve this density: log_g has too many jumps, or is too steep "
            "for float64 at this concentration"
        )

    starts, order = panels.start.sort(0)
    return Partition(
        torch.cat([starts, edges[-1:]]),
        log_shares.gather(0, order).where(has_mass, 0).log_softmax(0),
        total.where(has_mass, 0),
        _orders(panels, log_error, dim).where(is_resolved, 3),
        is_resolved,
    )


def _refine(
    profile: Profile, dim: int, relative_tails: bool, tolerance: float, pieces: Tensor
) -> Panels:
    def examine(pieces: Tensor, y: Tensor) -> Tensor:
        return Examine.apply(pieces, y, profile.detached(-y.tanh()), dim, relative_tails)

    stacked = examine(pieces, nodes(pieces, relative_tails))
    syncs = can_read_values(stacked)
    for goal in (tolerance, None) if relative_tails else (tolerance,):
        for done in range(_MOST_ROUNDS if syncs else _FIXED_ROUNDS):
            count, parts = _SPLITS, _PARTS
            if syncs:
                failing = (Panels(*stacked).excess(dim, goal) > 0).sum(0)
                if not failing.any():
                    break
                count = min(_SPLITS, int(failing.max()))
                parts = _FIRST_PARTS if done < _FIRST_ROUNDS else _PARTS
            kept, pieces, y = Split.apply(stacked, count, parts, relative_tails, dim, goal)
            stacked = torch.cat([kept, examine(pieces, y)], 1)
    return Panels(*stacked.unbind())


def _orders(panels: Panels, log_error: Tensor, dim: int) -> Tensor:
    """Each derivative moves a jump or a kink across the nodes: its error is divided by a width."""
    log_width, eps = panels.log_relative_width(dim), torch.finfo(log_error.dtype).eps
    log_error = torch.maximum(log_error, panels.log_roughness + log_width)
    worst = (log_error - along_nodes((1.0, 2.0, 3.0), log_width) * log_width).amax(1)
    # The first is as low as it can be without taking float32's rounding inside log_g for jumps.
    first, later = (1e-6, 1e-4) if eps < 1e-15 else (eps**0.25, eps**0.25)
    trusted = along_nodes((math.log(first), math.log(later), math.log(later)), worst[0])
    return (worst < trusted).cumprod(0).sum(0, keepdim=True)


# From y = -60 to 40. Beyond -19 and 19 the cosine rounds to 1 and -1, and the density only decays.
_COARSE = tuple(2 * math.sinh(step) for step in even_steps(-4.1, 3.7, 26))
_FINE = even_steps(0, 1, 16)
# With so many, exp needs no refinement for float32 results, and a sigmoid one round.
_PANELS = 10
_EVEN_WIDTHS = 1.5  # how far from the peak the panels are even, in units of d^-1/2


class _Window(NamedTuple):
    low: Tensor
    peak: Tensor
    high: Tensor


def edges_of_whole_range(profile: Profile) -> Tensor:
    k = stop_gradient(profile.k)
    return along_nodes((-y_limit(k.dtype), *_COARSE, y_limit(k.dtype)), k).expand(-1, *k.shape)


def edges_around_mass(profile: Profile, dim: int) -> Tensor:
    """Panels that are even near the peak, and grow geometrically until no mass is left."""
    low, _, high = _window(profile, dim, along_nodes(_COARSE, stop_gradient(profile.k)))
    low, peak, high = _window(profile, dim, low.lerp(high, along_nodes(_FINE, low)))
    scale = _EVEN_WIDTHS / math.sqrt(dim)
    first, last = ((low - peak) / scale).asinh(), ((high - peak) / scale).asinh()
    return peak + scale * first.lerp(last, along_nodes(even_steps(0, 1, _PANELS), low)).sinh()


def _window(profile: Profile, dim: int, y: Tensor) -> _Window:
    """The part of a grid outside which the mass is lost in rounding."""
    values = profile.detached(-y.tanh()).clamp(min=log_zero(y.dtype))
    start, end = y[:-1], y[1:]
    logs = values + log_uniform(y, dim)
    # The profile never rises, so no peak between two points is higher than this.
    bounds = values[:-1] + log_uniform(start.clamp(min=0).minimum(end), dim)
    log_square = log_square_versine(y)
    (top, place), depth = logs.max(0, keepdim=True), -0.85 * math.log(torch.finfo(y.dtype).eps)
    is_negligible = (bounds < top - depth) & (
        bounds + log_square[1:] < (logs + log_square).amax(0) - depth
    )
    return _Window(
        torch.where(is_negligible, math.inf, start).amin(0),
        y.expand_as(logs).gather(0, place)[0],
        torch.where(is_negligible, -math.inf, end).amax(0),
    )
