"""Copies of one point that `prepare` left apart, because they were rounded or sharded apart."""

import math
from fractions import Fraction
from typing import NamedTuple

import torch
from torch import Tensor

from ..estimation.data import chunk_rows
from .em import RESOLUTION, Dataset, Expectation, cosines

_ROUNDING_GAP = 2**-17  # Rounding a point to bfloat16 moves it by up to 2^-8 radians.
_REACH = 16  # By Markov's inequality, this many gaps hold nearly all of a component.
_MOST_ROWS = 16  # of a component, that each rank examines
_MOST_ENTRIES = 8  # of a row


class _Format(NamedTuple):
    bits: int
    error: float  # relative, that normalising in a wider format may add to a ratio of two entries
    least_entries: int  # Fewer could be in such ratios by chance.


_HALVES = _Format(8, 2**-21, 8), _Format(11, 2**-21, 8)  # bfloat16 and float16
_FLOAT32 = _Format(24, 2**-50, 3)


def distinct_points(data: Dataset, expectation: Expectation) -> Tensor:
    """How many points each component has, if copies count once. It is a collective call."""
    points, gaps = expectation.points, expectation.gaps()
    tight = (gaps < _ROUNDING_GAP) & (points > 1.5)
    if not tight.any():
        return points
    loc = expectation.sums[tight] / expectation.lengths[tight, None]
    reach = _REACH * (gaps[tight] + 4 * expectation.resolution).clamp(max=_ROUNDING_GAP)
    surplus, size = [], chunk_rows(loc.device, max(data.ranks.gather(len(data.x))))
    for some, limits in zip(loc.split(size), reach.split(size), strict=True):
        is_near = (cosines(data, some) > 1 - limits[:, None]) & (data.point_weights > 0)
        surplus += [_surplus(data, near) for near in is_near]
    return points.index_put((tight,), (points[tight] - points.new_tensor(surplus)).clamp(min=1))


def _surplus(data: Dataset, chosen: Tensor) -> int:
    """The number of these rows less one if rounding explains their scatter, and otherwise 0."""
    rows = chosen.nonzero()[:, 0]
    some = data.x[rows[:: len(rows) // _MOST_ROWS + 1]].to_dense().cpu().double()
    counts, parts = zip(*data.ranks.gather((len(rows), some)), strict=True)
    if len(x := torch.cat(parts)) < 2:
        return 0
    x = x / x.norm(dim=-1, keepdim=True)
    if data.is_axial:
        x = x * (x @ x[0]).sign()[:, None]
    rounding = sum(max(_rounding(row), data.resolution) ** 2 for row in x) / len(x)
    return sum(counts) - 1 if x.var(0).sum() <= rounding else 0


def _rounding(row: Tensor) -> float:
    """How far, in radians, the format of a unit vector's values may have moved it."""
    largest = row.abs().topk(min(len(row), _MOST_ENTRIES)).values
    entries = largest[largest > 0].tolist()
    for half in _HALVES:
        if _holds(entries, half):  # Errors along the row do not turn it.
            return 2**-half.bits * math.sqrt(max(0, 1 - float(row.pow(4).sum())))
    return RESOLUTION if _holds(entries, _FLOAT32) else 0


def _holds(entries: list[float], form: _Format) -> bool:
    """Whether these positive numbers are values of the format, times one factor.

    If they are, their ratios to the first, shifted into [1, 2), are fractions over its significand.
    """
    denominator = 1
    for entry in entries[1:]:
        ratio = 2 * math.frexp(entry / entries[0])[0]
        nearest = Fraction(ratio).limit_denominator(2**form.bits)
        denominator = math.lcm(denominator, nearest.denominator)
        if denominator > 2**form.bits or abs(nearest / ratio - 1) > form.error:
            return False
    return len(entries) >= form.least_entries
