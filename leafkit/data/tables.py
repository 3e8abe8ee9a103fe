"""Reading of CSV, TSV and xlsx tables as text, and resolution of the image paths in them.

`pandas.read_csv` and `read_excel` do not suffice for hand-edited files: the header may follow a
title, a stray quotation mark must not merge rows, and merged cells and leading zeros must be read
as a spreadsheet displays them.
"""

import csv
import io
import os
import re
import unicodedata
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import charset_normalizer
import pandas as pd
lazy import openpyxl

from leafkit._io import unescape_formula
from leafkit.data.images import IMAGE_SUFFIXES
from leafkit.data.notes import Note, NoteKind, summarize_notes
from leafkit.data.synthetic import is_synthetic
from leafkit.errors import InputError

MAX_BYTES = 500_000_000
_MAX_HEADER_ROW = 50
_MAX_HEADER_LENGTH = 10_000  # characters
_SAMPLE_RADIUS = 20  # characters quoted on each side of a non-ASCII character
_QUOTED_CELL = re.compile(r'\s*"((?:[^"]|"")*)"\s*')
_IMAGE_NAME = re.compile(r"(?i)\.(?:jpe?g|png|tiff?|webp|bmp|hei[cf]|avif|jp2)\b|https?://")
_URL = re.compile(r"(?i)https?://")
_SEPARATOR_CHARACTER = re.compile(r"[|;,\n]")
# A separator counts only after a file extension or before a URL: "upper|lower.jpg" is one name.
_LIST_SEPARATOR = re.compile(
    r"""(\.[A-Za-z][A-Za-z\d]{2,3})["\s]*[|;,\n][|;,"\s]*"""
    r"""|[|;,\s][|;,"\s]*(?=(?i:https?|file)://)"""
)

type Headers = Mapping[str, Sequence[str]]
"""Each standard column name with its accepted headers, in order of precedence."""
type _HeaderScorer = Callable[[Sequence[str]], int]
type _DirectoryIndex = tuple[dict[str, str], dict[str, str]]


def read_table(
    path: Path, headers: Headers, required: str, notes: list[Note], encoding: str | None = None
) -> pd.DataFrame:
    """Read selected columns of a text table or an xlsx workbook.

    The header is the row that matches most of `headers`, among those that match `required`.

    Parameters
    ----------
    path : Path
        The file.
    headers : mapping of str to sequence of str
        Each standard column name with its accepted headers, in order of precedence.
    required : str
        The key of `headers` that the table must have.
    notes : list of Note
        Receives notes on unused columns and sheets, and on an assumed encoding.
    encoding : str, optional
        The codec of a text file. By default UTF-8, UTF-16 or cp1252.

    Returns
    -------
    DataFrame of shape (n_rows, n_columns)
        As in `select_columns`, indexed by the row numbers that a spreadsheet shows.
    """

    def score_header(row: Sequence[str]) -> int:
        indices = _match_headers(row, headers)
        return len(indices) if required in indices else 0

    try:
        _check_size(path, path.stat().st_size)
        if zipfile.is_zipfile(path) or path.suffix.lower() in (".xlsx", ".xls"):
            rows = _read_workbook(path, score_header, notes)
        else:
            rows = _read_text(path, score_header, notes, encoding)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    top_rows = rows[:_MAX_HEADER_ROW]
    header = max(top_rows, key=score_header, default=[])
    if not score_header(header):
        first = next((row for row in top_rows if any(row)), ["nothing"])
        raise InputError(
            f"{path} has no column headed {' or '.join(headers[required][:4])} in its first "
            f"{_MAX_HEADER_ROW} rows; it starts with: {', '.join(first)[:200]}"
        )
    start, width = top_rows.index(header) + 1, len(header)
    body = {}
    for number, row in enumerate(rows[start:], start + 1):
        if any(row[width:]):
            raise InputError(
                f"{path}, row {number}: {len(row)} cells under {width} headers. "
                "Quote any value that contains the delimiter."
            )
        if any(row) and row != header:
            body[number] = row[:width] + [""] * (width - len(row))
    frame = pd.DataFrame(list(body.values()), list(body), header, dtype=object)
    return select_columns(frame, headers, notes)


