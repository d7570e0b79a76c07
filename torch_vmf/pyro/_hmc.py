"""Tells HMC and NUTS which of our errors are divergences.

During warm-up a step can land far from the posterior, past the range that a distribution computes.
The sampler should reject that step. A chain that cannot even start should report the error instead.
Pyro's handlers cannot tell a start from a step, so `HMC.setup` is wrapped to check the start.
"""

import functools
from contextvars import ContextVar
from typing import Any

from pyro.infer import HMC
from pyro.ops.integrator import register_exception_handler

from .._core.validation import OutOfRangeError, insists_on_range

_setup = HMC.setup
_errors_in_setup: ContextVar[list[Exception]] = ContextVar("errors_in_setup")


def _is_out_of_range(error: BaseException | None) -> bool:
    """Pyro wraps an error in a new one. TorchScript keeps only the name of its class."""
    if error is None:
        return False
    if isinstance(error, RuntimeError) and f"{OutOfRangeError.__name__}: " in str(error):
        return True
    return isinstance(error, OutOfRangeError) or _is_out_of_range(error.__cause__)


def _is_divergence(error: Exception) -> bool:
    if is_ours := _is_out_of_range(error):
        _errors_in_setup.get([]).append(error)
    return is_ours


@functools.wraps(_setup)
def _checked_setup(kernel: HMC, /, *args: Any, **kwargs: Any) -> None:
    errors: list[Exception] = []
    token, insisting = _errors_in_setup.set(errors), insists_on_range.set(True)
    try:
        _setup(kernel, *args, **kwargs)
        if errors:
            kernel.potential_fn(kernel.initial_params)  # Raises if the start is out of range.
    except ValueError as error:
        if errors and kernel.initial_params is None:  # Pyro's search for a start failed.
            raise ValueError(f"{error}\nA start was out of range: {errors[-1]}") from errors[-1]
        raise
    finally:
        _errors_in_setup.reset(token)
        insists_on_range.reset(insisting)


register_exception_handler("torch_vmf", _is_divergence, warn_on_overwrite=False)
HMC.setup = _checked_setup
