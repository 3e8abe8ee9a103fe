"""Image preparation: segmentation, petiole removal, orientation and contrast normalisation."""

lazy from leafkit.preprocessing.background import compute_background_distance
lazy from leafkit.preprocessing.detection import resolve_segmenter
lazy from leafkit.preprocessing.fragments import tear_leaf
lazy from leafkit.preprocessing.geometry import Viewport, compute_hull, erode_mask
lazy from leafkit.preprocessing.loading import get_leaf_mask, load_leaf, load_leaves, locate_leaves
lazy from leafkit.preprocessing.normalization import composite_on_white, stretch_contrast, to_grey
lazy from leafkit.preprocessing.orientation import orient_leaf
lazy from leafkit.preprocessing.overrides import (
    Override,
    clear_override,
    get_override,
    set_override,
)
lazy from leafkit.preprocessing.pipeline import Leaf
lazy from leafkit.preprocessing.quality_flags import QualityFlag
lazy from leafkit.preprocessing.segmentation import Segmentation, segment_leaf

__all__ = [
    "Leaf", "Override", "QualityFlag", "Segmentation", "Viewport", "clear_override",
    "composite_on_white", "compute_background_distance", "compute_hull", "erode_mask",
    "get_leaf_mask", "get_override", "load_leaf", "load_leaves", "locate_leaves", "orient_leaf",
    "resolve_segmenter", "segment_leaf", "set_override", "stretch_contrast", "tear_leaf", "to_grey",
]  # fmt: skip
