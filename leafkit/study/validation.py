"""Validation of a collection: its content, its defects, and the experiments that it supports."""

import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path

import pandas as pd

from leafkit._io import check_destination, stage_files, write_csv
from leafkit.data.catalog import CatalogSource, read_catalog
from leafkit.data.notes import NoteKind, catalog_notes
from leafkit.data.taxonomy import Synonyms
from leafkit.errors import UnsupportedError
from leafkit.preprocessing.mask_files import assign_masks
from leafkit.study import splitting, subsets
from leafkit.study.exclusions import ExclusionReason, count_flags, find_leafless_classes
from leafkit.study.images import ImageSettings, open_images

_RANKS = list(subsets.PLURALS)
_OUTPUT_KIND = "check"
_MAX_PRINTED_ROWS = 30
_MAX_PRINTED_COLLECTIONS = 6
_MIN_CLASS_SIZE = 10  # images; a smaller class is neither evaluated nor tested for confounding
_CONFOUNDED_SHARE = 0.9  # of a taxon's images that come from one collection
_RESOLUTION = 64  # pixels; the quality flags do not depend on it
#: The experiments of Wilf et al. (2016): a name, the rank predicted, and either the minimum class
#: size or the function that selects the images.
_EXPERIMENTS: list[tuple[str, str, int | Callable[[pd.DataFrame], pd.DataFrame]]] = [
    ("Families (Fig. 3A)", "family", 100),
    ("More families (Fig. S2A)", "family", 50),
    ("Orders (Fig. 3B)", "order", 100),
    ("More orders (Fig. S2B)", "order", 50),
    ("Orders from unseen families", "order", subsets.orders_with_families),
    ("Families from unseen genera", "family", subsets.families_with_genera),
    ("Orders across collections", "order", subsets.orders_in_collections),
    ("Size of the training set", "order", 400),
]


@dataclass(frozen=True, repr=False)
class ValidationReport:
    """The findings of `check`, as tidy tables. Printing it shows the first rows of each.

    Attributes
    ----------
    catalog : DataFrame
        The usable images, with their quality `flags`.
    counts : DataFrame
        Image counts. Columns: rank, taxon, collection, images.
    left_out : DataFrame
        Missing, damaged, blank or excluded images. Columns: path, reason.
    notes : DataFrame
        Names that were changed or not found in the taxonomy, and skipped files. Columns: kind,
        subject, detail, images.
    duplicates : DataFrame
        Copies of an image, and whether their labels differ. Columns: group, path, taxon, conflict.
    mixed_specimens : DataFrame
        Images of one specimen whose labels differ. Columns: specimen, path, taxon.
    confounded : DataFrame
        Taxa that come almost wholly from one collection while the other taxa do not. Columns:
        rank, taxon, collection, images, share, share_of_others.
    experiments : DataFrame
        Columns: experiment, supported, detail.
    flags : DataFrame
        Quality flags by class. Columns: taxon, flag, images, share.
    """

    catalog: pd.DataFrame
    counts: pd.DataFrame
    left_out: pd.DataFrame
    notes: pd.DataFrame
    duplicates: pd.DataFrame
    mixed_specimens: pd.DataFrame
    confounded: pd.DataFrame
    experiments: pd.DataFrame
    flags: pd.DataFrame

    def save(self, output_directory: str | Path) -> None:
        """Write each table in full, as `check_<table>.csv`.

        Parameters
        ----------
        output_directory : str or Path
        """
        with stage_files(output_directory, kind=_OUTPUT_KIND) as stage:
            for table_name, file_name in _FILE_NAMES.items():
                write_csv(getattr(self, table_name), stage.directory / file_name)

    def __repr__(self) -> str:
        root = _find_common_directory([*self.catalog["path"], *self.left_out["path"]])
        ranks = _select_main_ranks(self.catalog)
        supported = self.experiments["supported"].map({True: "yes", False: "no"})
        tables = {
            **{f"Images by {rank}": _pivot_counts(self.counts, rank) for rank in ranks},
            "Images left out": self.left_out,
            "Renamed, not placed or skipped": self.notes,
            "Flagged by preparation": self.flags.round(2),
            "Duplicates (kept together; left out if in conflict)": self.duplicates,
            "One specimen under different names": self.mixed_specimens,
            "Taxa confounded with a collection": self.confounded.round(2),
            "Experiments": self.experiments.assign(supported=supported),
        }
        sections = [_format_table(title, table, root) for title, table in tables.items()]
        return "\n\n".join([_format_overview(self.catalog, root), *sections])


_FILE_NAMES = {field.name: f"check_{field.name}.csv" for field in fields(ValidationReport)}


