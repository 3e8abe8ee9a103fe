"""The difference model of Deng et al. (2013), which finds the points that tell classes apart.

`DifferenceModel` gives each point a probability `u` of being discriminative, and `score_centres`
applies it to the k-means centres of each class. The update rules are in docs/differences.md.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from scipy.optimize import minimize
from sklearn.base import BaseEstimator, clone
from sklearn.cluster import kmeans_plusplus
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from leafkit._parallel import map_parallel
from leafkit.errors import InputError
from leafkit.features.visual_words import subsample_rows

#: Features have unit variance here. This floor stops a component from collapsing onto a point.
MIN_VARIANCE = 1e-3
#: A component with less total responsibility is empty, and a point with less weight is ignored.
MIN_COMPONENT_SIZE, MIN_SAMPLE_WEIGHT = 1e-200, 1e-12
#: The initial common mixture has converged when its mean log density gains less than this.
MIXTURE_TOLERANCE = 1e-2
#: L-BFGS iterations of the logistic regression at initialisation, and in each M step.
INITIAL_LBFGS_ITERATIONS, LBFGS_ITERATIONS = 50, 10


class Mixture(NamedTuple):
    """A Gaussian mixture with diagonal covariances that can be fitted to weighted points.

    Its methods take `moments` of shape (n_points, 2 * n_features): each point, then its squares.

    Attributes
    ----------
    weights : ndarray of shape (n_components,)
        A component of weight 0 is empty.
    means, variances : ndarray of shape (n_components, n_features)
    """

    weights: np.ndarray
    means: np.ndarray
    variances: np.ndarray

    @classmethod
    def from_means(cls, means: np.ndarray) -> Self:
        """Return equally weighted components of unit variance."""
        return cls(np.full(len(means), 1 / len(means)), means, np.ones_like(means))

    def compute_log_terms(self, moments: np.ndarray) -> np.ndarray:
        """Return `log(weight * density)`, of shape (n_components, n_points)."""
        slopes = np.hstack([self.means / self.variances, -0.5 / self.variances])
        offsets = (self.means**2 / self.variances + np.log(2 * np.pi * self.variances)).sum(axis=1)
        with np.errstate(divide="ignore"):
            return np.matvec(moments, slopes) + (np.log(self.weights) - offsets / 2)[:, None]

    def update_components(self, moments: np.ndarray, responsibilities: np.ndarray) -> Self:
        """Return the mixture after an M step, given responsibilities (n_components, n_points)."""
        sizes = responsibilities.sum(axis=1)
        used = sizes > MIN_COMPONENT_SIZE
        if not used.any():
            return self
        means, variances = self.means.copy(), self.variances.copy()
        sums = np.vecmat(responsibilities[used], moments)
        means[used], squares = np.hsplit(sums / sizes[used, None], 2)
        variances[used] = np.maximum(squares - means[used] ** 2, MIN_VARIANCE)
        return type(self)(sizes / sizes.sum(), means, variances)


class _Points(NamedTuple):
    """Standardised points with a column of ones, and with their squares; and class indices."""

    design: np.ndarray
    moments: np.ndarray
    labels: np.ndarray


@dataclass(eq=False, repr=False)
class DifferenceModel(BaseEstimator):
    """Explain each labelled point as either discriminative or common, by EM.

    A discriminative point comes from one Gaussian mixture, with a component for each class, and
    takes its label from a multinomial logistic regression. A common point comes from another
    mixture and takes any label with equal probability. Features are standardised first, so their
    units do not matter.

    Parameters
    ----------
    n_common : int
        Number of components of the common mixture.
    penalty : float
        The regression's weights cost `penalty / 2` times their sum of squares.
    tol : float
        EM stops when one iteration raises the objective by less than this.
    max_iter : int
        Maximum number of EM iterations.
    random_state : int or None
        Seed for the initial common mixture.

    Attributes
    ----------
    u_ : ndarray of shape (n_points,)
        Probability that each training point is discriminative.
    objective_ : ndarray of shape (n_iter_ + 1,)
        Penalised log-likelihood per point, at the start and after each iteration.
    prior_ : float
        Fraction of points that are discriminative.
    discriminative_, common_ : Mixture
        The two mixtures, in standardised units.
    coef_ : ndarray of shape (n_classes, n_features + 1)
        The regression's weights in standardised units, with the intercepts last.

    Examples
    --------
    >>> from leafkit.features.differences import sample_toy_points
    >>> points, labels, is_discriminative = sample_toy_points()
    >>> model = DifferenceModel().fit(points, labels)
    >>> bool(((model.u_ > 0.5) == is_discriminative).mean() > 0.95)
    True
    """

    n_common: int = 2
    _: KW_ONLY
    penalty: float = 1.0
    tol: float = 1e-3
    max_iter: int = 100
    random_state: int | None = 0

    if TYPE_CHECKING:  # fitted attributes, which must not become fields of the dataclass
        coef_: np.ndarray = field(init=False)
        discriminative_: Mixture = field(init=False)
        common_: Mixture = field(init=False)

    def fit(self, X: Any, y: Any) -> Self:
        """Run EM until it converges.

        Parameters
        ----------
        X : array-like of shape (n_points, n_features)
        y : array-like of shape (n_points,)

        Returns
        -------
        self
        """
        for _ in self.iterate_fit(X, y):
            pass
        return self

    def iterate_fit(self, X: Any, y: Any) -> Iterator[Self]:
        """Run `fit` one iteration at a time.

        Parameters
        ----------
        X : array-like of shape (n_points, n_features)
        y : array-like of shape (n_points,)

        Yields
        ------
        DifferenceModel
            A fitted copy of the model after the initialisation, and after each iteration.
        """
        X, y = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        if len(self.classes_) < 2:
            raise InputError("y must hold two classes or more, not 1 class")
        if not 1 <= self.n_common <= len(X):
            raise InputError(f"n_common must be from 1 to n_samples={len(X)}, not {self.n_common}")
        if self.penalty <= 0:
            raise InputError(f"penalty must be positive, not {self.penalty}")
        self.mean_ = X.mean(axis=0)
        self.scale_ = np.where(np.ptp(X, axis=0) > 0, X.std(axis=0), 1)
        points = self._standardize_points(X, y)
        self._initialize_parameters(points)
        self.objective_ = np.empty(0)
        for iteration in range(self.max_iter + 1):
            self.n_iter_ = iteration
            log_likelihood, self.u_, discriminative, common = self._run_e_step(points)
            cost = self.penalty / 2 * np.square(self.coef_[:, :-1]).sum()
            self.objective_ = np.append(self.objective_, (log_likelihood - cost) / len(X))
            self.converged_ = iteration > 0 and np.diff(self.objective_)[-1] < self.tol
            yield copy.copy(self)
            if self.converged_ or iteration == self.max_iter:
                return
            self.prior_ = float(self.u_.mean())
            self.discriminative_ = self.discriminative_.update_components(
                points.moments, discriminative
            )
            self.common_ = self.common_.update_components(points.moments, common)
            self._update_regression(points, self.u_, LBFGS_ITERATIONS)

    def compute_posterior(self, X: Any, y: Any) -> np.ndarray:
        """Compute `u`, the probability of being discriminative, for any labelled points.

        Parameters
        ----------
        X : array-like of shape (n_points, n_features)
        y : array-like of shape (n_points,)

        Returns
        -------
        ndarray of shape (n_points,)
        """
        return self._run_e_step(self._validate_points(X, y))[1]

    def compute_evidence(self, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        """Compute the two terms that each point adds to the prior log odds of `u`.

        Parameters
        ----------
        X : array-like of shape (n_points, n_features)
        y : array-like of shape (n_points,)

        Returns
        -------
        position_term : ndarray of shape (n_points,)
            Log ratio of the discriminative density to the common density.
        label_term : ndarray of shape (n_points,)
            Log ratio of the label's probability under the regression to `1 / n_classes`.
        """
        design, moments, labels = self._validate_points(X, y)
        discriminative = _normalize_log_terms(self.discriminative_.compute_log_terms(moments))[0]
        common = _normalize_log_terms(self.common_.compute_log_terms(moments))[0]
        log_probabilities = _predict_labels(design, labels, self.coef_)[0]
        return discriminative - common, log_probabilities + np.log(len(self.classes_))

    def _initialize_parameters(self, points: _Points) -> None:
        """Start as in the paper: even odds, and a regression and common mixture of all points.

        The paper does not specify the discriminative mixture. Fitted to all points too, it often
        converges on common clusters, so each component starts from the half of one class whose
        labels the regression finds most probable.
        """
        design, moments, labels = points
        class_count = len(self.classes_)
        self.prior_ = 0.5
        self.common_ = _fit_mixture(moments, self.n_common, self.random_state)
        self.coef_ = np.zeros((class_count, design.shape[1]))
        self._update_regression(points, np.ones(len(labels)), INITIAL_LBFGS_ITERATIONS)
        log_probabilities = _predict_labels(design, labels, self.coef_)[0]
        medians = np.array([np.median(log_probabilities[labels == k]) for k in range(class_count)])
        responsibilities = np.eye(class_count).take(labels, axis=1)
        responsibilities[:, log_probabilities < medians[labels]] = 0
        mixture = Mixture.from_means(np.zeros((class_count, self.n_features_in_)))
        self.discriminative_ = mixture.update_components(moments, responsibilities)

    def _run_e_step(self, points: _Points) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
        """Return the log-likelihood, `u`, and the responsibilities of each of the two mixtures."""
        design, moments, labels = points
        discriminative = self.discriminative_.compute_log_terms(moments)
        common = self.common_.compute_log_terms(moments)
        with np.errstate(divide="ignore"):
            discriminative += np.log(self.prior_) + _predict_labels(design, labels, self.coef_)[0]
            common += np.log1p(-self.prior_) - np.log(len(self.classes_))
        log_densities, responsibilities = _normalize_log_terms(np.vstack([discriminative, common]))
        discriminative, common = np.split(responsibilities, [len(self.classes_)])
        u = np.minimum(discriminative.sum(axis=0), 1)
        return log_densities.sum(), u, discriminative, common

    def _update_regression(self, points: _Points, weights: np.ndarray, iterations: int) -> None:
        """Run L-BFGS on the weighted log loss, from `coef_`, so that the loss cannot rise."""
        used = weights > MIN_SAMPLE_WEIGHT  # in many dimensions most weights are 0 or 1
        design, labels, weights = points.design[used], points.labels[used], weights[used]
        ridge = np.append(np.full(self.n_features_in_, self.penalty), 0)

        def compute_loss(flat_coef: np.ndarray) -> tuple[float, np.ndarray]:
            coef = flat_coef.reshape(self.coef_.shape)
            log_probabilities, residuals = _predict_labels(design, labels, coef)
            residuals[labels, np.arange(len(labels))] -= 1
            gradient = np.vecmat(residuals * weights, design) + ridge * coef
            return (ridge * coef**2).sum() / 2 - weights @ log_probabilities, gradient.ravel()

        start, options = self.coef_.ravel(), {"maxiter": iterations}
        result = minimize(compute_loss, start, jac=True, method="L-BFGS-B", options=options)
        self.coef_ = result.x.reshape(self.coef_.shape)

    def _standardize_points(self, X: np.ndarray, y: np.ndarray) -> _Points:
        X = (X - self.mean_) / self.scale_
        design = np.column_stack([X, np.ones(len(X))])
        return _Points(design, np.hstack([X, X**2]), np.searchsorted(self.classes_, y))

    def _validate_points(self, X: Any, y: Any) -> _Points:
        check_is_fitted(self)
        X, y = validate_data(self, X, y, dtype=np.float64, reset=False)
        if len(unknown := np.setdiff1d(y, self.classes_)):
            raise InputError(f"y holds the label {unknown[0]}, which the model was not fitted on")
        return self._standardize_points(X, y)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags


def score_centres(
    centres: Sequence[np.ndarray], model: DifferenceModel, *, jobs: int | None = None
) -> dict[str, np.ndarray]:
    """Compute `u` for the k-means centres of each class.

    Two classes share one fit. With more, each class is fitted against the others. The paper
    clusters the others again for each class; we draw as many of their centres as the class has,
    so that both sides are equally smoothed and balanced.

    Parameters
    ----------
    centres : sequence of ndarray of shape (n_centres, n_features)
        One array for each class.
    model : DifferenceModel
        Cloned for each fit.
    jobs : int, optional
        Number of threads.

    Returns
    -------
    dict of ndarray
        "u" has a value for each row of `np.vstack(centres)`. With two classes there are also the
        fit's "objective" and its "evidence" (2, len(u)), from `DifferenceModel.compute_evidence`.
    """

    def fit_pair(pair: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        X, y = np.vstack(pair), np.repeat([0, 1], [len(pair[0]), len(pair[1])])
        fitted = clone(model).fit(X, y)
        evidence = np.array(fitted.compute_evidence(X, y))
        return {"u": fitted.u_, "objective": fitted.objective_, "evidence": evidence}

    def score_against_rest(index: int) -> np.ndarray:
        own, rest = centres[index], np.vstack([*centres[:index], *centres[index + 1 :]])
        return fit_pair([own, subsample_rows(rest, len(own), index)])["u"][: len(own)]

    if len(centres) == 2:  # `map_parallel` limits BLAS to one thread, for reproducible rounding
        return map_parallel(fit_pair, [centres], jobs=1)[0]
    return {"u": np.concatenate(map_parallel(score_against_rest, range(len(centres)), jobs=jobs))}


def sample_toy_points(
    n_points: int = 600, n_features: int = 2, n_classes: int = 2, *, random_state: int | None = 0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draw synthetic points from the difference model.

    One cluster for each class and two common clusters lie in random order on a circle, about six
    standard deviations apart, in a random plane.

    Parameters
    ----------
    n_points, n_features, n_classes : int
    random_state : int or None

    Returns
    -------
    points : ndarray of shape (n_points, n_features)
    labels : ndarray of int, shape (n_points,)
    is_discriminative : ndarray of bool, shape (n_points,)
    """
    rng = np.random.default_rng(random_state)
    n_clusters = n_classes + 2
    angles = 2 * np.pi * rng.permutation(n_clusters) / n_clusters
    plane = np.linalg.qr(rng.normal(size=(n_features, 2)))[0].T
    directions = np.column_stack([np.cos(angles), np.sin(angles)]) @ plane
    means = directions * 3 / np.sin(np.pi / n_clusters)
    is_discriminative = rng.random(n_points) < 0.5
    class_clusters = rng.integers(n_classes, size=n_points)
    common_clusters = rng.integers(n_classes, n_clusters, n_points)
    clusters = np.where(is_discriminative, class_clusters, common_clusters)
    points = rng.normal(means[clusters], rng.uniform(0.7, 1.3, means.shape)[clusters])
    logits = is_discriminative[:, None] * (points @ means[:n_classes].T)
    return points, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1), is_discriminative


