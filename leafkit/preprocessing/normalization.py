"""Photometric normalisation: colour conversion, radiograph detection, contrast and background."""

import cv2
import numpy as np

from leafkit.preprocessing.geometry import compute_quantile, erode_mask

STRETCH_MIN, STRETCH_MAX = 20, 225  # bounds of the stretched grey levels
TARGET_CONTRAST = 150  # grey levels between the blade's 1st and 99th percentiles
MAX_GAIN = 4.0  # a higher gain mostly amplifies noise
RADIOGRAPH_MAX_LEVEL = 70  # grey level of the background
RADIOGRAPH_MAX_CHROMA = 10  # range of the mean R, G and B values
RADIOGRAPH_MAX_TEXTURE = 2  # 40th percentile of the background's residual, in grey levels


def to_grey(image: np.ndarray) -> np.ndarray:
    """Convert a grey or RGB `image` to shape (height, width)."""
    return image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def to_rgb(image: np.ndarray) -> np.ndarray:
    """Convert a grey or RGB `image` to shape (height, width, 3)."""
    return image if image.ndim == 3 else cv2.cvtColor(image, cv2.COLOR_GRAY2RGB)


def compute_mean_colour(image: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
    """Return the mean (R, G, B) of a grey or RGB `image` within `mask`; zeros if it is empty."""
    return np.array(cv2.mean(to_rgb(image), mask)[:3])


def has_radiograph_colours(image: np.ndarray, background: np.ndarray, mask: np.ndarray) -> bool:
    """Test for a bright, neutral leaf on a smooth, neutral, near-black `background`.

    Dark rock is textured or tinted. A radiograph must also satisfy `has_bright_veins`.
    """
    background_colour = compute_mean_colour(background, 1 - mask)
    if background_colour.max() >= RADIOGRAPH_MAX_LEVEL or mask.all():
        return False
    leaf_colour = compute_mean_colour(image, mask)
    chroma = max(np.ptp(background_colour), np.ptp(leaf_colour - background_colour))
    texture = compute_quantile(to_grey(cv2.absdiff(image, background)), 1 - mask, 0.4)
    is_plain = chroma < RADIOGRAPH_MAX_CHROMA and texture <= RADIOGRAPH_MAX_TEXTURE
    return bool(is_plain and leaf_colour.mean() > background_colour.mean())


def has_bright_veins(grey: np.ndarray, mask: np.ndarray) -> bool:
    """Test whether the bright tail of the high-pass response within `mask` exceeds the dark one.

    Returns True for a needle, which has no interior that could show dark veins.
    """
    detail = cv2.subtract(grey, cv2.medianBlur(grey, 7), dtype=cv2.CV_16S)[erode_mask(mask, 4) > 0]
    return not detail.size or bool(np.quantile(detail, [0.02, 0.98]).sum() > 0)


def stretch_contrast(grey: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Stretch the grey levels within `mask` to `TARGET_CONTRAST`; never reduce the contrast."""
    low, high = compute_quantile(grey, mask, 0.01), compute_quantile(grey, mask, 0.99)
    if (gain := min(MAX_GAIN, TARGET_CONTRAST / max(high - low, 1))) <= 1:
        return grey
    radius = gain * (high - low) / 2
    mid = np.clip((low + high) / 2, min(low, STRETCH_MIN) + radius, max(high, STRETCH_MAX) - radius)
    knots = {0: 0, 255: 255, low: mid - radius, high: mid + radius}
    lookup_table = np.interp(np.arange(256), *zip(*sorted(knots.items()), strict=True))
    return cv2.LUT(grey, lookup_table.round().astype(np.uint8))


def composite_on_white(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Set the pixels outside `mask` to white, anti-aliasing the mask's outermost pixels.

    Parameters
    ----------
    image : uint8 ndarray of shape (height, width) or (height, width, 3)
    mask : uint8 ndarray of shape (height, width)

    Returns
    -------
    uint8 ndarray with the shape of `image`
    """
    alpha = cv2.GaussianBlur(mask * np.uint8(255), (3, 3), 0.7) * mask
    alpha = to_rgb(alpha) if image.ndim == 3 else alpha
    return np.invert(cv2.multiply(~image, alpha, scale=1 / 255))
