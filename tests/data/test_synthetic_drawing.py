from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from leafkit.data.synthetic import FULL_SIZE, draw_leaf, make_synthetic_catalog, planted_trait
from leafkit.data.synthetic.strokes import make_strokes, paint_strokes
from leafkit.errors import ImageError, InputError

CATALOG = make_synthetic_catalog()
PATHS = list(CATALOG.path)


def resize_like(image, reference):
    return cv2.resize(image.astype(np.float32), reference.shape[::-1], interpolation=cv2.INTER_AREA)


@given(st.integers(0, 10**6), st.integers(0, 59), st.integers(64, 700), st.booleans())
def test_draw_leaf_is_connected_with_uniform_white_border(seed, row, size, petiole):
    grey, mask, trait = draw_leaf(make_synthetic_catalog(60, seed).path[row], size, petiole=petiole)
    assert (grey.dtype, mask.dtype, trait.dtype) == (np.uint8, bool, bool)
    assert max(grey.shape) == size
    assert (grey[~mask] == 255).all()
    assert 60 < np.median(grey[mask]) < 235
    assert not trait[~mask].any()
    rows, columns = np.nonzero(mask)
    height, width = mask.shape
    borders = [rows.min(), columns.min(), height - 1 - rows.max(), width - 1 - columns.max()]
    assert min(borders) == pytest.approx(0.04 * size, abs=1.5)
    assert max(borders) <= 0.06 * size + 4  # the finest tips are narrower than a pixel
    assert np.bincount(ndimage.label(mask, np.ones((3, 3)))[0][mask]).max() > 0.99 * mask.sum()


@pytest.mark.parametrize("path", PATHS[::67])
def test_draw_leaf_is_consistent_across_sizes(path):
    full = draw_leaf(path, FULL_SIZE)
    for size in (64, 300, 512, 1024):
        grey, mask, trait = draw_leaf(path, size)
        inner = ndimage.binary_erosion(mask, iterations=2)
        assert np.corrcoef(grey[inner], resize_like(full.grey, grey)[inner])[0, 1] > 0.9
        assert np.mean(mask != (resize_like(full.mask, mask) > 0.5)) < 0.02
        assert np.mean(trait != (resize_like(full.trait, mask) > 0.5)) < 0.005


def test_draw_leaf_is_thread_safe():
    paths = PATHS[:12]
    with ThreadPoolExecutor(4) as pool:
        threaded = list(pool.map(lambda path: draw_leaf(path, 256).grey.tobytes(), paths))
    assert threaded == [draw_leaf(path, 256).grey.tobytes() for path in paths]
    assert len(set(threaded)) == len(paths)


@pytest.mark.parametrize("path", PATHS[::80])
def test_draw_leaf_adds_narrow_petiole_below_blade(path):
    widths = [draw_leaf(path, 400, petiole=flag).mask.sum(axis=1) for flag in (False, True)]
    blade_width, petiole_width = (rows[rows > 0][-12:].max() for rows in widths)
    assert petiole_width < 14 < blade_width


def test_draw_leaf_trait_mask_matches_planted_trait():
    thirds, checked_count = {"apex": 0, "middle": 1, "base": 2}, 0
    for path in PATHS[::7]:
        grey, mask, trait = draw_leaf(path, 512)
        planted = planted_trait(path)
        assert trait.any() == planted.present
        if not planted.present:
            continue
        checked_count += 1
        assert 0.01 < trait.sum() / mask.sum() < 0.07
        rows = np.nonzero(mask)[0]
        level = (np.nonzero(trait)[0].mean() - rows.min()) / np.ptp(rows)
        assert int(3 * level) == thirds[planted.level]
        margin_distance = ndimage.distance_transform_edt(mask)
        assert (np.median(margin_distance[trait]) < 0.05 * 512) == (planted.band == "margin")
        inner = margin_distance > 3
        assert grey[trait & inner].std() > grey[~trait & inner].std()
    assert checked_count > 30


def test_draw_leaf_adds_halftone_only_to_plates():
    def measure_halftone_peak(path):
        grey = draw_leaf(path, 1024).grey.astype(float)
        row, column = np.array(grey.shape) // 2
        spectrum = abs(np.fft.fft2(grey[row - 64 : row + 64, column - 64 : column + 64]))
        diagonal = spectrum[10:24, 10:24]
        return diagonal.max() / np.median(diagonal)

    peaks = CATALOG[::20].groupby("collection").path.agg(lambda p: [*map(measure_halftone_peak, p)])
    assert min(peaks["Plates"]) > max(peaks["Slides"])


def test_draw_leaf_minor_veins_enclose_hundreds_of_areoles():
    for path in CATALOG.path[CATALOG.collection == "Slides"][::60]:
        grey, mask, _ = draw_leaf(path, FULL_SIZE)
        tissue = mask & (grey > cv2.GaussianBlur(grey, (0, 0), 8))
        assert (np.bincount(ndimage.label(tissue)[0].ravel()) > 40).sum() > 500


@given(st.floats(0.2, 9), st.floats(0, 2 * np.pi))
def test_paint_strokes_ink_is_proportional_to_area(width, angle):
    canvas, half = np.zeros((140, 140), np.float32), np.array([60 * np.exp(1j * angle)])
    paint_strokes(canvas, make_strokes(-half, half, width, 0.5), 1.0, -70.5 + 70.5j)
    area = 120 * width + np.pi * width**2 / 4
    assert canvas.sum() == pytest.approx(0.5 * area, rel=0.06 if width >= 1 else 0.45)


@pytest.mark.parametrize(
    "path",
    ["synthetic", "oak.png", PATHS[0].replace(":v", ":v99"), PATHS[0].replace("aceae", "")],
)
def test_draw_leaf_rejects_unknown_path(path):
    with pytest.raises(ImageError, match="not a leaf"):
        draw_leaf(path, 64)


@pytest.mark.parametrize("size", [0, -5, 100_000, 64.0])
def test_draw_leaf_rejects_invalid_size(size):
    with pytest.raises(InputError, match="px"):
        draw_leaf(PATHS[0], size)
