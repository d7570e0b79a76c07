"""Checks of arguments, whose errors name the argument and the cause.

Types, shapes and devices are always checked. Values are checked only when validation is on, since
reading them waits for the device.
"""

import numbers
import operator
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._backends.replay import find_call
from .._tensors.geometry import broadcast_shape
from .._tensors.precision import FLOAT_DTYPES, cast, result_dtype, widest_dtype
from .._tensors.torch_internals import all_true, has_values, is_plain
from ..constraints import sphere
from .rows import Length, in_ranges


def as_dimension(dim: Any) -> int:
    if torch.jit.is_tracing() and isinstance(dim, Tensor):  # There, sizes are tensors.
        dim = operator.index(dim)
    if not isinstance(dim, (numbers.Integral, torch.SymInt)) or dim < 2:
        raise ValueError(f"dim must be an integer of at least 2 (the circle), but is {dim!r}")
    return operator.index(dim)


def check_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOAT_DTYPES:
        raise ValueError(f"{name} must be float16, bfloat16, float32 or float64, not {dtype!r}")


def check_vectors(name: str, vectors: Any) -> None:
    if not isinstance(vectors, Tensor):
        raise ValueError(f"{name} must be a torch.Tensor, not {type(vectors).__name__}")
    check_dtype(name, vectors.dtype)
    if vectors.layout != torch.strided:
        raise ValueError(f"{name} must be dense, but is sparse: pass {name}.to_dense()")
    if vectors.dim() == 0 or operator.index(vectors.size(-1)) < 2:
        raise ValueError(
            f"{name} must have a last dimension of at least 2 (the circle), "
            f"but has shape {tuple(vectors.shape)}"
        )


def check_same_device(name: str, one: Any, other_name: str, other: Any) -> None:
    """Of tensors, rows of data or distributions."""
    if one.device != other.device:
        raise ValueError(f"{name} is on device {one.device}, but {other_name} is on {other.device}")


def check_generator(generator: torch.Generator | None, device: torch.device | None = None) -> None:
    """Without a device, a generator on any will do."""
    if generator is None:
        return
    if not isinstance(generator, torch.Generator):
        raise ValueError(
            f"generator must be a torch.Generator, not {type(generator).__name__}. "
            "Make one from a seed with torch.Generator().manual_seed(seed)."
        )
    if device is not None and generator.device.type != device.type:
        raise ValueError(
            f"generator is on device {generator.device}, but the distribution is on {device}"
        )


def as_sample_shape(sample_shape: Sequence[int]) -> torch.Size:
    if isinstance(sample_shape, numbers.Integral):
        raise ValueError(f"sample_shape must be a tuple, such as ({sample_shape},), not a number")
    for size in sample_shape:
        if not torch.jit.is_tracing() and size < 0:
            raise ValueError(f"sample_shape must not be negative, but is {tuple(sample_shape)}")
    return torch.Size(sample_shape)


def as_scalars(name: str, value: Any, dtype: torch.dtype, device: torch.device | None) -> Tensor:
    """A floating tensor as it is. Numbers and integers get `dtype`, or float32 at least.

    As in torch's own ops, a CPU tensor with no axes may stand beside any device.
    """
    if isinstance(value, Tensor):
        if value.dim() == 0 and value.is_cpu and device is not None and device.type != "cpu":
            # A sum passes the number to its kernel, where `to` would copy it and wait.
            value = as_scalars(name, value, dtype, None)
            kept = widest_dtype(device) if value.dtype == torch.float64 else value.dtype
            return torch.zeros((), dtype=kept, device=device) + cast(value, kept)
        if value.dtype in FLOAT_DTYPES:
            return value
        if value.is_floating_point() or value.is_complex():
            check_dtype(name, value.dtype)
        return value.to(result_dtype(dtype))
    if not isinstance(value, (numbers.Real, torch.SymFloat, torch.SymInt)):
        raise ValueError(f"{name} must be a torch.Tensor or a number, not {type(value).__name__}")
    return torch.full((), float(value), dtype=result_dtype(dtype), device=device)


def joint_shape(names: str, first: torch.Size, second: torch.Size) -> torch.Size:
    if not second or (not torch.jit.is_tracing() and first == second):
        return first
    try:
        return broadcast_shape(first, second)
    except ValueError as error:
        raise ValueError(f"{names} do not match: their {error}") from None


def misplaced_axis(name: str, vectors: Tensor) -> str:
    """Advice after a mismatch of shapes, whose usual cause is an image with its channels first."""
    advice = f". The vector axis of {name}, of shape {tuple(vectors.shape)}, is its last"
    return advice + f": if it is another, such as 1, pass {name}.movedim(1, -1)" * (
        vectors.dim() > 1
    )


def refuse_column(
    name: str, loc: Tensor, concentration: Tensor, label: str = "concentration"
) -> None:
    """A `Linear(h, 1)` head yields a column, which would broadcast to a silent (B, B) batch.

    It has at least as many axes as `loc`, and all but its last line up with the rows of `loc`.
    """
    if concentration.dim() < max(2, loc.dim()):
        return
    rows, column = loc.shape[:-1], concentration.shape
    if torch.jit.is_tracing():  # There, sizes are tensors.
        rows, column = (torch.Size(map(operator.index, shape)) for shape in (rows, column))
    if column[-1] != 1:
        return
    pairs = list(zip(reversed(rows), reversed(column[:-1]), strict=False))
    if any(a == b != 1 for a, b in pairs) and all(a == b or a == 1 or b == 1 for a, b in pairs):
        raise ValueError(
            f"{label} is a column of shape {tuple(column)} beside {name} of shape "
            f"{tuple(loc.shape)}, which would pair every {label} with every direction. Pass "
            f"{label}.squeeze(-1) for one in each row, or {name}[None] for every pairing."
        )


