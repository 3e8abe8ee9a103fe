import base64
import io
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import cv2
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from leafkit import ImageError, InputError, clear_override, get_override, load_leaf, set_override
from leafkit.data.images import compute_fingerprint
from leafkit.data.synthetic.slides import draw_sheet
from leafkit.preprocessing import loading, plan_cache
from leafkit.preprocessing.loading import load_leaves, load_leaves_by_index, locate_leaves
from leafkit.preprocessing.mask_files import assign_masks, read_leaf_masks
from leafkit.preprocessing.overrides import Override, get_overrides_directory
from leafkit.preprocessing.pipeline import plan_leaves, render_leaf
from leafkit.preprocessing.prepared_files import save_prepared_leaf
from leafkit.preprocessing.quality_flags import QualityFlag


@pytest.fixture(scope="module")
def sheet():
    return draw_sheet(4, seed=1, width=800)


@pytest.fixture
def path(sheet, tmp_path, monkeypatch):
    monkeypatch.setenv("LEAFKIT_OVERRIDES", str(tmp_path / "overrides"))
    Image.fromarray(sheet.image).save(path := tmp_path / "sheet.png", compress_level=1)
    return path


def compute_iou(first, second):
    second = np.array(Image.fromarray(second).resize(first.shape[::-1]))
    return (first & second).sum() / (first | second).sum()


def read_format(path):
    file = get_overrides_directory() / f"{compute_fingerprint(path)}.json"
    return json.loads(file.read_text())["format"]


def test_leaves_are_located_in_reading_order(sheet, path):
    located = locate_leaves(path, 64)[1]
    ious = [compute_iou(x.region, mask) for x, mask in zip(located, sheet.masks, strict=True)]
    assert min(ious) > 0.9
    leaves = load_leaves(path, resolution=64)
    assert np.array_equal(load_leaf(path, resolution=64, leaf_index=2).grey, leaves[2].grey)


def test_cached_plans_render_like_new_plans(sheet, path):
    image = Image.fromarray(sheet.image)
    plans = plan_leaves(image, Override(), leaves="all")
    for _ in ("miss", "hit"):
        for plan, leaf in zip(plans, load_leaves(path, resolution=400), strict=True):
            expected = render_leaf(image, plan, 400)
            assert np.array_equal(leaf.grey, expected.grey) and leaf.flags == expected.flags


def test_one_cache_entry_serves_every_resolution_and_leaf_correction(path, empty_cache):
    cache_directory = empty_cache()
    load_leaves(path, resolution=32)
    set_override(path, leaf_index=1, rotation=10)
    load_leaves(path, resolution=96, colour=True)
    assert len(list(cache_directory.rglob("*.bin"))) == 1


def test_segmenter_version_covers_weights_and_sam_revision(tmp_path, monkeypatch):
    monkeypatch.setattr(plan_cache, "__file__", str(tmp_path / "plan_cache.py"))
    monkeypatch.setattr(plan_cache, "version", str)
    compute_version, versions = plan_cache.compute_segmenter_version.__wrapped__, []
    for weights, revision in ("1a", "2a", "2b"):
        (tmp_path / "weights.json").write_text(weights)
        (tmp_path / "sam.py").write_text(revision)
        versions.append((compute_version("classical"), compute_version("auto")))
    assert [len(set(column)) for column in zip(*versions, strict=True)] == [2, 3]


