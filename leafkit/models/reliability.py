"""Scoring of feature vectors with the parts of a model that say how far to trust an answer."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from sklearn.metrics.pairwise import euclidean_distances

from leafkit.models.calibration import Calibration
from leafkit.models.classifiers import compute_class_scores
from leafkit.models.fragments import FragmentModel
from leafkit.models.method import Model
from leafkit.models.novelty import NoveltyModel, compute_novelty

_NEAREST_COUNT = 5


@dataclass(frozen=True)
class Reliability:
    """What `train` learns beyond the classifier of whole leaves. Models of format 1 lack it.

    Attributes
    ----------
    calibration : Calibration
    fragments : FragmentModel or None
    other_taxa : NoveltyModel or None
    """

    calibration: Calibration
    fragments: FragmentModel | None = None
    other_taxa: NoveltyModel | None = None


class LeafScores(NamedTuple):
    """The scores of several leaves.

    Attributes
    ----------
    logits : ndarray of shape (n, n_classes)
        Class scores divided by the temperature of the classifier that gave them.
    is_fragment : bool ndarray of shape (n,)
    nearest : int ndarray of shape (n, n_nearest)
        The rows of the most similar training images, nearest first.
    similarity : ndarray of shape (n,)
        To the nearest training image.
    novelty : ndarray of shape (n,)
        From `compute_novelty`.
    """

    logits: np.ndarray
    is_fragment: np.ndarray
    nearest: np.ndarray
    similarity: np.ndarray
    novelty: np.ndarray


def score_features(
    model: Model, temperature: float, reliability: Reliability | None, features: np.ndarray
) -> LeafScores:
    """Score each leaf with the classifier of whole leaves or, if it is incomplete, of fragments.

    Parameters
    ----------
    model : Model
    temperature : float
        Of `model`.
    reliability : Reliability or None
    features : ndarray of shape (n, n_features)

    Returns
    -------
    LeafScores
    """
    inputs, is_fragment = model.compute_inputs(features), np.zeros(len(features), bool)
    logits = compute_class_scores(model.classifier, inputs).astype(np.float64) / temperature
    if reliability and (fragments := reliability.fragments):
        is_fragment = fragments.detect_fragments(features)
        scores = compute_class_scores(fragments.classifier, features)
        logits[is_fragment] = scores[is_fragment] / fragments.temperature
    other_taxa = reliability and reliability.other_taxa
    other_scores = other_taxa.compute_scores(features) * ~is_fragment if other_taxa else 0
    novelty = compute_novelty(logits, other_scores)
    similarity = compute_similarity(model, features, inputs)
    nearest = np.argsort(-similarity, kind="stable")[:, :_NEAREST_COUNT]
    return LeafScores(logits, is_fragment, nearest, similarity.max(axis=1), novelty)


def compute_similarity(model: Model, features: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Return the similarity of each leaf to each training image.

    Parameters
    ----------
    model : Model
    features : ndarray of shape (n, n_features)
    inputs : ndarray
        `model.compute_inputs(features)`.

    Returns
    -------
    ndarray of shape (n, n_train)
        The classifier's kernel or distance. If it has neither, the negated Euclidean distance.
    """
    if hasattr(model.classifier, "compute_kernel" if model.compare else "compute_distances"):
        return model.compute_similarity(inputs)
    return -euclidean_distances(features, model.references)
