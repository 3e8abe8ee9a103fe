"""Masks from a user's clicks, by SAM or, without the extra `deep`, by GrabCut."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from leafkit.errors import InputError
from leafkit.preprocessing import sam
from leafkit.preprocessing.background import get_side_views
from leafkit.preprocessing.detection import resolve_segmenter
from leafkit.preprocessing.geometry import Viewport, to_mask
from leafkit.preprocessing.normalization import to_rgb
from leafkit.preprocessing.sam_search import predict_candidates
from leafkit.preprocessing.segmentation import refine_edge_by_colour

MASK_SIDE, GRABCUT_SIDE = 1024, 320  # longer sides in pixels
GRABCUT_ITERATIONS = 3
CLICK_RADIUS = 3  # in pixels at `GRABCUT_SIDE`
SPATIAL_WEIGHT = 0.1  # Lab units per pixel, in the distance from a pixel to a click

type Clicks = Sequence[Sequence[float]] | np.ndarray


@dataclass(frozen=True)
class ClickContext:
    """An image that is ready for `segment_from_clicks`.

    Attributes
    ----------
    pixels : uint8 ndarray of shape (height, width, 3)
        The whole image, at most `MASK_SIDE` pixels long.
    embedding : Embedding or None
        SAM's embedding, or None if GrabCut is used.
    """

    pixels: np.ndarray
    embedding: sam.Embedding | None


def create_click_context(image: Image.Image, segmenter: str | None = None) -> ClickContext:
    """Resize an image to at most `MASK_SIDE` and, for SAM, compute its embedding.

    Parameters
    ----------
    image : PIL.Image.Image
        In mode L or RGB.
    segmenter : {"classical", "sam", "auto"} or None
        "classical" selects GrabCut, and the others SAM. See `resolve_segmenter` for None.

    Returns
    -------
    ClickContext
    """
    viewport = Viewport.from_size(image.size).resize_to(min(MASK_SIDE, max(image.size)))
    pixels = to_rgb(viewport.sample_image(image))
    uses_sam = resolve_segmenter(segmenter) != "classical"
    return ClickContext(pixels, sam.embed_image(pixels, sam.NATIVE_SIDE) if uses_sam else None)


def segment_from_clicks(
    context: ClickContext, positive: Clicks, negative: Clicks = ()
) -> np.ndarray:
    """Segment the object under the `positive` clicks, excluding the `negative` ones.

    Parameters
    ----------
    context : ClickContext
    positive, negative : array-like of shape (n_clicks, 2)
        Points (x, y) as fractions of the image's width and height. `positive` must not be empty.

    Returns
    -------
    bool ndarray of shape `context.pixels.shape[:2]`
        Non-empty, and valid as `Override.mask`. It includes any petiole that the segmenter found.
    """
    if not len(positive):
        raise InputError("positive must contain at least one click on the leaf")
    clicks = np.array([*positive, *negative], float)
    if clicks.shape[1:] != (2,) or not ((clicks >= 0) & (clicks <= 1)).all():
        raise InputError(f"clicks must be (x, y) fractions from 0 to 1, not {clicks.tolist()}")
    is_positive, size = np.arange(len(clicks)) < len(positive), context.pixels.shape[1::-1]
    x, y = _to_indices(clicks, size).T
    if context.embedding is None:
        mask = _run_grabcut(context.pixels, clicks, is_positive)
    else:
        labels = np.where(is_positive, sam.POSITIVE, sam.NEGATIVE).tolist()
        candidates = list(predict_candidates(context.embedding, clicks * size, labels, size))
        # Score: clicks satisfied + confidence + log area (the smallest is often half a leaf).
        scores = [
            np.sum(c.mask[y, x] == is_positive)
            + c.confidence
            + 0.05 * np.log(c.mask.mean())
            - (c.mask.mean() > 0.85)
            for c in candidates
        ]
        mask = candidates[np.argmax(scores)].mask if candidates else np.zeros(size[::-1], np.uint8)
    mask = refine_edge_by_colour(mask, context.pixels, max(1, round(max(size) / 250)))
    mask[y, x] = is_positive
    mask[y[0], x[0]] |= not mask.any()  # non-empty even if negative clicks cancel the rest
    return mask.view(bool)


def _to_indices(clicks: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    return np.minimum(clicks * size, np.subtract(size, 1)).astype(int)


def _run_grabcut(pixels: np.ndarray, clicks: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """Initialise GrabCut with each pixel's nearest click or border colour; keep clicked parts."""
    full_size = pixels.shape[1::-1]
    size = tuple(max(16, round(side * GRABCUT_SIDE / max(full_size))) for side in full_size)
    pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    lab = cv2.cvtColor(cv2.medianBlur(pixels, 7), cv2.COLOR_RGB2Lab).astype(np.float32)
    points, (rows, columns) = _to_indices(clicks, size), np.indices(size[::-1])
    distances = [
        np.linalg.norm(lab - lab[y, x], axis=2) + SPATIAL_WEIGHT * np.hypot(columns - x, rows - y)
        for x, y in points
    ]
    for side_view in get_side_views(lab):
        colour_distance = np.linalg.norm(lab - np.median(side_view[0], axis=0), axis=2)
        distances.append(colour_distance + SPATIAL_WEIGHT * GRABCUT_SIDE / 4)
    is_leaf = np.argmin(distances, axis=0) < is_positive.sum()
    states = np.where(is_leaf, cv2.GC_PR_FGD, cv2.GC_PR_BGD).astype(np.uint8)
    states[0] = cv2.GC_PR_BGD  # GrabCut needs samples of both classes
    for point, state in zip(points, np.where(is_positive, cv2.GC_FGD, cv2.GC_BGD), strict=True):
        cv2.circle(states, point.tolist(), CLICK_RADIUS, (int(state),), cv2.FILLED)
    if not (states & 1).any():  # bit 0 is set in GC_FGD and GC_PR_FGD
        return np.zeros(full_size[::-1], np.uint8)
    cv2.setRNGSeed(0)  # GrabCut starts from k-means; the generator belongs to this thread
    models = np.zeros((2, 1, 65))
    cv2.grabCut(
        pixels,
        states,
        (0, 0, 1, 1),
        models[0],
        models[1],
        GRABCUT_ITERATIONS,
        cv2.GC_INIT_WITH_MASK,
    )
    labels = cv2.connectedComponents(states & 1)[1]
    x, y = points[is_positive].T
    mask = np.isin(labels, labels[y, x]) & (labels > 0)
    return to_mask(cv2.resize(mask.astype(np.float32), full_size) > 0.5)
