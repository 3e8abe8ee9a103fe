"""Experiments nested in shared halves: no data leakage, balance, and no repeated work."""

from collections import Counter

import cv2
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import leafkit
from leafkit import _cache
from leafkit.models import sparse_coding
from leafkit.study import ImageSettings, SharedHalves, SplitSettings, plan_splits, subsets
from leafkit.study.halves import draw_half

IMAGE_SETTINGS = ImageSettings(48)
OPTIONS = {"resolution": 48, "repeats": 3, "n_atoms": 8, "n_batches": 2, "jobs": 1}


@pytest.fixture(scope="module")
def catalog():
    return leafkit.load_catalog("synthetic:200")


@pytest.fixture(scope="module")
def halves(catalog):
    return SharedHalves(catalog, "family", IMAGE_SETTINGS)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LEAFKIT_CACHE", str(tmp_path))
    return tmp_path


def get_paths(leaves):
    return {leaf.path for leaf in leaves}


@pytest.mark.parametrize("seed", [0, 7])
def test_no_experiment_tests_a_leaf_or_species_of_the_shared_codebook(catalog, halves, seed):
    experiments = [
        SplitSettings(rank, min_images, 3, train_size, unit, seed)
        for rank in ("family", "order")
        for min_images in (12, 17)
        for train_size, unit in [(None, None), (None, "specimen"), (4, "specimen"), (4, None)]
    ]
    plans = [halves.plan_splits(catalog, each, IMAGE_SETTINGS, jobs=1) for each in experiments]
    species = catalog.set_index("path")["species"]
    for repeat in range(3):
        sources = get_paths(plans[0].codebook_leaves[repeat])
        assert len(sources) > len(catalog) / 6
        for plan in plans:
            assert get_paths(plan.codebook_leaves[repeat]) == sources
            train, test = (get_paths(plan.get_leaves(rows)) for rows in plan.splits[repeat])
            assert test and not test & (sources | train)
            if plan.settings.keep_together == "species":
                assert not set(species[list(test)]) & set(species[list(sources | train)])
            if (plan.settings.train_size, plan.settings.keep_together) == (4, "specimen"):
                assert set(Counter(plan.labels[plan.splits[repeat].train]).values()) == {4}
    assert get_paths(plans[0].codebook_leaves[0]) != get_paths(plans[0].codebook_leaves[1])


def test_codebook_is_learned_from_the_listed_leaves_only(catalog, halves, monkeypatch):
    sampled, sample = [], sparse_coding.SparseCodingEncoder.sample

    def record_sample(self, leaf, n_images):
        sampled.append(leaf.grey.tobytes())
        return np.full_like(sample(self, leaf, n_images)[:1], len(sampled) - 1)

    learned = []

    def record_codebook(descriptors, **_):
        learned.append({sampled[int(index)] for index in descriptors[:, 0]})
        return np.eye(8, 128, dtype=np.float32)

    monkeypatch.setattr(sparse_coding.SparseCodingEncoder, "sample", record_sample)
    monkeypatch.setattr(sparse_coding, "learn_codebook", record_codebook)
    plan = leafkit.evaluate(catalog, min_images=17, halves=halves, **OPTIONS).plan
    assert len(sampled) == len(set(sampled))  # each leaf is sampled once for all repeats
    for pixels, sources, split in zip(learned, plan.codebook_leaves, plan.splits, strict=True):
        assert pixels == {leaf.load().grey.tobytes() for leaf in sources}
        assert not pixels & {leaf.load().grey.tobytes() for leaf in plan.get_leaves(split.test)}


def test_experiments_that_cannot_nest_keep_their_own_splits(catalog, halves):
    transfer = next(iter(subsets.make_collection_scenarios(catalog).values()))
    relabelled = catalog.assign(lineage=catalog["genus"])  # groups that straddle the halves
    cases = [
        (catalog, SplitSettings("family", 17, 2, keep_together="genus")),
        (catalog, SplitSettings("family", 17, 2, train_size=0.8)),
        (transfer, SplitSettings("order", 17, keep_together="specimen")),
        (relabelled, SplitSettings("family", 17, 2)),
    ]
    for rows, split_settings in cases:
        plan = halves.plan_splits(rows, split_settings, IMAGE_SETTINGS, jobs=1)
        expected = plan_splits(rows, split_settings, IMAGE_SETTINGS, jobs=1)
        assert plan.codebook_leaves is None
        assert "nested" not in plan.protocol.description
        np.testing.assert_equal(plan.splits, expected.splits)
    partial_halves = SharedHalves(catalog[1:], "family", IMAGE_SETTINGS)
    assert not partial_halves.plan_splits(catalog, SplitSettings(), IMAGE_SETTINGS).codebook_leaves


