import hashlib
import io
import subprocess
import sys
import zlib
from pathlib import Path
from unittest.mock import Mock

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageFile

from leafkit import ImageError, load_leaf, read_image
from leafkit._cache import get_or_compute
from leafkit.data import decoding, images
from leafkit.data.synthetic import FULL_SIZE, draw_leaf, drawing, make_synthetic_catalog
from leafkit.preprocessing import loading
from leafkit.preprocessing.segmentation import segment_leaf

GREY = np.rint(128 + 100 * np.sin(np.indices((60, 90)).T @ [0.05, 0.11]).T).astype(np.uint8)
GREY_IMAGE = Image.fromarray(GREY)


def save_rotated(path):
    (exif := Image.Exif())[0x0112] = 6
    GREY_IMAGE.rotate(90, expand=True).save(path, exif=exif, quality=100)


SAVERS = {
    "é 葉.PNG": GREY_IMAGE.save,
    "plain.bmp": GREY_IMAGE.save,
    "lossless.webp": lambda path: GREY_IMAGE.save(path, lossless=True),
    "palette.png": GREY_IMAGE.convert("P").save,
    "cmyk.jpg": lambda path: GREY_IMAGE.convert("CMYK").save(path, quality=100),
    "lzw.tif": lambda path: GREY_IMAGE.save(path, compression="tiff_lzw"),
    "16 bits.tif": Image.fromarray(GREY * np.uint16(257)).save,
    "16 bits.png": Image.fromarray(GREY * np.uint16(257)).save,
    "float.tiff": Image.fromarray(GREY / np.float32(255)).save,
    "pages.tif": lambda path: GREY_IMAGE.reduce(3).save(
        path, save_all=True, append_images=[GREY_IMAGE]
    ),
    "alpha.png": Image.fromarray(np.dstack([0 * GREY, 255 - GREY])).save,
    "rotated.jpg": save_rotated,
    "rotated.png": save_rotated,
}


@pytest.mark.parametrize("name", SAVERS)
def test_read_image_returns_same_pixels_for_every_format(tmp_path, name):
    SAVERS[name](path := tmp_path / name)
    np.testing.assert_allclose(255 * read_image(path), GREY, atol=2.1 if "jpg" in name else 0.01)
    assert images.read_image_size(path) == (90, 60)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "bmp"])
def test_load_leaf_error_names_truncated_file(tmp_path, suffix):
    GREY_IMAGE.save(path := tmp_path / f"cut.{suffix}")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(ImageError, match=rf"cut\.{suffix}: .*damaged"):
        load_leaf(path, resolution=64)


def test_read_image_rejects_image_above_pixel_limit(tmp_path, monkeypatch):
    GREY_IMAGE.save(path := tmp_path / "large.png")
    monkeypatch.setattr(decoding, "MAX_PIXELS", 5000)
    with pytest.raises(ImageError, match="too large"):
        read_image(path)


def test_load_leaf_upscales_small_image():
    assert load_leaf(GREY, resolution=180, prepare=False).grey.shape == (120, 180)


