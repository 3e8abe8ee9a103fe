"""Near-duplicate detection: normalised views of an image, candidate search and verification.

A frame view is the whole image resized to a square. A leaf view is the leaf after an affine map
that equalises its second moments, so two views of one leaf differ by a rotation or a reflection.
"""

from typing import Literal, NamedTuple

import cv2
import numpy as np

VIEW_SIZE = 64
VIEW_RADIUS = 2.9  # half the side of a leaf view, in standard deviations of the leaf's mask
RING_COUNT, ANGLE_COUNT, HARMONIC_COUNT = 8, 64, 16
NOISE_LEVEL = 1.0  # texture amplitude, in grey levels, that compression alone can produce
ALIGNMENT_STEPS, STEP_GAIN = 6, 1.3
MIN_FREQUENCY, MAX_FREQUENCY = 0.06, 0.3  # cycles a pixel
PEAK_DISCOUNT = 0.03  # frequencies below this fraction of the mean power count as empty
MIN_SAMPLE_COUNT = 10  # independent frequencies below which coherence is not measured
NEIGHBOUR_COUNT, VERIFIED_COUNT = 8, 2  # for each image: candidates, and the best of them

# Decision thresholds; docs/duplicates.md gives their error rates.
MIN_FRAME_CORRELATION, MAX_FRAME_ERROR = 0.95, 0.06
MIN_LEAF_CORRELATION = 0.65
MIN_TEXTURE_SCORE, MAX_STRETCH, MAX_OUTLINE_ERROR = 0.55, 0.04, 0.12
MIN_COHERENCE, MAX_TEXTURELESS_STRETCH, MAX_TEXTURELESS_OUTLINE_ERROR = 0.85, 0.018, 0.016

type ViewKind = Literal["frame", "leaf"]
#: The record that represents one image: about 15 kB.
SIGNATURE = np.dtype(
    [
        *((name, np.uint8, (VIEW_SIZE, VIEW_SIZE)) for name in ("frame", "grey", "coverage")),
        ("pixel_size", float, 2),
        ("frame_spectrum", np.complex64, (RING_COUNT, HARMONIC_COUNT)),
        ("leaf_spectrum", np.complex64, (2 * RING_COUNT, HARMONIC_COUNT)),
    ]
)

_WEIGHT_RAMP = 0.15  # moment weights rise between 1 and 2 times this relative distance
_SQUARE = np.ones((3, 3), np.uint8)
_CENTRE = (VIEW_SIZE - 1) / 2
_Y, _X = np.indices((VIEW_SIZE, VIEW_SIZE, 1), np.float32)[:2] - np.float32(_CENTRE)
_FROM_CENTRE = np.array([[1, 0, _CENTRE], [0, 1, _CENTRE], [0, 0, 1]])
_TO_CENTRE = np.linalg.inv(_FROM_CENTRE)
_RINGS = np.outer(
    np.linspace(4, 29, RING_COUNT), np.exp(2j * np.pi * np.arange(ANGLE_COUNT) / ANGLE_COUNT)
)
_RING_WEIGHTS = np.sqrt(np.abs(_RINGS[:, :1]))
_POLAR_MAP = (np.dstack([_RINGS.real, _RINGS.imag]) + _CENTRE).astype(np.float32)
_FREQUENCIES = np.array(np.meshgrid(np.fft.rfftfreq(VIEW_SIZE), np.fft.fftfreq(VIEW_SIZE)))
_FREQUENCY = np.hypot(*_FREQUENCIES)


class LeafView(NamedTuple):
    """A leaf, centred and with equal second moments in all directions.

    Attributes
    ----------
    grey : uint8 ndarray of shape (VIEW_SIZE, VIEW_SIZE)
    coverage : uint8 ndarray of shape (VIEW_SIZE, VIEW_SIZE)
        The anti-aliased mask, 255 inside the leaf.
    pixel_size : ndarray of shape (2,)
        The width and height of a view pixel, in pixels of the image.
    """

    grey: np.ndarray
    coverage: np.ndarray
    pixel_size: np.ndarray


