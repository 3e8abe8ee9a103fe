"""The methods of Deng et al. (2013): dense SIFT, a k-means codebook, a pyramid of word counts.

`BagOfWordsEncoder` is their baseline. `DifferenceEncoder` learns its codebook from discriminative
descriptors only, and `SaliencyClassifier` classifies its histograms without an SVM.

K-means and EM results go to the disk cache, keyed by their inputs, so encoders that differ only in
later steps (the assignment, the number of words, the random control) share that work.
"""

import zlib
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import compress
from numbers import Integral
from typing import Self

import numpy as np
from scipy.special import log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin

from leafkit._cache import Arrays, compute_key, get_or_compute
from leafkit._parallel import map_parallel
from leafkit.errors import InputError, UnsupportedError
from leafkit.features import visual_words
from leafkit.features.differences import DifferenceModel, score_centres
from leafkit.features.pooling import compute_cell_indices
from leafkit.features.sift import dense_sift
from leafkit.features.visual_words import compute_root_intersection, fit_kmeans, subsample_rows
from leafkit.models.classifiers import KernelSVM
from leafkit.models.encoder import Encoder
from leafkit.models.method import Method
from leafkit.preprocessing.pipeline import Leaf

#: Pixels between SIFT patches.
PATCH_STEP = 8
#: Training descriptors held in memory, and the limit on `n_words` and `n_centres`.
MAX_DESCRIPTORS, MAX_CENTRES = 1_000_000, 20_000
#: Descriptors for each centre, and iterations, of k-means for a codebook and for a class summary.
DESCRIPTORS_PER_WORD, CODEBOOK_ITERATIONS = 100, 8
DESCRIPTORS_PER_CENTRE, SUMMARY_ITERATIONS = 20, 4
#: The kernel widths tried, and the most training images used to choose among them.
WIDTHS, MAX_VALIDATION_IMAGES = (0.05, 0.07, 0.1, 0.14), 1500
#: Cells in a pyramid of one, two and three levels.
PYRAMID_CELL_COUNTS = (1, 5, 21)


