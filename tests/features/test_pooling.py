import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.linalg import fractional_matrix_power

from leafkit.features.pooling import pool_maxima
from leafkit.features.traits import Moments, Samples


@given(st.integers(8, 60), st.integers(8, 60))
def test_pool_maxima_equals_reference_loop(height, width):
    rng = np.random.default_rng([height, width])
    centers = rng.integers(0, (width - 1, height - 1), (40, 2)) + 0.5
    codes = (rng.normal(size=(40, 6)) * (rng.random((40, 6)) < 0.3)).astype(np.float32)
    expected = np.zeros((21, 6), np.float32)
    for first, grid in ((0, 1), (1, 2), (5, 4)):
        for (x, y), code in zip(centers + 0.5, abs(codes), strict=True):
            cell = first + int(y) * grid // height * grid + int(x) * grid // width
            expected[cell] = np.maximum(expected[cell], code)
    maxima, patches = pool_maxima(sparse.csr_array(codes), centers, (height, width))
    np.testing.assert_array_equal(maxima, expected)
    np.testing.assert_array_equal(abs(codes)[patches, range(6)] * (patches >= 0), expected)


def make_samples(count):
    rng = np.random.default_rng(0)
    return Samples(rng.normal(size=(count, 4)), rng.random((count, 2)))


def test_moments_features_equal_scipy_matrix_power():
    values, points = make_samples(200)
    rows = np.column_stack([values, points[:, 1] / 2, abs(points[:, 0] - 0.5), np.full(200, 0.3)])
    products = np.average(rows[:, :, None] * rows[:, None], 0, points[:, 1] ** 2)
    expected = fractional_matrix_power(products, 0.4)[np.triu_indices(7)]
    np.testing.assert_allclose(
        Moments(make_samples(200)).compute_features()[-28:], expected, atol=1e-4
    )


def test_moments_influence_approximates_leave_one_out():
    samples, gradient = make_samples(2000), np.random.default_rng(1).normal(size=84)
    losses = [
        gradient
        @ (
            Moments(samples).compute_features()
            - Moments(Samples(*(np.delete(a, i, 0) for a in samples))).compute_features()
        )
        for i in range(20)
    ]
    np.testing.assert_allclose(
        Moments(samples).compute_influence(gradient)[:20], losses, rtol=0.05, atol=5e-5
    )