def test_second_experiment_reuses_the_features(catalog, halves, empty_cache):
    def count_features():
        return len(list(empty_cache.glob("entries/*/*-features-*")))

    orders = leafkit.evaluate(catalog, rank="order", min_images=12, halves=halves, **OPTIONS)
    assert count_features() == 3 * len(orders.images.leaves)
    families = leafkit.evaluate(catalog, min_images=17, halves=halves, **OPTIONS)
    assert count_features() == 3 * len(orders.images.leaves)
    assert families.to_dict()["shared_codebook"] and "nested" in families.protocol
    np.testing.assert_array_equal(families.fits[2].encoder.atoms_, orders.fits[2].encoder.atoms_)


@pytest.mark.parametrize("is_shared", [False, True])
def test_scores_are_independent_of_cache_jobs_and_row_order(catalog, monkeypatch, is_shared):
    def compute_scores(rows, **options):
        shared = SharedHalves(rows, "family", IMAGE_SETTINGS) if is_shared else None
        return leafkit.evaluate(rows, min_images=17, halves=shared, **OPTIONS | options).scores

    expected = compute_scores(catalog, resolution=40)
    monkeypatch.setattr(_cache, "_get_entry_path", lambda key: _cache.Path("/dev/null", key))
    actual = compute_scores(
        catalog.sample(frac=1, random_state=0), resolution=40, jobs=2, repeats=2
    )
    np.testing.assert_array_equal(actual[0], expected[0])
    np.testing.assert_array_equal(actual[1], expected[1])


def test_large_images_are_not_cached_in_a_small_cache(catalog, halves, empty_cache, monkeypatch):
    monkeypatch.setenv("LEAFKIT_CACHE_GB", "0.005")
    for resolution, expected in [(64, True), (128, False)]:
        plan = halves.plan_splits(catalog, SplitSettings(), ImageSettings(resolution), jobs=1)
        before = set(empty_cache.glob("entries/*/*-pixels-*"))
        assert max(plan.images.load_leaf(0).grey.shape) == resolution
        assert bool(set(empty_cache.glob("entries/*/*-pixels-*")) - before) == expected


def test_smaller_images_are_reduced_from_the_cached_ones(catalog, halves):
    base, small = (
        halves.plan_splits(catalog, SplitSettings(), ImageSettings(side)).images
        for side in (48, 32)
    )
    large = base.load_leaf(0)
    entry_count = len(_cache.list_entries())
    leaf = small.load_leaf(0)
    assert len(_cache.list_entries()) == entry_count
    assert max(leaf.grey.shape) == 32 and leaf.mask.shape == leaf.grey.shape
    expected = cv2.resize(large.grey, leaf.grey.shape[::-1], interpolation=cv2.INTER_AREA)
    assert abs(leaf.grey.astype(int) - expected).mean() < 3
    assert leaf.mask.mean() == pytest.approx(large.mask.mean(), abs=0.03)


def test_eviction_removes_features_before_older_pixels_and_results(empty_cache):
    key = _cache.compute_key("example")
    keys = [key, *(_cache.tag_key(key, kind) for kind in _cache.EntryKind)]
    for each in keys:
        _cache.get_or_compute(each, lambda: {"values": np.zeros(1000)})
    size = _cache.list_entries()[0][1]
    for count in (2, 1):
        _cache.evict_entries(count * size)
        assert [each for each in keys if _cache.has_entry(each)] == keys[:count]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 7), st.integers(1, 4)), min_size=2, max_size=60),
    st.integers(0, 100),
)
def test_half_balances_classes_and_parents(class_and_size, seed):
    rows = [
        (k, k % 3, group) for group, (k, size) in enumerate(class_and_size) for _ in range(size)
    ]
    table = pd.DataFrame(rows, columns=["name", "parent", "group"])
    names, parents = (table[column].to_numpy(str) for column in ("name", "parent"))
    table["sign"] = 2 * draw_half(names, parents, table["group"].to_numpy(), [seed]) - 1
    assert (table.groupby("group")["sign"].nunique() == 1).all()
    for column in ("name", "parent"):
        for _, members in table.groupby(column):
            assert members["sign"].nunique() == min(2, members["group"].nunique())
            assert abs(members["sign"].sum()) <= members["group"].value_counts().max() + 1
