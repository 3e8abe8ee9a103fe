"""Classical segmentation of every leaf in an image."""

from collections.abc import Iterator

import cv2
import numpy as np

from leafkit.preprocessing import artifacts, geometry, quality_flags, segmentation, shapes
from leafkit.preprocessing import background as bg
from leafkit.preprocessing.geometry import dilate_mask, fill_contours, find_contours, to_mask
from leafkit.preprocessing.normalization import compute_mean_colour
from leafkit.preprocessing.quality_flags import QualityFlag
from leafkit.preprocessing.segmentation import Detection, Segmentation

MIN_IMAGE_FRACTION = 3e-4  # least area of a leaf, as a fraction of the image's
MIN_LARGEST_FRACTION = 0.015  # least area of a leaf, as a fraction of the largest leaf's
MIN_PART_FRACTION = 0.002  # of an object; smaller parts beside it are JPEG artefacts
MIN_HEAP_FRACTION = 0.1  # the same for an object that is not one leaf
MIN_UNFLAGGED_FRACTION = 0.1  # the same for a leaf without a flag; fruits are often smaller
MIN_NEUTRAL_FRACTION = 0.3  # the same for a neutral object among coloured leaves
MAX_SHARED_THRESHOLD = 40  # a pale leaf that touches a dark one must pass the same threshold
MIN_SATURATION = 0.13
MIN_COLOUR_DIFFERENCE = 30  # between the mean colours of blades that are not one leaf
MAX_PAIR_PROBABILITY, MAX_GROUP_PROBABILITY = 0.7, 0.15  # of one leaf, for an object to be split
MIN_UNFLAGGED_PROBABILITY = 0.4
MIN_SYMMETRY, MIN_BRANCH_LEAF_SYMMETRY = 0.65, 0.8
MAX_CONTACT = 0.15  # length of the contact with other leaves, as a fraction of the diameter
MIN_STEM_LENGTH = 0.15  # as a fraction of the branch's diameter
MIN_BLADE_FILL = 0.07  # area over squared diameter; parts of a branch with less are stems
PETIOLE_STUB_LENGTH = 0.15  # as a fraction of the lamina's diameter
MARGIN = 6  # pixels around each object


def detect_leaves(pixels: np.ndarray, viewport: geometry.Viewport) -> list[Detection]:
    """Segment each leaf on a smooth background.

    Parameters
    ----------
    pixels : uint8 ndarray of shape (height, width) or (height, width, 3)
        About 1000 pixels on its longer side.
    viewport : Viewport
        The region of the image that `pixels` shows.

    Returns
    -------
    list of Detection
        In no particular order; empty if the image has no leaf-like object.
    """
    pixels, background, distance, noise_floor, is_ruled = _model_sheet(pixels)
    sheet = _find_sheet(distance <= noise_floor)
    foreground = sheet & (distance > noise_floor)
    min_area = max(30, MIN_IMAGE_FRACTION * foreground.size)
    candidates = []
    for contour in find_contours(foreground):
        if cv2.contourArea(contour) < min_area:
            break
        crop, box = viewport.crop_box(cv2.boundingRect(contour), MARGIN)
        region = fill_contours([contour], foreground.shape)[box]
        for mask, flags in _split_region(pixels[box], distance[box], region, noise_floor, min_area):
            if is_manufactured(pixels[box], background[box], mask):
                continue
            contact = cv2.countNonZero(dilate_mask(mask, 1) & (1 - sheet[box]))
            if contact > quality_flags.MAX_BORDER_CONTACT * geometry.compute_diameter(mask):
                flags += (QualityFlag.TRUNCATED,)
            trimmed = artifacts.remove_shadows_and_ink(
                pixels[box], background[box], distance[box], mask
            )
            is_plain = trimmed is None and not is_ruled
            threshold = _choose_threshold(distance[box], mask, noise_floor) if is_plain else None
            mask = mask if trimmed is None else trimmed
            result = Segmentation(mask, background[box], threshold, flags)
            candidates.append(
                (Detection(crop, result), _is_neutral(pixels[box], background[box], mask))
            )
    return _reject_minor_objects(candidates)


def sort_in_reading_order(detections: list[Detection]) -> list[Detection]:
    """Sort `detections` in rows from the top, and within each row from the left."""
    bounds = []
    for detection in detections:
        hull = geometry.compute_hull(detection.segmentation.mask)
        points = cv2.transform(hull * 1.0, np.linalg.inv(detection.viewport.matrix)[:2])[:, 0]
        bounds.append([points.min(axis=0), points.max(axis=0)])
    (x, y), heights = np.mean(bounds, axis=1).T, np.ptp(bounds, axis=1)[:, 1]
    rows, first = np.zeros(len(detections), int), y.argmin()
    for rank, index in enumerate(np.argsort(y, kind="stable")):
        if y[index] - y[first] > max(heights[index], heights[first]) / 2:
            rows[index], first = rank, index
        rows[index] = rows[first]
    return [detections[index] for index in np.lexsort((x, rows))]


