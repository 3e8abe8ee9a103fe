"""Fitting of a model's `Reliability` to the features of its training images."""

from dataclasses import dataclass

import numpy as np

from leafkit._parallel import limit_native_threads
from leafkit.models.calibration import Calibration
from leafkit.models.method import Method, Model
from leafkit.models.novelty import compute_novelty
from leafkit.models.reliability import Reliability, compute_similarity
from leafkit.study.fragments import fit_fragment_model
from leafkit.study.novelty import fit_novelty_model


@dataclass(frozen=True)
class TrainingSet:
    """The arrays behind a fitted model, with a row for each row of its `references`.

    Attributes
    ----------
    labels, groups : ndarray of shape (n,)
    folds : list of bool ndarray of shape (n,)
        From `draw_folds`.
    inputs : ndarray of shape (n, n_inputs)
        The classifier's training inputs.
    logits : ndarray of shape (n, n_classes)
        The scores of `score_folds`, divided by their temperature.
    fragment_features : ndarray of shape (n, n_features), optional
        Of one simulated fragment of each leaf.
    other_taxa : pair of ndarray, optional
        The features (m, n_features) and the groups (m,) of images of other taxa.
    """

    labels: np.ndarray
    groups: np.ndarray
    folds: list[np.ndarray]
    inputs: np.ndarray
    logits: np.ndarray
    fragment_features: np.ndarray | None = None
    other_taxa: tuple[np.ndarray, np.ndarray] | None = None


@limit_native_threads()
def fit_reliability(method: Method, model: Model, data: TrainingSet, jobs: int) -> Reliability:
    """Fit the models of fragments and of other taxa, and collect the held-out scores.

    Parameters
    ----------
    method : Method
    model : Model
        `method`, fitted to `data`.
    data : TrainingSet
    jobs : int
        The thread count.

    Returns
    -------
    Reliability
    """
    labels, groups, fragments = data.labels, data.groups, None
    logits = [data.logits]
    similarity = [compute_out_of_group_similarity(model, model.references, data.inputs, groups)]
    if (torn := data.fragment_features) is not None:
        features = model.references, torn
        fragments, values = fit_fragment_model(method, features, labels, groups, data.folds, jobs)
        logits.append(values)
        similarity.append(compute_out_of_group_similarity(model, torn, torn, groups))
    rows, truth = np.any(data.folds, axis=0), np.unique(labels, return_inverse=True)[1]
    other_taxa, other_scores = None, np.zeros((len(logits), len(labels)))
    if data.other_taxa:
        other_taxa, other_scores[0] = fit_novelty_model(
            model.references, groups, data.folds, data.other_taxa, data.logits
        )
    scores = [logits, similarity, compute_novelty(np.array(logits), other_scores)]
    held_out = [np.array(values, np.float32)[:, rows] for values in scores]
    return Reliability(Calibration(truth[rows], groups[rows], *held_out), fragments, other_taxa)


def compute_out_of_group_similarity(
    model: Model, features: np.ndarray, inputs: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """Return each row's greatest similarity to a training image of another group.

    Parameters
    ----------
    model, features, inputs
        As in `compute_similarity`, with a row for each training image.
    groups : ndarray of shape (n_train,)

    Returns
    -------
    ndarray of shape (n_train,)
    """
    similarity = compute_similarity(model, features, inputs)
    return similarity.max(axis=1, where=groups[:, None] != groups, initial=-np.inf)
