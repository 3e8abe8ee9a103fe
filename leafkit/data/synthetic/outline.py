"""The outline of a synthetic leaf.

Points are complex numbers in midvein lengths: the base is 0 and the apex is 1j. Unnamed
coefficients here and in the sibling modules are shape parameters, chosen for realistic drawings.
"""

from dataclasses import dataclass

import numpy as np

from leafkit.data.synthetic.taxa import Traits, scale_trait

_POSITIONS = (1 - np.cos(np.linspace(0, np.pi, 200))) / 2  # along a primary vein; dense at the ends
_MARGIN_POINT_COUNT = 1400
_MIN_TOOTHED, _MIN_CRENATE, _MIN_FIVE_LOBED, _MIN_CORDATE = 0.55, 0.7, 0.93, 0.6  # trait values


@dataclass(frozen=True)
class Blade:
    """The lamina around one primary vein. A palmate leaf has several, which overlap.

    Attributes
    ----------
    tip : complex
    half_width : ndarray of shape (n_positions,)
        Fraction of the blade's length, at each of `_POSITIONS`.
    border_slopes : (float, float)
        Slopes of the borders with the left and right neighbours; infinite if there is none.
    lobes : tuple of float
        Positions of the tips of pinnate lobes along the primary vein.
    """

    tip: complex
    half_width: np.ndarray
    border_slopes: tuple[float, float] = (np.inf, np.inf)
    lobes: tuple[float, ...] = ()

    def compute_extent(self, positions: np.ndarray, side: int) -> np.ndarray:
        """Return the lamina's width at `positions`, left (`side` -1) or right (1) of the vein."""
        border = self.border_slopes[side > 0] * np.maximum(positions, 1e-9)
        return np.minimum(np.interp(positions, _POSITIONS, self.half_width), border)

    def transform_points(self, points: np.ndarray, side: int) -> np.ndarray:
        """Map `offset + 1j * position` on `side` to leaf coordinates, clipped to the blade."""
        positions = np.clip(points.imag, 0, 0.995)
        offsets = np.minimum(points.real, self.compute_extent(positions, side))
        return self.tip * (positions - 1j * side * offsets)


def make_blades(traits: Traits) -> list[Blade]:
    """Return the blades from right to left: three or five if the leaf is palmate, else one.

    Parameters
    ----------
    traits : Traits

    Returns
    -------
    list of Blade
    """
    exponent = scale_trait(traits.bluntness, 2.0, 1.15)
    widest = scale_trait(traits.widest_position, 0.33, 0.6)
    profile = _POSITIONS ** (exponent * widest) * (1 - _POSITIONS) ** (exponent * (1 - widest))
    profile *= 1 - 0.8 * traits.drip_tip**2 * np.exp(-(((1 - _POSITIONS) / 0.13) ** 2))
    profile *= scale_trait(traits.width, 0.16, 0.33) / profile.max()
    if traits.is_pinnately_lobed:
        count = round(scale_trait(traits.vein_count, 4, 7))
        sinuses = abs(np.cos(np.pi * count * _POSITIONS)) ** 3 * np.sin(np.pi * _POSITIONS) ** 0.5
        profile *= 1.15 - (0.65 - 3 * traits.lobing) * sinuses
        return [Blade(1j, profile, lobes=tuple((np.arange(count) + 0.5) / count))]
    if not traits.is_palmate:
        return [Blade(1j, profile)]
    pair_count = 2 if traits.lobing > _MIN_FIVE_LOBED else 1
    angle = scale_trait(traits.vein_angle, 0.8, 0.62)  # between neighbours, in radians
    slope, half_width = np.tan(angle / 2), 0.5 * profile * (1 + 0.19 / profile.max())
    blades = []
    for index in range(-pair_count, pair_count + 1):
        tip = 1j * np.exp(1j * angle * index) * (1 - 0.2 * abs(index))
        slopes = slope if index < pair_count else np.inf, slope if index > -pair_count else np.inf
        blades.append(Blade(tip, half_width, slopes))
    return blades


