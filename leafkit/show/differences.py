"""Figures of the difference model: those of Deng et al. (2013), and EM one iteration at a time.

Each plot function draws on `axes`, or on a new figure if `axes` is None, and returns the figure.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np
lazy import ipywidgets
lazy import matplotlib.pyplot as plt
lazy import pandas as pd
lazy import seaborn as sns
lazy from matplotlib.figure import Figure

from leafkit.features.differences import DifferenceModel
from leafkit.preprocessing.normalization import to_rgb
from leafkit.preprocessing.pipeline import Leaf
from leafkit.show.accuracy import format_accuracy_label, format_tick_labels
from leafkit.show.style import BLUE, GREY, ORANGE, escape_mathtext, show_image
from leafkit.show.tiles import Tile
lazy from leafkit.show.widgets import TileBrowser

#: Side in pixels of an image of one EM iteration, and the RGB colours of its classes.
EM_SIDE = 400
CLASS_COLOURS = np.array([(0, 114, 178), (230, 159, 0), (0, 158, 115), (204, 121, 167)])

type _Axes = np.ndarray | None


def plot_toy_selection(table: pd.DataFrame, threshold: float, *, axes: _Axes = None) -> Figure:
    """Plot synthetic points of two classes: all, the common ones and the discriminative (Fig. 1).

    Parameters
    ----------
    table : DataFrame
        `x`, `y`, `label` and `u` of each point.
    threshold : float
        A point is discriminative if its `u` exceeds this.
    axes : ndarray of Axes, shape (3,), optional
    """
    figure, axes = _get_axes(axes, 1, 3, figsize=(10, 3.6), sharex=True, sharey=True)
    panels = table, table[table["u"] <= threshold], table[table["u"] > threshold]
    titles = "Two classes", "What they share", f"What differs (u > {threshold:g})"
    for ax, title, panel in zip(axes, titles, panels, strict=True):
        for label, colour, marker in zip(
            np.unique(table["label"]), (BLUE, ORANGE), "o^", strict=True
        ):
            rows = panel[panel["label"] == label]
            ax.scatter(
                rows["x"], rows["y"], 10, colour, marker=marker, lw=0, label=f"class {label}"
            )
        ax.set(title=title, xticks=[], yticks=[])
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center")
    figure.supxlabel("Synthetic points, drawn from the model itself", size=9)
    return figure


def plot_codebook_stages(
    centres: np.ndarray,
    words: np.ndarray,
    labels: np.ndarray,
    u: np.ndarray,
    threshold: float,
    *,
    axes: _Axes = None,
) -> Figure:
    """Plot each of two classes' centres, the selected centres, and its words (Fig. 2).

    Parameters
    ----------
    centres, words : ndarray of shape (n_centres, 2) and (n_words, 2)
        From `Selection.project_codebook`.
    labels, u : ndarray of shape (n_centres,)
    threshold : float
        A centre is selected if its `u` exceeds this.
    axes : ndarray of Axes, shape (2, 3), optional
    """
    figure, axes = _get_axes(axes, 2, 3, figsize=(10, 6), sharex=True, sharey=True)
    halves = np.split(words, [len(words) // 2])
    titles = "centres", f"with u > {threshold:g}", "words"
    for row, name, colour, half in zip(
        axes, np.unique(labels), (BLUE, ORANGE), halves, strict=True
    ):
        stages = centres[labels == name], centres[(labels == name) & (u > threshold)], half
        for ax, title, points in zip(row, titles, stages, strict=True):
            ax.scatter(*centres.T, 3, "0.88", lw=0)
            ax.scatter(*points.T, 4, colour, lw=0)
            ax.set(title=f"{escape_mathtext(name)}: {len(points):,} {title}", xticks=[], yticks=[])
    figure.supxlabel("Descriptors on their first two principal axes; both classes in grey", size=9)
    return figure


def plot_convergence(objective: np.ndarray, u: np.ndarray, *, axes: _Axes = None) -> Figure:
    """Plot the objective at each EM iteration, and a histogram of `u` in ten bins (Fig. 3).

    Parameters
    ----------
    objective : ndarray of shape (n_iterations + 1,)
    u : ndarray of shape (n_centres,)
    axes : ndarray of Axes, shape (2,), optional
    """
    figure, (left, right) = _get_axes(axes, 1, 2, figsize=(9, 3.5))
    sns.lineplot(objective, marker="o", ax=left).locator_params(axis="x", integer=True)
    left.set(
        xlabel="EM iteration", ylabel="Penalised log-likelihood per point", title="Convergence"
    )
    sns.histplot(u, bins=10, binrange=(0, 1), shrink=0.9, ax=right).set_title("Selection")
    right.set(xlabel="u: the probability of being discriminative", ylabel="Centres")
    return figure


def draw_patch_dots(leaf: Leaf, patches: pd.DataFrame, threshold: float) -> np.ndarray:
    """Draw a large red dot on each selected patch, and a small yellow one on the others (Fig. 4).

    Parameters
    ----------
    leaf : Leaf
    patches : DataFrame
        From `Selection.score_patches`.
    threshold : float
        A patch is selected if its `u` exceeds this.

    Returns
    -------
    ndarray of uint8, shape (2 * height, 2 * width, 3)
    """
    image = to_rgb(cv2.resize(leaf.grey, None, fx=2, fy=2))
    for x, y, u in patches[["x", "y", "u"]].to_numpy():
        radius, colour = (4, (200, 0, 0)) if u > threshold else (2, (240, 200, 0))
        cv2.circle(image, (int(2 * x), int(2 * y)), radius, colour, -1, cv2.LINE_AA)
    return image


def plot_votes(leaves: Mapping[str, Leaf], votes: pd.DataFrame, *, axes: _Axes = None) -> Figure:
    """Plot an image of each of two classes, and its votes for both halves of the codebook (Fig. 5).

    Parameters
    ----------
    leaves : mapping of str to Leaf
        By class, in the order of the codebook's halves.
    votes : DataFrame of shape (n_words, 2)
        From `Selection.compute_histograms`.
    axes : ndarray of Axes, shape (2, 2), optional
    """
    figure, axes = _get_axes(axes, 2, 2, figsize=(10, 5), width_ratios=(1, 4))
    halves = 100 * votes[: len(votes) // 2], 100 * votes[len(votes) // 2 :]
    for (image_ax, ax), (name, leaf) in zip(axes, leaves.items(), strict=True):
        show_image(image_ax, leaf.grey, name)
        for word_class, colour, half in zip(leaves, (BLUE, ORANGE), halves, strict=True):
            label = f"words of {escape_mathtext(word_class)}: {half[name].sum():.0f}% of the votes"
            ax.vlines(half.index, 0, half[name], color=colour, lw=0.8, label=label)
        ax.set(xlabel="Word", ylabel="Votes, %", xlim=(-2, len(votes) + 1))
        ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return figure


def plot_gains(table: pd.DataFrame, *, axes: _Axes = None) -> Figure:
    """Plot accuracies, and paired gains over the typical codebook (Tables 2 and 3).

    Parameters
    ----------
    table : DataFrame
        Tables of `evaluate_codebooks`, concatenated under the index level "case".
    axes : ndarray of Axes, shape (2,), optional
    """
    rows, y = table.reset_index().rename(columns={"sd": "accuracy_sd"}), np.arange(len(table))
    figure, (left, right) = _get_axes(axes, 1, 2, figsize=(11, 1.5 + 0.27 * len(y)))
    left.errorbar(rows["accuracy"], y, xerr=rows["accuracy_sd"], fmt="o", label="measured here")
    left.plot(rows["chance"], y, "D", color=GREY, ms=4, label="chance")
    right.hlines(y, rows["low"], rows["high"], color=BLUE)
    right.plot(rows["gain"], y, "o")
    right.axvline(0, color=GREY, lw=0.7)
    if rows["published"].notna().any():
        left.plot(rows["published"], y, "s", color=ORANGE, label="published, on Fifteen Scene")
        right.plot(rows["published_gain"], y, "s", color=ORANGE)
    left.set_yticks(y, format_tick_labels(rows, rows["case"] + ": " + rows["codebook"]))
    left.set(ylim=(len(y) - 0.5, -0.5), xlim=(0, 102), xlabel=format_accuracy_label(rows))
    interval = " (95% interval)" if rows["low"].notna().any() else ""
    right.set_xlabel(f"Gain over typical, points{interval}")
    right.sharey(left)
    right.tick_params(labelleft=False)
    for ax in (left, right):
        ax.grid(axis="y", color="0.93")
    figure.legend(loc="outside upper center", ncols=3)
    return figure


def plot_codebook_sizes(table: pd.DataFrame, *, axes: _Axes = None) -> Figure:
    """Plot accuracy against the number of words, in a panel for each assignment (Fig. 6).

    Parameters
    ----------
    table : DataFrame
        Tables of `evaluate_codebooks` for two methods, concatenated under the index levels
        "assignment" and "words".
    axes : ndarray of Axes, shape (2,), optional
    """
    table = table.reset_index().rename(columns={"sd": "accuracy_sd"})
    figure, axes = _get_axes(axes, 1, 2, figsize=(9, 4), sharey=True)
    for ax, (assignment, panel) in zip(axes, table.groupby("assignment"), strict=True):
        for (name, rows), style in zip(panel.groupby("codebook"), ("o-", "s--"), strict=True):
            ax.errorbar(
                "words", "accuracy", "accuracy_sd", data=rows, fmt=style, capsize=3, label=name
            )
        ax.set(title=f"{assignment} assignment".capitalize(), xlabel="Words", xticks=rows["words"])
    axes[0].set_ylabel(format_accuracy_label(table))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return figure


def render_em_step(points: np.ndarray, labels: np.ndarray, model: DifferenceModel) -> Tile:
    """Render the state of EM after one iteration.

    A point has its class's colour, paler the lower its `u`. Black ellipses are the discriminative
    components and grey ones the common, at two standard deviations.

    Parameters
    ----------
    points : ndarray of shape (n_points, 2)
    labels : ndarray of shape (n_points,)
    model : DifferenceModel
        One of those that `DifferenceModel.iterate_fit` yields for these points.

    Returns
    -------
    Tile
    """
    scale = 0.8 * EM_SIDE / np.ptp(points, axis=0)
    offset = 0.1 * EM_SIDE - points.min(axis=0) * scale
    colours = CLASS_COLOURS[np.searchsorted(model.classes_, labels) % len(CLASS_COLOURS)]
    colours = 255 - (255 - colours) * (0.25 + 0.75 * model.u_[:, None])
    image = np.full((EM_SIDE, EM_SIDE, 3), 255, np.uint8)
    for pixel, colour in zip((points * scale + offset).astype(int), colours, strict=True):
        cv2.circle(image, pixel.tolist(), 3, colour.tolist(), -1, cv2.LINE_AA)
    for mixture, grey in ((model.common_, 160), (model.discriminative_, 0)):
        centres = ((mixture.means * model.scale_ + model.mean_) * scale + offset).astype(int)
        radii = (2 * np.sqrt(mixture.variances) * model.scale_ * scale).astype(int)
        for centre, radius in zip(centres.tolist(), radii.tolist(), strict=True):
            cv2.ellipse(image, centre, radius, 0, 0, 360, (grey,) * 3, 2, cv2.LINE_AA)
    # Flipped, so that y points up as in `plot_toy_selection`.
    return Tile(cv2.flip(image, 0), f"Iteration {model.n_iter_}: fit {model.objective_[-1]:.3f}")


def browse_em(tiles: Sequence[Tile]) -> TileBrowser:
    """Show the iterations of EM with a slider.

    Parameters
    ----------
    tiles : sequence of Tile
        From `render_em_step`, one for each iteration.

    Returns
    -------
    TileBrowser
    """
    slider = ipywidgets.IntSlider(max=len(tiles) - 1)
    return TileBrowser(lambda iteration: [tiles[iteration]], side=EM_SIDE, iteration=slider)


def _get_axes(axes: _Axes, *shape: int, **options: Any) -> tuple[Figure, np.ndarray]:
    """Return `axes` with their figure, or `plt.subplots(*shape, **options)` if `axes` is None."""
    return plt.subplots(*shape, **options) if axes is None else (axes.flat[0].figure, axes)