def check(
    source: CatalogSource,
    *,
    synonyms: Synonyms = None,
    encoding: str | None = None,
    leaves: str = "largest",
    segmenter: str | None = None,
    masks: str | Path | None = None,
    resolution: int = _RESOLUTION,
    jobs: int | None = -1,
) -> ValidationReport:
    """Read a collection, prepare every image, and report the defects found.

    Parameters
    ----------
    source, synonyms, encoding
        As in `load_catalog`.
    leaves, segmenter, masks
        As in `evaluate`.
    resolution : int
        Of the prepared images. Give that of a later `evaluate`, which then finds them in the cache.
    jobs : int or None
        The number of threads; -1 uses every core.

    Returns
    -------
    ValidationReport

    Examples
    --------
    >>> import leafkit
    >>> report = leafkit.check(leafkit.load_catalog("synthetic").head(3), jobs=1)
    >>> len(report.catalog), len(report.left_out)
    (3, 0)
    """
    input_catalog = read_catalog(source, synonyms, encoding)
    settings = ImageSettings(resolution, leaves=leaves, segmenter=segmenter)
    images = open_images(assign_masks(input_catalog, masks), settings, jobs=jobs)
    catalog = images.catalog.drop(columns="content")
    counts, ranks = _count_images(catalog), _select_main_ranks(catalog)
    groups = pd.Series(
        splitting.assign_duplicate_groups(images, jobs) if len(catalog) else [], dtype=int
    )
    duplicates = _find_shared_keys(catalog, groups, "group")
    specimens = _find_shared_keys(catalog, catalog["specimen"], "specimen")
    notes = catalog_notes(input_catalog)
    is_minor = notes["kind"].isin([NoteKind.SKIPPED, NoteKind.UNUSED_COLUMN])  # listed last
    return ValidationReport(
        catalog,
        counts,
        images.left_out,
        pd.concat([notes[~is_minor], notes[is_minor]], ignore_index=True),
        duplicates.assign(group=duplicates["group"].factorize()[0] + 1),
        specimens[specimens["conflict"]].drop(columns="conflict"),
        _find_confounded_taxa(counts[counts["rank"].isin(ranks)].dropna(subset="collection")),
        _list_experiments(catalog, ranks),
        count_flags(catalog, ranks[0] if ranks else "label"),
    )


def check_output_directory(output_directory: str | Path) -> None:
    """Raise InputError if `ValidationReport.save` could not write its tables.

    Parameters
    ----------
    output_directory : str or Path
    """
    paths = (Path(output_directory, name) for name in _FILE_NAMES.values())
    check_destination(*paths, kind=_OUTPUT_KIND)


def _select_main_ranks(catalog: pd.DataFrame) -> list[str]:
    """Return family and order, or else the first rank with values; and "label" if it differs."""
    known = [rank for rank in _RANKS if catalog[rank].notna().any()]
    ranks: list[str] = [rank for rank in ("family", "order") if rank in known] or known[:1]
    is_redundant = any(catalog["label"].equals(catalog[rank]) for rank in ranks)
    return [*ranks, "label"] if "label" in known and not is_redundant else ranks


def _count_images(catalog: pd.DataFrame) -> pd.DataFrame:
    """Count the images of each taxon in each collection, at every rank."""
    table = catalog[["collection", *_RANKS]].melt("collection", var_name="rank", value_name="taxon")
    groups = table.dropna(subset="taxon").groupby(["rank", "taxon", "collection"], dropna=False)
    return groups.size().reset_index(name="images")


def _find_shared_keys(catalog: pd.DataFrame, keys: pd.Series, key_name: str) -> pd.DataFrame:
    """List the images that share a key, label conflicts first. A missing label is no conflict."""
    keys = keys[keys.duplicated(keep=False)]
    labels = catalog.loc[keys.index, _RANKS]
    names = labels.to_numpy(object, na_value="")
    table = keys.to_frame(key_name).assign(
        path=catalog.loc[keys.index, "path"],
        taxon=[" / ".join(dict.fromkeys(filter(None, row))) for row in names],
        conflict=(labels.groupby(keys).transform("nunique") > 1).any(axis=1),
        key_index=keys.factorize()[0],
    )
    if "leaf_index" in catalog:
        table.insert(2, "leaf_index", catalog.loc[keys.index, "leaf_index"])
    table = table.sort_values(["conflict", "key_index"], ascending=[False, True], ignore_index=True)
    return table.drop(columns="key_index")


def _find_confounded_taxa(counts: pd.DataFrame) -> pd.DataFrame:
    """Find the taxa that a classifier could recognise from their collection's background alone."""
    rank_total, taxon_total, collection_total = (
        counts.groupby(columns)["images"].transform("sum")
        for columns in (["rank"], ["rank", "taxon"], ["rank", "collection"])
    )
    share = counts["images"] / taxon_total
    share_of_others = (collection_total - counts["images"]) / (rank_total - taxon_total)
    is_confounded = (share >= _CONFOUNDED_SHARE) & (share_of_others < _CONFOUNDED_SHARE)
    table = counts.assign(share=share, share_of_others=share_of_others)
    table = table[is_confounded & (taxon_total >= _MIN_CLASS_SIZE)]
    return table.sort_values(["rank", "images"], ascending=[True, False], ignore_index=True)


