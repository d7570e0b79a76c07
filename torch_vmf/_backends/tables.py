"""Constants that formulas read: tables of numbers, and power series."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._tensors.precision import constant, stored_constant


class Table:
    """Numbers that kernels read from memory, so that new values need no new compilation.

    If they serve only float32, `in_float64` may give their namesakes for float64: see `pieces`.
    """

    def __init__(
        self, values: Iterable[float], in_float64: "Callable[[], Table] | None" = None
    ) -> None:
        self.values, self.in_float64 = tuple(map(float, values)), in_float64

    def on(self, device: torch.device) -> Tensor:
        return stored_constant(self.values, torch.float64, device)


class Series:
    """A power series, lowest power first. Kernels unroll it, and cut it shorter for float32."""

    def __init__(self, coefficients: Iterable[float], float32_terms: int) -> None:
        self.coefficients, self.float32_terms = tuple(coefficients), float32_terms

    def __call__(self, x: Any) -> Any:
        first, *rest = self.coefficients
        return (powers(x, len(rest)) * along_nodes(tuple(rest), x)).sum(0) + first


@functools.cache
def gauss_legendre(count: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Nodes and weights on (0, 1)."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return tuple(((nodes + 1) / 2).tolist()), tuple((weights / 2).tolist())


def powers(x: Tensor, count: int) -> Tensor:
    """x, x^2 ... x^count along a new first axis."""
    if torch.onnx.is_in_onnx_export():  # It has no cumulative product.
        return x ** along_nodes(tuple(range(1, count + 1)), x)
    return x.expand(count, *x.shape).cumprod(0)


def along_nodes(values: tuple[float, ...], like: Tensor) -> Tensor:
    """Numbers along a new axis, in front of those of `like`."""
    return constant(values, like).view(-1, *[1] * like.dim())
