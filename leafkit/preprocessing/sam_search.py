"""Automatic prompting of SAM, and selection of the masks that are leaves."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import cv2
import numpy as np
from PIL import Image

from leafkit.preprocessing import background as bg
from leafkit.preprocessing import geometry, sam, shapes, sheets
from leafkit.preprocessing.geometry import Viewport, compute_iou, dilate_mask, to_mask
from leafkit.preprocessing.normalization import compute_mean_colour
from leafkit.preprocessing.quality_flags import QualityFlag
from leafkit.preprocessing.segmentation import Detection, Segmentation, refine_edge_by_colour

GRID_POSITIONS = (0.5, 0.38, 0.62, 0.24, 0.76)  # of the point prompts, as fractions of each side
SCORING_SIDE = 256  # longer side, in pixels, at which candidates are compared
ZOOM_MARGIN = 0.2  # around a candidate in the second pass, as a fraction of its longer side
MIN_AREA_FRACTION = 0.002  # of the image
MIN_CONFIDENCE, MIN_UNFLAGGED_CONFIDENCE = 0.85, 0.9  # SAM's estimate of the IoU
MIN_LEAF_SCORE = -6.0
MIN_AGREEMENT = 0.85  # IoU above which two masks show the same leaf
MIN_RETAINED_FRACTION = 0.6  # of the classical mask, unless that may include other objects
MERGED_OBJECT_FLAGS = {QualityFlag.BRANCH, QualityFlag.LOW_CONTRAST, QualityFlag.TOUCHES_CLUTTER}
MAX_LEAF_BORDER_FRACTION = 0.12  # of a mask's outline; with more, the mask is probably background
EDGE_RADIUS = 3  # pixels by which SAM's edge may move
MAX_HEAP_PROMPTS = 30
MIN_PROMPT_DEPTH, MAX_PROMPT_SPACING = 5, 30  # pixels from a heap's edge, and between prompts
MIN_HEAP_LEAF_FRACTION = 0.01  # of the heap's bounding box
MIN_UNFLAGGED_FREE_MARGIN = 0.85
MIN_FREE_MARGIN = 0.55  # fraction of a leaf's outline that borders the background, in a heap


@dataclass(frozen=True)
class Candidate:
    """A `mask` from SAM, with SAM's `confidence` and the `stability` of its logits' threshold."""

    mask: np.ndarray
    confidence: float
    stability: float


def predict_candidates(
    embedding: sam.Embedding, points: np.ndarray, labels: list[int], size: tuple[int, ...]
) -> Iterator[Candidate]:
    """Yield SAM's non-empty masks for one prompt, resized to `size`, without tiny components."""
    for logits, confidence in zip(*sam.predict_logits(embedding, points, labels), strict=True):
        stability = int(np.sum(logits > 1)) / max(1, int(np.sum(logits > -1)))
        mask = to_mask(cv2.resize(logits, size, interpolation=cv2.INTER_CUBIC) > 0)
        if contours := geometry.find_contours(mask):
            min_area = 0.03 * cv2.contourArea(contours[0])
            parts = [contour for contour in contours if cv2.contourArea(contour) >= min_area]
            filled = geometry.fill_contours(parts, mask.shape)
            gaps = [
                c
                for c in geometry.find_contours(filled & (1 - mask))
                if cv2.contourArea(c) > min_area / 6
            ]
            mask = filled & (mask | (1 - geometry.fill_contours(gaps, mask.shape)))
            yield Candidate(mask, float(confidence), stability)


def _make_prompt(mask: np.ndarray, size: tuple[int, int]) -> tuple[np.ndarray, list[int]]:
    """Return the bounding box and the innermost point of `mask`, scaled to an image of `size`."""
    left, top, width, height = cv2.boundingRect(mask)
    x, y = cv2.minMaxLoc(geometry.compute_distance_transform(np.pad(mask, 1))[1:-1, 1:-1])[3]
    points = np.array([(left, top), (left + width, top + height), (x + 0.5, y + 0.5)])
    return points * size / mask.shape[::-1], [sam.BOX_START, sam.BOX_END, sam.POSITIVE]


