"""The venation of a synthetic leaf.

Primary and secondary veins are parametric curves. Each minor vein then grows from a random seed
point to two older veins, coarse orders first, and the network is smoothed. Growth uses a fixed
grid, so the result is independent of the image size.
"""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from leafkit._jit import jit
from leafkit.data.synthetic.outline import Blade, sample_noise
from leafkit.data.synthetic.strokes import make_strokes
from leafkit.data.synthetic.taxa import Traits, scale_trait

_T = np.linspace(0, 1, 28)  # the curve parameter of a secondary vein, from the primary outwards
# Upper bounds of `Traits.looping` for secondaries that fork, that reach the margin, and that curve
# towards the apex. Above the last, they join in loops (brochidodromous).
_MAX_CLADODROMOUS, _MAX_CRASPEDODROMOUS, _MAX_EUCAMPTODROMOUS = 0.15, 0.35, 0.55
_MIN_ACRODROMOUS, _MIN_PERCURRENT = 0.86, 0.5  # trait values

_GRID_SIZE = 640  # cells per midvein length
_EDGE_LENGTH, _MAX_TERTIARY_LENGTH = 4.0, 80  # in cells
_EMPTY, _OUTSIDE = -1, -2  # any other cell holds the index of the nearest node of its vein
_RAYS = np.exp(2j * np.pi * np.arange(12) / 12)
_CLEARANCE, _WIDTH, _INK, _FREE_END_PROBABILITY = range(4)  # columns of the table of vein orders
_SMOOTHING_STEPS, _SMOOTHING_RATE = 4, 0.6


class Veins(NamedTuple):
    """Polylines of shape (n_veins, n_points), with a width and ink that broadcast to the points."""

    points: np.ndarray
    width: np.ndarray | float
    ink: np.ndarray | float


def make_major_veins(
    blade: Blade, traits: Traits, rng: np.random.Generator
) -> tuple[list[Veins], np.ndarray]:
    """Make the primary and secondary veins of one blade.

    Parameters
    ----------
    blade : Blade
    traits : Traits
    rng : numpy.random.Generator

    Returns
    -------
    veins : list of Veins
    tertiaries : complex ndarray of shape (2, n_tertiaries)
        Pairs of points on adjacent secondaries, to be joined by percurrent tertiary veins.
    """
    positions = np.linspace(0, 0.995, 100)[None]
    base_width = abs(blade.tip) ** 1.5 * scale_trait(traits.midvein_width, 0.009, 0.021)
    veins, tertiaries = [Veins(blade.tip * positions, base_width * (1.08 - positions), 0.9)], []
    for side in (-1, 1):
        secondaries = _make_secondaries(blade, side, traits, rng)
        for vein in (secondaries, *_generate_branches(secondaries, blade, side, traits)):
            veins.append(vein._replace(points=blade.transform_points(vein.points, side)))
        if traits.percurrent_tertiaries >= _MIN_PERCURRENT:
            ends = _sample_tertiaries(secondaries.points, traits, rng)
            tertiaries.append(blade.transform_points(ends, side))
    return veins, np.hstack([np.empty((2, 0), complex), *tertiaries])


