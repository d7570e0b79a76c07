"""Registering a function as a torch op, so that it can be traced and mapped as one step."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Generator, Tensor

from .._geometry import with_rank

_library = torch.library.Library("torch_vmf", "DEF")


def define(
    schema: str, kernel: Callable, fake: Callable, vmap: Callable, random: bool = False
) -> Any:
    """`fake` gives empty results of the right shapes, and `vmap` is torch's kind of vmap rule."""
    name = _library.define(schema, tags=(torch.Tag.nondeterministic_seeded,) if random else ())
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"torch_vmf::{name}", fake, lib=_library)
    torch.library.register_vmap(f"torch_vmf::{name}", vmap, lib=_library)
    return getattr(torch.ops.torch_vmf, name).default


def mapped_first(tensor: Tensor, axis: int | None, size: int, rank: int = 0) -> Tensor:
    """A view with vmap's axis in front, followed by at least `rank` others."""
    tensor = tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
    return with_rank(tensor, rank + 1)


def rewinding(
    members: int, generator: Generator | None, device: torch.device
) -> Iterator[tuple[int, Generator | None]]:
    """For vmap's randomness="same": each member, with a generator that is in the same state."""
    devices = [] if device.type == "cpu" else [device]
    for member in range(members - 1):
        with torch.random.fork_rng(devices, device_type=device.type):
            yield member, generator and generator.clone_state()
    yield members - 1, generator
