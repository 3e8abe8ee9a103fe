"""Plots of results: confusion matrices, accuracy beside published values, and calibration."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
lazy import ipywidgets
lazy import matplotlib.pyplot as plt
lazy import seaborn as sns
lazy from matplotlib.axes import Axes

from leafkit.show.style import BLUE, GREY, ORANGE, PUBLISHED, escape_mathtext
from leafkit.show.tiles import Tile
from leafkit.study.comparison import Published
from leafkit.study.evaluation import Result, format_percent
from leafkit.study.splitting import SEEN_SPECIES_LABEL
from leafkit.study.subsets import PLURALS
lazy from leafkit.show.widgets import TileBrowser

_MIN_BIN_SIZE = 10  # tests behind a plotted point of a reliability curve
_LEGEND_ABOVE: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "ncols": 3}


def plot_confusion(
    result: Result, published: Published | None = None, *, ax: Axes | None = None
) -> Axes:
    """Plot the mean confusion matrix, with each class's recall and mean test count.

    Parameters
    ----------
    result : Result
    published : Published, optional
        The accuracy of Wilf et al., quoted below the title.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    matrix, rank = 100 * result.confusion_matrix(), result.plan.settings.rank
    count, names = len(matrix), matrix.index.map(escape_mathtext)
    inches = min(4 + 0.21 * count, 24)
    font_size = min(9, 45 * inches / count)
    ax = ax or plt.subplots(figsize=(inches + 1, inches + 0.2))[1]
    image = ax.imshow(matrix, cmap="Blues", vmin=0, vmax=100)
    test_counts = result.predictions["actual"].value_counts()[matrix.index] / len(result.splits)
    ax.set_yticks(range(count), names + test_counts.map(" ({:.0f})".format).array)
    ax.set_xticks(range(count), names, rotation=55, ha="right", rotation_mode="anchor")
    ax.tick_params(labelsize=font_size)
    for i, recall in enumerate(np.diag(matrix)):
        colour = "white" if recall > 55 else "black"
        ax.text(i, i, f"{recall:.0f}", ha="center", va="center", size=font_size - 1, color=colour)
    title = f"{count} {PLURALS[rank]}: {format_percent(result.accuracy, result.accuracy_sd)}"
    title += f" correct, chance {format_percent(result.chance, result.chance_sd)}"
    title += f"\n({SEEN_SPECIES_LABEL})" if result.possibly_seen_species else ""
    ax.set_title(title, weight="bold", pad=20 if published else 6)
    if published:
        note = f"Wilf et al., random halves of other images: {published[0]} ± {published[1]}%"
        ax.annotate(note, (0.5, 1), (0, 6), "axes fraction", "offset points", ha="center", size=9)
    ax.set(xlabel=f"Predicted {rank}", ylabel=f"Actual {rank} (test images in a split)")
    ax.spines[:].set_visible(True)
    ax.figure.colorbar(image, ax=ax, shrink=0.6, label="% of the actual class, mean over splits")
    return ax


def plot_split(table: pd.DataFrame, train: np.ndarray, *, ax: Axes | None = None) -> Axes:
    """Plot each image of a split as a square, in a row for its class, with gaps between groups.

    Parameters
    ----------
    table : DataFrame
        The `taxon` and `group` of each image, as from `load_examples`.
    train : ndarray of int
        Row indices of the training images. The others are test images.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    rows = table.assign(is_training=np.isin(np.arange(len(table)), train))
    rows = rows.sort_values(["taxon", "group"])
    y, names = pd.factorize(rows["taxon"])
    x = (1 + ~rows.duplicated(["taxon", "group"])).groupby(y).cumsum()
    ax = ax or plt.subplots(figsize=(8, 1.1 + 0.35 * len(names)))[1]
    for is_training, colour, label in ((True, BLUE, "training"), (False, ORANGE, "test")):
        is_shown = rows["is_training"] == is_training
        ax.scatter(x[is_shown], y[is_shown], 70, colour, marker="s", label=label)
    ax.set_yticks(range(len(names)), names.map(escape_mathtext))
    ax.set(xticks=[], ylim=(len(names) - 0.5, -0.5))
    ax.set_xlabel("One square for each image; gaps separate the groups")
    ax.legend(**_LEGEND_ABOVE)
    return ax


def plot_bars(table: pd.DataFrame, by: str, *, ax: Axes | None = None) -> Axes:
    """Plot measured and published accuracies as bars, with SDs and chance levels.

    Parameters
    ----------
    table : DataFrame
        From `compare_results`, with its index reset.
    by : str
        The column that names the rows.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    ax = ax or plt.subplots(figsize=(7.5, 1.3 + 0.75 * len(table)))[1]
    sources = [("", "measured here", BLUE), ("published_", PUBLISHED, ORANGE)]
    sources = [source for source in sources if source[0] + "accuracy" in table]
    for index, (prefix, label, colour) in enumerate(sources):
        y = np.arange(len(table)) + 0.36 * (index - (len(sources) - 1) / 2)
        mean, sd = table[prefix + "accuracy"], table[prefix + "accuracy_sd"].fillna(0)
        bars = ax.barh(y, mean, 0.34, xerr=sd, color=colour, label=label)
        ax.bar_label(bars, fmt="%.1f", padding=3)
        name = None if index else "chance"
        ax.plot(table[prefix + "chance"], y, "kD", mfc="white", ms=5, mew=0.8, label=name)
    ax.set_yticks(range(len(table)), format_tick_labels(table, table[by]))
    ax.set(xlim=(0, 110), xticks=range(0, 101, 20), ylim=(len(table) - 0.5, -0.5))
    ax.set_xlabel(format_accuracy_label(table))
    ax.legend(**_LEGEND_ABOVE)
    return ax


