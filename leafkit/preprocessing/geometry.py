"""Operations on binary masks, and resampling between coordinate systems.

A mask is a uint8 array of 0 and 1 with shape (height, width). A contour is an int32 array of
(x, y) points with shape (n_points, 1, 2). Both follow OpenCV's conventions.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np
from PIL import Image


@cache
def make_disk(radius: int) -> np.ndarray:
    """Return a disk-shaped structuring element of shape (2 * radius + 1, 2 * radius + 1)."""
    y, x = np.ogrid[-radius : radius + 1, -radius : radius + 1]
    return to_mask(x * x + y * y < radius * (radius + 1))


def dilate_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    """Dilate `mask` with a disk of `radius` pixels."""
    return cv2.dilate(mask, make_disk(radius))


def erode_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    """Erode `mask` with a disk of `radius` pixels."""
    return cv2.erode(mask, make_disk(radius))


def dilate_within(seed: np.ndarray, mask: np.ndarray, step_count: int) -> np.ndarray:
    """Return the pixels of `mask` within a geodesic distance of `step_count` from `seed`."""
    for step in range(step_count):  # alternating neighbourhoods approximate Euclidean distance
        seed = mask & cv2.dilate(seed, np.ones((3, 3), np.uint8) if step % 2 else make_disk(1))
    return seed


def to_mask(condition: np.ndarray) -> np.ndarray:
    """Reinterpret a boolean array as a uint8 mask, without copying."""
    return condition.view(np.uint8)


def find_contours(mask: np.ndarray) -> list[np.ndarray]:
    """Return the external contour of each connected component, in descending order of area."""
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    return sorted(contours, key=cv2.contourArea, reverse=True)


def fill_contours(contours: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Return the mask of the interiors of `contours`, with shape `shape[:2]`."""
    return cv2.drawContours(np.zeros(shape[:2], np.uint8), contours, -1, (1,), cv2.FILLED)


def compute_hull(mask: np.ndarray) -> np.ndarray:
    """Return the convex hull of a non-empty `mask` as a contour."""
    return cv2.convexHull(np.concatenate(find_contours(mask)))


def compute_distance_transform(mask: np.ndarray) -> np.ndarray:
    """Compute each pixel's Euclidean distance to the nearest zero pixel.

    Parameters
    ----------
    mask : uint8 ndarray of shape (height, width)

    Returns
    -------
    float32 ndarray of shape (height, width)
    """
    return cv2.distanceTransform(mask, cv2.DIST_L2, 5)


def compute_diameter(mask: np.ndarray) -> float:
    """Return the diameter, in pixels, of the minimum enclosing circle of a non-empty `mask`."""
    return 2 * cv2.minEnclosingCircle(compute_hull(mask))[1] + 1


def compute_centroid(mask: np.ndarray) -> np.ndarray:
    """Return the centroid (x, y) of a non-empty `mask`."""
    moments = cv2.moments(mask, binaryImage=True)
    return np.array([moments["m10"], moments["m01"]]) / moments["m00"]


def compute_iou(first: np.ndarray, second: np.ndarray) -> float:
    """Return the intersection over union of two masks of the same shape; 0 if both are empty."""
    return int(np.count_nonzero(first & second)) / max(1, int(np.count_nonzero(first | second)))


def compute_quantile(values: np.ndarray, mask: np.ndarray | None, fraction: float) -> float:
    """Return the `fraction` quantile of the uint8 image `values` within `mask`."""
    counts = cv2.calcHist([values], [0], mask, [256], [0, 256]).ravel().cumsum()
    return float(np.searchsorted(counts, np.float64(fraction) * counts[-1]))