def grow_minor_veins(
    margin: np.ndarray,
    major: list[Veins],
    tertiaries: np.ndarray,
    traits: Traits,
    rng: np.random.Generator,
) -> np.ndarray:
    """Grow four orders of minor veins, from tertiaries to veinlets.

    Parameters
    ----------
    margin : complex ndarray of shape (n_points,)
    major : list of Veins
        The existing veins, including the marginal vein.
    tertiaries : complex ndarray of shape (2, n_tertiaries)
        From `make_major_veins`.
    traits : Traits
    rng : numpy.random.Generator

    Returns
    -------
    structured ndarray of shape (n_strokes,)
    """
    orders = np.column_stack(
        [
            scale_trait(traits.areole_size, 0.0036, 0.0066) * np.array([3.6, 1.9, 1, 0.62]),
            scale_trait(traits.veinlet_width, 0.7, 1.3) * np.array([23e-4, 16e-4, 12e-4, 9e-4]),
            [0.7, 0.6, 0.5, 0.42],
            [0, 0, 0.3 * traits.free_veinlets, scale_trait(traits.free_veinlets, 0.4, 1)],
        ]
    )
    origin = complex(margin.real.min(), margin.imag.min()) - (3 + 3j) / _GRID_SIZE
    outline = ((margin - origin) * _GRID_SIZE).view(float).reshape(-1, 2).astype(np.int32)
    width, height = outline.max(axis=0) + 4
    grid = np.full((height, width), _OUTSIDE, np.int32)
    cv2.fillPoly(grid, [outline], (_EMPTY,))

    seeds = [(tertiaries.mean(axis=0) - origin) * _GRID_SIZE]
    for clearance in orders[:, _CLEARANCE] * _GRID_SIZE:
        count = int(0.45 * width * height / clearance**2)
        seeds.append((rng.random((count, 2)) * (width, height)).view(complex).ravel())
    seed_orders = np.repeat([0, *range(len(orders))], [len(group) for group in seeds])
    pairs = [(vein.points[:, :-1].ravel(), vein.points[:, 1:].ravel()) for vein in major]
    segments = (np.hstack(pairs) - origin) * _GRID_SIZE
    angles = np.angle(tertiaries[1] - tertiaries[0])
    nodes, edges = _grow_graph(grid, segments, np.hstack(seeds), seed_orders, angles, orders, rng)
    start, end = (nodes / _GRID_SIZE + origin)[edges[:, :2].T]
    return make_strokes(start, end, orders[edges[:, 2], _WIDTH], orders[edges[:, 2], _INK])


def _make_secondaries(blade: Blade, side: int, traits: Traits, rng: np.random.Generator) -> Veins:
    """Return the secondary veins of one `side`, with points as `offset + 1j * position`."""
    count = round(abs(blade.tip) * 5.5 * (1.6 if traits.is_palmate else 3.2) ** traits.vein_count)
    start = (np.arange(count) + rng.uniform(0.25, 0.75, count)) / count * 0.92
    rise = scale_trait(traits.vein_angle, 0.08, 0.3) * scale_trait(traits.width, 0.75, 1.2)
    if blade.lobes:  # one vein to the tip of each lobe
        count, rise = len(blade.lobes), 0.06
        start = blade.lobes - rise * (1 - np.array(blade.lobes)) ** 0.7
    elif traits.is_palmate:
        start, rise = 0.15 + 0.82 * start, 0.6 * rise
    start = start[:, None]
    if blade.lobes or traits.looping < _MAX_CRASPEDODROMOUS:
        x, y = 1.01 * _T, 0.75 * _T + 0.25 * _T**2
    elif traits.looping < _MAX_EUCAMPTODROMOUS:
        x, y = 0.9 * np.sin(_T * np.pi / 2), 0.9 * _T + 0.4 * _T**4
    else:
        x, y = 0.8 * np.sin(_T * 1.1) / np.sin(1.1), 0.65 * _T + 0.2 * _T**3
    noise = sample_noise(rng, (np.arange(count)[:, None] + _T) / count, 6 * count) * np.sqrt(_T)
    positions = start + rise * y * (1 - start) ** 0.7 + 0.004 * noise
    extent = blade.compute_extent(positions, side)
    extent = extent[:, -1:] if blade.lobes else 0.6 * extent[:, -1:] + 0.4 * extent
    width = scale_trait(traits.vein_width, 36e-4, 66e-4) * (7 / count) ** 0.3 * (1.15 - 0.6 * start)
    return Veins(x * extent + 1j * positions, width * (1 - 0.48 * _T), 0.82)


