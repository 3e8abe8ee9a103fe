"""Count the work of a run of notebooks on an empty cache, in the units of `estimate.COSTS`."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from leafkit.batch.context import PROFILES
from leafkit.batch.manifest import resolve_source
from leafkit.data.catalog import read_catalog
from leafkit.data.synthetic import is_synthetic
from leafkit.errors import InputError, UnsupportedError
from leafkit.models.method import METHODS, is_method_installed
from leafkit.study import subsets
from leafkit.study.comparison import PUBLISHED_RESOLUTION
from leafkit.study.differences import PROFILE_SIZES
from leafkit.study.halves import can_cache_pixels
from leafkit.study.images import compute_median_size

#: For each notebook, the values of the parameters that were given.
type Arguments = Mapping[Path, Mapping[str, Any]]
#: A stage, what identifies its cache entries (None if no other notebook shares them), and units.
type Item = tuple[str, Any, float]

_SIZE_SAMPLE_COUNT = 200  # image headers that are read
_CODING_EXPONENT = 0.75  # of the area, because the patches of a larger image have sparser codes
_DEFAULT_STEP, _DENG_RESOLUTION = 6, 300
_QUICK_DEEP_SIDE, _MAX_DEEP_SIDE = 224, 518
_MAX_MAP_SPLITS, _MAX_MAPS_PER_CLASS = 3, 50  # about those of `find_top_patches`


@dataclass(frozen=True)
class Sizes:
    """The collection and the sizes of one notebook, after the profile has supplied its defaults."""

    given: Mapping[str, Any]
    catalog: pd.DataFrame
    source_side: int
    repeats: int
    resolution: int
    n_atoms: int
    n_batches: int

    @property
    def area(self) -> float:
        """The square of `resolution`, in megapixels."""
        return self.resolution**2 / 1e6

    def get_threshold(self, published: int) -> int:
        """Return the profile's value for a minimum class size of the paper."""
        return PROFILES[self.given["profile"]].thresholds.get(published, published)

    def select_classes(self, published: int = 100, rank: str | None = None) -> pd.Series:
        """Return the image count of each class that reaches a threshold of the paper."""
        rank = rank or ("family" if self.catalog["family"].nunique() > 1 else "label")
        counts = self.catalog[rank].value_counts()
        return counts[counts >= (self.given.get("min_images") or self.get_threshold(published))]


def resolve_sizes(arguments: Arguments) -> dict[str, Sizes]:
    """Read the catalogue, and return the sizes of each notebook by its two-digit number."""
    options = {name: value for values in arguments.values() for name, value in values.items()}
    if (profile := PROFILES.get(options["profile"])) is None:
        raise InputError(f"the profile must be {' or '.join(PROFILES)}, not {options['profile']!r}")
    source = options["data"]
    source = f"synthetic:{profile.synthetic_leaf_count}" if source == "synthetic" else source
    catalog = read_catalog(resolve_source(source), options.get("synonyms"), options.get("encoding"))
    side = compute_median_size(catalog.iloc[:: math.ceil(len(catalog) / _SIZE_SAMPLE_COUNT)])
    sizes = {}
    for path, values in arguments.items():
        resolution = min(profile.max_resolution, side)
        sizes[path.stem[:2]] = Sizes(
            values,
            catalog,
            side,
            values.get("repeats") or profile.repeats,
            values.get("resolution") or (_DENG_RESOLUTION if path.stem[:2] == "08" else resolution),
            values.get("n_atoms") or profile.n_atoms,
            values.get("n_batches") or profile.n_batches,
        )
    return sizes


def count_work(sizes: Mapping[str, Sizes]) -> dict[str, dict[str, float]]:
    """Return each notebook's units of each stage. Shared work counts in the first that needs it."""
    work: dict[str, dict[str, float]] = {}
    cached_units: dict[tuple, float] = defaultdict(float)
    for number, notebook in sizes.items():
        work[number] = defaultdict(float)
        for stage, key, units in _list_notebook_items(number, notebook):
            work[number][stage] += max(0, units - cached_units[stage, key])
            if key is not None:
                cached_units[stage, key] = max(units, cached_units[stage, key])
    return work


