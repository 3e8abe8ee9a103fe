"""Leaf outlines, their inner-distance shape contexts, and matching (Ling and Jacobs 2007).

The shape context of an outline point is a histogram of the other points, by the length and the
initial direction of the shortest path to each that stays inside the shape. Bending a petiole or a
lobe moves points a long way but hardly changes those paths.

Matching pairs the points of two outlines in cyclic order. A pair costs the chi-squared distance
of its histograms, an unpaired point costs `SKIP_COST`, and dynamic programming finds the minimum.
Ling and Jacobs try a few starting points. This module tries all 128, one in each SIMD lane, which
makes the cost symmetric and independent of where an outline starts.

Two reformulations make that fast. Histograms sum to one, so `sum((a - b)**2 / (a + b))` equals
`2 - sum(4ab / (a + b))`; empty bins add nothing to this sum, and its terms come from a lookup
table of integer counts. And instead of minimising the cost, the kernel maximises the *score*: the
cost of pairing no points minus the actual cost, in 16-bit fixed point.
"""

from typing import Any, NamedTuple

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.sparse.csgraph import floyd_warshall

from leafkit.features._kernels import simd
from leafkit.features._kernels.simd import (
    WIDE,
    inlined,
    kernel,
    load_vector,
    make_zero_vector,
    store_vector,
)

N_POINTS, N_DISTANCES, N_ANGLES = 128, 8, 12
N_BINS = N_DISTANCES * N_ANGLES
SKIP_COST = 0.6

_DISTANCE_BASE = 1.5  # the ratio between the widths of consecutive distance bins
_EPSILON = 1e-10  # a smaller area, on an outline of size 1, is rounding error
_LINE_WIDTH, _SUBPIXEL_BITS = 2, 4  # of the line that OpenCV draws
#: The angle bin of each 15-degree sector. The two sectors just outside the outline count as inside.
_ANGLE_BINS = np.arange(2 * N_ANGLES) // 2
_ANGLE_BINS[[-1, N_ANGLES]] = 0, N_ANGLES // 2 - 1