@dataclass(frozen=True)
class Viewport:
    """A rotated and scaled rectangular region of an image.

    Image coordinates are normalised so that the longer side has length 1: one viewport applies to
    the image at any decoded size. In both systems, (0, 0) is the first pixel's top left corner.

    Attributes
    ----------
    matrix : ndarray of shape (3, 3)
        Affine transform from normalised image coordinates to viewport pixels.
    size : tuple of int
        Width and height of the viewport in pixels.
    """

    matrix: np.ndarray
    size: tuple[int, int]

    @classmethod
    def from_size(cls, size: tuple[int, int]) -> Viewport:
        """Return the viewport that covers a whole image of `size` (width, height)."""
        return cls(np.diag([max(size), max(size), 1.0]), size)

    @property
    def scale(self) -> float:
        """The image's longer side, measured in viewport pixels."""
        return math.hypot(*self.matrix[0, :2])

    def fit_points(
        self, points: np.ndarray, side: int, *, border: float = 0, rotation: float = 0
    ) -> Viewport:
        """Return the smallest viewport that contains `points`.

        Parameters
        ----------
        points : ndarray of shape (..., 2)
            Pixel indices (x, y) in this viewport.
        side : int
            Longer side of the result in pixels.
        border : float
            Margin on each side, as a fraction of `side`.
        rotation : float
            Anticlockwise rotation of the content in degrees.
        """
        cos, sin = math.cos(math.radians(rotation)), math.sin(math.radians(rotation))
        rotation_matrix = np.array([[cos, sin], [-sin, cos]])
        rotated = (points.reshape(-1, 2) + 0.5) @ rotation_matrix.T
        low, high = rotated.min(axis=0) - 0.5, rotated.max(axis=0) + 0.5
        zoom = side * (1 - 2 * border) / max(high - low)
        size = np.maximum(1, np.round((high - low) * zoom + 2 * border * side))
        transform = _make_translation(size / 2 - zoom * (low + high) / 2)
        transform[:2, :2] = zoom * rotation_matrix
        return Viewport(transform @ self.matrix, (int(size[0]), int(size[1])))

    def resize_to(self, side: int) -> Viewport:
        """Return the same region with a longer side of `side` pixels."""
        return self.fit_points(np.array([(0, 0), np.subtract(self.size, 1)]), side)

    def crop_box(self, box: Sequence[int], margin: int) -> tuple[Viewport, tuple[slice, slice]]:
        """Return the viewport and array index of `box` (left, top, width, height) + `margin`."""
        left, top = np.maximum(0, np.subtract(box[:2], margin)).tolist()
        right, bottom = np.minimum(self.size, np.add(box[:2], box[2:]) + margin).tolist()
        matrix = _make_translation((-left, -top)) @ self.matrix
        return Viewport(matrix, (right - left, bottom - top)), np.s_[top:bottom, left:right]

    def sample_image(self, image: Image.Image, *, fast: bool = False) -> np.ndarray:
        """Resample `image` into this viewport, replicating its edge pixels beyond its bounds.

        Parameters
        ----------
        image : PIL.Image.Image
            The whole image at any size, in mode L or RGB.
        fast : bool
            Subsample a large image instead of averaging all its pixels.

        Returns
        -------
        uint8 ndarray of shape (height, width) or (height, width, 3)
        """
        to_image = Viewport.from_size(image.size).matrix @ np.linalg.inv(self.matrix)
        width, height = self.size
        corners = to_image[:2] @ [[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]]
        zoom = self.scale / max(image.size)
        low = np.clip(np.floor(corners.min(axis=1)) - 2, 0, np.subtract(image.size, 1))
        high = np.clip(np.ceil(corners.max(axis=1)) + 2, low + 1, image.size)
        box = (int(low[0]), int(low[1]), int(high[0]), int(high[1]))
        factor = max(1, int(1 / zoom + 0.01))
        if fast and factor > 2:
            reduced_size = np.ceil((high - low) * zoom)
            size = (2 * int(reduced_size[0]), 2 * int(reduced_size[1]))
            pixels = np.asarray(image.resize(size, Image.Resampling.NEAREST, box).reduce(2))
            scales = reduced_size / (high - low)
        else:
            pixels, scales = np.asarray(image.reduce(factor, box)), np.full(2, 1 / factor)
        if (oversampling := (scales[0] / zoom) ** 2 - 1) > 0.4:  # anti-aliasing filter
            pixels = cv2.GaussianBlur(pixels, (3, 3), 0.4 * math.sqrt(oversampling))
        to_pixels = np.diag([*scales, 1]) @ _make_translation(-low) @ to_image
        interpolation = cv2.INTER_LINEAR if fast and zoom <= 1 else cv2.INTER_CUBIC
        return self._warp_affine(pixels, to_pixels, interpolation, cv2.BORDER_REPLICATE)

    def warp_array(
        self, pixels: np.ndarray, source: Viewport, border_mode: int = cv2.BORDER_REPLICATE
    ) -> np.ndarray:
        """Resample `pixels` bilinearly from the viewport `source` into this one."""
        to_source = source.matrix @ np.linalg.inv(self.matrix)
        return self._warp_affine(pixels, to_source, cv2.INTER_LINEAR, border_mode)

    def warp_mask(self, mask: np.ndarray, source: Viewport) -> np.ndarray:
        """Resample a non-empty `mask` from `source`, smoothing its edge if it is enlarged."""
        alpha = mask * np.uint8(255)
        if self.scale > source.scale:
            thin_parts = alpha & ~dilate_mask(erode_mask(alpha, 1), 2)  # smoothing would erase them
            alpha = cv2.GaussianBlur(alpha, (3, 3), 0.65) | thin_parts
        warped = to_mask(self.warp_array(alpha, source, cv2.BORDER_CONSTANT) > 120)
        return warped if warped.any() else self._project_mask(mask, source)

    def sample_mask(self, mask_image: Image.Image) -> np.ndarray:
        """Resample a non-empty mode L mask of the whole image into this viewport."""
        if (mask := to_mask(self.sample_image(mask_image) > 127)).any():
            return mask
        return self._project_mask(np.asarray(mask_image), Viewport.from_size(mask_image.size))

    def _project_mask(self, mask: np.ndarray, source: Viewport) -> np.ndarray:
        """Map each foreground pixel forward, for a `mask` too thin to survive interpolation."""
        matrix = (self.matrix @ np.linalg.inv(source.matrix))[:2]
        points = cv2.transform(cv2.findNonZero(mask).reshape(-1, 1, 2) + 0.5, matrix)[:, 0]
        x, y = np.clip(points, 0, np.subtract(self.size, 1)).astype(np.intp).T
        projected = np.zeros(self.size[::-1], np.uint8)
        projected[y, x] = 1
        return projected

    def _warp_affine(
        self, pixels: np.ndarray, to_source: np.ndarray, interpolation: int, border_mode: int
    ) -> np.ndarray:
        # OpenCV's origin is the centre of the first pixel.
        matrix = _make_translation((-0.5, -0.5)) @ to_source @ _make_translation((0.5, 0.5))
        flags = interpolation | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(pixels, matrix[:2], self.size, flags=flags, borderMode=border_mode)


def _make_translation(offset: np.ndarray | tuple[float, float]) -> np.ndarray:
    return np.array([[1, 0, offset[0]], [0, 1, offset[1]], [0, 0, 1.0]])
