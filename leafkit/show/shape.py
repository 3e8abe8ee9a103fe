"""Figures of the inner-distance shape context: its paths, its histogram, and a match."""

from collections.abc import Sequence

import numpy as np
lazy import matplotlib.pyplot as plt
lazy from matplotlib.axes import Axes
lazy from matplotlib.collections import LineCollection

from leafkit.features.shape_context import N_ANGLES, N_DISTANCES, N_POINTS, InnerPaths, Match
from leafkit.show.style import BLUE, GREY, RED, escape_mathtext, show_image

#: Only every n-th inner path, and every n-th matched or visible pair, is drawn as a line.
PATH_STRIDE, PAIR_STRIDE = 4, 6
#: Quadrilaterals that approximate the arc of one angular bin.
ARC_SEGMENTS = 8


def plot_shape_context_steps(
    image: np.ndarray,
    outline: np.ndarray,
    points: np.ndarray,
    paths: InnerPaths,
    contexts: np.ndarray,
    index: int,
    *,
    axes: Sequence[Axes] | None = None,
) -> Axes:
    """Plot a leaf, its outline, the inner paths from one point, and that point's histogram.

    Parameters
    ----------
    image : ndarray of uint8, shape (height, width)
    outline : ndarray of shape (height, width)
        From `draw_outline`, with values from 0 to 1.
    points : ndarray of shape (128, 2)
        From `sample_outline_points`.
    paths : InnerPaths
        From `compute_inner_paths`.
    contexts : ndarray of shape (128, 96)
        From `compute_shape_context`.
    index : int
        Index of the point, modulo 128.
    axes : four Axes, optional
        The last has a polar projection.

    Returns
    -------
    Axes
        The last panel.
    """
    if axes is None:
        figure = plt.figure(figsize=(12, 3.8), layout="constrained")
        axes = [figure.add_subplot(1, 4, column, polar=column == 4) for column in (1, 2, 3, 4)]
    index %= N_POINTS
    show_image(axes[0], image, "Leaf")
    show_image(axes[1], 255 * outline, "Outline")
    ax = _plot_outline(points, axes[2])
    routes = [points[paths.trace_path(index, end)] for end in range(0, N_POINTS, PATH_STRIDE)]
    ax.add_collection(LineCollection(routes, colors=BLUE, linewidths=0.7))
    angle = np.angle(complex(*(points[(index + 1) % N_POINTS] - points[index - 1])))
    tip = points[index] + np.array([np.cos(angle), np.sin(angle)]) * 0.15 * np.ptp(points, 0).max()
    arrow = {"arrowstyle": "-|>", "color": RED, "linewidth": 1.5}
    ax.annotate("", tuple(tip), tuple(points[index]), arrowprops=arrow, annotation_clip=False)
    ax.plot(*points[index], "o", color=RED)
    ax.set(xlim=axes[0].get_xlim(), ylim=axes[0].get_ylim(), title="Inner paths from one point")
    return _plot_polar_histogram(contexts[index], -angle, axes[3])


def plot_visibility_graph(
    points: np.ndarray, is_visible: np.ndarray, *, ax: Axes | None = None
) -> Axes:
    """Plot an outline's points, with lines between some of the pairs that are joined inside it.

    Parameters
    ----------
    points : ndarray of shape (n_points, 2)
    is_visible : bool ndarray of shape (n_points, n_points)
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    ax = _plot_outline(points, ax or plt.subplots(figsize=(4, 4))[1])
    pairs = np.argwhere(np.triu(is_visible))
    segments = points[pairs[(pairs % PAIR_STRIDE == 0).all(axis=1)]]
    ax.add_collection(LineCollection(list(segments), colors=BLUE, linewidths=0.3))
    ax.set_title(f"{len(pairs):,} visible pairs;\nthose of every {PAIR_STRIDE}th point are drawn")
    return ax


def plot_match(
    outlines: Sequence[np.ndarray], match: Match, title: str, *, ax: Axes | None = None
) -> Axes:
    """Plot two outlines side by side. Paired points share a colour.

    Parameters
    ----------
    outlines : two ndarray of shape (128, 2)
    match : Match
        From `match_shapes`.
    title : str
        The cost and the number of pairs are added to it.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    ax = ax or plt.subplots(figsize=(5.5, 4))[1]
    left, right = ((xy - xy.mean(axis=0)) / np.ptp(xy, axis=0).max() for xy in outlines)
    right[:, 0] += left[:, 0].max() - right[:, 0].min() + 0.25
    cost, pairs = match
    segments = np.stack([left[pairs[:, 0]], right[pairs[:, 1]]], axis=1)
    colours = plt.get_cmap("viridis")(pairs[:, 0] / N_POINTS)
    shown = slice(None, None, PAIR_STRIDE)
    ax.add_collection(LineCollection(list(segments[shown]), colors=colours[shown], linewidths=0.6))
    for side, points in enumerate((left, right)):
        x, y = segments[:, side].T
        _plot_outline(points, ax).scatter(x, y, s=14, c=colours, zorder=3)
    summary = f"cost {cost:.1f}; {len(pairs)} of {N_POINTS} points paired"
    ax.set_title(f"{escape_mathtext(title)}\n{summary}")
    return ax


def _plot_polar_histogram(histogram: np.ndarray, tangent_angle: float, ax: Axes) -> Axes:
    """Plot inner distances as rings, and inner angles from `tangent_angle` (radians) as sectors."""
    ax.set(theta_direction=-1, theta_offset=tangent_angle, title="That point's shape context")
    counts = histogram.reshape(N_DISTANCES, N_ANGLES).repeat(ARC_SEGMENTS, axis=1) * (N_POINTS - 1)
    angles, rings = np.linspace(0, 2 * np.pi, counts.shape[1] + 1), np.arange(N_DISTANCES + 1)
    mesh = ax.pcolormesh(angles, rings, counts, cmap="Blues", vmin=0)
    ax.set_yticks(rings, [])
    ax.set_xticks(angles[:-1:ARC_SEGMENTS])
    ax.grid(True, color=GREY, linewidth=0.3)
    ax.set_axisbelow(False)
    ax.set_xlabel("Angle from the tangent; longer paths lie farther out", fontsize="small")
    ticks = plt.MaxNLocator(integer=True)
    ax.figure.colorbar(mesh, ax=ax, label="Points", shrink=0.7, pad=0.08, ticks=ticks)
    return ax


def _plot_outline(points: np.ndarray, ax: Axes) -> Axes:
    ax.fill(*points.T, facecolor="#F0F0F0", edgecolor=GREY, zorder=0)
    ax.plot(*points.T, ".", color="#555555", markersize=2.5)
    ax.set_aspect("equal")
    ax.yaxis.set_inverted(True)
    ax.set_axis_off()
    return ax