def test_cache_key_of_loading_does_not_import_torch():
    script = (
        "import sys; from leafkit._cache import compute_key, is_cacheable\n"
        "from leafkit.study.images import StoredLeaf\n"
        "assert is_cacheable(compute_key(StoredLeaf)) and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("leaf_index", [-1, 4, 1.5, "1"])
def test_invalid_leaf_index_names_the_range(path, leaf_index):
    with pytest.raises(ImageError, match="from 0 to 3"):
        load_leaf(path, resolution=32, leaf_index=leaf_index)
    with pytest.raises(ImageError, match="from 0 to 3"):
        set_override(path, leaf_index=leaf_index, exclude=True)


def test_all_leaves_require_preparation(path):
    with pytest.raises(InputError, match="prepare must be True"):
        load_leaves(path, resolution=32, prepare=False)


def test_correction_changes_only_its_leaf(sheet, path):
    before = locate_leaves(path, 64)[1]
    set_override(path, leaf_index=1, rotation=33)
    set_override(path, leaf_index=2, exclude=True)
    set_override(path, leaf_index=3, mask=sheet.masks[3])
    after = locate_leaves(path, 64)[1]
    assert [after[0].plan.rotation, after[1].plan.rotation] == [before[0].plan.rotation, 33]
    assert [each.plan.user_mask is not None for each in after] == [False, False, False, True]
    leaves = load_leaves_by_index(path, resolution=32)
    assert [index for index, leaf in leaves.items() if leaf is None] == [2]
    assert get_override(path, leaf_index=1).rotation == 33 and not get_override(path).corrects
    clear_override(path, leaf_index=2)
    assert len(load_leaves(path, resolution=32)) == 4
    assert get_override(path, leaf_index=1).rotation == 33
    clear_override(path)
    assert not list(get_overrides_directory().glob("*.json"))


def test_correction_follows_its_leaf_when_indices_change(sheet, path):
    set_override(path, leaf_index=2, rotation=33)
    set_override(path, crop=(0, 0.44, 1, 1))  # without the first row
    located = locate_leaves(path, 64)[1]
    assert [each.correction.rotation for each in located] == [33, None]
    assert compute_iou(located[0].region, sheet.masks[2]) > 0.9


def test_correction_follows_its_leaf_when_exif_orientation_changes(sheet, path):
    set_override(path, leaf_index=0, rotation=33)
    (exif := Image.Exif())[0x0112] = 3  # a half turn
    Image.fromarray(sheet.image).save(path, exif=exif)
    rotations = [each.correction.rotation for each in locate_leaves(path, 64)[1]]
    assert rotations == [None, None, None, 213]


def test_unmatched_correction_flags_the_leaves_that_it_overlaps(sheet, path):
    override = Override().replace_leaf_correction(
        sheet.masks[0] | sheet.masks[1], Override(rotation=1)
    )
    located = locate_leaves(path, 64, override)[1]
    assert not any(each.correction.corrects for each in located)
    is_flagged = [QualityFlag.UNMATCHED_CORRECTION in each.plan.flags for each in located]
    assert is_flagged == [True, True, False, False]


def test_leaf_correction_applies_to_the_largest_leaf(path):
    for leaf_index in range(4):
        set_override(path, leaf_index=leaf_index, rotation=5)
    assert loading.load_plan(path, 64)[1].rotation == 5


def test_documented_format_2_is_read(sheet, path):
    Image.fromarray(sheet.masks[1]).save(png := io.BytesIO(), "PNG")
    leaf = {"region": base64.b64encode(png.getvalue()).decode(), "rotation": 12, "exclude": True}
    get_overrides_directory().mkdir()
    file = get_overrides_directory() / f"{compute_fingerprint(path)}.json"
    file.write_text(json.dumps({"format": 2, "image": path.name, "leaves": [leaf]}))
    corrections = [get_override(path, leaf_index=index) for index in (0, 1)]
    assert [(each.rotation, each.exclude) for each in corrections] == [(None, False), (12, True)]


def test_only_leaf_corrections_raise_the_format(path):
    set_override(path, rotation=90)
    assert read_format(path) == 1
    set_override(path, leaf_index=0, exclude=True)
    assert read_format(path) == 2
    clear_override(path, leaf_index=0)
    assert read_format(path) == 1 and get_override(path).rotation == 90


@pytest.mark.parametrize(
    ("name", "convert"),
    [
        ("white.png", lambda mask: mask),
        ("black.png", lambda mask: ~mask),
        ("labels.png", lambda mask: cv2.connectedComponents(mask.view(np.uint8))[1].astype("u1")),
        ("lossy.jpg", lambda mask: mask * np.uint8(255)),
        ("half.tif", lambda mask: mask[::2, ::2] * np.uint8(255)),
    ],
)
def test_mask_files_give_the_drawn_leaves(sheet, path, name, convert):
    Image.fromarray(convert(np.any(sheet.masks, axis=0))).save(mask_path := path.with_name(name))
    masks = read_leaf_masks(mask_path, path)
    assert min(map(compute_iou, sheet.masks, masks, strict=True)) > 0.9
    assert len(load_leaves(path, resolution=32, mask_path=mask_path)) == 4
    assert QualityFlag.MULTIPLE_LEAVES in load_leaf(path, resolution=32, mask_path=mask_path).flags


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (np.eye(60, dtype=bool), "60 x 60 pixels does not fit"),
        (np.zeros((60, 80), bool), "is uniform"),
        (np.tile(np.diag([True, False, False]), (20, 27)), "540 connected components"),
        (np.tile(np.arange(80, dtype=np.uint8), (60, 1)), "continuous tones"),
    ],
)
def test_unusable_mask_file_names_the_cause(path, pixels, message):
    Image.fromarray(pixels).save(mask_path := path.with_name("mask.png"))
    with pytest.raises(InputError, match=message):
        load_leaf(path, resolution=32, mask_path=mask_path)


