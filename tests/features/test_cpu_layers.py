"""The processor's transformer layers, against float64 NumPy and SciPy."""

import numpy as np
import pytest
from scipy.special import ndtr, softmax

torch = pytest.importorskip("torch")

from leafkit.features import cpu_layers, devices  # noqa: E402
from leafkit.features._kernels.activations import apply_softmax, quantize_rows  # noqa: E402


@pytest.mark.parametrize("column_count", [1, 7, 64, 333])
@pytest.mark.parametrize(("mean", "deviation"), [(0, 1), (-300, 5), (300, 100), (0, 0)])
def test_softmax_is_exact_to_bfloat16_resolution(column_count, mean, deviation):
    values = np.random.default_rng(0).normal(mean, deviation, (5, column_count))
    scores = torch.from_numpy(values).bfloat16()
    expected = softmax(scores.double().numpy() * np.log(2), axis=1)
    apply_softmax(scores.view(torch.int16).numpy())
    np.testing.assert_allclose(scores.double(), expected, rtol=2**-8 + 3e-4, atol=1e-17)


@pytest.mark.parametrize("max_score_count", [100, 2 * 37**2, 10**6])
def test_attention_is_independent_of_tiling_and_key_offset(monkeypatch, max_score_count):
    monkeypatch.setattr(cpu_layers, "_MAX_SCORE_COUNT", max_score_count)
    values = np.random.default_rng(0).normal(size=(3, 5, 37, 8))
    values[1] += 50
    inputs = torch.from_numpy(values).bfloat16()
    query, key, value = inputs.double().numpy()
    expected = softmax(query @ key.mT * np.log(2), axis=2) @ value
    np.testing.assert_allclose(cpu_layers.compute_attention(*inputs).double(), expected, atol=0.03)


@pytest.mark.parametrize("seed", range(5))
def test_quantization_error_is_half_a_step(seed):
    rng = np.random.default_rng(seed)
    scales = np.array([[0], [1e-3], [1], [1e3]])
    values = np.float32((rng.normal(size=(4, rng.integers(2, 200))) + 4 * (seed - 2)) * scales)
    codes, ranges = np.empty(values.shape, np.uint8), np.empty((4, 2), np.float32)
    quantize_rows(values, codes, ranges)
    errors = abs(ranges[:, :1] + ranges[:, 1:] * codes - values).max(1)
    assert (errors <= np.ptp(values, axis=1) / 255 * 0.501).all()


@pytest.mark.skipif(not devices.has_int8_kernels(), reason="needs VNNI")
@pytest.mark.parametrize("has_gelu", [False, True])
def test_quantized_layer_is_exact_on_representable_values(has_gelu):
    rng = np.random.default_rng(0)
    rows, weight = rng.integers(0, 256, (9, 40)), rng.integers(-127, 128, (24, 40))
    rows[:, :3], weight[:, :2] = (255, 255, 0), 127  # the first pair would saturate 16 bits
    rows = (rows - 100) * rng.uniform(0.01, 0.1, (9, 1))
    weight, bias = weight * np.linspace(0, 0.01, 24)[:, None], rng.normal(size=24)
    expected = rows @ weight.T + bias
    layer = cpu_layers.QuantizedLinear(torch.Tensor(weight), torch.Tensor(bias))
    expected *= ndtr(expected) if has_gelu else 1
    np.testing.assert_allclose(layer(torch.Tensor(rows), has_gelu), expected, atol=6e-4)
