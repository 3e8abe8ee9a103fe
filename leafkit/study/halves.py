"""Splits that nest in halves of a whole collection, so that its experiments share features.

For each repeat, the collection is halved by species and, for the paper's random splits, by
specimen. One codebook is learned from the leaves that are on the training side of both halves, so
no test leaf of any nested experiment reaches it.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from leafkit._cache import get_size_limit
from leafkit._parallel import Jobs
from leafkit.study.images import ImageSet, ImageSettings, StoredLeaf, open_images
from leafkit.study.splitting import (
    Split,
    SplitPlan,
    SplitSettings,
    draw_split,
    group_collection,
    plan_splits,
    sort_splits,
)

_HALF = 0.5
#: Pixels are cached only if square images would fill at most this fraction of the cache.
_MAX_PIXEL_FRACTION = 0.5


@dataclass(frozen=True)
class _Collection:
    """The usable leaves, and each one's group for each unit that a half keeps together."""

    images: ImageSet
    groups: dict[str, np.ndarray]


class SharedHalves:
    """Halves of one collection, in which `evaluate(..., halves=...)` nests its splits.

    Sparse-coding experiments that nest share one codebook for each repeat and resolution, and so
    each leaf's cached features. An experiment does not nest, and is split as usual, if it keeps
    genera or families together, has fixed lists or another training fraction, uses images outside
    `catalog`, or would have a group on both sides or a class on only one.

    Parameters
    ----------
    catalog : DataFrame
        The whole collection.
    rank : str
        The column by which the halves are stratified. They also balance each order.
    image_settings : ImageSettings
        Decides which images are usable. An experiment may change `resolution` and `colour`.
    """

    def __init__(self, catalog: pd.DataFrame, rank: str, image_settings: ImageSettings) -> None:
        self.catalog, self.rank = catalog, rank
        self.image_settings = image_settings.resolve_defaults(catalog)
        self._collection: _Collection | None = None

    def plan_splits(
        self,
        catalog: pd.DataFrame,
        settings: SplitSettings,
        image_settings: ImageSettings,
        *,
        jobs: Jobs = -1,
    ) -> SplitPlan:
        """Return the result of `plan_splits`, with nested splits if they are possible.

        Parameters
        ----------
        catalog : DataFrame
            The experiment's rows.
        settings, image_settings, jobs
            As in `plan_splits`.

        Returns
        -------
        SplitPlan
            If it is nested, with `codebook_leaves`.
        """
        requested, base = image_settings.resolve_defaults(catalog), self.image_settings
        if replace(requested, resolution=base.resolution, colour=base.colour) == base:
            plan = plan_splits(catalog, settings, base, jobs=jobs)
            if nested := self._nest_splits(plan, requested, jobs):
                return nested
            if requested == base:
                return plan
        return plan_splits(catalog, settings, image_settings, jobs=jobs)

    def _nest_splits(
        self, plan: SplitPlan, image_settings: ImageSettings, jobs: Jobs
    ) -> SplitPlan | None:
        """Return `plan` with nested splits and with `image_settings`, or None if it cannot nest."""
        unit, train_size = plan.settings.keep_together, plan.settings.train_size
        if unit not in ("species", "specimen") or not train_size or _HALF != train_size < 1:
            return None
        collection = self._open_collection(jobs)
        leaves, table = collection.images.leaves, collection.images.catalog
        indices = {leaf.data_key: row for row, leaf in enumerate(leaves)}
        rows = np.array([indices.get(leaf.data_key, -1) for leaf in plan.images.leaves])
        if unit not in collection.groups or rows.min() < 0:
            return None
        splits, codebook_splits = [], []
        classes, parents = (table[name].fillna("").to_numpy(str) for name in (self.rank, "order"))
        for repeat, own_split in enumerate(plan.splits):
            is_training = {
                name: draw_half(classes, parents, groups, (plan.settings.seed, repeat, index))
                for index, (name, groups) in enumerate(collection.groups.items())
            }
            is_source = np.all([*is_training.values(), classes != ""], axis=0)
            if train_size == _HALF:
                is_selected = is_training[unit][rows]
                split = Split(np.flatnonzero(is_selected), np.flatnonzero(~is_selected))
            else:  # a count for each class: test only the groups that the codebook has not seen
                groups = collection.groups[unit]
                is_seen = np.isin(groups[rows], groups[is_source])
                is_seen = np.isin(plan.groups, plan.groups[is_seen])
                split = Split(own_split.train, own_split.test[~is_seen[own_split.test]])
            if not is_source.any() or not _is_valid_split(plan, split):
                return None
            splits.append(split)
            codebook_splits.append(Split(np.flatnonzero(is_source), rows[:0]))
        leaves = _apply_settings(leaves, image_settings, len(leaves))
        own_leaves = _apply_settings(plan.images.leaves, image_settings, len(leaves))
        sources = sort_splits(codebook_splits, table, classes)
        return replace(
            plan,
            images=replace(plan.images, leaves=own_leaves),
            splits=sort_splits(splits, plan.images.catalog, plan.labels),
            codebook_leaves=[[leaves[row] for row in source.train] for source in sources],
        )

    def _open_collection(self, jobs: Jobs) -> _Collection:
        """Read and group the collection at the first call."""
        if self._collection is None:
            images = open_images(self.catalog, self.image_settings, jobs=jobs)
            self._collection = _Collection(images, group_collection(images, self.rank, jobs))
        return self._collection


