import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from leafkit.models.calibration import Calibration, compute_quantile_ranks
from leafkit.models.conformal import compute_set_threshold, select_set
from leafkit.models.pools import draw_pools
from leafkit.models.shift import adjust_coverage

CLASS_COUNT = 6


def simulate_logits(seed, group_count=600, size=4, separations=(1.0,)):
    """Independent Gaussian evidence, whose exact pooled posterior is the softmax of the sum."""
    rng, groups = np.random.default_rng(seed), np.repeat(np.arange(group_count), size)
    truth = groups % CLASS_COUNT
    signal = np.eye(CLASS_COUNT)[truth]
    logits = np.array([d * (d * signal + rng.normal(size=signal.shape)) for d in separations])
    return Calibration(truth, groups, logits, logits[..., 0], logits[..., 0])


@given(st.integers(1, 200), st.sampled_from([0.5, 0.8, 0.9, 0.95]))
def test_compute_set_threshold_equals_empirical_quantile(count, coverage):
    values = np.random.default_rng(count).random(count)
    error_count = round((1 - coverage) * count, 9)
    expected = np.sort(values)[math.ceil(error_count) - 1] if error_count >= 1 else 0
    assert compute_set_threshold(values, np.arange(count), coverage) == expected


def test_compute_set_threshold_counts_repeated_images_of_a_group_once():
    values, groups = np.linspace(0.01, 0.99, 39), np.arange(39)
    rows = np.repeat(groups, np.where(groups < 5, 50, 1))
    assert compute_set_threshold(values[rows], rows, 0.9) == values[3]


def test_select_set_always_includes_most_probable_class():
    mask = select_set(np.array([[0.5, 0.3, 0.2], [0.1, 0.2, 0.7]]), 0.6)
    assert mask.tolist() == [[True, False, False], [False, False, True]]


@given(st.lists(st.integers(0, 6), min_size=1, max_size=60), st.integers(1, 12))
def test_draw_pools_draws_distinct_rows_of_one_group(values, size):
    groups = np.array(values)
    pools = draw_pools(groups, size, np.random.default_rng(0))
    assert len(pools) and 1 <= pools.shape[1] <= size
    for pool in pools:
        assert len(set(pool)) == len(pool) and len(set(groups[pool])) == 1


@pytest.mark.parametrize("count", [1, 2, 3])
def test_calibrate_pool_recovers_bayesian_temperature(count):
    temperature, _ = simulate_logits(0).calibrate_pool(count, 0, np.arange(CLASS_COUNT), 0.9)
    assert temperature == pytest.approx(1 / count, rel=0.1)


def test_calibrate_pool_does_not_sharpen_without_groups_of_several_leaves():
    calibration = simulate_logits(0, size=1)
    assert calibration.calibrate_pool(5, 0, np.arange(CLASS_COUNT), 0.9)[0] == 1


@pytest.mark.parametrize("kinds", [[0], [1], [0, 0, 1], [1, 1]])
@pytest.mark.parametrize("candidates", [range(CLASS_COUNT), [1, 2, 4]])
def test_calibrate_pool_covers_new_groups(kinds, candidates):
    calibration, test = (simulate_logits(seed, 3000, 3, (0.8, 0.3)) for seed in (0, 1))
    indices = np.array(candidates)
    temperature, threshold = calibration.calibrate_pool(kinds.count(0), sum(kinds), indices, 0.9)
    pooled = np.mean([test.logits[kind, start::3] for start, kind in enumerate(kinds)], axis=0)
    sets = select_set(softmax(pooled[:, indices] / temperature, axis=1), threshold)
    assert sets[test.truth[::3, None] == indices].mean() == pytest.approx(0.9, abs=0.025)


def test_compute_quantile_ranks_uses_leaves_of_same_kind():
    held_out = np.array([[4, 1, 3, 2], [0, 0, 0, 9]])
    ranks = compute_quantile_ranks(held_out, np.array([2.5, 2.5]), np.array([False, True]))
    assert ranks.tolist() == [0.5, 0.75]


def test_adjust_coverage_widens_only_a_distant_batch():
    assert adjust_coverage(0.9, np.linspace(0, 1, 50)) == adjust_coverage(0.9, np.zeros(2)) == 0.9
    assert 0.9 < adjust_coverage(0.9, np.full(50, 0.15)) < adjust_coverage(0.9, np.zeros(50)) < 1
