"""Lengths and directions in plain torch."""

import torch
from torch import Tensor

from ..._geometry import length, unit
from ..._precision import precise_dtype, upcast
from ..._runtime.backends import with_kernels
from ..._runtime.chunks import chunks


@with_kernels("numba", "triton")
def lengths(vector: Tensor) -> Tensor:
    shape = vector.shape[:-1]
    out = vector.new_empty(shape, dtype=precise_dtype(vector.device))
    for chunk in chunks(shape, 24 * vector.shape[-1], vector):
        sizes = length(vector[chunk]).squeeze(-1)
        out[chunk] = torch.where(vector[chunk].isfinite().all(-1), sizes, torch.nan)
    return out


@with_kernels("numba", "triton")
def scale(vector: Tensor, factor: Tensor, normalize: bool) -> Tensor:
    factor = upcast(factor).unsqueeze(-1)
    scaled = unit(vector) * factor if normalize else (vector * factor).masked_fill_(factor == 0, 0)
    return scaled.to(vector.dtype).contiguous()


@with_kernels("numba")
def coordinate_variance(vector: Tensor, along: Tensor, across: Tensor) -> Tensor:
    squares = unit(vector).square()
    # 1 - squares would cancel where the vector is near an axis.
    dominant = squares > 0.75
    others = torch.where(dominant, squares.masked_fill(dominant, 0).sum(-1, True), 1 - squares)
    variance = across.unsqueeze(-1) * others + along.unsqueeze(-1) * squares
    return variance.to(vector.dtype).contiguous()
