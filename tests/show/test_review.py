import os

import cv2
import numpy as np
import pytest
from PIL import Image

from leafkit import get_override, load_catalog, load_leaf, set_override
from leafkit.data.synthetic.slides import draw_sheet
from leafkit.errors import ImageError
from leafkit.preprocessing.interactive import create_click_context
from leafkit.preprocessing.loading import load_leaves_by_index
from leafkit.preprocessing.orientation import orient_leaf
from leafkit.preprocessing.overrides import Override
from leafkit.preprocessing.pipeline import plan_preparation
from leafkit.show import clicks
from leafkit.show.clicks import Click, compute_apex_rotation
from leafkit.show.review import ClickMode, ReviewWidget


def draw_blade():
    return cv2.ellipse(np.zeros((300, 400), np.uint8), (170, 150), (110, 55), 0, 0, 360, 1, -1)


@pytest.fixture
def paths(tmp_path, monkeypatch):
    """Two images named 1.png, of a leaf with its petiole on the right and on the left."""
    monkeypatch.setenv("LEAFKIT_OVERRIDES", str(tmp_path / "overrides"))
    mask = cv2.line(draw_blade(), (270, 150), (370, 150), 1, 6)
    image = np.where(mask[..., None], (60, 120, 40), 245).astype(np.uint8)
    paths = [tmp_path / "leaves" / family / "1.png" for family in ("Fagaceae", "Rosaceae")]
    for path, pixels in zip(paths, (image, image[:, ::-1]), strict=True):
        path.parent.mkdir(parents=True)
        Image.fromarray(pixels).save(path)
    return list(map(str, paths))


@pytest.fixture
def open_widget(paths, tmp_path):
    return lambda **options: ReviewWidget(
        load_catalog(tmp_path / "leaves"), segmenter="classical", **options
    )


def get_labels(widget):
    return [label for label, _ in widget.controls["image"].options]


def click_canvas(widget, x, y, mode=ClickMode.POSITIVE):
    widget.controls["mode"].value = mode
    widget.canvas._handle_custom_msg({"x": x, "y": y}, [])
    assert not widget.message.value


def test_excluded_image_is_listed_first_and_can_be_restored(paths, open_widget):
    set_override(paths[1], exclude=True)
    widget = open_widget()
    assert get_labels(widget) == ["[excluded] Rosaceae/1.png", "Fagaceae/1.png"]
    assert widget.canvas.uri and "excluded" in widget.view.value
    with pytest.raises(ImageError, match="excluded"):
        load_leaf(paths[1], resolution=64)
    widget.controls["exclude"].value = False
    widget.buttons["save"].click()
    assert get_labels(widget)[0] == "Rosaceae/1.png"
    assert load_leaf(paths[1], resolution=64).mask.any()


def test_unsaved_changes_survive_selection_and_are_stored_only_by_save(paths, open_widget):
    widget = open_widget()
    widget.controls["rotation"].value = 45
    widget.controls["image"].value = paths[1]
    assert get_labels(widget)[0] == "[unsaved] Fagaceae/1.png"
    assert "Unsaved changes: Fagaceae/1.png" in widget.status.value
    assert widget.controls["automatic"].value and get_override(paths[0]).rotation is None
    widget.controls["image"].value = paths[0]
    assert widget.controls["rotation"].value == 45
    widget.buttons["save"].click()
    assert get_override(paths[0]).rotation == 45
    assert get_labels(widget)[0] == "[corrected] Fagaceae/1.png"
    widget.controls["rotation"].value = 10
    widget.buttons["discard"].click()
    assert widget.controls["rotation"].value == 45 and "Unsaved" not in widget.status.value


def test_reset_deletes_only_after_confirmation(paths, open_widget):
    set_override(paths[0], rotation=45)
    widget = open_widget()
    for button, expected in (("cancel", 45), ("confirm", None)):
        assert widget.buttons["confirm"].layout.display == "none"
        widget.buttons["reset"].click()
        assert widget.buttons["confirm"].layout.display is None
        assert get_override(paths[0]).rotation == 45
        widget.buttons[button].click()
        assert get_override(paths[0]).rotation == expected


def test_rotation_control_displays_automatic_angle(paths, open_widget):
    widget = open_widget()
    for path, expected in zip(paths, (270, 90), strict=True):
        widget.controls["image"].value = path
        assert widget.controls["rotation"].value == pytest.approx(expected, abs=3)
        assert widget.controls["automatic"].value and widget.buttons["save"].disabled


def test_saved_mask_is_displayed_and_disables_crop_until_removed(paths, open_widget):
    automatic_uri, mask = open_widget().canvas.uri, draw_blade() > 0
    mask[:, :170] = False
    set_override(paths[0], mask=mask)
    widget = open_widget()
    assert widget.controls["x_range"].disabled and "replaces the crop" in widget.status.value
    assert widget.canvas.uri != automatic_uri
    widget.buttons["remove_mask"].click()
    assert widget.canvas.uri == automatic_uri and not widget.controls["x_range"].disabled
    widget.controls["x_range"].value = (10, 80)
    widget.buttons["save"].click()
    assert get_override(paths[0]).mask is None and get_override(paths[0]).crop == (0.1, 0, 0.8, 1)


