"""Training and testing on simulated fragments of a collection's leaves."""

import zlib
from dataclasses import replace

import numpy as np

from leafkit._parallel import count_workers, limit_native_threads
from leafkit.models.classifiers import compute_class_scores
from leafkit.models.encoder import Encoder
from leafkit.models.fragments import FragmentModel
from leafkit.models.method import Method
from leafkit.preprocessing.fragments import tear_leaf
from leafkit.preprocessing.pipeline import Leaf
from leafkit.study.cross_validation import CrossValidation, SplitFit
from leafkit.study.encoding import encode_leaves
from leafkit.study.folds import draw_folds
from leafkit.study.held_out import (
    compute_gram_matrix,
    fit_held_out_temperature,
    is_ridge_method,
    score_ridge_folds,
)

_TRAINING_FRACTIONS = (0.35, 0.7)  # the range of the blade's area that a training fragment keeps
_FALSE_DETECTION_RATE = 0.02  # at most this fraction of held-out whole leaves count as fragments
_DETECTOR_FOLD_COUNT = 3


class TearingEncoder(Encoder):
    """Encode one simulated fragment of each leaf. The tear depends only on the leaf and `seed`.

    Parameters
    ----------
    encoder : Encoder
        Fitted.
    fractions : tuple of float
        The range from which the remaining fraction of the blade is drawn.
    seed : int
    """

    learns = False

    def __init__(
        self, encoder: Encoder, fractions: tuple[float, float] = _TRAINING_FRACTIONS, seed: int = 0
    ) -> None:
        self.encoder = encoder
        self.fractions = fractions
        self.seed = seed

    @property
    def outside_state(self) -> object:
        """The state of `encoder`, for cache keys. A fitted state makes the features uncacheable."""
        return object() if self.encoder.learns else getattr(self.encoder, "outside_state", None)

    def encode(self, leaf: Leaf) -> np.ndarray:
        """Return the features of a fragment of `leaf`."""
        rng = np.random.default_rng([self.seed, zlib.crc32(leaf.grey.tobytes())])
        return self.encoder.encode(tear_leaf(leaf, rng.uniform(*self.fractions), rng))


def supports_fragments(method: Method) -> bool:
    """Return whether `method` can have a `FragmentModel`.

    A kernel method would have to store the features of every fragment, doubling its file.

    Parameters
    ----------
    method : Method

    Returns
    -------
    bool
    """
    return is_ridge_method(method) and not method.encoder.learns


@limit_native_threads()
def fit_fragment_model(
    method: Method,
    features: tuple[np.ndarray, np.ndarray],
    labels: np.ndarray,
    groups: np.ndarray,
    folds: list[np.ndarray],
    jobs: int,
) -> tuple[FragmentModel, np.ndarray]:
    """Fit and calibrate the detector and the classifier of fragments.

    Parameters
    ----------
    method : Method
    features : pair of ndarray of shape (n, n_features)
        Of the whole leaves, and of one fragment of each.
    labels, groups : ndarray of shape (n,)
    folds : list of bool ndarray of shape (n,)
        From `draw_folds`. A fragment is held out together with its leaf.
    jobs : int

    Returns
    -------
    model : FragmentModel
    logits : ndarray of shape (n, n_classes)
        The held-out scores of the fragments, divided by the temperature; NaN outside `folds`.
    """
    count, alpha = len(labels), method.classifier.alpha
    inputs, kinds = np.concatenate(features), np.repeat([0, 1], count)
    all_labels, all_groups = np.tile(labels, 2), np.tile(groups, 2)
    all_folds = [np.tile(fold, 2) for fold in folds]
    classifier = method.fit_classifier(inputs, all_labels, all_groups, jobs)
    detector = method.fit_classifier(inputs, kinds, all_groups, jobs)
    gram = compute_gram_matrix(classifier, inputs)
    scores = score_ridge_folds(gram, alpha, all_labels, all_groups, all_folds, jobs)[count:]
    temperature = fit_held_out_temperature(scores, labels, groups)
    remainders = np.unique(all_groups, return_inverse=True)[1] % _DETECTOR_FOLD_COUNT
    detector_folds = [remainders == value for value in np.unique(remainders)]
    whole = score_ridge_folds(gram, alpha, kinds, all_groups, detector_folds, jobs)[:count, 1]
    threshold = max(0.0, float(np.quantile(whole, 1 - _FALSE_DETECTION_RATE, method="higher")))
    return FragmentModel(detector, threshold, classifier, temperature), scores / temperature


def score_torn_leaves(
    runner: CrossValidation, fits: list[SplitFit], fraction: float
) -> list[SplitFit]:
    """Replace the test scores of each split with those of torn test leaves.

    As in `identify`, detected fragments go to a fragment classifier if the method supports one.
    That classifier is fitted to the split's training leaves and their fragments.

    Parameters
    ----------
    runner : CrossValidation
    fits : list of SplitFit
        From `runner.run_splits`.
    fraction : float
        The fraction of each test blade that remains.

    Returns
    -------
    list of SplitFit
    """
    method, plan, jobs = runner.method, runner.plan, count_workers(runner.jobs)

    def score_split(repeat: int) -> SplitFit:
        (train, test), model = plan.splits[repeat], runner.fit_model(repeat)
        test_encoder = TearingEncoder(model.encoder, (fraction, fraction), plan.settings.seed + 1)
        queries = encode_leaves(test_encoder, plan.get_leaves(test), runner.jobs)
        scores, labels, groups = model.compute_scores(queries), plan.labels, plan.groups
        folds = draw_folds(labels[train], groups[train], plan.settings.seed)
        if supports_fragments(method) and folds:
            torn = encode_leaves(TearingEncoder(model.encoder), plan.get_leaves(train), runner.jobs)
            features = model.references, torn
            fragments, _ = fit_fragment_model(
                method, features, labels[train], groups[train], folds, jobs
            )
            is_fragment = fragments.detect_fragments(queries)
            scores[is_fragment] = compute_class_scores(fragments.classifier, queries)[is_fragment]
        return replace(fits[repeat], scores=scores)

    return [score_split(repeat) for repeat in range(len(fits))]
