import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import correlate

from leafkit import InputError, dense_sift


def compute_reference_sift(image, left, top):
    """Compute one descriptor directly from the definition."""
    gaussian = np.exp(-(np.arange(-2, 3) ** 2) / 1.28)
    kernels = np.gradient(np.outer(gaussian, gaussian))
    dy, dx = (correlate(image, 2 * k / abs(k).sum(), mode="nearest") for k in kernels)
    angles = np.arctan2(dy, dx)[..., None] - np.arange(8) * np.pi / 4
    channels = np.hypot(dx, dy)[..., None] * np.maximum(0, np.cos(angles)) ** 9
    weights = np.maximum(0, 1 - abs(np.arange(16) - np.arange(1.5, 16, 4)[:, None]) / 4)
    patch = channels[top : top + 16, left : left + 16]
    values = np.einsum("ry,cx,yxo->cro", weights, weights, patch).ravel()
    if (norm := np.linalg.norm(values)) < 1:
        return values.clip(max=0.2)
    values = (values / norm).clip(max=0.2)
    return values / np.linalg.norm(values)


@given(st.integers(16, 50), st.integers(16, 50), st.integers(3, 20), st.sampled_from([0.02, 1]))
def test_dense_sift_equals_definition(height, width, step, contrast):
    image = contrast * np.random.default_rng(height).random((height, width))
    tops, lefts = (range((n - 16) % step // 2, n - 15, step) for n in (height, width))
    corners = [(left, top) for top in tops for left in lefts]
    patches = dense_sift(image, step=step)
    np.testing.assert_array_equal(patches.centers, np.add(corners, 7.5))
    expected = [compute_reference_sift(image, *corner) for corner in corners]
    np.testing.assert_allclose(patches.descriptors, expected, atol=1e-5)


def test_dense_sift_equals_original_extractor(real_data):
    reference = np.load(real_data / "reference" / "dense_sift.npz")
    patches, inner = dense_sift(reference["image"]), reference["interior"]
    np.testing.assert_array_equal(patches.centers, reference["corners"] + 7.5)
    assert abs(patches.descriptors - reference["descriptors"])[inner].max() < 1e-5


def test_dense_sift_has_no_border_response():
    assert abs(dense_sift(np.ones((40, 40))).descriptors).max() < 1e-5


def test_dense_sift_rejects_colour_and_nan():
    for image in (np.zeros((20, 20, 3)), np.full((20, 20), np.nan)):
        with pytest.raises(InputError):
            dense_sift(image)