def _generate_branches(veins: Veins, blade: Blade, side: int, traits: Traits) -> Iterator[Veins]:
    """Yield a basal vein (acrodromous), and the forks or loops of the secondary `veins`."""
    if blade.lobes:
        return
    points, width = veins.points, np.asarray(veins.width)[:, :1]
    if traits.basal_veins > _MIN_ACRODROMOUS and not traits.is_palmate:
        y = np.linspace(0, 0.96, 80)[None]
        x = 0.68 * np.minimum(y / 0.1, 1) ** 0.4 * blade.compute_extent(y, side)
        yield Veins(x + 1j * y, 1.8 * width[0] * (1.1 - 0.8 * y), 0.85)
    if traits.looping < _MAX_CLADODROMOUS:
        for index, deflection in ((11, -0.5), (18, 0.4)):
            fork = points[:, index, None] + _T * (points[:, -1:] - points[:, index, None])
            fork += 1j * deflection / len(points) * _T**0.7
            yield Veins(fork, width * (0.6 - 0.3 * _T), 0.75)
    elif traits.looping >= _MAX_EUCAMPTODROMOUS:  # a quadratic Bézier curve to the next secondary
        start, end = points[:-1, -1:], points[1:, -5:-4]
        control = start + 0.12 * start.real + 0.65j * (end - start).imag
        loops = (1 - _T) ** 2 * start + 2 * _T * (1 - _T) * control + _T**2 * end
        yield Veins(loops, width[:-1] * (0.55 - 0.1 * _T), 0.78)


