"""Downloading, verification and extraction of public collections and of the images in an archive.

Each `fetch` function returns a path that `load_catalog` reads. For a directory NAME, an incomplete
download is kept as `.NAME.part` and resumed; one that matches its checksum is kept as
`NAME.download` until it is extracted. NAME itself appears only when it is complete.
"""

import hashlib
import json
import os
import re
import shutil
import sys
import tarfile
import tempfile
import time
import zipfile
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus
from itertools import count
from pathlib import Path, PureWindowsPath
from stat import S_ISLNK
from urllib.parse import urljoin, urlsplit

import pandas as pd
import platformdirs
import requests
from tqdm import tqdm

from leafkit._io import (
    LOCK_TIMEOUT,
    check_destination,
    lock_directory,
    stage_files,
    write_atomically,
    write_csv,
)
from leafkit.data.darwin_core import is_archive, read_archive
from leafkit.data.directories import SPLIT_LISTS
from leafkit.data.images import read_image_size
from leafkit.data.notes import Note, summarize_notes
from leafkit.data.tables import is_url
from leafkit.errors import InputError

type _Location = str | Path | None

URLS = {
    "wilf2021": "https://api.figshare.com/v2/articles/14980698/files",
    "uci-leaf": "https://archive.ics.uci.edu/static/public/288/leaf.zip",
    "fifteen-scene": (
        "https://web.archive.org/web/20070829035029/"
        "http://www-cvr.ai.uiuc.edu/ponce_grp/data/scene_categories/scene_categories.zip"
    ),
    "mit-indoor": "http://groups.csail.mit.edu/vision/LabelMe/NewImages/indoorCVPR_09.tar",
    "mit-indoor-lists": "http://web.mit.edu/torralba/www/",
}
CHECKSUMS = {
    "uci-leaf": "sha256:9d951760ac7609f5e824b2d996d8f1ab09d06febb67653a2abb84065ee379522",
    "fifteen-scene": "md5:58828019197b2ad0a7efb472e7a85c2a",
}
CREDITS = {
    "wilf2021": "Wilf et al. 2021, PhytoKeys; CC BY 4.0",
    "uci-leaf": "Silva, Marcal and Almeida da Silva 2013; CC BY 4.0",
    "fifteen-scene": "Oliva and Torralba 2001; Fei-Fei and Perona 2005; Lazebnik et al. 2006",
    "mit-indoor": "Quattoni and Torralba 2009; for research use only",
}
# Each part of Wilf et al. 2021: the prefix of its archive's name, and its subdirectory.
WILF_PARTS = {
    "A-E": ("Extant_Leaves_A-E_", "extant/A-E"),
    "F-O": ("Extant_Leaves_F-O_", "extant/F-O"),
    "P-Z": ("Extant_Leaves_P-Z_", "extant/P-Z"),
    "florissant": ("Florissant_Fossil_", "fossil/florissant"),
    "general-fossil": ("General_Fossil_v", "fossil/general"),
    "general-fossil-uncropped": ("General_Fossil_uncropped_", "uncropped"),
    "supplement": ("supplemental_data_", "supplement"),
}
MAX_FAILURES = 4  # consecutive requests that add no bytes
RETRY_DELAY = 2.0  # seconds; doubles after each failure
TIMEOUT = 60  # seconds
MAX_UNPACKED_BYTES = 200 * 10**9
MAX_MEMBERS = 1_000_000
MAX_IMAGE_BYTES = 500 * 10**6
IMAGE_REQUEST_INTERVAL = 0.5  # seconds before each request for an image, redirects included
MAX_HOST_FAILURES = 10  # consecutive images whose host does not answer
MAX_RETRY_AFTER = 120  # seconds; a longer Retry-After header is shortened to this
_FIGSHARE_PAGE_SIZE = 100
_DOWNLOAD_KIND = "download"
_CHUNK_BYTES = 2**16
_PROGRESS_STYLE: dict = {"leave": False, "delay": 2}
_RETRIED_CLIENT_ERRORS = (HTTPStatus.RANGE_NOT_SATISFIABLE, HTTPStatus.TOO_MANY_REQUESTS)
_UCI_FILE_NAME = re.compile(r"(?i)iPAD2_C(\d+)_EX\d+\.JPG")  # the group is the class number


