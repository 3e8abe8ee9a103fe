from dataclasses import fields

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import ellipe

from leafkit.features.morphometrics import (
    CHARACTER_NAMES,
    Structure,
    compute_character_vector,
    label_structures,
    measure_leaf,
)

Y, X = np.mgrid[-300:301, -300:301]
CENTER = 300


def measure_mask(mask):
    return measure_leaf(np.where(mask, 120, 255).astype(np.uint8), mask)


def make_ellipse(half_width=140, half_length=280):
    return (X / half_width) ** 2 + (Y / half_length) ** 2 <= 1


def make_polygon(vertices):
    """Test each pixel centre, because fillPoly also includes the pixels on the edges."""
    canvas = np.zeros((601 * 3, 601 * 3), np.uint8)
    corners = np.rint((np.asarray(vertices) + CENTER) * 3 + 1).astype(np.int32)
    return cv2.fillPoly(canvas, [corners], 1)[1::3, 1::3] > 0


def make_serrate_leaf(teeth_per_side=10, height=10):
    """Return a blade whose parallel sides carry triangular teeth from y=-150 to y=150."""
    y = np.linspace(150, -150, 2 * teeth_per_side + 1)
    right = np.array([(100, 210), *np.c_[100 + height * (np.arange(len(y)) % 2), y], (100, -210)])
    return make_polygon([(0, 280), *right, (0, -280), *(right[::-1] * (-1, 1))])


@pytest.mark.parametrize("half_width", [50, 140, 230])
def test_measure_leaf_matches_analytic_ellipse(half_width):
    leaf = measure_mask(make_ellipse(half_width))
    perimeter = 4 * 280 * ellipe(1 - (half_width / 280) ** 2)
    angle = 2 * np.degrees(np.arctan(half_width * np.sqrt(0.75) / 140))
    assert leaf.area_px == pytest.approx(np.pi * half_width * 280, rel=0.002)
    assert leaf.perimeter_px == pytest.approx(perimeter, rel=0.005)
    assert (leaf.length_px, leaf.width_px) == pytest.approx((560, 2 * half_width), abs=1.5)
    assert leaf.length_to_width == pytest.approx(280 / half_width, rel=0.015)
    assert leaf.widest_position == pytest.approx(0.5, abs=0.01)
    assert (leaf.apex_angle, leaf.base_angle) == pytest.approx((angle, angle), abs=1)
    assert leaf.asymmetry < 0.01
    np.testing.assert_allclose(leaf.geometry.length_line, [(300, 580), (300, 20)], atol=1.5)
    assert abs(leaf.geometry.width_line[:, 0] - CENTER) == pytest.approx(half_width, abs=1.5)
    assert (leaf.toothed, leaf.tooth_count, leaf.lobe_count, leaf.hole_area_px) == (False, 0, 0, 0)
    assert np.isnan(leaf.tooth_height_px)


@pytest.mark.parametrize(("left", "right", "widest_y"), [(120, 120, 100), (100, 130, -80)])
def test_measure_leaf_matches_analytic_kite(left, right, widest_y):
    leaf = measure_mask(make_polygon([(0, 280), (right, widest_y), (0, -280), (-left, widest_y)]))
    apex_angle, base_angle = (
        np.degrees(np.arctan(np.array([left, right]) / height)).sum()
        for height in (280 + widest_y, 280 - widest_y)
    )
    assert (leaf.apex_angle, leaf.base_angle) == pytest.approx((apex_angle, base_angle), abs=1)
    assert leaf.widest_position == pytest.approx((280 - widest_y) / 560, abs=0.01)
    assert leaf.asymmetry == pytest.approx((right - left) / (right + left), abs=0.01)


def test_measure_leaf_starts_axis_in_cordate_sinus_and_includes_basal_lobes_in_length():
    right = np.array([(60, 280), (150, 240), (180, 100)])
    leaf = measure_mask(make_polygon([(0, 200), *right, (0, -280), *(right[::-1] * (-1, 1))]))
    np.testing.assert_allclose(leaf.geometry.axis - CENTER, [(0, 200), (0, -280)], atol=2)
    assert leaf.length_px == pytest.approx(560, abs=2)
    assert leaf.lobe_count == 0


