"""The catalogue: a DataFrame with one row for each image, giving its specimen and its taxon.

`load_catalog` reads the rows of a directory, table or DataFrame, fills missing values from the
file names, identifies specimens, updates the taxonomy and assigns each image its lineage: the
group that cross-validation keeps in one fold.
"""

import logging
import os
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TypeGuard

import pandas as pd

from leafkit.data import darwin_core, directories, tables
from leafkit.data.images import IMAGE_SUFFIXES
from leafkit.data.names import get_current_family, normalize_text
from leafkit.data.notes import Note, NoteKind, Notes, summarize_notes
from leafkit.data.taxonomy import RANKS, Synonyms, is_unknown, read_synonyms, update_taxa
from leafkit.errors import InputError
lazy from leafkit.data.downloads import get_image_directory
lazy from leafkit.data.synthetic import make_synthetic_catalog

type CatalogSource = str | Path | pd.DataFrame

_COLUMNS = ["path", "specimen", *RANKS, "collection", "label", "lineage"]
_PREPARED_COLUMNS = ["flags", "original"]  # written by `leafkit prepare`
_NUMERIC_DTYPES = {"dpi": "Float64", "leaf_index": "Int64"}
_CREDIT_COLUMNS = ["license", "creator", "rights_holder", "url", "record_id"]
_OPTIONAL_COLUMNS = [
    "split",
    "mask",
    "segmenter",
    *_NUMERIC_DTYPES,
    *_CREDIT_COLUMNS,
    *_PREPARED_COLUMNS,
]
# The accepted headers of each column, in order of precedence.
_HEADERS = {
    "path": [
        *("path", "file", "image", "associatedMedia", "file name", "file path", "image path"),
        *("image file", "image file name", "image name", "photo", "scan"),
    ],
    "specimen": [
        *("specimen", "catalogNumber", "catalogue number", "catalog no", "catalogue no"),
        *("specimen id", "specimen number", "specimen no", "barcode"),
    ],
    "species": [
        *("species", "scientificName", "taxon", "species name", "latin name", "botanical name"),
        *("binomial", "binomial name", "latin binomial", "species binomial", "taxon name"),
        *("genus species", "genus and species", "plant species", "tree species", "species latin"),
        *("species latin name", "species scientific name", "accepted name", "accepted species"),
        *("acceptedScientificName", "canonicalName", "verbatimScientificName", "sci name"),
        *("specificEpithet", "species epithet", "epithet", "morphospecies", "morphotype", "latin"),
        *("sp", "spp", "taxa", "species code", "species id", "especie", "espécie", "espèce"),
    ],
    "genus": ["genus", "genus name", "genericName", "género", "gênero"],
    "family": ["family", "family name", "plant family", "familia", "família", "famille", "familie"],
    "order": ["order", "order name"],
    "collection": ["collection", "collectionCode", "herbarium"],
    "institution": ["institutionCode"],
    "label": ["label", "class", "category"],
    "lineage": ["lineage"],
    "split": ["split"],
    "dpi": ["dpi", "ppi", "resolution dpi", "resolution ppi", "scan dpi", "resolution"],
    "leaf_index": ["leaf_index"],
    "mask": ["mask", "mask path", "mask file"],
    **{column: [column] for column in _CREDIT_COLUMNS},
    "flags": ["flags"],
    "original": ["original"],
    "segmenter": ["segmenter"],
}
_SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SCIENTIFIC_NOTATION = re.compile(r"\d(?:[.,]\d+)?[Ee]\+\d+")
_DPI = re.compile(r"(?i)([1-9]\d+(?:[.,]\d+)?) ?(?:[dp]pi)?")  # at least 10
_THOUSANDS_SEPARATOR = re.compile(r"(?<=^\d)[,. ](?=\d00\b)")  # as in "1,200"
# A number under two names may be one misidentified specimen, which `check` lists. It is a counter
# if more taxa share it, or if several such numbers cover this fraction of a collection's images.
_MAX_CONFLICTING_TAXA = 2
_MIN_REUSED_FRACTION = 0.2

logger = logging.getLogger("leafkit")


