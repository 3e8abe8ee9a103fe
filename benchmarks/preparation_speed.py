"""Reading and preparing a 12-megapixel JPEG, against Pillow's time to decode it in full.

python benchmarks/preparation_speed.py [--cpu]

Both run on one core. With --cpu, processor time replaces wall-clock time, for a busy machine.
"""

import sys
import tempfile
import time
import timeit
from pathlib import Path

import cv2
from common import DATA
from PIL import Image

from leafkit import load_leaf
from leafkit.data.synthetic import make_synthetic_catalog
from leafkit.data.synthetic.slides import draw_slide

cv2.setNumThreads(1)
clock = time.process_time if "--cpu" in sys.argv else time.perf_counter
paths = make_synthetic_catalog().path
images = {
    "synthetic stained slide": Image.fromarray(draw_slide(paths[0], 0, width=4000).image),
    "synthetic x-ray, grey": Image.fromarray(draw_slide(paths[9], 4, width=4000).image[..., 1]),
}
if (photograph := DATA / "slides" / "platanus_acerifolia_ny1131-01-4.jpg").exists():
    images["enlarged photograph"] = Image.open(photograph).resize((4000, 3000))

with tempfile.TemporaryDirectory() as directory:
    path = Path(directory) / "leaf.jpg"
    for name, image in images.items():
        image.save(path, quality=92)
        calls = [lambda: Image.open(path).load()]
        calls += [lambda side=side: load_leaf(path, resolution=side) for side in (320, 512, 1024)]
        decoding, *times = (min(timeit.repeat(c, timer=clock, number=1, repeat=7)) for c in calls)
        ratios = ", ".join(f"{seconds / decoding:.2f}" for seconds in times)
        print(
            f"{name} ({path.stat().st_size / 1e6:.1f} MB): Pillow {1000 * decoding:.0f} ms; "
            f"at 320, 512 and 1,024 px, {ratios} times that"
        )
