"""The loop that both rejection samplers run."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_SCRATCH_ENTRIES = 2**20


def owners(natural: Tensor, shape: list[int]) -> Tensor:
    """For each sample, the flat index of the parameter that it is drawn from."""
    batch = natural.shape[:-2]
    return torch.arange(batch.numel(), device=natural.device).view(batch).expand(shape).flatten()


def first_accepted(
    propose: Callable[[Tensor], tuple[Tensor, Tensor]], owner: Tensor, event_shape: torch.Size
) -> Tensor:
    """A sample for each owner. `propose(owners)` gives the accepted points and their positions."""
    samples = owner.new_empty((len(owner), *event_shape), dtype=torch.float64)
    room = max(1, _SCRATCH_ENTRIES // math.prod(event_shape))
    for pending in torch.arange(len(owner), device=owner.device).split(room):
        tries = 1
        while len(pending):
            points, accepted = propose(owner[pending].repeat_interleave(tries))
            served, counts = (accepted // tries).unique_consecutive(return_counts=True)
            samples[pending[served]] = points[counts.cumsum(0) - counts]
            pending = pending[torch.ones_like(pending, dtype=torch.bool).index_fill_(0, served, 0)]
            tries = min(2 * tries, room // max(1, len(pending)))
    return samples
