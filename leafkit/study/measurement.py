"""A table of the size, shape, margin and veins of every leaf in a collection."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import pandas as pd
from PIL import Image

from leafkit._io import is_prepared_image
from leafkit._parallel import Jobs, count_workers, map_parallel
from leafkit.data.catalog import CatalogSource, load_catalog
from leafkit.data.images import read_image_size
from leafkit.data.scale import CM_PER_INCH, MAX_DPI, MIN_DPI, ScaleSource, read_scanner_dpi
from leafkit.data.synthetic import draw_leaf, is_synthetic
from leafkit.data.taxonomy import RANKS, Synonyms
from leafkit.errors import ImageError, InputError, convert_image_errors
from leafkit.features.coverage import estimate_coverage
from leafkit.features.morphometrics import BladeSizeError, LeafMeasurements, measure_leaf
from leafkit.preprocessing.detection import resolve_segmenter
from leafkit.preprocessing.geometry import compute_hull, dilate_mask, to_mask
from leafkit.preprocessing.loading import (
    EXCLUDED_REASON,
    check_leaf_selection,
    locate_leaves,
    select_leaf,
)
from leafkit.preprocessing.mask_files import assign_masks
from leafkit.preprocessing.normalization import stretch_contrast, to_grey
from leafkit.preprocessing.orientation import orient_leaf
from leafkit.preprocessing.overrides import get_override
from leafkit.preprocessing.pipeline import OUTPUT_BORDER, PreparationPlan
from leafkit.preprocessing.quality_flags import QualityFlag
from leafkit.study.images import FLAG_SEPARATOR, PAPER_RESOLUTION

_DECODED_RESOLUTION = 1280  # `locate_leaves` may return an image that is 1.25 times too small
_MAX_RENDERED_SIDE = 4096  # pixels, petiole included
_MAX_SILHOUETTE_COLOURS = 8
_MIN_COMPONENT_FRACTION = 0.98  # of the tissue; a blade in several parts is not measured
#: The power of length in each size. Its columns end in "_px", and in "_cm" or "_cm2".
_SIZE_POWERS = {
    **{"area": 2, "area_with_petiole": 2, "hole_area": 2},
    **{"perimeter": 1, "length": 1, "width": 1, "tooth_height": 1, "tooth_spacing": 1},
}
_CHARACTER_DTYPES = {
    **dict.fromkeys(["length_to_width", "widest_position", "apex_angle", "base_angle"], "float64"),
    **{"asymmetry": "float64", "lobe_count": "Int64", "toothed": "boolean", "tooth_count": "Int64"},
    **{"vein_framework": "string", "secondary_angle": "float64"},
}
_METRIC_COLUMNS = {name: f"{name}_cm{'2' * (power - 1)}" for name, power in _SIZE_POWERS.items()}
_DTYPES = {
    **{"scale_source": "string", "dpi": "float64"},
    **dict.fromkeys(_METRIC_COLUMNS.values(), "float64"),
    **_CHARACTER_DTYPES,
    **dict.fromkeys(["vein_density_per_cm", *(f"{name}_px" for name in _SIZE_POWERS)], "float64"),
    **{"vein_density_per_px": "float64", "flags": "string", "error": "string"},
}


@dataclass(frozen=True, eq=False)
class MeasuredLeaf:
    """One leaf with its measurements, for drawing them.

    Attributes
    ----------
    row : dict
        Its cells in the table of `measure_leaves`, without the taxa. Empty cells may be absent.
    pixels : uint8 ndarray of shape (height, width) or (height, width, 3)
        The leaf upright, on its own background.
    leaf_mask : bool ndarray of shape (height, width)
        The tissue, petiole included.
    measurements : LeafMeasurements or None
        In the coordinates of `pixels`. None if the blade is not in one piece.
    """

    row: dict[str, Any]
    pixels: np.ndarray
    leaf_mask: np.ndarray
    measurements: LeafMeasurements | None


class _Rendering(NamedTuple):
    """An upright leaf. Coverage is from 0 to 1, and `zoom` in rendered px per source px."""

    pixels: np.ndarray
    leaf_coverage: np.ndarray
    blade_coverage: np.ndarray
    zoom: float
    is_radiograph: bool = False
    is_antialiased: bool = False


def measure_leaves(
    source: CatalogSource,
    *,
    dpi: float | None = None,
    leaves: str = "all",
    segmenter: str | None = None,
    masks: str | Path | None = None,
    synonyms: Synonyms = None,
    encoding: str | None = None,
    jobs: Jobs = -1,
    callback: Callable[[MeasuredLeaf], object] | None = None,
) -> pd.DataFrame:
    """Measure the size, shape, margin and veins of each leaf in each image.

    Parameters
    ----------
    source : str, Path or DataFrame
        An image, a directory, or anything else that `load_catalog` reads. No labels are needed.
    dpi : float, optional
        The scale of every image, in pixels per inch. By default, the catalogue's `dpi` column,
        and then a scanner's metadata. Without a scale, the columns in centimetres are empty.
    leaves : {"all", "largest"}
        A catalogue row with a `leaf_index` selects that leaf in either case.
    segmenter, masks
        As in `evaluate`.
    synonyms, encoding
        As in `load_catalog`.
    jobs : int
        The number of threads; -1 uses every core.
    callback : callable, optional
        Called with each `MeasuredLeaf`, in a worker thread.

    Returns
    -------
    DataFrame of shape (n_leaves, n_columns)
        With the columns of docs/measurements.md. An image or leaf that cannot be measured has a
        row with an `error` and no measurements.

    Examples
    --------
    >>> import leafkit
    >>> table = measure_leaves(leafkit.load_catalog("synthetic").head(1), dpi=254, jobs=1)
    >>> round(float(table["length_px"][0] / table["length_cm"][0]))
    100
    """
    is_valid = isinstance(dpi, Real) and MIN_DPI <= dpi <= MAX_DPI
    if dpi is not None and not is_valid:
        raise InputError(f"dpi must be a number from {MIN_DPI} to {MAX_DPI:,}, got {dpi!r}")
    check_leaf_selection(leaves)
    segmenter = resolve_segmenter(segmenter)
    catalog = assign_masks(load_catalog(source, synonyms=synonyms, encoding=encoding), masks)
    entries = [
        {name: value for name, value in entry.items() if not pd.isna(value)}
        for entry in catalog.filter(["path", "leaf_index", "mask", "dpi"]).to_dict("records")
    ]
    measure = partial(
        _measure_image, dpi=dpi, leaves=leaves, segmenter=segmenter, callback=callback
    )
    groups = map_parallel(measure, entries, jobs=count_workers(jobs), label="measuring")
    dtypes = {"path": "string", "leaf_index": "Int64"} | _DTYPES
    table = pd.DataFrame([*rows for rows in groups], columns=list(dtypes)).astype(dtypes)
    taxa = catalog[[*RANKS, "label"]].dropna(axis=1, how="all")
    taxa = taxa.iloc[np.repeat(range(len(groups)), list(map(len, groups)))].reset_index(drop=True)
    return pd.concat([table.iloc[:, :2], taxa, table.iloc[:, 2:]], axis=1)


def summarize_measurements(table: pd.DataFrame) -> str:
    """Describe what was measured, and what needs the user's attention.

    Parameters
    ----------
    table : DataFrame
        From `measure_leaves`.

    Returns
    -------
    str
    """
    measured, failed = table[table["error"] == ""], table[table["error"] != ""]
    lines = [f"Leaves measured: {len(measured):,}; images: {measured['path'].nunique():,}"]
    if unscaled_count := measured["dpi"].isna().sum():
        lines.append(f"Without a scale, so in pixels only: {unscaled_count:,} (give --dpi)")
    if flagged_count := (measured["flags"] != "").sum():
        lines.append(f"Flagged: {flagged_count:,} (see the `flags` column and --overlays)")
    if len(failed):
        lines.append(f"Not measured: {len(failed):,}")
        lines += [f"  {row.path}: {row.error}" for row in failed.itertuples()]
    return "\n".join(lines)


def _measure_image(
    entry: dict[str, Any],
    *,
    dpi: float | None,
    leaves: str,
    segmenter: str,
    callback: Callable[[MeasuredLeaf], object] | None,
) -> list[dict[str, Any]]:
    """Return the table rows for one catalogue row, given as its non-missing cells."""
    path, rows = entry["path"], []
    common = {"path": path, "scale_source": ScaleSource.NONE.value, "flags": "", "error": ""}
    try:
        with convert_image_errors(path):
            if is_prepared_image(path):
                raise ImageError("a prepared image has lost its scale; measure its original")
            scales = {
                ScaleSource.ARGUMENT: dpi,
                ScaleSource.CATALOG: entry.get("dpi"),
                ScaleSource.METADATA: read_scanner_dpi(path),
            }
            if scale_source := next(filter(scales.get, scales), None):
                common |= {"scale_source": scale_source.value, "dpi": scales[scale_source]}
            for index, flags, rendering in _render_leaves(entry, leaves, segmenter):
                row = common | {"leaf_index": index, "flags": FLAG_SEPARATOR.join(flags)}
                if isinstance(rendering, str):
                    rows.append(row | {"error": rendering})
                    continue
                rows.append((leaf := _measure_rendering(rendering, row)).row)
                if callback:
                    callback(leaf)
    except ImageError as error:
        message = str(error).removeprefix(f"{path}: ")
        return [common | {"leaf_index": entry.get("leaf_index"), "error": message}]
    return rows


def _render_leaves(
    entry: dict[str, Any], leaves: str, segmenter: str
) -> Iterator[tuple[int | None, tuple[QualityFlag, ...], _Rendering | str]]:
    """Yield each selected leaf's index, flags, and rendering or reason for having none."""
    path, leaf_index, mask_path = entry["path"], entry.get("leaf_index"), entry.get("mask")
    if (override := get_override(path)).exclude:
        raise ImageError(EXCLUDED_REASON)
    source_side = max(read_image_size(path))
    if is_synthetic(path) and not (override.corrects or override.leaf_corrections or mask_path):
        grey, mask, _ = select_leaf([draw_leaf(path, PAPER_RESOLUTION)], leaf_index or 0, path)
        coverage = mask.astype(np.float32)
        yield 0, (), _Rendering(grey, coverage, coverage, PAPER_RESOLUTION / source_side)
        return
    leaves = leaves if leaf_index is None else "all"
    image, located = locate_leaves(
        path, _DECODED_RESOLUTION, override, leaves=leaves, segmenter=segmenter, mask_path=mask_path
    )
    for index in range(len(located)) if leaf_index is None else [leaf_index]:
        leaf = select_leaf(located, index, path)
        # The largest leaf's position in reading order is unknown if there are others.
        is_indexed = leaves == "all" or QualityFlag.MULTIPLE_LEAVES not in leaf.plan.flags
        if QualityFlag.NO_LEAF in leaf.plan.flags:
            yield leaf_index, leaf.plan.flags, "no leaf was found"
        elif leaf.correction.exclude:
            yield index, leaf.plan.flags, EXCLUDED_REASON
        else:
            rendering = _render_plan(image, leaf.plan, source_side)
            yield index if is_indexed else None, leaf.plan.flags, rendering


