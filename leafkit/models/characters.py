"""The method `characters`: named leaf characters, which a botanist can check on the specimen."""

import json
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, Self

import cv2
import numpy as np

from leafkit._cache import Arrays, compute_key, get_or_compute
from leafkit.errors import ImageError
from leafkit.features.morphometrics import (
    LeafGeometry,
    LeafMeasurements,
    compute_character_vector,
    measure_leaf,
)
from leafkit.features.venation import VeinFramework
from leafkit.models.classifiers import BalancedRidge
from leafkit.models.encoder import Encoder
from leafkit.models.method import Method
from leafkit.preprocessing.loading import remove_background
from leafkit.preprocessing.pipeline import Leaf

_MASK_NAMES = [field.name for field in fields(LeafGeometry) if field.name.endswith("_mask")]


class CharacterEncoder(Encoder):
    """Encode a leaf as its standardised characters; see `CHARACTER_NAMES`.

    A character that the image does not resolve is imputed with its training mean. One that is
    constant or never resolved in training is always 0.

    Parameters
    ----------
    n_jobs : int, optional
        The number of threads.

    Attributes
    ----------
    mean_, scale_ : float32 ndarray of shape (n_characters,)
        Each character's mean and standard deviation over the training leaves that resolve it.
    """

    def __init__(self, *, n_jobs: int | None = None) -> None:
        self.n_jobs = n_jobs

    def sample(self, leaf: Leaf, n_images: int) -> np.ndarray:
        """Return the characters of `leaf`; `n_images` is ignored."""
        return measure_characters(leaf)

    def learn(self, samples: Sequence[np.ndarray], labels: np.ndarray | None) -> Self:
        """Learn `mean_` and `scale_`; `labels` is ignored."""
        values = np.ma.masked_invalid(np.array(samples, np.float64))
        self.mean_ = values.mean(axis=0).filled(0).astype(np.float32)
        self.scale_ = values.std(axis=0).filled(0).astype(np.float32)
        return self

    def encode(self, leaf: Leaf) -> np.ndarray:
        """Return the standard score of each character of `leaf`."""
        deviations = np.nan_to_num(measure_characters(leaf) - self.mean_)
        return deviations / np.where(self.scale_ > 0, self.scale_, np.inf)


def make_characters_method() -> Method:
    """Return the method `characters`."""
    return Method("characters", CharacterEncoder(), BalancedRidge())


def measure_blade(leaf: Leaf) -> LeafMeasurements:
    """Call `measure_leaf` on a leaf, segmenting it if it was not prepared. It is cached on disk.

    Parameters
    ----------
    leaf : Leaf

    Returns
    -------
    LeafMeasurements

    Raises
    ------
    ImageError
        If the blade is too small to measure.
    """
    key = compute_key(_compute_measurements, leaf.grey, leaf.mask)
    return _deserialize_measurements(get_or_compute(key, lambda: _compute_measurements(leaf)))


def measure_characters(leaf: Leaf) -> np.ndarray:
    """Return the character vector of a leaf. It is cached on disk, so that all splits share it.

    Parameters
    ----------
    leaf : Leaf

    Returns
    -------
    float32 ndarray of shape (n_characters,)
        NaN where a character is unresolved.
    """
    key = compute_key(_compute_characters, leaf.grey, leaf.mask)
    return get_or_compute(key, lambda: _compute_characters(leaf))["characters"]


def _compute_characters(leaf: Leaf) -> Arrays:
    return {"characters": compute_character_vector(measure_blade(leaf))}


def _compute_measurements(leaf: Leaf) -> Arrays:
    """Serialise `measure_leaf`: its scalars as JSON, and its masks as the bit planes of a PNG."""
    leaf = remove_background(leaf)
    assert leaf.mask is not None
    try:
        scalars = dict(vars(measure_leaf(leaf.grey, leaf.mask)))
    except ValueError as error:
        raise ImageError(f"cannot measure the leaf: {error}") from error
    arrays = dict(vars(scalars.pop("geometry")))
    bits = [arrays.pop(name).view(np.uint8) << bit for bit, name in enumerate(_MASK_NAMES)]
    planes = np.bitwise_or.reduce(bits)
    text = json.dumps(scalars, default=np.generic.item)
    return arrays | {"scalars": np.array(text), "masks": cv2.imencode(".png", planes)[1]}


def _deserialize_measurements(entry: Arrays) -> LeafMeasurements:
    arrays = dict(entry)
    scalars = json.loads(arrays.pop("scalars").item())
    planes: Any = cv2.imdecode(arrays.pop("masks"), cv2.IMREAD_GRAYSCALE)
    masks = {name: (planes & 1 << bit) > 0 for bit, name in enumerate(_MASK_NAMES)}
    if framework := scalars["vein_framework"]:
        scalars["vein_framework"] = VeinFramework(framework)
    return LeafMeasurements(**scalars, geometry=LeafGeometry(**arrays, **masks))
