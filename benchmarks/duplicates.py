"""Error rates and speed of duplicate detection. Usage: duplicates.py errors|groups|speed [COUNT]"""

import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import DATA
from PIL import Image, ImageOps

from leafkit.data.images import compute_fingerprint, decode_image
from leafkit.preprocessing.loading import load_leaf
from leafkit.study.duplicates import find_duplicate_groups
from leafkit.study.images import ImageSet, ImageSettings, StoredLeaf

COPIES_PER_KIND = 25  # in each collection
THUMBNAIL_COUNT, THUMBNAIL_SIZE = int(sys.argv[2]) if sys.argv[2:] else 30_000, 128
rng = np.random.default_rng(0)


def build_image_set(paths):
    """Fingerprint the files without preparing them, which duplicate detection does not need."""
    settings = ImageSettings(resolution=64, prepare=False)
    leaves = [StoredLeaf(str(path), compute_fingerprint(path), settings) for path in paths]
    return ImageSet(pd.DataFrame({"path": paths}), leaves, pd.DataFrame())


def list_directory(name):
    paths = sorted((DATA / name).glob("*/*"))
    classes = [path.parent.name for path in paths]
    return pd.DataFrame({"path": paths, "species": classes, "family": classes, "collection": name})


def list_leaves():
    table = pd.read_csv(DATA / "leaves" / "catalog.csv")
    table["path"] = [DATA / "leaves" / path for path in table["path"]]
    return pd.concat([table, list_directory("swedish")], ignore_index=True)


def write_copy(source, kind, stem):
    image, quality, angle = decode_image(source), 90, rng.uniform(5, 355)
    match kind:
        case "recompressed":
            quality = 50
        case "half size":
            image = image.resize((image.width // 2, image.height // 2), Image.Resampling.LANCZOS)
        case "right angle":
            image = image.rotate(90 * rng.integers(1, 4), expand=True)
        case "any angle":
            image = image.rotate(angle, Image.Resampling.BICUBIC, expand=True, fillcolor="white")
        case "mirrored":
            image = ImageOps.mirror(image)
        case "grey":
            image = image.convert("L")
        case "prepared":
            image = Image.fromarray(load_leaf(source, resolution=256).grey)
    image.save(path := stem.with_suffix(".png" if kind == "prepared" else ".jpg"), quality=quality)
    return path


def report_errors(directory):
    """Count missed copies in the species that were not used to choose the thresholds."""
    table = list_leaves()
    table = table[table["species"].isin(sorted(set(table["species"]))[1::2])].reset_index()
    kinds = [
        "recompressed",
        "half size",
        "right angle",
        "any angle",
        "mirrored",
        "grey",
        "prepared",
    ]
    results = []
    for kind in kinds:  # one kind a run, so that no copy is found by way of another
        sources = table.groupby("collection").sample(COPIES_PER_KIND, random_state=rng)
        copies = [
            write_copy(path, kind, directory / str(row)) for row, path in sources["path"].items()
        ]
        groups = find_duplicate_groups(build_image_set([*table["path"], *copies]))
        results.append(
            sources.assign(kind=kind, missed=groups[sources.index] != groups[len(table) :])
        )
    print(f"Missed copies, of {COPIES_PER_KIND}, among {len(table):,} originals")
    print(pd.concat(results).pivot_table("missed", "kind", "collection", "sum").loc[kinds])
    report_merges(table)


def report_merges(table):
    """Count the originals that share a group. Which of them are true copies needs inspection."""
    table = table.assign(group=find_duplicate_groups(build_image_set(table["path"].tolist())))
    for name, rows in table.groupby("collection"):
        merged = rows[table["group"].duplicated(keep=False)[rows.index]].groupby("group")
        sizes, spans = merged.size(), (merged[["species", "family"]].nunique() > 1).sum()
        print(
            f"{name}: {len(rows):,} images, {len(sizes)} groups of {sizes.sum()} images and "
            f"{(sizes * (sizes - 1) // 2).sum()} pairs; {spans['species']} span species or "
            f"classes, {spans['family']} families"
        )
    return table


def report_groups(_):
    report_merges(list_leaves())
    report_merges(list_directory("scenes"))


def report_speed(directory):
    """Time thumbnails of real leaves, each at several aspect ratios to make distinct images."""
    sources, paths = list_leaves()["path"].sample(frac=1, random_state=0)[:THUMBNAIL_COUNT], []
    repeat_count = -(-THUMBNAIL_COUNT // len(sources))
    for source in sources:
        image = decode_image(source, THUMBNAIL_SIZE)
        image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
        for repeat in range(min(repeat_count, THUMBNAIL_COUNT - len(paths))):
            factors = np.minimum(1, 1.12 ** (np.array([1, -1]) * (repeat - repeat_count // 2)))
            size = np.maximum(1, np.round(factors * image.size)).astype(int).tolist()
            paths.append(directory / f"{len(paths)}.jpg")
            image.resize(size).save(paths[-1], quality=90)
    images = build_image_set(paths)
    for cache_state in ("cold", "warm"):
        wall, cpu = time.perf_counter(), time.process_time()
        group_count = find_duplicate_groups(images, jobs=2).max() + 1
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        print(f"{cache_state}: {wall:.1f} s, {cpu:.1f} s of CPU, {group_count:,} groups")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["LEAFKIT_CACHE"] = str(Path(temporary_directory) / "cache")
        reports = {"errors": report_errors, "groups": report_groups, "speed": report_speed}
        reports[sys.argv[1]](Path(temporary_directory))
