"""Removal of what a threshold attaches to a leaf: ruled lines, shadows and ink strokes."""

import cv2
import numpy as np

from leafkit.preprocessing import geometry
from leafkit.preprocessing.geometry import compute_quantile, dilate_mask, erode_mask, to_mask
from leafkit.preprocessing.normalization import to_grey

MIN_LINE_LENGTH = 0.3  # of a ruled line, as a fraction of the image's shorter side
MIN_LINE_COUNT, MIN_LINE_SPREAD = 4, 0.4  # parallel lines, and the fraction of the image they span
MAX_SHADOW_DISTANCE = 0.8  # from the background, as a fraction of the leaf's
MAX_SHADOW_TINT, MAX_INK_TINT = 0.5, 0.25  # as fractions of the leaf's
MIN_LEAF_TINT = 0.12  # in natural log units; below it, colour is no evidence
MIN_ARTIFACT_FRACTION = 0.008  # of the leaf's area
DARK_OFFSET = 12  # grey levels added before taking logarithms, to suppress noise


def erase_ruled_lines(
    image: np.ndarray, distance: np.ndarray, threshold: float
) -> np.ndarray | None:
    """Return a copy of `image` without the lines of ruled or graph paper; None if it has none.

    `distance` is the background distance, which the lines exceed by `threshold`.
    """
    side = max(distance.shape)
    width = 2 * round(side / 320) + 3
    top_hat = cv2.morphologyEx(distance, cv2.MORPH_TOPHAT, np.ones((width, width), np.uint8))
    ridges = to_mask((top_hat > threshold) & (top_hat > distance // 2))
    min_length = round(MIN_LINE_LENGTH * min(distance.shape))
    if min_length < 20 or cv2.countNonZero(ridges) < MIN_LINE_COUNT * min_length:
        return None
    # Veins and text are also thin, but ruled lines are long, parallel and far apart.
    found = cv2.HoughLinesP(ridges, 1, np.pi / 180, min_length * 2 // 3, None, min_length, 2)
    if found is None or len(found) < MIN_LINE_COUNT:
        return None
    starts, ends = (found.reshape(-1, 2, 2) @ (1, 1j)).T
    directions = (ends - starts) / abs(ends - starts)
    is_parallel = abs((directions[:, None] / directions).imag) < np.sin(np.radians(2))
    best = is_parallel.sum(axis=1).argmax()
    offsets = np.sort((starts[is_parallel[best]] / directions[best]).imag)
    inner = offsets[(offsets > offsets[0] + 0.1 * side) & (offsets < offsets[-1] - 0.1 * side)]
    is_spread = np.ptp(offsets) > MIN_LINE_SPREAD * min(distance.shape)
    if not is_spread or len(inner) < 2 or np.ptp(inner) < width:
        return None
    lines = np.zeros_like(ridges)
    for direction in (directions[best], directions[best] * 1j):
        reach = direction * 2 * width
        kernel = np.zeros((4 * width + 1,) * 2, np.uint8)
        corners = [(round(2 * width + z.real), round(2 * width + z.imag)) for z in (reach, -reach)]
        cv2.line(kernel, corners[0], corners[1], (1,))
        lines |= cv2.morphologyEx(dilate_mask(ridges, 1), cv2.MORPH_OPEN, kernel)
    return cv2.copyTo(cv2.medianBlur(image, width + 2), lines, image.copy())


def remove_shadows_and_ink(
    image: np.ndarray, background: np.ndarray, distance: np.ndarray, mask: np.ndarray
) -> np.ndarray | None:
    """Return `mask` without the shadows and ink strokes at its edge; None if it has none.

    Both darken the background without tinting it as the leaf does. `distance` is the background
    distance of `image`.
    """
    left, top, width, height = cv2.boundingRect(mask)
    box = np.s_[max(0, top - 3) : top + height + 3, max(0, left - 3) : left + width + 3]
    image, background, distance, leaf = image[box], background[box], distance[box], mask[box]
    grey, interior = to_grey(image), erode_mask(leaf, 1)
    if image.ndim == 2 or not interior.any():
        return None
    contrast = compute_quantile(distance, interior, 0.6)
    leaf_level = compute_quantile(grey, interior, 0.4)
    core = interior & (distance > MAX_SHADOW_DISTANCE * contrast)
    logarithms = np.log(np.arange(256, dtype=np.float32) + DARK_OFFSET)
    log_ratio = cv2.LUT(image, logarithms) - cv2.LUT(background, logarithms)
    leaf_tint = np.array(cv2.mean(log_ratio, core)[:3])
    leaf_tint -= leaf_tint.mean()
    if np.linalg.norm(leaf_tint) < MIN_LEAF_TINT:
        return None
    tint = cv2.transform(log_ratio, leaf_tint[None] / (leaf_tint @ leaf_tint))
    is_darkened = (grey < to_grey(background)) & (leaf > 0)
    shadow = is_darkened & (tint < MAX_SHADOW_TINT) & (distance < MAX_SHADOW_DISTANCE * contrast)
    shadow &= grey > leaf_level
    ink = is_darkened & (tint < MAX_INK_TINT) & (grey < 0.6 * leaf_level)
    min_area = max(12, MIN_ARTIFACT_FRACTION * cv2.countNonZero(leaf))
    removed = _select_shadows(to_mask(shadow), leaf, image, min_area)
    removed |= _select_strokes(to_mask(ink), to_mask(shadow), leaf, min_area)
    if cv2.countNonZero(removed) < 2 * min_area or not (
        contours := geometry.find_contours(leaf - removed)
    ):
        return None
    kept = [c for c in contours if (core & geometry.fill_contours([c], leaf.shape)).any()]
    trimmed = np.zeros_like(mask)
    trimmed[box] = geometry.fill_contours(kept, leaf.shape) & (leaf - removed)
    return trimmed if kept else None


def _find_large_regions(mask: np.ndarray, min_area: float) -> list[np.ndarray]:
    if cv2.countNonZero(mask) < min_area:
        return []
    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask)
    return [
        to_mask(labels == i + 1) for i in np.flatnonzero(stats[1:, cv2.CC_STAT_AREA] >= min_area)
    ]


def _select_shadows(
    candidates: np.ndarray, leaf: np.ndarray, image: np.ndarray, min_area: float
) -> np.ndarray:
    """Select the regions whose edge against the leaf is sharper than against the background."""
    shadows = np.zeros_like(leaf)
    wide = cv2.morphologyEx(candidates, cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))
    if not (regions := _find_large_regions(wide, min_area)):
        return shadows
    gradient = to_grey(cv2.morphologyEx(image, cv2.MORPH_GRADIENT, geometry.make_disk(1)))
    # A pale stalk has a shadow's colour, but is narrow.
    body = cv2.morphologyEx(leaf, cv2.MORPH_OPEN, geometry.make_disk(4))
    for region in regions:
        region = dilate_mask(region, 3) & candidates & dilate_mask(body, 1)
        ring = dilate_mask(region, 1) - region
        inner, outer = ring & leaf, ring & (1 - leaf)
        is_marginal = 0.2 < cv2.countNonZero(outer) / max(1, cv2.countNonZero(inner)) < 2
        if is_marginal and cv2.mean(gradient, inner)[0] > cv2.mean(gradient, outer)[0]:
            shadows |= region
    return shadows


def _select_strokes(
    ink: np.ndarray, fringe: np.ndarray, leaf: np.ndarray, min_area: float
) -> np.ndarray:
    """Select the ink outside the blade, with its `fringe` and the background that it encloses."""
    strokes = np.zeros_like(leaf)
    if cv2.countNonZero(ink) < min_area:
        return strokes
    radius = max(2, round(0.02 * geometry.compute_diameter(leaf)))
    tissue = leaf & (1 - (ink | fringe))
    tissue = cv2.morphologyEx(tissue, cv2.MORPH_OPEN, geometry.make_disk(radius))
    blade = geometry.erode_mask(dilate_mask(tissue, 2 * radius), 2 * radius - 1)
    blade = geometry.fill_contours(geometry.find_contours(blade), leaf.shape)
    for region in _find_large_regions(leaf & (1 - blade), min_area):
        is_ink = cv2.countNonZero(region & ink) > 0.25 * cv2.countNonZero(region)
        # A dark petiole or margin is one arc, whose perimeter is about twice its diameter.
        perimeter = sum(
            map(len, cv2.findContours(region & ink, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)[0])
        )
        is_narrow = not erode_mask(region & ink, 2 * radius).any()
        if is_ink and is_narrow and perimeter > 2.8 * geometry.compute_diameter(region):
            strokes |= region
    return strokes