def _model_sheet(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, float, bool]:
    """Model the background, which is the sheet or slide if the leaves lie on one."""
    model = segmentation.model_background(pixels)
    foreground = to_mask(model[2] > model[3])
    rim_width = max(2, round(max(foreground.shape) / 200))
    masked = segmentation.mask_outside_container(pixels, foreground, rim_width)
    return model if masked is None else segmentation.model_background(masked)


def _find_sheet(is_background: np.ndarray) -> np.ndarray:
    """Return the convex hull of the background, which excludes a frame and the image's border."""
    _, labels, stats, _ = cv2.connectedComponentsWithStats(to_mask(is_background), connectivity=4)
    areas = np.append(0, stats[1:, cv2.CC_STAT_AREA])
    hull = geometry.compute_hull(to_mask(areas >= 0.1 * areas.max())[np.asarray(labels)])
    sheet = fill_contours([hull], labels.shape)
    return cv2.erode(sheet, geometry.make_disk(2), borderValue=(0,))


def _choose_threshold(distance: np.ndarray, mask: np.ndarray, noise_floor: float) -> float:
    contrast = geometry.compute_quantile(distance, mask & (distance > noise_floor), 0.4)
    return max(noise_floor, min(segmentation.EDGE_FRACTION * contrast, segmentation.MAX_THRESHOLD))


def _split_region(
    pixels: np.ndarray,
    distance: np.ndarray,
    region: np.ndarray,
    noise_floor: float,
    min_area: float,
) -> Iterator[tuple[np.ndarray, tuple[QualityFlag, ...]]]:
    """Yield the mask and the flags of each object in a connected `region` of the foreground."""
    threshold = max(
        noise_floor, min(_choose_threshold(distance, region, noise_floor), MAX_SHARED_THRESHOLD)
    )
    foreground = region & segmentation.threshold_with_ridges(distance, threshold, noise_floor)
    for contour in find_contours(dilate_mask(foreground, 1)):  # bridges breaks in a rachis
        mask = fill_contours([contour], region.shape)
        min_part_area = MIN_PART_FRACTION * cv2.contourArea(contour)
        parts = [c for c in find_contours(mask & foreground) if cv2.contourArea(c) > min_part_area]
        mask = fill_contours(parts, region.shape)
        if cv2.countNonZero(mask) < min_area:
            continue
        mask = segmentation.remove_gaps(mask, foreground, distance, noise_floor)
        mask = segmentation.open_foliage_gaps(mask, pixels, distance, noise_floor)
        for blade, is_on_branch in split_object(pixels, mask):
            if cv2.countNonZero(blade) >= min_area:
                yield blade, assess_leaf(pixels, blade, mask, is_on_branch=is_on_branch)


def split_object(pixels: np.ndarray, mask: np.ndarray) -> list[tuple[np.ndarray, bool]]:
    """Split `mask` into leaves; return each one's mask and whether it is attached to a branch."""
    labels = shapes.label_blades(np.pad(mask, 1))[1:-1, 1:-1]
    areas = np.bincount(labels.ravel())[1:]
    blades = [
        to_mask(labels == i + 1) for i in np.flatnonzero(areas > MIN_LARGEST_FRACTION * areas.max())
    ]
    if len(blades) == 1:
        return [(mask, False)]
    colours = [compute_mean_colour(pixels, shapes.remove_stalks(blade)) for blade in blades]
    limit = MAX_PAIR_PROBABILITY if len(blades) == 2 else MAX_GROUP_PROBABILITY
    is_uniform = np.std(colours, axis=0).max() < MIN_COLOUR_DIFFERENCE / 2
    is_single = shapes.estimate_single_leaf_probability(mask) > (limit if is_uniform else 0.98)
    if is_single and np.mean([_touches_laterally(blade, mask) for blade in blades]) < 0.6:
        return [(mask, False)]
    stalks = mask & (labels == 0)
    blades = [trim_stalks(blade, stalks) for blade in blades]
    stem_length = max((2 * cv2.minEnclosingCircle(c)[1] for c in find_contours(stalks)), default=0)
    has_stem = len(blades) > 2 and stem_length > MIN_STEM_LENGTH * geometry.compute_diameter(mask)
    has_heap = shapes.is_foliage(pixels, max(blades, key=np.sum)) or (
        shapes.estimate_single_leaf_probability(max(blades, key=np.sum)) < MAX_GROUP_PROBABILITY
    )
    if not has_stem and not has_heap:
        return [(blade, False) for blade in blades]
    blades = [b for b in blades if b.sum() > MIN_BLADE_FILL * geometry.compute_diameter(b) ** 2]
    return [(leaf, True) for leaf in _join_leaflets(blades)] or [(mask, True)]


