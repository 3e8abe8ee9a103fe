"""Shape analysis that distinguishes one leaf from touching leaves, a branch or a heap."""

import json
from functools import cache
from pathlib import Path

import cv2
import numpy as np

from leafkit.preprocessing import geometry
from leafkit.preprocessing.geometry import compute_centroid, dilate_mask, find_contours, to_mask
from leafkit.preprocessing.normalization import to_grey

ANALYSIS_SIDE = 128  # longer side, in pixels, at which a whole object is classified
N_ANGLES, N_RADII = 120, 32  # shape of the polar transform
MAX_NECK_RATIO = 0.4  # width of a neck between blades, divided by the narrower blade's width
MIN_BLADE_RATIO = 0.12  # width of a blade, divided by the widest blade's
LEVEL_RATIO = 0.8  # between successive thresholds of the distance transform
MIN_NOTCH_DEPTH = 0.07  # as a fraction of the diameter
FOLIAGE_NOTCH_DEPTH, MIN_FOLIAGE_NOTCHES, MIN_FOLIAGE_GAPS, MAX_FOLIAGE_SYMMETRY = 0.04, 10, 8, 0.8
GAP_TOLERANCE = 0.3  # of the leaf's contrast, within which a pixel counts as background
WEIGHTS_PATH = Path(__file__).with_name("single_leaf_weights.json")


def crop_mask(mask: np.ndarray, max_side: int = ANALYSIS_SIDE) -> np.ndarray:
    """Crop a non-empty `mask` to its bounding box, reduce it to `max_side` and zero-pad it."""
    left, top, width, height = cv2.boundingRect(mask)
    mask = mask[top : top + height, left : left + width]
    if (zoom := max_side / max(width, height)) < 1:
        size = (max(1, round(width * zoom)), max(1, round(height * zoom)))
        alpha = cv2.resize(mask * np.uint8(255), size, interpolation=cv2.INTER_AREA)
        mask = to_mask(alpha >= min(100, alpha.max()))
    return cv2.copyMakeBorder(mask, 2, 2, 2, 2, cv2.BORDER_CONSTANT)


