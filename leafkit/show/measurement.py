"""Overlays of a leaf's measurements, and the files of `leafkit measure`."""

import re
import textwrap
import threading
from contextlib import ExitStack
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.colors import to_rgb as to_rgb_fractions
lazy from matplotlib.figure import Figure

from leafkit._io import check_destination, stage_file, stage_files, write_csv
from leafkit._parallel import Jobs
from leafkit.data.catalog import CatalogSource, load_catalog
from leafkit.data.taxonomy import Synonyms
from leafkit.errors import InputError
from leafkit.preprocessing.normalization import to_rgb
from leafkit.study.export import make_unique_stems
from leafkit.study.measurement import MeasuredLeaf, measure_leaves

_TABLE_KIND, _OVERLAY_KIND = "measurements", "overlay"
_OVERLAY_NAME = re.compile(r"(.+)_leaf\d*\.png")
_FIGURE_SIZE, _FIGURE_DPI = (12, 9), 120  # inches
_IMAGE_BOX = (0.01, 0.01, 0.62, 0.94)  # left, bottom, width and height, in figure fractions
_IMAGE_OPACITY = 0.55  # so that every colour shows on a dark leaf
_MASK_OPACITY = 0.45
_TEXT_WIDTH = 44  # characters
_DECIMAL_COUNT = 6  # in the CSV file


def plot_measurements(leaf: MeasuredLeaf, ax: Axes) -> Axes:
    """Draw each measurement on its leaf, with the values in a legend to the right.

    Parameters
    ----------
    leaf : MeasuredLeaf
        From the `callback` of `measure_leaves`.
    ax : Axes

    Returns
    -------
    Axes
    """
    unit = "cm" if "dpi" in leaf.row else "px"

    def describe(*names: str) -> str:
        """Format the cells `names`, each as its own column or as the one that has the unit."""
        columns = [
            next((c for c in (f"{name}_{unit}", f"{name}_{unit}2") if c in leaf.row), name)
            for name in names
        ]
        return "\n".join(f"{column}: {_format_cell(leaf.row.get(column))}" for column in columns)

    def draw_points(points: np.ndarray, style: str, colour: str, label: str) -> None:
        ax.plot(*points.T, style, color=colour, label=label, linewidth=1.2, markersize=4)

    def draw_mask(mask: np.ndarray, colour: str, label: str, opacity: float = 1) -> None:
        canvas[mask] += opacity * (to_rgb_fractions(colour) - canvas[mask])
        ax.plot([], [], "s", color=colour, label=label)

    canvas = 1 - _IMAGE_OPACITY * (1 - to_rgb(leaf.pixels) / np.float32(255))
    if leaf.measurements is None:
        draw_mask(leaf.leaf_mask, "tan", describe("area", "area_with_petiole"), _MASK_OPACITY)
    else:
        geometry = leaf.measurements.geometry
        outline = np.r_[geometry.outline, geometry.outline[:1]]
        draw_points(outline, "-", "black", describe("area", "perimeter"))
        petiole = leaf.leaf_mask & ~geometry.blade_mask
        draw_mask(petiole, "darkorange", describe("area_with_petiole"))
        draw_mask(geometry.hole_mask, "red", describe("hole_area"))
        draw_points(geometry.length_line, "--", "blue", describe("length", "length_to_width"))
        draw_points(geometry.width_line, "-", "blue", describe("width", "widest_position"))
        draw_points(geometry.apex_angle_points, "-", "green", describe("apex_angle"))
        draw_points(geometry.base_angle_points, "-", "saddlebrown", describe("base_angle"))
        draw_points(geometry.lobe_sinuses, "D", "darkviolet", describe("lobe_count"))
        label = describe("toothed", "tooth_count", "tooth_height")
        draw_points(geometry.tooth_apices, "^", "crimson", label)
        draw_points(geometry.tooth_sinuses, ".", "deepskyblue", describe("tooth_spacing"))
        label = describe(f"vein_density_per_{unit}")
        draw_mask(geometry.finer_mask, "teal", label, _MASK_OPACITY)
        for mask, colour, label in (
            (geometry.secondary_mask, "yellow", describe("secondary_angle")),
            (geometry.primary_mask, "magenta", describe("vein_framework", "asymmetry")),
        ):
            draw_mask(cv2.dilate(mask.view(np.uint8), np.ones((2, 2))) > 0, colour, label)
    ax.imshow(canvas.clip(0, 1))
    notes = [describe("scale_source", "dpi"), leaf.row["flags"], leaf.row["error"]]
    lines = [*textwrap.wrap(line, _TEXT_WIDTH) for note in notes for line in note.splitlines()]
    ax.plot([], [], " ", label="\n".join(lines))
    ax.legend(loc="center left", bbox_to_anchor=(1.01, 0.5), frameon=False, fontsize=11)
    # Characters that the font lacks would be drawn as boxes, and warned about.
    name = Path(leaf.row["path"]).name.encode("latin-1", "replace").decode("latin-1")
    ax.set_title(f"{name}, leaf_index {_format_cell(leaf.row['leaf_index'])}", parse_math=False)
    ax.set_axis_off()
    return ax


