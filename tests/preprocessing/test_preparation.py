import cv2
import numpy as np
import pytest
from PIL import Image

from leafkit import ImageError, InputError, clear_override, load_leaf, set_override
from leafkit.data.images import compute_fingerprint
from leafkit.data.synthetic import draw_leaf, make_synthetic_catalog
from leafkit.data.synthetic.slides import STYLES, draw_slide
from leafkit.preprocessing.geometry import Viewport
from leafkit.preprocessing.orientation import compute_angle_difference
from leafkit.preprocessing.overrides import Override, get_overrides_directory
from leafkit.preprocessing.pipeline import plan_preparation, render_leaf
from leafkit.preprocessing.quality_flags import QualityFlag
from leafkit.preprocessing.segmentation import Segmentation

PATHS = make_synthetic_catalog()["path"].tolist()


def score_preparation(slide):
    """Return the mask's intersection over union, and the rotation error in degrees."""
    image = Image.fromarray(slide.image)
    plan = plan_preparation(image, Override())
    mask = plan.compute_mask(Viewport.from_size(image.size), slide.image, petiole=True) > 0
    iou = (mask & slide.mask).sum() / (mask | slide.mask).sum()
    return float(iou), float(compute_angle_difference(plan.rotation, slide.rotation))


@pytest.mark.parametrize("style", STYLES)
def test_preparation_segments_and_rotates_leaves_on_cluttered_slides(style):
    slides = [draw_slide(path, seed, style=style) for seed, path in enumerate(PATHS[::70])]
    iou, angle_errors = np.transpose([score_preparation(slide) for slide in slides])
    assert iou.min() > 0.95 and (angle_errors <= 10).sum() >= len(slides) - 1


def test_preparation_preserves_vein_contrast():
    original = draw_leaf(PATHS[0], 768)
    leaf = load_leaf(original.grey, resolution=768)
    resized = cv2.resize(leaf.grey, original.grey.shape[::-1])
    assert not leaf.flags and leaf.mask.sum() == pytest.approx(original.mask.sum(), rel=0.03)
    laplacian_std = [
        cv2.Laplacian(image, cv2.CV_32F)[original.mask].std() for image in (resized, original.grey)
    ]
    assert laplacian_std[0] > 0.7 * laplacian_std[1]


def test_preparation_flags_texture_without_leaf():
    rock = cv2.GaussianBlur(np.random.default_rng(0).random((300, 400)), (0, 0), 2)
    assert load_leaf(rock, resolution=128).flags == (QualityFlag.NO_LEAF,)


@pytest.fixture
def two_leaf_path(tmp_path):
    """A large dark ellipse, and a small pale one."""
    image = np.full((200, 300), 250, np.uint8)
    cv2.ellipse(image, (80, 100), (40, 85), 0, 0, 360, 40, -1)
    cv2.ellipse(image, (230, 100), (15, 60), 0, 0, 360, 150, -1)
    Image.fromarray(image).save(path := tmp_path / "two.png")
    yield path
    clear_override(path)


def measure_mask_size(path):
    return cv2.boundingRect(load_leaf(path, resolution=200).mask.view(np.uint8))[2:]


def test_overrides_apply_to_renamed_file_without_modifying_it(two_leaf_path):
    content = two_leaf_path.read_bytes()
    assert measure_mask_size(two_leaf_path) == pytest.approx((87, 184), abs=4)
    set_override(two_leaf_path, crop=(0.55, 0, 1, 1))
    (copy := two_leaf_path.with_name("renamed.png")).write_bytes(content)
    assert measure_mask_size(copy) == pytest.approx((47, 184), abs=4)
    set_override(two_leaf_path, rotation=90)
    assert measure_mask_size(copy) == pytest.approx((184, 47), abs=4)
    set_override(two_leaf_path, mask=np.pad(np.ones((100, 200), bool), 50), rotation=0)
    assert measure_mask_size(copy) == pytest.approx((184, 92), abs=4)
    set_override(two_leaf_path, exclude=True)
    with pytest.raises(ImageError, match="excluded"):
        measure_mask_size(copy)
    assert two_leaf_path.read_bytes() == content