def _render_plan(image: Image.Image, plan: PreparationPlan, source_side: int) -> _Rendering:
    """Render a leaf upright with its petiole, reduced if its blade is large but never enlarged."""
    fit_leaf = partial(
        plan.crop.fit_points,
        compute_hull(plan.leaf_mask),
        border=OUTPUT_BORDER,
        rotation=plan.rotation,
    )
    scale = min(max(image.size), plan.compute_viewport(PAPER_RESOLUTION).scale)
    side = math.floor(_MAX_RENDERED_SIDE * min(1, scale / fit_leaf(_MAX_RENDERED_SIDE).scale))
    viewport = fit_leaf(max(1, side))
    pixels = viewport.sample_image(image)
    mask, blade = plan.compute_mask(viewport, pixels, petiole=True), plan.blade_mask
    if plan.user_mask is None:
        coverage = estimate_coverage(pixels, mask.view(bool))
    else:  # the user's edge is final, but the mask may include the petiole
        coverage = viewport.sample_image(plan.user_mask) / np.float32(255)
        coverage *= dilate_mask(mask, 2)
        grey = to_grey(plan.crop.sample_image(image, fast=True))
        blade = orient_leaf(grey, plan.leaf_mask, plan.rotation)[0]

    # Each pixel belongs to the nearer of the blade and the petiole.
    blade_distance, petiole_distance = (
        viewport.warp_array(cv2.distanceTransform(1 - part, cv2.DIST_L2, 5), plan.crop)
        for part in (blade, plan.leaf_mask - blade)
    )
    blade_coverage = coverage * (blade_distance <= petiole_distance)
    zoom = viewport.scale / source_side
    is_antialiased = plan.user_mask is None and image.getcolors(_MAX_SILHOUETTE_COLOURS) is None
    return _Rendering(pixels, coverage, blade_coverage, zoom, plan.is_radiograph, is_antialiased)