COLOUR = np.dstack([GREY, GREY // 2, 255 - GREY])


def encode_image(image, image_format, **options):
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def decode_bytes(data, min_side=None):
    return np.asarray(images.decode_image(io.BytesIO(data), min_side))


def add_significant_bits(png, bit_count, channel_count):
    chunk = b"sBIT" + bytes([bit_count] * channel_count)
    header_size = 33
    framed = channel_count.to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    return png[:header_size] + framed + png[header_size:]


def encode_uint16(pixels, suffix, white_level):
    samples = np.rint(pixels * (white_level / 255)).astype(np.uint16)
    return cv2.imencode(suffix, samples[..., ::-1] if pixels.ndim == 3 else samples)[1].tobytes()


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("suffix", ["heic", "avif", "jp2"])
def test_decode_image_reads_heic_avif_and_jpeg2000(tmp_path, suffix, orientation):
    path, image = tmp_path / f"leaf.{suffix}", GREY_IMAGE.convert("RGB")
    (exif := Image.Exif())[0x0112] = orientation
    if orientation == 6 and suffix != "jp2":
        image = image.rotate(90, expand=True)
    if suffix == "heic":
        pillow_heif.from_bytes("RGB", image.size, image.tobytes()).save(
            path, quality=95, exif=exif.tobytes()
        )
    else:
        image.save(path, quality=95, exif=exif)
    np.testing.assert_allclose(255 * read_image(path), GREY, atol=5)
    assert images.read_image_size(path) == (90, 60)


@pytest.mark.parametrize("name", ["rotated.jpg", "palette.png", "alpha.png", "16 bits.png"])
def test_read_image_accepts_pillow_image_without_modifying_it(tmp_path, name):
    SAVERS[name](path := tmp_path / name)
    with Image.open(path) as image:
        expected_state = image.size, image.mode, image.tobytes()
        np.testing.assert_array_equal(read_image(image), read_image(path))
        assert load_leaf(image, resolution=45, prepare=False).grey.shape == (30, 45)
        assert (image.size, image.mode, image.tobytes()) == expected_state


@pytest.mark.parametrize(
    ("name", "tags"),
    [("a.NEF", {}), ("a.tif", {50706: b"\1\4\0\0"}), ("b.tif", {254: 1, 330: 8})],
)
def test_decode_image_rejects_raw_file_instead_of_reading_preview(tmp_path, name, tags):
    GREY_IMAGE.save(path := tmp_path / name, "TIFF", tiffinfo=tags)
    with pytest.raises(ImageError, match=f"{name}: camera RAW"):
        read_image(path)


def test_decode_image_names_unsupported_format_and_type(tmp_path):
    (path := tmp_path / "a.jxl").write_bytes(b"\xff\x0a" + bytes(50))
    with pytest.raises(ImageError, match=r"\.jxl files are not supported"):
        read_image(path)
    with pytest.raises(ImageError, match="got NoneType"):
        load_leaf(None, resolution=64)


@pytest.mark.parametrize("pixels", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("white_level", [4095, 65535])
@pytest.mark.parametrize("exposure", [1, 0.3, 0.1])
def test_decode_image_keeps_exposure_of_undeclared_depth(pixels, suffix, white_level, exposure):
    data = encode_uint16(pixels * exposure, suffix, white_level)
    np.testing.assert_allclose(decode_bytes(data), pixels * exposure, atol=1)


@pytest.mark.parametrize("pixels", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize("bit_count", [10, 12, 14, 16])
def test_decode_image_uses_png_significant_bits(pixels, bit_count):
    for exposure, white_level in [(1, 2**bit_count - 1), (0.03, 2**bit_count - 1), (1, 65535)]:
        png = encode_uint16(pixels * exposure, ".png", white_level)
        data = add_significant_bits(png, bit_count, 3 if pixels.ndim == 3 else 1)
        np.testing.assert_allclose(decode_bytes(data), pixels * exposure, atol=1)


@pytest.mark.parametrize("white_level", [1023, 4095, 16383, 65535])
@pytest.mark.parametrize("exposure", [1, 0.03])
def test_decode_image_uses_tiff_max_sample_value(white_level, exposure):
    image = Image.fromarray(np.rint(GREY * exposure * (white_level / 255)).astype(np.uint16))
    data = encode_image(image, "TIFF", tiffinfo={281: white_level})
    np.testing.assert_allclose(decode_bytes(data), GREY * exposure, atol=1)


def test_decode_image_ignores_hot_pixel_when_selecting_white_level():
    pixels = np.full((200, 200), 2048, np.uint16)
    pixels[0, 0] = 65535
    assert images.decode_image(pixels).getpixel((5, 5)) == 128


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_decode_image_rejects_truncated_jpeg_with_end_marker(mode, options):
    noise = np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8)
    data = encode_image(Image.fromarray(noise).convert(mode), "JPEG", **options)
    for fraction in (0.4, 0.67, 0.95):
        for min_side in (None, 12):
            with pytest.raises(ImageError, match="truncated"):
                decode_bytes(data[: int(len(data) * fraction)] + b"\xff\xd9", min_side)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}])
