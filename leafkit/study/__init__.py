"""Subsets, splits, evaluation and the cache."""

lazy from leafkit.study.atlas import (
    crop_motifs,
    crop_top_patches,
    find_motifs,
    find_top_patches,
    label_patches,
    select_own_patches,
    summarize_structures,
    summarize_zones,
)
lazy from leafkit.study.attribution import Explainer, run_planted_trait_test, run_removal_test
lazy from leafkit.study.calibration import compute_calibration_error, compute_reliability_curve
lazy from leafkit.study.characters import (
    combine_evidence,
    format_explained_accuracy,
    list_statements,
    summarize_characters,
)
lazy from leafkit.study.codebook import CodebookUsage, describe_patch
lazy from leafkit.study.comparison import (
    PUBLISHED_COLLECTIONS,
    PUBLISHED_GENERALIZATION,
    PUBLISHED_MAIN,
    PUBLISHED_RESOLUTION,
    Published,
    compare_results,
    measure_seconds_per_leaf,
    paired_difference,
)
lazy from leafkit.study.cross_validation import derive_split_seed
lazy from leafkit.study.differences import Selection, evaluate_codebooks, make_codebook_methods
lazy from leafkit.study.evaluation import Result, evaluate, load_split_model
lazy from leafkit.study.examples import load_examples
lazy from leafkit.study.export import prepare_collection
lazy from leafkit.study.extraction import extract_features
lazy from leafkit.study.halves import SharedHalves
lazy from leafkit.study.images import ImageSettings, compute_median_size, open_images
lazy from leafkit.study.label_review import LabelReview, review_labels
lazy from leafkit.study.measurement import measure_leaves, summarize_measurements
lazy from leafkit.study.splitting import SplitSettings, plan_splits
lazy from leafkit.study.subsets import hold_out_leaves
lazy from leafkit.study.training import train
lazy from leafkit.study.validation import check

__all__ = [
    "PUBLISHED_COLLECTIONS", "PUBLISHED_GENERALIZATION", "PUBLISHED_MAIN", "PUBLISHED_RESOLUTION",
    "CodebookUsage", "Explainer", "ImageSettings", "LabelReview", "Published", "Result",
    "Selection", "SharedHalves", "SplitSettings", "check", "combine_evidence", "compare_results",
    "compute_calibration_error", "compute_median_size", "compute_reliability_curve", "crop_motifs",
    "crop_top_patches", "derive_split_seed", "describe_patch", "evaluate", "evaluate_codebooks",
    "extract_features", "find_motifs", "find_top_patches", "format_explained_accuracy",
    "hold_out_leaves", "label_patches", "list_statements", "load_examples", "load_split_model",
    "make_codebook_methods", "measure_leaves", "measure_seconds_per_leaf", "open_images",
    "paired_difference", "plan_splits", "prepare_collection", "review_labels",
    "run_planted_trait_test", "run_removal_test", "select_own_patches", "summarize_characters",
    "summarize_measurements", "summarize_structures", "summarize_zones", "train",
]  # fmt: skip
