"""Predictions as a table, a CSV file, a self-contained HTML report, and tiles."""

import glob
import io
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
lazy import pandas as pd

from leafkit import _io
from leafkit.data.images import decode_image, encode_jpeg
from leafkit.errors import ImageError
from leafkit.models.identifier import Identifier
from leafkit.models.prediction import Prediction, summarize_predictions
from leafkit.show.heatmaps import render_heatmap
from leafkit.show.tiles import TEMPLATES, Tile, encode_data_uri

LEAVES_PER_PAGE = 100
#: Each column of `answer_table`, with its dtype unless it is text.
_COLUMNS = {
    "path": None,
    "position": "Int64",
    "taxon": None,
    "probability": "float64",
    "unfamiliar": "boolean",
    "flags": None,
    "error": None,
    "leaf_index": "Int64",
    "in_set": "boolean",
    "set_size": "Int64",
    "order": None,
    "order_probability": "float64",
    "incomplete": "boolean",
    "another_taxon": "boolean",
    "shifted": "boolean",
    "actual": None,
    "n_leaves": "Int64",
    "votes": "Int64",
}


def answer_table(answers: Sequence[Prediction]) -> pd.DataFrame:
    """Tabulate predictions, with one row for each suggestion.

    Parameters
    ----------
    answers : sequence of Prediction

    Returns
    -------
    DataFrame
        Columns: path, position (1 is best), taxon, probability, unfamiliar, flags, error,
        leaf_index, in_set, set_size, order, order_probability, incomplete, another_taxon, shifted,
        actual and, for pools, n_leaves and votes (the leaves whose first suggestion is the row's
        taxon). An image that was not identified has one row, with its `error`.

    Examples
    --------
    >>> import leafkit
    >>> from leafkit.models.prediction import Prediction
    >>> prediction = Prediction("a.jpg", {"Fagaceae": 0.8, "Rosaceae": 0.2})
    >>> leafkit.answer_table([prediction]).iloc[:, :4]
        path  position     taxon  probability
    0  a.jpg         1  Fagaceae          0.8
    1  a.jpg         2  Rosaceae          0.2
    """
    rows = [row for prediction in answers for row in _list_rows(prediction)]
    dtypes = {name: dtype for name, dtype in _COLUMNS.items() if dtype}
    return pd.DataFrame(rows, columns=list(_COLUMNS)).astype(dtypes)


def write_answers(answers: Sequence[Prediction], path: str | Path) -> None:
    """Write `answer_table` as CSV, escaping text that a spreadsheet would run as a formula.

    Parameters
    ----------
    answers : sequence of Prediction
    path : str or Path
        A new file, or unmodified output of an earlier call.

    Examples
    --------
    >>> import leafkit
    >>> from leafkit.models.prediction import Prediction
    >>> leafkit.write_answers([Prediction("a.jpg", {"Fagaceae": 1.0})], "answers.csv")
    """
    with _io.stage_file(path, kind="answers") as temporary_path:
        _io.write_csv(answer_table(answers), temporary_path)


def write_report(identifier: Identifier, answers: Sequence[Prediction], path: str | Path) -> None:
    """Write each leaf's suggestions, heat map and most similar specimens as HTML.

    Parameters
    ----------
    identifier : Identifier
        The model that made the predictions.
    answers : sequence of Prediction
    path : str or Path
        The first page. A page holds 100 leaves; "a.html" continues in "a.page-2.html" and so on.
        A pipe or a device gets all leaves on one page.

    Examples
    --------
    >>> import leafkit
    >>> catalog = leafkit.load_catalog("synthetic").groupby("family").head(4).head(8)
    >>> model = leafkit.train(catalog, method="traits", min_images=4, resolution=64, jobs=1)
    >>> leafkit.write_report(model, model.identify(catalog["path"].head(2)), "report.html")
    """
    check_output(path := Path(path).expanduser(), "html")
    if _io.is_stream(path):
        with _io.stage_file(path, kind="report") as temporary_path:
            _write_page(identifier, [answers], temporary_path, [path.name], 0)
        return
    path, pages = path.resolve(), _paginate(answers)
    names = [path.name, *(f"{path.stem}.page-{n}.html" for n in range(2, len(pages) + 1))]
    with _io.stage_files(path.parent, kind="report", index_name=path.name) as stage:
        stage.obsolete = set(_list_later_pages(path))
        for page_index, name in enumerate(names):
            _write_page(identifier, pages, stage.directory / name, names, page_index)
            if path.exists():
                shutil.copymode(path, stage.directory / name)


def check_output(path: str | Path, kind: str) -> None:
    """Raise InputError unless predictions can be written to `path`.

    Parameters
    ----------
    path : str or Path
    kind : {"csv", "html"}
        The format: that of `write_answers` or of `write_report`.
    """
    if kind == "csv":
        _io.check_destination(path, kind="answers")
    else:
        _io.check_destination(path, *_list_later_pages(Path(path)), kind="report")


