"""Accuracy on the real collections.

python benchmarks/accuracy.py [NAME ...]
"""

import sys
import time

import numpy as np
from common import DATA

from leafkit import evaluate, load_catalog

UNPREPARED = {"rank": "label", "prepare": False}
SCENES = UNPREPARED | {"train_size": 100, "resolution": 300}
SWEDISH = UNPREPARED | {"train_size": 25}
LEAVES = {"min_images": 50, "resolution": 320}
CASES = {
    "leaves": ("leaves/catalog.csv", LEAVES),
    "leaves-random": ("leaves/catalog.csv", LEAVES | {"keep_together": "specimen"}),
    "scenes": ("scenes", SCENES),
    "swedish": ("swedish", SWEDISH | {"repeats": 3}),
    "swedish-shape": ("swedish", SWEDISH | {"method": "shape-context"}),
    "swedish-traits": ("swedish", SWEDISH | {"method": "traits"}),
    "shuffled": ("swedish", SWEDISH | {"repeats": 3}),
}

for name in sys.argv[1:] or CASES:
    source, options = CASES[name]
    catalog, start = load_catalog(DATA / source), time.perf_counter()
    if name == "shuffled":
        catalog["label"] = np.random.default_rng(0).permutation(catalog["label"])
    result = evaluate(catalog, **options)
    print(f"{name}, in {time.perf_counter() - start:.0f} s:\n{result}\n", flush=True)
