"""Simulated pools of leaves of one species, on which pooled probabilities are calibrated."""

import numpy as np

_MAX_POOL_SIZE = 10  # larger pools use the calibration of this size


def draw_pools(groups: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Draw one pool of distinct rows of the same group for each row of a large enough group.

    Parameters
    ----------
    groups : ndarray of shape (n_rows,)
    size : int
        Reduced to 10, or to the median size of a group if that is smaller, so that most groups
        take part.
    rng : numpy.random.Generator

    Returns
    -------
    int ndarray of shape (n_pools, size)
        Row indices.
    """
    order = np.lexsort((rng.random(len(groups)), groups))
    _, starts, counts = np.unique(groups[order], return_index=True, return_counts=True)
    size = min(size, _MAX_POOL_SIZE, int(np.quantile(counts, 0.5, method="lower")))
    start, count = np.repeat(starts, counts)[:, None], np.repeat(counts, counts)[:, None]
    offsets = np.arange(len(groups))[:, None] - start + np.arange(size)
    return order[(start + offsets % count).astype(np.intp)][count[:, 0] >= size]
