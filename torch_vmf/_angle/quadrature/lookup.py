"""Searching one table for each row. Entries and values run along the first axis."""

from typing import Any

import torch
from torch import Tensor

from ..._ops.batching import mapped_first
from ..._ops.core import Op

_MANY_VALUES = 4096  # From here on, bisection by whole tensors beats a CPU's `searchsorted`.


def search(table: Tensor, values: Tensor) -> Tensor:
    """For each value, the last of its row's ascending entries below it, short of the very last."""
    return Search.apply(table.detach(), values.detach())


def map_as_rows(op: type[Op], info: Any, axes: Any, args: Any, place: int) -> tuple[Any, int]:
    """The vmap rule for tensors whose rows begin at axis `place`: vmap's becomes the first."""
    count = len(op.event_ranks)
    pairs = zip(args[:count], axes, strict=False)
    mapped = [mapped_first(arg, axis, info.batch_size).movedim(0, place) for arg, axis in pairs]
    return op.registered(*mapped, *args[count:]), place


class Search(Op):
    name = "_angle_quadrature_lookup_Search"
    schema = "(Tensor table, Tensor values) -> Tensor"
    event_ranks = 0, 0

    @staticmethod
    def forward(table: Tensor, values: Tensor) -> Tensor:
        if table.is_cpu and table[0].numel() == 1 and values.numel() > _MANY_VALUES:
            return _bisect(table.flatten(), values.flatten()).view(values.shape)
        by_row = (tensor.movedim(0, -1).contiguous() for tensor in (table[1:-1], values))
        return torch.searchsorted(*by_row).movedim(-1, 0).contiguous()

    @staticmethod
    def fake(table: Tensor, values: Tensor) -> Tensor:
        return values.new_empty(values.shape, dtype=torch.int64)

    @classmethod
    def vmap(cls, info: Any, axes: Any, *args: Any) -> tuple[Tensor, int]:
        return map_as_rows(cls, info, axes, args, 1)


def _bisect(entries: Tensor, values: Tensor) -> Tensor:
    """Without the branches that a CPU mispredicts in `searchsorted`."""
    index, count = torch.zeros_like(values, dtype=torch.int32), len(entries) - 1
    while half := count // 2:
        index.add_(entries[half:].index_select(0, index) < values, alpha=half)
        count -= half
    return index.long()
