"""Rendering of a synthetic leaf at any size, with its planted trait, damage and stain.

Points are complex numbers x + iy, with y up.
Geometry is generated in midvein lengths, independently of the image size. All steps share one
random generator, so their order is part of the result.

The planted trait is a family-specific ground-truth marker.
It consists of bundles of parallel needles. A bundle has the same appearance in every
patch that overlaps it, so even a small codebook learns an atom for it; dots and rings do not.
"""

import math
from functools import partial
from numbers import Integral
from pathlib import PurePath
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image

from leafkit.data.synthetic import taxa
from leafkit.data.synthetic.outline import make_blades, make_margin, warp_points
from leafkit.data.synthetic.strokes import make_polylines, make_strokes, paint_strokes
from leafkit.data.synthetic.taxa import PlantedTrait, Specimen, scale_trait
from leafkit.data.synthetic.venation import Veins, grow_minor_veins, make_major_veins
from leafkit.errors import InputError

FULL_SIZE = 2048  # longer side in pixels, when a synthetic path is opened as an image
_SIZES = range(16, 4 * FULL_SIZE + 1)
_MIN_CANVAS_SIZE = 512  # smaller images are supersampled, against aliasing
_BORDER = 0.04  # fraction of the longer side, as in a prepared image
_SUBPIXEL_BITS = 4

# Lengths are in midvein lengths.
_BUNDLE_RADIUS, _MARGIN_BAND_WIDTH, _HALFTONE_PITCH = 0.022, 0.06, 0.0065
_TRAIT_ZONE_HALF_HEIGHT = 0.165  # fraction of the leaf's height
_MAX_TRAIT_AREA = 0.05  # fraction of the leaf's area
_CANDIDATE_SITE_COUNT = 200
_NEEDLE_OFFSETS = np.linspace(-0.88, 0.88, 6)  # across a unit disc; more would merge at 512 px
_BITE_PROBABILITY = 0.18
_UNIT_CIRCLE = np.exp(2j * np.pi * np.linspace(0, 1, 17))


class Drawing(NamedTuple):
    """A synthetic leaf, apex up, on white.

    Attributes
    ----------
    grey : uint8 ndarray of shape (height, width)
    mask : bool ndarray of shape (height, width)
        True on the leaf.
    trait : bool ndarray of shape (height, width)
        True on the family's planted trait; all False if the species lacks it.
    """

    grey: np.ndarray
    mask: np.ndarray
    trait: np.ndarray


class SyntheticImage(Image.Image):
    """The leaf at `path` as a lazy Pillow image: `size` needs only the outline; `load` draws it."""

    def __init__(self, path: str) -> None:
        super().__init__()
        output_size = _compute_frame(_LeafModel(path).margin, FULL_SIZE)[2]
        self._path, self._mode, self._size = path, "L", tuple(output_size.tolist())

    def load(self) -> Image.core.PixelAccess | None:
        """Draw the leaf, unless it is already drawn."""
        if self._im is None:
            self.im = Image.fromarray(draw_leaf(self._path, FULL_SIZE).grey).im
        return super().load()


def draw_leaf(path: str | PurePath, size: int, *, petiole: bool = False) -> Drawing:
    """Draw a synthetic leaf. Every `size` shows the same leaf. Thread-safe.

    Parameters
    ----------
    path : str or path
        From the synthetic catalogue.
    size : int
        Longer side in pixels, from 16 to 8,192.
    petiole : bool
        Also draw the petiole.

    Returns
    -------
    Drawing
    """
    if not isinstance(size, Integral) or size not in _SIZES:
        raise InputError(f"size must be {_SIZES[0]} to {_SIZES[-1]:,} px, got {size!r}")
    leaf, trait = _LeafModel(path), taxa.planted_trait(path)
    margin, rng = leaf.margin, leaf.rng
    major, minor = leaf.make_veins()
    sites = _select_trait_sites(trait, margin, minor["start"], rng)
    strokes = [minor, _make_bundles(trait, sites, rng), *major]
    strokes += _make_damage(margin, minor["start"], rng)
    stalk = leaf.make_petiole()[: None if petiole else 0]  # always sampled, to advance `rng`

    points = np.concatenate([margin, stalk["end"] - 0.5j * stalk["width"]])
    extent, frame, output_size = _compute_frame(points, size)
    canvas_size = output_size * math.ceil(_MIN_CANVAS_SIZE / size)
    scale = canvas_size.max() / frame.max()
    padding = (canvas_size / scale - extent) / 2
    origin = complex(points.real.min() - padding[0], points.imag.max() + padding[1])
    downsample = partial(cv2.resize, dsize=output_size.tolist(), interpolation=cv2.INTER_AREA)

    def render_layer(layer_strokes: np.ndarray) -> np.ndarray:
        layer = np.zeros(canvas_size[::-1], np.float32)
        paint_strokes(layer, layer_strokes, scale, origin)
        return layer

    alpha = np.zeros(canvas_size[::-1], np.uint8)
    _fill_polygon(alpha, (margin - origin).conj() * scale, 255)
    if rng.random() <= _BITE_PROBABILITY:
        _fill_polygon(alpha, (_make_bite(margin, rng) - origin).conj() * scale, 0)
    if petiole:
        alpha = np.maximum(alpha, cv2.convertScaleAbs(render_layer(stalk), alpha=300))
    x = origin.real + (np.arange(canvas_size[0]) + 0.5) / scale
    y = origin.imag - (np.arange(canvas_size[1]) + 0.5) / scale
    grey = leaf.render_stain(render_layer(np.concatenate([*strokes, stalk])), x, y)

    darkness = downsample(cv2.multiply(255 - grey, alpha, scale=1 / 255))
    mask = downsample(alpha) > 127
    discs = render_layer(make_strokes(sites, sites, 2 * _BUNDLE_RADIUS, 1))
    return Drawing(255 - darkness * mask, mask, (downsample(discs) > 0.5) & mask)


