"""Reading of Darwin Core Archives: occurrence records, joined to the images that they list.

The format is specified at https://dwc.tdwg.org/text/. Members are streamed, never extracted, and
only the core file and the multimedia extensions are opened.
"""

import csv
import hashlib
import io
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path, PurePosixPath, PureWindowsPath
from xml.etree import ElementTree

import pandas as pd

from leafkit.data.images import IMAGE_SUFFIXES
from leafkit.data.notes import Note, NoteKind, summarize_notes
from leafkit.data.tables import is_url, split_path_list
from leafkit.data.taxonomy import is_unknown
from leafkit.errors import InputError

DESCRIPTOR_NAME = "meta.xml"
MAX_DESCRIPTOR_BYTES = 10_000_000
MAX_DATA_BYTES = 5_000_000_000  # of one data file, uncompressed
_MAX_LINE_LENGTH = 10_000_000  # characters
_MAX_ID_LENGTH = 80  # characters of a record's id in a file name
_MEDIA_ROW_TYPES = {"multimedia", "image"}  # GBIF's two extensions and Audubon Core
_NON_IMAGE_TYPE = re.compile(
    r"(?i)\b(?:sound|audio|video|moving ?image|text|interactiveresource|pdf)\b"
)
# The terms that supply each field, in lower case without a namespace, in order of precedence.
_RECORD_TERMS = {
    "species": ["species", "scientificname", "specificepithet"],
    "genus": ["genus"],
    "family": ["family"],
    "order": ["order"],
    "number": ["catalognumber"],
    "institution": ["institutioncode", "institutionid", "datasetkey", "datasetid", "datasetname"],
    "collection": ["collectioncode"],
    "media": ["associatedmedia"],
    "license": ["license", "rights"],
    "rights_holder": ["rightsholder"],
}
_MEDIA_TERMS = {
    "url": ["accessuri", "bestqualityaccessuri", "goodqualityaccessuri", "identifier"],
    "license": ["license", "usageterms", "rights", "webstatement"],
    "creator": ["creator"],
    "rights_holder": ["rightsholder", "owner", "credit"],
    "type": ["type"],
    "format": ["format", "formatliteral"],
    "variant": ["variantliteral", "variant"],
}
_ATTRIBUTION_FIELDS = ("license", "creator", "rights_holder")

type _Root = Path | zipfile.Path
type _Row = dict[str, str]


def is_archive(path: Path) -> bool:
    """Test whether a path is to be read as a Darwin Core Archive.

    Parameters
    ----------
    path : Path
        Any path.

    Returns
    -------
    bool
        Whether `path` is a zip or tar file by its name, a `meta.xml`, or a directory with one.
    """
    if path.is_dir():
        if not (descriptor := path / DESCRIPTOR_NAME).is_file():
            return False
        with descriptor.open("rb") as file:  # other programs also write a meta.xml
            return b"archive" in file.read(MAX_DESCRIPTOR_BYTES).replace(b"\0", b"")
    suffixes = (".zip", ".dwca", ".tgz", ".tar.gz")
    return path.is_file() and (path.name == DESCRIPTOR_NAME or path.name.lower().endswith(suffixes))


def read_archive(path: Path, notes: list[Note]) -> pd.DataFrame:
    """List the images of a Darwin Core Archive, without downloading any.

    Parameters
    ----------
    path : Path
        An absolute path for which `is_archive` is true.
    notes : list of Note
        Receives notes on the records and media that are skipped.

    Returns
    -------
    DataFrame of shape (n_images, 12)
        Catalogue columns, with None for missing values. A row with a `url` has the relative `path`
        under which `fetch` saves it. The other rows have the absolute path of an included image.
    """
    try:
        with _open_root(path) as root:
            rows = list(_join_media(root, notes))
    except InputError as error:
        raise InputError(f"cannot read the Darwin Core Archive {path}: {error}") from error
    except (OSError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"cannot read {path} as a zip file or directory: {error}") from error
    if not rows:
        reason = summarize_notes(notes) or "it has no records"
        raise InputError(f"the Darwin Core Archive {path} lists no images; {reason}")
    frame = pd.DataFrame([{key: value or None for key, value in row.items()} for row in rows])
    frame = frame.astype(object).where(frame.notna(), None)
    return frame.drop_duplicates(["record_id", "path"], ignore_index=True)


def make_file_name(record_id: str, url: str) -> str:
    """Name the file of a downloaded image.

    Parameters
    ----------
    record_id, url : str
        The id of the record, and the URL of one of its images.

    Returns
    -------
    str
        The id in portable characters, then a hash of both parameters. The hash separates the images
        of one record, and ids that differ only in case or punctuation.
    """
    stem = re.sub(r"[^A-Za-z0-9]+", "-", record_id)[-_MAX_ID_LENGTH:].strip("-") or "record"
    digest = hashlib.sha256(f"{record_id}\0{url}".encode()).hexdigest()[:12]
    suffix = PurePosixPath(re.split(r"[?#]", url)[0]).suffix.lower()
    return f"{stem}_{digest}{suffix if suffix in IMAGE_SUFFIXES else '.jpg'}"


