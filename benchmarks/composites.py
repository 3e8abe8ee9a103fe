"""Real leaves composited at low contrast on rock-like texture and on photographs of scenes.

The ground truth is the classical segmenter's unflagged mask of the original image. The `tuning`
and `test` splits share no species, scene photograph or random seed.
"""

import zlib
from collections.abc import Iterator

import cv2
import numpy as np
import pandas as pd
from common import DATA

from leafkit.data.images import decode_image
from leafkit.preprocessing.geometry import compute_hull
from leafkit.preprocessing.normalization import compute_mean_colour, to_rgb
from leafkit.preprocessing.overrides import Override
from leafkit.preprocessing.pipeline import plan_preparation

SPLITS = ("tuning", "test")
WIDTH, HEIGHT = 800, 600
CONTRAST_RANGE = (15, 35)  # grey levels between the means of the leaf and its background
CHROMA_FRACTION = 0.25  # of the leaf's chroma difference from the background that is retained
LENGTH_RANGE = (0.5, 0.8)  # of the image height
MAX_OFFSET = 0.1  # of the leaf from the centre, as a fraction of each side


def draw_rock(rng: np.random.Generator) -> np.ndarray:
    """Draw tinted fractal noise with bedding, stains and cracks; shape (HEIGHT, WIDTH, 3)."""

    def draw_noise(cell_width: float, cell_height: float) -> np.ndarray:
        cells = rng.normal(size=(int(HEIGHT / cell_height) + 2, int(WIDTH / cell_width) + 2))
        return cv2.resize(cells, (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)

    texture = sum(size**0.2 * draw_noise(size, size) for size in 2.0 ** np.arange(8))
    texture += rng.uniform(0, 2) * draw_noise(300, 12)
    texture *= rng.uniform(12, 22) / texture.std()
    for _ in range(rng.integers(5)):
        steps = rng.normal(rng.normal(0, 10, 2), 6, (40, 2))
        points = (rng.uniform(0, (WIDTH, HEIGHT)) + steps.cumsum(axis=0)).astype(np.int32)
        texture -= cv2.polylines(np.zeros_like(texture), [points], False, (40,), 2)
    tint = rng.uniform(0, 1) * np.array([22, 4, -24]) + draw_noise(150, 150)[..., None] * (5, 0, -5)
    return rng.uniform(70, 180) + texture[..., None] + tint


def generate_composites(split: str, count: int) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield `count` tuples of background kind, uint8 RGB image and boolean ground-truth mask."""
    parity = SPLITS.index(split)
    catalog = pd.read_csv(DATA / "leaves/catalog.csv")
    catalog = catalog[[zlib.crc32(name.encode()) % 2 == parity for name in catalog["species"]]]
    paths = [DATA / "leaves" / path for path in catalog["path"].sample(frac=1, random_state=0)]
    paths = sorted((DATA / "cleared").iterdir()) * 2 * parity + paths
    scenes = sorted((DATA / "scenes").glob("*/*.jpg"))[parity::2]
    index = 0
    for path in paths:
        image = decode_image(path, WIDTH)
        plan = plan_preparation(image, Override(rotation=0))
        if plan.flags or plan.crop.scale > 3 * max(image.size):  # also skip leaves under 85 px
            continue
        rng, kind = np.random.default_rng([parity, index]), ("rock", "scene")[index % 2]
        if kind == "rock":
            background = draw_rock(rng)
        else:
            scene = to_rgb(np.asarray(decode_image(scenes[rng.integers(len(scenes))])))
            background = cv2.resize(scene, (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC) * 1.0
        side, angle = round(HEIGHT * rng.uniform(*LENGTH_RANGE)), rng.uniform(0, 360)
        viewport = plan.crop.fit_points(compute_hull(plan.leaf_mask), side, rotation=angle)
        pixels = viewport.sample_image(image)
        mask = plan.compute_mask(viewport, pixels, petiole=True)
        centre = (0.5 + rng.uniform(-MAX_OFFSET, MAX_OFFSET, 2)) * (WIDTH, HEIGHT)
        matrix = np.column_stack([np.eye(2), np.round(centre - np.divide(viewport.size, 2))])
        pixels = cv2.warpAffine(to_rgb(pixels), matrix, (WIDTH, HEIGHT))
        mask = cv2.warpAffine(mask, matrix, (WIDTH, HEIGHT))
        yield kind, blend_leaf(pixels, mask, background, rng), mask > 0
        if (index := index + 1) == count:
            return


def blend_leaf(
    pixels: np.ndarray, mask: np.ndarray, background: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Shift the leaf's mean colour close to the background's, and alpha-blend it."""
    # The outermost pixels include the original background, and would outline the leaf.
    interior = cv2.erode(mask, np.ones((5, 5), np.uint8))
    weights = cv2.GaussianBlur(interior * 1.0, (0, 0), 3)[..., None]
    mean_colour = compute_mean_colour(pixels, interior if interior.any() else mask)
    detail = (pixels - mean_colour) * interior[..., None]
    extrapolated = cv2.GaussianBlur(detail, (0, 0), 3) / np.maximum(weights, 1e-3)
    detail = np.where(interior[..., None], detail, extrapolated)
    target = background[mask > 0].mean(axis=0)
    chroma = mean_colour - target - np.mean(mean_colour - target)
    offset = rng.choice([-1, 1], p=[0.7, 0.3]) * rng.uniform(*CONTRAST_RANGE)
    leaf = detail + target + offset + CHROMA_FRACTION * chroma
    alpha = cv2.GaussianBlur(mask * 1.0, (0, 0), 0.8)[..., None]
    image = background + alpha * (leaf - background) + rng.normal(0, 3, (HEIGHT, WIDTH, 1))
    return image.clip(0, 255).astype(np.uint8)