def _measure_rendering(rendering: _Rendering, row: dict[str, Any]) -> MeasuredLeaf:
    """Measure a leaf, and add the cells to `row`, in source pixels and in centimetres."""
    pixels, leaf_coverage, blade_coverage, zoom, is_radiograph, is_antialiased = rendering
    mask, leaf_mask = blade_coverage > 0.5, leaf_coverage > 0.5
    grey = stretch_contrast(to_grey(~pixels if is_radiograph else pixels), to_mask(mask))
    coverage = blade_coverage if is_antialiased else None
    try:
        leaf = measure_leaf(grey, mask, coverage=coverage, petiole_mask=leaf_mask & ~mask)
    except BladeSizeError as error:
        return MeasuredLeaf(row | {"error": str(error)}, pixels, leaf_mask, None)

    # `measure_leaf` describes the largest component, whereas the areas include all of them.
    geometry = leaf.geometry
    opened_area = blade_coverage[geometry.hole_mask & mask].sum()
    sizes = {
        "area": blade_coverage.sum() - opened_area,
        "area_with_petiole": leaf_coverage.sum() - opened_area,
    }
    is_whole = geometry.blade_mask[mask].mean() >= _MIN_COMPONENT_FRACTION
    if is_whole:
        sizes = {name: getattr(leaf, f"{name}_px", None) for name in _SIZE_POWERS} | sizes
        row = row | {name: getattr(leaf, name) for name in _CHARACTER_DTYPES}
        if not geometry.primary_mask.any():  # a straight axis would report curvature
            row["asymmetry"] = math.nan
    else:
        flags = filter(None, [row["flags"], "the blade is in several parts"])
        row = row | {"flags": FLAG_SEPARATOR.join(flags)}
    cm_per_px = CM_PER_INCH / row.get("dpi", math.nan)
    for name, size in sizes.items():
        row[f"{name}_px"] = float(size) / zoom ** _SIZE_POWERS[name]
        row[_METRIC_COLUMNS[name]] = row[f"{name}_px"] * cm_per_px ** _SIZE_POWERS[name]
    if is_whole:
        row["vein_density_per_px"] = leaf.vein_density_per_px * zoom
        row["vein_density_per_cm"] = row["vein_density_per_px"] / cm_per_px
    return MeasuredLeaf(row, pixels, leaf_mask, leaf if is_whole else None)
