"""L(s) = log E[exp(sum_i s_i X_ii)] over uniform n x p frames X, and its first two derivatives.

Let g[S] be that expectation with the principal minor det X[S, S] as a further factor. Then
L = log g[{}] and dL/ds_i = g[{i}] / g[{}]. Along the ray u s, with t = log u,

    dg[S]/dt = u sum_i s_i g[S xor i] - |S| (n - |S|) g[S].

Its power series takes about sum(s) terms. Past `_SERIES_REACH` the equation is integrated instead,
in a number of steps that grows as log(sum(s)) whatever n is.

A batch of such vectors has shape (batch, left, channel, right): `left` holds the bits of the first
p // 2 columns, and `right` those of the others. An operator then costs two small matrix products.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._tensors.chunks import rows_per_chunk
from .._tensors.precision import constant


class Subsets:
    """Channel 0 is a value. With `derivatives`, channel 1 + i is its derivative in s_i."""

    def __init__(self, columns: int, derivatives: bool, device: torch.device) -> None:
        self.columns, self.half, self.derivatives = columns, columns // 2, derivatives
        left, right = 2**self.half, 2 ** (columns - self.half)
        channels = 1 + columns * derivatives
        self.shape = left, channels, right
        masks = torch.arange(2**columns, device=device)
        self.singletons = 1 << torch.arange(columns, device=device)
        self.members = (masks & self.singletons[:, None] != 0).double()
        self.sizes = self.members.sum(0)
        flipped = torch.cat([masks[None], masks ^ self.singletons[:, None]])[:channels]
        self._flipped = self.arrange(flipped % left * channels * right + flipped // left).flatten()

    def arrange(self, table: Tensor) -> Tensor:
        """From (..., channel, bit mask) to (..., left, channel, right)."""
        return table.unflatten(-1, (self.shape[2], self.shape[0])).movedim(-1, -3).contiguous()

    def table(self, state: Tensor) -> Tensor:
        """The inverse of `arrange`."""
        return state.movedim(-3, -1).flatten(-2)

    def flips(self, state: Tensor) -> Tensor:
        """The value at S in channel 0, and at S xor i in channel 1 + i."""
        return state.flatten(1).index_select(1, self._flipped).view_as(state)

    def flip_sums(self, weights: Tensor) -> list[Tensor]:
        """The matrices of g[S] -> sum_i weights_i g[S xor i], for the left and the right bits."""
        matrices = []
        for part in weights.tensor_split([self.half], -1):
            masks = torch.arange(2 ** part.shape[-1], device=part.device)
            flips = masks ^ masks[:, None] == self.singletons[: part.shape[-1], None, None]
            matrices.append(torch.tensordot(part, flips.double(), 1))
        return matrices

    def rotations(self, angles: Tensor) -> list[Tensor]:
        """Kronecker products of a plane rotation for each column, for the left and right bits."""
        cos, sin = angles.cos(), angles.sin()
        planes = torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 1, 2, 1))
        matrices = []
        for columns in (range(self.half), range(self.half, self.columns)):
            product = angles.new_ones(*angles.shape[:-1], 1, 1)
            for column in columns:
                product = planes.select(-5, column) * product[..., None, :, None, :]
                product = product.flatten(-4, -3).flatten(-2)
            matrices.append(product)
        return matrices


_SERIES_REACH = 128.0  # The series overflows past 700, and is the slower method well before that.
# Steps for each unit of t and each column. They hold the means to 3e-10, and keep the explicit
# term, at most p^2 / 4, well within its bound of stability, 0.44 / step.
_STEP_DENSITY = 20

# From the last six points, oldest first: the next one extrapolated, and the right side of BDF6.
_MULTISTEP = (-1, 6, -15, 20, -15, 6), (-1 / 6, 6 / 5, -15 / 4, 20 / 3, -15 / 2, 6)
_LEADING, _ORDER = 49 / 20, 6


class FrameCumulants(NamedTuple):
    log: Tensor
    means: Tensor
    covariance: Tensor  # of the diagonal of X; empty unless it was asked for


def partition(rows: int, values: Tensor, covariance: bool = False) -> FrameCumulants:
    """At singular values of shape (..., p), which are not negative."""
    columns = values.shape[-1]
    subsets, s = Subsets(columns, covariance, values.device), values.reshape(-1, columns)
    excess, scale = s.new_empty(len(s), *subsets.shape), s.new_zeros(len(s))
    is_far = s.sum(-1) > _SERIES_REACH
    chunk = rows_per_chunk(32 * math.prod(subsets.shape), s.device)
    for near in filter(len, (~is_far).nonzero()[:, 0].split(chunk)):
        excess[near] = _series(subsets, rows, s[near], s.new_ones(1, len(near)))[0]
    for far in filter(len, is_far.nonzero()[:, 0].split(chunk)):
        excess[far], scale[far] = _integrate(subsets, rows, s[far])

    table = subsets.table(excess)
    total = 1 + table[:, :1, :1]
    ratios = table[..., subsets.singletons] / total
    means = ratios[:, 0]
    jacobian = ratios[:, 1:] - table[:, 1:, :1] / total * means[:, None]
    flat = scale + table[:, 0, 0].log1p(), means, jacobian
    return FrameCumulants(*(part.view(values.shape[:-1] + part.shape[1:]) for part in flat))


def _series(subsets: Subsets, rows: int, s: Tensor, fractions: Tensor) -> Tensor:
    """g at each fraction (points, batch) of s, without the 1 that g[{}] starts from."""
    reach = s.sum(-1).max().item()
    # The terms are positive, and fall at least as fast as a Poisson distribution's of this mean.
    degrees = torch.arange(1, int(reach + 8 * reach**0.5) + 16, device=s.device)[:, None, None]
    divisors = subsets.arrange(degrees + subsets.sizes * (rows - subsets.sizes))
    powers = (fractions**degrees)[..., None, None, None]
    left, right = subsets.flip_sums(s)
    term = s.new_zeros(len(s), *subsets.shape)
    term[:, 0, 0, 0] = 1
    total = s.new_zeros(len(fractions), *term.shape)
    for divisor, power in zip(divisors, powers, strict=True):
        following = torch.bmm(left, term.flatten(2)).view_as(term)
        following.flatten(1, 2).baddbmm_(term.flatten(1, 2), right)
        if subsets.derivatives:
            following[:, :, 1:] += subsets.flips(term)[:, :, 1:]
        term = following.div_(divisor)
        total.addcmul_(term, power)
    return total


class _Laplace(NamedTuple):
    """Laplace's approximation of L (Butler and Wood 2003). It only sets the scale of g."""

    log: Tensor
    means: Tensor
    correction: Tensor  # d log / dt - sum(s means)


