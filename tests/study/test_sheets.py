import re

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import leafkit
from leafkit.data.synthetic.slides import draw_sheet
from leafkit.preprocessing.loading import load_leaves
from leafkit.study.contact_sheet import make_thumbnail, write_contact_sheet
from leafkit.study.images import ImageSettings, open_images
from leafkit.study.splitting import SplitSettings, plan_splits

SETTINGS = ImageSettings(48, leaves="all")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Two labels, each with two sheets of three leaves, and the sheets' masks."""
    root = tmp_path_factory.mktemp("sheets")
    for seed, name in enumerate(["a/1.png", "a/2.png", "b/1.png", "b/2.png"], start=1):
        sheet = draw_sheet(3, seed, width=640)
        for directory, pixels in (("images", sheet.image), ("masks", np.any(sheet.masks[:2], 0))):
            (root / directory / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(root / directory / name, compress_level=1)
    return root


@pytest.fixture
def catalog(root, tmp_path, monkeypatch):
    monkeypatch.setenv("LEAFKIT_OVERRIDES", str(tmp_path / "overrides"))
    return leafkit.load_catalog(root / "images")


def test_evaluate_counts_leaves_and_keeps_each_image_on_one_side(catalog):
    options = {"rank": "label", "method": "traits", "resolution": 48, "repeats": 3, "jobs": 1}
    result = leafkit.evaluate(catalog, leaves="all", min_images=6, **options)
    for _, rows in result.predictions.groupby("repeat"):
        assert rows.groupby("path")["leaf_index"].agg(list).tolist() == [[0, 1, 2]] * 2
    summary = result.to_dict()
    assert [summary[key] for key in ("leaves", "segmenter", "n_files")] == ["all", "classical", 4]
    assert "12 leaves from 4 images" in repr(result)
    with pytest.raises(leafkit.InputError, match="at least 7"):
        leafkit.evaluate(catalog, leaves="all", min_images=7, **options)


def test_leaves_of_one_image_stay_together_under_different_labels_and_specimens(catalog):
    rows = open_images(catalog, SETTINGS, jobs=1).catalog
    rows = rows.assign(label=list("xyz") * 4, specimen=list("abcdefghijkl"))
    plan = plan_splits(rows, SplitSettings("label", min_images=4), ImageSettings(48), jobs=1)
    paths = plan.images.catalog["path"]
    assert len(paths) == 12 and plan.images.left_out.empty
    assert all(set(paths[train]).isdisjoint(paths[test]) for train, test in plan.splits)


def test_each_row_loads_its_own_leaf(catalog):
    rows = catalog.iloc[[0, 0, 0]].assign(leaf_index=[2, 0, 7])
    images = open_images(rows, ImageSettings(48), jobs=1)
    expected = load_leaves(catalog["path"][0], resolution=48)
    assert all(
        np.array_equal(images.load_leaf(i).grey, expected[j].grey) for i, j in ((0, 2), (1, 0))
    )
    assert images.left_out["reason"].tolist() == ["leaf 7: leaf_index must be from 0 to 2"]


def test_check_reports_excluded_leaves_and_only_real_duplicates(catalog, tmp_path):
    leafkit.set_override(catalog["path"][0], leaf_index=1, exclude=True)
    report = leafkit.check(catalog, leaves="all", jobs=1)
    assert report.catalog["leaf_index"].tolist() == [0, 2, *[0, 1, 2] * 3]
    assert report.left_out["reason"].tolist() == ["leaf 1: excluded by the user"]
    assert report.duplicates.empty
    Image.open(catalog["path"][3]).save(copy := tmp_path / "copy.jpg", quality=90)
    rows = pd.concat([catalog, catalog.tail(1).assign(path=str(copy))], ignore_index=True)
    duplicates = leafkit.check(rows, leaves="all", jobs=1).duplicates
    assert duplicates.groupby("group")["leaf_index"].agg(list).tolist() == [[0, 0], [1, 1], [2, 2]]


def test_masks_replace_the_segmenter(catalog, root):
    report = leafkit.check(catalog, leaves="all", masks=root / "masks", jobs=1)
    assert report.catalog["leaf_index"].tolist() == [0, 1] * 4


def test_prepared_leaves_are_read_back_unchanged_and_grouped(catalog, tmp_path):
    out, catalog = tmp_path / "prepared", catalog.assign(dpi=300)
    prepared = leafkit.prepare_collection(catalog, out, resolution=48, leaves="all", jobs=1)
    assert prepared.catalog["path"][:2].tolist() == ["images/1_leaf0.png", "images/1_leaf1.png"]
    assert set(prepared.catalog["segmenter"]) == {"classical"} and "dpi" not in prepared.catalog
    assert (out / "contact_sheet.pdf").read_bytes().startswith(b"%PDF")
    copies, originals = (
        leafkit.load_catalog(out),
        open_images(catalog, ImageSettings(48, True, True, "all")),
    )
    assert set(copies["segmenter"]) == {"classical"}
    for settings in (ImageSettings(48, False, True), ImageSettings(48, True, True, "all")):
        plan = plan_splits(copies, SplitSettings("label", min_images=6), settings, jobs=1)
        assert plan.images.catalog["leaf_index"].tolist() == [0, 1, 2] * 4
        assert len(set(plan.groups)) == 4
        for row in range(12):
            copy, original = plan.images.load_leaf(row), originals.load_leaf(row)
            assert np.array_equal(copy.colour, original.colour)
            assert np.array_equal(copy.grey, original.grey)


def test_contact_sheet_has_a_page_for_every_36_leaves(catalog, tmp_path):
    thumbnail = make_thumbnail(leafkit.load_leaf(catalog["path"][0], resolution=32))
    rows = pd.DataFrame({"path": ["Érable.png"] * 37, "flags": [""] * 36 + ["a; b"]})
    write_contact_sheet(rows, [thumbnail] * 37, path := tmp_path / "sheet.pdf")
    assert re.findall(rb"/Count (\d+)", path.read_bytes())[-1] == b"2"
