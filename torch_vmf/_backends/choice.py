"""Which implementation of the ops runs on a device, and the way back to `portable` if it fails."""

import functools
import importlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Literal, TypeVar, get_args

import torch
from torch import Tensor
from torch.autograd.grad_mode import set_multithreading_enabled

from .._tensors.precision import in_own_thread, is_capturing

Backend = Literal["auto", "portable", "numba", "triton"]
F = TypeVar("F", bound=Callable[..., Any])


class KernelError(RuntimeError):
    """A back end failed to import, to compile or load a kernel, or to give the right result."""


def _checked(source: str, name: str) -> str:
    if name not in (names := get_args(Backend)):
        raise ValueError(f"{source} must be one of the back ends {names}, but is {name!r}")
    return name


_DEFAULT = _checked("TORCH_VMF_BACKEND", os.environ.get("TORCH_VMF_BACKEND") or "auto")
chosen: ContextVar[str] = ContextVar("torch_vmf_backend", default=_DEFAULT)
_usable: dict[tuple[str, torch.device], str] = {}  # the back end that each choice has come to


@contextmanager
def use_backend(name: Backend) -> Iterator[None]:
    """Choose the back end inside a `with` block, for the calling thread.

    Outside such a block, the variable `TORCH_VMF_BACKEND` chooses it for the whole process.
    `"auto"`, the default, takes `"numba"` for CPU tensors, `"triton"` for CUDA tensors, and
    `"portable"`, which is plain torch, for all others. If its choice fails, it warns once and takes
    `"portable"`. A back end that is named raises instead. Back ends follow the same distributions,
    but draw different samples from one seed.

    >>> import torch_vmf as tv
    >>> with tv.use_backend("portable"):
    ...     tv.SphericalUniform(3).sample().shape
    torch.Size([3])
    """
    token = chosen.set(_checked("name", name))
    try:
        # Torch would run a GPU's checkpoints and compiled backward graphs on a thread of its own.
        with nullcontext() if name == _DEFAULT else set_multithreading_enabled(False):
            yield
    finally:
        chosen.reset(token)


def with_kernels(*backends: str, when: Callable[..., bool] | None = None) -> Callable[[F], F]:
    """Decorates a function in plain torch, whose namesakes serve these back ends.

    They are in `<its module>_<back end>`, which is imported on first use. The device of the first
    argument chooses. Where `when(*arguments)` is false, plain torch serves on every back end.
    """

    def decorate(portable: Any) -> Any:
        @functools.wraps(portable)
        def dispatch(*args: Any) -> Any:
            if (when and not when(*args)) or (backend := backend_for(args[0])) not in backends:
                return portable(*args)
            try:
                return _load(portable, backend)(*args)
            except KernelError as error:
                if chosen.get() != "auto":
                    raise
                result = portable(*args)  # If this fails too, the input is to blame.
                _fall_back(args[0].device, str(error))
                return result

        return dispatch

    return decorate


def backend_for(tensor: Tensor) -> str:
    """The back end that serves this tensor: "portable", "numba" or "triton"."""
    key = chosen.get(), tensor.device
    return _usable.get(key) or _choose(*key)


def _choose(name: str, device: torch.device) -> str:
    backend = name
    if name == "auto":
        backend = "numba" if device.type == "cpu" else "triton"
    if backend == "numba" and device.type != "cpu":
        raise ValueError(f"the numba back end needs tensors on the CPU, not on {device}")
    if backend == "triton" and (obstacle := _obstacle_to_triton(device)):
        if name == "triton":
            raise ValueError(f"the triton back end {obstacle}")
        if device.type == "cuda":
            return _fall_back(device, f"the triton back end {obstacle}")
        backend = "portable"
    if backend == "triton":
        if device.type == "cpu" or is_capturing(device):  # Its check can wait for another call.
            return backend
        try:
            in_own_thread(_check_triton, device)
        except KernelError as error:
            if name == "triton":
                raise
            return _fall_back(device, str(error))
    return _usable.setdefault((name, device), backend)


def _fall_back(device: torch.device, cause: str) -> str:
    if _usable.get(("auto", device)) != "portable":
        _usable["auto", device] = "portable"
        message = f"torch_vmf is using its slower portable back end on {device}: {cause}"
        warnings.warn(message, stacklevel=1)
    return "portable"


def _check_triton(device: torch.device) -> None:
    """On a thread of its own, whose choice is "on trial" so that this is not reached again."""
    _usable["on trial", device] = "triton"
    chosen.set("on trial")
    with reporting("triton", "failed its first step"):
        importlib.import_module("torch_vmf._symmetric.first_step").compare_with_portable(device)


@functools.cache
def _obstacle_to_triton(device: torch.device) -> str | None:
    """Why the kernels cannot run on this device, if they cannot."""
    elsewhere = (
        f"needs tensors on a CUDA device, not on {device}. Triton's interpreter runs CPU "
        "tensors, slowly, if Python is started with TRITON_INTERPRET=1"
    )
    if device.type not in ("cpu", "cuda"):
        return elsewhere
    try:
        import triton
    except Exception as error:
        return f"needs the triton package, which is not installed or is broken: {error}"
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
        return f"needs Triton 3.6 or later, not {triton.__version__}"
    if device.type == "cpu":
        return None if triton.knobs.runtime.interpret else elsewhere
    if torch.version.hip or torch.cuda.get_device_capability(device) < (7, 5):
        return "needs an NVIDIA GPU of compute capability 7.5 or later"
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # It builds its driver with the machine's C compiler, if any.
        return f"could not start Triton: {error}"
    return None


@functools.cache
def _load(portable: Any, backend: str) -> Any:
    with compiling, reporting(backend, "could not be imported"):
        if backend == "numba" and importlib.import_module("numba").config.DISABLE_JIT:
            raise ImportError("NUMBA_DISABLE_JIT is set")
        return getattr(
            importlib.import_module(f"{portable.__module__}_{backend}"), portable.__name__
        )


@contextmanager
def reporting(backend: str, failure: str) -> Iterator[None]:
    """Turn whatever the block raises into a `KernelError`, unless memory ran out."""
    try:
        yield
    except (KernelError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise KernelError(f"the {backend} back end {failure} ({cause})") from error


# Held while kernels are imported or compiled. A fork waits for it, or the child would inherit the
# locks of Python's importer and of the compiler with no thread to release them.
compiling = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=compiling.acquire,
        after_in_parent=compiling.release,
        after_in_child=compiling.release,
    )
