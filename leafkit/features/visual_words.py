"""Bags of visual words: k-means codebooks, word counts in a spatial pyramid, and their kernel.

The numba kernels score a block of points against all centres at once and never store the whole
distance matrix. docs/differences.md compares their speed with scikit-learn's.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from leafkit.features._kernels import simd
from leafkit.features._kernels.simd import (
    kernel,
    load_vector,
    maximum,
    minimum,
    reduce_sum,
    store_vector,
)

#: Points scored at once: a multiple of six, and few enough for their scores to stay in cache.
BLOCK_SIZE = 48
#: Centres in one panel, which is one SIMD vector wide and fits the first-level cache.
PANEL_SIZE = 64
#: The bins and rows of the tile that `_add_intersections` keeps in cache, and its vector length.
TILE_BINS, TILE_ROWS, TILE_LANES = 1024, 128, 32

#: The `panels`, `block` and `scores` of `_allocate_buffers`.
type _Buffers = tuple[np.ndarray, np.ndarray, np.ndarray]


def fit_kmeans(
    points: np.ndarray, n_centres: int, *, iterations: int = 8, random_state: int | None = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Run Lloyd's algorithm from `n_centres` distinct points drawn at random.

    A centre that loses all its points does not move.

    Parameters
    ----------
    points : ndarray of shape (n_points, n_features)
    n_centres : int
        If there are fewer distinct points, each is a centre.
    iterations : int
    random_state : int or None

    Returns
    -------
    centres : ndarray of float32, shape (at most n_centres, n_features)
    assignments : ndarray of int, shape (n_points,)
        Index of the centre whose mean includes each point.
    """
    points, n_points = np.ascontiguousarray(points, np.float32), len(points)
    rng = np.random.default_rng(random_state)
    # Equal points have equal random projections, which sort much faster than whole rows.
    projections = np.einsum("ij,j->i", points, rng.standard_normal(points.shape[1]))
    centres = points[rng.permutation(np.unique(projections, return_index=True)[1])[:n_centres]]
    assignments = np.zeros(n_points, np.intp)
    for _ in range(iterations if n_points else 0):
        assignments = find_nearest_centres(points, centres)
        entries = np.ones(n_points, np.float32), assignments, np.arange(n_points + 1)
        indicator = sparse.csc_array(entries, shape=(len(centres), n_points))
        sizes = np.bincount(assignments, minlength=len(centres))[:, None]
        np.divide(indicator @ points, sizes, out=centres, where=sizes > 0)
    return centres, assignments


def subsample_rows(array: np.ndarray, count: int, random_state: int | None = 0) -> np.ndarray:
    """Draw rows at random without replacement, keeping their order.

    Parameters
    ----------
    array : ndarray of shape (n_rows, ...)
    count : int
    random_state : int or None

    Returns
    -------
    ndarray of shape (min(n_rows, count), ...)
    """
    if len(array) <= count:
        return array
    rng = np.random.default_rng(random_state)
    return array[np.sort(rng.choice(len(array), count, replace=False))]