def write_measurements(
    source: CatalogSource,
    out: str | Path,
    *,
    overlays: str | Path | None = None,
    dpi: float | None = None,
    leaves: str = "all",
    segmenter: str | None = None,
    masks: str | Path | None = None,
    synonyms: Synonyms = None,
    encoding: str | None = None,
    jobs: Jobs = -1,
) -> pd.DataFrame:
    """Write the table of `measure_leaves` as a CSV file, and optionally an overlay of each leaf.

    Parameters
    ----------
    source : str, Path or DataFrame
        As in `measure_leaves`.
    out : str or Path
        The CSV file. An existing file is replaced only if it is an unmodified table of this
        function.
    overlays : str or Path, optional
        A directory for one "<stem>_leaf<leaf_index>.png" for each leaf. Earlier overlays of the
        same images are replaced, and `load_catalog` skips all of them.
    dpi, leaves, segmenter, masks, synonyms, encoding, jobs
        As in `measure_leaves`.

    Returns
    -------
    DataFrame
        The table, with the file name of each `overlay` if there are overlays.
    """
    if Path(out).suffix.lower() not in (".csv", ".txt", ""):
        raise InputError(f"out is written as CSV, so its name must end in .csv, got {out}")
    check_destination(out, kind=_TABLE_KIND)
    catalog = load_catalog(source, synonyms=synonyms, encoding=encoding)
    paths = catalog["path"].drop_duplicates()
    stems = dict(zip(paths, make_unique_stems(paths), strict=True))
    names: dict[tuple[str, int | None], str] = {}
    lock = threading.Lock()  # Matplotlib is not thread-safe

    def write_overlay(leaf: MeasuredLeaf) -> None:
        path, index = leaf.row["path"], leaf.row["leaf_index"]
        name = f"{stems[path]}_leaf{'' if index is None else index}.png"
        with lock:
            figure = Figure(figsize=_FIGURE_SIZE)
            figure.set_layout_engine("none")
            plot_measurements(leaf, figure.add_axes(_IMAGE_BOX))
            figure.savefig(stage.directory / name, dpi=_FIGURE_DPI, bbox_inches="tight")
        names[path, index] = name

    with ExitStack() as stack:
        if overlays is not None:
            directory = Path(overlays).expanduser().resolve()
            if directory.is_relative_to(Path(out).expanduser().resolve()):
                raise InputError(f"overlays={overlays} must be a directory other than out={out}")
            earlier = _list_overlays(directory, set(stems.values()))
            check_destination(*sorted(earlier), kind=_OVERLAY_KIND)
            stage = stack.enter_context(stage_files(directory, kind=_OVERLAY_KIND))
            stage.obsolete = earlier
        callback = None if overlays is None else write_overlay
        table = measure_leaves(
            catalog,
            dpi=dpi,
            leaves=leaves,
            segmenter=segmenter,
            masks=masks,
            jobs=jobs,
            callback=callback,
        )
        if overlays is not None:
            indices = table["leaf_index"].to_numpy(object, na_value=None)
            table["overlay"] = list(map(names.get, zip(table["path"], indices, strict=True)))
        with stage_file(out, kind=_TABLE_KIND) as staged_path:
            write_csv(table.round(_DECIMAL_COUNT), staged_path)
    return table


def _list_overlays(directory: Path, stems: set[str]) -> set[Path]:
    """Return the files in `directory` that are named like an overlay of one of `stems`."""
    matches = {path: _OVERLAY_NAME.fullmatch(path.name) for path in directory.glob("*.png")}
    return {path for path, match in matches.items() if match and match[1] in stems}


def _format_cell(value: object) -> str:
    if value is None or value != value:
        return "empty"
    if isinstance(value, float):
        return np.format_float_positional(value, 4, fractional=False, trim="-")
    return str(value)
