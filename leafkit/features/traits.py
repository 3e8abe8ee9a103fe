"""Local measurements of an upright leaf, and their second-order pooling.

Three kinds of measurement describe the shape of the margin, the texture along the margin, and the
texture of the blade. Those on the left half are mirrored, so that a leaf and its reflection give
similar values. A *curve* here is a closed polyline as a complex array of x + iy, in pixels.
"""

from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np
from scipy.fft import dct

from leafkit.features.shape_context import trace_outline
from leafkit.features.sift import PATCH_SIZE, dense_sift

_MATRIX_POWER, _MIN_EIGENVALUE = 0.4, 1e-7
_BIAS = 0.3  # a constant column, with which second moments also contain the means
_MARGIN_POINT_COUNT = 1024
#: Gaussian sigmas from the finest teeth to the whole blade, as fractions of the longer image side.
_SCALES = np.array([0.7, 1.4, 2.8, 5.6, 11, 22, 45, 90, 180]) / 320
_TANGENT_LEVELS = (3, 6)  # the indices of the scales at which the margin's direction is measured
_MAX_STRIP_LENGTH = 32_000  # pixels; `cv2.remap` allows 32,767
_MIN_BLADE_SIDE = 80  # pixels: the image size at which a patch spans a lobe
_BLADE_PADDING = 6  # pixels, so that patches can be centred on the margin
_MAX_OUTSIDE_DISTANCE, _DEPTH_SCALE = 4, 12  # pixels from the margin to a patch centre
_ROOT_SIFT_OFFSET = 0.3  # keeps the descriptors of flat patches near zero


class Samples(NamedTuple):
    """Local measurements of one kind.

    Attributes
    ----------
    values : ndarray of shape (n_samples, n_values)
    points : ndarray of shape (n_samples, 2)
        Coordinates x, y as fractions of the image's width and height.
    """

    values: np.ndarray
    points: np.ndarray


