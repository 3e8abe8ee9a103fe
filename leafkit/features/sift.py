"""Dense SIFT as Yang et al. (2009) compute it, which is what Wilf et al. (2016) used."""

from typing import NamedTuple

import cv2
import numpy as np

from leafkit.errors import InputError
from leafkit.features._kernels import simd
from leafkit.features._kernels.simd import kernel, load_vector, make_zero_vector, store_vector

PATCH_SIZE = 16
DESCRIPTOR_LENGTH = 128  # 4 cell columns x 4 cell rows x 8 orientations

_GAUSSIAN_SIGMA = 0.8
_MAX_COMPONENT = 0.2  # Lowe's clipping value
_MIN_MAGNITUDE = np.float32(1e-7)  # a smaller gradient has no orientation
_MIN_COSINE = 0.1  # the ninth power of a smaller one is negligible, and makes slow denormals

_GAUSSIAN = np.exp(-(np.arange(-2, 3) ** 2) / (2 * _GAUSSIAN_SIGMA**2))
_GAUSSIAN /= _GAUSSIAN.sum()
_DERIVATIVE = 2 * np.gradient(_GAUSSIAN) / np.abs(np.gradient(_GAUSSIAN)).sum()
_ANGLES = np.arange(8) * np.pi / 4
_ORIENTATIONS = np.array([np.cos(_ANGLES), np.sin(_ANGLES)], np.float32)
#: (4, 16): the bilinear weight of each row or column of a patch in each 4-pixel cell.
_CELL_DISTANCES = np.abs(np.arange(PATCH_SIZE) - np.arange(1.5, PATCH_SIZE, 4)[:, None])
_CELL_WEIGHTS = np.maximum(0, 1 - _CELL_DISTANCES / 4).astype(np.float32)


class Patches(NamedTuple):
    """The patches of one image, in row-major order.

    Attributes
    ----------
    descriptors : float32 ndarray of shape (n_patches, 128)
    centers : ndarray of shape (n_patches, 2)
        Coordinates x, y in pixels. Pixel centres are integers, so patch centres end in .5.
    """

    descriptors: np.ndarray
    centers: np.ndarray


