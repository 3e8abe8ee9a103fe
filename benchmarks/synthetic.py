"""The synthetic herbarium: its speed, its difficulty, and whether heat maps find its trait."""

import argparse

import cv2
from common import measure_best_time

from leafkit.data.synthetic import draw_leaf, make_synthetic_catalog
from leafkit.study.attribution import Explainer, run_planted_trait_test
from leafkit.study.evaluation import evaluate, format_percent

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--resolutions", type=int, nargs="*", default=[512])
parser.add_argument("--repeats", type=int, default=3)
parser.add_argument("--seed", type=int, default=0, help="of the herbarium")
options = parser.parse_args()

cv2.setNumThreads(1)
catalog = make_synthetic_catalog(seed=options.seed)
paths = catalog.path[::25]
for size in (512, 1024, 2048):
    seconds = measure_best_time(
        lambda size=size: [draw_leaf(path, size) for path in paths], repeats=2
    )
    print(f"draw at {size} px, one thread: {1000 * seconds / len(paths):.1f} ms a leaf")

settings = {"n_atoms": 256, "n_batches": 100, "min_images": 25, "jobs": 1}
for resolution in options.resolutions:
    result = evaluate(catalog, resolution=resolution, repeats=options.repeats, **settings)
    table = run_planted_trait_test(Explainer(result))
    accuracy = format_percent(result.accuracy, result.accuracy_sd)
    print(
        f"synthetic families at {resolution} px: {accuracy}, "
        f"chance {result.chance:.1%}\n"
        f"  the trait covers {table.area.mean():.1%} of {table.leaves.sum()} test leaves and holds "
        f"{table.found.mean():.1%} of their top ten patches "
        f"({table.found.min():.0%} to {table.found.max():.0%} by family)"
    )
