"""How many of 3% wrong families `check --labels` ranks in its top 6%, on the real leaves.

python benchmarks/labels.py deep|traits
"""

import sys

import numpy as np
from common import DATA

from leafkit import extract_features, load_catalog
from leafkit.study.label_review import compute_label_margins
from leafkit.study.subsets import well_sampled


def measure_recall(features, labels, seed):
    """Return the fraction of planted errors that are among the top 6% of margins."""
    rng, (classes, indices) = np.random.default_rng(seed), np.unique(labels, return_inverse=True)
    planted = rng.choice(len(labels), round(0.03 * len(labels)), replace=False)
    indices[planted] += rng.integers(1, len(classes), len(planted))
    table = compute_label_margins(features, classes[indices % len(classes)], np.arange(len(labels)))
    return np.isin(planted, table["margin"].nlargest(round(0.06 * len(labels))).index).mean()


if __name__ == "__main__":
    catalog = well_sampled(load_catalog(DATA / "leaves/catalog.csv"), "family", 50)
    features = extract_features(catalog, method=sys.argv[1], segmenter="classical")
    for seed in range(200, 203):
        print(f"{measure_recall(features, catalog['family'].to_numpy(str), seed):.1%}")
