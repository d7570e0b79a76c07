"""Root finding, rejection sampling, and the remainder of Stirling's formula."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Generator, Tensor

from .._backends.primitives import Real, any_true, where
from .._tensors.chunks import rows_per_chunk
from .._tensors.precision import constant, float64_device
from .._tensors.stop_gradient import stop_gradient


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
        x, low, high = bracketed_step(x, low, high, stop_gradient(step), settled)
        if not any_true(~(settled | x.isnan())):
            break
    return stop_gradient(x)


_TWISTER_WORDS = slice(3, 3 + 624)  # where torch keeps the Mersenne twister in a CPU state


def seeded_generator(seed: Tensor) -> Generator:
    """A generator for `in_float64`, whose stream depends on every bit of the seed."""
    generator = torch.Generator(float64_device(seed)).manual_seed(int(seed))
    if generator.device.type == "cpu":  # There, `manual_seed` keeps only the low 32 bits.
        state = generator.get_state()
        words = state.numpy().view(np.uint64)[_TWISTER_WORDS]
        words[:] = np.random.PCG64(int(seed) % 2**64).random_raw(len(words)) >> np.uint64(32)
        generator.set_state(state)
    return generator


Proposal = Callable[[Tensor], tuple[Tensor, Tensor]]

_MOST_PROPOSALS = 2**13  # Where 1% pass, as for Bingham at d = 7,000, all fail once in 2^118.


def parameter_index(batch: torch.Size, shape: Sequence[int], device: torch.device) -> Tensor:
    """For each sample of this shape, flattened, the flat index of its parameter in the batch."""
    return torch.arange(batch.numel(), device=device).view(batch).expand(shape).flatten()


def positions_in_chunks(index: Tensor, entries: int) -> Iterator[Tensor]:
    """The positions in `index`, in chunks, if each puts this many entries in a temporary."""
    size = rows_per_chunk(16 * entries, index.device)
    return filter(len, torch.arange(len(index), device=index.device).split(size))


def first_accepted(propose: Proposal, index: Tensor, out: Tensor, entries: int = 0) -> Tensor:
    """Fill row i of `out` with a sample for the parameter `index[i]`.

    `propose(index)` makes a proposal for each entry, and returns the accepted points and their
    ascending positions. One proposal takes `entries` of scratch, by default as many as a sample.
    Rows that keep failing get more proposals in a round, so there are few rounds. Those
    that never pass are NaN.
    """
    entries = entries or out.shape[1:].numel()
    most = rows_per_chunk(16 * entries, index.device)
    for pending in positions_in_chunks(index, entries):
        tries, made = 1, 0
        while len(pending) and made < _MOST_PROPOSALS:
            points, accepted = propose(index[pending].repeat_interleave(tries))
            served, counts = (accepted // tries).unique_consecutive(return_counts=True)
            out[pending[served]] = points[counts.cumsum(0) - counts]
            pending = pending[torch.ones_like(pending, dtype=torch.bool).index_fill_(0, served, 0)]
            tries, made = min(2 * tries, most // max(1, len(pending))), made + tries
        out.index_fill_(0, pending, math.nan)
    return out


# S(x) is the sum of these over x, x^3, x^5 ... That is exact from x = 12 in float64.
STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_EXACT_FROM = 12


def stirling_remainder(x: Tensor, least: float) -> Tensor:
    """S at x >= least > 0. Small arguments recur up to where the series is exact."""
    shifts = max(0, math.ceil(_EXACT_FROM - least))
    exponents = constant(range(-1, -2 * len(STIRLING), -2), x)
    result = (constant(STIRLING, x) * ((x + shifts).log().unsqueeze(-1) * exponents).exp()).sum(-1)
    low = x.unsqueeze(-1) + torch.arange(shifts, dtype=x.dtype, device=x.device)
    return result + ((low + 0.5) * torch.log1p(1 / low) - 1).sum(-1)  # S(x) - S(x + 1)