def dense_sift(image: np.ndarray, *, step: int = 6) -> Patches:
    """Describe each 16 x 16 patch on a grid by its gradients: 8 orientations in 4 x 4 cells.

    Parameters
    ----------
    image : ndarray of shape (height, width)
        A grey image: float in [0, 1], or uint8.
    step : int
        The distance between neighbouring patches, in pixels.

    Returns
    -------
    Patches
        `descriptors` (n_patches, 128) and `centers` (n_patches, 2). Both are empty if the image is
        smaller than a patch.

    Notes
    -----
    Descriptors of norm above 1 are scaled to unit length, and those of flat patches stay near
    zero, so contrast matters. Yang et al. pad the image with zeros, which adds a false edge around
    a white background; this function replicates the border.

    Examples
    --------
    >>> import numpy as np
    >>> from leafkit import dense_sift
    >>> descriptors, centers = dense_sift(np.eye(28), step=6)
    >>> descriptors.shape
    (9, 128)
    >>> centers[:2].tolist()
    [[7.5, 7.5], [13.5, 7.5]]
    """
    image = np.asarray(image)
    if image.ndim != 2 or step < 1:
        raise InputError(f"image must be 2-D and step at least 1; got {image.shape} and {step=}")
    grey = image * np.float32(1 / 255) if image.dtype == np.uint8 else image.astype(np.float32)
    if not np.isfinite(grey).all():
        raise InputError("image contains NaN or infinite values")
    # The grid is centred in the image.
    tops, lefts = (range(n % step // 2, n + 1, step) for n in np.subtract(grey.shape, PATCH_SIZE))
    corners = np.stack(np.meshgrid(lefts, tops), axis=-1)
    descriptors = np.empty((len(tops) * len(lefts), DESCRIPTOR_LENGTH), np.float32)
    if len(descriptors):
        dx = cv2.sepFilter2D(grey, -1, _DERIVATIVE, _GAUSSIAN, borderType=cv2.BORDER_REPLICATE)
        dy = cv2.sepFilter2D(grey, -1, _GAUSSIAN, _DERIVATIVE, borderType=cv2.BORDER_REPLICATE)
        width = grey.shape[1]
        shapes = width, (PATCH_SIZE, width, 8), (width, 4, 8)
        buffers = tuple(np.empty(shape, np.float32) for shape in shapes)
        _compute_descriptors(dx, dy, corners, buffers, descriptors)
    return Patches(descriptors, corners.reshape(-1, 2) + (PATCH_SIZE - 1) / 2)


@kernel
def _compute_descriptors(
    dx: np.ndarray, dy: np.ndarray, corners: np.ndarray, buffers: tuple, out: np.ndarray
) -> None:
    """Fill `out` for the patches with top left `corners` (n_rows, n_columns, 2), row by row.

    `responses` is a ring buffer of the orientation responses of the last 16 image rows.
    `column_sums` pools them vertically, and each patch then pools those sums horizontally.
    """
    magnitudes, responses, column_sums = buffers
    next_y = 0
    for row, top in enumerate(corners[:, 0, 1]):
        for y in range(max(next_y, top), top + PATCH_SIZE):
            _compute_responses(dx[y], dy[y], magnitudes, responses[y % PATCH_SIZE])
        next_y = top + PATCH_SIZE
        for x in range(dx.shape[1]):
            for cell in range(4):
                pooled = make_zero_vector(responses, 8)
                for i in range(max(0, 4 * cell - 2), min(PATCH_SIZE, 4 * cell + 6)):
                    ring_index = (top + i) & (PATCH_SIZE - 1)
                    pooled += load_vector(responses, (ring_index, x, 0), 8) * _CELL_WEIGHTS[cell, i]
                store_vector(column_sums, (x, cell, 0), pooled)
        for column, left in enumerate(corners[row, :, 0]):
            patch = row * corners.shape[1] + column
            for cell in range(4):
                cells = make_zero_vector(column_sums, 32)
                for i in range(max(0, 4 * cell - 2), min(PATCH_SIZE, 4 * cell + 6)):
                    cells += load_vector(column_sums, (left + i, 0, 0), 32) * _CELL_WEIGHTS[cell, i]
                store_vector(out, (patch, 32 * cell), cells)
            _normalize_descriptor(out, patch)


@kernel
def _compute_responses(dx: np.ndarray, dy: np.ndarray, norms: np.ndarray, out: np.ndarray) -> None:
    """Compute `norm * max(0, cos(angle - orientation))**9` for one row; overwrite `dx`, `dy`."""
    for x in range(len(dx)):
        norms[x] = np.sqrt(dx[x] * dx[x] + dy[x] * dy[x])
    for x in range(len(dx)):
        inverse = np.float32(1) / norms[x] if norms[x] > _MIN_MAGNITUDE else np.float32(0)
        dx[x] *= inverse
        dy[x] *= inverse
    cosines, sines = load_vector(_ORIENTATIONS, (0, 0), 8), load_vector(_ORIENTATIONS, (1, 0), 8)
    for x in range(len(dx)):
        cosine = cosines * dx[x] + sines * dy[x]
        cosine = simd.select_greater(cosine, _MIN_COSINE, cosine, 0)
        cube = cosine * cosine * cosine
        store_vector(out, (x, 0), cube * cube * (cube * norms[x]))


@kernel
def _normalize_descriptor(descriptors: np.ndarray, patch: int) -> None:
    """Clip one descriptor, and scale it to unit length if its norm is at least 1."""
    values = load_vector(descriptors, (patch, 0), DESCRIPTOR_LENGTH)
    norm = np.sqrt(simd.reduce_sum(values * values))
    values = simd.minimum(values * (1 / max(norm, 1)), _MAX_COMPONENT)
    if norm >= 1:
        values *= 1 / np.sqrt(simd.reduce_sum(values * values))
    store_vector(descriptors, (patch, 0), values)
