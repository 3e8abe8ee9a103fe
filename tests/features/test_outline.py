import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from leafkit.features.shape_context import (
    compute_shape_context,
    draw_outline,
    match_shapes,
    sample_outline_points,
)


def draw_disc(radius=80, x=130, y=100):
    rows, columns = np.ogrid[:200, :260]
    return np.hypot(columns - x, rows - y) <= radius


def test_sample_outline_points_is_uniform_and_clockwise_on_circle():
    positions = (sample_outline_points(draw_disc()) - [130, 100]) @ [1, 1j]
    assert np.abs(positions) == pytest.approx(80, abs=1)  # the mask is only good to a pixel
    assert np.angle(np.roll(positions, -1) / positions) == pytest.approx(2 * np.pi / 128, rel=0.02)


def test_sample_outline_points_starts_at_farthest_corner():
    mask = cv2.fillPoly(
        np.zeros((200, 400), np.uint8), [np.int32([[9, 50], [9, 150], [380, 99]])], 1
    )
    assert sample_outline_points(mask)[0] == pytest.approx([380, 99], abs=4)


def test_trace_outline_ignores_holes_and_smaller_components():
    cluttered = draw_disc() & ~draw_disc(20) | draw_disc(9, 12, 12)
    np.testing.assert_array_equal(
        sample_outline_points(cluttered), sample_outline_points(draw_disc())
    )
    np.testing.assert_array_equal(draw_outline(cluttered), draw_outline(draw_disc()))


def test_draw_outline_is_closed_thin_line_on_white():
    drawing = draw_outline(draw_disc())
    assert drawing.dtype == np.float32
    assert (drawing[draw_disc(76) | ~draw_disc(84)] == 1).all()
    assert drawing[draw_disc(80.4) & ~draw_disc(79.6)].max() < 0.2


@pytest.mark.parametrize("fill", [False, True])
def test_trace_outline_of_empty_or_full_mask_is_frame(fill):
    points = sample_outline_points(np.full((60, 90), fill))
    assert points.min(axis=0) == pytest.approx([-0.5, -0.5], abs=0.3)
    assert points.max(axis=0) == pytest.approx([89.5, 59.5], abs=0.3)


def assert_valid_descriptor(mask):
    context = compute_shape_context(sample_outline_points(mask))
    assert context.sum(axis=1) == pytest.approx(1)
    assert match_shapes(context, context).cost == 0
    assert draw_outline(mask).shape == mask.shape


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "mask",
    [
        np.ones((1, 1)),
        np.ones((1, 900)),
        np.pad([[1]], 9),
        np.eye(300),
        np.eye(9) + np.eye(9)[::-1],
    ],
    ids=["tiny", "row", "pixel", "diagonal", "cross"],
)
def test_compute_shape_context_accepts_degenerate_masks(mask):
    assert_valid_descriptor(mask)


@pytest.mark.filterwarnings("error")
@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=12), fill=st.nothing()))
def test_compute_shape_context_accepts_any_mask(mask):
    assert_valid_descriptor(mask)


@pytest.mark.parametrize("shape", [(0, 5), (5,), (5, 5, 3)])
def test_trace_outline_rejects_invalid_shapes(shape):
    with pytest.raises(ValueError, match="height and a width"):
        sample_outline_points(np.ones(shape))
