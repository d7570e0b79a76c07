"""The one root finder: Newton's method, kept inside a bracket."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._runtime.primitives import Real, any_true, where
from .._stop_gradient import stop_gradient


def bracketed_step(
    x: Real, low: Real, high: Real, step: Real, settled: Real
) -> tuple[Real, Real, Real]:
    """The next point and bracket. `step` points at the root; if it leaves the bracket, bisect.

    It is a formula, so kernels take the same step.
    """
    low, high = where(step > 0, x, low), where(step < 0, x, high)
    following = x + step
    leaves = (following < low) | (following > high)  # NaN stays NaN.
    return where(leaves, where(settled, x, (low + high) / 2), following), low, high


@torch.no_grad()
def find_root(
    newton: Callable[[Tensor], tuple[Tensor, Tensor]],
    start: Tensor,
    most_steps: int,
    low: Tensor | float = -math.inf,
    high: Tensor | float = math.inf,
) -> Tensor:
    """The root of a monotone function, for each entry of `start`. It is not differentiated.

    `newton(x)` gives the step -f(x) / f'(x), and whether that step is small enough to be the last.
    Where stopping early would mean waiting for a device, it takes all `most_steps`.
    """
    x, low, high = start, torch.zeros_like(start) + low, torch.zeros_like(start) + high
    for _ in range(most_steps):
        step, settled = newton(x)
        settled = settled | (high - low <= 4 * torch.finfo(x.dtype).eps * x.abs())
        x, low, high = bracketed_step(x, low, high, step, settled)
        if not any_true(~(settled | x.isnan())):
            break
    return stop_gradient(x)
