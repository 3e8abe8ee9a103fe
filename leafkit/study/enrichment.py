"""Permutation tests of each class against the other classes, with the species as the unit.

A "group" is what the splits keep together: by default a species.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial, reduce

import numpy as np
import pandas as pd
lazy from scipy import stats

from leafkit.study.comparison import compute_mean_interval
from leafkit.study.evaluation import Result
from leafkit.study.subsets import PLURALS

#: A comparison is diagnostic if its q-value is below this false discovery rate.
MAX_Q = 0.05
_BATCH_COUNT, _BATCH_SIZE = 10, 2000  # 20,000 permutations, in batches that bound the memory
_TIE_TOLERANCE = 1e-9  # of the largest absolute value; the order of a sum changes its rounding
_COLUMNS = ["taxon", "feature", "mean", "low", "high", "others", "effect", "supporting", "groups"]


def compare_classes(values: Mapping[str, pd.DataFrame], *, two_sided: bool = False) -> pd.DataFrame:
    """Test whether each feature's mean in a class differs from its mean in the other classes.

    Each split is tested separately, by permuting the classes among its groups. Splits share
    groups, so their p-values are combined by Rüger's rule, which holds under any dependence: of
    n p-values, the k-th smallest times n / k, with k = ceil(n / 2).

    Parameters
    ----------
    values : mapping of str to DataFrame of shape (n_rows, n_features)
        For each class, the values of its own groups and of the other classes' groups, indexed by
        `repeat`, `actual` (the group's class) and `group`. NaN is ignored. Within a split, no
        value may depend on any row's `actual`.
    two_sided : bool
        Whether a lower mean counts too.

    Returns
    -------
    DataFrame
        One row for each `taxon` and `feature`:

        - `mean`, `low`, `high`: the mean over the class's groups, and its 95% interval.
        - `others`: the mean over the other classes' groups.
        - `effect`: `mean - others`, in standard deviations of all groups.
        - `supporting` of `groups`: the class's groups that lie beyond `others`, on the side of
          `mean`, and all its groups that have a value.
        - `null_low`, `null_high`: the central 95% of `mean` under permutation in one split, as
          the median over splits.
        - `p`, `q`: `q` is Benjamini and Hochberg's, over the whole table. Both are NaN if the
          feature is constant, or has no value on one side.
    """
    max_size = max(x.groupby(["repeat", "actual"]).size().max() for x in values.values())
    draw_permutations, rows, tests = cache(partial(_draw_permutations, max_size)), [], []
    for taxon, table in values.items():
        splits = [
            _test_split(
                split.to_numpy(float), _is_member(split, taxon), two_sided, draw_permutations
            )
            for _, split in table.groupby("repeat")
        ]
        null_low, null_high, p = (pd.DataFrame(each) for each in np.swapaxes(splits, 0, 1))
        rank = (len(p) + 1) // 2
        combined = np.minimum(1, np.sort(p.fillna(1), axis=0)[rank - 1] * len(p) / rank)
        columns = {"null_low": null_low.median(), "null_high": null_high.median()}
        tests.append(pd.DataFrame(columns | {"p": np.where(p.notna().any(), combined, np.nan)}))
        group_means = table.groupby(["actual", "group"]).mean()
        rows += [
            (taxon, k, *_describe_difference(v.dropna(), taxon)) for k, v in group_means.items()
        ]
    comparison = pd.DataFrame(rows, columns=_COLUMNS).join(pd.concat(tests, ignore_index=True))
    return assign_q_values(comparison)


def assign_q_values(table: pd.DataFrame) -> pd.DataFrame:
    """Return a copy of `table` whose column `q` holds the Benjamini-Hochberg adjustment of `p`.

    Parameters
    ----------
    table : DataFrame
        With a unique index. Rows whose `p` is NaN do not count as tests.

    Returns
    -------
    DataFrame
    """
    p = table["p"].dropna()
    return table.assign(q=pd.Series(stats.false_discovery_control(p), p.index, float))


def permute_labels(labels: np.ndarray, groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Permute classes among groups, so that each class keeps its number of groups.

    Parameters
    ----------
    labels, groups : ndarray of shape (n_images,)
    rng : Generator

    Returns
    -------
    ndarray of shape (n_images,)
    """
    codes, pairs = pd.MultiIndex.from_arrays([labels, groups]).factorize()
    return rng.permutation(np.array(pairs.get_level_values(0).tolist()))[codes]


def format_group_unit(result: Result) -> str:
    """Return the plural name of the groups of `result`, such as "species" or "specimens".

    Parameters
    ----------
    result : Result

    Returns
    -------
    str
    """
    unit = str(result.plan.settings.keep_together)
    return PLURALS.get(unit, f"{unit}s")


def _is_member(table: pd.DataFrame | pd.Series, taxon: str) -> np.ndarray:
    return table.index.get_level_values("actual") == taxon


def _draw_permutations(length: int, group_count: int) -> np.ndarray:
    """Return the first `length` indices of each random permutation, one permutation a column."""
    rng = np.random.default_rng(group_count)
    indices = np.tile(np.arange(group_count, dtype=np.int32), (_BATCH_SIZE, 1))
    return np.hstack(
        [rng.permuted(indices, axis=1)[:, :length].T.copy() for _ in range(_BATCH_COUNT)]
    )


def _test_split(
    values: np.ndarray,
    is_member: np.ndarray,
    two_sided: bool,
    draw_permutations: Callable[[int], np.ndarray],
) -> np.ndarray:
    """Return the null's 2.5th and 97.5th percentiles and the p-value, of shape (3, n_features)."""
    outcome = np.full((3, values.shape[1]), np.nan)
    is_known = np.isfinite(values)
    for rows in np.unique(is_known, axis=1).T:  # features with the same missing rows
        features = (rows == is_known.T).all(axis=1)
        known, member_count = values[np.ix_(rows, features)], is_member[rows].sum()
        if not 0 < member_count < len(known):
            continue
        # Only the set of groups that a permutation assigns to this class affects its mean.
        members = draw_permutations(len(known))[:member_count]
        null = reduce(np.add, (known[indices] for indices in members)) / member_count
        excess = null - known[is_member[rows]].mean(axis=0)
        tolerance = _TIE_TOLERANCE * np.abs(known).max(axis=0)
        upper, lower = ((1 + (x >= -tolerance).sum(0)) / (1 + len(x)) for x in (excess, -excess))
        p = np.minimum(1, 2 * np.minimum(upper, lower)) if two_sided else upper
        p = np.where(np.ptp(known, axis=0) > tolerance, p, np.nan)
        outcome[:, features] = [*np.percentile(null, [2.5, 97.5], axis=0), p]
    return outcome


def _describe_difference(values: pd.Series, taxon: str) -> tuple[float, ...]:
    """Return the columns of `compare_classes` from `mean` to `groups`, for one feature."""
    members, others = values[_is_member(values, taxon)], values[~_is_member(values, taxon)].mean()
    interval = compute_mean_interval(members)
    difference = interval.mean - others
    supporting = int(((members - others) * difference > 0).sum())
    return *interval, others, difference / (values.std() or 1), supporting, len(members)
