"""Learn botanical families from leaf images, and see which parts of a leaf gave them away."""

lazy from leafkit.data.catalog import load_catalog
lazy from leafkit.data.downloads import (
    fetch,
    fetch_fifteen_scene,
    fetch_mit_indoor,
    fetch_uci_leaf,
    fetch_wilf2021,
)
lazy from leafkit.data.images import read_image
lazy from leafkit.data.notes import catalog_notes
lazy from leafkit.errors import ImageError, InputError, UnsupportedError
lazy from leafkit.features.differences import DifferenceModel
lazy from leafkit.features.sift import dense_sift
lazy from leafkit.features.sparse_coding import learn_codebook, sparse_encode
lazy from leafkit.models.classifiers import KernelSVM
lazy from leafkit.models.method import Method
lazy from leafkit.models.prediction import score_predictions, summarize_predictions
lazy from leafkit.models.serialization import load_model, save_model
lazy from leafkit.models.sparse_coding import SparseCodingEncoder
lazy from leafkit.preprocessing.loading import load_leaf, load_leaves
lazy from leafkit.preprocessing.overrides import clear_override, get_override, set_override
lazy from leafkit.show.identification import answer_table, write_answers, write_report
lazy from leafkit.study.comparison import paired_difference
lazy from leafkit.study.evaluation import evaluate
lazy from leafkit.study.export import prepare_collection
lazy from leafkit.study.extraction import extract_features
lazy from leafkit.study.label_review import review_labels
lazy from leafkit.study.measurement import measure_leaves
lazy from leafkit.study.training import train
lazy from leafkit.study.validation import check

__all__ = [
    "DifferenceModel",
    "ImageError",
    "InputError",
    "KernelSVM",
    "Method",
    "SparseCodingEncoder",
    "UnsupportedError",
    "answer_table",
    "catalog_notes",
    "check",
    "clear_override",
    "dense_sift",
    "evaluate",
    "extract_features",
    "fetch",
    "fetch_fifteen_scene",
    "fetch_mit_indoor",
    "fetch_uci_leaf",
    "fetch_wilf2021",
    "get_override",
    "learn_codebook",
    "load_catalog",
    "load_leaf",
    "load_leaves",
    "load_model",
    "measure_leaves",
    "paired_difference",
    "prepare_collection",
    "read_image",
    "review_labels",
    "save_model",
    "score_predictions",
    "set_override",
    "sparse_encode",
    "summarize_predictions",
    "train",
    "write_answers",
    "write_report",
]
