"""The one way Shoal compiles code: `kernel` for entry points, `inline` for what they call.

Kernels release the GIL, allocate nothing and do no I/O. Without allocation they need no
reference counting, which makes them faster to run, to compile and to load.
"""

import functools
import hashlib
import logging
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numba
from numba.core import caching
from numba.extending import overload

_COMPILED = b"numba", b".jit ", b"\nSKIPPED =", b"\nLARGEST ="  # code, or constants that it freezes
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
INLINE_OPTIONS = {**_OPTIONS, "forceinline": True, "no_cpython_wrapper": True}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile on first use, and keep the machine code on disk."""
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    dispatcher.__reduce_ex__ = lambda _: function.__qualname__  # so a copy has the same cache
    with suppress(RuntimeError):  # no folder is writable, so each process compiles for itself
        dispatcher._cache = _Cache(function)
    return cast(Function, dispatcher)


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile into the kernels that call it. It cannot be called from Python."""
    return cast(Function, numba.njit(**INLINE_OPTIONS)(function))


def by_class[Function: Callable[..., Any]](function: Function) -> Function:
    """In kernels, a call is one of the method with its name, of the NamedTuple that comes first.

    So each class gets its own machine code, which a function passed as a value would not.
    """

    @functools.wraps(function)
    def choose(own: Any, *_: Any) -> Any:
        return getattr(own.instance_class, function.__name__)

    overload(function, jit_options=INLINE_OPTIONS, strict=False)(choose)
    return function


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    """Numba's disk cache, with one self-contained file for each compiled signature.

    The stock cache misses edits to callees in other files, lets two processes that compile at
    once overwrite each other's entries, and loads the whole compiler before it reads a file.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        path = self._path(sig, target_context.codegen())
        with suppress(OSError, EOFError, pickle.UnpicklingError), path.open("rb") as file:
            if pickle.load(file) == self._stamp():
                return self._impl.rebuild(target_context, pickle.load(file))
        _announce()
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):
            self._impl.locator.ensure_cache_path()
            with self._cache_file._open_for_write(str(self._path(sig, data.codegen))) as file:
                pickle.dump(self._stamp(), file)
                file.write(caching.dumps(self._impl.reduce(data)))

    def _path(self, sig: Any, codegen: Any) -> Path:
        key = hashlib.sha256(repr((sig, codegen.magic_tuple())).encode()).hexdigest()[:16]
        return Path(self._cache_path, f"{self._impl.filename_base}.{key}.nbc")

    def _stamp(self) -> str:
        return _sources_digest(Path(self._py_func.__code__.co_filename))


@functools.cache
def _sources_digest(own_file: Path) -> str:
    """A digest of a kernel's own file and of every engine file that it could inline from."""
    return hashlib.sha256(_shared_digest() + own_file.read_bytes()).hexdigest()


@functools.cache
def _shared_digest() -> bytes:
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    digest = hashlib.sha256(f"{numba.__version__} {sys.version}".encode())
    digest.update(
        b"".join(source for source in sources if any(mark in source for mark in _COMPILED))
    )
    return digest.digest()


@functools.cache
def _announce() -> None:
    logging.getLogger("shoal").warning(
        "Compiling for this machine. It takes a few seconds, and later runs reuse the result."
    )
