"""The fraction of each pixel that a leaf covers, for areas that do not depend on a threshold."""

import cv2
import numpy as np

EDGE_RADIUS_PX = 2  # by which the edge may move
COLOUR_WINDOW_PX = 11  # over which the colours of tissue and background are averaged
MIN_EDGE_CONTRAST = 20  # grey levels
MIN_EDGE_SIGNAL_TO_NOISE = 2.5  # contrast / standard deviation of the two colours
MASK_SIGMA_PX = 1.0  # removes the pixel steps of an edge that is kept
MAX_HOLE_COVERAGE = 0.12  # a hole shows the background; a pale spot only approaches its colour
MAX_OPAQUE_HOLE_COUNT = 100  # more holes are the areoles of a cleared leaf


def estimate_coverage(pixels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Unmix the pixels near the edge of `mask` into tissue and background, and open its holes.

    The edge of a blurred step lies halfway between the colours on its sides, at any resolution.
    Where those colours are too similar or too variable, the edge of `mask` is kept.

    Parameters
    ----------
    pixels : uint8 (height, width) or (height, width, 3)
    mask : bool (height, width), the leaf; its small holes may be filled

    Returns
    -------
    float32 (height, width), from 0 to 1
    """
    colours = np.atleast_3d(pixels).astype(np.float32)
    tissue = (mask & ~_find_holes(colours, mask)).view(np.uint8)
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * EDGE_RADIUS_PX + 1,) * 2)
    inner, outer = cv2.erode(tissue, kernel), cv2.dilate(tissue, kernel)
    band, window = np.nonzero(outer > inner), (COLOUR_WINDOW_PX,) * 2
    moments = np.dstack([colours, np.einsum("ijk,ijk->ij", colours, colours)])
    means, variance = [], 0
    for certain, likely in ((inner, tissue), (1 - outer, 1 - tissue)):
        weights = certain + np.float32(0.01) * likely  # a thin part has no certain pixels
        local = cv2.blur(moments * weights[..., None], window)[band]
        local /= cv2.blur(weights, window)[band][:, None]
        means.append(local[:, :-1])
        variance = variance + local[:, -1] - (local[:, :-1] ** 2).sum(axis=1)
    difference = means[0] - means[1]
    contrast = (difference**2).sum(axis=1)
    fraction = ((colours[band] - means[1]) * difference).sum(axis=1) / np.maximum(contrast, 1)
    min_contrast = colours.shape[2] * MIN_EDGE_CONTRAST**2
    is_reliable = contrast > np.maximum(min_contrast, MIN_EDGE_SIGNAL_TO_NOISE**2 * variance)
    coverage = tissue.astype(np.float32)
    smoothed = cv2.GaussianBlur(coverage, kernel.shape, MASK_SIGMA_PX)
    coverage[band] = np.where(is_reliable, fraction.clip(0, 1), smoothed[band])
    return coverage


def _find_holes(colours: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the regions of an opaque leaf that have the colour of its surroundings."""
    near, far = (cv2.dilate(mask.view(np.uint8), np.ones((side, side))) for side in (7, 21))
    if not mask.any() or not (surroundings := far > near).any():
        return np.zeros_like(mask)
    background = np.median(colours[surroundings], axis=0)
    offsets = colours - background
    distance = np.sqrt(np.einsum("ijk,ijk->ij", offsets, offsets) / colours.shape[2])
    low, contrast = np.quantile(distance[mask][::5], [0.2, 0.5])
    if low < max(2 * MIN_EDGE_CONTRAST, contrast / 2):
        return np.zeros_like(mask)
    _, labels = cv2.connectedComponents((distance < contrast / 2).view(np.uint8), connectivity=4)
    cores = np.unique(labels[mask & (distance < MAX_HOLE_COVERAGE * contrast)])
    enclosed = np.setdiff1d(cores, labels[surroundings])
    return np.isin(labels, enclosed if len(enclosed) <= MAX_OPAQUE_HOLE_COUNT else [])
