"""Figures of the sparse-coding method: one patch, the codebook, and an overview of all steps.

The last two follow Figs. 2 and S1 of Wilf et al. (2016), where atoms are called elements.
"""

import math

import cv2
import numpy as np
lazy import ipywidgets
lazy import matplotlib.pyplot as plt
lazy import pandas as pd
lazy from matplotlib.axes import Axes

from leafkit.data.images import resize_to_fit
from leafkit.features.sift import PATCH_SIZE
from leafkit.models.attribution import Attribution
from leafkit.models.sparse_coding import SparseCodingEncoder
from leafkit.preprocessing.pipeline import Leaf
from leafkit.show.heatmaps import render_heatmap
from leafkit.show.style import BLUE, GREY, ORANGE, escape_mathtext, show_image
from leafkit.show.tiles import Tile, draw_box, make_mosaic, scale_to_uint8
from leafkit.study.codebook import CodebookUsage, PatchDescription, describe_patch
lazy from leafkit.show.widgets import TileBrowser

#: Sides in pixels of a rendered descriptor, and of a tile of `render_atom_examples`.
DESCRIPTOR_SIDE, EXAMPLE_SIDE = 240, 128
#: SIFT clips its values at this before it normalises them again; weaker descriptors draw shorter.
SIFT_CLIP = 0.2


def render_patch(leaf: Leaf, patch: PatchDescription) -> list[Tile]:
    """Render the leaf, a patch, its descriptor and, if it has a code, its two strongest atoms.

    Parameters
    ----------
    leaf : Leaf
    patch : PatchDescription
        From `describe_patch`.

    Returns
    -------
    list of Tile
    """
    descriptors = {
        f"Descriptor, of length {np.linalg.norm(patch.descriptor):.2f}": patch.descriptor
    }
    used = sorted(np.flatnonzero(patch.code), key=lambda atom: -abs(patch.code[atom]))
    if len(patch.atoms):
        descriptors[f"Rebuilt from {len(used)} elements"] = patch.code @ patch.atoms
    for atom in used[:2]:
        weight = patch.code[atom]
        descriptors[f"{abs(weight):.2f} of element {atom}"] = np.sign(weight) * patch.atoms[atom]
    return [
        Tile(draw_box(leaf.grey, patch.center, PATCH_SIZE), "The leaf"),
        Tile(resize_to_fit(patch.pixels, DESCRIPTOR_SIDE), "16 by 16 pixels"),
        *(Tile(render_descriptor(values), caption) for caption, values in descriptors.items()),
    ]


def browse_patches(leaf: Leaf, encoder: SparseCodingEncoder | None = None) -> TileBrowser:
    """Show `render_patch` with two sliders that move the patch.

    Parameters
    ----------
    leaf : Leaf
    encoder : SparseCodingEncoder, optional
        If given, the patch's sparse code is shown too.

    Returns
    -------
    TileBrowser
    """
    return TileBrowser(
        lambda across, down: render_patch(leaf, describe_patch(leaf, encoder, across, down)),
        side=150,
        across=ipywidgets.FloatSlider(40, step=0.5, description="Across, %"),
        down=ipywidgets.FloatSlider(50, step=0.5, description="Down, %"),
    )


