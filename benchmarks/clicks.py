"""CPU time of the review widget's click correction, with SAM and with GrabCut.

python benchmarks/clicks.py [IMAGE]    (by default a synthetic slide)
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from leafkit import load_catalog
from leafkit.data.synthetic.slides import draw_slide
from leafkit.preprocessing.detection import resolve_segmenter
from leafkit.show import ReviewWidget

OFFSETS = [(0, 0), (0.01, 0), (0, 0.01), (-0.01, 0), (0, -0.01), (0.01, 0.01)]


def measure_clicks(path, segmenter):
    widget = ReviewWidget(load_catalog(path), segmenter=segmenter)
    height, width = widget._masks[0].shape
    y, x = np.argwhere(widget._masks[0]).mean(axis=0) / (height, width)
    redraw_times, durations = [], []
    widget.canvas.observe(lambda _: redraw_times.append(time.process_time()), "uri")
    for dx, dy in OFFSETS:
        redraw_times.clear()
        start = time.process_time()
        widget.canvas._handle_custom_msg({"x": x + dx, "y": y + dy}, [])
        durations.append((redraw_times[0] - start, time.process_time() - start))
    mask_seconds, preview_seconds = np.median(durations[1:], axis=0)
    print(
        f"{segmenter}: first click {durations[0][0]:.2f} s; later clicks (median): "
        f"mask {mask_seconds:.2f} s, prepared leaf {preview_seconds:.2f} s"
    )


with tempfile.TemporaryDirectory() as directory:
    path = Path(sys.argv[1]) if sys.argv[1:] else Path(directory, "slide.jpg")
    if not sys.argv[1:]:
        slide = draw_slide(load_catalog("synthetic")["path"][0], 0)
        Image.fromarray(slide.image).resize((3200, 2400)).save(path)
    for segmenter in dict.fromkeys(("classical", resolve_segmenter(None))):
        measure_clicks(path, segmenter)