class DownloadError(InputError):
    """A server did not deliver a file. The bytes received are kept for the next attempt."""


@dataclass(frozen=True)
class _RequestLimits:
    """The largest accepted file, and the delay in seconds before each request."""

    max_bytes: int = MAX_UNPACKED_BYTES
    interval: float = 0.0


def fetch(
    name: str | Path,
    *,
    parts: Sequence[str] = (),
    archive: _Location = None,
    folder: _Location = None,
) -> Path:
    """Download, verify and extract a public collection, unless it is already installed.

    Given a Darwin Core Archive, download the images that it lists and that are not yet stored.
    Those that fail are listed in `failures.csv`, beside the returned catalogue.

    Parameters
    ----------
    name : {"wilf2021", "uci-leaf", "fifteen-scene", "mit-indoor"}, or a path
        The collection, or a Darwin Core Archive: a zip file or a directory with `meta.xml`.
    parts : sequence of str, optional
        The parts of "wilf2021"; see `fetch_wilf2021`.
    archive : str or Path, optional
        A manually downloaded archive to use instead. It is not modified.
    folder : str or Path, optional
        The directory that holds the collections. By default `LEAFKIT_DOWNLOADS`, or else
        `leafkit/data` in the user's data directory.

    Returns
    -------
    Path
        The source to pass to `load_catalog`.

    Examples
    --------
    >>> import leafkit
    >>> catalog = leafkit.load_catalog(leafkit.fetch("uci-leaf"))  # doctest: +SKIP
    """
    source = Path(name).expanduser().absolute()
    if (name := str(name).lower().replace("_", "-")) not in CREDITS:
        if not is_archive(source):
            raise InputError(
                f"there is no collection {name!r}, and no Darwin Core Archive at {source}; "
                f"give a zip file or a directory with meta.xml, or choose from {', '.join(CREDITS)}"
            )
        if parts or archive:
            raise InputError("parts and archive do not apply to a Darwin Core Archive")
        return _fetch_archive_images(source, folder)
    if parts and name != "wilf2021":
        raise InputError(f"parts={parts!r}: {name} is one archive; only wilf2021 has parts")
    directory = _get_download_root(folder) / name
    archive_path = None if archive is None else Path(archive).expanduser()
    try:
        if name == "wilf2021":
            return _install_wilf_parts(parts, directory, archive_path)
        _install_archive(name, directory, archive_path, URLS[name], CHECKSUMS.get(name))
        if name == "mit-indoor":
            _install_split_lists(directory, archive_path)
        return _write_uci_catalog(directory) if name == "uci-leaf" else directory
    except DownloadError as error:
        raise DownloadError(
            f"{error}. Run the same command to resume, or download the archive in a browser and "
            f"give it with: leafkit fetch {name} --archive FILE"
        ) from error
    except OSError as error:
        raise InputError(f"cannot store {name} in {directory}: {error}") from error


def fetch_wilf2021(
    parts: Sequence[str] = (), *, archive: _Location = None, folder: _Location = None
) -> Path:
    """Fetch the cleared, x-rayed and fossil leaves of Wilf et al. 2021.

    Parameters
    ----------
    parts : str or sequence of str, optional
        Any of "A-E", "F-O", "P-Z", "extant" (those three), "florissant", "general-fossil",
        "general-fossil-uncropped" and "supplement". Without `parts` or `archive`, nothing is
        downloaded, and an InputError lists the parts with their sizes.
    archive : str or Path, optional
        A manually downloaded archive to use instead. It is not modified.
    folder : str or Path, optional
        The directory that holds the collections. By default `LEAFKIT_DOWNLOADS`, or else
        `leafkit/data` in the user's data directory.

    Returns
    -------
    Path
        The deepest directory that contains all of `parts`.

    Examples
    --------
    >>> import leafkit
    >>> catalog = leafkit.load_catalog(leafkit.fetch_wilf2021(["florissant"]))  # doctest: +SKIP
    """
    return fetch("wilf2021", parts=parts, archive=archive, folder=folder)


