"""Ordered parallel map over threads or a Dask cluster, with a progress bar.

Local workers are threads: the kernels, OpenCV, Pillow and BLAS all release the GIL, and threads
need no start-up and no copies. BLAS and OpenMP get one thread per worker, so the order of every
summation, and therefore the result, is independent of the number of workers.
"""

import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import cache, partial
from itertools import chain
from typing import Any

import cv2
import joblib
from threadpoolctl import ThreadpoolController

from leafkit._code_version import exclude_from_version, get_code_version, pin_versions
from leafkit._progress import track_progress
from leafkit.errors import InputError

#: A number of threads, read as scikit-learn reads `n_jobs`, or a cluster's executor.
type Jobs = int | Executor | None

_LARGE_BLOCK_BYTES = 31 * 2**20  # glibc adapts its mmap threshold up to 32 MiB
_MIN_BATCH_COUNT = 64  # for load balancing
_MAX_THREAD_BATCH, _MAX_CLUSTER_BATCH = 4, 32  # items in one task


def count_workers(jobs: Jobs) -> int:
    """Return the number of local threads: 1 for None; every core for -1 or a cluster."""
    if jobs == 0:
        raise InputError("jobs must be a number of workers, or -1 for every core, not 0")
    return joblib.effective_n_jobs(-1 if isinstance(jobs, Executor) else jobs or 1)


@contextmanager
def open_workers(jobs: Jobs, scheduler: Any = None) -> Iterator[Jobs]:
    """Yield the executor of a Dask `scheduler` (an address or a client), or else `jobs`."""
    count_workers(jobs)
    with ExitStack() as stack:
        if isinstance(scheduler, str):
            try:
                from distributed import Client

                scheduler = stack.enter_context(Client(scheduler, set_as_default=False))
            except ImportError as error:
                raise InputError("a scheduler needs Dask: install the extra `cluster`") from error
            except (OSError, ValueError) as error:
                raise InputError(f"no Dask scheduler answers at {scheduler}: {error}") from error
        yield jobs if scheduler is None else scheduler.get_executor(pure=False)


@cache
def _find_thread_pools(module_count: int) -> ThreadpoolController:
    """Return the native thread pools. The scan is slow, so `module_count` keys its cache."""
    return ThreadpoolController()


@exclude_from_version
@contextmanager
def limit_native_threads() -> Iterator[None]:
    """Limit BLAS, OpenMP and OpenCV to one thread inside the block."""
    with _find_thread_pools(len(sys.modules)).limit(limits=1), ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # OpenCV has one pool for all
            stack.callback(cv2.setNumThreads, cv2.getNumThreads())
            cv2.setNumThreads(1)
        yield


@cache
def _raise_allocator_threshold() -> None:
    """Free one large block, after which glibc reuses smaller ones instead of unmapping them.

    Otherwise each temporary image is mapped anew, and its page faults take a quarter of the time.
    """
    bytes(_LARGE_BLOCK_BYTES)


def _get_code_hashes(value: Any) -> list[str | None]:
    """Return a hash of each function and estimator class in a task; None for user code."""
    if isinstance(value, partial):
        value = (value.func, *value.args, *value.keywords.values())
    if isinstance(value, tuple):
        return [each for item in value for each in _get_code_hashes(item)]
    if not isinstance(value, types.FunctionType):
        if not (hasattr(value, "get_params") or callable(value)):
            return []
        value = type(value)
    version = get_code_version(value)
    return [version.portable_hash if version.is_cacheable else None]


def _run_batch[Item, Output](
    function: Callable[[Item], Output],
    client_hashes: list[str | None] | None,
    batch: Sequence[Item],
) -> list[Output]:
    if client_hashes is not None and client_hashes != _get_code_hashes((function, batch[0])):
        raise InputError(
            "a Dask worker's code differs from this process's: install the same versions of "
            "leafkit and its libraries on both, and restart them after an edit"
        )
    with limit_native_threads():  # OpenMP's limit belongs to each thread
        return [function(item) for item in batch]


@exclude_from_version
def stream_parallel[Item, Output](
    function: Callable[[Item], Output],
    items: Sequence[Item],
    *,
    jobs: Jobs = -1,
    label: str | None = None,
) -> Iterator[Output]:
    """Apply `function` to each item in parallel.

    Parameters
    ----------
    function : callable
    items : sequence
    jobs : int, Executor or None
        See `count_workers`.
    label : str, optional
        Caption of the progress bar. Without it, no bar is shown.

    Yields
    ------
    object
        `function(item)`, in the order of `items`.
    """
    _raise_allocator_threshold()
    max_size = _MAX_CLUSTER_BATCH if isinstance(jobs, Executor) else _MAX_THREAD_BATCH
    size = min(len(items) // _MIN_BATCH_COUNT, max_size) or 1
    batches = [items[start : start + size] for start in range(0, len(items), size)]
    # Results are stored under keys of this process's code, so a worker must run the same code.
    hashes = (
        _get_code_hashes((function, items[0])) if isinstance(jobs, Executor) and batches else None
    )
    with limit_native_threads(), ExitStack() as stack:
        if not isinstance(jobs, Executor):
            executor = ThreadPoolExecutor(count_workers(jobs), initializer=pin_versions)
            jobs = stack.enter_context(executor)
        # Closing the results cancels the batches that have not started, as after Ctrl-C.
        results: Any = jobs.map(partial(_run_batch, function, hashes), batches)
        outputs = chain.from_iterable(stack.enter_context(closing(results)))
        yield from track_progress(outputs, label, len(items))


def map_parallel[Item, Output](
    function: Callable[[Item], Output],
    items: Sequence[Item],
    *,
    jobs: Jobs = -1,
    label: str | None = None,
) -> list[Output]:
    """Return the outputs of `stream_parallel` as a list."""
    return list(stream_parallel(function, items, jobs=jobs, label=label))
