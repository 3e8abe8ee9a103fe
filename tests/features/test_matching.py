import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leafkit.features.shape_context import (
    compute_matching_costs,
    compute_shape_context,
    match_shapes,
)

seeds = st.integers(0, 2**32 - 1)


def make_random_context(seed):
    rng, angle = np.random.default_rng(seed), np.linspace(0, 2 * np.pi, 128, endpoint=False)
    harmonics = [rng.uniform(0, 0.2) * np.cos(k * angle + rng.uniform(0, 7)) for k in range(2, 6)]
    return compute_shape_context(
        (1 + sum(harmonics))[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1)
    )


def compute_chi_squared(a, b):
    a, b = a.astype(float)[:, None], b.astype(float)
    return ((a - b) ** 2 / (a + b + 1e-30)).sum(axis=2)


def compute_edit_distance(a, b):
    """Run the standard recurrence in floating point; the last axis holds the 128 starts."""
    costs = compute_chi_squared(a, b)
    costs = np.stack([np.roll(costs, -start, axis=1) for start in range(128)], axis=2)
    best = np.zeros((129, 129, 128)) + 0.6 * np.add.outer(range(129), range(129))[..., None]
    for i, j in np.ndindex(128, 128):
        skipping = np.minimum(best[i, j + 1], best[i + 1, j]) + 0.6
        best[i + 1, j + 1] = np.minimum(best[i, j] + costs[i, j], skipping)
    return best[-1, -1].min()


@pytest.fixture(scope="module")
def contexts():
    return np.stack([make_random_context(seed) for seed in range(7)])


def test_compute_matching_costs_equals_reference_implementation(contexts):
    expected = [[compute_edit_distance(a, b) for b in contexts[2:5]] for a in contexts[:2]]
    np.testing.assert_allclose(
        compute_matching_costs(contexts[:2], contexts[2:5]), expected, atol=0.03
    )


def test_match_shapes_equals_reference_for_dense_histograms():
    a, b = np.random.default_rng(0).multinomial(127, [1 / 96] * 96, (2, 128)) / 127
    assert match_shapes(a, b).cost == pytest.approx(compute_edit_distance(a, b), abs=0.1)
    assert match_shapes(a, a).cost == 0


def test_compute_matching_costs_does_not_overflow():
    both = np.eye(96)[np.repeat([[0], [95]], 128, axis=1)]
    np.testing.assert_allclose(compute_matching_costs(both, both), [[0, 153.6], [153.6, 0]])
    assert match_shapes(*both).pairs.shape == (0, 2)


def test_compute_matching_costs_is_symmetric_and_independent_of_blocks(contexts):
    costs = compute_matching_costs(contexts, contexts)
    np.testing.assert_array_equal(compute_matching_costs(contexts, contexts.reshape(7, -1)), costs)
    np.testing.assert_array_equal(
        compute_matching_costs(contexts[5:], contexts[:3]), costs[:3, 5:].T
    )
    assert compute_matching_costs(contexts[:0], contexts).shape == (0, 7)
    assert compute_matching_costs(contexts, contexts[:0]).shape == (7, 0)


@given(seeds, st.integers(0, 127), st.integers(0, 127))
def test_match_shapes_is_invariant_to_starting_point(seed, first_shift, second_shift):
    a, b = make_random_context(seed), make_random_context(seed + 1)
    assert (
        match_shapes(np.roll(a, first_shift, axis=0), np.roll(b, second_shift, axis=0)).cost
        == match_shapes(a, b).cost
    )


@given(seeds)
def test_match_shapes_pairs_are_ordered_and_sum_to_cost(seed):
    a, b = make_random_context(seed), make_random_context(seed + 1)
    cost, pairs = match_shapes(a, b)
    assert cost == pytest.approx(compute_matching_costs(a[None], b[None])[0, 0])
    skipped = 2 * (128 - len(pairs))
    assert cost == pytest.approx(
        compute_chi_squared(a, b)[*pairs.T].sum() + 0.6 * skipped, abs=0.05
    )
    steps = (np.roll(pairs, -1, axis=0) - pairs) % 128
    assert steps.min() > 0
    assert steps.sum(axis=0).tolist() == [128, 128]


def test_match_shapes_pairs_every_point_of_shifted_copy(contexts):
    cost, pairs = match_shapes(contexts[0], np.roll(contexts[0], 37, axis=0))
    assert cost == 0
    assert sorted(pairs.tolist()) == [[i, (i + 37) % 128] for i in range(128)]


@pytest.mark.parametrize(
    "corrupt", [np.sqrt, np.negative, np.zeros_like, lambda x: x * np.nan, lambda x: x[:, :64]]
)
def test_compute_matching_costs_rejects_invalid_histograms(contexts, corrupt):
    with pytest.raises(ValueError, match="needs shape contexts"):
        compute_matching_costs(contexts, corrupt(contexts))