def test_override_format_1_loads_and_newer_format_raises(two_leaf_path):
    file = get_overrides_directory() / f"{compute_fingerprint(two_leaf_path)}.json"
    file.write_text('{"format": 1, "image": "two.png", "crop": [0.55, 0, 1, 1], "rotation": 90.0}')
    assert measure_mask_size(two_leaf_path) == pytest.approx((184, 47), abs=4)
    file.write_text('{"format": 99}')
    with pytest.raises(InputError, match="newer leafkit"):
        measure_mask_size(two_leaf_path)


def composite_on_dark_background(level, texture, *, bright_veins, tint=(0, 0, 0)):
    leaf = draw_leaf(PATHS[0], 300)
    mask = np.pad(leaf.mask, 60)
    grey = np.pad(~leaf.grey if bright_veins else leaf.grey, 60) * 0.5 + 110
    noise = cv2.GaussianBlur(np.random.default_rng(0).normal(size=mask.shape), (0, 0), 2)
    image = np.where(mask, grey, level + texture * noise / noise.std())[..., None] + tint
    return image.clip(0, 255).astype(np.uint8), mask


@pytest.mark.parametrize("use_mask", [False, True])
@pytest.mark.parametrize(
    ("level", "texture", "bright_veins", "tint", "expected_inverted"),
    [
        (12, 1, True, (0, 0, 0), True),
        (40, 10, True, (0, 0, 0), False),
        (90, 1, True, (0, 0, 0), False),
        (30, 1, True, (20, 8, 0), False),
        (12, 1, False, (0, 0, 0), False),
    ],
)
def test_only_radiographs_are_inverted(
    level, texture, bright_veins, tint, expected_inverted, use_mask
):
    image, mask = composite_on_dark_background(level, texture, bright_veins=bright_veins, tint=tint)
    set_override(image, mask=mask if use_mask else None)
    leaf = load_leaf(image, resolution=200, colour=True)
    clear_override(image)
    original_mean = image[mask].mean()
    expected_mean = 255 - original_mean if expected_inverted else original_mean
    assert leaf.colour[leaf.mask].mean() == pytest.approx(expected_mean, abs=8)


@pytest.mark.parametrize("shape", [(1, 5000), (5000, 1, 3), (3, 700), (20, 5000), (1, 2)])
def test_thin_image_returns_flagged_nonempty_mask(shape):
    image = np.random.default_rng(0).integers(0, 255, shape, np.uint8)
    leaf = load_leaf(image, resolution=64)
    assert leaf.flags and leaf.mask.any() and max(leaf.grey.shape) == 64


@pytest.mark.parametrize("use_mask", [False, True])
@pytest.mark.parametrize("thickness", [3, 6])
def test_subpixel_leaf_keeps_its_length(thickness, use_mask):
    image = cv2.line(np.full((1500, 1500), 250, np.uint8), (150, 150), (1350, 1200), 20, thickness)
    set_override(image, mask=image < 100 if use_mask else None)
    leaf = load_leaf(image, resolution=64)
    clear_override(image)
    assert leaf.mask.any(axis=1).sum() > 50


def test_plan_preparation_calls_custom_segmenter_once():
    input_shapes = []

    def segment_rectangle(pixels):
        input_shapes.append(pixels.shape)
        mask = np.pad(np.ones((100, 200), np.uint8), 50)
        return Segmentation(mask, np.zeros_like(pixels), 255, (QualityFlag.INK_MARK,))

    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (200, 300), np.uint8))
    plan = plan_preparation(image, Override(rotation=0), segmenter=segment_rectangle)
    leaf = render_leaf(image, plan, 200)
    assert input_shapes == [(200, 300)] and leaf.flags == (QualityFlag.INK_MARK,)
    assert cv2.boundingRect(leaf.mask.view(np.uint8))[2:] == pytest.approx((184, 92), abs=2)