def make_margin(blades: list[Blade], traits: Traits, rng: np.random.Generator) -> np.ndarray:
    """Return the closed outline with its teeth, as complex points anticlockwise from the base.

    Parameters
    ----------
    blades : list of Blade
    traits : Traits
    rng : numpy.random.Generator

    Returns
    -------
    complex ndarray of shape (1400,)
    """
    points = np.concatenate([[0], *(_find_exposed_edge(blade, blades) for blade in blades), [0]])
    arc_length = np.concatenate([[0], np.cumsum(abs(np.diff(points)))])
    fraction = np.linspace(0, 1, _MARGIN_POINT_COUNT)
    points = np.interp(fraction * arc_length[-1], arc_length, points)
    tangent = np.roll(points, -6) - np.roll(points, 6)
    tangent /= abs(tangent) + 1e-12
    offset = 0.003 * sample_noise(rng, fraction, 30) * np.sin(np.pi * fraction) ** 0.5
    if traits.teeth > _MIN_TOOTHED:
        height = 1 - abs(2 * fraction - 1)
        pitch = scale_trait(traits.tooth_count, 0.085, 0.028)
        phase = (height * arc_length[-1] / 2 / pitch + 0.3 * sample_noise(rng, fraction, 24)) % 1
        serrate, crenate = np.minimum(phase / 0.8, (1 - phase) / 0.2), np.sin(np.pi * phase)
        tooth = serrate if traits.tooth_shape < _MIN_CRENATE else crenate
        envelope = np.interp(height, [0.12, 0.3, 0.93, 1], [0, 1, 1, 0])
        offset += pitch * (0.45 * traits.teeth - 0.12) * envelope * tooth
    return points - 1j * tangent * offset


def warp_points(points: np.ndarray, traits: Traits, bend: float, asymmetry: float) -> np.ndarray:
    """Give the `points` of a straight, symmetric leaf basal lobes, a `bend` and `asymmetry`.

    Parameters
    ----------
    points : complex ndarray
    traits : Traits
    bend, asymmetry : float

    Returns
    -------
    complex ndarray of the shape of `points`
    """
    x, y = points.real, points.imag
    lobe_depth = 0.6 * max(traits.cordate_base - _MIN_CORDATE, 0)
    basal_shift = lobe_depth * np.tanh(abs(x) / 0.08) * np.exp(-np.maximum(y, 0) / 0.3)
    apical_shift = 0.6 * abs(x) * (1 - 0.6 * y) if traits.is_pinnately_lobed else 0
    return x + asymmetry * abs(x) + bend * y * (1 - y) + 1j * (y - basal_shift + apical_shift)


def sample_noise(rng: np.random.Generator, positions: np.ndarray, knot_count: int) -> np.ndarray:
    """Sample smooth value noise of about unit amplitude at `positions` in [0, 1].

    Parameters
    ----------
    rng : numpy.random.Generator
    positions : ndarray
    knot_count : int

    Returns
    -------
    ndarray of the shape of `positions`
    """
    knots = rng.normal(0, 0.7, knot_count + 2)
    fraction, integer = np.modf(positions * knot_count)
    index, smoothstep = integer.astype(int), fraction * fraction * (3 - 2 * fraction)
    return knots[index] + smoothstep * (knots[index + 1] - knots[index])


def _find_exposed_edge(blade: Blade, blades: list[Blade]) -> np.ndarray:
    """Return the points of the edge of `blade` that lie inside none of the other `blades`."""
    right_edge = _POSITIONS - 1j * blade.half_width
    points = blade.tip * np.concatenate([right_edge, right_edge[::-1].conj()])[1:-1]
    for other in blades:
        if other is not blade:
            local = points / other.tip
            half_width = np.interp(local.real, _POSITIONS, other.half_width, left=-1, right=-1)
            points = points[abs(local.imag) > half_width]
    local = points / blade.tip
    # Near the base, a narrow neighbour can leave a gap that is not part of the margin.
    return points[(local.real > 0.25) | np.isinf(np.where(local.imag > 0, *blade.border_slopes))]