def score_candidate(candidate: Candidate) -> float:
    """Score a mask as the subject of the image: confident, large, central and leaf-shaped."""
    mask = candidate.mask
    contour, area_fraction = geometry.find_contours(mask)[0], mask.mean()
    offset = geometry.compute_centroid(mask) / mask.shape[::-1] - 0.5
    lamina = shapes.remove_stalks(shapes.crop_mask(mask))
    rectangularity = cv2.contourArea(contour) / max(1, np.prod(cv2.minAreaRect(contour)[1]))
    dilated_mask = dilate_mask(mask, 2)
    border_contact = sum(np.count_nonzero(side[0]) for side in bg.get_side_views(dilated_mask))
    return float(
        6 * (candidate.confidence - 1)
        + 4 * (candidate.stability - 1)
        + 1.2 * np.log(min(area_fraction, 0.15) / 0.15)
        - 15 * offset @ offset
        - 5 * min(1, border_contact / geometry.compute_diameter(mask))
        + 4 * (shapes.measure_symmetry(lamina)[0] - 1)
        + 0.4 * np.log(0.02 + shapes.estimate_single_leaf_probability(mask))
        - 15 * max(0, rectangularity - 0.8)
        - 4 * max(0, bg.compute_rectilinearity(contour) - 0.5)
    )


def _propose_candidates(
    pixels: np.ndarray, hint: np.ndarray | None, size: tuple[int, int]
) -> list[Candidate]:
    """Prompt SAM with the mask `hint` and with a grid of points."""
    embedding = sam.embed_image(pixels)
    candidates: list[Candidate] = []
    if hint is not None:
        points, labels = _make_prompt(hint, embedding.size)
        candidates += predict_candidates(embedding, points, labels, size)
        candidates += predict_candidates(embedding, points[2:], labels[2:], size)
    for position in product(GRID_POSITIONS, repeat=2):
        x, y = np.multiply(position, size).astype(int)
        if sum(c.confidence > MIN_UNFLAGGED_CONFIDENCE and c.mask[y, x] for c in candidates) < 2:
            points = np.multiply([position], embedding.size)
            candidates += predict_candidates(embedding, points, [sam.POSITIVE], size)
    candidates = [c for c in candidates if MIN_AREA_FRACTION < c.mask.mean() < 0.95]
    if candidates:
        best = max(candidates, key=score_candidate)
        candidates += _join_leaflets(
            embedding, cv2.resize(pixels, size, interpolation=cv2.INTER_AREA), best, candidates
        )
    return candidates


