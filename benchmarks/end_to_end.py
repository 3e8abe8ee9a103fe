"""One cold split of 500 synthetic leaves at 1,024 px, from JPEG files to accuracy.

OPENBLAS_CORETYPE=Haswell python benchmarks/end_to_end.py

Each run is a new process with an empty cache. The baseline cannot prepare images, so the
comparison is without preparation.
"""

import tempfile
from pathlib import Path

import numpy as np
from baseline import compute_sift
from common import time_command
from PIL import Image

from leafkit import dense_sift, load_catalog, read_image
from leafkit.data.synthetic import draw_leaf
from leafkit.study.subsets import well_sampled

with tempfile.TemporaryDirectory() as temporary_directory:
    directory = Path(temporary_directory)
    table = well_sampled(load_catalog("synthetic:700"), min_images=40).sample(500, random_state=0)
    paths = [directory / f"{index}.jpg" for index in range(len(table))]
    for leaf, path in zip(table["path"], paths, strict=True):
        Image.fromarray(draw_leaf(leaf, 1024).grey).save(path, quality=92)
    splits = np.where(table.groupby("family").cumcount() % 2, "test", "train")
    table[["family"]].assign(path=paths, split=splits).to_csv(
        csv := directory / "t.csv", index=False
    )
    np.testing.assert_allclose(
        compute_sift(paths[0])[0], dense_sift(read_image(paths[0]))[0], atol=1e-4
    )

    command = ["-m", "leafkit", "evaluate", csv, "--repeats", 1, "--resolution", 1024]
    time_command(
        *command, "--resolution", 64, "-p", "n_batches", 1, cache=directory / "0"
    )  # compiles
    print(
        "two jobs  ",
        time_command(*command, "--no-prepare", "--jobs", 2, cache=directory / "1"),
        flush=True,
    )
    print(
        "warm cache",
        time_command(*command, "--no-prepare", "--jobs", 2, cache=directory / "1"),
        flush=True,
    )
    print(
        "one job   ",
        time_command(*command, "--no-prepare", "--jobs", 1, cache=directory / "2"),
        flush=True,
    )
    print("prepared  ", time_command(*command, "--jobs", 2, cache=directory / "3"), flush=True)
    print("baseline  ", time_command(Path(__file__).with_name("baseline.py"), csv, cache=directory))
    for jobs in (2, 1):
        options = ["--no-prepare", "--repeats", 4, "--jobs", jobs]
        print(
            f"4 splits, {jobs}",
            time_command(*command, *options, cache=directory / f"4-{jobs}"),
            flush=True,
        )
