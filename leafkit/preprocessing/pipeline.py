"""The preparation pipeline, which automates the manual steps of Wilf et al. (2016).

The image is sampled at three resolutions: an overview for segmentation, a crop of the leaf for the
petiole and the apex, and the output, which alone needs the full resolution.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import cv2
import numpy as np
from PIL import Image

from leafkit.errors import InputError
from leafkit.preprocessing import background as bg
from leafkit.preprocessing import detection, normalization
from leafkit.preprocessing.geometry import Viewport, compute_hull, erode_mask, to_mask
from leafkit.preprocessing.normalization import composite_on_white, compute_mean_colour, to_grey
from leafkit.preprocessing.orientation import orient_leaf
from leafkit.preprocessing.overrides import Override
from leafkit.preprocessing.quality_flags import QualityFlag
from leafkit.preprocessing.segmentation import (
    Detection,
    Segmentation,
    Segmenter,
    refine_edge,
    refine_edge_by_colour,
    segment_leaf,
)

OVERVIEW_SIDE, CROP_SIDE = 320, 256  # longer sides in pixels
CROP_BORDER, OUTPUT_BORDER = 0.03, 0.04  # fractions of the longer side
MIN_APEX_LOG_ODDS = 2.0  # lower values are flagged
LEAF_SELECTIONS = ("largest", "all")
MIN_REFINEMENT_ZOOM = 1.3  # a mask that is enlarged less is not refined


@dataclass(frozen=True)
class Leaf:
    """An image at the working resolution, either prepared or only resized.

    Attributes
    ----------
    grey : uint8 ndarray of shape (height, width)
    mask : bool ndarray of shape (height, width), or None if the image was not prepared
    colour : uint8 ndarray of shape (height, width, 3), or None if RGB was not requested
    flags : tuple of QualityFlag
        Reasons to review the preparation; empty if there are none.
    """

    grey: np.ndarray
    mask: np.ndarray | None = None
    colour: np.ndarray | None = None
    flags: tuple[QualityFlag, ...] = ()

    @property
    def image(self) -> np.ndarray:
        """The grey image as float32 in [0, 1]."""
        return self.grey * np.float32(1 / 255)


@dataclass(frozen=True)
class PreparationPlan:
    """The location and orientation of a leaf, from which it can be rendered at any resolution.

    Attributes
    ----------
    overview : Viewport
        The region that was segmented.
    segmentation : Segmentation
        The segmenter's result, in `overview` coordinates.
    crop : Viewport
        The leaf's bounding box.
    leaf_mask, blade_mask : uint8 ndarray of shape (crop height, crop width)
        The leaf with and without its petiole.
    rotation : float
        Anticlockwise rotation, in degrees, that turns the apex up.
    is_radiograph : bool
        Whether the grey levels are to be inverted.
    image_side : int
        Longer side, in pixels, of the image that was analysed.
    user_mask : PIL.Image.Image or None
        The override's mask, in mode L.
    flags : tuple of QualityFlag
    """

    overview: Viewport
    segmentation: Segmentation
    crop: Viewport
    leaf_mask: np.ndarray
    blade_mask: np.ndarray
    rotation: float
    is_radiograph: bool
    image_side: int
    user_mask: Image.Image | None
    flags: tuple[QualityFlag, ...]

    def compute_viewport(self, resolution: int) -> Viewport:
        """Return the viewport of the prepared image, whose longer side is `resolution` pixels."""
        hull = compute_hull(self.blade_mask)
        return self.crop.fit_points(hull, resolution, border=OUTPUT_BORDER, rotation=self.rotation)

    def compute_mask(
        self, viewport: Viewport, pixels: np.ndarray, *, petiole: bool = False
    ) -> np.ndarray:
        """Compute the leaf's mask in any viewport, refining its edge at that resolution.

        Parameters
        ----------
        viewport : Viewport
        pixels : uint8 ndarray of shape (height, width) or (height, width, 3)
            The image, sampled in `viewport`.
        petiole : bool
            Include the petiole.

        Returns
        -------
        uint8 ndarray of shape (height, width)
        """
        if self.user_mask is not None:
            return viewport.sample_mask(self.user_mask)
        mask = viewport.warp_mask(self.leaf_mask if petiole else self.blade_mask, self.crop)
        if min(viewport.scale, self.image_side) < MIN_REFINEMENT_ZOOM * self.crop.scale:
            return mask
        return _refine_mask(mask, pixels, viewport, self.crop, self.overview, self.segmentation)


def plan_preparation(
    image: Image.Image, override: Override, *, segmenter: str | Segmenter = "classical"
) -> PreparationPlan:
    """Locate the largest leaf, its petiole and its apex. See `plan_leaves` for the parameters."""
    return plan_leaves(image, override, segmenter=segmenter)[0]


def plan_leaves(
    image: Image.Image,
    override: Override,
    *,
    leaves: str = "largest",
    segmenter: str | Segmenter = "classical",
    leaf_overrides: Mapping[int, Override] | None = None,
) -> list[PreparationPlan]:
    """Locate the leaves in an image, with their petioles and apices.

    Parameters
    ----------
    image : PIL.Image.Image
        In mode L or RGB. Small leaves need a longer side of at least 960 pixels.
    override : Override
        The user's corrections to the whole image. A mask defines its only leaf, a crop limits the
        search, and a rotation applies to every leaf.
    leaves : {"largest", "all"}
    segmenter : {"classical", "sam", "auto"} or callable
        "auto" runs SAM only where the classical result is flagged. A callable maps a uint8 array
        of shape (height, width) or (height, width, 3), at most `OVERVIEW_SIDE` pixels long, to
        the `Segmentation` of one leaf. It is called once.
    leaf_overrides : mapping of int to Override, optional
        Corrections to single leaves, by their index in the result. A mask or a crop is relative to
        the whole image, and replaces that leaf's segmentation. `exclude` is left to the caller.

    Returns
    -------
    list of PreparationPlan
        At least one, in reading order. If no leaf is found, it is flagged and covers the image.
    """
    _check_options(leaves, segmenter)
    overview, pixels = _sample_overview(image, override)
    initial = Detection(overview, (segmenter if callable(segmenter) else segment_leaf)(pixels))
    if override.mask is not None or callable(segmenter):
        detections = [initial]
    elif leaves == "all":
        detections = detection.detect_all_leaves(image, initial, segmenter)
    else:
        detections = [detection.detect_largest_leaf(image, initial, segmenter)]

    plans = []
    for index, found in enumerate(detections):
        correction = (leaf_overrides or {}).get(index, override)
        if correction.rotation is None and override.rotation is not None:
            correction = replace(correction, rotation=override.rotation)
        if index in (leaf_overrides or {}) and (correction.crop or correction.mask is not None):
            plans.append(plan_preparation(image, correction, segmenter=segmenter))
        else:
            plans.append(plan_leaf(image, found, correction, pixels if found is initial else None))
    return plans


def _check_options(leaves: str, segmenter: str | Segmenter) -> None:
    if leaves not in LEAF_SELECTIONS:
        raise InputError(f"leaves must be one of {LEAF_SELECTIONS}, not {leaves!r}")
    if not callable(segmenter):
        detection.resolve_segmenter(segmenter)
    elif leaves == "all":
        raise InputError("a callable segmenter returns one leaf, so it requires leaves='largest'")


def plan_leaf(
    image: Image.Image, found: Detection, override: Override, whole_pixels: np.ndarray | None = None
) -> PreparationPlan:
    """Plan one leaf. `whole_pixels` is the overview, if `found` is its initial segmentation."""
    overview, result = found.viewport, found.segmentation
    user_mask = None if override.mask is None else Image.fromarray(override.mask).convert("L")
    source = overview if user_mask is None else Viewport.from_size(user_mask.size)
    source_mask = result.mask if user_mask is None else to_mask(np.asarray(user_mask) > 0)
    crop = source.fit_points(compute_hull(source_mask), CROP_SIDE, border=CROP_BORDER)
    pixels = crop.sample_image(image, fast=True)
    if user_mask is None:
        overview_mask, flags = result.mask, result.flags
        mask = crop.warp_mask(result.mask, overview)
        if max(image.size) > overview.scale:
            mask = _refine_mask(mask, pixels, crop, overview, overview, result)
    else:
        overview_mask, flags = overview.sample_mask(user_mask), ()
        mask = crop.sample_mask(user_mask)

    blade, rotation, grey = mask, override.rotation or 0.0, to_grey(pixels)
    if QualityFlag.NO_LEAF not in flags:
        prealigned = whole_pixels is not None and _is_prealigned(whole_pixels, result)
        blade, rotation, log_odds = orient_leaf(
            grey, mask, override.rotation, prealigned=prealigned
        )
        flags += (QualityFlag.UNCERTAIN_APEX,) * (log_odds < MIN_APEX_LOG_ODDS)
    context = overview.sample_image(image, fast=True) if whole_pixels is None else whole_pixels
    invert = normalization.has_radiograph_colours(context, result.background, overview_mask)
    invert = invert and normalization.has_bright_veins(grey, mask)
    blade = blade if user_mask is None else mask
    return PreparationPlan(
        overview, result, crop, mask, blade, rotation, invert, max(image.size), user_mask, flags
    )


def render_leaf(
    image: Image.Image, plan: PreparationPlan, resolution: int, *, colour: bool = False
) -> Leaf:
    """Render the blade upright on white, with normalised contrast.

    Parameters
    ----------
    image : PIL.Image.Image
        The image that `plan` was computed from, decoded at any size.
    plan : PreparationPlan
    resolution : int
        Longer side of the result in pixels.
    colour : bool
        Also render `Leaf.colour`.

    Returns
    -------
    Leaf
    """
    viewport = plan.compute_viewport(resolution)
    pixels = viewport.sample_image(image)
    mask = plan.compute_mask(viewport, pixels)
    pixels = ~pixels if plan.is_radiograph else pixels
    # Edge pixels are mixed with the background and would bias the contrast estimate.
    interior = erode_mask(mask, max(1, min(8, round(1.5 * viewport.scale / max(image.size)))))
    grey = normalization.stretch_contrast(to_grey(pixels), interior if interior.any() else mask)
    rgb = composite_on_white(normalization.to_rgb(pixels), mask) if colour else None
    return Leaf(composite_on_white(grey, mask), mask.view(bool), rgb, plan.flags)


def _sample_overview(image: Image.Image, override: Override) -> tuple[Viewport, np.ndarray]:
    """Return the viewport and the pixels of the region to segment, without uniform padding."""
    box = override.crop if override.crop and override.mask is None else (0, 0, 1, 1)
    corners = np.reshape(box, (2, 2)) * image.size
    first, last = np.floor(corners[0]), np.ceil(corners[1]) - 1
    side = min(OVERVIEW_SIDE, int(max(last - first)) + 1)
    viewport = Viewport.from_size(image.size).fit_points(np.array([first, last]), side)
    pixels = viewport.sample_image(image, fast=True)
    left, top, right, bottom = map(bg.measure_padding, bg.get_side_views(pixels))
    corners = np.array([(left, top), np.subtract(viewport.size, (right + 1, bottom + 1))])
    pixels = np.ascontiguousarray(pixels[top : corners[1, 1] + 1, left : corners[1, 0] + 1])
    return viewport.fit_points(corners, max(pixels.shape[:2])), pixels


def _is_prealigned(pixels: np.ndarray, segmentation: Segmentation) -> bool:
    """Test whether the image is already prepared: grey on white, and cropped to the leaf."""
    (_, top, _, height), row_count = cv2.boundingRect(segmentation.mask), len(pixels)
    is_cropped = height > 0.8 * row_count and abs(2 * top + height - row_count) < 0.04 * row_count
    is_on_white = compute_mean_colour(segmentation.background).min() > 245
    return is_cropped and is_on_white and np.ptp(compute_mean_colour(pixels, segmentation.mask)) < 3


def _refine_mask(
    mask: np.ndarray,
    pixels: np.ndarray,
    viewport: Viewport,
    source: Viewport,
    overview: Viewport,
    segmentation: Segmentation,
) -> np.ndarray:
    """Refine the edge of a `mask` that was warped from `source` into `viewport`."""
    radius = max(1, round(1.5 * viewport.scale / source.scale))
    if segmentation.threshold is None:
        return refine_edge_by_colour(mask, pixels, radius)
    background = viewport.warp_array(segmentation.background, overview)
    foreground = bg.compute_background_distance(pixels, background) > segmentation.threshold
    return refine_edge(mask, foreground, radius)
