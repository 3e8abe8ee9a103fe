"""Training and test sets without data leakage.

The leaves of one image, images of one specimen, duplicates and, by default, images of one species
form a group, which is never on both sides of a split. `plan_splits` selects the images and draws
the splits, and `SplitProtocol` states what their scores measure.
"""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from leafkit._parallel import Jobs
from leafkit.errors import InputError, UnsupportedError
from leafkit.study.duplicates import find_duplicate_groups
from leafkit.study.exclusions import ExclusionReason, find_leafless_classes
from leafkit.study.images import MIN_RESOLUTION, ImageSet, ImageSettings, StoredLeaf, open_images
from leafkit.study.subsets import PLURALS, well_sampled

SEEN_SPECIES_LABEL = "recognition of possibly seen species"
MAX_REPEATS = 1000
_NESTED_LABEL = "nested in halves of the whole collection"
# For each value of `keep_together`, the columns in which an equal value puts rows in one group.
_GROUP_COLUMNS = {
    "specimen": ("image_group", "specimen"),
    "species": ("image_group", "specimen", "unnamed_group", "lineage"),
    "genus": ("image_group", "specimen", "unnamed_group", "lineage", "genus"),
    "family": ("image_group", "specimen", "unnamed_group", "lineage", "genus", "family"),
}
_RANKS_ABOVE_SPECIES = ("genus", "family", "order")
_TRAIN, _TEST, _UNASSIGNED = range(3)


@dataclass(frozen=True)
class SplitSettings:
    """Which classes are used and how they are split. `evaluate` documents each field."""

    rank: str = "family"
    min_images: int = 10
    repeats: int = 10
    train_size: float | None = None
    keep_together: str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if not 1 <= self.repeats <= MAX_REPEATS:
            raise InputError(f"repeats must be 1 to {MAX_REPEATS:,}, not {self.repeats}")
        if self.seed < 0:
            raise InputError(f"seed must be 0 or more, not {self.seed}")
        size = self.train_size
        if size is not None and not (0 < size < 1 or (size >= 1 and float(size).is_integer())):
            raise InputError(
                f"train_size must be a fraction below 1 or a count of images a class, not {size}"
            )


class Split(NamedTuple):
    """Row indices of the training and test images."""

    train: np.ndarray
    test: np.ndarray


@dataclass(frozen=True)
class SplitProtocol:
    """How the images of an experiment were split.

    Attributes
    ----------
    kind : str
        The type of split, in a few words.
    description : str
        `kind`, the training size, and the counts of what was and was not grouped.
    possibly_seen_species : bool
        Whether the rank is above species and test species may also be in training, so that the
        score is not an accuracy on new species.
    """

    kind: str
    description: str
    possibly_seen_species: bool

    @property
    def short_text(self) -> str:
        """`kind` and the label of the score, for figure footers."""
        return self.kind + (f": {SEEN_SPECIES_LABEL}" if self.possibly_seen_species else "")

    @property
    def full_text(self) -> str:
        """`description` and the label of the score."""
        return self.description + (f"; {SEEN_SPECIES_LABEL}" if self.possibly_seen_species else "")


