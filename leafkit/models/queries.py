"""The inputs of `Identifier.identify`: images, directories, tables and candidate names."""

import difflib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
lazy import pandas as pd

from leafkit.data.directories import list_images
from leafkit.data.images import get_source_name
from leafkit.data.names import CURRENT_NAME
from leafkit.errors import InputError
lazy from leafkit.data.catalog import load_catalog, read_catalog
lazy from leafkit.data.tables import normalize_path
lazy from leafkit.preprocessing.mask_files import assign_masks

POOLING_UNITS = ("specimen", "folder")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")


@dataclass(frozen=True)
class Query:
    """One image to identify.

    Attributes
    ----------
    source : image
    path : str
        As in `Prediction`.
    specimen, actual, species : str
        From the table, or for `specimen` also from the file name. Empty if unknown.
    leaf_index : int or None
        The only leaf to identify.
    mask : str or None
        The path of a mask file.
    """

    source: Any
    path: str = ""
    specimen: str = ""
    actual: str = ""
    species: str = ""
    leaf_index: int | None = None
    mask: str | None = None

    def get_pool_name(self, by: str) -> str:
        """Return the name of the specimen or directory. An image without one is its own pool."""
        if by == "folder" and isinstance(self.source, Path):
            return str(Path(_normalize_path(self.source)).parent)
        return self.specimen or self.path


def list_queries(
    images: Any, rank: str, by: str | None = None, masks: str | Path | None = None
) -> list[Query]:
    """Expand directories and tables. An empty directory is kept, so that it gets an error.

    Parameters
    ----------
    images, by, masks
        As in `Identifier.identify`.
    rank : str
        The column that holds a table's labels.

    Returns
    -------
    list of Query
    """
    if by not in (None, *POOLING_UNITS):
        raise InputError(f"by must be one of {', '.join(POOLING_UNITS)}, not {by!r}")
    is_single = isinstance(images, str | bytes | np.ndarray | pd.DataFrame)
    is_single = is_single or hasattr(type(images), "read") or not isinstance(images, Iterable)
    queries: list[Query] = []
    for source in [images] if is_single else images:
        path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
        if path and path.is_dir():
            queries += _list_directory(path, by)
        elif isinstance(source, pd.DataFrame) or (path and path.suffix.lower() in _TABLE_SUFFIXES):
            queries += _list_rows(load_catalog(path or source), rank)
        else:
            queries.append(Query(path or source))
    if all(isinstance(each.source, Path) and each.source.is_dir() for each in queries):
        raise InputError("there are no images to identify")
    if by == "specimen":
        queries = _fill_column(queries, "specimen", _assign_specimens)
    if masks is not None:
        queries = _fill_column(queries, "mask", lambda paths: assign_masks(paths, masks))
    return [
        replace(query, path=get_source_name(query.source, default=f"image {number}"))
        for number, query in enumerate(queries, 1)
    ]


def resolve_candidates(candidates: Iterable[str] | None, classes: list[str]) -> np.ndarray:
    """Return the sorted indices in `classes` of `candidates`, or all indices for None.

    Parameters
    ----------
    candidates : iterable of str, optional
    classes : list of str

    Returns
    -------
    int ndarray of shape (n_candidates,)
    """
    if candidates is None:
        return np.arange(len(classes))
    class_by_name = {name.casefold(): name for name in classes} | {name: name for name in classes}
    indices = []
    for text in [candidates] if isinstance(candidates, str) else candidates:
        parts = [text] if text in class_by_name else text.split(",")
        for part in filter(None, map(str.strip, parts)):
            name = CURRENT_NAME.get(part.capitalize(), part)
            if not (match := class_by_name.get(part.casefold()) or class_by_name.get(name)):
                similar = difflib.get_close_matches(name, classes, 1) or classes
                raise InputError(f"the model does not know {name}; it has {', '.join(similar)}")
            indices.append(classes.index(match))
    if not indices:
        raise InputError(f"candidates must name at least one taxon, got {candidates!r}")
    return np.unique(indices)


def _list_directory(directory: Path, by: str | None) -> list[Query]:
    """List the images. Their specimens come from the directory's catalogue, if `by` needs them."""
    if not (paths := list_images(directory)):
        return [Query(directory)]
    specimens = {}
    if by == "specimen":
        specimens = read_catalog(directory).set_index("path")["specimen"].to_dict()
    return [Query(Path(path), specimen=specimens.get(_normalize_path(path), "")) for path in paths]


def _normalize_path(path: str | Path) -> str:
    """Return `path` as a catalogue spells it."""
    return normalize_path(str(Path(path).absolute()))


def _list_rows(catalog: pd.DataFrame, rank: str) -> list[Query]:
    columns = {"specimen": "specimen", "actual": rank, "species": "species"}
    columns |= {"leaf_index": "leaf_index", "mask": "mask"}
    return [
        Query(Path(row["path"]), **{k: row[v] for k, v in columns.items() if pd.notna(row.get(v))})
        for row in catalog.to_dict("records")
    ]


def _assign_specimens(paths: pd.DataFrame) -> pd.DataFrame:
    """Add the specimen that each file name gives, keeping every row."""
    return paths.merge(read_catalog(paths)[["path", "specimen"]], how="left")


def _fill_column(
    queries: list[Query], column: str, extend_table: Callable[[pd.DataFrame], pd.DataFrame]
) -> list[Query]:
    """Fill the empty fields `column` from `extend_table`, omitting the paths that it removes."""
    paths = {
        index: _normalize_path(query.source)
        for index, query in enumerate(queries)
        if isinstance(query.source, Path) and query.source.is_file() and not getattr(query, column)
    }
    if not paths:
        return queries
    table = extend_table(pd.DataFrame({"path": sorted(set(paths.values()))}))
    removed = set(paths.values()) - set(table["path"])
    values = table.set_index("path")[column].dropna().to_dict()
    return [
        replace(query, **{column: values[paths[index]]}) if paths.get(index) in values else query
        for index, query in enumerate(queries)
        if paths.get(index) not in removed
    ]
