"""Folds of whole groups within a training set."""

import numpy as np

# A small collection needs many folds: a classifier without a fifth of its few species is so much
# worse that the probabilities are underconfident.
_FOLD_COUNT_RANGE = (5, 30)
_FITTED_ROW_BUDGET = 40_000  # fold count times image count


def draw_folds(labels: np.ndarray, groups: np.ndarray, seed: int) -> list[np.ndarray]:
    """Assign the groups of each class to folds in round-robin order.

    Parameters
    ----------
    labels, groups : ndarray of shape (n_images,)
    seed : int

    Returns
    -------
    list of boolean ndarray of shape (n_images,)
        The images to hold out in turn. A group is never held out if that would leave a class
        without training images.
    """
    fold_count = int(np.clip(_FITTED_ROW_BUDGET // len(labels), *_FOLD_COUNT_RANGE))
    _, first_rows, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    order = np.lexsort((np.random.default_rng(seed).random(len(first_rows)), labels[first_rows]))
    folds = np.argsort(order)[group_indices] % fold_count
    masks = [exclude_last_class_groups(folds == k, labels, groups) for k in range(fold_count)]
    return [mask for mask in masks if mask.any()]


def exclude_last_class_groups(
    is_test: np.ndarray, labels: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """Return the mask `is_test` less the groups without which a class has no training image.

    Parameters
    ----------
    is_test : ndarray of bool, shape (n_images,)
    labels : ndarray of shape (n_images,)
    groups : ndarray of shape (n_images,)

    Returns
    -------
    ndarray of shape (n_images,)
    """
    return is_test & ~np.isin(groups, groups[~np.isin(labels, labels[~is_test])])