def plot_codebook(atom_images: np.ndarray, *, ax: Axes | None = None) -> Axes:
    """Plot all atoms in a grid. An atom's index is the sum of its row and column labels.

    Parameters
    ----------
    atom_images : ndarray of shape (n_atoms, 16, 16)
        From `CodebookUsage`.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    ax = ax or plt.subplots(figsize=(7.5, 7.7))[1]
    atom_count = len(atom_images)
    column_count = math.ceil(math.sqrt(atom_count))
    show_image(ax, make_mosaic(list(map(scale_to_uint8, atom_images)), column_count)).set_axis_on()
    columns, rows = np.arange(0, column_count, 2), np.arange(0, -(-atom_count // column_count), 2)
    ax.set_xticks((columns + 0.5) * (PATCH_SIZE + 1) - 1, [f"+{column}" for column in columns])
    ax.set_yticks((rows + 0.5) * (PATCH_SIZE + 1) - 1, [str(row * column_count) for row in rows])
    ax.spines[:].set_visible(False)
    ax.set_title(f"The {atom_count:,} elements of the codebook", weight="bold")
    return ax


def render_atom_examples(codebook: CodebookUsage, atom: int, count: int = 7) -> list[Tile]:
    """Render an atom, and the training patches with the largest coefficients for it.

    Parameters
    ----------
    codebook : CodebookUsage
    atom : int
    count : int
        Number of patches. Blank tiles stand in for any that are missing.

    Returns
    -------
    list of Tile, of length count + 1
    """
    patches, side = codebook.find_top_patches(atom, count), EXAMPLE_SIDE
    top_classes = ", ".join(codebook.usage[atom].nlargest(2).index)
    image = cv2.resize(scale_to_uint8(codebook.atom_images[atom]), (side, side))
    tiles = [Tile(image, f"Element {atom}: most in {top_classes}")]
    center = ((side - 1) / 2, (side - 1) / 2)
    for pixels, label in patches:
        tiles.append(Tile(draw_box(resize_to_fit(pixels, side), center, side / 2), label))
    return tiles + [Tile(np.full((8, 8), 255, np.uint8))] * (count - len(patches))


def browse_codebook(codebook: CodebookUsage) -> TileBrowser:
    """Show `render_atom_examples` with a slider that chooses the atom.

    Parameters
    ----------
    codebook : CodebookUsage

    Returns
    -------
    TileBrowser
    """
    last, layout = len(codebook.atom_images) - 1, {"width": "70%"}
    slider = ipywidgets.IntSlider(max=last, description="Element", layout=layout)
    return TileBrowser(lambda atom: render_atom_examples(codebook, atom), side=110, atom=slider)


def plot_pyramid(grey: np.ndarray, levels: int, *, ax: Axes | None = None) -> Axes:
    """Plot the cells of a spatial pyramid over an image, coarser levels in thicker lines.

    Parameters
    ----------
    grey : ndarray of uint8, shape (height, width)
    levels : int
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    ax = show_image(ax or plt.subplots(figsize=(3.5, 3.5))[1], grey, "Pyramid cells")
    for level in range(levels):
        style: dict = {"color": ORANGE, "linewidth": 2.5 * 0.55**level, "clip_on": False}
        for y, x in np.outer(np.linspace(0, 1, 2**level + 1), grey.shape) - 0.5:
            ax.axhline(y, **style)
            ax.axvline(x, **style)
    return ax


def plot_penalty_curves(
    table: pd.DataFrame, penalty: float, *, axes: np.ndarray | None = None
) -> Axes:
    """Plot the reconstruction error and the size of sparse codes against the lasso penalty.

    Parameters
    ----------
    table : DataFrame
        Indexed by penalty, with the columns `error` (per cent) and `elements`.
    penalty : float
        The value to mark.
    axes : ndarray of Axes, shape (2,), optional

    Returns
    -------
    Axes
        The last panel.
    """
    axes = plt.subplots(1, 2, figsize=(9, 3.5))[1] if axes is None else axes
    labels = {"error": "Squared reconstruction error, %", "elements": "Elements in a code, mean"}
    for ax, (column, label) in zip(axes, labels.items(), strict=True):
        ax.semilogx(table.index, table[column], "o-", color=BLUE)
        ax.axvline(penalty, color=ORANGE, label=f"penalty = {penalty:g}")
        ax.set_xticks(table.index, table.index.map("{:.2g}".format))
        ax.set(xlabel="Penalty", ylabel=label, ylim=(0, None))
        ax.minorticks_off()
    ax.legend()
    return ax


