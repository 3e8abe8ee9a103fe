"""The background model, and detection of clutter: padding, rulers, labels, slides and dishes."""

import math
from functools import reduce

import cv2
import numpy as np

from leafkit.preprocessing import geometry
from leafkit.preprocessing.geometry import compute_quantile, to_mask
from leafkit.preprocessing.normalization import compute_mean_colour, to_grey

THUMBNAIL_SIDE = 56  # longer side, in pixels, at which the background is modelled
CHROMA_WEIGHT = 2.0  # shadows change only luminance, so chroma is stronger evidence of an object
COLOUR_TOLERANCE = 10  # per-channel difference within which regions share a colour
MAX_RULER_OFFSET = 0.07  # from the image border, as a fraction of that border's length


def estimate_background(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the background, which may be unevenly lit or stained.

    The background is the smooth colour with the largest spatial extent.

    Parameters
    ----------
    image : uint8 ndarray of shape (height, width) or (height, width, 3)

    Returns
    -------
    background : uint8 ndarray with the shape of `image`
        The estimated image without any objects.
    visible : uint8 ndarray of shape (height, width)
        Mask of the pixels that the estimate is based on.
    """
    full_size = image.shape[1::-1]
    size = [max(2, round(side * THUMBNAIL_SIDE / max(full_size))) for side in full_size]
    blurred = cv2.blur(image, (3, 3))
    thumbnail = np.atleast_3d(cv2.resize(blurred, size, interpolation=cv2.INTER_AREA))
    noise = cv2.resize(cv2.blur(to_grey(cv2.absdiff(image, blurred)) * np.float32(1), (5, 5)), size)
    smooth = _find_smooth_pixels(thumbnail) & (noise <= 0.6 + 2.5 * np.quantile(noise, 0.15))
    visible = _select_widest_region(thumbnail, smooth) if smooth.any() else ~smooth
    visible |= smooth & (np.abs(thumbnail - _inpaint_pixels(thumbnail, visible)).max(axis=2) < 8)
    background = cv2.resize(_inpaint_pixels(thumbnail, visible).round().astype(np.uint8), full_size)
    return background, cv2.resize(to_mask(visible), full_size, interpolation=cv2.INTER_NEAREST)


def compute_background_distance(image: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Compute each pixel's colour distance from the background, discounting shadows.

    Parameters
    ----------
    image, background : uint8 ndarray of shape (height, width) or (height, width, 3)

    Returns
    -------
    uint8 ndarray of shape (height, width)
        Distances, approximately in grey levels.
    """
    if image.ndim == 2:
        return cv2.absdiff(image, background)
    colour = compute_mean_colour(background[::8, ::8]) + 20
    is_saturated = np.ptp(colour) > 0.25 * colour.max()
    # Orthonormal basis: the background's colour, the direction from it to grey, and their normal.
    basis = np.linalg.qr(np.array([colour, (1, 1, 1), (0, 1, 0)]).T)[0].T
    basis[1] *= math.copysign(1, basis[1].sum())
    luminance_weight = min(3**-0.5, 125 / np.linalg.norm(colour) if is_saturated else 1)
    basis *= [[luminance_weight], [CHROMA_WEIGHT], [CHROMA_WEIGHT]]
    offsets = cv2.transform(cv2.subtract(image, background, dtype=cv2.CV_32F), basis)
    if is_saturated:  # shadows on a coloured background are more saturated than it
        np.maximum(offsets[..., 1], 0.3 * -offsets[..., 1], out=offsets[..., 1])
    squared = cv2.transform(cv2.multiply(offsets, offsets, offsets), np.ones((1, 3)))
    return cv2.convertScaleAbs(cv2.sqrt(squared, squared))


def _compute_channel_max(image: np.ndarray) -> np.ndarray:
    """Return `image.max(axis=2)`, several times faster than NumPy's reduction."""
    return reduce(np.maximum, np.atleast_3d(image).T).T.copy()


def _find_smooth_pixels(thumbnail: np.ndarray) -> np.ndarray:
    """Return a boolean mask of the pixels with a low gradient, or a moderate and constant one."""
    kernel = np.ones((2, 2), np.uint8)
    gradient = _compute_channel_max(cv2.morphologyEx(thumbnail, cv2.MORPH_GRADIENT, kernel))
    blurred = cv2.blur(thumbnail, (3, 3), borderType=cv2.BORDER_REPLICATE)
    curvature = cv2.dilate(_compute_channel_max(cv2.absdiff(thumbnail, blurred)), kernel)
    is_flat = gradient <= min(max(5, 2 * compute_quantile(gradient, None, 0.2)), 12)
    return is_flat | ((gradient <= 14) & (curvature <= 2))


def _select_widest_region(thumbnail: np.ndarray, smooth: np.ndarray) -> np.ndarray:
    """Extend the four largest smooth regions by colour, and return the one of largest extent."""
    _, labels, stats, _ = cv2.connectedComponentsWithStats(to_mask(smooth), connectivity=4)
    candidates = []
    for label in np.argsort(-stats[1:, cv2.CC_STAT_AREA], kind="stable")[:4] + 1:
        colour = np.array(cv2.mean(thumbnail, to_mask(labels == label))[: thumbnail.shape[2]])
        similar = cv2.inRange(thumbnail, colour - COLOUR_TOLERANCE, colour + COLOUR_TOLERANCE) > 0
        region = (labels == label) | (similar & smooth)
        hull = geometry.compute_hull(geometry.dilate_mask(to_mask(region), 1))
        candidates.append((cv2.contourArea(hull) ** 2 * region.sum() ** 0.25, region))
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _inpaint_pixels(thumbnail: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Interpolate the `known` pixels over the whole thumbnail by normalised convolution."""
    weighted = np.dstack([thumbnail * known[..., None], known]).astype(np.float32)
    total = cv2.blur(weighted, (5, 5)) + 0.05 * cv2.blur(cv2.blur(weighted, (13, 13)), (13, 13))
    total += 1e-4 * np.array(cv2.mean(weighted)[: weighted.shape[2]], np.float32)
    return total[..., :-1] / total[..., -1:]


def get_side_views(image: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return views of `image` whose first row is its left, top, right and bottom border."""
    return image.swapaxes(0, 1), image, image.swapaxes(0, 1)[::-1], image[::-1]


def measure_padding(side_view: np.ndarray) -> int:
    """Return the row count of a uniform strip at the top that ends in a straight edge, or 0."""
    if len(side_view) < 32:
        return 0
    band = side_view[: len(side_view) * 9 // 20, ::4].astype(np.int16)
    changed_fraction = (_compute_channel_max(np.abs(band - band[0, 0])) > 4).mean(axis=1)
    end = int(np.argmax(changed_fraction > 0.7))
    return end + 2 if end >= 3 and changed_fraction[: max(1, end - 8)].max() < 0.03 else 0


def find_rulers(foreground: np.ndarray) -> np.ndarray:
    """Return the mask of the rulers along the image border, even where a leaf touches them."""
    rulers = np.zeros_like(foreground)
    for side_view, output in zip(get_side_views(foreground), get_side_views(rulers), strict=True):
        if len(band := np.ascontiguousarray(side_view[: len(side_view) * 2 // 5])) < 8:
            continue
        edges = band[:-5] & band[2:-3] & (1 - band[5:])  # three foreground rows, then background
        line_kernel = np.ones((1, band.shape[1] // 8 * 2 + 1), np.uint8)
        straight_edges = cv2.morphologyEx(edges, cv2.MORPH_OPEN, line_kernel, borderValue=(0,))
        for row in np.flatnonzero(straight_edges.any(axis=1)):
            columns = np.flatnonzero(edges[row])
            first_rows = band[: row + 3, columns].argmax(axis=0)
            if np.percentile(first_rows, 80) <= MAX_RULER_OFFSET * band.shape[1]:
                output[: row + 4, max(0, columns[0] - 3) : columns[-1] + 4] = 1
    return rulers


def compute_rectilinearity(contour: np.ndarray) -> float:
    """Return the fraction of `contour` that is parallel or perpendicular to its longest edge."""
    vertices = cv2.approxPolyDP(contour, 1.0 + len(contour) / 800, closed=True)[:, 0]
    edges = np.roll(vertices, 1, axis=0) - vertices
    lengths, angles = np.hypot(*edges.T), np.degrees(np.arctan2(*edges.T))
    deviations = np.abs((angles - angles[lengths.argmax()] + 45) % 90 - 45)
    return float(lengths[deviations < 3].sum() / max(lengths.sum(), 1))


def is_container(contour: np.ndarray, foreground: np.ndarray) -> bool:
    """Test whether `contour` is a rectangle (a slide or sheet) or a hollow circle (a dish)."""
    if (area := cv2.contourArea(contour)) > 0.93 * np.prod(cv2.minAreaRect(contour)[1]):
        return True
    if area < 0.95 * np.pi * cv2.minEnclosingCircle(contour)[1] ** 2:
        return False
    depth = geometry.compute_distance_transform(geometry.fill_contours([contour], foreground.shape))
    return bool(foreground[(depth > 6) & (depth < 12)].mean() < 0.1)


def has_right_angle(contour: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Test for a label's corner: two long perpendicular edges that meet inside the image."""
    vertices = cv2.approxPolyDP(contour, 1.2, closed=True)
    points = vertices[:, 0] @ (1, 1j)
    incoming, outgoing = points - np.roll(points, 1), np.roll(points, -1) - points
    is_long = np.minimum(abs(incoming), abs(outgoing)) > max(25, 0.04 * len(contour))
    is_square = np.abs(np.abs(np.angle(outgoing * incoming.conj(), deg=True)) - 90) < 2.5
    return any(not compute_border_fraction(v[None], shape) for v in vertices[is_long & is_square])


def compute_border_fraction(contour: np.ndarray, shape: tuple[int, ...]) -> float:
    """Return the fraction of `contour` that lies on the border of an image of `shape`."""
    return float(((contour == 0) | (contour == (shape[1] - 1, shape[0] - 1))).any(axis=2).mean())