def _sample_tertiaries(veins: np.ndarray, traits: Traits, rng: np.random.Generator) -> np.ndarray:
    """Return point pairs of shape (2, n_tertiaries) on each secondary vein and the next."""
    columns = np.arange(6, len(_T) - 2, 3 if traits.percurrent_tertiaries > 0.8 else 4)
    columns = columns + rng.integers(2, size=(len(veins) - 1, 1))
    lag = min(30 // len(veins), 5)  # keeps tertiaries about perpendicular to the secondaries
    rows = np.arange(len(veins) - 1)[:, None]
    return np.stack([veins[rows, columns].ravel(), veins[rows + 1, columns - lag].ravel()])


@jit(nogil=True)
def _grow_graph(
    grid: np.ndarray,
    segments: np.ndarray,
    seeds: np.ndarray,
    seed_orders: np.ndarray,
    angles: np.ndarray,
    orders: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the complex nodes, and the edges as rows of (node index, node index, vein order).

    `segments`, of shape (2, n_segments), are the major veins. The first `len(angles)` of `seeds`
    grow in those directions; the others grow to the nearest veins.
    """
    capacity = grid.size // 2
    nodes, edges = np.empty(capacity, np.complex128), np.empty((capacity, 3), np.int32)
    node_count = edge_count = 0
    for start, end in segments.T:
        step_count = int(_compute_length(end - start) / 2) + 1
        step = (end - start) * (1 / step_count)
        for k in range(step_count):
            nodes[node_count] = point = start + k * step
            _rasterize_edge(grid, point, point + step, node_count, node_count)
            node_count += 1
    fixed_count, max_count = node_count, capacity - 4 * _GRID_SIZE

    for index, seed in enumerate(seeds):
        if _get_cell(grid, seed) != _EMPTY or max(node_count, edge_count) > max_count:
            continue
        order = seed_orders[index]
        clearance = orders[order, _CLEARANCE] * _GRID_SIZE
        if index < len(angles):
            direction = np.exp(1j * (angles[index] + 0.1 * rng.standard_normal()))
            near = _cast_ray(grid, seed, direction, _MAX_TERTIARY_LENGTH)[1]
            far = _cast_ray(grid, seed, -direction, _MAX_TERTIARY_LENGTH)[1]
        elif _has_vein_within(grid, seed, int(0.9 * clearance + 0.3)):
            continue
        else:
            near, far = _find_anchors(grid, seed, clearance)
        if near < 0:
            continue
        if far >= 0 and rng.random() < orders[order, _FREE_END_PROBABILITY]:
            far = _EMPTY
        seed_node, nodes[node_count] = node_count, seed
        node_count += 1
        for anchor in (near, far):
            if anchor < 0:
                continue
            offset, previous = nodes[anchor] - seed, seed_node
            step_count = int(_compute_length(offset) / _EDGE_LENGTH) + 1
            for k in range(1, step_count + 1):
                node = anchor if k == step_count else node_count
                if node != anchor:
                    nodes[node] = seed + offset * (1 / step_count) * complex(k, rng.random() - 0.5)
                    node_count += 1
                edges[edge_count] = previous, node, order
                edge_count += 1
                _rasterize_edge(grid, nodes[previous], nodes[node], previous, node)
                previous = node

    nodes, edges = nodes[:node_count], edges[:edge_count]
    _smooth_graph(nodes, fixed_count, edges, orders[:, _WIDTH] ** 1.5)
    return nodes, edges


@jit(nogil=True)
def _compute_length(z: complex) -> float:
    """Return `abs(z)`, without its slow guard against overflow."""
    return np.sqrt(z.real * z.real + z.imag * z.imag)


@jit(nogil=True)
def _get_cell(grid: np.ndarray, point: complex) -> int:
    row, column, (height, width) = int(point.imag), int(point.real), grid.shape
    return grid[row, column] if 0 <= row < height and 0 <= column < width else _OUTSIDE


@jit(nogil=True)
def _rasterize_edge(grid: np.ndarray, start: complex, end: complex, first: int, last: int) -> None:
    """Write node indices `first` and `last` along a 4-connected line, which no ray can cross."""
    count = int(_compute_length(end - start)) + 1
    step, previous_row = (end - start) * (1 / count), int(start.imag)
    for k in range(count + 1):
        point = start + k * step
        row, column = int(point.imag), int(point.real)
        if 1 <= row < grid.shape[0] - 1 and 0 <= column < grid.shape[1]:
            grid[row, column] = grid[previous_row, column] = first if 2 * k < count else last
        previous_row = row


@jit(nogil=True)
def _cast_ray(grid: np.ndarray, point: complex, direction: complex, limit: int) -> tuple[int, int]:
    """Return the distance to the first vein in `direction`, and its node (negative if none)."""
    for distance in range(1, limit):
        point += direction
        cell = _get_cell(grid, point)
        if cell != _EMPTY:
            return distance, cell
    return limit, _EMPTY


@jit(nogil=True)
def _has_vein_within(grid: np.ndarray, seed: complex, radius: int) -> bool:
    """Test the square around `seed`. Veins are connected, so its perimeter is sufficient."""
    row, column = int(seed.imag), int(seed.real)
    if not (radius <= row < grid.shape[0] - radius and radius <= column < grid.shape[1] - radius):
        return True
    cell = _EMPTY
    for k in range(-radius, radius + 1):
        cell = max(cell, grid[row - radius, column + k], grid[row + radius, column + k])
        cell = max(cell, grid[row + k, column - radius], grid[row + k, column + radius])
    return cell >= 0


@jit(nogil=True)
def _find_anchors(grid: np.ndarray, seed: complex, clearance: float) -> tuple[int, int]:
    """Return the node nearest to `seed`, and the nearest in about the opposite direction."""
    limit, near, near_ray = int(4 * clearance) + 2, _EMPTY, 0
    for ray in range(0, 5 * len(_RAYS), 5):  # a coprime stride lowers `limit` early
        distance, cell = _cast_ray(grid, seed, _RAYS[ray % len(_RAYS)], limit)
        if cell >= 0:
            limit, near, near_ray = distance, cell, ray
    limit, far = int(7 * clearance) + 2, _EMPTY
    for ray in (near_ray + 6, near_ray + 5, near_ray + 7):
        distance, cell = _cast_ray(grid, seed, _RAYS[ray % len(_RAYS)], limit)
        if cell >= 0:
            limit, far = distance, cell
    return near, far


@jit(nogil=True)
def _smooth_graph(nodes: np.ndarray, n_fixed: int, edges: np.ndarray, weights: np.ndarray) -> None:
    """Apply Laplacian smoothing, with `weights` by vein order, except to fixed and end nodes."""
    weight_sum, degree = np.zeros(len(nodes)), np.zeros(len(nodes), np.int32)
    for index in range(len(edges)):
        for node in (edges[index, 0], edges[index, 1]):
            weight_sum[node] += weights[edges[index, 2]]
            degree[node] += 1
    for _ in range(_SMOOTHING_STEPS):
        forces = np.zeros_like(nodes)
        for index in range(len(edges)):
            force = (nodes[edges[index, 1]] - nodes[edges[index, 0]]) * weights[edges[index, 2]]
            forces[edges[index, 0]] += force
            forces[edges[index, 1]] -= force
        for node in range(n_fixed, len(nodes)):
            if degree[node] > 1:
                nodes[node] += forces[node] * (_SMOOTHING_RATE / weight_sum[node])