def plot_overview(
    leaf: Leaf,
    patch: PatchDescription,
    features: np.ndarray,
    scores: pd.Series,
    attribution: Attribution,
    *,
    axes: np.ndarray | None = None,
) -> Axes:
    """Plot the eight steps from the image of a leaf to its heat map.

    Parameters
    ----------
    leaf : Leaf
    patch : PatchDescription
        One patch of `leaf`, with its code.
    features : ndarray of shape (n_cells * n_atoms,)
        The leaf's feature vector, from a pyramid of any number of levels.
    scores : Series
        The score of each class. The series is named after the leaf's true class.
    attribution : Attribution
        Of the true class's score.
    axes : ndarray of Axes, shape (8,), optional

    Returns
    -------
    Axes
        The last panel.
    """
    axes = plt.subplots(2, 4, figsize=(12.5, 6.8))[1].ravel() if axes is None else axes
    titles = ["1. A prepared leaf", "2. One of its patches", "3. The patch's SIFT descriptor"]
    for ax, tile, title in zip(axes, render_patch(leaf, patch), titles, strict=False):
        show_image(ax, tile.image, title)
    used, atom_count = np.flatnonzero(patch.code), len(patch.code)
    axes[3].vlines(used, 0, patch.code[used], color=BLUE)
    axes[3].axhline(0, color=GREY, linewidth=0.6)
    limits = -0.02 * atom_count, atom_count  # the margin keeps atom 0 off the spine
    axes[3].set(xlim=limits, xlabel="Codebook element", ylabel="Weight")
    axes[3].set_title(f"4. Its sparse code: {len(used)} elements")
    maxima = features.reshape(-1, atom_count)
    levels = round(math.log(3 * len(maxima) + 1, 4))  # there are (4**levels - 1) / 3 cells
    cell_counts = 4 ** np.arange(levels)
    plot_pyramid(leaf.grey, levels, ax=axes[4])
    axes[4].set_title("5. Cells: " + ", then ".join(map(str, cell_counts)))
    axes[5].imshow(maxima, "Blues", aspect="auto", interpolation="nearest")
    axes[5].set(xlabel="Codebook element", ylabel="Cell", yticks=cell_counts.cumsum() - cell_counts)
    axes[5].set_title("6. Strongest code in each cell")
    top_scores = scores.nlargest(8)[::-1]
    colours = np.where(top_scores.index == scores.name, ORANGE, BLUE)
    axes[6].scatter(top_scores, top_scores.index.map(escape_mathtext), color=colours)
    axes[6].grid(axis="y")
    axes[6].set(xlabel="Score (orange: the true class)", title="7. One SVM for each class")
    heatmap = render_heatmap(leaf.grey, attribution)
    return show_image(axes[7], heatmap, f"8. For {scores.name} (red)\nand against (blue)")


def render_descriptor(descriptor: np.ndarray) -> np.ndarray:
    """Draw a descriptor as 4x4 stars. A ray points from light to dark; blue ones are negative.

    Parameters
    ----------
    descriptor : ndarray of shape (128,)
        A SIFT descriptor, or an atom.

    Returns
    -------
    ndarray of uint8, shape (240, 240, 3)
    """
    image, cell = (
        np.full((DESCRIPTOR_SIDE, DESCRIPTOR_SIDE, 3), 255, np.uint8),
        DESCRIPTOR_SIDE // 4,
    )
    image[::cell] = image[:, ::cell] = image[-1] = image[:, -1] = 200
    scale = 0.48 * cell / max(np.abs(descriptor).max(), SIFT_CLIP)
    for (column, row, direction), value in np.ndenumerate(descriptor.reshape(4, 4, 8)):
        start = complex(column + 0.5, row + 0.5) * cell
        end = start + scale * abs(value) * np.exp(1j * np.pi * direction / 4)
        first, last = [(round(point.real), round(point.imag)) for point in (start, end)]
        cv2.line(image, first, last, (0, 0, 0) if value >= 0 else (0, 114, 178), 2, cv2.LINE_AA)
    return image
