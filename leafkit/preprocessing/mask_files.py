"""Masks made in other programs: matching the files to images, and reading them."""

import logging
import re
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from leafkit.data.images import IMAGE_SUFFIXES, ImageSource, decode_image, get_source_name
from leafkit.errors import ImageError, InputError
from leafkit.preprocessing.geometry import Viewport, to_mask
from leafkit.preprocessing.overrides import check_mask_size
from leafkit.preprocessing.segmentation import Detection, Segmentation
from leafkit.preprocessing.sheets import sort_in_reading_order

logger = logging.getLogger("leafkit")

_MASK_SUFFIX_PATTERN = re.compile(r"[-_ .]mask$")
_MAX_LABEL_COUNT = 32  # more grey levels indicate anti-aliasing or lossy compression
_MAX_MIDTONE_FRACTION = 0.25  # of the foreground; a photograph exceeds it
_MIN_AREA_RATIO = 0.02  # of the largest component; a smaller one is noise
_MAX_COMPONENT_COUNT = 200


def assign_masks(catalog: pd.DataFrame, directory: str | Path | None) -> pd.DataFrame:
    """Fill the `mask` column of a catalogue from a directory of mask files.

    A mask belongs to the image whose path ends with the mask's relative path, ignoring case, file
    extensions and a final "_mask". In a flat directory, that is the image with the same stem.

    Parameters
    ----------
    catalog : DataFrame
    directory : str, Path or None
        With None, `catalog` is returned unchanged.

    Returns
    -------
    DataFrame
        Without the rows that are themselves mask files. An image without a match keeps its `mask`
        value, or is segmented automatically.

    Raises
    ------
    InputError
        If a match is ambiguous, or if no image has a mask.
    """
    if directory is None:
        return catalog
    if not (directory := Path(directory).expanduser().resolve()).is_dir():
        raise InputError(f"masks must be a directory of mask images, but {directory} is not one")
    files = defaultdict(list)
    for path in sorted(directory.rglob("*")):
        if path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith("."):
            files[_normalize_path(path.relative_to(directory), is_mask=True)].append(str(path))
    real_paths = {path: Path(path).resolve() for path in catalog["path"]}
    is_mask = {path: real.is_relative_to(directory) for path, real in real_paths.items()}
    if all(is_mask.values()):
        raise InputError(f"masks={directory} holds the images: move the masks to a new directory")
    catalog = catalog[~catalog["path"].map(is_mask).astype(bool)].reset_index(drop=True)

    image_paths: dict[str, str] = {}
    for image_path in catalog["path"].unique():
        parts = _normalize_path(Path(image_path))
        matches = next((files[parts[i:]] for i in range(len(parts)) if parts[i:] in files), [])
        if len(matches) > 1:
            raise InputError(f"{image_path} matches several masks: {', '.join(matches)}")
        if matches and image_paths.setdefault(matches[0], image_path) != image_path:
            raise InputError(
                f"mask {matches[0]} matches both {image_paths[matches[0]]} and {image_path}: "
                "repeat the images' subdirectories under masks, or use a `mask` column"
            )
    if not image_paths:
        raise InputError(
            f"no mask in {directory} matches an image: a mask needs its image's stem or "
            f"relative path, such as {Path(catalog['path'].iloc[0]).stem}.png"
        )
    masks = catalog["path"].map({image: mask for mask, image in image_paths.items()})
    masks = masks.astype("string").fillna(catalog.get("mask", pd.NA))
    if len(missing := catalog["path"][masks.isna()].unique()):
        message = "%d images have no mask and are segmented automatically; the first is %s"
        logger.warning(message, len(missing), missing[0])
    return catalog.assign(mask=masks)


def read_leaf_masks(mask_path: ImageSource, image: ImageSource) -> list[np.ndarray]:
    """Read a mask file, and split it into its connected components.

    The level that fills most of the border is the background, so either polarity is accepted.

    Parameters
    ----------
    mask_path : path
    image : path, binary file, ndarray or PIL.Image.Image
        The image that the mask must cover, at any scale.

    Returns
    -------
    list of bool ndarray of shape (height, width)
        At least one, in reading order.
    """
    grey = np.asarray(decode_image(mask_path).convert("L"))
    name = f"mask {get_source_name(mask_path)}"
    check_mask_size(grey.shape[::-1], image, name)
    border = np.concatenate([grey[0], grey[-1], grey[:, 0], grey[:, -1]])
    distance = cv2.absdiff(grey, np.full_like(grey, np.median(border)))
    if not (peak := int(distance.max())):
        raise ImageError(f"{name} is uniform: it must show the leaf on a contrasting background")
    has_labels = np.count_nonzero(np.bincount(grey.ravel())) <= _MAX_LABEL_COUNT
    foreground = distance > (0 if has_labels else peak / 2)
    midtone_count = np.count_nonzero((distance > peak / 4) & (distance < 3 * peak / 4))
    if not has_labels and midtone_count > _MAX_MIDTONE_FRACTION * np.count_nonzero(foreground):
        raise ImageError(f"{name} has continuous tones: it must be black and white")

    _, labels, statistics, _ = cv2.connectedComponentsWithStats(to_mask(foreground))
    areas, viewport = statistics[1:, cv2.CC_STAT_AREA], Viewport.from_size(grey.shape[::-1])
    indices = np.flatnonzero(areas >= _MIN_AREA_RATIO * areas.max())
    if len(indices) > _MAX_COMPONENT_COUNT:
        limit = f"the limit is {_MAX_COMPONENT_COUNT} leaves"
        raise ImageError(f"{name} has {len(indices):,} connected components, but {limit}")
    detections = [
        Detection(viewport, Segmentation(to_mask(labels == index + 1), grey, None, ()))
        for index in indices
    ]
    return [found.segmentation.mask.view(bool) for found in sort_in_reading_order(detections)]


def _normalize_path(path: Path, *, is_mask: bool = False) -> tuple[str, ...]:
    """Return the lower-case parts of `path`, without its image extensions and "_mask"."""
    stem = path.stem.casefold()
    if is_mask:
        stem = _MASK_SUFFIX_PATTERN.sub("", stem)
    if Path(stem).suffix in IMAGE_SUFFIXES:  # as in "scan.jpg.png"
        stem = Path(stem).stem
    return *map(str.casefold, path.parent.parts), stem
