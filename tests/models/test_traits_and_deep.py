import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from leafkit import (
    InputError,
    UnsupportedError,
    evaluate,
    load_catalog,
    load_leaf,
    load_model,
    save_model,
    train,
)
from leafkit._cache import compute_key, is_cacheable
from leafkit.models.method import choose_default_method, get_method, pin_revision
from leafkit.models.traits import TraitEncoder
from leafkit.preprocessing.pipeline import Leaf
from leafkit.study.evaluation import load_split_model


@pytest.fixture(scope="module")
def leaves():
    return [load_leaf(path, resolution=320) for path in load_catalog("synthetic")["path"][::80]]


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """A tiny DINOv2 with random weights, so that nothing is downloaded."""
    transformers = pytest.importorskip("transformers")
    transformers.set_seed(0)
    config = transformers.Dinov2Config(hidden_size=32, num_hidden_layers=3, num_attention_heads=2)
    transformers.Dinov2Model(config).save_pretrained(
        directory := tmp_path_factory.mktemp("network")
    )
    return directory


def test_trait_encoder_is_nearly_invariant_to_reflection(leaves):
    mirrored = [Leaf(leaf.grey[:, ::-1].copy(), leaf.mask[:, ::-1].copy()) for leaf in leaves]
    a, b = (TraitEncoder().transform(each) for each in (leaves, mirrored))
    distances = np.linalg.norm(a[:, None] - b, axis=2)
    assert np.diag(distances).max() < 0.6 * distances[~np.eye(len(a), dtype=bool)].min()


@pytest.mark.parametrize("shape", [(32, 32), (200, 9), (9, 200)])
@pytest.mark.parametrize("mask_side", [0, 1, 3, 500])
def test_trait_encoder_is_finite_for_degenerate_masks(shape, mask_side):
    mask = np.zeros(shape, bool)
    mask[:mask_side, :mask_side] = True
    assert np.isfinite(TraitEncoder().encode(Leaf(~mask * np.uint8(255), mask))).all()


def test_trait_encoder_ignores_background_marks(leaves):
    clean = np.pad(leaves[0].grey, 60, constant_values=255)
    marked = clean.copy()
    marked[10:200:8, 5:25] = 0
    a, b, other = TraitEncoder().transform([clean, marked, leaves[1].grey])
    assert np.linalg.norm(a - b) < 0.2 * np.linalg.norm(a - other)


def test_deep_method_evaluates_and_attributes_with_local_network(tree, network):
    options = {"min_images": 4, "resolution": 96, "checkpoint": str(network), "side": 84}
    result = evaluate(tree, method="deep", repeats=2, **options)
    assert result.accuracy > 0.6  # random weights give only partly discriminative features
    attribution = load_split_model(result, 0).compute_attribution(
        leaf := result.images.load_leaf(0), result.plan.labels[0]
    )
    x, y = attribution.centers.astype(int).T
    assert abs(attribution.values[leaf.mask[y, x]]).sum() > 0.6 * abs(attribution.values).sum()


