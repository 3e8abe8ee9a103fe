"""Simulated fragments: a prepared leaf is torn, and the remaining part is prepared again."""

import cv2
import numpy as np
from PIL import Image, ImageOps
from scipy.ndimage import gaussian_filter1d

from leafkit.errors import InputError
from leafkit.preprocessing.loading import remove_background
from leafkit.preprocessing.normalization import composite_on_white
from leafkit.preprocessing.overrides import Override
from leafkit.preprocessing.pipeline import Leaf, plan_preparation, render_leaf

_MAX_ROUGHNESS = 0.05  # standard deviation of a tear from its line, as a fraction of the image side
_STRAIGHT_PROBABILITY = 0.25
_MAX_CELL_SIZE = 0.012  # of the grid on which a tear is drawn, as a fraction of the side
_SMOOTHING_RANGE = (0.002, 0.03)  # of the random walk along the tear, as fractions of the side
#: How often a fragment that includes the base is oriented correctly, as its petiole would allow.
_UPRIGHT_PROBABILITY = 0.6


def tear_leaf(leaf: Leaf, fraction: float, rng: np.random.Generator) -> Leaf:
    """Tear or cut a leaf at a random angle, and prepare the fragment like an unknown image.

    Parameters
    ----------
    leaf : Leaf
        Upright, as `load_leaf` returns it.
    fraction : float
        The fraction of the blade's area that remains, between 0 and 1.
    rng : numpy.random.Generator

    Returns
    -------
    Leaf
        The fragment, oriented from its own shape and enlarged to the resolution of `leaf`.
    """
    leaf = remove_background(leaf)
    assert leaf.mask is not None
    mask, side = tear_mask(leaf.mask, fraction, rng), max(leaf.mask.shape)
    has_base = mask[np.flatnonzero(leaf.mask.any(axis=1))[-1]].any()
    rotation = 0 if has_base and rng.random() < _UPRIGHT_PROBABILITY else None
    # The padding prevents the preparation from treating the fragment as already oriented.
    padding = side // 4
    pixels = composite_on_white(leaf.grey if leaf.colour is None else leaf.colour, mask.view("u1"))
    image = ImageOps.expand(Image.fromarray(pixels), padding, "white")
    plan = plan_preparation(image, Override(mask=np.pad(mask, padding), rotation=rotation))
    return render_leaf(image, plan, side, colour=leaf.colour is not None)


def tear_mask(mask: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Keep the part of a mask on one side of a straight or ragged line at a random angle.

    Parameters
    ----------
    mask : bool ndarray of shape (height, width)
    fraction : float
        The fraction of the area that remains, between 0 and 1.
    rng : numpy.random.Generator

    Returns
    -------
    bool ndarray of shape (height, width)
        The largest connected piece, so it is less than `fraction` if the tear detaches a lobe.
    """
    check_fraction(fraction)
    side, angle = max(mask.shape), rng.uniform(0, 2 * np.pi)
    # The tear is drawn on a coarser grid, because the margin of an enlarged image is coarse too.
    cell_size = max(1, side * _MAX_CELL_SIZE * rng.random())
    y, x = np.indices([int(length / cell_size) + 2 for length in mask.shape]) * cell_size
    across = x * np.cos(angle) + y * np.sin(angle)
    along = y * np.cos(angle) - x * np.sin(angle)
    smoothing = side * np.exp(rng.uniform(*np.log(_SMOOTHING_RANGE)))
    walk = gaussian_filter1d(rng.normal(size=int(np.ptp(along)) + 2).cumsum(), smoothing)
    roughness = rng.uniform(0, _MAX_ROUGHNESS) * (rng.random() > _STRAIGHT_PROBABILITY)
    across += roughness * side / walk.std() * walk[(along - along.min()).astype(int)]
    limit = np.quantile(cv2.resize(across, mask.shape[::-1])[mask], fraction)
    is_kept = cv2.resize((across <= limit).astype(np.float32), mask.shape[::-1]) >= 0.5
    _, labels, stats, _ = cv2.connectedComponentsWithStats((mask & is_kept).view(np.uint8))
    if len(stats) == 1:  # the mask is smaller than a cell
        return mask
    return np.equal(labels, 1 + stats[1:, cv2.CC_STAT_AREA].argmax())


def check_fraction(fraction: float) -> None:
    """Raise InputError unless `fraction` is a valid fraction of a blade's area.

    Parameters
    ----------
    fraction : float
    """
    if not 0 < fraction < 1:
        raise InputError(f"fragment must be a fraction between 0 and 1, got {fraction!r}")