def select_columns(frame: pd.DataFrame, headers: Headers, notes: list[Note]) -> pd.DataFrame:
    """Select and rename the columns that match `headers`.

    Parameters
    ----------
    frame : DataFrame of shape (n_rows, n_all_columns)
        The table with its original headers.
    headers : mapping of str to sequence of str
        Each standard column name with its accepted headers, in order of precedence.
    notes : list of Note
        Receives a note for each unused column.

    Returns
    -------
    DataFrame of shape (n_rows, n_columns)
        The matched columns under their standard names, as text, with None for empty cells.
    """
    keys = [_normalize_header(header) for header in frame.columns]
    columns = [column for _, column in frame.items()]
    used_keys = [k if (c.dropna() != "").any() else "" for k, c in zip(keys, columns, strict=True)]
    # A column with values takes precedence over an empty one that matches the same name.
    indices = _match_headers(keys, headers) | _match_headers(used_keys, headers)
    selected = {keys[index]: columns[index] for index in indices.values()}
    for key, column in zip(used_keys, columns, strict=True):
        if key and selected.get(key) is not column:
            if key in selected and not column.equals(selected[key]):
                raise InputError(f"two different columns are headed {column.name}: rename one")
            notes.append(Note(NoteKind.UNUSED_COLUMN, str(column.name), "not read", 0))
    cells = {
        name: [_format_cell(cell) or None for cell in columns[index].tolist()]
        for name, index in indices.items()
    }
    return pd.DataFrame(cells, frame.index, dtype=object)


def decode_text(path: Path, encoding: str | None, notes: list[Note]) -> str:
    """Read a text file.

    Parameters
    ----------
    path : Path
        The file.
    encoding : str or None
        The codec. If None, UTF-8, UTF-16 or cp1252.
    notes : list of Note
        Receives a note if cp1252 is assumed.

    Returns
    -------
    str
        The content, without a byte order mark.
    """
    advice = "save it as CSV UTF-8 or xlsx, or pass its encoding, such as --encoding cp1250"
    if encoding is not None:
        try:
            return path.read_bytes().decode(encoding).removeprefix("\ufeff")
        except LookupError as error:
            raise InputError(f"encoding={encoding!r} is not a text encoding: {advice}") from error
        except UnicodeError as error:
            raise InputError(f"{path} does not decode as {encoding} ({error}): {advice}") from error
    decoded = charset_normalizer.from_bytes(
        path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=float("inf")
    ).best()
    if decoded is None:
        raise InputError(f"{path} does not decode as UTF-8, UTF-16 or cp1252: {advice}")
    text = str(decoded)
    if decoded.encoding == "cp1252" and not text.isascii():
        start = next(index for index, char in enumerate(text) if not char.isascii())
        before = re.split(r"\W", text[max(0, start - _SAMPLE_RADIUS) : start])[-1]
        after = re.split(r"\W", text[start + 1 : start + _SAMPLE_RADIUS])[0]
        sample = before + text[start] + after
        detail = f'decoded as cp1252; if "{sample}" is misspelt, pass --encoding, such as cp1250'
        notes.append(Note(NoteKind.ASSUMED_ENCODING, path.name, detail, 0))
    return text


