"""The permutation estimate of chance, against exhaustive enumeration and the real classifiers."""

from itertools import permutations

import numpy as np
import pytest
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import balanced_accuracy_score

from leafkit.models.classifiers import BalancedRidge, KernelSVM
from leafkit.models.method import Method
from leafkit.models.shape import CostSVM
from leafkit.study.chance import estimate_chance, is_class_symmetric, make_predictor


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("classifier", [BalancedRidge(), KernelSVM(gamma=0.1), CostSVM()])
def test_make_predictor_equals_refitted_classifier(classifier, class_count):
    rng = np.random.default_rng(0)
    train, test = rng.normal(size=(2, 31, 6))
    if isinstance(classifier, CostSVM):
        train, test = (np.linalg.norm(rows[:, None] - train, axis=2) for rows in (train, test))
    labels, groups = np.arange(31) % class_count, np.arange(31) // 3

    def fit_classifier(y):
        return Method("", len, classifier).fit_classifier(train, y, groups, 1)

    predict = make_predictor(fit_classifier(labels), fit_classifier, train, test, groups)
    for _ in range(10):
        permuted = rng.permutation(labels)
        np.testing.assert_array_equal(predict(permuted), fit_classifier(permuted).predict(test))


@pytest.mark.parametrize("class_sizes", [(2, 2, 2), (1, 1, 4), (1, 2, 3), (2, 5)])
def test_estimate_chance_is_within_one_point_of_exhaustive_mean(class_sizes):
    rng = np.random.default_rng(1)
    labels = np.repeat(range(len(class_sizes)), class_sizes)
    test_labels = np.repeat(range(len(class_sizes)), 3)
    train, test = (rng.normal(y[:, None], 0.6, (len(y), 2)) for y in (labels, test_labels))
    predictions = {
        permuted: RidgeClassifier().fit(train, permuted).predict(test)
        for permuted in set(permutations(labels))
    }
    expected = np.mean([balanced_accuracy_score(test_labels, p) for p in predictions.values()])
    estimate = estimate_chance(
        lambda permuted: predictions[tuple(permuted)],
        *(labels, test_labels, predictions[tuple(rng.permutation(labels))]),
        split_count=1,
        is_symmetric=True,
        rng=rng,
    )
    assert estimate == pytest.approx(expected, abs=1e-12 if len(set(class_sizes)) == 1 else 0.01)


def test_estimate_chance_uses_one_permutation_on_large_split():
    rng = np.random.default_rng(0)
    labels = np.repeat(range(19), range(100, 119))
    estimate = estimate_chance(
        lambda permuted: pytest.fail("a second permutation was fitted"),
        *(labels, labels, rng.permutation(labels)),
        split_count=10,
        is_symmetric=True,
        rng=rng,
    )
    assert estimate == pytest.approx(1 / 19, abs=0.015)


def test_is_class_symmetric_rejects_per_class_weights():
    assert is_class_symmetric(RidgeClassifier(class_weight="balanced"))
    assert not is_class_symmetric(RidgeClassifier(class_weight={"Rosaceae": 5}))
