"""The classical segmenter: thresholding of the distance from an estimated background."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import cv2
import numpy as np

from leafkit.preprocessing import artifacts, geometry, quality_flags, shapes
from leafkit.preprocessing import background as bg
from leafkit.preprocessing.geometry import dilate_mask, erode_mask, fill_contours, find_contours
from leafkit.preprocessing.normalization import compute_mean_colour, to_rgb
from leafkit.preprocessing.quality_flags import QualityFlag

MIN_THRESHOLD, MAX_THRESHOLD = 10, 80  # bounds on the foreground's background distance
EDGE_FRACTION = 0.45  # the threshold as a fraction of the leaf's background distance
LOW_CONTRAST_RATIO, NO_LEAF_RATIO = 0.25, 0.4  # distance of the surroundings over the leaf's
MAX_CANDIDATES, MIN_CONTOUR_AREA = 24, 12
MAX_FRAGMENT_COLOUR_DIFFERENCE = 35
MAX_BRANCH_PROBABILITY = 0.15  # of one leaf, for a mask to be flagged as a branch
MAX_HOLE_COUNT = 30  # more holes indicate the vein network of a cleared leaf
OPPONENT_BASIS = np.array([[0.3, 0.3, 0.3], [1.4, -1.4, 0], [0.8, 0.8, -1.6]])
NOISE_VARIANCE, EDGE_EVIDENCE_WEIGHT = 0.05, 3.0

type Segmenter = Callable[[np.ndarray], Segmentation]


@dataclass(frozen=True)
class Segmentation:
    """The result of a segmenter, in the coordinates of its input image.

    Attributes
    ----------
    mask : uint8 ndarray of shape (height, width)
        1 on the leaf, petiole included. Never empty.
    background : uint8 ndarray of shape (height, width) or (height, width, 3)
        The estimated image without any objects.
    threshold : float or None
        The background distance at the leaf's edge, for refinement at higher resolutions. With
        None, the edge is refined from the local colours on both of its sides instead.
    flags : tuple of QualityFlag
    """

    mask: np.ndarray
    background: np.ndarray
    threshold: float | None
    flags: tuple[QualityFlag, ...]


@dataclass(frozen=True)
class Detection:
    """One leaf's `segmentation`, whose arrays cover the region `viewport` of the image."""

    viewport: geometry.Viewport
    segmentation: Segmentation

    def add_flag(self, flag: QualityFlag) -> Detection:
        """Return a copy that also has `flag`."""
        flags = (*self.segmentation.flags, flag)
        return replace(self, segmentation=replace(self.segmentation, flags=flags))


def segment_leaf(image: np.ndarray, *, search_containers: bool = True) -> Segmentation:
    """Segment the most leaf-like object on a smooth background.

    Parameters
    ----------
    image : uint8 ndarray of shape (height, width) or (height, width, 3)
        About 320 pixels on its longer side.
    search_containers : bool
        Also search inside a slide, sheet or dish.

    Returns
    -------
    Segmentation
        If no leaf is found, the mask covers the image and the flag is `QualityFlag.NO_LEAF`.
    """
    image, background, distance, noise_floor, is_ruled = model_background(image)
    no_leaf = Segmentation(np.ones_like(distance), background, -1, (QualityFlag.NO_LEAF,))
    rulers = bg.find_rulers(geometry.to_mask(distance > noise_floor))
    foreground = (distance > noise_floor) & (1 - rulers)
    if not (ranked := _rank_contours(foreground)):
        return no_leaf
    if search_containers and (inner := _segment_in_container(image, foreground, ranked[0])):
        return inner

    # A second threshold, relative to the leaf's own contrast, excludes shadows.
    mask = fill_contours(ranked[:1], image.shape)
    interior = erode_mask(mask, 1) & foreground
    contrast = geometry.compute_quantile(distance, interior if interior.any() else mask, 0.4)
    threshold = max(noise_floor, min(EDGE_FRACTION * contrast, MAX_THRESHOLD))
    refined = threshold_with_ridges(distance, threshold, noise_floor) & (1 - rulers)
    if reranked := _rank_contours(refined):
        foreground, ranked = refined, reranked

    fragments, has_other_leaf = _merge_fragments(ranked, image, foreground)
    if 1 < len(fragments) <= 3 and _are_separate_leaves(fragments, image.shape):
        fragments, has_other_leaf = fragments[:1], True
    separated = _separate_from_clutter(ranked[0], foreground)
    mask = fill_contours(separated or fragments, image.shape)
    mask = remove_gaps(mask, foreground, distance, noise_floor)
    if quality_flags.is_truncated(mask) and (whole := _remove_padding_copies(mask)) is not None:
        mask, has_other_leaf = whole, True
    surroundings = cv2.dilate(mask, np.ones((17, 17), np.uint8)) - dilate_mask(mask, 3)
    if (ratio := geometry.compute_quantile(distance, surroundings, 0.7) / contrast) > NO_LEAF_RATIO:
        return no_leaf
    trimmed = artifacts.remove_shadows_and_ink(image, background, distance, mask)
    outline = open_foliage_gaps(mask, image, distance, noise_floor) if trimmed is None else trimmed
    probability = shapes.estimate_single_leaf_probability(outline)
    is_notched = probability < 1
    is_branch = probability < MAX_BRANCH_PROBABILITY or (
        is_notched and shapes.is_foliage(image, mask)
    )
    conditions = {
        QualityFlag.LOW_CONTRAST: ratio > LOW_CONTRAST_RATIO,
        QualityFlag.MULTIPLE_LEAVES: has_other_leaf,
        QualityFlag.TOUCHES_CLUTTER: separated or quality_flags.touches_clutter(mask, rulers),
        QualityFlag.TRUNCATED: quality_flags.is_truncated(mask),
        QualityFlag.INK_MARK: quality_flags.has_ink_mark(image, mask),
        QualityFlag.THIN_BLADE: quality_flags.is_thin(mask),
        QualityFlag.BRANCH: is_branch,
    }
    flags = tuple(filter(conditions.get, conditions))
    if trimmed is not None:
        return Segmentation(trimmed, background, None, flags)
    return Segmentation(mask, background, None if is_ruled else threshold, flags)


