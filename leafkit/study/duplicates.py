"""Grouping of the images in a collection that are copies of one another."""

from dataclasses import replace
from functools import partial

import cv2
import numpy as np
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from leafkit._cache import Arrays, compute_key, get_or_compute
from leafkit._parallel import Jobs, count_workers, map_parallel, stream_parallel
from leafkit.data.images import compute_fingerprint, decode_image
from leafkit.data.synthetic import is_synthetic
from leafkit.errors import ImageError
from leafkit.features import duplicates as views
from leafkit.preprocessing.background import (
    compute_background_distance,
    compute_border_fraction,
    get_side_views,
    measure_padding,
)
from leafkit.preprocessing.geometry import (
    compute_hull,
    compute_quantile,
    fill_contours,
    find_contours,
)
from leafkit.preprocessing.loading import load_leaf
from leafkit.preprocessing.normalization import has_bright_veins, has_radiograph_colours, to_grey
from leafkit.preprocessing.plan_cache import compute_segmenter_version
from leafkit.preprocessing.segmentation import MIN_THRESHOLD, segment_leaf
from leafkit.study.images import ImageSet, StoredLeaf

MAX_SIZE = 512  # the longer side, in pixels, to which a larger image is reduced
SEGMENTATION_SIZE = 128
BLOCK_SIZE = 256  # rows of the similarity matrix that a worker holds
# A rotated image spans its canvas, fills its minimum-area rectangle, and has a minimum side in px.
_MIN_SPAN, _MIN_FILL, _MIN_SIDE = 0.97, 0.96, 16
# A thresholded leaf is accepted by its contact with the border, its fraction of the image, and the
# area of the other objects relative to its own.
_MAX_BORDER_FRACTION, _MIN_AREA, _MAX_CLUTTER_RATIO = 0.1, 0.004, 0.2


def find_duplicate_groups(images: ImageSet, jobs: Jobs = -1) -> np.ndarray:
    """Group identical files and recompressed, resized, rotated, mirrored or prepared copies.

    Parameters
    ----------
    images : ImageSet
        The groups do not depend on its resolution, preparation or row order.
    jobs : int or Executor
        The workers.

    Returns
    -------
    int ndarray of shape (n_images,)
        Group indices from 0, shared by the copies of one image.
    """
    contents = [leaf.content for leaf in images.leaves]
    _, first_rows, inverse = np.unique(contents, return_index=True, return_inverse=True)
    unique = [images.leaves[row] for row in first_rows]
    # Synthetic leaves are distinct by construction, and slow to draw.
    is_file = np.array([not is_synthetic(leaf.path) for leaf in unique], bool)
    files = [unique[index] for index in np.flatnonzero(is_file)]
    groups = len(files) + np.arange(len(unique))
    if len(files) > 1:
        hashes = [leaf.content + leaf.override_hash for leaf in files]
        key = compute_key(_group_files, compute_segmenter_version("classical"), hashes)
        groups[is_file] = get_or_compute(key, partial(_group_files, files, jobs))["groups"]
    return np.unique(groups, return_inverse=True)[1][inverse]


def _group_files(files: list[StoredLeaf], jobs: Jobs) -> Arrays:
    """Return the connected components of the graph of verified copies."""
    version = compute_key(_compute_signature, compute_segmenter_version("classical"))
    load = partial(_load_signature, version)
    stream = stream_parallel(load, files, jobs=jobs, label="finding duplicates")
    signatures = np.fromiter(stream, views.SIGNATURE, len(files))
    groups = np.arange(len(files))
    for kind in ("frame", "leaf"):
        descriptors, rows = views.compute_descriptors(signatures, kind), np.arange(len(files))
        # Copies can fill each other's candidate lists, so a merged group is searched again.
        while rows.size:
            search = partial(views.find_matches, signatures, kind, descriptors, groups)
            blocks = np.split(rows, range(BLOCK_SIZE, len(rows), BLOCK_SIZE))
            pairs = np.concatenate(map_parallel(search, blocks, jobs=count_workers(jobs)))
            edges = groups[pairs].T
            graph = coo_array((np.ones(len(pairs)), edges), (len(files), len(files)))
            groups = connected_components(graph, directed=False)[1][groups]
            rows = np.flatnonzero(np.isin(groups, groups[pairs]))
    return {"groups": groups}


