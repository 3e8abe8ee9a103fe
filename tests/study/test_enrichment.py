import numpy as np
import pandas as pd
import pytest
from scipy import stats

from leafkit.study.enrichment import assign_q_values, compare_classes, permute_labels


def make_values(*splits, labels):
    """Return the input of `compare_classes` for class A, from each split's columns."""
    index = pd.MultiIndex.from_arrays([list(labels), range(len(labels))], names=["actual", "group"])
    tables = {repeat: pd.DataFrame(columns, index) for repeat, columns in enumerate(splits)}
    return {"A": pd.concat(tables, names=["repeat"])}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("alternative", ["greater", "two-sided"])
def test_p_value_matches_exact_enumeration_with_ties_and_missing_values(seed, alternative):
    x = np.random.default_rng(seed).integers(4, size=(2, 11)) / 10
    x[1, [0, 7]] = np.nan
    values = make_values({"complete": x[0], "partial": x[1]}, labels="AAAABBBCCCC")
    actual = compare_classes(values, two_sided=alternative == "two-sided")["p"]
    samples = [[part[np.isfinite(part)] for part in np.split(row, [4])] for row in x]
    expected = [
        stats.permutation_test(each, lambda a, _: a.mean(), alternative=alternative).pvalue
        for each in samples
    ]
    np.testing.assert_allclose(actual, expected, atol=0.02)


def test_effect_sizes_match_worked_example():
    x = [5, 6, 1, 1, 2, 3]
    (row,) = compare_classes(make_values({"x": x}, labels="AAABBC")).itertuples()
    assert (row.mean, row.others, row.supporting, row.groups) == (4, 2, 2, 3)
    assert row.effect == pytest.approx(2 / np.std(x, ddof=1))
    assert (row.null_low, row.null_high) == pytest.approx((4 / 3, 14 / 3))


def test_three_splits_combine_as_median_p_value_times_one_and_a_half():
    splits = [{"x": np.roll(np.arange(10.0)[::-1], shift)} for shift in (0, -1, -6)]
    (row,) = compare_classes(make_values(*splits, labels="ABBBBBBBBB")).itertuples()
    assert row.p == pytest.approx(1.5 * 0.2, abs=0.02)  # the p-values are 0.1, 0.2 and 0.7
    assert row.groups == 1


def test_constant_and_unmeasured_features_are_not_tested():
    columns = {"constant": [0.1] * 4, "empty": [np.nan] * 4, "others": [np.nan, np.nan, 1, 2]}
    table = compare_classes(make_values(columns, labels="AABB"))
    assert table[["p", "q"]].isna().all(axis=None)
    assert table["groups"].tolist() == [2, 0, 0]


def test_assign_q_values_matches_worked_example():
    table = assign_q_values(pd.DataFrame({"p": [0.01, np.nan, 0.04, 0.03, 0.5]}))
    np.testing.assert_allclose(table["q"], [0.04, np.nan, 0.16 / 3, 0.16 / 3, 0.5])


def test_permute_labels_moves_whole_groups_and_keeps_group_counts():
    groups = np.repeat(np.arange(9), np.arange(1, 10))
    labels = np.array(list("AAAABBBCC"))[groups]
    permuted = permute_labels(labels, groups, np.random.default_rng(0))
    assert (
        "".join(sorted(label for label, _ in {*zip(permuted, groups, strict=True)})) == "AAAABBBCC"
    )
    assert (permuted != labels).any()
