"""The base class of encoders, which turn one image into one feature vector."""

from collections.abc import Callable, Sequence
from copy import copy
from numbers import Integral
from typing import Any, ClassVar, Self

import cv2
import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags, TransformerTags
from sklearn.utils.validation import check_is_fitted

from leafkit._parallel import map_parallel
from leafkit.errors import InputError
from leafkit.models.attribution import Attribution
from leafkit.models.classifiers import FittedStateMixin
from leafkit.preprocessing.pipeline import Leaf

#: The side, in pixels, of the images in a `LeafSequence` that is converted to an array.
PIXEL_ROW_SIDE = 32

#: Maps a feature vector to the gradient of one class's score at that vector.
type Gradient = Callable[[np.ndarray], np.ndarray]
#: Maps the gradient of one class's score to its attribution on one image.
type Attributor = Callable[[Gradient], Attribution]


class Encoder(FittedStateMixin, TransformerMixin, BaseEstimator):
    """A scikit-learn transformer from images to vectors that processes one image at a time.

    A subclass implements `encode`, and also `sample` and `learn` if it has fitted state.
    `evaluate` calls these three methods through its cache.

    Attributes
    ----------
    learns : bool
        Whether the encoder has fitted state. If not, all splits share one set of features.
    supervised : bool
        Whether `learn` reads the labels.
    needs_colour : bool
        Whether `encode` reads `Leaf.colour`.
    reported : tuple of str
        The names of fitted scalar attributes that a result reports.
    """

    learns: ClassVar[bool] = True
    supervised: ClassVar[bool] = False
    needs_colour: ClassVar[bool] = False
    reported: ClassVar[tuple[str, ...]] = ()
    n_jobs: int | None = None

    @property
    def explains(self) -> bool:
        """Whether the encoder implements `prepare_attribution`."""
        return type(self).prepare_attribution is not Encoder.prepare_attribution

    def check_parameters(self) -> None:
        """Raise InputError for an invalid parameter. It is called before any image is read."""

    def sample(self, leaf: Leaf, n_images: int) -> np.ndarray:
        """Extract the data that `learn` needs from one training image.

        Parameters
        ----------
        leaf : Leaf
            The training image.
        n_images : int
            The number of training images, among which a sample budget is divided.

        Returns
        -------
        ndarray
        """
        raise NotImplementedError

    def learn(self, samples: Sequence[np.ndarray], labels: np.ndarray | None) -> Self:
        """Set the fitted attributes: arrays or numbers whose names end with an underscore.

        Parameters
        ----------
        samples : sequence of ndarray
            The result of `sample` for each training image.
        labels : ndarray of shape (n_images,) or None
            The class of each training image.

        Returns
        -------
        self
        """
        raise NotImplementedError

    def encode(self, leaf: Leaf) -> np.ndarray:
        """Compute the feature vector of one image.

        Parameters
        ----------
        leaf : Leaf
            The image.

        Returns
        -------
        float32 ndarray of shape (n_features,)
        """
        raise NotImplementedError

    def encode_jointly(self, leaf: Leaf, encoders: Sequence[Self]) -> list[np.ndarray]:
        """Encode one image with several fits of this encoder, sharing any work that they can.

        Parameters
        ----------
        leaf : Leaf
            The image.
        encoders : sequence of Encoder
            They differ from this encoder only in their seed and fitted state.

        Returns
        -------
        list of ndarray
            The result of each one's `encode`.
        """
        return [encoder.encode(leaf) for encoder in encoders]

    def prepare_attribution(self, leaf: Leaf) -> Attributor:
        """Do the work that the heat maps of all classes on one image share.

        Parameters
        ----------
        leaf : Leaf
            The image.

        Returns
        -------
        callable
            Maps the `gradient` of `attribute` to an `Attribution`.
        """
        raise InputError(f"{type(self).__name__} cannot draw heat maps")

    def attribute(self, leaf: Leaf, gradient: Gradient, **options: Any) -> Attribution:
        """Distribute a class score over the patches of one image, for a heat map.

        Parameters
        ----------
        leaf : Leaf
            The image.
        gradient : callable
            Maps a feature vector to the gradient of the score at that vector.
        **options
            Further keywords of the encoder's `prepare_attribution`.

        Returns
        -------
        Attribution
        """
        return self.prepare_attribution(leaf, **options)(gradient)

    def fit(self, X: Sequence[Any], y: Any = None) -> Self:
        """Call `sample` on each image, and `learn` on the results.

        Parameters
        ----------
        X : sequence of Leaf or of ndarray of shape (height, width)
            The training images. Arrays are grey: uint8, or float in [0, 1].
        y : array-like of shape (n_images,), optional
            The class of each image.

        Returns
        -------
        self
        """
        self.check_parameters()
        if self.learns:
            to_sequence(X).fit_encoder(self, None if y is None else np.asarray(y))
        return self

    def transform(self, X: Sequence[Any]) -> np.ndarray:
        """Call `encode` on each image.

        Parameters
        ----------
        X : sequence of Leaf or of ndarray of shape (height, width)
            The images, as in `fit`.

        Returns
        -------
        float32 ndarray of shape (n_images, n_features)
        """
        check_is_fitted(self)
        return to_sequence(X).apply_encoder(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = self.learns
        tags.target_tags.required = self.supervised
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        tags.transformer_tags = TransformerTags(preserves_dtype=["float32"])
        return tags


class LeafSequence(Sequence):
    """What a transformer receives: a sequence of `Leaf` that also converts to a pixel matrix.

    `np.asarray`, which scikit-learn's own transformers call, gives a row for each leaf: its grey
    image, centred on a white square and resized to 32 x 32, as 1,024 float32 values in [0, 1].

    Parameters
    ----------
    items : sequence of Leaf or of ndarray of shape (height, width)
    """

    def __init__(self, items: Sequence[Any]) -> None:
        self.items = list(items)

    def __len__(self) -> int:
        return len(self.items)

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the pixel matrix."""
        return len(self), PIXEL_ROW_SIDE**2

    def __getitem__(self, index: Any) -> Any:
        """Return a `Leaf` for an integer, a sequence for rows, and pixels for rows and columns."""
        if isinstance(index, Integral):
            return self.load_item(self.items[int(index)])
        if isinstance(index, tuple) and index[-1] is not Ellipsis:
            return np.asarray(self)[index]
        subset = copy(self)
        subset.items = [self.items[row] for row in np.arange(len(self))[index]]
        return subset

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array([_compute_pixel_row(leaf) for leaf in self], dtype)

    def load_item(self, item: Any) -> Leaf:
        """Return the `Leaf` for one of `items`."""
        return _to_leaf(item)

    def fit_encoder(self, encoder: Encoder, labels: np.ndarray | None) -> None:
        """Fit `encoder` to these leaves and their `labels`, in place."""

        def sample_item(item: Any) -> np.ndarray:
            return encoder.sample(self.load_item(item), len(self))

        encoder.learn(map_parallel(sample_item, self.items, jobs=encoder.n_jobs), labels)

    def apply_encoder(self, encoder: Encoder) -> np.ndarray:
        """Return the (n_leaves, n_features) features of the fitted `encoder`."""

        def encode_item(item: Any) -> np.ndarray:
            return encoder.encode(self.load_item(item))

        return np.stack(map_parallel(encode_item, self.items, jobs=encoder.n_jobs))


def to_sequence(images: Sequence[Any]) -> LeafSequence:
    """Wrap `images` in a `LeafSequence`, unless they are one.

    Parameters
    ----------
    images : sequence of Leaf or of ndarray of shape (height, width)

    Returns
    -------
    LeafSequence
    """
    return images if isinstance(images, LeafSequence) else LeafSequence(images)


def _compute_pixel_row(leaf: Leaf) -> np.ndarray:
    margins = max(leaf.grey.shape) - np.array(leaf.grey.shape)
    square = np.pad(leaf.image, [(n // 2, n - n // 2) for n in margins], constant_values=1)
    return cv2.resize(square, (PIXEL_ROW_SIDE,) * 2, interpolation=cv2.INTER_AREA).ravel()


def _to_leaf(image: Leaf | np.ndarray) -> Leaf:
    """Wrap a grey array in a `Leaf`."""
    if isinstance(image, Leaf):
        return image
    image = np.asarray(image)
    if image.ndim == 2 and image.dtype == np.uint8:
        return Leaf(image)
    if image.ndim != 2 or not ((image >= 0) & (image <= 1)).all():
        received = f"{image.dtype} {image.shape}"
        raise InputError(f"image must be 2-D and grey, uint8 or float in [0, 1]; got {received}")
    return Leaf(np.rint(image * 255).astype(np.uint8))
