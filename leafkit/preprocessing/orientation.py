"""Detection of the petiole and of the direction of the apex.

Directions are in degrees clockwise from the top of the image. This equals the anticlockwise
rotation that turns the direction upward. Masks should be about 256 pixels long.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from leafkit.preprocessing import geometry
from leafkit.preprocessing.geometry import compute_centroid, dilate_mask, erode_mask, to_mask

N_ANGLES, N_RADII = 180, 48  # shape of the polar transform
DIRECTIONS = np.arange(N_ANGLES) * 360 / N_ANGLES
CENTRE = 80  # half the side of the square into which the blade is rotated upright
APEX_WEIGHTS = np.array([2.0, 16, 2.1])  # logistic regression on `compute_apex_features`
CERTAIN_PETIOLE_LENGTH = 0.08  # a shorter part that is not at the base is a tip or a spine
DRIP_TIP_LOG_ODDS = -1.5  # of the vein features, for the direction that a thin part implies
MIN_PETIOLE_LENGTH, MAX_DRIP_TIP_LENGTH = 0.02, 0.15  # as fractions of the leaf's diameter


@dataclass(frozen=True)
class Petiole:
    """A detected petiole.

    Attributes
    ----------
    mask : uint8 ndarray of shape (height, width)
    direction : float
        Direction from its junction with the blade to the blade's centroid.
    relative_length : float
        Length of its untapered part, as a fraction of the leaf's diameter.
    """

    mask: np.ndarray
    direction: float
    relative_length: float


def orient_leaf(
    grey: np.ndarray, mask: np.ndarray, rotation: float | None = None, *, prealigned: bool = False
) -> tuple[np.ndarray, float, float]:
    """Remove the petiole and find the apex.

    Parameters
    ----------
    grey, mask : uint8 ndarray of shape (height, width)
    rotation : float, optional
        The direction of the apex, if it is known.
    prealigned : bool
        See `find_apex`.

    Returns
    -------
    blade : uint8 ndarray of shape (height, width)
        `mask` without the petiole.
    direction, log_odds : float
        See `find_apex`. The log odds of a known `rotation` are infinite.
    """
    petiole = find_petiole(mask)
    for is_last_attempt in (False, True):
        blade = mask if petiole is None else mask - petiole.mask
        if rotation is None:
            direction, log_odds, is_tip = find_apex(grey, blade, petiole, prealigned=prealigned)
        else:
            direction, log_odds, is_tip = rotation, math.inf, False
        if petiole is None or not is_tip or is_last_attempt:
            break
        petiole = find_petiole(mask, excluded=petiole.mask)
    if petiole is not None:
        deviation = compute_angle_difference(petiole.direction, direction)
        is_short = petiole.relative_length < CERTAIN_PETIOLE_LENGTH
        is_apical = deviation > 135 and petiole.relative_length < MAX_DRIP_TIP_LENGTH
        blade = mask if is_apical or (is_short and deviation >= 45) else blade
    return blade, direction, log_odds


def find_petiole(mask: np.ndarray, excluded: np.ndarray | None = None) -> Petiole | None:
    """Find the longest thin part of `mask` that, unlike a drip tip or a lobe, does not taper.

    Parts that overlap the mask `excluded` are ignored.
    """
    diameter, depth = geometry.compute_diameter(mask), geometry.compute_distance_transform(mask)
    radius = min(0.03 * diameter, 0.4 * float(depth.max()))
    _, labels, stats, _ = cv2.connectedComponentsWithStats(to_mask(depth > radius))
    areas = np.append(0, stats[1:, cv2.CC_STAT_AREA])
    core = to_mask(areas > 0.03 * areas.max())[np.asarray(labels)]  # omits a swollen petiole base
    blade_distance = geometry.compute_distance_transform(1 - core) - radius
    thin_parts = mask & (blade_distance > 1)
    _, labels, stats, _ = cv2.connectedComponentsWithStats(dilate_mask(thin_parts, 2))
    petiole, best_length = None, MIN_PETIOLE_LENGTH
    for label in np.flatnonzero(stats[1:, 2:4].max(axis=1) > 0.03 * diameter) + 1:  # width, height
        part = (labels == label) & thin_parts.view(bool)
        if excluded is not None and excluded[part].any():
            continue
        distances = blade_distance[part]
        wide = distances[(depth[part] > 0.6 * radius) & (distances > 2 * radius)]
        if len(wide := wide[wide < 0.8 * distances.max()]) > 10:  # skip past small leaflets
            part &= blade_distance > min(wide.max() + radius, distances.max() - 1)
        if (length := _measure_untapered_length(blade_distance[part]) / diameter) > best_length:
            petiole, best_length = to_mask(part), length
    if petiole is None:
        return None

    junction = petiole & (blade_distance < blade_distance[petiole > 0].min() + 1.5)
    if cv2.connectedComponents(dilate_mask(petiole & (blade_distance < 2.5), 2))[0] > 2:
        # Several junctions indicate a rachis. Keep the part that lies between the leaflets.
        hull = geometry.fill_contours([geometry.compute_hull(core)], mask.shape)
        hull = dilate_mask(hull, round(radius))
        petiole, junction = petiole & (1 - hull), petiole & (dilate_mask(hull, 2) - hull)
    if not junction.any():
        return None
    x, y = compute_centroid(mask - petiole) - compute_centroid(junction)
    return Petiole(petiole, math.degrees(math.atan2(x, -y)), best_length)


def _measure_untapered_length(blade_distances: np.ndarray) -> float:
    """Return a thin part's length in pixels, weighted down by its taper."""
    widths = np.bincount(blade_distances.astype(np.intp))[1:]
    if (length := len(widths := widths[widths > 0])) < 4:
        return 0
    middle_width = max(np.median(widths[int(0.3 * length) : int(0.55 * length) + 1]), 1)
    end_width = widths[int(0.65 * length) : int(0.85 * length) + 1].mean()
    untapered = np.interp(end_width / middle_width, [0.5, 0.8], [0, 1])
    slenderness = np.interp(length / middle_width, [8, 16], [0, 1])  # drip tips are less slender
    uniformity = np.mean(widths[: int(0.85 * length)] <= 1.3 * end_width + 0.5)
    return length * float(max(untapered * min(1, 1.3 * uniformity), slenderness))


