"""Several leaves in one image, and artifacts of the classical segmenter, on synthetic images."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from leafkit import InputError
from leafkit.preprocessing.geometry import Viewport, compute_centroid, compute_iou
from leafkit.preprocessing.overrides import Override
from leafkit.preprocessing.pipeline import plan_leaves, plan_preparation, render_leaf
from leafkit.preprocessing.quality_flags import QualityFlag

SHAPE = (600, 800)
GREEN, BROWN, PAPER = (70, 115, 50), (150, 95, 45), (245, 243, 238)


def draw_blade(base, length, angle=0, width=0.25, teeth=0.0, petiole=0.15):
    """Mask an ovate leaf whose petiole ends at `base`; `angle` is clockwise from up."""
    t = np.linspace(0, 1, 400)
    half_width = width * np.sin(np.pi * t**0.8) * (1 - teeth * (t * 14 % 1))
    outline = np.concatenate([half_width - 1j * t, (-half_width - 1j * t)[::-1]]) - 1j * petiole
    points = (
        np.append(outline, [0, -1j * (petiole + 0.1)]) * length * np.exp(1j * np.radians(angle))
    )
    points = np.round(np.column_stack([points.real, points.imag]) + base).astype(np.int32)
    mask = cv2.fillPoly(np.zeros(SHAPE, np.uint8), [points[:-2]], 1)
    return cv2.line(mask, points[-2], points[-1], 1, 3)


def paint_sheet(masks, colours=None):
    sheet = np.full((*SHAPE, 3), PAPER, np.uint8)
    for mask, colour in zip(masks, colours or [GREEN] * len(masks), strict=True):
        sheet[mask > 0] = colour
    return sheet


def segment_sheet(sheet, override=None, *, petiole=True, **options):
    """Return the masks and the plans of the leaves; by default of all of them."""
    image = Image.fromarray(sheet)
    plans = plan_leaves(image, override or Override(), **{"leaves": "all"} | options)
    viewport = Viewport.from_size(image.size)
    return [plan.compute_mask(viewport, sheet, petiole=petiole) for plan in plans], plans


def assert_masks_match(actual, expected, min_iou=0.9):
    assert len(actual) == len(expected)
    assert min(map(compute_iou, actual, expected, strict=True)) > min_iou


@settings(max_examples=8)
@given(st.integers(1, 3), st.integers(1, 5), st.integers(0, 999), st.sampled_from([60, 110, 140]))
def test_all_leaves_are_returned_in_reading_order(row_count, column_count, seed, length):
    rng = np.random.default_rng(seed)
    expected = [
        draw_blade(
            (110 + 105 * column, 190 + 185 * row + rng.uniform(-8, 8)), length, rng.uniform(-4, 4)
        )
        for row in range(row_count)
        for column in range(column_count)
    ]
    masks, plans = segment_sheet(paint_sheet(expected))
    assert_masks_match(masks, expected, 0.85)
    assert not any(plan.segmentation.flags for plan in plans)


@pytest.mark.parametrize("is_grey", [False, True])
def test_rulers_labels_coins_washers_pens_and_colour_cards_are_rejected(is_grey):
    expected = [draw_blade((110, 300), 210), draw_blade((270, 300), 190, teeth=0.1)]
    sheet = paint_sheet(expected, [GREEN, BROWN])
    cv2.rectangle(sheet, (60, 510), (500, 555), (215, 180, 90), cv2.FILLED)
    for x in range(70, 500, 10):
        cv2.line(sheet, (x, 510), (x, 525), (0, 0, 0))
    cv2.rectangle(sheet, (560, 440), (760, 560), (30, 30, 30), 2)
    for row, text in enumerate(["Herbarium", "No. 1234"]):
        cv2.putText(sheet, text, (575, 485 + 40 * row), cv2.FONT_HERSHEY_SIMPLEX, 0.9, (0, 0, 0), 2)
    cv2.circle(sheet, (450, 100), 40, (184, 115, 51), cv2.FILLED)
    cv2.circle(sheet, (450, 240), 35, (110, 110, 115), 25)
    cv2.line(sheet, (100, 440), (400, 380), (30, 50, 170), 18)
    for index, colour in enumerate([(200, 30, 30), (40, 160, 60), (30, 30, 200), (230, 220, 40)]):
        cv2.rectangle(sheet, (680, 60 + 60 * index), (730, 110 + 60 * index), colour, cv2.FILLED)
    sheet = cv2.cvtColor(sheet, cv2.COLOR_RGB2GRAY) if is_grey else sheet
    assert_masks_match(segment_sheet(sheet)[0], expected)


@pytest.mark.parametrize("leaf_count", [2, 3, 5])
def test_touching_leaves_are_separated(leaf_count):
    expected = [draw_blade((120 + 119 * index, 450), 240) for index in range(leaf_count)]
    assert cv2.connectedComponents(np.max(expected, axis=0))[0] == 2
    assert_masks_match(segment_sheet(paint_sheet(expected))[0], expected)


@pytest.mark.parametrize("leaves", ["largest", "all"])
def test_overlapping_leaves_are_flagged(leaves):
    parts = [
        draw_blade((300, 500), 300, -10),
        draw_blade((180, 380), 280, 70),
        draw_blade((560, 450), 260, -25),
    ]
    _, plans = segment_sheet(paint_sheet(parts), leaves=leaves)
    assert all({QualityFlag.BRANCH, QualityFlag.OVERLAP} & set(plan.flags) for plan in plans)


def test_cut_leaves_are_flagged():
    masks = [draw_blade((x, y), 260) for x, y in [(120, 400), (350, 400), (600, 190)]]
    masks[1][250:] = 0
    actual, plans = segment_sheet(paint_sheet(masks))
    flags = {
        round(compute_centroid(m)[0], -1): p.segmentation.flags
        for m, p in zip(actual, plans, strict=True)
    }
    assert flags[120] == () and QualityFlag.UNUSUAL_SHAPE in flags[350]
    assert QualityFlag.TRUNCATED in flags[600]


@pytest.mark.parametrize("is_pinnate", [False, True])
def test_compound_leaf_stays_whole(is_pinnate):
    pinnate = [((250, y), angle) for y in (230, 320, 410) for angle in (-65, 65)]
    palmate = [((250, 230), angle) for angle in (-110, -55, 55, 110)]
    leaflets = [((250, 230), 0), *(pinnate if is_pinnate else palmate)]
    compound = np.max([draw_blade(b, 140, a, 0.18, petiole=0.04) for b, a in leaflets], axis=0)
    expected = [cv2.line(compound, (250, 230), (250, 520), 1, 3), draw_blade((620, 420), 240)]
    assert_masks_match(segment_sheet(paint_sheet(expected))[0], expected)


def test_branch_is_split_into_leaves_or_flagged():
    poses = [((400, 470), -70), ((400, 380), 55), ((400, 290), -45), ((400, 230), 20)]
    leaves = [draw_blade(base, 140, angle, petiole=0.4) for base, angle in poses]
    sheet = paint_sheet([cv2.line(np.max(leaves, axis=0), (400, 580), (400, 230), 1, 6)])
    assert_masks_match(segment_sheet(sheet)[0], leaves[::-1], 0.85)
    assert QualityFlag.BRANCH in plan_preparation(Image.fromarray(sheet), Override()).flags


def test_single_leaf_is_identical_under_both_selections():
    image = Image.fromarray(paint_sheet([draw_blade((300, 500), 350, 25)]))
    (largest,), (only,) = (
        plan_leaves(image, Override(), leaves=name) for name in ("largest", "all")
    )
    np.testing.assert_array_equal(*(render_leaf(image, plan, 200).grey for plan in (largest, only)))


def test_leaf_override_changes_only_its_leaf():
    expected = [draw_blade((x, 400), 240) for x in (150, 400, 650)]
    sheet, rectangle = paint_sheet(expected), np.zeros(SHAPE, bool)
    rectangle[200:300, 620:680] = True
    corrections = {0: Override(rotation=90), 2: Override(mask=rectangle)}
    masks, plans = segment_sheet(sheet, Override(rotation=10), leaf_overrides=corrections)
    assert [plan.rotation for plan in plans] == [90, 10, 10]
    assert_masks_match(masks, [*expected[:2], rectangle.view(np.uint8)])
    assert_masks_match(segment_sheet(sheet, Override(crop=(0.35, 0, 1, 1)))[0], expected[1:])
    assert len(segment_sheet(sheet, Override(mask=rectangle))[0]) == 1


@pytest.mark.parametrize("option", ["leaves", "segmenter"])
def test_unknown_option_raises_and_names_parameter(option):
    with pytest.raises(InputError, match=f"{option} must be one of .* not 'every'"):
        segment_sheet(paint_sheet([]), **{option: "every"})


@pytest.mark.parametrize("shape", [(1, 5000), (3, 700, 3), (2, 2), (300, 400)])
def test_noise_returns_one_flagged_plan(shape):
    noise = np.random.default_rng(0).integers(0, 255, shape, np.uint8)
    (plan,) = plan_leaves(Image.fromarray(noise), Override(), leaves="all")
    assert plan.flags


@pytest.mark.parametrize("leaves", ["largest", "all"])
@pytest.mark.parametrize(
    ("colour", "is_grid"), [((235, 140, 130), True), ((120, 150, 210), False), ((70, 70, 70), True)]
)
def test_ruled_lines_are_not_attached(colour, is_grid, leaves):
    expected, sheet = draw_blade((300, 500), 350, 25), paint_sheet([])
    sheet[20::40] = sheet[21::40] = colour
    if is_grid:
        sheet[:, 20::40] = sheet[:, 21::40] = colour
    sheet[expected > 0] = GREEN
    (mask,), _ = segment_sheet(sheet, leaves=leaves)
    assert compute_iou(mask, expected) > 0.96
    assert not (mask > cv2.dilate(expected, np.ones((9, 9), np.uint8))).any()


def test_shadow_does_not_fill_teeth():
    expected = draw_blade((400, 560), 450, teeth=0.15)
    shadow = cv2.GaussianBlur(np.roll(expected, 18, axis=1) * 1.0, (0, 0), 5)
    sheet = (paint_sheet([]) * (1 - 0.45 * shadow[..., None])).astype(np.uint8)
    sheet[expected > 0] = GREEN
    assert_masks_match(segment_sheet(sheet, leaves="largest")[0], [expected], 0.97)


@pytest.mark.parametrize("ink", [(15, 15, 15), (20, 30, 130)])
def test_handwriting_is_not_attached(ink):
    expected, sheet = draw_blade((350, 540), 400), paint_sheet([])
    x = np.linspace(0, 1, 300)
    loops = np.column_stack([440 + 200 * x + 22 * np.sin(30 * x), 320 + 28 * np.cos(30 * x)])
    cv2.polylines(sheet, [loops.astype(np.int32)], False, ink, 5)
    sheet[expected > 0] = GREEN
    assert_masks_match(segment_sheet(sheet, leaves="largest")[0], [expected], 0.97)


@pytest.mark.parametrize("gap", [-2, 6])
def test_padding_copies_are_not_attached(gap):
    expected = draw_blade((400, 590), 560, width=0.3, petiole=0)
    copies = [
        draw_blade((400 + side * (336 + gap), 590), 560, width=0.3, petiole=0) for side in (-1, 1)
    ]
    sheet = paint_sheet([expected, *copies])[:, 100:700].copy()
    assert_masks_match(segment_sheet(sheet, leaves="largest")[0], [expected[:, 100:700]], 0.97)


def test_drip_tip_is_kept_and_points_up():
    mask = cv2.line(draw_blade((400, 570), 440, petiole=0), (400, 150), (400, 80), 1, 9)
    veins = cv2.fillPoly(np.zeros_like(mask), [np.array([(393, 570), (407, 570), (400, 100)])], 1)
    for y in range(220, 560, 40):
        cv2.polylines(veins, [np.array([(280, y - 90), (400, y), (520, y - 90)])], False, 1, 2)
    sheet = paint_sheet([mask, veins & mask], [(170, 170, 170), (40, 40, 40)])
    (blade,), (plan,) = segment_sheet(np.rot90(sheet, 2).copy(), leaves="largest", petiole=False)
    assert plan.rotation == pytest.approx(180, abs=5)
    assert np.rot90(blade, 2)[85:95].any()
