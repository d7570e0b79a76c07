"""1 - cos of the angle between rows of any length, accurate for small angles.

Paired rows use their chord. N rows against M take one matrix product, and memory of order N M.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._geometry import broadcast_shape, contract, is_pairwise
from ..._precision import cast, precise_dtype, result_dtype, rounds_products
from ..._torch_internals import can_read_values
from ..core import Gradients, Needs, Op, Scalars, Vectors
from ..direction import Length, Scale
from . import portable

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
        return portable.versine(self.first, self.second, self.dtype)

    def fake(self) -> Tensor:
        return self.empty(dtype=self.dtype)

    def pullback(self, grad: Tensor, needs: Needs) -> Gradients:
        return self._each_side(needs, lambda x, y: portable.pull_back(grad, None, x, y, False))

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
        out = portable.backward(pull, radial, moved, fixed, self.natural)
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

    is_short = pull.numel() <= _MOST_FLOAT32_TERMS * moved.shape[:-1].numel()
    if pull.dtype == torch.float32 and is_short and not rounds_products(pull) and _apart(versines):
        length, total = total_in(pull.dtype)
        if _apart(Versine(total, moved, pull.dtype).forward().nan_to_num_(1)):
            return length, total
    return total_in(precise_dtype(pull.device))


def _apart(versines: Tensor | None) -> bool:
    """Whether it is known that no pair of rows is nearly parallel."""
    if versines is None or not can_read_values(versines):
        return False
    least, most = versines.aminmax()
    return bool(least > _NEARLY_PARALLEL and most < 2 - _NEARLY_PARALLEL)
