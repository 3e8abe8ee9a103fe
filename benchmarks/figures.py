"""Time, peak memory and cache size of `leafkit figures`, with an empty cache. Linux only.

python benchmarks/figures.py NEW_DIRECTORY [OPTION ...]    with the options of `leafkit figures`
"""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

POLL_SECONDS = 0.5


def measure_memory(process):
    """Return the resident bytes of a process and its descendants; shared pages count once."""
    total = 0
    for each in [process, *process.children(recursive=True)]:
        with suppress(psutil.Error):
            total += each.memory_full_info().pss
    return total


directory = Path(sys.argv[1])
directory.mkdir()
cache = directory / "cache"
command = [sys.executable, "-m", "leafkit", "figures", "--out", f"{directory}/figures"]
start, peak = time.perf_counter(), 0
process = psutil.Popen([*command, *sys.argv[2:]], env=os.environ | {"LEAFKIT_CACHE": cache})
while process.poll() is None:
    peak = max(peak, measure_memory(process))
    time.sleep(POLL_SECONDS)
seconds = time.perf_counter() - start
size = sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())
print(f"{seconds:.0f} s, {peak / 1e9:.2f} GB of memory, {size / 1e9:.2f} GB of cache")
sys.exit(process.returncode)
