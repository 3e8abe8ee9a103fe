"""`run.json` and `index.html`: the data, settings and versions behind a figure directory."""

import hashlib
import json
import os
import re
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

from leafkit._io import RUN_RECORD_NAME, list_recorded_files, write_atomically
from leafkit.errors import InputError
from leafkit.show.tiles import TEMPLATES

FIGURES_KIND = "figures"
METHODS_NAME = "methods.txt"
DEFAULT_OUTPUT = Path("figures")


def resolve_input_path(path: str | Path) -> Path:
    """Find a file or directory that a notebook's user typed.

    Jupyter runs a notebook in the notebook's own directory, while users type paths from the
    directory in which they started Jupyter, or from the one that holds `notebooks/`.

    Parameters
    ----------
    path : str or Path

    Returns
    -------
    Path
        The first that exists, relative to the working directory, to Jupyter's start directory, or
        to the parent of a notebook directory. If none does, `path` itself.
    """
    path, cwd = Path(path).expanduser(), Path.cwd()
    bases = [cwd, Path(os.environ.get("PWD", cwd))]
    bases += [each.parent for each in (cwd, *cwd.parents[:2]) if any(each.glob("00_*.ipynb"))]
    return next((base / path for base in bases if (base / path).exists()), path)


def choose_output_directory(out: str | Path, source: str) -> Path:
    """Return `out`, or `figures_NAME` if `out` is the default and holds another data set's figures.

    Parameters
    ----------
    out : str or Path
    source : str
        From `resolve_source`.
    """
    out = Path(out).expanduser()
    if out != DEFAULT_OUTPUT:
        return out
    name = re.sub(r"\W+", "_", Path(source).stem)
    for directory in (out, Path(f"{out}_{name}")):
        with suppress(InputError):
            read_record(directory, source)
            return directory
    return Path(f"{out}_{name}_{_hash_source(source)}")


def resolve_source(data: str | Path) -> str:
    """Return the absolute path of `data` if it exists, and otherwise `data` as text."""
    return str(Path(data).expanduser().resolve()) if Path(data).expanduser().exists() else str(data)


def get_display_name(source: str) -> str:
    """Return the last component of `source`, which is all that shared files show of it."""
    return Path(source).name


def get_source_directory(source: str) -> Path | None:
    """Return the directory that is or holds `source`, or None for synthetic data."""
    if not (path := Path(source)).is_absolute():
        return None
    return path if path.is_dir() else path.parent


def read_record(directory: Path, source: str) -> dict[str, Any]:
    """Read the `run.json` of a figure directory, or return an empty record.

    Parameters
    ----------
    directory : Path
    source : str
        From `resolve_source`. A directory that records another source raises InputError.

    Returns
    -------
    dict
        `data`, `data_id`, and under `notebooks` an entry for each executed notebook.
    """
    path = directory / RUN_RECORD_NAME
    identity = {"data": get_display_name(source), "data_id": _hash_source(source)}
    if not path.exists():
        return identity | {"notebooks": {}}
    try:
        record = json.loads(path.read_text("utf-8"))
        recorded_source, notebooks = record["data"], record["notebooks"]
        recorded_source_id = record.get("data_id") or _hash_source(recorded_source)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not leafkit's record: choose another directory") from error
    if recorded_source_id != identity["data_id"]:
        raise InputError(
            f"{directory} holds the figures of another data set ({recorded_source}, at a "
            "different path): choose another directory with --out, or with `out` in a notebook"
        )
    return identity | {"notebooks": notebooks}


def write_record(directory: Path, record: dict[str, Any]) -> None:
    """Write `record` as `run.json` in `directory`."""
    with write_atomically(directory / RUN_RECORD_NAME) as temporary_path:
        temporary_path.write_text(json.dumps(record, indent=1) + "\n", "utf-8")


def write_methods(directory: Path, record: dict[str, Any]) -> None:
    """Write each notebook's methods paragraph from `record` to `methods.txt` in `directory`."""
    sections = [
        f"{name}\n\n{entry['methods']}\n"
        for name, entry in record["notebooks"].items()
        if entry.get("methods")
    ]
    (directory / METHODS_NAME).write_text("\n".join(sections), "utf-8")


def list_notebook_files(directory: Path, record: dict[str, Any], names: Iterable[str]) -> set[Path]:
    """Return the files in `directory` that `record` attributes to the notebooks `names`."""
    paths = (
        Path(file)
        for name in names
        for file in record["notebooks"].get(name, {"files": ()})["files"]
    )
    return {directory / file for file in paths if not file.anchor and ".." not in file.parts}


def select_unrecorded(paths: set[Path]) -> set[Path]:
    """Return the existing files among `paths` that no manifest lists."""
    targets = {path: path.resolve() for path in paths if path.is_file()}
    directories = {target.parent for target in targets.values()}
    recorded = {*list_recorded_files(directory) for directory in directories}
    return {path for path, target in targets.items() if target not in recorded}


def _hash_source(source: str) -> str:
    return hashlib.sha256(os.fsencode(source)).hexdigest()[:16]


def write_gallery(directory: Path, record: dict[str, Any], notebook_url: str) -> None:
    """Write `index.html` in `directory`: the figures of `record`, and links to `notebook_url`."""
    captions = tomllib.loads(files("leafkit.batch").joinpath("captions.toml").read_text("utf-8"))
    runs = [entry["run"] for entry in record["notebooks"].values() if entry["run"]]
    mixed = len({run["fingerprint"] for run in runs}) > 1
    with write_atomically(directory / "index.html") as temporary_path:
        template = TEMPLATES.get_template("gallery.html")
        page = template.render(mixed=mixed, captions=captions, notebook_url=notebook_url, **record)
        temporary_path.write_text(page + "\n", "utf-8")