def test_uploaded_mask_is_saved_only_if_it_fits(paths, open_widget):
    widget, blade = open_widget(), draw_blade()
    for mask, is_fitting in ((blade.T, False), (blade, True)):
        content = cv2.imencode(".png", 255 * mask)[1].tobytes()
        header = {"upload_id": "1", "name": "mask.png", "size": len(content)}
        widget.upload._handle_custom_msg(header | {"type": "start"}, [])
        widget.upload._handle_custom_msg(header | {"type": "chunk"}, [content])
        assert ("does not fit" in widget.message.value) != is_fitting
        assert widget.buttons["save"].disabled != is_fitting
    widget.buttons["save"].click()
    assert np.array_equal(get_override(paths[0]).mask, blade)


def test_truncated_image_is_reported_and_can_be_excluded(paths, open_widget):
    widget = open_widget()
    os.truncate(paths[1], 200)
    widget.controls["image"].value = paths[1]
    assert "truncated" in widget.message.value and not widget.canvas.uri and not widget.view.value
    widget.controls["exclude"].value = True
    widget.buttons["save"].click()
    assert get_override(paths[1]).exclude


def test_click_selects_blade_without_petiole_and_can_be_undone(paths, open_widget):
    widget, expected = open_widget(), draw_blade() > 0
    click_canvas(widget, 0.05, 0.05, ClickMode.NEGATIVE)
    click_canvas(widget, 0.4, 0.5)
    widget.buttons["undo"].click()
    assert widget.buttons["save"].disabled
    click_canvas(widget, 0.4, 0.5)
    widget.buttons["save"].click()
    override = get_override(paths[0])
    assert (override.mask & expected).sum() / (override.mask | expected).sum() > 0.97
    assert not override.mask[:, 295:].any() and override.rotation == pytest.approx(270, abs=3)


def test_click_selects_whole_leaf_without_petiole(paths, open_widget):
    Image.fromarray(245 - 180 * draw_blade()).save(paths[0])
    click_canvas(widget := open_widget(), 0.4, 0.5)
    widget.buttons["save"].click()
    assert np.mean(get_override(paths[0]).mask != draw_blade()) < 0.005


def test_lobe_is_kept_when_clicked_mask_omits_petiole(monkeypatch):
    blade = cv2.line(draw_blade(), (170, 100), (170, 45), 1, 3)  # a narrow lobe
    mask = cv2.line(blade.copy(), (270, 150), (390, 150), 1, 4)
    image = Image.fromarray(np.where(mask, 60, 245).astype(np.uint8))
    monkeypatch.setattr(clicks, "segment_from_clicks", lambda *_: blade > 0)
    context, plan = create_click_context(image, "classical"), plan_preparation(image, Override())
    assert not orient_leaf(np.asarray(image), blade)[0][50, 170]
    result, rotation = clicks.segment_blade(context, [Click(0.4, 0.5)], plan, None)
    assert result[45:100, 170].all() and rotation == pytest.approx(270, abs=5)


@pytest.mark.parametrize("apex", [(0.9, 0.5), (0.425, 0.1), (0.1, 0.2), (0.7, 0.95)])
def test_apex_rotation_moves_clicked_point_above_centroid(apex):
    rotation = compute_apex_rotation(draw_blade(), Click(*apex))
    matrix = cv2.getRotationMatrix2D((170.5, 150.5), rotation, 1)
    x, y = matrix @ (400 * apex[0], 300 * apex[1], 1)
    assert x == pytest.approx(170.5, abs=0.5) and y < 150


def test_corrections_address_one_leaf_of_a_sheet(paths, open_widget):
    sheet = draw_sheet(4, width=1000)
    Image.fromarray(sheet.image).save(paths[0])
    options = {"resolution": 64, "segmenter": "classical"}
    before, widget = load_leaves_by_index(paths[0], **options), open_widget(leaves="all")
    height, width = sheet.image.shape[:2]
    y, x = np.argwhere(sheet.masks[2]).mean(axis=0) / (height, width)
    click_canvas(widget, x, y)
    assert widget.controls["leaf"].value == 2 and widget.buttons["save"].disabled
    click_canvas(widget, x, y)
    click_canvas(widget, 1, y, ClickMode.APEX)
    widget.controls["leaf"].value = 1
    widget.controls["exclude"].value = True
    widget.buttons["save"].click()
    after = load_leaves_by_index(paths[0], **options)
    assert after[1] is None and all(np.array_equal(before[i].grey, after[i].grey) for i in (0, 3))
    correction = get_override(paths[0], leaf_index=2, segmenter="classical")
    assert correction.rotation == pytest.approx(90, abs=5)
    assert (correction.mask & sheet.masks[2]).sum() > 0.9 * correction.mask.sum()