class _LeafModel:
    """The traits, outline and random generator of one leaf."""

    def __init__(self, path: str | PurePath) -> None:
        self.specimen = Specimen.from_path(path)
        self.traits, self.rng = taxa.sample_traits(self.specimen), taxa.make_rng(*self.specimen)
        bend, asymmetry = self.rng.normal(0, 0.07), np.clip(self.rng.normal(0, 0.04), -0.1, 0.1)
        self.warp = partial(warp_points, traits=self.traits, bend=bend, asymmetry=asymmetry)
        self.blades = make_blades(self.traits)
        self.margin = self.warp(make_margin(self.blades, self.traits, self.rng))

    def make_veins(self) -> tuple[list[np.ndarray], np.ndarray]:
        """Return the strokes of the major veins, and those of the minor veins."""
        major, tertiaries = [], []
        for blade in self.blades:
            veins, ends = make_major_veins(blade, self.traits, self.rng)
            major += [vein._replace(points=self.warp(vein.points)) for vein in veins]
            tertiaries.append(self.warp(ends))
        width = scale_trait(self.traits.marginal_vein**2, 0.002, 0.008)
        major.append(Veins(self.margin[None], width, 0.65))
        minor = grow_minor_veins(self.margin, major, np.hstack(tertiaries), self.traits, self.rng)
        return [make_polylines(*vein) for vein in major], minor

    def make_petiole(self) -> np.ndarray:
        """Return the strokes of a curved petiole that widens at its far end."""
        t = np.linspace(0, 1, 16)
        points = self.rng.uniform(0.1, 0.25) * t * (self.rng.normal(0, 0.15) * t - 1j) + 0.02j
        width = scale_trait(self.traits.midvein_width, 0.012, 0.024) * (1 + 0.3 * t**4)
        return make_polylines(points, width, 0.9)

    def render_stain(self, ink: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Convert `ink`, with pixel centres `x` and `y`, to unevenly stained, blurred uint8."""
        rng, is_printed = self.rng, self.specimen.collection == taxa.PLATES
        mean = scale_trait(0.5 * self.traits.stain + 0.5 * rng.random(), 235, 145)
        grids = [rng.standard_normal((rows, rows // 2), np.float32) for rows in (10, 240)]
        coarse, fine = (cv2.resize(grid, ink.shape[::-1]) for grid in grids)
        lamina = cv2.addWeighted(coarse, rng.uniform(4, 14), fine, rng.uniform(2, 8), mean)
        grey = lamina * (1 - np.float32(rng.uniform(0.8, 1)) * ink)
        sigma = rng.uniform(0.0007, 0.0014) if is_printed else 0.0003 + 0.001 * rng.random() ** 3
        grey = cv2.GaussianBlur(np.minimum(grey, 255), (0, 0), sigma / (x[1] - x[0]))
        if is_printed:
            grey += np.float32(rng.uniform(25, 45)) * _make_halftone(x, y, rng)
        return cv2.convertScaleAbs(np.maximum(grey, 0))


def _compute_frame(points: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (width, height) of `points`, of their bordered frame, and of that in pixels."""
    extent = np.array([np.ptp(points.real), np.ptp(points.imag)])
    frame = extent + 2 * _BORDER * extent.max() / (1 - 2 * _BORDER)
    return extent, frame, np.rint(frame * size / frame.max()).astype(int)


def _fill_polygon(image: np.ndarray, points: np.ndarray, value: int) -> None:
    """Fill an anti-aliased polygon of complex `points`, in pixels from the corner of `image`."""
    vertices = np.rint(2**_SUBPIXEL_BITS * (points - 0.5 - 0.5j).view(float).reshape(-1, 2))
    cv2.fillPoly(image, [vertices.astype(np.int32)], (value,), cv2.LINE_AA, _SUBPIXEL_BITS)


def _select_trait_sites(
    trait: PlantedTrait, margin: np.ndarray, interior: np.ndarray, rng: Generator
) -> np.ndarray:
    """Select non-overlapping bundle centres among the `interior` points in the zone of `trait`."""
    heights = (interior.imag - margin.imag.min()) / np.ptp(margin.imag)
    in_level = abs(heights - taxa.LEVEL_HEIGHTS[trait.level]) < _TRAIT_ZONE_HALF_HEIGHT
    sites = rng.choice(interior[in_level], _CANDIDATE_SITE_COUNT if trait.present else 0)
    distance = abs(sites[:, None] - margin[::8]).min(axis=1)
    in_margin_band = (distance > _BUNDLE_RADIUS) & (distance < _MARGIN_BAND_WIDTH)
    sites = sites[in_margin_band if trait.band == "margin" else distance > _MARGIN_BAND_WIDTH]
    area = abs((margin[:-1].conj() * margin[1:]).imag.sum()) / 2  # shoelace formula
    selected: list[complex] = []
    while len(sites) and len(selected) < _MAX_TRAIT_AREA * area / (np.pi * _BUNDLE_RADIUS**2):
        selected.append(sites[0])
        sites = sites[abs(sites - sites[0]) > 2 * _BUNDLE_RADIUS]
    return np.array(selected, complex)


def _make_bundles(trait: PlantedTrait, sites: np.ndarray, rng: Generator) -> np.ndarray:
    """Return the strokes of a pale disc and tapered needles at each of `sites`."""
    angles = np.radians(taxa.MARK_ANGLES[trait.mark])[:, None]
    axes = _BUNDLE_RADIUS * np.exp(1j * (angles + rng.normal(0, 0.05, (len(sites), 1, 1))))
    lengths = rng.uniform(0.75, 1.15, (2, *axes.shape[:2], len(_NEEDLE_OFFSETS)))
    back, front = np.sqrt(1 - _NEEDLE_OFFSETS**2) * lengths
    start, end = (sites[:, None, None] + axes * (x + 1j * _NEEDLE_OFFSETS) for x in (-back, front))
    ink, tip = rng.uniform(0.8, 0.95, start.shape), 0.15 * (end - start)
    discs = make_strokes(sites, sites, 1.7 * _BUNDLE_RADIUS, -0.15)
    shafts = make_strokes(start + tip, end - tip, 0.16 * _BUNDLE_RADIUS, ink)
    return np.concatenate([discs, make_strokes(start, end, 0.09 * _BUNDLE_RADIUS, ink), shafts])


def _make_bite(margin: np.ndarray, rng: Generator) -> np.ndarray:
    """Return an irregular polygon centred on the left or right margin."""
    centre = margin[int(len(margin) * (rng.uniform(0.15, 0.3) + rng.choice([0, 0.55])))]
    radius = min(rng.uniform(0.03, 0.07), 0.4 * abs(centre.real))
    return centre + radius * _UNIT_CIRCLE[:-1] * rng.uniform(0.65, 1.2, len(_UNIT_CIRCLE) - 1)


def _make_damage(margin: np.ndarray, interior: np.ndarray, rng: Generator) -> list[np.ndarray]:
    """Return the strokes of dirt, tears from the margin, and bubbles in the mounting medium."""
    dirt = rng.choice(interior, rng.integers(25))
    strokes = [make_strokes(dirt, dirt + 0.001, rng.uniform(0.001, 0.005, len(dirt)), 0.85)]
    for start in rng.choice(margin, rng.poisson(0.6)):
        angles = np.angle(0.5j - start) + rng.normal(0, 0.5, 24) + rng.normal(0, 0.15, 24).cumsum()
        tear = start + rng.uniform(0.002, 0.007) * np.exp(1j * angles).cumsum()
        width = np.linspace(rng.uniform(0.003, 0.01), 0.001, 24) * rng.uniform(0.6, 1.2, 24)
        strokes.append(make_polylines(tear, width, -1))
    for centre in rng.choice(interior, (rng.geometric(0.4) - 1, 1)):
        radius = rng.uniform(0.003, 0.016)
        strokes.append(make_strokes(centre, centre, 2 * radius, -0.08))
        strokes.append(make_polylines(centre + radius * _UNIT_CIRCLE, 0.0015 + 0.08 * radius, 0.8))
    return strokes


def _make_halftone(x: np.ndarray, y: np.ndarray, rng: Generator) -> np.ndarray:
    """Return a diagonal halftone screen with moiré, in [-1, 1], of shape (len(y), len(x))."""
    frequency = 2 * np.pi / (_HALFTONE_PITCH * np.sqrt(2) * rng.uniform(0.95, 1.2))
    beat_x, beat_y = rng.uniform(35, 80, 2)
    columns = np.cos(frequency * x) * (0.7 + 0.3 * np.cos(beat_x * x))
    rows = np.cos(frequency * y) * (0.7 + 0.3 * np.cos(beat_y * y))
    return np.outer(rows.astype(np.float32), columns.astype(np.float32))
