"""1 - cos of the angle between rows of any length, accurate for small angles.

Paired rows use their chord. N rows against M take one matrix product, and memory of order N M.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._geometry import broadcast_shape, contract, is_pairwise
from ..._precision import cast, precise_dtype, result_dtype, rounds_products
from ..._runtime.backends import dispatch
from ..core import Gradients, Op
from ..direction import Length, Scale
from ..limits import can_sync
from . import portable

# A gradient is the part of a row, or of a sum of rows, across another. Within this versine of a
# pole that part is below a fifth, and float32 would lose its digits. So would a longer sum.
_NEARLY_PARALLEL = 0.02
_MOST_FLOAT32_TERMS = 2**12


def versine(first: Tensor, second: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """In the widest of the three dtypes. It is NaN where a row is zero."""
    return Versine.apply(first, second, result_dtype(first.dtype, second.dtype, dtype))


def parameter_gradients(
    pull: Tensor,
    slope: Tensor,
    versines: Tensor,
    moved: Tensor,
    fixed: Tensor,
    natural: bool,
    is_needed: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """In a distribution's vector and concentration, from those in the versine and in k.

    A `natural` vector gets both, and its `pull` has been divided by k.
    """
    arguments = pull, slope if natural else None, moved, fixed, versines, natural
    return VersineBackward.apply(*arguments) if is_needed else None, None if natural else slope


class Versine(Op):
    name = "versine_Versine"
    schema = "(Tensor first, Tensor second, ScalarType dtype) -> Tensor"
    event_ranks = 1, 1

    @staticmethod
    def forward(first: Tensor, second: Tensor, dtype: torch.dtype) -> Tensor:
        return dispatch(__name__, "versine", first, first, second, dtype)

    @staticmethod
    def fake(first: Tensor, second: Tensor, dtype: torch.dtype) -> Tensor:
        return first.new_empty(broadcast_shape(first.shape[:-1], second.shape[:-1]), dtype=dtype)

    @staticmethod
    def pullback(
        grad: Tensor, needs: Sequence[bool], first: Tensor, second: Tensor, _: torch.dtype
    ) -> Gradients:
        return (
            portable.pull_back(grad, None, first, second, False) if needs[0] else None,
            portable.pull_back(grad, None, second, first, False) if needs[1] else None,
        )

    @classmethod
    def fused_pullback(
        cls, grad: Tensor, needs: Sequence[bool], first: Tensor, second: Tensor, _: torch.dtype
    ) -> Gradients:
        return (
            VersineBackward.apply(grad, None, first, second, None, False) if needs[0] else None,
            VersineBackward.apply(grad, None, second, first, None, False) if needs[1] else None,
        )


class VersineBackward(Op):
    """`pull` times the versine's gradient in `moved`, plus `radial` times the direction of `moved`.

    With `natural`, the first term is not divided by the length of `moved`, and zero is a valid row.
    The `versines`, if they are given, may show that all pairs need no float64.
    """

    name = "versine_VersineBackward"
    schema = (
        "(Tensor pull, Tensor? radial, Tensor moved, Tensor fixed, Tensor? versines, bool natural)"
        " -> Tensor"
    )
    event_ranks = 0, 0, 1, 1, 0

    @staticmethod
    def forward(
        pull: Tensor,
        radial: Tensor | None,
        moved: Tensor,
        fixed: Tensor,
        versines: Tensor | None,
        natural: bool,
    ) -> Tensor:
        shape = broadcast_shape(moved.shape[:-1], fixed.shape[:-1])
        if pull.shape != shape:
            pull, radial = (
                pull.sum_to_size(shape),
                None if radial is None else radial.sum_to_size(shape),
            )
        dtype = pull.dtype
        if is_pairwise(moved.shape, fixed.shape):
            pull, fixed = _resultant(pull, moved, fixed, versines)
            radial = None if radial is None else radial.sum_to_size(pull.shape)
        out = dispatch(__name__, "backward", pull, pull, radial, moved, fixed, natural)
        return cast(out if out.shape == moved.shape else out.sum_to_size(moved.shape), dtype)

    @staticmethod
    def fake(pull: Tensor, radial: Tensor | None, moved: Tensor, *_: object) -> Tensor:
        return pull.new_empty(moved.shape)


def _resultant(
    pull: Tensor, moved: Tensor, fixed: Tensor, versines: Tensor | None
) -> tuple[Tensor, Tensor]:
    """One pull and one vector for each moved row: the gradient is linear in the directions."""

    def total_in(dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        directions = Scale.forward(cast(fixed, dtype), pull.new_ones(()), True).nan_to_num_(0, 0, 0)
        total = contract(cast(pull, dtype).unsqueeze(-1), directions, moved.shape)
        return cast(Length.forward(total), dtype), total

    is_short = pull.numel() <= _MOST_FLOAT32_TERMS * moved.shape[:-1].numel()
    if pull.dtype == torch.float32 and is_short and not rounds_products(pull) and _apart(versines):
        length, total = total_in(pull.dtype)
        if _apart(Versine.forward(total, moved, pull.dtype).nan_to_num_(1)):
            return length, total
    return total_in(precise_dtype(pull.device))


def _apart(versines: Tensor | None) -> bool:
    """Whether it is known that no pair of rows is nearly parallel."""
    if versines is None or not can_sync(versines):
        return False
    least, most = versines.aminmax()
    return bool(least > _NEARLY_PARALLEL and most < 2 - _NEARLY_PARALLEL)