def load_catalog(
    source: CatalogSource, *, synonyms: Synonyms = None, encoding: str | None = None
) -> pd.DataFrame:
    """List the images of a collection, without opening any.

    Parameters
    ----------
    source : str, Path or DataFrame
        A directory, an image, a CSV, TSV or xlsx table, a Darwin Core Archive, a DataFrame,
        "synthetic" or "synthetic:N".
    synonyms : mapping, str or Path, optional
        Old names with their replacements, or a table with the columns `old` and `new`.
        A genus or species paired with a family is assigned to that family.
    encoding : str, optional
        The codec of the text tables, such as "cp1250". By default UTF-8, UTF-16 or cp1252.

    Returns
    -------
    DataFrame of shape (n_images, n_columns)
        String columns, with missing values where the source gives none: `path` (absolute),
        `specimen` (never missing, and unique across collections), `species`, `genus`, `family`,
        `order`, `collection`, `label`, `lineage` (the species, "Genus sp." within one collection,
        or "class/subdirectory"). Present only if the source gives them: `split`, `mask` (an
        absolute path), `dpi` (Float64), `leaf_index` (Int64), `license`, `creator`,
        `rights_holder`, `url` and `record_id`.

    See Also
    --------
    catalog_notes : What was renamed, not classified or skipped. A summary is logged.

    Examples
    --------
    >>> import pandas as pd
    >>> from leafkit import load_catalog
    >>> len(load_catalog("synthetic:90"))
    90
    >>> catalog = load_catalog(pd.DataFrame({"path": ["Rosaceae_Rosa_canina_1.jpg"]}))
    >>> catalog.loc[0, ["species", "family", "order"]].tolist()
    ['Rosa canina', 'Rosaceae', 'Rosales']
    """
    catalog = read_catalog(source, synonyms, encoding)
    logged_count = len(source.attrs.get("notes", ())) if _is_catalog(source) else 0
    new_notes = catalog.attrs["notes"][logged_count:]
    if summary := summarize_notes(n for n in new_notes if n.kind != NoteKind.UNUSED_COLUMN):
        logger.warning("%s. `leafkit check` lists everything.", summary)
    return catalog


def read_catalog(
    source: CatalogSource, synonyms: Synonyms = None, encoding: str | None = None
) -> pd.DataFrame:
    """Load a catalogue without logging its notes, for callers that display them.

    Parameters
    ----------
    source, synonyms, encoding
        As in `load_catalog`.

    Returns
    -------
    DataFrame of shape (n_images, n_columns)
        As in `load_catalog`.
    """
    replacements = read_synonyms(synonyms, encoding)
    if isinstance(source, str) and source.partition(":")[0] == "synthetic":
        if not (match := re.fullmatch(r"synthetic(?::(\d+))?", source)):
            raise InputError(f'source={source!r}: expected "synthetic" or, e.g., "synthetic:800"')
        source = make_synthetic_catalog(int(match[1])) if match[1] else make_synthetic_catalog()
    notes: list[Note] = []
    if _is_catalog(source):
        frame = source.reset_index(drop=True)
        frame[_COLUMNS] = _replace_missing_with_none(frame[_COLUMNS])
        _parse_optional_columns(frame, Path.cwd(), notes)
        if replacements:
            update_taxa(frame, replacements, notes)
        earlier_notes = source.attrs.get("notes", ())
        notes = [*earlier_notes, *(note for note in notes if note not in earlier_notes)]
    else:
        frame = _read_source(source, notes, encoding)
        if frame["species"].notna().any():
            # A genus alone then means "Genus sp.", which "" requests from `_compute_lineages`.
            is_group = frame["lineage"].notna() & frame[["genus", "species"]].isna().all(axis=1)
            frame["lineage"] = frame["lineage"].where(is_group, "")
        update_taxa(frame, replacements, notes)
        _separate_reused_numbers(frame, notes)
        repeated = frame["path"][frame.duplicated()]
        notes += [Note(NoteKind.SKIPPED, path, "its row is repeated") for path in repeated]
        frame = frame.drop(index=repeated.index).reset_index(drop=True)
    frame["lineage"] = _compute_lineages(frame)
    columns = frame.columns.intersection([*_COLUMNS, *_OPTIONAL_COLUMNS])
    frame = frame.astype({column: _NUMERIC_DTYPES.get(column, "string") for column in columns})
    frame.attrs = {"notes": Notes(notes)}
    return frame


