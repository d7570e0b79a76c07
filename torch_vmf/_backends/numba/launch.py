"""Compiling kernels on first use, and running them on tensors across threads."""

import ctypes
import functools
import itertools
import math
import mmap
import os
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from ..._tensors.torch_internals import empty_on_cpu
from ..binding import Binder, Choices, label
from ..choice import compiling, reporting
from ..replay import watching
from ..tables import Series, Table
from . import primitives
from .compiler import compile_entry, inlined
from .memory import BFLOAT16, FLOAT16

_SCALARS = {
    torch.int64: types.int64,
    torch.int32: types.int32,
    torch.float64: types.float64,
    torch.float32: types.float32,
    torch.float16: FLOAT16,
    torch.bfloat16: BFLOAT16,
}
_NANOSECONDS_PER_THREAD = 150_000  # Waking a thread for less work than this gains nothing.
_HUGE_BYTES = 2**22
_CPU = torch.device("cpu")
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_char_p)

Launch = Callable[..., int]
Allocate = Callable[[], Tensor]
_address = Tensor.data_ptr
binder = Binder(
    primitives, inlined, lambda v: primitives.unrolled(v) if isinstance(v, Series) else v
)


class Kernel:
    """A function `(start, stop, *constants, *pointers)` that handles one range of a job's items.

    It returns flags, which the launch returns too. Only the variants that are called get compiled.
    Numba's own threading layers are each unsafe under fork or under threads, so ranges go to a
    plain thread pool, with the GIL released.
    """

    def __init__(self, function: Callable[..., int]) -> None:
        self._function = function
        self._variants: dict[Any, Any] = {}

    def plan(
        self,
        items: int,
        nanoseconds_each: float,
        dtypes: Sequence[Any] | int,
        constants: Sequence[Any],
        choices: Choices = (),
        held: Any = None,
    ) -> Launch:
        """A function that runs the job on tensors.

        Args:
            items: the size of the job.
            nanoseconds_each: roughly, to choose the number of threads.
            dtypes: of the tensors, with `int` for one that is passed as an address. Given a count,
                the kernel gets one pointer to that many addresses.
            constants: ints, tensors, tables, or tuples of these.
            choices: names for binding to replace.
            held: anything else that the kernel reads, to be kept alive.
        """
        if not items:
            return lambda *tensors: 0
        count, kinds = (dtypes, None) if isinstance(dtypes, int) else (len(dtypes), tuple(dtypes))
        run = _ENTRY(self._variant(_kinds(tuple(constants)), kinds, choices).address)
        words = list(_words(constants))
        fixed, pack = struct.pack(f"{len(words)}q", *words), struct.Struct(f"{count}q").pack
        worthwhile = min(items, int(items * nanoseconds_each / _NANOSECONDS_PER_THREAD))

        # Holding the tensors keeps an interrupt from freeing them under a running thread.
        def launch(*tensors: Tensor, held: Any = (constants, held)) -> int:
            if watcher := watching.get():
                return watcher.launch(launch, tensors)
            packed = fixed + pack(*map(_address, tensors))
            if worthwhile < 2 or (threads := min(worthwhile, torch.get_num_threads())) < 2:
                return run(0, items, packed)
            return _share(lambda *ends, held=(held, tensors): run(*ends, packed), items, threads)

        return launch

    def _variant(self, constants: Any, dtypes: Any, choices: Choices) -> Any:
        key = constants, dtypes, choices
        with compiling, reporting("numba", "could not compile a kernel"):
            if key not in self._variants:
                names = [label(self._function), constants, dtypes, *(label(v) for _, v in choices)]
                entry = binder.copy(_entry, ())
                entry.__globals__["kernel"] = binder.bind(self._function, choices)
                entry.__globals__["unpack"] = _unpacker(constants, dtypes)
                self._variants[key] = compile_entry(entry, repr(names))
            return self._variants[key]


kernel: Any = None  # Each variant has its own of these two.
unpack: Any = None


def _entry(start: int, stop: int, words: Any) -> int:
    return kernel(start, stop, *unpack(words))


def _kinds(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_kinds, value))
    return torch.float64 if isinstance(value, Table) else getattr(value, "dtype", int)


def _words(values: Sequence[Any]) -> Iterator[int]:
    for value in values:
        if isinstance(value, tuple):
            yield from _words(value)
        elif isinstance(value, Table | Tensor):
            yield (value.on(_CPU) if isinstance(value, Table) else value).data_ptr()
        else:
            yield value


def _unpacker(constants: tuple[Any, ...], dtypes: tuple[Any, ...] | None) -> Any:
    """An intrinsic that reads a kernel's arguments from 64-bit words."""

    def type_of(kind: Any) -> Any:
        if isinstance(kind, tuple):
            return types.BaseTuple.from_types([type_of(part) for part in kind])
        return types.int64 if kind is int else types.CPointer(_SCALARS[kind])

    result = type_of(constants + ((torch.int64,) if dtypes is None else dtypes))

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        places = (builder.gep(args[0], [args[0].type.pointee(n)]) for n in itertools.count())

        def read(kind: Any) -> Any:
            if isinstance(kind, types.BaseTuple):
                return context.make_tuple(builder, kind, [read(part) for part in kind])
            word = builder.load(next(places))
            return (
                word
                if kind == types.int64
                else builder.inttoptr(word, context.get_value_type(kind))
            )

        values = [read(kind) for kind in list(result)[: len(constants) + len(dtypes or ())]]
        return context.make_tuple(builder, result, values + [next(places)] * (dtypes is None))

    return intrinsic(lambda typing, words: (result(words), generate))


def constant(values: Any) -> Tensor:
    """Integers for kernels to read, whatever torch's default device is."""
    return torch.from_numpy(np.array(values, dtype=np.int64))


def allocator(shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] = ()) -> Allocate:
    """A function that makes empty tensors, which are contiguous by default."""
    strides = strides or torch.empty(shape, device="meta").stride()
    layout = tuple(shape), tuple(strides), dtype
    is_huge = math.prod(shape) * dtype.itemsize >= _HUGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE")

    def allocate() -> Tensor:
        tensor = empty_on_cpu(*layout)
        if watcher := watching.get():
            watcher.allocate(tensor)
        if is_huge:  # As in NumPy: faulting in small pages outlasts a kernel.
            start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
            size = ctypes.c_size_t(tensor.nbytes - mmap.PAGESIZE)
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, mmap.MADV_HUGEPAGE)
        return tensor

    return allocate


def _share(run: Callable[[int, int], int], items: int, threads: int) -> int:
    """Let threads take pieces until none is left, so that a slow or busy one delays nobody."""
    size = -(-items // (8 * threads))
    starts, lock = iter(range(0, items, size)), threading.Lock()

    def work() -> int:
        flags = 0
        while True:
            with lock:
                start = next(starts, None)
            if start is None:
                return flags
            flags |= run(start, min(start + size, items))

    try:
        helpers = [_pool().submit(work) for _ in range(threads - 1)]
    except RuntimeError:  # The pool takes no work once the main thread has ended.
        helpers = []
    flags = work()
    for helper in helpers:
        if not helper.cancel():
            flags |= helper.result()
    return flags


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="torch_vmf")


if hasattr(os, "register_at_fork"):  # A forked child inherits the pool but not its threads.
    os.register_at_fork(after_in_child=_pool.cache_clear)
