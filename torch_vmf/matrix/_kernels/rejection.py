"""The loop that every rejection sampler here runs."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

_SCRATCH_ENTRIES = 2**20


def owners(natural: Tensor, shape: list[int]) -> Tensor:
    """For each sample, the flat index of the parameter that it is drawn from."""
    batch = natural.shape[:-2]
    return torch.arange(batch.numel(), device=natural.device).view(batch).expand(shape).flatten()


def chunks(owner: Tensor, scratch_shape: torch.Size) -> Iterator[Tensor]:
    """The positions in `owner`, as many at a time as there is room for."""
    return filter(len, torch.arange(len(owner), device=owner.device).split(_room(scratch_shape)))


def first_accepted(
    propose: Callable[[Tensor], tuple[Tensor, Tensor]],
    owner: Tensor,
    event_shape: torch.Size,
    scratch_shape: torch.Size | None = None,
) -> Tensor:
    """A sample for each owner. `propose(owners)` gives the accepted points and their positions.

    One proposal takes memory of `scratch_shape`, by default its own.
    """
    scratch_shape = scratch_shape or event_shape
    samples = owner.new_empty((len(owner), *event_shape), dtype=torch.float64)
    for pending in chunks(owner, scratch_shape):
        tries = 1
        while len(pending):
            points, accepted = propose(owner[pending].repeat_interleave(tries))
            served, counts = (accepted // tries).unique_consecutive(return_counts=True)
            samples[pending[served]] = points[counts.cumsum(0) - counts]
            pending = pending[torch.ones_like(pending, dtype=torch.bool).index_fill_(0, served, 0)]
            tries = min(2 * tries, _room(scratch_shape) // max(1, len(pending)))
    return samples


def _room(shape: torch.Size) -> int:
    return max(1, _SCRATCH_ENTRIES // shape.numel())
