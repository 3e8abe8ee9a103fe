import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import norm
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.utils.estimator_checks import check_estimator

from leafkit.errors import InputError
from leafkit.features.differences import (
    DifferenceModel,
    Mixture,
    sample_toy_points,
    score_centres,
)


@pytest.mark.parametrize(("n_features", "n_classes"), [(2, 2), (8, 2), (8, 3), (128, 2)])
def test_fit_recovers_discriminative_points(n_features, n_classes):
    for seed in range(3):
        X, y, is_discriminative = sample_toy_points(600, n_features, n_classes, random_state=seed)
        assert roc_auc_score(is_discriminative, DifferenceModel().fit(X, y).u_) > 0.95


def test_fit_matches_published_equations():
    X, y, _ = sample_toy_points(200, 2, 3)
    model = DifferenceModel(penalty=2, max_iter=2).fit(X, y)
    points = (X - X.mean(axis=0)) / X.std(axis=0)

    def compute_density(mixture):
        parts = zip(*mixture, strict=True)
        return sum(w * norm.pdf(points, mean, var**0.5).prod(axis=1) for w, mean, var in parts)

    weights, intercepts = model.coef_[:, :-1], model.coef_[:, -1]
    label = softmax(points @ weights.T + intercepts, axis=1)[np.arange(200), y]
    discriminative = model.prior_ * compute_density(model.discriminative_) * label
    likelihood = discriminative + (1 - model.prior_) * compute_density(model.common_) / 3
    np.testing.assert_allclose(model.u_, discriminative / likelihood, atol=1e-12)
    np.testing.assert_allclose(
        model.compute_posterior(X, y), discriminative / likelihood, atol=1e-12
    )
    assert model.objective_[-1] == pytest.approx(
        (np.log(likelihood).sum() - (weights**2).sum()) / 200
    )
    position, evidence = model.compute_evidence(X, y)
    ratio = compute_density(model.discriminative_) / compute_density(model.common_)
    np.testing.assert_allclose(np.exp([position, evidence]), [ratio, 3 * label])


def test_fit_converges_to_weighted_estimates():
    X, y, _ = sample_toy_points(300, 2, 3)
    model = DifferenceModel(tol=1e-10, max_iter=1000).fit(X, y)
    points = (X - X.mean(axis=0)) / X.std(axis=0)
    oracle = LogisticRegression(alpha=1, tol=1e-8).fit(points, y, sample_weight=model.u_)
    np.testing.assert_allclose(model.coef_[:, :-1], oracle.coef_, atol=5e-3)
    assert model.prior_ == pytest.approx(model.u_.mean(), abs=1e-4)
    for mixture, weights in ((model.discriminative_, model.u_), (model.common_, 1 - model.u_)):
        mean = np.average(points, axis=0, weights=weights)
        squares = np.average(points**2, axis=0, weights=weights)
        np.testing.assert_allclose(mixture.weights @ mixture.means, mean, atol=1e-3)
        moment = mixture.weights @ (mixture.variances + mixture.means**2)
        np.testing.assert_allclose(moment, squares, atol=1e-3)


@given(st.integers(4, 60), st.integers(1, 40), st.integers(2, 4), st.sampled_from([0, 0.4, 1, 50]))
def test_fit_never_decreases_objective(n, n_features, classes, spread):
    """Rounding makes duplicates and constant features; a spread of 0 makes all points equal."""
    X = np.round(np.random.default_rng(n).normal(size=(n, n_features)) * spread)
    model = DifferenceModel(3, tol=-1, max_iter=8).fit(X, np.arange(n) % classes)
    assert len(model.objective_) == 9
    assert (np.diff(model.objective_) > -1e-9).all()
    assert ((model.u_ >= 0) & (model.u_ <= 1)).all()


def test_fit_is_invariant_to_units_and_constant_features():
    X, y, _ = sample_toy_points(300)
    changed = np.column_stack([X * (1e6, 1e-6) + 5, np.full(300, 0.1)])
    expected = DifferenceModel().fit(X, y).u_
    np.testing.assert_allclose(DifferenceModel().fit(changed, y).u_, expected, atol=1e-4)


def test_update_components_keeps_empty_component_finite():
    moments = np.array([[1.0, 1.0], [3.0, 9.0]])
    mixture = Mixture.from_means(np.array([[0.0], [9.0]]))
    mixture = mixture.update_components(moments, np.array([[1, 1], [0, 0]]))
    assert [part.ravel().tolist() for part in mixture] == [[1, 0], [2, 9], [1, 1]]
    np.testing.assert_allclose(
        np.exp(mixture.compute_log_terms(moments)), [[norm.pdf(1)] * 2, [0, 0]]
    )
    assert mixture.update_components(moments, np.zeros((2, 2))) is mixture


def test_iterate_fit_yields_copies_until_gain_is_below_tol():
    X, y, _ = sample_toy_points(300)
    stages = list(DifferenceModel().iterate_fit(X, y))
    gains = np.diff(stages[-1].objective_)
    assert len(stages) == len(gains) + 1 > 2
    assert (gains[:-1] >= 1e-3).all() and gains[-1] < 1e-3
    assert stages[0].prior_ == 0.5
    np.testing.assert_array_equal(stages[1].u_, DifferenceModel(max_iter=1).fit(X, y).u_)
    np.testing.assert_array_equal(stages[1].u_, stages[1].compute_posterior(X, y))


def test_difference_model_rejects_invalid_labels():
    with pytest.raises(InputError, match="two classes"):
        DifferenceModel().fit(np.eye(4), ["oak"] * 4)
    with pytest.raises(InputError, match="label elm"):
        DifferenceModel().fit(np.eye(4), ["oak", "ash"] * 2).compute_posterior(
            np.eye(4), ["elm"] * 4
        )


def test_difference_model_passes_estimator_checks():
    check_estimator(DifferenceModel(max_iter=2), on_skip=None)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_score_centres_selects_only_class_specific_clusters(n_classes):
    rng = np.random.default_rng(0)
    means = [np.repeat([np.eye(4)[k], -np.ones(4)], 100, axis=0) for k in range(n_classes)]
    centres = [rng.normal(10 * mean) for mean in means]
    scores = score_centres(centres, DifferenceModel(1))["u"]
    for u in scores.reshape(n_classes, 200):
        np.testing.assert_array_equal(u > 0.9, np.arange(200) < 100)
    np.testing.assert_array_equal(scores, score_centres(centres, DifferenceModel(1), jobs=2)["u"])
