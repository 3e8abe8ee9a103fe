"""Measure an upright leaf in the terms of the Manual of Leaf Architecture (Ellis et al. 2009).

docs/measurements.md defines each character. Points are complex numbers, `x + 1j * y`, inside this
module and `(x, y)` rows in its interface.
"""

from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise

import cv2
import numpy as np
from scipy import ndimage, signal
from scipy.spatial import KDTree

from leafkit.features.venation import VeinFramework, sample_image, trace_veins

# Lengths without a _PX suffix are fractions of the blade's size.
MIN_THICKNESS_PX = 8
MIN_HOLE_CONTRAST, HOLE_TOLERANCE = 50, 8  # grey levels from the background
MIN_HOLE_WIDTH = 0.015  # narrower bright regions may be areoles
OUTLINE_SIGMA, MIN_OUTLINE_SIGMA_PX = 0.002, 1.0
PERIMETER_SIGMA = 0.005  # of the length; includes the image's own blur
IMAGE_BLUR_PX, MIN_PERIMETER_SIGMA_PX = 1.0, 0.7
MIN_COVERAGE_SLOPE = 0.2  # per pixel, across the edge
END_SIGMA = 0.025  # scale of the curvature that locates the base and the apex
MIN_LOBE_INCISION = 0.25  # of the distance to the midvein
MIN_LOBE_DEPTH = 0.035
MIN_LOBE_REVERSAL = 0.015  # by which the margin turns back towards the midvein or the base
# A "turn" is curvature times the smoothing sigma, in radians; it is positive where convex.
MARGIN_SIGMA, MIN_MARGIN_SIGMA_PX = 0.008, 2.0  # scale that decides whether there are teeth
MIN_SUBPIXEL_MARGIN_SIGMA_PX = 0.9  # for an outline without pixel steps
MIN_TOOTH_CLEARANCE = 0.05  # of a tooth's sinus from the base and from a lobe's sinus
SHARP_SINUS_TURN, MIN_SHARP_SINUS_COUNT = 0.18, 8
SHARP_APEX_TURN, MIN_SHARP_APEX_COUNT = 0.4, 6
FINE_SINUS_TURN, MIN_FINE_SINUS_COUNT = 0.12, 30  # at TOOTH_SIGMA, on a subpixel outline
TOOTH_SIGMA, MIN_TOOTH_SIGMA_PX = 0.004, 1.5  # scale at which teeth are counted
PIXEL_NOISE_TURN = 0.35  # turn that pixel steps cause at a sigma of 1 px
MIN_RELATIVE_TURN = 0.12  # of the turn of the leaf's sharp sinuses
MIN_TOOTH_HEIGHT = 0.001
MAX_TOOTH_ARC = 0.3
MAX_ROUGHNESS = 1.15  # perimeter / perimeter at TOOTH_SIGMA; more is segmentation noise
MIN_MARGIN_LENGTH_PX = 200  # a shorter blade without visible teeth may still have some
MIN_TOOTH_COUNT_LENGTH_PX = 450  # a shorter toothed blade loses its small teeth

CHARACTER_NAMES = (
    "log_length_to_width",
    "rectangularity",
    "log_dissection",
    "widest_position",
    "apex_angle",
    "base_angle",
    "asymmetry",
    "lobe_count",
    "toothed",
    "tooth_count",
    "relative_tooth_height",
    "relative_tooth_spacing",
    "palmate",
    "secondary_count",
    "secondary_angle",
    "relative_vein_density",
    "relative_areole_size",
)


class BladeSizeError(ValueError):
    """The mask holds no blade that is large enough to measure."""


class Structure(StrEnum):
    """What an image patch lies on."""

    TOOTH_APEX = "tooth apex"
    TOOTH_FLANK = "tooth flank"
    TOOTH_SINUS = "tooth sinus"
    UNTOOTHED_MARGIN = "untoothed margin"
    PRIMARY_VEIN = "primary vein"
    SECONDARY_VEIN = "secondary vein"
    FINER_VEIN = "finer vein or junction"
    AREOLE = "areole"
    UNRESOLVED = "unresolved"
    DAMAGE = "damage"
    BACKGROUND = "background"