@pytest.mark.parametrize("divisor", [1, 2, 4, 8])
def test_decode_image_matches_pillow_on_complete_jpeg(options, divisor):
    data = encode_image(Image.fromarray(COLOUR[:56, :88]), "JPEG", **options)
    expected = Image.open(io.BytesIO(data))
    expected.draft(None, (88 // divisor, 56 // divisor))
    with_extraneous_bytes = data[:-2] + b"padding" * 9 + data[-2:]
    for variant in (data, data + b"trailer\xff\xd9", with_extraneous_bytes):
        np.testing.assert_array_equal(decode_bytes(variant, 88 // divisor), expected)


def test_decode_image_is_independent_of_pillow_settings(monkeypatch):
    png, tiff = encode_image(GREY_IMAGE, "PNG"), encode_image(GREY_IMAGE, "TIFF")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    np.testing.assert_array_equal(decode_bytes(tiff), GREY)
    with pytest.raises(ImageError, match="truncated"):
        decode_bytes(png[: len(png) // 2])


def test_read_image_size_accepts_header_of_480_megapixels():
    data = encode_image(GREY_IMAGE, "JPEG").replace(
        (60).to_bytes(2) + (90).to_bytes(2), (20_000).to_bytes(2) + (24_000).to_bytes(2), 1
    )
    assert images.read_image_size(io.BytesIO(data)) == (24_000, 20_000)


def test_read_image_in_threads_leaves_pillow_state_unchanged(tmp_path):
    GREY_IMAGE.save(tmp_path / "a.jpg")
    pillow_heif.from_pillow(GREY_IMAGE).save(tmp_path / "a.heic")
    script = """
import sys, warnings, numpy
from concurrent.futures import ThreadPoolExecutor
from PIL import Image, ImageFile
def get_state():
    return Image.MAX_IMAGE_PIXELS, dict(Image.OPEN), list(warnings.filters)
expected = get_state()
from leafkit import read_image
list(ThreadPoolExecutor(4).map(read_image, sys.argv[1:] * 4))
assert get_state() == expected
"""
    subprocess.run([sys.executable, "-c", script, *tmp_path.iterdir()], check=True)


@pytest.mark.parametrize("function_name", ["decode_image", "plan_preparation", "render_leaf"])
def test_load_leaf_converts_memory_error(tmp_path, monkeypatch, function_name):
    GREY_IMAGE.save(path := tmp_path / "sheet.png")
    monkeypatch.setattr(loading, function_name, Mock(side_effect=MemoryError))
    with pytest.raises(ImageError, match=r"sheet\.png: out of memory"):
        load_leaf(path, resolution=64)


def test_load_leaf_distinguishes_one_pixel_needle_from_blank_page():
    page = np.full((800, 800), 255, np.uint8)
    with pytest.raises(ImageError, match="blank"):
        load_leaf(page, resolution=96, prepare=False)
    for column in range(400, 404):
        needle = page.copy()
        needle[20:780, column] = 40
        assert load_leaf(needle, resolution=96, prepare=False).grey.min() < 245


@pytest.mark.parametrize("path", make_synthetic_catalog()["path"][::150])
def test_synthetic_path_opens_like_file_and_is_drawn_only_when_decoded(path, monkeypatch):
    expected = draw_leaf(path, FULL_SIZE).grey
    monkeypatch.setattr(drawing, "draw_leaf", draw := Mock(wraps=draw_leaf))
    for source in (path, Path(path)):
        assert images.read_image_size(source) == expected.shape[::-1]
        assert images.compute_fingerprint(source) == hashlib.sha256(path.encode()).hexdigest()
    assert draw.call_count == 0
    np.testing.assert_array_equal(images.decode_image(path), expected)
    assert draw.call_count == 1


def draw_ellipse(angle):
    page = np.full((150, 203), 255, np.uint8)
    return cv2.ellipse(page, (100, 75), (60, 30), angle, 0, 360, 90, cv2.FILLED)


def test_load_leaf_calls_custom_segmenter_once():
    segmenter = Mock(wraps=segment_leaf)
    leaf = load_leaf(draw_ellipse(0), resolution=64, segmenter=segmenter)
    assert loading.get_leaf_mask(leaf) is leaf.mask
    assert segmenter.call_count == 1


def test_get_leaf_mask_segments_each_unprepared_image_once(tmp_path, monkeypatch):
    monkeypatch.setenv("LEAFKIT_CACHE", str(tmp_path))
    computations = []

    def record_computation(key, compute):  # a mocked segmenter would make `key` uncacheable
        computations.append(Mock(wraps=compute))
        return get_or_compute(key, computations[-1])

    monkeypatch.setattr(loading, "get_or_compute", record_computation)
    for angle in (0, 40, 0, 40):
        leaf = load_leaf(draw_ellipse(angle), resolution=203, prepare=False)
        mask = loading.get_leaf_mask(leaf)
        assert np.mean(mask != (leaf.grey < 255)) < 0.01
        np.testing.assert_array_equal(loading.remove_background(leaf).mask, mask)
    assert sum(computation.call_count for computation in computations) == 2
