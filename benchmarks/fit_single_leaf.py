"""Fit the weights of `leafkit.preprocessing.shapes.estimate_single_leaf_probability`.

Positive examples are unflagged masks of real leaves. Negative examples are those masks, assembled
into touching groups, branches and heaps. The species of the `test` composites are held out.
"""

import json
import zlib

import cv2
import numpy as np
import pandas as pd
from common import DATA
from sklearn.neural_network import MLPClassifier

from leafkit.data.images import decode_image
from leafkit.preprocessing import shapes
from leafkit.preprocessing.geometry import compute_hull
from leafkit.preprocessing.overrides import Override
from leafkit.preprocessing.pipeline import plan_preparation
from leafkit.preprocessing.quality_flags import QualityFlag

CANVAS_SIDE, LEAF_SIDE = 512, 160
SAMPLE_COUNT = 7000  # of each class, before the masks without notches are discarded
HIDDEN_UNITS = 12
IGNORED_FLAGS = {QualityFlag.UNCERTAIN_APEX, QualityFlag.BRANCH}


def read_masks(paths):
    """Return the upright mask of each unflagged leaf, with its petiole."""
    masks = []
    for path in paths:
        plan = plan_preparation(decode_image(path, 320), Override())
        if set(plan.flags) <= IGNORED_FLAGS:
            hull = compute_hull(plan.leaf_mask)
            viewport = plan.crop.fit_points(hull, LEAF_SIDE, rotation=plan.rotation)
            masks.append(viewport.warp_mask(plan.leaf_mask, plan.crop))
    return masks


def place_leaf(mask, base, angle, scale, rng):
    """Draw a sheared `mask` with its base at the point `base`, pointing `angle` degrees left."""
    origin = np.argwhere(mask)[-1, ::-1]
    shear = [[rng.choice([-1, 1]) * rng.uniform(0.85, 1.15), rng.normal(0, 0.06)], [0, 1]]
    linear = cv2.getRotationMatrix2D((0, 0), angle, scale)[:, :2] @ shear
    matrix = np.column_stack([linear, base - linear @ origin])
    return cv2.warpAffine(mask, matrix, (CANVAS_SIDE, CANVAS_SIDE))


def draw_single(masks, rng):
    mask = masks[rng.integers(len(masks))]
    if rng.random() < 0.2:  # petioles are often cut off
        mask = (
            mask * (np.arange(len(mask)) <= np.argwhere(shapes.remove_stalks(mask))[-1, 0])[:, None]
        )
    return place_leaf(
        mask.astype(np.uint8), (256, 256), rng.uniform(0, 360), rng.uniform(0.5, 1.4), rng
    )


def draw_group(masks, rng):
    """Slide each further leaf towards the group until they touch or overlap."""
    mask, angle = masks[rng.integers(len(masks))], rng.uniform(0, 360)
    canvas, is_parallel = place_leaf(mask, (256, 256), angle, 0.8, rng), rng.random() < 0.5
    is_row = is_parallel and rng.random() < 0.5
    for index in range(rng.choice([1, 2, 2, 3] if is_row else [1, 1, 1, 2, 2, 3, 5])):
        mask = masks[rng.integers(len(masks))] if rng.random() < 0.5 - 0.3 * is_row else mask
        angle = angle + rng.normal(0, 4) if is_parallel else rng.uniform(0, 360)
        leaf = place_leaf(
            mask,
            (256, 256),
            angle,
            rng.uniform(0.75, 0.85) if is_row else rng.uniform(0.55, 0.95),
            rng,
        )
        direction, overlap = np.exp(2j * np.pi * rng.random()), rng.choice([0, 0.01, 0.04, 0.15])
        if is_row:
            direction = (-1) ** index * np.exp(-1j * np.radians(angle))
        for distance in range(200, -1, -4):
            shift = [[1, 0, distance * direction.real], [0, 1, distance * direction.imag]]
            moved = cv2.warpAffine(leaf, np.round(shift), canvas.shape)
            if cv2.countNonZero(moved & canvas) > overlap * cv2.countNonZero(leaf):
                break
        canvas |= moved
    return canvas


