"""Find, copy and execute the notebooks. Figures are replaced only if every notebook succeeds."""

import difflib
import json
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import nbformat
import papermill

from leafkit._io import (
    RUN_RECORD_NAME,
    Stage,
    can_replace,
    check_destination,
    find_roots,
    list_recorded_files,
    relativize_paths,
    stage_file,
    stage_files,
)
from leafkit._parameters import parse_notebook_parameter
from leafkit.batch.estimate import Estimate, count_concurrent_notebooks, estimate_run
from leafkit.batch.kernel_pool import KernelPool
from leafkit.batch.manifest import (
    FIGURES_KIND,
    METHODS_NAME,
    choose_output_directory,
    get_source_directory,
    list_notebook_files,
    read_record,
    resolve_source,
    select_unrecorded,
    write_gallery,
    write_methods,
    write_record,
)
from leafkit.batch.workload import resolve_sizes
from leafkit.data.catalog import read_catalog
from leafkit.errors import InputError, UnsupportedError

EXECUTED_DIRECTORY = "notebooks"  # under the output directory
_NOTEBOOKS_KIND = "notebooks"
_OUTPUT_KINDS = (FIGURES_KIND, "report", "maps")  # what the notebooks write
#: A wheel holds the notebooks inside the package, and a checkout beside it.
NOTEBOOK_DIRECTORY = Path(__file__).parents[1] / "notebooks"
if not NOTEBOOK_DIRECTORY.is_dir():
    NOTEBOOK_DIRECTORY = Path(__file__).parents[2] / "notebooks"


def find_notebooks(only: Sequence[str] = ()) -> list[Path]:
    """List the numbered notebooks.

    Parameters
    ----------
    only : sequence of str
        File name prefixes such as "03", "3" or "03,04". By default, every notebook.

    Returns
    -------
    list of Path
    """
    paths = sorted(NOTEBOOK_DIRECTORY.glob("[0-9][0-9]_*.ipynb"))
    prefixes = tuple(prefix.zfill(2) for each in only for prefix in each.split(",") if prefix)
    for prefix in prefixes:
        if not any(path.name.startswith(prefix) for path in paths):
            names = ", ".join(path.stem for path in paths)
            raise InputError(f"no notebook starts with {prefix!r}; they are {names}")
    return [path for path in paths if not prefixes or path.name.startswith(prefixes)]


def copy_notebooks(directory: Path) -> tuple[list[Path], list[Path]]:
    """Copy the notebooks and tutorials, replacing only unmodified earlier copies.

    Parameters
    ----------
    directory : Path

    Returns
    -------
    copied, kept : list of Path
        The files written, and the existing files left unchanged.
    """
    copied: list[Path] = []
    kept: list[Path] = []
    with stage_files(directory, kind=_NOTEBOOKS_KIND) as stage:
        for source in sorted(NOTEBOOK_DIRECTORY.rglob("*")):
            name = source.relative_to(NOTEBOOK_DIRECTORY)
            if name.suffix not in (".ipynb", ".md") or any(part[0] == "." for part in name.parts):
                continue
            target = stage.output_directory / name
            if target.exists() and not can_replace(target, kind=_NOTEBOOKS_KIND):
                kept.append(target)
            else:
                (stage.directory / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, stage.directory / name)
                copied.append(target)
    return copied, kept


