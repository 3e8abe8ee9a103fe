"""The named methods: encoders, classifiers and their explanations."""

lazy from leafkit.models.adapters import FunctionEncoder, TransformerEncoder
lazy from leafkit.models.attribution import Attribution
lazy from leafkit.models.classifiers import RBF, BalancedRidge, KernelSVM
lazy from leafkit.models.encoder import Encoder, LeafSequence
lazy from leafkit.models.identifier import Identifier
lazy from leafkit.models.metadata import ModelMetadata
lazy from leafkit.models.method import METHODS, Method, Model, choose_default_method, get_method
lazy from leafkit.models.prediction import Prediction, score_predictions, summarize_predictions
lazy from leafkit.models.serialization import load_model, save_model
lazy from leafkit.models.sparse_coding import SparseCodingEncoder

__all__ = [
    "METHODS", "RBF", "Attribution", "BalancedRidge", "Encoder", "FunctionEncoder", "Identifier",
    "KernelSVM", "LeafSequence", "Method", "Model", "ModelMetadata", "Prediction",
    "SparseCodingEncoder", "TransformerEncoder", "choose_default_method", "get_method",
    "load_model", "save_model", "score_predictions", "summarize_predictions",
]  # fmt: skip