@dataclass(eq=False, repr=False)
class BagOfWordsEncoder(Encoder):
    """Count visual words in a spatial pyramid. The words are k-means centres of all descriptors.

    Parameters
    ----------
    n_words : int
        Size of the codebook.
    assignment : {"kernel", "hard"}
        "hard" counts the nearest word; "kernel" divides each vote among nearby words.
    levels : {1, 2, 3}
        1 counts over the whole image; 2 adds 2x2 cells; 3 adds 4x4 cells.
    width : float, optional
        Width of the kernel in descriptor space. By default, chosen on the training images.
    random_state : int
    n_jobs : int, optional

    Attributes
    ----------
    words_ : ndarray of shape (n_words, 128)
    width_ : float
        The width used, or 0 for hard assignment.
    """

    supervised = True  # the labels choose the width

    n_words: int = 800
    _: KW_ONLY
    assignment: str = "kernel"
    levels: int = 3
    width: float | None = None
    random_state: int = 0
    n_jobs: int | None = None

    def sample(self, leaf: Leaf, n_images: int) -> np.ndarray:
        """Return float16 rows (n_sampled, 129): a descriptor, then its finest cell's index."""
        descriptors, cells = self._extract_descriptors(leaf)
        seed = zlib.crc32(leaf.grey.tobytes(), self.random_state)  # differs between images
        rows = subsample_rows(np.arange(len(cells)), -(-MAX_DESCRIPTORS // n_images), seed)
        return np.column_stack([descriptors[rows].astype("f2"), cells[rows].astype("f2")])

    def learn(self, samples: Sequence[np.ndarray], labels: np.ndarray | None) -> Self:
        """Learn `words_` and `width_` from one sample and one label for each training image."""
        if labels is None:
            raise InputError(f"{type(self).__name__} needs the training images' labels")
        self.words_ = self._learn_words([sample[:, :-1] for sample in samples], labels)
        if self.assignment == "hard":
            self.width_ = 0.0
        else:
            self.width_ = self.width or self._choose_width(samples, labels)
        return self

    def encode(self, leaf: Leaf) -> np.ndarray:
        """Return the pyramid histogram of one image, of shape (n_pyramid_cells * n_words,)."""
        return self.encode_jointly(leaf, [self])[0]

    def encode_jointly(self, leaf: Leaf, encoders: Sequence[Self]) -> list[np.ndarray]:
        """Return `encode(leaf)` of each of `encoders`, computing the descriptors once."""
        descriptors, cells = self._extract_descriptors(leaf)
        return [each._compute_histograms(descriptors, cells, [each.width_])[0] for each in encoders]

    def _learn_words(self, descriptors: Sequence[np.ndarray], labels: np.ndarray) -> np.ndarray:
        return self._fit_words(np.concatenate(descriptors), self.n_words, "the training images")

    def _fit_words(self, descriptors: np.ndarray, n_words: int, source: str) -> np.ndarray:
        """Cluster `descriptors` into `n_words` words. `source` names them in the error message."""
        sample = subsample_rows(descriptors, DESCRIPTORS_PER_WORD * n_words, self.random_state)
        words = _load_clusters(sample, n_words, CODEBOOK_ITERATIONS, self.random_state)["centres"]
        if len(words) < n_words:
            raise UnsupportedError(
                f"{n_words} words cannot be made from {len(words)} distinct descriptors of "
                f"{source}: use more images, a higher resolution or a smaller n_words"
            )
        return words

    def _choose_width(self, samples: Sequence[np.ndarray], labels: np.ndarray) -> float:
        """Return the one of `WIDTHS` with the least leave-one-out loss on the training images."""

        def encode_sample(row: int) -> list[np.ndarray]:
            return self._compute_histograms(samples[row][:, :-1], samples[row][:, -1], WIDTHS)

        def compute_loss(histograms: Sequence[np.ndarray]) -> float:
            X = np.stack(histograms)
            return _compute_leave_one_out_loss(compute_root_intersection(X, X), labels[rows])

        rows = subsample_rows(np.arange(len(samples)), MAX_VALIDATION_IMAGES, self.random_state)
        by_width = zip(*map_parallel(encode_sample, rows.tolist(), jobs=self.n_jobs), strict=True)
        return WIDTHS[np.argmin(map_parallel(compute_loss, list(by_width), jobs=self.n_jobs))]

    def _compute_histograms(
        self, descriptors: np.ndarray, cells: np.ndarray, widths: Sequence[float]
    ) -> list[np.ndarray]:
        """Return a pyramid histogram for each of `widths`, or just one for hard assignment."""
        arguments = descriptors, cells, self.words_, 4 ** (self.levels - 1)
        if self.assignment == "hard":
            return [visual_words.pool_sums(visual_words.count_hard_votes(*arguments), self.levels)]
        counts_by_width = visual_words.count_kernel_votes(*arguments, widths)
        return [visual_words.pool_sums(counts, self.levels) for counts in counts_by_width]

    def _extract_descriptors(self, leaf: Leaf) -> tuple[np.ndarray, np.ndarray]:
        """Return the SIFT descriptors, and the index of each one's finest pyramid cell."""
        descriptors, centers = dense_sift(leaf.grey, step=PATCH_STEP)
        return descriptors, compute_cell_indices(centers, leaf.grey.shape, 2 ** (self.levels - 1))

    def check_parameters(self) -> None:
        """Raise InputError for an invalid parameter."""
        _check_count("n_words", self.n_words)
        if self.assignment not in ("hard", "kernel"):
            raise InputError(f"assignment must be 'hard' or 'kernel', not {self.assignment!r}")
        if self.levels not in (1, 2, 3):
            raise InputError(f"levels must be 1, 2 or 3, not {self.levels!r}")
        if self.width is not None and not 1e-3 <= self.width <= 1e3:
            raise InputError(f"width must be from 0.001 to 1,000, or None, not {self.width}")


@dataclass(eq=False, repr=False, kw_only=True)
class DifferenceEncoder(BagOfWordsEncoder):
    """A bag of words whose codebook comes from the descriptors that `DifferenceModel` selects.

    Each class is summarised by k-means, and a descriptor is selected if its centre has `u` above
    `threshold`. As in the paper, two classes get half the words each, in the order of their
    names, and more than two pool their selections. Every descriptor of an image is still counted.

    Parameters
    ----------
    n_words, assignment, levels, width, random_state, n_jobs
        As in `BagOfWordsEncoder`.
    n_centres : int
        Number of k-means centres that summarise each class.
    threshold : float
    selection : {"model", "random"}
        "random" is a control that selects as many descriptors, at random.

    Attributes
    ----------
    selected_share_ : float
        Fraction of the summarised descriptors that was selected.
    centres_ : ndarray of shape (n, 128)
        The centres of both classes. This and the next four attributes are set only for two
        classes, and are not saved in model files.
    centre_labels_, u_ : ndarray of shape (n,)
        Class and `u` of each centre.
    evidence_ : ndarray of shape (2, n)
        `DifferenceModel.compute_evidence` of the centres.
    objective_ : ndarray
        `DifferenceModel.objective_` of the fit.
    """

    reported = ("selected_share_",)

    n_centres: int = 4000
    threshold: float = 0.9
    selection: str = "model"

    def summarize_classes(
        self, descriptors: Sequence[np.ndarray], labels: np.ndarray
    ) -> list[Arrays]:
        """Cluster a sample of each class's descriptors.

        Parameters
        ----------
        descriptors : sequence of ndarray of shape (n_descriptors, 128)
            One array for each image.
        labels : ndarray of shape (n_images,)

        Returns
        -------
        list of dict
            For each class in order of name: the sampled "descriptors", and their "centres" and
            "assignments" from `fit_kmeans`.
        """

        def summarize_class(name: str) -> Arrays:
            sample = np.concatenate(list(compress(descriptors, labels == name)))
            if not len(sample):
                raise UnsupportedError(f"the images of {name} are too small to hold a patch")
            count, seed = self.n_centres, self.random_state
            sample = subsample_rows(sample, DESCRIPTORS_PER_CENTRE * count, seed)
            return {"descriptors": sample} | _load_clusters(sample, count, SUMMARY_ITERATIONS, seed)

        if len(classes := np.unique(labels).tolist()) < 2:
            raise UnsupportedError("differences need training images of two classes or more")
        return map_parallel(summarize_class, classes, jobs=self.n_jobs)

    def select_descriptors(
        self, descriptors: Sequence[np.ndarray], labels: np.ndarray
    ) -> list[np.ndarray]:
        """Fit the difference model, and select the descriptors that words are learned from.

        Parameters
        ----------
        descriptors, labels
            As in `summarize_classes`.

        Returns
        -------
        list of ndarray of shape (n_selected, 128)
            One array for each class, in order of name.
        """
        summaries = self.summarize_classes(descriptors, labels)
        centres = [summary["centres"] for summary in summaries]
        model = DifferenceModel(random_state=self.random_state)
        key = compute_key(score_centres, centres, model)
        fit = get_or_compute(key, lambda: score_centres(centres, model, jobs=self.n_jobs))
        centre_labels = np.repeat(np.unique(labels), list(map(len, centres)))
        if len(centres) == 2:
            self.centres_, self.centre_labels_ = np.vstack(centres), centre_labels.astype(str)
            self.u_, self.evidence_, self.objective_ = fit["u"], fit["evidence"], fit["objective"]
        rng, masks, selected = np.random.default_rng(self.random_state), [], []
        for name, summary in zip(np.unique(labels), summaries, strict=True):
            mask = fit["u"][centre_labels == name][summary["assignments"]] > self.threshold
            masks.append(rng.permutation(mask) if self.selection == "random" else mask)
            selected.append(summary["descriptors"][masks[-1]])
        self.selected_share_ = float(np.concatenate(masks).mean())
        if not self.selected_share_:
            raise UnsupportedError(
                f"no descriptor is discriminative: the largest u is {fit['u'].max():.3g}, "
                f"and the threshold is {self.threshold:g}. Lower it, or use bag-of-words"
            )
        return selected

    def _learn_words(self, descriptors: Sequence[np.ndarray], labels: np.ndarray) -> np.ndarray:
        selected, rule = self.select_descriptors(descriptors, labels), f"u above {self.threshold:g}"
        if len(selected) > 2:
            return self._fit_words(np.vstack(selected), self.n_words, f"the classes with {rule}")
        sizes = (self.n_words // 2, self.n_words - self.n_words // 2)
        sources = [f"{name} with {rule}" for name in np.unique(labels)]
        return np.vstack(list(map(self._fit_words, selected, sizes, sources, strict=True)))

    def check_parameters(self) -> None:
        """Raise InputError for an invalid parameter."""
        super().check_parameters()
        _check_count("n_centres", self.n_centres)
        if self.selection not in ("model", "random"):
            raise InputError(f"selection must be 'model' or 'random', not {self.selection!r}")
        if not 0 <= self.threshold < 1:
            raise InputError(f"threshold must be at least 0 and below 1, not {self.threshold}")


@dataclass(eq=False, repr=False)
class SaliencyClassifier(ClassifierMixin, BaseEstimator):
    """Assign an image to the class whose half of the codebook gets more of its votes.

    It reads the histograms of a `DifferenceEncoder` that was fitted to two classes.

    Parameters
    ----------
    n_words : int
        Size of the encoder's codebook.
    """

    n_words: int = 800

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        """Learn only which half belongs to which class, so that permuted labels give chance."""
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) != 2:
            raise UnsupportedError(f"saliency compares two classes, not {len(self.classes_)}")
        margins = self._compute_margins(X)
        self.sign_ = 1 if margins[labels == 1].mean() >= margins[labels == 0].mean() else -1
        return self

    def decision_function(self, X: np.ndarray) -> np.ndarray:
        """Return each class's margin of votes, of shape (n_images, 2)."""
        return np.outer(self._compute_margins(X), [-self.sign_, self.sign_])

    def predict(self, X: np.ndarray) -> np.ndarray:
        """Return the class with more votes, of shape (n_images,)."""
        return self.classes_[self.decision_function(X).argmax(axis=1)]

    def _compute_margins(self, X: np.ndarray) -> np.ndarray:
        """Return the second half's votes minus the first half's, over the whole image."""
        X, half = np.asarray(X), self.n_words // 2
        if X.shape[1] / self.n_words not in PYRAMID_CELL_COUNTS:
            raise InputError(f"{X.shape[1]} bins are not a pyramid of {self.n_words} words")
        return X[:, half : self.n_words].sum(axis=1) - X[:, :half].sum(axis=1)


def make_bag_of_words_method() -> Method:
    """Return the method "bag-of-words": an SVM on the intersection of word histograms."""
    classifier = KernelSVM("precomputed")
    return Method("bag-of-words", BagOfWordsEncoder(), classifier, compute_root_intersection)


def make_differences_method() -> Method:
    """Return the method "differences", which differs from "bag-of-words" only in its codebook."""
    return replace(make_bag_of_words_method(), name="differences", encoder=DifferenceEncoder())


def _check_count(name: str, value: int) -> None:
    if not (isinstance(value, Integral) and 2 <= int(value) <= MAX_CENTRES):
        raise InputError(f"{name} must be an integer from 2 to {MAX_CENTRES:,}, not {value}")


def _load_clusters(points: np.ndarray, n_centres: int, iterations: int, seed: int) -> Arrays:
    """Return the "centres" and "assignments" of `fit_kmeans`, through the disk cache."""

    def compute_clusters() -> Arrays:
        clusters = fit_kmeans(points, n_centres, iterations=iterations, random_state=seed)
        return dict(zip(("centres", "assignments"), clusters, strict=True))

    key = compute_key(_load_clusters, points, n_centres, iterations, seed)
    return get_or_compute(key, compute_clusters)


def _compute_leave_one_out_loss(gram: np.ndarray, labels: np.ndarray, ridge: float = 0.01) -> float:
    """Return the leave-one-out log loss of kernel ridge regression, at its best temperature.

    This approximates cross-validating the SVM, and one matrix inverse gives all the folds. An
    error count would often be tied, and squared error rewards large scores as well as correct ones.
    """
    targets = labels[:, None] == np.unique(labels)
    inverse = np.linalg.inv(gram.astype(np.float64) + ridge * np.eye(len(gram)))
    scores = targets - inverse @ targets / np.diag(inverse)[:, None]
    return min(-log_softmax(t * scores, axis=1)[targets].mean() for t in np.geomspace(1, 64, 25))
