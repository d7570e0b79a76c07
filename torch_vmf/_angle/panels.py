"""The two halves of a round of refinement: examine panels, and split the worst.

Panels are a tensor (4, count, *rows) of starts, ends, log masses and log errors. Both halves are
ops, or the compiler would trace their arithmetic anew in every round.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._kernels.library import define, mapped_first
from .density import along_first, log_uniform, log_zero

_DEGREE = 16
_SPLITS, _PIECES = 3, 8  # Each round cuts the worst _SPLITS panels into _PIECES.


def chebyshev_points(like: Tensor) -> Tensor:
    """Where in (0, 1) `examine` needs the profile, along a new first axis."""
    angle = torch.linspace(0, math.pi, _DEGREE + 1, dtype=like.dtype, device=like.device)
    return along_first((1 - angle.cos()) / 2, like.dim())


def log_relative_width(panels: Tensor, dim: int) -> Tensor:
    """Log of each panel's width over that of a peak."""
    return ((panels[1] - panels[0]).clamp(min=1e-30) * math.sqrt(dim)).log()


def urgency(panels: Tensor, dim: int) -> Tensor:
    """Log of the total mass beside which each panel would be accurate enough."""
    tolerance = max(1e-11, torch.finfo(panels.dtype).eps)
    # Derivatives divide a panel's error by its width, so the narrow ones count for more.
    return panels[3] - (log_relative_width(panels, dim) + 7).clamp(-7, 0) - math.log(tolerance)


def _split(panels: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The panels that stay, and the starts and ends of the pieces of the others."""
    # A row that is done splits its heaviest panels, or it would narrow a kink down to noise.
    order = torch.maximum(urgency(panels, dim), panels[2]).argsort(0)
    panels = panels.gather(1, order.expand_as(panels))
    start, end = panels[:2, -_SPLITS:]
    cuts = torch.linspace(0, 1, _PIECES + 1, dtype=start.dtype, device=start.device)
    points = torch.lerp(start, end, along_first(cuts, start.dim()))
    pieces = torch.stack([points[:-1], points[1:]]).flatten(1, 2)
    return panels[:, :-_SPLITS].contiguous(), pieces.contiguous()


def _examine(pieces: Tensor, profile: Tensor, dim: int) -> Tensor:
    """Panels from starts and ends, by the Chebyshev coefficients of the density on each."""
    start, end = pieces
    transform, integrals, curvature, points = _chebyshev(start.dtype, start.device, start.dim())

    def coefficients(values: Tensor) -> Tensor:
        out = values.new_empty(len(values), start.numel())  # Autocast leaves `out=` calls alone.
        return torch.mm(transform, values.flatten(1), out=out).view(values.shape)

    uniform = log_uniform(torch.lerp(start, end, points), dim)
    profile = profile.clamp(min=log_zero(start.dtype))
    logs = profile + uniform
    top = logs.amax(0)
    logs = (logs - top).clamp(min=-1e30)
    values = logs.exp()
    series, width = coefficients(values), end - start
    mass = (integrals * series).sum(0)

    # Splitting does not mend rounding, which grows with the terms that cancel in the log-density.
    noise = 4 * torch.finfo(top.dtype).eps * (values * (profile.abs() + uniform.abs() + 1)).amax(0)
    error = (series[-2:].abs().sum(0) - noise.clamp(max=1e-2)).clamp(min=0)
    # A narrow peak can hide between the nodes. Its height is bounded by the curvature of the
    # log-density and, since the profile never rises, by the slope of the sine's term.
    hidden = (curvature * coefficients(logs).abs()).sum(0)
    hidden = torch.minimum(hidden, (dim - 1) * width / 10)
    mass, error = top + (mass * width).log(), top + hidden + (error * width).log()
    return torch.stack([start, end, mass, error]).contiguous()


@functools.cache
def _chebyshev(dtype: torch.dtype, device: torch.device, rank: int) -> tuple[Tensor, ...]:
    """The map from values to coefficients, each polynomial's mean and curvature, and the points."""
    degree = torch.arange(_DEGREE + 1, dtype=dtype, device=device)
    angle, halves = degree * (math.pi / _DEGREE), 1 - (degree % _DEGREE == 0) / 2
    transform = torch.cos(degree[:, None] * angle) * halves * halves[:, None] * (2 / _DEGREE)
    means = torch.where(degree % 2 == 0, 1 / (1 - degree.square()), 0)
    curvature = degree.square() * (degree > 1) / 64
    points = chebyshev_points(degree.new_empty([1] * rank))
    return transform, along_first(means, rank), along_first(curvature, rank), points


def _fake_split(panels: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    _, count, *rows = panels.shape
    return panels.new_empty(4, count - _SPLITS, *rows), panels.new_empty(
        2, _SPLITS * _PIECES, *rows
    )


def _as_rows(function: Callable[[], Callable]) -> Callable:
    """The vmap rule that makes the mapped axis the first of the rows."""

    def rule(info: Any, axes: Any, *args: Any) -> Any:
        pairs = zip(args[:-1], axes, strict=False)
        tensors = [mapped_first(arg, axis, info.batch_size).movedim(0, 2) for arg, axis in pairs]
        return function()(*tensors, args[-1]), 2

    return rule


split: Callable[[Tensor, int], tuple[Tensor, Tensor]] = define(
    "split_panels(Tensor panels, int dim) -> (Tensor, Tensor)",
    _split,
    _fake_split,
    _as_rows(lambda: split),
)
examine: Callable[[Tensor, Tensor, int], Tensor] = define(
    "examine_panels(Tensor pieces, Tensor profile, int dim) -> Tensor",
    _examine,
    lambda pieces, profile, dim: pieces.new_empty(4, *pieces.shape[1:]),
    _as_rows(lambda: examine),
)
