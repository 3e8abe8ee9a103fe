"""Loading the leaves of an image source at the working resolution."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from leafkit._cache import compute_key, get_or_compute
from leafkit.data.images import (
    ImageSource,
    compute_fingerprint,
    decode_image,
    get_source_name,
    read_image_size,
)
from leafkit.data.synthetic import draw_leaf, is_synthetic
from leafkit.errors import ImageError, InputError, convert_image_errors
from leafkit.preprocessing.background import compute_background_distance
from leafkit.preprocessing.detection import resolve_segmenter
from leafkit.preprocessing.geometry import Viewport
from leafkit.preprocessing.mask_files import read_leaf_masks
from leafkit.preprocessing.normalization import composite_on_white, to_grey, to_rgb
from leafkit.preprocessing.overrides import Override, get_override
from leafkit.preprocessing.pipeline import (
    LEAF_SELECTIONS,
    OVERVIEW_SIDE,
    Leaf,
    PreparationPlan,
    plan_leaf,
    plan_leaves,
    plan_preparation,
    render_leaf,
)
from leafkit.preprocessing.plan_cache import compute_segmenter_version, get_cached_plans
from leafkit.preprocessing.prepared_files import read_prepared_leaf, resize_image
from leafkit.preprocessing.quality_flags import QualityFlag
from leafkit.preprocessing.segmentation import Detection, Segmenter

EXCLUDED_REASON = "excluded by the user"
RESOLUTIONS = range(16, 8192 + 1)
_MIN_GREY_RANGE = 12  # an image with a smaller range in every channel is blank
_PREVIEW_SIDE = 128  # pixels, for the test of blankness
_REGION_SIDE = 512  # pixels, of the mask that identifies a leaf in a saved correction
_MAX_UPSCALING = 1.25  # a leaf that would be enlarged more is decoded again, at a larger size


class PreparationSteps(NamedTuple):
    """The intermediate results of preparing one image. Arrays are uint8.

    Attributes
    ----------
    image : ndarray of shape (height, width) or (height, width, 3)
        The decoded image.
    overview, background_distance, leaf_mask : ndarray
        The region that was segmented, and two maps of its height and width.
    crop, petiole_mask : ndarray
        The leaf's bounding box, and a mask of its height and width.
    rotation : float
        Anticlockwise, in degrees.
    leaf : Leaf
    """

    image: np.ndarray
    overview: np.ndarray
    background_distance: np.ndarray
    leaf_mask: np.ndarray
    crop: np.ndarray
    petiole_mask: np.ndarray
    rotation: float
    leaf: Leaf


@dataclass(frozen=True)
class LocatedLeaf:
    """One leaf of an image, before rendering.

    Attributes
    ----------
    plan : PreparationPlan
        With `correction` applied.
    correction : Override
        The user's correction to this leaf alone. Check its `exclude`.
    detected_plan : PreparationPlan
        Without `correction`.
    image_size : (width, height)
    """

    plan: PreparationPlan
    correction: Override
    detected_plan: PreparationPlan
    image_size: tuple[int, int]

    @cached_property
    def region(self) -> np.ndarray:
        """The detected leaf, as a small bool mask of the whole image."""
        viewport = Viewport.from_size(self.image_size).resize_to(_REGION_SIDE)
        return viewport.warp_mask(self.detected_plan.leaf_mask, self.detected_plan.crop).view(bool)


def load_leaf(
    source: ImageSource,
    *,
    resolution: int,
    prepare: bool = True,
    colour: bool = False,
    override: Override | None = None,
    segmenter: str | Segmenter | None = None,
    leaf_index: int | None = None,
    mask_path: str | Path | None = None,
) -> Leaf:
    """Read one image, and prepare or only resize it. Thread-safe.

    Parameters
    ----------
    source : path, binary file, PIL.Image.Image, or grey, RGB or RGBA ndarray
    resolution : int
        Longer side of the result in pixels, from 16 to 8,192.
    prepare : bool
        Segment the leaf, remove its petiole, rotate it apex up and normalise its contrast.
    colour : bool
        Also return `Leaf.colour`.
    override : Override, optional
        By default, the one saved for `source`.
    segmenter : {"classical", "sam", "auto"} or callable, optional
        By default "auto" if SAM is installed, and otherwise "classical". A callable maps a uint8
        image to a `Segmentation`. A synthetic leaf and a file of `prepare_collection` have their
        own masks, and are not segmented.
    leaf_index : int, optional
        Load this leaf, counted from 0 in reading order. By default, the largest.
    mask_path : path, optional
        A mask image that replaces the segmenter. Each connected component is a leaf.

    Returns
    -------
    Leaf

    Raises
    ------
    ImageError
        If the image is missing, damaged, blank or excluded, or exhausts memory.

    Examples
    --------
    >>> from leafkit.data.synthetic import make_synthetic_catalog
    >>> leaf = load_leaf(make_synthetic_catalog()["path"][0], resolution=128)
    >>> max(leaf.grey.shape), leaf.mask.dtype
    (128, dtype('bool'))
    """
    leaves = "largest" if leaf_index is None else "all"
    settings = _LoadSettings(resolution, leaves, prepare, colour, segmenter, mask_path)
    (leaf,) = _load_leaves(source, override, settings, leaf_index).values()
    if leaf is None:
        raise ImageError(f"{get_source_name(source)}: {EXCLUDED_REASON}")
    return leaf


def load_leaves(
    source: ImageSource,
    *,
    resolution: int,
    leaves: str = "all",
    prepare: bool = True,
    colour: bool = False,
    override: Override | None = None,
    segmenter: str | Segmenter | None = None,
    mask_path: str | Path | None = None,
) -> list[Leaf]:
    """Read one image, and prepare each of its leaves. Thread-safe.

    Parameters
    ----------
    source, resolution
        As in `load_leaf`.
    leaves : {"all", "largest"}
    prepare, colour, override, segmenter, mask_path
        As in `load_leaf`.

    Returns
    -------
    list of Leaf
        In reading order, without those that the user excluded; see `load_leaves_by_index`.

    Examples
    --------
    >>> from leafkit.data.synthetic.slides import draw_sheet
    >>> len(load_leaves(draw_sheet(3, width=800).image, resolution=64))
    3
    """
    settings = _LoadSettings(resolution, leaves, prepare, colour, segmenter, mask_path)
    return [leaf for leaf in _load_leaves(source, override, settings).values() if leaf is not None]


def load_leaves_by_index(
    source: ImageSource,
    *,
    resolution: int,
    leaves: str = "all",
    prepare: bool = True,
    colour: bool = False,
    override: Override | None = None,
    segmenter: str | Segmenter | None = None,
    mask_path: str | Path | None = None,
) -> dict[int, Leaf | None]:
    """Return the leaves of `load_leaves` by `leaf_index`, with None for each excluded leaf.

    Parameters
    ----------
    source, resolution, leaves, prepare, colour, override, segmenter, mask_path
        As in `load_leaves`.

    Returns
    -------
    dict of int to Leaf or None
    """
    settings = _LoadSettings(resolution, leaves, prepare, colour, segmenter, mask_path)
    return _load_leaves(source, override, settings)


def locate_leaves(
    source: ImageSource,
    resolution: int,
    override: Override | None = None,
    *,
    leaves: str = "all",
    segmenter: str | Segmenter | None = None,
    mask_path: str | Path | None = None,
) -> tuple[Image.Image, list[LocatedLeaf]]:
    """Decode an image, locate its leaves, and apply the user's corrections to each.

    A leaf that overlaps the region of a correction without matching it is flagged, not corrected.

    Parameters
    ----------
    source, resolution, override, leaves, segmenter, mask_path
        As in `load_leaves`.

    Returns
    -------
    image : PIL.Image.Image
        Large enough to render each leaf at `resolution`, or at full size.
    located : list of LocatedLeaf
        By `leaf_index`, excluded leaves included.
    """
    check_leaf_selection(leaves)
    override = override or get_override(source)
    segmenter = segmenter if callable(segmenter) else resolve_segmenter(segmenter)
    whole = replace(override, exclude=False, leaf_corrections=())
    if mask_path is not None and override.mask is None:
        image = _decode_nonblank_image(source)
        plans = _plan_from_masks(image, read_leaf_masks(mask_path, source), whole, leaves)
    else:
        image, plans = _detect_leaves(source, resolution, whole, leaves, segmenter)
    located = [LocatedLeaf(plan, Override(), plan, image.size) for plan in plans]
    if override.leaf_corrections:
        located = [_correct_leaf(source, image, each, override, segmenter) for each in located]

    # Only a leaf that is small within its image needs a second decoding.
    plans, side = [each.plan for each in located], max(image.size)
    min_side = max(max(plan.compute_viewport(resolution).scale, plan.crop.scale) for plan in plans)
    if _MAX_UPSCALING * side < min_side and OVERVIEW_SIDE < side < max(read_image_size(source)):
        image = decode_image(source, min_side)
    return image, located


def load_plan(
    source: ImageSource,
    resolution: int,
    override: Override | None = None,
    *,
    segmenter: str | Segmenter | None = None,
    leaf_index: int | None = None,
    mask_path: str | Path | None = None,
) -> tuple[Image.Image, PreparationPlan]:
    """Decode an image and locate one leaf.

    Parameters
    ----------
    source, resolution, override, segmenter, leaf_index, mask_path
        As in `load_leaf`.

    Returns
    -------
    image : PIL.Image.Image
        Large enough to render the leaf at `resolution`, or at full size.
    plan : PreparationPlan
    """
    leaves = "largest" if leaf_index is None else "all"
    image, located = locate_leaves(
        source, resolution, override, leaves=leaves, segmenter=segmenter, mask_path=mask_path
    )
    return image, select_leaf(located, leaf_index or 0, source).plan


def select_leaf[Item](items: Sequence[Item], leaf_index: int, source: ImageSource) -> Item:
    """Return `items[leaf_index]`, or raise an ImageError that gives the valid range.

    Parameters
    ----------
    items : sequence
        One for each leaf of `source`.
    leaf_index : int
    source : path, binary file, ndarray or PIL.Image.Image

    Returns
    -------
    object
    """
    if not isinstance(leaf_index, Integral) or leaf_index not in range(len(items)):
        limits = f"an integer from 0 to {len(items) - 1}"
        raise ImageError(
            f"{get_source_name(source)}: leaf_index must be {limits}, got {leaf_index}"
        )
    return items[leaf_index]


def trace_preparation(
    source: ImageSource,
    resolution: int,
    override: Override | None = None,
    *,
    segmenter: str | None = None,
    leaf_index: int | None = None,
) -> PreparationSteps:
    """Prepare one leaf of an image and keep the intermediate results, for display.

    Parameters
    ----------
    source, resolution, override, segmenter, leaf_index
        As in `load_leaf`.

    Returns
    -------
    PreparationSteps
    """
    image, plan = load_plan(
        source, resolution, override, segmenter=segmenter, leaf_index=leaf_index
    )
    return trace_plan(image, plan, resolution)


def trace_plan(image: Image.Image, plan: PreparationPlan, resolution: int) -> PreparationSteps:
    """Render a plan and its intermediate results, for display.

    Parameters
    ----------
    image, plan
        From `load_plan` or `locate_leaves`.
    resolution : int

    Returns
    -------
    PreparationSteps
    """
    overview, crop = (view.sample_image(image, fast=True) for view in (plan.overview, plan.crop))
    distance = compute_background_distance(overview, plan.segmentation.background)
    mask = plan.overview.warp_mask(plan.leaf_mask, plan.crop)
    petiole, leaf = plan.leaf_mask - plan.blade_mask, render_leaf(image, plan, resolution)
    pixels = np.asarray(image)
    return PreparationSteps(pixels, overview, distance, mask, crop, petiole, plan.rotation, leaf)


def get_leaf_mask(leaf: Leaf) -> np.ndarray:
    """Return the mask of a leaf, segmenting it if it was not prepared.

    The segmentation includes the petiole. It is cached on disk by the pixels of `leaf`, so that
    all encoders, plots and workers share it.

    Parameters
    ----------
    leaf : Leaf

    Returns
    -------
    bool ndarray of shape (height, width)
    """
    if leaf.mask is not None:
        return leaf.mask
    key = compute_key(_segment_unprepared_image, compute_segmenter_version("classical"), leaf.grey)
    bits = get_or_compute(key, lambda: {"mask": _segment_unprepared_image(leaf.grey)})["mask"]
    return np.unpackbits(bits, axis=1, count=leaf.grey.shape[1]).view(bool)


def remove_background(leaf: Leaf) -> Leaf:
    """Return `leaf` with a mask and a white background, even if it was not prepared.

    Parameters
    ----------
    leaf : Leaf

    Returns
    -------
    Leaf
    """
    if leaf.mask is not None:
        return leaf
    mask = get_leaf_mask(leaf).view(np.uint8)
    colour = None if leaf.colour is None else composite_on_white(leaf.colour, mask)
    return Leaf(composite_on_white(leaf.grey, mask), mask.view(bool), colour, leaf.flags)


def check_resolution(resolution: int) -> None:
    """Raise InputError unless `resolution` is an integer in `RESOLUTIONS`.

    Parameters
    ----------
    resolution : int
    """
    if not isinstance(resolution, Integral) or resolution not in RESOLUTIONS:
        limits = f"from {RESOLUTIONS[0]} to {RESOLUTIONS[-1]:,}"
        raise InputError(f"resolution must be an integer {limits} pixels, got {resolution!r}")


def check_leaf_selection(leaves: str, prepare: bool = True) -> None:
    """Raise InputError unless `leaves` is in `LEAF_SELECTIONS` and compatible with `prepare`.

    Parameters
    ----------
    leaves : str
    prepare : bool
    """
    if leaves not in LEAF_SELECTIONS:
        raise InputError(f"leaves must be one of {LEAF_SELECTIONS}, not {leaves!r}")
    if leaves == "all" and not prepare:
        raise InputError("leaves='all' and leaf_index need segmentation, so prepare must be True")


class _LoadSettings(NamedTuple):
    resolution: int
    leaves: str
    prepare: bool
    colour: bool
    segmenter: str | Segmenter | None
    mask_path: str | Path | None


def _load_leaves(
    source: ImageSource,
    override: Override | None,
    settings: _LoadSettings,
    leaf_index: int | None = None,
) -> dict[int, Leaf | None]:
    """Return every selected leaf by its index, or only `leaf_index`. None marks an excluded one."""
    resolution, leaves, prepare, colour, segmenter, mask_path = settings
    check_resolution(resolution)
    check_leaf_selection(leaves, prepare)
    if mask_path is not None and not prepare:
        raise InputError(f"mask {mask_path} is applied by preparation, so prepare must be True")
    segmenter = segmenter if callable(segmenter) else resolve_segmenter(segmenter)
    with convert_image_errors(name := get_source_name(source)):
        override = override or get_override(source)
        if override.exclude:
            raise ImageError(f"{name}: {EXCLUDED_REASON}")
        is_corrected = override.corrects or override.leaf_corrections or mask_path
        if not (prepare and is_corrected) and (leaf := _read_if_prepared(source, resolution)):
            leaf = select_leaf([leaf], leaf_index or 0, source)
            leaf = leaf if colour else replace(leaf, colour=None)
            return {0: leaf if prepare else replace(leaf, mask=None)}
        if not prepare:
            image = _decode_nonblank_image(source, 2 * resolution)
            pixels = resize_image(image if colour else image.convert("L"), resolution)
            return {0: Leaf(to_grey(pixels), colour=to_rgb(pixels) if colour else None)}
        image, located = locate_leaves(
            source, resolution, override, leaves=leaves, segmenter=segmenter, mask_path=mask_path
        )
        selected = dict(enumerate(located))
        if leaf_index is not None:
            selected = {leaf_index: select_leaf(located, leaf_index, source)}
        return {
            index: None
            if each.correction.exclude
            else render_leaf(image, each.plan, resolution, colour=colour)
            for index, each in selected.items()
        }


def _read_if_prepared(source: ImageSource, resolution: int) -> Leaf | None:
    """Return the leaf, with mask and colour, if `source` needs no preparation."""
    if not is_synthetic(source):
        return read_prepared_leaf(source, resolution)
    grey, mask, _ = draw_leaf(get_source_name(source), resolution)
    return Leaf(grey, mask, to_rgb(grey))


def _detect_leaves(
    source: ImageSource,
    resolution: int,
    override: Override,
    leaves: str,
    segmenter: str | Segmenter,
) -> tuple[Image.Image, list[PreparationPlan]]:
    """Decode and plan an image. Only the plans of sheets and of SAM are slow enough to cache."""
    min_side = 3 * max(resolution // 2, OVERVIEW_SIDE)
    if callable(segmenter) or override.mask is not None:
        image = _decode_nonblank_image(source, min_side)
        return image, plan_leaves(image, override, leaves=leaves, segmenter=segmenter)
    if leaves == "largest" and segmenter != "sam":
        image = _decode_nonblank_image(source, min_side)
        plan = plan_preparation(image, override, segmenter="classical")
        if segmenter == "classical" or not plan.segmentation.flags:
            return image, [plan]
    image = _decode_nonblank_image(source)
    return image, get_cached_plans(image, compute_fingerprint(source), override, leaves, segmenter)


def _plan_from_masks(
    image: Image.Image, masks: list[np.ndarray], override: Override, leaves: str
) -> list[PreparationPlan]:
    if leaves == "all":
        return [plan_preparation(image, replace(override, mask=mask)) for mask in masks]
    plan = plan_preparation(image, replace(override, mask=max(masks, key=np.count_nonzero)))
    return [replace(plan, flags=plan.flags + (QualityFlag.MULTIPLE_LEAVES,) * (len(masks) > 1))]


def _correct_leaf(
    source: ImageSource,
    image: Image.Image,
    leaf: LocatedLeaf,
    override: Override,
    segmenter: str | Segmenter,
) -> LocatedLeaf:
    """Apply the correction of `override` that matches the region of `leaf`, if there is one."""
    correction, plan = override.get_leaf_correction(leaf.region), leaf.plan
    rotation = override.rotation if correction.rotation is None else correction.rotation
    effective = Override(correction.mask, correction.crop, rotation)
    if correction.mask is not None or correction.crop is not None:
        _, (plan,) = _detect_leaves(source, RESOLUTIONS[-1], effective, "largest", segmenter)
    elif correction.rotation is not None:
        mask = None if plan.user_mask is None else np.asarray(plan.user_mask) > 0
        found = Detection(plan.overview, plan.segmentation)
        plan = plan_leaf(image, found, replace(effective, mask=mask))
    elif not correction.exclude and any(
        each.overlaps_region(leaf.region) for each in override.leaf_corrections
    ):
        plan = replace(plan, flags=(*plan.flags, QualityFlag.UNMATCHED_CORRECTION))
    return replace(leaf, plan=plan, correction=correction)


def _segment_unprepared_image(grey: np.ndarray) -> np.ndarray:
    """Return the leaf's mask in the coordinates of `grey`, bit-packed along each row."""
    plan = plan_preparation(image := Image.fromarray(grey), Override(rotation=0))
    return np.packbits(plan.compute_mask(Viewport.from_size(image.size), grey, petiole=True), 1)


def _decode_nonblank_image(source: ImageSource, min_side: int | None = None) -> Image.Image:
    image = decode_image(source, min_side)
    viewport = Viewport.from_size(image.size).resize_to(min(_PREVIEW_SIDE, max(image.size)))
    for fast in (True, False):  # sampling is faster than averaging, but can miss a needle leaf
        preview = viewport.sample_image(image, fast=fast)
        if any(np.ptp(channel) >= _MIN_GREY_RANGE for channel in np.atleast_3d(preview).T):
            return image
    raise ImageError(f"{get_source_name(source)}: the image is blank")
