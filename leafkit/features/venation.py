"""Trace the primary, secondary and finer veins of an upright leaf.

Major veins are minimum-cost paths through a Hessian ridge response, so they cross short gaps.
Finer veins are the skeleton of the same response at the scale of a pixel. Points are complex
numbers, `x + 1j * y`.
"""

from dataclasses import dataclass
from enum import StrEnum
from itertools import compress

import cv2
import numpy as np
from scipy import fft, ndimage
lazy from skimage.morphology import skeletonize

from leafkit.features.path_tree import build_path_tree, find_shortest_path

PRIMARY_GRID_SIZE, SECONDARY_GRID_SIZE = 256, 400  # longer side of the blade, in pixels
PRIMARY_SIGMAS, SECONDARY_SIGMAS = (1.0, 2.0), (1.25,)  # in pixels of those grids
NOISE_FLOOR = 0.2  # least ridge response that counts as texture, in grey levels
MIN_MIDVEIN_CONTRAST = 2.5  # median response on the midvein / mean response in the blade
MIN_MIDVEIN_CENTRALITY = 0.6  # a path with less follows the blurred margin
MAX_PRIMARY_OFFSET = 0.05  # of a lateral primary's origin from the base, in midvein lengths
MIN_PRIMARY_WEIGHT = 0.35  # response of a lateral primary / response of the midvein
MIN_PRIMARY_EXCESS = 1.15  # response of a lateral primary / response of the secondaries
MIN_PRIMARY_SCORE = 8.0
MIN_SECONDARY_LENGTH_PX = 300  # a shorter blade does not resolve secondaries
MIN_SECONDARY_SCORE = 6.0
MIN_SECONDARY_CONTRAST = 3.0  # response on the secondaries / its 70th percentile in the blade
MIN_SECONDARY_WEIGHT = 0.6  # of the strong secondaries; weaker branches are intersecondaries
MAX_SECONDARY_SINUOSITY = 1.1  # arc / chord of its first half; a path through noise exceeds it
MIN_SECONDARY_COUNT = 4
MIN_NETWORK_LENGTH_PX = 800  # a shorter blade does not resolve the finer veins
NETWORK_SIGMA_PX, NETWORK_REFERENCE_LENGTH_PX = 0.6, 1000  # sigma grows with longer blades
NETWORK_THRESHOLD = 0.15  # of the 90th percentile of the response
MIN_NETWORK_SKEWNESS = 0.12  # thin dark lines skew the fine detail; noise and shading do not
MIN_VEIN_SPACING = 6.5  # 1 / density, in sigmas; closer veins merge
MIN_FRAGMENT_AREA_PX, MIN_AREOLE_AREA_PX = 10, 4
MIN_AREOLE_COUNT = 100
MIN_HALFTONE_EXCESS = 60  # spectral power / its local geometric mean
MIN_HALFTONE_FREQUENCY = 0.08  # cycles per pixel


class VeinFramework(StrEnum):
    """The arrangement of the primary veins."""

    PINNATE = "pinnate"
    PALMATE = "palmate"


@dataclass(frozen=True, eq=False)
class Venation:
    """The veins of one leaf. A value that the image does not resolve is NaN or None.

    Attributes
    ----------
    framework, secondary_count, secondary_angle, density, areole_area
        See docs/measurements.md.
    midvein : complex (n_points,), from base to apex; straight if no vein is visible
    primary_mask, secondary_mask, finer_mask : bool (height, width), centre lines
    """

    midvein: np.ndarray
    primary_mask: np.ndarray
    secondary_mask: np.ndarray
    finer_mask: np.ndarray
    framework: VeinFramework | None = None
    secondary_count: int | None = None
    secondary_angle: float = np.nan
    density: float = np.nan
    areole_area: float = np.nan


def trace_veins(grey: np.ndarray, mask: np.ndarray, base: complex, apex: complex) -> Venation:
    """Trace the veins of a blade, whether they are darker or lighter than the tissue.

    Parameters
    ----------
    grey : uint8 (height, width)
    mask : bool (height, width), one connected blade
    base, apex : the ends of the midvein

    Returns
    -------
    Venation
    """
    length = max(cv2.boundingRect(mask.view(np.uint8))[2:])
    primaries, polarity = _trace_primaries(grey, mask, base, apex, PRIMARY_GRID_SIZE / length)
    empty = np.zeros_like(mask)
    primary_mask = _draw_paths(primaries, mask) if polarity else empty
    if not polarity or length < MIN_SECONDARY_LENGTH_PX:
        return Venation(primaries[0], primary_mask, empty, empty)

    scale = SECONDARY_GRID_SIZE / length
    secondaries, angles = _trace_secondaries(grey, mask, primaries, polarity, scale)
    finer_mask, density, areole_area = empty, np.nan, np.nan
    if polarity > 0 and length >= MIN_NETWORK_LENGTH_PX:
        finer_mask, density, areole_area = _measure_network(grey, mask, length)
    return Venation(
        midvein=primaries[0],
        primary_mask=primary_mask,
        secondary_mask=_draw_paths(secondaries, mask) & ~primary_mask,
        finer_mask=finer_mask,
        framework=VeinFramework.PALMATE if len(primaries) > 1 else VeinFramework.PINNATE,
        secondary_count=len(angles) or None,
        secondary_angle=float(np.median(angles)) if angles else np.nan,
        density=density,
        areole_area=areole_area,
    )


