from dataclasses import asdict, replace

import cv2
import numpy as np
import pandas as pd
import pytest

from leafkit import evaluate, load_catalog, load_leaf
from leafkit._cache import compute_key, is_cacheable
from leafkit.errors import ImageError
from leafkit.features.morphometrics import CHARACTER_NAMES, measure_leaf
from leafkit.models.characters import CharacterEncoder, measure_blade, measure_characters
from leafkit.preprocessing.pipeline import Leaf
from leafkit.study.atlas import _label_leaf
from leafkit.study.characters import format_explained_accuracy, summarize_characters


@pytest.fixture(scope="module")
def result(tree):
    options = {"resolution": 160, "min_images": 4, "prepare": False, "repeats": 2, "jobs": 1}
    return evaluate(tree, method="characters", **options)


def make_ellipse(half_width, half_length):
    image, axes = np.zeros((320, 320), np.uint8), (half_width, half_length)
    mask = cv2.ellipse(image, (160, 160), axes, 0, 0, 360, 1, -1) > 0
    return Leaf(np.where(mask, 120, 255).astype(np.uint8), mask)


def test_encoder_imputes_and_scales_from_training_leaves_only():
    small, toothed = make_ellipse(20, 60), CHARACTER_NAMES.index("toothed")
    assert np.isnan(measure_characters(small)[toothed])
    samples = np.full((4, len(CHARACTER_NAMES)), np.nan)
    samples[:, 0], samples[:, 1], samples[:, toothed] = [0, 1, np.nan, 2], 0.5, [1, 1, 0, np.nan]
    encoder = CharacterEncoder(n_jobs=1).learn(samples, None)
    expected = np.zeros(len(CHARACTER_NAMES))
    expected[0] = (np.log(3) - 1) / np.std([0, 1, 2])
    np.testing.assert_allclose(
        encoder.transform([small, make_ellipse(90, 150)])[0], expected, atol=0.04
    )
    assert encoder.mean_[toothed] == pytest.approx(2 / 3)


def test_each_split_standardises_with_its_own_training_leaves(result):
    for fit, split in zip(result.fits, result.plan.splits, strict=True):
        values = [measure_characters(result.images.load_leaf(row))[0] for row in split.train]
        assert fit.encoder.mean_[0] == pytest.approx(np.mean(values))
    assert result.accuracy > 0.8


def test_measurements_and_structure_labels_are_cacheable():
    assert is_cacheable(compute_key(measure_blade, _label_leaf))


def test_unmeasurable_blade_is_an_image_error():
    with pytest.raises(ImageError, match="at least 8 px"):
        measure_characters(make_ellipse(1, 60))


def test_summarize_characters_recovers_drawn_proportions(result):
    table = summarize_characters(result).query("feature == 'length to width'").set_index("taxon")
    table = table.loc[["Rosaceae", "Fagaceae", "Salicaceae"]]
    np.testing.assert_allclose(table["mean"], 66 / np.array([24, 36, 48]), rtol=0.06)
    assert table["groups"].tolist() == [4, 4, 4]
    assert table["p"].iloc[0] == pytest.approx(2 / 495, abs=0.002)  # 495 ways to choose 4 of 12


def test_explained_accuracy_is_relative_to_chance(result):
    named = replace(result, accuracy=0.3, chance=0.1)
    reference = replace(result, accuracy=0.6, chance=0.1, splits=pd.DataFrame({"accuracy": [0.6]}))
    assert "They reach 40% of" in format_explained_accuracy(named, reference)
    assert "no ratio" in format_explained_accuracy(named, replace(reference, chance=0.6))


def test_measure_blade_returns_the_values_of_measure_leaf_from_the_cache():
    leaf = load_leaf(load_catalog("synthetic")["path"][0], resolution=480)
    expected = asdict(measure_leaf(leaf.grey, leaf.mask))
    assert expected["geometry"]["secondary_mask"].any()
    for _ in range(2):
        np.testing.assert_equal(asdict(actual := measure_blade(leaf)), expected)
        assert actual.vein_framework is expected["vein_framework"]
