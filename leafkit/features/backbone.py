"""Patch tokens from a frozen Hugging Face vision network, such as DINOv2 (Oquab et al. 2024)."""

import hashlib
import inspect
import logging
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from transformers import AutoModel, ImageProcessingMixin
from transformers.utils import cached_file
from transformers.utils.logging import set_tqdm_hook

from leafkit._parallel import limit_native_threads
from leafkit.errors import InputError, UnsupportedError
from leafkit.features.cpu_layers import FusedBlock
from leafkit.features.devices import has_int8_kernels, has_onednn_kernels, select_device

#: The layers that are read, as fractions of the network's depth. Earlier ones resolve teeth better.
_LAYER_DEPTHS = (8 / 12, 10 / 12, 11 / 12, 1)
#: The mean and the standard deviation of each channel.
_IMAGENET_NORMALIZATION = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
#: Types of network that were trained at many sizes and aspect ratios, and the range of the sizes.
_ANY_SHAPE_TYPES, _ANY_SHAPE_SIDE_RANGE = ("dinov2", "dinov3_vit"), (224, 518)
_IMAGENET_SIDE = 224  # pixels; for a network whose configuration states no size
_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json")
#: Parts of a network that no hidden state depends on, which a checkpoint may therefore lack.
_UNUSED_MODULES = ("pooler", "layernorm", "embeddings.mask_token", "text_model")
_LOADING_LOCK = threading.Lock()


