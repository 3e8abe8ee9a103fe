"""The method `traits`: second moments of margin and blade measurements. It needs no download."""

import numpy as np

from leafkit.features.traits import Moments, Samples, measure_traits
from leafkit.models.attribution import Attribution, make_grid_attribution
from leafkit.models.classifiers import BalancedRidge
from leafkit.models.encoder import Attributor, Encoder, Gradient
from leafkit.models.method import Method
from leafkit.preprocessing.loading import remove_background
from leafkit.preprocessing.pipeline import Leaf

_HEATMAP_CELL_COUNT = 24  # along the longer side


class TraitEncoder(Encoder):
    """Encode a leaf as the `Moments` of each result of `measure_traits`. It has no fitted state.

    Parameters
    ----------
    n_jobs : int, optional
        The number of threads.
    """

    learns = False

    def __init__(self, *, n_jobs: int | None = None) -> None:
        self.n_jobs = n_jobs

    def encode(self, leaf: Leaf) -> np.ndarray:
        """Return the concatenated moments of `leaf`."""
        return np.concatenate([Moments(each).compute_features() for each in _measure_leaf(leaf)])

    def prepare_attribution(self, leaf: Leaf) -> Attributor:
        """Estimate how much the score would decrease without the samples in each grid cell."""
        sample_sets, shape = _measure_leaf(leaf), leaf.grey.shape
        moments = [Moments(samples) for samples in sample_sets]
        features = [each.compute_features() for each in moments]
        boundaries = np.cumsum([len(vector) for vector in features[:-1]])
        x, y = np.vstack([samples.points for samples in sample_sets]).clip(0, 1).T
        bins = [max(1, round(_HEATMAP_CELL_COUNT * length / max(shape))) for length in shape]

        def attribute_score(gradient: Gradient) -> Attribution:
            gradients = np.split(gradient(np.concatenate(features)), boundaries)
            influences = list(map(Moments.compute_influence, moments, gradients, strict=True))
            grid = np.histogram2d(y, x, bins, [(0, 1)] * 2, weights=np.concatenate(influences))[0]
            return make_grid_attribution(grid, shape)

        return attribute_score


def make_traits_method() -> Method:
    """Return the method `traits`."""
    return Method("traits", TraitEncoder(), BalancedRidge())


def _measure_leaf(leaf: Leaf) -> list[Samples]:
    leaf = remove_background(leaf)
    assert leaf.mask is not None
    return measure_traits(leaf.grey, leaf.mask)
