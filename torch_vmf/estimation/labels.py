"""The classes of labelled rows, and the sums of each class's directions from one pass."""

import math
import numbers
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._backends.choice import with_kernels
from .._core.op import Gradients, Matrices, Needs, Op, Vectors
from .._core.rows import Length, Scale
from .._symmetric.versine import VersineBackward
from .._tensors.chunks import chunks
from .._tensors.precision import UNIT_LENGTH_TOLERANCE, cast, result_dtype, to_widest
from .._tensors.torch_internals import is_plain
from .data import ArrayLike, Shard, refuse
from .products import Chunk, lengths
from .sparse import SparseRows

# A class's row of a table holds the weighted sum of its directions, and then: the sums of the
# weights and of their squares, a count of bad rows with weight, and one of rows not of unit length.
TALLIES = 4


class Labels(NamedTuple):
    values: Tensor  # (n,); one that is outside the classes is in none
    classes: int

    def of(self, rows: slice) -> "Labels":
        return Labels(self.values[rows], self.classes)


def read_labels(data: ArrayLike, classes: int | None, shard: Shard, checks: bool) -> Labels:
    x, ranks = shard.x, shard.ranks
    with ranks.failing_together():
        values = _as_integers(data).to(x.device)
        if values.shape != x.shape[:1]:
            raise ValueError(
                f"labels must have shape (n,) for the {len(x)} rows of x, "
                f"but has {tuple(values.shape)}"
            )
        is_whole = isinstance(classes, (numbers.Integral, torch.SymInt))
        if classes is not None and (not is_whole or classes < 0):
            raise ValueError(f"classes must be a whole number, but is {classes!r}")
    if classes is None:
        classes = max(0, *ranks.gather(int(values.max()) + 1 if len(values) else 0))
    if checks:
        with ranks.failing_together():
            _refuse_outside(values, classes)
    return Labels(values, classes)


def _refuse_outside(labels: Tensor, classes: int) -> None:
    message = f"labels must be from 0 to {classes - 1}"
    if not is_plain(labels):
        refuse(((labels < 0) | (labels >= classes)).any(), message)
    elif len(labels):
        for label in map(int, labels.aminmax()):
            if not 0 <= label < classes:
                raise ValueError(f"{message}, but one is {label}")


def _as_integers(data: ArrayLike) -> Tensor:
    if isinstance(data, Tensor):
        if not (data.is_floating_point() or data.is_complex()):
            return data.long()
    elif (data := np.asarray(data)).dtype.kind in "biu" or not data.size:
        return torch.from_numpy(data.astype(np.int64))
    raise ValueError(
        f"labels must be integers, not {data.dtype}. Number the classes with "
        "numpy.unique(labels, return_inverse=True)."
    )


def class_table(x: Chunk, weights: Tensor, labels: Labels) -> Tensor:
    """Of shape (classes, ..., d + TALLIES), for rows (n, ..., d) and precise weights (n, ...)."""
    if isinstance(x, SparseRows):
        members = weights.reshape(len(x), -1).unbind(1)
        table = torch.stack([_sparse_table(x[:], member, labels) for member in members], 1)
        return table.reshape(labels.classes, *weights.shape[1:], table.shape[-1])
    return SumByLabel.apply(x.movedim(0, -2), weights.movedim(0, -1), *labels).movedim(-2, 0)


def of_each_row(values: Tensor, labels: Labels) -> Tensor:
    """The entry of `values` (classes, ...) for each row's class, and zeros for a row in none."""
    padded, places = torch.cat([values, values.new_zeros(1, *values.shape[1:])]), _places(*labels)
    return padded.index_select(0, places.flatten()).view(*places.shape, *values.shape[1:])


def sum_by_class(values: Tensor, labels: Labels) -> Tensor:
    """From values (n, ...), sums (classes, ...)."""
    sums = values.new_zeros(labels.classes + 1, *values.shape[1:])
    return sums.index_add(0, _places(*labels), values)[:-1]


def _places(labels: Tensor, classes: int) -> Tensor:
    """Rows in no class go to one more, after the last."""
    return labels.masked_fill((labels < 0) | (labels >= classes), classes)


