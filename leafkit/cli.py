"""The `leafkit` command: argument parsing and printing. Imports are lazy, so `--help` is fast."""

import argparse
import io
import json
import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_type_hints
lazy from importlib.metadata import version

import leafkit
from leafkit.errors import InputError
from leafkit.models.method import METHODS
lazy from leafkit._cache import evict_entries, get_cache_directory, get_size_limit, list_entries
lazy from leafkit._io import check_destination, is_stream
lazy from leafkit._parameters import parse_parameter
lazy from leafkit.batch.manifest import choose_output_directory, resolve_source
lazy from leafkit.batch.runner import copy_notebooks, estimate_figures, make_figures
lazy from leafkit.models.serialization import check_replaceable
lazy from leafkit.show.identification import check_output
lazy from leafkit.show.label_review import FILE_NAMES, OUTPUT_KIND, write_label_review
lazy from leafkit.show.measurement import write_measurements
lazy from leafkit.study.measurement import summarize_measurements
lazy from leafkit.study.validation import check_output_directory

type Options = dict[str, Any]
RANKS = ("family", "order", "genus", "species", "label")
_NOTEBOOK_OPTIONS = ("synonyms", "encoding", "leaves", "segmenter", "jobs", "scheduler")


class _VersionAction(argparse.Action):
    """Like argparse's "version" action, but reads the package metadata only when it is used."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> None:  # type: ignore[override]
        print(f"leafkit {version('leafkit')}")
        parser.exit()


def _run_figures(options: Options) -> None:
    """Run the notebooks and write their figures."""
    shared = {name: options.pop(name) for name in _NOTEBOOK_OPTIONS if name in options}
    parameters = shared | dict(options.pop("parameters", ()))
    settings = {"data": "synthetic", "out": "figures"} | options | parameters
    out = choose_output_directory(settings["out"], resolve_source(settings["data"]))
    is_dry_run = options.pop("dry_run", False)
    print(estimate_figures(parameters=parameters, **options), flush=True)
    if not is_dry_run:
        make_figures(parameters=parameters, **options)
        print(f"Open {out / 'index.html'}")


def _run_evaluate(options: Options) -> None:
    """Measure accuracy and chance on repeated splits."""
    as_json = options.pop("json", False)
    result = leafkit.evaluate(_load_source(options), **_merge_parameters(options, leafkit.evaluate))
    print(json.dumps(result.to_dict()) if as_json else result)


def _run_train(options: Options) -> None:
    """Learn from a whole collection, and save the model."""
    out = options.pop("out")
    check_replaceable(out)
    identifier = leafkit.train(_load_source(options), **_merge_parameters(options, leafkit.train))
    leafkit.save_model(identifier, out)
    print(f"{identifier}\nSaved as {out}")


def _run_identify(options: Options) -> None:
    """Suggest names for unknown leaves."""
    csv, report = options.pop("csv", None), options.pop("report", None)
    if csv and report and Path(csv).resolve() == Path(report).resolve():
        raise InputError(f"--csv and --report are both {csv}; specify two files")
    for path, kind in ((csv, "csv"), (report, "html")):
        if path:
            check_output(path, kind)
    identifier = leafkit.load_model(options.pop("model"))
    predictions = identifier.identify(explain=bool(report), **options)
    writes_stream = any(is_stream(path) for path in (csv, report) if path)
    for prediction in predictions:
        print(prediction, file=sys.stderr if prediction.error or writes_stream else sys.stdout)
    for line in leafkit.summarize_predictions(predictions):
        print(line, file=sys.stderr if writes_stream else sys.stdout)
    if csv:
        leafkit.write_answers(predictions, csv)
    if report:
        leafkit.write_report(identifier, predictions, report)
    if all(prediction.error for prediction in predictions):
        raise InputError("no image could be identified")


def _run_check(options: Options) -> None:
    """Show what was read, what was left out, and why."""
    out, with_labels = options.pop("out", None), options.pop("labels", False)
    if out:
        check_output_directory(out)
    if out and with_labels:
        check_destination(*(Path(out, name) for name in FILE_NAMES), kind=OUTPUT_KIND)
    print(report := leafkit.check(**options))
    if out:
        report.save(out)
    if with_labels:
        print(review := leafkit.review_labels(_load_source(options), **options))
        if out:
            write_label_review(review, out)


def _run_measure(options: Options) -> None:
    """Measure each leaf's size, shape, margin and veins."""
    table = write_measurements(**options)
    print(summarize_measurements(table), file=sys.stderr)
    if table["error"].ne("").all():
        raise InputError("no image could be measured")