def _is_catalog(source: CatalogSource) -> TypeGuard[pd.DataFrame]:
    """Return whether `source` already has the form of a result of `load_catalog`."""
    if not isinstance(source, pd.DataFrame) or not set(_COLUMNS) <= set(source.columns):
        return False
    return source[["path", "specimen"]].notna().all(axis=None)


def _read_source(source: CatalogSource, notes: list[Note], encoding: str | None) -> pd.DataFrame:
    """Return the catalogue's columns with the taxa as written, and None for missing values."""
    frame, table_columns = _read_rows(source, notes, encoding)
    if "split" in frame and frame["split"].notna().any():
        frame["split"] = _normalize_split(frame["split"], notes)
    else:
        frame = frame.drop(columns="split", errors="ignore")
    if "institution" in frame:
        frame["collection"] = _qualify_collection_codes(frame)
    if not table_columns.issuperset(_PREPARED_COLUMNS):
        frame = frame.drop(columns=_PREPARED_COLUMNS, errors="ignore")
    frame = frame.reindex(columns=[*_COLUMNS, *frame.columns.intersection(_OPTIONAL_COLUMNS)])
    frame = _replace_missing_with_none(frame.reset_index(drop=True))
    frame["specimen"] = _map_unique(frame["specimen"], lambda n: None if is_unknown(n) else n)
    _discard_rounded_numbers(frame, notes)
    frame["label"] = _map_unique(frame["label"], normalize_text)
    _fill_from_file_names(frame, table_columns, notes)
    _identify_specimens(frame)
    return frame


def _read_rows(
    source: CatalogSource, notes: list[Note], encoding: str | None
) -> tuple[pd.DataFrame, set[str]]:
    """Return one row for each image, and the columns that come from a table."""
    if isinstance(source, pd.DataFrame):
        frame = tables.select_columns(source.reset_index(drop=True), _HEADERS, notes)
        if "path" not in frame:
            raise InputError(f"the DataFrame has no path column, only {list(source.columns)}")
        _parse_optional_columns(frame, Path.cwd(), notes)
        return tables.resolve_image_paths(frame, Path.cwd(), notes), set(frame.columns)
    if not isinstance(source, str | os.PathLike) or source == "":
        raise InputError(f'source must be a directory, a table or "synthetic", not {source!r:.80}')
    path = Path(tables.normalize_path(str(Path(source).expanduser().absolute())))
    table_path = directories.find_catalog_table(path) if path.is_dir() else path
    if table_path in (None, path) and darwin_core.is_archive(path):
        frame = _read_darwin_core(path, notes)
        return frame, set(frame.columns)
    if table_path is None:
        return directories.read_directory(path, notes, encoding), set()
    if not table_path.exists():
        raise InputError(f"there is no directory or table at {path}")
    if table_path.name.lower().endswith(IMAGE_SUFFIXES):
        return pd.DataFrame({"path": [str(path)]}, dtype=object), set()
    frame = tables.read_table(table_path, _HEADERS, "path", notes, encoding)
    _parse_optional_columns(frame, table_path.parent, notes)
    frame = tables.resolve_image_paths(frame, table_path.parent, notes)
    if table_path != path:
        unlisted = sorted(set(directories.list_images(path)) - set(frame["path"]))
        notes += [Note(NoteKind.SKIPPED, image, f"not in {table_path.name}") for image in unlisted]
    return frame, set(frame.columns)


def _read_darwin_core(path: Path, notes: list[Note]) -> pd.DataFrame:
    """Return the rows of an archive, with the path at which `fetch` saves each URL by default."""
    frame = darwin_core.read_archive(path, notes)
    directory = get_image_directory(frame)
    image_paths = [directory / name for name in frame["path"]]
    if missing_count := sum(not image.exists() for image in image_paths):
        detail = "run `leafkit fetch` on the archive, and use the path that it prints"
        subject = f"{missing_count:,} images"
        notes.append(Note(NoteKind.NOT_DOWNLOADED, subject, detail, missing_count))
    return frame.assign(path=list(map(str, image_paths)))