def fetch_uci_leaf(*, archive: _Location = None, folder: _Location = None) -> Path:
    """Fetch UCI Leaf: photographs of 40 species on coloured paper.

    Parameters
    ----------
    archive : str or Path, optional
        A manually downloaded archive to use instead. It is not modified.
    folder : str or Path, optional
        The directory that holds the collections. By default `LEAFKIT_DOWNLOADS`, or else
        `leafkit/data` in the user's data directory.

    Returns
    -------
    Path
        A CSV table of the photographs and their taxa.

    Examples
    --------
    >>> import leafkit
    >>> catalog = leafkit.load_catalog(leafkit.fetch_uci_leaf())  # doctest: +SKIP
    """
    return fetch("uci-leaf", archive=archive, folder=folder)


def fetch_fifteen_scene(*, archive: _Location = None, folder: _Location = None) -> Path:
    """Fetch the 4,485 scenes on which Deng et al. 2013 tested their model.

    Parameters
    ----------
    archive : str or Path, optional
        A manually downloaded archive to use instead. It is not modified.
    folder : str or Path, optional
        The directory that holds the collections. By default `LEAFKIT_DOWNLOADS`, or else
        `leafkit/data` in the user's data directory.

    Returns
    -------
    Path
        A directory with one subdirectory for each of the 15 classes.

    Examples
    --------
    >>> import leafkit
    >>> catalog = leafkit.load_catalog(leafkit.fetch_fifteen_scene())  # doctest: +SKIP
    """
    return fetch("fifteen-scene", archive=archive, folder=folder)


def fetch_mit_indoor(*, archive: _Location = None, folder: _Location = None) -> Path:
    """Fetch MIT Indoor: 67 classes of indoor scenes, with a fixed train/test split.

    If `TrainImages.txt` and `TestImages.txt` are beside `archive`, they are not downloaded.

    Parameters
    ----------
    archive : str or Path, optional
        A manually downloaded archive to use instead. It is not modified.
    folder : str or Path, optional
        The directory that holds the collections. By default `LEAFKIT_DOWNLOADS`, or else
        `leafkit/data` in the user's data directory.

    Returns
    -------
    Path
        The directory of the images and the two lists.

    Examples
    --------
    >>> import leafkit
    >>> catalog = leafkit.load_catalog(leafkit.fetch_mit_indoor())  # doctest: +SKIP
    """
    return fetch("mit-indoor", archive=archive, folder=folder)


def get_image_directory(images: pd.DataFrame, download_root: _Location = None) -> Path:
    """Name the directory to which `fetch` downloads the images of a Darwin Core Archive.

    Parameters
    ----------
    images : DataFrame of shape (n_images, n_columns)
        A result of `read_archive`.
    download_root : str or Path, optional
        As `folder` in `fetch`.

    Returns
    -------
    Path
        It depends on the records and their URLs, so an archive can be renamed, moved or unpacked.
    """
    names = sorted(images["path"][images["url"].notna()])
    digest = hashlib.sha256("\n".join(names).encode()).hexdigest()[:12]
    return _get_download_root(download_root) / f"darwin-core-{digest}"


def _get_download_root(location: _Location) -> Path:
    """Return the directory that holds the collections: `location`, or else the default."""
    default = os.environ.get("LEAFKIT_DOWNLOADS") or platformdirs.user_data_path("leafkit") / "data"
    return Path(location or default).expanduser().absolute()


def _fetch_archive_images(archive: Path, download_root: _Location) -> Path:
    """Download the images of a Darwin Core Archive, and return the path of their catalogue."""
    notes: list[Note] = []
    images = read_archive(archive, notes)
    if notes:
        print(summarize_notes(notes), file=sys.stderr)
    directory = get_image_directory(images, download_root)
    catalog_path, failures_path = directory / "catalog.csv", directory / "failures.csv"
    check_destination(catalog_path, failures_path, kind=_DOWNLOAD_KIND)
    try:
        with stage_files(directory, kind=_DOWNLOAD_KIND, exclusive=True) as stage:
            reasons = _download_images(images[images["url"].notna()], directory)
            failures = images.loc[list(reasons), ["record_id", "url"]]
            failures["reason"] = list(reasons.values())
            write_csv(failures, stage.directory / failures_path.name)
            write_csv(images.drop(index=failures.index), stage.directory / catalog_path.name)
    except OSError as error:
        raise InputError(f"cannot store images in {directory}: {error}") from error
    if reasons:
        message = (
            f"{len(reasons):,} of {len(images):,} images failed, the first because "
            f"{next(iter(reasons.values()))}. They are listed in {failures_path}. "
            "Run the same command to retry them"
        )
        if len(reasons) == len(images):
            raise DownloadError(message)
        print(message, file=sys.stderr)
    return catalog_path


