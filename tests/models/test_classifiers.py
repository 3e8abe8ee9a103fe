import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.spatial.distance import cdist
from scipy.special import softmax
from sklearn.datasets import make_blobs
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import normalize
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import parametrize_with_checks

from leafkit import KernelSVM, SparseCodingEncoder, load_catalog, read_image
from leafkit.models.classifiers import RBF, BalancedRidge, compute_balancing_weights
from leafkit.models.probabilities import fit_temperature

X, Y = make_blobs([30, 12, 20], 5, cluster_std=4, random_state=0)
X = X / 15


@parametrize_with_checks([KernelSVM(), BalancedRidge()])
def test_classifiers_pass_scikit_learn_checks(estimator, check):
    check(estimator)


def test_kernel_svm_equals_one_versus_rest():
    reference = OneVsRestClassifier(SVC(C=100, gamma=1)).fit(X, Y).decision_function(X + 0.02)
    np.testing.assert_allclose(
        KernelSVM().fit(X, Y).decision_function(X + 0.02), reference, atol=5e-3
    )


def test_balanced_ridge_equals_weighted_regression():
    model = BalancedRidge().fit(X, Y)
    points, weights = normalize((X - X.mean(0)) / model.scale_), len(Y) / 3 / np.bincount(Y)[Y]
    reference = Ridge(0.1, fit_intercept=False).fit(points, np.eye(3)[Y] - 1 / 3, weights)
    np.testing.assert_allclose(model.decision_function(X), points @ normalize(reference.coef_).T)
    expected = cdist(X[:4], X, "seuclidean", V=model.scale_**2) ** 2
    np.testing.assert_allclose(model.compute_distances(X[:4], X), expected, atol=1e-9)


def test_compute_balancing_weights_equalises_classes_and_groups():
    weights = compute_balancing_weights(np.array([0, 0, 0, 1, 1]), ["a", "a", "b", "c", "c"])
    np.testing.assert_allclose(weights / weights.sum(), [1 / 8, 1 / 8, 1 / 4, 1 / 4, 1 / 4])


def test_compute_gradient_equals_finite_differences():
    ridge, features = BalancedRidge().fit(X, Y), X[0] + 0.01
    expected = approx_fprime(features, lambda f: ridge.decision_function(f[None])[0, 2])
    np.testing.assert_allclose(ridge.compute_gradient(features, 2), expected, atol=1e-5)
    expected = approx_fprime(features, lambda f: np.exp(-((X - f) ** 2).sum(axis=1)) @ (Y - 1))
    np.testing.assert_allclose(RBF().compute_gradient(features, X, Y - 1.0), expected, atol=1e-5)


def test_encoder_and_svm_work_in_grid_search(tree):
    catalog = load_catalog(tree)
    pipeline = make_pipeline(SparseCodingEncoder(n_batches=3), KernelSVM())
    search = GridSearchCV(pipeline, {"sparsecodingencoder__n_atoms": [8, 24]}, cv=2)
    search.fit([read_image(path) for path in catalog["path"]], catalog["family"].to_numpy(str))
    assert search.best_score_ > 0.9


def test_fit_temperature_recovers_true_value():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(5000, 6))
    labels = (scores / 0.4 + rng.gumbel(size=scores.shape)).argmax(axis=1)
    assert fit_temperature(scores, labels, 5000) == pytest.approx(0.4, rel=0.05)


def test_fit_temperature_limits_confidence_on_small_samples():
    assert softmax(np.eye(2)[0] / fit_temperature(np.eye(2), np.arange(2), 2))[0] == pytest.approx(
        5 / 6, 1e-3
    )


@pytest.mark.parametrize("classifier_type", [KernelSVM, BalancedRidge])
def test_set_fitted_state_restores_scores(classifier_type):
    fitted = classifier_type().fit(X, Y)
    restored = classifier_type().set_fitted_state(fitted.get_fitted_state())
    np.testing.assert_array_equal(restored.decision_function(X), fitted.decision_function(X))