def measure_symmetry(mask: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the highest IoU of `mask` with a reflection of itself, and the axis's unit normal."""
    mask = crop_mask(mask)
    centre = compute_centroid(mask)
    radius = np.linalg.norm(geometry.compute_hull(mask)[:, 0] - centre, axis=1).max() + 1
    flags = cv2.INTER_NEAREST | cv2.WARP_FILL_OUTLIERS
    polar = cv2.warpPolar(mask, (N_RADII, N_ANGLES), tuple(centre), radius, flags)
    weighted = polar * np.sqrt(np.arange(N_RADII) + 0.5)
    # Reflection about angle a maps t to 2a - t, so one self-convolution gives all intersections.
    intersections = np.fft.irfft((np.fft.rfft(weighted, axis=0) ** 2).sum(axis=1), N_ANGLES)
    intersection, angle = intersections.max(), np.pi * intersections.argmax() / N_ANGLES
    union = max(2 * np.sum(weighted**2) - intersection, 1e-6)
    return float(intersection / union), np.array([-np.sin(angle), np.cos(angle)])


def measure_notches(mask: np.ndarray) -> np.ndarray:
    """Return the depth of each concavity of `mask`, as a fraction of the mask's diameter."""
    hull = geometry.fill_contours([geometry.compute_hull(mask)], mask.shape)
    depth = geometry.compute_distance_transform(hull) * (1 - mask)
    count, labels = cv2.connectedComponents(to_mask(depth > 2))
    depths = np.zeros(count, np.float32)
    np.maximum.at(depths, labels[labels > 0].astype(int), depth[labels > 0])
    return depths[1:] / geometry.compute_diameter(mask)


def compute_solidity(mask: np.ndarray) -> float:
    """Return the area of a non-empty `mask` divided by that of its convex hull."""
    hull = geometry.fill_contours([geometry.compute_hull(mask)], mask.shape)
    return cv2.countNonZero(mask) / cv2.countNonZero(hull)


def remove_stalks(mask: np.ndarray, fraction: float = 0.2) -> np.ndarray:
    """Remove the parts of `mask` that are narrower than `fraction` of its widest part."""
    depth = geometry.compute_distance_transform(mask)
    radius = fraction * min(float(depth.max()), max(mask.shape))
    return mask & (geometry.compute_distance_transform(to_mask(depth <= radius)) <= radius + 1)


def label_blades(mask: np.ndarray, min_radius: float = 2.5) -> np.ndarray:
    """Divide `mask` at its necks, by a watershed of its distance transform.

    Parameters
    ----------
    mask : uint8 ndarray of shape (height, width)
        With a border of zeros.
    min_radius : float
        Least radius, in pixels, of a blade's inscribed circle.

    Returns
    -------
    int32 ndarray of shape (height, width)
        Blades are numbered from 1. The background and the stalks are 0.
    """
    depth = geometry.compute_distance_transform(mask)
    max_depth = float(depth.max())
    min_radius = max(min_radius, MIN_BLADE_RATIO * max_depth)
    labels = np.zeros(mask.shape, np.int32)
    radii: list[float] = []
    level = MAX_NECK_RATIO * max_depth * 0.999
    while level >= MAX_NECK_RATIO * min_radius or not radii:
        count, regions = cv2.connectedComponents(to_mask(depth > level))
        components = np.asarray(regions, np.int32)
        is_new = np.bincount(components[depth > level / MAX_NECK_RATIO], minlength=count) > 0
        is_new[components[labels > 0]] = False
        for index in np.flatnonzero(is_new):
            radii.append(float(depth[components == index].max()))
            labels[components == index] = len(radii)
        level *= LEVEL_RATIO
    # Each core grows back by the depth at which it was cut, and a little more for its teeth.
    best_distance, blades = np.full(mask.shape, np.inf, np.float32), np.zeros_like(labels)
    for label, radius in enumerate(radii, 1):
        core = labels == label
        distance = geometry.compute_distance_transform(to_mask(~core)) - depth[core].min()
        is_nearest = (distance < np.minimum(best_distance, 1 + 0.25 * radius)) & (mask > 0)
        blades[is_nearest], best_distance[is_nearest] = label, distance[is_nearest]
    # Tips and lobes, unlike a rachis or a stem, adjoin one blade only.
    count, parts = cv2.connectedComponents(mask & (blades == 0))
    neighbours = cv2.dilate(blades.astype(np.uint16), np.ones((3, 3), np.uint8))
    pairs = np.unique((parts * (len(radii) + 1) + neighbours)[(parts > 0) & (neighbours > 0)])
    part_indices, blade_indices = np.divmod(pairs, len(radii) + 1)
    owners = np.zeros(count, np.int32)
    owners[part_indices] = blade_indices * (np.bincount(part_indices)[part_indices] == 1)
    return blades + owners[parts]


def is_notched(mask: np.ndarray) -> bool:
    """Test whether the lamina from `crop_mask` has one deep or many shallow concavities."""
    notches = measure_notches(remove_stalks(mask))
    return bool(notches.max(initial=0) > MIN_NOTCH_DEPTH or notches.sum() > 4 * MIN_NOTCH_DEPTH)


def is_foliage(pixels: np.ndarray, mask: np.ndarray) -> bool:
    """Test whether `mask` is a mass of leaves: asymmetric, deeply notched and full of gaps.

    Parameters
    ----------
    pixels : uint8 ndarray of shape (height, width) or (height, width, 3)
    mask : uint8 ndarray of shape (height, width)
    """
    cropped = crop_mask(mask)
    if np.sum(measure_notches(cropped) > FOLIAGE_NOTCH_DEPTH) < MIN_FOLIAGE_NOTCHES:
        return False
    grey, filled = to_grey(pixels), geometry.fill_contours(find_contours(mask), mask.shape)
    background, level = (geometry.compute_quantile(grey, part, 0.5) for part in (1 - filled, mask))
    is_gap = np.abs(grey - background) < GAP_TOLERANCE * abs(background - level)
    gaps = find_contours(geometry.erode_mask(filled, 2) & is_gap)
    has_gaps = sum(cv2.contourArea(gap) >= 2 for gap in gaps) >= MIN_FOLIAGE_GAPS
    return has_gaps and measure_symmetry(remove_stalks(cropped))[0] < MAX_FOLIAGE_SYMMETRY


def estimate_single_leaf_probability(mask: np.ndarray) -> float:
    """Estimate the probability that `mask` is one simple or compound leaf.

    The alternatives are touching or overlapping leaves, a branch and a heap. The model is a small
    perceptron on `compute_shape_features`, fitted by `benchmarks/fit_single_leaf.py`.

    Parameters
    ----------
    mask : uint8 ndarray of shape (height, width)
        Non-empty, and including any stalks.

    Returns
    -------
    float
    """
    mask = crop_mask(mask)
    if not is_notched(mask):
        return 1.0
    hidden_weights, hidden_bias, output_weights, output_bias = _read_weights()
    hidden = np.tanh(compute_shape_features(mask) @ hidden_weights + hidden_bias)
    return float(0.5 + 0.5 * np.tanh((hidden @ output_weights + output_bias) / 2))


@cache
def _read_weights() -> tuple[np.ndarray, ...]:
    return tuple(map(np.array, json.loads(WEIGHTS_PATH.read_text("utf-8")).values()))


def compute_shape_features(mask: np.ndarray) -> np.ndarray:
    """Describe the symmetry, concavities, blades and stalks of a mask returned by `crop_mask`."""
    lamina, diameter = remove_stalks(mask), geometry.compute_diameter(mask)
    centre, notches = compute_centroid(lamina), measure_notches(lamina)
    radius = round(0.06 * diameter) + 1
    envelope = geometry.erode_mask(dilate_mask(np.pad(lamina, radius + 1), radius), radius)
    envelope_symmetry, normal = measure_symmetry(envelope)
    features = [measure_symmetry(lamina)[0], envelope_symmetry, compute_solidity(lamina)]
    features += [compute_solidity(envelope), notches.max(initial=0), notches.sum()]
    features += [np.log1p(len(notches)), np.log1p(np.sum(notches > MIN_NOTCH_DEPTH))]
    features += [
        geometry.compute_distance_transform(mask).max() / diameter,
        lamina.sum() / diameter**2,
    ]
    holes = geometry.fill_contours(find_contours(mask), mask.shape) - mask
    features += [np.log(cv2.connectedComponents(holes)[0])]

    # The leaflets of a compound leaf are attached near its axis.
    labels = label_blades(mask)
    areas = np.bincount(labels.ravel())[1:]
    largest = to_mask(labels == areas.argmax() + 1)
    is_neck = (cv2.dilate(labels.astype(np.uint16), np.ones((3, 3), np.uint8)) != labels) & (
        mask > 0
    )
    neck_offsets = np.abs((np.argwhere(is_neck)[:, ::-1] - centre) @ normal) / diameter
    features += [len(areas) == 1, len(areas) == 2, np.log(len(areas)), areas.max() / areas.sum()]
    features += [neck_offsets.mean() if is_neck.any() else 0, neck_offsets.max(initial=0)]
    features += [np.sum(mask > labels) / diameter, compute_solidity(remove_stalks(largest))]

    # One leaf has at most one petiole, which lies on its axis and points at its centre.
    _, stalks, stats, _ = cv2.connectedComponentsWithStats(mask & (1 - dilate_mask(lamina, 1)))
    lengths = np.hypot(*stats[1:, 2:4].T) / diameter
    features += [*np.sort(np.append(lengths, [0, 0]))[-2:], lengths.sum()]
    if lengths.max(initial=0) < MIN_NOTCH_DEPTH:
        return np.array([*features, 0, 0, 0, 0], float)
    points = np.argwhere(stalks == lengths.argmax() + 1)[:, ::-1] - centre
    distances = np.linalg.norm(points, axis=1)
    junction, end = points[distances.argmin()], points[distances.argmax()]
    (x, y), (dx, dy) = junction / (distances.min() + 1), (end - junction) / (np.ptp(distances) + 1)
    misalignment = min(1, abs(x * dy - y * dx))
    return np.array(
        [*features, 1, abs(normal @ (x, y)), misalignment, distances.min() / diameter], float
    )