@dataclass(frozen=True, eq=False)
class LeafGeometry:
    """What was measured, as `(x, y)` pixel coordinates and masks of the input's shape.

    Attributes
    ----------
    outline : float (n_points, 2), closed, starting at the base
    toothed_outline : bool (n_points,), the points of `outline` that belong to a tooth
    axis : float (2, 2), the base and the apex
    length_line, width_line : float (2, 2), segments of the measured length and width
    apex_angle_points, base_angle_points : float (3, 2), the vertex in the middle
    lobe_sinuses, tooth_apices, tooth_sinuses : float (n, 2)
    blade_mask, hole_mask : bool (height, width); the blade includes its holes
    primary_mask, secondary_mask, finer_mask : bool (height, width), centre lines of the veins;
        `finer_mask` is the whole network, so draw it first
    """

    outline: np.ndarray
    toothed_outline: np.ndarray
    axis: np.ndarray
    length_line: np.ndarray
    width_line: np.ndarray
    apex_angle_points: np.ndarray
    base_angle_points: np.ndarray
    lobe_sinuses: np.ndarray
    tooth_apices: np.ndarray
    tooth_sinuses: np.ndarray
    blade_mask: np.ndarray
    hole_mask: np.ndarray
    primary_mask: np.ndarray
    secondary_mask: np.ndarray
    finer_mask: np.ndarray


@dataclass(frozen=True, eq=False)
class LeafMeasurements:
    """The characters of one leaf, in pixels and degrees, as docs/measurements.md defines them.

    A character that the image does not resolve is NaN, or None if it is not a float.
    """

    area_px: float
    hole_area_px: float
    perimeter_px: float
    length_px: float
    width_px: float
    length_to_width: float
    widest_position: float
    apex_angle: float
    base_angle: float
    asymmetry: float
    lobe_count: int
    toothed: bool | None
    tooth_count: int | None
    tooth_height_px: float
    tooth_spacing_px: float
    vein_framework: VeinFramework | None
    secondary_count: int | None
    secondary_angle: float
    vein_density_per_px: float
    areole_area_px: float
    geometry: LeafGeometry


