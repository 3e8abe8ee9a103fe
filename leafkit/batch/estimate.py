"""Estimate the time and disk space of a run of notebooks, and choose how many run at a time."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numba
import numpy as np

from leafkit._cache import get_cache_directory, get_size_limit
from leafkit._parallel import count_workers, limit_native_threads
from leafkit.batch.workload import Sizes, count_work


class Cost(NamedTuple):
    """The CPU seconds on the reference machine, and the cache bytes, of one unit of a stage."""

    seconds: float
    byte_count: float = 0


# `benchmarks/estimate.py` refits the seconds of the next two tables to timed runs.
#: Stages that use every core. `workload.py` counts their units.
COSTS = {
    "drawing": Cost(0.084),  # synthetic leaves
    "decoding": Cost(0.012),  # source megapixels
    "segmenting": Cost(0.06, 2e5),  # images
    "pixels": Cost(0.012),  # megapixels
    "stored pixels": Cost(0.001, 0.7e6),
    "sift": Cost(0.013),  # megapixels
    "codebook": Cost(1.6e-5),  # batches x atoms
    "coding": Cost(5.8e-5),  # megapixels ** 0.75 x atoms
    "outline coding": Cost(4e-5),
    "features": Cost(1e-6, 86),  # images x atoms or words
    "fitting": Cost(8e-4, 300),  # images x splits
    "kernel": Cost(7e-10),  # images ** 2 x atoms x splits
    "mapping": Cost(0.35),  # megapixels
    "matching": Cost(3.6e-5, 2),  # images ** 2
    "voting": Cost(4e-5),  # megapixels x words
    "selecting": Cost(1e-5, 8),  # classes x centres ** 1.5 x splits
    "traits": Cost(0.024, 9e4),  # images
    "characters": Cost(0.06, 5e4),  # images
    "deep": Cost(1.0, 5e5),  # megapixels of the network's input
}
#: Seconds on one core: each notebook's imports, examples and plots, and numba's first compilation.
SERIAL_SECONDS = {
    "00": 40, "01": 44, "02": 36, "03": 44, "04": 64, "05": 32, "06": 28, "07": 36, "08": 48,
    "09": 36, "10": 32, "11": 28, "12": 48, "compiling": 25,
}  # fmt: skip

#: Calls a second of the two probes on the reference machine, one core of an AMD EPYC (Zen 5).
_REFERENCE_INTERPRETER_RATE, _REFERENCE_MATRIX_RATE = 230, 560
_VECTORIZED_STAGES = ("codebook", "coding", "outline coding", "kernel", "voting", "deep")
_PROBE_SECONDS, _PROBE_MATRIX_SIDE, _PROBE_LOOP_LENGTH = 0.3, 384, 20_000
_OUTPUT_BYTES = 1e6  # of one notebook's figures and executed copy
#: A kernel needs 0.4 to 0.8 GB within these sizes, and several GB at the paper's.
_MAX_CONCURRENT_COUNT, _MAX_CONCURRENT_FEATURES, _MAX_CONCURRENT_RESOLUTION = 4, 1000 * 256, 512


class MachineSpeed(NamedTuple):
    """One core's speeds relative to the reference machine, and the speed-up from all threads."""

    interpreter: float
    matrix: float
    speedup: float


@dataclass(frozen=True)
class Estimate:
    """What a run needs if the cache is empty.

    Attributes
    ----------
    seconds : float
        Elapsed time.
    cache_bytes, output_bytes : float
        Written to the cache, before any eviction, and to the output directory.
    image_count, thread_count : int
    """

    seconds: float
    cache_bytes: float
    output_bytes: float
    image_count: int
    thread_count: int

    def __str__(self) -> str:
        hours, minutes = self.seconds / 3600, self.seconds / 60
        duration = f"{minutes:.0f} min" if minutes >= 10 else f"{minutes:.1f} min"
        duration = f"{hours:.1f} h" if hours >= 2 else duration
        return (
            f"Estimated time: {duration} for {self.image_count:,} images on {self.thread_count} "
            f"{'core' if self.thread_count == 1 else 'cores'}; less if results are cached\n"
            f"Estimated disk: {min(self.cache_bytes, get_size_limit()) / 1e9:.2f} GB in "
            f"{get_cache_directory()}, and {self.output_bytes / 1e6:.0f} MB of output"
        )


