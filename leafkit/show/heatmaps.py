"""Heat maps as images, tiles, a widget and files; plots of the faithfulness tests.

The data comes from `leafkit.study.attribution`. Most imports are lazy, because the identification
report needs `render_heatmap` alone.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

import cv2
import numpy as np
from PIL import Image
lazy import ipywidgets
lazy import matplotlib.pyplot as plt
lazy import pandas as pd
lazy import seaborn as sns
lazy from matplotlib.axes import Axes
lazy from matplotlib.cm import ScalarMappable
lazy from matplotlib.colors import ListedColormap, Normalize
lazy from matplotlib.figure import Figure

from leafkit import _io
from leafkit.data.images import resize_to_fit
from leafkit.models.attribution import Attribution
from leafkit.show.style import BLUE, GREY, RED
from leafkit.show.tiles import Tile
lazy from leafkit.show.widgets import TileBrowser
lazy from leafkit.study.attribution import Explainer, Explanation
lazy from leafkit.study.export import make_unique_stems

_POSITIVE_COLOUR, _NEGATIVE_COLOUR = (215, 25, 28), (0, 114, 178)
_COLOUR_GAIN = 1.6  # the colour saturates at 1 / 1.6 of a map's peak
_LEAF_CONTRAST = np.float32(0.7)  # lightens the leaf, so that colour shows on dark areas
_BAR_WIDTH, _BAR_HEIGHT = 0.13, 2.2  # inches
_WIDGET_SIDE = 400  # pixels


def render_heatmap(
    grey: np.ndarray, attribution: Attribution, *, smooth: bool = True
) -> np.ndarray:
    """Overlay an attribution on its image: positive red, negative blue, scaled to its own peak.

    Parameters
    ----------
    grey : ndarray of uint8, shape (height, width)
        The attribution's image, at any resolution.
    attribution : Attribution
    smooth : bool
        As in `Attribution.compute_heatmap`.

    Returns
    -------
    ndarray of uint8, shape (height, width, 3)
    """
    heatmap = attribution.compute_heatmap(smooth=smooth)
    heatmap = cv2.resize(heatmap / (np.abs(heatmap).max() or 1), grey.shape[::-1])
    return _tint_image(grey, np.clip(_COLOUR_GAIN * heatmap, -1, 1))


def render_heatmap_grid(explanations: Sequence[Explanation], *, paper: bool = False) -> list[Tile]:
    """Render each leaf with its heat map, captioned with its actual and predicted class.

    Parameters
    ----------
    explanations : sequence of Explanation
        From `Explainer.explain_leaves`.
    paper : bool
        Whether to draw each positive patch as a square, as in Fig. 1 of Wilf et al. (2016).

    Returns
    -------
    list of Tile
    """
    render = _render_patch_squares if paper else render_heatmap
    return [Tile(render(x.leaf.grey, x.attribution), _format_caption(x)) for x in explanations]


def render_class_heatmaps(top_classes: Sequence[tuple[Explanation, float]]) -> list[Tile]:
    """Render one leaf, followed by its heat map for each of several classes.

    Parameters
    ----------
    top_classes : sequence of (Explanation, float)
        From `Explainer.explain_top_classes`.

    Returns
    -------
    list of Tile
    """
    first, _ = top_classes[0]
    return [Tile(first.leaf.grey, f"A leaf of {first.actual}")] + [
        Tile(render_heatmap(x.leaf.grey, x.attribution), f"{x.taxon}?\nscore {score:.2f}")
        for x, score in top_classes
    ]


def render_attribution_steps(grey: np.ndarray, attribution: Attribution, taxon: str) -> list[Tile]:
    """Render a leaf, the value of each of its patches, and the heat map that they sum to.

    Parameters
    ----------
    grey : ndarray of uint8, shape (height, width)
    attribution : Attribution
    taxon : str
        The attributed class, for the captions.

    Returns
    -------
    list of Tile
    """
    return [
        Tile(grey, "A test leaf"),
        Tile(render_heatmap(grey, attribution, smooth=False), f"Patch values for {taxon}"),
        Tile(render_heatmap(grey, attribution), "Smoothed"),
    ]


def add_colour_bar(figure: Figure, *, paper: bool = False) -> Figure:
    """Add the colour scale of the heat maps just outside a figure's right edge.

    Parameters
    ----------
    figure : Figure
        Save it with `bbox_inches="tight"`, as `save_figure` and Jupyter do.
    paper : bool
        As in `render_heatmap_grid`.

    Returns
    -------
    Figure
    """
    values = np.linspace(0 if paper else -1, 1, 256)
    strength = values if paper else np.clip(_COLOUR_GAIN * values, -1, 1)
    colours = _tint_image(np.full(len(values), 255, np.uint8), strength) / 255
    width, height = figure.get_size_inches()
    fraction = min(0.8, _BAR_HEIGHT / height)
    ax = figure.add_axes((1 + _BAR_WIDTH / width, (1 - fraction) / 2, _BAR_WIDTH / width, fraction))
    label = "Gradient" if paper else "Evidence for the class"
    scale = ScalarMappable(Normalize(values[0], 1), ListedColormap(colours))
    ticks = np.arange(values[0], 1.1, 0.5)
    figure.colorbar(scale, ax, ticks=ticks, label=f"{label},\nrelative to each map's peak")
    return figure


def browse_heatmaps(explainer: Explainer) -> TileBrowser:
    """Make a widget that shows any test leaf of the first split with its map for any class.

    Parameters
    ----------
    explainer : Explainer

    Returns
    -------
    TileBrowser
    """

    def render_tiles(leaf: int, taxon: str) -> list[Tile]:
        explanation = explainer.explain_leaf(leaf, taxon)
        grey = resize_to_fit(explanation.leaf.grey, _WIDGET_SIDE)
        heatmap = render_heatmap(grey, explanation.attribution)
        caption = f"Red speaks for {explanation.taxon}, blue against"
        return [Tile(grey, _format_caption(explanation)), Tile(heatmap, caption)]

    table = explainer.test_predictions.query("repeat == 0").sort_values(["actual", "path"])
    leaves = [(f"{row.actual}: {Path(row.path).name}", row.Index) for row in table.itertuples()]
    taxa = [("its own", ""), *((name, name) for name in explainer.result.classes)]
    leaf, taxon = ipywidgets.Dropdown(options=leaves), ipywidgets.Dropdown(options=taxa)
    return TileBrowser(render_tiles, side=_WIDGET_SIDE, leaf=leaf, taxon=taxon)


def export_heatmaps(explainer: Explainer, output_directory: str | Path) -> pd.DataFrame:
    """Write every leaf's heat map for its own class as a full-size PNG, and list them in a CSV.

    Parameters
    ----------
    explainer : Explainer
    output_directory : str or Path

    Returns
    -------
    DataFrame
        The content of `maps.csv`. Columns: path, leaf_index (if the catalogue has it), map, taxon,
        predicted, held_out. `held_out` is false for a leaf that no split tests, whose map comes
        from a model trained on it.
    """
    table = explainer.result.images.catalog.filter(["path", "leaf_index"])
    names = [f"{stem}.map.png" for stem in make_unique_stems(table["path"])]
    table = table.assign(map=names, taxon=explainer.labels)
    table = table.join(explainer.test_predictions["predicted"])
    table["held_out"] = table["predicted"].notna()

    def write_heatmap(row: int) -> None:
        attribution = explainer.explain_leaf(row).attribution
        heatmap = render_heatmap(explainer.load_full_size_image(row), attribution)
        Image.fromarray(heatmap).save(stage.directory / names[row], compress_level=1)

    with _io.stage_files(
        output_directory, kind="maps", exclusive=True, index_name="maps.csv"
    ) as stage:
        stage.obsolete = _io.list_recorded_files(stage.output_directory, "maps")
        destinations = {stage.output_directory / name for name in [*names, "maps.csv"]}
        _io.check_destination(*sorted(destinations | stage.obsolete), kind="maps")
        explainer.map_rows(write_heatmap, range(len(names)), "writing maps")
        relative_table = _io.relativize_paths(table, _io.find_roots(table["path"]))
        _io.write_csv(relative_table, stage.directory / "maps.csv")
    return table


def plot_removal(table: pd.DataFrame, *, axes: Sequence[Axes] | None = None) -> Figure:
    """Plot the score drop against the number of patches removed, for true and shuffled labels.

    Parameters
    ----------
    table : DataFrame
        From `run_removal_test`.
    axes : sequence of Axes, optional
        Two, which share their y axis.

    Returns
    -------
    Figure
    """
    if axes is None:
        axes = plt.subplots(1, 2, figsize=(8.5, 3.8), sharey=True)[1]
    titles = {"": "Trained on true labels", "null_": "Trained on labels shuffled among species"}
    for ax, (prefix, title) in zip(axes, titles.items(), strict=True):
        for kind, colour, marker in (("hottest", RED, "o"), ("random", BLUE, "s")):
            rows = table[table["removed"] == kind]
            x, mean, low, high = (
                rows["patches"],
                *(rows[prefix + k] for k in ("mean", "low", "high")),
            )
            ax.plot(x, mean, marker=marker, label=f"{kind} patches", color=colour)
            ax.fill_between(x, low, high, alpha=0.2, lw=0, color=colour)
        ax.axhline(0, color=GREY, linewidth=0.6)
        ax.set(xlabel="Patches blurred away", title=title)
    axes[0].set_ylabel("Fall in the class's score")
    axes[0].legend(title=f"Mean and 95% interval, {table['leaves'].max()} test leaves")
    return cast("Figure", axes[0].get_figure(root=True))


def plot_planted(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Plot the planted trait's share of the top patches beside its share of the leaf.

    Parameters
    ----------
    table : DataFrame
        From `run_planted_trait_test`.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    ax = ax or plt.subplots(figsize=(6, 1.3 + 0.32 * len(table)))[1]
    labels = {"found": "share of the hottest squares", "area": "share of the leaf"}
    bars = (100 * table[list(labels)]).rename(columns=labels).reset_index().melt("taxon")
    sns.barplot(
        bars, x="value", y="taxon", hue="variable", palette=[RED, GREY], saturation=1, ax=ax
    )
    ax.set(xlabel="On the planted trait, %", ylabel="")
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return ax


def _render_patch_squares(grey: np.ndarray, attribution: Attribution) -> np.ndarray:
    """Overlay each positive patch as a red square, with stronger patches on top."""
    strength, boxes = np.zeros(attribution.shape, np.float32), attribution.get_boxes()
    for patch in attribution.find_top_patches(len(boxes))[::-1]:
        left, top, right, bottom = boxes[patch]
        strength[top:bottom, left:right] = attribution.values[patch] / attribution.values.max()
    return _tint_image(
        grey, cv2.resize(strength, grey.shape[::-1], interpolation=cv2.INTER_NEAREST)
    )


def _tint_image(grey: np.ndarray, strength: np.ndarray) -> np.ndarray:
    """Colour `grey` by `strength` in [-1, 1], multiplicatively so that veins stay visible."""
    absorptions = 1 - np.array([_NEGATIVE_COLOUR, _POSITIVE_COLOUR], np.float32) / 255
    absorption = absorptions[(strength > 0).view(np.uint8)] * np.abs(strength)[..., None]
    lightened = 255 - _LEAF_CONTRAST * (255 - grey)
    return np.rint(lightened[..., None] * (1 - absorption)).astype(np.uint8)


def _format_caption(explanation: Explanation) -> str:
    """Name the actual class, and the predicted class if it differs."""
    actual, predicted = explanation.actual, explanation.predicted
    return actual if predicted in (actual, None) else f"{actual}\n(taken for {predicted})"
