"""Fragments, pools, sets, calibration and flags on real leaves, at their default resolution.

python benchmarks/identification.py FEATURE_DIRECTORY METHOD [--per-species N] [--whole-only]

Features are kept in FEATURE_DIRECTORY between runs; delete it after a change to the encoders.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from common import DATA
from sklearn.metrics import roc_auc_score

from leafkit import load_catalog, load_leaf
from leafkit._parallel import map_parallel
from leafkit.models.calibration import FALSE_ALARM_RATE, compute_quantile_ranks
from leafkit.models.conformal import select_set
from leafkit.models.method import Model, get_method
from leafkit.models.pools import draw_pools
from leafkit.models.probabilities import compute_probabilities
from leafkit.models.reliability import Reliability, score_features
from leafkit.models.shift import adjust_coverage
from leafkit.preprocessing.geometry import Viewport
from leafkit.preprocessing.loading import load_plan
from leafkit.preprocessing.overrides import Override
from leafkit.study.folds import draw_folds
from leafkit.study.fragments import TearingEncoder
from leafkit.study.held_out import fit_held_out_temperature, score_folds
from leafkit.study.novelty import select_other_taxa
from leafkit.study.reliability import TrainingSet, fit_reliability
from leafkit.study.splitting import draw_split

RESOLUTION, MIN_IMAGES, COVERAGE = 224, 50, 0.9

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", type=Path)
parser.add_argument("method", choices=["deep", "traits"])
parser.add_argument("--per-species", type=int, default=1000, help="use a sample of each species")
parser.add_argument("--whole-only", action="store_true", help="train without fragments")
parser.add_argument("--seeds", type=int, nargs="+", default=range(200, 205))
options = parser.parse_args()
method, catalog = get_method(options.method), load_catalog(DATA / "leaves" / "catalog.csv")
families, species = catalog["family"].to_numpy(str), pd.factorize(catalog["species"])[0]
orders = dict(zip(families, catalog["order"], strict=True))
sample_index = catalog.sample(frac=1, random_state=0).groupby("species").cumcount().sort_index()
is_sampled = (sample_index < options.per_species).to_numpy()
is_large = (catalog.groupby("family")["path"].transform("size") >= MIN_IMAGES).to_numpy()
small_families = np.unique(families[~is_large])


def draw_small_family_halves(seed):
    """Return the rows of half the small families, as examples, and of the rest, to withhold."""
    halves = np.array_split(np.random.default_rng(seed).permutation(small_families), 2)
    return [np.flatnonzero(is_sampled & np.isin(families, half)) for half in halves]


def tear_source_image(row):
    """Paint over half of the leaf, along a line or a zigzag unlike the training tears."""
    rng = np.random.default_rng([1, row])
    image, plan = load_plan(catalog["path"][row], RESOLUTION, Override(), segmenter="classical")
    pixels, viewport = np.array(image), Viewport.from_size(image.size)
    blade = plan.compute_mask(viewport, pixels) > 0
    (y, x), angle = np.indices(blade.shape), rng.uniform(0, 2 * np.pi)
    across, along = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    if row % 4:
        knots = np.sort(rng.uniform(along[blade].min(), along[blade].max(), 14))
        across += np.interp(along, knots, rng.normal(0, 0.04 * np.sqrt(blade.sum()), 14))
    leaf_mask = plan.compute_mask(viewport, pixels, petiole=True)
    removed = (across > np.median(across[blade])) & (cv2.dilate(leaf_mask, np.ones((9, 9))) > 0)
    pixels[removed] = viewport.warp_array(plan.segmentation.background, plan.overview)[removed]
    return pixels


def load_features(kind, rows):
    """Return the features of `rows`: "whole", "torn" for training, or "test" halves."""

    def encode_row(row):
        source = tear_source_image(row) if kind == "test" else catalog["path"][row]
        leaf = load_leaf(source, resolution=RESOLUTION, colour=True, segmenter="classical")
        return (TearingEncoder(method.encoder) if kind == "torn" else method.encoder).encode(leaf)

    if not (path := options.directory / f"{options.method}_{kind}.npy").exists():
        options.directory.mkdir(parents=True, exist_ok=True)
        np.save(path, np.zeros((len(catalog), len(encode_row(0))), np.float32))
    features = np.load(path, mmap_mode="r+")
    if missing := [row for row in rows if not features[row].any()]:
        features[missing] = map_parallel(encode_row, missing, label="encoding")
    return np.array(features[rows])


def fit_model(rows, seed):
    """Follow `train`, on saved features."""
    features, labels, groups = load_features("whole", rows), families[rows], species[rows]
    model = Model(
        method.encoder, method.fit_classifier(features, labels, groups, 1), None, features
    )
    folds = draw_folds(labels, groups, seed)
    scores = score_folds(method, features, labels, groups, folds, 1)
    temperature = fit_held_out_temperature(scores, labels, groups)
    torn = None if options.whole_only else load_features("torn", rows)
    examples = catalog.iloc[draw_small_family_halves(seed)[0]]
    examples = select_other_taxa(examples, "family", MIN_IMAGES, catalog.iloc[rows])
    others = load_features("whole", examples.index), examples["group"].to_numpy(str)
    others = others if len(examples) else None
    data = TrainingSet(labels, groups, folds, features, scores / temperature, torn, others)
    return model, temperature, fit_reliability(method, model, data, 1)


def tabulate_pools(fit, kind, rows, size=1, *, widen=True):
    """Follow `identify` on pools of one species, and return a row for each pool."""
    model, _, reliability = fit
    scores, calibration = score_features(*fit, load_features(kind, rows)), reliability.calibration
    ranks = compute_quantile_ranks(calibration.similarity, scores.similarity, scores.is_fragment)
    novelty = compute_quantile_ranks(calibration.novelty, scores.novelty, scores.is_fragment)
    coverage = adjust_coverage(COVERAGE, ranks) if widen else COVERAGE
    pools, classes = draw_pools(species[rows], size, np.random.default_rng(0)), model.classes
    counts, indices = scores.is_fragment[pools].sum(axis=1), np.arange(len(classes))
    fitted = {n: calibration.calibrate_pool(size - n, n, indices, coverage) for n in set(counts)}
    temperatures, thresholds = np.array([fitted[count] for count in counts]).T[..., None]
    probabilities = compute_probabilities(scores.logits[pools].mean(axis=1), temperatures)
    sets, actual = select_set(probabilities, thresholds), families[rows[pools[:, 0]]]
    by_order = pd.DataFrame(probabilities.T).groupby(np.array([orders[x] for x in classes])).sum()
    table = {
        "family": actual,
        "correct": np.take(classes, probabilities.argmax(axis=1)) == actual,
        "confidence": probabilities.max(axis=1),
        "order_correct": by_order.idxmax().to_numpy() == [orders[name] for name in actual],
        "order_confidence": by_order.max().to_numpy(),
        "coverage": (sets & (actual[:, None] == classes)).any(axis=1),
        "set_size": sets.sum(axis=1),
        "incomplete": counts / size,
        "shifted": coverage > COVERAGE,
        "unfamiliar": ranks[pools[:, 0]] < FALSE_ALARM_RATE,
        "novelty": novelty[pools[:, 0]],
    }
    return pd.DataFrame(table)


def compute_calibration_error(confidence, is_correct):
    gaps = np.histogram(confidence, 10, (0, 1), weights=confidence - is_correct)[0]
    return abs(gaps).sum() / len(confidence)


def summarize_table(table):
    means = table.drop(columns=["family", "seed", "novelty", "order_confidence"]).mean()
    accuracies = table.groupby(["seed", "family"])["correct"].mean().groupby("seed").mean()
    return {
        "n": len(table) // len(accuracies),
        "accuracy": accuracies.mean(),
        "sd": accuracies.std(),
        "ece": compute_calibration_error(table["confidence"], table["correct"]),
        "order_ece": compute_calibration_error(table["order_confidence"], table["order_correct"]),
        **means,
        "another": (table["novelty"] > 1 - FALSE_ALARM_RATE).mean(),
    }


tables, aurocs, known = {}, [], np.flatnonzero(is_large & is_sampled)
for seed in options.seeds:
    train, test = (
        known[side] for side in draw_split(families[known], species[known], 0.5, (seed, 0))
    )
    fit, halved = fit_model(train, seed), test[test % 2 == 0]
    cases = {
        "whole": tabulate_pools(fit, "whole", test),
        "3 whole": tabulate_pools(fit, "whole", test, 3),
        "withheld": tabulate_pools(fit, "whole", draw_small_family_halves(seed)[1], widen=False),
    }
    if not options.whole_only:
        arrays = {name: x[:1] for name, x in vars(fit[2].calibration).items() if x.ndim > 1}
        plain = *fit[:2], Reliability(replace(fit[2].calibration, **arrays))
        cases |= {
            "whole, not routed": tabulate_pools(plain, "whole", test),
            "whole, of the halves": tabulate_pools(fit, "whole", halved),
            "half": tabulate_pools(fit, "test", halved),
            "half, cut": tabulate_pools(fit, "test", halved[halved % 4 == 0]),
            "half, ragged": tabulate_pools(fit, "test", halved[halved % 4 != 0]),
            "half, not routed": tabulate_pools(plain, "test", halved, widen=False),
            "half, training style": tabulate_pools(fit, "torn", test),
        }
    both = pd.concat([cases["whole"], cases["withheld"]])
    is_withheld = np.arange(len(both)) >= len(test)
    aurocs.append([roc_auc_score(is_withheld, x) for x in (both["novelty"], -both["confidence"])])
    for name, table in cases.items():
        tables.setdefault(name, []).append(table.assign(seed=seed))

is_leafsnap = (catalog["collection"] == "leafsnap").to_numpy()
counts = catalog[is_leafsnap]["family"].value_counts()
is_shared = np.isin(families, counts.index[counts >= MIN_IMAGES]) & is_sampled
fit = fit_model(np.flatnonzero(is_shared & is_leafsnap), options.seeds[0])
is_new_species = ~np.isin(species, species[is_leafsnap])
for name in ("uci", "flavia"):
    rows = np.flatnonzero(is_shared & is_new_species & (catalog["collection"] == name))
    for label, widen in ((name, True), (f"{name}, not widened", False)):
        tables[label] = [tabulate_pools(fit, "whole", rows, widen=widen).assign(seed=0)]
summary = {name: summarize_table(pd.concat(parts)) for name, parts in tables.items()}
print(pd.DataFrame(summary).T.round(3).to_string())
print("AUROC of withheld families")
print(pd.DataFrame(aurocs, columns=["flag", "top probability"]).agg(["mean", "std"]).round(3))
