"""The versine and its backward pass in plain torch."""

import torch
from torch import Tensor

from ..._geometry import across, contract, direction_or_zero, dot, is_pairwise, unit
from ..._precision import upcast
from ..._runtime.backends import with_kernels


@with_kernels("numba", "triton")
def versine(first: Tensor, second: Tensor, dtype: torch.dtype) -> Tensor:
    first, second = unit(first), unit(second)
    if is_pairwise(first.shape, second.shape):
        result = dot(first, second).neg_().add_(1).clamp_(0, 2)
    else:
        result = (first - second).square_().sum(-1) / 2
    return result.to(dtype).contiguous()


@with_kernels("numba", "triton")
def backward(
    pull: Tensor, radial: Tensor | None, moved: Tensor, fixed: Tensor, natural: bool
) -> Tensor:
    return pull_back(pull, radial, moved, fixed, natural).to(pull.dtype).contiguous()


def pull_back(
    pull: Tensor, radial: Tensor | None, moved: Tensor, fixed: Tensor, natural: bool
) -> Tensor:
    """It can be differentiated. A row with no direction adds nothing, and gets NaN if pulled."""
    (mu, length), pull = direction_or_zero(moved), upcast(pull).unsqueeze(-1)
    result = -across(contract(pull, direction_or_zero(fixed)[0], moved.shape), mu)
    if radial is not None:
        result = result + upcast(radial).unsqueeze(-1).sum_to_size(length.shape) * mu
    if natural:
        return result
    lacks = (mu == 0).all(-1, keepdim=True) & (result != 0).any(-1, keepdim=True)
    return result * (torch.where(lacks, torch.nan, 1.0) / length)
