"""Compiling each Numba kernel when it is first called, and caching its code for later runs."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from numba import njit
from numba.core.caching import NullCache

# Kernels allocate nothing, so they need no reference counts (`_nrt`).
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
# Numba notices a change to a kernel's own file, but not to the files that it imports.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_EDITION = hashlib.sha256(_SOURCES).hexdigest()[:8]
_LONGEST_WAIT = 120  # seconds to wait for another process that is compiling


def inlined(function: Callable[..., Any]) -> Any:
    """Decorate a helper of kernels, which Numba inlines. Python cannot call it."""
    options: dict[str, Any] = _OPTIONS | {"forceinline": True, "no_cpython_wrapper": True}
    return njit(function, **options)


def kernel(function: Callable[..., Any], nogil: bool = False) -> Any:
    """Compile `function` with Numba for calls from Python, with a cache on disk where possible.

    Args:
        nogil: Whether it releases the GIL. Kernels that hold it can share scratch memory.
    """
    function.__qualname__ += f"_{_EDITION}"
    dispatcher: Any = njit(function, nogil=nogil, **_OPTIONS)
    # Numba takes NUMBA_CACHE_DIR, this package's folder or the user's cache, if it can write there.
    with suppress(RuntimeError):
        dispatcher.enable_caching()
        dispatcher.compile = _one_process_at_a_time(dispatcher)
    return dispatcher


def _one_process_at_a_time(dispatcher: Any) -> Callable[[Any], Any]:
    """Return a replacement for a Numba dispatcher's `compile` that locks its cache on disk.

    Two processes that add to one Numba cache at once can file code under the wrong types.
    """
    compile_or_load = dispatcher.compile
    lock = Path(dispatcher.stats.cache_path) / f"{dispatcher.__name__}.lock"

    def compile_safely(signature: Any) -> Any:
        """Compile or load for these argument types. If the cache fails, empty it or do without."""
        # A full disk, a damaged file or a file system without locks must not end the run.
        with suppress(Exception), FileLock(lock, timeout=_LONGEST_WAIT):
            with suppress(Exception):
                return compile_or_load(signature)
            dispatcher._cache.flush()
            return compile_or_load(signature)
        dispatcher._cache = NullCache()
        return compile_or_load(signature)

    return compile_safely
