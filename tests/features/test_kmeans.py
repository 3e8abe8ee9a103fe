import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans

from leafkit.features.visual_words import find_nearest_centres, fit_kmeans, subsample_rows


@given(st.integers(0, 150), st.integers(1, 200), st.sampled_from([1, 2, 63, 64, 128]))
def test_find_nearest_centres_matches_scipy(n, k, length):
    rng = np.random.default_rng(n + k)
    points, centres = rng.random((n, length)), rng.random((k, length))
    distances = cdist(points, centres, "sqeuclidean")
    actual = distances[np.arange(n), find_nearest_centres(points, centres)]
    np.testing.assert_allclose(actual, distances.min(axis=1), atol=1e-4)


def test_fit_kmeans_matches_scikit_learn():
    points = np.random.default_rng(0).normal(size=(600, 5)).astype(np.float32)
    start = fit_kmeans(points, 12, iterations=0)[0]
    oracle = KMeans(12, init=start, n_init=1, max_iter=5, tol=0).fit(points)
    centres, assignments = fit_kmeans(points, 12, iterations=5)
    np.testing.assert_allclose(centres, oracle.cluster_centers_, atol=1e-5)
    means = [points[assignments == k].mean(axis=0) for k in range(12)]
    np.testing.assert_allclose(centres, means, atol=1e-5)


def test_fit_kmeans_gives_duplicate_points_one_centre():
    points = np.zeros((1000, 128), np.float32)
    points[::100] = np.random.default_rng(0).random((10, 128))
    before = points.copy()
    centres, assignments = fit_kmeans(points, 50)
    assert len(centres) == 11
    np.testing.assert_array_equal(centres[assignments], before)
    np.testing.assert_array_equal(points, before)


def test_fit_kmeans_returns_no_centres_for_no_points():
    assert fit_kmeans(np.empty((0, 128)), 5)[0].shape == (0, 128)


def test_find_nearest_centres_rejects_length_mismatch():
    with pytest.raises(ValueError, match="length 3"):
        find_nearest_centres(np.zeros((4, 3)), np.zeros((2, 5)))


def test_subsample_rows_draws_without_replacement():
    assert len(set(subsample_rows(np.arange(100), 90))) == 90
    assert subsample_rows(np.arange(5), 90).tolist() == [0, 1, 2, 3, 4]