def find_apex(
    grey: np.ndarray, blade: np.ndarray, petiole: Petiole | None, *, prealigned: bool = False
) -> tuple[float, float, bool]:
    """Estimate the direction of the apex.

    Parameters
    ----------
    grey : uint8 ndarray of shape (height, width)
    blade : uint8 ndarray of shape (height, width)
        Mask of the leaf without its petiole.
    petiole : Petiole or None
    prealigned : bool
        The image was prepared before: keep its vertical axis unless another is clearly better.

    Returns
    -------
    direction : float
    log_odds : float
        Non-negative log odds of `direction` against its opposite.
    is_drip_tip : bool
        `petiole` is short, and both vein features place the apex at its end of the blade.
    """
    scores = _score_axes(grey, blade)
    if petiole is not None:
        weight = max(0, 160 * (petiole.relative_length - 0.035))
        deviations = compute_angle_difference(DIRECTIONS, petiole.direction)
        scores = scores + min(0.5, weight / 14) * np.exp(-((deviations / 20) ** 2))
    is_vertical = compute_angle_difference(2 * DIRECTIONS, 0) <= 24
    keep_axis = prealigned and scores[is_vertical].max() > scores.max() - 0.1
    axis = 0 if keep_axis else _interpolate_peak(scores)
    features = compute_apex_features(grey, blade, axis)
    log_odds, is_drip_tip = float(APEX_WEIGHTS @ features), False
    if petiole is not None:
        alignment = math.cos(math.radians(axis - petiole.direction))
        log_odds += min(12, weight) * alignment
        _, branching, tapering = alignment * APEX_WEIGHTS * features
        is_contradicted = branching < 0 and branching + tapering < DRIP_TIP_LOG_ODDS
        is_drip_tip = bool(is_contradicted and petiole.relative_length < MAX_DRIP_TIP_LENGTH)
    log_odds += 3 if keep_axis else 0.7 * math.cos(math.radians(axis)) ** 7  # prior: apex up
    return (axis if log_odds >= 0 else axis + 180) % 360, abs(log_odds), is_drip_tip


def compute_angle_difference(first: np.ndarray | float, second: float) -> np.ndarray:
    """Return the absolute difference between directions, from 0 to 180 degrees."""
    return np.abs((first - second + 180) % 360 - 180)


