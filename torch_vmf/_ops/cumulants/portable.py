"""Which function computes a cumulant of which family."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ..._numerics.float64 import in_float64
from ..._runtime.chunks import in_chunks
from ..contour import NODES
from ..spectrum import FORMS
from . import bingham, diagonal, frames


def moments(natural: Tensor, saves: bool, family: str) -> tuple[Tensor, ...]:
    if family in FORMS and saves:
        return _evaluate("moments_and_saved", [natural], family)
    empty = natural.new_empty(saved_shape(natural, saves, family))
    return *_evaluate("moments", [natural], family), empty


def saved_shape(natural: Tensor, saves: bool, family: str) -> Sequence[int]:
    dim = FORMS[family].dimension(natural) if family in FORMS and saves else 0
    return *natural.shape[:-2], 2 * dim + 1, dim


def covariance(natural: Tensor, saved: Tensor | None, direction: Tensor, family: str) -> Tensor:
    if saved is not None and saved.shape[-1]:
        return _evaluate("covariance_from_saved", [saved, direction], family)
    return _evaluate("covariance", [natural, direction], family)


def third_cumulant(matrices: Sequence[Tensor], family: str) -> Tensor:
    return _evaluate("third_cumulant", matrices, family)


def _evaluate(name: str, matrices: Sequence[Tensor], family: str) -> Any:
    """Call the function of this name in the family's module."""
    if family == "frames":
        return in_float64(getattr(frames, name), *matrices)
    if family == "diagonal":
        diagonal.check_parameters(matrices[0])
        function = getattr(diagonal, name)
    else:
        function = partial(getattr(bingham, name), FORMS[family])
    size = matrices[0].shape[-1] + 1  # A rotation's quaternion has one more coordinate.
    return in_float64(partial(in_chunks, function, 16 * size * max(size, NODES), 2), *matrices)