def draw_half(
    classes: np.ndarray, parents: np.ndarray, groups: np.ndarray, seed: Sequence[int]
) -> np.ndarray:
    """Draw half of each class, and of each parent of classes, in whole groups.

    Each class is halved by `draw_split`. Its sides are then exchanged if that balances its parent,
    so that the classes of one group each do not all fall on one side.

    Parameters
    ----------
    classes, parents : ndarray of str, shape (n_images,)
        Such as families and their orders.
    groups : ndarray of int, shape (n_images,)
        Numbered from 0 without gaps. A group that spans classes counts in the first by name.
    seed : sequence of int

    Returns
    -------
    ndarray of bool, shape (n_images,)
        True on the training side.
    """
    table = pd.DataFrame({"name": classes, "parent": parents, "group": groups})
    table = table.sort_values(["name", "parent"]).groupby("group").transform("first").sort_index()
    signs = np.full(len(groups), -1)
    strata = (table["parent"] + "/" + table["name"]).to_numpy(str)
    signs[draw_split(strata, groups, _HALF, seed).train] = 1
    for parent, members in table.groupby("parent"):
        rng = np.random.default_rng([*seed, zlib.crc32(str(parent).encode(errors="replace"))])
        class_rows = [rows.index.to_numpy() for _, rows in members.groupby("name")]
        class_rows = [class_rows[index] for index in rng.permutation(len(class_rows))]
        surplus = 0
        for rows in sorted(class_rows, key=lambda rows: -abs(signs[rows].sum())):
            signs[rows] *= -np.sign(surplus * signs[rows].sum()) or rng.choice([-1, 1])
            surplus += signs[rows].sum()
    return signs > 0


def can_cache_pixels(image_count: int, resolution: int) -> bool:
    """Return whether a collection's images at `resolution` leave room for its features.

    Parameters
    ----------
    image_count, resolution : int

    Returns
    -------
    bool
    """
    return image_count * resolution**2 <= _MAX_PIXEL_FRACTION * get_size_limit()


def _is_valid_split(plan: SplitPlan, split: Split) -> bool:
    """Return whether every class is on both sides of `split`, and no group is."""
    has_all_classes = all(set(plan.labels[side]) == set(plan.labels) for side in split)
    return has_all_classes and not np.isin(plan.groups[split.test], plan.groups[split.train]).any()


def _apply_settings(
    leaves: list[StoredLeaf], settings: ImageSettings, collection_size: int
) -> list[StoredLeaf]:
    """Return `leaves` with `settings`.

    Smaller images are reduced from the cached ones. Others are read again, and are not cached if
    the collection would displace its own features.
    """
    base, resolution = leaves[0].settings, settings.resolution or 0
    if base == settings:
        return leaves
    if base.colour == settings.colour and resolution < (base.resolution or 0):
        return [replace(x, settings=settings, source_resolution=base.resolution) for x in leaves]
    is_cached = can_cache_pixels(collection_size, resolution)
    return [replace(leaf, settings=settings, is_cached=is_cached) for leaf in leaves]
