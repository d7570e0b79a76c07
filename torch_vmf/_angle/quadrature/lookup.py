"""Searching one table for each row. Entries and values run along the first axis."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from ..._ops.batching import mapped_first
from ..._ops.core import Op, Scalars

_MANY_VALUES = 4096  # From here on, bisection by whole tensors beats a CPU's `searchsorted`.


def search(table: Tensor, values: Tensor) -> Tensor:
    """For each value, the last of its row's ascending entries below it, short of the very last."""
    return Search.apply(table.detach(), values.detach())


class RowsLastOp(Op):
    """Its tensors have their rows from axis `rows_from` on, and vmap's axis becomes the first."""

    rows_from: ClassVar[int] = 1

    @classmethod
    def vmap(cls, info: Any, axes: Any, *args: Any) -> tuple[Any, int]:
        count, size = len(cls.event_ranks), info.batch_size
        pairs = zip(args[:count], axes, strict=False)
        mapped = [mapped_first(arg, axis, size).movedim(0, cls.rows_from) for arg, axis in pairs]
        return cls.registered(*mapped, *args[count:]), cls.rows_from


class Search(RowsLastOp, name="_angle_quadrature_lookup_Search"):
    table: Scalars
    values: Scalars

    def forward(self) -> Tensor:
        table, values = self.table, self.values
        if table.is_cpu and table[0].numel() == 1 and values.numel() > _MANY_VALUES:
            return _bisect(table.flatten(), values.flatten()).view(values.shape)
        by_row = (tensor.movedim(0, -1).contiguous() for tensor in (table[1:-1], values))
        return torch.searchsorted(*by_row).movedim(-1, 0).contiguous()

    def fake(self) -> Tensor:
        return self.values.new_empty(self.values.shape, dtype=torch.int64)


def _bisect(entries: Tensor, values: Tensor) -> Tensor:
    """Without the branches that a CPU mispredicts in `searchsorted`."""
    index, count = torch.zeros_like(values, dtype=torch.int32), len(entries) - 1
    while half := count // 2:
        index.add_(entries[half:].index_select(0, index) < values, alpha=half)
        count -= half
    return index.long()