def _touches_laterally(blade: np.ndarray, plant: np.ndarray) -> bool:
    """Test whether a convex `blade` touches `plant` only at its sides, which no leaflet does."""
    lamina = shapes.remove_stalks(blade)
    contacts = np.argwhere(dilate_mask(blade, 1) & (plant - blade))[:, ::-1]
    offsets = np.linalg.norm(contacts - geometry.compute_centroid(lamina), axis=1)
    is_lateral = offsets.max(initial=0) < 0.36 * geometry.compute_diameter(lamina)
    return bool(len(contacts) and is_lateral and shapes.compute_solidity(lamina) > 0.9)


def _join_leaflets(blades: list[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield the `blades` of a branch, merging those that adjoin and form one compound leaf."""
    for contour in find_contours(np.bitwise_or.reduce(blades)) if blades else ():
        region = fill_contours([contour], blades[0].shape)
        members = [blade for blade in blades if (blade & region).any()]
        union = np.bitwise_or.reduce(members)
        is_compound = len(members) > 2 and shapes.estimate_single_leaf_probability(union) > 0.5
        yield from [union] if is_compound else members


def trim_stalks(blade: np.ndarray, stalks: np.ndarray) -> np.ndarray:
    """Return the lamina of `blade` with its tips, and with the start of any adjoining `stalks`."""
    lamina = shapes.remove_stalks(blade)
    length = round(PETIOLE_STUB_LENGTH * geometry.compute_diameter(lamina))
    return geometry.dilate_within(lamina, blade | stalks, length)


def assess_leaf(
    pixels: np.ndarray, mask: np.ndarray, plant: np.ndarray, *, is_on_branch: bool
) -> tuple[QualityFlag, ...]:
    """Return the flags of the leaf `mask`, which is all or part of the object `plant`."""
    lamina, neighbours = shapes.remove_stalks(mask), plant & (1 - mask)
    probability = shapes.estimate_single_leaf_probability(lamina if neighbours.any() else mask)
    if probability < MIN_UNFLAGGED_PROBABILITY or shapes.is_foliage(pixels, mask):
        return (QualityFlag.BRANCH,)
    diameter = geometry.compute_diameter(lamina)
    contact = cv2.countNonZero(dilate_mask(lamina, 2) & neighbours) / 2
    min_symmetry = MIN_BRANCH_LEAF_SYMMETRY if is_on_branch else MIN_SYMMETRY
    is_broad = cv2.countNonZero(lamina) > 0.25 * diameter**2  # narrow leaves are often curved
    is_tested = is_on_branch or (is_broad and shapes.compute_solidity(lamina) > 0.8)
    is_asymmetric = is_tested and shapes.measure_symmetry(lamina)[0] < min_symmetry
    conditions = {
        QualityFlag.OVERLAP: contact > MAX_CONTACT * diameter,
        QualityFlag.UNUSUAL_SHAPE: is_asymmetric or _has_cut_edge(lamina),
        QualityFlag.POSSIBLE_LEAFLET: is_on_branch and not _has_petiole(lamina, plant),
        QualityFlag.TOUCHES_CLUTTER: _is_partly_covered(pixels, lamina),
    }
    return tuple(filter(conditions.get, conditions))


def _has_petiole(lamina: np.ndarray, plant: np.ndarray) -> bool:
    """Test whether one narrow, unbranched stalk joins `lamina` to the rest of `plant`."""
    length = round(PETIOLE_STUB_LENGTH * geometry.compute_diameter(lamina))
    reached = geometry.dilate_within(lamina, plant, length)
    crossings = geometry.dilate_within(reached, plant, 2) - reached
    return len(find_contours(crossings)) == 1 and cv2.countNonZero(crossings) < length


def _has_cut_edge(mask: np.ndarray) -> bool:
    """Test for a straight edge across the whole width of `mask`, as scissors leave."""
    contour = find_contours(mask)[0]
    width = min(cv2.minAreaRect(contour)[1])
    vertices = cv2.approxPolyDP(contour, 1.5 + 0.01 * width, closed=True)[:, 0] @ (1, 1j)
    edges = np.roll(vertices, -1) - vertices
    for start, edge in zip(vertices, edges, strict=True):
        # The side of a linear leaf is also straight, but the leaf extends beyond its ends.
        relative = (vertices - start) / edge
        if abs(edge) > max(40, 0.7 * width) and np.ptp(relative.real) < 1.2 < 2 * np.ptp(
            relative.imag
        ):
            return True
    return False


def _is_partly_covered(pixels: np.ndarray, mask: np.ndarray) -> bool:
    """Test for a large, neutral patch on a coloured leaf, such as tape or a weight."""
    if pixels.ndim == 2:
        return False
    hsv = cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV)
    saturation = geometry.compute_quantile(hsv[..., 1], mask, 0.5)
    patches = geometry.erode_mask(mask & (hsv[..., 1] < 0.4 * saturation), 2)
    return saturation > 80 and cv2.countNonZero(patches) > 0.03 * cv2.countNonZero(mask)


def _is_neutral(pixels: np.ndarray, background: np.ndarray, mask: np.ndarray) -> bool:
    """Test whether the object is grey, or a darker or lighter shade of the background."""
    colour = compute_mean_colour(pixels, mask) + artifacts.DARK_OFFSET
    ratio = colour / (compute_mean_colour(background, mask) + artifacts.DARK_OFFSET)
    return bool(min(np.ptp(colour) / colour.max(), np.ptp(ratio) / ratio.max()) < MIN_SATURATION)


def is_manufactured(pixels: np.ndarray, background: np.ndarray, mask: np.ndarray) -> bool:
    """Test whether `mask` is a ruler, label, card, coin, washer, pen or piece of text."""
    contour = find_contours(shapes.remove_stalks(mask))[0]
    area, (short_side, long_side) = cv2.contourArea(contour), sorted(cv2.minAreaRect(contour)[1])
    rectangularity = area / max(1, short_side * long_side)
    circularity = area / (np.pi * cv2.minEnclosingCircle(contour)[1] ** 2)
    is_elongated = long_side > 5 * short_side
    red, green, blue = compute_mean_colour(pixels, mask)
    is_neutral = _is_neutral(pixels, background, mask)
    if not is_neutral and green > max(red, blue):  # green leaves can be round or strap-shaped
        return rectangularity > (0.96 if is_elongated else 0.9) or circularity > 0.97
    if rectangularity > (0.8 if is_elongated else 0.88) or circularity > 0.9:
        return True
    if blue > max(red, green) + 15 or (
        bg.compute_rectilinearity(contour) > 0.7 and not is_elongated
    ):
        return True
    background_level = compute_mean_colour(background, mask).mean()
    is_white_paint = is_neutral and 150 < background_level < min(red, green, blue)
    is_text = (
        is_neutral
        and geometry.compute_distance_transform(mask).max() < 4
        and shapes.compute_solidity(mask) < 0.7
    )
    return bool(is_white_paint or is_text)


def _reject_minor_objects(candidates: list[tuple[Detection, bool]]) -> list[Detection]:
    """Drop debris, and neutral objects among coloured leaves unless large and unflagged."""
    areas = [cv2.countNonZero(detection.segmentation.mask) for detection, _ in candidates]
    has_coloured_leaf = any(
        not is_neutral and area > MIN_NEUTRAL_FRACTION * max(areas)
        for (_, is_neutral), area in zip(candidates, areas, strict=True)
    )
    leaves = []
    for (detection, is_neutral), area in zip(candidates, areas, strict=True):
        is_large = area > MIN_NEUTRAL_FRACTION * max(areas)
        if not (is_neutral and has_coloured_leaf) or (
            is_large and not detection.segmentation.flags
        ):
            leaves.append((detection, area, QualityFlag.BRANCH in detection.segmentation.flags))
    largest = max((area for _, area, is_heap in leaves if not is_heap), default=0)
    return [
        detection.add_flag(QualityFlag.SMALL_OBJECT)
        if area < MIN_UNFLAGGED_FRACTION * largest
        else detection
        for detection, area, is_heap in leaves
        if area >= (MIN_HEAP_FRACTION if is_heap else MIN_LARGEST_FRACTION) * largest
    ]


def is_compound_leaf(mask: np.ndarray) -> bool:
    """Test whether the disconnected parts of `mask` are arranged as the leaflets of one leaf."""
    has_stalk = bool((mask > dilate_mask(shapes.remove_stalks(mask), 2)).any())
    return has_stalk and shapes.estimate_single_leaf_probability(mask) > MAX_PAIR_PROBABILITY