def resolve_image_paths(frame: pd.DataFrame, base: Path, notes: list[Note]) -> pd.DataFrame:
    """Expand the `path` column to one absolute path in each row.

    Parameters
    ----------
    frame : DataFrame of shape (n_rows, n_columns)
        A `path` cell holds one path or URL, or a list of them.
    base : Path
        The directory that relative paths start from, and that holds downloaded URLs.
    notes : list of Note
        Receives a note for each skipped row or URL.

    Returns
    -------
    DataFrame of shape (n_images, n_columns)
        Each row of `frame`, repeated once for each of its images.
    """
    cells = [split_path_list(cell or "", base) for cell in frame["path"].tolist()]
    urls = (name for names in cells for name in names if is_url(name))
    downloads = _match_downloads(dict.fromkeys(urls), base, notes)
    is_encoding_assumed = any(note.kind == NoteKind.ASSUMED_ENCODING for note in notes)
    list_directory = cache(_list_directory)
    row_indices, paths, base_directory = [], [], str(base)
    for index, (row, names) in enumerate(zip(frame.index, cells, strict=True)):
        if not names:
            notes.append(Note(NoteKind.SKIPPED, f"row {row}", "it names no image"))
        for name in names:
            if name in downloads or is_synthetic(name):  # a synthetic image has no file
                path = downloads.get(name, name)
            elif name.lower().endswith(IMAGE_SUFFIXES):
                if name.startswith("file://"):  # Windows writes file:///C:/...
                    name = re.sub("^/(?=[A-Za-z]:)", "", unquote(urlsplit(name).path))
                path = normalize_path(os.path.join(base_directory, name.replace("\\", "/")))  # noqa: PTH118
                if not name.isascii() and not Path(path).exists():
                    path = _match_unicode_path(Path(path), list_directory, is_encoding_assumed)
            else:
                notes.append(Note(NoteKind.SKIPPED, f"row {row}", f"{name} has no image extension"))
                continue
            if path:
                row_indices.append(index)
                paths.append(path)
    if not paths:
        reason = summarize_notes(note for note in notes if note.kind == NoteKind.SKIPPED)
        raise InputError(f"the table lists no images; {reason or 'it has no rows'}")
    return frame.iloc[row_indices].assign(path=paths)


def normalize_path(path: str) -> str:
    """Normalize a path, resolving symbolic links only where ".." follows them.

    Parameters
    ----------
    path : str
        An absolute path.

    Returns
    -------
    str
        A path to the same file, without "." and ".." components.
    """
    if ".." in path and ".." in (parts := Path(path).parts):
        end = len(parts) - parts[::-1].index("..")
        lexical, real = os.path.normpath(Path(*parts[:end])), os.path.realpath(Path(*parts[:end]))
        path = str(Path(lexical if os.path.realpath(lexical) == real else real, *parts[end:]))
    return os.path.normpath(path)


def _match_headers(row: Iterable[object], headers: Headers) -> dict[str, int]:
    """Return the index in `row` of each column of `headers` that it has."""
    keys = [_normalize_header(cell) for cell in row]
    return {
        column: keys.index(alias)
        for column, aliases in headers.items()
        for alias in map(_normalize_header, reversed(aliases))
        if alias in keys
    }


def _normalize_header(header: object) -> str:
    """Return `header` in lower case, without punctuation, spaces or a Darwin Core prefix."""
    return re.sub(r"^dwc:|^http.*/|[\W_]", "", str(header).strip().lower())


def _format_cell(cell: object) -> str:
    """Return `cell` as stripped text: "" if it is missing, and "12" for 12.0."""
    if isinstance(cell, str):
        return cell.strip()
    if cell is None or pd.isna(cell) is True:
        return ""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _check_size(path: Path, size: int) -> None:
    """Raise InputError if `size`, in bytes, exceeds `MAX_BYTES`."""
    if size > MAX_BYTES:
        raise InputError(f"{path} holds {size:,} bytes; the limit for a table is {MAX_BYTES:,}")