@pytest.mark.parametrize("teeth_per_side", [6, 10, 15])
def test_measure_leaf_matches_drawn_teeth(teeth_per_side):
    leaf = measure_mask(make_serrate_leaf(teeth_per_side))
    assert (leaf.toothed, leaf.tooth_count) == (True, 2 * teeth_per_side)
    assert leaf.tooth_spacing_px == pytest.approx(300 / teeth_per_side, rel=0.05)
    assert leaf.tooth_height_px == pytest.approx(10, abs=1)


@pytest.mark.parametrize("lobe_count", [3, 5, 7])
def test_measure_leaf_counts_palmate_lobes(lobe_count):
    angles = np.linspace(-1, 1, 2 * lobe_count - 1) * 0.25 * lobe_count
    radii = np.where(np.arange(len(angles)) % 2, 130, 300 - 30 * abs(angles))
    lobes = np.c_[radii * np.sin(angles), 50 - radii * np.cos(angles)]
    assert measure_mask(make_polygon([(0, 150), *lobes])).lobe_count == lobe_count


def test_measure_leaf_does_not_count_one_bite_as_lobe_or_tooth():
    leaf = measure_mask(make_ellipse() & (np.hypot(X - 130, Y) > 60))
    assert (leaf.lobe_count, leaf.toothed) == (0, False)


@pytest.mark.parametrize("is_open", [True, False])
def test_measure_leaf_finds_hole_whether_mask_is_open_or_filled(is_open):
    blade, hole = make_ellipse(), np.hypot(X - 60, Y) < 20
    grey = np.where(blade & ~hole, 120, 255).astype(np.uint8)
    leaf = measure_leaf(grey, blade & ~hole if is_open else blade)
    assert (leaf.hole_area_px, leaf.area_px) == (hole.sum(), blade.sum() - hole.sum())


def test_measure_leaf_leaves_small_or_ragged_margin_unresolved():
    noise = cv2.GaussianBlur(np.random.default_rng(0).normal(size=X.shape), (0, 0), 1)
    for mask in (make_ellipse(30, 60), np.hypot(X / 140, Y / 280) + 0.1 * noise < 1):
        leaf = measure_mask(mask)
        assert (leaf.toothed, leaf.tooth_count) == (None, None)


def test_measure_leaf_reports_teeth_but_no_count_for_short_blade():
    leaf = measure_mask(make_serrate_leaf()[::2, ::2])
    assert (leaf.toothed, leaf.tooth_count) == (True, None)


def test_measure_leaf_counts_pinnate_lobes():
    right = np.array([(150, 150), (50, 90), (170, 20), (50, -30), (150, -130), (40, -110)])
    leaf = measure_mask(make_polygon([(0, 280), *right, (0, -280), *(right[::-1] * (-1, 1))]))
    assert leaf.lobe_count == 7  # 3 pairs and the terminal lobe


def test_measure_leaf_ignores_smaller_components():
    assert measure_mask(make_ellipse() | (X > 280) & (Y > 280)).area_px == make_ellipse().sum()


@pytest.mark.parametrize(
    ("grey", "mask", "message"),
    [
        (np.zeros((20, 20)), np.ones((20, 20), bool), "grey must be .* float64"),
        (np.zeros((20, 20), np.uint8), np.ones((20, 21), bool), r"mask must be .*\(20, 21\)"),
        (np.zeros((20, 20), np.uint8), np.zeros((20, 20), bool), "got 0 px"),
        (np.zeros((20, 20), np.uint8), np.eye(20, dtype=bool), "got 1 px"),
    ],
)
def test_measure_leaf_rejects_invalid_input(grey, mask, message):
    with pytest.raises(ValueError, match=message):
        measure_leaf(grey, mask)