def _parse_optional_columns(frame: pd.DataFrame, base: Path, notes: list[Note]) -> None:
    """Convert `dpi`, `leaf_index` and `mask` in place, and drop each that has no valid value."""

    def parse_dpi(text: str) -> float | None:
        match = _DPI.fullmatch(_THOUSANDS_SEPARATOR.sub("", text))
        return float(match[1].replace(",", ".")) if match else None

    def parse_leaf_index(text: str) -> int:
        if not (match := re.fullmatch(r"(\d{1,9})(?:\.0*)?", text)):
            raise InputError(f"leaf_index must be a non-negative integer, not {text!r}")
        return int(match[1])

    def parse_mask(text: str) -> str | None:
        path = tables.normalize_path(str(base / text.replace("\\", "/")))
        return path if path.lower().endswith(IMAGE_SUFFIXES) else None

    for column, parse, expected in (
        ("dpi", parse_dpi, "a number of dots per inch, at least 10"),
        ("leaf_index", parse_leaf_index, "an integer"),
        ("mask", parse_mask, "the path of an image"),
    ):
        if column not in frame:
            continue
        texts = frame[column].dropna().astype(str)
        texts = texts.loc[[not is_unknown(text) for text in texts]]
        values = _map_unique(texts, parse)
        if values.isna().all():
            del frame[column]
        else:
            frame[column] = values
        if invalid := texts[values.isna()].tolist():
            kind = NoteKind.INVALID_VALUE if column in frame else NoteKind.UNUSED_COLUMN
            detail = f"{invalid[0]!r} is ignored; expected {expected}"
            notes.append(Note(kind, column, detail, len(invalid)))


