"""Numba's options, and the cache of compiled kernels on disk."""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import llvmlite
import numba
from numba import types
from numba.core import caching, ccallback, codegen, compiler, serialize
from numba.extending import overload


class _LinkOnly(codegen.JITCodeLibrary):
    """A helper's code, which only kernels call.

    Numba would optimise and assemble each helper by itself, and again inside each of its callers.
    That takes several times as long as doing it once, in the kernel.
    """

    codegen = SimpleNamespace(set_env=lambda *args: None)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0


class _HelperCompiler(compiler.Compiler):
    def define_pipelines(self) -> Any:
        self.state.library = _LinkOnly(self.state.targetctx.codegen(), "helper")
        return super().define_pipelines()


# Of the fast-math flags, "nnan" would lose NaN rows and "reassoc" would undo exact arithmetic.
_OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}}
_HELPER = {**_OPTIONS, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_HELPER["pipeline_class"] = _HelperCompiler

inlined = numba.njit(**_HELPER, forceinline=True)
summing = numba.njit(**{**_HELPER, "fastmath": {"contract", "reassoc", "nsz"}}, forceinline=True)
outlined = numba.njit(**_HELPER)


def by_type(choose: Callable[..., Any]) -> Any:
    """Make a function whose body `choose` picks from the types of its arguments."""

    def function(*args: Any) -> Any:
        raise NotImplementedError("only kernels can call this")

    function.__module__ = "numba"  # so that binding leaves it alone
    overload(function, strict=False, jit_options={**_HELPER, "forceinline": True})(choose)
    return function


def compile_entry(entry: Any, variant: str) -> Any:
    """A C function of (start, stop, words), from the disk if it is there and intact."""
    name = hashlib.sha256(f"{variant} {_environment()}".encode()).hexdigest()[:24]
    entry.__qualname__ = f"kernel_{name}"  # Symbols are shared by the whole process.
    arguments = types.int64, types.int64, types.CPointer(types.int64)
    compiled: Any = ccallback.CFunc(entry, (arguments, types.int64), {}, _OPTIONS)
    with contextlib.suppress(RuntimeError):  # There is nowhere to write.
        cache = compiled._cache = caching.FunctionCache(entry)
        cache._cache_file = _Entry(Path(cache.cache_path), name)
    compiled.compile()
    return compiled


class _Entry:
    """One variant's own file, which starts with a checksum.

    Numba's store has one index for all variants, which processes that compile at once can cross.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name

    def load(self, key: Any) -> Any:
        try:
            stored = self._path(key).read_bytes()
        except OSError:
            return None
        checksum, body = stored[:32], stored[32:]
        return pickle.loads(body) if checksum == self._checksum(body) else None

    def save(self, key: Any, data: Any) -> None:
        body = serialize.dumps(data)
        with contextlib.suppress(OSError):
            with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
                file.write(self._checksum(body) + body)
            os.chmod(file.name, 0o644)
            os.replace(file.name, self._path(key))

    def _path(self, key: Any) -> Path:
        processor = hashlib.sha256(repr(key[1]).encode()).hexdigest()[:8]
        return self._folder / f"{self._name}-{processor}.kernel"

    def _checksum(self, body: bytes) -> bytes:
        return hashlib.sha256(self._name.encode() + body).digest()


@functools.cache
def _environment() -> str:
    """All that a kernel's machine code depends on, but for the processor."""
    sources = Path(__file__).parents[2].rglob("*.py")
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()
    return f"{digest} {sys.version} {numba.__version__} {llvmlite.__version__}"