_COST_SCALE = 425  # a cost of 1 in fixed point: the most at which 128 perfect pairs fit in 16 bits
_FRACTION_BITS = 6  # the extra precision of the table's terms, so that only their sum is rounded
_MIN_SIMILARITY = round((2 - 2 * SKIP_COST) * _COST_SCALE)  # below it, skipping costs less
_MAX_COST = round(2 * SKIP_COST * _COST_SCALE) * N_POINTS
_LANES = max(16, WIDE // 2)
_COUNTS = np.arange(N_POINTS)
_TERMS = np.outer(_COUNTS, _COUNTS) / np.add.outer(_COUNTS, _COUNTS).clip(1) / (N_POINTS - 1)
#: `4ab / (a + b)` for each pair of bin counts, in fixed point.
_FIXED_POINT_TERMS = np.rint(4 * _TERMS * (_COST_SCALE << _FRACTION_BITS)).astype(np.uint16)

# Unsigned integer operations; the operators of `simd` are floating-point.
_add_uint = simd.make_lanewise(lambda builder, a, b: builder.add(a, b))
_subtract_uint = simd.make_lanewise(lambda builder, a, b: builder.sub(a, b))
_shift_right = simd.make_lanewise(lambda builder, a, b: builder.lshr(a, b))
_max_uint = simd.make_lanewise(lambda ir, a, b: ir.select(ir.icmp_unsigned(">", a, b), a, b))


class InnerPaths(NamedTuple):
    """The shortest paths inside an outline, from the point of each row to that of each column.

    Attributes
    ----------
    lengths : ndarray of shape (n_points, n_points)
    first_steps : int ndarray of shape (n_points, n_points)
        The index of the point that follows the start of each path.
    """

    lengths: np.ndarray
    first_steps: np.ndarray

    def trace_path(self, start: int, end: int) -> list[int]:
        """List the points on one path.

        Parameters
        ----------
        start, end : int
            Point indices.

        Returns
        -------
        list of int
            Point indices, including both ends.
        """
        path = [start]
        while path[-1] != end:
            path.append(int(self.first_steps[path[-1], end]))
        return path


class Match(NamedTuple):
    """The minimum-cost pairing of two outlines.

    Attributes
    ----------
    cost : float
    pairs : int ndarray of shape (n_pairs, 2)
        The index of a point on the first outline, and of its match on the second.
    """

    cost: float
    pairs: np.ndarray


def trace_outline(mask: np.ndarray) -> np.ndarray:
    """Trace the outer boundary of the largest connected component, clockwise on the screen.

    Parameters
    ----------
    mask : bool ndarray of shape (height, width)
        The leaf. An empty mask, like a full one, has the outline of the frame.

    Returns
    -------
    ndarray of shape (n_points, 2)
        Coordinates x, y, about half a pixel apart.
    """
    mask = np.asarray(mask, bool)
    if mask.ndim != 2 or not mask.size:
        raise ValueError(f"mask must have a height and a width; got shape {mask.shape}")
    foreground = (mask if mask.any() else ~mask).astype(np.uint8)
    # OpenCV joins pixel centres. Upsampling gives a one-pixel petiole two distinct sides.
    upsampled = cv2.resize(foreground, None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    contours, _ = cv2.findContours(upsampled, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    return max(contours, key=cv2.contourArea)[::-1, 0] / 2 - 0.25


def sample_outline_points(mask: np.ndarray) -> np.ndarray:
    """Sample 128 evenly spaced points along the outline.

    The outline is first smoothed over a quarter of the spacing, since the pixel staircase would
    lengthen oblique margins. The first point is the farthest from the centroid, so the sampling
    is invariant to rotation and scale.

    Parameters
    ----------
    mask : bool ndarray of shape (height, width)
        The leaf, as in `trace_outline`.

    Returns
    -------
    ndarray of shape (128, 2)
        Coordinates x, y.
    """
    outline = trace_outline(mask)
    outline = gaussian_filter1d(outline, len(outline) / N_POINTS / 4, axis=0, mode="wrap")
    steps = np.linalg.norm(np.roll(outline, -1, axis=0) - outline, axis=1)
    arc_lengths, perimeter = np.cumsum(steps) - steps, steps.sum()
    centroid = np.average(outline, axis=0, weights=steps)
    start = arc_lengths[np.linalg.norm(outline - centroid, axis=1).argmax()]
    samples = start + np.linspace(0, perimeter, N_POINTS, endpoint=False)
    return np.stack([np.interp(samples, arc_lengths, c, period=perimeter) for c in outline.T], 1)


def draw_outline(mask: np.ndarray) -> np.ndarray:
    """Draw the smoothed outline as a black line, two pixels wide, on white.

    Parameters
    ----------
    mask : bool ndarray of shape (height, width)
        The leaf, as in `trace_outline`.

    Returns
    -------
    float32 ndarray of shape (height, width)
        Values in [0, 1].
    """
    outline = gaussian_filter1d(trace_outline(mask), sigma=2, axis=0, mode="wrap")
    image = np.full(np.shape(mask), 255, np.uint8)
    line = np.rint(outline * 2**_SUBPIXEL_BITS).astype(np.int32)
    cv2.polylines(image, [line], True, (0,), _LINE_WIDTH, cv2.LINE_AA, _SUBPIXEL_BITS)
    return image * np.float32(1 / 255)


def compute_inner_paths(points: np.ndarray) -> InnerPaths:
    """Find the shortest paths between all vertices of a polygon that stay inside it.

    Parameters
    ----------
    points : ndarray of shape (n_points, 2)
        The vertices, clockwise on the screen.

    Returns
    -------
    InnerPaths
    """
    points = np.asarray(points, np.float64)
    size = np.ptp(points, axis=0).max()
    normalized = np.ascontiguousarray(points - points.mean(axis=0)) / size
    is_visible = np.zeros((len(points), len(points)), bool)
    _mark_visible_pairs(normalized, is_visible)
    # SciPy reads a length near zero as no edge, and points can coincide.
    graph = np.linalg.norm(normalized[:, None] - normalized, axis=2).clip(1e-7) * is_visible
    lengths, predecessors = floyd_warshall(graph, directed=False, return_predecessors=True)
    np.fill_diagonal(predecessors, np.arange(len(points)))
    return InnerPaths(lengths * size, predecessors.T)


def compute_shape_context(points: np.ndarray, *, inner: bool = True) -> np.ndarray:
    """Compute, for each point, a log-polar histogram of the other points.

    Distances are relative to their mean. Angles are measured from the tangent towards the
    interior. A path along the margin lies on a bin edge, where noise would change its bin, so up
    to 15 degrees outside the outline counts as inside.

    Parameters
    ----------
    points : ndarray of shape (n_points, 2)
        The outline, as from `sample_outline_points`.
    inner : bool
        If False, paths are straight lines: the Euclidean shape context.

    Returns
    -------
    float32 ndarray of shape (n_points, 96)
        Rows sum to one. The column is `12 * distance_bin + angle_bin`.
    """
    positions, n = np.asarray(points, np.float64) @ np.array([1, 1j]), len(points)
    if inner:
        lengths, first_steps = compute_inner_paths(points)
        directions = positions[first_steps] - positions[:, None]
    else:
        directions = positions - positions[:, None]
        lengths = np.abs(directions)
    relative_lengths = lengths * (lengths.size - n) / lengths.sum()
    scale = _DISTANCE_BASE ** (0.75 * N_DISTANCES) - 1  # the mean is at 3/4 of the bins
    log_lengths = np.log1p(scale * relative_lengths) / np.log(_DISTANCE_BASE)
    tangents = np.roll(positions, -1) - np.roll(positions, 1)
    turns = np.angle(directions * tangents.conj()[:, None]) / (2 * np.pi)
    angle_bins = _ANGLE_BINS[np.floor(turns * 2 * N_ANGLES).astype(int)]
    bins = (log_lengths.astype(int).clip(1, N_DISTANCES) - 1) * N_ANGLES + angle_bins
    flat_bins = (bins + N_BINS * np.arange(n)[:, None])[~np.eye(n, dtype=bool)]
    counts = np.bincount(flat_bins, minlength=n * N_BINS)
    return (counts.reshape(n, N_BINS) / (n - 1)).astype(np.float32)


def compute_matching_costs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compute the matching cost of every pair of outlines.

    Parameters
    ----------
    first, second : ndarray of shape (n_outlines, 128, 96) or (n_outlines, 12288)
        Shape contexts. Passing the same object twice halves the work.

    Returns
    -------
    float32 ndarray of shape (len(first), len(second))
        Costs from 0 to 153.6. They are within 0.2 of exact arithmetic, and typically within 0.02.
    """
    matcher, is_symmetric = _Matcher(second), first is second
    scores = np.zeros((len(first), len(second)), np.uint16)
    for i, counts in enumerate(_convert_to_counts(first)):
        scores[i] = matcher.compute_scores(counts, i if is_symmetric else 0).max(axis=1)
    if is_symmetric:
        scores = np.maximum(scores, scores.T)
    return (_MAX_COST - scores) / np.float32(_COST_SCALE)


def match_shapes(first: np.ndarray, second: np.ndarray) -> Match:
    """Find the minimum-cost pairing of the points of two outlines.

    Parameters
    ----------
    first, second : ndarray of shape (128, 96)
        Shape contexts.

    Returns
    -------
    Match
    """
    matcher = _Matcher(first[None])
    start = int(matcher.compute_scores(_convert_to_counts(second[None])[0]).argmax())
    # The kernel keeps no table to backtrack through, so fill one for the best start.
    scores = np.zeros((N_POINTS + 1, N_POINTS + 1), int)
    for i, row in enumerate(matcher.gains[:, start : start + N_POINTS]):
        scores[i + 1, 1:] = np.maximum.accumulate(np.maximum(scores[i, 1:], scores[i, :-1] + row))
    pairs, i, j = [], N_POINTS, N_POINTS
    while scores[i, j]:
        if scores[i, j] == scores[i - 1, j]:
            i -= 1
        elif scores[i, j] == scores[i, j - 1]:
            j -= 1
        else:
            i, j = i - 1, j - 1
            pairs.append((i, (j + start) % N_POINTS))
    cost = (_MAX_COST - int(scores[-1, -1])) / _COST_SCALE
    return Match(cost, np.array(pairs[::-1], int).reshape(-1, 2))


@inlined
def _get_side(points: np.ndarray, a: int, b: int, c: int) -> int:
    """Return the side of the line `a`-`b` on which `c` lies: 1 inside, 0 on it, -1 outside."""
    x, y = points[a, 0], points[a, 1]
    area = (points[b, 0] - x) * (points[c, 1] - y) - (points[b, 1] - y) * (points[c, 0] - x)
    return int(area > _EPSILON) - int(area < -_EPSILON)


@inlined
def _is_inward(points: np.ndarray, a: int, b: int) -> bool:
    """Return whether the segment from vertex `a` to `b` starts in the polygon's interior."""
    before, after = (a - 1) % len(points), (a + 1) % len(points)
    first, second = _get_side(points, before, a, b) > 0, _get_side(points, a, after, b) > 0
    is_convex = _get_side(points, before, a, after) >= 0
    return (first and second) if is_convex else (first or second)


@inlined
def _has_crossing(points: np.ndarray, a: int, b: int) -> bool:
    """Return whether the segment `a`-`b` meets an edge `j`-`i`.

    Touching a vertex counts, since the path through that vertex is equally short.
    """
    j = len(points) - 1
    previous_side = _get_side(points, a, b, j)
    for i in range(len(points)):
        side = _get_side(points, a, b, i)
        straddles = side != previous_side and i != a and i != b and j != a and j != b
        if straddles and _get_side(points, j, i, a) != _get_side(points, j, i, b):
            return True
        j, previous_side = i, side
    return False


@kernel
def _mark_visible_pairs(points: np.ndarray, is_visible: np.ndarray) -> None:
    """Mark adjacent vertices, and the pairs whose segment stays inside the polygon."""
    for a in range(len(points)):
        is_visible[a, (a + 1) % len(points)] = True
        for b in range(a + 2, len(points)):
            if _is_inward(points, a, b) and _is_inward(points, b, a):
                is_visible[a, b] = not _has_crossing(points, a, b)


def _convert_to_counts(contexts: np.ndarray) -> np.ndarray:
    """Return uint8 (n, 128, 96) bin counts. The kernels check no bounds, so this validates."""
    counts = np.empty((len(contexts) * N_POINTS, N_BINS), np.uint8)
    values = np.ascontiguousarray(contexts, np.float32)
    if values.size != counts.size or not _round_histograms(values.reshape(-1, N_BINS), counts):
        raise ValueError(f"matching needs shape contexts of {N_POINTS} points and {N_BINS} bins")
    return counts.reshape(-1, N_POINTS, N_BINS)


class _Matcher:
    """Reference outlines in a sparse form, to be matched with one query outline at a time.

    `entries` lists `96 * count + bin` for each non-empty bin, and `indptr` delimits the histograms
    in it, as in a CSR matrix. `table[entry, j]` is the term that `entry` adds to the similarity
    with point `j` of the query. `gains[i, j]` is the score of pairing point `i` of the last
    reference with point `j % 128` of the query.
    """

    def __init__(self, contexts: np.ndarray) -> None:
        counts = _convert_to_counts(contexts).reshape(-1, N_BINS)
        self.entries = np.empty(np.count_nonzero(counts) + 1, np.uint16)
        self.indptr = np.zeros(len(counts) + 1, np.int64)
        self.is_used = np.zeros((int(counts.max(initial=0)) + 1) * N_BINS, bool)
        _list_entries(counts, self.entries, self.indptr, self.is_used)
        size = len(self.is_used) * N_POINTS
        buffer = np.empty(size + simd.CACHE_LINE_BYTES, np.uint16)
        start = -buffer.ctypes.data % simd.CACHE_LINE_BYTES // buffer.itemsize
        self.table = buffer[start : start + size].reshape(-1, N_POINTS)
        self.gains = simd.allocate_padded(N_POINTS, 2 * N_POINTS, np.uint16)
        self.previous_row = simd.allocate_padded(1, N_POINTS * _LANES, np.uint16)

    def compute_scores(self, counts: np.ndarray, first: int = 0) -> np.ndarray:
        """Return the (n_references, 128) scores from each start; 0 before the reference `first`."""
        scores = np.zeros((len(self.indptr) // N_POINTS, N_POINTS), np.uint16)
        _fill_table(np.ascontiguousarray(counts.T), self.is_used, _FIXED_POINT_TERMS, self.table)
        buffers = self.table, self.gains, self.previous_row
        _match_references(self.entries, self.indptr, buffers, first, scores)
        return scores


@kernel
def _round_histograms(histograms: np.ndarray, counts: np.ndarray) -> bool:
    """Fill `counts`. Return whether every histogram consists of integer counts that sum to 127."""
    for i in range(len(counts)):
        total, error_count = 0, 0
        for k in range(N_BINS):
            value = histograms[i, k] * np.float32(N_POINTS - 1)
            counts[i, k] = count = np.int32(value + np.float32(0.5)) & (N_POINTS - 1)
            total += int(count)
            error_count += not abs(value - np.float32(count)) < np.float32(0.1)
        if error_count or total != N_POINTS - 1:
            return False
    return True


@kernel
def _list_entries(
    counts: np.ndarray, entries: np.ndarray, indptr: np.ndarray, is_used: np.ndarray
) -> None:
    """Fill the sparse form of `counts`. `entries` has a spare element, to avoid a branch."""
    n = np.uint64(0)
    for i in range(len(counts)):
        for k in range(N_BINS):
            entries[n] = N_BINS * counts[i, k] + k
            n += np.uint64(counts[i, k] > 0)
        indptr[i + 1] = n
    for entry in entries[:-1]:
        is_used[entry] = True


@kernel
def _fill_table(query: np.ndarray, is_used: np.ndarray, terms: np.ndarray, out: np.ndarray) -> None:
    """Fill `_Matcher.table` for a `query` of (96, 128) counts."""
    for entry in range(len(is_used)):
        if is_used[entry]:
            count, k = divmod(entry, N_BINS)
            for j in range(N_POINTS):
                out[entry, j] = terms[count, query[k, j]]


@inlined
def _compute_cell(diagonal: Any, above: Any, left: Any, gains: np.ndarray, i: int, j: int) -> Any:
    """Return the best score of skipping point `j`, skipping point `i`, or pairing them."""
    return _max_uint(
        left, _max_uint(above, _add_uint(diagonal, load_vector(gains, (i, j), _LANES)))
    )


@kernel
def _match_references(
    entries: np.ndarray, indptr: np.ndarray, buffers: tuple, first: int, scores: np.ndarray
) -> None:
    """Fill `scores[first:]` by dynamic programming, with one starting point in each lane."""
    table, gains, previous_row = buffers
    zero: Any = make_zero_vector(table, _LANES)  # type: ignore[call-arg]
    for outline in range(first, len(scores)):
        # Each row of `gains` is stored twice, so that a load at any start needs no wrap-around.
        for i in range(N_POINTS):
            total = _add_uint(make_zero_vector(table, N_POINTS), 1 << (_FRACTION_BITS - 1))
            for n in range(indptr[outline * N_POINTS + i], indptr[outline * N_POINTS + i + 1]):
                total = _add_uint(total, load_vector(table, (entries[np.uint64(n)], 0), N_POINTS))
            similarity = _shift_right(total, _FRACTION_BITS)
            gain = _subtract_uint(_max_uint(similarity, _MIN_SIMILARITY), _MIN_SIMILARITY)
            store_vector(gains, (i, 0), gain)
            store_vector(gains, (i, N_POINTS), gain)
        # Four rows of the recurrence, `a` to `d`, advance together in registers.
        for start in range(0, N_POINTS, _LANES):
            for j in range(N_POINTS):
                store_vector(previous_row, (0, j * _LANES), zero)
            for i in range(0, N_POINTS, 4):
                top = a = b = c = d = zero
                for j in range(N_POINTS):
                    new_top = load_vector(previous_row, (0, j * _LANES), _LANES)
                    new_a = _compute_cell(top, new_top, a, gains, i, start + j)
                    new_b = _compute_cell(a, new_a, b, gains, i + 1, start + j)
                    new_c = _compute_cell(b, new_b, c, gains, i + 2, start + j)
                    d = _compute_cell(c, new_c, d, gains, i + 3, start + j)
                    top, a, b, c = new_top, new_a, new_b, new_c
                    store_vector(previous_row, (0, j * _LANES), d)
            store_vector(scores, (outline, start), d)
