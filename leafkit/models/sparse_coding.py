"""The method of Wilf et al. (2016): dense SIFT, sparse codes, pyramid max pooling, RBF SVMs."""

import zlib
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from scipy import sparse

from leafkit.errors import InputError
from leafkit.features.pooling import pool_maxima
from leafkit.features.sift import PATCH_SIZE, Patches, dense_sift
from leafkit.features.sparse_coding import SparseCoder, learn_codebook
from leafkit.models.attribution import Attribution
from leafkit.models.classifiers import RBF, KernelSVM
from leafkit.models.encoder import Attributor, Encoder, Gradient
from leafkit.models.method import Method
from leafkit.preprocessing.pipeline import Leaf

MAX_LEVELS = 4  # 85 cells; a fifth level would take 1.4 MB for each image


class SparseCodingEncoder(Encoder):
    """Encode an image as the largest coefficient of each atom in each pyramid cell.

    The feature vector has `n_cells * n_atoms` values and unit length. The defaults are those of
    Wilf et al. (2016).

    Parameters
    ----------
    n_atoms : int
        The size of the codebook.
    penalty : float
        The L1 penalty of the lasso.
    n_descriptors : int
        The number of descriptors that train the codebook, drawn equally from the training images.
    n_batches : int
        The number of codebook updates.
    step : int
        The distance between SIFT patches, in pixels.
    levels : {1, 2, 3, 4}
        The number of pyramid levels, which gives 1, 5, 21 or 85 cells.
    solver : {"leafkit", "spams"}
        The implementation of the lasso and of codebook learning.
    random_state : int, optional
        The seed of descriptor sampling and codebook learning.
    n_jobs : int, optional
        The number of threads, which does not affect the result.

    Attributes
    ----------
    atoms_ : float32 ndarray of shape (n_atoms, 128)
        The codebook.

    Examples
    --------
    >>> import numpy as np
    >>> from leafkit import SparseCodingEncoder
    >>> images = list(np.random.default_rng(0).random((3, 64, 64)))
    >>> SparseCodingEncoder(n_atoms=8, n_batches=2).fit_transform(images).shape
    (3, 168)
    """

    _cached_coder: tuple[np.ndarray, SparseCoder] | None = None  # with the `atoms_` that it holds

    def __init__(
        self,
        n_atoms: int = 1024,
        *,
        penalty: float = 0.15,
        n_descriptors: int = 200_000,
        n_batches: int = 1000,
        step: int = 6,
        levels: int = 3,
        solver: str = "leafkit",
        random_state: int | None = 0,
        n_jobs: int | None = None,
    ) -> None:
        self.n_atoms = n_atoms
        self.penalty = penalty
        self.n_descriptors = n_descriptors
        self.n_batches = n_batches
        self.step = step
        self.levels = levels
        self.solver = solver
        self.random_state = random_state
        self.n_jobs = n_jobs

    def check_parameters(self) -> None:
        """Raise InputError for an invalid `levels`. The algorithms check the other parameters."""
        if self.levels not in range(1, MAX_LEVELS + 1):
            raise InputError(f"levels must be from 1 to {MAX_LEVELS}; got {self.levels!r}")

    def get_input_image(self, leaf: Leaf) -> np.ndarray:
        """Return the (height, width) grey image of `leaf` on which SIFT is computed."""
        return leaf.grey

    def extract_descriptors(self, leaf: Leaf) -> Patches:
        """Return the dense SIFT descriptors of `leaf`, and their centres."""
        return dense_sift(self.get_input_image(leaf), step=self.step)

    def sample(self, leaf: Leaf, n_images: int) -> np.ndarray:
        """Draw `n_descriptors / n_images` descriptors, with a seed derived from the pixels."""
        descriptors = self.extract_descriptors(leaf).descriptors
        rng = np.random.default_rng([zlib.crc32(leaf.grey.tobytes()), self.random_state or 0])
        count = min(len(descriptors), -(-self.n_descriptors // n_images))
        return descriptors[rng.choice(len(descriptors), count, replace=False)]

    def learn(self, samples: Sequence[np.ndarray], labels: np.ndarray | None) -> Self:
        """Learn `atoms_` from the sampled descriptors; `labels` is ignored."""
        names = "n_atoms", "penalty", "n_batches", "solver", "random_state", "n_jobs"
        options = {name: getattr(self, name) for name in names}
        self.atoms_ = learn_codebook(np.concatenate(samples), **options)
        return self

    def compute_codes(self, descriptors: np.ndarray) -> sparse.csr_array:
        """Compute sparse codes with `atoms_`, reusing their Gram matrix between calls.

        Parameters
        ----------
        descriptors : ndarray of shape (n_patches, 128)
            SIFT descriptors.

        Returns
        -------
        csr_array of shape (n_patches, n_atoms)
        """
        if self._cached_coder is None or self._cached_coder[0] is not self.atoms_:
            self._cached_coder = self.atoms_, SparseCoder(self.atoms_, self.penalty, self.solver)
        return self._cached_coder[1].encode(descriptors)

    def pool_codes(self, leaf: Leaf) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Max-pool the sparse codes of one image.

        Parameters
        ----------
        leaf : Leaf
            The image.

        Returns
        -------
        maxima, patch_indices : ndarray of shape (n_cells, n_atoms)
            As from `pool_maxima`.
        centers : ndarray of shape (n_patches, 2)
            The coordinates x, y of all patches.
        """
        descriptors, centers = self.extract_descriptors(leaf)
        codes = self.compute_codes(descriptors)
        return *pool_maxima(codes, centers, leaf.grey.shape, self.levels), centers

    def encode(self, leaf: Leaf) -> np.ndarray:
        """Return the pooled codes of `leaf` as a unit vector of shape (n_cells * n_atoms,)."""
        return self.encode_patches(self.extract_descriptors(leaf), leaf.grey.shape)

    def encode_jointly(self, leaf: Leaf, encoders: Sequence[Self]) -> list[np.ndarray]:
        """Return `encode(leaf)` of each of `encoders`, computing the descriptors once."""
        patches = self.extract_descriptors(leaf)
        return [encoder.encode_patches(patches, leaf.grey.shape) for encoder in encoders]

    def encode_patches(self, patches: Patches, shape: Sequence[int]) -> np.ndarray:
        """Encode one image from its descriptors, which encoders with other codebooks can share.

        Parameters
        ----------
        patches : Patches
            The result of `extract_descriptors`.
        shape : (height, width)
            The shape of the image.

        Returns
        -------
        ndarray of shape (n_cells * n_atoms,)
            As from `encode`.
        """
        codes = self.compute_codes(patches.descriptors)
        return _normalize_maxima(pool_maxima(codes, patches.centers, shape, self.levels)[0])

    def prepare_attribution(self, leaf: Leaf, *, paper: bool = False) -> Attributor:
        """Assign each feature times its gradient to the patch that has the pooled maximum.

        Parameters
        ----------
        leaf : Leaf
            The image.
        paper : bool
            If True, follow Fig. 1 of Wilf et al.: use only the 1 x 1 level, and the gradient alone.

        Returns
        -------
        callable
            As in `Encoder.prepare_attribution`.
        """
        maxima, patch_indices, centers = self.pool_codes(leaf)
        features, patch_indices = _normalize_maxima(maxima), patch_indices.ravel()

        def attribute_score(gradient: Gradient) -> Attribution:
            weights, values = gradient(features), np.zeros(len(centers))
            if paper:
                atoms = np.flatnonzero(maxima[0])
                np.maximum.at(values, patch_indices[atoms], weights[atoms])
            else:
                weights = weights - (weights @ features) * features  # through the normalisation
                is_used = patch_indices >= 0
                np.add.at(values, patch_indices[is_used], (weights * features)[is_used])
            return Attribution(centers, PATCH_SIZE, values, leaf.grey.shape)

        return attribute_score

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cached_coder": None}


def make_paper_method() -> Method:
    """Return the method `paper`."""
    return Method("paper", SparseCodingEncoder(), KernelSVM("precomputed"), RBF())


def _normalize_maxima(maxima: np.ndarray) -> np.ndarray:
    """Flatten `maxima` and scale them to unit length, unless all are zero."""
    return maxima.ravel() / (np.linalg.norm(maxima) or 1)
