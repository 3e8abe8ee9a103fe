"""A disk cache of arrays, keyed by the data, settings and loaded code that they depend on.

Entries are written atomically and carry checksums. An entry that is corrupt, or that cannot be
written, is recomputed, so the cache never changes a result.
"""

import dataclasses
import enum
import functools
import hashlib
import logging
import os
import random
import types
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path, PurePath
from typing import Any

import cv2
import numba
import numpy as np
import PIL
import platformdirs
import scipy
import sklearn
from sklearn.base import BaseEstimator

from leafkit._code_version import exclude_from_version, get_code_version
from leafkit._entry_format import Arrays, deserialize_arrays, serialize_arrays
from leafkit._entry_lock import lock_entry
from leafkit._io import write_atomically
from leafkit.errors import InputError

DEFAULT_LIMIT_GB = 20
_EVICTION_INTERVAL = 0.02  # mean fraction of the size limit written between two evictions
_EVICTION_TARGET = 0.9  # fraction of the size limit that an eviction leaves
_SECONDS_PER_DAY = 86_400
_HEX = "[0-9a-f]"
#: Their versions are in every key that covers code. Any other library's is where the code uses it.
_LIBRARIES = (cv2, numba, np, PIL, scipy, sklearn)
#: Definitions from other packages may depend on state that no version number describes.
_CACHEABLE_PACKAGES = ("leafkit", "builtins", "math", *(each.__name__ for each in _LIBRARIES))
_UNCACHEABLE = "uncacheable:"
_IS_BYPASSED = ContextVar("is_cache_bypassed", default=False)


class EntryKind(enum.Enum):
    """Bulky intermediate values. Eviction treats each as older than it is, by its value in days.

    A long run thus evicts the features that it has finished with, not its images or results.
    """

    PIXELS = 1
    FEATURES = 2


def tag_key(key: str, kind: EntryKind) -> str:
    """Return `key` marked as that of an entry of `kind`."""
    return f"{key[:2]}-{kind.name.lower()}-{key}"


def get_cache_directory() -> Path:
    """Return `LEAFKIT_CACHE`, or else the user's cache directory."""
    return Path(os.environ.get("LEAFKIT_CACHE") or platformdirs.user_cache_dir("leafkit"))


def get_size_limit() -> float:
    """Return the size in bytes above which the least recently used entries are evicted."""
    text = os.environ.get("LEAFKIT_CACHE_GB") or str(DEFAULT_LIMIT_GB)
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise InputError(f"LEAFKIT_CACHE_GB must be a number of gigabytes, not {text!r}")


def _get_entry_path(key: str) -> Path:
    return get_cache_directory() / "entries" / key[:2] / f"{key}.bin"


@exclude_from_version
def has_entry(key: str) -> bool:
    """Return whether an entry is stored under `key`, without validating it."""
    return is_cacheable(key) and _get_entry_path(key).is_file()


@exclude_from_version
def read_entry(key: str) -> Arrays | None:
    """Return the arrays stored under `key`, or None if the entry is missing or corrupt."""
    if not is_cacheable(key):
        return None
    path = _get_entry_path(key)
    try:
        arrays = deserialize_arrays(bytearray(path.read_bytes()))
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)
    return arrays


@contextmanager
def bypass_cache() -> Iterator[None]:
    """Make `get_or_compute` neither read nor write entries in this thread, for timing."""
    with _IS_BYPASSED.set(True):
        yield


@exclude_from_version
def get_or_compute(key: str, compute: Callable[[], Arrays]) -> Arrays:
    """Return the entry under `key`, computing and storing it on a cache miss.

    Parameters
    ----------
    key : str
        From `compute_key`.
    compute : callable
        Takes no arguments and returns arrays by name.

    Returns
    -------
    dict of ndarray
    """
    if _IS_BYPASSED.get():
        return compute()
    if (arrays := read_entry(key)) is not None:
        return arrays
    if not is_cacheable(key):
        return compute()
    with lock_entry(key):
        return read_entry(key) or _write_entry(key, compute())


