"""Export of a collection's prepared images, with a catalogue that leafkit can read again."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from leafkit._io import (
    PREPARED_MARKER,
    check_destination,
    list_recorded_files,
    stage_files,
    write_csv,
)
from leafkit._parallel import map_parallel
from leafkit.data.catalog import CatalogSource, load_catalog
from leafkit.errors import InputError
from leafkit.preprocessing.mask_files import assign_masks
from leafkit.preprocessing.prepared_files import save_prepared_leaf
from leafkit.study.contact_sheet import make_thumbnail, write_contact_sheet
from leafkit.study.images import ImageSettings, open_images

_OUTPUT_KIND = "prepared"
_CATALOG_NAME = "catalog.csv"
_CONTACT_SHEET_NAME = "contact_sheet.pdf"  # not an image format, so never read as a specimen
_MAX_STEM_LENGTH = 50


@dataclass(frozen=True)
class PreparedCollection:
    """The output of `prepare_collection`.

    Attributes
    ----------
    output_directory : Path
    catalog : DataFrame
        The content of `catalog.csv`. `path` is relative to `output_directory`, `original` is the
        source image, `flags` holds the quality flags, and `segmenter` names the segmenter used.
    left_out : DataFrame
        The `path` and `reason` of each image that was not written.
    """

    output_directory: Path
    catalog: pd.DataFrame
    left_out: pd.DataFrame

    def __str__(self) -> str:
        flagged_count = (self.catalog["flags"] != "").sum()
        return (
            f"Prepared {len(self.catalog):,} images in {self.output_directory}\n"
            f"Flagged, and kept: {flagged_count:,} (see {_CONTACT_SHEET_NAME} and catalog.csv)\n"
            f"Left out: {len(self.left_out):,}"
        ) + "".join(f"\n  {path}: {reason}" for path, reason in self.left_out.to_numpy())


def prepare_collection(
    catalog: CatalogSource,
    out: str | Path,
    *,
    resolution: int | None = None,
    leaves: str = "largest",
    segmenter: str | None = None,
    masks: str | Path | None = None,
    jobs: int = -1,
) -> PreparedCollection:
    """Write each prepared leaf as a PNG into `out`, with `catalog.csv` and `contact_sheet.pdf`.

    Parameters
    ----------
    catalog : DataFrame, str or Path
        A catalogue, or anything that `load_catalog` reads.
    out : str or Path
        A directory that is new, empty or the output of an earlier call, and holds no source
        image. Earlier output is replaced as a whole, unless one of its files was modified.
    resolution : int, optional
        The longer side of each image in pixels; by default as in `evaluate`.
    leaves, segmenter, masks
        As in `evaluate`.
    jobs : int
        The number of threads; -1 uses every core.

    Returns
    -------
    PreparedCollection

    Examples
    --------
    >>> import leafkit
    >>> catalog = leafkit.load_catalog("synthetic").head(2)
    >>> prepared = leafkit.prepare_collection(catalog, "prepared", resolution=64, jobs=1)
    >>> len(leafkit.load_catalog(prepared.output_directory / "catalog.csv"))
    2
    """
    catalog, out = assign_masks(load_catalog(catalog), masks), Path(out).expanduser().resolve()
    if any(Path(path).is_relative_to(out) for path in catalog["path"]):
        raise InputError(f"{out} holds the original images: choose a new output directory")
    has_files = any(path.is_file() and not path.name.startswith(".") for path in out.rglob("*"))
    if has_files and not (out / PREPARED_MARKER).exists():
        raise InputError(f"{out} is not empty: choose a new output directory")
    settings = ImageSettings(resolution, colour=True, leaves=leaves, segmenter=segmenter)
    settings = settings.resolve_defaults(catalog)

    def write_image(row: int) -> bytes:
        save_prepared_leaf(leaf := images.load_leaf(row), stage.directory / names[row])
        return make_thumbnail(leaf)

    with stage_files(out, kind=_OUTPUT_KIND, exclusive=True, index_name=_CATALOG_NAME) as stage:
        stage.obsolete = list_recorded_files(out / "images", _OUTPUT_KIND)
        destinations = {out / name for name in [*_make_image_names(catalog), _CONTACT_SHEET_NAME]}
        destinations |= stage.obsolete
        check_destination(out / _CATALOG_NAME, *sorted(destinations), kind=_OUTPUT_KIND)
        images = open_images(catalog, settings, jobs=jobs)
        names = _make_image_names(images.catalog)
        (stage.directory / "images").mkdir()
        (stage.directory / PREPARED_MARKER).touch()
        thumbnails = map_parallel(write_image, range(len(names)), jobs=jobs, label="writing")
        sources = ["mask file" if x.mask_path else settings.segmenter for x in images.leaves]
        # `mask` and `dpi` describe the source image, and are wrong for a cropped and resized copy.
        table = images.catalog.drop(columns=["content", "mask", "dpi"], errors="ignore")
        # An image that is prepared again keeps the original to which its `leaf_index` refers.
        originals = table.get("original", table["path"]).fillna(table["path"])
        table = table.assign(path=names, original=originals, segmenter=sources)
        write_csv(table, stage.directory / _CATALOG_NAME)
        write_contact_sheet(table, thumbnails, stage.directory / _CONTACT_SHEET_NAME)
    return PreparedCollection(out, table, images.left_out)


def make_unique_stems(paths: pd.Series, suffixes: list[str] | None = None) -> list[str]:
    """Make a portable file stem for each path, unique even on case-insensitive file systems.

    Parameters
    ----------
    paths : Series of str
    suffixes : list of str, optional
        Text to append to each stem.

    Returns
    -------
    list of str
        Repeated stems end in "~2", "~3" and so on.
    """
    counts: Counter[str] = Counter()
    stems = []
    for path, suffix in zip(paths, suffixes or [""] * len(paths), strict=True):
        stem = re.sub(r"[^\w\-. ]", "_", Path(path).stem)[:_MAX_STEM_LENGTH].strip(". ") or "leaf"
        stem = stem.removesuffix(suffix) + suffix
        counts[stem.casefold()] += 1
        stems.append(stem if (count := counts[stem.casefold()]) == 1 else f"{stem}~{count}")
    return stems


def _make_image_names(catalog: pd.DataFrame) -> list[str]:
    """Return "images/<stem>.png" for each row, with "_leaf<index>" for a leaf of a sheet."""
    indices = catalog.get("leaf_index", [None] * len(catalog))
    suffixes = ["" if pd.isna(index) else f"_leaf{int(index)}" for index in indices]
    return [f"images/{stem}.png" for stem in make_unique_stems(catalog["path"], suffixes)]
