"""The differentiable versine."""

from collections.abc import Sequence

from torch import Tensor

from .._kernels import ops, portable
from .rule import Rule


def versine(first: Tensor, second: Tensor) -> Tensor:
    """1 - cos of the angle between broadcast rows of any length, accurate for small angles."""
    return Versine.apply(first, second)


class Versine(Rule):
    tensors = 2

    @staticmethod
    def forward(first: Tensor, second: Tensor) -> Tensor:
        return ops.versine(first, second).detach()  # Forward mode refuses an output that is a view.

    @staticmethod
    def pullback(
        grad: Tensor, needs: Sequence[bool], first: Tensor, second: Tensor
    ) -> tuple[Tensor | None, Tensor | None]:
        pull = (ops.fused_pullbacks(grad, first, second) or portable).versine_pullback
        return (
            pull(grad, first, second) if needs[0] else None,
            pull(grad, second, first) if needs[1] else None,
        )