def _laplace(rows: int, s: Tensor) -> _Laplace:
    root = (rows**2 + 4 * s * s).sqrt()
    y, slack = 2 * s / (rows + root), 2 * rows / (rows + root)  # slack = 1 - y^2
    square = y * y
    pair_slack = slack[..., None] + square[..., None] * slack[..., None, :]  # 1 - y_i^2 y_j^2
    log = (s * y - rows / 2 * (s * y / rows).log1p()).sum(-1)
    growth = rows / root  # d log y / dt
    rates = (1 / pair_slack - 1) * (growth[..., None] + growth[..., None, :])
    return _Laplace(log - pair_slack.log().triu().sum((-2, -1)) / 2, y, rates.triu().sum((-2, -1)))


def _integrate(subsets: Subsets, rows: int, s: Tensor) -> tuple[Tensor, Tensor]:
    """g over a scale, less 1 at the empty set, and the log of that scale.

    Divided by Laplace's approximation, g varies slowly. Of |S| (n - |S|), the part |S| (n - p) and
    the flips are stiff, but act column by column, so a plane rotation for each column makes them
    diagonal: they are taken implicitly. The rest, |S| (p - |S|), is small, and is extrapolated.
    """
    span = (s.sum(-1) / _SERIES_REACH).log()
    count = max(1, math.ceil(span.max().item() * _STEP_DENSITY * max(3, subsets.columns)))
    step = span / count
    u = (torch.arange(1 - _ORDER - count, 1, device=s.device)[:, None] * step).exp()[..., None]

    start, first = u[:_ORDER], u[_ORDER - 1]
    table = subsets.table(_series(subsets, rows, first * s, (start / first)[..., 0]))
    table[..., 0, 0] += 1
    scale = _laplace(rows, start * s)
    if subsets.derivatives:  # The scale's own derivative, about u y, goes as well.
        of_scale = (start * scale.means)[..., None] * table[:, :, :1]
        table[:, :, 1:] = first[..., None] * table[:, :, 1:] - of_scale
    history = subsets.arrange(table * (-scale.log).exp()[..., None, None])

    multistep = constant(sum(_MULTISTEP, ()), s).view(2, _ORDER)
    rolled = [multistep.roll(oldest, 1) for oldest in range(_ORDER)]
    flat, slots = history.view(_ORDER, -1), history.flatten(2, 3).unbind()
    shape, tall = history.shape[1:], slots[0].shape
    wide = *shape[:2], -1
    for index, coefficients in enumerate(_coefficients(subsets, rows, s, u[_ORDER:], step)):
        left, right, implicit, explicit, *source = coefficients
        guess, known = torch.mm(rolled[index % _ORDER], flat).view(2, *shape)
        known.addcmul_(explicit, guess)
        if source:
            known.addcmul_(source[0], subsets.flips(guess)).addcmul_(source[1], guess[:, :, :1])
        turned = torch.bmm(torch.bmm(left.mT, known.view(wide)).view(tall), right)
        solved = torch.bmm(left, turned.view(shape).div_(implicit).view(wide))
        torch.bmm(solved.view(tall), right.mT, out=slots[index % _ORDER])
    state = history[(count - 1) % _ORDER]
    total = state[:, 0, 0, 0].clone()
    state /= total[:, None, None, None]
    state[:, 0, 0, 0] = 0
    return state, _laplace(rows, s).log + total.log()


