"""Repeating a small call's allocations and launches, without the Python that worked them out.

That Python takes longer than the kernels of a small batch. What it decides depends only on the
constants and on the tensors' forms, so the second call with the same ones is watched. If it does
nothing but allocate and launch, later calls repeat just that.
"""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from operator import itemgetter
from typing import Any, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._tensors.torch_internals import empty_on_cpu, is_plain, tensor_guards
from .choice import KernelError, chosen
from .operands import form

_MOST_KEYS, _MOST_FORMS = 1024, 16
_LARGEST_BYTES = 2**22  # Beside larger tensors the Python does not count.

# Torch's functions and attributes that allocate, and those that touch no values.
_ALLOCATING = {"empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_HARMLESS = set(
    "_has_storage _is_zerotensor data_ptr device dim dtype get_device is_contiguous is_cpu is_meta "
    "is_neg numel requires_grad shape size storage_offset stride untyped_storage".split()
)

Replay = Callable[[Sequence[Any]], Any]


class Watcher(TorchFunctionMode):
    """Notices work on tensors. Launchers, and allocators that go round torch, call it."""

    def __init__(self) -> None:
        self.launches: list[tuple[Callable[..., Any], Sequence[Tensor]]] = []
        self.allocated: list[Tensor] = []
        self.does_more = False

    def allocate(self, tensor: Tensor) -> None:
        if not self.does_more:  # A call that works in chunks must be able to free each one.
            self.allocated.append(tensor)

    def launch(self, launcher: Callable[..., Any], tensors: Sequence[Tensor]) -> Any:
        """What a launcher does with its tensors is part of the launch."""
        if not self.does_more:
            self.launches.append((launcher, tensors))
        token = watching.set(None)
        try:
            return launcher(*tensors)
        finally:
            watching.reset(token)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if watching.get() is None:
            return result
        name = getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", "")
        if name in _ALLOCATING:
            self.allocate(result)
        elif name not in _HARMLESS:
            self.does_more = True
        return result


watching: ContextVar[Watcher | None] = ContextVar("torch_vmf_watcher", default=None)


class Call:
    """`function(tensors, constants)`, for plain tensors of one form. It gives one or several."""

    def __init__(
        self, function: Callable[..., Any], tensors: Sequence[Any], constants: tuple
    ) -> None:
        self.function, self.constants = function, constants
        self.absent = [place for place, tensor in enumerate(tensors) if tensor is None]
        self.matches = tensor_guards(*[tensor for tensor in tensors if tensor is not None])
        self.calls, self.replay = 0, cast(Replay | None, None)

    def run(self, tensors: Sequence[Any]) -> Any:
        if watching.get() is None:  # Otherwise the outer call will be repeated as a whole.
            if self.replay is None:
                self.calls += 1
                if self.calls == 2:
                    return self._watch(tensors)
            elif (outputs := self.replay(tensors)) is not None:
                return outputs
        return self.function(tensors, self.constants)

    def _watch(self, tensors: Sequence[Any]) -> Any:
        token = watching.set(watcher := Watcher())
        try:
            with watcher:
                outputs = self.function(tensors, self.constants)
        finally:
            watching.reset(token)
        are_distinct = len(set(map(id, tensors)) - {id(None)}) == len(tensors) - len(self.absent)
        if are_distinct and outputs is not None and not watcher.does_more:
            self.replay = _replay(watcher, tensors, outputs)
        return outputs


_calls: dict[Any, list[Call]] = {}


def find_call(
    function: Callable[..., Any], tensors: Sequence[Any], constants: tuple
) -> Call | None:
    """None unless the tensors are plain. Any of them may be None."""
    if not is_plain():
        return None
    for call in _calls.get(key := (function, constants, chosen.get()), ()):
        if not call.absent:
            if call.matches(*tensors):
                return call
        elif all(tensors[place] is None for place in call.absent):
            given = [tensor for place, tensor in enumerate(tensors) if place not in call.absent]
            if call.matches(*given):
                return call
    if not is_plain(*tensors):
        return None
    if len(_calls) >= _MOST_KEYS:
        _calls.clear()
    call = Call(function, tensors, constants)
    _calls[key] = [call, *_calls.get(key, ())][:_MOST_FORMS]
    return call


def _replay(watcher: Watcher, inputs: Sequence[Any], outputs: Any) -> Replay | None:
    """A function of other such inputs. It gives None where the general route has more to do."""
    new, is_single = watcher.allocated, isinstance(outputs, Tensor)
    if any(tensor.nbytes >= _LARGEST_BYTES for tensor in new):
        return None
    places = {id(tensor): place for place, tensor in enumerate([*inputs, *new])}
    tables = [t for _, used in watcher.launches for t in used if id(t) not in places]
    kept = [None, *tables]
    places |= {id(tensor): place - len(kept) for place, tensor in enumerate(kept)}
    results: list[Any] = [
        places.get(id(tensor)) for tensor in ([outputs] if is_single else outputs)
    ]
    if None in results:
        return None
    steps = [(run, itemgetter(*(places[id(t)] for t in used))) for run, used in watcher.launches]
    allocators = [_allocator(tensor) for tensor in new]
    read = {id(tensor) for _, used in watcher.launches for tensor in used}
    extents = [(n, form(t).extent, t.itemsize) for n, t in enumerate(inputs) if id(t) in read]

    def replay(inputs: Sequence[Any]) -> Any:
        for place, extent, size in extents:  # as in `form`
            tensor = inputs[place]
            if tensor.untyped_storage().nbytes() < (extent + tensor.storage_offset()) * size:
                return None
        every = [*inputs, *[allocate() for allocate in allocators], *kept]
        try:
            for launch, arguments in steps:
                if launch(*arguments(every)):
                    return None
        except KernelError:
            return None
        return every[results[0]] if is_single else tuple([every[place] for place in results])

    return replay


def _allocator(like: Tensor) -> Callable[[], Tensor]:
    layout = tuple(like.shape), like.stride()
    if like.is_cpu:
        return functools.partial(empty_on_cpu, *layout, like.dtype)
    return functools.partial(torch.empty_strided, *layout, dtype=like.dtype, device=like.device)