def count_concurrent_notebooks(sizes: Mapping[str, Sizes]) -> int:
    """Return how many notebooks run at a time: one, unless they are small and may use every core.

    Parameters
    ----------
    sizes : mapping of str to Sizes
        From `resolve_sizes`.

    Returns
    -------
    int
    """
    are_small = all(
        each.given["profile"] == "quick"
        and each.given.get("jobs", -1) == -1
        and each.given.get("leaves", "largest") == "largest"  # else the leaf count is unknown
        and len(each.catalog) * each.n_atoms <= _MAX_CONCURRENT_FEATURES
        and each.resolution <= _MAX_CONCURRENT_RESOLUTION
        for each in sizes.values()
    )
    if not are_small or (core_count := count_workers(-1)) == 1:
        return 1
    # One more than the cores, because a notebook may be waiting for an entry of another.
    return min(core_count + 1, _MAX_CONCURRENT_COUNT, len(sizes))


def estimate_run(sizes: Mapping[str, Sizes]) -> Estimate:
    """Estimate a run from the sizes of its notebooks and a one-second probe of this machine.

    Parameters
    ----------
    sizes : mapping of str to Sizes
        From `resolve_sizes`.

    Returns
    -------
    Estimate
    """
    first, work = next(iter(sizes.values())), count_work(sizes)
    speed = measure_speed(thread_count := count_workers(first.given.get("jobs", -1)))
    terms = list(predict_seconds(work, speed).values())
    serial = sum(x for each in terms for name, x in each.items() if name in SERIAL_SECONDS)
    totals = [sum(each.values()) for each in terms]
    seconds = sum(totals)
    if (concurrent_count := count_concurrent_notebooks(sizes)) > 1:
        serial_speedup = min(concurrent_count, speed.speedup)
        seconds = max(seconds - serial + serial / serial_speedup, *totals)
    if not _has_compiled_kernels():
        seconds += SERIAL_SECONDS["compiling"] / speed.interpreter
    cache_bytes = sum(COSTS[k].byte_count * v for each in work.values() for k, v in each.items())
    output_bytes = _OUTPUT_BYTES * len(sizes)
    return Estimate(seconds, cache_bytes, output_bytes, len(first.catalog), thread_count)


def predict_seconds(
    work: Mapping[str, Mapping[str, float]], speed: MachineSpeed
) -> dict[str, dict[str, float]]:
    """Predict the elapsed seconds of each stage, if the notebooks run one at a time.

    Parameters
    ----------
    work : mapping
        From `count_work`.
    speed : MachineSpeed

    Returns
    -------
    dict of dict
        By notebook, then by key of `COSTS` or `SERIAL_SECONDS`.
    """
    rates = dict.fromkeys(COSTS, speed.interpreter) | dict.fromkeys(
        _VECTORIZED_STAGES, speed.matrix
    )
    return {
        number: {number: SERIAL_SECONDS.get(number, 0) / speed.interpreter}
        | {k: v * COSTS[k].seconds / rates[k] / speed.speedup for k, v in units.items()}
        for number, units in work.items()
    }


def measure_speed(thread_count: int) -> MachineSpeed:
    """Time a Python loop and a matrix product, and that product in `thread_count` threads.

    Parameters
    ----------
    thread_count : int

    Returns
    -------
    MachineSpeed
        `speedup` is below `thread_count` if cores are shared, or busy with other programs.
    """
    matrix = np.ones((_PROBE_MATRIX_SIDE,) * 2, np.float32)

    def measure_rates(function: Callable[[], object]) -> tuple[float, float]:
        """Return the calls in each CPU second, and in each elapsed second."""
        start, cpu_start, call_count = time.perf_counter(), time.thread_time(), 0
        while (cpu_seconds := time.thread_time() - cpu_start) < _PROBE_SECONDS:
            function()
            call_count += 1
        return call_count / cpu_seconds, call_count / (time.perf_counter() - start)

    with limit_native_threads(), ThreadPoolExecutor(thread_count) as executor:
        loop_rate = measure_rates(lambda: {str(x): x for x in range(_PROBE_LOOP_LENGTH)})[0]
        matrix_rate = measure_rates(lambda: matrix @ matrix)[0]
        rates = list(executor.map(measure_rates, [lambda: matrix @ matrix] * thread_count))
    speedup = min(sum(rate for _, rate in rates) / matrix_rate, thread_count)
    return MachineSpeed(
        loop_rate / _REFERENCE_INTERPRETER_RATE, matrix_rate / _REFERENCE_MATRIX_RATE, speedup
    )


def _has_compiled_kernels() -> bool:
    directory = Path(numba.config.CACHE_DIR or Path(__file__).parents[1])  # type: ignore[attr-defined]
    return any(directory.rglob("lasso.*.nbi"))
