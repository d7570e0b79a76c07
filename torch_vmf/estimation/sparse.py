"""SciPy's and torch's sparse matrices, as compressed rows that share their memory."""

import sys
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor


def is_sparse(data: object) -> bool:
    """Whether this is a sparse matrix. One from SciPy implies that SciPy has been imported."""
    if isinstance(data, Tensor):
        return data.layout != torch.strided
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(data)


@dataclass(frozen=True)
class SparseRows:
    """A matrix in CSR form, with the few members of a tensor that reading it in chunks needs.

    Row i has the entries `offsets[i]` to `offsets[i + 1]`. Its columns may come in any order, and
    entries of one column add up. Torch's own CSR tensors allow neither, and cannot be sliced.
    """

    offsets: Tensor
    columns: Tensor
    values: Tensor
    width: int

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: slice | Tensor) -> Self:
        entries: slice | Tensor
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(len(self))
            offsets = self.offsets[start : stop + 1]
            entries, offsets = slice(int(offsets[0]), int(offsets[-1])), offsets - offsets[0]
        else:
            sizes = self.offsets[rows + 1] - self.offsets[rows]
            offsets = torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
            entries = (self.offsets[rows] - offsets[:-1]).repeat_interleave(sizes)
            entries += torch.arange(len(entries), device=self.device)
        return type(self)(offsets, self.columns[entries], self.values[entries], self.width)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self), self.width))

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        return self.values.device

    def detach(self) -> Self:
        return replace(self, values=self.values.detach())

    def to(self, target: Any) -> Self:
        """In another dtype, or on another device."""
        values = self.values.to(target)
        offsets, columns = self.offsets.to(values.device), self.columns.to(values.device)
        return type(self)(offsets, columns, values, self.width)

    def to_dense(self) -> Tensor:
        places = self.entry_rows(), self.columns
        return self.values.new_zeros(self.shape).index_put_(places, self.values, accumulate=True)

    def entry_rows(self) -> Tensor:
        """The row of each entry."""
        return torch.repeat_interleave(self.offsets.diff().long())

    def check_indices(self) -> None:
        """Neither library does by default, and the kernels would follow them out of bounds."""
        ordered = self.offsets[0] == 0 and (self.offsets.diff() >= 0).all()
        if not ordered or not self.offsets[-1] <= len(self.columns) == len(self.values):
            raise ValueError("x is a damaged sparse matrix: its row offsets do not fit its entries")
        if len(columns := self.columns[: self.offsets[-1]]):
            first, last = columns.aminmax()
            if first < 0 or last >= self.width:
                raise ValueError("x is a damaged sparse matrix: a column index is out of range")


def without_empty_columns(*parts: SparseRows) -> tuple[Tensor, list[SparseRows]]:
    """The columns that any part uses, and the parts in those, with one more that stays empty."""
    entries = [part.columns[: part.offsets[-1]] for part in parts]
    used, columns = torch.cat(entries).unique(return_inverse=True)
    return used.long(), [
        SparseRows(part.offsets, own, part.values[: len(own)], len(used) + 1)
        for part, own in zip(parts, columns.split(list(map(len, entries))), strict=True)
    ]
