"""The choice between the classical segmenter and SAM, for one leaf or for all of them."""

import os
from dataclasses import replace
from importlib.util import find_spec

import cv2
import numpy as np
from PIL import Image

from leafkit._code_version import exclude_from_version
from leafkit.errors import InputError
from leafkit.preprocessing import sam, sam_search, sheets
from leafkit.preprocessing.geometry import Viewport, compute_iou, find_contours
from leafkit.preprocessing.quality_flags import QualityFlag
from leafkit.preprocessing.segmentation import Detection

SEGMENTERS = ("classical", "sam", "auto")
SHEET_SIDE = 960  # longer side, in pixels, at which several leaves are segmented
MAX_SHARED_FRACTION = 0.7  # of a leaf's area that other leaves may also claim
BUSY_BACKGROUND_FLAGS = {QualityFlag.NO_LEAF, QualityFlag.LOW_CONTRAST}


@exclude_from_version
def resolve_segmenter(name: str | None) -> str:
    """Validate the name of a segmenter, or choose the default.

    Parameters
    ----------
    name : {"classical", "sam", "auto"} or None
        None selects "auto" if the extra `deep` is installed and SAM's weights have been
        downloaded, and "classical" otherwise.

    Returns
    -------
    str

    Raises
    ------
    InputError
        If `name` is unknown, or needs the extra `deep` and that is not installed.
    """
    name = name or os.environ.get("LEAFKIT_SEGMENTER") or None
    if name == "classical":
        return name
    has_extra = bool(find_spec("torch") and find_spec("transformers"))
    if name is None:
        return "auto" if has_extra and sam.has_weights() else "classical"
    if name not in SEGMENTERS:
        raise InputError(f"segmenter must be one of {SEGMENTERS}, not {name!r}")
    if not has_extra:
        raise InputError(f"segmenter={name!r} needs the extra `deep`: install leafkit[deep]")
    return name


def detect_largest_leaf(image: Image.Image, initial: Detection, segmenter: str) -> Detection:
    """Return the classical `initial`, or SAM's if `segmenter` asks for it and it is better."""
    if segmenter == "classical" or (segmenter == "auto" and not initial.segmentation.flags):
        return initial
    return sam_search.search_leaf(image, initial, keep_better=segmenter == "auto")


def detect_all_leaves(image: Image.Image, initial: Detection, segmenter: str) -> list[Detection]:
    """Return every leaf in the region of the classical result `initial`, in reading order."""
    overview, flags = initial.viewport, set(initial.segmentation.flags)
    side = min(SHEET_SIDE, round(max(overview.size) * max(image.size) / overview.scale))
    viewport = overview.resize_to(side)
    detections = sheets.detect_leaves(viewport.sample_image(image, fast=True), viewport)
    whole_count = sum(not found.segmentation.flags for found in detections)
    if not detections or (
        flags & BUSY_BACKGROUND_FLAGS and whole_count < 0.5 * len(detections) + 1
    ):
        return [detect_largest_leaf(image, initial, segmenter)]
    is_single = flags <= {QualityFlag.BRANCH}  # a deeply lobed leaf can have that flag
    if is_single and not whole_count and not _covers_initial(detections, initial):
        # The sheet's background model failed, as it can on graph paper.
        return [detect_largest_leaf(image, initial, segmenter)]
    if not flags & {QualityFlag.NO_LEAF, QualityFlag.BRANCH}:
        detections = _merge_with_initial(detections, initial)
    if len(detections) == 1 and detections[0] is initial:
        return [detect_largest_leaf(image, initial, segmenter)]
    if segmenter != "classical":
        detections = sam_search.revise_detections(image, detections, refine_all=segmenter == "sam")
    return sheets.sort_in_reading_order(_drop_repeats(detections, viewport))


def _drop_repeats(detections: list[Detection], viewport: Viewport) -> list[Detection]:
    """Keep one of the `detections` that show the same leaf, as those of adjacent heaps can."""
    kept, covered = [], np.zeros(viewport.size[::-1], np.uint8)
    for found in sorted(detections, key=lambda each: len(each.segmentation.flags)):
        mask = viewport.warp_mask(found.segmentation.mask, found.viewport)
        if cv2.countNonZero(mask & covered) <= MAX_SHARED_FRACTION * cv2.countNonZero(mask):
            kept.append(found)
            covered |= mask
    return kept


def _covers_initial(detections: list[Detection], initial: Detection) -> bool:
    """Test whether `detections` together cover most of the mask of `initial`."""
    masks = [initial.viewport.warp_mask(d.segmentation.mask, d.viewport) for d in detections]
    covered = sum(cv2.countNonZero(mask & initial.segmentation.mask) for mask in masks)
    return covered > 0.5 * cv2.countNonZero(initial.segmentation.mask)


def _merge_with_initial(detections: list[Detection], initial: Detection) -> list[Detection]:
    """Prefer `initial` for an image of one leaf, and for leaflets whose rachis was not detected."""
    mask = initial.segmentation.mask
    masks = [initial.viewport.warp_mask(d.segmentation.mask, d.viewport) for d in detections]
    is_part = [cv2.countNonZero(part & mask) > 0.5 * cv2.countNonZero(part) for part in masks]
    if len(detections) == 1 and compute_iou(masks[0], mask) > sam_search.MIN_AGREEMENT:
        flags = (*initial.segmentation.flags, *detections[0].segmentation.flags)
        flags = tuple(flag for flag in dict.fromkeys(flags) if flag != QualityFlag.MULTIPLE_LEAVES)
        if flags == initial.segmentation.flags:
            return [initial]
        return [Detection(initial.viewport, replace(initial.segmentation, flags=flags))]
    is_disconnected = len(find_contours(mask)) > 1
    if sum(is_part) > 2 and is_disconnected and sheets.is_compound_leaf(mask):
        return [initial, *(d for d, skip in zip(detections, is_part, strict=True) if not skip)]
    return detections
