"""Plots of the atlas and of the measured characters: patches, motifs and tests by class."""

import math
from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from leafkit.data.images import resize_to_fit
from leafkit.errors import UnsupportedError
from leafkit.show.style import BLUE, RED, escape_mathtext
from leafkit.show.tiles import draw_box
from leafkit.study.atlas import CROP_SCALE
from leafkit.study.enrichment import MAX_Q

_CROP_SIDE, _CROP_PITCH = 96, 100  # pixels
_MAX_PANEL_COLUMNS = 6
_NO_DISCOVERY_TITLE = f"Nothing is diagnostic: no q-value is below {MAX_Q}"
_CLASS_GAP = 0.5  # rows, between the statements of two classes
_NEUTRAL_COLOUR, _NULL_COLOUR = "0.35", "0.87"


def plot_patches(
    crops: Mapping[str, list[np.ndarray]],
    *,
    title: str = "The hottest patch (framed) of each of the strongest leaves",
    ax: Axes | None = None,
) -> Axes:
    """Plot one labelled row of crops for each key, with the patch outlined in each.

    Parameters
    ----------
    crops : mapping of str to list of ndarray
        From `crop_top_patches` or `crop_motifs`.
    title : str
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    column_count, center = max(map(len, crops.values())), (_CROP_SIDE - 1) / 2
    mosaic = np.full((len(crops), _CROP_PITCH, column_count, _CROP_PITCH, 3), 255, np.uint8)
    for row, class_crops in enumerate(crops.values()):
        for column, crop in enumerate(class_crops):
            cell = draw_box(
                resize_to_fit(crop, _CROP_SIDE), (center, center), _CROP_SIDE / CROP_SCALE
            )
            mosaic[row, :_CROP_SIDE, column, :_CROP_SIDE] = cell
    ax = ax or plt.subplots(figsize=(8.6, 0.4 + 0.72 * len(crops)))[1]
    ax.imshow(mosaic.reshape(len(crops) * _CROP_PITCH, -1, 3))
    ax.set_yticks(_CROP_PITCH * np.arange(len(crops)) + center, map(escape_mathtext, crops))
    ax.set(xticks=[], title=title)
    ax.spines[:].set_visible(False)
    return ax


def plot_shares(table: pd.DataFrame, *, axes: Sequence[Axes] | None = None) -> Figure:
    """Plot each class's share of the heat beside the other classes' and the null's.

    Parameters
    ----------
    table : DataFrame
        From `summarize_zones` or `summarize_structures`.
    axes : sequence of Axes, optional
        One for each feature that has a test. They share their y axis.

    Returns
    -------
    Figure
    """
    columns = ["share", "low", "high", "others", "null_low", "null_high"]
    percentages = table.assign(**100 * table[columns])
    figure = _plot_comparisons(percentages, "share", axes, (0, 100))
    figure.supxlabel("Share of the heat in the hottest patches of the class's map, %", size=10)
    return figure


def plot_characters(table: pd.DataFrame, *, axes: Sequence[Axes] | None = None) -> Figure:
    """Plot each measured character of each class beside the other classes' mean and the null's.

    Parameters
    ----------
    table : DataFrame
        From `summarize_characters`.
    axes : sequence of Axes, optional
        As in `plot_shares`.

    Returns
    -------
    Figure
    """
    figure = _plot_comparisons(table, "mean", axes, None)
    figure.supxlabel("Angles are in degrees; relative sizes are in blade lengths", size=10)
    return figure


def plot_statements(table: pd.DataFrame, per_class: int = 3, *, ax: Axes | None = None) -> Axes:
    """Plot each class's first statements beside their effect sizes.

    Parameters
    ----------
    table : DataFrame
        From `list_statements`.
    per_class : int
        The maximum number of statements of each class.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    rows = table.groupby("taxon").head(per_class)
    y = np.arange(len(rows)) + _CLASS_GAP * pd.factorize(rows["taxon"])[0]
    ax = ax or plt.subplots(figsize=(9.5, 1.2 + 0.2 * y[-1]))[1]
    effects = rows["effect"].astype(float).fillna(0)
    ax.barh(y, effects, color=np.where(effects > 0, RED, BLUE))
    ax.axvline(0, color=_NEUTRAL_COLOUR, linewidth=0.6)
    ax.set_yticks(y, map(escape_mathtext, rows["statement"]))
    ax.tick_params("y", labelleft=False, labelright=True, length=0)
    ax.spines["left"].set_visible(False)
    title = f"The leading {rows['q'].count()} of {table['q'].count()} statements"
    title = title if table["q"].count() else _NO_DISCOVERY_TITLE
    ax.set(ylim=(y[-1] + 1, -1), title=title, xlabel="Difference from other classes, in SD")
    return ax


def _plot_comparisons(
    table: pd.DataFrame,
    column: str,
    axes: Sequence[Axes] | None,
    limits: tuple[float, float] | None,
) -> Figure:
    """Plot one panel for each tested feature of a `compare_classes` table, with means `column`."""
    names = [escape_mathtext(name) for name in table["taxon"].unique()]
    panels = [each for each in table.groupby("feature", sort=False) if each[1]["q"].notna().any()]
    if not panels:
        raise UnsupportedError("no feature varies between the species, so none can be tested")
    if axes is None:
        row_count = math.ceil(len(panels) / _MAX_PANEL_COLUMNS)
        size = 11, 1.1 + row_count * (0.6 + 0.24 * len(names))
        shape = row_count, math.ceil(len(panels) / row_count)
        grid = plt.subplots(*shape, figsize=size, sharey=True, squeeze=False)[1].ravel()
        for ax in grid[len(panels) :]:
            ax.remove()
        axes = list(grid[: len(panels)])
    y = np.arange(len(names))
    for ax, (feature, rows) in zip(axes, panels, strict=True):
        is_diagnostic = (rows["q"] < MAX_Q).to_numpy()
        null_label, label = "95% of permuted labels", "this class, 95% interval"
        ax.hlines(y, rows["null_low"], rows["null_high"], _NULL_COLOUR, lw=9, label=null_label)
        ax.plot(rows["others"], y, "k|", ms=10, mew=1.5, label="other classes")
        colours = np.where(is_diagnostic, RED, _NEUTRAL_COLOUR).tolist()
        ax.hlines(y, rows["low"], rows["high"], colours, lw=1)
        ax.plot(rows[column], y, "o", color=_NEUTRAL_COLOUR, mfc="w", label=label, clip_on=False)
        marked = rows[column].where(is_diagnostic)
        ax.plot(marked, y, "o", color=RED, label=f"q < {MAX_Q}", clip_on=False)
        ax.set(title=str(feature).capitalize(), xlim=limits, ylim=(len(y) - 0.5, -0.5))
        ax.set_yticks(y, names)
        ax.locator_params("x", nbins=3 if limits is None else 2)
    figure, count = ax.get_figure(root=True), (table["q"] < MAX_Q).sum()
    title = f"{count} of {table['q'].count()} comparisons are diagnostic"
    title = title if count else _NO_DISCOVERY_TITLE
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=4, title=title)
    return figure