class SumByLabel(Op, name="SumByLabel"):
    """The table (classes, d + TALLIES) of rows (n, d). A bad row or weight adds only to counts."""

    x: Matrices
    weights: Vectors
    labels: Vectors
    classes: int

    def forward(self) -> Tensor:
        (x, weights, labels), batch = self._broadcast(), self.batch_shape()
        flat = x.flatten(0, -2), weights.flatten(), labels.flatten()
        table = sum_by_label(*flat, math.prod(batch) * self.classes)
        return table.view(*batch, self.classes, table.shape[-1])

    def fake(self) -> Tensor:
        return self.empty(self.classes, self.x.shape[-1] + TALLIES, dtype=self.weights.dtype)

    def pullback(self, grad: Tensor, needs: Needs) -> Gradients:
        x, weights, labels = self._broadcast()
        dim, weights = x.shape[-1], weights.nan_to_num(0)
        grad = of_each_row(grad.flatten(0, -2), Labels(labels, math.prod(grad.shape[:-1])))
        grad_x, grad_weights = Scale(x, weights, True).pullback(grad[..., :dim], needs)
        if grad_weights is not None:
            grad_weights = grad_weights + grad[..., dim] + 2 * weights * grad[..., dim + 1]
        return grad_x, grad_weights

    def fused_pullback(self, grad: Tensor, needs: Needs) -> Gradients:
        """A row's term of the loss is linear in its direction, as a versine is."""
        if needs[1]:
            return self.pullback(grad, needs)
        x, weights, labels = self._broadcast()
        grad, dtype = grad.flatten(0, -2)[:, : x.shape[-1]], result_dtype(x.dtype)
        rows = Labels(labels, grad.shape[0])
        pull = cast(-weights.nan_to_num(0) * of_each_row(Length.apply(grad), rows), dtype)
        fixed = of_each_row(cast(grad, dtype), rows)
        return (VersineBackward.apply(pull, None, x, fixed, None, False),)

    def _broadcast(self) -> tuple[Tensor, Tensor, Tensor]:
        """With labels that count through the classes of all the batch's members."""
        batch, labels = self.batch_shape(), self.labels
        shape = *batch, self.x.shape[-2]
        if batch:
            first = self.classes * torch.arange(math.prod(batch), device=labels.device)
            is_outside = (labels < 0) | (labels >= self.classes)
            labels = torch.where(is_outside, -1, labels + first.view(*batch, 1))
        return self.x.expand(*shape, -1), self.weights.expand(shape), labels


@with_kernels("numba")
def sum_by_label(x: Tensor, weights: Tensor, labels: Tensor, classes: int) -> Tensor:
    table, places = weights.new_zeros(classes + 1, x.shape[-1] + TALLIES), _places(labels, classes)
    for rows in chunks(labels.shape, 32 * x.shape[-1], x):
        chunk = to_widest(x[rows])
        factors, tallies = _terms(lengths(chunk), weights[rows])
        directions = (factors[:, None] * chunk).nan_to_num_(0)
        table.index_add_(0, places[rows], torch.cat([directions, tallies], -1))
    return table[:-1]


def _sparse_table(x: SparseRows, weights: Tensor, labels: Labels) -> Tensor:
    (factors, tallies), rows = _terms(lengths(x), weights), x.entry_rows()
    entries = factors[rows] * to_widest(x.values).nan_to_num(0, 0, 0)
    sums = entries.new_zeros(labels.classes + 1, x.width)
    sums = sums.index_put((_places(*labels)[rows], x.columns), entries, accumulate=True)
    return torch.cat([sums[:-1], sum_by_class(tallies, labels)], -1)


def _terms(row_lengths: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """What each row is multiplied by, and what it adds to the tallies."""
    is_good = (row_lengths > 0) & (row_lengths < math.inf) & ~weights.isnan()
    counts = ~is_good & (weights != 0), ~((row_lengths - 1).abs() <= UNIT_LENGTH_TOLERANCE)
    weights = weights.where(is_good, 0)
    tallies = torch.stack([weights, weights.square(), *(c.to(weights.dtype) for c in counts)], -1)
    return weights / row_lengths.where(is_good, 1), tallies
