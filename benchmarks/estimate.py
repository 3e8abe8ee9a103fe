"""Refit the tables of `leafkit.batch.estimate` to timed runs on this machine, which must be idle.

Each run needs an empty cache, compiled kernels and one notebook at a time (give `--jobs`):

    leafkit figures --jobs 2 --out quick 2> quick.log
    python benchmarks/estimate.py synthetic quick quick.log [DATA OUT LOG ...]
"""

import json
import re
import sys
from itertools import batched
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from leafkit._parallel import count_workers
from leafkit.batch.estimate import COSTS, SERIAL_SECONDS, measure_speed, predict_seconds
from leafkit.batch.workload import count_work, resolve_sizes

PRIOR_WEIGHT = 0.1  # keeps a coefficient that the runs do not determine near its present value


def read_run(data: str, out: str, log: str) -> pd.DataFrame:
    """Return each notebook's predicted seconds by stage, and its `measured` seconds."""
    measured = dict(re.findall(r"(\d\d_\w+): \d+ figures in (\d+) s", Path(log).read_text("utf-8")))
    entries = json.loads(Path(out, "run.json").read_text("utf-8"))["notebooks"]
    arguments = {Path(x): entries[x]["parameters"] | {"data": data} for x in sorted(measured)}
    speed = measure_speed(count_workers(next(iter(arguments.values())).get("jobs", -1)))
    table = pd.DataFrame(predict_seconds(count_work(resolve_sizes(arguments)), speed)).T
    return table.assign(measured=[float(measured[name]) for name in sorted(measured)])


def main() -> None:
    runs = {run[1]: read_run(*run) for run in batched(sys.argv[1:], 3, strict=True)}
    terms = pd.concat(runs).fillna(0)
    measured = terms.pop("measured")

    def compute_residuals(log_factors: np.ndarray) -> np.ndarray:
        return np.r_[np.log(terms @ np.exp(log_factors) / measured), PRIOR_WEIGHT * log_factors]

    factors = np.exp(least_squares(compute_residuals, np.zeros(terms.shape[1])).x)
    table = pd.DataFrame({"measured": measured, "before": terms.sum(axis=1)})
    table["after"] = terms @ factors
    print(table.round(), table.groupby(level=0).sum().round(), sep="\n")
    seconds = SERIAL_SECONDS | {name: cost.seconds for name, cost in COSTS.items()}
    for name, factor in sorted(zip(terms, factors, strict=True)):
        print(f"{name}: {seconds[name]:.2g} -> {seconds[name] * factor:.2g}")


if __name__ == "__main__":
    main()
