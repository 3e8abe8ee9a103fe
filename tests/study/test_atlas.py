from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pandas as pd
import pytest

from leafkit import evaluate
from leafkit.errors import UnsupportedError
from leafkit.preprocessing.pipeline import Leaf
from leafkit.show.atlas import plot_shares, plot_statements
from leafkit.study.atlas import (
    ZONES,
    _assign_zones,
    _label_leaf,
    crop_top_patches,
    find_motifs,
    find_top_patches,
    summarize_structures,
    summarize_zones,
)
from leafkit.study.attribution import Explainer
from leafkit.study.characters import combine_evidence, list_statements


@pytest.fixture(scope="module")
def result(tree, small):
    return evaluate(tree, repeats=2, jobs=1, **small)


def make_patches(select_zone):
    """Return one patch of each class's map on one leaf of each of 8 species of 3 classes."""
    rows = [
        (taxon, actual, row, row, select_zone(taxon, actual))
        for row, actual in enumerate("ABC" * 8)
        for taxon in "ABC"
    ]
    areas = {f"area_{zone}": 1 / 6 for zone in range(6)}
    table = pd.DataFrame(rows, columns=["taxon", "actual", "row", "group", "zone"])
    return table.assign(repeat=0, value=1.0, **areas)


def test_zone_that_a_map_favours_on_every_leaf_is_not_diagnostic(result):
    zones = summarize_zones(make_patches(lambda taxon, actual: "ABC".index(taxon)))
    assert zones["share"].max() == 1 and not (zones["q"] < 0.05).any()
    statements = list_statements(zones, result)
    assert statements["statement"][0] == "A: nothing diagnostic in 8 species"
    assert len(plot_statements(statements).get_yticks()) == 3


def test_zone_that_a_map_favours_on_its_own_class_is_stated_with_its_evidence(result):
    patches = make_patches(lambda taxon, actual: 2 if taxon == actual == "B" else 4)
    patches.loc[(patches["taxon"] == "B") & patches["row"].isin([0, 2]), "zone"] = 2
    patches["structure"] = patches["zone"].map({2: "tooth apex", 4: "unresolved"})
    tables = {"zone": summarize_zones(patches), "structure": summarize_structures(patches)}
    statements = list_statements(combine_evidence(tables), result).query("taxon == 'B'")
    assert sorted(text.partition(", q = ")[0] for text in statements["statement"]) == [
        "B: heat on margin, apex, 8.0x (100% against 12%), 8 of 8 species",
        "B: heat on tooth apex, 8.0x (100% against 12%), 8 of 8 species",
    ]
    assert [ax.get_title() for ax in plot_shares(tables["structure"]).axes] == ["Tooth apex"]


def test_many_leaves_of_one_species_count_once():
    patches = make_patches(lambda taxon, actual: 4)
    patches.loc[patches["group"] == 0, "zone"] = 0
    copies = [patches.query("group == 0").assign(row=row) for row in range(100, 150)]
    zone = summarize_zones(pd.concat([patches, *copies], ignore_index=True)).iloc[0]
    assert (zone["share"], zone["groups"], zone["leaves"]) == (1 / 8, 8, 58)
    assert zone["p"] == pytest.approx(1 / 3, abs=0.02)


def test_top_patches_are_held_out_and_do_not_depend_on_test_labels(result):
    patches = find_top_patches(Explainer(result)).query("repeat == 0")
    test, labels = result.plan.splits[0].test, result.plan.labels.copy()
    assert set(patches["row"]) == set(test) and patches.groupby(["row", "taxon"]).ngroups == 54
    labels[test] = np.roll(labels[test], 1)
    relabelled = Explainer(replace(result, plan=replace(result.plan, labels=labels)))
    actual = find_top_patches(relabelled, split_count=1)
    pd.testing.assert_frame_equal(actual.drop(columns="actual"), patches.drop(columns="actual"))
    expected = Explainer(result).explain_leaf(test[0], "Rosaceae").attribution
    selected = patches[(patches["row"] == test[0]) & (patches["taxon"] == "Rosaceae")]
    np.testing.assert_allclose(
        selected[["x", "y"]], expected.centers[expected.find_top_patches(10)]
    )


def test_crop_top_patches_takes_strongest_own_patch_of_each_leaf(result):
    rows = [(0, "A", 1.0, 20), (0, "A", 3.0, 40), (1, "A", 2.0, 30), (2, "B", 9.0, 30)]
    patches = pd.DataFrame(rows, columns=["row", "actual", "value", "x"])
    patches = patches.assign(taxon="A", repeat=0, y=50, size=7)
    first, second = crop_top_patches(patches, result.images)["A"]
    np.testing.assert_array_equal(first, result.images.load_leaf(0).grey[40:61, 30:51])
    np.testing.assert_array_equal(second, result.images.load_leaf(1).grey[40:61, 20:41])


def test_assign_zones_matches_worked_example():
    mask = np.pad(np.ones((90, 40), bool), 5)
    zones = _assign_zones(mask, np.array([[25, 20], [6, 50], [25, 80], [0, 99]]))
    expected = ["interior apex", "margin middle", "interior base", "margin base"]
    assert [" ".join(ZONES[zone]) for zone in zones] == expected


def test_patch_that_covers_the_margin_from_outside_is_on_the_margin():
    mask = cv2.ellipse(np.zeros((400, 300), np.uint8), (150, 200), (80, 180), 0, 0, 360, 1, -1) > 0
    leaf = SimpleNamespace(load=lambda: Leaf(np.where(mask, 120, 255).astype(np.uint8), mask))
    labels = _label_leaf(leaf, np.array([[230, 200], [237, 200], [260, 200]]), 16)["labels"]
    assert labels.tolist() == ["untoothed margin", "untoothed margin", "background"]


def test_find_motifs_counts_species_not_patches():
    stripes = np.tile(np.repeat(np.array([0, 255], np.uint8), 4), (32, 4))
    images = SimpleNamespace(load_leaf=lambda row: Leaf(stripes if row < 5 else stripes.T.copy()))
    patches = pd.DataFrame({"row": range(9), "group": [0, 0, 0, 0, 1, 1, 2, 3, 3]})
    patches = patches.assign(taxon="A", actual="A", repeat=0, value=1, x=15.5, y=15.5, size=16)
    patches["structure"] = ["areole"] * 5 + ["damage"] * 4
    motifs = find_motifs(patches, images).sort_values(["motif", "group"])
    columns = ["motif", "motif_structure", "group", "supporting", "groups"]
    expected = [[1, "damage", group, 3, 4] for group in (1, 2, 3)]
    expected += [[2, "areole", group, 2, 4] for group in (0, 1)]
    assert motifs[columns].to_numpy().tolist() == expected
    with pytest.raises(UnsupportedError):
        find_motifs(patches.query("row in [0, 1, 8]"), images)