def _run_prepare(options: Options) -> None:
    """Write prepared copies of the images, with a catalogue."""
    print(leafkit.prepare_collection(_load_source(options), **options))


def _run_fetch(options: Options) -> None:
    """Download a public collection."""
    print(leafkit.fetch(**options))


def _run_notebooks(options: Options) -> None:
    """Copy the notebooks and tutorials into a directory."""
    copied, kept = copy_notebooks(options["out"])
    print(f"Copied {len(copied)} files to {options['out']}; kept {len(kept)} already there")


def _run_cache(options: Options) -> None:
    """Show the cache's size, or clear it."""
    if options.get("clear"):
        evict_entries(0)
    sizes = [size for _, size, _ in list_entries()]
    used = f"{sum(sizes) / 1e9:.2f} of {get_size_limit() / 1e9:g} GB"
    print(f"{get_cache_directory()}: {len(sizes):,} entries, {used}")


def _load_source(options: Options) -> Any:
    reading = {name: options.pop(name) for name in ("synonyms", "encoding") if name in options}
    return leafkit.load_catalog(options.pop("source"), **reading)


def _merge_parameters(options: Options, function: Callable) -> Options:
    """Add the `-p` pairs to `options`, typed as `function` declares. The method types the rest."""
    types = get_type_hints(function)
    for name, text in options.pop("parameters", ()):
        options[name] = parse_parameter(name, text, types[name]) if name in types else text
    return options


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("leafkit", argument_default=argparse.SUPPRESS)
    parser.description = "Learn families from leaf images."
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="Print the version.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(run: Callable[[Options], None], *shared: Callable) -> Callable:
        """Add a subcommand. Options that are absent are omitted, so the API's defaults apply."""
        name = run.__name__.removeprefix("_run_")
        command = commands.add_parser(name, help=run.__doc__, argument_default=argparse.SUPPRESS)
        command.description = run.__doc__
        command.set_defaults(run=run)
        for add_shared in shared:
            add_shared(command.add_argument)
        return command.add_argument

    add = add_command(_run_figures, _add_reading, _add_segmentation, _add_jobs, _add_cluster)
    add("--data", metavar="SOURCE", help="a directory or a table (default: synthetic)")
    add("--profile", choices=("quick", "paper"), help="the sizes to use (default: quick)")
    add("--only", nargs="+", action="extend", metavar="NN", help="notebooks to run, such as 03")
    add("--out", metavar="DIR", help="default: figures")
    add("--dry-run", action="store_true", help="only print the estimated time and disk space")
    _add_pairs(add, "a notebook parameter, such as -p repeats 5")

    add = add_command(
        _run_evaluate, _add_source, _add_masks, _add_training, _add_jobs, _add_cluster
    )
    add("--repeats", type=int, metavar="N", help="the number of splits (default: 10)")
    add("--train-size", type=float, metavar="FRACTION|COUNT", help="for each class (default: 0.5)")
    add("--fragment", type=float, metavar="FRACTION", help="tear test leaves to this much area")
    add("--json", action="store_true", help="print one JSON object")

    add = add_command(_run_train, _add_source, _add_masks, _add_training, _add_jobs)
    add("--out", required=True, metavar="MODEL", help="the file to write")
    add("--no-fragments", dest="fragments", action="store_false", help="train on whole leaves only")
    add("--repeats", type=int, metavar="N", help="splits for the validation score (default: 3)")

    add = add_command(_run_identify, _add_masks, _add_jobs)
    add("model", metavar="MODEL", help="a file that `train` wrote")
    add("images", nargs="+", metavar="IMAGES", help="files, directories or a table")
    add("--top", type=int, metavar="N", help="suggestions (default: 5, or the whole set)")
    add("--by", choices=("specimen", "folder"), help="pool the leaves of each into one answer")
    add("--coverage", type=float, metavar="FRACTION", help="of the set of taxa (default: 0.9)")
    add("--candidates", nargs="+", action="extend", metavar="TAXON", help="suggest only these")
    add("--csv", metavar="FILE", help="write a row for each suggestion")
    add("--report", metavar="FILE", help="write a page with heat maps and similar specimens")

    add = add_command(_run_check, _add_source, _add_masks, _add_jobs)
    add("--out", metavar="DIR", help="also write the full tables here, as CSV")
    add("--labels", action="store_true", help="rank doubtful labels; --out adds a page for review")

    add = add_command(_run_measure, _add_source, _add_masks, _add_jobs)
    add("--out", required=True, metavar="FILE", help="the CSV to write, with a row for each leaf")
    add("--overlays", metavar="DIR", help="draw the measurements on each leaf")
    add("--dpi", type=float, metavar="N", help="the scale; default: the catalogue's or scanner's")

    add = add_command(_run_prepare, _add_source, _add_masks, _add_resolution, _add_jobs)
    add("out", metavar="OUT", help="a new directory")

    add = add_command(_run_fetch)
    add(
        "name",
        metavar="NAME",
        help="wilf2021, uci-leaf, fifteen-scene, mit-indoor or a Darwin Core zip",
    )
    add("--part", dest="parts", action="append", metavar="PART", help="of wilf2021, such as A-E")
    add("--archive", metavar="FILE", help="unpack an archive that you downloaded by hand")
    add("--folder", metavar="DIR", help="default: your data directory, or LEAFKIT_DOWNLOADS")

    add_command(_run_notebooks)("out", metavar="DIR", type=Path)
    add_command(_run_cache)("--clear", action="store_true", help="remove every entry")
    return parser


