import numpy as np
import pytest

from leafkit.models.classifiers import BalancedRidge, compute_class_scores
from leafkit.models.method import get_method
from leafkit.study.folds import draw_folds
from leafkit.study.held_out import score_folds


@pytest.mark.parametrize("class_count", [2, 4])
def test_score_folds_equals_refitting_ridge_with_shared_scale(class_count, monkeypatch):
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(16), np.arange(16) % 3 + 2)
    labels = groups % class_count
    features = 5 + rng.normal(size=(len(groups), 30)) + rng.normal(size=(class_count, 30))[labels]
    folds = draw_folds(labels, groups, 0)[1:]
    scores = score_folds(get_method("traits"), features, labels, groups, folds, 1)
    assert (np.isnan(scores[:, 0]) == ~np.any(folds, axis=0)).all()
    scale, normalize = (
        BalancedRidge().fit(features, labels).scale_,
        BalancedRidge.normalize_features,
    )

    def normalize_with_shared_scale(self, rows):
        self.scale_ = scale
        return normalize(self, rows)

    monkeypatch.setattr(BalancedRidge, "normalize_features", normalize_with_shared_scale)
    for is_test in folds:
        ridge = BalancedRidge().fit(features[~is_test], labels[~is_test], groups[~is_test])
        expected = compute_class_scores(ridge, features[is_test])
        np.testing.assert_allclose(scores[is_test], expected, atol=1e-8)
