"""Accuracy with one shared codebook against a codebook for each split, on the same splits.

python benchmarks/shared_codebook.py [SOURCE [MIN_IMAGES]]    by default, the real leaves
"""

import sys
from dataclasses import replace

from common import DATA

import leafkit
from leafkit.study import ImageSettings, SharedHalves, paired_difference

RESOLUTION, REPEATS = 256, 5
EXPERIMENTS = {
    "family": {},
    "order": {"rank": "order"},
    "order, 12 training images": {"rank": "order", "train_size": 12, "keep_together": "specimen"},
}


class OwnCodebooks(SharedHalves):
    """The same nested splits, each with a codebook from its own training set."""

    def plan_splits(self, *arguments, **options):
        return replace(super().plan_splits(*arguments, **options), codebook_leaves=None)


catalog = leafkit.load_catalog(sys.argv[1] if sys.argv[1:] else DATA / "leaves" / "catalog.csv")
options = {"resolution": RESOLUTION, "repeats": REPEATS, "segmenter": "classical"}
options["min_images"] = int(sys.argv[2]) if sys.argv[2:] else 50
settings = ImageSettings(RESOLUTION, segmenter="classical")
designs = [design(catalog, "family", settings) for design in (SharedHalves, OwnCodebooks)]
for name, experiment in EXPERIMENTS.items():
    shared, own = (leafkit.evaluate(catalog, halves=x, **options, **experiment) for x in designs)
    assert shared.to_dict()["shared_codebook"] and not own.to_dict()["shared_codebook"]
    difference = paired_difference(shared, own)
    print(f"{name}: shared {shared.accuracy:.1%}, own {own.accuracy:.1%}; {difference}", flush=True)
