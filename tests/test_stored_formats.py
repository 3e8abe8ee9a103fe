"""Release 0.1.0 wrote the files in `stored/`, from synthetic leaves. Never regenerate them."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import leafkit

STORED = Path(__file__).parent / "stored"
EXPECTED = json.loads((STORED / "predictions_v1.json").read_text("utf-8"))


def compute_log_odds(suggestions):
    first, second = suggestions.values()
    return np.log(first / second)


@pytest.mark.parametrize("method", EXPECTED)
def test_format_1_model_keeps_its_predictions_when_loaded_and_saved_again(method, tmp_path):
    if method == "deep" and not find_spec("torch"):
        pytest.skip("needs the extra `deep`")
    model = leafkit.load_model(STORED / f"{method}_v1.leafkit")
    leafkit.save_model(model, tmp_path / "copy.leafkit")
    tolerance = 0.15 if method == "deep" else 0.01  # `deep` was stored from bfloat16 arithmetic
    for each in (model, leafkit.load_model(tmp_path / "copy.leafkit")):
        for name, expected in EXPECTED[method].items():
            (prediction,) = each.identify(STORED / name, jobs=1)
            assert list(prediction.suggestions) == list(expected["suggestions"])
            assert compute_log_odds(prediction.suggestions) == pytest.approx(
                compute_log_odds(expected["suggestions"]), rel=tolerance
            )
            assert prediction.unfamiliar == expected["unfamiliar"]
            assert prediction.similar[0].file == expected["nearest"]


def test_format_1_override_keeps_every_field(tmp_path, monkeypatch):
    directory = shutil.copytree(STORED / "overrides_v1", tmp_path / "overrides")
    monkeypatch.setenv("LEAFKIT_OVERRIDES", str(directory))
    override = leafkit.get_override(STORED / "slide.jpg")
    expected_mask = np.zeros((30, 40), bool)
    expected_mask[5:20, 10:25] = True
    np.testing.assert_array_equal(override.mask, expected_mask)
    assert (override.crop, override.rotation, override.exclude) == ((0, 0.1, 0.75, 1), 30, True)
