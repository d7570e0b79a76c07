"""Which dtype a result has, and which one it is computed in."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

import torch
from torch import Tensor

from .stop_gradient import stop_gradient
from .torch_internals import is_fake, is_plain, require_memory

FLOAT_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)

# Normalising in bfloat16 rounds the squares, their sum, its root and the quotients. Together they
# move the length by up to 3 * 2^-8, and measuring it rounds once more.
UNIT_LENGTH_TOLERANCE = 2**-6

_DEVICES_WITHOUT_FLOAT64 = ("mps",)
_constants: dict[Any, Tensor] = {}  # None is ever dropped, since a CUDA graph may still read it.


def result_dtype(*dtypes: torch.dtype) -> torch.dtype:
    """The dtype of log-densities and divergences: the widest given, and float32 at least."""
    return torch.float64 if torch.float64 in dtypes else torch.float32


def widest_dtype(device: torch.device) -> torch.dtype:
    """The widest dtype of a device, for angles, normalisers and other values that cancel."""
    return torch.float32 if device.type in _DEVICES_WITHOUT_FLOAT64 else torch.float64


def rounds_products(tensor: Tensor) -> bool:
    """Whether float32 matrix products on this tensor's device may run in TF32 or bfloat16."""
    backend = torch.backends.cuda if tensor.is_cuda else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("tf32", "bf16")


def least_square(dtype: torch.dtype) -> float:
    """Below this, a sum of squares may have lost digits to underflow."""
    return torch.finfo(dtype).tiny / torch.finfo(dtype).eps


def to_widest(tensor: Tensor) -> Tensor:
    require_memory(tensor)
    dtype = widest_dtype(tensor.device)
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def not_negative(divergence: Tensor) -> Tensor:
    """Undo rounding below zero. A clamp would cut the gradient there."""
    return divergence - stop_gradient(divergence).clamp(max=0)


def constant(values: Sequence[float], like: Tensor) -> Tensor:
    """Numbers on a tensor's device and in its dtype. They are copied there only once.

    The result is shared, so it must not be changed.
    """
    if not is_plain(like) and (torch.compiler.is_compiling() or is_fake(like)):
        return torch.tensor(values, dtype=like.dtype, device=like.device)  # The graph keeps it.
    return stored_constant(tuple(values), like.dtype, like.device)


def stored_constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if (found := _constants.get(key := (values, dtype, device))) is not None:
        return found
    if is_capturing(device):
        raise RuntimeError(
            f"torch_vmf cannot copy its constants to {device} during the capture of a CUDA graph: "
            "run the same step once before capturing it"
        )
    made = in_own_thread(lambda: torch.tensor(values, dtype=dtype, device=device))
    return _constants.setdefault(key, made)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def in_own_thread(function: Callable[..., Any], *args: Any) -> Any:
    """Call it out of reach of the caller's modes, and of the memory pool of a CUDA graph.

    The compiler gives that pool all that the calling thread allocates, and then reuses it.
    """
    try:
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(function, *args)
    except RuntimeError:  # No thread starts once the main thread has ended.
        with torch.inference_mode(False):
            return copy_context().run(function, *args)
    return future.result()


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, without the dispatch where there is nothing to do."""
    if tensor.dtype == dtype:
        return tensor
    require_memory(tensor)
    return tensor.to(dtype)


def at_least_float32(tensor: Tensor) -> Tensor:
    """The tensor in float32 if it is in half precision, else as it is."""
    return cast(tensor, result_dtype(tensor.dtype))


def to_float64(tensor: Tensor) -> Tensor:
    """On the CPU if its device has none."""
    return tensor.to(float64_device(tensor)).double()


def in_float64(function: Callable[..., Any], *tensors: Tensor) -> Any:
    """`function` of the tensors after `to_float64`, with its results cast and moved back."""
    like, results = tensors[0], function(*(to_float64(tensor.detach()) for tensor in tensors))
    back = lambda result: result.to(like.dtype).to(like.device).contiguous()
    return back(results) if isinstance(results, Tensor) else tuple(map(back, results))


def float64_device(like: Tensor) -> torch.device:
    return like.device if widest_dtype(like.device) == torch.float64 else torch.device("cpu")
