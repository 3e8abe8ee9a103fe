"""Synthetic leaves on cluttered slides and sheets: unprepared images with known masks."""

import math
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from leafkit.data.synthetic import draw_leaf, make_synthetic_catalog
from leafkit.data.synthetic.drawing import Drawing
from leafkit.errors import InputError

#: RGB of the background, of the leaf at zero density, and of the leaf at full density.
STYLES = {
    "stained slide": ((238, 222, 165), (232, 190, 150), (95, 15, 30)),
    "clear slide": ((245, 245, 245), (240, 240, 240), (10, 10, 10)),
    "coloured paper": ((225, 110, 150), (130, 170, 85), (15, 50, 10)),
    "black paper": ((18, 18, 20), (170, 200, 110), (40, 80, 25)),
    "x-ray": ((12, 12, 12), (25, 25, 25), (250, 250, 250)),
}
_PAPER_COLOURS = ((236, 233, 222), (150, 185, 100), (20, 60, 15))  # as in `STYLES`
_MAX_SHEET_LEAVES = 24
_SHEET_AREA = (0.74, 0.84)  # fractions of the width and height that the label and ruler leave free
_PRACTICE_FAMILY_COUNT, _PRACTICE_LEAVES_PER_FAMILY = 3, 12


class Slide(NamedTuple):
    """A cluttered image of one leaf, with its ground truth.

    Attributes
    ----------
    image : uint8 ndarray of shape (height, width, 3)
    mask : bool ndarray of shape (height, width)
        True on the leaf and its petiole.
    rotation : float
        Anticlockwise rotation, in degrees, that turns the apex up.
    """

    image: np.ndarray
    mask: np.ndarray
    rotation: float


class Sheet(NamedTuple):
    """A cluttered image of several leaves, with its ground truth in reading order.

    Attributes
    ----------
    image : uint8 ndarray of shape (height, width, 3)
    masks : list of bool ndarray of shape (height, width)
        True on one leaf and its petiole.
    families : list of str
    """

    image: np.ndarray
    masks: list[np.ndarray]
    families: list[str]


def draw_slide(
    path: str, seed: int = 0, *, style: str | None = None, width: int = 800, petiole: bool = True
) -> Slide:
    """Draw a leaf at a random angle, unevenly lit, beside a ruler, a label, a number and dust.

    Parameters
    ----------
    path : str
        From the synthetic catalogue.
    seed : int
        Determines the layout and the default `style`.
    style : str, optional
        A key of `STYLES`.
    width : int
        In pixels. The aspect ratio is 4:3.
    petiole : bool
        Also draw the petiole.

    Returns
    -------
    Slide
    """
    rng, height = np.random.default_rng(seed), width * 3 // 4
    leaf = draw_leaf(path, round(height * rng.uniform(0.45, 0.8)), petiole=petiole)
    rotation = rng.uniform(0, 360)
    centre = rng.uniform((0.38, 0.41), (0.5, 0.47)) * (width, height)
    layer = _warp_leaf(leaf, rotation, centre, (width, height))
    colours = STYLES[style or list(STYLES)[seed % len(STYLES)]]
    return Slide(_render_scene([layer], colours, rng), layer[1] > 0.5, rotation)


