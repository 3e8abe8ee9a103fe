from unittest import mock

import leafkit
from leafkit.models import characters
from leafkit.study import load_split_model, measure_seconds_per_leaf


def test_timing_recomputes_features_that_are_cached():
    result = leafkit.evaluate(
        "synthetic:60", method="characters", resolution=128, repeats=1, min_images=4
    )
    model = load_split_model(result)
    with (
        mock.patch("leafkit.study.comparison.load_split_model", return_value=model),
        mock.patch.object(characters, "compute_key", side_effect=lambda f, *_: f.__name__),
        mock.patch.object(characters, "measure_leaf", wraps=characters.measure_leaf) as spy,
    ):
        measure_seconds_per_leaf(result, leaf_count=3)
        assert (timed_count := spy.call_count) >= 4  # a warm-up, then every leaf
        for _ in range(2):  # the cache applies again after the timing
            model.encoder.encode(result.images.load_leaf(0))
        assert spy.call_count == timed_count + 1
