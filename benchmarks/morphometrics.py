"""Measure the errors that docs/measurements.md reports.

Usage: python benchmarks/morphometrics.py [SECTION ...], with the names in SECTIONS
"""

import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import pandas as pd
from common import DATA
from PIL import Image, ImageOps
from scipy import ndimage, signal
from skimage.morphology import skeletonize

from leafkit.data.synthetic import drawing, make_synthetic_catalog, outline, taxa
from leafkit.data.synthetic.slides import draw_sheet
from leafkit.features.morphometrics import Structure, label_structures, measure_leaf
from leafkit.study.measurement import measure_leaves

SECTIONS = ("sheets", "synthetic", "traces", "margins", "invariance", "resolution")
SIZE_POWERS = {"area_px": 2, "perimeter_px": 1, "length_px": 1, "width_px": 1}


def record_calls(name: str, calls: dict):
    """Patch a function of the leaf generator so that `calls[name]` lists its calls."""
    function = getattr(drawing, name)

    def wrapper(*args):
        calls.setdefault(name, []).append((args, result := function(*args)))
        return result

    return mock.patch.object(drawing, name, wrapper)


def draw_with_truth(path: str, size: int = 1024) -> tuple[drawing.Drawing, dict]:
    """Draw a synthetic leaf and derive its characters from the generator's own curves."""
    calls = {}
    with (
        record_calls("make_margin", calls),
        record_calls("make_major_veins", calls),
        record_calls("grow_minor_veins", calls),
        record_calls("paint_strokes", calls),
    ):
        leaf = drawing.draw_leaf(path, size)
    (blades, traits, _), flat_margin = calls["make_margin"][0]
    (margin, major, *_), minor = calls["grow_minor_veins"][0]
    *_, scale, origin = calls["paint_strokes"][0][0]

    def to_pixels(points):
        points = (points - origin).conj() * scale - 0.5 - 0.5j
        return np.stack([points.real, points.imag], axis=-1)

    def draw_lines(lines, zoom=1):
        canvas = np.zeros(np.multiply(leaf.mask.shape, zoom), np.uint8)
        lines = [np.rint(zoom * to_pixels(line)).astype(np.int32) for line in lines]
        return cv2.polylines(canvas, lines, False, 1) > 0

    # A tooth is a peak of the difference from the same margin drawn without teeth.
    rng = taxa.make_rng(*taxa.Specimen.from_path(path))
    rng.normal(size=2)  # bend and asymmetry
    relief = abs(flat_margin - outline.make_margin(blades, traits._replace(teeth=0), rng)) * scale
    peaks = signal.find_peaks(relief, prominence=1)[0]
    apices = to_pixels(margin[peaks])
    apices = apices[ndimage.maximum_filter(leaf.mask, 5)[*np.rint(apices).astype(int).T[::-1]]]

    lines = [line for vein in major[:-1] for line in vein.points]  # the last is the rim
    vein_length = sum(abs(np.diff(line)).sum() for line in lines)
    vein_length += abs(minor["end"] - minor["start"]).sum()
    blade_area = cv2.contourArea(to_pixels(margin).astype(np.float32))
    network = draw_lines([*lines, margin, *np.c_[minor["start"], minor["end"]]], zoom=3)
    areoles = cv2.connectedComponentsWithStats((~network).view(np.uint8), connectivity=4)[2]
    areole_count = (areoles[2:, cv2.CC_STAT_AREA] >= 9).sum()  # at least 1 px
    all_veins = draw_lines([*lines, *np.c_[minor["start"], minor["end"]]])
    areole_depth = cv2.distanceTransform((leaf.mask & ~all_veins).view(np.uint8), cv2.DIST_L2, 5)

    central_veins = calls["make_major_veins"][len(blades) // 2][1][0]
    first = sum(len(result[0]) for _, result in calls["make_major_veins"][: len(blades) // 2])
    central = major[first : first + len(central_veins)]
    midvein = central[0].points[0]
    angles = []
    for line in np.concatenate([central[1].points, central[1 + len(central) // 2].points]):
        offsets = abs(line[:, None] - np.interp(np.arange(0, 99, 0.1), range(100), midvein))
        offsets = np.maximum.accumulate(offsets.min(axis=1))
        near, far = np.interp(np.array([0.1, 0.5]) * offsets[-1], offsets, line)
        tangent = np.gradient(midvein)[abs(midvein - line[0]).argmin()]
        angles.append(abs(np.angle((far - near) / tangent, deg=True)))
    halves = np.split(margin, [len(margin) // 2])
    areas = [
        cv2.contourArea(to_pixels(np.r_[half, closure]).astype(np.float32))
        for half, closure in zip(halves, (midvein[::-1], midvein), strict=True)
    ]
    acrodromous = traits.basal_veins > 0.86 and not blades[0].lobes
    return leaf, {
        "toothed": len(apices) > 0,
        "tooth_count": len(apices),
        "tooth_height_px": np.median(relief[peaks]) if len(peaks) else np.nan,
        "tooth_spacing_px": np.median(abs(np.diff(margin[peaks]))) * scale
        if len(peaks)
        else np.nan,
        "lobe_count": 2 * len(blades[0].lobes) - 1
        if blades[0].lobes
        else len(blades) * (len(blades) > 1),
        "asymmetry": abs(areas[0] - areas[1]) / sum(areas),
        "vein_framework": "palmate" if len(blades) > 1 or acrodromous else "pinnate",
        "secondary_count": len(angles),
        "secondary_angle": np.median(angles),
        "vein_density_per_px": vein_length * scale / blade_area,
        "areole_area_px": blade_area / areole_count,
        "major_mask": draw_lines(lines) & leaf.mask,
        "midvein": to_pixels(midvein[10:90:4]),
        "secondary_midpoints": to_pixels(central[1].points[:, 10]),
        "finer_midpoints": to_pixels(((minor["start"] + minor["end"]) / 2)[::100]),
        "areole_centres": np.argwhere(areole_depth >= 4)[::20, ::-1],
        "tooth_apices": apices,
    }


def load_trace(index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a grapevine scan, its traced blade and its traced veins' skeleton, apex up."""
    grey = cv2.imread(str(DATA / f"traces/grape{index}.jpg"), cv2.IMREAD_GRAYSCALE)
    blade, veins = (
        cv2.fillPoly(np.zeros_like(grey), [np.loadtxt(path).round().astype(np.int32)], 1)
        for path in (DATA / f"traces/grape{index}_{name}.txt" for name in ("blade", "veins"))
    )
    x, y, width, height = cv2.boundingRect(blade)
    grey, blade, veins = (
        image[y - 20 : y + height + 20, x - 20 : x + width + 20][::-1, ::-1].copy()
        for image in (grey, blade, veins)
    )
    return grey, blade > 0, skeletonize(veins > 0)


def score_major_veins(measured, expected: np.ndarray) -> tuple[float, float, float]:
    """Return precision, recall and F1 of the centre lines, within 0.5% of the leaf's length."""
    found = measured.geometry.primary_mask | measured.geometry.secondary_mask
    if not found.any():
        return 0, 0, 0
    precision, recall = (
        np.mean(
            cv2.distanceTransform((~target).view(np.uint8), cv2.DIST_L2, 0)[source]
            <= 0.005 * measured.length_px
        )
        for source, target in ((found, expected), (expected, found))
    )
    return precision, recall, 2 * precision * recall / (precision + recall)


def print_errors(measured: pd.DataFrame, expected: pd.DataFrame, columns: dict[str, float]) -> None:
    """Print each column's relative error and the share within its tolerance, where expected > 0."""
    for column, tolerance in columns.items():
        is_defined = expected[column].astype(float) > 0
        error = (measured[column].astype(float) / expected[column].astype(float) - 1)[is_defined]
        print(
            f"  {column}: {(error.abs() <= tolerance + 1e-9).sum()} of {len(error)} within "
            f"{tolerance:.0%}, {error.isna().sum()} empty; median error {error.median():+.1%}, "
            f"median absolute {error.abs().median():.1%}, maximum {error.abs().max():.1%}"
        )


def list_synthetic_paths() -> list[str]:
    """Return the 100 test leaves. The thresholds were tuned on seed 1."""
    return make_synthetic_catalog(400, seed=2).path[::4].tolist()


def report_synthetic() -> None:
    """Compare with the drawn values."""
    paths = list_synthetic_paths()
    rows, truths, hits = [], [], {}
    for path in paths:
        leaf, truth = draw_with_truth(path)
        start = time.process_time()
        result = measure_leaf(leaf.grey, leaf.mask)
        seconds = time.process_time() - start
        f1 = score_major_veins(result, truth.pop("major_mask"))[2]
        for name, structure in (
            ("tooth_apices", Structure.TOOTH_APEX),
            ("midvein", Structure.PRIMARY_VEIN),
            ("secondary_midpoints", Structure.SECONDARY_VEIN),
            ("finer_midpoints", Structure.FINER_VEIN),
            ("areole_centres", Structure.AREOLE),
        ):
            patch_size = 8 if structure in (Structure.FINER_VEIN, Structure.AREOLE) else 16
            labels = label_structures(result, truth.pop(name), patch_size)
            hits.setdefault(name, []).extend(label is structure for label in labels)
        rows.append(vars(result) | {"geometry": None, "seconds": seconds, "f1": f1})
        truths.append(truth)
    measured, expected = pd.DataFrame(rows), pd.DataFrame(truths)
    print(f"{len(paths)} synthetic leaves at 1,024 px")
    columns = ["tooth_count", "tooth_height_px", "tooth_spacing_px", "secondary_count"]
    print_errors(
        measured, expected, dict.fromkeys([*columns, "vein_density_per_px", "areole_area_px"], 0.1)
    )
    for column in ("toothed", "vein_framework", "lobe_count"):
        pairs = pd.DataFrame({"drawn": expected[column], "measured": measured[column].map(str)})
        print(f"  {column}, (drawn, measured):", pairs.value_counts().sort_index().to_dict())
    for column in ("secondary_angle", "asymmetry"):
        error = (measured[column] - expected[column]).abs()
        print(f"  {column}: absolute error {error.median():.3f}, 90% {error.quantile(0.9):.3f}")
    print("  labels:", {name: f"{np.mean(values):.0%}" for name, values in hits.items()})
    print(f"  major veins: median F1 {measured.f1.median():.2f}")
    print("  CPU seconds:", measured.seconds.quantile([0.5, 0.9, 1]).round(3).to_dict())


def report_traces() -> None:
    """Compare with the traced veins. The thresholds were tuned on grape0 alone."""
    for index in range(3):
        grey, blade, expected = load_trace(index)
        result = measure_leaf(grey, blade)
        scores = "precision {:.2f}, recall {:.2f}, F1 {:.2f}"
        print(f"grape{index}:", scores.format(*score_major_veins(result, expected)), end=", ")
        print(result.vein_framework)


def measure_files(paths: list[Path], leaves: str = "largest") -> pd.DataFrame:
    """Return the table of `measure_leaves`, with the classical segmenter on one core."""
    catalog = pd.DataFrame({"path": map(str, paths)})
    return measure_leaves(catalog, leaves=leaves, segmenter="classical", jobs=1)


def measure_images(images: list[Image.Image], leaves: str = "largest") -> pd.DataFrame:
    """Return the table of `measure_files` for images in memory."""
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"{index}.bmp") for index in range(len(images))]
        for image, path in zip(images, paths, strict=True):
            image.save(path)
        return measure_files(paths, leaves)


def report_sheets() -> None:
    """Compare areas with ImageJ's published values, and with the masks of synthetic sheets."""
    sheets = pd.read_csv(DATA / "sheets/expected.csv").dropna()
    table = measure_files([DATA / "sheets" / name for name in sheets.file], "all")
    expected = np.sort([float(area) for cell in sheets.areas_cm2 for area in cell.split("|")])
    for column in ("area_cm2", "area_with_petiole_cm2"):
        areas = table.sort_values("area_with_petiole_cm2")[column].to_numpy()
        print(f"{column} against ImageJ, %:", (100 * (areas / expected - 1)).round(2))
    drawn = [draw_sheet(6, seed) for seed in range(3)]
    table = measure_images([Image.fromarray(sheet.image) for sheet in drawn], "all")
    areas = pd.DataFrame({"area_with_petiole_px": [m.sum() for x in drawn for m in x.masks]})
    print_errors(table, areas, {"area_with_petiole_px": 0.02})


def report_margins(leaf_count: int = 5) -> None:
    """Compare `toothed` with the model-labelled margins, by the majority of non-empty cells."""
    catalog = pd.read_csv(DATA / "leaves/catalog.csv")
    margins = pd.read_csv(Path(__file__).with_name("morphometrics_margins.csv"))
    margins = margins[margins.split == "test"].copy()
    for index, row in margins.iterrows():
        selected = catalog[
            (catalog.collection == row.collection) & (catalog.species == row.species)
        ]
        paths = [DATA / "leaves" / path for path in selected.path]
        paths = paths or sorted((DATA / "swedish" / row["class"]).iterdir())
        correct = measure_files(paths[:leaf_count]).toothed == row.toothed
        margins.loc[index, ["right", "wrong"]] = correct.sum(), (~correct).sum()
    margins["verdict"] = np.select(
        [margins.right > margins.wrong, margins.wrong > 0], ["right", "wrong"], "empty"
    )
    print(f"toothed: {margins.right.sum():.0f} leaves right, {margins.wrong.sum():.0f} wrong")
    print(pd.crosstab(margins.collection, margins.verdict, margins=True))
    print(margins[margins.verdict == "wrong"].to_string())


def report_invariance() -> None:
    """Compare transformed scans with their originals: two leaves of each Swedish species."""
    variants = {}
    for directory in sorted((DATA / "swedish").iterdir()):
        for path in sorted(directory.iterdir())[10:12]:
            scan = Image.open(path).convert("RGB")
            background = tuple(np.median(np.asarray(scan)[0], axis=0).astype(int).tolist())
            image = Image.new("RGB", (1000, 1000), background)  # large enough for any rotation
            image.paste(scan, ((1000 - scan.width) // 2, (1000 - scan.height) // 2))
            for name, variant in (
                ("original", image),
                ("rotated", image.rotate(37, Image.Resampling.BICUBIC, fillcolor=background)),
                ("mirrored", ImageOps.mirror(image)),
                ("half resolution", image.reduce(2)),
            ):
                variants.setdefault(name, []).append(variant)
    original = measure_images(variants.pop("original"))
    counts = dict.fromkeys(["tooth_count", "lobe_count", "secondary_angle"], 0.1)
    for name, images in variants.items():
        variant = measure_images(images)
        for column, power in SIZE_POWERS.items():
            variant[column] *= (1000 / images[0].width) ** power
        print(f"{name}: same toothed for {(variant.toothed == original.toothed).sum()} leaves")
        print_errors(variant, original, dict.fromkeys(SIZE_POWERS, 0.01) | counts)


def report_resolution() -> None:
    """Compare toothed synthetic leaves at 512 px with the same leaves at 1,024 px."""
    rows = {1024: [], 512: []}
    for path in list_synthetic_paths():
        if taxa.sample_traits(taxa.Specimen.from_path(path)).teeth > 0.55:
            for size, size_rows in rows.items():
                leaf = drawing.draw_leaf(path, size)
                size_rows.append(vars(measure_leaf(leaf.grey, leaf.mask)) | {"geometry": None})
    print("synthetic leaves at half resolution")
    counts = dict.fromkeys(["tooth_count", "secondary_count"], 0.1)
    print_errors(pd.DataFrame(rows[512]), pd.DataFrame(rows[1024]), counts)


if __name__ == "__main__":
    cv2.setNumThreads(1)
    for section in sys.argv[1:] or SECTIONS:
        globals()[f"report_{section}"]()