def measure_leaf(
    grey: np.ndarray,
    mask: np.ndarray,
    *,
    coverage: np.ndarray | None = None,
    petiole_mask: np.ndarray | None = None,
) -> LeafMeasurements:
    """Measure the size, shape, margin and veins of one leaf.

    Parameters
    ----------
    grey : uint8 (height, width)
        The leaf with its apex up and without its petiole.
    mask : bool (height, width)
        The blade. Only its largest connected component is measured. A hole that is filled in
        `mask` is still found if it is wide and has the grey level of the background.
    coverage : float32 (height, width), optional
        The fraction of each pixel that the blade covers, above 0.5 where `mask` is True. It
        locates the outline to a fraction of a pixel.
    petiole_mask : bool (height, width), optional
        If the petiole touches the blade, its junction is the base.

    Returns
    -------
    LeafMeasurements

    Raises
    ------
    ValueError
        If the arrays have another dtype or shape, or the blade is too small to measure.
    """
    tissue, blade = _extract_blade(grey, mask)
    size = max(cv2.boundingRect(blade.view(np.uint8))[2:])
    outline = _trace_outline(blade, coverage)
    outline = np.roll(outline, -_find_base(outline, size, petiole_mask))
    apex_index = _find_end(outline, size, direction=-1)
    smoothed = _smooth_outline(outline, max(OUTLINE_SIGMA * size, MIN_OUTLINE_SIGMA_PX))
    base, apex = outline[0], outline[apex_index]
    veins = trace_veins(grey, tissue, base, apex)

    # In the leaf's frame, the real part runs along the axis and the imaginary part across it.
    direction = (apex - base) / abs(apex - base)
    local = (outline - base) / direction
    length = np.ptp(local.real)
    levels = np.linspace(local.real.min(), local.real.max(), 122)[1:-1]
    chords = np.array([_find_chord(local, level) for level in levels])
    widths = abs(chords[:, 1] - chords[:, 0])
    widest_level = np.average(levels, weights=np.maximum(widths - 0.97 * widths.max(), 0))
    base_chord, apex_chord = (
        base + direction * _find_chord(local, fraction * abs(apex - base))
        for fraction in (0.25, 0.75)
    )
    half_areas = [
        _compute_area(np.r_[outline[: apex_index + 1], veins.midvein[::-1]]),
        _compute_area(np.r_[outline[apex_index:], veins.midvein]),
    ]

    variance = max((PERIMETER_SIGMA * length) ** 2 - IMAGE_BLUR_PX**2, MIN_PERIMETER_SIGMA_PX**2)
    perimeter = _compute_perimeter(_smooth_outline(outline, np.sqrt(variance)))

    lobe_sinuses = _find_lobe_sinuses(smoothed, apex_index, veins.midvein, size)
    tooth_sigma = max(TOOTH_SIGMA * size, MIN_TOOTH_SIGMA_PX)
    is_ragged = len(outline) > MAX_ROUGHNESS * _compute_perimeter(
        _smooth_outline(outline, tooth_sigma)
    )
    teeth, tooth_heights = np.empty((0, 3), int), np.empty(0)
    is_subpixel = coverage is not None
    is_toothed = not is_ragged and _has_teeth(outline, apex_index, lobe_sinuses, size, is_subpixel)
    if is_toothed:
        teeth, tooth_heights = _find_teeth(outline, apex_index, size, tooth_sigma)
    toothed_outline = np.zeros(len(outline), bool)
    for start, _, end in teeth:
        toothed_outline[start : end + 1] = True
    margin_resolved = is_toothed or (size >= MIN_MARGIN_LENGTH_PX and not is_ragged)
    has_countable_teeth = len(teeth) > 0 and size >= MIN_TOOTH_COUNT_LENGTH_PX
    count_resolved = has_countable_teeth if is_toothed else margin_resolved
    tooth_widths = abs(outline[teeth[:, 2]] - outline[teeth[:, 0]])

    geometry = LeafGeometry(
        outline=_to_rows(outline),
        toothed_outline=toothed_outline,
        axis=_to_rows(np.array([base, apex])),
        length_line=_to_rows(base + direction * np.array([local.real.min(), local.real.max()])),
        width_line=_to_rows(base + direction * chords[widths.argmax()]),
        apex_angle_points=_to_rows(np.insert(apex_chord, 1, apex)),
        base_angle_points=_to_rows(np.insert(base_chord, 1, base)),
        lobe_sinuses=_to_rows(outline[lobe_sinuses]),
        tooth_apices=_to_rows(outline[teeth[:, 1]]),
        tooth_sinuses=_to_rows(outline[np.unique(teeth[:, ::2])]),
        blade_mask=blade,
        hole_mask=blade & ~tissue,
        primary_mask=veins.primary_mask,
        secondary_mask=veins.secondary_mask,
        finer_mask=veins.finer_mask,
    )
    return LeafMeasurements(
        area_px=float(tissue.sum()),
        hole_area_px=float(geometry.hole_mask.sum()),
        perimeter_px=np.nan if is_ragged else perimeter,
        length_px=float(length),
        width_px=float(widths.max()),
        length_to_width=float(length / widths.max()),
        widest_position=float((widest_level - local.real.min()) / length),
        apex_angle=_compute_angle(apex, apex_chord),
        base_angle=_compute_angle(base, base_chord),
        asymmetry=abs(half_areas[0] - half_areas[1]) / sum(half_areas),
        lobe_count=len(lobe_sinuses) + 1 if len(lobe_sinuses) else 0,
        toothed=is_toothed if margin_resolved else None,
        tooth_count=len(teeth) if count_resolved else None,
        tooth_height_px=float(np.median(tooth_heights)) if has_countable_teeth else np.nan,
        tooth_spacing_px=float(np.median(tooth_widths)) if has_countable_teeth else np.nan,
        vein_framework=veins.framework,
        secondary_count=veins.secondary_count,
        secondary_angle=veins.secondary_angle,
        vein_density_per_px=veins.density,
        areole_area_px=veins.areole_area,
        geometry=geometry,
    )


