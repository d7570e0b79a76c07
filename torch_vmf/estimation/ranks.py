"""The processes that each hold a shard of the rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from .._core.gradients import limit_derivatives
from .._core.op import is_differentiated

if TYPE_CHECKING:  # Some builds of torch have no process groups.
    from torch.distributed import ProcessGroup

Group: TypeAlias = "ProcessGroup | None"
T = TypeVar("T")

_NO_DERIVATIVE = "a fit over a process group has no derivative: detach x and weights"


class Ranks:
    """The ranks of a process group or, without one, this process alone.

    Every method is a collective call: all ranks must make it, in the same order.
    """

    def __init__(self, group: Group = None) -> None:
        if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise ValueError(
                "group must be a torch.distributed process group that includes this process, such "
                f"as torch.distributed.group.WORLD, but is {group!r}"
            )
        self.group = group
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum of the ranks' tensors. Its derivative raises."""
        if self.group is None:
            return tensor
        # A group may serve one type of device alone. Its configuration reads like "cuda:nccl".
        served = [pair.split(":")[0] for pair in dist.get_backend_config(self.group).split(",")]
        device = tensor.device if tensor.device.type in served else served[0]
        total = tensor.detach().to(device, memory_format=torch.contiguous_format, copy=True)
        dist.all_reduce(total, group=self.group)
        total = total.to(tensor.device)
        if is_differentiated(tensor):
            return total + limit_derivatives(tensor - tensor.detach(), 0, _NO_DERIVATIVE)
        return total

    def stack(self, tensor: Tensor) -> Tensor:
        """The ranks' tensors, along a new first axis."""
        stacked = tensor.new_zeros((self.size, *tensor.shape))
        stacked[self.rank] = tensor
        return self.sum(stacked)

    def gather(self, value: T) -> list[T]:
        """The ranks' Python objects."""
        values = [value] * self.size
        if self.group is not None:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def check_same(self, **settings: object) -> None:
        """Raise unless all ranks have these settings."""
        for rank, theirs in enumerate(everyone := self.gather(settings)):
            for name, value in everyone[0].items():
                if theirs[name] != value:
                    raise ValueError(
                        f"{name} must be the same on all ranks, but is {value} on rank 0 and "
                        f"{theirs[name]} on rank {rank}"
                    )

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raise on all ranks if the block raises on one, which they would otherwise wait for.

        The block itself must make no collective call.
        """
        try:
            yield
        except Exception as error:
            self.gather(str(error))
            raise
        for rank, message in enumerate(self.gather(None)):
            if message is not None:
                raise ValueError(f"on rank {rank}: {message}")
