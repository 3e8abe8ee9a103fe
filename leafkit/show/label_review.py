"""The page on which an expert reviews doubtful labels, and saves a corrected catalogue."""

import os
import secrets
from pathlib import Path

import numpy as np

from leafkit._io import escape_formula, stage_files, write_csv
from leafkit.data.images import encode_jpeg, resize_to_fit
from leafkit.show.tiles import TEMPLATES, encode_data_uri
from leafkit.study.label_review import LabelReview

FILE_NAMES = ("check_labels.csv", "check_labels.html")
OUTPUT_KIND = "check"
MAX_REVIEWED = 200  # images on the page
_THUMBNAIL_SIDE = 160
_COLUMNS = ["path", "leaf_index", "specimen", "collection"]
_RANKS = ["species", "genus", "family", "order", "label", "lineage"]


def write_label_review(review: LabelReview, output_directory: str | Path) -> None:
    """Write `check_labels.csv`, and the self-contained page `check_labels.html`.

    Parameters
    ----------
    review : LabelReview
    output_directory : str or Path
    """
    table, images = review.table, review.images
    root = Path(os.path.commonpath([Path(path).parent for path in review.catalog["path"]]))

    def get_relative_path(path: str) -> str:
        return Path(path).relative_to(root).as_posix()

    def describe_image(row: int) -> dict[str, str]:
        leaf = images.load_leaf(row)
        image = resize_to_fit(leaf.grey if leaf.colour is None else leaf.colour, _THUMBNAIL_SIDE)
        name, label = get_relative_path(table.loc[row, "path"]), table.loc[row, "label"]
        return {"name": name, "label": label, "uri": encode_data_uri(encode_jpeg(image))}

    def format_row(path: str, leaf_index: str, specimen: str, *names: str) -> list[object]:
        specimen = "" if specimen == path else specimen  # the default, which is an absolute path
        return list(map(escape_formula, [get_relative_path(path), leaf_index, specimen, *names]))

    # Scored rows come first, so that their positions are those of `images`.
    is_unscored = ~review.catalog["path"].isin(images.catalog["path"])
    rows = [
        format_row(*row)
        for catalog in (images.catalog, review.catalog[is_unscored])
        for row in catalog.reindex(columns=_COLUMNS + _RANKS).astype("string").fillna("").to_numpy()
    ]
    entries = [
        {"row": row, "suggestion": suggestion, "margin": margin, **describe_image(row)}
        | {"neighbours": [describe_image(other) for other in review.neighbours[row]]}
        for row, suggestion, margin in table[["suggestion", "margin"]]
        .query("margin > 0")
        .head(MAX_REVIEWED)
        .itertuples()
    ]
    coordinates = table[["x", "y"]] - table[["x", "y"]].min()
    page = TEMPLATES.get_template("label_review.html").render(
        entries=entries,
        points=table.assign(**100 * coordinates / np.max(coordinates)).itertuples(),
        classes=sorted(table["label"].unique()),
        catalog={"header": _COLUMNS + _RANKS, "rows": rows, "ranks": _RANKS, "rank": review.rank},
        directory_name=root.name,
        nonce=secrets.token_hex(),
    )
    with stage_files(output_directory, kind=OUTPUT_KIND) as stage:
        write_csv(table.reset_index(drop=True), stage.directory / FILE_NAMES[0])
        (stage.directory / FILE_NAMES[1]).write_text(page, "utf-8", "replace")