def compute_character_vector(measurements: LeafMeasurements) -> np.ndarray:
    """Return the characters that do not depend on the image's scale, for a classifier.

    Parameters
    ----------
    measurements : LeafMeasurements

    Returns
    -------
    float32 (len(CHARACTER_NAMES),)
        NaN where a character is unresolved; impute it from the training set. The teeth of an
        untoothed leaf have height and spacing 0.
    """
    leaf, length = measurements, measurements.length_px
    framework = leaf.vein_framework
    values = [
        np.log(leaf.length_to_width),
        leaf.area_px / (length * leaf.width_px),
        np.log(leaf.perimeter_px**2 / (4 * np.pi * (leaf.area_px + leaf.hole_area_px))),
        leaf.widest_position,
        leaf.apex_angle,
        leaf.base_angle,
        leaf.asymmetry,
        leaf.lobe_count,
        leaf.toothed,
        leaf.tooth_count,
        0 if leaf.toothed is False else leaf.tooth_height_px / length,
        0 if leaf.toothed is False else leaf.tooth_spacing_px / length,
        None if framework is None else framework is VeinFramework.PALMATE,
        leaf.secondary_count,
        leaf.secondary_angle,
        leaf.vein_density_per_px * length,
        np.sqrt(leaf.areole_area_px) / length,
    ]
    return np.array(values, np.float32)


def label_structures(
    measurements: LeafMeasurements, points: np.ndarray, patch_size: float
) -> list[Structure]:
    """Name the structure that each patch lies on.

    A structure counts if it passes within a quarter of `patch_size` of the patch's centre. Damage
    has priority, then the margin, then the veins from coarse to fine.

    Parameters
    ----------
    measurements : LeafMeasurements
    points : (n_points, 2)
        The patches' centres as `(x, y)`, in pixels of the measured image.
    patch_size : float
        The side of a patch, in the same pixels.

    Returns
    -------
    list of n_points Structure
    """
    points = np.asarray(points, float)
    if points.ndim != 2 or points.shape[1] != 2 or not np.isfinite(points).all():
        raise ValueError(f"points must be finite with shape (n_points, 2), got {points.shape}")
    if not 0 < patch_size < np.inf:
        raise ValueError(f"patch_size must be positive and finite, got {patch_size!r}")
    geometry, radius = measurements.geometry, max(patch_size / 4, 1)

    def is_near(mask: np.ndarray, max_distance: float = radius) -> np.ndarray:
        tree = KDTree(np.argwhere(mask)[:, ::-1], balanced_tree=False)
        return np.isfinite(tree.query(points, distance_upper_bound=max_distance)[0])

    margin_distance, nearest = KDTree(geometry.outline).query(points)
    on_margin = margin_distance <= radius
    on_tooth = on_margin & geometry.toothed_outline[nearest]
    apex_distance, sinus_distance = (
        KDTree(landmarks).query(geometry.outline[nearest])[0]
        for landmarks in (geometry.tooth_apices, geometry.tooth_sinuses)
    )
    blade = np.pad(geometry.blade_mask, 1)
    conditions = {
        Structure.DAMAGE: is_near(geometry.hole_mask),
        Structure.TOOTH_APEX: on_tooth & (2 * apex_distance < sinus_distance),
        Structure.TOOTH_SINUS: on_tooth & (2 * sinus_distance < apex_distance),
        Structure.TOOTH_FLANK: on_tooth,
        Structure.UNTOOTHED_MARGIN: on_margin & (measurements.toothed is not None),
        Structure.UNRESOLVED: on_margin,
        Structure.BACKGROUND: ~sample_image(blade, (points + 1) @ [1, 1j]),
        Structure.PRIMARY_VEIN: is_near(geometry.primary_mask),
        Structure.SECONDARY_VEIN: is_near(geometry.secondary_mask),
        Structure.FINER_VEIN: is_near(geometry.finer_mask),
    }
    default = Structure.AREOLE if geometry.finer_mask.any() else Structure.UNRESOLVED
    labels = np.select(list(conditions.values()), list(conditions), default)
    return [Structure(label) for label in labels]