@given(st.integers(0, 2**32 - 1), st.integers(12, 90), st.integers(12, 90), st.floats(-0.3, 0.02))
def test_measure_leaf_returns_bounded_values_for_arbitrary_blobs(seed, height, width, threshold):
    rng = np.random.default_rng(seed)
    mask = cv2.GaussianBlur(rng.normal(size=(height, width)), (0, 0), 3) > threshold
    mask[2:11, 2:11] = True
    grey = rng.integers(256, size=mask.shape, dtype=np.uint8)
    grey.flags.writeable = mask.flags.writeable = False
    leaf = measure_leaf(grey, mask)
    assert 0 < leaf.area_px <= mask.sum()
    assert max(leaf.length_px, leaf.width_px) <= np.hypot(height, width)
    assert 0 <= leaf.widest_position <= 1
    assert 0 <= leaf.asymmetry <= 1
    assert not np.isinf(compute_character_vector(leaf)).any()


def test_compute_character_vector_is_invariant_to_scale_and_mirroring():
    mask = make_serrate_leaf()
    expected = compute_character_vector(measure_mask(mask))
    assert expected.shape == (len(CHARACTER_NAMES),)
    characters = dict(zip(CHARACTER_NAMES, expected, strict=True))
    assert characters["tooth_count"] == 20
    assert characters["relative_tooth_spacing"] == pytest.approx(30 / 560, rel=0.05)
    assert np.isnan(characters["palmate"])
    for variant in (mask[:, ::-1], mask.repeat(2, axis=0).repeat(2, axis=1)):
        actual = compute_character_vector(measure_mask(variant))
        np.testing.assert_allclose(actual, expected, rtol=0.04, atol=0.01)


def test_measure_leaf_returns_builtin_scalars():
    leaf = measure_mask(make_serrate_leaf())
    types = {type(getattr(leaf, field.name)) for field in fields(leaf) if field.name != "geometry"}
    assert types == {float, int, bool, type(None)}


def test_label_structures_names_margin_damage_and_background():
    leaf = measure_mask(make_serrate_leaf() & (np.hypot(X - 40, Y) > 10))
    expected = {
        (110, 15): Structure.TOOTH_APEX,
        (105, 7): Structure.TOOTH_FLANK,
        (100, 0): Structure.TOOTH_SINUS,
        (50, 245): Structure.UNTOOTHED_MARGIN,
        (40, 0): Structure.DAMAGE,
        (-40, 0): Structure.UNRESOLVED,
        (200, 0): Structure.BACKGROUND,
        (-900, 0): Structure.BACKGROUND,
    }
    assert label_structures(leaf, np.add(list(expected), CENTER), 16) == list(expected.values())
    assert label_structures(leaf, np.empty((0, 2)), 16) == []


@pytest.mark.parametrize(
    ("points", "patch_size", "message"),
    [([1, 2], 16, "points"), ([[1, np.nan]], 16, "points"), ([[1, 2]], 0, "patch_size")],
)
def test_label_structures_rejects_invalid_input(points, patch_size, message):
    with pytest.raises(ValueError, match=message):
        label_structures(measure_mask(make_ellipse(30, 60)), points, patch_size)


def test_measure_leaf_does_not_report_lobes_as_teeth():
    y = np.linspace(240, -240, 121)
    right = np.c_[50 + 70 * abs(np.sin(y * np.pi / 80)), y]
    leaf = measure_mask(make_polygon([(0, 280), *right, (0, -280), *(right[::-1] * (-1, 1))]))
    assert leaf.lobe_count >= 11
    assert leaf.toothed is False


def test_measure_leaf_starts_axis_at_petiole():
    blade = make_ellipse()
    petiole = ~blade & (abs(X - 40) < 4) & (Y > 0)
    leaf = measure_leaf(np.zeros(X.shape, np.uint8), blade, petiole_mask=petiole)
    np.testing.assert_allclose(leaf.geometry.axis[0] - CENTER, (40, 268), atol=2)
