"""A clickable image, and the conversion of its clicks to a mask or a rotation."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import anywidget
import cv2
import numpy as np
import traitlets

from leafkit.preprocessing.geometry import (
    Viewport,
    compute_centroid,
    dilate_mask,
    find_contours,
    to_mask,
)
from leafkit.preprocessing.interactive import ClickContext, segment_from_clicks
from leafkit.preprocessing.normalization import to_grey, to_rgb
from leafkit.preprocessing.orientation import orient_leaf
from leafkit.preprocessing.pipeline import PreparationPlan
from leafkit.show.tiles import tint_mask

_SELECTED_COLOUR, _OTHER_COLOUR = (0, 110, 255), (220, 0, 220)  # unlike the colours of leaves
_NEGATIVE_COLOUR, _WHITE = (213, 94, 0), (255, 255, 255)
_MARKER_RADIUS, _LABEL_RADIUS = 5, 11  # pixels
_MAX_PETIOLE_GAP = 0.005  # between a petiole and its blade, as a fraction of the image's side


class Click(NamedTuple):
    """A point in fractions of the image's width and height, on the leaf or off it."""

    x: float
    y: float
    is_positive: bool = True


class ClickableImage(anywidget.AnyWidget):
    """An image that sends each click as the custom message `{"x": fraction, "y": fraction}`.

    Attributes
    ----------
    uri : str
        A `data:` URI, or "" for no image.
    """

    _esm = (Path(__file__).parent / "static" / "clickable_image.js").read_text("utf-8")
    uri = traitlets.Unicode().tag(sync=True)


def segment_blade(
    context: ClickContext, clicks: Sequence[Click], plan: PreparationPlan, rotation: float | None
) -> tuple[np.ndarray, float | None]:
    """Segment the clicked leaf and, like automatic preparation, remove its petiole.

    Parameters
    ----------
    context : ClickContext
    clicks : sequence of Click
        At least one is positive. A positive click on the petiole retains it.
    plan : PreparationPlan
        The leaf before the clicks.
    rotation : float or None
        The leaf's rotation in degrees, if the user has set it.

    Returns
    -------
    mask : bool ndarray of shape `context.pixels.shape[:2]`
    rotation : float or None
        If a petiole was removed, the rotation that it indicates, since `mask` no longer shows it.
    """
    positive = [click[:2] for click in clicks if click.is_positive]
    negative = [click[:2] for click in clicks if not click.is_positive]
    mask = to_mask(segment_from_clicks(context, positive, negative))
    # SAM often omits the petiole, and a narrow lobe would be removed instead: reattach it first.
    viewport = Viewport.from_size((mask.shape[1], mask.shape[0]))
    parts = [viewport.warp_mask(part, plan.crop) for part in (plan.leaf_mask, plan.blade_mask)]
    petiole = to_mask(parts[0] > parts[1])
    radius = math.ceil(_MAX_PETIOLE_GAP * max(mask.shape))
    junction = dilate_mask(petiole, radius) & dilate_mask(mask, radius)
    is_omitted = junction.any() and 2 * np.count_nonzero(petiole & mask) < np.count_nonzero(petiole)
    leaf_mask = mask | petiole | junction if is_omitted else mask
    blade, direction, _ = orient_leaf(to_grey(context.pixels), leaf_mask, rotation)
    is_clicked = all(blade[get_pixel_index(point, blade.shape)] for point in positive)
    if np.array_equal(blade, leaf_mask) or not is_clicked:
        return mask.view(bool), rotation
    return (blade & mask).view(bool), float(direction) % 360


def compute_apex_rotation(mask: np.ndarray, apex: Click) -> float:
    """Return the anticlockwise rotation, in degrees, that puts `apex` above the leaf's centroid.

    Parameters
    ----------
    mask : uint8 ndarray of shape (height, width)
        The blade, within the whole image.
    apex : Click

    Returns
    -------
    float
    """
    dx, dy = np.multiply(apex[:2], mask.shape[::-1]) - 0.5 - compute_centroid(mask)
    return math.degrees(math.atan2(dx, -dy)) % 360


def get_pixel_index(point: Sequence[float], shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the (row, column) of `point`, (x, y) fractions, in an array of `shape`."""
    return min(int(point[1] * shape[0]), shape[0] - 1), min(int(point[0] * shape[1]), shape[1] - 1)


def draw_overlay(
    pixels: np.ndarray,
    masks: Sequence[np.ndarray],
    selected_index: int | None,
    clicks: Sequence[Click],
    crop: Sequence[float] | None,
) -> np.ndarray:
    """Draw masks, clicks and a crop on a copy of an image. Several masks show their indices.

    Parameters
    ----------
    pixels : uint8 ndarray of shape (height, width) or (height, width, 3)
    masks : sequence of uint8 ndarray of shape (height, width)
    selected_index : int or None
        The mask to tint. The others are outlined.
    clicks : sequence of Click
    crop : (left, top, right, bottom) fractions, or None

    Returns
    -------
    uint8 ndarray of shape (height, width, 3)
    """
    image = to_rgb(pixels).copy()
    for index, mask in enumerate(masks):
        colour = _SELECTED_COLOUR if index == selected_index else _OTHER_COLOUR
        if index == selected_index:
            image = tint_mask(image, mask > 0, colour)
        cv2.drawContours(image, find_contours(mask), -1, colour, 1, cv2.LINE_AA)
        if len(masks) > 1 and mask.any():
            x, y = compute_centroid(mask).astype(int).tolist()
            origin = (x - 5 * len(str(index)), y + 5)
            cv2.circle(image, (x, y), _LABEL_RADIUS, colour, cv2.FILLED, cv2.LINE_AA)
            cv2.putText(image, str(index), origin, cv2.FONT_HERSHEY_SIMPLEX, 0.5, _WHITE)
    if crop is not None:
        start, end = (get_pixel_index(corner, image.shape)[::-1] for corner in (crop[:2], crop[2:]))
        cv2.rectangle(image, start, end, _NEGATIVE_COLOUR, 2)
    for click in clicks:
        center = get_pixel_index(click, image.shape)[::-1]
        colour = _SELECTED_COLOUR if click.is_positive else _NEGATIVE_COLOUR
        cv2.circle(image, center, _MARKER_RADIUS + 2, _WHITE, cv2.FILLED, cv2.LINE_AA)
        cv2.circle(image, center, _MARKER_RADIUS, colour, cv2.FILLED, cv2.LINE_AA)
    return image
