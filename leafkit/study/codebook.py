"""Inspect a sparse codebook: where training leaves use each atom, and how one patch is coded."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from leafkit._cache import Arrays, compute_key, get_or_compute
from leafkit._parallel import count_workers, map_parallel
from leafkit.errors import InputError
from leafkit.features.sift import PATCH_SIZE, dense_sift
from leafkit.features.sparse_coding import extract_patches, render_atoms
from leafkit.features.visual_words import subsample_rows
from leafkit.models.sparse_coding import SparseCodingEncoder
from leafkit.preprocessing.pipeline import Leaf
from leafkit.study.evaluation import Result, compute_split_key

#: Training leaves surveyed, and the patches from them on which `render_atoms` is fitted.
MAX_LEAVES, MAX_PATCHES = 600, 40_000
#: A descriptor of lower norm comes from a low-contrast patch, and is not used by `render_atoms`.
MIN_DESCRIPTOR_NORM = 0.9
#: Pixels on each side of a patch that its descriptor also depends on.
SIFT_MARGIN = 4


class CodebookUsage:
    """The codebook of a result's first split, applied to up to 600 of its training leaves.

    Parameters
    ----------
    result : Result
        From a sparse-coding method.

    Attributes
    ----------
    encoder : SparseCodingEncoder
    rows : ndarray of int
        Rows of the surveyed leaves in `result.images`.
    atom_images : ndarray of shape (n_atoms, 16, 16)
        Each atom as signed pixel values.
    usage : DataFrame of shape (n_classes, n_atoms)
        Mean, over a class's leaves, of the atom's largest coefficient in the leaf.
    """

    def __init__(self, result: Result) -> None:
        encoder = result.fits[0].encoder
        if not isinstance(encoder, SparseCodingEncoder):
            raise InputError(f"the method {result.method.name} has no sparse codebook")
        self.result, self.encoder = result, encoder
        self.rows = subsample_rows(result.plan.splits[0].train, MAX_LEAVES)
        key = compute_key(CodebookUsage, compute_split_key(result, 0))
        self._survey = get_or_compute(key, self._scan_leaves)
        self.atom_images = self._survey["atom_images"]
        labels = result.plan.labels[self.rows]
        self.usage = pd.DataFrame(self._survey["maxima"]).groupby(labels).mean()

    def find_top_patches(self, atom: int, count: int = 8) -> list[tuple[np.ndarray, str]]:
        """Find the patches with the largest coefficients for one atom, at most one from a leaf.

        Parameters
        ----------
        atom : int
        count : int
            Maximum number of patches.

        Returns
        -------
        list of (ndarray of shape (32, 32), str)
            Each patch with its surroundings, and its leaf's class.
        """
        if atom not in self.usage.columns:
            raise InputError(f"atom must be from 0 to {len(self.atom_images) - 1}, not {atom}")
        maxima, patches = pd.Series(self._survey["maxima"][:, atom]), []
        for index in maxima[maxima > 0].nlargest(count).index:
            row, center = self.rows[index], self._survey["centers"][index, [atom]]
            image = self.encoder.get_input_image(self.result.images.load_leaf(row))
            pixels = extract_patches(image, center, 2 * PATCH_SIZE)[0]
            patches.append((pixels, self.result.plan.labels[row]))
        return patches

    def find_distinctive_atoms(self) -> pd.Series:
        """Return, for each class, the atom whose usage most exceeds that of every other class."""
        return self.usage.apply(
            lambda row: (row - self.usage.drop(row.name).max()).idxmax(), axis=1
        )

    def _scan_leaves(self) -> Arrays:
        """Find each atom's maximum and its patch centre in each leaf, and render the atoms."""

        def scan_leaf(row: int) -> tuple[np.ndarray, ...]:
            leaf = self.result.images.load_leaf(row)
            descriptors, centers = self.encoder.extract_descriptors(leaf)
            maxima, patch_indices, _ = self.encoder.pool_codes(leaf)
            sample = np.flatnonzero(np.linalg.norm(descriptors, axis=1) > MIN_DESCRIPTOR_NORM)
            sample = subsample_rows(sample, MAX_PATCHES // len(self.rows))
            pixels = extract_patches(self.encoder.get_input_image(leaf), centers[sample])
            centers = np.vstack([centers, (0, 0)])  # an unused atom's patch index is -1
            return maxima[0], centers[patch_indices[0]], descriptors[sample], pixels

        jobs = count_workers(self.result.jobs)
        surveys = map_parallel(scan_leaf, self.rows.tolist(), jobs=jobs, label="finding patches")
        maxima, centers, *samples = zip(*surveys, strict=True)
        images = render_atoms(self.encoder.atoms_, *map(np.concatenate, samples), n_jobs=jobs)
        return {"atom_images": images, "maxima": np.array(maxima), "centers": np.array(centers)}


class PatchDescription(NamedTuple):
    """One patch of a leaf, from its pixels to its sparse code.

    Attributes
    ----------
    center : tuple of float
        x and y in pixels.
    pixels : ndarray of shape (16, 16)
    descriptor : ndarray of shape (128,)
    code : ndarray of shape (n_atoms,)
    atoms : ndarray of shape (n_atoms, 128)
        `code @ atoms` approximates `descriptor`. Without an encoder, n_atoms is 0.
    """

    center: tuple[float, float]
    pixels: np.ndarray
    descriptor: np.ndarray
    code: np.ndarray = np.empty(0)
    atoms: np.ndarray = np.empty((0, 128))


def describe_patch(
    leaf: Leaf, encoder: SparseCodingEncoder | None = None, across: float = 40, down: float = 50
) -> PatchDescription:
    """Compute the SIFT descriptor of one patch and, given an encoder, its sparse code.

    Parameters
    ----------
    leaf : Leaf
    encoder : SparseCodingEncoder, optional
    across, down : float
        Position of the patch, in per cent of the image's width and height.

    Returns
    -------
    PatchDescription
    """
    height, width = leaf.grey.shape
    center = int(across / 100 * (width - 1)) + 0.5, int(down / 100 * (height - 1)) + 0.5
    padded = extract_patches(leaf.grey, np.array([center]), PATCH_SIZE + 2 * SIFT_MARGIN)[0]
    pixels = padded[SIFT_MARGIN:-SIFT_MARGIN, SIFT_MARGIN:-SIFT_MARGIN]
    descriptors = dense_sift(padded, step=PATCH_SIZE).descriptors
    if encoder is None:
        return PatchDescription(center, pixels, descriptors[0])
    code = encoder.compute_codes(descriptors[:1]).toarray()[0]
    return PatchDescription(center, pixels, descriptors[0], code, encoder.atoms_)
