"""A formula over tensors in plain torch, a chunk at a time."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._geometry import broadcast_shape
from ..._precision import upcast
from ..._runtime.backends import with_kernels
from ..binding import in_torch
from ..chunks import chunks, distinct
from . import Elementwise

# The scratch of a formula grows with its nodes and coefficients, as its cost does.
_SCRATCH_BYTES_PER_NANOSECOND = 64


@with_kernels("numba", "triton")
def run(like: Tensor, job: Elementwise, tensors: Sequence[Tensor]) -> list[Tensor]:
    given = []
    for index, tensor in enumerate(tensors):
        columns = job.columns.get(index)
        given += [tensor] if columns is None else [tensor[..., n] for n in columns]
    shape = functools.reduce(broadcast_shape, [tensor.shape for tensor in given])
    formula = in_torch(job.formula, job.choices)
    if torch.onnx.is_in_onnx_export():  # There, writing to a table would fix the batch's size.
        # Each step at rank 0 would take several nodes: see `onnx`.
        values = formula(*(upcast(torch.atleast_1d(x)) for x in given), *job.constants)
        picked = [values[pick].to(job.dtype).expand(1, *shape)[0] for pick in job.picks]
        return [torch.stack(picked, -1)] if job.stacked else picked
    results = job.new_results(like, shape)
    targets = results[0].unbind(-1) if job.stacked else results
    for chunk in chunks(shape, _SCRATCH_BYTES_PER_NANOSECOND * job.cost, like):
        entries = [upcast(distinct(tensor.expand(shape)[chunk])) for tensor in given]
        values = formula(*entries, *job.constants)
        for target, pick in zip(targets, job.picks, strict=True):
            target[chunk] = values[pick]
    return results