def _list_experiments(catalog: pd.DataFrame, ranks: list[str]) -> pd.DataFrame:
    """Tabulate whether `catalog` supports an evaluation at each rank, and each experiment."""
    evaluations = [(f"Evaluate by {rank}", rank, _MIN_CLASS_SIZE) for rank in ranks]
    rows = []
    for name, rank, rule in [*evaluations, *_EXPERIMENTS]:
        try:
            subset = rule(catalog) if callable(rule) else subsets.well_sampled(catalog, rank, rule)
            rows.append((name, True, _describe_subset(subset, rank)))
        except UnsupportedError as error:
            rows.append((name, False, str(error)))
    return pd.DataFrame(rows, columns=["experiment", "supported", "detail"])


def _describe_subset(subset: pd.DataFrame, rank: str) -> str:
    """Describe the size of `subset`, and the limitations of an evaluation on it."""
    parts = [f"{subset[rank].nunique()} {subsets.PLURALS[rank]}, {len(subset):,} images"]
    for name in find_leafless_classes(subset, rank):
        parts.append(f"{name} is left out: {ExclusionReason.NO_LEAVES}")
    if splitting.is_above_species(subset, rank):
        keys = subset["lineage"].fillna(splitting.group_unnamed_rows(subset, rank, "species"))
        group_counts = keys.fillna(subset["specimen"]).groupby(subset[rank]).nunique()
        if count := (group_counts < 2).sum():
            parts.append(f"{count} of one species or group, which only random halves can split")
        if not splitting.is_majority(subset["species"].notna()):
            parts.append(f"species mostly unknown, so the score is {splitting.SEEN_SPECIES_LABEL}")
    return "; ".join(parts)


def _find_common_directory(paths: list[str]) -> str:
    try:
        return os.path.commonpath([path.rpartition(os.sep)[0] for path in paths])
    except ValueError:  # no paths, or several drives
        return ""


def _pivot_counts(counts: pd.DataFrame, rank: str) -> pd.DataFrame:
    """Tabulate image counts by taxon, largest first, with a column for each large collection."""
    counts = counts[counts["rank"] == rank]
    table = counts.groupby("taxon")[["images"]].sum()
    table = table.sort_values("images", ascending=False, kind="stable")
    if counts["collection"].nunique() > 1:
        pivot = counts.pivot_table("images", "taxon", "collection", "sum", fill_value=0)
        pivot = pivot[pivot.sum().nlargest(_MAX_PRINTED_COLLECTIONS).index]
        table = pd.concat([table, pivot.reindex(table.index, fill_value=0)], axis=1)
    return table.rename_axis(rank).reset_index(allow_duplicates=True)


def _format_overview(catalog: pd.DataFrame, root: str) -> str:
    """Format the numbers of images, specimens and taxa, and the sizes of collections and lists."""
    file_count = catalog["path"].nunique()
    unit = f"leaves in {file_count:,} images" if file_count < len(catalog) else "images"
    lines = [f"{len(catalog):,} usable {unit}" + (f" under {root}" if root else "")]
    for column, plural in {"specimen": "specimens", **subsets.PLURALS}.items():
        if unique_count := catalog[column].nunique():
            missing_count = catalog[column].isna().sum()
            suffix = f" ({missing_count:,} images have none)" if missing_count else ""
            lines.append(f"  {plural}: {unique_count:,}{suffix}")
    for column, title in (("collection", "collections"), ("split", "fixed lists")):
        if column in catalog and len(sizes := catalog[column].value_counts()):
            text = ", ".join(f"{name} {n:,}" for name, n in sizes.head(_MAX_PRINTED_ROWS).items())
            lines.append(f"  {title}: {text}" + (", ..." if len(sizes) > _MAX_PRINTED_ROWS else ""))
    return "\n".join(lines)


def _format_table(title: str, table: pd.DataFrame, root: str) -> str:
    """Format with text left-aligned, numbers right-aligned, and paths relative to `root`."""
    if table.empty:
        return f"{title}: none"
    columns = []
    for name, values in table.head(_MAX_PRINTED_ROWS).items():
        cells = [str(cell).removeprefix(root + os.sep) for cell in (name, *values)]
        cells = [cell if cell.isprintable() else repr(cell) for cell in cells]
        justify = str.rjust if pd.api.types.is_numeric_dtype(values) else str.ljust
        columns.append([justify(cell, max(map(len, cells))) for cell in cells])
    lines = [title, *("  " + "  ".join(row).rstrip() for row in zip(*columns, strict=True))]
    if len(table) > _MAX_PRINTED_ROWS:
        lines.append(f"  and {len(table) - _MAX_PRINTED_ROWS:,} more")
    return "\n".join(lines)
