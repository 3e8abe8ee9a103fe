"""Out-of-fold scores within a training set, on which a model is calibrated."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.linalg import solve

from leafkit._parallel import limit_native_threads, map_parallel
from leafkit.models.classifiers import (
    BalancedRidge,
    compute_balancing_weights,
    compute_class_scores,
)
from leafkit.models.method import Method
from leafkit.models.probabilities import fit_temperature

_MEMORY_BUDGET = 10**9  # bytes of inputs in concurrent fits, each of which holds a copy
_MIN_SQUARED_NORM = 1e-12


@limit_native_threads()
def score_folds(
    method: Method,
    inputs: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray,
    folds: Sequence[np.ndarray],
    jobs: int,
    seed: int = 0,
) -> np.ndarray:
    """Score each fold with a classifier that is fitted to the other rows.

    Parameters
    ----------
    method : Method
    inputs : ndarray of shape (n, n_features), or (n, n) with `method.compare`
    labels, groups : ndarray of shape (n,)
    folds : sequence of bool ndarray of shape (n,)
        Disjoint masks, each of which leaves a row of every class for training.
    jobs : int
        The thread count.
    seed : int

    Returns
    -------
    ndarray of shape (n, n_classes)
        NaN in the rows that are in no fold.
    """
    if is_ridge_method(method):
        gram = compute_gram_matrix(method.fit_classifier(inputs, labels, groups, 1), inputs)
        return score_ridge_folds(gram, method.classifier.alpha, labels, groups, folds, jobs)

    def score_fold(is_test: np.ndarray) -> np.ndarray:
        columns = inputs[:, ~is_test] if method.compare else inputs
        training = columns[~is_test], labels[~is_test], groups[~is_test]
        classifier = method.fit_classifier(*training, 1, seed)
        return compute_class_scores(classifier, columns[is_test])

    return _map_folds(score_fold, folds, min(jobs, _MEMORY_BUDGET // inputs.nbytes))


def fit_held_out_temperature(scores: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> float:
    """Fit a softmax temperature to the rows of `scores` that were held out.

    Parameters
    ----------
    scores : ndarray of shape (n, n_classes)
        From `score_folds`.
    labels, groups : ndarray of shape (n,)

    Returns
    -------
    float
    """
    rows, truth = ~np.isnan(scores[:, 0]), np.unique(labels, return_inverse=True)[1]
    return fit_temperature(scores[rows], truth[rows], len(set(groups[rows])))


def is_ridge_method(method: Method) -> bool:
    """Return whether `method` applies `BalancedRidge` directly to its features.

    Parameters
    ----------
    method : Method

    Returns
    -------
    bool
    """
    return method.compare is None and type(method.classifier) is BalancedRidge


def compute_gram_matrix(classifier: BalancedRidge, features: np.ndarray) -> np.ndarray:
    """Return the inner products (n, n) of `features` (n, n_features) after standardisation.

    Parameters
    ----------
    classifier : BalancedRidge
        Fitted to `features`; only its standardisation is used.
    features : ndarray of shape (n, n_features)

    Returns
    -------
    ndarray of shape (n, n)
    """
    points = features - classifier.mean_
    points /= classifier.scale_
    return points @ points.T


def score_ridge_folds(
    gram: np.ndarray,
    alpha: float,
    labels: np.ndarray,
    groups: np.ndarray,
    folds: Sequence[np.ndarray],
    jobs: int,
) -> np.ndarray:
    """Compute `score_folds` for `BalancedRidge` from one Gram matrix, without the features.

    Each fold is centred on its own training rows. Only the scale of each feature, which does not
    depend on the labels, is shared by the folds.

    Parameters
    ----------
    gram : ndarray of shape (n, n)
        From `compute_gram_matrix`.
    alpha : float
    labels, groups, folds, jobs
        As in `score_folds`.

    Returns
    -------
    ndarray of shape (n, n_classes)
    """
    classes, indices = np.unique(labels, return_inverse=True)
    targets = (np.eye(len(classes))[indices] - 1 / len(classes)).astype(gram.dtype)

    def score_fold(is_test: np.ndarray) -> np.ndarray:
        train, test = np.flatnonzero(~is_test), np.flatnonzero(is_test)
        means = gram @ (~is_test).astype(gram.dtype) / len(train)
        offsets = means - means[train].mean() / 2
        norms = np.sqrt(np.maximum(gram.diagonal() - 2 * offsets, _MIN_SQUARED_NORM))

        def compute_kernel(rows: np.ndarray) -> np.ndarray:
            kernel = gram[rows].take(train, axis=1)
            kernel -= offsets[rows, None]
            kernel -= offsets[train]
            kernel /= norms[rows, None]
            kernel /= norms[train]
            return kernel

        system = compute_kernel(train).astype(np.float64)
        ridge = alpha / compute_balancing_weights(indices[train], groups[train])
        system[np.diag_indices(len(train))] += ridge
        duals = solve(
            system.T, targets[train], assume_a="pos", overwrite_a=True, check_finite=False
        )
        squared_norms = (duals * (targets[train] - ridge[:, None] * duals)).sum(axis=0)
        return compute_kernel(test) @ duals / np.sqrt(np.maximum(squared_norms, _MIN_SQUARED_NORM))

    return _map_folds(score_fold, folds, min(jobs, _MEMORY_BUDGET // (3 * gram.nbytes)))


def _map_folds(
    score_fold: Callable[[np.ndarray], np.ndarray], folds: Sequence[np.ndarray], jobs: int
) -> np.ndarray:
    """Return the scores of all folds in row order, with NaN for the rows that are in none."""
    blocks = map_parallel(score_fold, folds, jobs=max(1, jobs), label="calibrating")
    scores = np.full((len(folds[0]), blocks[0].shape[1]), np.nan)
    scores[np.nonzero(folds)[1]] = np.concatenate(blocks)
    return scores
