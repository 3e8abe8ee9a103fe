"""Shape context: the time to describe a leaf and to match a pair, beside plain NumPy."""

from functools import partial

import numpy as np
from common import DATA, measure_best_time

from leafkit._parallel import map_parallel
from leafkit.features.shape_context import (
    compute_matching_costs,
    compute_shape_context,
    sample_outline_points,
)
from leafkit.preprocessing.loading import get_leaf_mask, load_leaf

PAPER_PAIRS = 5314 * 5313 // 2


def compute_numpy_cost_matrix(a, b):
    """Compute only the chi-squared distances of 128 x 128 points: no dynamic programming."""
    return ((a[:, None] - b) ** 2 / (a[:, None] + b + np.float32(1e-12))).sum(axis=2)


def compute_contexts():
    return np.stack([compute_shape_context(sample_outline_points(mask)) for mask in masks])


paths = sorted((DATA / "swedish").glob("*/*"))[::5]
masks = [get_leaf_mask(load_leaf(path, resolution=700, prepare=False)) for path in paths]
contexts = compute_contexts()
first, last, copy = contexts[:1], contexts[-1:], contexts.copy()
pair_count = len(contexts) ** 2
leaf_time = measure_best_time(compute_contexts) / len(masks)
print(f"{len(masks)} Swedish leaves at 700 px")
print(f"outline and descriptor     {leaf_time * 1e3:8.1f} ms a leaf")

numpy_time = measure_best_time(lambda: compute_numpy_cost_matrix(first[0], last[0]), 100)
match_block = partial(compute_matching_costs, second=copy)
threaded_time = measure_best_time(lambda: map_parallel(match_block, [contexts] * 2, jobs=2))
times = {
    "one pair": measure_best_time(lambda: compute_matching_costs(first, last), 100),
    "a block": measure_best_time(lambda: match_block(contexts)) / pair_count,
    "two threads": threaded_time / (2 * pair_count),
}
print(f"NumPy, cost matrix alone   {numpy_time * 1e6:8.1f} us a pair")
for name, seconds in times.items():
    speedup = numpy_time / seconds
    print(f"whole match, {name:13} {seconds * 1e6:8.1f} us a pair, {speedup:.0f}x NumPy")
minutes = PAPER_PAIRS * times["two threads"] / 60
print(f"5,314 leaves ({PAPER_PAIRS:,} pairs): {minutes:.1f} min on two threads")
