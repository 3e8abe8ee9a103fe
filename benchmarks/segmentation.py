"""Segmentation of sheets, traced leaves, low-contrast composites and raw photographs.

python benchmarks/segmentation.py sheets|herbarium|photographs SEGMENTER OUTPUT_DIRECTORY
python benchmarks/segmentation.py traces|composites SEGMENTER

The first form writes contact sheets for inspection: blue outlines are unflagged, red ones flagged.
"""

import sys
import time
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from common import DATA
from composites import generate_composites
from PIL import Image

from leafkit.data.directories import list_images
from leafkit.data.images import decode_image
from leafkit.preprocessing.geometry import Viewport, compute_centroid, compute_iou, find_contours
from leafkit.preprocessing.normalization import to_rgb
from leafkit.preprocessing.overrides import Override
from leafkit.preprocessing.pipeline import plan_leaves

DECODE_SIDE = 1536
COMPOSITE_COUNT = 200


def draw_plans(image, plans, side, caption):
    """Return a square tile with each leaf's outline, and an arrow towards its apex."""
    viewport = Viewport.from_size(image.size).resize_to(side)
    pixels = viewport.sample_image(image)
    tile = np.full((side, side, 3), 200, np.uint8)
    tile[: len(pixels), : pixels.shape[1]] = to_rgb(pixels)
    for plan in plans:
        if (mask := plan.compute_mask(viewport, pixels)).any():
            colour = (255, 0, 0) if plan.flags else (0, 60, 255)
            cv2.drawContours(tile, find_contours(mask), -1, colour, 1 + side // 400)
            centre, angle = compute_centroid(mask), np.radians(plan.rotation)
            tip = centre + np.sqrt(mask.sum()) / 2 * np.array([np.sin(angle), -np.cos(angle)])
            cv2.arrowedLine(tile, centre.astype(int), tip.astype(int), (255, 255, 0), 1)
    return cv2.putText(tile, caption, (2, 14), cv2.FONT_HERSHEY_SIMPLEX, 0.45, (0, 0, 0))


def write_contact_sheets(paths, leaves, segmenter, prefix, side, columns, rows):
    """Segment `paths`, write their tiles in pages, and return each file's plans by name."""
    tiles, plans = [], {}
    for index, path in enumerate(map(Path, paths)):
        image = decode_image(path, DECODE_SIDE)
        plans[path.name] = plan_leaves(image, Override(), leaves=leaves, segmenter=segmenter)
        tiles.append(draw_plans(image, plans[path.name], side, str(index)))
    tiles += [np.zeros_like(tiles[0])] * (-len(tiles) % columns)
    strips = [np.hstack(tiles[start : start + columns]) for start in range(0, len(tiles), columns)]
    for start in range(0, len(strips), rows):
        Image.fromarray(np.vstack(strips[start : start + rows])).save(f"{prefix}_{start}.png")
    return plans


def count_sheet_leaves(segmenter, output_directory):
    expected = pd.read_csv(DATA / "sheets/expected.csv").set_index("file")["leaf_count"]
    paths = [DATA / "sheets" / name for name in expected.index]
    plans = write_contact_sheets(paths, "all", segmenter, f"{output_directory}/sheets", 400, 5, 3)
    for name, found in plans.items():
        flags = [flag.name for plan in found for flag in plan.flags]
        print(f"{name}: {len(found)} of {expected[name]} {flags}")


def draw_herbarium(segmenter, output_directory):
    paths, prefix = list_images(DATA / "herbarium"), f"{output_directory}/herbarium"
    for name, found in write_contact_sheets(paths, "all", segmenter, prefix, 900, 2, 2).items():
        print(f"{name}: {len(found)} outputs, {sum(not plan.flags for plan in found)} unflagged")


def draw_photographs(segmenter, output_directory):
    paths = [*list_images(DATA / name) for name in ("field", "slides", "cleared")]
    prefix = f"{output_directory}/photographs"
    plans = write_contact_sheets(paths, "largest", segmenter, prefix, 280, 7, 6)
    print(f"{len(plans)} images, {sum(bool(found[0].flags) for found in plans.values())} flagged")


def compute_full_mask(image, segmenter, *, petiole):
    (plan,) = plan_leaves(image, Override(), segmenter=segmenter)
    mask = plan.compute_mask(Viewport.from_size(image.size), np.asarray(image), petiole=petiole)
    return mask > 0, plan.flags


def score_traces(segmenter):
    for path in sorted((DATA / "traces").glob("*.jpg")):
        mask, _ = compute_full_mask(decode_image(path), segmenter, petiole=False)
        polygon = np.loadtxt(path.with_name(f"{path.stem}_blade.txt")).round().astype(np.int32)
        expected = cv2.fillPoly(np.zeros(mask.shape, np.uint8), [polygon], (1,)) > 0
        print(f"{path.name}: IoU {compute_iou(mask, expected):.3f}")


def score_composites(segmenter):
    rows, start = [], time.process_time()
    for kind, pixels, expected in generate_composites("test", COMPOSITE_COUNT):
        mask, flags = compute_full_mask(Image.fromarray(pixels), segmenter, petiole=True)
        is_right = compute_iou(mask, expected) > 0.9
        rows.append((kind, is_right, not is_right and not flags))
        if len(rows) % 20 == 0:
            table = pd.DataFrame(rows, columns=["background", "IoU above 0.9", "wrong, unflagged"])
            print(len(rows), table.groupby("background").mean().to_dict(), flush=True)
    print(f"{(time.process_time() - start) / len(rows):.1f} CPU seconds an image")


if __name__ == "__main__":
    {
        "sheets": count_sheet_leaves,
        "herbarium": draw_herbarium,
        "photographs": draw_photographs,
        "traces": score_traces,
        "composites": score_composites,
    }[sys.argv[1]](*sys.argv[2:])