def _add_source(add: Callable) -> None:
    add("source", metavar="SOURCE", help='a directory, a table or "synthetic"')
    _add_reading(add)


def _add_reading(add: Callable) -> None:
    add("--synonyms", metavar="FILE", help="a table of names to replace")
    add("--encoding", metavar="NAME", help="of text tables, such as cp1250")


def _add_segmentation(add: Callable) -> None:
    add("--leaves", choices=("largest", "all"), help="default: largest; for measure, all")
    add(
        "--segmenter",
        choices=("classical", "sam", "auto"),
        help="default: auto if SAM and its weights are installed, and otherwise classical",
    )


def _add_masks(add: Callable) -> None:
    _add_segmentation(add)
    add("--masks", metavar="DIR", help="masks made elsewhere, named like their images")


def _add_resolution(add: Callable) -> None:
    add("--resolution", type=int, metavar="PX", help="default: 1024, or the median if smaller")


def _add_training(add: Callable) -> None:
    add("--rank", choices=RANKS, help="what to predict (default: family)")
    add("--method", choices=METHODS, metavar="NAME", help=", ".join(METHODS))
    add("--min-images", type=int, metavar="N", help="leave out smaller classes (default: 10)")
    _add_resolution(add)
    add("--no-prepare", dest="prepare", action="store_false", help="only resize the images")
    add(
        "--keep-together",
        choices=("species", "genus", "family", "specimen"),
        help="the group that stays on one side of a split (default: species)",
    )
    add("--seed", type=int, metavar="N", help="default: 0")
    _add_pairs(add, "a setting of the method, such as -p n_atoms 256 or -p solver spams")


def _add_pairs(add: Callable, text: str) -> None:
    add("-p", dest="parameters", nargs=2, action="append", metavar=("NAME", "VALUE"), help=text)


def _add_jobs(add: Callable) -> None:
    add("--jobs", type=int, metavar="N", help="threads (default: one for each core)")


def _add_cluster(add: Callable) -> None:
    add("--scheduler", metavar="ADDRESS", help="run on a Dask cluster")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and print an input error as one line instead of a traceback.

    Parameters
    ----------
    arguments : sequence of str, optional
        By default, `sys.argv[1:]`.

    Returns
    -------
    int
        The exit status: 0, 1 for bad input, or 130 after Ctrl-C.
    """
    options = vars(_build_parser().parse_args(arguments))
    if isinstance(sys.stdout, io.TextIOWrapper):  # the console's encoding may lack a character
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="%(message)s")
    try:
        options.pop("run")(options)
    except (InputError, OSError) as error:
        print(f"leafkit: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nleafkit: stopped; the same command resumes", file=sys.stderr)
        return 130
    return 0
