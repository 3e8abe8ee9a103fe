"""Catalogues, taxonomy, and reading, preparing and downloading images."""

lazy from leafkit.data.catalog import load_catalog
lazy from leafkit.data.downloads import (
    fetch,
    fetch_fifteen_scene,
    fetch_mit_indoor,
    fetch_uci_leaf,
    fetch_wilf2021,
)
lazy from leafkit.data.images import decode_image, read_image, resize_to_fit
lazy from leafkit.data.notes import catalog_notes
lazy from leafkit.data.synthetic.slides import draw_sheet, write_practice_collection

__all__ = [
    "catalog_notes", "decode_image", "draw_sheet", "fetch", "fetch_fifteen_scene",
    "fetch_mit_indoor", "fetch_uci_leaf", "fetch_wilf2021", "load_catalog", "read_image",
    "resize_to_fit", "write_practice_collection",
]  # fmt: skip
