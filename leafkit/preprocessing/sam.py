"""SAM 2.1 (Ravi et al. 2024): image embeddings, and masks from point and box prompts.

This module needs the extra `deep`. It changes no global state of torch or transformers.
"""

import threading
from dataclasses import dataclass
from functools import cache
from typing import Any

import cv2
import numpy as np
lazy import torch
lazy from huggingface_hub import try_to_load_from_cache
lazy from transformers import Sam2Config, Sam2Model
lazy from transformers.utils import logging

from leafkit._code_version import exclude_from_version
from leafkit.errors import InputError
from leafkit.preprocessing.normalization import to_rgb

CHECKPOINT = "facebook/sam2.1-hiera-tiny"
# The network was trained at 1024 pixels. At 512 it is six times faster, and a second pass on a crop
# restores the resolution.
SEARCH_SIDE, NATIVE_SIDE = 512, 1024
FEATURE_STRIDES = (4, 8, 16)
NEGATIVE, POSITIVE, BOX_START, BOX_END = range(4)  # SAM's labels of prompt points
IMAGENET_MEAN, IMAGENET_SD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
_MODEL_LOCK = threading.Lock()


@dataclass(frozen=True)
class Embedding:
    """The output of SAM's image encoder, which any number of prompts can reuse.

    Attributes
    ----------
    feature_maps : list of torch.Tensor
    input_side : int
        Side of the square to which the image was resized.
    size : tuple of int
        Width and height of the image.
    """

    feature_maps: list[Any]
    input_side: int
    size: tuple[int, int]


@exclude_from_version
def has_weights() -> bool:
    """Test whether the weights are in the local Hugging Face cache, without any network access."""
    return isinstance(try_to_load_from_cache(CHECKPOINT, "model.safetensors"), str)


@exclude_from_version
def embed_image(pixels: np.ndarray, input_side: int = SEARCH_SIDE) -> Embedding:
    """Encode a uint8 image of shape (height, width) or (height, width, 3)."""
    model = load_network(input_side)
    interpolation = cv2.INTER_AREA if min(pixels.shape[:2]) > input_side else cv2.INTER_LINEAR
    square = cv2.resize(to_rgb(pixels), (input_side, input_side), interpolation=interpolation)
    batch = torch.from_numpy((square / np.float32(255) - IMAGENET_MEAN) / IMAGENET_SD)
    has_bfloat16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16, enabled=has_bfloat16):
        maps = [item.float() for item in model.get_image_embeddings(batch.permute(2, 0, 1)[None])]
    return Embedding(maps, input_side, (pixels.shape[1], pixels.shape[0]))


@exclude_from_version
def predict_logits(
    embedding: Embedding, points: np.ndarray, labels: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Predict three alternative masks for one prompt.

    Parameters
    ----------
    embedding : Embedding
    points : ndarray of shape (n_points, 2)
        Pixel coordinates (x, y) in the embedded image.
    labels : list of int
        `NEGATIVE`, `POSITIVE`, `BOX_START` or `BOX_END` for each point.

    Returns
    -------
    logits : float32 ndarray of shape (3, input_side / 4, input_side / 4)
        Positive on the object. Each array covers the whole image.
    confidences : float32 ndarray of shape (3,)
        The network's estimate of each mask's IoU.
    """
    scaled = (
        np.asarray(points, np.float32) * embedding.input_side / np.array(embedding.size, np.float32)
    )
    with torch.inference_mode():
        output = load_network(embedding.input_side)(
            image_embeddings=embedding.feature_maps,
            input_points=torch.from_numpy(scaled)[None, None],
            input_labels=torch.tensor([[labels]]),
        )
    return output.pred_masks[0, 0].numpy(), output.iou_scores[0, 0].numpy()


@exclude_from_version
def load_network(input_side: int) -> Any:
    """Return the network for square inputs of `input_side`, downloading it on first use."""
    with _MODEL_LOCK:
        return _load_network(input_side)


@cache
def _load_network(input_side: int) -> Any:
    shows_progress = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        config: Any = Sam2Config.from_dict(Sam2Config.get_config_dict(CHECKPOINT)[0])
        config.prompt_encoder_config.image_size = input_side
        config.vision_config.backbone_feature_sizes = [
            [input_side // s] * 2 for s in FEATURE_STRIDES
        ]
        return Sam2Model.from_pretrained(CHECKPOINT, config=config, use_safetensors=True)
    except (OSError, ImportError) as error:
        raise InputError(
            f"cannot load {CHECKPOINT}; install leafkit[deep] and connect to the network once, "
            f"or use segmenter='classical' ({error})"
        ) from error
    finally:
        if shows_progress:
            logging.enable_progress_bar()
