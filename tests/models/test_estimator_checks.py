"""scikit-learn's checks of `SparseCodingEncoder`, most of which assume a matrix as input."""

import pickle

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError, SkipTestWarning
from sklearn.utils import estimator_checks, get_tags

from leafkit import SparseCodingEncoder


def test_check_estimator_skips_matrix_checks_of_image_encoder():
    with pytest.warns(SkipTestWarning, match="requires input"):
        outcomes = estimator_checks.check_estimator(SparseCodingEncoder())
    assert {outcome["status"] for outcome in outcomes} == {"passed"}


@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_do_not_raise_errors_in_init_or_set_params,
        estimator_checks.check_estimator_repr,
        estimator_checks.check_estimator_tags_renamed,
        estimator_checks.check_get_params_invariance,
        estimator_checks.check_mixin_order,
        estimator_checks.check_no_attributes_set_in_init,
        estimator_checks.check_parameters_default_constructible,
        estimator_checks.check_set_params,
        estimator_checks.check_valid_tag_types,
    ],
)
def test_encoder_passes_checks_that_need_no_data(check):
    check("SparseCodingEncoder", SparseCodingEncoder())


def test_encoder_behaves_as_its_tags_declare():
    encoder = SparseCodingEncoder(8, n_batches=2)
    tags, images = get_tags(encoder), np.random.default_rng(0).random((3, 40, 40), np.float32)
    assert tags.requires_fit and tags.input_tags.three_d_array and not tags.target_tags.required
    with pytest.raises(NotFittedError):
        encoder.transform(images)
    features = encoder.fit_transform(images)
    assert [features.dtype] == tags.transformer_tags.preserves_dtype
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(encoder)).transform(images), features)
    np.testing.assert_array_equal(encoder.fit(images).transform(images[::-1]), features[::-1])
