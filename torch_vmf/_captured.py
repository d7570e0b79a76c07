"""Cutting the gradient to the tensors that a user's function holds, but not to its argument."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from ._tensors.stop_gradient import stop_gradient


@dataclass(frozen=True)  # Those of one function are equal.
class Detached:
    """A function of one tensor, which reads every other tensor as a constant."""

    function: Callable[[Tensor], Tensor]

    def __call__(self, argument: Tensor) -> Tensor:
        with _DetachOthers(argument):
            return self.function(argument)


torch.serialization.add_safe_globals([Detached])


class _DetachOthers(TorchFunctionMode):
    """Detaches each operand that is neither the argument nor the result of an earlier call."""

    def __init__(self, argument: Tensor) -> None:
        # Holding them keeps their ids unique.
        self._from_argument: dict[int, Any] = {id(argument): argument}

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = map_aggregate((args, kwargs or {}), self._read)
        result = function(*args, **kwargs)
        map_aggregate(result, self._keep)
        return result

    def _keep(self, value: Any) -> Any:
        return self._from_argument.setdefault(id(value), value)

    def _read(self, value: Any) -> Any:
        is_other = isinstance(value, Tensor) and id(value) not in self._from_argument
        return stop_gradient(value) if is_other else value
