"""Plots of the intermediate matrices of a method: codes, pooled features, kernels and costs."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
lazy import matplotlib.pyplot as plt
lazy from matplotlib.axes import Axes

from leafkit.show.style import GREY, escape_mathtext


def plot_matrix(
    values: np.ndarray, title: str, rows: str, columns: str, *, ax: Axes | None = None
) -> Axes:
    """Plot a matrix with a colour bar: blues, or blue to red if it has negative values.

    Parameters
    ----------
    values : ndarray of shape (n_rows, n_columns)
    title, rows, columns : str
        The title, and the labels of the y and x axes.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    is_square = values.shape[0] == values.shape[1]
    ax = ax or plt.subplots(figsize=(5.6, 4.6) if is_square else (9, 3.4))[1]
    limit = np.abs(values).max()
    scale = {"vmin": -limit, "vmax": limit} if values.min() < 0 else {}
    colours = "RdBu_r" if scale else "Blues"
    ax.figure.colorbar(ax.imshow(values, colours, aspect="auto", interpolation="nearest", **scale))
    ax.set(title=escape_mathtext(title), xlabel=columns, ylabel=rows)
    ax.locator_params(integer=True)
    return ax


def plot_class_matrix(
    values: np.ndarray, title: str, row_classes: Iterable[str], column_classes: Iterable[str]
) -> Axes:
    """Plot a matrix whose rows and columns each have a class, sorted into labelled blocks.

    Parameters
    ----------
    values : ndarray of shape (n_rows, n_columns)
    title : str
    row_classes, column_classes : array-like of shape (n_rows,) and (n_columns,)

    Returns
    -------
    Axes
    """
    rows, columns = (
        pd.Series(list(classes)).sort_values(kind="stable")
        for classes in (row_classes, column_classes)
    )
    ax = plt.subplots(figsize=(6.4, 4.8))[1]
    plot_matrix(values[np.ix_(rows.index, columns.index)], title, "", "", ax=ax)
    for classes, axis, draw_line in ((rows, ax.yaxis, ax.axhline), (columns, ax.xaxis, ax.axvline)):
        sizes = classes.value_counts(sort=False)
        edges = sizes.cumsum() - 0.5
        axis.set_ticks(edges - sizes / 2, sizes.index.map(escape_mathtext))
        for edge in edges.iloc[:-1]:
            draw_line(edge, color=GREY, linewidth=1)
    plt.setp(ax.get_xticklabels(), rotation=25, ha="right", rotation_mode="anchor")
    return ax
