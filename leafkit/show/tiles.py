"""Tiles: captioned images that figures, widgets and the HTML report all display."""

import base64
import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from jinja2 import Environment, PackageLoader
lazy import matplotlib.pyplot as plt
lazy from matplotlib.figure import Figure

from leafkit.data.images import resize_to_fit
from leafkit.preprocessing.normalization import to_rgb
from leafkit.show.style import escape_mathtext, show_image

TEMPLATES = Environment(
    loader=PackageLoader("leafkit.show"), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
_BOX_COLOUR = (230, 120, 0)
_IMAGE_FRACTION = 0.94  # of a grid cell's width; the remainder is the gap between images


class Tile(NamedTuple):
    """An image with a caption.

    Attributes
    ----------
    image : ndarray of uint8, shape (height, width) or (height, width, 3)
    caption : str
        Plain text, which may have several lines.
    """

    image: np.ndarray
    caption: str = ""


def encode_data_uri(jpeg: bytes) -> str:
    """Encode a JPEG as a `data:` URI, to embed it in HTML.

    Parameters
    ----------
    jpeg : bytes

    Returns
    -------
    str
    """
    return "data:image/jpeg;base64," + base64.b64encode(jpeg).decode("ascii")


def tint_mask(image: np.ndarray, mask: np.ndarray, colour: tuple[int, int, int]) -> np.ndarray:
    """Blend `colour` into the masked pixels, at an opacity of 50%.

    Parameters
    ----------
    image : ndarray of uint8, shape (height, width) or (height, width, 3)
    mask : ndarray of bool, shape (height, width)
    colour : tuple of int
        Red, green and blue, from 0 to 255.

    Returns
    -------
    ndarray of uint8, shape (height, width, 3)
    """
    rgb = to_rgb(image)
    return np.where(mask[..., None], rgb // 2 + np.array(colour, np.uint8) // 2, rgb)


def scale_to_uint8(values: np.ndarray) -> np.ndarray:
    """Scale signed values symmetrically to the range 0 to 255, so that zero is mid grey.

    Parameters
    ----------
    values : ndarray

    Returns
    -------
    ndarray of uint8, with the shape of `values`
    """
    return np.rint(127.5 + 127.5 * values / (np.abs(values).max() or 1)).astype(np.uint8)


def make_mosaic(images: list[np.ndarray], columns: int, gap: int = 1) -> np.ndarray:
    """Arrange images of equal size in a grid, in row-major order.

    Parameters
    ----------
    images : list of ndarray of uint8, each of shape (height, width)
    columns : int
    gap : int
        Width of the white lines between images, in pixels; at least 1.

    Returns
    -------
    ndarray of uint8, two-dimensional
    """
    height, width = np.add(images[0].shape, gap)
    mosaic = np.full((math.ceil(len(images) / columns) * height, columns * width), 255, np.uint8)
    for index, image in enumerate(images):
        top, left = index // columns * height, index % columns * width
        mosaic[top : top + height - gap, left : left + width - gap] = image
    return mosaic[:-gap, :-gap]


def draw_box(image: np.ndarray, center: tuple[float, float], side: float) -> np.ndarray:
    """Draw the outline of a square, in orange, on a copy of `image`.

    Parameters
    ----------
    image : ndarray of uint8, shape (height, width) or (height, width, 3)
    center : tuple of float
        The square's centre as x, y.
    side : float
        The square's side in pixels.

    Returns
    -------
    ndarray of uint8, shape (height, width, 3)
    """
    start, end = np.rint(np.add(center, [[-side / 2], [side / 2]])).astype(int).tolist()
    thickness = max(2, max(image.shape) // 110)
    return cv2.rectangle(to_rgb(image).copy(), start, end, _BOX_COLOUR, thickness)


def plot_tiles(
    tiles: Sequence[Tile], columns: int | None = None, *, width: float = 11, title: str = ""
) -> Figure:
    """Plot tiles in a grid of square cells, each image below its caption.

    Parameters
    ----------
    tiles : sequence of Tile
    columns : int, optional
        By default the number of tiles, up to 6.
    width : float
        Width of the figure in inches. The height follows from the number of rows.
    title : str

    Returns
    -------
    Figure
    """
    columns = columns or min(max(len(tiles), 1), 6)
    cell_width, row_count = width / columns, max(1, math.ceil(len(tiles) / columns))
    font_size = min(10, max(6.5, 5.5 * cell_width))  # points; other lengths are in inches
    wrapper = textwrap.TextWrapper(width=int(118 * cell_width / font_size))
    captions = [[*wrapper.wrap(line) for line in tile.caption.splitlines()] for tile in tiles]
    caption_height = (max(map(len, captions), default=0) * 1.25 * font_size + 6) / 72
    side = _IMAGE_FRACTION * cell_width
    height = row_count * (side + caption_height) + (0.35 if title else 0)
    figure = plt.figure(figsize=(width, height), layout="none")
    figure.suptitle(escape_mathtext(title), y=1, va="top", weight="bold")
    for index, (tile, lines) in enumerate(zip(tiles, captions, strict=True)):
        row, column = divmod(index, columns)
        left = (column + 0.5) * cell_width - side / 2
        bottom = (row_count - 1 - row) * (side + caption_height)
        ax = figure.add_axes((left / width, bottom / height, side / width, side / height))
        pixel_count = min(max(tile.image.shape), round(300 * cell_width))  # at most 300 dpi
        show_image(ax, resize_to_fit(tile.image, pixel_count)).set_anchor("N")
        ax.set_title(escape_mathtext("\n".join(lines)), size=font_size, pad=3)
    return figure
