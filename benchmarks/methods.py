"""The methods on real leaves: accuracy, calibration, removal test, and the unfamiliar-leaf flag.

python benchmarks/methods.py [METHOD ...]
"""

import sys

import numpy as np
from common import DATA

from leafkit import evaluate, load_catalog, train
from leafkit.study.attribution import Explainer, run_removal_test
from leafkit.study.calibration import compute_calibration_error
from leafkit.study.comparison import compare_results, measure_seconds_per_leaf

catalog = load_catalog(DATA / "leaves" / "catalog.csv")
names = sys.argv[1:] or ["paper", "traits", "deep"]
columns = ["accuracy", "accuracy_sd", "top5", "gain", "low", "high", "ece", "seconds"]
for unit in ("specimen", "species"):
    options = {"min_images": 50, "resolution": 320, "repeats": 5, "keep_together": unit}
    results = {name: evaluate(catalog, method=name, **options) for name in names}
    table = compare_results(results)
    table["ece"] = list(map(compute_calibration_error, results.values()))
    table["seconds"] = list(map(measure_seconds_per_leaf, results.values()))
    print(unit, table[columns].round(3).to_string(), sep="\n", flush=True)

for name, result in results.items():
    if name != "paper":  # other splits, for which these methods need no new features
        rerun = evaluate(catalog, method=name, seed=1, **options)
        print(f"{name}, seed 1: {rerun.accuracy:.1%}, ECE {compute_calibration_error(rerun):.3f}")
    drops = run_removal_test(Explainer(result), counts=[10])
    print(name, drops.round(4).to_string(), sep="\n", flush=True)
    used_rows, (train_rows, test_rows) = result.images.catalog, result.plan.splits[0]
    model = train(used_rows.iloc[train_rows], method=name, min_images=1, resolution=320, repeats=1)
    queries = {
        "new species of known families": used_rows.iloc[test_rows],
        "withheld families": catalog[~catalog["family"].isin(result.classes)],
        "scenes": load_catalog(DATA / "scenes"),
    }
    for kind, rows in queries.items():
        predictions = model.identify(rows["path"].sample(150, random_state=0), explain=False)
        share = np.mean([prediction.unfamiliar for prediction in predictions])
        print(f"{name} flags {share:.1%} of 150 {kind}", flush=True)