def _replace_missing_with_none(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with dtype object, and None for NaN and NA."""
    return frame.astype(object).where(frame.notna(), None)


def _map_unique(column: pd.Series, convert: Callable[[str], object]) -> pd.Series:
    """Apply `convert` once to each distinct value. Unlike `Series.map`, keep None as None."""
    converted = {text: convert(text) for text in column.dropna().unique()}
    return pd.Series(list(map(converted.get, column.tolist())), column.index, dtype=object)


def _normalize_split(column: pd.Series, notes: list[Note]) -> pd.Series:
    """Return "train", "test" or None for each value of the `split` column."""
    splits = _map_unique(column, lambda text: _SPLIT_NAMES.get(text.lower()))
    if splits.isna().all():
        examples = ", ".join(column.dropna().unique()[:5])
        raise InputError(f"the split column must say train or test, not {examples}")
    if unlisted_count := int(splits.isna().sum()):
        detail = "in neither the train nor the test list; `train` uses them, `evaluate` does not"
        notes.append(Note(NoteKind.UNLISTED, f"{unlisted_count:,} images", detail, unlisted_count))
    return splits


def _qualify_collection_codes(frame: pd.DataFrame) -> list[str | None]:
    """Prefix the institution to each Darwin Core collection code that several institutions use."""
    institutions = frame["institution"]
    pairs = list(zip(institutions, frame.get("collection", institutions), strict=True))
    keys = {pair: _normalize_collection(pair[1] or pair[0] or "") for pair in set(pairs)}
    owners = {(_normalize_collection(owner or ""), key) for (owner, _), key in keys.items()}
    owner_counts = Counter(key for _, key in owners)
    return [
        f"{owner} {code}"
        if owner and code and owner_counts[keys[owner, code]] > 1
        else code or owner
        for owner, code in pairs
    ]


def _normalize_collection(name: str) -> str:
    """Return the key that is equal for all spellings of the collection `name`."""
    return normalize_text(name).casefold().rstrip(".")


def _discard_rounded_numbers(frame: pd.DataFrame, notes: list[Note]) -> None:
    """Clear each `specimen` that a spreadsheet rounded to scientific notation, in place."""
    if rounded := list(filter(_SCIENTIFIC_NOTATION.fullmatch, frame["specimen"].dropna().unique())):
        is_rounded = frame["specimen"].isin(rounded)
        detail = "rounded by a spreadsheet, so ignored; format the specimen column as text"
        notes.append(Note(NoteKind.SPECIMEN_NUMBER, rounded[0], detail, int(is_rounded.sum())))
        frame.loc[is_rounded, "specimen"] = None


def _fill_from_file_names(frame: pd.DataFrame, table_columns: set[str], notes: list[Note]) -> None:
    """Fill missing values from the file names in place, except in a table's family and species."""
    parsed = directories.parse_file_names(frame["path"].tolist(), "species" not in table_columns)
    pairs = Counter(zip(frame["family"].tolist(), parsed["family"].tolist(), strict=True))
    for (family, parsed_family), image_count in pairs.items():
        if family and parsed_family:
            words = (re.split(r"\W", name)[0].capitalize() for name in (family, parsed_family))
            if len(set(map(get_current_family, words))) > 1:
                detail = f"kept; the file name says {parsed_family}"
                notes.append(Note(NoteKind.DISAGREEMENT, family, detail, image_count))
    parsed_genus = _map_unique(parsed["species"], lambda text: re.split("[ _]", text)[0])
    if not table_columns:  # a directory such as "Kew" is no genus if its files name other genera
        is_contradicted = parsed_genus.notna() & ~frame["genus"].isin(parsed_genus.dropna())
        frame.loc[is_contradicted & frame["species"].isna(), "genus"] = None
    genus = _map_unique(frame["genus"], str.capitalize)
    parsed.loc[genus.notna() & (parsed_genus != genus), "species"] = None
    for column in parsed.columns.difference(list(table_columns & {"family", "species"})):
        frame[column] = frame[column].where(frame[column].notna(), parsed[column])


def _identify_specimens(frame: pd.DataFrame) -> None:
    """Set `specimen` to "collection:number" in place, or to the path if there is no number."""
    commonest: dict[str, str] = {}
    spellings = {}
    for name in frame["collection"].value_counts().index:
        spellings[name] = commonest.setdefault(_normalize_collection(name), normalize_text(name))
    frame["collection"] = _map_unique(frame["collection"], spellings.get)
    frame["specimen"] = [
        f"{collection}:{number}"
        if number and collection and number != path and not number.startswith(f"{collection}:")
        else number or path
        for path, number, collection in frame[["path", "specimen", "collection"]].to_numpy()
    ]


def _separate_reused_numbers(frame: pd.DataFrame, notes: list[Note]) -> None:
    """Append the taxon to each `specimen` number that is reused across taxa, in place."""
    is_numbered = frame["specimen"] != frame["path"]
    if not frame["specimen"][is_numbered].duplicated().any():
        return
    rows = frame.loc[is_numbered, ["specimen", "species", "genus", "family", "collection"]]
    rows = rows.astype("string").fillna({"collection": ""})
    taxon_counts = rows.groupby("specimen")[["species", "family"]].transform("nunique").max(axis=1)
    is_shared, collection = taxon_counts > 1, rows["collection"]
    shared_fraction = is_shared.groupby(collection).transform("mean")
    shared_count = rows["specimen"].where(is_shared).groupby(collection).transform("nunique")
    is_systematic = (shared_fraction >= _MIN_REUSED_FRACTION) & (shared_count > 1)
    reused = rows[is_shared & (is_systematic | (taxon_counts > _MAX_CONFLICTING_TAXA))]
    taxon = reused["species"].fillna(reused["genus"]).fillna(reused["family"]).fillna("unnamed")
    frame.loc[reused.index, "specimen"] = (reused["specimen"] + " (" + taxon + ")").astype(object)
    detail = "reused across taxa; one specimen per taxon"
    for number, image_count in reused["specimen"].value_counts(sort=False).items():
        notes.append(Note(NoteKind.SPECIMEN_NUMBER, str(number), detail, image_count))


def _compute_lineages(frame: pd.DataFrame) -> pd.Series:
    """Return the species, else the subdirectory group, else "Genus sp." within one collection."""
    text = frame[["species", "genus", "collection", "lineage"]].astype("string")
    directory_group = text["lineage"].where(text["lineage"].str.contains("/", na=False))
    unnamed = text["genus"] + " sp." + (" (" + text["collection"] + ")").fillna("")
    return text["species"].fillna(directory_group).fillna(unnamed.where(text["lineage"].notna()))
