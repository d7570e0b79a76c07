"""The remainder S(x) = lgamma(x) - (x - 1/2) log x + x - log(2 pi) / 2 of Stirling's formula.

Differences of log-gammas cancel at large arguments. With the leading terms taken out by hand, what
is left is a difference of remainders, which are small.
"""

import math

import torch
from torch import Tensor

from .._precision import constant

# S(x) is the sum of these over x, x^3, x^5 ... That is exact from x = 12 in float64.
STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_EXACT_FROM = 12


def remainder(x: Tensor, least: float) -> Tensor:
    """S at x >= least > 0. Small arguments recur up to where the series is exact."""
    shifts = max(0, math.ceil(_EXACT_FROM - least))
    exponents = constant(range(-1, -2 * len(STIRLING), -2), x)
    result = (constant(STIRLING, x) * ((x + shifts).log().unsqueeze(-1) * exponents).exp()).sum(-1)
    low = x.unsqueeze(-1) + torch.arange(shifts, dtype=x.dtype, device=x.device)
    return result + ((low + 0.5) * torch.log1p(1 / low) - 1).sum(-1)  # S(x) - S(x + 1)
