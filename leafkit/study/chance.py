"""Estimate chance: the class-mean accuracy of a classifier fitted to permuted training labels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import solve
lazy from sklearn.svm import _libsvm

from leafkit.models.classifiers import (
    BalancedRidge,
    KernelSVM,
    compute_balancing_weights,
    compute_class_scores,
    is_builtin,
)

#: Standard error of the mean over all splits. One percentage point is 2.5 times this.
TARGET_STANDARD_ERROR = 0.004
#: Permutations, over all splits, of a classifier that is not leafkit's and so may be slow to fit.
#: A count, unlike a time limit, gives the same result on every machine.
EXTERNAL_PERMUTATION_LIMIT = 30
#: Degrees of freedom, over all splits, before the stopping rule may rely on the variance.
_MIN_DEGREES_OF_FREEDOM = 16
#: From this many permutations in one split, the stopping rule uses their sample variance.
_MIN_SAMPLE_COUNT = 20
_MIN_SQUARED_NORM = 1e-24  # as in `BalancedRidge`

#: Maps training labels (n_train,) to predictions (n_test,), both as class indices.
type Predictor = Callable[[np.ndarray], np.ndarray]


def estimate_chance(
    predict: Predictor,
    train_labels: np.ndarray,
    test_labels: np.ndarray,
    first_predictions: np.ndarray,
    *,
    split_count: int,
    is_symmetric: bool,
    rng: np.random.Generator,
    permutation_limit: float = np.inf,
) -> float:
    """Return one split's mean accuracy over permutations of `train_labels` (class indices).

    Permutations are added to the one behind `first_predictions` until the mean of `split_count`
    such estimates has `TARGET_STANDARD_ERROR`, or they have used `permutation_limit` in total.

    If the classifier `is_symmetric` in the class names, exchanging two classes of equal training
    size gives another, equally likely permutation whose predictions are known without a fit.
    Each fit is averaged over all those exchanges. If all sizes are equal, that mean is exact.

    Parameters
    ----------
    predict : Predictor
    train_labels : ndarray of int, shape (n_train,)
    test_labels, first_predictions : ndarray of int, shape (n_test,)
    split_count : int
    is_symmetric : bool
        From `is_class_symmetric`.
    rng : Generator
    permutation_limit : int, optional

    Returns
    -------
    float
    """
    train_counts = np.bincount(train_labels)
    class_count = len(train_counts)
    test_counts = np.bincount(test_labels, minlength=class_count)
    weights = 1 / (test_counts[test_labels] * np.count_nonzero(test_counts))
    exchangeable = np.equal.outer(*[train_counts if is_symmetric else range(class_count)] * 2)
    credit = exchangeable / exchangeable.sum(axis=0)
    accuracies, variance_sum, predictions = [], 0.0, first_predictions
    while True:
        cells = np.bincount(test_labels * class_count + predictions, weights, class_count**2)
        confusion = cells.reshape(class_count, class_count)
        accuracies.append(float(np.vdot(confusion, credit)))
        count = len(accuracies)
        # Hoeffding's variance of the trace under a random relabelling needs only one fit.
        centered = confusion - confusion.mean(axis=0)
        centered -= centered.mean(axis=1, keepdims=True)
        variance_sum += np.vdot(centered, centered) / (class_count - 1)
        variance = variance_sum / count if count < _MIN_SAMPLE_COUNT else np.var(accuracies, ddof=1)
        total_count = count * split_count
        is_precise = (
            total_count * (class_count - 1) ** 2 >= _MIN_DEGREES_OF_FREEDOM
            and variance <= total_count * TARGET_STANDARD_ERROR**2
        )
        if exchangeable.all() or is_precise or total_count >= permutation_limit:
            return float(np.mean(accuracies))
        predictions = predict(rng.permutation(train_labels))


def is_class_symmetric(classifier: Any) -> bool:
    """Return whether no parameter holds per-class values, as `class_weight` or `priors` can.

    Parameters
    ----------
    classifier : estimator

    Returns
    -------
    bool
    """
    return not any(
        isinstance(value, dict | list | tuple | np.ndarray)
        for name, value in classifier.get_params().items()
        if not name.endswith("steps")
    )


def make_predictor(
    fitted: Any,
    fit: Callable[[np.ndarray], Any],
    train_inputs: np.ndarray,
    test_inputs: np.ndarray,
    groups: np.ndarray,
) -> Predictor:
    """Return a `Predictor` equal to calling `fit(labels)` and classifying `test_inputs`.

    For leafkit's classifiers it reuses the kernel matrices, which do not depend on the labels,
    and skips input validation, which is most of the time of a small fit.

    Parameters
    ----------
    fitted : estimator
        The result of `fit` for any labels.
    fit : callable
        Maps class indices of shape (n_train,) to a classifier fitted to `train_inputs`.
    train_inputs : ndarray of shape (n_train, n_inputs)
    test_inputs : ndarray of shape (n_test, n_inputs)
    groups : ndarray of int, shape (n_train,)

    Returns
    -------
    Predictor
    """
    if type(fitted) is BalancedRidge:
        points = [fitted.normalize_features(inputs)[0] for inputs in (train_inputs, test_inputs)]
        kernels = [(rows @ points[0].T).astype(np.float64) for rows in points]
        return partial(_predict_ridge, fitted.alpha, groups, *kernels)
    if is_builtin(fitted) and isinstance(fitted, KernelSVM) and fitted.class_weight is None:
        kernels = [fitted.compute_kernel(inputs) for inputs in (train_inputs, test_inputs)]
        return partial(_predict_svm, fitted.C, *(np.array(k, float, order="C") for k in kernels))
    return lambda permuted: compute_class_scores(fit(permuted), test_inputs).argmax(axis=1)


def _predict_ridge(
    alpha: float,
    groups: np.ndarray,
    train_kernel: np.ndarray,
    test_kernel: np.ndarray,
    labels: np.ndarray,
) -> np.ndarray:
    """Fit `BalancedRidge` in its dual form, and return its test predictions."""
    class_count = labels.max() + 1
    targets = np.eye(class_count)[labels] - 1 / class_count
    system = train_kernel + np.diag(alpha / compute_balancing_weights(labels, groups))
    duals = solve(system, targets, assume_a="pos", overwrite_a=True, check_finite=False)
    squared_norms = (duals * (train_kernel @ duals)).sum(axis=0)
    return (test_kernel @ duals / np.sqrt(np.maximum(squared_norms, _MIN_SQUARED_NORM))).argmax(
        axis=1
    )


def _predict_svm(
    C: float, train_kernel: np.ndarray, test_kernel: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Fit `KernelSVM` directly with libsvm, and return its test predictions."""
    _libsvm.set_verbosity_wrap(0)
    scores = []
    for label in range(labels.max() + 1):
        targets = (labels == label).astype(np.float64)
        solution = _libsvm.fit(train_kernel, targets, kernel="precomputed", C=C)
        support, _, _, duals, intercept, *_ = solution
        scores.append(-(test_kernel[:, support] @ duals[0] + intercept[0]))  # libsvm's sign
    return np.argmax(scores, axis=0)
