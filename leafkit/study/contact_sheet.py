"""A paged overview of a prepared collection, in which flagged leaves come first."""

import io
import textwrap
from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageFont
lazy from matplotlib.font_manager import findfont

from leafkit.data.images import encode_jpeg, resize_to_fit
from leafkit.preprocessing.pipeline import Leaf
from leafkit.study.images import FLAG_SEPARATOR

COLUMN_COUNT, ROW_COUNT = 6, 6
# Lengths are in pixels. At `_DPI`, a page fits on A4 and on Letter paper.
_DPI, _THUMBNAIL_SIDE, _GAP, _MARGIN, _FONT_SIZE, _LINE_HEIGHT = 200, 230, 20, 70, 14, 17
_CAPTION_LINE_COUNT, _CAPTION_WIDTH = 5, 30  # lines and characters
_FLAG_COLOUR, _FRAME_COLOUR = "#b3261e", "#cccccc"


def make_thumbnail(leaf: Leaf) -> bytes:
    """Encode a leaf as a JPEG of the size that a contact sheet shows.

    Parameters
    ----------
    leaf : Leaf

    Returns
    -------
    bytes
    """
    pixels = leaf.grey if leaf.colour is None else leaf.colour
    return encode_jpeg(resize_to_fit(pixels, _THUMBNAIL_SIDE))


def write_contact_sheet(catalog: pd.DataFrame, thumbnails: Sequence[bytes], path: Path) -> None:
    """Write a PDF that shows each thumbnail with its file name and flags.

    Parameters
    ----------
    catalog : DataFrame
        With the columns `path` and `flags`.
    thumbnails : sequence of bytes
        From `make_thumbnail`, one for each row.
    path : Path
    """
    is_flagged = (catalog["flags"] != "").to_numpy(bool)
    order = np.argsort(~is_flagged, kind="stable")
    pages = list(batched(order, COLUMN_COUNT * ROW_COUNT, strict=False)) or [()]
    summary = f"{len(catalog):,} prepared images, {is_flagged.sum():,} flagged (shown first)"
    for index, rows in enumerate(pages):  # appended one by one, to bound the memory
        entries = [(thumbnails[row], *catalog.iloc[row][["path", "flags"]]) for row in rows]
        page = _render_page(entries, f"{summary}. Page {index + 1} of {len(pages)}")
        page.save(path, append=index > 0, resolution=_DPI, creationDate=None, modDate=None)


def _render_page(entries: list[tuple[bytes, str, str]], title: str) -> Image.Image:
    """Lay out `entries`, each a thumbnail, a path and a cell of the `flags` column."""
    pitch = np.array([0, _CAPTION_LINE_COUNT * _LINE_HEIGHT]) + _THUMBNAIL_SIDE + _GAP
    width, height = (pitch * (COLUMN_COUNT, ROW_COUNT) + 2 * _MARGIN - _GAP).tolist()
    page = Image.new("RGB", (width, height), "white")
    draw, font = ImageDraw.Draw(page), ImageFont.truetype(findfont("DejaVu Sans"), _FONT_SIZE)
    draw.text((_MARGIN, _MARGIN / 3), title, "black", font.font_variant(size=1.5 * _FONT_SIZE))
    for index, (jpeg, path, flags) in enumerate(entries):
        left, top = (_MARGIN + pitch * divmod(index, COLUMN_COUNT)[::-1]).tolist()
        thumbnail = Image.open(io.BytesIO(jpeg))
        x_offset, y_offset = ((_THUMBNAIL_SIDE - side) // 2 for side in thumbnail.size)
        page.paste(thumbnail, (left + x_offset, top + y_offset))
        frame = left, top, left + _THUMBNAIL_SIDE, top + _THUMBNAIL_SIDE
        draw.rectangle(frame, None, *((_FLAG_COLOUR, 3) if flags else (_FRAME_COLOUR, 1)))
        lines = [(line, "black") for line in textwrap.wrap(Path(path).stem, _CAPTION_WIDTH)]
        line_count = max(1, _CAPTION_LINE_COUNT - len(lines))
        flag_text = flags.replace(FLAG_SEPARATOR, " / ")
        flag_lines = textwrap.wrap(flag_text, _CAPTION_WIDTH, max_lines=line_count)
        lines += [(line, _FLAG_COLOUR) for line in flag_lines]
        for row, (line, colour) in enumerate(lines):
            draw.text((left, frame[3] + (row + 0.3) * _LINE_HEIGHT), line, colour, font)
    return page
