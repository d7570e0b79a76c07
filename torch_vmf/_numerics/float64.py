"""Running float64 numerics on the tensors of any device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from .._precision import precise_dtype

_TWISTER_WORDS = slice(3, 3 + 624)  # where torch keeps the Mersenne twister in a CPU state


def in_float64(function: Callable[..., Any], *tensors: Tensor) -> Any:
    """`function(*tensors)` in float64, on the CPU if their device has none, and cast back."""
    like, device = tensors[0], _float64_device(tensors[0])
    results = function(*(tensor.detach().to(device).double() for tensor in tensors))
    back = lambda result: result.to(like.dtype).to(like.device).contiguous()
    return back(results) if isinstance(results, Tensor) else tuple(map(back, results))


def seeded_generator(seed: Tensor) -> Generator:
    """A generator for `in_float64`, whose stream depends on every bit of the seed."""
    generator = torch.Generator(_float64_device(seed)).manual_seed(int(seed))
    if generator.device.type == "cpu":  # There, `manual_seed` keeps only the low 32 bits.
        state = generator.get_state()
        words = state.numpy().view(np.uint64)[_TWISTER_WORDS]
        words[:] = np.random.PCG64(int(seed) % 2**64).random_raw(len(words)) >> np.uint64(32)
        generator.set_state(state)
    return generator


def _float64_device(like: Tensor) -> torch.device:
    return like.device if precise_dtype(like.device) == torch.float64 else torch.device("cpu")
