"""Shortest-path trees on a pixel grid, for tracing veins.

The costs are those of `skimage.graph.MCP_Geometric`, which takes three times as long.
"""

from typing import NamedTuple

import numpy as np

from leafkit.features._kernels.simd import inlined, kernel

#: The (row, column) offsets of a pixel's neighbours.
_OFFSETS = np.array([(y, x) for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x])
_HALF_LENGTHS = np.hypot(*_OFFSETS.T) / 2


class PathTree(NamedTuple):
    """The cheapest paths from a set of sources. A pixel is an index into the flattened image.

    Attributes
    ----------
    pixels : ndarray of int, shape (n_reached,)
        In ascending order of path cost, so each follows its parent.
    parents : ndarray of int, shape (height * width,)
        The previous pixel on each path; -1 for a source, or a pixel that no path touches.
    """

    pixels: np.ndarray
    parents: np.ndarray

    def find_best_paths(self, gains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Find the path from each pixel, away from the sources, with the largest sum of `gains`.

        Parameters
        ----------
        gains : ndarray of shape (height, width)

        Returns
        -------
        scores : ndarray of shape (height * width,)
            That sum, including the pixel's own gain.
        successors : ndarray of int, shape (height * width,)
            The path's next pixel, or -1 where it ends.
        """
        gains = gains.astype(np.float64).ravel()
        scores, successors = gains.copy(), np.full(len(gains), -1)
        _propagate_scores(self.pixels, self.parents, gains, scores, successors)
        return scores, successors


def build_path_tree(costs: np.ndarray, sources: np.ndarray, target: int = -1) -> PathTree:
    """Run Dijkstra's algorithm; a step costs its length times the mean of its two pixels' `costs`.

    Parameters
    ----------
    costs : ndarray of shape (height, width)
        Positive; infinite where a pixel is impassable.
    sources : ndarray of int, shape (n_sources,)
        Distinct pixels.
    target : int
        A pixel at which the search stops. By default, it reaches all that it can.

    Returns
    -------
    PathTree
    """
    costs = np.ascontiguousarray(costs, np.float64)
    totals, parents = np.full(costs.size, np.inf), np.full(costs.size, -1)
    heap, positions, pixels = np.full((3, costs.size), -1)
    totals[sources], heap[: len(sources)], positions[sources] = 0, sources, range(len(sources))
    count = _run_dijkstra(costs, target, totals, parents, heap, len(sources), positions, pixels)
    return PathTree(pixels[:count], parents)


def find_shortest_path(costs: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Find the cheapest path between two pixels.

    Parameters
    ----------
    costs : ndarray of shape (height, width)
        Positive and finite.
    start, end : ndarray of int, shape (2,)
        Row and column.

    Returns
    -------
    ndarray of int, shape (n_pixels, 2)
        Rows and columns, from `start` to `end`.
    """
    source, target = np.ravel_multi_index(np.transpose([start, end]), costs.shape)
    parents, path = build_path_tree(costs, np.array([source]), target).parents, [target]
    while parents[path[-1]] >= 0:
        path.append(parents[path[-1]])
    return np.transpose(np.unravel_index(path[::-1], costs.shape))


@kernel
def _run_dijkstra(
    costs: np.ndarray,
    target: int,
    totals: np.ndarray,
    parents: np.ndarray,
    heap: np.ndarray,
    size: int,
    positions: np.ndarray,
    pixels: np.ndarray,
) -> int:
    """Fill `totals`, `parents` and `pixels`, and return the number of pixels reached.

    `heap[:size]` is a binary heap of pixels by `totals`, and `positions` has their indices in it.
    """
    height, width = costs.shape
    for count in range(len(pixels)):
        if not size or (count and pixels[count - 1] == target):
            return count
        pixel = pixels[count] = heap[0]
        size -= 1
        _sift_down(heap, positions, totals, size)
        row, column = pixel // width, pixel % width
        for direction in range(len(_OFFSETS)):
            y, x = row + _OFFSETS[direction, 0], column + _OFFSETS[direction, 1]
            if not (0 <= y < height and 0 <= x < width):
                continue
            neighbor = y * width + x
            total = totals[pixel] + _HALF_LENGTHS[direction] * (costs[row, column] + costs[y, x])
            if total < totals[neighbor]:
                totals[neighbor], parents[neighbor] = total, pixel
                if positions[neighbor] < 0:
                    positions[neighbor] = size
                    size += 1
                _sift_up(heap, positions, totals, neighbor)
    return len(pixels)


@inlined
def _sift_down(heap: np.ndarray, positions: np.ndarray, totals: np.ndarray, size: int) -> None:
    """Replace the root of the heap by `heap[size]`, its former last pixel."""
    pixel, index = heap[size], 0
    for _ in range(size):
        child = 2 * index + 1
        if child >= size:
            break
        child += totals[heap[child + 1]] < totals[heap[child]]
        if totals[heap[child]] >= totals[pixel]:
            break
        heap[index], positions[heap[child]] = heap[child], index
        index = child
    heap[index], positions[pixel] = pixel, index


@inlined
def _sift_up(heap: np.ndarray, positions: np.ndarray, totals: np.ndarray, pixel: int) -> None:
    """Move `pixel` towards the root of the heap, after its total has decreased."""
    index = positions[pixel]
    for _ in range(len(heap)):
        above = (index - 1) >> 1
        if not index or totals[heap[above]] <= totals[pixel]:
            break
        heap[index], positions[heap[above]] = heap[above], index
        index = above
    heap[index], positions[pixel] = pixel, index


@kernel
def _propagate_scores(
    pixels: np.ndarray,
    parents: np.ndarray,
    gains: np.ndarray,
    scores: np.ndarray,
    successors: np.ndarray,
) -> None:
    """In order of decreasing path cost, offer each pixel's best score to its parent."""
    for index in range(len(pixels) - 1, -1, -1):
        pixel = pixels[index]
        parent = parents[pixel]
        if parent >= 0 and gains[parent] + scores[pixel] > scores[parent]:
            scores[parent], successors[parent] = gains[parent] + scores[pixel], pixel