def _write_entry(key: str, arrays: Arrays) -> Arrays:
    try:
        with write_atomically(_get_entry_path(key)) as temporary_path:
            written = temporary_path.write_bytes(serialize_arrays(arrays))
    except OSError as error:
        _warn_once(f"cannot write to the cache in {get_cache_directory()} ({error.strerror})")
        return arrays
    # Listing the entries is slow, so evict at random, in proportion to the bytes written.
    if random.SystemRandom().random() * _EVICTION_INTERVAL * get_size_limit() < written:
        evict_entries(_EVICTION_TARGET * get_size_limit())
    return arrays


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger("leafkit").warning(message)


def list_entries() -> list[tuple[float, int, Path]]:
    """Return the last access time, size and path of each entry and orphaned temporary file."""
    entries = []
    for path in get_cache_directory().glob(f"entries/{_HEX * 2}/*{_HEX * 32}.???"):
        with suppress(OSError):  # another run may be evicting concurrently
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    return entries


def evict_entries(max_bytes: float) -> None:
    """Delete all but the most recently used entries that fit in `max_bytes`; see `EntryKind`."""
    offsets = {kind.name.lower(): kind.value * _SECONDS_PER_DAY for kind in EntryKind}

    def compute_priority(entry: tuple[float, int, Path]) -> float:
        return entry[0] - sum(offsets.get(part, 0) for part in entry[2].name.split("-"))

    for _, size, path in sorted(list_entries(), key=compute_priority, reverse=True):
        max_bytes -= max(size, 1)
        if max_bytes < 0:
            with suppress(OSError):
                path.unlink()


@exclude_from_version
def compute_key(*parts: Any) -> str:
    """Hash values, estimators and functions into a cache key.

    Parameters
    ----------
    *parts : object
        Everything that the cached value depends on. Settings named `n_jobs` are ignored.

    Returns
    -------
    str
        32 hex digits. If a part is user code, an unknown type or an uncacheable key, a
        unique key instead, under which nothing is read or stored.
    """
    text = repr(_describe_value(parts))
    if not is_cacheable(text):
        return _UNCACHEABLE + uuid.uuid4().hex
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def is_cacheable(key: str) -> bool:
    """Return whether `key` identifies everything that its value depends on."""
    return _UNCACHEABLE not in key


def _describe_value(value: Any) -> Any:
    if value is None or type(value) in (str, int, float, bool, bytes):
        return value
    if isinstance(value, np.ndarray | np.floating) and value.dtype.kind in "biufc":
        return [value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    if isinstance(value, np.ndarray | np.generic):
        return _describe_value(value.tolist())
    if isinstance(value, list | tuple):
        return [_describe_value(item) for item in value]
    if isinstance(value, dict):
        return sorted(
            (_describe_value(item) for item in value.items() if item[0] != "n_jobs"), key=repr
        )
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, enum.Enum):
        return _describe_value([type(value), value.value])
    if isinstance(value, functools.partial):
        return _describe_value([value.func, value.args, value.keywords])
    if isinstance(value, types.MethodType):
        return _describe_value([value.__func__, value.__self__])
    if isinstance(value, type | types.FunctionType):
        return _describe_code(value)
    # With its own `__sklearn_clone__`, as in `FrozenEstimator`, a clone keeps its fitted state.
    if getattr(type(value), "__sklearn_clone__", None) is BaseEstimator.__sklearn_clone__:
        state = getattr(value, "outside_state", None)
        return _describe_value([type(value), value.get_params(deep=False), state])
    if dataclasses.is_dataclass(value):
        return _describe_value([type(value), vars(value)])
    return _UNCACHEABLE


def _describe_code(definition: Any) -> Any:
    if str(definition.__module__).partition(".")[0] not in _CACHEABLE_PACKAGES:
        get_code_version(definition)  # resets the stale kernels of its leafkit base classes
        return _UNCACHEABLE
    version = get_code_version(definition)
    library_versions = [library.__version__ for library in _LIBRARIES]
    return [version.hash, library_versions] if version.is_cacheable else _UNCACHEABLE