def model_background(image: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, float, bool]:
    """Estimate the background of `image`, after erasing any ruled lines.

    Returns
    -------
    image, background : uint8 ndarray with the shape of `image`
    distance : uint8 ndarray of shape (height, width)
        The background distance of the returned image.
    noise_floor : float
        The least distance that indicates an object.
    is_ruled : bool
    """
    for is_ruled in (False, True):
        background, visible = bg.estimate_background(image)
        distance = bg.compute_background_distance(image, background)
        noise_floor = max(MIN_THRESHOLD, 2 * geometry.compute_quantile(distance, visible, 0.9))
        if (
            is_ruled
            or (erased := artifacts.erase_ruled_lines(image, distance, MIN_THRESHOLD)) is None
        ):
            break
        image = erased
    return image, background, distance, noise_floor, is_ruled


def refine_edge(mask: np.ndarray, foreground: np.ndarray, radius: int) -> np.ndarray:
    """Move the edge of an upsampled `mask` by at most `radius` pixels to that of `foreground`."""
    kernel = np.ones((2 * radius + 1,) * 2, np.uint8)
    leaf = foreground & cv2.dilate(mask, kernel)
    undetected = mask & (1 - cv2.dilate(leaf, kernel))  # for example, a pale petiole
    refined = leaf | cv2.erode(mask, kernel) | (mask & cv2.dilate(undetected, kernel))
    return refined if refined.any() else mask


def refine_edge_by_colour(mask: np.ndarray, pixels: np.ndarray, radius: int) -> np.ndarray:
    """Move the edge of an upsampled `mask` by at most `radius` pixels, on any background.

    Each pixel near the edge is compared with the local mean colours of the leaf and of the
    background. Where those differ little relative to their variances, the edge stays in place.
    """
    kernel, window = np.ones((2 * radius + 1,) * 2, np.uint8), (4 * radius + 3,) * 2
    inner, outer = cv2.erode(mask, kernel), cv2.dilate(mask, kernel)
    band = np.nonzero(outer > inner)
    # Square roots and a high chroma weight place shadows nearer to the background.
    colours = cv2.transform(cv2.sqrt(to_rgb(pixels).astype(np.float32)), OPPONENT_BASIS)
    squares = cv2.transform(colours * colours, np.ones((1, 3)))
    moments = cv2.merge([colours, squares])
    means, variance = [], np.float32(NOISE_VARIANCE)
    for certain, likely in ((inner, mask), (1 - outer, 1 - mask)):
        weights = certain + np.float32(0.02) * likely  # a thin part has no certain pixels
        total = cv2.blur(weights, window)[band][:, None] + 1e-9
        local = cv2.blur(moments * weights[..., None], window)[band] / total
        means.append(local[:, :3])
        variance = variance + np.maximum(0, local[:, 3] - (local[:, :3] ** 2).sum(axis=1))
    difference = means[0] - means[1]
    offsets = cv2.GaussianBlur(colours, (3, 3), 0.6)[band] - (means[0] + means[1]) / 2
    evidence = (offsets * difference).sum(axis=1) / ((difference**2).sum(axis=1) + 4 * variance)
    prior = cv2.blur(mask.astype(np.float32), kernel.shape)[band] - 0.5
    refined = inner.copy()
    refined[band] = EDGE_EVIDENCE_WEIGHT * evidence + prior > 0
    count, labels = cv2.connectedComponents(refined)
    is_attached = np.bincount(labels[(refined & mask) > 0], minlength=count) > radius
    refined = geometry.to_mask(is_attached)[np.asarray(labels)]
    return refined if refined.any() else mask


