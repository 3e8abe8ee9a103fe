"""The few leaves and the method settings with which the notebooks compute a method by hand."""

import numpy as np
import pytest

from leafkit import load_catalog
from leafkit.study import ImageSettings, SplitSettings, plan_splits
from leafkit.study.differences import make_pair_methods
from leafkit.study.examples import load_examples


@pytest.fixture(scope="module")
def plan(tree):
    catalog = load_catalog(tree)
    catalog = catalog[catalog["species"] != "Quercus alba"]
    return plan_splits(catalog, SplitSettings(min_images=1), ImageSettings(32, False), jobs=1)


def test_load_examples_keeps_largest_classes_and_sides_of_first_split(plan):
    table, leaves = load_examples(plan, class_count=2, image_count=2)
    assert table.value_counts(["split", "taxon"]).to_dict() == {
        (side, taxon): 2 for side in ("train", "test") for taxon in ("Rosaceae", "Salicaceae")
    }
    paths = plan.images.catalog["path"].tolist()
    for example, leaf in zip(table.itertuples(), leaves, strict=True):
        row = paths.index(example.path)
        assert row in getattr(plan.splits[0], example.split)
        assert (example.taxon, example.group) == (plan.labels[row], plan.groups[row])
        np.testing.assert_array_equal(leaf.grey, plan.images.load_leaf(row).grey)


def test_make_pair_methods_passes_threshold_and_svm_cost():
    methods = make_pair_methods(20, threshold=0.6, C=3)
    thresholds = [getattr(method.encoder, "threshold", None) for method in methods.values()]
    assert thresholds == [None, 0.6, 0.6, 0.6, 0.6]
    assert [methods[name].classifier.C for name in ("typical", "discriminative")] == [3, 3]
