"""Detection of a batch that is far from the training images, and the widening of its sets."""

import numpy as np

_MIN_BATCH_SIZE = 5
#: New species from the training collection have a median similarity rank of 0.5.
_MAX_SHIFTED_RANK = 0.25
_MIN_ERROR_RATIO = 0.25


def adjust_coverage(coverage: float, similarity_ranks: np.ndarray) -> float:
    """Return the held-out coverage at which to draw a batch's sets; higher if it is shifted.

    Conformal sets guarantee nothing for images unlike the training images. This is a heuristic:
    the permitted error rate falls in proportion to the batch's median rank.

    Parameters
    ----------
    coverage : float
        The intended coverage.
    similarity_ranks : ndarray of shape (n_leaves,)
        The quantile of each leaf's nearest-neighbour similarity among held-out training images.

    Returns
    -------
    float
    """
    if len(similarity_ranks) < _MIN_BATCH_SIZE:
        return coverage
    if (rank := float(np.median(similarity_ranks))) >= _MAX_SHIFTED_RANK:
        return coverage
    return 1 - (1 - coverage) * max(rank / 0.5, _MIN_ERROR_RATIO)
