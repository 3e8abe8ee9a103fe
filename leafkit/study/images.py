"""The usable images of a catalogue, each read and preprocessed once and then cached."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from leafkit._cache import Arrays, EntryKind, compute_key, get_or_compute, tag_key
from leafkit._parallel import Jobs, count_workers, map_parallel
from leafkit.data.images import compute_fingerprint, read_image_size
from leafkit.errors import ImageError, InputError, convert_image_errors
from leafkit.features.sift import PATCH_SIZE
from leafkit.preprocessing.detection import resolve_segmenter
from leafkit.preprocessing.loading import (
    EXCLUDED_REASON,
    check_leaf_selection,
    load_leaf,
    load_leaves_by_index,
    load_plan,
)
from leafkit.preprocessing.overrides import Override, check_mask_size, get_override, hash_override
from leafkit.preprocessing.pipeline import Leaf, PreparationPlan
from leafkit.preprocessing.plan_cache import compute_segmenter_version
from leafkit.preprocessing.prepared_files import resize_leaf

MIN_RESOLUTION = 2 * PATCH_SIZE
PAPER_RESOLUTION = 1024
MAX_RESOLUTION = 8192
#: Between the flags in one cell of the `flags` column.
FLAG_SEPARATOR = "; "
_FAILURE_COLUMN = "_encoding_failure"


class EncodingError(ImageError):
    """An encoder failed on some images. The only argument maps each path to its cause."""

    def __str__(self) -> str:
        return "; ".join(f"{path}: {reason}" for path, reason in self.args[0].items())


@dataclass(frozen=True)
class ImageSettings:
    """How images are loaded. Each field is a keyword of `load_leaves`, and part of the cache key.

    Attributes
    ----------
    resolution : int, optional
        Longer side in pixels. By default, `choose_default_resolution` of the catalogue.
    prepare : bool
        Whether to segment, normalise and orient each leaf.
    colour : bool
        Whether to keep the RGB image too.
    leaves : {"largest", "all"}
        Whether an image gives one row, or one for each of its leaves.
    segmenter : {"classical", "sam", "auto"}, optional
        By default, that of `resolve_segmenter`.
    """

    resolution: int | None = None
    prepare: bool = True
    colour: bool = False
    leaves: str = "largest"
    segmenter: str | None = None

    def resolve_defaults(self, catalog: pd.DataFrame) -> ImageSettings:
        """Return a validated copy whose `resolution` is an integer and `segmenter` a name."""
        check_leaf_selection(self.leaves, self.prepare)
        segmenter = resolve_segmenter(self.segmenter)
        size = choose_default_resolution(catalog) if self.resolution is None else self.resolution
        if not MIN_RESOLUTION <= size <= MAX_RESOLUTION or size != int(size):
            raise InputError(
                f"resolution must be {MIN_RESOLUTION} to {MAX_RESOLUTION:,} whole pixels, "
                f"not {size}"
            )
        segmenter = segmenter if self.prepare else "classical"  # as in `get_leaf_mask`
        return replace(self, resolution=int(size), prepare=bool(self.prepare), segmenter=segmenter)


@dataclass(frozen=True)
class StoredLeaf:
    """A reference to one leaf of an image, sufficient to load it on any worker.

    Attributes
    ----------
    path : str
    content : str
        Fingerprint of the file's bytes.
    settings : ImageSettings
    correction : Override
        Read on the client, so that workers need no access to the user's override files.
    leaf_index : int, optional
        None selects the largest leaf.
    mask_path : str, optional
        A mask file that replaces the segmenter.
    mask_content : str
        Fingerprint of that file.
    is_cached : bool
        Whether `load` keeps the pixels in the cache.
    source_resolution : int, optional
        If given, `load` reduces the leaf at this resolution instead of reading the file again.
    """

    path: str
    content: str
    settings: ImageSettings
    correction: Override = field(default_factory=Override, compare=False, repr=False)
    leaf_index: int | None = None
    mask_path: str | None = None
    mask_content: str = ""
    is_cached: bool = field(default=True, compare=False)
    source_resolution: int | None = None

    @cached_property
    def override_hash(self) -> str:
        """Hash of `correction`."""
        return hash_override(self.correction)

    @cached_property
    def data_key(self) -> str:
        """Cache key of the data and settings. `compute_leaves_key` adds the loading code."""
        data = self.content, self.override_hash, self.leaf_index, self.mask_content
        version = compute_segmenter_version(self.settings.segmenter)
        return compute_key(data, vars(self.settings), version, self.source_resolution)

    def load(self) -> Leaf:
        """Return the leaf, from the cache if it is there."""
        if self.source_resolution and (resolution := self.settings.resolution):
            settings = replace(self.settings, resolution=self.source_resolution)
            source = replace(self, settings=settings, source_resolution=None)
            return resize_leaf(source.load(), resolution)
        if self.is_cached:
            stored = get_or_compute(self._compute_pixel_key(), self._read_arrays)
        else:
            stored = self._read_arrays()
        grey, mask = stored["grey"], stored.get("mask")
        if mask is not None:
            mask = np.unpackbits(mask, count=grey.size).reshape(grey.shape).view(bool)
        return Leaf(grey, mask, stored.get("colour"), tuple(stored["flags"].tolist()))

    def load_at_resolution(self, resolution: int) -> Leaf:
        """Return the same leaf at another `resolution`, without caching its pixels."""
        options: dict[str, Any] = self._get_options() | {"resolution": resolution}
        return load_leaf(self.path, leaf_index=self.leaf_index, **options)

    def locate(self) -> tuple[Image.Image, PreparationPlan]:
        """Return the decoded image and the leaf's plan, as `load_plan` does."""
        options = self._get_options()
        del options["prepare"], options["colour"]
        return load_plan(self.path, leaf_index=self.leaf_index, **options)

    def store_all_leaves(self) -> dict[int, Leaf | None]:
        """Load every leaf of the image into the cache, decoding it once, and return them."""
        leaves = load_leaves_by_index(self.path, **self._get_options())
        self._check_unchanged()
        for index, leaf in leaves.items():
            if leaf is not None:
                key = replace(self, leaf_index=index)._compute_pixel_key()
                get_or_compute(key, partial(_serialize_leaf, leaf))
        return leaves

    def _compute_pixel_key(self) -> str:
        return tag_key(compute_leaves_key([self]), EntryKind.PIXELS)

    def _get_options(self) -> dict[str, Any]:
        names = "resolution", "prepare", "colour", "segmenter"
        options = {name: getattr(self.settings, name) for name in names}
        return options | {"override": self.correction, "mask_path": self.mask_path}

    def _read_arrays(self) -> Arrays:
        leaf = load_leaf(self.path, leaf_index=self.leaf_index, **self._get_options())
        self._check_unchanged()
        return _serialize_leaf(leaf)

    def _check_unchanged(self) -> None:
        for path, content in ((self.path, self.content), (self.mask_path, self.mask_content)):
            if path and compute_fingerprint(path) != content:
                raise ImageError(f"{path}: the image was changed during the run")


