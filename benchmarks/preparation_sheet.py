"""Contact sheets of 100 random images of `leaves`, before and after preparation.

python benchmarks/preparation_sheet.py OUTPUT_DIRECTORY [seed]
"""

import sys
from pathlib import Path

from common import DATA

from leafkit import load_catalog
from leafkit.show.preprocessing import render_before_and_after
from leafkit.show.tiles import plot_tiles

seed = int(sys.argv[2]) if len(sys.argv) > 2 else 2028
paths = load_catalog(DATA / "leaves")["path"].sample(100, random_state=seed).tolist()
for start in range(0, 100, 25):
    sheet = plot_tiles(render_before_and_after(paths[start : start + 25]), 10, width=18)
    sheet.savefig(Path(sys.argv[1], f"sheet_{start}.png"), dpi=100)
