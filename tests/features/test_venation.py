import cv2
import numpy as np
import pytest
from skimage.filters import sato

from leafkit.features.morphometrics import Structure, label_structures, measure_leaf
from leafkit.features.venation import VeinFramework, _compute_ridge_response, trace_veins

Y, X = np.mgrid[:1000, :600]
BLADE = ((X - 300) / 280) ** 2 + ((Y - 500) / 480) ** 2 <= 1
BASE, APEX = 300 + 980j, 300 + 20j


def draw_network(spacing):
    """Return a jittered grid, its nodes and its density. A regular grid is a halftone screen."""
    nodes = np.stack(np.mgrid[0:621:spacing, 0:1021:spacing], axis=-1).astype(float)
    nodes += np.random.default_rng(0).normal(0, 0.15 * spacing, nodes.shape)
    lines = [np.rint(16 * line).astype(np.int32) for line in (*nodes, *nodes.transpose(1, 0, 2))]
    grey = cv2.polylines(np.full(BLADE.shape, 200, np.uint8), lines, False, 140, 1, cv2.LINE_AA, 4)
    cell_length = sum(np.linalg.norm(np.diff(nodes, axis=axis), axis=2).mean() for axis in (0, 1))
    return grey, nodes, cell_length / spacing**2


def draw_veins(*, angle=60, lateral_primaries=False, tissue=200):
    """Return a blade with a midvein and 6 pairs of secondaries."""
    grey = np.full(BLADE.shape, tissue, np.uint8)
    for side in (-1, 1):
        for y in range(300, 851, 110):
            end = (300 + side * 400, round(y - 400 / np.tan(np.radians(angle))))
            cv2.line(grey, (300, y), end, 90, 3, cv2.LINE_AA)
        if lateral_primaries:
            cv2.line(grey, (300, 975), (300 + side * 270, 500), 40, 8, cv2.LINE_AA)
    cv2.line(grey, (300, 980), (300, 20), 40, 10)
    return np.where(BLADE, cv2.GaussianBlur(grey, (0, 0), 0.7), 255).astype(np.uint8)


@pytest.mark.parametrize("angle", [40, 60, 80])
@pytest.mark.parametrize("is_inverted", [False, True])
def test_trace_veins_matches_drawn_secondaries(angle, is_inverted):
    grey = draw_veins(angle=angle)
    veins = trace_veins(~grey if is_inverted else grey, BLADE, BASE, APEX)
    assert (veins.framework, veins.secondary_count) == (VeinFramework.PINNATE, 12)
    assert veins.secondary_angle == pytest.approx(angle, abs=2)
    assert abs(veins.midvein.real - 300).max() < 4
    assert np.isnan(veins.density)


def test_trace_veins_finds_lateral_primaries():
    veins = trace_veins(draw_veins(lateral_primaries=True), BLADE, BASE, APEX)
    assert veins.framework is VeinFramework.PALMATE


@pytest.mark.parametrize("grid_spacing", [12, 20])
def test_trace_veins_matches_density_and_areole_area_of_jittered_grid(grid_spacing):
    grey, _, density = draw_network(grid_spacing)
    cv2.line(grey, (300, 980), (300, 20), 40, 6)
    veins = trace_veins(cv2.GaussianBlur(grey, (0, 0), 0.7), BLADE, BASE, APEX)
    assert veins.density == pytest.approx(density, rel=0.05)
    assert veins.areole_area == pytest.approx(grid_spacing**2, rel=0.1)


@pytest.mark.parametrize("noise", [0, 15])
def test_trace_veins_reports_nothing_without_veins(noise):
    grey = np.random.default_rng(0).normal(128, noise, BLADE.shape).astype(np.uint8)
    veins = trace_veins(grey, BLADE, BASE, APEX)
    assert (veins.framework, veins.secondary_count) == (None, None)
    assert np.isnan([veins.secondary_angle, veins.density, veins.areole_area]).all()
    assert not (veins.primary_mask | veins.secondary_mask | veins.finer_mask).any()


def test_trace_veins_does_not_report_noise_beside_midvein_as_veins():
    grey = np.random.default_rng(0).normal(150, 15, BLADE.shape).astype(np.uint8)
    veins = trace_veins(cv2.line(grey, (300, 980), (300, 20), 40, 10), BLADE, BASE, APEX)
    assert veins.primary_mask.any()
    assert veins.secondary_count is None
    assert np.isnan(veins.density)


def test_compute_ridge_response_matches_sato_filter():
    image = draw_veins()[400:600, 200:400].astype(np.float32)
    expected = sato(image, sigmas=[3], mode="mirror")
    actual = _compute_ridge_response(image, (3,))
    np.testing.assert_allclose(actual[20:-20, 20:-20], expected[20:-20, 20:-20], atol=1.5)


def test_label_structures_names_veins_by_order():
    network, nodes, _ = draw_network(20)
    leaf = measure_leaf(draw_veins(angle=45, tissue=network), BLADE)
    expected = {
        (300, 460): Structure.PRIMARY_VEIN,
        (400, 420): Structure.SECONDARY_VEIN,
        tuple(nodes[20, 24]): Structure.FINER_VEIN,
        tuple(nodes[20:22, 23:25].mean(axis=(0, 1))): Structure.AREOLE,
    }
    assert label_structures(leaf, list(expected), 16) == list(expected.values())
