"""Shared by the benchmarks: the directory of real images, and timing functions."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

DATA = Path(os.environ.get("LEAFKIT_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


def measure_best_time(call: Callable[[], object], repeats: int = 3) -> float:
    """Return the shortest wall-clock time of `repeats` calls, in seconds."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def time_command(*command: object, cache: object) -> str:
    """Run Python with the arguments `command`; format its time, peak memory and first line."""
    start, environment = time.perf_counter(), os.environ | {"LEAFKIT_CACHE": str(cache)}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    arguments = [sys.executable, *map(str, command)]
    with subprocess.Popen(arguments, env=environment, **streams) as process:
        lines = process.stdout.read().decode().splitlines()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return f"{time.perf_counter() - start:7.2f} s, {usage.ru_maxrss / 1e6:.2f} GB: {lines[0][:60]}"
