"""1 - cos of the angle between rows of any length, accurate for small angles.

Paired rows use their chord. N rows against M take one matrix product, and memory of order N M.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .._backends.choice import with_kernels
from .._backends.primitives import Real, rsqrt, where
from .._core.op import Gradients, Needs, Op, Scalars, Vectors
from .._core.rows import Length, Scale
from .._tensors.geometry import (
    across,
    broadcast_shape,
    contract,
    direction_or_zero,
    dot,
    is_pairwise,
    unit,
    unit_and_length,
)
from .._tensors.precision import cast, result_dtype, rounds_products, to_widest, widest_dtype
from .._tensors.torch_internals import can_read_values

# A gradient is the part of a row, or of a sum of rows, across another. Within this versine of a
# pole that part is below a fifth, and float32 would lose its digits. So would a longer sum.
_NEARLY_PARALLEL = 0.02
_MOST_FLOAT32_TERMS = 2**12


def versine(first: Tensor, second: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """In the widest of the three dtypes. It is NaN where a row is zero."""
    return Versine.apply(first, second, result_dtype(first.dtype, second.dtype, dtype))


class Versine(Op, name="versine_Versine"):
    first: Vectors
    second: Vectors
    dtype: torch.dtype

    def forward(self) -> Tensor:
        return compute_versines(self.first, self.second, self.dtype)

    def fake(self) -> Tensor:
        return self.empty(dtype=self.dtype)

    def pullback(self, grad: Tensor, needs: Needs) -> Gradients:
        def gradient(moved: Tensor, fixed: Tensor) -> Tensor:
            (mu, length), towards = direction_or_zero(moved), direction_or_zero(fixed)[0]
            return pull_back(grad, None, mu, length, ~mu.any(-1, keepdim=True), towards, False)

        return self._each_side(needs, gradient)

    def fused_pullback(self, grad: Tensor, needs: Needs) -> Gradients:
        return self._each_side(
            needs, lambda x, y: VersineBackward.apply(grad, None, x, y, None, False)
        )

    def _each_side(self, needs: Needs, gradient: Callable[..., Tensor]) -> Gradients:
        return (
            gradient(self.first, self.second) if needs[0] else None,
            gradient(self.second, self.first) if needs[1] else None,
        )


class VersineBackward(Op, name="versine_VersineBackward"):
    """`pull` times the versine's gradient in `moved`, plus `radial` times the direction of `moved`.

    With `natural`, the first term is not divided by the length of `moved`, and zero is a valid row.
    The `versines`, if they are given, may show that all pairs need no float64.
    """

    pull: Scalars
    radial: Scalars | None
    moved: Vectors
    fixed: Vectors
    versines: Scalars | None
    natural: bool

    def forward(self) -> Tensor:
        pull, radial, moved, fixed = self.pull, self.radial, self.moved, self.fixed
        shape = broadcast_shape(moved.shape[:-1], fixed.shape[:-1])
        if pull.shape != shape:
            pull = pull.sum_to_size(shape)
            radial = None if radial is None else radial.sum_to_size(shape)
        if is_pairwise(moved.shape, fixed.shape):
            pull, fixed = _resultant(pull, moved, fixed, self.versines)
            radial = None if radial is None else radial.sum_to_size(pull.shape)
        out = versine_backward(pull, radial, moved, fixed, self.natural)
        out = out if out.shape == moved.shape else out.sum_to_size(moved.shape)
        return cast(out, self.pull.dtype)

    def fake(self) -> Tensor:
        return self.pull.new_empty(self.moved.shape)


def _resultant(
    pull: Tensor, moved: Tensor, fixed: Tensor, versines: Tensor | None
) -> tuple[Tensor, Tensor]:
    """One pull and one vector for each moved row: the gradient is linear in the directions."""

    def total_in(dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        directions = (
            Scale(cast(fixed, dtype), pull.new_ones(()), True).forward().nan_to_num_(0, 0, 0)
        )
        total = contract(cast(pull, dtype).unsqueeze(-1), directions, moved.shape)
        return cast(Length(total).forward(), dtype), total

    if pull.dtype == torch.float32 and not rounds_products(pull):
        if has_half_precision(moved, fixed):
            return total_in(pull.dtype)
        if pull.numel() <= _MOST_FLOAT32_TERMS * moved.shape[:-1].numel() and _apart(versines):
            length, total = total_in(pull.dtype)
            if _apart(Versine(total, moved, pull.dtype).forward().nan_to_num_(1)):
                return length, total
    return total_in(widest_dtype(pull.device))


def has_half_precision(first: Tensor, second: Tensor) -> bool:
    """Then rounding has turned the rows by far more than a float32 product errs."""
    return first.itemsize == 2 or second.itemsize == 2


def _apart(versines: Tensor | None) -> bool:
    """Whether it is known that no pair of rows is nearly parallel."""
    if versines is None or not can_read_values(versines):
        return False
    least, most = versines.aminmax()
    return bool(least > _NEARLY_PARALLEL and most < 2 - _NEARLY_PARALLEL)


def over_length(squares: Real) -> Real:
    """1 / length, and 0 for a row of zeros."""
    return where(squares == 0, 0.0, rsqrt(squares))


def factors(
    pull: Real, radial: Real, cosine: Real, over_x: Real, over_y: Real, natural: int
) -> tuple[Real, Real]:
    """a and b, such that `VersineBackward` is a x + b y, from the reciprocals of their lengths."""
    if not natural:
        pull = pull * over_x
    return (pull * cosine + radial) * over_x, -pull * over_y


@with_kernels("numba", "triton")
def compute_versines(first: Tensor, second: Tensor, dtype: torch.dtype) -> Tensor:
    first, second = unit(first), unit(second)
    if is_pairwise(first.shape, second.shape):
        result = dot(first, second).neg_().add_(1).clamp_(0, 2)
    else:
        result = (first - second).square_().sum(-1) / 2
    return result.to(dtype).contiguous()


@with_kernels("numba", "triton")
def versine_backward(
    pull: Tensor, radial: Tensor | None, moved: Tensor, fixed: Tensor, natural: bool
) -> Tensor:
    moved_rows, towards = unit_and_length(moved), unit(fixed).nan_to_num_(0, 0, 0)
    return pull_back(pull, radial, *moved_rows, towards, natural).to(pull.dtype).contiguous()


def pull_back(
    pull: Tensor,
    radial: Tensor | None,
    mu: Tensor,
    length: Tensor,
    is_bad: Tensor,
    towards: Tensor,
    natural: bool,
) -> Tensor:
    """It can be differentiated. A row with no direction adds nothing, and gets NaN if pulled."""
    result = across(contract(-to_widest(pull).unsqueeze(-1), towards, mu.shape), mu)
    if radial is not None:
        result = result.addcmul(to_widest(radial).unsqueeze(-1).sum_to_size(length.shape), mu)
    if natural:
        return result
    return result / length.masked_fill(is_bad & result.any(-1, keepdim=True), torch.nan)
