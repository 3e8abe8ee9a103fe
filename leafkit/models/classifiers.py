"""Classifiers of feature vectors: one-versus-rest kernel SVMs, and class-balanced ridge."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np
from scipy.linalg import solve
from sklearn import config_context
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
lazy from sklearn.svm import SVC

from leafkit._parallel import map_parallel
from leafkit.errors import InputError

#: The methods that give class scores, in order of preference.
SCORE_METHODS = ("decision_function", "predict_proba")
_FLOAT_DTYPES = (np.float64, np.float32)
_SCALE_OFFSET = 0.1  # of the mean standard deviation, so that noise in a constant is not amplified


@dataclass(frozen=True)
class RBF:
    """The kernel `exp(-gamma |f - g|²)`, as a function of two matrices of row vectors.

    Parameters
    ----------
    gamma : float
        The inverse squared bandwidth.
    """

    gamma: float = 1.0

    def __post_init__(self) -> None:
        _check_positive(gamma=self.gamma)

    def __call__(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Return the kernel matrix of shape (len(a), len(b))."""
        squared_distances = np.vecdot(a, a)[:, None] + np.vecdot(b, b) - 2 * (a @ b.T)
        return np.exp(-self.gamma * np.maximum(squared_distances, 0))

    def compute_gradient(
        self, features: np.ndarray, references: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """Differentiate `weights @ kernel(references, features)` with respect to `features`.

        Parameters
        ----------
        features : ndarray of shape (n_features,)
            The point at which the gradient is evaluated.
        references : ndarray of shape (n_training, n_features)
            The training features.
        weights : ndarray of shape (n_training,) or (n_classes, n_training)
            The dual coefficients of one class, or of several.

        Returns
        -------
        ndarray of shape (n_features,) or (n_classes, n_features)
        """
        kernel = self(features[None], references)[0]
        coefficients = (2 * self.gamma * weights * kernel).astype(references.dtype)
        return coefficients @ references - coefficients.sum(axis=-1, keepdims=True) * features


class FittedStateMixin:
    """Access to the fitted attributes of an estimator, for caching and serialisation."""

    def get_fitted_state(self) -> dict[str, np.ndarray]:
        """Return the fitted attributes by name, as arrays that can be stored without pickle."""
        return {name: np.asarray(value) for name, value in vars(self).items() if name.endswith("_")}

    def set_fitted_state(self, state: dict[str, np.ndarray]) -> Self:
        """Restore the fitted attributes.

        Parameters
        ----------
        state : dict of str to ndarray
            The result of `get_fitted_state`. Zero-dimensional arrays become scalars.

        Returns
        -------
        self
        """
        vars(self).update({name: value[()] for name, value in state.items()})
        return self


class _ScoreClassifier(FittedStateMixin, ClassifierMixin, BaseEstimator):
    """A classifier that predicts the class with the highest `decision_function`."""

    def check_parameters(self) -> None:
        """Raise InputError for an invalid parameter."""
        raise NotImplementedError

    def predict(self, X: Any) -> np.ndarray:
        """Return the (n_samples,) class with the highest score for each row of `X`."""
        indices = compute_class_scores(self, X).argmax(axis=1)
        return self.classes_[indices]

    def _check_training_data(self, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        """Set `classes_`. Return `X` as floats, and the class index of each row."""
        self.check_parameters()
        X, y = validate_data(self, X, y, dtype=_FLOAT_DTYPES)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise InputError(f"y has only one class, {y[0]}; a classifier needs at least two")
        return X, labels


class KernelSVM(_ScoreClassifier):
    """One-versus-rest support vector machines that share one kernel matrix.

    The defaults are those of Wilf et al. (2016), and suit features of unit length.

    Parameters
    ----------
    kernel : {"rbf", "precomputed"} or callable
        `"rbf"` is `exp(-gamma |f - g|²)`. A callable maps two feature matrices to a kernel matrix.
    C : float
        The penalty on margin violations.
    gamma : float
        The parameter of `"rbf"`.
    class_weight : {"balanced"}, optional
        `"balanced"` gives each class the same total weight as all the other classes together.
    n_jobs : int, optional
        The number of threads.

    Attributes
    ----------
    dual_coef_ : ndarray of shape (n_classes, n_training)
        The signed weight of each training sample.
    intercept_ : ndarray of shape (n_classes,)
    references_ : ndarray of shape (n_training, n_features)
        The training features, unless the kernel is precomputed.

    Examples
    --------
    >>> from leafkit import KernelSVM
    >>> svm = KernelSVM().fit([[1, 0], [0, 1], [-1, 0]], ["oak", "elm", "ash"])
    >>> svm.predict([[0.1, 0.9]]).tolist()
    ['elm']
    """

    def __init__(
        self,
        kernel: str | Callable[[np.ndarray, np.ndarray], np.ndarray] = "rbf",
        *,
        C: float = 100.0,
        gamma: float = 1.0,
        class_weight: str | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.kernel = kernel
        self.C = C
        self.gamma = gamma
        self.class_weight = class_weight
        self.n_jobs = n_jobs

    def check_parameters(self) -> None:
        """Raise InputError for an invalid parameter."""
        _check_positive(C=self.C, gamma=self.gamma)
        if not callable(self.kernel) and self.kernel not in ("rbf", "precomputed"):
            raise InputError(f"kernel must be 'rbf', 'precomputed' or callable: {self.kernel!r}")
        if isinstance(self.class_weight, str) and self.class_weight != "balanced":
            raise InputError(f"class_weight must be 'balanced' or None; got {self.class_weight!r}")

    def fit(self, X: Any, y: Any) -> Self:
        """Fit one binary SVM for each class.

        Parameters
        ----------
        X : array-like of shape (n_training, n_features) or (n_training, n_training)
            The features, or the precomputed kernel.
        y : array-like of shape (n_training,)
            The classes.

        Returns
        -------
        self
        """
        X, labels = self._check_training_data(X, y)
        if self.kernel != "precomputed":
            self.references_ = X
        kernel = np.ascontiguousarray(self.compute_kernel(X), np.float64)

        def fit_binary_svm(label: int) -> tuple[np.ndarray, float]:
            svm = SVC(kernel="precomputed", C=self.C, class_weight=self.class_weight)
            with config_context(assume_finite=True):
                svm.fit(kernel, labels == label)
            weights = np.zeros(len(labels))
            weights[svm.support_] = svm.dual_coef_[0]
            return weights, svm.intercept_[0]

        solutions = map_parallel(fit_binary_svm, range(len(self.classes_)), jobs=self.n_jobs)
        self.dual_coef_, self.intercept_ = map(np.array, zip(*solutions, strict=True))
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """Compute the score of each class.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features) or (n_samples, n_training)
            The features, or the precomputed kernel.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            With two classes, only the second column, as in scikit-learn.
        """
        check_is_fitted(self)
        kernel = self.compute_kernel(validate_data(self, X, dtype=_FLOAT_DTYPES, reset=False))
        scores = kernel @ self.dual_coef_.T + self.intercept_
        return scores[:, 1] if len(self.classes_) == 2 else scores

    def compute_kernel(self, X: np.ndarray) -> np.ndarray:
        """Return the (n_samples, n_training) kernel between `X` and the training samples."""
        if callable(self.kernel):
            return self.kernel(X, self.references_)
        return X if self.kernel == "precomputed" else RBF(self.gamma)(X, self.references_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags


class BalancedRidge(_ScoreClassifier):
    """Ridge regression onto class indicators, in which all classes have equal weight.

    Features are standardised and scaled to unit length. A score is the cosine between a sample and
    a class's coefficients. Without that normalisation, a class of few species has coefficients of
    small norm and is seldom predicted.

    Parameters
    ----------
    alpha : float
        The L2 penalty.

    Attributes
    ----------
    coef_ : ndarray of shape (n_classes, n_features)
        Rows of unit length.
    mean_, scale_ : ndarray of shape (n_features,)
        The standardisation.
    lengths_ : ndarray of shape (n_training,)
        The norms of the standardised training features.
    """

    def __init__(self, alpha: float = 0.1) -> None:
        self.alpha = alpha

    def check_parameters(self) -> None:
        """Raise InputError unless `alpha` is positive."""
        _check_positive(alpha=self.alpha)

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Solve the weighted regression in its dual form.

        Parameters
        ----------
        X : array-like of shape (n_training, n_features)
            The features.
        y : array-like of shape (n_training,)
            The classes.
        groups : array-like of shape (n_training,), optional
            The species, which have equal weight within a class. By default each row is a group.

        Returns
        -------
        self
        """
        X, labels = self._check_training_data(X, y)
        weights = compute_balancing_weights(labels, np.arange(len(X)) if groups is None else groups)
        self.mean_, std = X.mean(axis=0), X.std(axis=0)
        self.scale_ = std + (_SCALE_OFFSET * std.mean() or 1)
        points, self.lengths_ = self.normalize_features(X)
        kernel = (points @ points.T).astype(np.float64)
        kernel[np.diag_indices(len(X))] += self.alpha / weights
        targets = (labels[:, None] == np.arange(len(self.classes_))) - 1 / len(self.classes_)
        duals = solve(kernel.T, targets, assume_a="pos", overwrite_a=True, check_finite=False)
        coefficients = duals.T.astype(X.dtype) @ points
        self.coef_ = coefficients / _compute_norms(coefficients)[:, None]
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """Compute the score of each class.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The features.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            With two classes, only the second column, as in scikit-learn.
        """
        check_is_fitted(self)
        X = validate_data(self, X, dtype=_FLOAT_DTYPES, reset=False)
        points, _ = self.normalize_features(X)
        return points @ (self.coef_[1] if len(self.classes_) == 2 else self.coef_.T)

    def compute_distances(self, X: np.ndarray, training: np.ndarray) -> np.ndarray:
        """Compute squared standardised distances, without copying the training features.

        Parameters
        ----------
        X : ndarray of shape (n_samples, n_features)
            The query features.
        training : ndarray of shape (n_training, n_features)
            The features that were passed to `fit`.

        Returns
        -------
        ndarray of shape (n_samples, n_training)
        """
        centred = X - self.mean_
        squared_norms = _compute_norms(centred / self.scale_) ** 2
        centred /= self.scale_**2
        row_terms = squared_norms + 2 * (centred @ self.mean_)
        return row_terms[:, None] + self.lengths_**2 - 2 * (centred @ training.T)

    def compute_gradient(self, features: np.ndarray, index: int) -> np.ndarray:
        """Differentiate the score of one class with respect to the features.

        Parameters
        ----------
        features : ndarray of shape (n_features,)
            The point at which the gradient is evaluated.
        index : int
            The index of the class in `classes_`.

        Returns
        -------
        ndarray of shape (n_features,)
        """
        (point,), (norm,) = self.normalize_features(features[None])
        return (self.coef_[index] - (self.coef_[index] @ point) * point) / (norm * self.scale_)

    def normalize_features(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the standardised rows scaled to unit length, and their norms before scaling."""
        points = X - self.mean_
        points /= self.scale_
        points /= (norms := _compute_norms(points))[:, None]
        return points, norms


def compute_class_scores(classifier: Any, X: Any) -> np.ndarray:
    """Call `decision_function`, or else `predict_proba`, and return a column for each class.

    Parameters
    ----------
    classifier : estimator
        A fitted scikit-learn classifier.
    X : array-like
        The input of that method.

    Returns
    -------
    ndarray of shape (n_samples, n_classes)
    """
    name = type(classifier).__name__
    if not (methods := [method for method in SCORE_METHODS if hasattr(classifier, method)]):
        raise InputError(f"the classifier {name} has neither {' nor '.join(SCORE_METHODS)}")
    scores = np.asarray(getattr(classifier, methods[0])(protect_inputs(classifier, X)))
    scores = np.stack([-scores, scores], axis=1) if scores.ndim == 1 else scores
    if scores.shape[1] != (class_count := len(classifier.classes_)):
        raise InputError(
            f"{name}.{methods[0]} returned {scores.shape[1]} columns for {class_count} classes"
        )
    if np.isnan(scores).any():
        raise InputError(f"{name}.{methods[0]} returned NaN")
    return scores


def is_builtin(estimator: Any) -> bool:
    """Return whether leafkit defines the class of `estimator`.

    Parameters
    ----------
    estimator : object

    Returns
    -------
    bool
    """
    return type(estimator).__module__.startswith("leafkit.")


def protect_inputs(classifier: Any, X: np.ndarray) -> np.ndarray:
    """Return `X`, copied if `classifier` may modify it, as a scaler with `copy=False` does.

    Parameters
    ----------
    classifier : estimator
    X : ndarray of shape (n_samples, n_inputs)

    Returns
    -------
    ndarray of shape (n_samples, n_inputs)
    """
    return X if is_builtin(classifier) else np.array(X)


def compute_balancing_weights(labels: np.ndarray, groups: Any) -> np.ndarray:
    """Weight samples so that classes have equal totals, as do the groups within a class.

    Parameters
    ----------
    labels : int ndarray of shape (n_samples,)
        Class indices.
    groups : array-like of shape (n_samples,)
        The group of each sample, such as its species.

    Returns
    -------
    ndarray of shape (n_samples,)
        Weights with mean 1.
    """
    pairs = np.column_stack([labels, np.unique(groups, return_inverse=True)[1]])
    unique, inverse, counts = np.unique(pairs, axis=0, return_inverse=True, return_counts=True)
    weights = 1 / (counts[inverse] * np.bincount(unique[:, 0])[labels])
    return weights / weights.mean()


def _check_positive(**parameters: float) -> None:
    for name, value in parameters.items():
        if not (isinstance(value, Real) and 0 < float(value) < np.inf):
            raise InputError(f"{name} must be positive and finite; got {value!r}")


def _compute_norms(rows: np.ndarray) -> np.ndarray:
    return np.maximum(np.sqrt(np.vecdot(rows, rows)), 1e-12)