def _download_images(images: pd.DataFrame, directory: Path) -> dict[int, str]:
    """Download each `url` whose `path` is not in `directory`; return why each failed row did."""
    missing = images.loc[[not (directory / name).exists() for name in images["path"]]]
    print(f"To download: {len(missing):,} of {len(images):,} images", file=sys.stderr)
    reasons: dict[int, str] = {}
    host_failures: Counter[str] = Counter()
    rows = list(zip(missing.index, missing["url"], missing["path"], strict=True))
    for index, url, name in tqdm(rows, "downloading", unit="image", **_PROGRESS_STYLE):
        host = ""
        try:
            host = urlsplit(url).netloc
            if host_failures[host] >= MAX_HOST_FAILURES:
                reasons[index] = f"{host} did not answer for {MAX_HOST_FAILURES} images in a row"
                continue
            _download_image(url, directory / name)
            host_failures[host] = 0
        except ValueError as error:  # an InputError, or a malformed URL or header
            reasons[index] = str(error)
            is_silent = isinstance(error.__cause__, requests.ConnectionError | requests.Timeout)
            host_failures[host] = host_failures[host] + 1 if is_silent else 0
    return reasons


def _download_image(url: str, target: Path) -> None:
    """Create the file `target` from `url`, if that is an image of at most `MAX_IMAGE_BYTES`."""
    partial, _ = _get_download_paths(target)
    try:
        _download_file(url, partial, _RequestLimits(MAX_IMAGE_BYTES, IMAGE_REQUEST_INTERVAL))
        try:
            read_image_size(partial)
        except InputError as error:
            raise InputError(f"{url} did not return a readable image") from error
        partial.replace(target)
    except ValueError as error:
        if not isinstance(error, DownloadError) or not partial.stat().st_size:
            _discard_download(partial)  # there is nothing to resume
        raise
    _discard_download(partial)


def _select_wilf_parts(parts: Sequence[str], archive: Path | None) -> list[str]:
    """Return the keys of `WILF_PARTS` that `parts`, or the file name of `archive`, selects."""
    parts = [parts] if isinstance(parts, str) else parts
    aliases = {part.lower(): [part] for part in WILF_PARTS} | {"extant": ["A-E", "F-O", "P-Z"]}
    choices = ", ".join(WILF_PARTS)
    if unknown := [part for part in parts if part.lower() not in aliases]:
        raise InputError(f"wilf2021 has no part {unknown[0]!r}; choose from extant, {choices}")
    selected = [key for part in parts for key in aliases[part.lower()]]
    if archive:
        selected += [part for part in WILF_PARTS if archive.name.startswith(WILF_PARTS[part][0])]
        if len(set(selected)) != 1:
            raise InputError(f"parts must name the one part that {archive.name} holds: {choices}")
    return list(dict.fromkeys(selected))


def _install_wilf_parts(parts: Sequence[str], directory: Path, archive: Path | None) -> Path:
    """Install the missing `parts` of Wilf et al. 2021, and return their common directory."""
    parts = _select_wilf_parts(parts, archive)
    targets = {part: directory / WILF_PARTS[part][1] for part in parts}
    missing = [part for part in parts if not targets[part].is_dir()]
    if archive:
        _install_archive("wilf2021", targets[parts[0]], archive, "", None)
    elif missing or not parts:
        files = _list_figshare_files(directory)
        labels = {part: f"{part} ({_format_size(file['size'])})" for part, file in files.items()}
        if not parts or not set(missing) <= set(files):
            raise InputError(f"choose parts of wilf2021 from: {', '.join(labels.values())}")
        print(f"To download: {', '.join(labels[part] for part in missing)}", file=sys.stderr)
        for part in missing:
            file, target = files[part], targets[part]
            stored_size = sum(p.stat().st_size for p in _get_download_paths(target) if p.exists())
            _check_disk_space(directory, 2 * file["size"] - stored_size)  # archive and content
            checksum = file.get("computed_md5") and f"md5:{file['computed_md5']}"
            _install_archive("wilf2021", target, None, file["download_url"], checksum)
    return Path(os.path.commonpath(list(targets.values())))