def draw_branch(masks, rng):
    """Attach copies of one leaf to a forked stem; many copies make a heap."""
    mask, canvas = masks[rng.integers(len(masks))], np.zeros((CANVAS_SIDE,) * 2, np.uint8)
    scale, petiole_length = rng.uniform(0.2, 0.9), rng.choice([0, 10, 25])
    base, fork = np.array([256 + rng.normal(0, 20), rng.uniform(380, 510)]), np.array([256, 360])
    cv2.line(canvas, base.astype(int), fork, (1,), width := int(rng.integers(2, 11)))
    for _ in range(twig_count := rng.choice([1, 1, 2, 3, 4, 6, 8])):
        heading = rng.normal(0, 10 if twig_count == 1 else 35)
        twig = -rng.uniform(80, 220) * np.array(
            [np.sin(np.radians(heading)), np.cos(np.radians(heading))]
        )
        cv2.line(canvas, fork, (fork + twig).astype(int), (1,), width)
        for position in np.linspace(
            1, 0.2, rng.integers(3, 9) + (twig_count > 2) * round(3 / scale)
        ):
            angle, node = heading + rng.choice([-1, 1]) * rng.normal(50, 25), fork + position * twig
            end = node - petiole_length * np.array(
                [np.sin(np.radians(angle)), np.cos(np.radians(angle))]
            )
            cv2.line(canvas, node.astype(int), end.astype(int), (1,), 2)
            canvas |= place_leaf(mask, end, angle, scale * rng.uniform(0.6, 1.15), rng)
    return canvas


def main():
    rng = np.random.default_rng(0)
    catalog = pd.read_csv(DATA / "leaves/catalog.csv")
    is_test = np.array([zlib.crc32(name.encode()) % 2 == 1 for name in catalog["species"]])
    paths = np.array([DATA / "leaves" / path for path in catalog["path"]])
    masks = read_masks([*paths[~is_test], *sorted((DATA / "swedish").glob("*/*"))[::4]])
    notched = [mask for mask in masks if shapes.is_notched(shapes.crop_mask(mask))]
    features, labels = [], []
    for index in range(SAMPLE_COUNT):
        negative = (draw_group, draw_branch)[index % 5 < 2](masks, rng)
        for label, mask in enumerate([negative, draw_single(notched, rng)]):
            if shapes.is_notched(mask := shapes.crop_mask(mask)):
                features.append(shapes.compute_shape_features(mask))
                labels.append(label)
    mean, sd = np.mean(features, axis=0), np.std(features, axis=0)
    model = MLPClassifier((HIDDEN_UNITS,), "tanh", alpha=0.05, max_iter=400, random_state=0)
    model.fit((features - mean) / sd, labels)
    weights = {
        "hidden_weights": model.coefs_[0] / sd[:, None],
        "hidden_bias": model.intercepts_[0] - (mean / sd) @ model.coefs_[0],
        "output_weights": model.coefs_[1][:, 0],
        "output_bias": model.intercepts_[1][0],
    }
    record = {name: np.round(values, 4).tolist() for name, values in weights.items()}
    shapes.WEIGHTS_PATH.write_text(json.dumps(record) + "\n", "utf-8")

    held_out = read_masks(paths[is_test][::2])
    samples = {"single leaves": held_out}
    samples["groups"] = [draw_group(held_out, rng) for _ in range(300)]
    samples["branches"] = [draw_branch(held_out, rng) for _ in range(300)]
    for name, sample in samples.items():
        probabilities = np.array([shapes.estimate_single_leaf_probability(m) for m in sample])
        fractions = {limit: f"{np.mean(probabilities < limit):.1%}" for limit in (0.1, 0.2, 0.5)}
        print(f"{len(sample)} held-out {name}: fraction below each probability {fractions}")


if __name__ == "__main__":
    main()
