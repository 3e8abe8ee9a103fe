"""Locks that keep the concurrent notebooks of `leafkit figures` from computing one entry twice."""

import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

lazy import filelock

from leafkit._code_version import exclude_from_version

#: Names a temporary directory that the runner shares among its kernels, and deletes afterwards.
LOCK_DIRECTORY_VARIABLE = "LEAFKIT_LOCK_DIRECTORY"
_POLL_SECONDS = 0.02


@exclude_from_version
def lock_entry(key: str) -> AbstractContextManager:
    """Return a lock on the cache key `key`; outside concurrent notebooks, one that does nothing.

    Read the entry again after acquiring the lock, because its previous holder may have stored it.
    """
    if not (directory := os.environ.get(LOCK_DIRECTORY_VARIABLE)):
        return nullcontext()
    return filelock.FileLock(Path(directory, key.rpartition(":")[2]), poll_interval=_POLL_SECONDS)
