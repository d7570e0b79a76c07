"""log g(k cos(theta)) for each row of parameters, a chunk of rows at a time.

Every call of the user's `log_g` is made here.
Each chunk is computed anew in the backward pass, or autograd would keep the nodes of all of them.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from .._backends.tables import along_nodes
from .._core.op import is_differentiated
from .._tensors.chunks import rows_per_chunk
from .._tensors.precision import to_widest
from .._tensors.stop_gradient import stop_gradient
from .._tensors.torch_internals import can_read_values, is_plain

LogG = Callable[[Tensor], Tensor]

# A bad row takes the least of these concentrations at which g is positive.
_STAND_INS = 1.0, 2.0**3, 2.0**6, 2.0**10, 2.0**20, 2.0**40


class Profile(NamedTuple):
    """The log-density on the sphere up to a constant. Cosines have shape (..., *k.shape).

    A bad row, such as padding, is the uniform law here, and sends no gradient to any parameter.
    """

    log_g: LogG
    k: Tensor  # in the widest dtype, and broadcast against the tensors that `log_g` closes over
    is_valid: Tensor | None = None  # None stands for all rows

    def detached(self, cosine: Tensor) -> Tensor:
        with torch.no_grad():
            return stop_gradient(self._call(cosine))

    def differentiable(self, cosine: Tensor) -> Tensor:
        if can_read_values(self.k, cosine):
            values = self._call(cosine)
            if not is_differentiated(values) or values.detach().sum().isfinite():
                return values
            values = stop_gradient(values)
        else:
            values = self.detached(cosine)
        # Where g is 0, log_g's derivative is seldom finite, and would spoil every sum it is in.
        is_finite = values.isfinite()
        return self._call(cosine.where(is_finite, 1)).where(is_finite, values)

    def is_differentiated(self) -> bool:
        """Whether a derivative in `k` or in a tensor of `log_g` may be asked for."""
        if is_differentiated(self.k):
            return True
        return torch.is_grad_enabled() and is_differentiated(self.log_g(self.k[None].clone()))

    def expand(self, rows: torch.Size) -> "Profile":
        is_valid = None if self.is_valid is None else self.is_valid.expand(rows)
        return Profile(self.log_g, self.k.expand(rows), is_valid)

    def _call(self, cosine: Tensor) -> Tensor:
        if self.is_valid is None:
            return to_widest(self.log_g(self.k * cosine))
        values = self.log_g(self.k * cosine.where(self.is_valid, 1))
        return to_widest(values).where(self.is_valid, 0)


def rows_of(log_g: LogG, k: Tensor) -> Tensor:
    """`k` in the widest dtype, broadcast against the tensors that `log_g` closes over."""
    k = to_widest(k)
    return k.expand_as(log_g(k.detach().clone()).detach())


def masked_profile(log_g: LogG, k: Tensor) -> Profile:
    """A row is bad if its concentration is, or if g has no mass there."""
    k = rows_of(log_g, k)
    fixed = stop_gradient(k)
    is_valid = (fixed >= 0) & (fixed < math.inf) & log_g(fixed[None].clone())[0].isfinite()
    if can_read_values(is_valid) and is_valid.all():
        return Profile(log_g, k)
    stand_ins = fixed.where(is_valid, along_nodes(_STAND_INS, fixed))
    stand_in = stand_ins.where(log_g(stand_ins.clone()).isfinite(), _STAND_INS[-1]).amin(0)
    return Profile(log_g, k.where(is_valid, stand_in), is_valid)


_LEAST_BYTES = 2**25  # Every chunk repeats some hundreds of small ops.
_TRIAL_COSINES = -0.9, -0.3, 0.1, 0.6, 0.9, 1.0
_CASTS = Tensor.to, Tensor.type_as  # They read no values of a second tensor.


class Scratch(NamedTuple):
    """In bytes."""

    per_row: int
    per_value: int = 0


def by_chunks_of_rows(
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
            return _join(
                functools.partial(by_chunks_of_rows, function, scratch), list(pieces), axis
            )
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
        followed = [operand for operand in operands if id(operand) in self._from_argument]
        if any(self._size(operand) == self.length for operand in followed):
            args = [self._cut(arg) for arg in args]
            kwargs = {name: self._cut(arg) for name, arg in kwargs.items()}
        result = func(*args, **kwargs)
        if followed:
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
