"""Quality flags, which mark a preparation result as unreliable, and their predicates."""

from enum import StrEnum

import cv2
import numpy as np

from leafkit.preprocessing import geometry
from leafkit.preprocessing.background import get_side_views, has_right_angle
from leafkit.preprocessing.geometry import compute_diameter, dilate_mask, erode_mask, find_contours
from leafkit.preprocessing.normalization import compute_mean_colour

MAX_RULER_CONTACT, MAX_BORDER_CONTACT = 0.2, 0.15  # pixel counts divided by the leaf's diameter
MIN_INTERIOR_FRACTION = 0.08  # area of the eroded mask divided by that of the convex hull
MIN_INK_FRACTION = 0.015  # of the leaf's area


class QualityFlag(StrEnum):
    """A reason to review a prepared image. The value is the text that users see."""

    NO_LEAF = "no leaf stands out"
    LOW_CONTRAST = "the background resembles the leaf"
    TRUNCATED = "the leaf runs off the image"
    MULTIPLE_LEAVES = "there may be several leaves"
    INK_MARK = "a mark lies across the leaf"
    TOUCHES_CLUTTER = "the leaf touches something else"
    THIN_BLADE = "the blade is very thin or faint"
    UNCERTAIN_APEX = "the apex is uncertain"
    BRANCH = "this may be a branch or several overlapping leaves"
    OVERLAP = "the leaf overlaps another"
    POSSIBLE_LEAFLET = "this may be a leaflet"
    UNUSUAL_SHAPE = "the outline is unusual for a whole leaf"
    SMALL_OBJECT = "this is much smaller than the largest leaf"
    UNMATCHED_CORRECTION = "a saved correction no longer matches a leaf"


def touches_clutter(mask: np.ndarray, rulers: np.ndarray) -> bool:
    """Test whether `mask` overlaps the mask `rulers` or includes the corner of a label."""
    contact = cv2.countNonZero(dilate_mask(mask, 1) & rulers) / compute_diameter(mask)
    return contact > MAX_RULER_CONTACT or has_right_angle(find_contours(mask)[0], mask.shape)


def is_thin(mask: np.ndarray) -> bool:
    """Test whether `mask` consists of thin lines, such as the veins of a very faint blade."""
    hull_area = cv2.contourArea(geometry.compute_hull(mask))
    return cv2.countNonZero(erode_mask(mask, 2)) < MIN_INTERIOR_FRACTION * hull_area


def is_truncated(mask: np.ndarray, max_contact: float = MAX_BORDER_CONTACT) -> bool:
    """Test whether the image border cuts `mask` over more than `max_contact` of its diameter."""
    contact = sum(np.count_nonzero(side_view[0]) for side_view in get_side_views(mask))
    return bool(contact and contact > max_contact * compute_diameter(mask))


def has_ink_mark(image: np.ndarray, mask: np.ndarray) -> bool:
    """Test for dark strokes that, unlike veins, are achromatic or extend beyond the blade."""
    brightness = image if image.ndim == 2 else cv2.max(image[..., 0], image[..., 1])
    blade_level, area = geometry.compute_quantile(brightness, mask, 0.6), cv2.countNonZero(mask)
    ink = geometry.to_mask(brightness < min(0.45 * blade_level, blade_level - 45, 70)) & mask
    if cv2.countNonZero(ink) < MIN_INK_FRACTION * area:
        return False
    leaf_chroma, ink_chroma = (np.ptp(compute_mean_colour(image, part)) for part in (mask, ink))
    if leaf_chroma > 30 and ink_chroma < 0.35 * leaf_chroma and blade_level > 90:
        return True
    radius = max(2, round(0.03 * compute_diameter(mask)))
    protruding = ink & (1 - dilate_mask(erode_mask(mask, radius), radius + 2))
    stroke_count = sum(len(contour) > 4 * radius for contour in find_contours(protruding))
    return stroke_count > 2 and cv2.countNonZero(protruding) > 0.01 * area  # one may be the petiole
