"""The rejection loop of the samplers that have no kernel."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .._runtime.chunks import rows_per_chunk

Proposal = Callable[[Tensor], tuple[Tensor, Tensor]]

_MOST_PROPOSALS = 2**13  # Where 1% pass, as for Bingham at d = 7,000, all fail once in 2^118.


def parameter_index(batch: torch.Size, shape: Sequence[int], device: torch.device) -> Tensor:
    """For each sample of this shape, flattened, the flat index of its parameter in the batch."""
    return torch.arange(batch.numel(), device=device).view(batch).expand(shape).flatten()


def chunks(index: Tensor, entries: int) -> Iterator[Tensor]:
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
    for pending in chunks(index, entries):
        tries, made = 1, 0
        while len(pending) and made < _MOST_PROPOSALS:
            points, accepted = propose(index[pending].repeat_interleave(tries))
            served, counts = (accepted // tries).unique_consecutive(return_counts=True)
            out[pending[served]] = points[counts.cumsum(0) - counts]
            pending = pending[torch.ones_like(pending, dtype=torch.bool).index_fill_(0, served, 0)]
            tries, made = min(2 * tries, most // max(1, len(pending))), made + tries
        out.index_fill_(0, pending, math.nan)
    return out