def plot_curve(table: pd.DataFrame, by: str, label: str, *, ax: Axes | None = None) -> Axes:
    """Plot measured and published accuracies against a setting, on a logarithmic axis.

    Parameters
    ----------
    table : DataFrame
        From `compare_results`, with its index reset.
    by, label : str
        The column and the label of the x axis.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    ax = ax or plt.subplots(figsize=(6, 4))[1]
    for column, name, colour, line_format in (
        ("accuracy", "measured here", BLUE, "o-"),
        ("published_accuracy", PUBLISHED, ORANGE, "s--"),
        ("chance", "chance, measured here", GREY, "D:"),
    ):
        if column in table:
            mean, sd = table[column], table[f"{column}_sd"].fillna(0)
            ax.errorbar(table[by], mean, sd, fmt=line_format, color=colour, label=name, ms=4)
    ax.set(xscale="log", ylim=(0, 100), xlabel=label, ylabel=format_accuracy_label(table))
    ax.set_xticks(table[by], format_tick_labels(table, table[by].map("{:g}".format)), size=8)
    ax.minorticks_off()
    ax.legend(**_LEGEND_ABOVE, fontsize=8, columnspacing=1)
    return ax


def plot_resolutions(
    table: pd.DataFrame, source_size: int, *, axes: Sequence[Axes] | None = None
) -> Axes:
    """Plot accuracy against resolution for each rank, shaded where images were upsampled.

    Parameters
    ----------
    table : DataFrame
        From `compare_results`, with the columns `rank` and `resolution`.
    source_size : int
        Median longer side of the source images, in pixels.
    axes : sequence of Axes, optional
        One for each rank.

    Returns
    -------
    Axes
        The first panel.
    """
    ranks = table.groupby("rank", sort=False)
    if axes is None:
        axes = plt.subplots(1, len(ranks), figsize=(5.8 * len(ranks), 4.2), squeeze=False)[1][0]
    for ax, (rank, rows) in zip(axes, ranks, strict=True):
        label = f"Longer side, px ({rows['n_classes'].max()} {PLURALS[str(rank)]})"
        left, right = plot_curve(rows, "resolution", label, ax=ax).get_xlim()
        if rows["resolution"].max() > source_size:
            ax.axvspan(max(left, source_size), right, color="0.93", zorder=0)
            note = f"shaded: enlarged from a median of {source_size} px"
            ax.text(0.99, 0.99, note, transform=ax.transAxes, ha="right", va="top", size=8)
            ax.set_xlim(left, right)
    return axes[0]


def plot_method_comparison(table: pd.DataFrame, *, axes: Sequence[Axes] | None = None) -> Axes:
    """Plot the accuracy, the paired gain and the time of each method.

    Parameters
    ----------
    table : DataFrame
        From `compare_results`, with a further column `seconds`.
    axes : sequence of three Axes, optional
        With a shared y axis.

    Returns
    -------
    Axes
        The first panel.
    """
    y = np.arange(len(table))
    if axes is None:
        axes = plt.subplots(1, 3, figsize=(11, 1.6 + 0.4 * len(y)), sharey=True)[1]
    scores, gains, times = axes
    scores.errorbar(table["accuracy"], y, None, table["accuracy_sd"], "o", label="first suggestion")
    scores.plot(table["top5"], y, "s", color=ORANGE, label="among the first five")
    scores.plot(table["chance"], y, "D", color=GREY, ms=4, label="chance, first suggestion")
    scores.set(xlim=(0, 103), ylim=(len(y) - 0.5, -0.5), xlabel=format_accuracy_label(table))
    scores.set_yticks(y, format_tick_labels(table, table.index))
    for prefix, colour, marker, offset in (("", BLUE, "o", -0.12), ("top5_", ORANGE, "s", 0.12)):
        gains.hlines(y + offset, table[f"{prefix}low"], table[f"{prefix}high"], color=colour)
        gains.plot(table[f"{prefix}gain"], y + offset, marker, color=colour)
    gains.axvline(0, color=GREY, linewidth=0.7)
    gains.set_xlabel(f"Gain over {table.index[0]}, points (95% interval)")
    times.bar_label(times.barh(y, table["seconds"], 0.5, color=GREY), fmt="%.3f", padding=3)
    times.set(xlabel="CPU seconds a prepared leaf", xlim=(0, 1.2 * table["seconds"].max()))
    scores.figure.legend(loc="outside upper center", ncols=3)
    return scores


def plot_reliability(tables: Mapping[str, pd.DataFrame], *, ax: Axes | None = None) -> Axes:
    """Plot reliability curves, omitting bins of fewer than ten tests.

    Parameters
    ----------
    tables : mapping of method name to DataFrame
        From `compute_reliability_curve`.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    ax = ax or plt.subplots(figsize=(6.5, 4.5))[1]
    ax.plot((0, 1), (0, 1), "k:", linewidth=0.8, label="perfect")
    table = pd.concat(tables, names=["method"]).reset_index().query(f"tests >= {_MIN_BIN_SIZE}")
    style = {"hue": "method", "style": "method", "markers": True, "dashes": False}
    sns.lineplot(table, x="confidence", y="right", ax=ax, **style)
    ax.set(xlabel="Probability given to the first suggestion", ylabel="Share that was right")
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return ax


