"""The rules by which Wilf et al. (2016) selected the images of each experiment.

Each rule takes a catalogue and returns the rows that qualify. The defaults are the paper's. A rule
that leaves fewer than two classes raises `UnsupportedError`, which names what the collection lacks.
"""

from collections.abc import Sequence
from itertools import combinations

import pandas as pd

from leafkit.errors import InputError, UnsupportedError

PLURALS = {
    "order": "orders",
    "family": "families",
    "genus": "genera",
    "species": "species",
    "label": "labels",
}
_MAX_PAIRED_COLLECTIONS = 30  # bounds the search for the best pair


def well_sampled(
    catalog: pd.DataFrame, rank: str = "family", min_images: int = 100
) -> pd.DataFrame:
    """Select the classes that have enough images.

    Parameters
    ----------
    catalog : DataFrame
    rank : {"family", "order", "genus", "species", "label"}
    min_images : int
        Minimum image count of a class.

    Returns
    -------
    DataFrame
        The rows of two or more classes.
    """
    if rank not in PLURALS:
        raise InputError(f"rank must be one of {', '.join(PLURALS)}, not {rank!r}")
    rows = _drop_missing(catalog, rank)
    selected = _drop_small_groups(rows, [rank], min_images)
    if selected[rank].nunique() < 2:
        largest = (f"{name} ({count})" for name, count in rows[rank].value_counts().head(3).items())
        raise UnsupportedError(
            f"needs two {PLURALS[rank]} with at least {min_images} images each; "
            f"the largest: {', '.join(largest)}"
        )
    return selected


def orders_with_families(catalog: pd.DataFrame, min_images: int = 50) -> pd.DataFrame:
    """Select the large families of the orders that have two or more of them.

    Parameters
    ----------
    catalog : DataFrame
    min_images : int
        Minimum image count of a family.

    Returns
    -------
    DataFrame
    """
    return _select_siblings(catalog, "order", "family", min_images, min_total=0)


def families_with_genera(
    catalog: pd.DataFrame, min_images: int = 25, min_total: int = 100
) -> pd.DataFrame:
    """Select the large genera of the families that have two or more of them.

    Parameters
    ----------
    catalog : DataFrame
    min_images : int
        Minimum image count of a genus.
    min_total : int
        Minimum image count of a family's selected genera together.

    Returns
    -------
    DataFrame
    """
    return _select_siblings(catalog, "family", "genus", min_images, min_total)


def orders_in_collections(
    catalog: pd.DataFrame, min_images: int = 50, collections: Sequence[str] | None = None
) -> pd.DataFrame:
    """Select the orders that have enough images in each of two collections.

    Parameters
    ----------
    catalog : DataFrame
    min_images : int
        Minimum image count of an order in each collection.
    collections : pair of str, optional
        By default the pair that shares most orders, and then most images.

    Returns
    -------
    DataFrame
    """
    rows = _drop_missing(catalog, "order", "collection")
    names = sorted(rows["collection"].unique())
    if collections is not None and not (len(set(collections)) == 2 == len(collections)):
        raise InputError(f"collections must be two different names, not {collections!r}")
    if collections is not None and not set(collections) <= set(names):
        raise InputError(f"the collections are {', '.join(names)}, not {collections!r}")
    if len(names) < 2:
        raise UnsupportedError(f"needs two collections; every image is from {names[0]}")
    counts = pd.crosstab(rows["order"].array, rows["collection"].array)
    counts = counts.where(counts >= max(min_images, 1))
    largest = counts.count().nlargest(_MAX_PAIRED_COLLECTIONS).index.sort_values()
    pairs = [collections] if collections else combinations(largest, 2)
    tables = (counts[list(pair)].dropna() for pair in pairs)
    shared = max(tables, key=lambda table: (len(table), table.sum(axis=None)))
    if len(shared) < 2:
        raise UnsupportedError(
            f"needs two orders with at least {min_images} images in each of two collections; "
            f"{' and '.join(shared.columns)} share {len(shared)}"
        )
    return rows[rows["order"].isin(shared.index) & rows["collection"].isin(shared.columns)]


def make_collection_scenarios(catalog: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Make the paper's three transfer scenarios.

    Parameters
    ----------
    catalog : DataFrame
        With exactly two collections, A and B.

    Returns
    -------
    dict of DataFrame
        "A to B" and "B to A", whose `split` column trains on one collection and tests on the
        other, and "both mixed".
    """
    scenarios, names = {}, sorted(catalog["collection"].unique())
    for source, target in (names, names[::-1]):
        sides = catalog["collection"].map({source: "train", target: "test"})
        scenarios[f"{source} to {target}"] = catalog.assign(split=sides)
    return scenarios | {"both mixed": catalog.drop(columns="split", errors="ignore")}


def hold_out_leaves(
    catalog: pd.DataFrame, rank: str, count: int, seed: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Hold out random images of different classes, without data leakage.

    Parameters
    ----------
    catalog : DataFrame
    rank : str
        The class column.
    count : int
        Maximum number of images to hold out.
    seed : int

    Returns
    -------
    remaining : DataFrame
        The catalogue less each held-out image's species or, if its class has no other species,
        its specimen. The unnamed rows of a class count as one species.
    held_out : DataFrame
    """
    has_several_species = catalog.groupby(rank)["lineage"].transform("nunique") > 1
    species = catalog["lineage"].fillna(catalog[rank])
    groups = species.where(has_several_species).fillna(catalog["specimen"])
    held_out = catalog.sample(frac=1, random_state=seed).drop_duplicates(rank).head(count)
    return catalog[~groups.isin(groups[held_out.index])], held_out


def _select_siblings(
    catalog: pd.DataFrame, parent: str, child: str, min_images: int, min_total: int
) -> pd.DataFrame:
    """Select the large taxa of rank `child` that share a `parent` with another one."""
    rows = _drop_small_groups(_drop_missing(catalog, parent, child), [parent, child], min_images)
    rows = rows[rows.groupby(parent)[child].transform("nunique") >= 2]
    rows = _drop_small_groups(rows, [parent], min_total)
    if rows[parent].nunique() < 2:
        total = f", totalling {min_total}" if min_total else ""
        found = f"only {rows[parent].iloc[0]}" if len(rows) else "none"
        raise UnsupportedError(
            f"needs two {PLURALS[parent]} that each have two {PLURALS[child]} of at least "
            f"{min_images} images{total}; {found} does"
        )
    return rows


def _drop_missing(catalog: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """Return the rows in which all `columns` have a value; raise if there are none."""
    for column in columns:
        if column not in catalog or (catalog := catalog.dropna(subset=column)).empty:
            raise UnsupportedError(f"needs each image's {column}, which the catalogue lacks")
    return catalog


def _drop_small_groups(rows: pd.DataFrame, columns: list[str], min_size: int) -> pd.DataFrame:
    return rows[rows.groupby(columns)[columns[0]].transform("size") >= min_size]
