"""Conformal sets: every class whose probability reaches a threshold from held-out species."""

import numpy as np


def compute_set_threshold(probabilities: np.ndarray, groups: np.ndarray, coverage: float) -> float:
    """Return the highest probability threshold that gives new groups the intended `coverage`.

    The images of a species are not independent, so each group has one unit of weight. There is no
    finite-sample correction: a held-out classifier lacks a species of the very class that it is
    tested on, which already makes the threshold conservative.

    Parameters
    ----------
    probabilities : ndarray of shape (n_images,)
        The held-out probability of each image's actual class.
    groups : ndarray of shape (n_images,)
    coverage : float
        Between 0 and 1.

    Returns
    -------
    float
        0, which admits every class, if there are too few groups to support `coverage`.
    """
    _, inverse, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    allowed_weight = round((1 - coverage) * len(sizes), 9)
    if allowed_weight < 1:
        return 0.0
    order = np.argsort(probabilities)
    weights = 1 / sizes[inverse][order]
    weight_below = np.round(weights.cumsum() - weights, 9)
    return float(probabilities[order][weight_below < allowed_weight][-1])


def select_set(probabilities: np.ndarray, threshold: float) -> np.ndarray:
    """Return the mask of the classes in the set, which always include the most probable one.

    Parameters
    ----------
    probabilities : ndarray of shape (..., n_classes)
    threshold : float
        From `compute_set_threshold`.

    Returns
    -------
    bool ndarray of shape (..., n_classes)
    """
    return probabilities >= np.minimum(threshold, probabilities.max(axis=-1, keepdims=True))