def find_most_confused_pair(result: Result) -> tuple[str, str]:
    """Return the actual and predicted class of the largest off-diagonal confusion.

    Parameters
    ----------
    result : Result

    Returns
    -------
    tuple of str
    """
    cells = result.confusion_matrix().stack()
    return cells.drop([(name, name) for name in result.classes]).idxmax()


def render_confused_leaves(
    result: Result, actual: str, predicted: str, count: int = 8
) -> list[Tile]:
    """Render the test images most often counted in one cell of the confusion matrix.

    Parameters
    ----------
    result : Result
    actual, predicted : str
        Class names.
    count : int
        Maximum number of images.

    Returns
    -------
    list of Tile
    """
    table, catalog = result.predictions, result.images.catalog
    rows = table.loc[(table["actual"] == actual) & (table["predicted"] == predicted), "row"]
    names = catalog["species"].fillna(catalog["path"].map(lambda path: Path(path).name))
    return [
        Tile(result.images.load_leaf(row).grey, f"{names[row]}\ntaken for {predicted}")
        for row in rows.value_counts().index[:count]
    ]


def browse_confusion(result: Result) -> TileBrowser:
    """Return a widget that shows the images in a chosen cell of the confusion matrix.

    Parameters
    ----------
    result : Result

    Returns
    -------
    TileBrowser
    """
    pair = find_most_confused_pair(result)
    actual, predicted = (ipywidgets.Dropdown(options=result.classes, value=name) for name in pair)
    render_tiles = partial(render_confused_leaves, result)
    return TileBrowser(render_tiles, side=160, actual=actual, predicted=predicted)


def format_accuracy_label(table: pd.DataFrame) -> str:
    """Return the accuracy axis label, with the note on possibly seen species if it applies.

    Parameters
    ----------
    table : DataFrame
        From `compare_results`.

    Returns
    -------
    str
    """
    label = "Mean accuracy over classes, %" + (" (± SD)" if table["accuracy_sd"].count() else "")
    is_seen = table["possibly_seen_species"]
    note = SEEN_SPECIES_LABEL if is_seen.all() else f"* {SEEN_SPECIES_LABEL}"
    return f"{label}\n{note}" if is_seen.any() else label


def format_tick_labels(table: pd.DataFrame, names: Iterable[object]) -> list[str]:
    """Return tick labels, with an asterisk where only some rows have `possibly_seen_species`.

    Parameters
    ----------
    table : DataFrame
        From `compare_results`.
    names : iterable
        One for each row of `table`.

    Returns
    -------
    list of str
    """
    is_seen = table["possibly_seen_species"]
    marks = np.where(is_seen & (not is_seen.all()), " *", "")
    return [escape_mathtext(name) + mark for name, mark in zip(names, marks, strict=True)]