@contextmanager
def _open_root(path: Path) -> Iterator[_Root]:
    """Yield the directory, on disk or in a zip file, that holds `meta.xml`."""
    if path.is_dir() or path.name == DESCRIPTOR_NAME:
        yield path if path.is_dir() else path.parent
        return
    if path.name.lower().endswith("gz"):
        raise InputError("it is a tar file; unpack it, and give the directory")
    with zipfile.ZipFile(path) as file:
        names = [name for name in file.namelist() if PurePosixPath(name).name == DESCRIPTOR_NAME]
        names = [DESCRIPTOR_NAME] if DESCRIPTOR_NAME in names else names
        if len(names) != 1:
            raise InputError(
                f"it has {len(names) or 'no'} {DESCRIPTOR_NAME}, expected one; "
                "unpack it, and give the directory or table that is to be read"
            )
        yield zipfile.Path(file, names[0].removesuffix(DESCRIPTOR_NAME))


def _get_member(root: _Root, name: str, max_bytes: int) -> _Root:
    """Return the file `name`, which must be inside `root` and hold at most `max_bytes`."""
    if not _is_inside(name):
        raise InputError(f"{name} is outside the archive")
    if not (member := root / name.removeprefix("./")).is_file():
        raise InputError(f"{DESCRIPTOR_NAME} names the file {name!r}, which is missing")
    if isinstance(member, zipfile.Path):
        size = member.root.getinfo(member.at).file_size
    else:
        size = member.stat().st_size
    if size > max_bytes:
        raise InputError(f"{name} holds {size:,} bytes; the limit is {max_bytes:,}")
    return member


def _is_inside(name: str) -> bool:
    """Return whether `name` is a relative path without ".." or a URL scheme."""
    path = PureWindowsPath(name)  # splits at both kinds of slash, and recognises drives
    return not (path.anchor or ".." in path.parts or ":" in name)


def _strip_namespace(term: str) -> str:
    """Return the last component of a term's URI or prefixed name, in lower case."""
    return re.split(r"[/#:]", term.strip())[-1].lower()


def _join_media(root: _Root, notes: list[Note]) -> Iterator[_Row]:
    """Yield one catalogue row for each image of each core record."""
    try:
        content = _get_member(root, DESCRIPTOR_NAME, MAX_DESCRIPTOR_BYTES).read_bytes()
        descriptor = ElementTree.fromstring(content.strip(b" \t\r\n"))
    except (ElementTree.ParseError, LookupError) as error:
        raise InputError(f"{DESCRIPTOR_NAME} is not well-formed XML ({error})") from error
    if (core := descriptor.find("{*}core")) is None:
        raise InputError(f"{DESCRIPTOR_NAME} has no <core> element")
    if _strip_namespace(core.get("rowType", "")) in {"event", *_MEDIA_ROW_TYPES}:
        raise InputError(f"its core has rowType {core.get('rowType')}; expected Occurrence")
    media_by_id = defaultdict(list)
    for extension in descriptor.iterfind("{*}extension"):
        if _strip_namespace(extension.get("rowType", "")) in _MEDIA_ROW_TYPES:
            for medium in _read_rows(root, extension, _MEDIA_TERMS):
                media_by_id[medium["id"]].append(medium)
    joined_ids, skipped = set(), defaultdict(list)  # the record ids for each reason
    for row_number, record in enumerate(_read_rows(root, core, _RECORD_TERMS), 1):
        record_id = record["id"] or f"#{row_number}"
        media = [medium for medium in media_by_id.get(record_id, ()) if medium["url"]]
        if media and record_id in joined_ids:
            raise InputError(f"two records have the id {record_id}, so its media are ambiguous")
        if record_id in media_by_id:
            joined_ids.add(record_id)
        # Publishers repeat the extension's images in associatedMedia, often at another size.
        media = media or [record | {"url": url} for url in split_path_list(record["media"])]
        if not media:
            skipped["no media in a multimedia extension or in associatedMedia"].append(record_id)
        for medium in media:
            if reason := _find_skip_reason(root, medium):
                skipped[reason].append(record_id)
            else:
                yield _make_catalog_row(root, record_id, record, medium)
    if orphan_ids := sorted(media_by_id.keys() - joined_ids):
        skipped["it has media, but is not in the core file"] = orphan_ids
    for reason, (first, *rest) in skipped.items():
        subject = f"record {first}" + (f" and {len(rest):,} more" if rest else "")
        notes.append(Note(NoteKind.SKIPPED, subject, reason, 0))


def _find_skip_reason(root: _Root, medium: _Row) -> str | None:
    """Return why `medium` is not listed as an image, or None."""
    if _NON_IMAGE_TYPE.search(f"{medium.get('type')} {medium.get('format')}"):
        return "media that is not a still image"
    if "thumbnail" in medium.get("variant", "").lower():
        return "a thumbnail"
    if is_url(location := medium["url"]):
        return None
    if not (_is_inside(location) and location.lower().endswith(IMAGE_SUFFIXES)):
        return "media that is neither an http(s) URL nor an image inside the archive"
    if isinstance(root, zipfile.Path):
        return "an image inside the zip file; unpack it, and give the directory"
    return None