def _coefficients(
    subsets: Subsets, rows: int, s: Tensor, times: Tensor, step: Tensor
) -> Iterator[tuple[Tensor, ...]]:
    """What each step of `_integrate` multiplies by, computed for many steps at once."""
    columns, step = subsets.columns, step[:, None, None]
    spare, coupling = rows - columns, subsets.sizes * (columns - subsets.sizes)
    for u in times.split(rows_per_chunk(32 * len(s) << columns, s.device)):
        point = u * s
        scale = _laplace(rows, point)
        # A column's matrix [[0, u s], [u s, -spare]] has eigenvalues (-spare +- gap) / 2.
        gap, root = ((size**2 + 4 * point * point).sqrt() for size in (spare, rows))
        turns = subsets.rotations(torch.atan2(2 * point, s.new_full((), spare)) / 2)
        # The sum of the upper eigenvalues, less the scale's rate of growth.
        rate = columns / 2 * (1 - (rows + spare) / (root + gap)).sum(-1) - scale.correction
        tables = [
            _LEADING + step * (gap[..., None, :] @ subsets.members),
            step * (rate[..., None, None] - coupling),
        ]
        factors = [*turns, *map(subsets.arrange, tables)]
        if subsets.derivatives:
            # The derivative in s_i gains u (g[S xor i] - g[S] d(u y_i)/du).
            for source in (u.expand_as(point), -2 * u * point / root):
                factors.append(pad(step[:, 0] * source, (1, 0))[:, :, None, :, None])
        yield from zip(*factors, strict=True)