def test_deep_encoder_uses_colour_and_cache_key_tracks_network_files(leaves, network):
    from leafkit.models.deep import DeepEncoder

    encoder, leaf = DeepEncoder(str(network), side=56), leaves[0]
    grey, green = np.dstack([leaf.grey] * 3), np.dstack([leaf.grey // 2, leaf.grey, leaf.grey])
    plain, same, other = (encoder.encode(replace(leaf, colour=c)) for c in (None, grey, green))
    assert (plain == same).all() and (plain != other).any()
    before = compute_key(encoder)
    (network / "note.txt").touch()
    assert compute_key(encoder) != before


def test_deep_encoder_rejects_directory_without_network(leaves, network, tmp_path):
    from leafkit.models.deep import DeepEncoder

    with pytest.raises(InputError, match="cannot load the network"):
        DeepEncoder(str(tmp_path)).encode(leaves[0])


@pytest.mark.parametrize(
    ("target", "value"),
    [
        ("torch.__version__", "0.0"),
        ("leafkit.models.deep.transformers.__version__", "0.0"),
        ("leafkit.features.backbone.select_device", ["cuda", "float32"].copy),
        ("torch.cpu.get_capabilities", {"avx512_bf16": True}.copy),
    ],
)
def test_deep_key_includes_versions_device_and_dtype(network, monkeypatch, target, value):
    from leafkit.models.deep import DeepEncoder

    monkeypatch.setattr("leafkit.features.devices._can_compute", set().__contains__)
    monkeypatch.setattr("torch.cpu.get_capabilities", dict)
    before = compute_key(DeepEncoder(str(network)))
    monkeypatch.setattr(target, value)
    after = compute_key(DeepEncoder(str(network)))
    assert is_cacheable(before) and is_cacheable(after) and before != after


def test_saved_model_pins_network_revision(tree, leaves, network, tmp_path):
    checkpoint = shutil.copytree(network, tmp_path / "network")
    options = {"min_images": 4, "resolution": 48, "side": 28, "repeats": 1, "prepare": False}
    identifier = train(tree, method="deep", checkpoint=str(checkpoint), **options)
    save_model(identifier, tmp_path / "model.leafkit")
    encoder = load_model(tmp_path / "model.leafkit").model.encoder
    assert encoder.revision.startswith("sha256:")
    encoder.encode(leaves[0])
    weights = bytearray((checkpoint / "model.safetensors").read_bytes())
    weights[-4] ^= 1
    (checkpoint / "model.safetensors").write_bytes(weights)
    with pytest.raises(InputError, match="has revision"):
        encoder.encode(leaves[0])


def test_saved_model_keeps_quantization(tree, leaves, network, tmp_path):
    from leafkit.features.devices import has_int8_kernels, select_device

    options = {"min_images": 4, "resolution": 48, "side": 28, "repeats": 1, "prepare": False}
    identifier = train(tree, method="deep", checkpoint=str(network), quantize=True, **options)
    save_model(identifier, tmp_path / "model.leafkit")
    encoder = load_model(tmp_path / "model.leafkit").model.encoder
    assert encoder.quantize is True
    key, features = compute_key(encoder), encoder.transform(leaves)
    reordered = encoder.set_params(n_jobs=2).transform(leaves[:0:-1])
    np.testing.assert_array_equal(reordered, features[:0:-1])
    assert compute_key(encoder.set_params(quantize=False)) != key
    is_quantized = has_int8_kernels() and select_device()[0] == "cpu"
    assert np.array_equal(encoder.transform(leaves), features) != is_quantized


@pytest.fixture
def hub_cache(network, tmp_path, monkeypatch):
    """An empty Hugging Face cache directory, in offline mode."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return tmp_path


def test_missing_weights_are_unsupported_and_default_is_traits(tree, hub_cache):
    assert choose_default_method() == "traits"
    with pytest.raises(UnsupportedError, match="cannot load the network"):
        evaluate(tree, method="deep", min_images=4, resolution=48, prepare=False)


def test_hub_revision_resolves_to_downloaded_commit(network, leaves, hub_cache):
    repository = hub_cache / "models--facebook--dinov2-small"
    (repository / "refs").mkdir(parents=True)
    keys = set()
    for commit in ("a" * 40, "b" * 40):
        shutil.copytree(network, repository / "snapshots" / commit)
        (repository / "refs/main").write_text(commit)
        assert pin_revision(get_method("deep")).encoder.revision == commit
        keys.add(compute_key(get_method("deep")))
    assert len(keys) == 2 and choose_default_method() == "deep"
    pinned = pin_revision(get_method("deep").replace_settings(revision="a" * 40, side=28)).encoder
    assert pinned.revision == "a" * 40 and np.isfinite(pinned.encode(leaves[0])).all()


def test_encoding_keeps_global_state_of_torch_and_transformers(leaves, network, tmp_path):
    import torch
    from transformers.utils import logging

    from leafkit.models.deep import DeepEncoder

    def get_state():
        with ThreadPoolExecutor(1) as pool:
            thread_counts = torch.get_num_threads(), pool.submit(torch.get_num_threads).result()
        return thread_counts, logging.is_progress_bar_enabled(), logging.set_tqdm_hook(None)

    expected = get_state()
    encoder = DeepEncoder(str(shutil.copytree(network, tmp_path / "copy")), side=28, n_jobs=2)
    encoder.encode(leaves[0])
    encoder.transform(leaves)
    assert get_state() == expected and expected[1]
