"""The panels that refinement starts from."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.tables import along_nodes
from ..._stop_gradient import stop_gradient
from ..density import log_uniform, log_zero, y_limit
from .panels import even_steps, log_square_versine
from .profile import Profile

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
