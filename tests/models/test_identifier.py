import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
from PIL import Image

from leafkit import load_model

STORED = Path(__file__).parents[1] / "stored"
LEAF_PATH = STORED / "leaf.png"


@pytest.fixture
def identifier():
    return load_model(STORED / "traits_v1.leafkit")


def test_identify_gives_same_prediction_for_pillow_image_and_path(identifier):
    with Image.open(LEAF_PATH) as image:
        (prediction,) = identifier.identify(image, jobs=1)
    assert prediction.suggestions == identifier.identify(LEAF_PATH, jobs=1)[0].suggestions
    assert prediction.path == str(LEAF_PATH)


def test_identify_returns_prediction_for_every_input(identifier, tmp_path):
    (directory := tmp_path / "unknown").mkdir()
    (tmp_path / "empty").mkdir()
    shutil.copy(LEAF_PATH, directory / "a.png")
    (directory / "b.HEIC").write_bytes(b"\0\0\0\x18ftypheic" + bytes(100))
    (directory / "c.CR3").write_bytes(bytes(100))
    predictions = identifier.identify([directory, tmp_path / "empty", None], jobs=1)
    expected = {"a.png": "", "b.HEIC": "damaged", "c.CR3": "RAW", "empty": "no images"}
    expected["image 5"] = "NoneType"
    assert [Path(prediction.path).name for prediction in predictions] == list(expected)
    for prediction, cause in zip(predictions, expected.values(), strict=True):
        assert cause in prediction.error and bool(prediction.suggestions) == (not cause)


@pytest.mark.parametrize("error", [MemoryError(), cv2.error()])
def test_identify_continues_after_encoder_error(identifier, monkeypatch, error):
    encode = Mock(side_effect=[error, identifier.model.references[0]])
    monkeypatch.setattr(identifier.model.encoder, "encode", encode)
    failed, succeeded = identifier.identify([LEAF_PATH] * 2, explain=False, jobs=1)
    assert failed.error and not failed.suggestions
    assert succeeded.suggestions


@pytest.mark.parametrize("prepare", [True, False])
@pytest.mark.parametrize(
    "method", ["traits", "paper", "outline", "shape-context", "bag-of-words", "differences"]
)
def test_identify_continues_after_thin_image(method, prepare):
    identifier = load_model(STORED / f"{method}_v1.leafkit")
    identifier = replace(identifier, metadata=replace(identifier.metadata, prepare=prepare))
    row = np.where(np.abs(np.arange(5000) - 2500) < 900, 30, 255).astype(np.uint8)[None]
    *thin, last = identifier.identify([row, row.T, LEAF_PATH], jobs=1)
    for prediction in thin:
        assert prediction.error or sum(prediction.suggestions.values()) == pytest.approx(1)
    assert last.suggestions


def test_repr_labels_stored_score_without_species(identifier):
    assert "possibly seen" not in repr(identifier)
    unnamed = [specimen._replace(species="") for specimen in identifier.specimens]
    assert "recognition of possibly seen species" in repr(replace(identifier, specimens=unnamed))


def test_repr_lists_omissions_and_flags(identifier):
    metadata = replace(
        identifier.metadata,
        classes_left_out={"Noise": "no leaf found"},
        left_out=[f"{index}.jpg: duplicate" for index in range(12)],
        flagged=["Fagaceae: 3 of 12 images"],
    )
    text = repr(replace(identifier, metadata=metadata))
    for expected in ("Noise: no leaf found", "9.jpg: duplicate", "and 2 more", "Fagaceae: 3 of"):
        assert expected in text