@dataclass(frozen=True)
class ImageSet:
    """The readable images of a catalogue, with a row for each leaf.

    Attributes
    ----------
    catalog : DataFrame
        Their rows, indexed from 0, with the columns `content` (a fingerprint) and `flags`, and
        `leaf_index` if `leaves` is "all".
    leaves : list of StoredLeaf
        One for each row.
    left_out : DataFrame
        The `path` and `reason` of each excluded image or leaf.
    """

    catalog: pd.DataFrame
    leaves: list[StoredLeaf]
    left_out: pd.DataFrame

    @property
    def settings(self) -> ImageSettings:
        """The settings that all `leaves` share."""
        return self.leaves[0].settings

    def load_leaf(self, row: int) -> Leaf:
        """Return the leaf in `row` of `catalog`."""
        return self.leaves[row].load()

    def assign_columns(self, **columns: object) -> ImageSet:
        """Return a copy with `columns` added to `catalog`."""
        return replace(self, catalog=self.catalog.assign(**columns))

    def exclude_rows(self, reasons: pd.Series) -> ImageSet:
        """Return a copy in which each row with a non-missing reason is moved to `left_out`."""
        is_kept = reasons.isna().to_numpy()
        texts = [
            reason if leaf.leaf_index is None else f"leaf {leaf.leaf_index}: {reason}"
            for leaf, reason in zip(self.leaves, reasons, strict=True)
        ]
        excluded = pd.DataFrame({"path": self.catalog["path"], "reason": texts})[~is_kept]
        return ImageSet(
            self.catalog[is_kept].reset_index(drop=True),
            [self.leaves[row] for row in np.flatnonzero(is_kept)],
            pd.concat([self.left_out, excluded], ignore_index=True),
        )


