"""Line segments with round caps: the drawing primitive for veins, planted traits and damage."""

import numpy as np

from leafkit._jit import jit

_STROKE = np.dtype([("start", complex), ("end", complex), ("width", float), ("ink", float)])


def make_strokes(
    start: np.ndarray, end: np.ndarray, width: np.ndarray | float, ink: np.ndarray | float
) -> np.ndarray:
    """Combine broadcastable arrays into a flat array of strokes.

    Parameters
    ----------
    start, end : complex ndarray
        End points, in midvein lengths.
    width : float or ndarray
    ink : float or ndarray
        Values from 0 to 1 darken the tissue; negative values lighten it.

    Returns
    -------
    structured ndarray of shape (n_strokes,), with one field for each parameter
    """
    result = np.empty(np.broadcast_shapes(start.shape, end.shape), _STROKE)
    result["start"], result["end"], result["width"], result["ink"] = start, end, width, ink
    return result.ravel()


def make_polylines(
    points: np.ndarray, width: np.ndarray | float, ink: np.ndarray | float
) -> np.ndarray:
    """Join consecutive points with strokes.

    Parameters
    ----------
    points : complex ndarray of shape (..., n_points)
    width, ink : float or ndarray
        As in `make_strokes`, broadcast to `points`.

    Returns
    -------
    structured ndarray of shape (n_strokes,)
    """
    width, ink = (np.broadcast_to(value, points.shape)[..., 1:] for value in (width, ink))
    return make_strokes(points[..., :-1], points[..., 1:], width, ink)


@jit(nogil=True, fastmath=True)
def paint_strokes(canvas: np.ndarray, strokes: np.ndarray, scale: float, origin: complex) -> None:
    """Rasterise `strokes` in order, with anti-aliasing.

    Ink is weighted by pixel coverage, so a vein thinner than a pixel becomes fainter, not wider.

    Parameters
    ----------
    canvas : float32 ndarray of shape (height, width)
        Modified in place.
    strokes : structured ndarray of shape (n_strokes,)
    scale : float
        Pixels per midvein length.
    origin : complex
        Leaf coordinates of the top left corner of `canvas`.
    """
    zero, half, one = np.float32(0), np.float32(0.5), np.float32(1)
    for stroke in strokes:
        start, step = (stroke.start - origin) * scale, (stroke.end - stroke.start) * scale
        x, y = np.float32(start.real - 0.5), np.float32(-start.imag - 0.5)
        dx, dy = np.float32(step.real), np.float32(-step.imag)
        width, ink = np.float32(stroke.width * scale), np.float32(stroke.ink)
        radius, max_coverage = half * width + half, min(width, one)
        inverse_squared_length = one / (dx * dx + dy * dy + np.float32(1e-9))
        left = max(int(x + min(dx, zero) - radius + one), 0)
        right = min(int(x + max(dx, zero) + radius + one), canvas.shape[1])
        top = max(int(y + min(dy, zero) - radius + one), 0)
        bottom = min(int(y + max(dy, zero) + radius + one), canvas.shape[0])
        for row in range(top, bottom):
            for column in range(left, right):
                u, v = np.float32(column) - x, np.float32(row) - y
                projection = min(max((u * dx + v * dy) * inverse_squared_length, zero), one)
                u, v = u - projection * dx, v - projection * dy
                coverage = min(max(radius - np.sqrt(u * u + v * v), zero), max_coverage)
                pixel = np.uint32(row), np.uint32(column)  # unsigned: no negative-index check
                value = canvas[pixel]
                if ink >= 0:
                    canvas[pixel] = max(value, coverage * ink) if coverage > 0 else value
                else:
                    canvas[pixel] = value + coverage * (ink - value)