def score_leaf_contour(contour: np.ndarray, foreground: np.ndarray) -> float:
    """Score a contour: high if it is large, central, inside the image and not rectilinear."""
    left, top, width, height = cv2.boundingRect(contour)
    centre = np.array([left + width / 2, top + height / 2]) / foreground.shape[1::-1]
    centrality = np.exp(-5 * np.sum((centre - 0.5) ** 2))
    completeness = np.exp(-6 * bg.compute_border_fraction(contour, foreground.shape))
    curvedness = np.interp(bg.compute_rectilinearity(contour), [0.5, 0.8], [1, 0.03])
    pixel_count = int(np.count_nonzero(foreground[top : top + height, left : left + width]))
    area = min(cv2.contourArea(contour), 3.0 * pixel_count)
    return float(area**0.75 * centrality * completeness * curvedness)


def _rank_contours(foreground: np.ndarray) -> list[np.ndarray]:
    """Return the largest contours in descending order of `score_leaf_contour`."""
    contours = find_contours(foreground)[:MAX_CANDIDATES]
    contours = [contour for contour in contours if cv2.contourArea(contour) >= MIN_CONTOUR_AREA]
    return sorted(contours, key=lambda contour: -score_leaf_contour(contour, foreground))


def threshold_with_ridges(distance: np.ndarray, threshold: float, noise_floor: float) -> np.ndarray:
    """Threshold `distance`, and add thin ridges such as pale petioles."""
    foreground = geometry.to_mask(distance > threshold)
    top_hat = cv2.morphologyEx(distance, cv2.MORPH_TOPHAT, geometry.make_disk(2))
    edge_zone = dilate_mask(erode_mask(foreground, 1), 2)  # JPEG ringing here resembles ridges
    return foreground | ((top_hat > max(0.8 * noise_floor, 0.2 * threshold)) & (1 - edge_zone))


def mask_outside_container(
    image: np.ndarray, foreground: np.ndarray, rim_width: int
) -> np.ndarray | None:
    """Extend the colour of a slide, sheet or dish over its surroundings.

    Returns None unless the largest object in `foreground` is such a container.
    """
    contours = find_contours(foreground)
    is_large = contours and cv2.contourArea(contours[0]) >= 0.15 * foreground.size
    if not is_large or not bg.is_container(contours[0], foreground):
        return None
    interior = erode_mask(fill_contours(contours[:1], image.shape), 2 * rim_width)
    if not (rim := interior > erode_mask(interior, rim_width)).any():
        return None
    masked_image = image.copy()
    masked_image[interior == 0] = np.median(image[rim], axis=0)
    return masked_image


def _segment_in_container(
    image: np.ndarray, foreground: np.ndarray, best_contour: np.ndarray
) -> Segmentation | None:
    """Segment the interior of the largest object, if that is a slide, a sheet or a dish."""
    if (masked_image := mask_outside_container(image, foreground, 3)) is None:
        return None
    container = find_contours(foreground)[0]
    inner = segment_leaf(masked_image, search_containers=False)
    outer_area = 0 if np.array_equal(best_contour, container) else cv2.contourArea(best_contour)
    is_larger = inner.mask.sum() > max(outer_area, 0.01 * cv2.contourArea(container))
    return inner if is_larger and QualityFlag.NO_LEAF not in inner.flags else None


def _separate_from_clutter(contour: np.ndarray, foreground: np.ndarray) -> list[np.ndarray]:
    """Detach a leaf from clutter by morphological opening; return its contour, or no contour."""
    is_inside = bg.compute_border_fraction(contour, foreground.shape) < 0.1
    is_convex = cv2.contourArea(contour) > 0.85 * cv2.contourArea(cv2.convexHull(contour))
    if is_convex or (is_inside and bg.compute_rectilinearity(contour) < 0.45):
        return []
    component = fill_contours([contour], foreground.shape) & foreground
    radius = round(0.3 * float(geometry.compute_distance_transform(np.pad(component, 1)).max()))
    if radius < 2 or not (
        cores := _rank_contours(dilate_mask(erode_mask(component, radius), radius))
    ):
        return []
    leaf = find_contours(dilate_mask(fill_contours(cores[:1], foreground.shape), 2) & component)[0]
    is_better = score_leaf_contour(leaf, foreground) > 1.5 * score_leaf_contour(contour, foreground)
    return [leaf] if is_better else []