def open_images(catalog: pd.DataFrame, settings: ImageSettings, *, jobs: Jobs = -1) -> ImageSet:
    """Load every image into the cache, and exclude those that are missing, damaged or blank.

    Parameters
    ----------
    catalog : DataFrame
        With a `path` column. A row with a `leaf_index` selects that leaf, whatever
        `settings.leaves` is, and a row with a `mask` is not segmented.
    settings : ImageSettings
    jobs : int or Executor
        A thread count, or a cluster's executor.

    Returns
    -------
    ImageSet
    """
    rows, settings = catalog.reset_index(drop=True), settings.resolve_defaults(catalog)
    leaves = _make_references(rows, settings)
    images = ImageSet(rows, leaves, pd.DataFrame(columns=["path", "reason"]))
    # Overrides are read on this machine, also where `jobs` is a cluster.
    images, leaves = _map_or_exclude(_identify_leaf, images, count_workers(jobs), "finding images")
    images = replace(images, leaves=leaves).assign_columns(content=[x.content for x in leaves])
    images, flags = _expand_leaves(images, settings, jobs)
    listed_flags = images.catalog.get("flags", [""] * len(flags))
    images = images.assign_columns(flags=list(map(_merge_flags, listed_flags, flags, strict=True)))
    if _FAILURE_COLUMN in rows:
        images = images.exclude_rows(images.catalog.pop(_FAILURE_COLUMN))
    order = np.argsort(pd.Index(rows["path"].unique()).get_indexer(images.left_out["path"]))
    return replace(images, left_out=images.left_out.iloc[order].reset_index(drop=True))


def compute_leaves_key(leaves: Sequence[StoredLeaf]) -> str:
    """Return one cache key for the pixels of all `leaves`, hashing the loading code once.

    Parameters
    ----------
    leaves : sequence of StoredLeaf

    Returns
    -------
    str
    """
    return compute_key(StoredLeaf, [leaf.data_key for leaf in leaves])


def catch_image_error[Output](
    function: Callable[[StoredLeaf], Output], leaf: StoredLeaf
) -> Output | ImageError:
    """Return `function(leaf)`, or the `ImageError` that it causes, without the path prefix.

    Parameters
    ----------
    function : callable
    leaf : StoredLeaf

    Returns
    -------
    object or ImageError
    """
    try:
        with convert_image_errors(leaf.path):
            return function(leaf)
    except ImageError as error:  # a new one, because the traceback holds the image in memory
        return ImageError(str(error).removeprefix(f"{leaf.path}: "))