def _list_figshare_files(directory: Path) -> dict[str, dict]:
    """Return Figshare's record of each part, with its size, URL and checksum."""
    try:
        files: dict[str, dict] = {}
        for page in count(1):
            url = f"{URLS['wilf2021']}?page={page}&page_size={_FIGSHARE_PAGE_SIZE}"
            listing = json.loads(_download_bytes(url, directory / "listing"))
            if not (new_files := {f["name"]: f for f in listing if f["name"] not in files}):
                break
            files |= new_files
        return {  # of two versions of a part, the one that sorts last is used
            part: file
            for part, (prefix, _) in WILF_PARTS.items()
            for name, file in sorted(files.items())
            if name.startswith(prefix) and file["size"] and file["download_url"]
        }
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
        raise DownloadError(f"{URLS['wilf2021']} did not return a list of files") from error


def _write_uci_catalog(directory: Path) -> Path:
    """Write the catalogue of UCI Leaf, unless it exists, and return its path.

    Taxa are looked up by class number, because the archive's directory names are misspelt.
    """
    if not (catalog_path := directory / "catalog.csv").exists():
        taxa = pd.read_csv(Path(__file__).with_name("uci_classes.csv"), index_col="class")
        class_numbers = {
            path.relative_to(directory).as_posix(): int(match[1])
            for path in sorted(directory.rglob("*"))
            if (match := _UCI_FILE_NAME.fullmatch(path.name))
        }
        table = taxa.loc[list(class_numbers.values())].assign(collection="UCI")
        write_csv(table.set_axis(pd.Index(class_numbers, name="path")), catalog_path)
    return catalog_path


def _install_split_lists(directory: Path, archive: Path | None) -> None:
    """Copy MIT Indoor's train and test lists from beside `archive`, or download them."""
    for name in SPLIT_LISTS.values():
        if (directory / name).exists():
            continue
        if archive and archive.with_name(name).exists():
            content = archive.with_name(name).read_bytes()
        else:
            content = _download_bytes(URLS["mit-indoor-lists"] + name, directory / name)
        if not re.match(rb"(?i)[^<\r\n]+\.jpg", content):
            raise InputError(f"{name} does not list images; put a valid copy in {directory}")
        with write_atomically(directory / name) as temporary_path:
            temporary_path.write_bytes(content)


def _install_archive(
    name: str, target: Path, archive: Path | None, url: str, checksum: str | None
) -> None:
    """Create the directory `target`, unless it exists, from `archive` or else from `url`."""
    if target.is_dir():
        return
    print(f"{name}: {CREDITS[name]}", file=sys.stderr)
    if archive and not archive.is_file():
        raise InputError(f"there is no archive at {archive}")
    with lock_directory(target.parent, f"fetch-{target.name}", LOCK_TIMEOUT):
        if target.is_dir():  # another process held the lock and completed it
            return
        if archive:
            if checksum:
                _verify_checksum(archive, checksum)
            _unpack_archive(archive, target)
        else:
            _download_and_unpack(url, checksum, target)
        for path in _get_download_paths(target):
            _discard_download(path)


def _download_and_unpack(url: str, checksum: str | None, target: Path) -> None:
    """Create `target` from `url`. A verified download is kept for reuse if extraction fails."""
    partial, verified = _get_download_paths(target)
    if not verified.exists():
        _download_file(url, partial)
        try:
            if not checksum:
                return _unpack_archive(partial, target)
            _verify_checksum(partial, checksum)
        except InputError:
            _discard_download(partial)  # resuming cannot repair a corrupt file
            raise
        partial.replace(verified)
    try:
        _unpack_archive(verified, target)
    except (InputError, OSError) as error:
        raise InputError(
            f"cannot unpack the download: {error}. It has the expected checksum and is kept as "
            f"{verified}. Repeat the command, or unpack it into {target} with another program"
        ) from error


