"""Adaptive panels on which the density of y is a polynomial, found without leaving the device."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._autodiff import is_free_to_read
from .density import Density, along_first, log_zero, y_limit
from .panels import chebyshev_points, examine, log_relative_width, split, urgency

_FIXED_ROUNDS, _MOST_ROUNDS = 13, 60


class Partition(NamedTuple):
    edges: Tensor  # (panels + 1, *rows), ascending; NaN in a row whose mass was not found
    orders: Tensor  # (*rows): how many derivatives of an integral can be taken at fixed nodes


@torch.no_grad()
def partition(density: Density, rows: Tensor) -> Partition:
    """Panels for each row of parameters. `rows` gives their shape, dtype and device."""
    eps, limit = torch.finfo(rows.dtype).eps, rows.new_full((1,), y_limit(rows.dtype))
    inner = 2 * torch.sinh(torch.linspace(-4.1, 3.7, 27, dtype=rows.dtype, device=rows.device))
    edges = along_first(torch.cat([-limit, inner, limit]), rows.dim()).expand(-1, *rows.shape)
    points, dim = chebyshev_points(edges), density.dim

    def examined(pieces: Tensor) -> Tensor:
        return examine(pieces, density.profile(pieces[0].lerp(pieces[1], points)).detach(), dim)

    panels = examined(torch.stack([edges[:-1], edges[1:]]))
    watching = is_free_to_read(panels)
    for _ in range(_MOST_ROUNDS if watching else _FIXED_ROUNDS):
        if watching and not (urgency(panels, dim) > panels[2].logsumexp(0)).any():
            break
        kept, pieces = split(panels, dim)
        panels = torch.cat([kept, examined(pieces)], 1)

    start, mass, error = panels[0], panels[2], panels[3]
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
    log_width = log_relative_width(panels, dim)
    trusted = math.log(max(1e-4, eps**0.25))
    orders = sum(((error - n * log_width).amax(0) < trusted).long() for n in (1, 2, 3))
    lost = unresolved | ~(total > log_zero(rows.dtype) / 2)
    edges = torch.where(lost, math.nan, torch.cat([start.sort(0).values, edges[-1:]]))
    return Partition(edges, torch.where(lost, 3, orders))