def draw_sheet(
    count: int = 6, seed: int = 0, *, family: str | None = None, width: int = 1600
) -> Sheet:
    """Draw rows of leaves at random angles on paper, beside a ruler, a label, a number and dust.

    Parameters
    ----------
    count : int
        The number of leaves, from 1 to 24.
    seed : int
        Determines the leaves and the layout.
    family : str, optional
        A family of the synthetic catalogue. By default, the leaves are of any family.
    width : int
        In pixels. The aspect ratio is 4:3.

    Returns
    -------
    Sheet
    """
    if count not in range(1, _MAX_SHEET_LEAVES + 1):
        raise InputError(f"count must be an integer from 1 to {_MAX_SHEET_LEAVES}, got {count!r}")
    catalog = make_synthetic_catalog()
    candidates = catalog if family is None else catalog[catalog["family"] == family]
    if len(candidates) < count:
        raise InputError(f"the synthetic catalogue has {len(candidates)} leaves of {family=}")
    rng, size = np.random.default_rng(seed), (width, width * 3 // 4)
    rows, column_count = candidates.sample(count, random_state=rng), math.ceil(math.sqrt(count))
    cell = np.multiply(size, _SHEET_AREA) / (column_count, math.ceil(count / column_count))
    layers = []
    for index, path in enumerate(rows["path"]):
        leaf = draw_leaf(path, round(cell.min() * rng.uniform(0.85, 1)), petiole=True)
        centre = cell * np.add(divmod(index, column_count)[::-1], 0.53)
        layers.append(_warp_leaf(leaf, rng.uniform(0, 360), centre, size))
    image = _render_scene(layers, _PAPER_COLOURS, rng)
    return Sheet(image, [alpha > 0.5 for _, alpha in layers], rows["family"].tolist())


def write_practice_collection(directory: Path) -> tuple[Path, Path]:
    """Write a small collection of synthetic slides, and one more slide to identify.

    Parameters
    ----------
    directory : Path

    Returns
    -------
    collection_directory : Path
        Holds `family/species/number.jpg`.
    query_path : Path
    """
    catalog = make_synthetic_catalog()
    families = catalog["family"].value_counts().index[:_PRACTICE_FAMILY_COUNT]
    catalog = catalog[catalog["family"].isin(families)]
    rows = catalog.groupby("family").head(_PRACTICE_LEAVES_PER_FAMILY).itertuples()
    sources = {f"leaves/{row.family}/{row.species}/{row.Index}.jpg": row.path for row in rows}
    sources["mystery.jpg"] = catalog["path"].iloc[-1]
    for seed, (name, source) in enumerate(sources.items()):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        slide = draw_slide(source, seed, style="stained slide")
        Image.fromarray(slide.image).save(directory / name)
    return directory / "leaves", directory / "mystery.jpg"


def _warp_leaf(
    leaf: Drawing, rotation: float, centre: np.ndarray, size: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the density and alpha, in [0, 1], of `leaf` at `centre` of an image of `size`."""
    origin = np.array(leaf.grey.shape[::-1]) / 2
    transform = cv2.getRotationMatrix2D(tuple(origin), -rotation, 1)
    transform[:, 2] += centre - origin
    density = cv2.warpAffine(~leaf.grey, transform, size) / np.float32(255)
    return density, cv2.warpAffine(leaf.mask.astype(np.float32), transform, size)


def _render_scene(
    layers: list[tuple[np.ndarray, np.ndarray]], colours: tuple, rng: np.random.Generator
) -> np.ndarray:
    """Composite the (density, alpha) `layers` over clutter, with uneven light and noise."""
    colour, clear, dense = np.array(colours, np.float32)
    density, alpha = np.max(layers, axis=0)[..., None]
    height, width = alpha.shape[:2]
    background = _draw_clutter(np.full((height, width, 3), colour, np.uint8), rng)
    image = background + alpha * (clear + density * (dense - clear) - background)
    illumination = rng.uniform(0.88, 1.02, (3, 4)).astype(np.float32)
    image *= cv2.resize(illumination, (width, height), interpolation=cv2.INTER_CUBIC)[..., None]
    image += 2 * rng.standard_normal((height, width, 1), np.float32)
    return image.clip(0, 255).astype(np.uint8)


def _draw_clutter(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw a ruler, a label, a number and dust on `image`, in place, and return it."""
    unit = image.shape[1] / 100  # the slide measures 100 by 75 units
    thickness, font = max(1, round(unit / 4)), cv2.FONT_HERSHEY_SIMPLEX
    ink = (25, 25, 25) if image[0, 0].max() > 128 else (230, 230, 230)

    def to_pixels(x: float, y: float) -> tuple[int, int]:
        return round(x * unit), round(y * unit)

    x, y = rng.uniform(0, 25), rng.uniform(66, 69)
    cv2.rectangle(image, to_pixels(x, y), to_pixels(x + 60, y + 6), (175, 175, 175), cv2.FILLED)
    for tick in range(1, 60):
        end = to_pixels(x + tick, y + (1.5 if tick % 5 else 3))
        cv2.line(image, to_pixels(x + tick, y), end, (20, 20, 20), thickness)

    y = rng.uniform(24, 48)
    label = cv2.boxPoints((to_pixels(88, y), to_pixels(20, 22), rng.uniform(-6, 6)))
    cv2.fillConvexPoly(image, label.round().astype(np.int32), (252, 252, 252))
    for row, text in enumerate(("Herbarium", "synthetic", f"No. {rng.integers(9999)}")):
        position = to_pixels(80, y - 4 + 5 * row)
        cv2.putText(image, text, position, font, 0.09 * unit, (30, 30, 30), thickness)
    number, position = str(rng.integers(100, 999)), to_pixels(rng.uniform(76, 84), 8)
    cv2.putText(image, number, position, font, 0.25 * unit, ink, thickness)
    for x, y in rng.uniform(0, (100, 75), (25, 2)):
        cv2.circle(image, to_pixels(x, y), round(unit * rng.uniform(0.1, 0.4)), ink, cv2.FILLED)
    return image