def _extract_blade(grey: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Validate the input; return the largest component of `mask`, with holes open and filled."""
    if grey.dtype != np.uint8 or grey.ndim != 2:
        raise ValueError(f"grey must be a 2-D uint8 array, got {grey.dtype} {grey.shape}")
    if mask.dtype != bool or mask.shape != grey.shape:
        raise ValueError(
            f"mask must be a bool array of shape {grey.shape}, got {mask.dtype} {mask.shape}"
        )
    contours, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    contour = max(contours, key=cv2.contourArea, default=None)
    thickness = 0 if contour is None else min(cv2.minAreaRect(contour)[1]) + 1
    if contour is None or thickness < MIN_THICKNESS_PX:
        raise BladeSizeError(
            f"mask must contain a blade at least {MIN_THICKNESS_PX} px across, "
            f"got {thickness:.0f} px"
        )
    blade = cv2.fillPoly(np.zeros(mask.shape, np.uint8), [contour], (1,)).astype(bool)
    return blade & mask & ~_find_filled_holes(grey, blade), blade


def _find_filled_holes(grey: np.ndarray, blade: np.ndarray) -> np.ndarray:
    """Return the wide regions inside `blade` that have the grey level of the background."""
    background = round(np.median(grey[~blade])) if not blade.all() else None
    if background is None or abs(np.median(grey[blade]) - background) < MIN_HOLE_CONTRAST:
        return np.zeros_like(blade)
    matches = blade & (abs(grey.astype(np.int16) - background) <= HOLE_TOLERANCE)
    side = max(3, round(MIN_HOLE_WIDTH * max(cv2.boundingRect(blade.view(np.uint8))[2:])))
    cores = cv2.erode(matches.view(np.uint8), np.ones((side, side), np.uint8)) > 0
    labels = cv2.connectedComponents(matches.view(np.uint8))[1]
    return np.isin(labels, np.unique(labels[cores]))


def _to_rows(points: np.ndarray) -> np.ndarray:
    return np.c_[points.real, points.imag]


def _compute_area(polygon: np.ndarray) -> float:
    return abs(float((polygon.conj() * np.roll(polygon, -1)).imag.sum())) / 2


def _compute_perimeter(polygon: np.ndarray) -> float:
    return float(abs(polygon - np.roll(polygon, 1)).sum())


def _compute_angle(vertex: complex, chord: np.ndarray) -> float:
    return abs(float(np.angle((chord[0] - vertex) / (chord[1] - vertex), deg=True)))


def _trace_outline(blade: np.ndarray, coverage: np.ndarray | None) -> np.ndarray:
    """Return the boundary at intervals of 1 px, ordered so that convex curvature is positive."""
    # On a grid of half pixels, the boundary pixels' centres lie 0.25 px inside the true edge.
    fine = cv2.resize(blade.view(np.uint8), None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    contour = cv2.findContours(fine, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0][0][::-1, 0]
    points = contour @ [0.5, 0.5j] - 0.25 - 0.25j
    smoothed = _smooth_outline(points, 2.5)  # pixel steps would lengthen oblique edges
    steps = np.roll(smoothed, -1) - smoothed
    normals = -1j * np.exp(1j * np.angle(steps))
    points += 0.25 * normals
    if coverage is not None:  # one Newton step along the normal, to where the coverage is 0.5
        inside, middle, outside = (
            ndimage.map_coordinates(coverage, [each.imag, each.real], order=1, mode="nearest")
            for each in (points - normals / 2, points, points + normals / 2)
        )
        shifts = (middle - 0.5) / np.maximum(inside - outside, MIN_COVERAGE_SLOPE)
        points += shifts.clip(-0.5, 0.5) * normals
    arc = np.r_[0, abs(steps).cumsum()]
    positions = np.linspace(0, arc[-1], round(arc[-1]), endpoint=False)
    return np.interp(positions, arc, np.r_[points, points[0]])


def _smooth_outline(outline: np.ndarray, sigma: float) -> np.ndarray:
    return ndimage.gaussian_filter1d(outline, sigma, mode="wrap")


def _compute_turn(outline: np.ndarray, sigma: float) -> np.ndarray:
    """Return the change of direction over `sigma` px of the smoothed outline, in radians."""
    smoothed = _smooth_outline(outline, sigma)
    steps = np.roll(smoothed, -1) - smoothed
    return sigma * np.angle(steps * np.roll(steps, 1).conj())


def _find_base(outline: np.ndarray, size: int, petiole_mask: np.ndarray | None) -> int:
    """Return the index of the petiole's junction, or else that of the basal tip or notch."""
    if petiole_mask is not None:
        near_petiole = cv2.dilate(petiole_mask.view(np.uint8), np.ones((3, 3), np.uint8))
        if len(junction := np.flatnonzero(sample_image(near_petiole, outline))):
            return int(junction[abs(outline[junction] - outline[junction].mean()).argmin()])
    return _find_end(outline, size, direction=1)


def _find_end(outline: np.ndarray, size: int, direction: int) -> int:
    """Return the index of the base (`direction` 1) or apex (-1): a central tip or notch."""
    x, y = outline.real, direction * outline.imag
    setback = (y.max() - y) / np.ptp(y)
    end_x = x[setback < 0.3]
    offset = (x - (end_x.min() + end_x.max()) / 2) / max(np.ptp(end_x), 1)
    columns = np.rint(x - x.min()).astype(int)
    silhouette = np.full(columns.max() + 1, -np.inf)
    np.maximum.at(silhouette, columns, y)
    silhouette = ndimage.maximum_filter1d(silhouette, 3)  # the samples may skip a column
    exposed = (y > silhouette[columns] - END_SIGMA * size) & (setback < 0.45)
    turn = _compute_turn(outline, END_SIGMA * size)
    # A notch is common at the base (cordate) and rare at the apex.
    prior = 1 + 6 * setback * (turn < -0.1) if direction > 0 else np.exp(-setback / 0.15)
    score = (np.minimum(abs(turn), 0.8) + 0.3) * prior * np.exp(-((offset / 0.35) ** 2))
    index = np.argmax(exposed * score)
    # Refine to the extreme point of that tip or notch. A blunt end needs a wider window.
    radius = max(1, round(END_SIGMA * size * (3 if 0 < turn[index] < 0.15 else 1)))
    window = np.arange(index - radius, index + radius + 1) % len(outline)
    extent = np.sign(turn[index]) * y[window]
    extremes = window[extent > extent.max() - 0.25]
    return int(extremes[len(extremes) // 2])


def _find_chord(local: np.ndarray, level: float) -> np.ndarray:
    """Return the two outermost points at which the outline crosses `level` on the axis."""
    closed = np.append(local, local[0])
    indices = np.flatnonzero(np.diff(closed.real > level))
    start, step = closed[indices], closed[indices + 1] - closed[indices]
    crossings = (start + step * (level - start.real) / step.real).imag
    return level + 1j * np.array([crossings.min(), crossings.max()])


def _find_lobe_sinuses(
    outline: np.ndarray, apex_index: int, midvein: np.ndarray, size: int
) -> np.ndarray:
    """Return the indices of the lobe sinuses. An incision on one side only is not a lobe."""
    points = _to_rows(outline).astype(np.float32)
    hull = cv2.convexHull(points)
    depth = np.array([cv2.pointPolygonTest(hull, point, True) for point in points.tolist()])
    indices, peaks = signal.find_peaks(depth, prominence=MIN_LOBE_DEPTH * size)
    incision = peaks["prominences"]
    midvein_distance = KDTree(_to_rows(midvein[::2])).query(points)[0]
    is_deep = incision > MIN_LOBE_INCISION * (incision + midvein_distance[indices])
    # The concave flank of a drip tip is deep too, but its margin never turns back.
    reversals = np.concatenate(
        [
            signal.find_peaks(-distance, prominence=MIN_LOBE_REVERSAL * size)[0]
            for distance in (midvein_distance, abs(outline - outline[0]))
        ]
    )
    turns_back = (abs(indices[:, None] - reversals) < 0.1 * size).any(axis=1)
    is_lateral = abs(outline[indices, None] - outline[[0, apex_index]]).min(axis=1) > 0.12 * size
    indices = indices[is_deep & turns_back & is_lateral]
    return indices if len(set(indices < apex_index)) == 2 else indices[:0]


def _measure_heights(arc: np.ndarray) -> np.ndarray:
    """Return the outward distance of each point of `arc` from the chord between its ends."""
    return -((arc - arc[0]) * np.exp(-1j * np.angle(arc[-1] - arc[0]))).imag


def _has_teeth(
    outline: np.ndarray, apex_index: int, lobe_sinuses: np.ndarray, size: int, is_subpixel: bool
) -> bool:
    """Return whether sharp sinuses or apices, other than the lobes', are numerous on both sides."""
    min_sigma = MIN_SUBPIXEL_MARGIN_SIGMA_PX if is_subpixel else MIN_MARGIN_SIGMA_PX
    turn = _compute_turn(outline, max(MARGIN_SIGMA * size, min_sigma))
    criteria = [
        (-turn, SHARP_SINUS_TURN, MIN_SHARP_SINUS_COUNT),
        (turn, SHARP_APEX_TURN, MIN_SHARP_APEX_COUNT),
    ]
    if is_subpixel:
        fine_turn = _compute_turn(outline, max(TOOTH_SIGMA * size, min_sigma))
        criteria.append((-fine_turn, FINE_SINUS_TURN, MIN_FINE_SINUS_COUNT))
    excluded = outline[[0, *lobe_sinuses]]
    for signed_turn, min_turn, min_count in criteria:
        corners = signal.find_peaks(signed_turn, height=min_turn, prominence=min_turn)[0]
        clearance = abs(outline[corners, None] - excluded).min(axis=1)
        corners = corners[clearance > MIN_TOOTH_CLEARANCE * size]
        side_counts = np.bincount(corners > apex_index, minlength=2)
        # Each lobe has an apex, and often a sinus too shallow to count as a lobe's.
        if side_counts.sum() >= min_count + len(lobe_sinuses) and side_counts.min() >= 2:
            return True
    return False


def _find_teeth(
    outline: np.ndarray, apex_index: int, size: int, sigma: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return each tooth's outline indices (sinus, apex, sinus) and its height."""
    turn = _compute_turn(outline, sigma)
    min_turn = max(PIXEL_NOISE_TURN / sigma**1.5, MIN_RELATIVE_TURN * np.quantile(-turn, 0.98))
    candidates = signal.find_peaks(-turn, height=min_turn, prominence=min_turn)[0].tolist()

    # Two candidates with no projection between them are one sinus: keep the sharper.
    smoothed = _smooth_outline(outline, sigma / 2)
    sinuses = candidates[:1]
    for index in candidates[1:]:
        if _measure_heights(smoothed[sinuses[-1] : index + 1]).max() >= MIN_TOOTH_HEIGHT * size:
            sinuses.append(index)
        elif turn[index] < turn[sinuses[-1]]:
            sinuses[-1] = index
    if len(sinuses) > 1:  # the lowest tooth of each side has no sinus below it
        spacing = int(np.median(np.diff(sinuses)))
        sinuses = [sinuses[0] - spacing, *sinuses, sinuses[-1] + spacing]

    teeth, heights = [], []
    for start, end in pairwise(sinuses):
        is_inside = start > 0 and end < len(outline) and not start < apex_index < end
        if is_inside and end - start < MAX_TOOTH_ARC * size:
            profile = _measure_heights(outline[start : end + 1])
            if _measure_heights(smoothed[start : end + 1]).max() >= MIN_TOOTH_HEIGHT * size:
                teeth.append((start, start + profile.argmax(), end))
                heights.append(profile.max())
    return np.array(teeth, int).reshape(-1, 3), np.array(heights)