@dataclass(frozen=True, eq=False)
class _Backbone:
    """A loaded network, with the (2, 3) mean and standard deviation that normalise its input.

    If there are `fused_blocks`, they replace the network's encoder.
    """

    checkpoint: str
    network: Any
    normalization: np.ndarray
    fused_blocks: list[FusedBlock]

    @property
    def is_dinov2(self) -> bool:
        return self.network.config.model_type.startswith("dinov2")

    @property
    def native_side(self) -> int:
        return int(np.max(getattr(self.network.config, "image_size", None) or _IMAGENET_SIDE))

    @torch.no_grad()
    def compute_hidden_states(self, rgb: np.ndarray) -> list[torch.Tensor]:
        """Return each layer's (1, n_tokens, hidden_size) output for a uint8 image."""
        network, (mean, std) = self.network, self.normalization
        options: dict[str, Any] = {}
        batch = torch.from_numpy((rgb / np.float32(255) - mean) / std).permute(2, 0, 1)[None]
        if self.fused_blocks:
            states = [network.embeddings(batch)]
            for block in self.fused_blocks:
                states.append(block(states[-1][0])[None])
            return states
        parameters = inspect.signature(network.forward).parameters
        if "interpolate_pos_encoding" in parameters and len(rgb) != self.native_side:
            options["interpolate_pos_encoding"] = True
        if "noise" in parameters:  # a masked autoencoder sorts its patches by this
            patch_count = (len(rgb) // network.config.patch_size) ** 2
            options["noise"] = torch.arange(patch_count, device=network.device)[None]
        pixels = batch.to(network.device, network.dtype)
        output = network(pixel_values=pixels, output_hidden_states=True, **options)
        return list(map(_flatten_feature_map, output.hidden_states))


@contextmanager
def limit_torch_threads() -> Iterator[None]:
    """Use one thread in the calling thread only; `torch.set_num_threads` is process-wide."""
    torch.get_num_threads()  # torch initialises a thread's OpenMP limit at its first call
    with limit_native_threads():
        yield


@limit_torch_threads()
def extract_tokens(
    rgb: np.ndarray,
    mask: np.ndarray,
    checkpoint: str,
    side: int | None = None,
    revision: str | None = None,
    quantize: bool = False,
) -> tuple[torch.Tensor, np.ndarray]:
    """Run the network on one leaf.

    Parameters
    ----------
    rgb : uint8 ndarray of shape (height, width, 3)
        The leaf on a white background.
    mask : bool ndarray of shape (height, width)
        True on the leaf.
    checkpoint, revision : str
        The weights, as in `resolve_revision`.
    side : int, optional
        The longer side of the network's input, in pixels. DINOv2 and DINOv3 get the leaf's own
        shape in whole patches, by default at its own size within 224 to 518 px. Other networks get
        it centred on a white square, by default of the size at which they were trained.
    quantize : bool
        Whether DINOv2 multiplies in 8-bit integers, if it runs on a processor with VNNI.

    Returns
    -------
    tokens : Tensor of shape (n_layers, 1 + n_rows * n_columns, hidden_size)
        For up to four layers, the class token (or else the mean token) and the leaf's patch
        tokens, normalised. Register tokens are omitted. In a hierarchical or convolutional
        network, the patches are the cells of the last stage.
    coverage : float32 ndarray of shape (n_rows, n_columns)
        The fraction of each patch that the leaf covers.
    """
    with _LOADING_LOCK:
        revision = resolve_revision(checkpoint, revision)
        backbone = _load_backbone(checkpoint, revision, *select_kernels(quantize))
        config = backbone.network.config
        if is_any_shape := config.model_type.startswith(_ANY_SHAPE_TYPES):
            side = side or int(np.clip(max(mask.shape), *_ANY_SHAPE_SIDE_RANGE))
            patch_size, leaf_side = config.patch_size, side
        else:
            side = side or backbone.native_side
            patch_size, square_count = _measure_grid(backbone, side)
            leaf_side = patch_size * square_count
    grid = [max(2, round(n * leaf_side / max(mask.shape) / patch_size)) for n in mask.shape[::-1]]
    coverage = cv2.resize(mask.astype(np.float32), grid, interpolation=cv2.INTER_AREA).clip(0, 1)
    interpolation = cv2.INTER_AREA if side < max(mask.shape) else cv2.INTER_CUBIC
    pixels = cv2.resize(rgb, [patch_size * count for count in grid], interpolation=interpolation)
    input_grid = coverage.shape if is_any_shape else (square_count, square_count)
    top, left = np.subtract(input_grid, coverage.shape) // 2
    if not is_any_shape:
        square = np.full((side, side, 3), 255, np.uint8)
        square[top * patch_size :, left * patch_size :][: len(pixels), : pixels.shape[1]] = pixels
        pixels = square
    tokens = _select_layers(backbone, backbone.compute_hidden_states(pixels))
    prefix_count = tokens.shape[1] - math.prod(input_grid)
    patches = tokens[:, prefix_count:].unflatten(1, input_grid)
    patches = patches[:, top : top + grid[1], left : left + grid[0]].flatten(1, 2)
    summary = tokens[:, :1] if prefix_count else tokens.mean(1, keepdim=True)
    return torch.cat([summary, patches], 1), coverage


def _flatten_feature_map(state: torch.Tensor) -> torch.Tensor:
    """Convert a square feature map, with channels first or last, to tokens in row-major order."""
    if state.ndim == 3:
        return state
    return state.flatten(2).mT if state.shape[2] == state.shape[3] else state.flatten(1, 2)


@torch.no_grad()
def _select_layers(backbone: _Backbone, states: list[torch.Tensor]) -> torch.Tensor:
    """Stack and normalise the states at `_LAYER_DEPTHS` of the network's last stage."""
    states = [state for state in states if state.shape == states[-1].shape]
    indices = [round(depth * (len(states) - 1)) for depth in _LAYER_DEPTHS]
    if backbone.is_dinov2:
        return backbone.network.layernorm(torch.cat([states[i] for i in indices])).float().cpu()
    tokens = torch.cat([states[i] for i in sorted(set(indices))]).float().cpu()
    return torch.nn.functional.layer_norm(tokens, tokens.shape[-1:])


@lru_cache(1)
def _measure_grid(backbone: _Backbone, side: int) -> tuple[int, int]:
    """Return the patch size, and the patches along a side, from a run on a blank square."""
    config = backbone.network.config
    subject = f"the {config.model_type} network {backbone.checkpoint}"
    try:
        states = backbone.compute_hidden_states(np.zeros((side, side, 3), np.uint8))
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{subject} gives no patch tokens at side={side}: {error}") from error
    if states[0].shape == states[-1].shape and hasattr(config, "patch_size"):
        patch_size = int(np.max(config.patch_size))
        count = side // patch_size
    else:
        count = math.isqrt(states[-1].shape[1])
        patch_size = side // count
    # Detection tokens follow the patches, where class and register tokens precede them.
    if not 2 <= count <= math.isqrt(states[-1].shape[1]) or hasattr(config, "num_detection_tokens"):
        raise InputError(f"{subject} gives no grid of 2 x 2 or more patch tokens at side={side}")
    return patch_size, count


def select_kernels(quantize: bool) -> tuple[str, str, str]:
    """Return the device, the dtype, and DINOv2's kernels: "torch", "onednn" or "int8"."""
    device, dtype = select_device()
    if device != "cpu" or not has_onednn_kernels():
        return device, dtype, "torch"
    return device, dtype, "int8" if quantize and has_int8_kernels() else "onednn"


def resolve_revision(checkpoint: str, revision: str | None = None) -> str:
    """Return the immutable identifier of a network's weights.

    Parameters
    ----------
    checkpoint : str
        A name on the Hugging Face hub, or a local directory.
    revision : str, optional
        A commit, tag or branch on the hub, or the expected hash of a local directory.

    Returns
    -------
    str
        For the hub, the commit hash of the downloaded copy, or else of a new download. For a local
        directory, `sha256:` and a hash of the network's files.

    Raises
    ------
    UnsupportedError
        If the weights can be neither found nor downloaded.
    """
    if Path(checkpoint).is_dir():
        paths = sorted([*Path(checkpoint).glob("*.safetensors"), *Path(checkpoint).glob("*.json")])
        stats = [(path.resolve(), path.stat()) for path in paths]
        actual = _hash_files(*((p, s.st_size, s.st_ctime_ns, s.st_mtime_ns) for p, s in stats))
        if revision not in (None, actual):
            raise InputError(
                f"the network in {checkpoint} has revision {actual}, not revision={revision}: "
                "restore its files, or train again"
            )
        return actual
    errors = []
    for is_offline, name in product((True, False), _WEIGHT_FILES):
        try:
            path = cached_file(checkpoint, name, revision=revision, local_files_only=is_offline)
        except (OSError, ValueError) as error:
            errors.append(error)
            continue
        if path:
            return Path(path).parent.name
    raise _make_loading_error(checkpoint, errors[-len(_WEIGHT_FILES)])


@lru_cache(8)
def _hash_files(*files: tuple[Path, int, int, int]) -> str:
    """Hash the files. Their sizes and timestamps are arguments, to invalidate the cache."""
    combined = hashlib.sha256()
    for path, *_ in files:
        with path.open("rb") as file:
            combined.update(hashlib.file_digest(file, "sha256").digest())
    return f"sha256:{combined.hexdigest()}"


def _make_loading_error(checkpoint: str, cause: Exception) -> UnsupportedError:
    return UnsupportedError(
        f"cannot load the network {checkpoint}; the method traits needs no download. {cause}"
    )


@lru_cache(1)
def _load_backbone(
    checkpoint: str, revision: str, device: str, dtype: str, kernels: str
) -> _Backbone:
    """Load the network without a progress bar; of an image and text model, its vision part."""
    previous_hook = set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True})
    )
    try:
        network, report = AutoModel.from_pretrained(
            checkpoint, revision=revision, use_safetensors=True, output_loading_info=True
        )
    except (ImportError, OSError, ValueError) as error:
        raise _make_loading_error(checkpoint, error) from error
    finally:
        set_tqdm_hook(previous_hook)
    # transformers fills missing weights at random, so features would differ between runs.
    if missing := [key for key in report["missing_keys"] if not key.startswith(_UNUSED_MODULES)]:
        raise InputError(f"{checkpoint} lacks {len(missing)} weights, such as {min(missing)}")
    network = getattr(network, "vision_model", network)
    if "pixel_values" not in inspect.signature(network.forward).parameters:
        raise InputError(f"{checkpoint} is a {network.config.model_type} network, not for images")
    if hasattr(network.config, "mask_ratio"):
        network.config.mask_ratio = 0.0
    is_dinov2 = network.config.model_type.startswith("dinov2")
    values = _IMAGENET_NORMALIZATION if is_dinov2 else _read_normalization(checkpoint, revision)
    network, blocks, config = network.eval(), [], network.config
    is_fusible = is_dinov2 and config.qkv_bias and config.hidden_act == "gelu"
    if kernels != "torch" and is_fusible and not config.use_swiglu_ffn:
        # Outliers in the first block's input would more than double the error of quantisation.
        blocks = [
            FusedBlock(layer, getattr(torch, dtype), is_quantized=kernels == "int8" and index > 0)
            for index, layer in enumerate(network.float().encoder.layer)
        ]
        del network.encoder
    else:
        network.to(device, getattr(torch, dtype))
    return _Backbone(checkpoint, network, np.array(values, np.float32), blocks)


def _read_normalization(checkpoint: str, revision: str) -> tuple:
    """Return the channel means and standard deviations of the checkpoint's image processor."""
    try:
        settings, _ = ImageProcessingMixin.get_image_processor_dict(checkpoint, revision=revision)
    except OSError as error:
        if not Path(checkpoint).is_dir():  # the cause may be temporary
            raise _make_loading_error(checkpoint, error) from error
        settings = {}
    if not settings.get("do_normalize", True):
        return (0, 0, 0), (1, 1, 1)
    if "image_mean" not in settings or "image_std" not in settings:
        message = (
            "%s has no preprocessor_config.json with image_mean and image_std; using ImageNet's"
        )
        logging.getLogger("leafkit").warning(message, checkpoint)
        return _IMAGENET_NORMALIZATION
    return tuple(np.broadcast_to(settings[name], 3) for name in ("image_mean", "image_std"))
