"""Bad rows, such as padding, give NaN in their own place and do not reach other rows' gradients.

Autograd multiplies a cotangent of zero by NaN, and then sums over rows. So bad rows are replaced by
harmless ones on the way in, and their results become NaN on the way out.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._geometry import row_dot
from .._precision import least_square
from .._torch_internals import can_read_values
from .core import Gradients, Needs, Op, Scalars, scale_gradient


class Masked(NamedTuple):
    """Harmless values, and which rows of the batch are the given ones. None stands for all."""

    values: Tensor
    is_valid: Tensor | None


def finite_rows(rows: Tensor, event_rank: int) -> Masked:
    """A row, which spans the last `event_rank` axes, is bad unless all of it is finite."""
    if can_read_values(rows) and rows.detach().sum().isfinite():
        return Masked(rows, None)
    return Masked(rows.nan_to_num(0, 0, 0), rows.isfinite().flatten(-event_rank).all(-1))


def replace_rows(rows: Tensor, is_valid: Tensor, event_rank: int, fill: float) -> Masked:
    if can_read_values(is_valid) and is_valid.all():
        return Masked(rows, None)
    return Masked(rows.where(is_valid[(..., *[None] * event_rank)], fill), is_valid)


def directions(vectors: Tensor) -> Masked:
    """Unit vectors. One that is zero or not finite is bad."""
    square = row_dot(vectors, vectors)
    has_length = (square > least_square(square.dtype)) & (square < math.inf)
    vectors, is_valid = replace_rows(vectors, has_length[..., 0], event_rank=1, fill=1)
    if is_valid is not None:
        square = row_dot(vectors, vectors)
    return Masked(vectors * square.rsqrt(), is_valid)


def all_of(*masks: Tensor | None) -> Tensor | None:
    joint = None
    for mask in masks:
        if mask is not None:
            joint = mask if joint is None else joint & mask
    return joint


def nan_unless(result: Tensor, *masks: Tensor | None, event_rank: int = 0) -> Tensor:
    """NaN in the rows where a mask is false."""
    mask = all_of(*masks)
    return result if mask is None else NanUnless.apply(result, mask[(..., *[None] * event_rank)])


class NanUnless(Op, name="masking_NanUnless"):
    result: Scalars
    is_valid: Scalars

    def forward(self) -> Tensor:
        return self.result.where(self.is_valid, math.nan).contiguous()

    def pullback(self, grad: Tensor, needs: Needs) -> Gradients:
        return (scale_gradient(grad, torch.where(self.is_valid, 1.0, math.nan)),)
