import numpy as np
import pytest
from sklearn.naive_bayes import GaussianNB

from leafkit import InputError, Method, evaluate
from leafkit.study.calibration import compute_reliability_curve

OPTIONS = {"min_images": 4, "repeats": 1, "resolution": 64, "jobs": 1}


def test_evaluate_tears_only_test_leaves_and_says_so(tree):
    whole, torn = (evaluate(tree, method="traits", fragment=x, **OPTIONS) for x in (None, 0.5))
    np.testing.assert_array_equal(whole.fits[0].classifier.coef_, torn.fits[0].classifier.coef_)
    assert (whole.scores[0] != torn.scores[0]).all() and torn.accuracy > 2 * torn.chance
    assert "torn to 50%" in repr(torn) and "torn" not in repr(whole)
    assert torn.to_dict()["fragment"] == 0.5 and "torn to 50%" in torn.protocol
    with pytest.raises(InputError, match="needs whole test leaves"):
        compute_reliability_curve(torn)


def test_evaluate_with_fragment_defeats_feature_of_whole_outline(tree):
    method = Method("width", lambda leaf: [leaf.mask.shape[1] / len(leaf.mask)], GaussianNB())
    whole, torn = (evaluate(tree, method=method, fragment=x, **OPTIONS) for x in (None, 0.4))
    assert whole.accuracy == 1 and torn.accuracy < 0.7


def test_evaluate_rejects_percentage_as_fragment(tree):
    with pytest.raises(InputError, match="fragment must be a fraction"):
        evaluate(tree, fragment=50)
