import itertools
import math

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path
from scipy.sparse.csgraph import dijkstra

from leafkit.features.shape_context import (
    compute_inner_paths,
    compute_shape_context,
    match_shapes,
    sample_outline_points,
)

seeds = st.integers(0, 2**32 - 1)


def make_star(seed, n=128):
    radii = np.random.default_rng(seed).uniform(0.3, 1, n)
    positions = radii * np.exp(2j * np.pi * np.arange(n) / n)
    return np.stack([positions.real, positions.imag], axis=1)


def draw_blade(width=0.08, bend=0.0, rotation_angle=0.0, size=400, shift=0):
    """Return the mask of a leaf with a petiole, whose midrib curves through `bend` radians."""
    t = np.linspace(0, 1, 400)
    half = 0.008 + width * np.sin(np.pi * np.clip((t - 0.3) / 0.7, 0, 1))
    x, y = np.r_[t, t[::-1]] - 0.5, np.r_[half, -half[::-1]]
    positions = 1j * ((1 / bend + y) * np.exp(-1j * x * bend) - 1 / bend) if bend else x + 1j * y
    positions = positions * size * np.exp(1j * rotation_angle) + shift + 450 + 450j
    corners = np.rint(16 * np.stack([positions.real, positions.imag], axis=1)).astype(np.int32)
    return cv2.fillPoly(np.zeros((900, 900), np.uint8), [corners], 1, shift=4)


def draw_hinge(angle):
    joints = np.int32(
        [[50, 250], [250, 250], [250 + 200 * np.cos(angle), 250 + 200 * np.sin(angle)]]
    )
    return cv2.polylines(np.zeros((500, 500), np.uint8), [joints], False, 1, 20)


def compute_cost(first, second, inner=True):
    return match_shapes(
        *(compute_shape_context(sample_outline_points(m), inner=inner) for m in (first, second))
    ).cost


def test_compute_inner_paths_avoids_notch():
    notched = np.array([[0, 0], [3, 0], [3, 3], [2, 3], [2, 1], [1, 1], [1, 3], [0, 3]])
    paths = compute_inner_paths(notched)
    assert paths.trace_path(2, 7) == [2, 4, 5, 7]
    assert paths.lengths[2, 7] == pytest.approx(1 + 2 * 5**0.5)
    assert paths.lengths[3, 6] == pytest.approx(5)
    assert paths.lengths[0, 2] == pytest.approx(5**0.5 * 2)
    assert paths.trace_path(4, 4) == [4]


def test_compute_inner_paths_stays_inside_at_collinear_vertices():
    comb = np.array([[0, 0], [6, 0], [6, 2], [5, 2], [4, 2], [3, 1], [2, 2], [1, 2], [0, 2]])
    assert compute_inner_paths(comb).lengths[2, 8] == pytest.approx(2 * 10**0.5)


@given(seeds)
def test_compute_inner_paths_equals_point_in_polygon_reference(seed):
    points, graph = make_star(seed, 14), np.zeros((14, 14))
    fractions = np.linspace(1e-6, 1 - 1e-6, 2000)[:, None]
    for a, b in itertools.combinations(range(14), 2):
        segment = points[a] + fractions * (points[b] - points[a])
        if b - a in (1, 13) or Path(points).contains_points(segment).all():
            graph[a, b] = math.dist(points[a], points[b])
    np.testing.assert_allclose(
        compute_inner_paths(points).lengths, dijkstra(graph, False), rtol=1e-5
    )


@pytest.mark.parametrize("inner", [True, False])
def test_compute_shape_context_equals_definition(inner):
    points = make_star(0, 30)
    paths, expected = compute_inner_paths(points), np.zeros((30, 8, 12))
    pairs = list(itertools.permutations(range(30), 2))
    lengths = [paths.lengths[p] if inner else math.dist(*points[list(p)]) for p in pairs]
    for (a, b), length in zip(pairs, lengths / np.mean(lengths), strict=True):
        ring = min(max(math.floor(math.log(1 + (1.5**6 - 1) * length, 1.5)), 1), 8)
        step = points[paths.trace_path(a, b)[1] if inner else b] - points[a]
        tangent = points[(a + 1) % 30] - points[a - 1]
        degrees = math.degrees(math.atan2(*step[::-1]) - math.atan2(*tangent[::-1])) % 360
        degrees = 0 if degrees > 345 else 179 if 180 <= degrees < 195 else degrees
        expected[a, ring - 1, int(degrees // 30)] += 1 / 29
    np.testing.assert_allclose(
        compute_shape_context(points, inner=inner), expected.reshape(30, 96), 1e-6
    )


@given(seeds, st.floats(-4, 4), st.floats(1e-3, 1e3), st.floats(-1e3, 1e3))
def test_compute_shape_context_is_invariant_to_similarity_transform(
    seed, rotation_angle, scale, shift
):
    points = make_star(seed)
    rotation = np.array(
        [
            [np.cos(rotation_angle), np.sin(rotation_angle)],
            [-np.sin(rotation_angle), np.cos(rotation_angle)],
        ]
    )
    transformed = scale * points @ rotation + shift
    np.testing.assert_array_equal(compute_shape_context(transformed), compute_shape_context(points))


@pytest.mark.parametrize(
    "pose",
    [
        {"shift": 31 + 7j},
        {"size": 800},
        {"size": 250},
        {"rotation_angle": 0.6},
        {"rotation_angle": 3.5},
    ],
)
def test_match_shapes_cost_is_small_for_redrawn_leaf(pose):
    assert compute_cost(draw_blade(), draw_blade(**pose)) < 0.05 * compute_cost(
        draw_blade(), draw_blade(width=0.2)
    )


@pytest.mark.parametrize("angle", [0.8, 1.6, 2.2])
def test_inner_distance_is_less_sensitive_to_articulation(angle):
    assert compute_cost(draw_hinge(0), draw_hinge(angle)) < 0.4 * compute_cost(
        draw_hinge(0), draw_hinge(angle), inner=False
    )


def test_inner_distance_is_less_sensitive_to_midrib_curvature():
    assert compute_cost(draw_blade(), draw_blade(bend=3)) < 0.5 * compute_cost(
        draw_blade(), draw_blade(bend=3), inner=False
    )