def omit_encoding_failures[Output](
    function: Callable[[pd.DataFrame], Output], catalog: pd.DataFrame
) -> Output:
    """Return `function(catalog)`, repeating the call without the images that fail to encode.

    `open_images` lists those images in `left_out`. If most images fail, the cause is not one
    image, and the `EncodingError` is raised.

    Parameters
    ----------
    function : callable
    catalog : DataFrame

    Returns
    -------
    object
        The output of `function`.
    """
    reasons: dict[str, str] = {}
    while True:
        try:
            return function(catalog)
        except EncodingError as error:
            previous_count = len(reasons)
            reasons |= error.args[0]
            if len(reasons) == previous_count or 2 * len(reasons) > len(catalog):
                raise
            catalog = catalog.assign(**{_FAILURE_COLUMN: catalog["path"].map(reasons)})


def compute_median_size(catalog: pd.DataFrame) -> int:
    """Return the median longer side of the readable images in pixels, from their headers.

    Parameters
    ----------
    catalog : DataFrame

    Returns
    -------
    int
    """

    def read_longer_side(path: str) -> int:
        with suppress(ImageError):
            return max(read_image_size(path))
        return 0

    sides = [side for side in map_parallel(read_longer_side, catalog["path"].tolist()) if side]
    return round(np.median(sides)) if sides else PAPER_RESOLUTION


def choose_default_resolution(catalog: pd.DataFrame) -> int:
    """Return the paper's 1,024 px, or the collection's median size if that is smaller.

    Parameters
    ----------
    catalog : DataFrame

    Returns
    -------
    int
    """
    return max(MIN_RESOLUTION, min(PAPER_RESOLUTION, compute_median_size(catalog)))


def compute_catalog_fingerprint(catalog: pd.DataFrame) -> str:
    """Return a hash of the images' bytes, overrides and labels, independent of paths and order.

    Parameters
    ----------
    catalog : DataFrame

    Returns
    -------
    str
    """

    def hash_image(leaf: StoredLeaf) -> str:
        with suppress(ImageError):
            leaf = _identify_leaf(leaf)
            index = "" if leaf.leaf_index is None else f":{leaf.leaf_index}"
            return leaf.content + leaf.override_hash + leaf.mask_content + index
        return ""

    labels = catalog[["species", "genus", "family", "order", "label"]].fillna("").to_numpy()
    hashes = map_parallel(hash_image, _make_references(catalog, ImageSettings()))
    return compute_key(sorted(zip(hashes, labels.tolist(), strict=True)))


def _map_or_exclude[Output](
    function: Callable[[StoredLeaf], Output], images: ImageSet, jobs: Jobs, label: str
) -> tuple[ImageSet, list[Output]]:
    """Return the images on which `function` succeeds, and its output for each."""
    work = partial(catch_image_error, function)
    outputs = map_parallel(work, images.leaves, jobs=jobs, label=label)
    reasons = pd.Series([str(x) if isinstance(x, ImageError) else None for x in outputs])
    return images.exclude_rows(reasons), [x for x in outputs if not isinstance(x, ImageError)]


def _get_column(catalog: pd.DataFrame, name: str) -> list[Any]:
    """Return the values of an optional column, with None for each missing one."""
    return [None if pd.isna(x) else x for x in catalog.get(name, [None] * len(catalog))]


def _make_references(catalog: pd.DataFrame, settings: ImageSettings) -> list[StoredLeaf]:
    """Return a `StoredLeaf` without fingerprints for each row."""
    leaves = []
    columns = (_get_column(catalog, name) for name in ("path", "leaf_index", "mask", "original"))
    for path, index, mask_path, original in zip(*columns, strict=True):
        # The `leaf_index` of a prepared image refers to its original.
        index = None if index is None or original is not None else int(index)
        check_leaf_selection("largest" if index is None else "all", settings.prepare)
        mask_path = mask_path if settings.prepare else None
        leaves.append(StoredLeaf(path, "", settings, leaf_index=index, mask_path=mask_path))
    return leaves