def _read_text(
    path: Path, score_header: _HeaderScorer, notes: list[Note], encoding: str | None
) -> list[list[str]]:
    """Return the rows of a text table, split at the delimiter that gives the best header."""
    lines = io.StringIO(decode_text(path, encoding, notes), newline="").readlines()
    top_lines = [line[:_MAX_HEADER_LENGTH].replace('"', "") for line in lines[:_MAX_HEADER_ROW]]

    def find_header(delimiter: str) -> tuple[int, int]:
        """Return the score and the cell count of the best header row under `delimiter`."""
        header = max((line.split(delimiter) for line in top_lines), key=score_header, default=[])
        return score_header(header), len(header)

    delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
    delimiter = max(delimiter + ",;\t|", key=lambda option: find_header(option)[0])
    column_count = find_header(delimiter)[1]
    rows: list[list[str]] = []
    start = 0
    while start < len(lines):
        try:
            row, line_count = _parse_record(lines, start, delimiter, column_count)
        except csv.Error as error:
            message = f"{path}, row {len(rows) + 1}: {error}. Look for a stray quotation mark."
            raise InputError(message) from error
        start += line_count
        may_be_escaped = line_count > 1 or "'" in lines[start - 1]
        rows.append(list(map(str.strip, map(unescape_formula, row) if may_be_escaped else row)))
    return rows


def _parse_record(
    lines: list[str], start: int, delimiter: str, column_count: int
) -> tuple[list[str], int]:
    """Return the cells of the record at `lines[start]`, and the number of lines that it spans.

    Spreadsheets quote the cells of tab-separated files and GBIF does not. In such a file, a
    quote that is unpaired, or whose pair is in another cell, is therefore a literal character.
    """
    line = lines[start]
    cells = line.rstrip("\r\n").split(delimiter)
    if '"' not in line:
        return cells, 1
    remaining = map(lines.__getitem__, range(start, len(lines)))
    reader = csv.reader(remaining, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        row = next(reader)
        record = lines[start : start + reader.line_num]
        if delimiter == "\t":
            is_misaligned = len(cells) == column_count != len(row)
            if is_misaligned or (len(record) > 1 and any("\t" in cell for cell in row)):
                raise csv.Error("a quoted cell spans columns")
        elif len(record) > 1 and all(
            text.count(delimiter) >= column_count - 1 and _IMAGE_NAME.search(text)
            for text in record
            if text.strip()
        ):
            raise csv.Error("a quoted cell contains the following rows")
    except csv.Error:
        if delimiter == "\t":
            quoted = (_QUOTED_CELL.fullmatch(cell) or cell for cell in cells)
            return [q if isinstance(q, str) else q[1].replace('""', '"') for q in quoted], 1
        if reader.line_num > 1 or line.count('"') % 2 or len(line) > csv.field_size_limit():
            raise
        # Text after a closing quote is harmless.
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)), 1
    return row, len(record)


def _read_workbook(path: Path, score_header: _HeaderScorer, notes: list[Note]) -> list[list[str]]:
    """Return the rows of the first visible sheet that has a header."""
    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(member.file_size for member in archive.infolist()))
        book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), data_only=True)
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its parsers raise
        message = f"{path} is not a readable xlsx workbook ({error}): save it as xlsx or CSV UTF-8"
        raise InputError(message) from error
    sheets = {s.title: _read_sheet(s) for s in book.worksheets if s.sheet_state == "visible"}
    titles = [t for t, rows in sheets.items() if any(map(score_header, rows[:_MAX_HEADER_ROW]))]
    for title in titles[1:]:
        notes.append(Note(NoteKind.SKIPPED, f"sheet {title}", f"only {titles[0]} is read", 0))
    return sheets[titles[0]] if titles else next(iter(sheets.values()), [])


