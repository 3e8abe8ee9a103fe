"""Algorithms on arrays. Nothing here knows of files, taxa or plots."""

lazy from leafkit.features.differences import DifferenceModel, sample_toy_points
lazy from leafkit.features.morphometrics import (
    LeafMeasurements,
    Structure,
    compute_character_vector,
    label_structures,
    measure_leaf,
)
lazy from leafkit.features.pooling import pool_maxima
lazy from leafkit.features.shape_context import (
    compute_inner_paths,
    compute_shape_context,
    draw_outline,
    match_shapes,
    sample_outline_points,
)
lazy from leafkit.features.sift import dense_sift
lazy from leafkit.features.sparse_coding import learn_codebook, sparse_encode

__all__ = [
    "DifferenceModel", "LeafMeasurements", "Structure", "compute_character_vector",
    "compute_inner_paths", "compute_shape_context", "dense_sift", "draw_outline",
    "label_structures", "learn_codebook", "match_shapes", "measure_leaf", "pool_maxima",
    "sample_outline_points", "sample_toy_points", "sparse_encode",
]  # fmt: skip
