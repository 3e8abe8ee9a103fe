"""The two methods of Wilf et al. (2016) that use only the outline of a leaf."""

from typing import Any, Self

import numpy as np
from sklearn.utils import check_array

from leafkit.features import shape_context
from leafkit.models.classifiers import RBF, KernelSVM
from leafkit.models.encoder import Encoder
from leafkit.models.method import Method
from leafkit.models.sparse_coding import SparseCodingEncoder
from leafkit.preprocessing.loading import get_leaf_mask
from leafkit.preprocessing.pipeline import Leaf


class ShapeContextEncoder(Encoder):
    """Encode a leaf as the shape contexts of 128 points on its outline.

    Compare the vectors with `compute_matching_costs`: their Euclidean distance is not meaningful.

    Parameters
    ----------
    inner : bool
        Whether to use inner distances. If False, they are Euclidean.
    n_jobs : int, optional
        The number of threads.
    """

    learns = False

    def __init__(self, *, inner: bool = True, n_jobs: int | None = None) -> None:
        self.inner = inner
        self.n_jobs = n_jobs

    def encode(self, leaf: Leaf) -> np.ndarray:
        """Return the histograms of `leaf`, flattened to shape (128 * 96,)."""
        points = shape_context.sample_outline_points(get_leaf_mask(leaf))
        return shape_context.compute_shape_context(points, inner=self.inner).ravel()


class OutlineEncoder(SparseCodingEncoder):
    """`SparseCodingEncoder` on a line drawing of the outline, without veins or shading."""

    def get_input_image(self, leaf: Leaf) -> np.ndarray:
        """Return the outline of `leaf` as a (height, width) line drawing."""
        return shape_context.draw_outline(get_leaf_mask(leaf))


class CostSVM(KernelSVM):
    """`KernelSVM` with the kernel `exp(-cost / scale_)`, on costs to the training samples.

    The kernel need not be positive definite; the solver converges regardless.

    Parameters
    ----------
    C, n_jobs
        As in `KernelSVM`.

    Attributes
    ----------
    scale_ : float
        Half the mean cost between training samples.
    """

    def __init__(self, *, C: float = 100.0, n_jobs: int | None = None) -> None:
        super().__init__("precomputed", C=C, n_jobs=n_jobs)

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to the (n_training, n_training) costs `X` and the (n_training,) classes `y`."""
        self.scale_ = float(check_array(X).mean(dtype=np.float64) / 2) or 1.0
        return super().fit(X, y)

    def compute_kernel(self, X: np.ndarray) -> np.ndarray:
        """Convert the (n_samples, n_training) costs `X` to kernel values."""
        return np.exp(X / -float(self.scale_))


def make_shape_context_method() -> Method:
    """Return the method `shape-context`."""
    compare = shape_context.compute_matching_costs
    return Method("shape-context", ShapeContextEncoder(), CostSVM(), compare)


def make_outline_method() -> Method:
    """Return the method `outline`."""
    return Method("outline", OutlineEncoder(), KernelSVM("precomputed"), RBF())
