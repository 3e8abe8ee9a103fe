"""The held-out scores that a model keeps, from which it calibrates pools, sets and flags.

Keeping the scores, and not thresholds, lets `identify` calibrate any coverage, pool or list of
candidates.
"""

from dataclasses import dataclass

import numpy as np

from leafkit.models.conformal import compute_set_threshold
from leafkit.models.pools import draw_pools
from leafkit.models.probabilities import compute_probabilities, fit_temperature

#: The fraction of leaves of known classes, but new species, that a flag may mark.
FALSE_ALARM_RATE = 0.05


@dataclass(frozen=True)
class Calibration:
    """The scores of training images while their group was held out of training.

    The first axis of each score is the kind: the whole leaves, and then their simulated fragments
    if the model has a fragment classifier.

    Attributes
    ----------
    truth, groups : int ndarray of shape (n,)
        The class index, and the group, such as the species.
    logits : ndarray of shape (n_kinds, n, n_classes)
        Class scores divided by the temperature of their classifier.
    similarity : ndarray of shape (n_kinds, n)
        The greatest similarity to a training image of another group.
    novelty : ndarray of shape (n_kinds, n)
        From `compute_novelty`.
    """

    truth: np.ndarray
    groups: np.ndarray
    logits: np.ndarray
    similarity: np.ndarray
    novelty: np.ndarray

    def calibrate_pool(
        self, whole_count: int, fragment_count: int, class_indices: np.ndarray, coverage: float
    ) -> tuple[float, float]:
        """Calibrate the mean logits of a pool on held-out pools of the same composition.

        Parameters
        ----------
        whole_count, fragment_count : int
            The number of leaves of each kind. A single leaf is a pool of one.
        class_indices : int ndarray of shape (n_candidates,)
            The sorted classes to which the leaves are known to belong.
        coverage : float

        Returns
        -------
        temperature : float
            The divisor of the mean logits in the softmax.
        threshold : float
            The least probability of a class in the conformal set.
        """
        leaf_count, rng = whole_count + fragment_count, np.random.default_rng(0)
        pools = draw_pools(self.groups * self.logits.shape[2] + self.truth, leaf_count, rng)
        # Stochastic rounding keeps the share of fragments if the pools are smaller than requested.
        positions = (np.arange(pools.shape[1]) + rng.random((len(pools), 1))) / pools.shape[1]
        kinds = (positions < fragment_count / leaf_count).astype(int)
        logits = self.logits[kinds, pools].mean(axis=1)
        truth, groups = self.truth[pools[:, 0]], self.groups[pools[:, 0]]
        temperature = fit_temperature(logits, truth, len(set(groups))) if pools[0, 1:].size else 1.0
        rows = np.isin(truth, class_indices)
        probabilities = compute_probabilities(logits[rows][:, class_indices], temperature)
        actual = probabilities[truth[rows, None] == class_indices]
        return temperature, compute_set_threshold(actual, groups[rows], coverage)


def compute_quantile_ranks(
    held_out: np.ndarray, values: np.ndarray, is_fragment: np.ndarray
) -> np.ndarray:
    """Return the fraction of held-out leaves of the same kind that have a lower value.

    Parameters
    ----------
    held_out : ndarray of shape (n_kinds, n_held_out)
        A score of `Calibration`.
    values, is_fragment : ndarray of shape (n,)

    Returns
    -------
    ndarray of shape (n,)
    """
    ranks = np.array([np.searchsorted(np.sort(row), values) for row in held_out])
    return ranks[is_fragment.astype(int), np.arange(len(values))] / held_out.shape[1]