def _scale_points(points: np.ndarray, scale: float) -> np.ndarray:
    """Map pixel centres to an image that was resized by `scale`."""
    return (points + 0.5 + 0.5j) * scale - 0.5 - 0.5j


def sample_image(image: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the pixel of `image` (height, width) nearest to each of `points` (n_points,)."""
    return ndimage.map_coordinates(image, [points.imag, points.real], order=0, mode="nearest")


def _smooth_path(path: np.ndarray, sigma: float = 2) -> np.ndarray:
    """Remove the pixel steps of a path without moving its ends."""
    chord = np.linspace(path[0], path[-1], len(path))
    smoothed = chord + ndimage.gaussian_filter1d(path - chord, sigma, mode="nearest")
    smoothed[[0, -1]] = path[[0, -1]]
    return smoothed


def _draw_paths(paths: list[np.ndarray], mask: np.ndarray, thickness: int = 1) -> np.ndarray:
    canvas = np.zeros(mask.shape, np.uint8)
    vertices = [np.rint(np.c_[path.real, path.imag]).astype(np.int32) for path in paths]
    return cv2.polylines(canvas, vertices, False, (1,), thickness).astype(bool) & mask


def _resample_blade(
    grey: np.ndarray, mask: np.ndarray, scale: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the resized image, its background filled with tissue, and each pixel's depth."""
    method = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    image, coverage = (
        cv2.resize(layer.astype(np.float32), None, fx=scale, fy=scale, interpolation=method)
        for layer in (grey, mask)
    )
    padded = np.pad(coverage > 0.25, 1).view(np.uint8)
    depth = cv2.distanceTransform(padded, cv2.DIST_L2, 5)[1:-1, 1:-1]
    weight = (depth > 2).astype(np.float32)
    tissue = cv2.blur(image * weight, (15, 15)) / np.maximum(cv2.blur(weight, (15, 15)), 1e-3)
    return np.where(depth > 2, image, tissue), depth


def _compute_ridge_response(image: np.ndarray, sigmas: tuple[float, ...]) -> np.ndarray:
    """Return the scale-normalised Hessian response to dark lines, maximised over `sigmas`.

    This is the measure of `skimage.filters.sato`, computed with OpenCV's faster filters.
    """
    response = np.zeros_like(image)
    for sigma in sigmas:
        smoothed = cv2.GaussianBlur(image, (0, 0), sigma)
        xx, yy = (cv2.Sobel(smoothed, cv2.CV_32F, dx, 2 - dx, ksize=1) for dx in (2, 0))
        xy = cv2.Sobel(smoothed, cv2.CV_32F, 1, 1, ksize=3, scale=0.25)
        eigenvalue = (xx + yy) / 2 + np.sqrt(((xx - yy) / 2) ** 2 + xy**2)
        response = np.maximum(response, sigma**2 * eigenvalue)
    return response


def _trace_primaries(
    grey: np.ndarray, mask: np.ndarray, base: complex, apex: complex, scale: float
) -> tuple[list[np.ndarray], int]:
    """Return the primaries, midvein first, and their polarity: 1 dark, -1 light, 0 invisible."""
    image, depth = _resample_blade(grey, mask, scale)
    ends = _scale_points(np.array([base, apex]), scale)
    start, end = np.clip(np.rint(np.c_[ends.imag, ends.real]), 0, np.subtract(depth.shape, 1))
    centrality = np.sqrt(depth / np.maximum(depth.max(axis=1, keepdims=True), 1))
    candidates = []
    for polarity in (1, -1):
        response = _compute_ridge_response(polarity * image, PRIMARY_SIGMAS) * (depth > 2)
        noise = max(response.sum() / np.count_nonzero(depth), NOISE_FLOOR)
        cost = 1 / ((0.5 + response / noise) * centrality + 1e-3)
        path = find_shortest_path(cost, start.astype(int), end.astype(int)) @ [1j, 1]
        is_central = np.median(sample_image(centrality, path)) > MIN_MIDVEIN_CENTRALITY
        strength = is_central * np.median(sample_image(response, path))
        candidates.append((strength, noise, polarity, path, response))
    strength, noise, polarity, midvein, response = max(candidates, key=lambda row: row[0])
    if strength < MIN_MIDVEIN_CONTRAST * noise:
        return [np.linspace(base, apex, PRIMARY_GRID_SIZE)], 0

    # Lateral primaries leave the base and are comparable in weight to the midvein's basal half.
    response /= np.median(sample_image(response, midvein[: len(midvein) // 2 + 1])) + NOISE_FLOOR
    middle = midvein[len(midvein) // 5 : 3 * len(midvein) // 5 + 1]
    flanks = sample_image(response, np.r_[middle - 8, middle + 8])  # these cross the secondaries
    min_weight = max(MIN_PRIMARY_WEIGHT, MIN_PRIMARY_EXCESS * np.quantile(flanks, 0.98))
    origin = midvein[: int(MAX_PRIMARY_OFFSET * len(midvein)) + 1]
    blade = depth > 0
    passable = blade & ~_draw_paths([midvein[min(2 * len(origin), len(midvein) - 1) :]], blade, 7)
    gains = np.minimum(response / min_weight, 2) - 1
    gains[_draw_paths([midvein], blade, 7)] = 0
    laterals = _trace_branches(response, gains, passable, origin, MIN_PRIMARY_SCORE)
    offsets = [(path[-1] - midvein[0]) / (midvein[-1] - midvein[0]) for path in laterals]
    sides = {offset.imag > 0 for offset in offsets if abs(offset) > 0.25}
    paths = [midvein, *laterals] if len(sides) == 2 else [midvein]
    return [_scale_points(_smooth_path(path), 1 / scale) for path in paths], polarity


def _trace_secondaries(
    grey: np.ndarray, mask: np.ndarray, primaries: list[np.ndarray], polarity: int, scale: float
) -> tuple[list[np.ndarray], list[float]]:
    """Return the secondaries with their forks, and the angles of those on the midvein."""
    image, depth = _resample_blade(grey, mask, scale)
    blade = depth > 0
    response = _compute_ridge_response(polarity * image, SECONDARY_SIGMAS) * (depth > 4)
    # The 99th percentile sets the scale where veins cover less than a tenth of a smooth blade.
    response /= max(*np.quantile(response[blade], [0.9, 0.99]) / [1, 4], NOISE_FLOOR)
    primaries = [_scale_points(path, scale) for path in primaries]
    gains = np.minimum(response, 2) - 1
    primary_band = _draw_paths(primaries, blade, 7)
    gains[primary_band] = 0
    lateral_band = _draw_paths(primaries[1:], blade, 5)
    branches = []
    for path in _trace_branches(response, gains, blade, primaries[0], MIN_SECONDARY_SCORE):
        # A path that follows a lateral primary, rather than crosses it, starts where it leaves.
        overlap = np.flatnonzero(sample_image(lateral_band, path))
        branches.append(path[overlap[-1] :] if len(overlap) > 15 else path)
    if not branches:
        return [], []
    weights = np.array([np.median(sample_image(response, path)) for path in branches])
    strong_weight = np.quantile(weights[:10], 0.5)  # branches are in order of decreasing score
    texture = np.quantile(response[blade & ~primary_band], 0.7)
    if strong_weight < MIN_SECONDARY_CONTRAST * texture:
        return [], []
    branches = list(compress(branches, weights >= MIN_SECONDARY_WEIGHT * strong_weight))

    midvein, angles = primaries[0], []
    for path in branches:
        distances = abs(path[:, None] - midvein)
        offsets, index = distances.min(axis=1), int(distances[0].argmin())
        # A costal secondary starts on the midvein and runs at least halfway to the margin.
        if offsets[0] < 5 and offsets.max() > sample_image(depth, path)[offsets.argmax()]:
            near, far = (int(np.argmax(offsets >= part * offsets.max())) for part in (0.1, 0.5))
            stem = _smooth_path(path[: max(far, 1) + 1])
            if abs(np.diff(stem)).sum() > MAX_SECONDARY_SINUOSITY * abs(stem[-1] - stem[0]):
                continue
            tangent = midvein[min(index + 12, len(midvein) - 1)] - midvein[max(index - 12, 0)]
            angles.append(abs(float(np.angle((path[far] - path[near]) / tangent, deg=True))))
    paths = [_scale_points(_smooth_path(path), 1 / scale) for path in branches]
    return paths, angles if len(angles) >= MIN_SECONDARY_COUNT else []


def _trace_branches(
    response: np.ndarray,
    gains: np.ndarray,
    passable: np.ndarray,
    root: np.ndarray,
    min_score: float,
) -> list[np.ndarray]:
    """Return the branches of the shortest-path tree from `root` that score above `min_score`.

    A branch's score is the sum of `gains` over its pixels that are clear of better branches.
    """
    sources, width = _draw_paths([root], np.ones_like(passable)), passable.shape[1]
    costs = np.where(passable | sources, (0.1 + np.minimum(response, 3)) ** -2, np.inf)
    tree = build_path_tree(costs, np.flatnonzero(sources))
    parents, (scores, successors) = tree.parents, tree.find_best_paths(gains)

    # A branch starts beside a source, or where its parent's best path continues elsewhere.
    origins = np.flatnonzero((scores > min_score) & (successors >= 0) & (parents >= 0))
    origins = origins[(successors[parents[origins]] != origins) | sources.flat[parents[origins]]]
    accepted, uncovered, branches = sources.flatten(), passable.copy(), []
    for origin in origins[np.argsort(-scores[origins], kind="stable")]:
        pixels = [origin]
        while successors[pixels[-1]] >= 0:
            pixels.append(successors[pixels[-1]])
        while not accepted[pixels[0]]:
            pixels.insert(0, parents[pixels[0]])
        rows, columns = np.divmod(pixels, width)
        if gains[rows, columns] @ uncovered[rows, columns] > min_score:
            accepted[pixels] = True
            branches.append(columns + 1j * rows)
            uncovered &= ~_draw_paths(branches[-1:], passable, 7)
    return branches


def _remove_halftone(image: np.ndarray) -> np.ndarray:
    """Suppress the isolated spectral peaks of a printed screen."""
    shape = [fft.next_fast_len(side, real=True) for side in image.shape]
    spectrum = fft.rfft2(image - image.mean(), shape)
    power = cv2.blur(abs(spectrum) ** 2, (3, 3)) + 1e-6
    excess = power / np.exp(cv2.blur(np.log(power), (41, 41)))
    frequency = np.hypot(fft.fftfreq(shape[0])[:, None], fft.rfftfreq(shape[1]))
    peaks = (excess > MIN_HALFTONE_EXCESS) & (frequency > MIN_HALFTONE_FREQUENCY)
    neighborhood = cv2.dilate(peaks.view(np.uint8), np.ones((31, 31), np.uint8)) > 0
    spectrum[neighborhood & (excess > 4)] = 0
    return fft.irfft2(spectrum, shape)[: image.shape[0], : image.shape[1]] + image.mean()


def _measure_skeleton_length(skeleton: np.ndarray) -> float:
    """Return the chain-code length, with Kulpa's correction for the bias of pixel steps."""
    corner, right = skeleton[:-1, :-1], skeleton[:-1, 1:]
    below, opposite = skeleton[1:, :-1], skeleton[1:, 1:]
    straight_count = np.count_nonzero(corner & right) + np.count_nonzero(corner & below)
    diagonal_count = np.count_nonzero((corner == opposite) & (right == below) & (corner != right))
    return 0.948 * float(straight_count + np.sqrt(2) * diagonal_count)


def _measure_network(
    grey: np.ndarray, mask: np.ndarray, length: int
) -> tuple[np.ndarray, float, float]:
    """Return the skeleton of all veins, its length per area, and the mean area of an areole."""
    image, depth = _resample_blade(grey, mask, 1)
    interior = depth > 4
    # The logarithm makes a vein's contrast independent of the stain of the tissue.
    image = np.log(np.maximum(_remove_halftone(image), 0) + 20)
    sigma = NETWORK_SIGMA_PX * max(1, length / NETWORK_REFERENCE_LENGTH_PX)
    detail = cv2.GaussianBlur(image, (0, 0), 2 * sigma) - cv2.GaussianBlur(image, (0, 0), sigma)
    if not interior.any():
        return interior, np.nan, np.nan
    low, median, high = np.quantile(detail[interior][::5], [0.1, 0.5, 0.9])
    if high + low - 2 * median <= MIN_NETWORK_SKEWNESS * (high - low) or high - low < 1e-3:
        return np.zeros_like(mask), np.nan, np.nan

    response = _compute_ridge_response(image, (sigma,))
    veins = interior & (response > NETWORK_THRESHOLD * np.quantile(response[interior][::5], 0.9))
    _, labels, stats, _ = cv2.connectedComponentsWithStats(veins.view(np.uint8))
    skeleton = skeletonize(veins & (stats[:, cv2.CC_STAT_AREA] >= MIN_FRAGMENT_AREA_PX)[labels])
    area = int(np.count_nonzero(interior))
    density = _measure_skeleton_length(skeleton) / area
    cells = cv2.connectedComponentsWithStats((~skeleton).view(np.uint8), connectivity=4)[2]
    # Label 0 is the skeleton, and label 1 is the region outside the network.
    areole_count = int(np.count_nonzero(cells[2:, cv2.CC_STAT_AREA] >= MIN_AREOLE_AREA_PX))
    if density * sigma * MIN_VEIN_SPACING > 1 or areole_count < MIN_AREOLE_COUNT:
        return skeleton, np.nan, np.nan
    return skeleton, density, area / areole_count
