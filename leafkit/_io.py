"""File output: atomic writes, overwrite protection, CSV escaping and removal of absolute paths.

Each destination directory has a hidden manifest with the kind and SHA-256 digests of its outputs.
A file is replaced only if the manifest shows that leafkit wrote it and nobody has modified it. The
kind, such as "model" or "answers", keeps one command from replacing the output of another.
"""

import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

lazy import filelock
lazy import pandas as pd
lazy from PIL import Image

from leafkit.errors import InputError

INTERNAL_PREFIX = ".leafkit"  # of manifests, locks, staging directories and backups
MANIFEST_NAME = ".leafkit-manifest.json"
PREPARED_MARKER = ".leafkit-prepared"
PREPARED_PNG_KEY = "leafkit-prepared"  # a PNG text chunk, which is kept when the file is copied
RUN_RECORD_NAME = "run.json"
LOCK_TIMEOUT = 10.0  # seconds
_MANIFEST_LOCK_TIMEOUT = 600.0
_DIGEST_HISTORY = 16  # earlier versions stay replaceable, since `git checkout` restores them
_TEXT_SUFFIXES = {".csv", ".html", ".ipynb", ".json", ".md", ".svg", ".txt"}
_FIGURE_SUFFIXES = _TEXT_SUFFIXES | {".pdf", ".png"}
_FIGURE_SUBDIRECTORIES = {"maps", "notebooks"}
_DESCRIPTOR_DIRECTORIES = {Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd")}
# Where Excel may start a cell: some locales split at semicolons and then ignore the quotes.
_CELL_START = r"(^|[;\t\r\n])"
_FORMULA = r"""(?=['"\s]*[=+\-@])"""
_UNESCAPED_FORMULA = re.compile(_CELL_START + _FORMULA)
_ESCAPED_FORMULA = re.compile(_CELL_START + "'" + _FORMULA)
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")

type Manifest = dict[str, dict[str, Any]]
type PathPredicate = Callable[[Path], bool]


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path` if the block succeeds.

    Symbolic links are followed and permissions are kept. No manifest is read or written, so use
    this for cache entries and for files in a staging directory.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield temporary_path
        with suppress(FileNotFoundError, PermissionError):
            shutil.copymode(path, temporary_path)
            if (group_id := path.stat().st_gid) != temporary_path.stat().st_gid:
                shutil.chown(temporary_path, group=group_id)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def is_stream(path: str | Path) -> bool:
    """Return whether `path` is a pipe, a device or a file descriptor such as /dev/stdout."""
    path = Path(path).expanduser().absolute()
    is_special = not path.is_file() or path.parent in _DESCRIPTOR_DIRECTORIES
    return path.exists() and not path.is_dir() and is_special


def check_destination(
    *paths: str | Path, kind: str | tuple[str, ...], is_replaceable: PathPredicate | None = None
) -> None:
    """Raise InputError unless an output of `kind` can be written to each of `paths`.

    Parameters
    ----------
    *paths : str or Path
        Each must be new, empty, a stream, or an unmodified output of the same kind.
    kind : str or tuple of str
        What is written, such as "model" or "answers". Further kinds in a tuple are replaceable too.
    is_replaceable : callable, optional
        Accepts further existing files, for a format that cannot hold a user's edits.
    """
    read_manifest, check_writable = cache(_read_manifest), cache(_check_writable)
    kinds, conflicts = (kind,) if isinstance(kind, str) else kind, []
    for path in (Path(path).expanduser() for path in paths if not is_stream(path)):
        target = path.resolve()
        check_writable(target.parent)
        if target.is_dir():
            raise InputError(f"{path} is a directory; specify a file name")
        if not target.exists():
            continue
        entry, status = read_manifest(target.parent).get(target.name), target.stat()
        if not status.st_mode & 0o222:
            conflicts.append(f"{path} is read-only")
        elif not status.st_size or (is_replaceable and is_replaceable(target)):
            continue
        elif entry is None or entry["kind"] not in kinds:
            conflicts.append(
                f"{path} exists, and leafkit has no record of writing it as {kinds[0]}"
            )
        elif _compute_digest(target, target.suffix) not in entry["sha256"]:
            conflicts.append(f"{path} was modified after leafkit wrote it")
    if conflicts:
        shown = conflicts[:10] + [f"and {len(conflicts) - 10:,} more files"] * (len(conflicts) > 10)
        fix = "Nothing was replaced. Move or delete each such file, or choose another destination."
        raise InputError("\n".join([*shown, fix]))


def can_replace(path: Path, *, kind: str) -> bool:
    """Return whether `check_destination` accepts `path`."""
    try:
        check_destination(path, kind=kind)
    except InputError:
        return False
    return True


@dataclass
class Stage:
    """Files that are moved to `output_directory` together.

    Attributes
    ----------
    directory : Path
        Write the files here, under the relative names that they get in `output_directory`.
    obsolete : set of Path
        Earlier outputs to delete, unless a staged file replaces them.
    unverified : set of Path
        Earlier outputs that no manifest lists. They are backed up before they are replaced.
    """

    output_directory: Path
    directory: Path
    obsolete: set[Path] = field(default_factory=set)
    unverified: set[Path] = field(default_factory=set)
    _kinds: dict[Path, str] = field(default_factory=dict)

    def add_directory(self, directory: Path) -> list[str]:
        """Move the files of `directory` into the stage, and return their relative names.

        A file that a manifest in `directory` lists keeps its kind.
        """
        read_manifest, names = cache(_read_manifest), []
        for path in sorted(directory.rglob("*")):
            if path.is_file() and not path.name.startswith(INTERNAL_PREFIX):
                names.append(name := path.relative_to(directory).as_posix())
                if entry := read_manifest(path.parent).get(path.name):
                    self._kinds[self.output_directory / name] = entry["kind"]
                (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, self.directory / name)
        return names


@contextmanager
def stage_files(
    output_directory: str | Path,
    *,
    kind: str | tuple[str, ...],
    exclusive: bool = False,
    index_name: str | None = None,
    is_replaceable: PathPredicate | None = None,
) -> Iterator[Stage]:
    """Yield a `Stage`, whose files are moved to `output_directory` if the block succeeds.

    If one destination fails `check_destination`, no file is replaced.

    Parameters
    ----------
    output_directory : str or Path
    kind, is_replaceable
        As in `check_destination`.
    exclusive : bool
        Lock `output_directory` against other writers of this `kind` for the whole block.
    index_name : str, optional
        The file that describes the others. It is emptied first and written last, so that after an
        interruption it never describes files of another run.
    """
    output_directory = Path(output_directory).expanduser()
    _check_writable(output_directory.resolve())
    output_directory.mkdir(parents=True, exist_ok=True)
    kinds = (kind,) if isinstance(kind, str) else kind
    prefix = f"{INTERNAL_PREFIX}-staging-{kinds[0]}-"
    with ExitStack() as stack:
        if exclusive:
            stack.enter_context(lock_directory(output_directory, kinds[0], LOCK_TIMEOUT))
            prefix += "locked-"
            for abandoned in output_directory.glob(f"{prefix}*"):
                shutil.rmtree(abandoned, ignore_errors=True)
        stage = Stage(output_directory, output_directory.absolute() / (prefix + uuid.uuid4().hex))
        stage.directory.mkdir()
        stack.callback(shutil.rmtree, stage.directory, ignore_errors=True)
        yield stage
        _commit_stage(stage, kinds, index_name, is_replaceable)


@contextmanager
def stage_file(
    path: str | Path, *, kind: str, is_replaceable: PathPredicate | None = None
) -> Iterator[Path]:
    """Yield a temporary path, whose content is written to `path` if the block succeeds.

    The parameters are those of `check_destination`. `path` may be a pipe or a device.
    """
    check_destination(path := Path(path).expanduser(), kind=kind, is_replaceable=is_replaceable)
    if is_stream(path):
        with tempfile.TemporaryDirectory() as directory:
            yield (staged := Path(directory, path.name))
            _copy_to_stream(staged, path)
    else:
        path = path.resolve()
        with stage_files(path.parent, kind=kind, is_replaceable=is_replaceable) as stage:
            yield stage.directory / path.name


@contextmanager
def lock_directory(directory: Path, name: str, timeout: float) -> Iterator[None]:
    """Hold the lock `name` of `directory`; raise InputError after `timeout` seconds of waiting."""
    directory.mkdir(parents=True, exist_ok=True)
    try:  # the lock file persists, and other users of a shared directory must be able to open it
        lock = filelock.FileLock(directory / f"{INTERNAL_PREFIX}-{name}.lock", mode=0o666).acquire(
            timeout
        )
    except filelock.Timeout:
        raise InputError(
            f"another leafkit process is writing to {directory}; "
            "wait until it ends, or choose another destination"
        ) from None
    with lock:
        yield


def list_recorded_files(directory: Path, kind: str | None = None) -> set[Path]:
    """Return the existing files directly in `directory` that its manifest lists under `kind`."""
    entries = _read_manifest(directory).items()
    paths = (directory / name for name, entry in entries if kind in (None, entry["kind"]))
    return {path for path in paths if path.is_file()}


def list_output_files(directory: str | Path) -> set[Path]:
    """Return the files directly in `directory` that leafkit wrote, modified since or not."""
    directory = Path(directory)
    paths = {directory / name for name in _list_run_files(directory) if Path(name).name == name}
    return {path for path in paths if path.is_file()} | list_recorded_files(directory)


def is_output_directory(path: str | Path) -> bool:
    """Return whether `path` holds a prepared collection, or only the results of `figures`.

    A directory of the user's own that also received outputs does not: see `list_output_files`.
    """
    if ((path := Path(path)) / PREPARED_MARKER).exists():
        return True
    if not _list_run_files(path):
        return False
    outputs = list_output_files(path)
    suffixes = _FIGURE_SUFFIXES - {".png"} if _read_manifest(path) else _FIGURE_SUFFIXES
    return all(
        entry.name in _FIGURE_SUBDIRECTORIES if entry.is_dir() else entry.suffix in suffixes
        for entry in path.iterdir()
        if entry not in outputs and not entry.name.startswith(".")
    )


def is_prepared_image(path: str | Path) -> bool:
    """Return whether `prepare` wrote the image, even if it was since copied or retouched."""
    if (path := Path(path)).suffix.lower() != ".png":
        return False
    if path.parent.name == "images" and (path.parent.parent / PREPARED_MARKER).exists():
        return True
    with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path) as image:
        return PREPARED_PNG_KEY in image.info
    return False


def _commit_stage(
    stage: Stage,
    kinds: tuple[str, ...],
    index_name: str | None,
    is_replaceable: PathPredicate | None,
) -> None:
    sources = {
        stage.output_directory / path.relative_to(stage.directory): path
        for path in sorted(stage.directory.rglob("*"))
        if path.is_file()
    }
    streams = {path: sources.pop(path) for path in list(sources) if is_stream(path)}
    obsolete = {path for path in stage.obsolete if path.is_file()} - set(sources)
    backups = {path for path in stage.unverified & {*sources, *obsolete} if path.is_file()}
    updates: dict[Path, dict[str, tuple[str, str]]] = {}
    for path, source in sources.items():
        target, kind = path.resolve(), stage._kinds.get(path, kinds[0])
        digest = _compute_digest(source, target.suffix)
        updates.setdefault(target.parent, {})[target.name] = kind, digest
    with ExitStack() as stack:
        for directory in sorted(updates):
            stack.enter_context(lock_directory(directory, "manifest", _MANIFEST_LOCK_TIMEOUT))
        checked = sorted({*sources, *obsolete} - backups)
        check_destination(*checked, kind=kinds, is_replaceable=is_replaceable)
        _back_up_files(backups, stage.output_directory)
        # The manifests accept the old and the new digests, so an interrupted run can be repeated.
        for directory, update in updates.items():
            _update_manifest(directory, update)
        if index_name and (index := stage.output_directory / index_name) in sources:
            sources[index] = sources.pop(index)
            if index.exists():
                with write_atomically(
                    index
                ) as temporary_path:  # an empty file keeps the permissions
                    temporary_path.touch()
        for path in obsolete:
            path.unlink(missing_ok=True)
        for path, source in sources.items():
            with write_atomically(path) as temporary_path:
                shutil.move(source, temporary_path)
    for path, source in streams.items():
        _copy_to_stream(source, path)


def _back_up_files(paths: set[Path], output_directory: Path) -> None:
    if not paths:
        return
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
    backup_directory = output_directory / f"{INTERNAL_PREFIX}-backup" / name
    for path in paths:
        with write_atomically(
            backup_directory / path.relative_to(output_directory)
        ) as temporary_path:
            shutil.copy2(path, temporary_path)
    print(
        f"Copied {len(paths)} earlier outputs that no manifest lists to {backup_directory}",
        file=sys.stderr,
    )


def _copy_to_stream(source: Path, stream_path: Path) -> None:
    sys.stdout.flush()
    with source.open("rb") as file, stream_path.open("ab") as stream:
        shutil.copyfileobj(file, stream)


def _check_writable(directory: Path) -> None:
    existing = next(path for path in (directory, *directory.parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=existing, prefix=INTERNAL_PREFIX).close()
    except OSError as error:
        raise InputError(
            f"cannot create files in {existing} ({error.strerror}); choose another destination"
        ) from error


def _compute_digest(path: Path, suffix: str) -> str:
    with path.open("rb") as file:
        if suffix not in _TEXT_SUFFIXES:
            return hashlib.file_digest(file, "sha256").hexdigest()
        digest = hashlib.sha256()
        while block := file.read(1 << 20):
            digest.update(block.replace(b"\r", b""))  # git may convert line endings
        return digest.hexdigest()


def _read_manifest(directory: Path) -> Manifest:
    """Return the entry of each file name. An unreadable manifest lists no file."""
    try:
        entries = json.loads((directory / MANIFEST_NAME).read_bytes())["files"]
        return {
            name: {"kind": entry["kind"], "sha256": list(entry["sha256"])}
            for name, entry in entries.items()
            if Path(name).name == name
        }
    except OSError, ValueError, KeyError, TypeError, AttributeError:
        return {}


def _update_manifest(directory: Path, update: dict[str, tuple[str, str]]) -> None:
    """Record the kind and digest that `update` holds for each file name."""
    entries = _read_manifest(directory)
    entries = {name: entry for name, entry in entries.items() if (directory / name).exists()}
    for name, (kind, digest) in update.items():
        earlier = [each for each in entries.get(name, {}).get("sha256", ()) if each != digest]
        entries[name] = {"kind": kind, "sha256": [*earlier, digest][-_DIGEST_HISTORY:]}
    with write_atomically(directory / MANIFEST_NAME) as temporary_path:
        text = json.dumps({"files": entries, "format": 1}, indent=1, sort_keys=True)
        temporary_path.write_text(text + "\n", "utf-8")


def _list_run_files(directory: Path) -> list[str]:
    """Return the relative paths that the `run.json` of `figures` lists, if there is one."""
    try:
        record = json.loads((directory / RUN_RECORD_NAME).read_bytes())
        names = [str(name) for entry in record["notebooks"].values() for name in entry["files"]]
    except OSError, ValueError, KeyError, TypeError, AttributeError:
        return []
    return [RUN_RECORD_NAME, *names, *["index.html"] * bool(names)] if "data" in record else []


def write_csv(frame: pd.DataFrame, path: str | Path) -> None:
    """Write a table atomically, as a CSV file that spreadsheets open safely.

    Text that would run as a formula is prefixed with an apostrophe. The encoding is UTF-8, with the
    byte order mark that Excel needs unless the text is ASCII.

    Parameters
    ----------
    frame : DataFrame
        Its index is written unless it only numbers the rows.
    path : str or Path
        Replaced without a check: for a user's destination, call this inside `stage_file`.
    """
    keep_index = any(frame.index.names) or frame.index.inferred_type not in ("integer", "empty")
    escaped = _map_text(frame, escape_formula).rename(columns=escape_formula)
    escaped = escaped.rename_axis(index=escape_formula, columns=escape_formula)
    text = escaped.to_csv(index=keep_index, lineterminator="\r\n")
    with write_atomically(Path(path)) as temporary_path:
        encoding = "ascii" if text.isascii() else "utf-8-sig"
        temporary_path.write_bytes(text.encode(encoding, "backslashreplace"))


def unescape_formula(text: str) -> str:
    """Remove the apostrophes that `escape_formula` inserted."""
    return _ESCAPED_FORMULA.sub(r"\1", text) if "'" in text else text


def escape_formula(value: object) -> object:
    """Insert an apostrophe wherever a spreadsheet would read a formula in the text `value`."""
    if isinstance(value, Path):
        value = str(value)
    if isinstance(value, str) and not _NUMBER.fullmatch(value):
        return _UNESCAPED_FORMULA.sub(r"\1'", value)
    return value


def find_roots(paths: Iterable[object], root: Path | None = None) -> list[Path]:
    """Return `root`, and the deepest directories that hold the absolute `paths` outside it."""
    parents = {Path(path).parent for path in paths if isinstance(path, str | Path)}
    groups: dict[tuple[str, ...], list[Path]] = {}
    for directory in filter(Path.is_absolute, parents):
        if root is None or not directory.is_relative_to(root):
            groups.setdefault(directory.parts[:2], []).append(directory)
    return [Path(os.path.commonpath(group)) for group in groups.values()] + ([root] if root else [])


def relativize_paths(value: Any, roots: Iterable[Path]) -> Any:
    """Make every path in `value` relative to the deepest of `roots`, or of their ancestors.

    `value` is text, a DataFrame, or nested lists and dictionaries; it is not modified.
    """
    directories = {path for root in roots for path in (root, *root.parents) if path != path.parent}
    prefixes = {
        spelling
        for path in directories
        for spelling in (f"{path}{os.sep}", f"{path.as_posix()}/", repr(f"{path}{os.sep}")[1:-1])
    }
    if not prefixes:
        return value
    alternatives = "|".join(map(re.escape, sorted(prefixes, key=len, reverse=True)))
    # A path starts after a separator or a terminal colour code, never inside a word or base64.
    return _remove_prefixes(value, re.compile(rf"(?:(?<![\w./+])|(?<=\[\d\dm))(?:{alternatives})"))


def _remove_prefixes(value: Any, pattern: re.Pattern[str]) -> Any:
    if isinstance(value, str | Path):
        return pattern.sub("", str(value))
    if isinstance(value, list):
        return [_remove_prefixes(item, pattern) for item in value]
    if isinstance(value, dict):
        return {key: _remove_prefixes(item, pattern) for key, item in value.items()}
    if isinstance(value, pd.DataFrame):
        return _map_text(value, lambda cell: _remove_prefixes(cell, pattern))
    return value


def _map_text(frame: pd.DataFrame, function: Callable[[Any], Any]) -> pd.DataFrame:
    """Return a copy of `frame` with `function` applied to its index and non-numeric cells."""
    mapped = frame.rename(index=function)
    for index, dtype in enumerate(mapped.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            mapped.isetitem(index, mapped.iloc[:, index].map(function, na_action="ignore").array)
    return mapped
