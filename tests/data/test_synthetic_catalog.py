import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leafkit.data.catalog import load_catalog
from leafkit.data.synthetic import is_synthetic, make_synthetic_catalog, planted_trait
from leafkit.data.synthetic.taxa import Specimen, sample_traits
from leafkit.errors import InputError


def select_large_groups(catalog, columns, minimum):
    sizes = catalog.groupby(columns).size()
    return sizes[sizes >= minimum]


def sum_subdivided_groups(sizes):
    """Return the total of each first-level group that has two or more members."""
    groups = sizes.groupby(level=0)
    return groups.sum()[groups.size() >= 2]


def test_make_synthetic_catalog_default_supports_experiments_at_quarter_thresholds():
    catalog = make_synthetic_catalog()
    assert len(select_large_groups(catalog, "family", 25)) == 10
    assert len(select_large_groups(catalog, "family", 12)) == 14
    assert len(select_large_groups(catalog, "order", 25)) == 7
    assert len(select_large_groups(catalog, "order", 50)) >= 2
    assert len(sum_subdivided_groups(select_large_groups(catalog, ["order", "family"], 12))) >= 3
    assert (
        sum_subdivided_groups(select_large_groups(catalog, ["family", "genus"], 8)) >= 25
    ).sum() >= 4
    assert (
        len(sum_subdivided_groups(select_large_groups(catalog, ["order", "collection"], 12))) >= 3
    )
    assert set(catalog.groupby("species").size()) == {1, 2, 3}


def test_make_synthetic_catalog_matches_published_class_sizes():
    catalog = make_synthetic_catalog(7597)
    families = [select_large_groups(catalog, "family", minimum) for minimum in (100, 50)]
    assert [(len(sizes), sizes.sum()) for sizes in families] == [(19, 5314), (29, 6029)]
    assert [len(select_large_groups(catalog, "order", minimum)) for minimum in (400, 100, 50)] == [
        5,
        14,
        19,
    ]
    assert len(sum_subdivided_groups(select_large_groups(catalog, ["order", "family"], 50))) >= 8
    assert (
        sum_subdivided_groups(select_large_groups(catalog, ["family", "genus"], 25)) >= 100
    ).sum() >= 6
    assert (
        len(sum_subdivided_groups(select_large_groups(catalog, ["order", "collection"], 50))) >= 5
    )
    assert catalog.species.nunique() > 0.9 * len(catalog)


@given(st.integers(1, 1500), st.integers(0, 2**64 - 1))
def test_make_synthetic_catalog_has_consistent_taxonomy(n_leaves, seed):
    catalog = make_synthetic_catalog(n_leaves, seed)
    assert len(catalog) == catalog.path.nunique() == catalog.specimen.nunique() == n_leaves
    assert catalog.notna().all(axis=None)
    for child, parent in (("species", "genus"), ("genus", "family"), ("family", "order")):
        assert (catalog.groupby(child)[parent].nunique() == 1).all()
    last = catalog.iloc[-1]
    leaf = Specimen.from_path(last.path)
    assert (leaf.seed, leaf.family, leaf.collection) == (seed, last.family, last.collection)


def test_make_synthetic_catalog_has_unique_specimens():
    assert make_synthetic_catalog(100_000).specimen.nunique() == 100_000


def test_load_catalog_preserves_synthetic_names():
    expected, loaded = make_synthetic_catalog(7597), load_catalog("synthetic:7597")
    expected, loaded = (
        frame.sort_values("path", ignore_index=True) for frame in (expected, loaded)
    )
    columns = ["path", "species", "genus", "family", "order", "collection", "lineage"]
    pd.testing.assert_frame_equal(loaded[columns], expected[columns])


def test_make_synthetic_catalog_uses_no_real_names(real_data):
    text = " ".join(path.read_text("utf-8") for path in (real_data / "names").iterdir())
    real = set(re.findall("[A-Z][a-z]+", text))
    assert {"Fagaceae", "Fagales", "Quercus"} <= real
    catalog = make_synthetic_catalog(20_000)
    assert not real & {*catalog.order, *catalog.family, *catalog.genus}


def test_sample_traits_distance_decreases_with_shared_ranks():
    catalog = make_synthetic_catalog()
    traits = np.array([sample_traits(Specimen.from_path(path)) for path in catalog.path])
    first, second = np.triu_indices(len(catalog), 1)
    distance = np.linalg.norm(traits[first] - traits[second], axis=1)
    names = catalog[["order", "family", "genus", "species"]].to_numpy(str)
    shared = (names[first] == names[second]).sum(axis=1)
    means = [distance[shared == ranks].mean() for ranks in range(5)]
    assert means == sorted(means, reverse=True)
    assert distance[shared == 2].max() > np.median(distance[shared == 0])  # families overlap


def test_planted_trait_is_unique_per_family_and_absent_in_some_species():
    catalog = make_synthetic_catalog(1500)
    catalog = catalog.join(pd.DataFrame(map(planted_trait, catalog.path)))
    large = catalog[catalog.family.isin(select_large_groups(catalog, "family", 10).index)]
    kinds = large[["family", "mark", "level", "band"]].drop_duplicates()
    assert kinds.family.is_unique
    assert not kinds.duplicated(["mark", "level", "band"]).any()
    assert (catalog.groupby("species").present.nunique() == 1).all()
    assert catalog.present.mean() == pytest.approx(0.8, abs=0.05)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("synthetic", True),
        ("synthetic:800", True),
        (Path("synthetic:800"), True),
        ("synthetic.csv", False),
        ("synthetic/oak.png", False),
        ("./synthetic", False),
        (Path("synthetic"), False),
        (np.zeros((2, 2)), False),
    ],
)
def test_is_synthetic_distinguishes_synthetic_sources_from_files(source, expected):
    assert is_synthetic(source) is expected


@pytest.mark.parametrize("arguments", [(0,), (10**9,), (2.5,), ("400",), (400, -1), (400, None)])
def test_make_synthetic_catalog_rejects_invalid_arguments(arguments):
    with pytest.raises(InputError):
        make_synthetic_catalog(*arguments)
