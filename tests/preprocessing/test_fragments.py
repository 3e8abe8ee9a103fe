import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leafkit import InputError, load_leaf
from leafkit.preprocessing.fragments import tear_leaf, tear_mask

ELLIPSE = cv2.ellipse(np.zeros((200, 120), np.uint8), (60, 100), (50, 95), 0, 0, 360, 1, -1) > 0


@given(st.floats(0.2, 0.9), st.integers(0, 1000))
def test_tear_mask_keeps_one_piece_with_requested_area(fraction, seed):
    fragment = tear_mask(ELLIPSE, fraction, np.random.default_rng(seed))
    assert not (fragment & ~ELLIPSE).any()
    assert cv2.connectedComponents(fragment.view(np.uint8))[0] == 2
    assert fragment.sum() / ELLIPSE.sum() == pytest.approx(fraction, abs=0.04)


def test_tear_mask_removes_every_side_equally_often():
    rng = np.random.default_rng(0)
    frequency = np.mean([tear_mask(ELLIPSE, 0.5, rng) for _ in range(200)], axis=0)
    np.testing.assert_allclose(frequency[[10, 190, 100, 100], [60, 60, 15, 105]], 0.5, atol=0.12)


@pytest.mark.parametrize("fraction", [0, 1, 50, float("nan")])
def test_tear_mask_rejects_invalid_fraction(fraction):
    with pytest.raises(InputError, match="between 0 and 1"):
        tear_mask(ELLIPSE, fraction, np.random.default_rng(0))


@pytest.mark.parametrize("prepare", [True, False])
def test_tear_leaf_returns_prepared_leaf_at_same_resolution(tree, prepare):
    path = tree / "Fagaceae/Quercus alba/0.png"
    leaf = load_leaf(path, resolution=96, prepare=prepare, colour=True)
    original = leaf.grey.copy()
    fragment = tear_leaf(leaf, 0.5, np.random.default_rng(0))
    assert max(fragment.grey.shape) == 96 and fragment.colour.shape[:2] == fragment.mask.shape
    assert (fragment.grey[~fragment.mask] == 255).all() and fragment.mask.mean() > 0.3
    np.testing.assert_array_equal(leaf.grey, original)
