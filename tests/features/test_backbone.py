"""Tokens of tiny networks with random weights, against direct calls of those networks."""

import json

import numpy as np
import pytest

from leafkit import InputError

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from leafkit.features.backbone import extract_tokens, resolve_revision  # noqa: E402

CAPABILITIES = torch.cpu.get_capabilities()
TINY = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TINY |= {"intermediate_size": 16}
VISION = TINY | {"image_size": 32, "patch_size": 8}
MEAN, STD = [0.2, 0.5, 0.7], [0.3, 0.4, 0.5]
RGB = np.random.default_rng(0).integers(0, 256, (32, 16, 3), np.uint8)
MASK = np.ones(RGB.shape[:2], bool)


@pytest.fixture(autouse=True)
def use_float32(monkeypatch):
    monkeypatch.setattr("leafkit.features.devices._can_compute", lambda device: False)
    monkeypatch.setattr("torch.cpu.get_capabilities", dict)


def save_network(directory, model_type, settings, **options):
    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    network = transformers.AutoModel.from_config(config).eval()
    network.save_pretrained(directory, **options)
    normalization = {"image_mean": MEAN, "image_std": STD}
    (directory / "preprocessor_config.json").write_text(json.dumps(normalization))
    return network


def compute_last_state(network, rgb, **options):
    pixels = torch.tensor((rgb / 255 - MEAN) / STD, dtype=torch.float32).permute(2, 0, 1)[None]
    with torch.no_grad():
        state = network(pixels, output_hidden_states=True, **options).hidden_states[-1][0].numpy()
    state = state.reshape(len(state), -1).T if state.ndim == 3 else state
    return (state - state.mean(1, keepdims=True)) / np.sqrt(state.var(1, keepdims=True) + 1e-5)


@pytest.mark.parametrize(
    ("model_type", "settings", "prefix_count"),
    [
        ("vit", VISION, 1),
        ("deit", VISION, 2),
        ("siglip_vision_model", VISION, 0),
        ("clip", {"vision_config": VISION, "text_config": TINY}, 1),
        ("swin", {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1],
                  "window_size": 2}, 0),
        ("convnext", {"image_size": 32, "num_stages": 2, "hidden_sizes": [8, 16],
                      "depths": [1, 1]}, 0),
    ],
)  # fmt: skip
def test_fixed_size_network_gives_tokens_of_centred_leaf(
    tmp_path, model_type, settings, prefix_count
):
    network = save_network(tmp_path, model_type, settings, max_shard_size="4KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    tokens, coverage = extract_tokens(RGB, MASK, str(tmp_path))
    square = np.pad(RGB, [(0, 0), (8, 8), (0, 0)], constant_values=255)
    state = compute_last_state(getattr(network, "vision_model", network), square)
    patches = state[prefix_count:].reshape(4, 4, -1)[:, 1:3].reshape(8, -1)
    assert coverage.shape == (4, 2)
    np.testing.assert_allclose(tokens[-1, 1:], patches, atol=1e-3)
    summary = state[0] if prefix_count else state.mean(axis=0)
    np.testing.assert_allclose(tokens[-1, 0], summary, atol=1e-3)


def test_register_tokens_are_omitted(tmp_path):
    network = save_network(tmp_path, "dinov3_vit", VISION | {"num_register_tokens": 4})
    tokens, _ = extract_tokens(RGB, MASK, str(tmp_path), 32)
    expected = np.delete(compute_last_state(network, RGB), range(1, 5), axis=0)
    np.testing.assert_allclose(tokens[-1], expected, atol=1e-3)


@pytest.mark.parametrize("model_type", ["dinov2", "dinov2_with_registers"])
@pytest.mark.parametrize(
    ("instruction_set", "quantize", "error_range"),
    [
        ("avx2", False, (0, 1e-5)),
        ("avx2", True, (0, 1e-5)),
        ("avx512_bf16", False, (1e-4, 0.02)),
        ("avx512_vnni", False, (0, 1e-5)),
        ("avx512_vnni", True, (1e-4, 0.03)),
    ],
)
def test_fused_blocks_match_transformers(
    tmp_path, monkeypatch, model_type, instruction_set, quantize, error_range
):
    if not CAPABILITIES.get(instruction_set):
        pytest.skip(f"needs {instruction_set}")
    network = save_network(tmp_path, model_type, VISION)
    for parameter in network.parameters():  # biases and scales start at 0 and 1
        parameter.data += torch.randn_like(parameter) * 0.2
    network.save_pretrained(tmp_path)
    expected, _ = extract_tokens(RGB, MASK, str(tmp_path), 48)
    monkeypatch.setattr("torch.cpu.get_capabilities", {"avx2": True, instruction_set: True}.copy)
    monkeypatch.setattr(type(network), "forward", lambda self, pixel_values: pytest.fail("unfused"))
    tokens, _ = extract_tokens(RGB, MASK, str(tmp_path), 48, quantize=quantize)
    assert error_range[0] <= (tokens - expected).norm() / expected.norm() < error_range[1]


@pytest.mark.parametrize("setting", [{"use_swiglu_ffn": True}, {"qkv_bias": False}])
def test_other_dinov2_blocks_are_not_fused(tmp_path, monkeypatch, setting):
    save_network(tmp_path, "dinov2", VISION | setting)
    expected, _ = extract_tokens(RGB, MASK, str(tmp_path), 32)
    monkeypatch.setattr("torch.cpu.get_capabilities", {"avx2": True}.copy)
    assert torch.equal(extract_tokens(RGB, MASK, str(tmp_path), 32)[0], expected)


def test_masked_autoencoder_keeps_all_patches_in_order(tmp_path):
    save_network(tmp_path / "mae", "vit_mae", VISION)
    vit = transformers.ViTModel.from_pretrained(tmp_path / "mae", add_pooling_layer=False)
    square = np.hstack([RGB, RGB[::-1]])
    tokens, _ = extract_tokens(square, np.ones((32, 32), bool), str(tmp_path / "mae"))
    np.testing.assert_allclose(tokens[-1], compute_last_state(vit, square), atol=1e-3)


def test_side_interpolates_positions_and_is_checked(tmp_path):
    save_network(tmp_path, "vit", VISION)
    assert extract_tokens(RGB, MASK, str(tmp_path), 67)[1].shape == (8, 4)
    with pytest.raises(InputError, match="no grid of 2 x 2"):
        extract_tokens(RGB, MASK, str(tmp_path), 12)


def test_text_network_is_rejected(tmp_path):
    save_network(tmp_path, "bert", TINY | {"vocab_size": 8})
    with pytest.raises(InputError, match="bert network, not for images"):
        extract_tokens(RGB, MASK, str(tmp_path))


def test_checkpoint_with_missing_weights_is_rejected(tmp_path):
    network = save_network(tmp_path, "vit", VISION)
    network.config.num_hidden_layers += 1
    network.config.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"lacks \d+ weights"):
        extract_tokens(RGB, MASK, str(tmp_path))


def test_missing_normalization_is_reported(tmp_path, caplog):
    save_network(tmp_path, "vit", VISION)
    (tmp_path / "preprocessor_config.json").unlink()
    assert extract_tokens(RGB, MASK, str(tmp_path))[0].isfinite().all()
    assert "using ImageNet's" in caplog.text


def test_sharded_hub_checkpoint_resolves_to_its_commit(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "models--example--sharded", "a" * 40
    save_network(repository / "snapshots" / commit, "vit", VISION, max_shard_size="4KB")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    assert resolve_revision("example/sharded") == commit
    assert extract_tokens(RGB, MASK, "example/sharded")[1].shape == (4, 2)
