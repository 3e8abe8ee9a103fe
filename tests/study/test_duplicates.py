import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw, ImageOps

from leafkit.preprocessing.loading import load_leaf
from leafkit.preprocessing.overrides import set_override
from leafkit.study import duplicates
from leafkit.study.images import ImageSettings, open_images


def draw_textureless_leaf(tooth_count, half_width=40):
    t = np.linspace(0, 1, 100)
    x = half_width * np.sin(np.pi * t**0.8) * (1 + 0.08 * np.sin(2 * np.pi * tooth_count * t))
    y = 180 - 160 * t
    image = Image.new("RGB", (160, 210), "white")
    draw = ImageDraw.Draw(image)
    draw.polygon([*zip(80 + x, y, strict=True), *zip(80 - x[::-1], y[::-1], strict=True)], "green")
    draw.line((80, 25, 80, 200), "#203a18", 2)
    return image


def draw_textured_leaf(seed):
    noise = np.random.default_rng(seed).integers(40, 140, (52, 40), np.uint8)
    texture = Image.fromarray(noise).resize((160, 210), Image.Resampling.BICUBIC)
    outline = draw_textureless_leaf(6).convert("L").point(lambda level: 255 * (level < 200))
    image = Image.new("RGB", texture.size, (235, 215, 200))
    image.paste(ImageOps.colorize(texture, "black", "lightgreen"), mask=outline)
    return image


TRANSFORMS = {
    "recompressed": lambda image: image,
    "resized": lambda image: image.resize((120, 158), Image.Resampling.LANCZOS),
    "right angle": lambda image: image.rotate(90, expand=True),
    "any angle": lambda image: image.rotate(33, Image.Resampling.BICUBIC, True, fillcolor="white"),
    "mirrored": ImageOps.mirror,
    "grey": lambda image: image.convert("L"),
    "prepared": lambda image: Image.fromarray(load_leaf(np.asarray(image), resolution=192).grey),
}


def save_images(directory, images, suffix="png"):
    paths = [directory / f"{index}.{suffix}" for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        image.save(path, quality=85)
    return paths


def find_groups(paths, resolution=64, prepare=False, jobs=1):
    catalog = pd.DataFrame({"path": list(map(str, paths))})
    images = open_images(catalog, ImageSettings(resolution, prepare), jobs=1)
    return duplicates.find_duplicate_groups(images, jobs).tolist()


@pytest.mark.parametrize("kind", TRANSFORMS)
def test_each_copy_is_grouped_with_its_original_only(tmp_path, kind):
    originals = [*map(draw_textured_leaf, range(3)), *map(draw_textureless_leaf, (5, 6, 9))]
    copies = save_images(tmp_path, list(map(TRANSFORMS[kind], originals)), "jpg")
    groups = find_groups(save_images(tmp_path, originals) + copies)
    assert sorted(groups[:6]) == list(range(6))
    assert groups[6:] == groups[:6]


def test_similar_leaves_are_distinct(tree, tmp_path):
    leaves = [draw_textureless_leaf(count, width) for count in range(5, 11) for width in (36, 39)]
    paths = [*tree.rglob("*.png"), *save_images(tmp_path, leaves)]
    assert sorted(find_groups(paths)) == list(range(len(paths)))


def test_more_copies_than_candidates_form_one_group(tmp_path):
    original = draw_textured_leaf(0)
    paths = []
    for image in (original, TRANSFORMS["prepared"](original)):
        for quality in range(85, 97):
            paths.append(tmp_path / f"{len(paths)}.jpg")
            image.save(paths[-1], quality=quality)
    assert set(find_groups(paths)) == {0}


def test_groups_ignore_settings_row_order_and_jobs(tmp_path, empty_cache):
    originals = list(map(draw_textured_leaf, range(3)))
    paths = save_images(tmp_path, [*originals, originals[0], ImageOps.flip(originals[1])])
    expected = find_groups(paths)
    assert expected[3:] == expected[:2]
    empty_cache()
    assert find_groups(paths[::-1], resolution=96, prepare=True, jobs=2) == expected[::-1]


def test_warm_run_reads_no_image(tmp_path):
    paths = save_images(tmp_path, list(map(draw_textured_leaf, range(3))))
    images = open_images(pd.DataFrame({"path": list(map(str, paths))}), ImageSettings(64), jobs=1)
    expected = duplicates.find_duplicate_groups(images, 1).tolist()
    for path in paths:
        path.unlink()
    assert duplicates.find_duplicate_groups(images, 1).tolist() == expected
    subset = images.exclude_rows(pd.Series([None, None, "unused"]))
    assert sorted(duplicates.find_duplicate_groups(subset, 1)) == [0, 1]


def test_crop_override_selects_the_compared_leaf(tmp_path):
    sheet, small = Image.new("RGB", (320, 210), (235, 215, 200)), draw_textured_leaf(8)
    sheet.paste(draw_textured_leaf(7))
    sheet.paste(small.resize((128, 168), Image.Resampling.LANCZOS), (176, 20))
    paths = save_images(tmp_path, [sheet, small])
    assert len(set(find_groups(paths))) == 2
    set_override(paths[0], crop=(0.5, 0, 1, 1))
    assert find_groups(paths) == [0, 0]


@pytest.mark.parametrize("shape", [(3, 3), (2, 900), (900, 2), (40, 40)])
def test_degenerate_images_are_distinct(tmp_path, shape):
    pixels = np.random.default_rng(0).integers(0, 256, (2, *shape), np.uint8)
    assert sorted(find_groups(save_images(tmp_path, list(map(Image.fromarray, pixels))))) == [0, 1]
