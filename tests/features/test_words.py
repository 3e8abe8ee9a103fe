import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.special import softmax

from leafkit.features.visual_words import (
    compute_root_intersection,
    count_hard_votes,
    count_kernel_votes,
    pool_sums,
)


@given(st.integers(0, 120), st.integers(1, 140))
def test_count_votes_matches_definitions(n, k):
    rng = np.random.default_rng(n * k)
    descriptors, words = rng.random((n, 128)) / 6, rng.random((k, 128)) / 6
    cells = rng.integers(4, size=n)
    cell_indicator, distances = np.eye(4)[cells].T, cdist(descriptors, words, "sqeuclidean")
    hard = cell_indicator @ np.eye(k)[distances.argmin(axis=1)]
    np.testing.assert_array_equal(count_hard_votes(descriptors, cells, words, 4), hard)
    widths = (0.02, 0.1, 1.0)
    soft = [cell_indicator @ softmax(-distances / (2 * width**2), axis=1) for width in widths]
    np.testing.assert_allclose(
        count_kernel_votes(descriptors, cells, words, 4, widths), soft, atol=1e-3
    )


def test_count_kernel_votes_rejects_cell_out_of_range():
    with pytest.raises(ValueError, match="cell from 0 to 3"):
        count_kernel_votes(np.zeros((1, 8)), np.array([4]), np.zeros((2, 8)), 4, [0.1])


def test_pool_sums_weights_and_orders_levels():
    counts = np.zeros((16, 2), np.float32)
    counts[2, 0], counts[12, 1] = 3, 1  # row 0, column 2; row 3, column 0
    expected = np.zeros((21, 2))
    expected[0] = 3 / 4, 1 / 4
    expected[1 + 1, 0], expected[1 + 2, 1] = 3 / 4, 1 / 4
    expected[5 + 2, 0], expected[5 + 12, 1] = 3 / 2, 1 / 2
    np.testing.assert_allclose(pool_sums(counts, 3), expected.ravel() / 4)
    np.testing.assert_allclose(pool_sums(counts[:4], 2), [0.5, 0, 0, 0, 0, 0, 0.5, 0, 0, 0])
    np.testing.assert_allclose(pool_sums(np.array([[1.0, 3.0]]), 1), [0.25, 0.75])
    assert not pool_sums(np.zeros((16, 2)), 3).any()


@given(st.integers(0, 140), st.integers(1, 140), st.sampled_from([1, 64, 200, 1100]))
def test_compute_root_intersection_matches_cityblock_identity(m, n, bins):
    rng = np.random.default_rng(m)
    a, b = rng.random((m, bins)), rng.random((n, bins))
    for x, y in ((a, b), (a, a)):
        left, right = np.sqrt(x).sum(axis=1)[:, None], np.sqrt(y).sum(axis=1)
        shared = (left + right - cdist(np.sqrt(x), np.sqrt(y), "cityblock")) / 2
        expected = shared / np.sqrt(left * right)
        np.testing.assert_allclose(compute_root_intersection(x, y), expected, atol=1e-5)


def test_compute_root_intersection_is_zero_for_empty_histogram():
    histograms = np.array([[0, 0], [0.5, 0.5]])
    np.testing.assert_allclose(
        compute_root_intersection(histograms, histograms), [[0, 0], [0, 1]], 1e-6
    )
