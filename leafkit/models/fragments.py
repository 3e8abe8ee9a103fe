"""The detector of torn or cut leaves, and the classifier to which it routes them."""

from dataclasses import dataclass

import numpy as np

from leafkit.models.classifiers import BalancedRidge


@dataclass(frozen=True)
class FragmentModel:
    """Two classifiers of an encoder's features, fitted to whole leaves and simulated fragments.

    Attributes
    ----------
    detector : BalancedRidge
        Separates fragments from whole leaves.
    threshold : float
        A leaf is a fragment if the detector's score exceeds this.
    classifier : BalancedRidge
        Scores the taxa. Its training tears are independent of the taxon, so it learns to give a
        torn edge no weight.
    temperature : float
        The divisor of the classifier's scores in the softmax.
    """

    detector: BalancedRidge
    threshold: float
    classifier: BalancedRidge
    temperature: float

    def detect_fragments(self, features: np.ndarray) -> np.ndarray:
        """Return a mask (n,) of the rows of `features` (n, n_features) that are fragments."""
        return self.detector.decision_function(features) > self.threshold
