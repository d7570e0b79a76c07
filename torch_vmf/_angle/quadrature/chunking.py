"""Work on a profile's rows a chunk at a time, so that scratch memory stays bounded.

Each chunk is computed anew in the backward pass, or autograd would keep the nodes of all of them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from ..._ops.core import is_differentiated
from ..._runtime.chunks import rows_per_chunk
from ..._runtime.tables import along_nodes
from ..._torch_internals import is_plain
from .profile import LogG, Profile

_LEAST_BYTES = 2**25  # Every chunk repeats some hundreds of small ops.
_TRIAL_COSINES = -0.9, -0.3, 0.1, 0.6, 0.9, 1.0
_CASTS = Tensor.to, Tensor.type_as  # They read no values of a second tensor.


class Scratch(NamedTuple):
    """In bytes."""

    per_row: int
    per_value: int = 0


def in_chunks(
    function: Callable[..., Tensor],
    scratch: Scratch,
    profile: Profile,
    values: Tensor,
    *tables: Tensor,
) -> Tensor:
    """`function(profile, values, *tables)`. Each tensor has one axis in front of the rows.

    So has the result. If there are values, it has an entry for each. A traced call is left whole.
    """
    if not is_plain(profile.k, values):
        return function(profile, values, *tables)
    for_rows, for_values = profile.k.numel() * scratch.per_row, values.numel() * scratch.per_value
    share = rows_per_chunk(1, values.device, _LEAST_BYTES) / max(1, for_rows + for_values)
    if share >= 1:
        return function(profile, values, *tables)

    for axis in range(-profile.k.dim(), 0):
        size = max(1, int(share * values.size(axis)))
        if size < values.size(axis) and (profiles := _split(profile, size, axis)):
            pieces = zip(profiles, *(t.split(size, axis) for t in (values, *tables)), strict=True)
            return _join(functools.partial(in_chunks, function, scratch), list(pieces), axis)
    if for_values <= for_rows:
        return function(profile, values, *tables)
    size = max(1, int(len(values) * max(share, for_rows / for_values)))
    return _join(function, [(profile, some, *tables) for some in values.split(size)], 0)


def _join(function: Callable[..., Tensor], pieces: Sequence[Sequence[Any]], axis: int) -> Tensor:
    profile, values = pieces[0][:2]
    if is_differentiated(values) or profile.is_differentiated():
        again = functools.partial(checkpoint, use_reentrant=False, preserve_rng_state=False)
        return torch.cat([again(function, *piece) for piece in pieces], axis)
    first, sizes = function(*pieces[0]), [piece[1].size(axis) for piece in pieces]
    shape = list(first.shape)
    shape[axis] = sum(sizes)
    result = first.new_empty(shape)
    for n, target in enumerate(result.split(sizes, axis)):
        target.copy_(function(*pieces[n]) if n else first)
    return result


def _split(profile: Profile, size: int, axis: int) -> list[Profile]:
    """The profiles of consecutive rows, or none if `log_g` cannot be called on fewer rows."""
    log_g, k, is_valid = profile
    ks, rows = k.split(size, axis), k.size(axis)
    masks = [None] * len(ks) if is_valid is None else is_valid.split(size, axis)
    whole = [Profile(log_g, part, mask) for part, mask in zip(ks, masks, strict=True)]
    if _call_or_none(whole[0]) is not None:
        return whole
    narrowed = [
        part._replace(log_g=_Narrowed(log_g, axis, rows, n * size, part.k.size(axis)))
        for n, part in enumerate(whole)
    ]
    found = [values for part in narrowed if (values := _call_or_none(part)) is not None]
    right = _call_or_none(profile)
    if len(found) < len(narrowed) or right is None:
        return []
    return narrowed if torch.cat(found, axis).allclose(right, equal_nan=True) else []


def _call_or_none(profile: Profile) -> Tensor | None:
    """Some values of the profile, unless the tensors of `log_g` do not fit its rows."""
    cosine = along_nodes(_TRIAL_COSINES, profile.k)
    try:
        values = profile.detached(cosine)
    except RuntimeError:
        return None
    return values if values.shape[1:] == profile.k.shape else None


class _Narrowed(TorchFunctionMode):
    """`log_g` for some rows: where those meet a tensor that has all rows, that is cut to match.

    Only what is computed from the argument counts as those rows. Its other tensors stay whole until
    then, since their entries may depend on each other, as in a softmax.
    """

    log_g: LogG
    axis: int
    rows: int
    start: int

    def __init__(self, log_g: LogG, axis: int, rows: int, start: int, length: int) -> None:
        super().__init__()
        if isinstance(log_g, _Narrowed) and log_g.axis == axis:
            rows, start, log_g = log_g.rows, log_g.start + start, log_g.log_g
        self.log_g, self.axis, self.rows, self.start, self.length = log_g, axis, rows, start, length
        self._from_argument: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def __call__(self, u: Tensor) -> Tensor:
        self._follow(u)
        with self:
            return self.log_g(u)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands: list[Any] = []
        map_aggregate(args[:1] if func in _CASTS else (args, kwargs), operands.append)
        own = [operand for operand in operands if id(operand) in self._from_argument]
        if any(self._size(operand) == self.length for operand in own):
            args = [self._cut(arg) for arg in args]
            kwargs = {name: self._cut(arg) for name, arg in kwargs.items()}
        result = func(*args, **kwargs)
        if own:
            map_aggregate(result, self._follow)
        return result

    def _follow(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self._from_argument[id(value)] = value

    def _size(self, arg: Any) -> int | None:
        return arg.size(self.axis) if isinstance(arg, Tensor) and arg.dim() >= -self.axis else None

    def _cut(self, arg: Any) -> Any:
        has_all_rows = self._size(arg) == self.rows
        return arg.narrow(self.axis, self.start, self.length) if has_all_rows else arg