def _load_signature(version: str, leaf: StoredLeaf) -> np.ndarray:
    """Return the signature of one file. Each has its own cache entry, which subsets reuse."""
    key = compute_key(version, leaf.content, leaf.override_hash)
    return get_or_compute(key, partial(_compute_signature, leaf))["signature"]


def _compute_signature(leaf: StoredLeaf) -> Arrays:
    """Decode and segment one file, and return its signature as a cache entry."""
    image = decode_image(leaf.path, MAX_SIZE / 2)
    image.thumbnail((MAX_SIZE, MAX_SIZE), Image.Resampling.BOX)
    frame = pixels = _remove_rotation_padding(np.asarray(image))
    if leaf.correction.corrects:
        override, side = replace(leaf.correction, leaf_corrections=()), MAX_SIZE // 2
        pixels = load_leaf(
            leaf.path, resolution=side, override=override, segmenter="classical"
        ).grey
    if compute_fingerprint(leaf.path) != leaf.content:
        raise ImageError(f"{leaf.path}: the image was changed during the run")
    scale = min(1, SEGMENTATION_SIZE / max(pixels.shape))
    size = [max(2, round(side * scale)) for side in pixels.shape[1::-1]]
    thumbnail = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    mask, background = _segment_thumbnail(thumbnail)
    grey = to_grey(pixels)
    is_radiograph = has_radiograph_colours(thumbnail, background, mask)
    if is_radiograph and has_bright_veins(to_grey(thumbnail), mask):
        grey, background = ~grey, ~background  # as in its prepared copy
    view = views.extract_leaf_view(grey, mask, to_grey(background))
    return {"signature": views.build_signature(to_grey(frame), view)}


def _remove_rotation_padding(pixels: np.ndarray) -> np.ndarray:
    """Undo a rotation that enlarged the canvas and filled its corners with one colour."""
    corners = pixels[[0, 0, -1, -1], [0, -1, 0, -1]].reshape(4, -1).astype(float)
    if np.ptp(corners, axis=0).max() > MIN_THRESHOLD:
        return pixels
    colour = corners.mean(axis=0)
    content = cv2.bitwise_not(cv2.inRange(pixels, colour - MIN_THRESHOLD, colour + MIN_THRESHOLD))
    _, _, x_span, y_span = cv2.boundingRect(content)
    if x_span < _MIN_SPAN * pixels.shape[1] or y_span < _MIN_SPAN * pixels.shape[0]:
        return pixels
    hull = compute_hull(content)
    centre, (width, height), angle = cv2.minAreaRect(hull)
    if cv2.contourArea(hull) < _MIN_FILL * width * height or min(width, height) < _MIN_SIDE:
        return pixels
    size = round(width) - 4, round(height) - 4  # without the pixels blended with the fill colour
    matrix = cv2.getRotationMatrix2D(centre, angle, 1).astype(float)
    matrix[:, 2] += np.subtract(size, 1) / 2 - centre
    return cv2.warpAffine(pixels, matrix, size, flags=cv2.INTER_CUBIC)


def _segment_thumbnail(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the leaf's uint8 (height, width) mask, and the background in the shape of `pixels`.

    One threshold isolates a single object on a uniform background. `segment_leaf`, which is much
    slower, segments every other image.
    """
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    colour = np.sort(border, axis=0)[len(border) // 2]
    background = cv2.repeat(np.array([[colour]]), *pixels.shape[:2])
    contrast = compute_background_distance(pixels, background)
    _, objects = cv2.threshold(contrast, 0, 1, cv2.THRESH_OTSU)
    contours, shape = find_contours(objects)[:4], objects.shape
    if inner := [c for c in contours if compute_border_fraction(c, shape) < _MAX_BORDER_FRACTION]:
        mask = fill_contours(inner[:1], shape)
        area, clutter_area = cv2.countNonZero(mask), sum(map(cv2.contourArea, inner[1:]))
        is_single = area > _MIN_AREA * mask.size and clutter_area < _MAX_CLUTTER_RATIO * area
        noise = compute_quantile(contrast, 1 - objects, 0.9)
        if is_single and noise < 0.5 * compute_quantile(contrast, mask, 0.15):
            return mask, background
    left, top, right, bottom = map(measure_padding, get_side_views(pixels))
    right, bottom = pixels.shape[1] - right, pixels.shape[0] - bottom
    region, mask = np.s_[top:bottom, left:right], np.zeros_like(objects)
    segmentation = segment_leaf(pixels[region].copy())
    mask[region], background[region] = segmentation.mask, segmentation.background
    return mask, background
