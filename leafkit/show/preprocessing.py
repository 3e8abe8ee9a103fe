"""Figures of a collection and of its preparation."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
lazy import matplotlib.pyplot as plt
lazy import pandas as pd
lazy from matplotlib.axes import Axes

from leafkit._parallel import map_parallel
from leafkit.data.images import ImageSource, decode_image, resize_to_fit
from leafkit.data.synthetic import is_synthetic
from leafkit.data.synthetic.slides import draw_slide
from leafkit.preprocessing import overrides
from leafkit.preprocessing.loading import load_leaf, trace_preparation
from leafkit.show.style import escape_mathtext
from leafkit.show.tiles import Tile, tint_mask
from leafkit.study.subsets import PLURALS

_LEAF_COLOUR, _PETIOLE_COLOUR = (0, 158, 115), (213, 94, 0)
_MAX_BARS, _MAX_COLLECTIONS, _MAX_CAPTION_LENGTH = 40, 7, 36
_ORIGINAL_SIDE = 400  # longer side in pixels


def get_raw_image(path: str, seed: int = 0) -> ImageSource:
    """Return `path`, or for a synthetic leaf, which is already prepared, a slide from `seed`.

    Parameters
    ----------
    path : str
    seed : int

    Returns
    -------
    str, or uint8 ndarray of shape (600, 800, 3)
    """
    return draw_slide(path, seed).image if is_synthetic(path) else path


def render_preprocessing_steps(
    source: ImageSource,
    resolution: int = 512,
    override: overrides.Override | None = None,
    *,
    segmenter: str | None = None,
) -> list[Tile]:
    """Caption the intermediate images of `trace_preparation`.

    Parameters
    ----------
    source, resolution, override, segmenter
        As in `load_leaf`.

    Returns
    -------
    list of five Tile
    """
    steps = trace_preparation(source, resolution, override, segmenter=segmenter)
    distance = 255 - 2 * np.minimum(steps.background_distance, 127)  # larger is darker
    caption = "\n".join([f"5. Rotated {steps.rotation:.0f}°, cropped, grey", *steps.leaf.flags])
    return [
        Tile(resize_to_fit(steps.image, _ORIGINAL_SIDE), "1. Original"),
        Tile(distance, "2. Distance from background"),
        Tile(tint_mask(steps.overview, steps.leaf_mask, _LEAF_COLOUR), "3. Leaf mask"),
        Tile(tint_mask(steps.crop, steps.petiole_mask, _PETIOLE_COLOUR), "4. Petiole, if any"),
        Tile(steps.leaf.grey, caption),
    ]


def render_before_and_after(
    paths: Sequence[str], side: int = 256, *, segmenter: str | None = None
) -> list[Tile]:
    """Pair each original image with its prepared leaf.

    Parameters
    ----------
    paths : sequence of str
    side : int
        Longer side of each tile in pixels.
    segmenter : str, optional
        As in `load_leaf`.

    Returns
    -------
    list of Tile
        Two for each path, captioned with the file name and with the quality flags.
    """

    def render_pair(index: int) -> tuple[Tile, Tile]:
        source = get_raw_image(path := paths[index], index)
        leaf = load_leaf(source, resolution=side, segmenter=segmenter)
        name = "synthetic slide" if is_synthetic(path) else Path(path).stem[-_MAX_CAPTION_LENGTH:]
        original = resize_to_fit(np.asarray(decode_image(source, side)), side)
        return Tile(original, name), Tile(leaf.grey, "; ".join(leaf.flags))

    return [*pair for pair in map_parallel(render_pair, range(len(paths)))]


def count_taxa(catalog: pd.DataFrame, rank: str) -> pd.DataFrame:
    """Count the images of each taxon in each collection.

    Parameters
    ----------
    catalog : DataFrame
    rank : str
        A column of `catalog`, such as "family".

    Returns
    -------
    DataFrame
        One row per taxon, largest first; one column per collection, and `total`.
    """
    rows = catalog.fillna({rank: "unnamed", "collection": "no collection named"})
    counts = pd.crosstab(rows[rank], rows["collection"])
    counts["total"] = counts.sum(axis=1)
    return counts.sort_values("total", ascending=False, kind="stable")


def plot_counts(counts: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Plot the largest taxa as bars, stacked by collection.

    Parameters
    ----------
    counts : DataFrame
        From `count_taxa`.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    bars = counts.drop(columns="total").head(_MAX_BARS)
    bars = bars[bars.sum().sort_values(ascending=False).index]
    if bars.shape[1] > _MAX_COLLECTIONS:
        others = bars.iloc[:, _MAX_COLLECTIONS - 1 :]
        bars = bars.drop(columns=others.columns).assign(others=others.sum(axis=1))
    ax = ax or plt.subplots(figsize=(7, 1.4 + 0.2 * len(bars)), layout="constrained")[1]
    bars = bars.rename(index=escape_mathtext, columns=escape_mathtext)
    bars.plot.barh(stacked=True, width=0.8, ax=ax).invert_yaxis()
    prefix = f"The {len(bars)} largest of " if len(bars) < len(counts) else ""
    title = f"{prefix}{len(counts)} {PLURALS[str(counts.index.name)]}"
    ax.set(xlabel="Images", ylabel="", title=title)
    ax.legend(title="Collection", loc="lower right")
    return ax