def _identify_leaf(leaf: StoredLeaf) -> StoredLeaf:
    """Return `leaf` with the fingerprints and the override of its files."""
    content = compute_fingerprint(leaf.path)
    if leaf.mask_path:
        check_mask_size(read_image_size(leaf.mask_path), leaf.path, f"mask {leaf.mask_path}")
        leaf = replace(leaf, mask_content=compute_fingerprint(leaf.mask_path))
    return replace(leaf, content=content, correction=get_override(leaf.path, content))


def _expand_leaves(
    images: ImageSet, settings: ImageSettings, jobs: Jobs
) -> tuple[ImageSet, list[list[str]]]:
    """Load each image once, and return a row and the quality flags for each usable leaf."""
    tasks = []
    for leaf, original in zip(images.leaves, _get_column(images.catalog, "original"), strict=True):
        is_sheet = leaf.leaf_index is not None or (settings.leaves == "all" and original is None)
        tasks.append((replace(leaf, leaf_index=None), is_sheet))
    unique, read_flags = list(dict.fromkeys(tasks)), partial(_read_flags, compute_key(_read_flags))
    outputs = map_parallel(read_flags, unique, jobs=jobs, label="reading images")
    results = dict(zip(unique, outputs, strict=True))

    rows, leaves, flags, reasons = [], [], [], []
    for row, (leaf, task) in enumerate(zip(images.leaves, tasks, strict=True)):
        entries = results[task]
        if leaf.leaf_index is not None:
            reason = f"leaf_index must be from 0 to {len(entries) - 1}"
            entries = {leaf.leaf_index: entries.get(leaf.leaf_index, entries.get(None, reason))}
        for index, entry in entries.items():
            rows.append(row)
            leaves.append(leaf if index is None else replace(leaf, leaf_index=index))
            reasons.append(entry if isinstance(entry, str) else None)
            if not isinstance(entry, str):
                flags.append(entry)
    catalog = images.catalog.iloc[rows].reset_index(drop=True)
    if settings.leaves == "all":
        indices = pd.Series([leaf.leaf_index for leaf in leaves], dtype="Int64")
        catalog["leaf_index"] = indices.fillna(catalog.get("leaf_index", pd.NA))
    images = replace(images, catalog=catalog, leaves=leaves)
    return images.exclude_rows(pd.Series(reasons, dtype=object)), flags


def _read_flags(code_key: str, task: tuple[StoredLeaf, bool]) -> dict[int | None, list[str] | str]:
    """Return the quality flags of each leaf of an image, or the reason why it is unusable.

    `task` is the image, and whether to load all its leaves. The index None stands for the largest
    leaf or the whole image. The flags' own cache entry saves reading the pixels again.
    """
    image, is_sheet = task

    def compute_entry() -> Arrays:
        leaves = image.store_all_leaves() if is_sheet else {0: image.load()}
        flags = {str(i): np.array(leaf.flags, str) for i, leaf in leaves.items() if leaf}
        return flags | {"count": np.array(len(leaves))}

    key = compute_key(code_key, image.data_key, is_sheet)
    entry = catch_image_error(lambda _: get_or_compute(key, compute_entry), image)
    if isinstance(entry, ImageError):
        return {None: str(entry)}
    return {
        index if is_sheet else None: (
            entry[str(index)].tolist() if str(index) in entry else EXCLUDED_REASON
        )
        for index in range(entry["count"])
    }


def _serialize_leaf(leaf: Leaf) -> Arrays:
    mask = None if leaf.mask is None else np.packbits(leaf.mask)
    flags = np.array(leaf.flags, str)
    arrays = {"grey": leaf.grey, "flags": flags, "mask": mask, "colour": leaf.colour}
    return {name: array for name, array in arrays.items() if array is not None}


def _merge_flags(cell: object, flags: list[str]) -> str:
    """Append `flags` to a cell of the `flags` column, without repetition."""
    listed = map(str.strip, cell.split(FLAG_SEPARATOR)) if isinstance(cell, str) else []
    return FLAG_SEPARATOR.join(dict.fromkeys(filter(None, [*listed, *flags])))