def _score_axes(grey: np.ndarray, blade: np.ndarray) -> np.ndarray:
    """Score each of `DIRECTIONS` as the midvein, by symmetry, length, elongation and ridges."""
    centre = compute_centroid(blade)
    radius = np.linalg.norm(geometry.compute_hull(blade)[:, 0] - centre, axis=1).max() + 1

    def to_polar(pixels: np.ndarray) -> np.ndarray:
        flags = cv2.INTER_LINEAR | cv2.WARP_FILL_OUTLIERS
        polar = cv2.warpPolar(pixels, (N_RADII, N_ANGLES), tuple(centre), radius, flags)
        return np.roll(polar, N_ANGLES // 4, axis=0)

    polar_mask = to_polar(blade.astype(np.float32))
    centred = (polar_mask - polar_mask.mean(axis=0)) * np.sqrt(np.arange(N_RADII))
    # Reflection about angle a maps t to 2a - t, so one self-convolution gives all overlaps.
    overlap = np.fft.irfft((np.fft.rfft(centred, axis=0) ** 2).sum(axis=1), N_ANGLES)
    symmetry = overlap[2 * np.arange(N_ANGLES) % N_ANGLES] / max(np.sum(centred**2), 1e-6)
    length = polar_mask.mean(axis=1) + np.roll(polar_mask.mean(axis=1), N_ANGLES // 2)

    # A leaf is rarely much wider than long, even if its leaflets are asymmetric.
    moments = cv2.moments(blade, binaryImage=True)
    major_axis = complex(moments["mu02"] - moments["mu20"], -2 * moments["mu11"])
    weight = 1.5 * max(0, abs(major_axis) / (moments["mu02"] + moments["mu20"] + 1) - 0.35)
    elongation = weight * np.cos(np.radians(2 * DIRECTIONS) - np.angle(major_axis))

    levels = grey.astype(np.float32)
    band_pass = cv2.GaussianBlur(levels, (0, 0), 1.2) - cv2.blur(levels, (11, 11))
    ridge = to_polar(band_pass * erode_mask(blade, 6)).mean(axis=1)
    vein = np.abs(ridge + np.roll(ridge, N_ANGLES // 2))
    vein = cv2.blur(np.tile(vein, 3), (1, 5)).ravel()[N_ANGLES:-N_ANGLES]
    return symmetry + 0.8 * length / max(length.max(), 1e-6) + elongation + vein / (vein.max() + 4)


def _interpolate_peak(scores: np.ndarray) -> float:
    """Return the direction of the maximum of `scores`, refined by parabolic interpolation."""
    index = int(scores.argmax())
    left, peak, right = scores[index - 1], scores[index], scores[(index + 1) % N_ANGLES]
    return (
        float(index + 0.5 * (left - right) / min(left - 2 * peak + right, -1e-9)) * 360 / N_ANGLES
    )


def compute_apex_features(grey: np.ndarray, blade: np.ndarray, axis: float) -> np.ndarray:
    """Return three features that are positive if the apex lies in the direction `axis`."""
    centre, size = compute_centroid(blade), (2 * CENTRE, 2 * CENTRE)
    matrix = cv2.getRotationMatrix2D(tuple(centre), axis, 128 / geometry.compute_diameter(blade))
    matrix[:, 2] += CENTRE - 0.5 - centre
    alpha = cv2.warpAffine(blade * np.uint8(255), matrix, size)
    levels = cv2.warpAffine(cv2.blur(grey, (2, 2)), matrix, size).astype(np.float32)
    interior = erode_mask(to_mask(alpha > 250), 3)

    # The apex is usually narrower than the base.
    widths = alpha.sum(axis=1) / 255
    widths = widths[widths > 0.3]
    row_count = round(0.08 * len(widths))
    narrowing = _compute_end_log_ratio(widths, row_count, 0.5)

    # Secondary veins form a V that opens towards the apex.
    band_pass = cv2.GaussianBlur(levels, (0, 0), 0.7) - cv2.blur(levels, (7, 7))
    grad_x, grad_y = (cv2.Scharr(band_pass, cv2.CV_32F, dx, 1 - dx) * interior for dx in (1, 0))
    grad_mag = np.sqrt(grad_x**2 + grad_y**2)
    slant = grad_x * grad_y / (grad_mag + 1e-3)
    branching = float((slant[:, CENTRE:].sum() - slant[:, :CENTRE].sum()) / (grad_mag.sum() + 1))

    # The midvein's contrast decreases towards the apex.
    ridge = np.abs(levels - cv2.blur(levels, (11, 1)))[:, CENTRE - 8 : CENTRE + 8].max(axis=1)
    ridge = ridge[interior[:, CENTRE - 10 : CENTRE + 10].all(axis=1)] + 1
    return np.array([narrowing, branching, _compute_end_log_ratio(ridge, len(ridge) // 3, 0)])


def _compute_end_log_ratio(values: np.ndarray, count: int, offset: float) -> float:
    """Return the log ratio of the means of the last and first `count` values, each + `offset`."""
    if not count:
        return 0
    return math.log((values[-count:].mean() + offset) / (values[:count].mean() + offset))
