"""A formula of one real number as piecewise polynomials, which plain torch reads in a few ops.

On the piece around c, a result is (x / c)^p times a polynomial in log(x / c), for a whole p. That
keeps its relative accuracy at any size. It is also the form of the limits at zero and at infinity,
which are powers or logarithms, so one piece serves each of those.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.polynomial import chebyshev
from torch import Tensor

from .._tensors.precision import stored_constant
from .binding import Choices, in_torch
from .tables import Table, powers

F = TypeVar("F", bound=Callable[..., Any])

TABULATED: list[Callable[..., Any]] = []

_DEGREE = 11
# Bounds on the last two Chebyshev coefficients, over a result's size. The error is far below
# those. It must be near float64's rounding, since divergences are differences of such results.
_TOLERANCE, _MOST_NOISE = 1e-13, 1e-10
_MOST_PIECES, _MOST_HALVINGS = 512, 16
# The first pieces, in octaves. Wider ones would let a coefficient underflow before its result does.
_WIDTH, _REACH = 4, 68


def tabulated(formula: F) -> F:
    """Marks `formula(x, table)`, which returns a tuple, as one that plain torch may look up.

    That happens where the table serves float32. The pieces are filled from the formula in float64.
    """
    TABULATED.append(formula)
    return formula


class Pieces:
    """Calling this gives the results by their places.

    A piece's row holds c, and then for each result p and the coefficients from the lowest up.
    """

    def __init__(self, picks: tuple[int, ...], rows: dict[float, np.ndarray]) -> None:
        starts = sorted(rows)
        table = np.array([*map(rows.get, starts), np.nan * rows[starts[0]]])  # then infinity's row
        starts[np.searchsorted(starts, 0)] = 0
        self.picks, self.numbers = picks, ((*starts[1:], np.inf), tuple(table.T.ravel().tolist()))
        self.stored: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}

    def __call__(self, x: Tensor) -> dict[int, Tensor]:
        if (key := (x.dtype, x.device)) not in self.stored:
            self.stored[key] = [stored_constant(numbers, *key) for numbers in self.numbers]
        (edges, table), flat = self.stored[key], x.contiguous().view(-1)
        table = table.view(-1, len(edges) + 1)
        rows = table.gather(1, torch.bucketize(flat, edges, right=True).expand(len(table), -1))
        ratio, parts = flat / rows[0], rows[1:].unflatten(0, (len(self.picks), -1))
        monomials = powers(ratio.log().clamp_(min=-1000), _DEGREE)  # 0 times infinity is NaN.
        values = (parts[:, 2:] * monomials).sum(1).add_(parts[:, 1]).mul_(ratio ** parts[:, 0])
        return dict(zip(self.picks, values.view(len(values), *x.shape), strict=True))


@functools.cache
def fit(
    formula: Callable[..., Any], choices: Choices, table: Table, picks: tuple[int, ...]
) -> Pieces | None:
    """Halve pieces until they fit. It gives None for results that are too rough or too noisy."""

    def function(x: np.ndarray) -> np.ndarray:
        values = in_torch(formula, choices)(torch.from_numpy(x), table)
        return np.stack([values[pick].numpy() for pick in picks], 1)

    octaves = np.arange(_WIDTH / 2 - _REACH, _REACH, _WIDTH)
    centres, half = np.concatenate([-(2**octaves), 2**octaves]), _WIDTH / 2
    found: dict[float, np.ndarray] = {}  # by the piece's end that is nearer to minus infinity
    before = np.where(_is_end(centres), 0, np.inf)
    for _ in range(_MOST_HALVINGS):
        with np.errstate(all="ignore"):
            rows, errors = _fit_pieces(function, centres, half)
        # What halving does not shrink is the formula's own rounding.
        fits = errors <= np.where(errors >= before / 16, _MOST_NOISE, _TOLERANCE)
        found.update(zip((centres / 2 ** (half * np.sign(centres)))[fits], rows[fits], strict=True))
        if fits.all():
            return Pieces(picks, found)
        half, before = half / 2, np.tile(errors[~fits], 2)
        centres = np.concatenate([centres[~fits] / 2**half, centres[~fits] * 2**half])
        if len(found) + len(centres) > _MOST_PIECES or _is_end(centres).any():
            break
    return None


@functools.cache
def _monomials() -> np.ndarray:
    """The coefficients of each Chebyshev polynomial, as a row."""
    rows = map(chebyshev.cheb2poly, np.eye(_DEGREE + 1))
    return np.array([np.pad(row, (0, _DEGREE + 1 - len(row))) for row in rows])


def _is_end(centres: np.ndarray) -> np.ndarray:
    return np.abs(np.log2(np.abs(centres))) > _REACH - _WIDTH


def _fit_pieces(
    function: Callable[[np.ndarray], np.ndarray], centres: np.ndarray, half: float
) -> tuple[np.ndarray, np.ndarray]:
    """The rows of pieces that span `half` octaves to each side, and their errors."""
    nodes, half = chebyshev.chebpts2(_DEGREE + 1), half * np.log(2)
    centres = centres.astype(np.float32).astype(np.float64)
    values = function(centres[:, None] * np.exp(half * nodes))  # by piece, result and node
    slopes = np.log(np.abs(values[..., -1:] / values[..., :1])) / (half * (nodes[-1] - nodes[0]))
    exponents = np.nan_to_num(slopes).clip(-4, 4).round()
    values = values / np.exp(exponents * half * nodes)
    # Fitting differences, and dropping what is noise, keeps a constant exact.
    level, size = values[..., _DEGREE // 2, None], np.abs(values).max(-1, keepdims=True)
    series = (values - level) @ np.linalg.inv(chebyshev.chebvander(nodes, _DEGREE)).T
    is_end, degrees = _is_end(centres)[:, None, None], np.arange(_DEGREE + 1)
    shares = np.abs(series) / (size + np.finfo(float).tiny)
    is_valid = ~np.isnan(values).all(-1, keepdims=True)
    errors = np.where(is_valid & (degrees >= np.where(is_end, 2, _DEGREE - 1)), shares, 0)
    series = np.where(is_end & (shares <= _MOST_NOISE), 0, series)
    coefficients = series @ _monomials() / half**degrees + level * (degrees == 0)
    parts = np.concatenate([exponents, coefficients], -1).reshape(len(centres), -1)
    return np.hstack([centres[:, None], parts]), errors.max((1, 2))