def _make_catalog_row(root: _Root, record_id: str, record: _Row, medium: _Row) -> _Row:
    """Return the catalogue columns of the image `medium` of `record`."""
    url = medium["url"] if is_url(medium["url"]) else ""
    local_path = Path(str(root), medium["url"].replace("\\", "/"))
    # Catalogue numbers are unique only within one collection of one institution.
    codes = dict.fromkeys(filter(None, (record["institution"], record["collection"])))
    return {
        "path": f"images/{make_file_name(record_id, url)}" if url else str(local_path),
        "specimen": f"record {record_id}" if is_unknown(record["number"]) else record["number"],
        **{rank: record[rank] for rank in ("species", "genus", "family", "order")},
        "collection": " ".join(codes),
        **{field: medium.get(field, "") for field in _ATTRIBUTION_FIELDS},
        "url": url,
        "record_id": record_id,
    }


def _read_rows(
    root: _Root, element: ElementTree.Element, terms: dict[str, list[str]]
) -> Iterator[_Row]:
    """Yield the `id` and the keys of `terms` for each row of a <core> or <extension> `element`."""
    fields = [(_strip_namespace(f.get("term", "")), f) for f in element.iterfind("{*}field")]
    elements = {
        key: [field for name in names for term, field in fields if term == name]
        for key, names in terms.items()
    }
    elements["id"] = [*element.iterfind("{*}id"), *element.iterfind("{*}coreid")]
    elements["id"] += [field for term, field in fields if term == "occurrenceid"]
    sources = {
        key: [(_parse_count(f, "index"), f.get("default", "")) for f in candidates]
        for key, candidates in elements.items()
    }
    min_width = 1 + max((i or 0 for pairs in sources.values() for i, _ in pairs), default=0)
    locations = [(e.text or "").strip() for e in element.iterfind("{*}files/{*}location")]
    if not locations:
        raise InputError(f"{DESCRIPTOR_NAME} gives no <location> for {element.get('rowType')}")
    for location in locations:
        width = None
        for number, cells in _read_cells(_get_member(root, location, MAX_DATA_BYTES), element):
            width = width or max(len(cells), min_width)
            if len(cells) < min_width or any(cells[width:]):  # the columns would be misaligned
                raise InputError(f"{location}, row {number}: {len(cells)} cells, expected {width}")
            row = {}
            for key, pairs in sources.items():
                values = ((i is not None and cells[i].strip()) or default for i, default in pairs)
                row[key] = next(filter(None, values), "")
            yield row


def _parse_count(element: ElementTree.Element, attribute: str) -> int | None:
    """Return the non-negative integer `attribute` of `element`, or None if it is absent."""
    if (text := element.get(attribute, "").strip()) and not re.fullmatch(r"[0-9]{1,9}", text):
        raise InputError(f"{DESCRIPTOR_NAME} has {attribute}={text!r}; expected an integer")
    return int(text) if text else None


def _read_cells(member: _Root, element: ElementTree.Element) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and cells of each data row of `member`, in the dialect of `element`."""
    with member.open("rb") as stream:  # the standard's default is a comma, but writers assume a tab
        default_delimiter = "\t" if b"\t" in stream.readline(_MAX_LINE_LENGTH) else ","
    delimiter = element.get("fieldsTerminatedBy", default_delimiter).replace("\\t", "\t")
    quote, encoding = element.get("fieldsEnclosedBy", '"'), element.get("encoding") or "UTF-8"
    if len(delimiter) != 1 or len(quote) > 1:
        raise InputError(f"unsupported fieldsTerminatedBy={delimiter!r} fieldsEnclosedBy={quote!r}")
    header_count = _parse_count(element, "ignoreHeaderLines") or 0
    newline = "\r" if element.get("linesTerminatedBy") in ("\\r", "\r") else "\n"

    def read_lines(file: io.TextIOWrapper) -> Iterator[str]:
        while line := file.readline(_MAX_LINE_LENGTH):
            if len(line) == _MAX_LINE_LENGTH:
                raise csv.Error(f"a line exceeds {_MAX_LINE_LENGTH:,} characters")
            yield line.removeprefix("\ufeff")

    number = header_count
    try:
        with member.open("rb") as stream:
            lines = read_lines(io.TextIOWrapper(stream, encoding, newline=newline))
            rows = (
                csv.reader(lines, delimiter=delimiter, quotechar=quote, strict=True)
                if quote
                else (line.rstrip("\r\n").split(delimiter) for line in lines)
            )
            for number, cells in enumerate(islice(rows, header_count, None), header_count + 1):
                if any(cells):
                    yield number, cells
    except csv.Error as error:
        raise InputError(f"{member.name}, row {number + 1}: {error}") from error
    except (LookupError, UnicodeError) as error:
        raise InputError(f"{member.name} does not decode as {encoding} ({error})") from error
