"""Accuracy of segmentation and rotation on synthetic leaves on cluttered slides.

python benchmarks/preparation_slides.py [number of slides] [first seed]
"""

import sys

import numpy as np
import pandas as pd
from PIL import Image

from leafkit.data.synthetic import make_synthetic_catalog
from leafkit.data.synthetic.slides import STYLES, draw_slide
from leafkit.preprocessing.geometry import Viewport
from leafkit.preprocessing.orientation import compute_angle_difference
from leafkit.preprocessing.overrides import Override
from leafkit.preprocessing.pipeline import plan_preparation


def score_preparation(slide):
    """Return the mask's intersection over union, and the rotation error in degrees."""
    image = Image.fromarray(slide.image)
    plan = plan_preparation(image, Override())
    mask = plan.compute_mask(Viewport.from_size(image.size), slide.image, petiole=True) > 0
    iou = (mask & slide.mask).sum() / (mask | slide.mask).sum()
    return float(iou), float(compute_angle_difference(plan.rotation, slide.rotation))


slide_count = int(sys.argv[1]) if len(sys.argv) > 1 else 200
first_seed = int(sys.argv[2]) if len(sys.argv) > 2 else 1000
paths = np.random.default_rng(first_seed).choice(make_synthetic_catalog().path, slide_count)
for petiole in (True, False):
    rows = []
    for seed, path in enumerate(paths, first_seed):
        style = list(STYLES)[seed % len(STYLES)]
        slide = draw_slide(path, seed, style=style, petiole=petiole)
        rows.append((style, *score_preparation(slide)))
    table = pd.DataFrame(rows, columns=["style", "iou", "degrees"])
    summary = pd.concat([table, table.assign(style="all")]).groupby("style", sort=False)
    print(f"\n{slide_count} synthetic leaves {'with' if petiole else 'without'} a petiole")
    print(
        summary.agg(
            mean_iou=("iou", "mean"),
            lowest_iou=("iou", "min"),
            iou_over_95=("iou", lambda iou: (iou >= 0.95).mean()),
            within_10_degrees=("degrees", lambda degrees: (degrees <= 10).mean()),
        ).round(3)
    )
