"""The evidence that a leaf belongs to a taxon that the model lacks."""

from dataclasses import dataclass

import numpy as np

from leafkit.models.classifiers import BalancedRidge


@dataclass(frozen=True)
class NoveltyModel:
    """A classifier of the model's taxa against the classes that were too small to learn.

    Attributes
    ----------
    classifier : BalancedRidge
        Its score is high for other taxa.
    weight : float
        Scales that score relative to the highest logit.
    """

    classifier: BalancedRidge
    weight: float

    def compute_scores(self, features: np.ndarray) -> np.ndarray:
        """Return the weighted scores (n,) of `features` (n, n_features) of whole leaves."""
        return self.weight * self.classifier.decision_function(features)


def compute_novelty(logits: np.ndarray, other_scores: np.ndarray | float = 0) -> np.ndarray:
    """Score how much each leaf resembles other taxa, less how well it fits its best class.

    Parameters
    ----------
    logits : ndarray of shape (..., n_classes)
    other_scores : ndarray of shape (...), optional
        From `NoveltyModel.compute_scores`; 0 for a fragment, as the examples are whole leaves.

    Returns
    -------
    ndarray of shape (...)
    """
    return other_scores - logits.max(axis=-1)