def render_prediction(prediction: Prediction) -> list[Tile]:
    """Render the leaf with its suggestions, its heat map, and the three nearest specimens.

    Parameters
    ----------
    prediction : Prediction
        A successful prediction, made with `explain=True`.

    Returns
    -------
    list of Tile
        For pooled leaves, those of each identified member.
    """
    if members := [member for member in prediction.members if not member.error]:
        return [tile for member in members for tile in render_prediction(member)]
    if (image := prediction.picture) is None:
        raise ImageError(
            f"{prediction.path}: {prediction.error or 'identified with explain=False'}"
        )
    suggestions = list(prediction.suggestions.items())
    lines = [text[0].upper() + text[1:] for text in prediction.warnings]
    lines += [f"{name} {value:.0%}" for name, value in suggestions[:3]]
    tiles = [Tile(image, "\n".join(lines)), Tile(image, "This method has no heat map")]
    if prediction.attribution:
        heatmap = render_heatmap(image, prediction.attribution)
        tiles[1] = Tile(heatmap, f"Red speaks for {suggestions[0][0]}")
    for specimen in prediction.similar[:3]:
        thumbnail = np.asarray(decode_image(io.BytesIO(specimen.thumbnail)))
        tiles.append(Tile(thumbnail, f"Similar: {specimen.taxon}\n{specimen.species}"))
    return tiles


def _list_rows(prediction: Prediction) -> list[dict[str, Any]]:
    """Return the rows of `answer_table` for one prediction, without the missing values."""
    common = {name: getattr(prediction, name) for name in ("path", "leaf_index", "error", "actual")}
    common["flags"] = "; ".join(prediction.flags)
    if not prediction.suggestions:
        return [common]
    for name in ("unfamiliar", "incomplete", "another_taxon", "shifted"):
        common[name] = getattr(prediction, name)
    rows = []
    for position, (taxon, probability) in enumerate(prediction.suggestions.items(), 1):
        row = common | {"position": position, "taxon": taxon, "probability": probability}
        if taxa := prediction.taxon_set:
            row |= {"in_set": taxon in taxa, "set_size": len(taxa)}
        if order := prediction.taxon_orders.get(taxon):
            row |= {"order": order, "order_probability": prediction.orders[order]}
        if prediction.members:
            row |= {"n_leaves": prediction.leaf_count, "votes": prediction.count_votes(taxon)}
        rows.append(row)
    return rows


def _paginate(predictions: Sequence[Prediction]) -> list[list[Prediction]]:
    """Divide `predictions` into pages of `LEAVES_PER_PAGE` leaves, keeping each pool on one."""
    pages: list[list[Prediction]] = [[]]
    leaf_count = 0
    for prediction in predictions:
        size = len(prediction.members) or 1
        if leaf_count and leaf_count + size > LEAVES_PER_PAGE:
            pages, leaf_count = [*pages, []], 0
        pages[-1].append(prediction)
        leaf_count += size
    return pages


def _list_later_pages(path: Path) -> list[Path]:
    """List the existing pages that continue the report at `path`."""
    path = path.expanduser().resolve()
    pages = sorted(path.parent.glob(f"{glob.escape(path.stem)}.page-*.html"))
    return [page for page in pages if page.stem.rpartition("-")[2].isdigit()]


def _write_page(
    identifier: Identifier,
    pages: Sequence[Sequence[Prediction]],
    path: Path,
    page_names: list[str],
    page_index: int,
) -> None:
    """Write one page of the report, with local directories removed from all paths."""
    predictions = pages[page_index]
    roots = _io.find_roots(leaf.path for each in predictions for leaf in each.members or [each])
    roots += _io.find_roots(identifier.metadata.left_out)
    page = TEMPLATES.get_template("report.html").stream(
        predictions=predictions,
        summary_lines=_io.relativize_paths(repr(identifier), roots).splitlines(),
        encode_images=_encode_images,
        encode_data_uri=encode_data_uri,
        batch_lines=summarize_predictions([each for page in pages for each in page]),
        format_name=_format_name,
        first_number=1 + sum(map(len, pages[:page_index])),
        relativize_paths=lambda text: _io.relativize_paths(text, [*roots, Path.home(), Path.cwd()]),
        page_names=page_names,
        page_index=page_index,
        page_size=LEAVES_PER_PAGE,
    )
    page.dump(str(path), "utf-8", "replace")


def _format_name(prediction: Prediction) -> str:
    """Return the name of a prediction without its directories. A specimen number keeps its "/"."""
    path = Path(prediction.name)
    is_specimen = prediction.members and prediction.path != prediction.members[0].path
    return prediction.name if is_specimen and not path.is_absolute() else path.name


def _encode_images(prediction: Prediction) -> list[bytes]:
    """Encode as JPEG the prepared image and the heat map, as far as `prediction` has them."""
    if (image := prediction.picture) is None:
        return []
    heatmaps = [render_heatmap(image, prediction.attribution)] if prediction.attribution else []
    return list(map(encode_jpeg, [image, *heatmaps]))
