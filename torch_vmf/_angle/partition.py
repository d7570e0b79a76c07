"""Adaptive panels on which the density of y is a polynomial, found without leaving the device."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._autodiff import is_free_to_read
from .density import Density, along_first, log_zero, y_limit

_DEGREE = 16
_SPLITS, _PIECES = 3, 8  # Each round cuts the worst _SPLITS panels into _PIECES.
_FIXED_ROUNDS, _MOST_ROUNDS = 13, 60


class Partition(NamedTuple):
    edges: Tensor  # (panels + 1, *rows), ascending; NaN in a row whose mass was not found
    orders: Tensor  # (*rows): how many derivatives of an integral can be taken at fixed nodes


@torch.no_grad()
def partition(density: Density, rows: Tensor) -> Partition:
    """Panels for each row of parameters. `rows` gives their shape, dtype and device."""
    eps, limit = torch.finfo(rows.dtype).eps, rows.new_full((1,), y_limit(rows.dtype))
    tolerance = max(1e-11, eps)
    inner = 2 * torch.sinh(torch.linspace(-4.1, 3.7, 27, dtype=rows.dtype, device=rows.device))
    edges = along_first(torch.cat([-limit, inner, limit]), rows.dim()).expand(-1, *rows.shape)
    start, end = edges[:-1], edges[1:]
    mass, error = _examine(density, start, end)
    cuts = torch.linspace(0, 1, _PIECES + 1, dtype=rows.dtype, device=rows.device)
    cuts, watching = along_first(cuts, rows.dim() + 1), is_free_to_read(mass)

    for _ in range(_MOST_ROUNDS if watching else _FIXED_ROUNDS):
        # Derivatives divide a panel's error by its width, so the narrow ones count for more.
        urgency = error - (_log_relative_width(density, start, end) + 7).clamp(-7, 0)
        if watching and not (urgency.amax(0) - mass.logsumexp(0) > math.log(tolerance)).any():
            break
        # A row that is done splits its heaviest panels, or it would narrow a kink down to noise.
        worst = torch.maximum(urgency, mass + math.log(tolerance)).topk(_SPLITS, dim=0).indices
        points = torch.lerp(start.gather(0, worst), end.gather(0, worst), cuts)
        new_start, new_end = points[:-1].flatten(0, 1), points[1:].flatten(0, 1)
        new_mass, new_error = _examine(density, new_start, new_end)
        mass = torch.cat([mass.scatter(0, worst, -math.inf), new_mass])
        error = torch.cat([error.scatter(0, worst, -math.inf), new_error])
        start, end = torch.cat([start, new_start]), torch.cat([end, new_end])
        edges = torch.cat([edges, points[1:-1].flatten(0, 1)])

    total = mass.logsumexp(0)
    error = error - total
    unresolved = error.logsumexp(0) > math.log(max(1e-6, 1000 * eps))
    if watching and unresolved.any():
        raise ValueError(
            "the quadrature cannot resolve this density: log_g has too many jumps, or is too steep "
            "for float64 at this concentration"
        )
    # A derivative moves a jump or a kink across the nodes, so each order divides the error of its
    # panel by that panel's width.
    log_width = _log_relative_width(density, start, end)
    trusted = math.log(max(1e-4, eps**0.25))
    orders = sum(((error - n * log_width).amax(0) < trusted).long() for n in (1, 2, 3))
    lost = unresolved | ~(total > log_zero(rows.dtype) / 2)
    edges = torch.where(lost, math.nan, edges.sort(0).values)
    return Partition(edges, torch.where(lost, 3, orders))


def _log_relative_width(density: Density, start: Tensor, end: Tensor) -> Tensor:
    """Log of each panel's width over that of a peak."""
    return ((end - start).clamp(min=1e-30) * math.sqrt(density.dim)).log()


def _examine(density: Density, start: Tensor, end: Tensor) -> tuple[Tensor, Tensor]:
    """Logs of each panel's mass and of its error, from the density's Chebyshev coefficients."""
    degree = torch.arange(_DEGREE + 1, dtype=start.dtype, device=start.device)
    angle, halves = degree * (math.pi / _DEGREE), 1 - (degree % _DEGREE == 0) / 2
    transform = torch.cos(degree[:, None] * angle) * halves * halves[:, None] * (2 / _DEGREE)

    def coefficients(values: Tensor) -> Tensor:
        if values.dtype == torch.float64:  # which autocast leaves alone
            return (transform @ values.flatten(1)).view(values.shape)
        return torch.stack([(along_first(row, start.dim()) * values).sum(0) for row in transform])

    y = torch.lerp(start, end, along_first((1 - angle.cos()) / 2, start.dim()))
    uniform = density.log_uniform(y)
    profile = density.profile(y).detach().clamp(min=log_zero(y.dtype))
    top = (profile + uniform).amax(0)
    logs = (profile + uniform - top).clamp(min=-1e30)
    values = logs.exp()
    series, width = coefficients(values), end - start
    integrals = torch.where(degree % 2 == 0, 1 / (1 - degree.square()), 0)
    mass = (along_first(integrals, start.dim()) * series).sum(0)

    # Splitting does not mend rounding, which grows with the terms that cancel in the log-density.
    noise = 4 * torch.finfo(y.dtype).eps * (values * (profile.abs() + uniform.abs() + 1)).amax(0)
    error = (series[-2:].abs().sum(0) - noise.clamp(max=1e-2)).clamp(min=0)
    # A narrow peak can hide between the nodes. Its height is bounded by the curvature of the
    # log-density and, since the profile never rises, by the slope of the sine's term.
    curvature = along_first(degree.square() * (degree > 1) / 64, start.dim())
    hidden = (curvature * coefficients(logs).abs()).sum(0)
    hidden = torch.minimum(hidden, (density.dim - 1) * width / 10)
    return top + (mass * width).log(), top + hidden + (error * width).log()
