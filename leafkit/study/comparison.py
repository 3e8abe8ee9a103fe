"""Comparison of results with each other and with the values of Wilf et al. (2016)."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy from scipy import stats

from leafkit._cache import bypass_cache
from leafkit._parallel import limit_native_threads
from leafkit.errors import InputError
from leafkit.preprocessing.pipeline import Leaf
from leafkit.study.evaluation import Result, load_split_model

_MIN_TIMING_SECONDS = 0.1  # on Windows, the CPU clock advances in steps of 16 ms


class Published(NamedTuple):
    """A published accuracy and chance level with their SDs, in per cent; NaN where not given."""

    accuracy: float
    accuracy_sd: float = np.nan
    chance: float = np.nan
    chance_sd: float = np.nan


#: Figs. 3 and S2, by rank and minimum images per class. All are random halves.
PUBLISHED_MAIN = {
    ("family", 100): Published(72.14, 0.75, 5.61, 0.54),
    ("order", 100): Published(57.26, 0.81, 7.27, 0.44),
    ("family", 50): Published(55.84, 0.86, 3.53, 0.34),
    ("order", 50): Published(46.14, 0.79, 5.17, 0.17),
}

#: By the rank predicted and what a split keeps together.
PUBLISHED_GENERALIZATION = {
    ("family", "specimen"): Published(88.01, 0.93, 16.37, 3.09),
    ("family", "genus"): Published(70.59, 3.73, 17.37, 1.83),
    ("order", "specimen"): Published(67.49, 0.88, 12.38, 0.77),
    ("order", "family"): Published(26.52, 2.33, 12.31, 1.72),
}

#: Orders, by training and test collection.
PUBLISHED_COLLECTIONS = {
    "Klucking to Wolfe": Published(37.44, 0.66, 19.40, 3.53),
    "Wolfe to Klucking": Published(41.12, 0.94, 20.04, 5.00),
    "both mixed": Published(64.68, 2.65, 18.96, 3.78),
}

#: Table 1, by resolution.
PUBLISHED_RESOLUTION = {
    64: {"family": Published(15.82, 3.17), "order": Published(10.56, 1.85)},
    128: {"family": Published(40.50, 1.17), "order": Published(29.37, 1.67)},
    256: {"family": Published(58.07, 0.93), "order": Published(44.51, 0.87)},
    512: {"family": Published(67.57, 0.86), "order": Published(52.95, 0.78)},
    768: {"family": Published(71.54, 0.67), "order": Published(57.21, 0.97)},
    1024: {"family": Published(72.14, 0.75), "order": Published(57.26, 0.81)},
    1536: {"family": Published(73.43, 0.92), "order": Published(58.54, 0.23)},
    2048: {"family": Published(72.08, 7.27), "order": Published(60.40, 1.70)},
}


class Difference(NamedTuple):
    """A mean difference and its 95% interval, as fractions; NaN bounds with one split."""

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        if np.isnan(self.low):
            return f"{100 * self.mean:+.1f} points (one split, so no interval)"
        return f"{100 * self.mean:+.1f} points ({100 * self.low:+.1f} to {100 * self.high:+.1f})"


def paired_difference(a: Result, b: Result, measure: str = "accuracy") -> Difference:
    """Return the mean of `a` minus `b` over shared splits, with Student's 95% interval.

    The interval covers the variation between splits of this collection. The splits share images,
    so it says less about other collections.

    Parameters
    ----------
    a, b : Result
        From the same catalogue and seed.
    measure : {"accuracy", "top5", "chance"}
        A column of `Result.splits`.

    Returns
    -------
    Difference
        `mean`, `low` and `high`, as fractions.

    Examples
    --------
    >>> from leafkit import evaluate
    >>> options = {"method": "traits", "repeats": 2, "jobs": 1}
    >>> a, b = (evaluate("synthetic:120", resolution=size, **options) for size in (64, 48))
    >>> difference = paired_difference(a, b)
    >>> difference.low <= difference.mean <= difference.high
    True
    """
    if not _has_same_splits(a, b):
        raise InputError("a and b must come from the same splits: one catalogue and one seed")
    return compute_mean_interval(a.splits[measure] - b.splits[measure])


def compute_mean_interval(values: Any) -> Difference:
    """Return the mean of independent `values`, of shape (n,), with Student's 95% interval.

    Parameters
    ----------
    values : array-like of shape (n,)

    Returns
    -------
    Difference
    """
    mean, sample_count = float(np.mean(values)), len(values)
    if sample_count < 2:
        return Difference(mean, np.nan, np.nan)
    # Scaled afterwards, because SciPy returns NaN for a standard error of 0.
    bounds = mean + stats.sem(values) * np.array(stats.t.interval(0.95, sample_count - 1))
    return Difference(mean, *bounds.tolist())


def compare_results(
    results: Mapping[Any, Result],
    published: Mapping[Any, Published | None] | None = None,
    index_names: str | Sequence[str] = "method",
) -> pd.DataFrame:
    """Tabulate results, with paired gains over the first and any published values.

    Parameters
    ----------
    results : mapping of name to Result
        A name is any value, or a tuple of values.
    published : mapping of name to Published, optional
        Published values for some or all of the names.
    index_names : str or sequence of str
        What the names are; one for each item if they are tuples.

    Returns
    -------
    DataFrame
        Indexed by name. In per cent: `accuracy`, `chance`, their `_sd` (NaN with one split), the
        same four with the prefix `published_`, and `top5`. `gain`, `low` and `high` are the
        `paired_difference` from the first result (NaN if the splits differ), and the same with
        the prefix `top5_`. Also `n_classes`, `n_images`, `protocol`, `possibly_seen_species` and
        the `reported_values` of each result.
    """
    rows, baseline = [], next(iter(results.values()), None)
    for name, result in results.items():
        row: dict[str, Any] = {}
        for measure in ("accuracy", "chance"):
            values = result.splits[measure]
            row |= {measure: 100 * values.mean(), f"{measure}_sd": 100 * values.std()}
        row |= {"n_classes": len(result.classes), "n_images": len(result.images.catalog)}
        row |= {"protocol": result.protocol, "possibly_seen_species": result.possibly_seen_species}
        if published and (reference := published.get(name)):
            row |= {f"published_{key}": value for key, value in reference._asdict().items()}
        row["top5"] = 100 * result.splits["top5"].mean()
        for measure, prefix in (("accuracy", ""), ("top5", "top5_")):
            gain = Difference(np.nan, np.nan, np.nan)
            if baseline and _has_same_splits(result, baseline):
                gain = paired_difference(result, baseline, measure)
            row |= {prefix + k: 100 * v for k, v in zip(("gain", "low", "high"), gain, strict=True)}
        rows.append(row | result.reported_values)
    table = pd.DataFrame(rows, pd.Index(list(results)))
    return table.rename_axis(index_names) if rows else table


def measure_seconds_per_leaf(result: Result, leaf_count: int = 5) -> float:
    """Return the mean CPU time that one thread takes to encode and score a prepared test leaf.

    Unlike the elapsed time, it does not count the work of other processes.

    Parameters
    ----------
    result : Result
    leaf_count : int
        The number of test leaves to time.

    Returns
    -------
    float
    """
    model = load_split_model(result)
    leaves = list(map(result.images.load_leaf, result.plan.splits[0].test[:leaf_count]))

    def score_leaves(leaves: Sequence[Leaf]) -> None:
        for leaf in leaves:
            model.compute_scores(model.encoder.encode(leaf)[None])

    with limit_native_threads(), bypass_cache():
        score_leaves(leaves[:1])  # loads the kernels and weights
        start, scored_count = time.process_time(), 0
        while (seconds := time.process_time() - start) < _MIN_TIMING_SECONDS:
            score_leaves(leaves)
            scored_count += len(leaves)
    return seconds / scored_count


def _has_same_splits(a: Result, b: Result) -> bool:
    """Return whether each split of `a` tests the same images as that of `b`."""
    first, second = (sorted(x.predictions[["repeat", "path"]].to_numpy().tolist()) for x in (a, b))
    return first == second