class LeafComparison(NamedTuple):
    """How two aligned leaf views differ.

    Attributes
    ----------
    stretch : float
        The anisotropy of the alignment in image pixels; 0 for a similarity transform.
    outline_error : float
        The root mean square difference in coverage.
    coherence : float
        The phase agreement of the interiors, over frequencies above the noise; at most 1.
    texture_score : float
        The agreement over all frequencies, which is low for a midrib on a plain blade.
    """

    stretch: float
    outline_error: float
    coherence: float
    texture_score: float

    @property
    def is_duplicate(self) -> bool:
        """Whether the textures match or, for a leaf without texture, the outlines coincide."""
        if self.texture_score > MIN_TEXTURE_SCORE:
            return self.stretch < MAX_STRETCH and self.outline_error < MAX_OUTLINE_ERROR
        return (
            self.coherence > MIN_COHERENCE
            and self.stretch < MAX_TEXTURELESS_STRETCH
            and self.outline_error < MAX_TEXTURELESS_OUTLINE_ERROR
        )


def extract_leaf_view(grey: np.ndarray, mask: np.ndarray, background: np.ndarray) -> LeafView:
    """Normalise the position and the second moments of a leaf.

    Parameters
    ----------
    grey : uint8 ndarray of shape (height, width)
        The image.
    mask, background : uint8 ndarray
        The non-empty mask, 1 on the leaf, and the background's grey level. They cover the same
        frame as `grey`, and share any one resolution.

    Returns
    -------
    LeafView
    """
    # Weighting by distance from the outline makes the moments insensitive to the petiole.
    padded = cv2.copyMakeBorder(mask, 1, 1, 1, 1, cv2.BORDER_CONSTANT)
    distance = cv2.distanceTransform(padded, cv2.DIST_L2, 5)
    weight = np.clip(distance / distance.max() - _WEIGHT_RAMP, 0, _WEIGHT_RAMP)
    m = cv2.moments(weight)
    covariance = np.array([[m["mu20"], m["mu11"]], [m["mu11"], m["mu02"]]]) / m["m00"]
    variances, axes = np.linalg.eigh(covariance + 0.25 * np.eye(2))
    steps = axes * np.sqrt(variances) * 2 * VIEW_RADIUS / VIEW_SIZE
    centre = np.array([m["m10"], m["m01"]]) / m["m00"] - 0.5  # from the corner of the unpadded mask

    def sample_view(image: np.ndarray, factor: int) -> np.ndarray:
        scale = np.divide(image.shape, mask.shape)[::-1]
        linear = scale[:, None] * steps / factor
        offset = scale * centre - 0.5 - linear.sum(axis=1) * (factor * VIEW_SIZE - 1) / 2
        matrix = np.column_stack([linear, offset])
        return _resize_to_view(_warp_image(image, matrix, factor * VIEW_SIZE))

    pixel_size = np.hypot(*steps) * max(grey.shape) / max(mask.shape)
    view = sample_view(grey, int(np.ceil(pixel_size.max())))
    # Near the outline, the contrast with the background gives sub-pixel coverage.
    contrast = cv2.absdiff(view, sample_view(background, 1))
    coarse = sample_view(mask * np.uint8(255), 1)
    inside, dilated = cv2.erode(coarse, _SQUARE), cv2.dilate(coarse, _SQUARE)
    level = max(cv2.mean(contrast, inside // 255)[0], 1)
    fine = np.clip(cv2.convertScaleAbs(contrast, alpha=255 / level), inside, dilated)
    return LeafView(view, cv2.morphologyEx(fine, cv2.MORPH_OPEN, _SQUARE), pixel_size)


def build_signature(grey: np.ndarray, leaf: LeafView) -> np.ndarray:
    """Compute the record by which one image is compared with others.

    Parameters
    ----------
    grey : uint8 ndarray of shape (height, width)
        The image.
    leaf : LeafView
        Its normalised leaf.

    Returns
    -------
    zero-dimensional ndarray of dtype SIGNATURE
    """
    frame = _resize_to_view(grey)
    patterns = _blur_image(frame, 1.5) - _blur_image(frame, 4), _extract_pattern(leaf)
    return np.array((frame, *leaf, *map(_compute_spectrum, patterns)), SIGNATURE)


def compute_descriptors(signatures: np.ndarray, kind: ViewKind) -> np.ndarray:
    """Compute descriptors that are invariant to rotation and reflection.

    Parameters
    ----------
    signatures : ndarray of shape (n_images,) and dtype SIGNATURE
        The images.
    kind : {"frame", "leaf"}
        The view to describe.

    Returns
    -------
    float32 ndarray of shape (n_images, n_features)
        Unit vectors.
    """
    descriptors = np.sqrt(np.abs(signatures[f"{kind}_spectrum"])).reshape(len(signatures), -1)
    descriptors -= descriptors.mean(axis=0)
    return descriptors / (np.linalg.norm(descriptors, axis=1, keepdims=True) + 1e-6)


def find_matches(
    signatures: np.ndarray,
    kind: ViewKind,
    descriptors: np.ndarray,
    groups: np.ndarray,
    rows: np.ndarray,
) -> np.ndarray:
    """Find and verify copies of some images among the images of other groups.

    Parameters
    ----------
    signatures, kind
        As in `compute_descriptors`.
    descriptors : ndarray of shape (n_images, n_features)
        The result of `compute_descriptors`.
    groups : int ndarray of shape (n_images,)
        The current group of each image.
    rows : int ndarray of shape (n_queries,)
        The images to search for. Memory use is proportional to `n_queries * n_images`.

    Returns
    -------
    int ndarray of shape (n_pairs, 2)
        The index of a query, and of its copy.
    """
    spectra, pairs = signatures[f"{kind}_spectrum"], []
    minimum = MIN_FRAME_CORRELATION if kind == "frame" else MIN_LEAF_CORRELATION
    for row, similarity in zip(rows, descriptors[rows] @ descriptors.T, strict=True):
        similarity[groups == groups[row]] = -np.inf
        nearest = np.empty(NEIGHBOUR_COUNT, int)
        for rank in range(NEIGHBOUR_COUNT):  # faster than argpartition
            nearest[rank] = similarity.argmax()
            similarity[nearest[rank]] = -np.inf
        nearest = np.unique(nearest[groups[nearest] != groups[row]])
        correlations, poses = estimate_poses(spectra[row], spectra[nearest])
        pairs += [
            (row, nearest[index])
            for index in np.argsort(-correlations, kind="stable")[:VERIFIED_COUNT]
            if correlations[index] > minimum
            and _verify_pair(signatures[row], signatures[nearest[index]], kind, poses[index])
        ]
    return np.array(pairs, int).reshape(-1, 2)


def estimate_poses(spectrum: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the rotation and reflection that best align one view with each of several.

    Parameters
    ----------
    spectrum : complex ndarray of shape (n_rings, HARMONIC_COUNT)
        The spectrum in one signature.
    others : complex ndarray of shape (n_others, n_rings, HARMONIC_COUNT)
        The spectra to compare it with.

    Returns
    -------
    correlations : ndarray of shape (n_others,)
        The highest correlation over all poses.
    poses : int ndarray of shape (n_others,)
        The rotation, in steps of `2 pi / ANGLE_COUNT`. From ANGLE_COUNT on, it is also reflected.
    """
    products = np.stack([others, others.conj()], axis=1) * spectrum.conj()
    harmonics = np.zeros((len(others), 2, HARMONIC_COUNT + 1), np.complex64)
    harmonics[..., 1:] = products.sum(axis=2)
    correlations = np.fft.irfft(harmonics, ANGLE_COUNT).reshape(-1, 2 * ANGLE_COUNT)
    return correlations.max(axis=1) * ANGLE_COUNT / 2, correlations.argmax(axis=1)


def measure_frame_error(first: np.ndarray, second: np.ndarray) -> float:
    """Measure the largest pixel difference between two frame views.

    The error is invariant to right-angle rotations, reflections, brightness and contrast.

    Parameters
    ----------
    first, second : ndarray of shape (VIEW_SIZE, VIEW_SIZE)
        Grey frame views.

    Returns
    -------
    float
        A fraction of the grey range of `first`.
    """
    a, b = (_blur_image(view, 0.8) for view in (first, second))
    a, b = ((view - view.mean()) / (view.std() + 1e-6) for view in (a, b))
    poses = [np.rot90(view, turns) for view in (b, b.T) for turns in range(4)]
    return min(np.abs(a - pose).max() for pose in poses) / max(np.ptp(a), 1e-6)


def compare_leaves(first: LeafView, second: LeafView, pose: int) -> LeafComparison:
    """Align two leaf views, and compare their outlines and textures.

    Parameters
    ----------
    first, second : LeafView
        The leaves.
    pose : int
        The initial alignment, from `estimate_poses`.

    Returns
    -------
    LeafComparison
    """
    matrix = _align_views(first, second, pose)
    scales = np.linalg.svdvals(second.pixel_size[:, None] * matrix[:2, :2] / first.pixel_size)
    matrix = _FROM_CENTRE @ matrix @ _TO_CENTRE
    aligned_coverage = _warp_image(second.coverage, matrix)
    difference = np.abs(_blur_image(first.coverage, 1) - _blur_image(aligned_coverage, 1)) / 255

    weight = np.minimum(_weight_interior(first), _warp_image(_weight_interior(second), matrix))
    greys = first.grey, _warp_image(second.grey.astype(np.float32), matrix)
    a, b = np.fft.rfft2([_extract_texture(grey, weight) for grey in greys])
    cross_power = a * b.conj() / ((weight**2).sum() + 1e-6)
    # Only frequencies that both the views and the coarser of the two images resolve are compared.
    pixel_size = first.pixel_size * np.clip(scales[1], 1e-3, 1)
    frequency = np.maximum(_FREQUENCY, np.hypot(*(_FREQUENCIES / pixel_size[:, None, None])))
    band = cross_power[(_FREQUENCY > MIN_FREQUENCY) & (frequency < MAX_FREQUENCY)]
    if band.size * weight.mean() < MIN_SAMPLE_COUNT:
        band = np.zeros(1)
    power = np.abs(band)
    weights = 1 / (power + NOISE_LEVEL**2)
    return LeafComparison(
        stretch=scales[0] / (scales[1] + 1e-9) - 1,
        outline_error=np.sqrt(np.mean(difference**2)),
        coherence=np.sum(band.real * weights) / (np.sum(power * weights) + 1e-6),
        texture_score=np.mean(band.real / (power + NOISE_LEVEL**2 + PEAK_DISCOUNT * power.mean())),
    )


def _blur_image(image: np.ndarray, sigma: float) -> np.ndarray:
    size = 2 * round(2.5 * sigma) + 1
    return cv2.GaussianBlur(image.astype(np.float32, copy=False), (size, size), sigma)


def _warp_image(image: np.ndarray, matrix: np.ndarray, size: int = VIEW_SIZE) -> np.ndarray:
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, matrix[:2], (size, size), None, flags, cv2.BORDER_REPLICATE)


def _resize_to_view(grey: np.ndarray) -> np.ndarray:
    """Resize a uint8 (height, width) image to (VIEW_SIZE, VIEW_SIZE)."""
    method = cv2.INTER_AREA if min(grey.shape) >= VIEW_SIZE else cv2.INTER_LINEAR
    return cv2.resize(grey, (VIEW_SIZE, VIEW_SIZE), interpolation=method)


def _weight_interior(view: LeafView) -> np.ndarray:
    """Return a weight that falls to 0 before the outline, whose contrast is not texture."""
    width, height = 2 * np.clip(np.round(1.2 / view.pixel_size), 1, 5).astype(int) + 1
    mask, kernel = (view.coverage > 127).view(np.uint8), np.ones((height, width), np.uint8)
    interior = cv2.erode(mask, kernel)
    if interior.sum() < 0.5 * mask.sum():  # a compound leaf: its leaflets become the texture
        interior = cv2.erode(cv2.morphologyEx(mask, cv2.MORPH_CLOSE, _SQUARE), kernel)
    return np.clip(2 * _blur_image(interior, 1) - 1, 0, 1) * interior


def _extract_texture(grey: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """High-pass `grey`, using only the pixels where `weight` is positive."""
    return (grey - _blur_image(grey * weight, 3) / (_blur_image(weight, 3) + 1e-6)) * weight


def _extract_pattern(view: LeafView) -> np.ndarray:
    """Band-pass outline and texture as two channels of comparable energy."""
    texture = _blur_image(_extract_texture(view.grey, _weight_interior(view)), 1.2)
    texture /= np.sqrt(_blur_image(texture * texture, 4) + NOISE_LEVEL**2)
    outline = (_blur_image(view.coverage, 1.2) - _blur_image(view.coverage, 3)) / 25
    return cv2.merge([outline, texture])


def _compute_spectrum(pattern: np.ndarray) -> np.ndarray:
    """Return unit-norm angular harmonics on concentric rings. A pose changes only their phases."""
    rings = np.atleast_3d(cv2.remap(pattern, _POLAR_MAP, None, cv2.INTER_LINEAR))
    rings = rings.transpose(2, 0, 1) * _RING_WEIGHTS
    spectrum = np.fft.rfft(rings.reshape(-1, ANGLE_COUNT))[:, 1 : HARMONIC_COUNT + 1]
    return spectrum / (np.linalg.norm(spectrum) + 1e-6)


def _verify_pair(first: np.void, second: np.void, kind: ViewKind, pose: int) -> bool:
    if kind == "frame":
        return measure_frame_error(first["frame"], second["frame"]) < MAX_FRAME_ERROR
    a, b = (LeafView(*(record[name] for name in LeafView._fields)) for record in (first, second))
    return compare_leaves(a, b, pose).is_duplicate


def _align_views(first: LeafView, second: LeafView, pose: int) -> np.ndarray:
    """Refine `pose` to an affine map from `first` to `second`, about the views' centres."""
    target, moving = _extract_pattern(first), _extract_pattern(second)
    dx, dy = (cv2.Sobel(target, -1, *order, scale=1 / 8) for order in ((1, 0), (0, 1)))
    jacobian = np.array([dx * _X, dx * _Y, dx, dy * _X, dy * _Y, dy]).reshape(6, -1)
    inverse = STEP_GAIN * np.linalg.inv(jacobian @ jacobian.T + np.eye(6))
    angle, sign = 2 * np.pi * pose / ANGLE_COUNT, -1 if pose >= ANGLE_COUNT else 1
    cos, sin = np.cos(angle), np.sin(angle)
    matrix = np.array([[cos, -sin, 0], [sign * sin, sign * cos, 0], [0, 0, 1]])
    for _ in range(ALIGNMENT_STEPS):  # inverse compositional Lucas-Kanade
        residual = _warp_image(moving, _FROM_CENTRE @ matrix @ _TO_CENTRE) - target
        matrix[:2] -= matrix[:2, :2] @ (inverse @ (jacobian @ residual.ravel())).reshape(2, 3)
    return matrix