@pytest.mark.parametrize(
    ("mask_names", "expected"),
    [
        (["Oak.PNG"], ["", "", "Oak.PNG"]),
        (["oak_mask.png"], ["", "", "oak_mask.png"]),
        (["a/1.jpg.png"], ["a/1.jpg.png", "", ""]),
        (["a/1.png", "1.png"], ["a/1.png", "1.png", ""]),
        (["1.png"], "matches both"),
        (["oak.png", "oak.tif"], "matches several masks"),
        (["c/1.png"], "no mask in"),
    ],
)
def test_masks_are_matched_by_relative_path_or_stem(tmp_path, mask_names, expected):
    directory = tmp_path / "masks"
    for name in mask_names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    names = ["a/1.jpg", "b/1.jpg", "b/oak.jpg", f"masks/{mask_names[0]}"]
    catalog = pd.DataFrame({"path": [str(tmp_path / name) for name in names]})
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            assign_masks(catalog, directory)
    else:
        masks = assign_masks(catalog, directory)["mask"].fillna("")
        assert masks.str.removeprefix(f"{directory}/").tolist() == expected


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_prepared_file_loads_as_the_saved_leaf(sheet, tmp_path, mode):
    leaf = load_leaf(Image.fromarray(sheet.image).convert(mode), resolution=80, colour=True)
    leaf = replace(leaf, flags=(QualityFlag.INK_MARK,))
    save_prepared_leaf(leaf, tmp_path / "leaf.png")
    copy = shutil.copy(tmp_path / "leaf.png", tmp_path / "copy.png")
    assert Image.open(copy).mode == mode
    for prepare in (False, True):
        loaded = load_leaf(copy, resolution=80, colour=True, prepare=prepare)
        assert np.array_equal(loaded.grey, leaf.grey) and np.array_equal(loaded.colour, leaf.colour)
    assert np.array_equal(loaded.mask, leaf.mask) and loaded.flags == leaf.flags
    Image.open(copy).rotate(180).save(copy)  # retouching drops the chunk
    assert load_leaf(copy, resolution=80, prepare=False).flags == ()


@pytest.mark.parametrize("name", ["grape0", "grape1", "grape2"])
def test_leaf_on_graph_paper_is_one_leaf(real_data, name):
    path, options = real_data / "traces" / f"{name}.jpg", {"resolution": 128}
    (leaf,) = load_leaves(path, segmenter="classical", **options)
    expected = load_leaf(path, segmenter="classical", **options)
    assert leaf.mask.sum() == pytest.approx(expected.mask.sum(), rel=0.1)
