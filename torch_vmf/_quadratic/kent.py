"""The cumulants of exp(b.x + sum(eigenvalues x^2)) on the sphere, which includes Kent's density.

The parameter has the two rows b and eigenvalues, and the statistic the rows x and x^2.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core.validation import check_range
from .contour import resolvent_moments, shares_and_resolvents


def as_natural(parameters: Tensor) -> Tensor:
    """The parameter of Kent's density in its own frame, from vectors (concentration, ovalness)."""
    k, ovalness = parameters.unbind(-1)
    zero = torch.zeros_like(k)
    return torch.stack([k, zero, zero, zero, ovalness, -ovalness], -1).unflatten(-1, (2, 3))


def check_parameters(parameters: Tensor) -> None:
    check_range("the concentration or the ovalness has a value", parameters)


def moments(natural: Tensor) -> tuple[Tensor, Tensor]:
    b, values = natural.unbind(-2)
    top = values.amax(-1, keepdim=True)
    log, first, second = resolvent_moments(top - values, b)
    squares = first / 2 + b * b / 4 * second.diagonal(0, -2, -1)
    # The entropy magnifies the error in a large square along the top eigenvalue, which is nearest
    # to the contour. The other squares give that one more exactly.
    place = values.argmax(-1, keepdim=True)
    square, rest = squares.gather(-1, place), squares.scatter(-1, place, 0).sum(-1, keepdim=True)
    squares = squares.scatter(-1, place, torch.where(square > 0.01, 1 - rest, square))
    return top[..., 0] + log, torch.stack([b / 2 * first, squares], -2)


def covariance(natural: Tensor, direction: Tensor) -> Tensor:
    nodes = _Nodes(natural)
    change = nodes.along(direction)
    return nodes.average(change.statistic + change.log_share * nodes.statistic)


def third_cumulant(natural: Tensor, first: Tensor, second: Tensor) -> Tensor:
    nodes = _Nodes(natural)
    one, two = nodes.along(first), nodes.along(second)
    (_, d1), (_, d2) = one.direction.unbind(-3), two.direction.unbind(-3)
    m1, m2, r = one.statistic[..., 0, :, :], two.statistic[..., 0, :, :], nodes.resolvents
    mean = r * (d1 * m2 + d2 * m1)
    square = 2 * (m1 * m2 + nodes.means * mean + 0.5 * r**3 * d1 * d2)
    log_share = one.log_share * two.log_share + _inner(one.direction, two.statistic)
    mixed = one.log_share * two.statistic + two.log_share * one.statistic
    return nodes.average(torch.stack([mean, square], -3) + mixed + log_share * nodes.statistic)


class _Change(NamedTuple):
    """Derivatives at each node, along a direction in the parameter."""

    direction: Tensor
    statistic: Tensor
    log_share: Tensor


class _Nodes:
    """The contour's Gaussians. Tensors end with the axes (row, column, node), or the last two."""

    def __init__(self, natural: Tensor) -> None:
        self.b, values = natural[..., None].unbind(-3)
        depths = values.amax(-2, keepdim=True) - values
        shares, self.resolvents = shares_and_resolvents(depths[..., 0], self.b[..., 0])
        self.shares = shares[..., None, None, :]
        self.means = self.b / 2 * self.resolvents
        statistic = torch.stack([self.means, self.means**2 + 0.5 * self.resolvents], -3)
        self.statistic = statistic - self.average(statistic)[..., None]  # centred

    def average(self, values: Tensor) -> Tensor:
        return (self.shares * values).sum(-1).real

    def along(self, direction: Tensor) -> _Change:
        g, d = direction[..., None].unbind(-3)
        # Adding a constant to the eigenvalues changes no cumulant. This one keeps the saddle in
        # place, and so leaves nothing large to cancel.
        r = self.resolvents[..., :1].real
        weights = r * r * (0.5 + self.b**2 / 2 * r)
        shift = (weights * d + r * r * self.b / 2 * g).sum(-2, True) / weights.sum(-2, True)
        g, d = torch.broadcast_tensors(g, d - shift)
        mean = self.resolvents * (g / 2 + d * self.means)
        square = 2 * self.means * mean + 0.5 * self.resolvents**2 * d
        direction = torch.stack([g, d], -3)
        return _Change(
            direction, torch.stack([mean, square], -3), _inner(direction, self.statistic)
        )


def _inner(direction: Tensor, statistic: Tensor) -> Tensor:
    return (direction * statistic).sum((-3, -2), keepdim=True)
