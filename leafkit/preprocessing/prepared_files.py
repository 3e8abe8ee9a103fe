"""Prepared images on disk, which load as the `Leaf` that was saved.

The file is an ordinary colour PNG. A private chunk holds a second PNG with the normalised grey
levels, the mask (as alpha) and the flags. The chunk's name marks it as unsafe to copy, so an image
editor drops it, and a retouched file is read like any other image.
"""

import io
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from leafkit._io import PREPARED_PNG_KEY
from leafkit.data.images import ImageSource, decode_image, read_png_chunk
from leafkit.preprocessing.normalization import to_rgb
from leafkit.preprocessing.pipeline import Leaf
from leafkit.preprocessing.quality_flags import QualityFlag

_CHUNK_NAME = b"leAF"
_FLAGS_KEY = "flags"
_COMPRESSION_LEVEL = 3


def save_prepared_leaf(leaf: Leaf, path: Path) -> None:
    """Write a leaf as a PNG: in colour, or in normalised grey if it has no colour.

    Parameters
    ----------
    leaf : Leaf
        Loaded with `prepare=True` and `colour=True`.
    path : Path
    """
    assert leaf.mask is not None and leaf.colour is not None
    inner_metadata, metadata = PngImagePlugin.PngInfo(), PngImagePlugin.PngInfo()
    inner_metadata.add_text(_FLAGS_KEY, " ".join(QualityFlag(flag).name for flag in leaf.flags))
    is_grey = not np.ptp(leaf.colour, axis=2).any()
    # The chunk holds the levels that the visible image lacks.
    visible, hidden = (leaf.grey, leaf.colour[..., 0]) if is_grey else (leaf.colour, leaf.grey)
    layers, chunk = Image.fromarray(np.dstack([hidden, leaf.mask * np.uint8(255)])), io.BytesIO()
    layers.save(chunk, "PNG", compress_level=_COMPRESSION_LEVEL, pnginfo=inner_metadata)
    metadata.add_text(PREPARED_PNG_KEY, "1")
    metadata.add(_CHUNK_NAME, chunk.getvalue())
    Image.fromarray(visible).save(path, compress_level=_COMPRESSION_LEVEL, pnginfo=metadata)


def read_prepared_leaf(source: ImageSource, resolution: int) -> Leaf | None:
    """Read a file of `save_prepared_leaf`; return None for any other image.

    Parameters
    ----------
    source : path, binary file, ndarray or PIL.Image.Image
    resolution : int
        Longer side of the result in pixels.

    Returns
    -------
    Leaf or None
        With its mask and colour.
    """
    if (chunk := read_png_chunk(source, _CHUNK_NAME)) is None:
        return None
    image = decode_image(source)
    with suppress(OSError, ValueError, KeyError, SyntaxError):  # not written by this function
        layers = PngImagePlugin.PngImageFile(io.BytesIO(chunk))
        if (layers.size, layers.mode) == (image.size, "LA"):
            flags = tuple(QualityFlag[name] for name in layers.info[_FLAGS_KEY].split())
            visible, hidden, alpha = (resize_image(x, resolution) for x in (image, *layers.split()))
            grey, colour = (visible, to_rgb(hidden)) if image.mode == "L" else (hidden, visible)
            return Leaf(grey, alpha > alpha.max() // 2, colour, flags)
    return None


def resize_leaf(leaf: Leaf, resolution: int) -> Leaf:
    """Resize a leaf's images and mask as `read_prepared_leaf` does.

    Parameters
    ----------
    leaf : Leaf
    resolution : int
        Longer side of the result in pixels.

    Returns
    -------
    Leaf
    """

    def resize_array(pixels: np.ndarray) -> np.ndarray:
        return resize_image(Image.fromarray(pixels), resolution)

    alpha = None if leaf.mask is None else resize_array(leaf.mask * np.uint8(255))
    mask = None if alpha is None else alpha > alpha.max() // 2
    colour = None if leaf.colour is None else resize_array(leaf.colour)
    return Leaf(resize_array(leaf.grey), mask, colour, leaf.flags)


def resize_image(image: Image.Image, resolution: int) -> np.ndarray:
    """Resize an image bicubically, so that its longer side is `resolution` pixels.

    Parameters
    ----------
    image : PIL.Image.Image
    resolution : int

    Returns
    -------
    uint8 ndarray of shape (height, width) or (height, width, 3)
    """
    width, height = (max(1, round(side * resolution / max(image.size))) for side in image.size)
    return np.array(image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3))