def _fit_mixture(moments: np.ndarray, n_components: int, random_state: int | None) -> Mixture:
    """Fit a mixture to equally weighted points by EM, from k-means++ seeds."""
    seeds = kmeans_plusplus(np.hsplit(moments, 2)[0], n_components, random_state=random_state)[0]
    mixture, previous = Mixture.from_means(seeds), -np.inf
    while True:
        log_density, responsibilities = _normalize_log_terms(mixture.compute_log_terms(moments))
        if log_density.mean() - previous < MIXTURE_TOLERANCE:
            return mixture
        mixture, previous = mixture.update_components(moments, responsibilities), log_density.mean()


def _predict_labels(
    design: np.ndarray, labels: np.ndarray, coef: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the log probability of each point's label, and the probabilities of all classes."""
    logits = np.matvec(design, coef)  # for two rows, three times as fast as a matrix product
    log_sums, probabilities = _normalize_log_terms(logits)
    return logits[labels, np.arange(len(labels))] - log_sums, probabilities


def _normalize_log_terms(log_terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the log-sum-exp and the softmax of each column, from one pass of `exp`."""
    maxima = log_terms.max(axis=0)
    terms = np.exp(log_terms - maxima)
    sums = terms.sum(axis=0)
    return maxima + np.log(sums), terms / sums
