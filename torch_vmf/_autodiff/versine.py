"""The differentiable versine."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

from torch import Tensor

from .._kernels import ops, portable
from .._kernels.backends import backend_for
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
        grad: Tensor,
        needs: Sequence[bool],
        first: Tensor,
        second: Tensor,
        backend: ModuleType = portable,
    ) -> tuple[Tensor | None, Tensor | None]:
        pull = backend.versine_pullback
        return (
            pull(grad, first, second) if needs[0] else None,
            pull(grad, second, first) if needs[1] else None,
        )

    @classmethod
    def fused_pullback(cls, *args: Any) -> tuple[Tensor | None, Tensor | None]:
        return cls.pullback(*args, backend=backend_for(args[0]))  # type: ignore[misc]