def make_figures(
    data: str = "synthetic",
    profile: str = "quick",
    out: str | Path = "figures",
    *,
    only: Sequence[str] = (),
    parameters: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Execute notebooks through papermill, and write their figures and a gallery.

    Parameters
    ----------
    data : str
        A directory, a table or "synthetic".
    profile : {"quick", "paper"}
    out : str or Path
        The output directory.
    only : sequence of str
        See `find_notebooks`.
    parameters : dict, optional
        Each is passed to the notebooks that declare it; at least one must.

    Returns
    -------
    dict
        The contents of `run.json`.
    """
    parameters, arguments = _resolve_arguments(data, profile, out, only, parameters)
    source, out = resolve_source(str(parameters["data"])), parameters["out"]
    pool = KernelPool(count_concurrent_notebooks(resolve_sizes(arguments)))
    with stage_files(out, kind=_OUTPUT_KINDS, exclusive=True) as stage:
        record = read_record(out, source)
        _check_destinations(stage, record, arguments)
        roots = _find_private_roots(source, out, parameters)
        directories = {path: stage.directory / f".running-{path.stem}" for path in arguments}
        tasks = {
            path: partial(_execute_notebook, path, given, directories[path], out, roots)
            for path, given in arguments.items()
        }
        for path, entry in pool.run_tasks(tasks).items():
            (directories[path] / RUN_RECORD_NAME).unlink(missing_ok=True)
            entry["files"] = stage.add_directory(directories[path])
            shutil.rmtree(directories[path])
            record["notebooks"][path.stem] = entry
        record["notebooks"] = relativize_paths(dict(sorted(record["notebooks"].items())), roots)
        write_record(stage.directory, record)
        write_methods(stage.directory, record)
        # A checkout's figures are committed without the executed notebooks, so link the sources.
        is_checkout = out.resolve().parent == NOTEBOOK_DIRECTORY.resolve().parent
        write_gallery(
            stage.directory, record, "../notebooks" if is_checkout else EXECUTED_DIRECTORY
        )
    for path in arguments:
        for failed in (out / EXECUTED_DIRECTORY).glob(f"{path.stem}.failed*.ipynb"):
            if can_replace(failed, kind=FIGURES_KIND):
                failed.unlink()
    return record


def estimate_figures(
    data: str = "synthetic",
    profile: str = "quick",
    out: str | Path = "figures",
    *,
    only: Sequence[str] = (),
    parameters: dict[str, Any] | None = None,
) -> Estimate:
    """Estimate the time and disk space that `make_figures` needs here. Nothing is written.

    Parameters
    ----------
    data, profile, out, only, parameters
        As in `make_figures`.

    Returns
    -------
    Estimate
    """
    return estimate_run(resolve_sizes(_resolve_arguments(data, profile, out, only, parameters)[1]))


def _resolve_arguments(
    data: str, profile: str, out: str | Path, only: Sequence[str], parameters: dict[str, Any] | None
) -> tuple[dict[str, Any], dict[Path, dict[str, Any]]]:
    """Return all parameters, and for each chosen notebook the typed values of those it declares."""
    parameters = {"data": data, "profile": profile, "out": out, **(parameters or {})}
    source = resolve_source(str(parameters["data"]))
    parameters["out"] = choose_output_directory(parameters["out"], source)
    declared = {path: papermill.inspect_notebook(path) for path in find_notebooks(only)}
    known = sorted(set().union(*declared.values()))
    for name in set(parameters) - set(known):
        close = difflib.get_close_matches(name, known, 1)
        hint = f"did you mean {close[0]}?" if close else f"they have {', '.join(known)}"
        raise InputError(f"no chosen notebook has the parameter {name!r}; {hint}")
    return parameters, {
        path: {
            name: parse_notebook_parameter(value, declarations[name])
            for name, value in parameters.items()
            if name in declarations
        }
        for path, declarations in declared.items()
    }


def _check_destinations(
    stage: Stage, record: dict[str, Any], arguments: dict[Path, dict[str, Any]]
) -> None:
    """Check each file that the notebooks are known to replace, and mark their earlier outputs."""
    out = stage.output_directory
    stage.obsolete = list_notebook_files(out, record, [path.stem for path in arguments])
    index_files = {out / RUN_RECORD_NAME, out / "index.html"}
    stage.unverified = select_unrecorded(
        stage.obsolete | (index_files if record["notebooks"] else {out / RUN_RECORD_NAME})
    )
    destinations = stage.obsolete | index_files | {out / METHODS_NAME}
    recorded = list_recorded_files(out)
    for path, given in arguments.items():
        prefixes = tuple(nbformat.read(path, 4).metadata.leafkit.figures)
        names = {*prefixes, *(file.stem for file in recorded if file.stem.startswith(prefixes))}
        suffixes = ["png", "csv", *given.get("formats", "").replace(",", " ").lower().split()]
        destinations |= {out / f"{name}.{suffix}" for name in names for suffix in suffixes}
        destinations.add(out / EXECUTED_DIRECTORY / path.name)
    check_destination(*sorted(destinations - stage.unverified), kind=_OUTPUT_KINDS)


def _find_private_roots(source: str, out: Path, parameters: dict[str, Any]) -> list[Path]:
    """Return the directories whose absolute paths a notebook's output may show."""
    roots = [out.resolve(), Path.cwd(), Path.home(), Path(sys.prefix), Path(sys.base_prefix)]
    roots += [Path(__file__).parents[2], Path(tempfile.gettempdir())]
    for value in parameters.values():
        roots += find_roots([value])
    if directory := get_source_directory(source):
        roots += find_roots(
            read_catalog(source, encoding=parameters.get("encoding"))["path"], directory
        )
    return roots


def _execute_notebook(
    path: Path,
    parameters: dict[str, Any],
    directory: Path,
    out: Path,
    roots: list[Path],
    pool: KernelPool,
) -> dict[str, Any]:
    """Run one notebook into `directory`, and describe what it wrote and skipped."""
    executed, start, failure = directory / EXECUTED_DIRECTORY / path.name, time.perf_counter(), None
    executed.parent.mkdir(parents=True)
    try:
        pool.execute_notebook(path, executed, parameters | {"out": str(directory)})
    except papermill.PapermillExecutionError as error:
        failure = error
    notebook = _remove_private_paths(executed, directory, out, roots)
    if failure and failure.ename != UnsupportedError.__name__:
        raise InputError(
            f"{path.stem} failed: {failure.ename}: {failure.evalue}\n"
            f"The details are in {_keep_failed_notebook(executed, out)}"
        ) from failure
    outputs = [*cell.get("outputs", ()) for cell in notebook.cells]
    events = [output.get("metadata", {}).get("leafkit", {}) for output in outputs]
    saved = [event["saved"] for event in events if "saved" in event]
    skipped = {**event.get("skipped", {}) for event in events}
    for name in notebook.metadata.leafkit.figures:
        if name not in skipped and not any(directory.glob(f"{name}*.png")):
            if failure is None:
                raise InputError(f"{path.stem} ran, but did not write the figure {name}")
            skipped[name] = failure.evalue
    seconds = time.perf_counter() - start
    lines = [f"  skipped {name}: {reason}" for name, reason in skipped.items()]
    pool.print_message("\n".join([f"{path.stem}: {len(saved)} figures in {seconds:.0f} s", *lines]))
    return {
        "title": nbformat.read(path, 4).cells[0].source.splitlines()[0].lstrip("# "),
        "figures": saved,
        "skipped": skipped,
        "methods": next((event["methods"] for event in events[::-1] if "methods" in event), ""),
        "parameters": {k: v for k, v in parameters.items() if k not in ("data", "out")},
        "run": next((event["run"] for event in events if "run" in event), {}),
    }


def _remove_private_paths(
    executed: Path, staging_directory: Path, out: Path, roots: list[Path]
) -> nbformat.NotebookNode:
    """Rewrite the notebook `executed` with relative paths, and return it."""
    notebook = nbformat.read(executed, 4)
    notebook.metadata.pop("papermill", None)
    for cell in notebook.cells:
        if "injected-parameters" in cell.metadata.get("tags", ()):
            staged, final = (json.dumps(str(path)) for path in (staging_directory, out))
            cell.source = cell.source.replace(staged, final)
    notebook = nbformat.from_dict(relativize_paths(notebook, [*roots, staging_directory]))
    nbformat.write(notebook, executed)
    return notebook


def _keep_failed_notebook(executed: Path, out: Path) -> Path:
    """Copy `executed` to `out`, under a numbered name if the user edited an earlier failure."""
    suffixes = (f"failed-{number}" if number > 1 else "failed" for number in count(1))
    paths = (out / EXECUTED_DIRECTORY / f"{executed.stem}.{suffix}.ipynb" for suffix in suffixes)
    path = next(path for path in paths if not path.exists() or can_replace(path, kind=FIGURES_KIND))
    with stage_file(path, kind=FIGURES_KIND) as temporary_path:
        executed.copy(temporary_path)
    return path
