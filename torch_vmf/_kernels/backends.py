"""Which implementation of the ops runs on a device."""

import functools
import importlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from types import ModuleType

import torch
from torch import Tensor
from torch.autograd.grad_mode import set_multithreading_enabled

_MODULES = {"portable": "portable", "numba": "cpu", "triton": "cuda"}
_NAMES = ("auto", *_MODULES)
_chosen: ContextVar[str] = ContextVar("torch_vmf_backend", default="auto")


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Choose the back end inside a `with` block, for the calling thread.

    `"auto"`, the default, takes `"numba"` for CPU tensors, `"triton"` for CUDA tensors where Triton
    can run, and `"portable"`, which is plain torch, for all others. Back ends follow the same laws,
    but draw different samples from one seed.

    >>> import torch_vmf as tv
    >>> with tv.use_backend("portable"):
    ...     tv.SphericalUniform(3).sample().shape
    torch.Size([3])
    """
    if name not in _NAMES:
        raise ValueError(f"name must be one of the back ends {_NAMES}, but is {name!r}")
    token = _chosen.set(name)
    try:
        # Torch runs a GPU's backward pass on a thread of its own, which would miss the choice.
        with set_multithreading_enabled(False) if name == "portable" else nullcontext():
            yield
    finally:
        _chosen.reset(token)


def backend_for(tensor: Tensor) -> ModuleType:
    name = _chosen.get()
    if name == "auto":
        return _load("cpu") if tensor.is_cpu else _default_off_the_cpu(tensor.device)
    if name == "numba" and not tensor.is_cpu:
        raise ValueError(f"the numba back end needs tensors on the CPU, not on {tensor.device}")
    if name == "triton" and (obstacle := _obstacle_to_triton(tensor.device)):
        raise ValueError(f"the triton back end {obstacle}")
    return _load(_MODULES[name])


@functools.cache
def _default_off_the_cpu(device: torch.device) -> ModuleType:
    if device.type != "cuda":
        return _load("portable")
    if obstacle := _obstacle_to_triton(device):
        message = f"torch_vmf is using its slower portable back end: the triton back end {obstacle}"
        warnings.warn(message, stacklevel=1)
        return _load("portable")
    return _load("cuda")


@functools.cache
def _obstacle_to_triton(device: torch.device) -> str | None:
    """Why the kernels cannot run on this device, if they cannot."""
    try:
        import triton
    except ImportError:
        return "needs the triton package, which is not installed"
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
        return f"needs Triton 3.6 or later, not {triton.__version__}"
    if device.type == "cpu" and triton.knobs.runtime.interpret:
        return None
    if device.type != "cuda":
        return (
            f"needs tensors on a CUDA device, not on {device}. Triton's interpreter runs CPU "
            "tensors, slowly, if Python is started with TRITON_INTERPRET=1"
        )
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "needs an NVIDIA GPU of compute capability 8.0 or later"
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # It builds its driver with the machine's C compiler, if any.
        return f"could not start Triton: {error}"
    return None


@functools.cache
def _load(module: str) -> ModuleType:
    return importlib.import_module(f".{module}", __package__)