def _list_notebook_items(number: str, sizes: Sizes) -> Iterator[Item]:
    given, classes = sizes.given, sizes.select_classes()
    count, total, deng = classes.sum(), len(sizes.catalog), PROFILE_SIZES[given["profile"]]
    if number == "08":
        total = classes[: given.get("class_count") or deng.class_count].sum()
    yield from _list_reading_items(sizes, total)
    if number in ("00", "02", "04", "07", "11", "12"):
        repeats = 1 if number == "02" else sizes.repeats
        yield from _list_method_items(replace(sizes, repeats=repeats), "paper", count)
    match number:
        case "03":
            for rank in (None, "order"):
                for published in (100, 50):
                    count = sizes.select_classes(published, rank).sum()
                    yield from _list_coding_items(sizes, count, "paper")
                    for unit in ("species", "specimen")[: 1 + (given["profile"] == "paper")]:
                        yield from _list_fitting_items(sizes, count, (rank, published, unit))
        case "04" | "12":
            map_count = (classes // 2).clip(upper=_MAX_MAPS_PER_CLASS).sum()
            map_count *= min(sizes.repeats, _MAX_MAP_SPLITS)
            yield "mapping", "paper", map_count * sizes.area
            yield "coding", "maps", map_count * _compute_coding_units(sizes)
            if number == "12":
                yield from _list_method_items(sizes, "characters", count)
        case "05":
            yield from _list_generalization_items(sizes)
        case "06":
            yield from _list_resolution_items(sizes)
        case "07":
            for method in ("shape-context", "outline"):
                yield from _list_method_items(sizes, method, count)
        case "08":
            word_counts = given.get("words") or deng.word_counts
            pair_count, pair_words = classes.head(4).sum(), given.get("pair_words")
            yield from _list_word_items(sizes, pair_count, [pair_words or deng.pair_word_count] * 3)
            largest = classes[: given.get("class_count") or deng.class_count]
            word_counts = [*word_counts] * 4 + [word_counts[-1]] * 2
            yield from _list_word_items(sizes, largest.sum(), word_counts)
            yield from _list_selection_items(sizes, largest)
            yield from _list_selection_items(sizes, classes.head(4))
        case "09":
            method = given.get("method") or ("deep" if is_method_installed("deep") else "traits")
            count = sizes.select_classes(50).sum()
            yield from _list_method_items(sizes, method, count)
            for stage, _, units in _list_method_items(sizes, method, count):
                if stage == method:  # the torn copies
                    yield stage, None, units
        case "10":
            for method in filter(is_method_installed, given.get("methods") or METHODS):
                yield from _list_method_items(sizes, method, count)
                yield from _list_fitting_items(sizes, count, None)  # the calibration
        case "11":
            yield "traits", None, count
            for _ in range(3):
                yield from _list_fitting_items(sizes, count, None)


def _list_generalization_items(sizes: Sizes) -> Iterator[Item]:
    """List the work of notebook 05, whose held-out taxa and collections share no codebook."""

    def count_rows(select: Callable[..., pd.DataFrame], *published: int) -> int:
        try:
            return len(select(sizes.catalog, *map(sizes.get_threshold, published)))
        except UnsupportedError:
            return 0

    collection_count = count_rows(subsets.orders_in_collections, 50)
    taxon_counts = [count_rows(subsets.families_with_genera, 25, 100)]
    taxon_counts += [count_rows(subsets.orders_with_families, 50)]
    for count in filter(None, [*taxon_counts, collection_count]):
        yield from _list_coding_items(sizes, count, "paper")
        yield from _list_fitting_items(sizes, count, None)
    for count in filter(None, [*taxon_counts, collection_count, collection_count]):
        yield from _list_coding_items(sizes, count, None)
        yield from _list_fitting_items(sizes, count, None)


def _list_resolution_items(sizes: Sizes) -> Iterator[Item]:
    """List the work of notebook 06."""
    is_paper, counts = sizes.given["profile"] == "paper", sizes.select_classes(100, "order")
    count = max(counts.sum(), sizes.select_classes().sum())
    limit = math.inf if is_paper else PROFILES["quick"].max_resolution
    for side in sizes.given.get("resolutions") or [x for x in PUBLISHED_RESOLUTION if x <= limit]:
        resized = replace(sizes, resolution=side)
        if side > sizes.resolution:
            is_cached = can_cache_pixels(len(sizes.catalog), side)
            yield from _list_reading_items(resized, count, is_cached=is_cached)
        yield from _list_coding_items(resized, count, "paper")
        for rank in (None, "order"):
            yield from _list_fitting_items(resized, count, (rank, 100, "species"))
    for _ in range(2):  # the five training sizes of Fig. S3 cost about two full evaluations
        yield from _list_fitting_items(sizes, sizes.select_classes(400, "order").sum(), None)


def _list_method_items(sizes: Sizes, method: str, count: int) -> Iterator[Item]:
    """List the work of one evaluation of `method` on `count` images."""
    deng = PROFILE_SIZES[sizes.given["profile"]]
    key = (None, 100, "species") if method == "paper" else method
    yield from _list_fitting_items(sizes, count, key)
    match method:
        case "paper" | "outline":
            yield from _list_coding_items(sizes, count, method)
        case "shape-context":
            yield "matching", method, count**2
        case "bag-of-words" | "differences":
            word_count = sizes.given.get("n_words") or deng.word_counts[-1]
            yield from _list_word_items(sizes, count, [word_count])
            if method == "differences":
                yield from _list_selection_items(sizes, sizes.select_classes())
        case "deep":
            side = _QUICK_DEEP_SIDE if sizes.given["profile"] == "quick" else sizes.resolution
            side = sizes.given.get("side") or min(max(side, _QUICK_DEEP_SIDE), _MAX_DEEP_SIDE)
            yield from _list_reading_items(sizes, count, channel_count=3)
            yield method, side, count * side**2 / 1e6
        case "traits" | "characters":
            yield method, sizes.resolution, count


def _list_reading_items(
    sizes: Sizes, count: int, channel_count: int = 1, *, is_cached: bool = True
) -> Iterator[Item]:
    key = sizes.resolution, channel_count
    if is_synthetic(sizes.catalog["path"].iloc[0]):
        yield "drawing", key, count
    else:
        yield "decoding", key, count * sizes.source_side**2 / 1e6
        yield "segmenting", "plans", count * sizes.given.get("prepare", True)
    yield "pixels", key, count * sizes.area * channel_count
    yield "stored pixels", key, count * sizes.area * channel_count * is_cached


def _list_coding_items(sizes: Sizes, count: int, name: str | None) -> Iterator[Item]:
    """List the work of the codebooks and features. Only those with a `name` are shared."""
    is_shared = name and sizes.given.get("share_codebooks", True)
    key = (name, sizes.resolution) if is_shared else None
    coding_stage = "outline coding" if name == "outline" else "coding"
    yield "sift", key, count * sizes.area
    yield "codebook", key, sizes.repeats * sizes.n_batches * sizes.n_atoms * (count > 0)
    yield coding_stage, key, count * sizes.repeats * _compute_coding_units(sizes)
    yield "features", key, count * sizes.repeats * sizes.n_atoms


def _compute_coding_units(sizes: Sizes) -> float:
    density = (_DEFAULT_STEP / (sizes.given.get("step") or _DEFAULT_STEP)) ** 2
    return sizes.area**_CODING_EXPONENT * density * sizes.n_atoms


def _list_fitting_items(sizes: Sizes, count: int, name: Any) -> Iterator[Item]:
    key = name and (name, sizes.resolution)
    yield "fitting", key, sizes.repeats * count
    yield "kernel", key, sizes.repeats * count**2 * sizes.n_atoms


def _list_word_items(sizes: Sizes, count: int, word_counts: list[int]) -> Iterator[Item]:
    """List the work of one evaluation of a bag of words for each of `word_counts`."""
    for word_count in word_counts:
        yield "sift", None, (1 + sizes.repeats / 2) * count * sizes.area
        yield "voting", None, sizes.repeats * count * sizes.area * word_count
        yield "features", None, sizes.repeats * count * word_count
        yield from _list_fitting_items(replace(sizes, n_atoms=word_count), count, None)


def _list_selection_items(sizes: Sizes, classes: pd.Series) -> Iterator[Item]:
    centre_count = sizes.given.get("n_centres") or PROFILE_SIZES[sizes.given["profile"]].n_centres
    yield "selecting", None, sizes.repeats * len(classes) * centre_count**1.5