def _get_download_paths(target: Path) -> tuple[Path, Path]:
    """Return the paths of the partial and of the verified download for `target`."""
    return target.with_name(f".{target.name}.part"), target.with_name(f"{target.name}.download")


def _discard_download(path: Path) -> None:
    """Delete the download `path`, and the file that stores its ETag or modification time."""
    path.unlink(missing_ok=True)
    Path(f"{path}.version").unlink(missing_ok=True)


def _download_bytes(url: str, target: Path) -> bytes:
    """Return the content of the small file at `url`, using a temporary file beside `target`."""
    partial, _ = _get_download_paths(target)
    _discard_download(partial)
    try:
        _download_file(url, partial)
        return partial.read_bytes()
    finally:
        _discard_download(partial)


def _download_file(url: str, partial: Path, limits: _RequestLimits | None = None) -> None:
    """Complete the file `partial` from `url`, retrying with exponential backoff."""
    partial.parent.mkdir(parents=True, exist_ok=True)
    partial.touch()
    failure_count, max_size = 0, partial.stat().st_size
    while True:
        try:
            return _request_remainder(url, partial, limits or _RequestLimits())
        except requests.RequestException as error:
            size = partial.stat().st_size
            failure_count = 0 if size > max_size else failure_count + 1
            max_size = max(size, max_size)
            status = None if error.response is None else error.response.status_code
            is_permanent = status in range(400, 500) and status not in _RETRIED_CLIENT_ERRORS
            is_permanent |= isinstance(error, ValueError | requests.TooManyRedirects)  # a bad URL
            if is_permanent or failure_count >= MAX_FAILURES:
                raise DownloadError(f"could not download {url}: {error}") from error
            delay = RETRY_DELAY * 2 ** (failure_count - 1) if failure_count else 0
            header = "" if error.response is None else error.response.headers.get("Retry-After", "")
            time.sleep(max(delay, min(int(header), MAX_RETRY_AFTER) if header.isdecimal() else 0))


def _request_remainder(url: str, partial: Path, limits: _RequestLimits) -> None:
    """Append the missing bytes to `partial` with one HTTP range request."""

    def check_redirect(response: requests.Response, **_: object) -> None:
        if response.is_redirect:
            response.close()  # requests would read the body, whatever its size
            if not is_url(location := urljoin(response.url, response.headers["Location"])):
                raise InputError(f"{url} redirects to {location}, which is not an http(s) URL")
            time.sleep(limits.interval)

    def check_size(size: int) -> None:
        if size > limits.max_bytes:
            raise InputError(f"{url} exceeds the limit of {_format_size(limits.max_bytes)}")

    offset, version_path = partial.stat().st_size, Path(f"{partial}.version")
    headers = {"Accept-Encoding": "identity"}
    if offset:
        headers["Range"] = f"bytes={offset}-"
        if version_path.exists() and (version := version_path.read_text("utf-8")):
            headers["If-Range"] = version  # a file that has changed is sent from its start
    time.sleep(limits.interval)
    hooks = {"response": check_redirect}
    with requests.get(url, headers=headers, hooks=hooks, stream=True, timeout=TIMEOUT) as response:
        status, content_range = response.status_code, response.headers.get("Content-Range", "")
        is_past_end = status == HTTPStatus.RANGE_NOT_SATISFIABLE
        is_resumed = status == HTTPStatus.PARTIAL_CONTENT
        if is_past_end and content_range == f"bytes */{offset}":
            return
        if is_past_end or (is_resumed and not content_range.startswith(f"bytes {offset}-")):
            partial.write_bytes(b"")
            raise requests.RequestException(f"the server did not resume at byte {offset}")
        response.raise_for_status()
        length = int(response.headers.get("Content-Length", -1))
        if not (is_resumed or status == HTTPStatus.OK) or length == 0:
            raise requests.RequestException(f"the server answered {status} and sent no file")
        if not is_resumed:
            offset = 0
            partial.write_bytes(b"")
            # If-Range does not accept a weak validator, which starts with "W/".
            tags = (response.headers.get(name, "W/") for name in ("ETag", "Last-Modified"))
            version_path.write_text(next((t for t in tags if not t.startswith("W/")), ""), "utf-8")
        match = re.search(r"/(\d+)$", content_range)
        total = int(match[1]) if match else offset + length if length > 0 else None
        check_size(total or 0)
        _check_disk_space(partial.parent, length)
        progress = tqdm(total=total, initial=offset, unit="B", unit_scale=True, **_PROGRESS_STYLE)
        with progress, partial.open("ab") as file:
            for chunk in response.iter_content(_CHUNK_BYTES):
                check_size(file.tell() + len(chunk))
                progress.update(file.write(chunk))
        if partial.stat().st_size < (total or 1):
            raise requests.RequestException("the connection closed early")


