"""Which implementation of the ops runs on a device."""

import functools
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType

from torch import Tensor

_NAMES = ("auto", "portable", "numba")
_chosen: ContextVar[str] = ContextVar("torch_vmf_backend", default="auto")


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Choose the back end inside a `with` block, for the calling thread.

    `"auto"`, the default, takes `"numba"` for CPU tensors and `"portable"`, which is plain torch,
    for all others. Back ends follow the same laws, but draw different samples from one seed.

    >>> import torch_vmf as tv
    >>> with tv.use_backend("portable"):
    ...     tv.SphericalUniform(3).sample().shape
    torch.Size([3])
    """
    if name not in _NAMES:
        raise ValueError(f"name must be one of the back ends {_NAMES}, but is {name!r}")
    token = _chosen.set(name)
    try:
        yield
    finally:
        _chosen.reset(token)


def backend_for(tensor: Tensor) -> ModuleType:
    name = _chosen.get()
    if name == "numba" and not tensor.is_cpu:
        raise ValueError(f"the numba back end needs tensors on the CPU, not on {tensor.device}")
    return _load("cpu" if tensor.is_cpu and name != "portable" else "portable")


@functools.cache
def _load(module: str) -> ModuleType:
    return importlib.import_module(f".{module}", __package__)