def _join_leaflets(
    embedding: sam.Embedding, pixels: np.ndarray, best: Candidate, candidates: list[Candidate]
) -> list[Candidate]:
    """Propose the union of `best` with the adjacent masks of its colour, as a compound leaf."""
    union, colour, size = best.mask, compute_mean_colour(pixels, best.mask), best.mask.shape[::-1]
    parts = [best]
    for other in sorted(candidates, key=lambda c: -c.confidence) * 2:  # again, as the union grows
        area = other.mask.sum()
        if (
            other.confidence < 0.75
            or not 0.15 < area / best.mask.sum() < 3
            or (other.mask & union).sum() > 0.3 * area
        ):
            continue
        difference = compute_mean_colour(pixels, other.mask) - colour
        is_similar = abs(difference.mean()) < 15 and np.ptp(difference) < 8
        if is_similar and (dilate_mask(union, SCORING_SIDE // 25) & other.mask).any():
            union = union | other.mask
            parts.append(other)
    if len(parts) == 1:
        return []
    prompts = [_make_prompt(part.mask, embedding.size)[0][2] for part in parts]
    joined = list(
        predict_candidates(embedding, np.array(prompts), [sam.POSITIVE] * len(parts), size)
    )
    return [c for c in joined if compute_iou(c.mask, union) > 0.5]


def _segment_crop(
    image: Image.Image, mask: np.ndarray, viewport: Viewport
) -> tuple[Viewport, np.ndarray, Candidate]:
    """Segment again in a crop around `mask`, whose coordinates are those of `viewport`."""
    box = cv2.boundingRect(mask)
    crop = viewport.crop_box(box, round(ZOOM_MARGIN * max(box[2:])))[0].resize_to(sam.SEARCH_SIDE)
    pixels, coarse = crop.sample_image(image, fast=True), crop.warp_mask(mask, viewport)
    embedding = sam.embed_image(pixels)
    points, labels = _make_prompt(coarse, crop.size)
    candidates = [
        *predict_candidates(embedding, points, labels, crop.size),
        *predict_candidates(embedding, points[2:], labels[2:], crop.size),
    ]
    labels_map = shapes.label_blades(np.pad(coarse, 1))[1:-1, 1:-1]
    if labels_map.max() > 1:
        inner = [
            _make_prompt(to_mask(labels_map == i + 1), crop.size)[0][2]
            for i in range(labels_map.max())
        ]
        candidates += predict_candidates(
            embedding,
            np.array([*points[:2], *inner]),
            labels[:2] + labels[2:] * len(inner),
            crop.size,
        )
    similar = [c for c in candidates if compute_iou(c.mask, coarse) > 0.7]
    best = max(
        similar,
        key=lambda c: c.confidence + 0.5 * compute_iou(c.mask, coarse),
        default=Candidate(coarse, 0, 0),
    )
    return crop, pixels, best


def search_leaf(image: Image.Image, initial: Detection, *, keep_better: bool) -> Detection:
    """Segment the main leaf of an image with SAM, prompted by the classical result.

    Parameters
    ----------
    image : PIL.Image.Image
    initial : Detection
        The classical result.
    keep_better : bool
        Return `initial` unless SAM's mask differs from it and scores higher.

    Returns
    -------
    Detection
        It keeps the flags of `initial`, since SAM's mask of a hard image also needs review.
        `NO_LEAF` becomes `LOW_CONTRAST` if SAM finds a leaf.
    """
    viewport, flags = initial.viewport.resize_to(SCORING_SIDE), initial.segmentation.flags
    is_found = QualityFlag.NO_LEAF not in flags
    hint = viewport.warp_mask(initial.segmentation.mask, initial.viewport) if is_found else None
    hint = hint if hint is not None and hint.any() else None
    pixels = initial.viewport.resize_to(sam.SEARCH_SIDE).sample_image(image, fast=True)
    candidates = _propose_candidates(pixels, hint, viewport.size)
    best = max(candidates, key=score_candidate, default=None)
    if best is None or score_candidate(best) < MIN_LEAF_SCORE:
        return initial
    if keep_better and hint is not None and not _is_better(best, hint, candidates, set(flags)):
        return initial
    flags = flags if is_found else (QualityFlag.LOW_CONTRAST,)
    return _make_detection(*_segment_crop(image, best.mask, viewport), flags)


def revise_detections(
    image: Image.Image, detections: list[Detection], *, refine_all: bool
) -> list[Detection]:
    """Search each branch or heap among `detections` for whole leaves.

    Parameters
    ----------
    image : PIL.Image.Image
    detections : list of Detection
        The classical result.
    refine_all : bool
        Also replace the mask of every other leaf with SAM's.

    Returns
    -------
    list of Detection
        A heap is replaced by its whole leaves, or stays flagged if it has none.
    """
    revised = []
    for found in detections:
        mask, flags = found.segmentation.mask, found.segmentation.flags
        if QualityFlag.BRANCH in flags:
            revised += _search_heap(image, found) or [found]
        elif refine_all:
            revised.append(_make_detection(*_segment_crop(image, mask, found.viewport), flags))
        else:
            revised.append(found)
    return revised


def _is_better(
    best: Candidate, classical: np.ndarray, candidates: list[Candidate], flags: set[QualityFlag]
) -> bool:
    """Test whether SAM's `best` mask should replace the `classical` one, which has `flags`."""
    is_busy = QualityFlag.LOW_CONTRAST in flags
    if not is_busy and compute_iou(best.mask, classical) > MIN_AGREEMENT:
        return False  # a threshold follows teeth more closely than SAM does
    overlap = cv2.countNonZero(best.mask & classical)
    is_part = 0.5 * best.mask.sum() < overlap < MIN_RETAINED_FRACTION * classical.sum()
    border = bg.compute_border_fraction(geometry.find_contours(classical)[0], classical.shape)
    if is_part and border < MAX_LEAF_BORDER_FRACTION and not flags & MERGED_OBJECT_FLAGS:
        return False  # SAM tends to select one leaflet of a compound leaf
    nearest = max(candidates, key=lambda other: compute_iou(other.mask, classical))
    confidence = nearest.confidence * compute_iou(nearest.mask, classical) ** 0.5
    return score_candidate(best) > score_candidate(Candidate(classical, confidence, best.stability))


def _search_heap(image: Image.Image, heap: Detection) -> list[Detection]:
    """Prompt SAM across `heap`, and return the masks that are whole, unobstructed leaves."""
    viewport = heap.viewport.resize_to(sam.SEARCH_SIDE)
    pixels = viewport.sample_image(image, fast=True)
    plant = viewport.warp_mask(heap.segmentation.mask, heap.viewport)
    depth = geometry.compute_distance_transform(np.pad(plant, 1))[1:-1, 1:-1].copy()
    embedding, taken, leaves = sam.embed_image(pixels), np.zeros_like(plant), []
    for _ in range(MAX_HEAP_PROMPTS):
        _, radius, _, point = cv2.minMaxLoc(depth)
        if radius < MIN_PROMPT_DEPTH:
            break
        cv2.circle(
            depth, point, round(min(radius, MAX_PROMPT_SPACING) + MIN_PROMPT_DEPTH), (0,), -1
        )
        options = predict_candidates(embedding, np.array([point]), [sam.POSITIVE], viewport.size)
        for candidate in sorted(options, key=lambda option: -int(option.mask.sum())):
            is_new = (candidate.mask & taken).sum() < 0.1 * candidate.mask.sum()
            if is_new and _is_whole_leaf(candidate, plant, pixels):
                taken |= candidate.mask
                depth[candidate.mask > 0] = 0
                is_free = _measure_free_margin(candidate.mask, plant) > MIN_UNFLAGGED_FREE_MARGIN
                flags = () if is_free else (QualityFlag.OVERLAP,)
                crop = _segment_crop(image, candidate.mask, viewport)
                leaves.append(_make_detection(*crop, flags))
    return leaves


def _is_whole_leaf(candidate: Candidate, plant: np.ndarray, pixels: np.ndarray) -> bool:
    """Test whether `candidate` is a leaf-shaped part of `plant` with a mostly free margin."""
    mask = candidate.mask
    if candidate.confidence < MIN_CONFIDENCE or mask.mean() < MIN_HEAP_LEAF_FRACTION:
        return False
    return bool(
        (mask & plant).sum() > 0.9 * mask.sum()
        and _measure_free_margin(mask, plant) > MIN_FREE_MARGIN
        and shapes.measure_symmetry(shapes.remove_stalks(mask))[0] > sheets.MIN_BRANCH_LEAF_SYMMETRY
        and not sheets.assess_leaf(pixels, mask, mask, is_on_branch=False)
    )


def _measure_free_margin(mask: np.ndarray, plant: np.ndarray) -> float:
    """Return the fraction of the outline of `mask` that borders the background, not `plant`."""
    rim = dilate_mask(mask, 3) - dilate_mask(mask, 2)
    return (rim > plant).sum() / max(1, rim.sum())


def _make_detection(
    crop: Viewport, pixels: np.ndarray, candidate: Candidate, flags: tuple[QualityFlag, ...]
) -> Detection:
    mask = refine_edge_by_colour(candidate.mask, pixels, EDGE_RADIUS)
    return Detection(crop, Segmentation(mask, bg.estimate_background(pixels)[0], None, flags))