class Moments:
    """Second-moment matrices of samples, weighted to the top, middle and bottom of the image.

    Each matrix is raised to the power 0.4, so that directions of high variance do not dominate.

    Parameters
    ----------
    samples : Samples
        Their values are extended by the height, the distance from the midline and a constant.
    """

    def __init__(self, samples: Samples) -> None:
        x, y = samples.points.T
        columns = [samples.values, y / 2, abs(x - 0.5), np.full(len(x), _BIAS)]
        self.rows = np.column_stack(columns).astype(np.float32)
        weights = np.maximum([(1 - y) ** 2, 2 * y * (1 - y), y**2], 1e-6)  # Bernstein polynomials
        self.weights = (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
        matrices = np.array([(self.rows.T * weight) @ self.rows for weight in self.weights], float)
        eigenvalues, self.eigenvectors = np.linalg.eigh(matrices)
        self.eigenvalues = np.maximum(eigenvalues, 0) + _MIN_EIGENVALUE
        self.upper_indices = np.triu_indices(self.rows.shape[1])

    def compute_features(self) -> np.ndarray:
        """Return the upper triangles of the three matrix powers as one float32 vector."""
        scaled = self.eigenvectors * self.eigenvalues[:, None] ** _MATRIX_POWER
        return (scaled @ self.eigenvectors.mT)[:, *self.upper_indices].astype(np.float32).ravel()

    def compute_influence(self, gradient: np.ndarray) -> np.ndarray:
        """Estimate, to first order, how much a score would decrease without each sample.

        Parameters
        ----------
        gradient : ndarray of shape (n_features,)
            The gradient of the score with respect to `compute_features()`.

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        vectors, power = self.eigenvectors, _MATRIX_POWER
        gradients = np.zeros_like(vectors)
        gradients[:, *self.upper_indices] = gradient.reshape(3, -1)
        # The derivative of a matrix power, by divided differences (Daleckii-Krein theorem).
        a, b = self.eigenvalues[:, :, None], self.eigenvalues[:, None, :]
        is_close = np.isclose(a, b, rtol=1e-6, atol=0)
        slopes = (a**power - b**power) / np.where(is_close, 1, a - b)
        slopes = np.where(is_close, power * a ** (power - 1), slopes)
        gradients = vectors @ (slopes * (vectors.mT @ gradients @ vectors)) @ vectors.mT
        gains = np.array([np.vecdot(self.rows @ matrix, self.rows) for matrix in gradients])
        return (self.weights * (gains - np.vecdot(self.weights, gains)[:, None])).sum(axis=0)


def measure_traits(grey: np.ndarray, mask: np.ndarray) -> list[Samples]:
    """Measure the margin's shape, the margin's texture, and the blade's texture at three sizes.

    Parameters
    ----------
    grey : uint8 ndarray of shape (height, width)
        An upright leaf on a white background.
    mask : bool ndarray of shape (height, width)
        True on the leaf.

    Returns
    -------
    list of five Samples
    """
    margin = _resample_curve(_smooth_curve(trace_outline(mask) @ [1, 1j], 2), _MARGIN_POINT_COUNT)
    sides = np.geomspace(max(grey.shape), _MIN_BLADE_SIDE, 3)
    samples = [_measure_margin_shape(margin, grey.shape), _measure_margin_texture(grey, margin)]
    return samples + [_measure_blade_texture(grey, mask, side) for side in sides]


def _measure_margin_shape(margin: np.ndarray, shape: tuple[int, ...]) -> Samples:
    """Measure, at eight scales, how the margin deviates from a smoother copy of itself.

    Teeth that point to the apex have a tangential offset, which separates serrate from dentate
    margins. The constant factors give all columns a similar range.
    """
    side, points = max(shape), _normalize_coordinates(margin, shape)
    mirror = np.where(points[:, 0] < 0.5, -1, 1)
    points_per_side = side * len(margin) / _compute_perimeter(margin)
    curves = [_smooth_curve(margin, scale * points_per_side) for scale in _SCALES]
    columns = [4 * abs(margin - margin.mean()) / side]
    for level, (fine, coarse) in enumerate(pairwise(curves)):
        tangents, window = _compute_tangents(coarse), 4 * _SCALES[level] * points_per_side
        # The real part is along the coarse curve, and the imaginary part is normal to it.
        offset = (fine - coarse) * tangents.conj() / (_SCALES[level] * side)
        normal, tangential = np.arcsinh(10 * offset.imag), np.arcsinh(16 * offset.real * mirror)
        angle = np.arcsinh(6 * np.angle(_compute_tangents(fine) * tangents.conj()) * mirror)
        variance = _smooth_curve((normal - _smooth_curve(normal, window).real) ** 2, window).real
        roughness = 0.7 + np.log(np.sqrt(variance.clip(min=0)) + 0.05) / 2
        columns += [normal.clip(min=0), (-normal).clip(min=0), tangential, angle, roughness]
        if level in _TANGENT_LEVELS:
            for harmonic in (2 * tangents, tangents**2):
                columns += [harmonic.real, harmonic.imag * mirror]
    return Samples(0.15 * np.transpose(columns), points)


def _measure_margin_texture(grey: np.ndarray, margin: np.ndarray) -> Samples:
    """Compute SIFT on the margin unrolled into a strip, where all teeth have one orientation."""
    curve = _smooth_curve(margin, max(grey.shape) / 64 * len(margin) / _compute_perimeter(margin))
    strip_length = int(np.clip(_compute_perimeter(curve), 2 * PATCH_SIZE, _MAX_STRIP_LENGTH))
    curve = _resample_curve(curve, strip_length)
    # Six rows lie outside the curve and ten inside; rows are farther apart above 512 pixels.
    offsets = (np.arange(PATCH_SIZE)[:, None] - 5.5) * max(1, max(grey.shape) / 512)
    sources = (curve + 1j * _compute_tangents(curve) * offsets).astype(np.complex64)
    strip = cv2.remap(grey, sources.real, sources.imag, cv2.INTER_LINEAR, borderValue=(255,))
    descriptors, centers = dense_sift(strip, step=2)
    points = _normalize_coordinates(curve[centers[:, 0].astype(int)], grey.shape)
    return Samples(_compress_descriptors(descriptors, points), points)


def _measure_blade_texture(grey: np.ndarray, mask: np.ndarray, side: float) -> Samples:
    """Compute SIFT, and the signed distance to the margin, on the leaf resized to `side`."""
    size = [max(PATCH_SIZE, round(side * length / max(grey.shape))) for length in grey.shape[::-1]]
    grey = cv2.resize(grey, size, interpolation=cv2.INTER_AREA)
    coverage = cv2.resize(mask * np.uint8(255), size, interpolation=cv2.INTER_AREA)
    mask = np.pad(coverage > 127, _BLADE_PADDING).view(np.uint8)
    step = int(np.clip(side // 55, 2, 8))  # about 55 patches along the longer side
    descriptors, centers = dense_sift(np.pad(grey, _BLADE_PADDING, constant_values=255), step=step)
    x, y = centers.astype(int).T
    inside, outside = (cv2.distanceTransform(a, cv2.DIST_L2, 3)[y, x] for a in (mask, 1 - mask))
    keep = outside < outside.min() + _MAX_OUTSIDE_DISTANCE
    points = (centers[keep] - _BLADE_PADDING + 0.5) / size
    depth = np.tanh((inside - outside)[keep] / _DEPTH_SCALE) / 2
    values = np.column_stack([_compress_descriptors(descriptors[keep], points), depth])
    return Samples(values, points)


def _build_basis() -> np.ndarray:
    """Return (128, 42): six spatial DCT modes times seven angular Fourier modes of a descriptor."""
    modes, angles = dct(np.eye(4), norm="ortho", axis=0), np.arange(8) * np.pi / 4
    angular = [np.full(8, 0.5**0.5), *(f(k * angles) for k in (1, 2, 3) for f in (np.cos, np.sin))]
    spatial = [np.outer(modes[i], modes[j]) for i in range(3) for j in range(3 - i)]
    return np.array([np.outer(s, a / 2).ravel() for s in spatial for a in angular], np.float32).T


_BASIS = _build_basis()
_MIRROR_ORDER = np.arange(128).reshape(4, 4, 8)[::-1, :, (4 - np.arange(8)) % 8].ravel()
#: Mirroring a descriptor only changes the signs of some of its coefficients in `_BASIS`.
_MIRROR_SIGNS = np.sign((_BASIS[_MIRROR_ORDER] * _BASIS).sum(axis=0))


def _compress_descriptors(descriptors: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Project RootSIFT descriptors onto `_BASIS`, mirroring those on the left half."""
    roots = np.sqrt(descriptors / (descriptors.sum(axis=1, keepdims=True) + _ROOT_SIFT_OFFSET))
    return (roots @ _BASIS) * np.where(points[:, :1] < 0.5, _MIRROR_SIGNS, 1)


def _normalize_coordinates(curve: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return (np.column_stack([curve.real, curve.imag]) + 0.5) / shape[::-1]


def _compute_perimeter(curve: np.ndarray) -> float:
    return float(abs(np.roll(curve, -1) - curve).sum()) + 1e-6


def _compute_tangents(curve: np.ndarray) -> np.ndarray:
    chords = np.roll(curve, -1) - np.roll(curve, 1)
    return chords / (abs(chords) + 1e-9)


def _smooth_curve(curve: np.ndarray, sigma: float) -> np.ndarray:
    """Apply a circular Gaussian filter; `sigma` is a number of points."""
    gains = np.exp(-2 * (np.pi * sigma * np.fft.fftfreq(len(curve))) ** 2)
    return np.fft.ifft(np.fft.fft(curve) * gains)


def _resample_curve(curve: np.ndarray, count: int) -> np.ndarray:
    """Return `count` points at equal arc lengths."""
    steps, period = abs(np.roll(curve, -1) - curve), _compute_perimeter(curve)
    arc_lengths = steps.cumsum() - steps
    return np.interp(np.arange(count) * period / count, arc_lengths, curve, period=period)