def _read_sheet(sheet: Any) -> list[list[str]]:
    """Return cells as displayed: with leading zeros, and a merged cell in each of its rows."""
    # Formatting alone can stretch a sheet to a million rows, which iter_rows would all create.
    cells = {key: cell for key, cell in sheet._cells.items() if cell.value is not None}
    height, width = (max((key[axis] for key in cells), default=0) for axis in (0, 1))
    rows = [[""] * width for _ in range(height)]
    for (row, column), cell in cells.items():
        text = _format_cell(cell.value)
        if cell.data_type == "n" and set(cell.number_format) == {"0"}:
            text = text.zfill(len(cell.number_format))
        rows[row - 1][column - 1] = text
    for merged in sheet.merged_cells.ranges:
        if (merged.min_row, merged.min_col) in cells:
            for below in rows[merged.min_row : merged.max_row]:
                below[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
    return rows


def is_url(text: str) -> bool:
    """Return whether `text` starts with the scheme http or https."""
    return bool(_URL.match(text))


def split_path_list(cell: str, base: Path | None = None) -> list[str]:
    """Split `cell` into paths and URLs, unless a file in `base` has that whole name."""
    if not (_SEPARATOR_CHARACTER.search(cell) or " http" in cell):
        return [name] if (name := cell.strip('" ')) else []
    if base and (base / cell).is_file():
        return [cell]
    parts = _LIST_SEPARATOR.sub("\\1\0", cell).split("\0")
    return [name for part in parts if (name := part.strip('|;," \r\n'))]


def _match_downloads(urls: Iterable[str], base: Path, notes: list[Note]) -> dict[str, str]:
    """Map each URL to its file under `base`, or to "" if it has none of its own.

    The file is at the longest suffix of the URL's path that no other URL ends with.
    """
    suffixes: dict[str, list[str]] = {}
    addresses = defaultdict(set)
    for url in urls:
        address = url.partition("://")[2].partition("#")[0]
        parts = re.split(r"[/\\]", unquote(address.partition("?")[0]))
        parts = [part for part in parts if part not in ("", ".", "..")]
        suffixes[url] = ["/".join(parts[start:]) for start in range(len(parts))]
        for suffix in suffixes[url]:
            addresses[suffix].add(unquote(address))
    exists = cache(lambda name: (base / name).exists())
    downloads = {}
    for url, candidates in suffixes.items():
        saved = [s for s in candidates if exists(s.partition("/")[0]) and (base / s).is_file()]
        downloads[url] = str(base / saved[0]) if saved and len(addresses[saved[0]]) == 1 else ""
        if not saved:
            notes.append(Note(NoteKind.SKIPPED, url, "a URL, not saved beside the table"))
        elif not downloads[url]:
            url_count = len(addresses[saved[0]])
            detail = f"{url_count:,} URLs end in {saved[0]}; give each its local path"
            notes.append(Note(NoteKind.SKIPPED, url, detail))
    return downloads


def _list_directory(directory: Path) -> _DirectoryIndex:
    """Index the entries of `directory` by NFC name, and by that name with non-ASCII masked."""
    try:
        names = {unicodedata.normalize("NFC", path.name): path.name for path in directory.iterdir()}
    except OSError:
        return {}, {}
    return names, {_mask_non_ascii(key): name for key, name in names.items() if not key.isascii()}


def _mask_non_ascii(name: str) -> str:
    """Replace each run of non-ASCII characters with "?"."""
    return re.sub(r"[^\x00-\x7f]+", "?", name)


def _match_unicode_path(
    path: Path, list_directory: Callable[[Path], _DirectoryIndex], is_encoding_assumed: bool
) -> str:
    """Return `path` with each component in the Unicode normal form that it has on disk."""
    matched = Path(path.anchor)
    for part in path.parts[1:]:
        if not part.isascii():
            names, masked_names = list_directory(matched)
            key = unicodedata.normalize("NFC", part)
            similar = masked_names.get(_mask_non_ascii(key))
            if key not in names and similar and is_encoding_assumed:
                raise InputError(
                    f"{matched / part} is not found, but {similar} is: the table was decoded as "
                    "cp1252. Pass its encoding, such as --encoding cp1250, or save it as CSV UTF-8"
                )
            part = names.get(key, part)
        matched /= part
    return str(matched)
