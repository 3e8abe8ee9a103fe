"""Time, peak memory and disk at the sizes of the two published collections.

python benchmarks/scale.py study [N ...]    one split of N synthetic leaves at 1,024 px
python benchmarks/scale.py kernel           30,000 random feature vectors of 150 families
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import time_command

from leafkit.models.method import get_method
from leafkit.study.cross_validation import CrossValidation
from leafkit.study.images import ImageSet, ImageSettings, StoredLeaf
from leafkit.study.splitting import SplitPlan, SplitSettings, draw_split

IMAGE_COUNT, CLASS_COUNT, FEATURE_COUNT = 30_000, 150, 21_504


class RandomFeatureValidation(CrossValidation):
    """The real split from the features on: each is its class's pattern plus noise."""

    def _encode_rows(self, encoder, rows):
        patterns = np.random.default_rng(0).random((CLASS_COUNT, FEATURE_COUNT), np.float32)
        features = np.random.default_rng(rows[0]).random((len(rows), FEATURE_COUNT), np.float32)
        for feature, label in zip(features, self.plan.labels[rows], strict=True):
            feature += 0.05 * patterns[label]
            feature /= np.linalg.norm(feature)
        return features


def run_classifier_stage():
    labels, groups = np.arange(IMAGE_COUNT) % CLASS_COUNT, np.arange(IMAGE_COUNT)
    leaves = [StoredLeaf("", str(row), ImageSettings()) for row in groups]
    images = ImageSet(pd.DataFrame(), leaves, pd.DataFrame())
    split, method = draw_split(labels, groups, 0.5, [0]), get_method("paper")
    plan = SplitPlan(images, labels, groups, [split], {}, SplitSettings())
    scores = (
        RandomFeatureValidation(method, plan, -1)._run_split(0, method.encoder, "0" * 32).scores
    )
    print(f"accuracy {np.mean(scores.argmax(axis=1) == labels[split.test]):.1%}")


if sys.argv[1] == "after-encoding":
    run_classifier_stage()
elif sys.argv[1] == "kernel":
    with tempfile.TemporaryDirectory() as cache:
        print(time_command(__file__, "after-encoding", cache=cache))
else:
    for count in sys.argv[2:] or [7597]:
        with tempfile.TemporaryDirectory() as cache:
            options = ["--min-images", 2, "--repeats", 1]
            outcome = time_command(
                "-m", "leafkit", "evaluate", f"synthetic:{count}", *options, cache=cache
            )
            disk = sum(path.stat().st_size for path in Path(cache).rglob("*.bin")) / 1e9
            print(f"{count} leaves: {outcome}; {disk:.2f} GB of cache", flush=True)
