import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leafkit.features import duplicates


def draw_leaf(seed):
    """Return an ellipse with random texture on white, and its mask."""
    mask = cv2.ellipse(np.zeros((160, 160), np.uint8), (80, 80), (40, 60), 0, 0, 360, 1, -1)
    texture = cv2.GaussianBlur(np.random.default_rng(seed).normal(0, 60, mask.shape), (0, 0), 1.5)
    return np.where(mask, 100 + texture, 255).astype(np.uint8), mask


def build_view(grey):
    return duplicates.extract_leaf_view(grey, (grey < 200).view(np.uint8), np.full_like(grey, 255))


def compare_images(first, second):
    views = build_view(first), build_view(second)
    a, b = (duplicates.build_signature(first, view)["leaf_spectrum"] for view in views)
    return duplicates.compare_leaves(*views, duplicates.estimate_poses(a, b[None])[1][0])


@given(st.integers(0, 99), st.floats(0, 360), st.floats(0.6, 1.1), st.booleans())
def test_compare_leaves_accepts_similarity_transform(seed, angle, scale, mirrored):
    grey, _ = draw_leaf(seed)
    matrix = cv2.getRotationMatrix2D((80, 80), angle, scale)
    copy = cv2.warpAffine(grey, matrix, grey.shape, borderValue=255)
    assert compare_images(grey, copy[::-1].copy() if mirrored else copy).is_duplicate


@given(st.integers(0, 99))
def test_compare_leaves_rejects_equal_outlines_with_different_textures(seed):
    assert not compare_images(draw_leaf(seed)[0], draw_leaf(seed + 1)[0]).is_duplicate


def test_compare_leaves_measures_applied_stretch():
    grey, _ = draw_leaf(0)
    comparison = compare_images(grey, cv2.resize(grey, (176, 160)))
    assert comparison.stretch == pytest.approx(0.1, abs=0.01)
    assert not comparison.is_duplicate


def test_measure_frame_error_ignores_pose_and_contrast_but_not_local_change():
    frame = cv2.resize(draw_leaf(0)[0], (64, 64), interpolation=cv2.INTER_AREA)
    assert duplicates.measure_frame_error(frame, np.rot90(frame).T * 0.5 + 20) < 1e-4
    changed = frame.copy()
    changed[2:5, 2:5] = 100
    assert duplicates.measure_frame_error(frame, changed) > duplicates.MAX_FRAME_ERROR