def find_nearest_centres(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Find the nearest centre to each point, to float32 precision.

    Parameters
    ----------
    points : ndarray of shape (n_points, n_features)
    centres : ndarray of shape (n_centres, n_features)

    Returns
    -------
    ndarray of int, shape (n_points,)
        Row indices of `centres`.
    """
    points = np.ascontiguousarray(points, np.float32)
    indices = np.zeros(len(points), np.intp)
    _find_best_columns(points, _allocate_buffers(centres, points.shape[1]), indices)
    return indices


def count_hard_votes(
    descriptors: np.ndarray, cells: np.ndarray, words: np.ndarray, n_cells: int
) -> np.ndarray:
    """Count the descriptors nearest to each word, in each cell.

    Parameters
    ----------
    descriptors : ndarray of shape (n_descriptors, n_features)
    cells : ndarray of int, shape (n_descriptors,)
        Cell index of each descriptor.
    words : ndarray of shape (n_words, n_features)
    n_cells : int

    Returns
    -------
    ndarray of float32, shape (n_cells, n_words)
    """
    counts = np.zeros((n_cells, len(words)), np.float32)
    np.add.at(counts, (cells, find_nearest_centres(descriptors, words)), 1)
    return counts


def count_kernel_votes(
    descriptors: np.ndarray,
    cells: np.ndarray,
    words: np.ndarray,
    n_cells: int,
    widths: Sequence[float],
) -> np.ndarray:
    """Divide each descriptor's vote among all words, and sum the votes in each cell.

    A word's weight is proportional to `exp(-distance^2 / (2 * width^2))`: the "codeword
    uncertainty" of van Gemert et al. (2010).

    Parameters
    ----------
    descriptors, cells, words, n_cells
        As in `count_hard_votes`.
    widths : sequence of float
        Kernel widths, which share one pass over the distances.

    Returns
    -------
    ndarray of float32, shape (n_widths, n_cells, n_words)
    """
    if len(cells) != len(descriptors) or not ((cells >= 0) & (cells < n_cells)).all():
        raise ValueError(f"cells must give each descriptor a cell from 0 to {n_cells - 1}")
    descriptors = np.ascontiguousarray(descriptors, np.float32)
    buffers = _allocate_buffers(words, descriptors.shape[1])
    weights = np.empty(PANEL_SIZE * len(buffers[0]), np.float32)
    counts = np.zeros((len(widths), n_cells, len(weights)), np.float32)
    precisions = 1 / np.square(widths, dtype=np.float32)
    _add_kernel_votes(descriptors, cells.astype(np.intp), precisions, buffers, weights, counts)
    return counts[:, :, : len(words)]


def pool_sums(counts: np.ndarray, levels: int) -> np.ndarray:
    """Sum word counts over a spatial pyramid (Lazebnik et al. 2006).

    Parameters
    ----------
    counts : ndarray of shape (4 ** (levels - 1), n_words)
        Counts in the finest cells, row by row.
    levels : int
        Three levels are weighted 1/4, 1/4 and 1/2; two are weighted 1/2 each.

    Returns
    -------
    ndarray of shape (n_pyramid_cells * n_words,)
        The whole image, then each finer grid row by row. It sums to 1, unless all counts are 0.
    """
    histograms = []
    for level in reversed(range(levels)):
        histograms.append(counts.ravel() * np.float32(2.0 ** (max(level, 1) - levels)))
        if level:
            side = 2 ** (level - 1)
            counts = counts.reshape(side, 2, side, 2, -1).sum(axis=(1, 3))
    return np.concatenate(histograms[::-1]) / max(counts.sum(), 1)


def compute_root_intersection(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Compute the kernel `sum(min(sqrt(x), sqrt(y)))` for each row x of `a` and y of `b`.

    The square roots stop frequent words from dominating.

    Parameters
    ----------
    a : ndarray of shape (n_a, n_bins)
    b : ndarray of shape (n_b, n_bins)

    Returns
    -------
    ndarray of float32, shape (n_a, n_b)
        Normalised so that a histogram scores 1 with itself.
    """
    if a.shape[1] != b.shape[1]:
        raise ValueError(f"histograms of {a.shape[1]} and {b.shape[1]} bins cannot be compared")
    roots_a = np.sqrt(a, dtype=np.float32, order="C")
    roots_b = roots_a if a is b else np.sqrt(b, dtype=np.float32, order="C")
    gram = np.zeros((len(a), len(b)), np.float32)
    _add_intersections(roots_a, roots_b, a is b, gram)
    if a is b:
        gram = np.tril(gram) + np.tril(gram, -1).T
    scale = np.sqrt(np.outer(roots_a.sum(axis=1), roots_b.sum(axis=1)))
    return np.divide(gram, scale, out=gram, where=scale > 0)


def _allocate_buffers(centres: np.ndarray, n_features: int) -> _Buffers:
    """Return the aligned arrays `panels`, `block` and `scores` for `_score_block`.

    `panels` holds the centres as columns above a row of `-|centre|^2 / 2`; its padding columns
    never score best. `block` takes `BLOCK_SIZE` points, each followed by a 1.
    """
    if centres.shape[1] != n_features or not len(centres):
        raise ValueError(f"centres must be rows of length {n_features}, not shape {centres.shape}")
    n_panels = -(-len(centres) // PANEL_SIZE)
    columns = np.zeros((n_panels * PANEL_SIZE, n_features + 1), np.float32)
    columns[: len(centres), :n_features] = centres
    columns[:, n_features] = -0.5 * np.einsum("ij,ij->i", columns, columns)
    columns[len(centres) :, n_features] = -1e30
    panels = _allocate_panels(n_panels, n_features + 1)
    panels[:] = columns.reshape(n_panels, PANEL_SIZE, n_features + 1).transpose(0, 2, 1)
    block = simd.allocate_padded(BLOCK_SIZE, n_features + 1)
    block[:, n_features] = 1
    return panels, block, _allocate_panels(n_panels, BLOCK_SIZE)


def _allocate_panels(n_panels: int, n_rows: int) -> np.ndarray:
    size = n_panels * n_rows * PANEL_SIZE
    return simd.allocate_padded(1, size)[0, :size].reshape(n_panels, n_rows, PANEL_SIZE)


@kernel
def _score_block(points: np.ndarray, start: int, buffers: _Buffers) -> int:
    """Score a block of points from row `start`, and return its number of rows.

    `scores[j // PANEL_SIZE, i, j % PANEL_SIZE]` is minus half the squared distance from point
    `start + i` to centre `j`, plus a term that is the same for every centre.
    """
    panels, block, scores = buffers
    n_rows, depth = min(BLOCK_SIZE, len(points) - start), panels.shape[1]
    for i in range(n_rows):
        for j in range(points.shape[1]):
            block[i, j] = points[start + i, j]
    for i in range(len(panels)):
        simd.add_product(block, panels[i], scores[i], n_rows, depth, PANEL_SIZE, np.float32(0))
    return n_rows


@kernel
def _find_best_score(scores: np.ndarray, row: int) -> float:
    """Return the score of the centre nearest to one point of a block."""
    best = load_vector(scores, (0, row, 0), PANEL_SIZE)
    for panel in range(1, len(scores)):
        best = maximum(best, load_vector(scores, (panel, row, 0), PANEL_SIZE))
    return simd.reduce_max(best)


@kernel
def _find_best_columns(points: np.ndarray, buffers: _Buffers, out: np.ndarray) -> None:
    """Write the index of each point's nearest centre to `out`."""
    scores = buffers[2]
    for start in range(0, len(points), BLOCK_SIZE):
        for row in range(_score_block(points, start, buffers)):
            best = _find_best_score(scores, row)
            for panel in range(len(scores)):
                lane = simd.find_lane(load_vector(scores, (panel, row, 0), PANEL_SIZE), best)
                if lane < PANEL_SIZE:
                    out[start + row] = PANEL_SIZE * panel + lane
                    break


@kernel
def _add_kernel_votes(
    descriptors: np.ndarray,
    cells: np.ndarray,
    precisions: np.ndarray,
    buffers: _Buffers,
    weights: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Add each descriptor's normalised kernel weights to `counts`. `weights` is a work array."""
    scores = buffers[2]
    for start in range(0, len(descriptors), BLOCK_SIZE):
        for row in range(_score_block(descriptors, start, buffers)):
            best = _find_best_score(scores, row)
            for width_index, precision in enumerate(precisions):
                sums = simd.make_zero_vector(scores, PANEL_SIZE)
                for panel in range(len(scores)):
                    # exp(t) as exp(t / 32) ** 32 by Taylor series; t >= -24 avoids denormals.
                    x = (load_vector(scores, (panel, row, 0), PANEL_SIZE) - best) * (precision / 32)
                    x = maximum(x, -0.75)
                    weight = ((((x * (1 / 120) + 1 / 24) * x + 1 / 6) * x + 0.5) * x + 1) * x + 1
                    for _ in range(5):
                        weight *= weight
                    store_vector(weights, (PANEL_SIZE * panel,), weight)
                    sums += weight
                scale = 1 / reduce_sum(sums)
                for word in range(0, len(weights), PANEL_SIZE):
                    index = (width_index, cells[start + row], word)
                    votes = load_vector(weights, (word,), PANEL_SIZE) * scale
                    store_vector(counts, index, load_vector(counts, index, PANEL_SIZE) + votes)


@kernel
def _add_intersections(a: np.ndarray, b: np.ndarray, lower_only: bool, out: np.ndarray) -> None:
    """Add `sum(min(a[i], b[j]))` to `out[i, j]`: four rows of `a` at a time, by tiles of `b`."""
    vector_bins = a.shape[1] // PANEL_SIZE * PANEL_SIZE
    for first_bin in range(0, vector_bins, TILE_BINS):
        for first_row in range(0, len(b), TILE_ROWS):
            for i in range(first_row if lower_only else 0, len(a), 4):
                i1, i2, i3 = min(i + 1, len(a) - 1), min(i + 2, len(a) - 1), min(i + 3, len(a) - 1)
                for j in range(first_row, min(first_row + TILE_ROWS, len(b))):
                    sum0 = sum1 = sum2 = sum3 = simd.make_zero_vector(a, TILE_LANES)
                    for k in range(first_bin, min(first_bin + TILE_BINS, vector_bins), TILE_LANES):
                        row = load_vector(b, (j, k), TILE_LANES)
                        sum0 += minimum(load_vector(a, (i, k), TILE_LANES), row)
                        sum1 += minimum(load_vector(a, (i1, k), TILE_LANES), row)
                        sum2 += minimum(load_vector(a, (i2, k), TILE_LANES), row)
                        sum3 += minimum(load_vector(a, (i3, k), TILE_LANES), row)
                    totals = reduce_sum(sum0), reduce_sum(sum1), reduce_sum(sum2), reduce_sum(sum3)
                    for offset in range(min(4, len(a) - i)):
                        out[i + offset, j] += totals[offset]
    for i in range(len(a)):
        for j in range(len(b)):
            for k in range(vector_bins, a.shape[1]):
                out[i, j] += min(a[i, k], b[j, k])
