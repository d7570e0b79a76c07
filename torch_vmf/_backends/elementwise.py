"""A formula as one kernel over tensors that broadcast, on any back end."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._tensors.chunks import chunks, distinct
from .._tensors.geometry import broadcast_shape
from .._tensors.precision import to_widest, widest_dtype
from .binding import Choices
from .choice import with_kernels
from .fusion import evaluate
from .operands import Form, batch_of, joint_batch
from .tables import Table


class Field(NamedTuple):
    """One argument or result of a formula, as part of a tensor."""

    tensor: int
    offset: int  # in entries
    form: Form


class Elementwise:
    """Calling this maps `formula(*entries, *constants)`, which returns a tuple, over tensors.

    Entries come in the widest dtype. The results are new tensors of the broadcast shape.

    Args:
        formula: see `primitives`.
        constants: tables and ints.
        dtype: of the results.
        picks: the places in the formula's tuple of the results that are wanted.
        stacked: whether the results come as one table: see `new_table`.
        columns: for each tensor that is such a table, which of its columns the formula takes.
        packed: whether the formula takes its entries as one tuple, as suits a matrix.
        is_random: whether the last tensor is a seed: see `draw`.
        choices: names for binding to replace.
        cost: roughly, nanoseconds for each entry on a CPU.
    """

    def __init__(
        self,
        formula: Callable[..., Any],
        constants: Sequence[Table | int],
        dtype: torch.dtype,
        *,
        picks: Sequence[int] = (0,),
        stacked: bool = False,
        columns: Sequence[Sequence[int] | None] = (),
        packed: bool = False,
        is_random: bool = False,
        choices: Choices = (),
        cost: float = 10,
    ) -> None:
        self.formula, self.constants, self.dtype = formula, tuple(constants), dtype
        self.picks, self.stacked, self.columns = tuple(picks), stacked, dict(enumerate(columns))
        self.packed, self.is_random, self.choices, self.cost = packed, is_random, choices, cost

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        return run(tensors[0], self, tensors)

    def new_results(self, like: Tensor, shape: Sequence[int]) -> list[Tensor]:
        if self.stacked:
            return [new_table(like, shape, len(self.picks), self.dtype)]
        return [like.new_empty(shape, dtype=self.dtype) for _ in self.picks]

    def fields(self, forms: Sequence[Form]) -> tuple[torch.Size, list[Field], list[Field]]:
        """The broadcast shape, the arguments and the results, whose tensors follow the others."""
        given = []
        for index, form in enumerate(forms[: len(forms) - self.is_random]):
            if (columns := self.columns.get(index)) is None:
                given.append(Field(index, 0, form))
            else:
                given += [Field(index, n * form.strides[-1], batch_of(form)) for n in columns]
        shape = joint_batch(*(field.form for field in given))
        flat, first = Form(torch.Size([shape.numel()]), (1,), self.dtype), len(forms)
        results = [
            Field(first, n * shape.numel(), flat) if self.stacked else Field(first + n, 0, flat)
            for n in range(len(self.picks))
        ]
        return shape, given, results


def new_table(like: Tensor, shape: Sequence[int], count: int, dtype: torch.dtype) -> Tensor:
    """Of shape (*shape, count), as vmap needs, but with each column contiguous."""
    strides, size = [], 1
    for length in reversed(shape):
        strides.append(size)
        size *= length
    return like.new_empty_strided((*shape, count), (*reversed(strides), size), dtype=dtype)


# The scratch of a formula grows with its nodes and coefficients, as its cost does.
_SCRATCH_BYTES_PER_NANOSECOND = 64


@with_kernels("numba", "triton")
def run(like: Tensor, job: Elementwise, tensors: Sequence[Tensor]) -> list[Tensor]:
    given = []
    for index, tensor in enumerate(tensors):
        columns = job.columns.get(index)
        given += [tensor] if columns is None else [tensor[..., n] for n in columns]
    shape = functools.reduce(broadcast_shape, [tensor.shape for tensor in given])
    call = job.formula, job.constants, job.choices, job.picks, job.packed
    if torch.onnx.is_in_onnx_export():  # There, writing to a table would fix the batch's size.
        # Each step at rank 0 would take several nodes: see `onnx`.
        values = evaluate([to_widest(torch.atleast_1d(x)) for x in given], *call)
        picked = [value.to(job.dtype).expand(1, *shape)[0] for value in values]
        return [torch.stack(picked, -1)] if job.stacked else picked
    results = job.new_results(like, shape)
    targets = results[0].unbind(-1) if job.stacked else results
    for chunk in chunks(shape, _SCRATCH_BYTES_PER_NANOSECOND * job.cost, like):
        entries = [to_widest(distinct(tensor.expand(shape)[chunk])) for tensor in given]
        for target, value in zip(targets, evaluate(entries, *call), strict=True):
            target[chunk] = value
    return results


@with_kernels("numba", "triton", when=lambda like, *_: widest_dtype(like.device) == torch.float64)
def draw(
    like: Tensor, job: Elementwise, tensors: Sequence[Tensor], portable: Callable[[], Tensor]
) -> Tensor:
    """The table of a random job. Plain torch cannot run one, and calls `portable` instead.

    After its entries, the formula takes the seed and their index, as integers. Its global
    `four_uniforms(seed, index, round)` is bound to the back end's, which gives values in (0, 1].
    """
    return portable()