def _verify_checksum(path: Path, checksum: str) -> None:
    """Raise InputError unless `path` matches `checksum`, given as "algorithm:hex digest"."""
    algorithm, _, expected = checksum.lower().partition(":")
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False))
    if (actual := digest.hexdigest()) != expected:
        raise InputError(f"{path.name} has the wrong checksum: {actual}, expected {checksum}")


def _unpack_archive(archive: Path, target: Path) -> None:
    """Extract a zip or tar `archive` atomically, as the new directory `target`."""
    with tempfile.TemporaryDirectory(prefix=".unpacking-", dir=target.parent) as temporary:
        (staged := Path(temporary, target.name)).mkdir()
        try:
            (_extract_tar if tarfile.is_tarfile(archive) else _extract_zip)(archive, staged)
        except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError) as error:
            raise InputError(f"{archive.name} is not a valid zip or tar file ({error})") from error
        if not any(staged.iterdir()):
            raise InputError(f"{archive.name} holds no files")
        staged.rename(target)


def _extract_zip(archive: Path, target: Path) -> None:
    """Validate the members of a zip file, and extract them into `target`."""
    with zipfile.ZipFile(archive) as file:
        members = file.infolist()
        # The upper 16 bits of `external_attr` hold the Unix file mode.
        entries = [(m.filename, m.file_size, not S_ISLNK(m.external_attr >> 16)) for m in members]
        _check_members(archive, entries, target)
        file.extractall(target, tqdm(members, "unpacking", unit="", **_PROGRESS_STYLE))


def _extract_tar(archive: Path, target: Path) -> None:
    """Validate the members of a tar file, and extract its files with default permissions."""
    with tarfile.open(archive) as file:
        members = file.getmembers()
        file.fileobj.seek(file.offset)  # tarfile accepts a file that is cut between two members
        if file.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("the end-of-archive marker is missing")
        _check_members(archive, [(m.name, m.size, m.isreg() or m.isdir()) for m in members], target)
        files = [m.replace(mode=None) for m in members if m.isreg()]  # type: ignore[arg-type]
        file.extractall(target, tqdm(files, "unpacking", unit="", **_PROGRESS_STYLE), filter="data")


def _check_members(archive: Path, members: list[tuple[str, int, bool]], target: Path) -> None:
    """Refuse links, paths outside `target` and excessive sizes, before anything is extracted.

    `members` holds each name, its size in bytes, and whether it is a regular file or a directory.
    """
    for name, _, is_regular in members:
        path = PureWindowsPath(name)  # splits at both kinds of slash, and recognises drives
        if not is_regular or path.anchor or ".." in path.parts:
            raise InputError(f"{archive.name} is refused: {name} is a link or leads outside it")
    total_size = sum(size for _, size, _ in members)
    if total_size > MAX_UNPACKED_BYTES or len(members) > MAX_MEMBERS:
        limits = f"{_format_size(MAX_UNPACKED_BYTES)} or {MAX_MEMBERS:,} files"
        raise InputError(f"{archive.name} is refused: it holds more than {limits}")
    _check_disk_space(target, total_size)


def _check_disk_space(directory: Path, size: int) -> None:
    """Raise OSError unless `size` bytes are free on the disk that is to hold `directory`."""
    free = shutil.disk_usage(next(p for p in (directory, *directory.parents) if p.exists())).free
    if size > free:
        raise OSError(f"{_format_size(size)} is needed and {_format_size(free)} is free")


def _format_size(size: int) -> str:
    """Format `size` in bytes with an SI prefix."""
    return tqdm.format_sizeof(size, "B")
