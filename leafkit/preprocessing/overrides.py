"""Overrides: a user's persistent corrections to automatic preparation.

Each corrected image has one JSON file, named by the image's fingerprint, so an override follows a
renamed or moved image. The files are user data, not a cache: every later release must read them.

A correction to one leaf is stored with that leaf's region, never with its index, so it cannot move
to another leaf when the detection changes. Only a file with such corrections has format 2.

A metadata edit changes the fingerprint, so a subdirectory indexes the files by their pixels:

    <short side>x<long side>/<pixel hash>/<fingerprint>.<EXIF orientation>   an empty link file
    hashes/<fingerprint>                                   "<pixel hash> <EXIF orientation>"

Pixels are hashed only for an image of the same size as one with an override, and only once.
"""

import base64
import hashlib
import io
import json
import math
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import platformdirs
from PIL import Image

from leafkit._io import write_atomically
from leafkit.data import images
from leafkit.data.decoding import open_image
from leafkit.data.images import ImageSource
from leafkit.errors import ImageError, InputError
lazy from leafkit.preprocessing import loading  # it imports this module

_FORMAT_VERSION = 2
_MIN_MATCH_IOU = 0.7  # between a saved region and the leaf that it names
_MIN_OVERLAP = 0.2  # intersection over the smaller area, above which two regions conflict
_INDEX_NAME, _LINK_PATTERN = "leafkit-pixel-index", "*.[1-8]"
#: Format 1: the attribute of `Override` for each stored field.
_FIELD_ATTRIBUTES = {"exclude": "exclude", "crop": "crop", "rotation": "rotation", "mask": "mask"}
# An EXIF orientation is an optional left-right reflection, then anticlockwise quarter turns.
_MIRRORED_ORIENTATIONS = (2, 4, 5, 7)
_QUARTER_TURNS = {1: 0, 2: 0, 3: 2, 4: 2, 5: 1, 6: 3, 7: 3, 8: 1}


class LeafCorrection(NamedTuple):
    """An `override` of the leaf that was detected at `region`, a bool mask of the whole image."""

    region: np.ndarray
    override: Override

    def matches_region(self, region: np.ndarray) -> bool:
        """Return whether the bool mask `region` shows the leaf that was corrected."""
        intersection, areas = self._measure_intersection(region)
        return intersection > _MIN_MATCH_IOU * (sum(areas) - intersection)

    def overlaps_region(self, region: np.ndarray) -> bool:
        """Return whether the bool mask `region` shares a substantial part with the saved one."""
        intersection, areas = self._measure_intersection(region)
        return intersection > _MIN_OVERLAP * min(areas)

    def _measure_intersection(self, region: np.ndarray) -> tuple[int, list[int]]:
        size, interpolation = region.shape[::-1], cv2.INTER_NEAREST_EXACT
        saved = cv2.resize(self.region.astype(np.uint8), size, interpolation=interpolation) > 0
        return int((saved & region).sum()), [int(saved.sum()), int(region.sum())]


