"""The method `deep` against release 0.1.0, side by side: leaves a second, or accuracy.

python benchmarks/networks.py [--accuracy]

Run it in a clone, from whose history it reads the release. Times are for prepared real leaves on
two threads, from pixels to features, with the network loaded. Release 0.1.0 always uses a CUDA
GPU if there is one; hide it with CUDA_VISIBLE_DEVICES="".
"""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from common import DATA
from scipy import stats
from sklearn.model_selection import StratifiedGroupKFold

from leafkit import load_catalog
from leafkit._parallel import map_parallel
from leafkit.models.classifiers import BalancedRidge
from leafkit.models.deep import DeepEncoder
from leafkit.preprocessing.loading import load_leaf
from leafkit.preprocessing.normalization import to_rgb
from leafkit.preprocessing.pipeline import Leaf

RELEASE_FILE = "9d3d997:leafkit/features/deep.py"
ROUND_COUNT, JOBS = 2, 2


def make_encoders() -> dict[str, Callable[[Leaf], np.ndarray]]:
    """Return the function from a leaf to its features, for each version."""
    release: dict = {}
    exec(subprocess.check_output(["git", "show", RELEASE_FILE], cwd=Path(__file__).parent), release)

    def encode_as_release(leaf: Leaf) -> np.ndarray:
        rgb = to_rgb(leaf.grey) if leaf.colour is None else leaf.colour
        side = int(np.clip(max(leaf.grey.shape), 224, 518))
        return release["deep_features"](rgb, leaf.mask, "facebook/dinov2-small", side)

    return {
        "0.1.0": encode_as_release,
        "float": DeepEncoder(quantize=False).pin_revision().encode,
        "int8": DeepEncoder(quantize=True).pin_revision().encode,
    }


def load_leaves(paths: pd.Series, resolution: int) -> list[Leaf]:
    """Prepare each image."""
    load = partial(load_leaf, resolution=resolution, colour=True, segmenter="classical")
    return map_parallel(load, list(paths), jobs=JOBS)


def compare_speed(catalog: pd.DataFrame) -> None:
    """Print the leaves a second of each version, which take turns on new leaves in each round."""
    encoders = make_encoders()
    for resolution, leaf_count in ((224, 48), (320, 32), (1024, 12)):
        paths = catalog["path"].sample(ROUND_COUNT * leaf_count, random_state=resolution)
        leaves = load_leaves(paths, resolution)
        seconds = pd.DataFrame(0.0, list(encoders), ["wall", "cpu"])
        for round_index in range(ROUND_COUNT):
            for name, encode in encoders.items():
                encode(Leaf(leaves[0].grey[:32, :32], np.ones((32, 32), bool)))  # loads the network
                start = np.array([time.perf_counter(), time.process_time()])
                map_parallel(encode, leaves[round_index::ROUND_COUNT], jobs=JOBS)
                seconds.loc[name] += [time.perf_counter(), time.process_time()] - start
        table = pd.concat(
            {"leaves/s": len(leaves) / seconds, "gain": seconds.iloc[0] / seconds}, axis=1
        )
        print(f"resolution {resolution}", table.round(2).to_string(), sep="\n", flush=True)


def compare_accuracy(features: dict[str, np.ndarray], catalog: pd.DataFrame) -> None:
    """Print each version's family accuracy on unseen species, paired with the first version's."""
    families, species = catalog["family"].to_numpy(str), catalog["species"].to_numpy(str)
    pairs = [(name, name) for name in features] + [("int8", "float"), ("0.1.0", "float")]
    predictions = {pair: np.empty((5, len(catalog)), families.dtype) for pair in pairs}
    for seed in range(5):
        folds = StratifiedGroupKFold(5, shuffle=True, random_state=seed)
        for train, test in folds.split(families, families, species):
            models = {
                name: BalancedRidge().fit(rows[train], families[train], species[train])
                for name, rows in features.items()
            }
            for (trained, tested), predicted in predictions.items():
                predicted[seed, test] = models[trained].predict(features[tested][test])
    reference = predictions[pairs[0]]
    for (trained, tested), predicted in predictions.items():
        gains = (predicted == families).mean(0) - (reference == families).mean(0)
        gains = 100 * pd.Series(gains).groupby(species).mean()
        margin = stats.t.ppf(0.975, len(gains) - 1) * gains.sem()
        print(
            f"trained on {trained}, tested on {tested}: {(predicted == families).mean():.1%}, "
            f"gain {gains.mean():+.2f} ± {margin:.2f} points (95%, over species), "
            f"{(predicted == reference).mean():.1%} equal predictions"
        )


if __name__ == "__main__":
    catalog = load_catalog(DATA / "leaves" / "catalog.csv")
    if "--accuracy" in sys.argv:
        catalog = catalog[catalog.groupby("family")["family"].transform("size") >= 50]
        catalog = catalog.groupby("species").sample(frac=1, random_state=0)
        catalog = catalog.groupby("species").head(5)
        leaves = load_leaves(catalog["path"], 320)
        features = {
            name: np.stack(map_parallel(encode, leaves, jobs=JOBS))
            for name, encode in make_encoders().items()
        }
        compare_accuracy(features, catalog)
    else:
        compare_speed(catalog)
