"""Rank the reference images whose held-out predictions contradict their labels."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import StandardScaler, normalize

from leafkit._parallel import count_workers, limit_native_threads
from leafkit.data.catalog import CatalogSource, load_catalog
from leafkit.errors import InputError
from leafkit.models.classifiers import BalancedRidge, compute_class_scores
from leafkit.models.method import choose_default_method, get_method, pin_revision
from leafkit.preprocessing.mask_files import assign_masks
from leafkit.study.encoding import encode_leaves
from leafkit.study.folds import draw_folds
from leafkit.study.images import ImageSet, ImageSettings, omit_encoding_failures
from leafkit.study.splitting import SplitPlan, SplitSettings, plan_splits

METHODS = ("deep", "traits")  # their encoders learn nothing, so no label reaches the features
MIN_CLASS_IMAGES = 3
MAX_IMAGES = 30_000
NEIGHBOUR_COUNT = 3
_MAP_COMPONENTS, _MAP_PERPLEXITY = 50, 30


@dataclass(frozen=True, repr=False)
class LabelReview:
    """The result of `review_labels`.

    Attributes
    ----------
    table : DataFrame
        One row for each image, the most doubtful first, indexed by its row in `images`: `path`,
        `label`, the best other class as `suggestion`, its `margin` over the label (positive if
        the label is contradicted; NaN if the image could not be held out), and the map's `x`, `y`.
    neighbours : int ndarray of shape (n_images, 3)
        For each row of `images`, the rows of the most similar images.
    images : ImageSet
    catalog : DataFrame
        The whole collection, including the images that were not scored.
    rank : str
    """

    table: pd.DataFrame
    neighbours: np.ndarray
    images: ImageSet
    catalog: pd.DataFrame
    rank: str

    def __repr__(self) -> str:
        doubtful = self.table[self.table["margin"] > 0].drop(columns=["x", "y"])
        title = f"Held-out predictions contradict {len(doubtful):,} of {len(self.table):,} labels"
        rows = doubtful.head(30).to_string(index=False, float_format="{:.3f}".format)
        return f"{title}\n{rows}" if len(doubtful) else title


def review_labels(
    source: CatalogSource,
    *,
    rank: str | None = None,
    method: str | None = None,
    resolution: int | None = None,
    leaves: str = "largest",
    segmenter: str | None = None,
    masks: str | Path | None = None,
    jobs: int = -1,
) -> LabelReview:
    """Score every label with a classifier that was fitted without that specimen.

    Other specimens of the species stay in training, so this finds single misfiled images, and
    rarely a species that is misfiled as a whole.

    Parameters
    ----------
    source : DataFrame, str or Path
        Anything that `load_catalog` reads, with at most 30,000 images.
    rank : str, optional
        The column to review; by default `family`, or `label` if there are no two families.
    method : {"deep", "traits"}, optional
        By default, the best one installed.
    resolution, leaves, segmenter, masks, jobs
        As in `evaluate`.

    Returns
    -------
    LabelReview

    Examples
    --------
    >>> review = review_labels("synthetic:80", method="traits", resolution=64, jobs=1)
    >>> review.table.columns.tolist()
    ['path', 'label', 'suggestion', 'margin', 'x', 'y']
    """
    catalog = assign_masks(load_catalog(source), masks)
    rank = rank or ("family" if catalog["family"].nunique() > 1 else "label")
    if (method := method or choose_default_method()) not in METHODS:
        raise InputError(f"method must be one of {METHODS} to review labels, not {method!r}")
    if len(catalog) > MAX_IMAGES:
        raise InputError(f"labels are reviewed in at most {MAX_IMAGES:,} images at a time")
    encoder = pin_revision(get_method(method)).encoder
    settings = SplitSettings(rank, MIN_CLASS_IMAGES, repeats=1, keep_together="specimen")
    image_settings = ImageSettings(resolution, True, encoder.needs_colour, leaves, segmenter)

    def encode_catalog(rows: pd.DataFrame) -> tuple[SplitPlan, np.ndarray]:
        plan = plan_splits(rows, settings, image_settings, training_only=True, jobs=jobs)
        return plan, encode_leaves(encoder, plan.images.leaves, jobs)

    rows = catalog.drop(columns="split", errors="ignore")
    plan, features = omit_encoding_failures(encode_catalog, rows)
    table = compute_label_margins(features, plan.labels, plan.groups)
    identity = plan.images.catalog.filter(["path", "leaf_index"])
    with limit_native_threads():
        points = PCA(min(_MAP_COMPONENTS, len(features)), random_state=0).fit_transform(
            normalize(StandardScaler().fit_transform(features))
        )
        perplexity = min(_MAP_PERPLEXITY, (len(points) - 1) / 3)
        table[["x", "y"]] = TSNE(perplexity=perplexity, random_state=0).fit_transform(points)
    graph = kneighbors_graph(points, NEIGHBOUR_COUNT, n_jobs=count_workers(jobs))
    table = identity.join(table).sort_values("margin", ascending=False, kind="stable")
    neighbours = graph.indices.reshape(-1, NEIGHBOUR_COUNT)
    return LabelReview(table, neighbours, plan.images, catalog, rank)


def compute_label_margins(
    features: np.ndarray, labels: np.ndarray, groups: np.ndarray
) -> pd.DataFrame:
    """Compare each label's held-out score with that of the best other class.

    Parameters
    ----------
    features : ndarray of shape (n_images, n_features)
    labels, groups : ndarray of shape (n_images,)
        Images of one group are held out together.

    Returns
    -------
    DataFrame
        `label`, `suggestion` and `margin`, in the order of the inputs.
    """
    classes, label_indices = np.unique(labels, return_inverse=True)
    scores = np.full((len(labels), len(classes)), np.nan)
    for is_held_out in draw_folds(labels, groups, 0):
        classifier = BalancedRidge().fit(features[~is_held_out], labels[~is_held_out])
        scores[is_held_out] = compute_class_scores(classifier, features[is_held_out])
    is_own = label_indices[:, None] == np.arange(len(classes))
    others = np.where(is_own, -np.inf, scores)
    table = pd.DataFrame({"label": labels, "suggestion": classes[others.argmax(axis=1)]})
    table["margin"] = others.max(axis=1) - scores[is_own]
    return table.assign(suggestion=table["suggestion"].where(table["margin"].notna()))
