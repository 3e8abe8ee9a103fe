"""The feature matrix of a collection, for use outside `evaluate`."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from leafkit.data.catalog import CatalogSource, load_catalog
from leafkit.errors import InputError
from leafkit.models.adapters import clone_with_seed
from leafkit.models.method import Method, pin_revision
from leafkit.models.settings import find_setting
from leafkit.preprocessing.mask_files import assign_masks
from leafkit.study.cross_validation import derive_split_seed
from leafkit.study.encoding import encode_leaves, fit_encoder
from leafkit.study.evaluation import configure_method
from leafkit.study.images import ImageSettings, open_images

_MAX_LISTED_IMAGES = 5


def extract_features(
    catalog: CatalogSource,
    *,
    method: str | Method = "paper",
    rank: str | None = None,
    resolution: int | None = None,
    prepare: bool = True,
    segmenter: str | None = None,
    masks: str | Path | None = None,
    seed: int = 0,
    jobs: int = -1,
    **settings: Any,
) -> np.ndarray:
    """Compute the feature vector of every image, as the method's encoder does in `evaluate`.

    An encoder that learns is fitted to all these images first: those of `paper` and `outline`
    without labels; those of `bag-of-words` and `differences`, and any transformer, with the labels
    of `rank`. Its features have then seen every row, so cross-validating on them overestimates
    accuracy; use `evaluate`, which fits the encoder within each split. `traits`, `deep`,
    `shape-context` and plain functions learn nothing, and their features are safe to split.

    Parameters
    ----------
    catalog : DataFrame, str or Path
        A catalogue, or anything that `load_catalog` reads. For `cv=result.plan`, pass
        `result.images.catalog`.
    method : str or Method
        Only its encoder is used.
    rank : str, optional
        The column of labels for an encoder that reads them. By default it gets none.
    resolution, prepare, segmenter, masks, seed, jobs
        As in `evaluate`.
    **settings
        Parameters of the method's encoder.

    Returns
    -------
    float32 ndarray of shape (n_images, n_features)
        Row `i` belongs to row `i` of `load_catalog(catalog)`: to the leaf that its `leaf_index`
        selects, or else to the largest.

    Raises
    ------
    InputError
        If an image cannot be used. No row is ever omitted.

    Examples
    --------
    >>> import leafkit
    >>> from leafkit.models import BalancedRidge
    >>> from sklearn.model_selection import cross_val_score
    >>> options = {"method": "traits", "resolution": 64, "jobs": 1}
    >>> result = leafkit.evaluate("synthetic:120", repeats=2, **options)
    >>> plan, X = result.plan, extract_features(result.images.catalog, **options)
    >>> scores = cross_val_score(
    ...     BalancedRidge(), X, plan.labels, cv=plan,
    ...     scoring="balanced_accuracy", params={"groups": plan.groups},
    ... )
    >>> np.allclose(scores, result.splits["accuracy"])
    True
    """
    configured = pin_revision(configure_method(method, settings))
    for name in settings:
        if find_setting(configured, name).component != "encoder":
            raise InputError(f"{name} is a setting of the classifier, which is not used here")
    if masks is not None and not prepare:
        raise InputError("masks are applied by preparation, so prepare must be True")
    rows = assign_masks(load_catalog(catalog), masks)
    if isinstance(catalog, pd.DataFrame) and len(rows) != len(catalog):
        raise InputError(
            f"catalog has {len(catalog)} rows, but load_catalog keeps {len(rows)}; "
            "pass its result, so that the rows of the features match"
        )
    if rank is not None and (rank not in rows or rows[rank].isna().any()):
        raise InputError(f"rank must name a column with a value for every image; got {rank!r}")
    encoder = clone_with_seed(configured.encoder, derive_split_seed(seed, 0))
    image_settings = ImageSettings(resolution, prepare, encoder.needs_colour, segmenter=segmenter)
    images = open_images(rows, image_settings, jobs=jobs)
    if len(images.left_out):
        entries = [f"{path}: {reason}" for path, reason in images.left_out.to_numpy()]
        raise InputError(
            f"{len(entries):,} of {len(rows):,} images cannot be used; remove their rows from "
            f"catalog ({'; '.join(entries[:_MAX_LISTED_IMAGES])})"
        )
    # In the order of their content, so that the fit does not depend on the order of the rows.
    order = np.argsort([leaf.data_key for leaf in images.leaves], kind="stable")
    labels = None if rank is None else rows[rank].to_numpy(str)[order]
    fitted = fit_encoder(encoder, [images.leaves[row] for row in order], labels, jobs)
    return encode_leaves(fitted, images.leaves, jobs)