@dataclass(frozen=True)
class SplitPlan:
    """The images and splits of an experiment, independent of its method.

    Attributes
    ----------
    images : ImageSet
        The images used, and the reasons for excluding others.
    labels, groups : ndarray of shape (n_images,)
        The class of each image, and an integer shared by images that stay on one side.
    splits : list of Split
        One for each repeat, or one for fixed lists. Rows are ordered by image content.
    classes_left_out : dict
        The reason for each excluded class.
    settings : SplitSettings
        With the defaults resolved; `train_size` is None for fixed lists.
    codebook_leaves : list of list of StoredLeaf, optional
        For each split that nests in `SharedHalves`, the leaves from which a sparse-coding method
        learns its codebook, instead of the split's training set.
    """

    images: ImageSet
    labels: np.ndarray
    groups: np.ndarray
    splits: list[Split]
    classes_left_out: dict[str, str]
    settings: SplitSettings
    codebook_leaves: list[list[StoredLeaf]] | None = None

    def get_leaves(self, rows: np.ndarray) -> list[StoredLeaf]:
        """Return the `StoredLeaf` of each row index."""
        return [self.images.leaves[row] for row in rows]

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return the number of splits. As in scikit-learn, the arguments are ignored."""
        return len(self.splits)

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[Split]:
        """Iterate over the splits, so that the plan can be scikit-learn's `cv=`.

        Parameters
        ----------
        X : array-like of shape (n_images, n_features)
            One row for each row of `images.catalog`.
        y, groups : object
            Ignored.

        Returns
        -------
        iterator of Split
        """
        if (row_count := X.shape[0] if hasattr(X, "shape") else len(X)) != len(self.labels):
            raise InputError(
                f"X has {row_count} rows, but the plan has {len(self.labels)} images; "
                "X needs one row for each row of plan.images.catalog"
            )
        return iter(self.splits)

    def export_settings(self) -> dict[str, Any]:
        """Return the split and image settings under the keywords of `evaluate`, for JSON."""
        names = "resolution", "prepare", "leaves", "segmenter"
        return asdict(self.settings) | {name: getattr(self.images.settings, name) for name in names}

    @cached_property
    def protocol(self) -> SplitProtocol:
        """What the splits keep together, and what their scores measure."""
        protocol = _describe_protocol(self.images.catalog, self.settings)
        if self.codebook_leaves is None:
            return protocol
        return replace(protocol, description=f"{protocol.description}; {_NESTED_LABEL}")


def plan_splits(
    catalog: pd.DataFrame,
    settings: SplitSettings,
    image_settings: ImageSettings,
    *,
    training_only: bool = False,
    jobs: Jobs = -1,
) -> SplitPlan:
    """Read the images, exclude the unusable images and classes, and draw the splits.

    Parameters
    ----------
    catalog : DataFrame
    settings : SplitSettings
    image_settings : ImageSettings
    training_only : bool
        Whether to make one split that trains on every image and tests none.
    jobs : int or Executor
        A thread count, or a cluster's executor.

    Returns
    -------
    SplitPlan
    """
    rank, train_size, unlisted = settings.rank, settings.train_size, catalog.iloc[:0]
    if _has_lists(catalog):
        is_listed = catalog["split"].isin(["train", "test"])
        catalog, unlisted = catalog[is_listed], catalog[~is_listed]
    if train_size or not _has_lists(catalog):
        catalog = catalog.drop(columns="split", errors="ignore")
        train_size = int(train_size) if train_size and train_size >= 1 else train_size or 0.5
    # The leaves of an image cannot be counted before it is segmented.
    counts_leaves = image_settings.leaves == "all"
    candidates = well_sampled(catalog, rank, 1 if counts_leaves else settings.min_images)
    unit = _choose_unit(candidates, rank, settings.keep_together)

    images = open_images(candidates, image_settings.resolve_defaults(catalog), jobs=jobs)
    if images.catalog.empty:
        path, reason = images.left_out.iloc[0]
        raise InputError(f"none of the images can be read; the first is {path}: {reason}")
    if counts_leaves:
        large_classes = well_sampled(images.catalog, rank, settings.min_images)
        unit = _choose_unit(large_classes, rank, settings.keep_together)
    settings = replace(settings, train_size=train_size, keep_together=unit)
    is_too_small = catalog[rank].notna() & ~catalog[rank].isin(candidates[rank])
    images = _exclude_conflicting_duplicates(images, catalog[is_too_small], rank, jobs)
    images = images.assign_columns(unnamed_group=group_unnamed_rows(images.catalog, rank, unit))
    if train_size is None:
        images = images.exclude_rows(_find_leaking_rows(images.catalog, unit))

    plan = _split_classes(images, catalog[rank], settings, training_only)
    unlabelled = catalog.loc[catalog[rank].isna(), ["path"]]
    left_out = [
        images.left_out,
        unlisted[["path"]].assign(reason=ExclusionReason.UNLISTED.value),
        unlabelled.assign(reason=ExclusionReason.UNLABELLED.format(rank=rank)),
    ]
    images = replace(plan.images, left_out=pd.concat(left_out, ignore_index=True))
    return replace(plan, images=images)


def draw_split(
    labels: np.ndarray,
    groups: np.ndarray,
    train_size: float,
    seed: Sequence[int],
    count_groups: bool = False,
) -> Split:
    """Draw a stratified split of whole groups, with each class on both sides if possible.

    Each class has its own random stream, so adding a class does not change the split of others.

    Parameters
    ----------
    labels : ndarray of shape (n_images,)
    groups : ndarray of int, shape (n_images,)
    train_size : float or int
        A fraction of each class, or an image count per class; met as nearly as groups allow.
    seed : sequence of int
    count_groups : bool
        Whether a fractional `train_size` counts groups instead of images.

    Returns
    -------
    Split
    """
    sides = np.full(groups.max() + 1, _UNASSIGNED)
    classes = [(name, *np.unique_counts(groups[labels == name])) for name in np.unique(labels)]
    for label, members, sizes in sorted(classes, key=lambda each: len(each[1])):
        rng = np.random.default_rng([*seed, zlib.crc32(str(label).encode(errors="replace"))])
        if count_groups and train_size < 1:
            sizes = np.ones_like(sizes)
            target = int(len(members) * train_size + rng.random())  # stochastic rounding
        else:
            target = int(sizes.sum() * train_size + 1e-9) if train_size < 1 else int(train_size)
        deficit = target - sizes[sides[members] == _TRAIN].sum()
        unassigned = rng.permutation(np.flatnonzero(sides[members] == _UNASSIGNED))
        for index in unassigned:
            is_training = abs(deficit - sizes[index]) < abs(deficit)
            sides[members[index]] = _TRAIN if is_training else _TEST
            deficit -= sizes[index] if is_training else 0
        for side in (_TRAIN, _TEST):
            if len(unassigned) and side not in sides[members]:
                sides[members[unassigned[sizes[unassigned].argmin()]]] = side
    return Split(np.flatnonzero(sides[groups] == _TRAIN), np.flatnonzero(sides[groups] == _TEST))


def sort_splits(splits: list[Split], catalog: pd.DataFrame, labels: np.ndarray) -> list[Split]:
    """Order each side by image content, so that fits do not depend on paths or row order.

    Parameters
    ----------
    splits : list of Split
    catalog : DataFrame
        With a `content` column.
    labels : ndarray of shape (n_images,)

    Returns
    -------
    list of Split
    """
    contents = pd.factorize(catalog["content"], sort=True)[0]
    order = np.lexsort((labels, _get_leaf_indices(catalog), contents))
    return [Split(*(order[np.isin(order, side)] for side in split)) for split in splits]


def group_collection(images: ImageSet, rank: str, jobs: Jobs) -> dict[str, np.ndarray]:
    """Group all images by specimen and, if that is the default at `rank`, by species.

    Parameters
    ----------
    images : ImageSet
    rank : str
        The class column.
    jobs : int or Executor

    Returns
    -------
    dict of ndarray of int, shape (n_images,)
        The group of each row, for each value of `keep_together`.
    """
    rows = images.assign_columns(**_group_copies(images, jobs)).catalog
    return {
        unit: _find_groups(rows.assign(unnamed_group=group_unnamed_rows(rows, rank, unit)), unit)
        for unit in dict.fromkeys([_choose_unit(rows, rank, None), "specimen"])
    }


def is_majority(mask: pd.Series) -> bool:
    """Return whether more than half of `mask` is true. Missing values count as false.

    Parameters
    ----------
    mask : Series of bool

    Returns
    -------
    bool
    """
    return bool(2 * mask.sum() > len(mask))


def is_above_species(catalog: pd.DataFrame, rank: str) -> bool:
    """Return whether a class of `rank` can contain several species.

    Labels qualify if they repeat a higher taxon, or if most of them contain several lineages and
    most lineages have only one label.

    Parameters
    ----------
    catalog : DataFrame
    rank : str
        The class column.

    Returns
    -------
    bool
    """
    if rank != "label":
        return rank in _RANKS_ABOVE_SPECIES
    if any(is_majority(catalog["label"] == catalog[higher]) for higher in _RANKS_ABOVE_SPECIES):
        return True
    return is_majority(catalog.groupby("label")["lineage"].nunique() > 1) and is_majority(
        catalog.groupby("lineage")["label"].nunique() == 1
    )


def group_unnamed_rows(catalog: pd.DataFrame, rank: str, keep_together: str) -> pd.Series:
    """Return the `unnamed_group` column: the class of each row that lacks a `keep_together` value.

    It is missing in the other rows, and in all rows unless most have such a value.

    Parameters
    ----------
    catalog : DataFrame
    rank : str
        The class column.
    keep_together : str
        As in `evaluate`.

    Returns
    -------
    Series
    """
    is_named = catalog[_GROUP_COLUMNS[keep_together][-1]].notna()
    return catalog[rank].where(~is_named & is_majority(is_named))


def find_components(keys: Sequence[pd.Series | np.ndarray]) -> np.ndarray:
    """Return an integer for each row, shared by all rows that a chain of equal values connects.

    Parameters
    ----------
    keys : sequence of array-like of shape (n_rows,)
        Missing values connect nothing.

    Returns
    -------
    ndarray of shape (n_rows,)
    """
    # A bipartite graph of rows and distinct values; its first n_rows nodes are the rows.
    values = pd.DataFrame(dict(enumerate(map(np.asarray, keys)))).melt(ignore_index=False).dropna()
    nodes = len(keys[0]) + values.groupby(["variable", "value"], sort=False).ngroup()
    size = len(keys[0]) + len(values)
    edges = sparse.coo_array((np.ones(len(values)), (values.index, nodes)), shape=(size, size))
    return connected_components(edges, directed=False)[1][: len(keys[0])]


def assign_duplicate_groups(images: ImageSet, jobs: Jobs) -> np.ndarray:
    """Return an integer for each row, shared by copies and by a prepared leaf and its original.

    Different leaves of one image are not duplicates.

    Parameters
    ----------
    images : ImageSet
    jobs : int or Executor

    Returns
    -------
    ndarray of shape (n_images,)
    """
    return _group_copies(images, jobs)["duplicate_group"].to_numpy()


def _group_copies(images: ImageSet, jobs: Jobs) -> pd.DataFrame:
    """Return the columns `image_group` (copies of one image) and `duplicate_group` (of a leaf)."""
    rows, files = images.catalog, find_duplicate_groups(images, jobs)
    sources = rows["original"].fillna(rows["path"]) if "original" in rows else rows["path"]
    indices_in_file = [leaf.leaf_index or 0 for leaf in images.leaves]
    keys = [(files, indices_in_file), (sources, _get_leaf_indices(rows))]
    leaf_keys = [pd.MultiIndex.from_arrays(key).factorize()[0] for key in keys]
    image_groups, leaf_groups = find_components([files, sources]), find_components(leaf_keys)
    return pd.DataFrame({"image_group": image_groups, "duplicate_group": leaf_groups})


def _get_leaf_indices(rows: pd.DataFrame) -> np.ndarray:
    return rows.get("leaf_index", pd.Series(0, rows.index)).fillna(0).to_numpy(int)


def _split_classes(
    images: ImageSet, all_labels: pd.Series, settings: SplitSettings, training_only: bool
) -> SplitPlan:
    """Draw the splits, excluding classes until each remaining one is on both sides of each."""
    rank, unit, train_size = settings.rank, str(settings.keep_together), settings.train_size
    class_names, unusable = all_labels.value_counts().index, images.left_out["reason"]
    leafless = find_leafless_classes(images.catalog, rank)
    reasons: dict[str, str] = dict.fromkeys(leafless, ExclusionReason.NO_LEAVES.value)
    counts = images.catalog[rank].value_counts()
    for name in set(class_names) - set(reasons):
        if counts.get(name, 0) < max(settings.min_images, 1):
            reasons[name] = ExclusionReason.TOO_FEW_IMAGES.format(min_images=settings.min_images)
        elif train_size and counts[name] <= train_size:
            reasons[name] = ExclusionReason.NO_TEST_IMAGES.format(train_size=train_size)
    # Excluding one class can change the groups, and so the splits, of others.
    while len(class_names) - len(reasons) >= 2:
        images = images.exclude_rows(images.catalog[rank].map(reasons))
        rows = images.catalog
        labels, groups = rows[rank].to_numpy(str), _find_groups(rows, unit)
        if training_only:
            splits = [Split(np.arange(len(rows)), np.arange(0))]
        elif train_size is None:
            splits = [Split(*(np.flatnonzero(rows["split"] == side) for side in Split._fields))]
        else:
            count_groups = unit in ("genus", "family")
            splits = [
                draw_split(labels, groups, train_size, (settings.seed, r), count_groups)
                for r in range(settings.repeats)
            ]
        one_sided = set(labels) - set.intersection(*(set(labels[x]) for s in splits for x in s))
        if training_only or not one_sided:
            splits = sort_splits(splits, rows, labels)
            settings = replace(settings, repeats=len(splits))
            reasons = dict(sorted(reasons.items()))
            return SplitPlan(images, labels, groups, splits, reasons, settings)
        for name in one_sided:
            reasons[str(name)] = _explain_one_sided_class(rows, labels == name, unit)
    causes = [f"{name}: {reasons[name]}" for name in class_names if name in reasons][:5]
    causes += [f"{n:,} left out: {reason}" for reason, n in unusable.value_counts().head(3).items()]
    raise UnsupportedError(f"needs two {PLURALS[rank]} that can be split ({'; '.join(causes)})")


def _choose_unit(catalog: pd.DataFrame, rank: str, keep_together: str | None) -> str:
    """Validate `keep_together`. The default is species, if they are known and below `rank`."""
    if keep_together is None:
        by_species = not _has_lists(catalog) and _has_groups_below_class(catalog, rank)
        return "species" if by_species else "specimen"
    if keep_together not in _GROUP_COLUMNS:
        choices = ", ".join(_GROUP_COLUMNS)
        raise InputError(f"keep_together must be one of {choices}, not {keep_together!r}")
    if catalog[_GROUP_COLUMNS[keep_together][-1]].isna().all():
        raise UnsupportedError(f"needs each image's {keep_together}, which the catalogue lacks")
    return keep_together


def _has_groups_below_class(catalog: pd.DataFrame, rank: str) -> bool:
    """Return whether species or subfolders subdivide the classes of `rank`."""
    in_subfolder = _is_subfolder_group(catalog)
    if is_above_species(catalog, rank) and catalog["lineage"][~in_subfolder].notna().any():
        return True
    # A subfolder that holds a whole class is only a second name for the class.
    is_divided = catalog.groupby(rank)["lineage"].transform("nunique", dropna=False) > 1
    is_whole_class = in_subfolder & ~is_divided
    splittable_count = catalog[rank][~is_whole_class].nunique()
    return bool((in_subfolder & is_divided).any() and splittable_count >= 2)


def _is_subfolder_group(catalog: pd.DataFrame) -> pd.Series:
    """Return a mask of the rows whose `lineage` is a subfolder: not a species or "Genus sp."."""
    names = catalog[["lineage", "genus"]].fillna("").to_numpy()
    is_genus = np.array([lineage.startswith(f"{genus} sp.") for lineage, genus in names], bool)
    return catalog["lineage"].notna() & catalog["species"].isna() & ~is_genus


def _has_lists(catalog: pd.DataFrame) -> bool:
    """Return whether the catalogue has its own training and test lists."""
    return "split" in catalog and bool(catalog["split"].notna().any())


def _find_groups(catalog: pd.DataFrame, unit: str, ignored_column: str = "") -> np.ndarray:
    """Return a group number for each row, ordered by content: independent of paths and order."""
    columns = [name for name in _GROUP_COLUMNS[unit] if name != ignored_column]
    components = find_components([catalog[name] for name in columns])
    contents = pd.Series(pd.factorize(catalog["content"], sort=True)[0])
    return np.unique(contents.groupby(components).transform("min"), return_inverse=True)[1]


def _describe_protocol(rows: pd.DataFrame, settings: SplitSettings) -> SplitProtocol:
    """Describe the split of `rows`, the catalogue of a `SplitPlan`."""
    unit, size = str(settings.keep_together), settings.train_size
    group_counts, ungrouped_count = _count_groups(rows, unit)
    if size is None:
        kind = "fixed training and test lists"
    elif unit == "specimen" or ungrouped_count == len(rows):
        kind = "random split by specimen"
    elif ungrouped_count:
        kind = "partly random split"
    elif is_majority(is_named := rows[unit].notna()):
        kind = (
            f"each {unit} kept together" if is_named.all() else f"each named {unit} kept together"
        )
    else:
        kind = "split by group"
    text = kind
    if size:
        amount = f"{size:.0%} of each class" if size < 1 else f"{size} images a class"
        text += f", {amount} for training"
    if group_counts:
        text += f"; groups: {', '.join(group_counts)}"
    if ungrouped_count and size:
        text += f"; split at random: {_format_count(ungrouped_count)}"
    is_seen = is_above_species(rows, settings.rank) and not _has_new_test_species(rows, unit)
    return SplitProtocol(kind, text, is_seen)


def _count_groups(rows: pd.DataFrame, keep_together: str) -> tuple[list[str], int]:
    """Return a text for each type of group, and the count of rows that are in none by name."""
    keys: list[tuple[pd.Series, str, str]] = []
    ungrouped = pd.Series(True, rows.index)
    if keep_together != "specimen":
        is_named, is_pooled = rows[keep_together].notna(), rows["unnamed_group"].notna()
        remaining = rows[~is_named & ~is_pooled]
        in_subfolder, lineages = _is_subfolder_group(remaining), remaining["lineage"]
        has_species = remaining["species"].notna()
        keys = [
            (rows[keep_together], keep_together, PLURALS[keep_together]),
            (lineages[has_species], "other species", "other species"),
            (lineages[~has_species & ~in_subfolder], 'set of "Genus sp."', 'sets of "Genus sp."'),
            (lineages[in_subfolder], "subfolder", "subfolders"),
            (rows["unnamed_group"], "class's unnamed images", "classes' unnamed images"),
        ]
        ungrouped = ~is_named & ~is_pooled & rows["lineage"].isna()
    for column, singular, plural in (
        ("specimen", "specimen of several images", "specimens of several images"),
        ("duplicate_group", "set of duplicates", "sets of duplicates"),
    ):
        keys.append((rows[column][rows[column].duplicated(keep=False)], singular, plural))
    texts = [
        f"{_format_count(key.nunique(), singular, plural)} ({_format_count(key.count())})"
        for key, singular, plural in keys
        if key.count()
    ]
    return texts, int(ungrouped.sum())


def _has_new_test_species(rows: pd.DataFrame, unit: str) -> bool:
    """Return whether most rows are named, and no named species can be on both sides."""
    if unit != "specimen":
        return is_majority(rows[["species", unit]].notna().any(axis=1))
    if not _has_lists(rows) or rows["species"].isna().any():
        return False
    return bool((rows.groupby("lineage")["split"].nunique() == 1).all())


def _format_count(count: int, singular: str = "image", plural: str = "images") -> str:
    return f"{count:,} {singular if count == 1 else plural}"


def _exclude_conflicting_duplicates(
    images: ImageSet, other_rows: pd.DataFrame, rank: str, jobs: Jobs
) -> ImageSet:
    """Add the columns of `_group_copies`, and exclude the rows that have a copy in another class.

    `other_rows` take no part in the experiment, but their labels can conflict.
    """
    searched = images
    if len(other_rows):
        settings = ImageSettings(MIN_RESOLUTION, prepare="leaf_index" in other_rows)
        settings = replace(settings, segmenter=images.settings.segmenter)
        others = open_images(other_rows, settings, jobs=jobs)
        rows = pd.concat([images.catalog, others.catalog], ignore_index=True)
        searched = replace(images, catalog=rows, leaves=[*images.leaves, *others.leaves])
    table = _group_copies(searched, jobs)
    groups, labels = table["duplicate_group"], searched.catalog[rank]
    has_conflict = labels.groupby(groups).transform("nunique") > 1
    reasons = {
        group: ExclusionReason.CONFLICTING_DUPLICATE.format(labels=", ".join(sorted(set(names))))
        for group, names in labels[has_conflict].groupby(groups)
    }
    table = table[: len(images.leaves)]
    return images.assign_columns(**table).exclude_rows(table["duplicate_group"].map(reasons))


def _find_leaking_rows(rows: pd.DataFrame, unit: str) -> pd.Series:
    """Return a reason for each training row whose group is also on the test list."""
    groups, sides = _find_groups(rows, unit), rows["split"]
    is_leaking = (sides == "train") & np.isin(groups, groups[sides == "test"])
    return is_leaking.map({True: ExclusionReason.LEAKS_INTO_TEST.format(unit=unit)})


def _explain_one_sided_class(rows: pd.DataFrame, in_class: np.ndarray, unit: str) -> str:
    """Return why the class that the mask `in_class` selects is absent from one side of a split."""

    def has_several_groups(ignored_column: str = "") -> bool:
        return len(set(_find_groups(rows, unit, ignored_column)[in_class])) > 1

    members = rows[in_class]
    if _has_lists(rows):
        return ExclusionReason.MISSING_FROM_LIST.value
    if has_several_groups():
        units = "specimens" if unit == "specimen" else f"{PLURALS[unit]}, specimens"
        return ExclusionReason.SPANS_CLASSES.format(units=f"{units} or duplicates")
    if len(members) > 1 and members["path"].nunique() == 1:
        return ExclusionReason.SINGLE_IMAGE.value
    if members["unnamed_group"].notna().all():
        return ExclusionReason.ALL_UNNAMED.format(unit=unit)
    if unit != "specimen" and members["specimen"].nunique() > 1 and has_several_groups("specimen"):
        return ExclusionReason.JOINED_BY_SPECIMENS.format(units=PLURALS[unit])
    if has_several_groups("image_group"):
        return ExclusionReason.JOINED_BY_DUPLICATES.value
    if members["specimen"].nunique() == 1:
        return ExclusionReason.SINGLE_GROUP.format(unit="specimen")
    in_subfolder = members[unit].isna().all() and _is_subfolder_group(members).all()
    return ExclusionReason.SINGLE_GROUP.format(unit="subfolder" if in_subfolder else unit)
