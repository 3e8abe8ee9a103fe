"""Temperature scaling: probabilities are a softmax of `scores / temperature`."""

import numpy as np
from scipy.special import softmax
lazy from scipy.optimize import minimize_scalar


def compute_probabilities(scores: np.ndarray, temperature: float) -> np.ndarray:
    """Convert classifier scores to probabilities by temperature scaling.

    Parameters
    ----------
    scores : ndarray of shape (..., n_classes)
    temperature : float
        Positive; a larger value gives more uniform probabilities.

    Returns
    -------
    ndarray of float64, shape (..., n_classes)
        Sums to 1 along the last axis.
    """
    return softmax(np.asarray(scores, np.float64) / temperature, axis=-1)


def fit_temperature(scores: np.ndarray, truth: np.ndarray, n_groups: int) -> float:
    """Find the temperature that minimises the Brier score on held-out images.

    The targets are smoothed as if one more group had random labels, so that a few error-free rows
    cannot yield certainty. Log loss is not used, because a few wholly misclassified species would
    dominate it and flatten all probabilities.

    Parameters
    ----------
    scores : ndarray of shape (n_images, n_classes)
    truth : ndarray of int, shape (n_images,)
        The column of each image's actual class.
    n_groups : int
        The number of independent groups, such as species, among the images.

    Returns
    -------
    float
    """
    scores = np.asarray(scores, np.float64)
    scale, class_count = float(scores.std(axis=1).mean()) or 1.0, scores.shape[1]
    targets = (n_groups * np.eye(class_count)[truth] + 1 / class_count) / (n_groups + 1)

    def compute_loss(log_ratio: float) -> float:
        return np.square(compute_probabilities(scores, scale * np.exp(log_ratio)) - targets).sum()

    # The loss is flat at both extremes, so a grid search brackets the minimum first.
    start = min(np.linspace(-7, 7, 29), key=compute_loss)
    return scale * float(np.exp(minimize_scalar(compute_loss, bounds=(start - 0.5, start + 0.5)).x))