# Ranges of lengths that pass in every dtype.
_UNIT_LENGTHS, _ANY_LENGTH, _NATURAL_LENGTHS = (0.99, 1.01), (1e-100, 1e100), (0.0, 1e38)


def _surely_valid(
    vectors: Tensor, k: Tensor | None, lengths: tuple[float, float], is_signed: bool = False
) -> bool:
    """A quick look, where there is a kernel for it. Torch's small ops take ten times as long."""
    if is_dynamo_compiling() or not vectors.is_cpu:
        return False
    call = find_call(_passes, (vectors, k), (lengths, is_signed))
    return call is not None and call.run((vectors, k)) is not None


def _passes(tensors: Sequence[Tensor], limits: tuple) -> tuple | None:
    """In the form that can be replayed: no outputs, or None."""
    return () if in_ranges(tensors[0], tensors[1], *limits) else None


def check_parameters(
    name: str, vectors: Tensor, concentration: Tensor, is_unit: bool, is_signed: bool = False
) -> None:
    """Waits for the device once, unless it has to explain a failure."""
    lengths = _UNIT_LENGTHS if is_unit else _ANY_LENGTH
    if _surely_valid(vectors, concentration, lengths, is_signed) or not has_values(vectors):
        return
    vectors, k = vectors.detach(), concentration.detach()
    is_allowed = k.isfinite() if is_signed else k.clamp(0, torch.finfo(k.dtype).max) == k
    is_valid = sphere.check(vectors) if is_unit else Length.apply(vectors) > 0
    if all_true(is_valid) & all_true(is_allowed):
        return
    if is_unit:
        check_directions(name, vectors)
    elif not _all(is_valid):
        found = _first_failure(Length.apply(vectors), is_valid, "a length of ")
        raise ValueError(f"{name} must hold finite vectors that are not zero{found}")
    found = _first_failure(k, is_allowed)
    excluded = "NaN" if is_signed else "negative or NaN"
    raise ValueError(f"concentration must be finite and not {excluded}{found}")


def check_natural(natural: Tensor) -> None:
    if _surely_valid(natural, None, _NATURAL_LENGTHS) or not has_values(natural):
        return
    lengths, dtype = Length.apply(natural.detach()), result_dtype(natural.dtype)
    if not _all(fits := lengths <= torch.finfo(dtype).max):
        check_finite("natural", natural)
        found = _first_failure(lengths, fits, "a length of ")
        raise ValueError(f"natural must have a finite length in {dtype}{found}")


def check_directions(name: str, vectors: Tensor) -> None:
    if _surely_valid(vectors, None, _UNIT_LENGTHS) or not has_values(vectors):
        return
    is_unit = sphere.check(vectors.detach())
    if not _all(is_unit):
        found = _first_failure(vectors.detach().norm(dim=-1), is_unit, "a length of ")
        raise ValueError(
            f"{name} must hold unit vectors in its last dimension{found}. Normalise finite, "
            f"non-zero vectors with torch.nn.functional.normalize({name}, dim=-1)."
        )


def check_finite(name: str, tensor: Tensor) -> None:
    if has_values(tensor) and not _all(finite := tensor.detach().isfinite()):
        raise ValueError(f"{name} must be finite{_first_failure(tensor, finite)}")


def check_within(name: str, tensor: Tensor, support: Any) -> None:
    if has_values(tensor) and not _all(inside := support.check(tensor.detach())):
        raise ValueError(f"{name} must lie in {support}{_first_failure(tensor, inside)}")


def check_all(*checks: tuple[Tensor, str]) -> None:
    """Raise the message of the first condition that fails somewhere."""
    if not _all(torch.stack([all_true(condition) for condition, _ in checks])):
        raise ValueError(next(message for condition, message in checks if not _all(condition)))


def _all(condition: Tensor) -> bool:
    return bool(all_true(condition))


def _first_failure(values: Tensor, valid: Tensor, label: str = "") -> str:
    if not is_plain(values):
        return ""
    index = tuple((~valid).nonzero()[0].tolist())
    return f", but has {label}{values[index].item():.6g}" + (f" at index {index}" if index else "")


class OutOfRangeError(ValueError):
    """Parameters that are valid, but past the range in which a result can be computed exactly."""


# Whether ops raise that error where, with validation off, they would give NaN.
insists_on_range = ContextVar("torch_vmf_insists_on_range", default=False)

LARGEST_PARAMETER = 1e8  # Rounding the exponent moves a log-density by about 1e-7 here.


def is_in_range(sizes: Tensor, limit: float = LARGEST_PARAMETER) -> Tensor:
    return sizes.abs() <= 1.01 * limit  # One built at the limit may be rounded past it.


def check_range(measure: str, sizes: Tensor, limit: float = LARGEST_PARAMETER) -> None:
    """`measure` begins the message, as in "natural has a singular value"."""
    if has_values(sizes) and not _all(is_in_range(sizes, limit)):
        size = f" of size {sizes.abs().max().item():.6g}," if is_plain(sizes) else ""
        raise OutOfRangeError(f"{measure}{size} above the limit of {limit:.0e}")
