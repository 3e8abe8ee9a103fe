"""Deng et al. (2013) on Fifteen Scene, with a random selection as the control.

python benchmarks/differences_scenes.py pairs      Table 2, ten splits
python benchmarks/differences_scenes.py classes    Table 3, three splits
python benchmarks/differences_scenes.py model      Fig. 3, and data drawn from the model
"""

import sys
from functools import cache, partial

import numpy as np
from common import DATA
from sklearn.metrics import roc_auc_score

from leafkit.data.catalog import load_catalog
from leafkit.features.differences import DifferenceModel, sample_toy_points
from leafkit.study.differences import (
    PUBLISHED_SCENE_PAIRS,
    evaluate_codebooks,
    make_codebook_methods,
    make_pair_methods,
)
from leafkit.study.evaluation import evaluate


@cache
def load_scenes(names=None):
    catalog = load_catalog(DATA / "scenes")
    return catalog[catalog["label"].isin(names)] if names else catalog


def make_protocol(pair=None, repeats=10):
    """Return `evaluate` with 50 training images a class for a pair, or 100 for all classes."""
    options = {"rank": "label", "resolution": 300, "prepare": False, "repeats": repeats}
    return partial(evaluate, load_scenes(pair), train_size=50 if pair else 100, **options)


def print_table(title, table):
    print(title, table.to_string(float_format="%.2f"), "", sep="\n", flush=True)


def compare_pairs():
    for pair in PUBLISHED_SCENE_PAIRS:
        print_table(" / ".join(pair), evaluate_codebooks(make_protocol(pair), make_pair_methods()))


def compare_classes():
    for assignment in ("kernel", "hard"):
        print_table(
            assignment,
            evaluate_codebooks(
                make_protocol(repeats=3), make_codebook_methods(assignment=assignment)
            ),
        )


def inspect_model():
    for shape in ((2, 2), (8, 3), (128, 2)):
        draws = [sample_toy_points(2000, *shape, random_state=seed) for seed in range(20)]
        areas = [
            roc_auc_score(expected, DifferenceModel().fit(X, y).u_) for X, y, expected in draws
        ]
        print(f"{shape}: AUC {np.round(np.sort(areas)[[0, 1, 2, 10]], 4)} (lowest three, median)")
    for pair in PUBLISHED_SCENE_PAIRS:
        result = make_protocol(pair, 1)(method=make_pair_methods()["discriminative"])
        encoder = result.fits[0].encoder
        position, label = encoder.evidence_
        print(
            f"{' / '.join(pair)}: {len(encoder.objective_) - 1} iterations, "
            f"{np.mean(abs(encoder.u_ - 0.5) > 0.4):.1%} of u beyond 0.1 or 0.9, "
            f"median size of the terms {np.median(abs(position)):.0f} "
            f"and {np.median(abs(label)):.2f}, "
            f"r(u, label probability) {np.corrcoef(encoder.u_, np.exp(label))[0, 1]:.2f}"
        )


if __name__ == "__main__":
    {"pairs": compare_pairs, "classes": compare_classes, "model": inspect_model}[sys.argv[1]]()
