"""Training on the classes that `min_images` excludes, as examples of "another taxon"."""

from pathlib import Path

import numpy as np
import pandas as pd

from leafkit.models.classifiers import BalancedRidge
from leafkit.models.novelty import NoveltyModel
from leafkit.study.held_out import compute_gram_matrix, score_ridge_folds

#: Fewer species or classes would teach the classifier those taxa, not other taxa in general.
MIN_GROUP_COUNT = 10
_MAX_EXAMPLE_RATIO = 0.15  # of the training images; it bounds the additional encoding time
_ALPHA = 10.0
#: The spread of the classifier's score over that of the highest logit, which is weaker evidence.
_SPREAD_RATIO = 3


def select_other_taxa(
    catalog: pd.DataFrame, rank: str, min_images: int, training: pd.DataFrame
) -> pd.DataFrame:
    """Select images of the small classes, taking one of each species in turn.

    Each collection contributes in proportion to its training images. Otherwise the classifier would
    learn to flag a collection.

    Parameters
    ----------
    catalog : DataFrame
    rank : str
    min_images : int
    training : DataFrame
        The catalogue of the model's training images.

    Returns
    -------
    DataFrame
        The rows, with a column `group`. Empty if there are too few groups.
    """
    rows = catalog[catalog[rank].map(catalog[rank].value_counts()).fillna(min_images) < min_images]
    rows = rows.assign(group=rows["lineage"].fillna(rows[rank]))
    rows = rows.sort_values("path", key=lambda paths: paths.map(lambda x: Path(x).name))
    order = np.lexsort((rows["group"].to_numpy(str), rows.groupby("group").cumcount()))
    rows, collections = rows.iloc[order], rows["collection"].iloc[order].fillna("")
    counts = training["collection"].fillna("").value_counts()
    limits = counts * max(_MAX_EXAMPLE_RATIO, MIN_GROUP_COUNT / len(training))
    rows = rows[rows.groupby(collections).cumcount() < collections.map(limits).fillna(0)]
    return rows if rows["group"].nunique() >= MIN_GROUP_COUNT else rows.iloc[:0]


def fit_novelty_model(
    features: np.ndarray,
    groups: np.ndarray,
    folds: list[np.ndarray],
    examples: tuple[np.ndarray, np.ndarray],
    logits: np.ndarray,
) -> tuple[NoveltyModel, np.ndarray]:
    """Fit the classifier of other taxa, and score the training images while they are held out.

    Parameters
    ----------
    features : ndarray of shape (n, n_features)
        Of the whole training leaves.
    groups : ndarray of shape (n,)
    folds : list of bool ndarray of shape (n,)
    examples : pair of ndarray
        The features (m, n_features) and the groups (m,) of images of other taxa.
    logits : ndarray of shape (n, n_classes)
        The held-out logits of the whole leaves.

    Returns
    -------
    model : NoveltyModel
    scores : ndarray of shape (n,)
        Weighted; NaN outside `folds`.
    """
    count, is_tested = len(groups), np.any(folds, axis=0)
    inputs = np.concatenate([features, examples[0]])
    is_other = np.arange(len(inputs)) >= count
    all_groups = np.concatenate([groups, np.unique(examples[1], return_inverse=True)[1]])
    classifier = BalancedRidge(_ALPHA).fit(inputs, is_other, all_groups)
    gram = compute_gram_matrix(classifier, inputs)
    all_folds = [np.pad(fold, (0, len(examples[0]))) for fold in folds]
    scores = score_ridge_folds(gram, _ALPHA, is_other, all_groups, all_folds, 1)[:count, 1]
    spread = _SPREAD_RATIO * logits[is_tested].max(axis=1).std()
    weight = float(spread / (scores[is_tested].std() or 1))
    return NoveltyModel(classifier, weight), weight * scores
