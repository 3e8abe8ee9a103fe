import hashlib
import json
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image, ImageOps

from leafkit import clear_override, get_override, set_override
from leafkit.data import images

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 60), np.uint8)


@pytest.fixture(autouse=True)
def override_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("LEAFKIT_OVERRIDES", str(tmp_path / "overrides"))
    return tmp_path / "overrides"


def save_image(path, caption="", orientation=1, pixels=PIXELS):
    exif = Image.Exif()
    exif[0x010E], exif[0x0112] = caption, orientation
    Image.fromarray(pixels).save(path, exif=exif)
    return path


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif"])
def test_override_survives_metadata_edit_until_cleared(tmp_path, override_directory, suffix):
    path = save_image(tmp_path / f"a.{suffix}")
    set_override(path, rotation=30)
    assert get_override(save_image(path, "oak")).rotation == 30
    assert not get_override(save_image(tmp_path / f"b.{suffix}", pixels=255 - PIXELS)).corrects
    set_override(path, exclude=True)
    for caption in ("", "oak", "beech"):
        override = get_override(save_image(path, caption))
        assert (override.rotation, override.exclude) == (30, True)
    clear_override(path)
    for caption in ("", "oak", "beech"):
        assert not get_override(save_image(path, caption)).corrects
    assert not list(override_directory.iterdir())


def test_format_1_file_applies_and_survives_edit_after_lookup(tmp_path, override_directory):
    path = save_image(tmp_path / "a.jpg")
    override_directory.mkdir()
    record = json.dumps({"format": 1, "image": "a.jpg", "crop": [0, 0, 0.5, 1], "exclude": True})
    stored = override_directory / f"{hashlib.sha256(path.read_bytes()).hexdigest()}.json"
    stored.write_text(record)
    assert get_override(path).exclude
    assert get_override(save_image(path, "oak")).crop == (0, 0, 0.5, 1)
    assert stored.read_text() == record


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("saved", [1, 5, 6])
@pytest.mark.parametrize("current", range(1, 9))
def test_override_selects_same_pixels_after_orientation_edit(tmp_path, suffix, saved, current):
    def open_upright(path):
        with path.open("rb") as file:
            return ImageOps.exif_transpose(Image.open(file))

    def apply_crop_and_rotation(image, override):
        box = np.rint(np.multiply(override.crop, image.size * 2)).tolist()
        return np.asarray(image.crop(box).rotate(override.rotation, expand=True))

    path = save_image(tmp_path / f"a.{suffix}", orientation=saved)
    image = open_upright(path)
    override = set_override(
        path, mask=np.asarray(image) > 99, crop=(0.1, 0.2, 0.5, 0.9), rotation=90
    )
    expected = apply_crop_and_rotation(image, override)
    if (saved in (2, 4, 5, 7)) != (current in (2, 4, 5, 7)):
        expected = expected[:, ::-1]
    override, image = get_override(save_image(path, "oak", current)), open_upright(path)
    np.testing.assert_array_equal(override.mask, np.asarray(image) > 99)
    np.testing.assert_array_equal(apply_crop_and_rotation(image, override), expected)


def test_get_override_decodes_only_same_size_non_jpeg_once(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "decode_image", decode := Mock(wraps=images.decode_image))
    with monkeypatch.context() as patch:
        patch.setattr(images, "read_image_size", Mock(side_effect=AssertionError))
        get_override(save_image(tmp_path / "a.png"))
    set_override(save_image(tmp_path / "a.jpg"), exclude=True)
    get_override(save_image(tmp_path / "b.jpg", pixels=255 - PIXELS))
    get_override(save_image(tmp_path / "small.png", pixels=PIXELS[:20]))
    assert decode.call_count == 0
    for _ in range(3):
        get_override(tmp_path / "a.png")
    assert decode.call_count == 1


def test_set_override_excludes_damaged_file(tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(b"not an image")
    set_override(path, exclude=True)
    assert get_override(path).exclude