@dataclass(frozen=True, eq=False)
class Override:
    """A user's corrections to one image. A field that is None is estimated automatically.

    Attributes
    ----------
    mask : bool ndarray of shape (height, width), optional
        True on exactly the pixels to keep. It covers the whole image, at any scale.
    crop : (left, top, right, bottom), optional
        The region to segment, in fractions of the image.
    rotation : float, optional
        Anticlockwise rotation, in degrees, that turns the original image apex up.
    exclude : bool
        Exclude the image from every run.
    leaf_corrections : tuple of LeafCorrection
        Corrections to single leaves. Their masks and crops are relative to the whole image too.
    """

    mask: np.ndarray | None = None
    crop: tuple[float, float, float, float] | None = None
    rotation: float | None = None
    exclude: bool = False
    leaf_corrections: tuple[LeafCorrection, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        mask, crop = self.mask, self.crop
        if mask is not None:
            if not (isinstance(mask, np.ndarray) and mask.dtype == bool and mask.ndim == 2):
                raise InputError("mask must be a two-dimensional boolean array, True on the leaf")
            if not mask.any():
                raise InputError("mask is empty: it must be True on the leaf")
        if crop is not None and not (
            len(crop) == 4 and 0 <= crop[0] < crop[2] <= 1 and 0 <= crop[1] < crop[3] <= 1
        ):
            raise InputError(f"crop must be (left, top, right, bottom) fractions, got {crop}")
        if self.rotation is not None and not math.isfinite(self.rotation):
            raise InputError(f"rotation must be a finite number of degrees, got {self.rotation}")
        if not isinstance(self.exclude, bool | np.bool_):
            raise InputError(f"exclude must be True or False, got {self.exclude!r}")

    @property
    def corrects(self) -> bool:
        """Whether `mask`, `crop` or `rotation` is set."""
        return not (self.mask is None and self.crop is None and self.rotation is None)

    def get_leaf_correction(self, region: np.ndarray) -> Override:
        """Return the override of the leaf at `region`, with default values if it has none."""
        matches = (each.override for each in self.leaf_corrections if each.matches_region(region))
        return next(matches, Override())

    def replace_leaf_correction(self, region: np.ndarray, override: Override) -> Override:
        """Return a copy in which `override` replaces every correction that overlaps `region`."""
        kept = [each for each in self.leaf_corrections if not each.overlaps_region(region)]
        if override.corrects or override.exclude:
            kept.append(LeafCorrection(region, override))
        return replace(self, leaf_corrections=tuple(kept))


def get_override(
    image: ImageSource,
    fingerprint: str | None = None,
    *,
    leaf_index: int | None = None,
    segmenter: str | None = None,
    mask_path: str | Path | None = None,
) -> Override:
    """Read the saved corrections of an image, or of one of its leaves.

    Parameters
    ----------
    image : path, binary file, ndarray or PIL.Image.Image
    fingerprint : str, optional
        The fingerprint of `image`, if it is already computed.
    leaf_index : int, optional
        Address only this leaf of `leaves="all"`, counted from 0 in reading order.
    segmenter, mask_path
        As in `load_leaf`. They determine which leaf `leaf_index` names.

    Returns
    -------
    Override
        With default values if none is saved.

    Examples
    --------
    >>> get_override(np.eye(8))
    Override(mask=None, crop=None, rotation=None, exclude=False)
    """
    override = _find_override(image, fingerprint or images.compute_fingerprint(image))[1]
    if leaf_index is None:
        return override
    region = _find_region(image, override, leaf_index, segmenter, mask_path)
    return override.get_leaf_correction(region)


def set_override(
    image: ImageSource,
    *,
    leaf_index: int | None = None,
    segmenter: str | None = None,
    mask_path: str | Path | None = None,
    **changes: Any,
) -> Override:
    """Save corrections to the preparation of an image or of one leaf, for every later run.

    Parameters
    ----------
    image : path, binary file, ndarray or PIL.Image.Image
    leaf_index : int, optional
        Address only this leaf of `leaves="all"`, counted from 0 in reading order.
    segmenter, mask_path
        As in `load_leaf`. They determine which leaf `leaf_index` names.
    **changes
        Any of `mask`, `crop`, `rotation` and `exclude`; see `Override`. The other fields keep
        their saved values.

    Returns
    -------
    Override

    Examples
    --------
    >>> image = np.eye(16)
    >>> _ = set_override(image, rotation=180)
    >>> set_override(image, crop=(0, 0, 0.5, 1))
    Override(mask=None, crop=(0, 0, 0.5, 1), rotation=180.0, exclude=False)
    >>> clear_override(image)
    """
    fingerprint = images.compute_fingerprint(image)
    previous_fingerprint, previous = _find_override(image, fingerprint)
    if leaf_index is None:
        result = override = replace(previous, **changes)
    else:
        region = _find_region(image, previous, leaf_index, segmenter, mask_path)
        result = replace(previous.get_leaf_correction(region), **changes, leaf_corrections=())
        override = previous.replace_leaf_correction(region, result)
    if result.mask is not None:
        check_mask_fits(result.mask, image)
    if record := _to_record(override):
        version = _FORMAT_VERSION if override.leaf_corrections else 1
        header = {"format": version, "image": Path(images.get_source_name(image)).name}
        with write_atomically(_get_path(fingerprint)) as temporary_path:
            temporary_path.write_text(json.dumps(header | record, indent=2) + "\n", "utf-8")
        _index_image(image, fingerprint)
        if previous_fingerprint != fingerprint:
            _get_path(previous_fingerprint).unlink(missing_ok=True)
    else:
        clear_override(image)
    return result


def clear_override(
    image: ImageSource,
    *,
    leaf_index: int | None = None,
    segmenter: str | None = None,
    mask_path: str | Path | None = None,
) -> None:
    """Delete the corrections of an image and all its leaves, or those of one leaf.

    Corrections that were saved before a metadata edit are deleted too.

    Parameters
    ----------
    image : path, binary file, ndarray or PIL.Image.Image
    leaf_index : int, optional
        Address only this leaf of `leaves="all"`, counted from 0 in reading order.
    segmenter, mask_path
        As in `load_leaf`. They determine which leaf `leaf_index` names.

    Examples
    --------
    >>> image = np.eye(32)
    >>> _ = set_override(image, exclude=True)
    >>> clear_override(image)
    >>> get_override(image).exclude
    False
    """
    if leaf_index is not None:
        override = get_override(image)
        region = _find_region(image, override, leaf_index, segmenter, mask_path)
        remaining = override.replace_leaf_correction(region, Override()).leaf_corrections
        set_override(image, leaf_corrections=remaining)
        return
    fingerprint = images.compute_fingerprint(image)
    if link_path := _get_link_path(image, fingerprint):
        for sibling in list(link_path.parent.glob(_LINK_PATTERN)):
            _get_path(sibling.stem).unlink(missing_ok=True)
            sibling.unlink(missing_ok=True)
    _get_path(fingerprint).unlink(missing_ok=True)
    if not any(get_overrides_directory().glob("*.json")):
        shutil.rmtree(get_overrides_directory() / _INDEX_NAME, ignore_errors=True)


def get_overrides_directory() -> Path:
    """Return LEAFKIT_OVERRIDES if it is set, and otherwise a directory of the user's data."""
    directory = os.environ.get("LEAFKIT_OVERRIDES")
    return Path(directory) if directory else platformdirs.user_data_path("leafkit") / "overrides"


def hash_override(override: Override) -> str:
    """Return the SHA-256 of `override`, for cache keys; "" if it is empty.

    Parameters
    ----------
    override : Override

    Returns
    -------
    str
    """
    record = _to_record(override)
    return hashlib.sha256(json.dumps(record).encode()).hexdigest() if record else ""


def check_mask_fits(mask: np.ndarray, image: ImageSource) -> None:
    """Raise InputError unless `mask`, (rows, columns), has the aspect ratio of `image`.

    Parameters
    ----------
    mask : bool ndarray of shape (rows, columns)
    image : path, binary file, ndarray or PIL.Image.Image
    """
    check_mask_size((mask.shape[1], mask.shape[0]), image, "a mask")


def check_mask_size(size: tuple[int, ...], image: ImageSource, mask_name: str) -> None:
    """Raise InputError unless a mask of `size` has the aspect ratio of `image`.

    Parameters
    ----------
    size : (width, height)
    image : path, binary file, ndarray or PIL.Image.Image
    mask_name : str
        For the message.
    """
    (columns, rows), (width, height) = size, images.read_image_size(image)
    if abs(columns * height - rows * width) > width + height:
        raise InputError(
            f"{mask_name} of {columns} x {rows} pixels does not fit "
            f"{images.get_source_name(image)} ({width} x {height}): it must cover the whole image"
        )


def _find_region(
    image: ImageSource,
    override: Override,
    leaf_index: int,
    segmenter: str | None,
    mask_path: str | Path | None,
) -> np.ndarray:
    """Return the region of the leaf that has `leaf_index` under the current detection."""
    override = replace(override, leaf_corrections=())
    _, located = loading.locate_leaves(
        image, loading.RESOLUTIONS[0], override, segmenter=segmenter, mask_path=mask_path
    )
    return loading.select_leaf(located, leaf_index, image).region


def _get_path(fingerprint: str) -> Path:
    return get_overrides_directory() / f"{fingerprint}.json"


def _find_override(image: ImageSource, fingerprint: str) -> tuple[str, Override]:
    """Return the fingerprint of the file that applies to `image`, and its reoriented override.

    The file named `fingerprint` applies if it exists, and otherwise the newest for the same pixels.
    """
    if _get_path(fingerprint).exists():
        _index_image(image, fingerprint)
        return fingerprint, _read_override(_get_path(fingerprint))
    link_path = _get_link_path(image, fingerprint)
    siblings = link_path.parent.glob(_LINK_PATTERN) if link_path else ()
    links = [sibling for sibling in siblings if _get_path(sibling.stem).exists()]
    if not (link_path and links):
        return fingerprint, Override()
    newest = max(links, key=lambda link: (_get_path(link.stem).stat().st_mtime_ns, link))
    override = _read_override(_get_path(newest.stem))
    saved, current = int(newest.suffix[1:]), int(link_path.suffix[1:])
    if saved != current:
        override = _reorient_override(override, images.INVERSE_ORIENTATIONS.get(saved, saved))
        override = _reorient_override(override, current)
    return newest.stem, override


def _get_link_path(image: ImageSource, fingerprint: str, *, required: bool = False) -> Path | None:
    """Return the path of the link file for `image`. Its siblings link to the same pixels.

    Returns None if `image` is not a readable file, or, unless `required`, if no image of its size
    is in the index.
    """
    index = get_overrides_directory() / _INDEX_NAME
    if isinstance(image, np.ndarray | Image.Image) or not (required or index.exists()):
        return None
    with suppress(ImageError):
        size_directory = index / "{}x{}".format(*sorted(images.read_image_size(image)))
        if required or size_directory.exists():
            pixel_hash, orientation = _get_pixel_hash(index / "hashes" / fingerprint, image)
            return size_directory / pixel_hash / f"{fingerprint}.{orientation}"
    return None


def _index_image(image: ImageSource, fingerprint: str) -> None:
    if link_path := _get_link_path(image, fingerprint, required=True):
        with suppress(OSError):  # the link exists, or the directory is read-only
            link_path.parent.mkdir(parents=True, exist_ok=True)
            link_path.touch(exist_ok=False)


def _get_pixel_hash(cache_path: Path, image: ImageSource) -> tuple[str, int]:
    with suppress(OSError, ValueError):  # absent, or partly written
        pixel_hash, stored_orientation = cache_path.read_text().split()
        return pixel_hash, int(stored_orientation)
    pixel_hash, orientation = images.hash_pixels(image)
    with suppress(OSError):
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        cache_path.write_text(f"{pixel_hash} {orientation}")
    return pixel_hash, orientation


def _reorient_override(override: Override, orientation: int) -> Override:
    """Return the equivalent of `override` for the image transposed by the EXIF `orientation`."""
    is_mirrored, turn_count = orientation in _MIRRORED_ORIENTATIONS, _QUARTER_TURNS[orientation]
    mask, crop, rotation = override.mask, override.crop, override.rotation

    def transpose_mask(pixels: np.ndarray) -> np.ndarray:
        return np.array(images.apply_orientation(Image.fromarray(pixels), orientation))

    corrections = tuple(
        LeafCorrection(transpose_mask(region), _reorient_override(correction, orientation))
        for region, correction in override.leaf_corrections
    )
    if mask is not None:
        mask = transpose_mask(mask)
    if crop is not None:
        left, top, right, bottom = crop
        if is_mirrored:
            left, right = 1 - right, 1 - left
        for _ in range(turn_count):
            left, top, right, bottom = top, 1 - right, bottom, 1 - left
        crop = left, top, right, bottom
    if rotation is not None:
        rotation = ((-rotation if is_mirrored else rotation) - 90 * turn_count) % 360
    return Override(mask, crop, rotation, override.exclude, corrections)


def _to_record(override: Override) -> dict[str, Any]:
    """Return the JSON fields, without those that have default values."""
    record: dict[str, Any] = {"exclude": True} if override.exclude else {}
    if override.crop is not None:
        record["crop"] = [float(edge) for edge in override.crop]
    if override.rotation is not None:
        record["rotation"] = float(override.rotation)
    if override.mask is not None:
        record["mask"] = _encode_mask(override.mask)
    if override.leaf_corrections:
        record["leaves"] = [
            _to_record(correction) | {"region": _encode_mask(region)}
            for region, correction in override.leaf_corrections
        ]
    return record


def _encode_mask(mask: np.ndarray) -> str:
    Image.fromarray(mask).save(png := io.BytesIO(), "PNG")
    return base64.b64encode(png.getvalue()).decode("ascii")


def _decode_mask(text: str) -> np.ndarray:
    if (mask_image := open_image(io.BytesIO(base64.b64decode(text, validate=True)))) is None:
        raise ValueError("mask is not a PNG")
    return np.array(mask_image.convert("1"))


def _read_override(path: Path) -> Override:
    try:
        record = json.loads(path.read_bytes())
        if record["format"] <= _FORMAT_VERSION:
            return _from_record(record)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, SyntaxError) as error:
        raise InputError(f"override {path} is damaged ({error}); restore or delete it") from error
    raise InputError(f"override {path} was saved by a newer leafkit; please upgrade")


def _from_record(record: dict[str, Any]) -> Override:
    fields = {name: value for name, value in record.items() if name not in ("format", "image")}
    corrections = tuple(
        LeafCorrection(_decode_mask(leaf.pop("region")), _from_record(leaf))
        for leaf in fields.pop("leaves", ())
    )
    if "mask" in fields:
        fields["mask"] = _decode_mask(fields["mask"])
    if "crop" in fields:
        fields["crop"] = tuple(fields["crop"])
    attributes = {_FIELD_ATTRIBUTES[name]: value for name, value in fields.items()}
    return Override(**attributes, leaf_corrections=corrections)
