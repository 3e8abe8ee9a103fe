"""Reasons for excluding an image or a class, and summaries of quality flags by class."""

from enum import StrEnum

import pandas as pd

from leafkit.preprocessing.quality_flags import QualityFlag
from leafkit.study.images import FLAG_SEPARATOR


class ExclusionReason(StrEnum):
    """Message templates, to be completed with `str.format`."""

    # Images
    UNLABELLED = "no {rank}"
    UNLISTED = "on neither the training list nor the test list"
    LEAKS_INTO_TEST = (
        "listed for training, but the same {unit} or a duplicate is listed for testing"
    )
    CONFLICTING_DUPLICATE = "duplicate under conflicting labels ({labels})"

    # Classes
    TOO_FEW_IMAGES = "fewer than {min_images} usable images"
    NO_TEST_IMAGES = "no more than the {train_size} images that training takes"
    NO_LEAVES = "preparation found no leaf in most of its images"
    MISSING_FROM_LIST = "missing from the training list or from the test list"
    SINGLE_GROUP = "all its images are of one {unit}, which a split keeps together"
    SINGLE_IMAGE = "all its leaves are in one image, which a split keeps together"
    ALL_UNNAMED = "none of its images has a {unit}, so a split keeps them together"
    JOINED_BY_SPECIMENS = (
        "specimen numbers that repeat across {units} join all its images into one group; "
        "give each specimen its own number"
    )
    JOINED_BY_DUPLICATES = "duplicates join all its images into one group"
    SPANS_CLASSES = "it shares {units} with other classes, which keeps it on one side"


def count_flags(catalog: pd.DataFrame, rank: str) -> pd.DataFrame:
    """Count the images of each class of `rank` that carry each flag.

    Parameters
    ----------
    catalog : DataFrame
        With a `flags` column.
    rank : str
        The class column.

    Returns
    -------
    DataFrame
        `taxon`, `flag`, `images` and `share` (of the class's images), by descending share.
    """
    flags = [cell.split(FLAG_SEPARATOR) for cell in catalog["flags"]]
    pairs = pd.DataFrame({"taxon": catalog[rank].to_numpy(), "flag": flags}).explode("flag")
    table = pairs[pairs["flag"] != ""].groupby(["taxon", "flag"]).size().reset_index(name="images")
    table["share"] = table["images"] / table["taxon"].map(catalog[rank].value_counts()).astype(int)
    return table.sort_values("share", ascending=False, kind="stable", ignore_index=True)


def format_flags(catalog: pd.DataFrame, rank: str) -> list[str]:
    """Return one line for each class with flagged images, the most affected class first.

    Parameters
    ----------
    catalog : DataFrame
    rank : str
        The class column.

    Returns
    -------
    list of str
    """
    lines = []
    for taxon, rows in count_flags(catalog, rank).groupby("taxon", sort=False):
        is_flagged = catalog.loc[catalog[rank] == taxon, "flags"] != ""
        counts = ", ".join(f"{row.flag} {row.images:,}" for row in rows.itertuples())
        lines.append(f"{taxon}: {is_flagged.sum():,} of {len(is_flagged):,} images ({counts})")
    return lines


def find_leafless_classes(catalog: pd.DataFrame, rank: str) -> list[str]:
    """Return the classes in which mostly no leaf was found, provided that the others have leaves.

    Labels can name scenes, so at rank `label` at least half of the classes must have leaves.

    Parameters
    ----------
    catalog : DataFrame
    rank : str
        The class column.

    Returns
    -------
    list of str
    """
    table = count_flags(catalog, rank).query("share > 0.5")
    leafless = table.loc[table["flag"] == QualityFlag.NO_LEAF, "taxon"].tolist()
    leafy_count = catalog[rank].nunique() - len(leafless)
    return leafless if leafy_count >= (len(leafless) if rank == "label" else 1) else []