def _merge_fragments(
    ranked: list[np.ndarray], image: np.ndarray, foreground: np.ndarray
) -> tuple[list[np.ndarray], bool]:
    """Return the best contour with its fragments and leaflets, and whether another leaf remains."""

    def compute_colour(contour: np.ndarray) -> np.ndarray:
        return compute_mean_colour(image, fill_contours([contour], image.shape) & foreground)

    fragments, leaf_area = ranked[:1], cv2.contourArea(ranked[0])
    leaf_colour = compute_colour(ranked[0]) if ranked[1:] else 0
    candidates = [
        contour
        for contour in ranked[1:]
        if cv2.contourArea(contour) > 0.01 * leaf_area
        and bg.compute_rectilinearity(contour) < 0.7
        and bg.compute_border_fraction(contour, image.shape) < 0.1
        and np.abs(compute_colour(contour) - leaf_colour).max() < MAX_FRAGMENT_COLOUR_DIFFERENCE
    ]
    while candidates:
        mask, remaining = fill_contours(fragments, image.shape), list[np.ndarray]()
        gaps, size = geometry.compute_distance_transform(1 - mask), geometry.compute_diameter(mask)
        for contour in candidates:
            # A leaflet may lie further away, because its petiolule is often too thin to detect.
            max_gap = size * (0.1 if 0.04 < cv2.contourArea(contour) / leaf_area < 0.4 else 0.04)
            is_adjacent = gaps[contour[:, 0, 1], contour[:, 0, 0]].min() <= max(3, max_gap)
            (fragments if is_adjacent else remaining).append(contour)
        if len(remaining) == len(candidates):
            scores = [score_leaf_contour(c, foreground) for c in (ranked[0], remaining[0])]
            return fragments, scores[1] > 0.25 * scores[0]
        candidates = remaining
    return fragments, False


def _are_separate_leaves(contours: list[np.ndarray], shape: tuple[int, ...]) -> bool:
    """Test whether the first of `contours` is one leaf, while all of them together are not."""
    estimate = shapes.estimate_single_leaf_probability
    is_group = estimate(fill_contours(contours, shape)) < MAX_BRANCH_PROBABILITY
    return is_group and estimate(fill_contours(contours[:1], shape)) > 0.5


def _remove_padding_copies(mask: np.ndarray) -> np.ndarray | None:
    """Return the only whole blade in `mask`, if the image border bisects all the others."""
    margin = min(mask.shape) // 4 + 1  # reflection restores the width of a bisected blade
    labels = shapes.label_blades(np.pad(np.pad(mask, margin, "symmetric"), 1))
    labels = labels[margin + 1 : -margin - 1, margin + 1 : -margin - 1]
    blades = [geometry.to_mask(labels == label) for label in np.unique(labels[labels > 0])]
    whole = [blade for blade in blades if not quality_flags.is_truncated(blade, 0.4)]
    is_padded = len(whole) == 1 < len(blades) <= 3 and whole[0].sum() > 0.3 * mask.sum()
    return whole[0] if is_padded else None


def remove_gaps(
    mask: np.ndarray, foreground: np.ndarray, distance: np.ndarray, noise_floor: float
) -> np.ndarray:
    """Remove the gaps between lobes and leaflets from a filled `mask`, but keep the areoles."""
    holes, min_area = find_contours(mask & (1 - foreground)), 0.002 * cv2.countNonZero(mask)
    if len(holes) > MAX_HOLE_COUNT:  # close the breaks in a faint margin
        closed = cv2.morphologyEx(mask, cv2.MORPH_CLOSE, geometry.make_disk(1))
        return fill_contours(find_contours(closed), mask.shape)
    for hole in (fill_contours([c], mask.shape) for c in holes if cv2.contourArea(c) > min_area):
        if geometry.compute_quantile(distance, hole, 0.3) < 2 * noise_floor:
            mask = mask - (hole & (1 - foreground))
    return mask


def open_foliage_gaps(
    mask: np.ndarray, image: np.ndarray, distance: np.ndarray, noise_floor: float
) -> np.ndarray:
    """Remove the background that shows between the leaves of a coloured, opaque branch.

    `remove_gaps` takes that many holes for the areoles of a cleared leaf.
    """
    gaps = cv2.morphologyEx(
        mask & (distance < 2 * noise_floor), cv2.MORPH_OPEN, np.ones((2, 2), np.uint8)
    )
    area, tissue = cv2.countNonZero(mask), mask - gaps
    if (
        cv2.countNonZero(gaps) < 0.005 * area
        or cv2.countNonZero(erode_mask(tissue, 2)) < 0.3 * area
    ):
        return mask
    is_opaque = geometry.compute_quantile(distance, tissue, 0.15) > 4 * noise_floor
    return tissue if is_opaque and np.ptp(compute_mean_colour(image, tissue)) > 20 else mask
