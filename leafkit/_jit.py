"""The decorator for all numba kernels.

numba's own `cache=True` checks only the kernel's source file, and raises where it cannot write.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba import njit
from numba.core.caching import FunctionCache, NullCache
from numba.extending import is_jitted

from leafkit._code_version import STATE_VERSIONS, get_code_version


def jit(*, cache: bool = True, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return `numba.njit(**options)` with a disk cache keyed on all callees and constants.

    With `cache=False` nothing is stored, but the kernel is still recompiled after a live edit.
    """

    def compile_kernel(function: Callable[..., Any]) -> Any:
        dispatcher: Any = njit(**options)(function)
        if is_jitted(dispatcher):  # False under NUMBA_DISABLE_JIT
            vars(dispatcher)["_cache"] = _KernelCache(dispatcher, cache)
        return dispatcher

    return compile_kernel


class _KernelCache(NullCache):
    """numba calls `load_overload` before each compilation, and `save_overload` after it."""

    def __init__(self, dispatcher: Any, uses_disk: bool) -> None:
        self._dispatcher, self._uses_disk = dispatcher, uses_disk
        self._disk_cache: Any = None

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        version, function = get_code_version(self._dispatcher), self._dispatcher.py_func
        STATE_VERSIONS[self._dispatcher] = version.hash
        # numba derives file names and linker symbols from this, so two versions never share one.
        function.__qualname__ = f"{function.__name__}_v{version.hash[:16]}"
        self._disk_cache = None
        if self._uses_disk and version.is_cacheable:
            with suppress(Exception):  # no writable directory, or any error from a damaged pickle
                self._disk_cache = FunctionCache(function)
                return self._disk_cache.load_overload(sig, target_context)
            self._remove_files(keep_current=False)
        return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        if self._disk_cache is not None:
            self._remove_files(keep_current=True)
            with suppress(Exception):  # a full disk, or a damaged index that is read-only
                self._disk_cache.save_overload(sig, cres)

    def _remove_files(self, *, keep_current: bool) -> None:
        if self._disk_cache is None:
            return
        function = self._dispatcher.py_func
        pattern = f"{Path(function.__code__.co_filename).stem}.{function.__name__}_v{'?' * 16}-*"
        with suppress(OSError):
            for path in Path(self._disk_cache.cache_path).glob(f"{pattern}.nb[ic]"):
                if not (keep_current and function.__qualname__ in path.name):
                    path.unlink()
